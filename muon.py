"""Muon: momentum, orthogonalised.

    python muon.py      # a matrix's singular values before and after

The gradient of a weight matrix is dominated by a few directions, so a plain step learns those and little else. Write
it as U S V^T. Muon steps along U V^T: the same directions, all at the same size. An SVD would be slow, but a few
matrix products come close enough. Embeddings and gains are not maps between spaces, so AdamW takes those.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

# Each (a, b, c) brings the range of values that the one before it leaves as near to 1 as a quintic can.
_STEPS = [
    (7.177, -19.0899, 13.1574),
    (4.0199, -3.3545, 0.7254),
    (3.7159, -2.9993, 0.6414),
    (2.5413, -1.7924, 0.3953),
]


def orthogonalize(g: Tensor, float32: bool = False) -> Tensor:
    """Bring the singular values of each matrix in g (..., rows, columns) near to 1, by Newton-Schulz iteration.

    a X + b (X X^T) X + c (X X^T)^2 X keeps U and V, and maps each singular value s to a s + b s^3 + c s^5. Four such
    steps do not converge, and need not: every value between 0.003 and 1 ends between about 0.75 and 1.25.
    """
    tall = g.size(-2) > g.size(-1)
    x = (g.mT if tall else g).float()  # wide, so that X X^T is the smaller square
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-20)  # now no singular value is above 1
    x = x.reshape(-1, *x.shape[-2:]).to(torch.float32 if float32 or not has_bfloat16(g.device) else torch.bfloat16)
    for i, (a, b, c) in enumerate(_STEPS):
        gram = x @ x.mT
        if i == 0:  # the norm of X X^T is a tighter bound on the largest value, so start from nearer to 1
            bound = gram.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-20)
            x, gram = x / bound.sqrt(), gram / bound
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).reshape(g.shape).to(g.dtype)


class Muon(torch.optim.Optimizer):
    """`split` names the matrices that are several stacked, like [q; k; v], with a count or the sizes of the blocks.

    A parameter group with `adamw=True` takes AdamW's step, with `betas`, in place of Muon's.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        split: dict[Tensor, Any] | None = None,
        float32: bool = False,  # orthogonalise in float32 even where bfloat16 is faster
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "adamw": False, "betas": (0.7, 0.99)}
        super().__init__(params, defaults)
        if any(p.ndim != 2 for group in self.param_groups if not group["adamw"] for p in group["params"]):
            raise ValueError("Muon takes matrices only: give gains and biases to AdamW")
        self.float32 = float32
        self.split: dict[Tensor, Sequence[int]] = {}
        for p, parts in (split or {}).items():
            self.split[p] = [len(p) // parts] * parts if isinstance(parts, int) else parts
            if sum(self.split[p]) != len(p):
                raise ValueError(f"cannot split {len(p)} rows into {parts}")

    # torch's own method, less a wrapper that spends two seconds importing the compiler.
    add_param_group = getattr(torch.optim.Optimizer.add_param_group, "__wrapped__")  # noqa: B009

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            (self._adamw_step if group["adamw"] else self._muon_step)(params, group)
        return loss

    def _muon_step(self, params: list[Any], group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)  # blocks of one shape are orthogonalised in one batch
        for p in params:
            if not self.state[p]:
                self.state[p]["momentum"] = torch.zeros_like(p)
            momentum = self.state[p]["momentum"].lerp_(p.grad, 1 - group["momentum"])
            update = p.grad.lerp(momentum, group["momentum"])  # Nesterov: where the momentum is about to go
            p.mul_(1 - group["lr"] * group["weight_decay"])
            sizes = self.split.get(p, [len(p)])
            for block, block_update in zip(p.split(sizes), update.split(sizes), strict=True):
                by_shape[block.shape].append((block, block_update))
        for (rows, columns), pairs in by_shape.items():
            blocks, updates = zip(*pairs, strict=True)
            size = group["lr"] * max(1, rows / columns) ** 0.5  # a tall matrix spreads its step over more outputs
            for block, update in zip(blocks, orthogonalize(torch.stack(updates), self.float32) * size, strict=True):
                block.sub_(update)

    def _adamw_step(self, params: list[Any], group: dict[str, Any]) -> None:
        for p in params:
            if not self.state[p]:
                step = torch.zeros((), device=p.device)
                self.state[p].update(step=step, exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
        means, squares, steps = ([self.state[p][key] for p in params] for key in ("exp_avg", "exp_avg_sq", "step"))
        fused = all(p.is_cpu or p.is_cuda or p.is_mps for p in params)
        adamw(
            params, [p.grad for p in params], means, squares, [], steps,
            lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1], eps=1e-10,
            weight_decay=group["weight_decay"], fused=fused, capturable=not fused, amsgrad=False, maximize=False,
        )  # fmt: skip


# The choices of --optimizer, with their rates at width 128: for the matrices, and for the tables and gains.
# To try another, add it here and in `build_optimizer`.
OPTIMIZERS = {"muon": (0.015, 0.006), "adamw": (0.002, 0.006), "sgd": (0.3, 0.3)}


def build_optimizer(name: str, groups: list[dict[str, Any]], **for_muon: Any) -> torch.optim.Optimizer:
    """`groups` come from train.make_optimizer, and the loop sets their rates at every step.

    Their weight decay is meant to shrink the weights directly. Added to the gradient, as in Adam, it would swamp it.
    """
    if name == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True)
    if name == "adamw":  # the class above has AdamW's step too: give it every group
        return Muon([group | {"adamw": True, "betas": (0.9, 0.99)} for group in groups])
    return Muon(groups, momentum=0.9, **for_muon)  # short runs do better with a shorter memory than the usual 0.95


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. torch will emulate it anywhere, up to a hundred times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return False  # Apple's older GPUs emulate it, and a TPU rounds float32 products to bfloat16 by itself


if __name__ == "__main__":
    torch.manual_seed(0)
    gradient = torch.randn(8, 32) * torch.logspace(0, -2, 8)[:, None]
    for label, matrix in [("before", gradient), ("after", orthogonalize(gradient))]:
        print(f"{label:6}", *(f"{s:6.2f}" for s in torch.linalg.svdvals(matrix)))
