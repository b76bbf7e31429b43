"""T5, the model: an encoder reads the whole input at once, and a decoder writes the output while looking at it.

    python -m extras.t5 --help      # its commands are in t5.py

Beside model.py's GPT there are three new ideas. The encoder sees in both directions. Each block of the decoder has a
second attention, which fetches from the encoder's states. And a position is not turned into a vector: each head just
adds a learned number to its scores, which depends on how far the key is from the query.

Heads never talk to each other, nor do the hidden units of a feed-forward layer, so `shard` can deal them out to
several devices. tests/extras/test_t5.py holds the model to transformers' T5, and the sharded model to the whole one.

Shapes: B rows, T positions that ask, S positions that are seen, C the width, H heads, D a head's size, V the ids.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model import Cache, RMSNorm
from support import UserError
from support.machine import whole


@dataclass
class Config:
    vocab: int = 32128
    width: int = 512
    heads: int = 8
    head_size: int = 64
    ffn_width: int = 2048
    depth: int = 6
    decoder_depth: int = 0  # 0 leaves the decoder out
    buckets: int = 32  # how many distances a head can tell apart
    max_distance: int = 128  # from here on, all distances share a bucket
    norm_eps: float = 1e-6
    dropout: float = 0.1
    gated: bool = False  # Flan-T5 and T5 1.1 gate their feed-forward layers...
    tied: bool = True  # ...have an output embedding of their own...
    scaled: bool = True  # ...and do not shrink the hidden states before it
    chunk: int = 256  # attention takes this many queries at a time


_linear = functools.partial(nn.Linear, bias=False)


def _bucket(distance: Tensor, count: int, max_distance: int) -> Tensor:
    """Near distances get one of `count` buckets each. Far ones share buckets that widen as a logarithm's steps do."""
    near = count // 2
    ratio = distance.clamp(min=near) / near
    way = ratio.log() / math.log(max_distance / near)  # 0 at near, 1 at max_distance
    far = near + (way * (count - near)).long()
    return torch.where(distance < near, distance, far).clamp(0, count - 1)


class _ShardDropout(nn.Dropout):
    """Dropout for what differs between shards: the heads' weights, and the feed-forward layer's hidden units.

    The shards of a model seed torch alike, so plain dropout agrees on what they all hold, as it must. Here it would
    drop the same places in each shard's heads. So draw one common number, and let each shard make its own seed of it.
    """

    shard = 0

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        seed = int(torch.randint(2**62, ())) + self.shard
        own = torch.Generator(x.device).manual_seed(seed)
        kept = torch.empty_like(x).bernoulli_(1 - self.p, generator=own)
        return x * kept / (1 - self.p)


class _Attention(nn.Module):
    """Self-attention takes q, k and v from one text. Cross-attention takes k and v from `memory`, the encoder's."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.head_size, self.chunk = cfg.head_size, cfg.chunk
        inner = cfg.heads * cfg.head_size
        self.q, self.k, self.v = (_linear(cfg.width, inner) for _ in range(3))
        self.out = _linear(inner, cfg.width)
        self.dropout = _ShardDropout(cfg.dropout)

    def forward(
        self, x: Tensor, memory: Tensor | None, bias: Tensor | None, padding: Tensor, cache: Cache | None
    ) -> Tensor:
        q = self._heads(self.q(x))
        if memory is not None and cache and cache.length:  # the input never changes, so k and v are computed once
            k, v = cache.k, cache.v
        else:
            seen = x if memory is None else memory
            k = self._heads(self.k(seen))
            v = self._heads(self.v(seen))
            if cache:
                k, v = cache.extend(k, v)

        # No query needs another's scores, so a chunk at a time gives the same result in (chunk, S) of memory.
        T = x.size(1)
        attend = self._attend
        if self.chunk < T and q.requires_grad:  # or training would keep every chunk's scores for the backward pass
            attend = functools.partial(checkpoint, attend, use_reentrant=False)
        results = []
        for chunk in q.split(self.chunk, 2):
            T -= chunk.size(2)  # the queries that come after this chunk
            own_bias = None if bias is None else bias[:, T:]
            results.append(attend(chunk, k, v, own_bias, padding))
        y = torch.cat(results, 2)  # (B, H, T, D)
        return self.out(y.transpose(1, 2).flatten(2))

    def _heads(self, x: Tensor) -> Tensor:
        """(B, T, H * D) to (B, H, T, D). H is left open, because a shard has fewer heads."""
        return x.unflatten(2, (-1, self.head_size)).transpose(1, 2)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, padding: Tensor) -> Tensor:
        """T5 does not divide its scores by sqrt(D): its initial weights allow for that."""
        added = padding  # (B, 1, 1, S)
        if bias is not None:  # each query sees a window of S distances, and a later query's window starts earlier
            T, S = q.size(2), k.size(2)
            windows = bias[:, : T + S - 1].unfold(1, S, 1)
            added = padding + windows.flip(1)  # (B, H, T, S)
        if not self.training:  # the same as below but fused, whose dropout could not tell the shards apart
            return F.scaled_dot_product_attention(q, k, v, added, scale=1.0)
        scores = q @ k.mT + added  # (B, H, T, S)
        return self.dropout(scores.softmax(-1)) @ v


class _FeedForward(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.gate = _linear(cfg.width, cfg.ffn_width) if cfg.gated else None
        self.up = _linear(cfg.width, cfg.ffn_width)
        self.down = _linear(cfg.ffn_width, cfg.width)
        self.dropout = _ShardDropout(cfg.dropout)

    def forward(self, x: Tensor) -> Tensor:
        up = self.up(x)
        hidden = F.gelu(self.gate(x), approximate="tanh") * up if self.gate else F.relu(up)
        return self.down(self.dropout(hidden))


class _Block(nn.Module):
    def __init__(self, cfg: Config, decoder: bool) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(cfg.width, cfg.norm_eps)
        self.attn = _Attention(cfg)
        if decoder:
            self.cross_norm = RMSNorm(cfg.width, cfg.norm_eps)
            self.cross = _Attention(cfg)
        self.ffn_norm = RMSNorm(cfg.width, cfg.norm_eps)
        self.ffn = _FeedForward(cfg)
        self.dropout = nn.Dropout(cfg.dropout)

    def forward(
        self, x: Tensor, memory: Tensor | None, bias: Tensor, padding: Tensor, caches: list[Cache] | None
    ) -> Tensor:
        own_cache, cross_cache = caches or (None, None)
        # The decoder's own padding comes last, where the causal mask already hides it.
        own_padding = padding if memory is None else x.new_zeros(1, 1, 1, 1)
        attended = self.attn(self.attn_norm(x), None, bias, own_padding, own_cache)
        x = x + self.dropout(attended)
        if memory is not None:
            fetched = self.cross(self.cross_norm(x), memory, None, padding, cross_cache)
            x = x + self.dropout(fetched)
        return x + self.dropout(self.ffn(self.ffn_norm(x)))


class _Stack(nn.Module):
    """The encoder, or the decoder. All its blocks share one table of position biases."""

    def __init__(self, cfg: Config, depth: int, decoder: bool) -> None:
        super().__init__()
        self.config, self.causal = cfg, decoder
        self.position_embed = nn.Embedding(cfg.buckets, cfg.heads)
        self.blocks = nn.ModuleList(_Block(cfg, decoder) for _ in range(depth))
        self.norm = RMSNorm(cfg.width, cfg.norm_eps)
        self.dropout = nn.Dropout(cfg.dropout)

    def _bias(self, distance: Tensor) -> Tensor:
        """Each head's number for each distance (key - query). The causal mask depends on the distance alone, too."""
        count, most = self.config.buckets, self.config.max_distance
        is_ahead = distance > 0
        if self.causal:
            bias = self.position_embed(_bucket(-distance, count, most))
            return bias.T.masked_fill(is_ahead, -torch.inf)
        half = count // 2  # the encoder spends half of its buckets on what lies ahead
        buckets = _bucket(distance.abs(), half, most) + half * is_ahead
        return self.position_embed(buckets).T

    def forward(self, x: Tensor, memory: Tensor | None, mask: Tensor, cache: Sequence[list[Cache]] = ()) -> Tensor:
        T = x.size(1)
        S = T + cache[0][0].length if cache else T
        distance = torch.arange(1 - S, T, device=x.device)  # one line of these stands for the whole (T, S) table
        bias = self._bias(distance).contiguous()  # (H, S + T - 1)
        padding = mask[:, None, None].to(x.dtype).log()  # 0 on the encoder's input, and -inf on its padding
        x = self.dropout(x)
        for block, caches in itertools.zip_longest(self.blocks, cache):
            x = block(x, memory, bias, padding, caches)
        return self.dropout(self.norm(x))


class T5(nn.Module):
    """`source` is (B, S) ids, and `mask` is 1 on those that are not padding. `x` is (B, T): the output so far."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.config = cfg
        self.embed = nn.Embedding(cfg.vocab, cfg.width)
        self.encoder = _Stack(cfg, cfg.depth, decoder=False)
        if cfg.decoder_depth:
            self.decoder = _Stack(cfg, cfg.decoder_depth, decoder=True)
        self.unembed = None if cfg.tied else _linear(cfg.width, cfg.vocab)

    def encode(self, source: Tensor, mask: Tensor) -> Tensor:
        return self.encoder(self.embed(source), None, mask)  # (B, S, C)

    def decode(self, x: Tensor, memory: Tensor, mask: Tensor, cache: Sequence[list[Cache]] = ()) -> Tensor:
        h = self.decoder(self.embed(x), memory, mask, cache)
        if self.config.scaled:
            h = h * self.config.width**-0.5
        return F.linear(h, (self.unembed or self.embed).weight)  # (B, T, V)

    def forward(self, source: Tensor, mask: Tensor, x: Tensor) -> Tensor:
        return self.decode(x, self.encode(source, mask), mask)

    def new_cache(self) -> list[list[Cache]]:
        """Two for each block of the decoder: its own keys and values so far, and those of the encoder's states."""
        return [[Cache(), Cache()] for _ in self.decoder.blocks]


def shard(model: T5, mesh: Any) -> None:
    """Tensor parallelism over the devices of a one-dimensional mesh. The model's code does not change.

    A sub-layer is two products. Cut the first by its outputs, and each device computes its own heads, or hidden
    units, from the whole input. Cut the second by its inputs, and each has a part of the sum: one all-reduce adds
    them up. A DTensor is one device's piece of a weight, which knows how it was cut and so what must be exchanged.
    """
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    cfg = model.config
    if cfg.heads % mesh.size() or cfg.ffn_width % mesh.size():
        sizes = f"{cfg.heads} heads and a feed-forward width of {cfg.ffn_width}"
        raise UserError(f"{mesh.size()} devices cannot share {sizes} evenly: change MODEL in --mesh DATA,MODEL")
    for name, module in model.named_modules():
        if name.endswith((".q", ".k", ".v", ".gate", ".up", ".position_embed")):
            parallelize_module(module, mesh, ColwiseParallel())
        elif name.endswith((".out", ".down")):
            parallelize_module(module, mesh, RowwiseParallel())
        elif isinstance(module, _ShardDropout):
            module.shard = mesh.get_local_rank()


_CONFIG_NAMES = {  # transformers' name: Config's name
    "vocab_size": "vocab",
    "d_model": "width",
    "num_heads": "heads",
    "d_kv": "head_size",
    "d_ff": "ffn_width",
    "num_layers": "depth",
    "relative_attention_num_buckets": "buckets",
    "relative_attention_max_distance": "max_distance",
    "layer_norm_epsilon": "norm_eps",
    "dropout_rate": "dropout",
}
_WEIGHT_NAMES = {  # a part of our name: transformers' for it
    "embed": "shared",
    "unembed": "lm_head",
    "norm": "final_layer_norm",
    "position_embed": "block.0.layer.0.SelfAttention.relative_attention_bias",  # filed under one block, it serves all
    "blocks": "block",
    "attn_norm": "layer.0.layer_norm",
    "attn": "layer.0.SelfAttention",
    "cross_norm": "layer.1.layer_norm",
    "cross": "layer.1.EncDecAttention",
    "out": "o",
    "gate": "wi_0",
    "down": "wo",
}


def _their_name(name: str, cfg: Config) -> str:
    """What transformers calls one of our weights, part by part."""
    ffn = "layer.2" if name.startswith("decoder") else "layer.1"
    renamed = _WEIGHT_NAMES | {"ffn_norm": f"{ffn}.layer_norm", "ffn": f"{ffn}.DenseReluDense"}
    renamed["up"] = "wi_1" if cfg.gated else "wi"
    return ".".join(renamed.get(part, part) for part in name.split("."))


def from_hugging_face(config: dict[str, Any], weights: dict[str, Tensor], decoder: bool = True, **changes: Any) -> T5:
    """A float32 model from the content of config.json and of the safetensors files. `changes` go to its Config."""
    kind = config.get("feed_forward_proj", "relu")
    if config.get("model_type") != "t5" or kind not in ("relu", "gated-gelu"):
        raise UserError("this config.json is not that of an original or a Flan T5, such as google/flan-t5-small")
    sizes = {_CONFIG_NAMES[name]: config[name] for name in config.keys() & _CONFIG_NAMES}
    cfg = Config(**sizes | changes, gated=kind != "relu")
    says_tied = config.get("tie_word_embeddings", True)
    cfg.scaled = config.get("scale_decoder_outputs", says_tied)
    if decoder:
        cfg.decoder_depth = config.get("num_decoder_layers") or cfg.depth
        cfg.tied = says_tied
        if says_tied and weights.keys() >= {"lm_head.weight", "shared.weight"}:
            # transformers 5 calls every T5 tied, so the weights have the last word.
            cfg.tied = weights["lm_head.weight"].equal(weights["shared.weight"])
    with torch.device("meta"):  # shapes without memory: every weight is about to be replaced
        model = T5(cfg)
    state = {}
    for name, empty in model.state_dict().items():
        theirs = _their_name(name, cfg)
        if theirs not in weights or weights[theirs].shape != empty.shape:
            raise UserError(f"this is no whole T5: it has no {theirs} of the shape {tuple(empty.shape)}")
        state[name] = weights[theirs].float().clone()
    model.load_state_dict(state, assign=True)
    return model.eval()


def to_hugging_face(model: T5) -> dict[str, Tensor]:
    """The way back. If the model is sharded, all its processes must call this, and each gets the whole weights."""
    weights = {}
    for name, weight in model.state_dict().items():
        weights[_their_name(name, model.config)] = whole(weight).cpu()
    return weights
