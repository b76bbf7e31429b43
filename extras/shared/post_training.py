"""The bookkeeping of dpo.py, rl.py and lora.py: their files, their held-out rows, and the model they start from."""

import ctypes
import inspect
import math
import numbers
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

import sft
from extras._rollouts import Task
from model import GPT, Config
from support import UserError, _kernels, chats, files
from support.chats import messages
from support.cli.console import note, progress
from support.machine import Machine, memory
from support.runs import checkpoint, fine_tuning
from support.runs.fine_tuning import Resumed
from tokenizer import Chat, Tokenizer
from train import Batch, Rows, Training

_T = TypeVar("_T")
_Settings = TypeVar("_Settings", bound=Training)
Pair = tuple[sft.Example, sft.Example]  # the chosen and the rejected conversation
Reward = Callable[[str, str, str], float]  # of the question, the model's reply and the file's answer


def read_pairs(args: Any, machine: Machine) -> list[tuple[Chat, Chat]]:
    found = machine.once(lambda: [chats.read_pairs(name, args.encoding, args.data) for name in args.pairs])
    return [pair for some in found for pair in some]


def sources(args: Any, resumed: Resumed, *file_flags: str, **contents: Any) -> list[str]:
    """A digest of each flag's content, or of the file that it names. A resumed run must find the same."""
    digests = {name: fine_tuning.digest(content) for name, content in contents.items()}
    for name in file_flags:
        if (path := getattr(args, name)) and not Path(path).is_file():
            raise UserError(f"{path} is gone, and this run needs it as its --{name}: put it back, or start anew")
        digests[name] = files.digest(Path(path)) if path else ""
    for name, old in zip(digests, resumed["sources"] if resumed else digests.values(), strict=True):
        if digests[name] != old:
            paths = getattr(args, name) or "the default"
            what = f"--{name} ({paths if isinstance(paths, str) else ', '.join(paths)})"
            raise UserError(f"{what} has changed since this run began: put it back, or start anew")
    return list(digests.values())


def reference(args: Any, machine: Machine) -> GPT:
    """The model of --base, frozen. A resumed run's own checkpoint has moved on from it, so it is read afresh."""
    model = checkpoint.load(args.base, args.data)[0]
    if args.context > model.config.context:
        model = checkpoint.resized(model, context=args.context)
    _kernels.choose(model, plain=args.plain)
    return model.to(machine.device).eval().requires_grad_(False)


def _fitting(items: list[tuple[Chat, _T]], lengths: list[int], room: int, what: str) -> list[tuple[Chat, _T]]:
    """The items of at most `room` tokens, with a word on the others."""
    kept = [item for item, length in zip(items, lengths, strict=True) if length <= room]
    if not kept:
        raise UserError(f"all the {what} are too long: the shortest needs {min(lengths) - room} more of --context")
    if len(kept) < len(items):
        note(f"too long for --context: {len(items) - len(kept):,} {what} left out")
    return kept


def _split(items: list[tuple[Chat, _T]], share: float, what: str) -> tuple[list[_T], list[_T]]:
    """Those to train on and those to hold out. The chat beside each decides, so that none is on both sides."""
    train: list[_T] = []
    val: list[_T] = []
    for chat, item in items:
        (val if sft.is_held_out(chat, share) else train).append(item)
    if share and (not train or not val or len(items) * share < 1):
        note(f"too few {what} to validate on: training on all of them")
        train, val = train + val, []
    note(f"{len(train):,} {what} to train on; {len(val):,} held out")
    return train, val


def _learned_turns(chat: Chat) -> list[int]:
    return [i for i, turn in enumerate(chat) if messages.is_learned(turn)]


def split_pairs(
    pairs: list[tuple[Chat, Chat]], tok: Tokenizer, args: Any, base_context: int
) -> tuple[list[Pair], list[Pair], int]:
    """The pairs to train on, those to validate on, and the context. Half a reply cannot be judged, so none is cut."""
    items = []
    for chosen, rejected in progress(iterable=pairs, desc="tokenizing", unit="pair"):
        pair = np.array(tok.render(chosen), np.int32), np.array(tok.render(rejected), np.int32)
        items.append((chosen[: _learned_turns(chosen)[0]], pair))
    lengths = [max(example.shape[1] for example in pair) - 1 for _, pair in items]
    context = args.context or min(max(lengths), base_context)
    return *_split(_fitting(items, lengths, context, "pairs"), args.val_frac, "pairs"), context


def split_tasks(found: list[Chat], tok: Tokenizer, args: Any, base_context: int) -> tuple[list[Task], list[Task], int]:
    """The tasks to train on, those to validate on, and a context that holds a prompt and --max-tokens more."""
    items = []
    for chat in progress(iterable=found, desc="tokenizing", unit="chat"):
        last = _learned_turns(chat)[-1]
        prompt = [messages.as_context(turn) for turn in chat[:last]]
        question = next((turn["content"] for turn in reversed(prompt) if turn["role"] == "user"), "")
        example = np.array(tok.render([*prompt, chat[last]]), np.int32)
        items.append((prompt, Task(tok.render(prompt, prompt=True)[0], question, chat[last]["content"], example)))
    lengths = [len(task.prompt) + args.max_tokens for _, task in items]
    context = args.context or min(max(lengths), base_context)
    kept = _fitting(items, lengths, context, f"prompts with --max-tokens {args.max_tokens}")
    return *_split(kept, args.val_frac, "prompts"), context


def answer_rows(tasks: list[Task], context: int) -> Rows | None:
    """The file's own replies, as far as they fit."""
    return sft.chat_rows([task.example[:, : context + 1] for task in tasks], context) if tasks else None


def check_sampling(args: Any, config: Config) -> None:
    if args.group < 2:
        raise UserError("a reply is judged against the others in its group: pass a --group of 2 or more")
    if config.kind != "gpt":
        raise UserError(f"{args.base} is a {config.kind}, which cannot sample a padded batch: name a GPT as --base")


def check_answers(has_number: list[bool]) -> None:
    if not any(has_number):
        raise UserError("the default reward compares numbers, and no reply in --chats has one: pass --reward FILE.py")
    if not all(has_number):
        note(f"{has_number.count(False):,} replies in --chats have no number, so their prompts can earn no reward")


def prefer_memory_to_speed() -> None:
    """Have glibc hand back each large tensor as it is freed. The copies made in loading would stay for the run."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-3, 2**21)  # M_MMAP_THRESHOLD, which support/machine/__init__.py has raised


def sized(args: _Settings, context: int, sequences: int, config: Config, machine: Machine) -> _Settings:
    """The settings with a context, and a micro-batch that fits when each row holds several sequences of that length."""
    args = args.fill(context=context)
    if machine.device.type == "cpu":
        tokens = min(8192, 2**23 // (config.depth * config.width))
    else:
        tokens = memory.micro_batch_tokens(config, args, machine)
    return args.fill(micro_batch=max(1, tokens // (sequences * context)))


@torch.no_grad()
def validate(
    model: GPT, rows: Rows, measure: Callable[[Batch], dict[str, Tensor]], machine: Machine
) -> dict[str, float]:
    """The mean of each number that `measure` gives, over up to 128 evenly spaced rows, named val_NAME."""
    size = min(rows.size, 128)
    chosen = np.linspace(0, rows.size, size, endpoint=False).astype(int)
    parts = machine.parts(rows.take(chosen))
    sums: dict[str, float] = {}
    model.eval()
    for part in parts or [rows.take(chosen[:1])]:  # a process with no rows of its own still needs the names
        with machine.autocast():
            means = measure(machine.put(part))
        share = len(part["x"]) / size if parts else 0
        sums = {name: sums.get(name, 0) + share * mean.item() for name, mean in means.items() if name != "loss"}
    model.train()
    return {f"val_{name}": total for name, total in zip(sums, machine.total(list(sums.values())), strict=True)}


def load_reward(path: str) -> Reward:
    """The function `reward` of a user's file. An error inside that file is a bug, and keeps its traceback."""
    wanted = "def reward(question, reply, answer)"
    if not Path(path).is_file():
        raise UserError(f"--reward {path} is not a file: name a Python file that has `{wanted}`")
    module = sys.modules["_reward"] = types.ModuleType("_reward")
    module.__file__ = path
    sys.path.append(str(Path(path).parent))  # it may import the files beside it
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    function: Any = getattr(module, "reward", None)
    try:
        inspect.signature(function).bind("question", "reply", "answer")
    except TypeError:
        raise UserError(f"{path} needs a function of three texts that returns a number: `{wanted}`") from None

    def checked(question: str, reply: str, answer: str) -> float:
        value = function(question, reply, answer)
        value = value.item() if isinstance(value, (np.generic, Tensor)) else value
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise UserError(f"{path} gave {value!r:.60} for the reply {reply[:60]!r}: return a finite number")
        return float(value)

    return checked


def equal_rewards_warning(patience: int) -> Callable[[Tensor], None]:
    """A function to call with all rewards (B, G). It speaks once, after `patience` groups with nothing to teach."""
    in_a_row, said = 0, False

    def watch(rewards: Tensor) -> None:
        nonlocal in_a_row, said
        for group in rewards.tolist():
            in_a_row = in_a_row + 1 if min(group) == max(group) else 0
            if in_a_row >= patience and not said:
                said = True
                note(
                    f"for {in_a_row} prompts in a row, every reply to a prompt has earned the same reward (now "
                    f"{group[0]:g}), so nothing can be learned from them.\nIf they are too hard, teach some with "
                    "sft.py first, give partial credit, or raise --group or --max-tokens. If they are too easy, stop."
                )

    return watch
