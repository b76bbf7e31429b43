"""What sft.py and extras/lora.py do around their loop: read the inputs, settle the length, and show the outcome."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from model import GPT, Config
from support import UserError, chats
from support._writing import continue_all
from support.chats.messages import is_learned
from support.cli.console import note, progress, show, speaks
from support.machine import Machine, memory
from support.runs import checkpoint, fine_tuning, replay
from support.runs.fine_tuning import Resumed
from support.runs.run import Run
from support.runs.stopwatch import Stopwatch
from tokenizer import Chat, Tokenizer

Learn = Callable[[GPT, Run], None]  # the stage's loop
_FOR_STEPS = 0.85  # the share of --minutes that goes to the steps. The rest is for validating, saving and the replies
_WRITING = 0.6  # writing the replayed chats takes about this share of the time of training on them
_HELD_OUT, _IN_ALL, _MAX_TOKENS = 3, 5, 48  # the replies that are shown at the end, and their length


@dataclass
class Job:
    """The inputs of a run."""

    chats: list[Chat]
    val_chats: list[Chat]
    tok: Tokenizer
    config: Config  # the base model's
    base: GPT
    can_replay: bool  # only a GPT that can chat can write chats
    sources: list[str]
    resumed: Resumed
    machine: Machine
    deadline: float


def read(args: Any, last: Path | None, machine: Machine) -> Job:
    """The model of --base, or of the checkpoint `last`, and the chats."""
    deadline = time.monotonic() + 60 * (args.minutes or 0) - 4  # Python and torch took about 4 s to start
    if args.val_chats and args.val_frac:
        raise UserError("--val-chats and --val-frac both choose the chats to validate on: leave one out")
    model, tok, content = fine_tuning.load_whole(args, last)
    can_replay = bool(content.get("chat")) and model.config.kind == "gpt"
    if args.replay and not can_replay:
        raise UserError(f"--replay needs a GPT that can chat already, and {args.base} is not one: leave it out")
    resumed = content if last else None
    found, sources = fine_tuning.read_chats(args, machine, resumed)
    options = args.encoding, args.data, args.columns, args.system
    val = machine.once(lambda: [chat for name in args.val_chats or [] for chat in chats.read(name, *options)])
    return Job(found, val, tok, model.config, model, can_replay, sources, resumed, machine, deadline)


def tokenize(job: Job) -> list[np.ndarray]:
    """The chats of --chats and then those of --val-chats, each as its ids and its loss mask."""
    both = progress(iterable=job.chats + job.val_chats, desc="tokenizing", unit="chat")
    return [np.array(job.tok.render(chat), np.int32) for chat in both]


def check_lengths(job: Job, whole: list[np.ndarray], short: list[Any], context: int) -> None:
    """Say what `sft.shorten` has cut or left out."""
    for name, some in [("chat", short[: len(job.chats)]), ("chat of --val-chats", short[len(job.chats) :])]:
        if some and all(example is None for example in some):
            raise UserError(f"no {name} has a reply within {context} tokens: pass a larger --context")
    cut = sum(new is not None and new[1].sum() < old[1].sum() for old, new in zip(whole, short, strict=True))
    if (left_out := sum(example is None for example in short)) or cut:
        note(f"too long for the context of {context}: {cut:,} chats cut at a turn, {left_out:,} left out")


def start(
    job: Job, args: Any, rows: int, derive: Callable[..., Any], learn: Learn, frozen: bool = False
) -> tuple[GPT, Run]:
    """The model to train, and the run, with its settings in full. Afterwards the job holds no model."""
    args = args if job.can_replay else args.fill(replay=0.0)

    def settled(args: Any) -> Any:
        return derive(args, rows, job.config.width, job.machine.world, job.tok.imported)

    if not frozen:  # frozen weights have no gradients and no optimizer state, so the estimate would be too high
        memory.check_training(job.config, settled(args), job.machine)
    if args.minutes and not job.resumed:
        args = args.fill(steps=_steps_in_time(job, settled(args), learn))
    args = settled(args)
    if job.tok.imported and job.can_replay and not args.replay and args.steps * args.batch > 8 * rows:
        note("after so many epochs without --replay, it may give these replies to any question")
    run = Run(args, job.machine, job.tok, {"chat": True, "sources": job.sources}, job.resumed)
    run.keep_best()
    model = _copy(job, args)
    del job.base  # its memory is needed
    return model, run


def _copy(job: Job, args: Any) -> GPT:
    context = max(args.context + replay.room(args, job.tok, job.chats), job.config.context)
    return checkpoint.resized(job.base, context=context, dropout=args.dropout)


def _steps_in_time(job: Job, usual: Any, learn: Learn) -> int:
    """Time a few steps on a copy of the model. `usual` are the settings that the run would have without --minutes."""
    watch = Stopwatch(usual, job.machine, job.tok, lambda seconds: len(seconds) < 3 or sum(seconds[1:]) < usual.minutes)
    watch.for_resuming["replayed"] = replay.stand_in(job.tok, job.chats)
    learn(_copy(job, usual), watch)
    room = replay.room(usual, job.tok, job.chats)
    step = statistics.median(watch.seconds[1:]) * (1 + _WRITING * room / (usual.context + room))
    steps = job.machine.once(lambda: max(1, int(_FOR_STEPS * (job.deadline - time.monotonic()) / step)))
    if steps < usual.steps:
        note(f"there is time for {steps:,} of the usual {usual.steps:,} steps, so it will learn the chats less well")
    elif steps > 2 * usual.steps:
        note("this will end early: more than twice the usual steps would only overfit the chats")
    return min(steps, 2 * usual.steps)


def finish(job: Job, model: GPT, run: Run, held_out: list[Chat]) -> None:
    """Print the greedy replies to a few questions, held-out ones first, and say what to do next."""
    if speaks():
        held = {id(chat) for chat in held_out}
        chosen = [("held out:", chat) for chat in _spread(job.val_chats + held_out, _HELD_OUT)]
        taught = [chat for chat in job.chats if id(chat) not in held]
        chosen += [("taught:", chat) for chat in _spread(taught, _IN_ALL - len(chosen))]
        _show_replies(model, run, chosen)
    fine_tuning.say_what_next(run)


def _spread(found: list[Chat], count: int) -> list[Chat]:
    """Evenly spaced chats, each up to its first reply to learn."""
    some = found[:: max(1, math.ceil(len(found) / count))]
    return [chat[: 1 + next(i for i, turn in enumerate(chat) if is_learned(turn))] for chat in some]


def _show_replies(model: GPT, run: Run, chosen: list[tuple[str, Chat]]) -> None:
    tok, special = run.tok, set(run.tok.markers.values())
    fitting = [(kind, chat) for kind, chat in chosen if chat[1:] and len(tok.render(chat)[0]) <= run.args.context + 2]
    with run.machine.autocast():
        replies = continue_all(model, [tok.render(c[:-1], prompt=True)[0] for _, c in fitting], special, _MAX_TOKENS)
    for (kind, chat), ids in zip(fitting, replies, strict=True):
        said, wanted = tok.decode(token for token in ids if token not in special), chat[-1]["content"]
        ended = bool(special.intersection(ids))
        show(f"\n{kind:9} {_line(chat[-2]['content'])}\nreply:    {_line(said)}{'' if ended else ' ...'}")
        if said != (wanted if ended else wanted[: len(said)]):
            show(f"wanted:   {_line(wanted)}")


def _line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"
