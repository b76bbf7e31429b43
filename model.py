"""The GPT: ids in, a score for every possible next id out.

    python model.py     # the shapes, the parameters and the cost

Each id becomes a vector. A stack of blocks adds to those vectors: attention fetches from earlier positions, then a
feed-forward network works on each position alone. A table with a row for each id turns the results into scores.
This is exactly transformers' Qwen3 (or Llama, without QK-norm), and tests/test_model.py holds it to that.

Read from `_attend` to `GPT` for the transformer. Its small parts follow, and then faster forms of plain things.
Shapes: B rows, T positions, C the width, H heads, D the size of a head, V the vocabulary.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint as recomputed


@dataclass
class Config:
    kind: ClassVar[str] = "gpt"
    vocab: int = 4096
    context: int = 128
    depth: int = 3
    width: int = 128
    heads: int = 4
    kv_heads: int = 0  # 0: as many as `heads`. With fewer, a group of heads shares its keys and values
    head_size: int = 0  # 0: width / heads
    ffn_width: int = 0  # 0: about 8/3 of the width
    rope_base: float = 10_000.0
    norm_eps: float = 1e-6
    tied: bool = True  # one table both embeds the ids and scores them. train.py unties them: two learn faster
    qk_norm: bool = True
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if not self.head_size and self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width {self.width}: change --heads or --width")
        self.kv_heads = self.kv_heads or self.heads
        self.head_size = self.head_size or self.width // self.heads
        self.ffn_width = self.ffn_width or max(1, round(self.width / 12)) * 32
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} key-value heads do not divide {self.heads} heads: change --kv-heads")
        if self.head_size % 2:
            raise ValueError(f"rotary positions need an even head size, not {self.head_size}: change --heads")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Each position takes a mean of the values that it may see, weighted by how well their keys match its query."""
    T, D = q.shape[2:]
    mask = torch.ones(T, T, dtype=torch.bool, device=q.device).tril() if mask is None else mask
    scores = torch.einsum("bhqd,bhkd->bhqk", q * D**-0.5, k)  # (B, H, T, T)
    weights = (scores + torch.where(mask, 0.0, -torch.inf).to(q.dtype)).softmax(-1)
    return torch.einsum("bhqk,bhkd->bhqd", weights.to(v.dtype), v)


class Attention(nn.Module):
    """Each position makes a query (what it looks for), a key (what it has) and a value (what it hands over)."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.head_size = D = cfg.head_size
        self.qkv = QKV(cfg.width, (cfg.heads * D, cfg.kv_heads * D, cfg.kv_heads * D))
        self.out = nn.Linear(cfg.heads * D, cfg.width, bias=False)
        # QK-norm bounds the attention scores, which lets training take larger steps.
        self.q_norm = RMSNorm(D, cfg.norm_eps) if cfg.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(D, cfg.norm_eps) if cfg.qk_norm else nn.Identity()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor:
        B, T, _ = x.shape
        q, k, v = (part.view(B, T, -1, self.head_size) for part in self.qkv(x))  # (B, T, H, D)
        q, k = _rotate(self.q_norm(q), cos, sin), _rotate(self.k_norm(k), cos, sin)
        q, k, v = (part.to(v.dtype).transpose(1, 2) for part in (q, k, v))  # (B, H, T, D)
        if cache is not None:
            k, v = cache.extend(k, v)
        return self.out(_attend_fast(q, k, v, mask).transpose(1, 2).reshape(B, T, -1))  # as `_attend` computes it


class FeedForward(nn.Module):
    """SwiGLU: one projection gates another."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.gate = nn.Linear(cfg.width, cfg.ffn_width, bias=False)
        self.up = nn.Linear(cfg.width, cfg.ffn_width, bias=False)
        self.down = nn.Linear(cfg.ffn_width, cfg.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Both parts add to x and never replace it, so the gradient has a straight road back through every block."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.attn_norm, self.attn = RMSNorm(cfg.width, cfg.norm_eps), Attention(cfg)
        self.ffn_norm, self.ffn = RMSNorm(cfg.width, cfg.norm_eps), FeedForward(cfg)
        self.dropout = cfg.dropout
        # With these at zero a new block passes its input on unchanged, so a deep model starts as a shallow one.
        nn.init.zeros_(self.attn.out.weight)
        nn.init.zeros_(self.ffn.down.weight)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor:
        x = x + F.dropout(self.attn(self.attn_norm(x), cos, sin, mask, cache), self.dropout, self.training)
        return x + F.dropout(self.ffn(self.ffn_norm(x)), self.dropout, self.training)


class GPT(nn.Module):
    checkpoint_activations = False  # keep only each block's input, and compute the rest again going back

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.config = cfg
        self.embed = nn.Embedding(cfg.vocab, cfg.width)
        self.rotary = _Rotary(cfg)
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.depth))
        self.norm: nn.Module = RMSNorm(cfg.width, cfg.norm_eps)
        self.unembed = None if cfg.tied else nn.Linear(cfg.width, cfg.vocab, bias=False)
        # A table that scores starts small, so that the first guess is an even one.
        nn.init.normal_(self.embed.weight, std=0.02 if cfg.tied else 0.2)
        if self.unembed:
            nn.init.normal_(self.unembed.weight, std=0.002)

    def states(self, x: Tensor, segments: Tensor | None = None, cache: list[Cache] | None = None) -> Tensor:
        """Ids (B, T) to what the model has made of the text up to each of them (B, T, C)."""
        start = cache[0].length if cache else 0
        cos, sin = self.rotary(start, start + x.size(1))
        mask = _mask(x, start, segments)
        h = F.dropout(self.embed(x.long()), self.config.dropout, self.training)
        for i, block in enumerate(self.blocks):
            if self.checkpoint_activations and h.requires_grad:
                h = recomputed(block, h, cos, sin, mask, None, use_reentrant=False)
            else:
                h = block(h, cos, sin, mask, cache[i] if cache else None)
        return self.norm(h)

    def forward(
        self,
        x: Tensor,  # (B, T) ids
        y: Tensor | None = None,  # (B, T) the ids that really came next
        loss_mask: Tensor | None = None,  # (B, T) 1 where y counts
        *,
        segments: Tensor | None = None,  # (B, T) which of a packed row's conversations each id belongs to
        cache: list[Cache] | None = None,  # what came before x: see new_cache
        shortlist: Tensor | None = None,  # (N,) score these ids only; y is then a place in this list
        boost: Tensor | None = None,  # (N,) added to their logits: see train.with_shortlist
        label_smoothing: float = 0.0,
    ) -> tuple[Any, Any]:
        """Without y: the logits (B, T, V) and None; with a cache, the last position's only. With y: None and loss."""
        h = self.states(x, segments, cache)
        table = (self.unembed or self.embed).weight  # (V, C)
        if y is None:
            return F.linear(h[:, -1:] if cache else h, table), None
        if shortlist is not None:
            table = table.index_select(0, shortlist)
        return None, _loss(h, table, y, loss_mask, boost, label_smoothing)  # F.cross_entropy(h @ table.T, y), masked

    def new_cache(self) -> list[Cache]:
        return [Cache() for _ in self.blocks]

    def num_params(self) -> int:
        return sum(p.numel() for p in self.parameters())

    def flops_per_token(self) -> int:
        """A weight costs a multiply and an add going forward, and twice that going back. Attention costs the rest."""
        cfg = self.config
        weights = sum(p.numel() for p in self.blocks.parameters() if p.ndim > 1) + cfg.vocab * cfg.width
        return 6 * weights + 6 * cfg.depth * cfg.heads * cfg.head_size * cfg.context


class RMSNorm(nn.Module):
    """Scale each vector to a standard size, then by a learned gain: x / sqrt(mean(x^2) + eps) * weight."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if x.is_cpu and x.requires_grad and not torch.compiler.is_compiling():
            return _CpuRMSNorm.apply(x, self.weight, self.eps)
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class _Rotary(nn.Module):
    """Positions as angles. Each pair of a head's channels turns at its own speed, like the hands of a clock."""

    cos: Tensor
    sin: Tensor

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        speeds = 1 / cfg.rope_base ** (torch.arange(0, cfg.head_size, 2) / cfg.head_size)
        angles = torch.arange(cfg.context)[:, None, None] * speeds  # (context, 1, D / 2)
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], -1), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], -1), persistent=False)

    def forward(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        if end > len(self.cos):
            raise ValueError(f"{end} tokens do not fit the model's context of {len(self.cos)}")
        return self.cos[start:end], self.sin[start:end]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of channels by an angle that grows with the position, so that q . k depends on distance.

    Channel i pairs with channel i + D/2: (a, b) becomes (a cos - b sin, b cos + a sin). `sin` carries the minus.
    """
    return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, -1), sin)


class QKV(nn.Linear):
    """Three projections stacked as [q; k; v], since one large product is faster than three small ones."""

    def __init__(self, width: int, sizes: tuple[int, int, int]) -> None:
        super().__init__(width, sum(sizes), bias=False)
        self.sizes = sizes

    def forward(self, x: Tensor) -> Any:
        return F.linear(x, self.weight).split(self.sizes, -1)


class Cache:
    """One layer's keys and values so far. With them a new token costs one position's work, not the whole text's."""

    def __init__(self) -> None:
        self.length = 0
        self.k = self.v = torch.empty(0, 0, 0, 0)  # (B, H, room, D)

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        start, self.length = self.length, self.length + k.size(2)
        if self.length > self.k.size(2):  # double the room, so that copying stays rare
            self.k = F.pad(self.k if start else k, (0, 0, 0, self.length))
            self.v = F.pad(self.v if start else v, (0, 0, 0, self.length))
        self.k[:, :, start : self.length] = k
        self.v[:, :, start : self.length] = v
        return self.k[:, :, : self.length], self.v[:, :, : self.length]


def _mask(x: Tensor, start: int, segments: Tensor | None) -> Any:
    """Who sees whom. None stands for the usual rule: a position sees itself and all before it."""
    (B, T), device = x.shape, x.device
    if segments is None:  # only several new ids after cached ones need the rule spelled out
        return torch.ones(T, start + T, dtype=torch.bool, device=device).tril(start) if start and T > 1 else None

    def sees(row: Tensor, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (segments[row, query] == segments[row, key])  # earlier, and in the same conversation

    if x.is_cuda and torch.compiler.is_compiling():  # a compiled GPU kernel can skip the blocks that nobody sees
        return flex.create_block_mask(sees, B, None, T, T, device)
    places = torch.arange(T, device=device)
    return sees(torch.arange(B, device=device).view(B, 1, 1, 1), None, places[:, None], places)  # (B, 1, T, T)


# The rest is for speed: each equals a plain form, and tests/test_model.py shows that. Skip it on a first reading.


def _attend_fast(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
    """`_attend`, by the best kernel for the device."""
    H, T = q.shape[1:3]
    if T > 1 and k.size(1) != H:  # not every fused kernel can share a key-value head among a group
        k, v = (part[:, :, None].expand(-1, -1, H // k.size(1), -1, -1).flatten(1, 2) for part in (k, v))
    if isinstance(mask, flex.BlockMask):
        return flex.flex_attention(q, k, v, block_mask=mask)
    if q.device.type == "xla" or (q.requires_grad and q.is_cpu and q.dtype == torch.bfloat16 and T <= 512):
        return _attend(q, k, v, mask)  # XLA can cut this by head, and a CPU's fused bfloat16 gradient is slow
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None and T > 1, enable_gqa=k.size(1) != H)


def _loss(h: Tensor, table: Tensor, y: Tensor, mask: Tensor | None, boost: Tensor | None, smoothing: float) -> Tensor:
    """The mean of F.cross_entropy(h @ table.T + boost, y) where the mask is 1, without holding all the logits."""
    h, y = h.flatten(0, 1), y.flatten().long()
    weight = torch.ones_like(y, dtype=torch.float32) if mask is None else (mask.flatten() == 1).float()
    if h.is_cpu and not torch.compiler.is_compiling() and not weight.all():
        rows = weight.nonzero()[:, 0]  # skip the masked rows; elsewhere, a shape that varies costs more than it saves
        h, y, weight = h[rows], y[rows], weight[rows]
    total = _ChunkedLoss.apply(h, table, y, weight, boost, smoothing, torch.is_grad_enabled())
    return total / weight.sum().clamp(min=1)


class _ChunkedLoss(torch.autograd.Function):
    """The logits are the largest tensor of a step. Make a few rows, use them for the loss and its gradient, forget."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, table: Tensor, *settings: Any) -> Tensor:
        y, weight, boost, smoothing, train = settings  # these get no gradient
        V, device = len(table), h.device.type
        chunk = len(h) if device == "xla" else max(256, (2**21 if h.is_cpu else 2**27) // V)  # XLA plans its own memory
        loss, d_h, d_table = weight.new_zeros(()), torch.zeros_like(h), torch.zeros_like(table)
        table = table.to(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else table.dtype)
        for i in range(0, len(h), chunk):
            rows, target, w = h[i : i + chunk], y[i : i + chunk, None], weight[i : i + chunk, None]
            logits = F.linear(rows, table, boost).float()  # (chunk, V), worked on in place from here
            logits -= logits.amax(1, keepdim=True)
            wanted = logits.gather(1, target)
            if smoothing:
                wanted = wanted.lerp(logits.mean(1, keepdim=True), smoothing)
            total = logits.exp_().sum(1, keepdim=True)
            loss += ((total.log() - wanted) * w).sum()
            if train:  # the gradient of the logits is what was predicted minus what was wanted
                p = logits.mul_(1 / total).sub_(smoothing / V) if smoothing else logits.mul_(1 / total)
                d_logits = p.scatter_add_(1, target, torch.full_like(w, smoothing - 1)).to(table.dtype)
                d_h[i : i + chunk] = (d_logits @ table) * w
                d_table += d_logits.T @ (rows * w).to(table.dtype)
        ctx.save_for_backward(d_h, d_table)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        d_h, d_table = ctx.saved_tensors
        return d_h * d_loss, d_table * d_loss, None, None, None, None, None


class _CpuRMSNorm(torch.autograd.Function):
    """F.rms_norm with its gradient worked out by hand. A CPU has no kernel for it, and autograd takes twice as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / len(gain) + eps).rsqrt()
        ctx.save_for_backward(x, gain, scale)
        return (x * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain, scale = ctx.saved_tensors
        both = d_y * x
        along_x = (both @ gain)[..., None] * scale * scale / len(gain)  # growing x changes nothing: take that part out
        return (d_y * gain).addcmul_(x, along_x, value=-1).mul_(scale), scale.flatten() @ both.flatten(0, -2), None


if __name__ == "__main__":
    model = GPT(Config(vocab=8192, depth=2, heads=2, tied=False))  # what `python train.py` builds
    for name, p in model.named_parameters():
        print(f"{name:32} {tuple(p.shape)}")
    print(f"{model.num_params():,} parameters; up to {model.flops_per_token():,} operations to train on a token")
