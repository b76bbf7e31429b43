"""Kernels: faster forms of the textbook formulas in model.py, muon.py and train.py. `--plain` runs without them.

What is taught must be what runs. So before a kernel stands in for a formula, both are given the same random numbers.
If you have changed the formula and they differ, your formula runs, and a note says so.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import model as gpt
import muon
from support._optimizers import AdamW
from support.cli.console import note


def choose(model: nn.Module, optimizer: torch.optim.Optimizer | None = None, plain: bool = False) -> None:
    """Give each part of a model and its optimizer its kernel, or with `plain` take them all away."""
    context = getattr(model.config, "context", 1)
    attention = _attend if not plain and _attention_agrees(context) else None
    norm = _rms_norm if not plain and _norm_agrees() else None
    for module in model.modules():
        if isinstance(module, gpt.Attention):
            module.kernel = attention
        elif isinstance(module, gpt.RMSNorm):
            module.kernel = norm
        elif isinstance(module, gpt.GPT):
            module.loss_kernel = not plain and _logits_agree(module)
    for part in getattr(optimizer, "optimizers", [optimizer]):
        if isinstance(part, muon.Muon):
            part.kernel = _orthogonalize_all if not plain and _muon_agrees() else None
        elif isinstance(part, AdamW):
            part.fused = not plain


def random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _agree(name: str, formula: Tensor, kernel: Tensor) -> bool:
    same = formula.shape == kernel.shape and bool((formula - kernel).abs().max() <= 1e-3 * kernel.abs().max())
    if not same:
        _note_once(f"{name} has been changed, so it runs as you wrote it, without its kernel")
    return same


_note_once = functools.cache(note)


def _attention_agrees(context: int) -> bool:
    q, k, v = 4 * random(3, 1, 2, min(context, 1024), 8)
    return _agree("model.attend", gpt.attend(q, k, v, None), gpt.attend_fused(q, k, v, None))


@torch.no_grad()
def _norm_agrees() -> bool:
    norm, x = gpt.RMSNorm(8, 0.1), random(2, 3, 8)
    norm.weight.copy_(random(8))
    return _agree("model.RMSNorm", norm(x), F.rms_norm(x, [8], norm.weight, 0.1))


@torch.no_grad()
def _logits_agree(model: gpt.GPT) -> bool:
    embedding = (model.unembed or model.embed).weight
    states = 1000 * random(1, 1, embedding.size(1)).to(embedding)  # large, to show up a cap on the logits
    return _agree("model.GPT.logits", model.logits(states), F.linear(states, embedding))


def _muon_agrees() -> bool:
    update = random(8, 24)
    return _agree("muon.orthogonalize", muon.orthogonalize(update, True), _newton_schulz(update, True))


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """`model.attend`, by the best kernel for the device."""
    (B, _, T, D), compiled_on_gpu = q.shape, q.is_cuda and torch.compiler.is_compiling()
    if compiled_on_gpu and mask is not None and mask.shape == (B, 1, T, T) and D >= 16:  # its smallest head
        return attend_sparse(q, k, v, mask)
    slow_gradient = q.requires_grad and q.is_cpu and q.dtype == torch.bfloat16 and T <= 512
    if T > 1 and (slow_gradient or q.device.type == "xla"):  # XLA can shard the formula by head, and not the kernel
        return gpt.attend(q, k, v, mask)
    return gpt.attend_fused(q, k, v, mask)


def attend_sparse(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """FlexAttention skips the blocks of a document mask that are all False, which in a packed row are most."""
    from torch.nn.attention import flex_attention as flex

    (B, _, T, _), allowed = q.shape, mask[:, 0]
    blocks = flex.create_block_mask(lambda row, head, query, key: allowed[row, query, key], B, None, T, T, q.device)
    return flex.flex_attention(q, k, v, block_mask=blocks)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.to(weight.dtype)
    if x.is_cpu and x.requires_grad and not torch.compiler.is_compiling():
        return _CpuRMSNorm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight, eps)


class _CpuRMSNorm(torch.autograd.Function):
    """F.rms_norm with its gradient worked out by hand. A CPU has no kernel for it, and autograd takes twice as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / len(weight) + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        both = d_y * x
        along_x = (both @ weight)[..., None] * scale * scale / len(weight)  # growing x changes nothing: take that out
        return (d_y * weight).addcmul_(x, along_x, value=-1).mul_(scale), scale.flatten() @ both.flatten(0, -2), None


def cross_entropy(model: gpt.GPT, states: Tensor, batch: dict[str, Tensor], smoothing: float) -> Tensor:
    """`train.cross_entropy` without ever holding all the logits. It also takes a batch for sampled softmax."""
    embedding = (model.unembed or model.embed).weight
    if "shortlist" in batch:
        embedding = embedding.index_select(0, batch["shortlist"])
    h, y, weight = states.flatten(0, 1), batch["y"].flatten().long(), (batch["loss_mask"].flatten() == 1).float()
    if h.is_cpu and not torch.compiler.is_compiling() and not weight.all():
        rows = weight.nonzero()[:, 0]  # skip the masked rows; elsewhere, a shape that varies costs more than it saves
        h, y, weight = h[rows], y[rows], weight[rows]
    total = _ChunkedLoss.apply(h, embedding, y, weight, batch.get("boost"), smoothing, torch.is_grad_enabled())
    return total / weight.sum().clamp(min=1)


class _ChunkedLoss(torch.autograd.Function):
    """The logits are the largest tensor of a step. Make a few rows, use them for the loss and its gradient, forget."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, embedding: Tensor, *settings: Any) -> Tensor:
        y, weight, bias, smoothing, train = settings  # these get no gradient
        V, device = len(embedding), h.device.type
        chunk = len(h) if device == "xla" else max(256, (2**21 if h.is_cpu else 2**27) // V)  # XLA plans its own memory
        loss, d_h, d_embedding = weight.new_zeros(()), torch.zeros_like(h), torch.zeros_like(embedding)
        # The dtype of mixed precision, from a tiny product. To ask torch for it would cut a compiled graph in pieces.
        embedding = embedding.to(F.linear(h[:1], embedding[:1]).dtype)
        for i in range(0, len(h), chunk):
            rows, target, w = h[i : i + chunk], y[i : i + chunk, None], weight[i : i + chunk, None]
            logits = F.linear(rows, embedding, bias).float()  # (chunk, V), worked on in place from here
            logits -= logits.amax(1, keepdim=True)
            wanted = logits.gather(1, target)
            if smoothing:
                wanted = wanted.lerp(logits.mean(1, keepdim=True), smoothing)
            total = logits.exp_().sum(1, keepdim=True)
            loss += ((total.log() - wanted) * w).sum()
            if train:  # the gradient of the logits is what was predicted minus what was wanted
                p = logits.mul_(1 / total).sub_(smoothing / V) if smoothing else logits.mul_(1 / total)
                d_logits = p.scatter_add_(1, target, torch.full_like(w, smoothing - 1)).to(embedding.dtype)
                d_h[i : i + chunk] = (d_logits @ embedding) * w
                d_embedding += d_logits.T @ (rows * w).to(embedding.dtype)
        ctx.save_for_backward(d_h, d_embedding)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        d_h, d_embedding = ctx.saved_tensors
        return d_h * d_loss, d_embedding * d_loss, None, None, None, None, None


def _orthogonalize_all(updates: list[Tensor], float32: bool) -> list[Tensor]:
    """`muon.orthogonalize` for each, with those of one shape in one batch."""
    by_shape = defaultdict(list)
    for update in updates:
        by_shape[update.shape].append(update)
    done = {shape: iter(_newton_schulz(torch.stack(alike), float32)) for shape, alike in by_shape.items()}
    return [next(done[update.shape]) for update in updates]


def _newton_schulz(g: Tensor, float32: bool) -> Tensor:
    """The sums are folded into the matrix products, and the first X X^T serves for the scaling too."""
    tall = g.size(-2) > g.size(-1)
    x = (g.mT if tall else g).float()
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-20)
    x = x.reshape(-1, *x.shape[-2:])
    x = x.bfloat16() if muon.has_bfloat16(g.device) and not float32 else x
    for i, (a, b, c) in enumerate(muon.COEFFICIENTS):
        gram = x @ x.mT
        if i == 0:
            bound = gram.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-20)
            x, gram = x / bound.sqrt(), gram / bound
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).reshape(g.shape).to(g.dtype)
