"""Start both embeddings from counts of which tokens stand near which.

A new block passes its input on unchanged, so a new model is a bigram model: a token's row of the input embedding,
times the output embedding, gives the next token's logits. Gradient descent takes hundreds of steps to learn that
much, and meets most rare tokens only once or twice on the way. Counting reads the whole text in a second or two.

Most channels say what follows a token. A sixth of them say in which passages it is at home. Those are the same in both
embeddings, so attention has only to average them, and the names and the topic of a passage become likelier.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model import GPT
from support.machine import return_freed

if TYPE_CHECKING:
    from train import Settings

_BLOCKS = 32  # tokens are counted in at most this many stretches, so that memory stays flat
_BLOCK = 2**18  # the tokens in a stretch
_PASSAGE = 256  # tokens
_Pairs = tuple[Tensor, Tensor, Tensor]  # a sparse matrix: the row, the column and the value of each entry


def adjusted(args: Settings, text_tokens: int) -> Settings:
    """What --fast and --from-counts change in the settings of a plain run. A flag that you gave stays."""
    is_new = args.model == "gpt" and not (args.init or args.tied)
    is_short = args.steps * args.batch * args.context < 50_000_000  # counting saves only a few hundred steps
    args = args.fill(from_counts=is_new and is_short)
    if args.from_counts and args.optimizer != "sgd":
        # A high learning rate would erase the counts. Those of a small text are less worth keeping.
        lr_embed = 0.0055 if text_tokens < 1_000_000 else 0.004
        args = args.unless_given(lr_embed=round(lr_embed * (128 / args.width) ** 0.5, 6))
    if not (args.fast and is_new and args.depth <= 4):
        return args

    # In a small model the embeddings hold most of what is learned, so thinner blocks save more time than they cost.
    args = args.unless_given(ffn_width=3 * args.width // 2)
    if not (args.head_size or args.given & {"heads", "kv_heads"}):
        heads = math.ceil(args.heads / 2)  # of the same size as before
        args = replace(args, heads=heads, kv_heads=heads, head_size=args.width // args.heads)
    if args.optimizer == "muon" and args.depth <= 2:
        args = args.unless_given(lr=0.025)
    return args


@torch.no_grad()
def start_from_counts(model: GPT, tokens: np.ndarray, seed: int) -> None:
    """Overwrite a new model's two embeddings, so that before its first step it predicts much as the bigrams do."""
    V, C = model.embed.weight.shape
    if model.unembed is None or C < 16 or len(tokens) < 3:  # one tied embedding cannot hold two different factors
        return
    if len(tokens) > _BLOCKS * _BLOCK:
        parts = np.array_split(tokens, _BLOCKS)
        tokens = np.concatenate([part[:_BLOCK] for part in parts])
    rng = torch.Generator().manual_seed(seed)
    near = _count(tokens[:-1], tokens[1:], V)  # neighbours
    far = _count(tokens[:-2], tokens[2:], V)  # pairs with one token between them
    seen = torch.zeros(V).index_add_(0, near[1], near[2])  # how often each id came second in a pair
    unigram = seen + 0.5  # smoothed, so that every id is possible
    unigram /= unigram.sum()

    topics = _topic_vectors(tokens, unigram, seen, C // 6, rng)
    inputs = _input_vectors(near, far, unigram, seen, C - 1 - C // 6, rng)
    outputs = _output_vectors(near, far, inputs, unigram, seen)
    inputs = F.normalize(torch.cat([inputs, 0.5 * topics], 1))
    outputs = torch.cat([9 * outputs, 5 * topics], 1)
    bias = _bias(inputs, outputs, unigram)

    # A Qwen3 has no biases, so channel 0 is a constant that carries this one. The last RMSNorm gives each vector the
    # length sqrt(C), which the constant and the rest share equally.
    inputs = F.pad(inputs, (1, 0), value=1.0)
    outputs = torch.column_stack([bias, outputs])
    half = (C / 2) ** 0.5
    model.embed.weight.copy_(inputs.mul_(0.6 * half))
    model.unembed.weight.add_(outputs.div_(half))  # to its small random start
    return_freed()  # or the run's memory would come on top of what counting took


def _input_vectors(near: _Pairs, far: _Pairs, unigram: Tensor, seen: Tensor, C: int, rng: torch.Generator) -> Tensor:
    """(V, C) unit vectors, which are alike for tokens that are followed by the same tokens.

    Pointwise mutual information (PMI) says how much more often a pair occurs than by chance. The leading singular
    vectors of that matrix are word vectors much like word2vec's.
    """
    V = len(unigram)
    matrices = []
    for weight, (first, second, times) in [(1.0, near), (0.7, far)]:
        chance = unigram[first] * unigram[second]
        pmi = (times / times.sum() / chance).log1p()
        matrices.append((first, second, weight * pmi * chance**0.1))  # frequent pairs are better measured
    noise = F.normalize(torch.randn(V, C, generator=rng))  # keeps ids apart, above all those that never occur
    vectors = _singular_vectors(matrices, V, C, rng)
    vectors[seen == 0] = 0
    return F.normalize(vectors + 0.03 * noise)


def _topic_vectors(tokens: np.ndarray, unigram: Tensor, seen: Tensor, C: int, rng: torch.Generator) -> Tensor:
    """(V, C) vectors, which are alike for tokens that occur in the same passages: latent semantic analysis."""
    matrices = []
    for start in range(0, len(tokens), _BLOCK):
        block = tokens[start : start + _BLOCK]
        places = np.flatnonzero(unigram.numpy()[block] < 1 / _PASSAGE)  # a token that is in every passage says nothing
        ids, passages, times = _count(block[places], places // _PASSAGE, _BLOCK // _PASSAGE)
        chance = unigram[ids] * _PASSAGE
        pmi = (times / chance).log1p()
        matrices.append((ids, passages, pmi * chance**0.25))
    vectors = _singular_vectors(matrices, len(seen), C, rng)
    lengths = seen / (seen + 10) / (1 + 2000 * unigram)  # short for the rarest and the commonest
    return vectors * lengths[:, None]


def _output_vectors(near: _Pairs, far: _Pairs, inputs: Tensor, unigram: Tensor, seen: Tensor) -> Tensor:
    """Each points to the mean input vector of the tokens before it, whitened as in linear discriminant analysis."""
    V, C = inputs.shape
    centred = inputs - unigram @ inputs
    covariance = centred.T @ (centred * unigram[:, None])
    covariance += 0.02 / C * torch.eye(C)  # so that it can be inverted
    before = _product(near, V, transposed=True)(centred)
    before += 0.7 * _product(far, V, transposed=True)(centred)
    directions = F.normalize(before @ covariance.inverse())
    return directions * (seen / (seen + 5))[:, None]  # a token that was seldom seen gets a short one


def _bias(inputs: Tensor, outputs: Tensor, unigram: Tensor) -> Tensor:
    """What to add to the logits, so that the mean prediction after 1,024 typical tokens is the unigram distribution."""
    quantiles = (torch.arange(1024) + 0.5) / 1024
    typical = torch.searchsorted(unigram.cumsum(0), quantiles)
    typical, times = typical.unique(return_counts=True)
    odds = (inputs[typical] @ outputs.T).exp_()
    prior = unigram
    for _ in range(4):
        prior = unigram / (times / (odds @ prior) @ odds)
    return prior.log() - prior.log().mean()


def _count(first: np.ndarray, second: np.ndarray, size: int) -> _Pairs:
    """Each distinct pair of first[i] and second[i], and its count. The second numbers are below `size`."""
    height = int(first.max(initial=0)) + 1
    kind = np.min_scalar_type(height * size)
    pairs = first.astype(kind) * size + second.astype(kind)  # one number for each pair
    pairs, counts = np.unique(pairs, return_counts=True)
    rows, columns = (torch.from_numpy(part.astype(np.int32)) for part in np.divmod(pairs, size))
    return rows, columns, torch.from_numpy(counts).float()


def _singular_vectors(matrices: list[_Pairs], V: int, C: int, rng: torch.Generator) -> Tensor:
    """(V, C): the leading singular vectors of the matrices side by side, by power iteration. Each row has length 1."""
    width = 1 + max(columns.numpy().max(initial=0) for _, columns, _ in matrices)
    products = []
    for matrix in matrices:
        products.append((_product(matrix, V), _product(matrix, width, transposed=True)))
    size = min(V, C + 1)
    basis = torch.randn(V, size, generator=rng)
    for _ in range(3):
        basis = torch.linalg.qr(sum(forth(back(basis)) for forth, back in products)).Q
    vectors = basis[:, 1:]  # the first says little but how frequent a token is
    return F.normalize(F.pad(vectors, (0, C + 1 - size)))


def _product(matrix: _Pairs, height: int, transposed: bool = False) -> Callable[[Tensor], Tensor]:
    """A function that multiplies x by this sparse matrix. Each row of the result is a weighted sum of rows of x."""
    rows, columns, values = matrix
    if transposed:
        rows, columns = columns, rows
    rows, order = rows.sort(stable=True)
    columns, values = columns[order], values[order]
    starts = torch.searchsorted(rows, torch.arange(height).int()).int()
    return lambda x: F.embedding_bag(columns, x.contiguous(), starts, mode="sum", per_sample_weights=values)
