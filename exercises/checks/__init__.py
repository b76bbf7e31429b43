"""The exercises' checks. Reading them gives the answers away.

Each returns a few words on what it found, or raises Wrong with a hint. Where it can, it compares with the real code.
"""

import doctest
import importlib
import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model import GPT, Config

NO_GRADIENT = "The result is right, but no gradient flows through it. Do not use .item(), .detach() or float()."


class Wrong(Exception):
    """What to tell the learner."""


def yours(name: str) -> Any:
    """Imported only when it is checked, so that a syntax error in one exercise does not stop the others."""
    return importlib.import_module(f"exercises.{name}")


def expect(condition: Any, hint: str) -> None:
    if not condition:
        raise Wrong(hint)


def close(a: Tensor, b: Any) -> Any:
    return (a - b).abs().max() < 1e-3


def shaped(result: Any, *shape: int) -> Tensor:
    expect(isinstance(result, Tensor), f"Your function must return a tensor, and it returns {type(result).__name__}.")
    expect(result.shape == shape, f"The result should have the shape {shape}, and it has {tuple(result.shape)}.")
    return result


def compare(yours: Any, right: Any, mistakes: dict[str, Any], case: str) -> None:
    """`mistakes` has the hints for some common ones, each with the result that it leads to."""
    for hint, result in mistakes.items():
        expect(not close(yours, result), hint)
    agree(yours, right, f"{case} should give\n{right}\nand yours gives\n{yours}")


def agree(result: Any, right: Any, hint: str) -> None:
    """For numbers, tensors, and lists or dictionaries of them."""
    try:
        torch.testing.assert_close(result, right, rtol=1e-3, atol=1e-4, check_dtype=isinstance(right, Tensor))
    except (AssertionError, TypeError) as difference:
        details = str(difference).split("!\n\n")[-1]  # without the headline, "Tensor-likes are not close!"
        summary, *_ = details.splitlines()  # such as two shapes that differ, or how many numbers do
        raise Wrong(f"{hint}\n(Compared with the right result: {summary})") from None


def try_examples(task: Any, code: Any) -> None:
    """Run the worked examples in a task's docstring. The hint is the paragraph of the first one that fails.

    Numbers are compared, and not what is printed, so neither rounding nor a learner's own `print` matters.
    """
    names = dict(vars(code))
    for paragraph in inspect.cleandoc(task.__doc__).split("\n\n"):
        for example in doctest.DocTestParser().get_examples(paragraph):
            if not example.want:
                exec(example.source, names)
                continue
            result = eval(example.source, names)
            hint = f"This example fails:\n\n{paragraph}\nYours gives:\n{result}"
            if isinstance(result, Tensor):
                result = result.double().tolist()
            agree(result, eval(example.want), hint)


def random_model(kind: Any = GPT, vocab: int = 50, **config: Any) -> GPT:
    """A small model with no weight left at zero, so that every part of it matters."""
    model = kind(Config(vocab, context=32, width=32, **config))
    for p in model.parameters():
        torch.nn.init.normal_(p, mean=p.ndim == 1, std=0.2)
    return model.eval()


def random_batch() -> dict[str, Tensor]:
    x, y = torch.randint(50, (2, 2, 4))
    mask = torch.arange(8).view(2, 4) >= 2  # the first two positions do not count
    return {"x": x, "y": y, "loss_mask": mask.long()}


class Task(NamedTuple):
    """A function of exercises.build: the student's, the real one, and the student's file. A method takes its `self`."""

    yours: Any
    real: Any
    code: Any

    def module(self, name: str, **config: Any) -> Any:
        """A part of a random model, of the student's own classes, which may have helpers."""
        return random_model(self.code.GPT, **config).get_submodule(name)

    def through(self, use: Callable[..., Any]) -> "Task":
        """To compare what `use(the function, ...)` returns."""
        return Task(partial(use, self.yours), partial(use, self.real), self.code)

    def compare(self, hint: str, *inputs: Any) -> None:
        right = self.real(*deepcopy(inputs))
        result = self.yours(*deepcopy(inputs))
        agree(result, right, hint)
        if getattr(right, "requires_grad", False):
            expect(result.requires_grad, NO_GRADIENT)
            result.sum().backward()  # which fails if a tensor that it needs was changed in place
