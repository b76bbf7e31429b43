"""Sampled softmax (Jean et al. 2014, arXiv:1412.2007): train on the logits of a part of the vocabulary.

The logits of the whole vocabulary are most of a small model's work, and most of them hardly matter. So keep every id
that is a target in a group of rows, and a random few of the others. An id that had one chance in 10 to be drawn stands
for 10: adding log 10 to its logit, its correction, keeps the softmax's sum right on average. The training loss is then
an estimate, and a little low. Validation uses every id.

A small group has few targets, so its sample can be small. But then a rare id is more often there as the target than as
a rival, and the model would learn to overrate it. So an id that is there only because it is this position's target
gets the correction too, as if it had been drawn. That shapes the gradient, and is left out of the loss that is logged.

This stands in for train.next_token_loss and the end of GPT.forward. If you have edited either, it gives way to them.
"""

from __future__ import annotations

import copy
import itertools
import math
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model import GPT
from support.checkpoint import Start
from support.console import note
from support.machine import unmap_pages

if TYPE_CHECKING:
    from train import Batch, Loss, Rows, Settings

_GROUP = 512  # tokens that share a sample, unless --softmax-draw has the whole batch share one


def cross_entropy(model: GPT, states: Tensor, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
    """From hidden states to the model's own loss: over each row's sampled ids if it has any, and else over all."""
    mask = batch["loss_mask"]
    if "sampled_ids" not in batch:
        return model.loss(model.logits(states), batch["y"], mask, label_smoothing)
    output = model.unembed or model.embed
    embedding = F.embedding(batch["sampled_ids"], output.weight)  # (B, ids, C)
    logits = torch.baddbmm(batch["logit_correction"][:, None], states, embedding.mT)
    places = batch["target_places"]
    estimate = model.loss(logits.detach(), places, mask)
    correction = batch["target_correction"].to(logits.dtype)
    logits.scatter_add_(2, places[..., None], correction[..., None])
    loss = model.loss(logits, places, mask)
    return loss + (estimate - loss).detach()  # the gradient of the one, and the value of the other


def sampled_loss(model: GPT, batch: Batch, args: Settings) -> dict[str, Tensor]:
    return {"loss": cross_entropy(model, model.states(batch["x"]), batch)}


def where_possible(
    model: GPT, rows: Rows, loss: Loss, tokens: np.ndarray, args: Settings, start: Start | None
) -> tuple[Rows, Loss]:
    """Rows that bring their sampled ids, and the loss for them; or else the `rows` and the `loss` as they came."""
    vocab, draw = model.config.vocab, args.softmax_draw
    eighths = 8 if draw == "uniform" else 5
    group = args.batch  # the rows that share a sample
    count = max(1024, args.batch * args.context * eighths // 8)  # the ids in it
    if draw == "groups":
        group = max(1, _GROUP // args.context)
        count = max(_GROUP, args.context) * 5 // 4
    why_not = _why_not(model, loss, count, args)
    if why_not:
        note(f"--fast keeps the full softmax, since {why_not}")
        return rows, loss
    note(f"--fast: sampled softmax over {count:,} of the {vocab:,} ids, so the loss is an estimate")
    frequency = _frequencies(tokens, vocab)
    steps = itertools.count(start.content["step"] if start and start.resumed else 0)

    def take(numbers: np.ndarray) -> Batch:
        """The ids are drawn on the host, by the seed and the step."""
        batch = rows.take(numbers)
        rng = np.random.default_rng([args.seed, next(steps), 1])
        samples = []
        for y in batch["y"].split(group):
            points = torch.from_numpy(rng.random(vocab))
            samples.append(_sample(y, points, count, frequency, draw))
        for name in samples[0]:
            batch[name] = torch.cat([sample[name] for sample in samples])
        return batch

    return rows._replace(take=take), sampled_loss


def _why_not(model: GPT, loss: Loss, count: int, args: Settings) -> str:
    if args.label_smoothing:
        return "label smoothing makes every id a target"
    if 2 * max(1024, count) > model.config.vocab:
        return "the vocabulary is small beside the sample"
    if not _is_the_same(model, loss, args):
        return "the model's logits or the loss have been edited, and must run as you wrote them"
    return ""


def _is_the_same(model: GPT, loss: Loss, args: Settings) -> bool:
    """Whether a sample of all the ids gives the loss and its gradient. Large random weights bring out small edits."""
    trial = copy.deepcopy(model).train()
    vocab, results = model.config.vocab, []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for p in trial.parameters():
            p.detach().normal_()
        x, y = torch.randint(vocab, (2, 1, min(16, args.context)))
        batch = {"x": x, "y": y, "loss_mask": torch.ones_like(y)}
        whole = _sample(y, torch.zeros(vocab), vocab, torch.ones(vocab), "groups")
        whole["sampled_ids"] = whole["sampled_ids"].flip(1)  # as in a real sample, an id's place is not the id
        whole["target_places"] = vocab - 1 - y
        for function, sample in [(loss, {}), (sampled_loss, whole)]:
            torch.manual_seed(0)  # for dropout
            losses = function(trial, batch | sample, args)
            trial.zero_grad()
            losses["loss"].backward()
            norm = torch.nn.utils.clip_grad_norm_(trial.parameters(), 1)
            results.append((len(losses), losses["loss"].item(), norm.item()))
    wanted, found = results
    return np.allclose(wanted, found, rtol=[0, 2e-6, 1e-3])


def _frequencies(tokens: np.ndarray, vocab: int) -> Tensor:
    """How often each id occurs, plus one. Two million tokens, evenly spaced, tell it well enough."""
    counts = np.ones(vocab, np.int64)
    stride = math.ceil(len(tokens) / 2**21)
    for start in range(0, len(tokens), 2**16 * stride):
        some = tokens[start::stride][: 2**16]
        counts += np.bincount(some, minlength=vocab)
        unmap_pages(tokens)
    return torch.from_numpy(counts)


def _sample(y: Tensor, points: Tensor, count: int, frequency: Tensor, draw: str) -> Batch:
    """The ids for a group of rows with these targets, and the corrections."""
    times = y.flatten().bincount(minlength=len(frequency))
    if draw == "uniform":
        ids, one_in = draw_uniformly(times > 0, points, count)
    else:
        ids, one_in = draw_by_frequency(times > 0, points, count, frequency)
    stands_for = torch.where(times[ids] == 0, one_in[ids], 1)
    is_alone = (times[y] == 1) & (draw == "groups")
    sample = {"sampled_ids": ids.expand(len(y), -1)}
    sample["logit_correction"] = stands_for.log().float().expand(len(y), -1)
    sample["target_places"] = torch.searchsorted(ids, y.contiguous())
    sample["target_correction"] = one_in[y].where(is_alone, 1).log().float()
    return sample


def draw_by_frequency(is_target: Tensor, points: Tensor, count: int, frequency: Tensor) -> tuple[Tensor, Tensor]:
    """The ids, and 1 / the probability of drawing each. Frequent ids, most of the softmax's sum, come more often."""
    vocab = len(frequency)
    while is_target.sum() > count * 7 // 8:  # seldom, and so the steps keep one shape, as a compiler needs
        count += count // 2
    if count >= vocab:
        return torch.arange(vocab), torch.ones(vocab)
    keys = torch.where(is_target, torch.inf, frequency / (1 - points))
    best = keys.topk(count + 1)  # priority sampling: the best key that is left out is the one that each had to beat
    one_in = best.values[-1] / frequency
    return best.indices[:-1].sort().values, one_in.clamp(min=1)


def draw_uniformly(is_target: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Draw all the ids that are not targets with the same probability."""
    best = (is_target + points).topk(count)  # the targets are above 1
    targets = int(is_target.sum())
    one_in = (len(points) - targets) / max(1, count - targets)
    return best.indices.sort().values, torch.full_like(points, one_in)
