"""What dpo.py and rl.py share: rows of whole replies, held-out prompts, and the run around their loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

import sft
from extras import lora
from model import GPT
from support import checkpoint, replay, replies, splits
from support.checkpoint import Start
from support.console import note, progress
from support.flags import Amount, Count
from support.log import Log
from support.machine import Machine
from support.saving import Saver
from tokenizer import Chat
from train import Batch, Loss, Rows, derive_rates, fit


@dataclass(frozen=True)
class Settings(sft.FineTuning):
    hidden: ClassVar[list[str]] = ["label_smoothing", "shard"]
    replay_weight: ClassVar[float]  # in the loss
    # Fine-tuning
    rank: Count | None = None  # train a LoRA of this rank, in less memory, instead of all the weights
    lr_embed: Amount = 0.0  # the peak learning rate of the embeddings and the RMSNorm weights


_S = TypeVar("_S", bound=Settings)
_T = TypeVar("_T")

# ---- Rows. A row is a prompt with a group of replies, so that those stay in one micro-batch.


def group_batch(examples: Sequence[sft.Example], group: int, args: Settings) -> Batch:
    """x, y and reply_mask (B, G, T) of G whole conversations for each prompt, and a loss mask that counts prompts."""
    flat = replies.padded(examples)
    flat["reply_mask"] = flat.pop("loss_mask")
    length = longest = flat["x"].size(1)
    if args.compile:  # every new shape is compiled anew, so there are only three lengths
        length = min(size for size in (128, 512, args.context) if size >= longest)
    batch = {"loss_mask": torch.ones(len(examples) // group)}
    for name, tensor in flat.items():
        batch[name] = F.pad(tensor, (0, length - longest)).unflatten(0, (-1, group))
    return batch


def log_probs(model: GPT, batch: Batch, temperature: float = 1.0) -> Tensor:
    """(B, G, T): the log of the probability that the model gives each token of a reply, and 0 everywhere else."""
    x, y, mask = (batch[name].flatten(0, 1) for name in ("x", "y", "reply_mask"))
    logits, at = replay.needed_logits(model, x, mask)
    log_p = (logits / temperature).log_softmax(-1)
    values = torch.zeros(mask.shape, device=mask.device)
    values[at] = log_p.gather(-1, y[at][..., None])[..., 0]
    return (values * mask).view(batch["x"].shape)


# ---- The data


def split(
    items: list[_T],
    given: list[_T],  # to validate on. Without any, some of the items are held out
    prompt_of: Callable[[_T], Chat],
    length: Callable[[_T], int],  # in tokens
    what: str,
    args: _S,
    start: Start,
) -> tuple[list[_T], list[_T], _S]:
    """The items to train on, up to 128 to validate on, and the settings with a context that holds them."""

    def asked(item: _T) -> str:
        return str([splits.words(turn["content"]) for turn in prompt_of(item)])

    # 1. No prompt that is trained on is scored.
    share = 0.1 if len(items) < 200 else 0.05
    args = args.fill(val_frac=0.0 if given else share)
    train, held = splits.hold_out(items, args.val_frac, start.memory, prompt_of)
    held = given + held
    trained = set(map(asked, train))
    val = [item for item in held if asked(item) not in trained]
    splits.say_unscored(len(held) - len(val), len(held), "prompts")
    note(f"{len(train):,} prompts to train on; {len(val):,} held out")
    val = val[:: math.ceil(len(val) / 128) or 1]

    # 2. Half a reply cannot be judged, so what does not fit is left out whole.
    lengths = list(map(length, progress(iterable=train + val, desc="tokenizing", delay=1)))
    longest = max(lengths)
    args = args.fill(context=min(longest, max(start.config.context, 2048)))
    fits = [tokens <= args.context for tokens in lengths]
    val = list(compress(val, fits[len(train) :]))
    train = list(compress(train, fits))
    splits.check_context(sum(fits) if train else 0, len(fits), f"{what} are too long for", longest, args)
    return train, val, args


def derive(args: _S, prompts: int, steps: int, scale: float, start: Start, machine: Machine) -> _S:
    """The rules that both stages have. Each brings its usual `steps`, and the `scale` of its learning rate."""
    if replay.can_chat(args, start) and start.imported:
        args = args.fill(replay=round(128 / args.context, 3))  # about two chats for each row
    if args.rank:
        args = args.unless_given(optimizer="adamw")
    if args.rank and start.imported and machine.dtype != torch.float32:
        # Autocast shares one 16-bit copy only of a weight that is trained. Of a frozen one it makes a new copy in each
        # forward pass, replay's too, and all are kept for the backward pass, unless that computes the blocks again.
        args = args.unless_given(checkpoint_activations=True)
    if args.epochs:
        steps = math.ceil(args.epochs * prompts / args.batch)
    args = args.fill(steps=steps, replay=0.0)
    args = args.fill(eval_every=max(10, args.steps // 8))
    return derive_rates(args, start.config.width, scale, start.imported)


# ---- The models, and the run


def policy(start: Start, args: Settings, machine: Machine) -> tuple[GPT, Saver]:
    """The model that learns, on its device, and what will save it."""
    model = checkpoint.model_to_tune(start, args)
    to_save = lora.adapt(model, args.rank, lora.Settings.alpha, start, args.seed) if args.rank else None
    machine.plan_micro_batch(model, args)
    machine.place(model, args.plain)
    return model, Saver(args, machine, start.tok, start, {"chat": True}, to_save)


def reference(model: GPT, args: Settings, machine: Machine) -> GPT:
    """The model as it began, to be used under `lora.without_adapters`. LoRA has left it whole, so it needs no copy."""
    if not args.rank:
        model = checkpoint.model_to_tune(checkpoint.open_start(args.base or "", args.data), args)
        machine.place(model.eval(), args.plain)
    return model


def teach(
    model: GPT,
    rows: Rows,
    loss: Loss,
    chats: list[Chat],  # each prompt with the reply that is wanted, which may be empty
    val_chats: list[Chat],
    start: Start,
    saver: Saver[_S],
    also_validate: Callable[[], dict[str, float]],
    check: Callable[[Log], None],  # the stage's own test of whether it has ruined the model
) -> None:
    args = saver.args
    with saver:
        earlier = splits.joined(replay.earlier_chats(chats, start, args))
        shown = replies.BeforeAndAfter(model, val_chats, [], saver, earlier)
        if args.replay:
            rows, loss = replay.added_to(rows, loss, model, chats, start, saver, args.replay_weight)
        answered = sft.render([chat for chat in val_chats if chat[-1]["content"]], start.tok)
        val_rows = sft.chat_rows([example[:, : args.context + 1] for example in answered], args.context)
        log = fit(model, rows, val_rows, args, saver.machine, saver, loss, lambda: also_validate() | shown.own_loss())
        check(log)
        log.refuse_a_rise("own_loss", times=2, plus=1)  # it no longer knows its own replies to other questions
        replay.keep_taught([], start, saver)
        saver.save_final()
    shown.print()
    saver.say_what_next()
