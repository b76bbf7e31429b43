"""The checks of the exercises in which a function is written from nothing. Each begins with its worked examples."""

from typing import Any

import torch

from exercises.checks import NO_GRADIENT, close, expect, try_examples, yours
from extras import rl


def tried(exercise: str, name: str = "") -> Any:
    """The learner's function, once it has passed the examples in its own docstring."""
    code = yours(exercise)
    function = getattr(code, name or exercise)
    expect(">>>" in str(function.__doc__), "Put the docstring back: the check runs its examples.")
    try_examples(function, code)
    return function


def bpe_merge() -> str:
    tried("bpe_merge", "commonest_pair")
    tried("bpe_merge", "merge")
    return "Those two steps, repeated, are all of BPE. Now read lessons/bpe.py."


def bits_per_byte() -> str:
    tried("bits_per_byte")
    return "Now compare yours with the last line of train.evaluate."


def dpo_loss() -> str:
    function = tried("dpo_loss")
    log_p = torch.zeros(4, 2, requires_grad=True)
    expect(function(*log_p, 0.1).requires_grad, NO_GRADIENT)
    return "Now compare yours with dpo_loss in extras/dpo.py."


def advantages() -> str:
    function = tried("advantages")
    rewards = torch.randn(3, 4)
    right = rl.advantages(rewards)
    result = function(rewards)
    equal = close(result, right) or close(result, right * (4 / 3) ** 0.5)  # a variance may divide by G - 1 or by G
    expect(equal, "Take each group's mean from its rewards, and divide by its standard deviation.")
    return "It equals `advantages` in extras/rl.py. Now read there how grpo_loss uses them."
