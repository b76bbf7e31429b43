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

    While the model equals the reference model, both rewards are 0, and the loss is log(2). The inputs are logs already:
    >>> low, high = torch.tensor([-3.0]), torch.tensor([-1.0])
    >>> dpo_loss(high, low, high, low, beta=1)
    0.6931

    The chosen reply has gained 2, so the loss is lower. If yours is higher, the margin is the wrong way round:
    >>> dpo_loss(high, low, low, low, beta=1)
    0.1269

    beta belongs inside the sigmoid, and here the rejected reply has lost 2:
    >>> dpo_loss(low, low, low, high, beta=0.5)
    0.3133

    Take the loss of each pair first, here 0.1269 and 0.6931, and their mean last:
    >>> dpo_loss(torch.tensor([-1.0, -3]), *low.repeat(3, 2), beta=1)
    0.41

    The sigmoid of a margin of -200 is rounded to 0, so use logsigmoid:
    >>> dpo_loss(low, high, high, high, beta=100)
    200
    """
    raise NotImplementedError
