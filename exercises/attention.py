"""Exercise 2: causal attention. Check it with `python -m exercises.check 2`."""

import torch


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """For each position, a weighted mean of the values at that position and those before it.

    The queries, the keys, the values and the result all have the shape (B rows, H heads, T positions, D channels).

    1. The attention score of position i for position j is the dot product of query i and key j, divided by sqrt(D).
    2. The causal mask rules out every j after i.
    3. A softmax turns each position's scores into weights that add up to 1.

    Useful: `@`, `transpose`, `torch.ones(T, T).tril()`, `masked_fill` and `softmax`.
    `masked_fill` needs a mask of True and False, and fills where it is True: those are the scores to rule out.
    """
    raise NotImplementedError
