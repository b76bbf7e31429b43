import math
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from conftest import prose

import train
from bench import ngram
from support import corpus


def by_the_book(known, new, vocab, order):
    """Interpolated Kneser-Ney, from its recursive definition. None pads the start of a text."""

    def grams(tokens):
        padded = [None] * (order - 1) + [int(token) for token in tokens]
        return [tuple(padded[i : i + order]) for i in range(len(tokens))]

    counts = {order: Counter(grams(known))}
    for n in range(order - 1, 0, -1):
        counts[n] = Counter(gram[1:] for gram in counts[n + 1])
    discounts = {}
    for n, table in counts.items():
        seen = Counter(table.values())
        discounts[n] = (seen[1] or 1) / ((seen[1] or 1) + 2 * seen[2])

    def probability(gram):
        if not gram:
            return 1 / vocab
        after = {other[-1]: count for other, count in counts[len(gram)].items() if other[:-1] == gram[:-1]}
        if not after:
            return probability(gram[1:])
        d = discounts[len(gram)]
        return (max(after.get(gram[-1], 0) - d, 0) + d * len(after) * probability(gram[1:])) / sum(after.values())

    return [probability(gram) for gram in grams(new)]


@pytest.mark.parametrize(("vocab", "size"), [(7, 1), (7, 3), (7, 300), (2**17, 300)])
def test_it_agrees_with_the_definition(vocab, size):
    rng = np.random.default_rng(0)
    ids = np.linspace(0, vocab - 1, 7).astype(np.uint32)  # four ids of 17 bits would not fit in one integer
    known, new = rng.choice(ids[:5], size), rng.choice(ids, 100)  # two ids are never seen
    for order, found in zip((2, 3, 4), ngram.kneser_ney(known, new, vocab, 4), strict=True):
        np.testing.assert_allclose(found, by_the_book(known, new, vocab, order), rtol=1e-12)


@pytest.mark.parametrize("context", [[], [1], [0, 1, 2], [3, 3, 3, 3], [5, 0, 1], [0, 1, 5]])
def test_the_probabilities_sum_to_one(context):
    known = np.random.default_rng(0).integers(4, size=200)
    each = np.array([list(ngram.kneser_ney(known, np.array([*context, token]), 6, 4)) for token in range(6)])
    assert each.min() > 0
    np.testing.assert_allclose(each[:, :, -1].sum(0), [1, 1, 1])


def test_the_command_scores_train_pys_targets(folder, monkeypatch, capsys):
    Path("val.txt").write_text(prose(10, seed=1), encoding="utf-8", newline="\n")
    monkeypatch.setattr(sys, "argv", ["ngram", "--text", "text.txt", "--val-text", "val.txt", "--vocab", "300"])
    ngram._main()
    printed = dict(re.findall(r"(\d)-gram: ([\d.]+) bits per byte", capsys.readouterr().out))
    assert sorted(path.name for path in folder.iterdir()) == ["text.txt", "val.txt"]

    text = corpus.prepare(train.Settings(text=["text.txt"], val_text=["val.txt"], vocab=300))
    for order in (2, 3, 4):
        bits = -sum(map(math.log2, by_the_book(text.train, text.val, len(text.tokenizer), order)[1:]))
        assert float(printed[str(order)]) == pytest.approx(bits / len(Path("val.txt").read_bytes()), abs=1e-4)
