"""Exercise 5: top-p, or nucleus, sampling. Check it with `python -m exercises.check 5`."""

import torch


def top_p(probabilities: torch.Tensor, p: float) -> torch.Tensor:
    """Keep the fewest of the likeliest tokens whose probabilities add up to at least p, and give all the others 0.

    `probabilities` has the shape (V ids). Return a new tensor with the ids in the same order, scaled to add up to 1.
    With p = 0.7, [0.1, 0.6, 0.2, 0.1] becomes [0, 0.75, 0.25, 0].

    Useful: `sort`, which also returns where each value came from, and `cumsum`. A plain loop is fine too.
    """
    raise NotImplementedError
