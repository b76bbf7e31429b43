"""T5, the model: an encoder reads the whole input at once, and a decoder writes the output while looking at it.

    python -m extras.t5 --help      # its commands are in t5.py

Beside model.py's GPT there are three new ideas. The encoder sees in both directions. Each block of the decoder has a
second attention, which fetches from the encoder's states. And a position is not turned into a vector: each head just
adds a learned number to its scores, which depends on how far the key is from the query.

Heads never talk to each other, nor do the hidden units of a feed-forward layer, so `shard` can deal them out to
several devices. tests/extras/test_t5.py holds the model to transformers' T5, and the sharded model to the whole one.

Shapes: B rows, T positions that ask, S positions that are seen, C the width, H heads, D a head's size, V the ids.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model import Cache, RMSNorm
from support import UserError


@dataclass
class Config:
    vocab: int = 32128
    width: int = 512
    heads: int = 8
    head_size: int = 64
    ffn_width: int = 2048
    depth: int = 6
    decoder_depth: int = 6
    buckets: int = 32  # how many distances a head can tell apart
    max_distance: int = 128  # from here on, all distances share a bucket
    norm_eps: float = 1e-6
    dropout: float = 0.1
    gated: bool = False  # Flan-T5 and T5 1.1 gate their feed-forward layers...
    tied: bool = True  # ...have an output embedding of their own...
    scaled: bool = True  # ...and do not shrink the hidden states before it
    chunk: int = 256  # attention takes this many queries at a time


def _bucket(distance: Tensor, cfg: Config, two_sided: bool) -> Tensor:
    """Near distances (key - query) get a bucket each. Far ones share buckets that widen as a logarithm's steps do."""
    count = cfg.buckets // 2 if two_sided else cfg.buckets  # the encoder spends half of them on what lies ahead
    ahead, size = ((distance > 0) * count, distance.abs()) if two_sided else (0, (-distance).clamp(min=0))
    near = count // 2
    way = (size.clamp(min=near) / near).log() / math.log(cfg.max_distance / near)  # 0 at near, 1 at max_distance
    far = (near + (way * (count - near)).long()).clamp(max=count - 1)
    return ahead + torch.where(size < near, size, far)


class _ShardDropout(nn.Dropout):
    """Dropout for what differs between shards: the heads' weights, and the feed-forward layer's hidden units.

    The shards of a model seed torch alike, so plain dropout agrees on what they all hold, as it must. Here it would
    drop the same places in each shard's heads. So draw one common number, and let each shard make its own seed of it.
    """

    shard = 0

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        own = torch.Generator(x.device).manual_seed(int(torch.randint(2**62, ())) + self.shard)
        return x * (torch.rand(x.shape, generator=own, device=x.device) >= self.p) / (1 - self.p)


class _Attention(nn.Module):
    """Self-attention takes q, k and v from one text. Cross-attention takes k and v from `memory`, the encoder's."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.head_size, self.chunk, inner = cfg.head_size, cfg.chunk, cfg.heads * cfg.head_size
        self.q, self.k, self.v = (nn.Linear(cfg.width, inner, bias=False) for _ in range(3))
        self.out = nn.Linear(inner, cfg.width, bias=False)
        self.dropout = _ShardDropout(cfg.dropout)

    def forward(
        self, x: Tensor, memory: Tensor | None, bias: Tensor | None, padding: Tensor | None, cache: Cache | None
    ) -> Tensor:
        if memory is not None and cache and cache.length:  # the input never changes, so k and v are computed once
            k, v = cache.k[:, :, : cache.length], cache.v[:, :, : cache.length]
        else:
            k, v = (self._heads(layer(x if memory is None else memory)) for layer in (self.k, self.v))
            k, v = cache.extend(k, v) if cache else (k, v)
        return self.out(self._in_chunks(self._heads(self.q(x)), k, v, bias, padding).transpose(1, 2).flatten(2))

    def _heads(self, x: Tensor) -> Tensor:
        """(B, T, H * D) to (B, H, T, D). H is left open, because a shard has fewer heads."""
        return x.unflatten(2, (-1, self.head_size)).transpose(1, 2)

    def _in_chunks(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, padding: Tensor | None) -> Tensor:
        """No query needs another's scores, so a chunk at a time gives the same result in (chunk, S) of memory."""
        T, S = q.size(2), k.size(2)
        if self.chunk >= T:
            return self._attend(q, k, v, bias, padding)
        results = []
        for start in range(0, T, self.chunk):
            end = min(T, start + self.chunk)
            inputs = q[:, :, start:end], k, v, None if bias is None else bias[:, T - end : T - start + S - 1], padding
            # Training would keep every chunk's scores for the backward pass. Compute them again there instead.
            again = q.requires_grad and torch.is_grad_enabled()
            results.append(checkpoint(self._attend, *inputs, use_reentrant=False) if again else self._attend(*inputs))
        return torch.cat(results, 2)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, padding: Tensor | None) -> Tensor:
        """T5 does not divide its scores by sqrt(D): its initial weights allow for that."""
        added = padding  # (B, 1, 1, S)
        if bias is not None:  # each query sees a window of S distances, and a later query's window starts earlier
            windows = bias.unfold(1, k.size(2), 1).flip(1)[None]  # (1, H, T, S)
            added = windows if padding is None else windows + padding
        if not self.training:  # the same as below but fused, whose dropout could not tell the shards apart
            return F.scaled_dot_product_attention(q, k, v, added, scale=1.0)
        scores = q @ k.transpose(2, 3)  # (B, H, T, S)
        return self.dropout((scores if added is None else scores + added).softmax(-1)) @ v


class _FeedForward(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.gate = nn.Linear(cfg.width, cfg.ffn_width, bias=False) if cfg.gated else None
        self.up = nn.Linear(cfg.width, cfg.ffn_width, bias=False)
        self.down = nn.Linear(cfg.ffn_width, cfg.width, bias=False)
        self.dropout = _ShardDropout(cfg.dropout)

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.gelu(self.gate(x), approximate="tanh") * self.up(x) if self.gate else F.relu(self.up(x))
        return self.down(self.dropout(hidden))


class _Block(nn.Module):
    def __init__(self, cfg: Config, decoder: bool) -> None:
        super().__init__()
        self.attn_norm, self.attn = RMSNorm(cfg.width, cfg.norm_eps), _Attention(cfg)
        if decoder:
            self.cross_norm, self.cross = RMSNorm(cfg.width, cfg.norm_eps), _Attention(cfg)
        self.ffn_norm, self.ffn = RMSNorm(cfg.width, cfg.norm_eps), _FeedForward(cfg)
        self.dropout = nn.Dropout(cfg.dropout)

    def forward(self, x: Tensor, memory: Tensor | None, bias: Tensor, padding: Tensor, caches: list[Cache]) -> Tensor:
        own, cross = caches or (None, None)
        if memory is None:
            x = x + self.dropout(self.attn(self.attn_norm(x), None, bias, padding, None))
        else:  # the decoder's own padding comes last, where the causal mask already hides it
            x = x + self.dropout(self.attn(self.attn_norm(x), None, bias, None, own))
            x = x + self.dropout(self.cross(self.cross_norm(x), memory, None, padding, cross))
        return x + self.dropout(self.ffn(self.ffn_norm(x)))


class _Stack(nn.Module):
    """The encoder, or the decoder. All its blocks share one table of position biases."""

    def __init__(self, cfg: Config, decoder: bool) -> None:
        super().__init__()
        self.config, self.causal = cfg, decoder
        self.position_embed = nn.Embedding(cfg.buckets, cfg.heads)
        self.blocks = nn.ModuleList(_Block(cfg, decoder) for _ in range(cfg.decoder_depth if decoder else cfg.depth))
        self.norm, self.dropout = RMSNorm(cfg.width, cfg.norm_eps), nn.Dropout(cfg.dropout)

    def forward(self, x: Tensor, memory: Tensor | None, mask: Tensor, cache: list[Cache] | None) -> Tensor:
        T = x.size(1)
        S = T + (cache[0].length if cache else 0)
        # The bias depends only on the distance, so one line of distances stands for the whole (T, S) table.
        distance = torch.arange(1 - S, T, device=x.device)
        bias = self.position_embed(_bucket(distance, self.config, two_sided=not self.causal)).T  # (H, S + T - 1)
        if self.causal:  # and so does the causal mask
            bias = bias.masked_fill(distance > 0, -torch.inf)
        padding = torch.where(mask.bool(), 0.0, -torch.inf).to(x.dtype)[:, None, None]  # of the encoder's input
        x, bias = self.dropout(x), bias.contiguous()
        for i, block in enumerate(self.blocks):
            x = block(x, memory, bias, padding, cache[2 * i : 2 * i + 2] if cache else [])
        return self.dropout(self.norm(x))


class T5(nn.Module):
    """`source` is (B, S) ids, and `mask` is 1 on those that are not padding. `x` is (B, T): the output so far."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.config = cfg
        self.embed = nn.Embedding(cfg.vocab, cfg.width)
        self.encoder = _Stack(cfg, decoder=False)
        if cfg.decoder_depth:
            self.decoder = _Stack(cfg, decoder=True)
        self.unembed = None if cfg.tied else nn.Linear(cfg.width, cfg.vocab, bias=False)

    def encode(self, source: Tensor, mask: Tensor) -> Tensor:
        return self.encoder(self.embed(source), None, mask, None)  # (B, S, C)

    def decode(self, x: Tensor, memory: Tensor, mask: Tensor, cache: list[Cache] | None = None) -> Tensor:
        h = self.decoder(self.embed(x), memory, mask, cache)
        h = h * self.config.width**-0.5 if self.config.scaled else h
        return F.linear(h, (self.unembed or self.embed).weight)  # (B, T, V)

    def forward(self, source: Tensor, mask: Tensor, x: Tensor) -> Tensor:
        return self.decode(x, self.encode(source, mask), mask)

    def new_cache(self) -> list[Cache]:
        """Two for each block of the decoder: its own keys and values so far, and those of the encoder's states."""
        return [Cache() for _ in range(2 * self.config.decoder_depth)]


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


def _their_name(name: str, cfg: Config) -> str:
    """What transformers calls one of our weights."""
    match name.split(".")[:-1]:
        case [table]:
            return "shared.weight" if table == "embed" else "lm_head.weight"
        case [stack, "norm"]:
            return f"{stack}.final_layer_norm.weight"
        case [stack, "position_embed"]:  # it is filed under the first block, and serves them all
            return f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    stack, _, block, sublayer, matrix, *_ = name.split(".")
    layers = ["attn", "cross", "ffn"] if stack == "decoder" else ["attn", "ffn"]
    place = f"{stack}.block.{block}.layer.{layers.index(sublayer.removesuffix('_norm'))}"
    if sublayer.endswith("_norm"):
        return f"{place}.layer_norm.weight"
    module = {"attn": "SelfAttention", "cross": "EncDecAttention", "ffn": "DenseReluDense"}[sublayer]
    renamed = {"out": "o", "gate": "wi_0", "up": "wi_1" if cfg.gated else "wi", "down": "wo"}
    return f"{place}.{module}.{renamed.get(matrix, matrix)}.weight"


def from_hugging_face(config: dict[str, Any], weights: dict[str, Tensor], decoder: bool = True, **changes: Any) -> T5:
    """A float32 model from the content of config.json and of the safetensors files. `changes` go to its Config."""
    kind = config.get("feed_forward_proj", "relu")
    if config.get("model_type") != "t5" or kind not in ("relu", "gated-gelu"):
        raise UserError("this config.json is not that of an original or a Flan T5, such as google/flan-t5-small")
    cfg = Config(**{ours: config[theirs] for theirs, ours in _CONFIG_NAMES.items() if theirs in config} | changes)
    cfg.decoder_depth = (config.get("num_decoder_layers") or cfg.depth) if decoder else 0
    cfg.gated, says_tied = kind != "relu", config.get("tie_word_embeddings", True)
    cfg.scaled = config.get("scale_decoder_outputs", says_tied)
    # transformers 5 calls every T5 tied, so the weights have the last word.
    head = weights.get("lm_head.weight")
    cfg.tied = not decoder or (says_tied and (head is None or torch.equal(head, weights.get("shared.weight", head))))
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
    return {
        _their_name(name, model.config): (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).cpu()
        for name, weight in model.state_dict().items()
    }
