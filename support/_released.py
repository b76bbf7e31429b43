"""What scripts written for an earlier release call, and train.py itself does not."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from model import GPT
from support.machine import Machine
from support.shortcuts.sampled_softmax import with_shortlist

__all__ = ["train_step", "with_shortlist"]


def train_step(
    model: GPT, optimizer: torch.optim.Optimizer, batch: dict[str, Tensor], args: Any, machine: Machine
) -> Tensor:
    """One update, by the model's own loss. Returns this process's share of it, or NaN if a gradient was not finite."""
    losses = []
    for micro_batch, share, is_last in machine.micro_batches(batch):
        with machine.autocast(model, share_gradients=is_last):
            loss = model(**micro_batch, label_smoothing=args.label_smoothing)[1] * share
        machine.scaler.scale(loss).backward()
        losses.append(loss.detach() / machine.world)
    machine.scaler.unscale_(optimizer)
    loss = sum(losses) + 0 * torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    machine.step(optimizer)
    model.zero_grad()
    return loss
