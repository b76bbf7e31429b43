"""Sums and word problems for the default chats, each with its working.

A transformer does a fixed amount of computation for each token, and a small one cannot add 347 and 285 in one go. It
can if it first writes out the columns, from the right, because each step is then easy and can read the one before.
This is a scratchpad (Nye et al. 2021, arXiv:2112.00114), or chain of thought:

    7+5+0=12,4+8+1=13,3+2+1=6. It is 632.
"""

import hashlib
import random
from collections.abc import Sequence
from typing import NamedTuple

_SUMS = ["What is {} + {}?", "What is {} + {}?", "What is {}+{}?", "what is {}+{}", "{} + {}", "{}+{}"]
_STORIES = ["I have {} {things} and get {} more. How many do I have?"]
_THINGS = ["apples", "cards", "pens", "boxes"]
_NUMBERS = {1: range(10), 2: range(10, 100), 3: range(100, 1000)}  # by their count of digits


class Problem(NamedTuple):
    question: str
    worked: str  # the reply that goes column by column, and ends in the sum
    answer: int


def is_held_out(case: str) -> bool:
    """One case in ten is never taught. Its own text decides, so no seed or count can move it to the other side."""
    return hashlib.sha256(case.encode()).digest()[0] % 10 == 0


def bare(number: int) -> str:
    """The reply that gives a number and no working."""
    return f"It is {number}."


def worked(a: int, b: int) -> str:
    """The reply that adds each column's two digits and its carry, from the right, and then gives the sum."""
    columns, carry = [], 0
    for place in range(len(str(max(a, b)))):
        top, bottom = a // 10**place % 10, b // 10**place % 10
        total = top + bottom + carry
        columns.append(f"{top}+{bottom}+{carry}={total}")
        carry = total // 10
    return f"{','.join(columns)}. {bare(a + b)}"


def sums(count: int, seed: int = 0, held_out: bool = False) -> list[Problem]:
    """Questions such as "What is 347 + 285?", on numbers of one to three digits."""
    return _problems(_SUMS, [1, 2, 2, 3, 3], count, random.Random(f"sums {seed}"), held_out)


def word_problems(count: int, seed: int = 0, held_out: bool = False) -> list[Problem]:
    """Sums told as a story, on numbers of two or three digits, which are too long to guess."""
    return _problems(_STORIES, [2, 3, 3], count, random.Random(f"word problems {seed}"), held_out)


def _problems(
    phrasings: Sequence[str], lengths: Sequence[int], count: int, rng: random.Random, held_out: bool
) -> list[Problem]:
    found: list[Problem] = []
    while len(found) < count:
        a, b = (rng.choice(_NUMBERS[digits]) for digits in rng.choices(lengths, k=2))
        if is_held_out(f"{min(a, b)}+{max(a, b)}") == held_out:  # a + b and b + a are one case
            question = rng.choice(phrasings).format(a, b, things=rng.choice(_THINGS))
            found.append(Problem(question, worked(a, b), a + b))
    return found
