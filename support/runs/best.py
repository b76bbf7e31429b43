"""The checkpoint with the lowest validation loss, which is kept only if the run overfits and ends clearly worse."""

from __future__ import annotations

import math
from typing import NamedTuple


class Score(NamedTuple):
    step: int
    val: float
    bpb: float

    def same_text(self, other: Score) -> bool:
        """Only losses on the same text compare, and a large validation set is only sampled until the last step.

        The loss per token over the bits per byte depends on the text alone, and so tells one text from another.
        """
        return math.isclose(self.val * other.bpb, other.val * self.bpb, rel_tol=1e-9)


class Best:
    """The lowest validation loss so far, and the latest one that compares with it."""

    def __init__(self, state: list[list[float]] | None) -> None:
        self.scores = [Score(int(step), val, bpb) for step, val, bpb in state or []]  # none yet, or those two

    def state(self) -> list[list[float]]:
        return [list(score) for score in self.scores]

    def beaten_by(self, new: Score, is_last: bool) -> bool:
        """Take note of a score, and tell whether its weights are the ones to keep."""
        if self.scores and new.same_text(self.scores[0]):
            self.scores = [min(self.scores[0], new, key=lambda score: score.val), new]
        elif not is_last:
            self.scores = [new, new]
        return not is_last and self.scores[0] is new

    def clearly_better_earlier(self) -> tuple[Score, Score] | None:
        if self.scores and self.scores[1].val - self.scores[0].val > max(0.05, 0.05 * self.scores[0].val):
            return self.scores[0], self.scores[1]
        return None
