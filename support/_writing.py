"""Continuing many prompts at once. For one token a model must read all its weights, and a batch shares that cost.

The rows advance together, a column at a time. A row takes the tokens of its prompt for as long as it has any, and then
the model's, so there is no padding. What all the prompts begin with, such as a system text, is read only once.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from model import GPT
from support.cli.console import progress


@torch.no_grad()
def continue_all(
    model: GPT,
    prompts: Sequence[list[int]],
    stop: Collection[int],
    max_tokens: int,
    longest: int | None = None,  # a limit on a prompt and what follows it together. The context is one anyway
    temperature: float = 0.0,  # 0 takes the likeliest id
    seed: int = 0,
) -> list[list[int]]:
    """The ids that follow each prompt, up to and with one in `stop`."""
    device = next(model.parameters()).device
    at_once = 1 if model.config.kind != "gpt" else 32 if device.type == "cpu" else 128
    draw = functools.partial(_draw, temperature=temperature, generator=torch.Generator().manual_seed(seed))
    longest = min(longest or model.config.context + 1, model.config.context + 1)
    limits = [min(max_tokens, longest - len(prompt)) for prompt in prompts]
    order = sorted((i for i, limit in enumerate(limits) if limit > 0), key=lambda i: len(prompts[i]))
    written: dict[int, list[int]] = {}
    model.eval()
    for start in progress(iterable=range(0, len(order), at_once), desc="writing", unit="batch"):
        some = order[start : start + at_once]
        ids = _together(model, [prompts[i] for i in some], [limits[i] for i in some], stop, draw)
        written.update(zip(some, ids, strict=True))
    return [written.get(i, []) for i in range(len(prompts))]


def _draw(logits: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    """Logits (B, V) to ids (B, 1) on the CPU."""
    if temperature == 0:
        return logits.argmax(-1, keepdim=True).cpu()
    ends = (logits / temperature).softmax(-1).cpu().cumsum(-1)
    return torch.searchsorted(ends, (1 - torch.rand(len(ends), 1, generator=generator)) * ends[:, -1:])


def _together(
    model: GPT, prompts: list[list[int]], limits: list[int], stop: Collection[int], draw: Callable[[Tensor], Tensor]
) -> list[list[int]]:
    device, cache = next(model.parameters()).device, model.new_cache()
    written: list[list[int]] = [[] for _ in prompts]
    columns = list(zip(*prompts, strict=False))  # as many as the shortest prompt has
    shared = list(itertools.takewhile(lambda column: len(prompts) > 1 and len(set(column)) == 1, columns[:-1]))
    if shared:
        model.states(torch.tensor([prompts[0][: len(shared)]], device=device), cache=cache)
        for one in cache:
            one.k, one.v = one.k.repeat(len(prompts), 1, 1, 1), one.v.repeat(len(prompts), 1, 1, 1)
    new, place, going = torch.tensor(columns[len(shared) :]).T, len(columns), set(range(len(prompts)))
    while going:
        new = draw(model.logits(model.states(new.to(device), cache=cache)[:, -1]).float())
        for i in list(going):
            if place < len(prompts[i]):
                new[i] = prompts[i][place]
                continue
            written[i].append(int(new[i]))
            if written[i][-1] in stop or len(written[i]) == limits[i]:
                going.remove(i)
        place += 1
    return written
