"""Exercise 7: the advantages of GRPO. Check it with `python -m exercises.check 7`."""

import torch


def advantages(rewards: torch.Tensor) -> torch.Tensor:
    """By how many standard deviations each reply's reward lies above the mean of its own group.

    The rewards and the result have the shape (B prompts, G replies to each). A row is a group.
    Useful: `mean` and `std`, with `dim` and `keepdim`.

    Compare a reply with its own row, and not with its column or the whole batch:
    >>> rewards = torch.tensor([[1.0, 0, 0], [5, 9, 9]])
    >>> advantages(rewards).sign()
    [[1, -1, -1], [-1, 1, 1]]

    Divide by the standard deviation, not by the variance, so that the rewards' scale makes no difference:
    >>> advantages(10 * rewards) / advantages(rewards)
    [[1, 1, 1], [1, 1, 1]]

    Where all earned the same, each gets 0. Their standard deviation is 0, so add a tiny number to it:
    >>> advantages(torch.ones(1, 3))
    [[0, 0, 0]]
    """
    raise NotImplementedError
