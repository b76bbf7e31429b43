"""--minutes: time a few seconds of the real loop, and choose the depth and the budget that end at the deadline."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from model import GPT
from support import UserError
from support.cli.console import note
from support.corpus import Corpus
from support.machine import Machine
from support.runs.run import Run
from tokenizer import Tokenizer

_DEPTHS = (2, 3, 4, 6, 8, 12, 16, 24)


class _Enough(Exception):
    """Ends a timed loop."""


class Stopwatch(Run):
    """A run that keeps nothing but the seconds of each step. It goes on while `more(seconds)` is true."""

    def __init__(self, args: Any, machine: Machine, tok: Tokenizer, more: Callable[[list[float]], bool]) -> None:
        super().__init__(dataclasses.replace(args, steps=10**9, eval_every=10**9), machine, tok, {})
        self.first_step = 1  # so there is no validation before it
        self.seconds: list[float] = []
        self._more = more

    @contextlib.contextmanager
    def open(self, model: GPT, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        self._since = time.perf_counter()
        with contextlib.suppress(_Enough):
            yield

    def log(self, step: int, **numbers: Tensor | float) -> None:
        float(numbers["loss"])  # wait for the device
        self.seconds.append(time.perf_counter() - self._since)

    def save_if_due(self, done: int) -> None:
        if not self.machine.once(lambda: self._more(self.seconds)):
            raise _Enough
        self._since = time.perf_counter()


def timer(
    new_model: Callable[[Any], GPT], learn: Callable[[GPT, Corpus, Run], None], text: Corpus, machine: Machine
) -> Callable[[Any], float]:
    """A function from settings to tokens a second, which trains a model and throws it away."""

    def tokens_per_second(args: Any) -> float:
        enough = min(12, 3 * args.minutes)  # the first two steps only warm up
        watch = Stopwatch(args, machine, text.tokenizer, lambda seconds: len(seconds) < 5 or sum(seconds[2:]) < enough)
        learn(new_model(args), text, watch)
        gc.collect()  # a compiled model refers to itself, and would keep its memory
        return args.batch * args.context / statistics.median(watch.seconds[len(watch.seconds) // 2 :])

    return tokens_per_second


def plan(
    args: Any, text: Corpus, machine: Machine, deadline: float, derive: Callable[..., Any], speed: Callable[..., float]
) -> Any:
    """The settings with the deepest model that would still get a quarter of its usual budget, and its own budget.

    Compiling takes a minute for each shape. So the depths are timed without it, and only the chosen one is compiled.
    """

    def settled(depth: int, tokens: float | None, **fixed: Any) -> Any:
        return derive(dataclasses.replace(args, depth=depth, tokens=tokens, **fixed), len(text.train))

    def bare(trial: Any) -> Any:
        return dataclasses.replace(trial, dropout=args.dropout or 0.0, compile=False)

    def trained(trial: Any) -> int:
        return trial.steps * trial.batch * trial.context

    def affordable(trial: Any) -> float:
        """The tokens that there is time for, less the last validation. Every process must plan the same run."""
        tokens = max(1, 0.97 * speed(trial) * (deadline - time.monotonic()) - len(text.val))
        return machine.once(functools.partial(float, tokens))

    first, *deeper = [args.depth] if args.init or "depth" in args.given else _DEPTHS
    best = settled(first, affordable(bare(settled(first, 1e6 * args.minutes))))  # timed with a guessed budget
    for depth in deeper:
        trial, wanted = settled(depth, best.tokens), settled(depth, None).tokens / 4
        if trained(trial) < wanted:
            break
        try:
            tokens = affordable(bare(trial))
        except (UserError, torch.OutOfMemoryError):  # the user's --heads does not fit this width, or memory is short
            continue
        if tokens < wanted:
            break
        best = settled(depth, tokens)
    if args.compile:  # another batch or dropout would need another graph, so only the number of steps may change now
        best = settled(best.depth, affordable(best), batch=best.batch, dropout=best.dropout)
    elif best.dropout != (args.dropout or 0.0):  # there is time for so many epochs that it needs dropout: a slower step
        best = dataclasses.replace(settled(best.depth, affordable(best)), dropout=best.dropout)
    if best.tokens <= 1:
        note("getting ready has taken all the time, so this run is a single step: pass more --minutes")
    elif trained(best) < best.tokens:
        note("this will end early: more epochs on this text would only overfit it")
    return best
