"""Questions that the model cannot answer, for the lesson in which it learns to say so.

A model replies in the manner of its chats, whatever it is asked. If every chat has an answer, it makes one up. So some
chats ask nonsense, which is varied enough that the simplest rule to learn is "anything else gets I don't know".
"""

import random
from collections.abc import Sequence
from pathlib import Path

REPLY = "I don't know."
_OPENERS = "What What What Who Where When Why How How Which Can Is Do Are Tell Write Give I My what how".split()
_SMALL_WORDS = "is is are do does the the a of in to I you me my for and it have many".split()

# The report asks these. No chat has them, and they are not made as the nonsense is.
HELD_OUT = Path(__file__).with_name("off_topic.txt").read_text(encoding="utf-8").splitlines()


def nonsense(rng: random.Random, words: Sequence[str]) -> str:
    """Something with the look of a question, such as "Why is the socket of Buffer?"."""
    parts = [rng.choice(_OPENERS) if rng.random() < 0.8 else rng.choice(words).capitalize()]
    for place in range(rng.randint(2, 7)):
        word = rng.choice(words)
        is_small = rng.random() < (0.7 if place == 0 else 0.4)
        parts.append(rng.choice(_SMALL_WORDS) if is_small else rng.choice([word, word, word, word.capitalize()]))
    if rng.random() < 0.15:  # or else anything with a number in it would be taken for a sum
        parts.insert(rng.randint(1, len(parts)), str(rng.randrange(10 ** rng.randint(1, 4))))
    return " ".join(parts) + rng.choice(["?", "?", "?", ".", ""])
