"""Exercise 7: the advantages of GRPO. Check it with `python -m exercises.check 7`."""

import torch


def advantages(rewards: torch.Tensor) -> torch.Tensor:
    """By how many standard deviations each reply's reward lies above the mean of its own group.

    The rewards and the result have the shape (B prompts, G replies to each). A row is a group.
    Where all the replies of a group earned the same, none was better than another, and each gets 0.

    Useful: `mean` and `std`, with `dim` and `keepdim`.
    """
    raise NotImplementedError
