"""Backpropagation from scratch: all that `loss.backward()` does, and one attention head trained with it.

    python -m lessons.backprop

Each operation remembers its inputs, and how to turn the loss's gradient by its output into the gradient by each input.
That is the chain rule. Going backwards from the loss, one pass finds every weight's gradient (Rumelhart et al. 1986).
The head's task is to name the character two places back, which it can do only by learning where to look.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

T, D, V = 10, 16, 26  # positions, the size of the head, and the number of different characters


class Tensor:
    """An array, and the inputs that made it. Each comes with its rule: a function from this gradient, g, to its own."""

    def __init__(self, data: np.ndarray, *inputs: tuple["Tensor", Callable[[np.ndarray], Any]]) -> None:
        self.data, self.inputs, self.grad = data, inputs, np.zeros(data.shape)

    def __matmul__(self, b: "Tensor") -> "Tensor":
        return Tensor(self.data @ b.data, (self, lambda g: g @ b.data.T), (b, lambda g: self.data.T @ g))

    def __add__(self, b: "Tensor") -> "Tensor":  # this and the next take two arrays of one shape
        return Tensor(self.data + b.data, (self, lambda g: g), (b, lambda g: g))

    def __mul__(self, b: "Tensor") -> "Tensor":
        return Tensor(self.data * b.data, (self, lambda g: g * b.data), (b, lambda g: g * self.data))

    def t(self) -> "Tensor":
        return Tensor(self.data.T, (self, lambda g: g.T))

    def sum(self) -> "Tensor":
        return Tensor(self.data.sum(), (self, lambda g: g))

    def log(self) -> "Tensor":
        return Tensor(np.log(self.data), (self, lambda g: g / self.data))

    def softmax(self, axis: int) -> "Tensor":  # raising one input raises its own probability, and lowers all the others
        p = np.exp(self.data - self.data.max(axis, keepdims=True))
        p /= p.sum(axis, keepdims=True)
        return Tensor(p, (self, lambda g: p * (g - (g * p).sum(axis, keepdims=True))))

    def history(self) -> list["Tensor"]:
        """All that went into this tensor, each once and after its own inputs, and then the tensor itself."""
        return [*dict.fromkeys(earlier for source, _ in self.inputs for earlier in source.history()), self]

    def backward(self) -> None:
        self.grad += 1  # the gradient of the loss by itself
        for tensor in reversed(self.history()):  # so that each gradient is complete before it is passed on
            for source, rule in tensor.inputs:
                source.grad += rule(tensor.grad)  # a tensor that was used twice gets the sum


def forward(weights: Sequence[Any], ids: np.ndarray, tensor: Callable[..., Any]) -> tuple[Any, Any]:
    """The loss on T characters, and the attention weights. `tensor` makes constants: our kind, or PyTorch's."""
    characters = np.eye(V)[ids]  # one-hot: a row of zeros, with a 1 at the id
    x = tensor(np.hstack([characters, np.eye(T)]))  # each position has its character and its place
    q, k, v = (x @ weight for weight in weights)
    causal_mask = tensor(np.triu(np.full((T, T), -np.inf), 1))
    attention = (q @ k.t() * tensor(np.full((T, T), D**-0.5)) + causal_mask).softmax(-1)
    targets = np.eye(T, k=-2) @ characters  # moved down by two rows, so the first two positions have none
    cross_entropy = ((attention @ v).softmax(-1).log() * tensor(-targets / (T - 2))).sum()
    return cross_entropy, attention


def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, 0.1, (V + T, size)) for size in (D, D, V)]  # these make the queries, keys and values
    for step in range(3001):
        ids = rng.integers(V, size=T)  # a random text, so that there is nothing to memorise
        ours = [Tensor(weight) for weight in weights]
        loss, attention = forward(ours, ids, Tensor)
        loss.backward()
        if step % 500 == 0:
            theirs = [torch.tensor(weight, requires_grad=True) for weight in weights]
            forward(theirs, ids, torch.tensor)[0].backward()
            gap = max(abs(a.grad - np.asarray(b.grad)).max() for a, b in zip(ours, theirs, strict=True))
            print(f"step {step:4}: loss {loss.data:.3f}. The gradients differ from PyTorch's by at most {gap:.0e}")
        weights = [weight.data - 1.0 * weight.grad for weight in ours]  # gradient descent, at a learning rate of 1
    print("\nHow much each position (a row) attends to each other (a column), in percent:")
    for row in attention.data:
        print("".join(f"{share:4.0f}" if share >= 0.5 else "   ." for share in 100 * row))


if __name__ == "__main__":
    main()
