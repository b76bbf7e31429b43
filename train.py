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
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import sample
from model import GPT, QKV, Config
from muon import Muon
from support import _flags, checkpoint, corpus
from support._console import command, note, run_script, show
from support._flags import fill
from support._run import Run
from support.machine import Machine, get_device
from tokenizer import Tokenizer

__all__ = ["get_device", "lr_factor"]

_MAX_EPOCHS = 8  # unless --steps or --epochs asks for more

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


def with_shortlist(batch: Batch, vocab: int, rng: np.random.Generator) -> Batch:
    """Sampled softmax. Scoring the whole vocabulary is most of a small model's work, and most ids hardly matter.

    So score every id that is a target in this batch, and a random few of the others. If one in 10 of those is drawn,
    it stands for 10: adding log 10 to its logit keeps the softmax's sum right on average. Evaluation scores all.
    """
    size = max(1024, batch["y"].numel())  # room for every target, and the same shape at each step
    if 2 * size > vocab:
        return batch
    is_target = batch["y"].flatten().bincount(minlength=vocab) > 0
    ids = (is_target + torch.from_numpy(rng.random(vocab))).topk(size).indices.sort().values
    targets = int(is_target.sum())
    boost = torch.where(is_target[ids], 0.0, math.log((vocab - targets) / max(1, size - targets)))
    return batch | {"y": torch.searchsorted(ids, batch["y"].contiguous()), "shortlist": ids, "boost": boost}


def lr_factor(step: int, steps: int, warmup: int = 20, cooldown: float = 0.5) -> float:
    """The share of the peak learning rate: linear up, flat, then linear down over the last `cooldown` of the steps."""
    up = (step + 1) / max(1, warmup)
    down = (steps - step) / max(1, cooldown * steps)
    return max(0.0, min(1.0, up, down))


def make_optimizer(model: GPT, args: Namespace) -> torch.optim.Optimizer:
    """Muon for the matrices, and AdamW for the tables and the gains. The loop sets each group's rate from its peak."""
    groups: dict[tuple[float, float, bool], list[Tensor]] = {}
    for name, p in model.named_parameters():
        is_matrix = p.ndim == 2 and "embed" not in name
        peak = args.lr if is_matrix else args.lr_embed
        if name == "embed.weight" and not model.config.tied:
            peak *= 6  # a row of this table learns only when its id comes up, so it has to learn fast
        decay = args.weight_decay * args.lr / peak if p.ndim == 2 and peak else 0.0  # all shrink at the same pace
        groups.setdefault((peak, decay, not is_matrix), []).append(p)
    params = [{"params": ps, "peak": k[0], "weight_decay": k[1], "adamw": k[2]} for k, ps in groups.items()]
    if args.optimizer == "sgd":
        return torch.optim.SGD(params, momentum=0.9, nesterov=True)
    if args.optimizer == "adamw":
        params = [group | {"adamw": True, "betas": (0.9, 0.99)} for group in params]
    return Muon(params, momentum=0.9, split={m.weight: m.sizes for m in model.modules() if isinstance(m, QKV)})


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
        yield {name: tensor[start : start + size] if tensor.ndim == 2 else tensor for name, tensor in batch.items()}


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


def fit(model: GPT, train: Rows, val: Rows | None, run: Run, shortlist: bool = False) -> None:
    """The loop, for pretraining and fine-tuning alike."""
    args, machine = run.args, run.machine
    model = machine.prepare(model, args)
    optimizer = make_optimizer(model, args)
    every = max(50, min(1000, args.steps // 8))

    def validate() -> None:
        if val:  # on the way, a sample that costs about 1% of the training; at the end, everything
            most = 0 if run.step == args.steps else max(16, args.batch * every // 64)
            run.log_val(*evaluate(model, val, run.tok, machine, args.micro_batch, most))

    with run.open(model, optimizer):
        if run.step == 0:
            validate()
        for step in range(run.step, args.steps):
            factor = lr_factor(step, args.steps, warmup=min(20, args.steps // 10), cooldown=0.7)
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * factor
            machine.seed(args.seed, step)
            batch = batch_at(train, step, args.batch, args.seed)
            if shortlist:
                batch = with_shortlist(batch, model.config.vocab, np.random.default_rng([args.seed, step, 1]))
            loss = train_step(model, optimizer, batch, args, machine)
            run.log_loss(loss, args.lr * factor)
            if run.step % every == 0 or run.step == args.steps:
                validate()
            run.save_if_due()


def _plan_shape(args: Namespace, vocab: int) -> Config:
    """The depth sets the rest of the shape. `fill` leaves alone what the user has chosen."""
    fill(args, depth=2, tied=False, qk_norm=True)
    fill(args, width=64 * args.depth, context=min(1024, 128 * max(1, args.depth // 2)))
    fill(args, heads=max(h for h in range(1, max(2, args.width // 64) + 1) if h == 1 or args.width % (2 * h) == 0))
    fill(args, kv_heads=args.heads)
    return Config(vocab, args.context, **{name: getattr(args, name) for name in _flags.SHAPE})


def _budget(args: Namespace) -> float:
    """Tokens to train on by default: 5 for each weight of the blocks at depth 2, rising to 30 at GPT-2's depth."""
    return min(30, 2.5 * args.depth) * 12 * args.depth * args.width**2


def _plan_training(args: Namespace, text_tokens: int, tokens: float) -> None:
    """The length of the run sets the batch, and the number of passes sets how hard to fight memorising."""
    tokens = args.epochs * text_tokens if args.epochs else min(tokens, _MAX_EPOCHS * text_tokens)
    batch_tokens = max(1024, tokens ** (2 / 3) / 6)  # few large steps waste data; many small ones waste time
    fill(args, batch=2 ** round(math.log2(max(1, min(batch_tokens, text_tokens / 8) / args.context))))
    fill(args, steps=math.ceil(tokens / args.batch / args.context))
    plan_rates(args, args.width, 0.3 if args.init else 1.0)
    epoch = text_tokens / args.batch / args.context  # in steps
    shrink = min(0.007, max(0.0003, 1 / epoch))  # a step's decay: what was seen once fades in about an epoch
    fill(args, weight_decay=0.0 if args.optimizer == "sgd" else round(shrink / args.lr, 4))
    fill(args, dropout=0.1 if args.steps > 4 * epoch else 0.0)


def plan_rates(args: Namespace, width: int, scale: float) -> None:
    """Muon's step has the same effect at any width. AdamW's adds up over the width, so it shrinks as that grows."""
    adam = 0.008 * (128 / width) ** 0.5
    lr, lr_embed = {"muon": (0.015, adam), "adamw": (adam / 3, adam), "sgd": (0.3, 0.3)}[args.optimizer]
    fill(args, lr=round(lr * scale, 6), lr_embed=round(lr_embed * scale, 6))


def _plan_minutes(args: Namespace, text: corpus.Corpus, machine: Machine, deadline: float) -> Namespace:
    """Time real steps, and take the deepest model that would still get a quarter of its budget."""
    best, tokens, most = None, 1e6 * args.minutes, _MAX_EPOCHS * len(text.train)  # a guess, until the first timing
    for depth in [args.depth] if args.depth else [2, 3, 4, 6, 8, 12, 16, 24]:
        trial = Namespace(**vars(args) | {"depth": depth})
        config = _plan_shape(trial, len(text.tokenizer))
        if best and min(tokens, most) < _budget(trial) / 4:
            break
        _plan_training(trial, len(text.train), tokens)
        speed = _tokens_per_second(GPT(dataclasses.replace(config, dropout=trial.dropout)), text, trial, machine)
        fits = max(1, 0.95 * speed * (deadline - time.monotonic()) - len(text.val))  # less the time to evaluate
        if best and fits < _budget(trial) / 4:
            break
        best, tokens = trial, fits
    assert best
    if tokens > most:
        note(f"this will end early: more than {_MAX_EPOCHS} passes over this text would only memorise it")
    best.steps, best.dropout = None, args.dropout
    _plan_training(best, len(text.train), tokens)
    return best


def _tokens_per_second(model: GPT, text: corpus.Corpus, args: Namespace, machine: Machine) -> float:
    model, rows = machine.prepare(model, args), text_rows(text.train, args.context)
    optimizer, ends = make_optimizer(model, args), [0.0]
    while len(ends) < 5 or ends[-1] - ends[2] < 2:  # the first two steps only warm up
        batch = batch_at(rows, len(ends), args.batch, 0)
        if not args.full_softmax:
            batch = with_shortlist(batch, len(text.tokenizer), np.random.default_rng())
        train_step(model, optimizer, batch, args, machine).item()
        ends.append(time.monotonic())
    return (len(ends) - 3) * args.batch * args.context / (ends[-1] - ends[2])


def _new_model(args: Namespace, machine: Machine) -> tuple[GPT, corpus.Corpus, Namespace]:
    deadline = time.monotonic() + 60 * (args.minutes or 0) - 4  # Python and torch took about 4 s to start
    start, tok = None, None
    if args.init:
        start, tok, _ = checkpoint.load(args.init, args.data)
        _flags.adopt(args, start.config)
    else:
        _plan_shape(Namespace(**vars(args)), 1)  # sizes that do not fit are refused before the long work
    text = corpus.prepare(args, tok)
    if args.minutes:
        args = _plan_minutes(args, text, machine, deadline)
    config = start.config if start else _plan_shape(args, len(text.tokenizer))
    _plan_training(args, len(text.train), _budget(args))
    torch.manual_seed(args.seed)
    model = GPT(dataclasses.replace(config, context=args.context, dropout=args.dropout))
    if start:
        model.load_state_dict(start.state_dict())
    return model, text, args


def pretrain(args: Namespace, last: Path | None, machine: Machine) -> None:
    """Start a run or go on from the checkpoint `last`, and end with a sample and the next commands."""
    if last:
        model, tok, resumed = checkpoint.load(last)
        text = corpus.restore(args, resumed["corpus"], tok)
    else:
        (model, text, args), resumed = _new_model(args, machine), None
    run = Run(args, machine, text.tokenizer, {"chat": False, "corpus": text.about}, resumed)
    fit(model, text_rows(text.train, args.context), text_rows(text.val, args.context), run, not args.full_softmax)

    ids = sample.text_prompt(text.tokenizer, "", text.about["opening"])
    show("\n" + "".join(sample.stream(model, text.tokenizer, ids, sample.Sampling(max_tokens=60, seed=args.seed))))
    final = Path(args.out) / "ckpt_final.pt"
    note(f"\nsaved {final}. Next:\n  {command('sample', '--ckpt', final)}\n  {command('sft', '--base', final)}")


def main(argv: Sequence[str] | None = None) -> None:
    args, last = _flags.parse_run(_flags.pretraining(__doc__), argv)
    pretrain(args, last, Machine(args.device, args.dtype))


if __name__ == "__main__":
    run_script(main)
