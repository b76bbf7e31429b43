"""Pretraining: learn to predict the next token of a text.

    python train.py                                 # on Python's own library
    python train.py --text my_books/ --minutes 10   # on your files, for about that long
    python train.py --resume                        # go on after Ctrl-C or a crash

Cut the text into rows of tokens. Take a batch of rows, measure how surprised the model is by each next token, and
move every weight a little towards less surprise. Repeat, with smaller moves at the end. sft.py runs the same loop.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import sample
from model import GPT, QKV, Config
from muon import build_optimizer
from support import _defaults, _flags, checkpoint, corpus
from support._console import command, note, run_script, show
from support._run import Run
from support.machine import Machine, get_device
from tokenizer import Tokenizer

__all__ = ["Rows", "batch_at", "evaluate", "fit", "get_device", "lr_factor", "make_optimizer", "train_step"]

Batch = dict[str, Tensor]  # the model's arguments, each (B, T): x, y, loss_mask and, for packed chats, segments


class Rows(NamedTuple):
    """Something to learn from: `size` rows, and a function from row numbers to a batch. Epoch 2 starts at `size`."""

    size: int
    take: Callable[[np.ndarray], Batch]


def text_rows(tokens: np.ndarray, context: int) -> Rows:
    """Consecutive windows of the text. y is x moved on by one: each token's target is the token after it."""
    size = math.ceil((len(tokens) - 1) / context)

    def take(numbers: np.ndarray) -> Batch:
        epoch, row = np.divmod(numbers[:, None], size)
        places = row * context + np.arange(context + 1)  # (B, T + 1)
        shift = epoch * (2 * (context // 3) + 1)  # each epoch cuts the text in other places
        ids = torch.from_numpy(tokens[(places + shift) % len(tokens)].astype(np.int64))
        return {"x": ids[:, :-1], "y": ids[:, 1:], "loss_mask": torch.from_numpy(places[:, 1:] < len(tokens))}

    return Rows(size, take)


def batch_at(rows: Rows, step: int, batch_size: int, seed: int) -> Batch:
    """Each epoch visits every row once, shuffled. A batch depends on the seed and step alone, so resuming is exact."""
    places = [divmod(place, rows.size) for place in range(step * batch_size, (step + 1) * batch_size)]
    return rows.take(np.array([epoch * rows.size + _shuffled(rows.size, seed, epoch)[i] for epoch, i in places]))


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def lr_factor(step: int, steps: int, warmup: int = 20, cooldown: float = 0.5) -> float:
    """The share of the peak learning rate: linear up, flat, then linear down over the last `cooldown` of the steps."""
    up = (step + 1) / max(1, warmup)
    down = (steps - step) / max(1, cooldown * steps)
    return max(0.0, min(1.0, up, down))


def make_optimizer(model: GPT, args: Namespace) -> torch.optim.Optimizer:
    """Muon for the matrices, and AdamW for the tables and the gains. The loop sets each group's rate from its peak."""
    by_role: dict[str, list[Tensor]] = {}
    for name, p in model.named_parameters():
        if name == "embed.weight" and model.unembed:
            role = "input table"  # a row of it learns only when its id comes up, so it has to learn fast
        elif "embed" in name:
            role = "table"
        else:
            role = "matrix" if p.ndim == 2 else "gain"
        by_role.setdefault(role, []).append(p)
    peaks = {"matrix": args.lr, "table": args.lr_embed, "gain": args.lr_embed, "input table": 6 * args.lr_embed}
    groups = []
    for role, params in by_role.items():
        # A step shrinks a weight by its rate times its decay. Make that the same for all, and leave the gains alone.
        decay = args.weight_decay * args.lr / peaks[role] if role != "gain" and peaks[role] else 0.0
        groups.append({"params": params, "peak": peaks[role], "weight_decay": decay, "adamw": role != "matrix"})
    split = {module.weight: module.sizes for module in model.modules() if isinstance(module, QKV)}
    return build_optimizer(args.optimizer, groups, split=split, float32=args.dtype == "float32")


def train_step(model: GPT, optimizer: torch.optim.Optimizer, batch: Batch, args: Namespace, machine: Machine) -> Tensor:
    """Forward, backward, clip, update. Returns this process's share of the loss, or NaN if a gradient was not finite.

    A batch that is too large for memory comes in parts. On a laptop there is usually one part and one process
    (`world` is 1), and the scaler and `end_step` do nothing of their own: those are for float16 and for a TPU.
    """
    targets, parts = max(1, int(batch["loss_mask"].sum())), machine.parts(batch)
    losses = []
    for part in parts:
        with machine.autocast(model, share_gradients=part is parts[-1]):
            _, loss = model(**machine.put(part), label_smoothing=args.label_smoothing)
        # Weigh each part by its targets. A mean of means would give a short reply the weight of a long one.
        loss = loss * (int(part["loss_mask"].sum()) / targets)
        machine.scaler.scale(loss * machine.world).backward()  # adds up over the parts; the processes take a mean
        losses.append(loss.detach())
    machine.scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # one odd batch must not throw the weights far
    machine.scaler.step(optimizer)  # optimizer.step()
    machine.scaler.update()
    model.zero_grad()
    loss = sum(losses) + 0 * norm  # 0 * inf is NaN: one number reports on both
    machine.end_step(optimizer)
    return loss


@torch.no_grad()
def evaluate(model: GPT, rows: Rows, tok: Tokenizer, machine: Machine, max_rows: int = 0) -> tuple[float, float]:
    """Cross-entropy per token, and bits per byte, on all the rows or on `max_rows` evenly spaced ones.

    A larger vocabulary makes fewer and harder tokens, so only bits per byte compares models with different ones.
    """
    numbers = np.linspace(0, rows.size, min(max_rows or rows.size, rows.size), endpoint=False).astype(int)
    lengths = torch.tensor([len(piece) for piece in tok.token_bytes])
    sums, at_once = np.zeros(3), machine.micro_batch * machine.world
    model.eval()
    for start in range(0, len(numbers), at_once):
        for part in machine.parts(rows.take(numbers[start : start + at_once])):
            with machine.autocast():
                _, loss = model.forward(**machine.put(part))  # `forward` is never compiled: new shapes cost nothing
            scored = part["y"][part["loss_mask"] == 1]
            sums += [loss.item() * len(scored), len(scored), lengths[scored].sum().item()]
    model.train()
    nats, targets, text_bytes = machine.total(sums.tolist())
    return nats / max(1, targets), nats / math.log(2) / max(1, text_bytes)


def fit(model: GPT, train: Rows, val: Rows | None, run: Run, shortlist: bool = False) -> None:
    """The loop, for pretraining and fine-tuning alike. `run` keeps the log and the checkpoints."""
    args, machine = run.args, run.machine
    wrapped = machine.prepare(model, args)
    optimizer = make_optimizer(model, args)
    every = max(50, min(1000, math.ceil(args.steps / 8)))

    def validate() -> None:
        if val:  # on the way, a sample that costs about 1% of the training; at the end, everything
            max_rows = 0 if run.step == args.steps else max(16, args.batch * every // 64)
            run.log_val(*evaluate(model, val, run.tok, machine, max_rows))

    with run.open(model, optimizer):
        if run.step == 0:
            validate()
        while (step := run.step) < args.steps:
            factor = lr_factor(step, args.steps, warmup=min(20, args.steps // 10), cooldown=0.7)
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * factor
            machine.seed(args.seed, step)
            batch = batch_at(train, step, args.batch, args.seed)
            if shortlist:
                batch = with_shortlist(batch, model.config.vocab, np.random.default_rng([args.seed, step, 1]))
            loss = train_step(wrapped, optimizer, batch, args, machine)
            run.finish_step(loss, args.lr * factor, batch)  # logs it, and adds 1 to run.step
            if run.step % every == 0 or run.step == args.steps:
                validate()
            run.save_if_due()


def with_shortlist(batch: Batch, vocab: int, rng: np.random.Generator) -> Batch:
    """Sampled softmax. Scoring the whole vocabulary is most of a small model's work, and most ids hardly matter.

    So score every id that is a target in this batch, and a random few of the others. If one in 10 of those is drawn,
    it stands for 10: adding log 10 to its logit keeps the softmax's sum right on average.
    The training loss is then an estimate, a little low. Evaluation always scores the whole vocabulary.
    """
    length = max(1024, batch["y"].numel())  # room for every target, and the same shape at each step
    if 2 * length > vocab:
        return batch
    is_target = batch["y"].flatten().bincount(minlength=vocab) > 0
    lots = is_target + torch.from_numpy(rng.random(vocab))  # a target draws above 1, so it is always kept
    ids = lots.topk(length).indices.sort().values
    targets = int(is_target.sum())
    boost = torch.where(is_target[ids], 0.0, math.log((vocab - targets) / max(1, length - targets)))
    return batch | {"y": torch.searchsorted(ids, batch["y"].contiguous()), "shortlist": ids, "boost": boost}


# The rest turns the flags into a corpus and a model. Skip it on a first reading.


def _tokens_per_second(text: corpus.Corpus, machine: Machine, config: Config, args: Namespace) -> float:
    """For --minutes: time a few seconds of real steps, on a model that is then thrown away."""
    model = checkpoint.new_model(config)
    wrapped, rows = machine.prepare(model, args), text_rows(text.train, args.context)
    optimizer, ends = make_optimizer(model, args), [0.0]
    seconds = min(12, 3 * args.minutes)
    while machine.once(lambda: len(ends) < 6 or ends[-1] - ends[2] < seconds):  # the first two steps only warm up
        batch = batch_at(rows, len(ends), args.batch, 0)
        if not args.full_softmax:
            batch = with_shortlist(batch, len(text.tokenizer), np.random.default_rng())
        train_step(wrapped, optimizer, batch, args, machine).item()
        ends.append(time.monotonic())
    return args.batch * args.context / float(np.median(np.diff(ends[len(ends) // 2 :])))  # once warm, less hiccups


def _set_up(args: Namespace, machine: Machine) -> tuple[GPT, corpus.Corpus, Namespace]:
    """A new run's model and tokens, and its flags with every open one filled in."""
    deadline = time.monotonic() + 60 * (args.minutes or 0) - 4  # Python and torch took about 4 s to start
    start, tok = None, None
    if args.init:
        start, tok, _ = checkpoint.load(args.init, args.data)
        _flags.adopt(args, start.config)
        if tok.imported:
            _defaults.imported(args, start.config.width)
            _flags.fill(args, epochs=None if args.steps or args.minutes else 1.0)
    else:
        machine.check(_defaults.shape(Namespace(**vars(args)), 1), args.batch)  # refuse bad sizes before the long work
    text = corpus.shared(args, machine.once(lambda: corpus.prepare(args, tok).about))
    if args.minutes:
        args = _defaults.minutes(args, text, machine, deadline, functools.partial(_tokens_per_second, text, machine))
    config = start.config if start else _defaults.shape(args, len(text.tokenizer))
    _defaults.training(args, len(text.train), _defaults.budget(args), machine)
    torch.manual_seed(args.seed)
    model = checkpoint.new_model(dataclasses.replace(config, context=args.context, dropout=args.dropout))
    if start:
        model.load_state_dict(start.state_dict())
    return model, text, args


def pretrain(args: Namespace, last: Path | None, machine: Machine) -> None:
    """Start a run or go on from the checkpoint `last`, and end with a sample and the next commands."""
    if last:
        model, tok, saved = checkpoint.load(last)
        text = corpus.shared(args, machine.once(lambda: corpus.restore(args, saved["corpus"], tok).about))
    else:
        model, text, args = _set_up(args, machine)
        tok = text.tokenizer
    run = Run(args, machine, tok, {"chat": False, "corpus": text.about}, saved if last else None)
    fit(model, text_rows(text.train, args.context), text_rows(text.val, args.context), run, not args.full_softmax)

    final = Path(args.out) / "ckpt_final.pt"
    model, ids = checkpoint.load(final)[0], sample.text_prompt(tok, "", text.about["opening"])
    show("\n" + "".join(sample.stream(model, tok, ids, sample.Sampling(max_tokens=60, seed=args.seed))))
    tune = command("sft", "--base", final, *(["--chats", "YOUR_CHATS.csv"] if text.about["recipe"]["text"] else []))
    note(f"\nsaved {final}. Next:\n  {command('sample', '--ckpt', final)}\n  {tune}")


def main(argv: Sequence[str] | None = None) -> None:
    args, last = _flags.parse_run(_flags.pretraining(__doc__), argv)
    pretrain(args, last, Machine(args.device, args.dtype))


if __name__ == "__main__":
    run_script(main)
