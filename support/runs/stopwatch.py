"""Timing the real loop for a few seconds, for --minutes and the benchmarks."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import statistics
import time
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

from model import GPT
from support.cli.settings import RunSettings
from support.machine import Machine
from support.runs.run import Run
from tokenizer import Tokenizer

_S = TypeVar("_S", bound=RunSettings)
_STARTUP = 4  # the seconds that Python and torch take, before the machine is set up


class _Enough(Exception):
    """Ends a timed loop."""


class Stopwatch(Run[_S]):
    """A run that keeps nothing but the seconds of each step. After two to warm up, it goes on for `enough` seconds."""

    def __init__(self, args: _S, machine: Machine, tok: Tokenizer, enough: float | None = None) -> None:
        super().__init__(args, machine, tok, {})
        self.args = dataclasses.replace(args, steps=10**9, eval_every=10**9)  # type: ignore[arg-type]
        self.first_step = 1  # so there is no validation before it
        self.seconds: list[float] = []
        self._enough = min(12, 3 * (args.minutes or 0)) if enough is None else enough

    @contextlib.contextmanager
    def open(self, model: GPT, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        self._since = time.perf_counter()
        with contextlib.suppress(_Enough):
            yield

    def log(self, step: int, **numbers: Tensor | float) -> None:
        float(numbers["loss"])  # wait for the device
        self.seconds.append(time.perf_counter() - self._since)

    def save_if_due(self, done: int) -> None:
        if self.machine.on_rank_zero(lambda: len(self.seconds) >= 4 and sum(self.seconds[2:]) >= self._enough):
            raise _Enough
        self._since = time.perf_counter()

    def step_seconds(self) -> float:
        return statistics.median(self.seconds[len(self.seconds) // 2 :])

    def steps_left(self) -> float:
        """How many such steps fit in what is left of --minutes. Every process gets the same answer."""
        gc.collect()  # a compiled model refers to itself, and would keep its memory
        deadline = self.machine.started - _STARTUP + 60 * (self.args.minutes or 0)
        return self.machine.on_rank_zero(lambda: (deadline - time.monotonic()) / self.step_seconds())
