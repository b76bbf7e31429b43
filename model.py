"""The GPT: token ids in, logits for the next token out.

    python model.py     # print the shapes, the parameters and the cost

This is a decoder-only transformer (Vaswani et al. 2017, arXiv:1706.03762). It predicts each token from the ones before
it. An embedding turns each id into a vector. A stack of blocks adds to those vectors: attention fetches from earlier
positions, and then a feed-forward network works on each position alone. An output embedding turns the results into
logits, one number for each id, which a softmax makes into probabilities. It is exactly a Qwen3, or without QK-norm a
Llama, so its weights run in transformers too.

If you come from lessons/one_page.py: RoPE replaces its learned positions, RMSNorm its LayerNorm, and SwiGLU its ReLU,
and all the heads are computed at once. docs/guide/00-from-one-page.md makes those changes one at a time.

The file reads from the top down: the whole model, a block, and a block's parts. What only saves time comes last.
Shapes: B rows, T positions, C the width, H heads, D the size of a head, V the size of the vocabulary.
"""

from __future__ import annotations

import functools
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


@dataclass
class Config:
    """The model's shape. `python train.py` builds this one, and its --depth scales it up."""

    kind: ClassVar[str] = "gpt"  # the name by which a checkpoint finds this class
    vocab: int = 4096  # V; a run takes it from its tokenizer
    context: int = 128  # the largest T
    depth: int = 2  # the number of blocks
    width: int = 128  # C
    heads: int = 2  # H
    kv_heads: int = 0  # heads of keys and values; 0 means H
    head_size: int = 0  # D; 0 means C / H
    ffn_width: int = 0  # the feed-forward network's inner width; 0 means about 8/3 C
    rope_base: float = 10_000.0
    norm_eps: float = 1e-6
    tied: bool = False  # whether the input embedding is also the output embedding
    qk_norm: bool = True
    dropout: float = 0.0
    qkv_bias: bool = False  # only an imported Qwen2.5 has these biases
    rope_scaling: list[float] | None = None  # only an imported Llama 3 has this: see stretch_frequencies

    def __post_init__(self) -> None:
        if not self.head_size and self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width {self.width}: change --heads or --width")
        self.kv_heads = self.kv_heads or self.heads
        self.head_size = self.head_size or self.width // self.heads
        self.ffn_width = self.ffn_width or 32 * max(1, round(8 * self.width / 3 / 32))  # a multiple of 32
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} key-value heads do not divide {self.heads} heads: change --kv-heads")
        if self.head_size % 2:
            raise ValueError(f"RoPE needs an even head size, not {self.head_size}: change --heads")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class GPT(nn.Module):
    """Ids to hidden states, those to logits, and those to a loss. Pretraining leaves `segments` and `cache` at None."""

    checkpoint_activations = False  # keep only each block's input, and compute the rest again in the backward pass

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.config = cfg
        self.embed = nn.Embedding(cfg.vocab, cfg.width)
        self.rotary = RoPE(cfg)
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.depth))
        self.norm: nn.Module = RMSNorm(cfg.width, cfg.norm_eps)
        self.unembed = None if cfg.tied else nn.Linear(cfg.width, cfg.vocab, bias=False)
        # A small output embedding makes all ids about equally probable, so the first loss is ln V.
        nn.init.normal_(self.embed.weight, std=0.02 if cfg.tied else 0.2)
        if self.unembed is not None:
            nn.init.normal_(self.unembed.weight, std=0.002)

    def states(self, x: Tensor, segments: Tensor | None = None, cache: list[Cache] | None = None) -> Tensor:
        """Ids (B, T) to hidden states (B, T, C): what the model has made of the text up to each position."""
        start = cache[0].length if cache else 0  # the positions that an earlier call has read
        positions = torch.arange(start + x.size(1), device=x.device)
        cos, sin = self.rotary(start, len(positions))
        mask = attention_mask(positions[start:], positions, segments)
        h = F.dropout(self.embed(x.long()), self.config.dropout, self.training)  # the residual stream
        for i, block in enumerate(self.blocks):
            if self.checkpoint_activations and cache is None:  # this only saves memory
                block = functools.partial(checkpoint, block, use_reentrant=False)  # type: ignore[assignment]
            h = block(h, cos, sin, mask, cache[i] if cache else None)
        return self.norm(h)

    def logits(self, states: Tensor) -> Tensor:
        """Hidden states (B, T, C) to logits (B, T, V): each state's dot product with each id's output embedding."""
        return F.linear(states, self.embed.weight) if self.unembed is None else self.unembed(states)

    def loss(self, logits: Tensor, y: Tensor, loss_mask: Tensor | None = None, label_smoothing: float = 0.0) -> Tensor:
        """Cross-entropy: the mean of -log(the probability that the logits give the target), where the mask is 1."""
        logits, y = logits.float().flatten(0, -2), y.long().flatten()  # (B * T, V) and (B * T)
        losses = F.cross_entropy(logits, y, reduction="none", label_smoothing=label_smoothing)
        mask = y != -100 if loss_mask is None else loss_mask.flatten() == 1  # torch's way to mask is a target of -100
        return (losses * mask).sum() / mask.sum().clamp(min=1)

    def forward(
        self,
        x: Tensor,  # (B, T) ids
        y: Tensor | None = None,  # (B, T) the targets: the ids that really came next
        loss_mask: Tensor | None = None,  # (B, T) 1 where a target counts
        *,
        segments: Tensor | None = None,  # (B, T) which conversation each id is in: see sft.py
        cache: list[Cache] | None = None,  # what came before x: see sample.py
    ) -> tuple[Tensor, Any]:
        """The three steps above in one call, for scripts of your own. The stages call them one by one."""
        logits = self.logits(self.states(x, segments, cache))
        return logits, None if y is None else self.loss(logits, y, loss_mask)

    def new_cache(self) -> list[Cache]:
        return [Cache() for _ in self.blocks]

    def num_params(self) -> int:
        return sum(p.numel() for p in self.parameters())

    def flops_per_token(self) -> int:
        """A weight costs a multiply and an add going forward, and twice that going back. Attention costs the rest."""
        cfg = self.config
        weights = sum(p.numel() for p in self.blocks.parameters() if p.ndim > 1) + cfg.vocab * cfg.width
        attention = cfg.depth * cfg.heads * cfg.head_size * cfg.context
        return 6 * (weights + attention)


class Block(nn.Module):
    """Each `x +` is a residual connection (He et al. 2015, arXiv:1512.03385), by which gradients reach early blocks."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(cfg.width, cfg.norm_eps)
        self.attn = Attention(cfg)
        self.ffn_norm = RMSNorm(cfg.width, cfg.norm_eps)
        self.ffn = FeedForward(cfg)
        self.dropout = nn.Dropout(cfg.dropout)
        # With these at zero a new block passes its input on unchanged, so a deep model starts as a shallow one.
        nn.init.zeros_(self.attn.out.weight)
        nn.init.zeros_(self.ffn.down.weight)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.dropout(self.attn(self.attn_norm(x), cos, sin, mask, cache))
        x = x + self.dropout(self.ffn(self.ffn_norm(x)))
        return x


class Attention(nn.Module):
    """In each head, a position makes a query (what it looks for), a key (what it has) and a value (what it gives)."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.head_size = D = cfg.head_size
        self.qkv = QKV(cfg.width, (cfg.heads * D, cfg.kv_heads * D, cfg.kv_heads * D), cfg.qkv_bias)
        self.out = nn.Linear(cfg.heads * D, cfg.width, bias=False)
        # QK-norm (Dehghani et al. 2023, arXiv:2302.05442) bounds the attention scores, which keeps training stable.
        self.q_norm = RMSNorm(D, cfg.norm_eps) if cfg.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(D, cfg.norm_eps) if cfg.qk_norm else nn.Identity()
        self.may_fuse = True  # whether long rows may take `attend_fused`. A run with --plain sets it to False

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, cache: Cache | None) -> Tensor:
        B, T, _ = x.shape
        q, k, v = (part.view(B, T, -1, self.head_size).transpose(1, 2) for part in self.qkv(x))  # (B, H, T, D)
        q = rotate(self.q_norm(q), cos, sin)  # RoPE: this is how position enters the model
        k = rotate(self.k_norm(k), cos, sin)
        if cache is not None:
            k, v = cache.extend(k, v)
        # Grouped-query attention (Ainslie et al. 2023, arXiv:2305.13245): several heads share their keys and values.
        if (group := q.size(1) // k.size(1)) > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        fused = T >= LONG_ROW and self.may_fuse and can_fuse(k.size(2))  # not if `attend` gives another result
        y = attend_fused(q, k, v, mask) if fused else attend(q, k, v, mask)
        return self.out(y.transpose(1, 2).reshape(B, T, -1))  # the heads side by side, and back to (B, T, C)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Each position takes a mean of the values, weighted by how well their keys match its query."""
    scores = torch.einsum("bhqd,bhkd->bhqk", q / q.size(-1) ** 0.5, k)  # q @ k.T / sqrt(D), of shape (B, H, T, T)
    scores = scores + torch.where(mask, 0.0, -torch.inf)  # exp(-inf) is 0, so a masked key gets no weight
    weights = scores.softmax(-1)  # each query's weights add up to 1
    return torch.einsum("bhqk,bhkd->bhqd", weights.to(v.dtype), v)  # weights @ v, of shape (B, H, T, D)


def attention_mask(queries: Tensor, keys: Tensor, segments: Tensor | None = None) -> Tensor:
    """Which positions may attend to which: True where a query (a row) may see a key (a column)."""
    mask = keys <= queries[:, None]  # the causal mask, a triangle: a position sees itself and those before it
    if segments is not None:  # the document mask: and of those, only the ones in its own conversation
        together = segments[:, queries, None] == segments[:, None, keys]  # (B, T, 1) and (B, 1, T) give (B, T, T)
        mask = (mask & together)[:, None]  # the same for every head
    return mask


class QKV(nn.Linear):
    """Three projections stacked as [q; k; v], since one large matrix product is faster than three small ones."""

    def __init__(self, width: int, sizes: tuple[int, int, int], bias: bool = False) -> None:
        super().__init__(width, sum(sizes), bias=bias)
        self.sizes = sizes

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return F.linear(x, self.weight, self.bias).split(self.sizes, -1)


class FeedForward(nn.Module):
    """SwiGLU (Shazeer 2020, arXiv:2002.05202): one projection gates another."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.gate = nn.Linear(cfg.width, cfg.ffn_width, bias=False)
        self.up = nn.Linear(cfg.width, cfg.ffn_width, bias=False)
        self.down = nn.Linear(cfg.ffn_width, cfg.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class RMSNorm(nn.Module):
    """Divide each vector by its root mean square, then scale it (Zhang and Sennrich 2019, arXiv:1910.07467)."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        mean_square = x.float().square().mean(-1, keepdim=True)
        return (x * (mean_square + self.eps).rsqrt() * self.weight).to(x.dtype)


class RoPE(nn.Module):
    """Rotary position embedding (Su et al. 2021, arXiv:2104.09864): a position is a set of angles.

    Think of a clock with D/2 hands, from fast to slow. Each position advances every hand by that hand's frequency.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        frequencies = 1 / cfg.rope_base ** (torch.arange(0, cfg.head_size, 2) / cfg.head_size)
        if cfg.rope_scaling:
            frequencies = stretch_frequencies(frequencies, *cfg.rope_scaling)
        angles = torch.arange(cfg.context)[:, None] * frequencies  # (context, D/2)
        self.cos = nn.Buffer(angles.cos(), persistent=False)
        self.sin = nn.Buffer(angles.sin(), persistent=False)

    def forward(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        if end > len(self.cos):
            raise ValueError(f"{end} tokens do not fit the model's context of {len(self.cos)}")
        return self.cos[start:end], self.sin[start:end]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of channels (a, b) by its angle. Then q . k depends only on the distance between two positions."""
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


# ---- That is the whole model. The rest is for generating text, for long rows and for imported models.
class Cache:
    """A block's KV cache: its keys and values so far. With it a new token costs one position's work, not the text's."""

    def __init__(self) -> None:
        self.length = 0
        self.k = self.v = torch.empty(0)  # (B, H, length, D)

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.length:
            k = torch.cat([self.k[:, :, : self.length], k], 2)
            v = torch.cat([self.v[:, :, : self.length], v], 2)
        self.k, self.v, self.length = k, v, k.size(2)
        return k, v

    def select(self, rows: list[int]) -> Cache:
        """A new cache with these rows. By repeating a row, several texts go on from a prompt that was read once."""
        new = Cache()
        new.k, new.v, new.length = self.k[rows], self.v[rows], self.length
        return new


LONG_ROW = 512  # tokens


def attend_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """PyTorch's fused `attend`, which never stores the T x T scores (FlashAttention, arXiv:2205.14135)."""
    only_causal = mask.ndim == 2 and q.size(2) == k.size(2)  # its fastest form takes no mask
    return F.scaled_dot_product_attention(q, k, v, None if only_causal else mask, is_causal=only_causal)


@functools.cache
def can_fuse(length: int) -> bool:
    """Try both on random numbers. If you have changed `attend` or the mask they differ, and then your code runs."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        q, k, v = 4 * torch.randn(3, 1, 2, length, 8, generator=torch.Generator().manual_seed(0))
        q[:, 0] /= 16  # one head spreads its weight, so that a single hidden key shows. The other has large scores
        mask = attention_mask(torch.arange(length), torch.arange(length))
        return torch.allclose(attend(q, k, v, mask), attend_fused(q, k, v, mask), atol=1e-3)


def stretch_frequencies(frequencies: Tensor, factor: float, few: float, many: float, old_context: float) -> Tensor:
    """Llama 3 lengthens its context by slowing down the hands of RoPE that made only a few turns in the old one."""
    turns = frequencies * old_context / (2 * torch.pi)
    unchanged = ((turns - few) / (many - few)).clamp(0, 1)
    return torch.lerp(frequencies / factor, frequencies, unchanged)


if __name__ == "__main__":
    model = GPT(Config())
    for name, p in model.named_parameters():
        print(f"{name:32} {tuple(p.shape)}")
    print(f"{model.num_params():,} parameters; {model.flops_per_token():,} FLOPs to train on a token")
