"""How far counting gets: n-gram models on train.py's own tokens, as a score for a transformer to beat.

    python -m bench.ngram --text books/ --val-text val.txt

An n-gram model predicts a token from how often it followed the same n - 1 tokens, its context, in the training text.
Most long n-grams were never seen. So interpolated Kneser-Ney takes a little off every count, and shares that out as a
model with a shorter context would. The shorter model counts the different tokens that an n-gram came after, and not
how often it came: "Francisco" is common, but only after "San", so it is a poor guess anywhere else.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator

import numpy as np

import train
from support import corpus
from support.cli import arguments
from support.cli.console import run_script, show


def _interpolate(counts: np.ndarray, contexts: np.ndarray, asked: np.ndarray, shorter: np.ndarray) -> np.ndarray:
    """The probabilities of the n-grams numbered `asked`, given each n-gram's count and the number of its context."""
    once, twice = max(1, np.sum(counts == 1)), np.sum(counts == 2)
    discount = once / (once + 2 * twice)  # the more n-grams were seen just once, the more are still to be seen
    kept = np.maximum(counts - discount, 0)
    total, spare = (np.bincount(contexts, weights)[contexts[asked]] for weights in (counts, counts - kept))
    return np.where(total > 0, (kept[asked] + spare * shorter) / np.maximum(total, 1), shorter)


def kneser_ney(known: np.ndarray, new: np.ndarray, vocab: int, order: int) -> Iterator[np.ndarray]:
    """For n from 2 to `order`: the probability of each token of `new`, by the n-grams of `known`."""
    tokens, split = np.concatenate([known, new]).astype(np.int64), len(known)
    # Every different n-gram gets a number, and grams[i] is that of the one which ends at token i. First, n is 1.
    grams, contexts = tokens, np.zeros(vocab, np.int64)
    shorter = np.full(len(new), 1 / vocab)
    for _ in range(2, order + 1):
        before = np.roll(grams, 1) + 1
        before[[0, split]] = 0  # 0 stands for the start of a text
        keys, longer = np.unique(before * vocab + tokens, return_inverse=True)  # a context and a token, in one integer
        counts = np.bincount(longer[:split], minlength=len(keys))

        tails = np.empty_like(keys)  # each n-gram without its first token
        tails[longer] = grams
        came_after = np.bincount(tails[counts > 0], minlength=len(contexts))
        shorter = _interpolate(came_after, contexts, grams[split:], shorter)

        grams, contexts = longer, keys // vocab
        yield _interpolate(counts, contexts, grams[split:], shorter)


def _report(args: train.Settings) -> None:
    start = time.perf_counter()
    text = corpus.prepare(args)
    lengths = np.array([len(piece) for piece in text.tokenizer.token_bytes])
    show(f"{len(text.train):,} tokens of {len(lengths):,} ids in {time.perf_counter() - start:.1f} s")
    for n, probabilities in enumerate(kneser_ney(text.train, text.val, len(lengths), order=4), start=2):
        # As in train.evaluate, the first token is given and not predicted.
        bpb = -np.log2(probabilities[1:]).sum() / max(1, lengths[text.val[1:]].sum())
        show(f"{n}-gram: {bpb:.4f} bits per byte in {time.perf_counter() - start:.1f} s from raw text")


def _main() -> None:
    parser = arguments.Parser(__doc__)
    add = parser.add_argument
    add("--text", nargs="+", required=True, help="the text to count")
    add("--val-text", nargs="+", help="the text to score on (passages held out of --text)")
    add("--vocab", type=arguments.count, help="ids in the vocabulary (as many as train.py would choose)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _report(train.Settings(text=args.text, val_text=args.val_text, vocab=args.vocab, data=folder, out=folder))


if __name__ == "__main__":
    run_script(_main)
