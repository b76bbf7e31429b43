"""Start both embeddings from the text's bigram counts.

A new block passes its input on unchanged, so a new model is a bigram model: a token's row of the input embedding,
times the output embedding, gives the next token's logits. Gradient descent takes hundreds of steps to learn that
much, and meets most rare tokens only once or twice on the way. Counting reads the whole text in a second.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model import GPT

_MOST = 2**23  # tokens counted, so that time and memory stay flat in the size of the corpus


class _Pairs(NamedTuple):
    first: Tensor
    second: Tensor
    times: Tensor


@torch.no_grad()
def start_from_counts(model: GPT, tokens: np.ndarray, seed: int) -> None:
    """Overwrite a new model's two embeddings, so that before its first step it predicts much as the bigrams do."""
    V, C = model.embed.weight.shape
    if model.unembed is None or C < 16 or len(tokens) < 3:  # one tied embedding cannot hold two different factors
        return
    near, far = _count_pairs(tokens, V, distance=1), _count_pairs(tokens, V, distance=2)
    seen = torch.zeros(V).index_add_(0, near.second, near.times)
    unigram = (seen + 0.5) / (seen + 0.5).sum()  # smoothed, so that every id is possible
    inputs = _input_vectors(near, far, unigram, seen, C, torch.Generator().manual_seed(seed))
    outputs = _output_vectors(near, inputs, unigram, seen)
    bias = _bias(inputs, outputs, unigram)
    # A Qwen3 has no biases, so channel 0 is a constant that carries this one. The last RMSNorm gives each vector the
    # length sqrt(C), which the constant and the rest share equally.
    half = (C / 2) ** 0.5
    model.embed.weight.copy_(0.6 * half * F.pad(inputs, (1, 0), value=1.0))
    model.unembed.weight.add_(torch.cat([bias[:, None], outputs], 1) / half)  # to its small random start


def _input_vectors(near: _Pairs, far: _Pairs, unigram: Tensor, seen: Tensor, C: int, rng: torch.Generator) -> Tensor:
    """(V, C - 1) unit vectors, which are alike for tokens that are followed by the same tokens.

    Pointwise mutual information (PMI) says how much more often a pair occurs than by chance. The leading singular
    vectors of that matrix are word vectors much like word2vec's, and power iteration finds them.
    """
    V, products = len(unigram), []
    for weight, (first, second, times) in [(1.0, near), (0.7, far)]:
        chance = unigram[first] * unigram[second]
        pmi = weight * (times / times.sum() / chance).log1p() * chance**0.3  # frequent pairs are better measured
        products.append((_sparse(first, second, pmi, V), _sparse(second, first, pmi, V)))
    basis = torch.randn(V, min(V, C), generator=rng)
    for _ in range(3):
        basis = torch.linalg.qr(sum(matrix(transpose(basis)) for matrix, transpose in products)).Q
    vectors = F.pad(basis[:, 1:], (0, C - basis.size(1)))  # the first one says little more than how frequent a token is
    noise = F.normalize(torch.randn(V, C - 1, generator=rng))  # keeps ids apart, above all those that never occur
    return F.normalize(F.normalize(vectors) * (seen > 0)[:, None] + 0.1 * noise)


def _output_vectors(near: _Pairs, inputs: Tensor, unigram: Tensor, seen: Tensor) -> Tensor:
    """Each points to the mean input vector of the tokens before it, whitened as in linear discriminant analysis."""
    V, C = inputs.shape
    centred = inputs - unigram @ inputs
    covariance = centred.T @ (centred * unigram[:, None]) + 0.02 / C * torch.eye(C)
    directions = F.normalize(_sparse(near.second, near.first, near.times, V)(centred) @ covariance.inverse())
    return 7.5 * directions * (seen / (seen + 5))[:, None]  # a token that was seldom seen gets a short one


def _bias(inputs: Tensor, outputs: Tensor, unigram: Tensor) -> Tensor:
    """What to add to the logits, so that the mean prediction after 1,024 typical tokens is the unigram distribution."""
    typical = torch.searchsorted(unigram.cumsum(0), (torch.arange(1024) + 0.5) / 1024)
    typical, times = typical.unique(return_counts=True)
    odds, prior = (inputs[typical] @ outputs.T).exp_(), unigram
    for _ in range(4):
        prior = unigram / (times / (odds @ prior) @ odds)
    return prior.log() - prior.log().mean()


def _count_pairs(tokens: np.ndarray, vocab: int, distance: int) -> _Pairs:
    """Each distinct pair of ids that lie `distance` apart, and its count. A long text is sampled evenly."""
    stride = -(-len(tokens) // _MOST)
    first = tokens[:-distance:stride].astype(np.min_scalar_type(vocab * vocab))
    pairs, counts = np.unique(first * vocab + tokens[distance::stride].astype(first.dtype), return_counts=True)
    ids = torch.from_numpy(pairs.astype(np.int64))
    return _Pairs(ids // vocab, ids % vocab, torch.from_numpy(counts).float())


def _sparse(rows: Tensor, columns: Tensor, values: Tensor, size: int) -> Callable[[Tensor], Tensor]:
    """A function that multiplies by the square matrix with these entries. Each row is a weighted sum of rows of x."""
    rows, order = rows.sort(stable=True)
    columns, values, starts = columns[order], values[order], torch.searchsorted(rows, torch.arange(size))
    return lambda x: F.embedding_bag(columns, x.contiguous(), starts, mode="sum", per_sample_weights=values)
