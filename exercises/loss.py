"""Exercise 3: the loss. Check it with `python -m exercises.check 3`."""

import torch


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor, loss_mask: torch.Tensor) -> torch.Tensor:
    """The mean of -log(the probability that the logits give the target), over the positions where loss_mask is 1.

    logits      (B rows, T positions, V ids). Their softmax gives the probabilities
    targets     (B, T): the id that really came next at each position
    loss_mask   (B, T): 1 or 0

    Return one number, as a tensor, and use the natural logarithm. Do not call torch's own cross_entropy.
    Useful: `logsumexp` or `log_softmax`, and `gather`.
    """
    raise NotImplementedError
