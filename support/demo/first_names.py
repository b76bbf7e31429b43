"""First names, for the lesson in which the model must find a name earlier in the chat and copy it.

Given a few hundred names, a model learns them by heart and fails on the next one. Given a new name in every chat, it
can only learn to copy, as an induction head does (Olsson et al. 2022, arXiv:2209.11895). So most names are made up.
"""

import random
from collections.abc import Sequence
from pathlib import Path

# The report asks about these, and no chat has them.
HELD_OUT = Path(__file__).with_name("names_held_out.txt").read_text(encoding="utf-8").split()
_TAUGHT = Path(__file__).with_name("names_taught.txt").read_text(encoding="utf-8").split()
_CONSONANTS = [*"bcdfghjklmnprstvwyzlmnrst", "", "ch", "sh", "th", "st", "br", "dr", "fr", "gr", "tr", "ll", "nd"]
_VOWELS = [*"aaaeeiioou", "y", "ia", "ie", "ai", "ea", "ou"]


def to_teach(rng: random.Random, words: Sequence[str]) -> str:
    """A real name, two halves of real ones, random syllables, or one of `words`. It is never a held-out name."""
    first, second = rng.sample(_TAUGHT, 2)
    spliced = first[: rng.randint(1, 4)] + second[-rng.randint(2, 4) :]
    syllables = "".join(rng.choice(_CONSONANTS) + rng.choice(_VOWELS) for _ in range(rng.randint(2, 3)))
    syllables += rng.choice(["", rng.choice(_CONSONANTS)])
    name = rng.choices([first, spliced, syllables, rng.choice(words)[:8]], weights=[1, 3, 3, 3])[0].capitalize()
    return to_teach(rng, words) if name in HELD_OUT else name
