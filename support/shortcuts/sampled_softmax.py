"""Sampled softmax (Jean et al. 2014, arXiv:1412.2007): train on the logits of a part of the vocabulary.

The logits of the whole vocabulary are most of a small model's work, and most of them hardly matter. So keep every id
that is a target in the batch, and a random few of the others. An id that had one chance in 10 to be drawn stands for
10: adding log 10 to its logit, its correction, keeps the softmax's sum right on average. The training loss is then an
estimate, and a little low. Validation uses every id.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model import GPT
from support.cli.settings import PretrainingSettings
from support.runs.run import Run

_S = TypeVar("_S", bound=PretrainingSettings)
_Batch = dict[str, Tensor]
_Take = Callable[[np.ndarray], _Batch]


def cross_entropy(model: GPT, states: Tensor, batch: _Batch) -> Tensor:
    """The model's own loss, as if the sampled ids were the whole vocabulary."""
    embedding = (model.unembed or model.embed).weight.index_select(0, batch["sampled_ids"][0])
    logits = F.linear(states, embedding, batch["logit_correction"][0])
    return model.loss(logits, batch["target_places"], batch["loss_mask"])


def added_to(take: _Take, tokens: np.ndarray, model: GPT, run: Run[_S]) -> _Take:
    """`take` with sampled ids in each batch. They are drawn on the host, by the seed and the step."""
    args, vocab = run.args, model.config.vocab
    count = max(1024, args.batch * args.context * (8 if args.softmax_draw == "uniform" else 5) // 8)
    if why := _why_not(model, count, args.label_smoothing):
        run.to_say.append(f"--fast keeps the full softmax, since {why}")
        return take
    run.to_say.append(
        f"--fast: sampled softmax over {count:,} of the {vocab:,} ids, so the training loss is an estimate"
    )
    run.flops_saved = 6 * model.config.width * (vocab - count)
    frequency = torch.from_numpy(1 + np.bincount(tokens[:: -(-len(tokens) // 2**21)], minlength=vocab))

    def take_and_sample(numbers: np.ndarray) -> _Batch:
        batch = take(numbers)
        is_target = batch["y"].flatten().bincount(minlength=vocab) > 0
        points = torch.from_numpy(np.random.default_rng([args.seed, run.steps_done, 1]).random(vocab))
        if args.softmax_draw == "uniform":
            ids, correction = draw_uniformly(is_target, points, count)
        else:
            ids, correction = draw_by_frequency(is_target, points, count, frequency)
        places = torch.searchsorted(ids, batch["y"].contiguous())
        return batch | {"sampled_ids": ids[None], "logit_correction": correction[None], "target_places": places}

    return take_and_sample


@torch.no_grad()
def _why_not(model: GPT, count: int, label_smoothing: float) -> str:
    embedding = (model.unembed or model.embed).weight
    states = 1000 * torch.randn(1, 1, embedding.size(1), generator=torch.Generator().manual_seed(0))  # shows up a cap
    if not torch.allclose(model.logits(states), F.linear(states, embedding), rtol=1e-4, atol=1e-4):
        return "GPT.logits has been changed, and must run as you wrote it"
    if label_smoothing:
        return "label smoothing makes every id a target"
    return "sampling would save less than half of this vocabulary" if 2 * count > len(embedding) else ""


def draw_by_frequency(is_target: Tensor, points: Tensor, count: int, frequency: Tensor) -> tuple[Tensor, Tensor]:
    """Frequent ids make up most of the softmax's sum, so drawing them more often estimates it from fewer."""
    while is_target.sum() > count * 7 // 8:  # seldom, and so the steps keep one shape, as a compiler needs
        count += count // 2
    if count >= len(frequency):
        return torch.arange(len(frequency)), torch.zeros(len(frequency))
    keys = torch.where(is_target, torch.inf, frequency / (1 - points))
    best = keys.topk(count + 1)  # priority sampling: the best key that is left out is the one that each had to beat
    ids = best.indices[:-1].sort().values
    return ids, torch.where(is_target[ids], 0.0, (best.values[-1] / frequency[ids]).clamp(min=1).log()).float()


def draw_uniformly(is_target: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Draw all the ids that are not targets with the same probability."""
    ids, targets = (is_target + points).topk(count).indices.sort().values, int(is_target.sum())  # targets are above 1
    return ids, torch.where(is_target[ids], 0.0, math.log((len(points) - targets) / max(1, count - targets)))
