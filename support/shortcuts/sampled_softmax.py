"""Sampled softmax (Jean et al. 2014, arXiv:1412.2007): train on the logits of a part of the vocabulary.

The logits of the whole vocabulary are most of a small model's work, and most of them hardly matter. So keep every id
that is a target in the batch, and a random few of the others. An id that had one chance in 10 to be drawn stands for
10: adding log 10 to its logit, its `boost`, keeps the softmax's sum right on average. `y` becomes a place in the
`shortlist` of kept ids. The training loss is then an estimate, and a little low. Validation uses every id.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

_Batch = dict[str, Tensor]
Sampler = Callable[..., _Batch] | Literal[False]  # called with a batch and `rng`
SHARED = ("shortlist", "boost")  # what this adds to a batch. Each belongs to all of its rows


def kept_ids(args: Any, vocab: int) -> int:
    """How many ids a step of this run keeps. Sampling pays only where it saves half."""
    if getattr(args, "full_softmax", True) or args.label_smoothing or args.plain:  # smoothing makes every id a target
        return vocab
    tokens = args.batch * args.context
    length = max(1024, tokens if args.softmax_draw == "uniform" else tokens * 5 // 8)
    return length if 2 * length <= vocab else vocab


def sampler(args: Any, tokens: np.ndarray, vocab: int) -> Sampler:
    """The function that prepares this run's batches for sampled softmax, if it uses that."""
    if (length := kept_ids(args, vocab)) == vocab:
        return False
    if args.softmax_draw == "uniform":
        return functools.partial(with_shortlist, vocab=vocab)
    frequency = 1 + np.bincount(tokens[:: -(-len(tokens) // 2**21)], minlength=vocab)
    return functools.partial(_by_frequency, frequency=torch.from_numpy(frequency), length=length)


def _by_frequency(batch: _Batch, frequency: Tensor, length: int, rng: np.random.Generator) -> _Batch:
    """Frequent ids make up most of the softmax's sum, so drawing them more often estimates it from fewer."""
    is_target = batch["y"].flatten().bincount(minlength=len(frequency)) > 0
    while is_target.sum() > length * 7 // 8:  # seldom, and so the steps keep one shape, as a compiler needs
        length += length // 2
    if length >= len(frequency):
        return batch
    lots = torch.where(is_target, torch.inf, frequency / torch.from_numpy(1 - rng.random(len(frequency))))
    best = lots.topk(length + 1)  # priority sampling: the best lot that is left out is the one that each had to beat
    ids = best.indices[:-1].sort().values
    boost = torch.where(is_target[ids], 0.0, (best.values[-1] / frequency[ids]).clamp(min=1).log())
    return _on(batch, ids, boost.float())


def with_shortlist(batch: _Batch, vocab: int, rng: np.random.Generator) -> _Batch:
    """Draw all the ids that are not targets with the same probability."""
    length = max(1024, batch["y"].numel())  # room for every target, and the same shape at each step
    if 2 * length > vocab:
        return batch
    is_target = batch["y"].flatten().bincount(minlength=vocab) > 0
    lots = is_target + torch.from_numpy(rng.random(vocab))  # a target draws above 1, so it is always kept
    ids, targets = lots.topk(length).indices.sort().values, int(is_target.sum())
    return _on(batch, ids, torch.where(is_target[ids], 0.0, math.log((vocab - targets) / max(1, length - targets))))


def _on(batch: _Batch, ids: Tensor, boost: Tensor) -> _Batch:
    return batch | {"y": torch.searchsorted(ids, batch["y"].contiguous()), "shortlist": ids, "boost": boost}
