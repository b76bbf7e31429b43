"""Devices, precision and memory."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor

from model import GPT
from muon import has_bfloat16
from support._console import note


def get_device() -> str:
    """The best device here: "cuda", "mps" or "cpu"."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


class Machine:
    """Where a run computes, and in what precision. Weights stay in float32; `dtype` is that of the products."""

    def __init__(self, device: str | None = None, dtype: str = "auto") -> None:
        self.device = _device(device or get_device())
        if dtype == "auto":
            dtype = "bfloat16" if has_bfloat16(self.device) else "float16" if self.device.type == "cuda" else "float32"
        elif dtype == "bfloat16" and not has_bfloat16(self.device):
            note("this device has no bfloat16 instructions: --dtype bfloat16 may be many times slower")
        self.dtype: torch.dtype = getattr(torch, dtype)
        # float16 cannot hold small gradients, so the scaler multiplies the loss, and skips a step that overflows.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        _keep_freed_memory()

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"

    def prepare(self, model: GPT, args: Namespace) -> GPT:
        """Move a model here to train it, and choose how many rows go through it at a time."""
        tokens = 2**26 // (model.config.depth * model.config.width)  # about 7 GB of activations in 16 bits
        tokens = min(4096, tokens // 8) if self.device.type == "cpu" else tokens
        args.micro_batch = args.micro_batch or min(args.batch, 2 ** max(0, (tokens // args.context).bit_length() - 1))
        model.to(self.device).train()
        if args.compile:
            model.compile(dynamic=False)  # in place: the model keeps its class and the names of its weights
        return model

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def put(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    def seed(self, *numbers: int) -> None:
        """Dropout drawn from the seed and the step is the same after a resume, with no generator to save."""
        seed = hash(numbers) % 2**63
        (torch.default_generator.manual_seed if self.device.type == "cpu" else torch.manual_seed)(seed)


def _device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if not (index or "0").isdigit() or int(index or 0) >= counts.get(kind, 0):
        here = " or ".join(kind for kind, count in counts.items() if count)
        raise ValueError(f"there is no device {name!r} here: pass --device {here}")
    return torch.device(name)


def _keep_freed_memory() -> None:
    """glibc hands each large freed tensor back to the system, and the next step pays to fault it in again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        libc.mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its documented maximum
