"""--int8: quantised weights, for generating on a CPU.

A large model's time for a token goes into reading its weights, and one byte is read sooner than four. Each row of a
matrix is rounded to whole numbers from -127 to 127 times a scale of its own, and so is each vector that it meets.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from model import GPT, QKV
from support import UserError


@torch.no_grad()
def quantize(model: GPT) -> None:
    """From now on the matrix products use the rounded weights. The model can no longer be trained."""
    embedding = (model.unembed or model.embed).weight
    if not embedding.is_cpu or embedding.dtype != torch.float32:
        raise UserError("--int8 is for a CPU: add --device cpu, and leave out --dtype")
    if torch.backends.quantized.engine == "none":  # some builds for Arm choose none by themselves
        torch.backends.quantized.engine = "qnnpack"
    for layer in model.blocks.modules():
        if isinstance(layer, nn.Linear) and type(layer) in (nn.Linear, QKV):  # a fork's subclass may compute more
            packed, sizes = _pack(layer.weight, layer.bias), getattr(layer, "sizes", None)
            layer.forward = functools.partial(_linear, packed, sizes)  # type: ignore[method-assign]
    if model.loss_kernel:  # so `logits` is the plain matrix product
        model.logits = functools.partial(_linear, _pack(embedding, None), None)  # type: ignore[method-assign]
        model.loss_kernel = False


def _pack(weight: Tensor, bias: Tensor | None) -> Any:
    scales, zeros = weight.abs().amax(1).clamp(min=1e-12) / 127, torch.zeros(len(weight), dtype=torch.long)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch means to move quantisation into a package of its own
        rounded = torch.quantize_per_channel(weight.contiguous(), scales, zeros, 0, torch.qint8)
        return torch.ops.quantized.linear_prepack(rounded, None), bias


def _linear(packed: Any, sizes: tuple[int, ...] | None, x: Tensor) -> Any:
    weight, bias = packed
    if x.numel() == x.size(-1):
        y = torch.ops.quantized.linear_dynamic(x, weight, True)
    else:  # torch would round all the vectors by one scale, so bring them to one size first
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12)
        y = torch.ops.quantized.linear_dynamic(x / scale, weight, True) * scale
    y = y if bias is None else y + bias
    return y.split(sizes, -1) if sizes else y
