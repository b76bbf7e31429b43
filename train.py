"""Pretraining: learn to predict the next token of a text.

    python train.py                                 # on Python's own library
    python train.py --text my_books/ --minutes 10   # on your files, for about that long
    python train.py --resume                        # go on after Ctrl-C or a crash

Cut the text into rows of tokens. Take a batch of rows, measure how surprised the model is by each next token, and
move every weight a little towards less surprise. Repeat, with smaller moves at the end. sft.py runs the same loop.
"""

from __future__ import annotations

import functools
import math
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import sample
from model import GPT, Attention, Config
from muon import Muon
from support import _flags, checkpoint, corpus
from support._console import command, note, run_script, show
from support._run import Run
from support.machine import Machine, get_device
from tokenizer import Tokenizer

__all__ = ["get_device", "lr_factor"]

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
        shift = epoch * (int(0.618 * context) | 1)  # each epoch cuts the text in other places
        ids = torch.from_numpy(tokens[(places + shift) % len(tokens)].astype(np.int64))
        return {"x": ids[:, :-1], "y": ids[:, 1:], "loss_mask": torch.from_numpy(places[:, 1:] < len(tokens))}

    return Rows(size, take)


def batch_at(rows: Rows, step: int, size: int, seed: int) -> Batch:
    """Each epoch visits every row once, shuffled. A batch depends on the seed and step alone, so resuming is exact."""
    places = [divmod(place, rows.size) for place in range(step * size, (step + 1) * size)]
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
    matrices = [p for name, p in model.named_parameters() if p.ndim == 2 and "embed" not in name]
    others = [p for name, p in model.named_parameters() if p.ndim != 2 or "embed" in name]
    groups = [
        {"params": matrices, "peak": args.lr, "weight_decay": args.weight_decay},
        {"params": others, "peak": args.lr_embed, "weight_decay": 0.0, "adamw": True},
    ]
    if args.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    if args.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True)
    return Muon(groups, split={m.qkv.weight: m.sizes for m in model.modules() if isinstance(m, Attention)})


def train_step(model: GPT, optimizer: torch.optim.Optimizer, batch: Batch, args: Namespace, machine: Machine) -> Tensor:
    """One update. Returns the loss, still on the device, or NaN if the gradient was not finite."""
    targets = max(1, int(batch["loss_mask"].sum()))
    total = torch.zeros((), device=machine.device)
    for part in _parts(batch, args.micro_batch):
        with machine.autocast():
            _, loss = model(**machine.put(part), label_smoothing=args.label_smoothing)
        # Weigh each part by its targets. A mean of means would give a short reply the weight of a long one.
        loss = loss * (int(part["loss_mask"].sum()) / targets)
        machine.scaler.scale(loss).backward()  # gradients add up over the parts; the scaler acts only in float16
        total += loss.detach()
    machine.scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # one odd batch must not throw the weights far
    machine.scaler.step(optimizer)
    machine.scaler.update()
    model.zero_grad()
    return total + 0 * norm


def _parts(batch: Batch, size: int) -> Iterator[Batch]:
    for start in range(0, len(batch["x"]), size):
        yield {name: tensor[start : start + size] for name, tensor in batch.items()}


@torch.no_grad()
def evaluate(
    model: GPT, rows: Rows, tok: Tokenizer, machine: Machine, at_once: int, most: int = 0
) -> tuple[float, float]:
    """Cross-entropy per token, and bits per byte, on all the rows or on `most` evenly spaced ones.

    A larger vocabulary makes fewer and harder tokens, so only bits per byte compares models with different ones.
    """
    numbers = np.linspace(0, rows.size, min(most or rows.size, rows.size), endpoint=False).astype(int)
    lengths = torch.tensor([len(piece) for piece in tok.token_bytes])
    nats = targets = text_bytes = 0.0
    model.eval()
    for start in range(0, len(numbers), at_once):
        batch = rows.take(numbers[start : start + at_once])
        with machine.autocast():
            _, loss = model.forward(**machine.put(batch))  # `forward` is never compiled, so new shapes cost nothing
        scored = batch["y"][batch["loss_mask"] == 1]
        nats += loss.item() * len(scored)
        targets += len(scored)
        text_bytes += lengths[scored].sum().item()
    model.train()
    return nats / max(1, targets), nats / math.log(2) / max(1, text_bytes)


def fit(model: GPT, train: Rows, val: Rows | None, run: Run) -> None:
    """The loop, for pretraining and fine-tuning alike."""
    args, machine = run.args, run.machine
    model.to(machine.device).train()
    if args.compile:
        model.compile(dynamic=False)  # in place: the model keeps its class and the names of its weights
    optimizer = make_optimizer(model, args)
    every = max(50, min(1000, args.steps // 8))

    def validate() -> None:
        if val:  # on the way, a sample that costs about 1% of the training; at the end, everything
            most = 0 if run.step == args.steps else max(32, args.batch * every // 32)
            run.log_val(*evaluate(model, val, run.tok, machine, args.micro_batch, most))

    with run.open(model, optimizer):
        if run.step == 0:
            validate()
        for step in range(run.step, args.steps):
            factor = lr_factor(step, args.steps, warmup=min(20, args.steps // 10), cooldown=0.7)
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * factor
            machine.seed(args.seed, step)
            loss = train_step(model, optimizer, batch_at(train, step, args.batch, args.seed), args, machine)
            run.log_loss(loss, args.lr * factor)
            if run.step % every == 0 or run.step == args.steps:
                validate()
            run.save_if_due()


def _plan(args: Namespace, tokens: int, vocab: int) -> Config:
    _flags.fill(args, depth=3, context=128, dropout=0.0)
    _flags.fill(args, width=128, heads=4, batch=16, lr=0.015, lr_embed=0.01, weight_decay=0.1)
    _flags.fill(args, micro_batch=args.batch, steps=math.ceil((args.epochs or 1) * tokens / args.batch / args.context))
    return Config(vocab, args.context, args.depth, args.width, args.heads, args.kv_heads or 0, dropout=args.dropout)


def main(argv: Sequence[str] | None = None) -> None:
    args, last = _flags.parse_run(_flags.pretraining(__doc__), argv)
    machine = Machine(args.device, args.dtype)
    if last:
        model, tok, resumed = checkpoint.load(last)
        text = corpus.restore(args, resumed["corpus"], tok)
    else:
        text, resumed = corpus.prepare(args, 4096), None
        torch.manual_seed(args.seed)
        model = GPT(_plan(args, len(text.train), len(text.tokenizer)))
    run = Run(args, machine, text.tokenizer, {"chat": False, "corpus": text.about}, resumed)
    fit(model, text_rows(text.train, args.context), text_rows(text.val, args.context), run)

    ids = sample.text_prompt(text.tokenizer, "", text.about["opening"])
    show(
        "\n" + "".join(sample.stream(model, text.tokenizer, ids, sample.Sampling(max_tokens=60, seed=args.seed))) + "\n"
    )
    final = Path(args.out) / "ckpt_final.pt"
    note(f"saved {final}. Next:\n  {command('sample', '--ckpt', final)}\n  {command('sft', '--base', final)}")


if __name__ == "__main__":
    run_script(main)
