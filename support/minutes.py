"""--minutes: time a few steps, and make the run as large as there is time for."""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from support import UserError
from support.checkpoint import Start
from support.console import note
from support.corpus import Corpus
from support.machine import Machine

if TYPE_CHECKING:
    import sft
    import train

_STARTUP = 4  # the seconds that Python and torch take, before the machine is set up
_DEPTHS = [3, 4, 6, 8, 12, 16, 24]  # to try, after 2


class Stopwatch:
    """Hands out the numbers of steps until enough of them have been timed."""

    def __init__(self, args: Any, machine: Machine) -> None:
        self.minutes, self.machine = args.minutes, machine
        self.seconds: list[float] = []

    def __iter__(self) -> Iterator[int]:
        enough = min(12, 0.5 + self.minutes / 2)  # seconds, after two steps to warm up
        for n in itertools.count():
            began = time.perf_counter()
            yield n
            self.machine.wait()
            self.seconds.append(time.perf_counter() - began)
            if self.machine.on_rank_zero(lambda: len(self.seconds) >= 4 and sum(self.seconds[2:]) >= enough):
                return

    def steps_left(self) -> float:
        """How many such steps fit in what is left of the time. Every process gets the same answer."""
        deadline = self.machine.started - _STARTUP + 60 * self.minutes
        each = statistics.median(self.seconds[len(self.seconds) // 2 :])
        return self.machine.on_rank_zero(lambda: (deadline - time.monotonic()) / each)


def plan(
    args: train.Settings,
    text: Corpus,
    start: Start | None,
    machine: Machine,
    rules: Callable[..., train.Settings],  # train.derive
    set_up: Callable[..., Any],
    rehearse: Callable[..., float],
) -> train.Settings:
    """The deepest model that still gets half of its usual tokens, and as many tokens as there is time for."""

    def derive(trial: train.Settings) -> train.Settings:
        return rules(trial, len(text.train), machine, start)

    def timed(trial: train.Settings, **kept: Any) -> train.Settings:
        with contextlib.redirect_stderr(io.StringIO()):  # its notes are the real run's to print
            steps = 0.97 * rehearse(*set_up(trial, text, start, machine), trial, machine)
        gc.collect()  # a compiled model refers to itself, and would keep its memory
        tokens = steps * trial.batch * trial.context - len(text.val)
        return derive(args.pin(depth=trial.depth, tokens=max(1.0, tokens), **kept))

    guess = derive(replace(args, depth=args.depth or 2, tokens=2e6 * (args.minutes or 0)))
    best = timed(replace(guess, compile=False))  # compiling takes a minute for each shape
    for depth in [] if args.depth else _DEPTHS:
        usual = derive(replace(args, depth=depth)).tokens
        wanted = min(usual / 2, 8 * len(text.train))  # a small text allows fewer, and a quarter will do then
        if wanted < usual / 4 or best.tokens * best.depth / depth < wanted:  # each block takes time: no need to try
            break
        try:
            trial = timed(derive(replace(args, depth=depth, tokens=best.tokens, compile=False)))
        except UserError:  # the user's --heads may not fit this width, or memory may be short
            break
        if trial.tokens < wanted:
            break
        best = trial
    if best.compile or best.dropout:  # these change the speed, so time the chosen model as it will really run
        best = timed(best, batch=best.batch, dropout=best.dropout)

    if best.steps * best.batch * best.context >= 8 * len(text.train):
        note("this may end early: more epochs on this text would only overfit it")
    elif best.steps == 1:
        note("getting ready has taken all the time, so this run is a single step: pass more --minutes")
    return best


def fine_tuning_steps(steps_left: float, usual: sft.Settings) -> int:
    """`usual` has the settings that the run would have without --minutes. The steps were timed without replay."""
    steps_left *= 0.85  # the rest of the time is for validating, saving and the replies
    if usual.replay:  # it adds tokens to each step, and writing them takes about a quarter as long again
        steps_left /= 1.25 * (1 + usual.replay)
    steps = max(1, int(steps_left))
    if steps < usual.steps:
        note(f"there is time for {steps:,} of the usual {usual.steps:,} steps, so it will learn the chats less well")
    elif steps > 2 * usual.steps:
        note("this will end early: more than twice the usual steps would only overfit the chats")
    return min(steps, 2 * usual.steps)
