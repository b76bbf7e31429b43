"""A reward for an opening paragraph and then another. The pairs and prompts beside it are model-written."""

import re


def reward(question: str, reply: str, answer: str) -> float:
    return float(bool(re.match(r"(\S+ ){3,}\S+\n\n.*[a-z]{3}", reply)))
