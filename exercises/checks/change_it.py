"""The checks of the experiments: has the change been made, so that a run will measure what it is meant to?"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch.linalg import svdvals

import muon
import sample
from exercises.checks import agree, close, compare, expect, random_model, shaped, yours


def cheat() -> str:
    logits, _ = random_model()(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]]))
    first, second = logits[:, 2]
    expect(not close(first, second), "A position does not see the token after it, so the causal mask is still there.")
    return "Each position can now read its own target. Train it, and then let it write."


def no_positions() -> str:
    x = torch.tensor([[1, 2, 3, 4, 5], [3, 1, 4, 2, 5], [9, 2, 3, 4, 5]])
    usual, shuffled, other = random_model(depth=1)(x)[0][:, -1]
    expect(close(usual, shuffled), "A model of one block still notices when the earlier tokens change places.")
    expect(not close(usual, other), "Now the model does not notice the earlier tokens at all. Leave attention on.")
    usual, shuffled, _ = random_model()(x)[0][:, -1]
    expect(not close(usual, shuffled), "The causal mask seems to be gone too. Undo exercise 8 first.")
    return "One block cannot tell 1 2 3 4 5 from 3 1 4 2 5 any more. But two blocks still can. How?"


def exact_muon() -> str:
    for shape in [(4, 6), (6, 4), (3, 4, 6)]:  # wide, tall, and a stack
        g = torch.randn(shape)
        result = shaped(muon.orthogonalize(g, True), *shape)
        values = svdvals(result)
        expect(close(values, 1), f"The singular values should all be 1, and they are {values}.")
        # Of all such matrices, only U V^T has a dot product with g as large as the sum of g's singular values.
        aligned = close((result * g).sum(), svdvals(g).sum())
        expect(aligned, "The singular values are 1, but the directions are wrong. torch's svd returns V^T, not V.")
    return "muon.orthogonalize now returns exactly U V^T. Train with it, and look at the time as well as the score."


def min_p() -> str:
    Sampling: Any = sample.Sampling
    expect(hasattr(Sampling(), "min_p"), "sample.Sampling has no field min_p yet.")
    p = torch.tensor([[0.6, 0.3, 0.07, 0.03], [0.3, 0.04, 0.31, 0.35]])
    agree(sample.probabilities(p.log(), Sampling(temperature=1)), p, "Without min_p, nothing should be ruled out.")

    def cut_at(limit: Any) -> Any:  # a temperature of 2 takes the square root. Then each row is scaled to add up to 1
        return F.normalize(p.sqrt() * (p >= limit), 1)

    mistakes = {
        "Nothing is ruled out. Do it before the temperature evens the tokens out.": cut_at(0),
        "The limit is min_p times the largest probability, not min_p itself.": cut_at(0.1),
        "Each row has its own largest probability.": cut_at(0.06),
    }
    how = Sampling(temperature=2, min_p=0.1)
    result = sample.probabilities(p.log() + 3, how)
    right = cut_at(0.1 * p.amax(1, keepdim=True))
    compare(result, right, mistakes, f"{p}\nwith min_p = 0.1 and a temperature of 2")
    return "Now try it at a high temperature."


def sums() -> str:
    split = yours("sums").split
    train, test = (list(map(tuple, part)) for part in split())
    everything = list(itertools.product(range(100), repeat=2))
    expect(sorted(train + test) == everything, "Each of the 10,000 sums should be in exactly one of the lists, once.")
    expect(400 <= len(test) <= 600, f"The test should have about 500 sums, and it has {len(test):,}.")
    tens = {min(pair) // 10 for pair in test}
    last_digits = {sum(pair) % 10 for pair in test}
    expect(len(tens) >= 8 and len(last_digits) >= 8, "The test has only some kinds of sums. Choose them at random.")
    for a, b in test:
        hint = f"{a}+{b} is in the test, but the model is taught {b}+{a}, and could remember that answer."
        expect((b, a) in test, hint)
    expect(split() == split(), "The split differs each time. Give the generator a seed.")
    return "No sum of the test is taught, in either order. Now run `python -m exercises.sums`."
