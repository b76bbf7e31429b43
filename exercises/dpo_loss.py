"""Exercise 6: direct preference optimisation. Check it with `python -m exercises.check 6`."""

import torch


def dpo_loss(
    chosen: torch.Tensor,
    rejected: torch.Tensor,
    reference_chosen: torch.Tensor,
    reference_rejected: torch.Tensor,
    beta: float,
) -> torch.Tensor:
    """The mean, over B pairs of replies, of -log(the probability that the chosen reply is preferred).

    Each tensor has the shape (B), and holds the log of the probability of a whole reply: the first two by the model
    that is learning, and the other two by the reference model, which is the model as it began.

    1. A reply's implicit reward is beta * log(its probability by the model / its probability by the reference model).
    2. The chosen reply is preferred with the probability sigmoid(its reward - the rejected reply's reward).

    Useful: `torch.nn.functional.logsigmoid`.
    """
    raise NotImplementedError
