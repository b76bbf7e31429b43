"""Each lesson against the real thing."""

import math
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, log, pretrain, prose, random_model

import sample
import train
from bench.ngram import kneser_ney
from lessons import backprop, bpe, look_inside, ngram, scaling
from support import UserError, corpus
from support.runs import checkpoint
from tokenizer import Tokenizer


def test_the_lessons_are_short_and_nothing_imports_them():
    lessons = list((ROOT / "lessons").glob("[a-z]*.py"))
    assert len(lessons) == 5 and all(len(path.read_bytes().splitlines()) < 100 for path in lessons)
    for pattern in ("*.py", "support/*.py", "extras/*.py", "bench/*.py", "lessons/*.py", "exercises/**/*.py"):
        for path in ROOT.glob(pattern):
            assert not re.search(rb"^\s*(from|import) lessons", path.read_bytes(), re.MULTILINE), path


def test_bpe_learns_and_encodes_as_sentencepiece_does():
    rng = random.Random(0)
    parts = ["low", "er", "est", "café", "banana", " ", " ", " ", "    ", ".", "\n", "_", "12", "():"]
    texts = ["".join(rng.choices(parts, k=150)).rstrip() for _ in range(10)]
    merges = [pair for pair, _ in bpe.learn(texts, 40)]
    tok = Tokenizer.train(texts, 262 + len(set("".join(texts))) + 40)
    assert [(left + right).encode() for left, right in merges] == tok.token_bytes[257:297]
    new = "".join(rng.choices(parts, k=100))
    assert [token.encode() for token in bpe.encode(new, merges)] == [tok.token_bytes[i] for i in tok.encode(new)]


def test_bpe_runs_out_of_merges_on_a_small_text(capsys):
    bpe.main(["--text", "text.txt", "--merges", "500", "--show", " quietly"])
    assert capsys.readouterr().out.endswith("   quietly\n")


@pytest.mark.parametrize("lesson", [bpe, backprop, scaling])
def test_an_empty_text_is_refused(lesson):
    Path("empty.txt").write_text("\n")
    with pytest.raises(UserError, match="no text"):
        lesson.main(["--text", "empty.txt"])


def counted(tokens, vocab, n):
    return ngram.NGram(tokens, vocab, counted(tokens, vocab, n - 1) if n > 1 else None)


@pytest.mark.parametrize("before", [[], [1], [1, 2], [0, 1, 2, 3], [5, 0, 1], [0, 1, 5]])
def test_ngram_probabilities_add_up_to_one(before):
    model = counted(np.random.default_rng(0).integers(4, size=200).tolist(), 6, 4)  # two ids are never seen
    each = [model.probability(before, token) for token in range(6)]
    assert min(each) > 0 and sum(each) == pytest.approx(1)


def test_ngram_finds_a_sources_entropy_as_kneser_ney_does():
    """Each token is the sum of the two before it, plus a coin's toss: one bit to a trigram, and three to a bigram."""
    tokens = [0, 1]
    for coin in np.random.default_rng(0).integers(2, size=12_000).tolist():
        tokens.append((tokens[-1] + tokens[-2] + coin) % 8)
    known, new = tokens[:10_000], tokens[10_000:]
    reference = kneser_ney(np.array(known), np.array(new), 8, 4)
    for n, entropy, theirs in zip((2, 3, 4), (3, 1, 1), reference, strict=True):
        bits = counted(known, 8, n).surprise(new).mean()
        assert bits == pytest.approx(entropy, abs=0.05) and bits == pytest.approx(-np.log2(theirs[1:]).mean(), abs=0.03)


@pytest.mark.slow
def test_ngram_is_scored_on_the_targets_that_the_run_was(monkeypatch, capsys):
    """With the transformer's own surprise in place of the counts', the lesson must arrive at the numbers of the log."""
    pretrain(*"--context 8 --batch 16 --steps 80 --eval-every 80 --lr 1e-9 --lr-embed 0 --dtype float32".split())
    text, (model, tok, saved) = corpus.load(Path("data")), checkpoint.load("runs/base/ckpt_final.pt")
    rows = train.text_rows(text.val, 8)
    batch = rows.take(np.arange(rows.size))
    nats = F.cross_entropy(model(batch["x"])[0].mT, batch["y"], reduction="none")[batch["loss_mask"]]
    bits, sizes = nats.detach().numpy() / math.log(2), np.array([len(tok.token_bytes[i]) for i in text.val[1:]])
    some = ngram.sampled(len(bits), saved["args"])
    on_a_sample, on_all = (line["bpb"] for line in log(key="bpb"))  # before and after steps that change nothing
    assert bits[some].sum() / sizes[some].sum() == pytest.approx(on_a_sample, abs=2e-3) and not some.all()
    monkeypatch.setattr(ngram.NGram, "surprise", lambda self, tokens: bits * [2, 0.5, 1, 1][self.n - 1])
    capsys.readouterr()
    ngram.main([])
    worse, better, same, _ = re.findall(r"-gram: ([\d.]+) .* The transformer (.*)", capsys.readouterr().out)
    assert float(same[0]) == pytest.approx(on_all, abs=2e-3) and "by step 0" in worse[1] and "never" in better[1]


def test_ngram_refuses_another_runs_tokens(trained):
    corpus.prepare(train.Settings(text=["text.txt"], vocab=290))
    for run, why in [
        ("runs/base", "does not hold the tokens"),
        ("runs/chat", "not a run of train"),
        ("x", "no finished"),
    ]:
        with pytest.raises(UserError, match=why):
            ngram.main(["--run", str(trained / run)])


def test_backprop_gives_the_gradients_of_pytorchs_own_attention_and_loss():
    rng, T, D, V = np.random.default_rng(0), backprop.T, backprop.D, 7
    ids, weights = rng.integers(V, size=T), [rng.normal(size=(V + T, size)) for size in (D, D, V)]
    ours = [backprop.Tensor(weight) for weight in weights]
    loss, _ = backprop.forward(ours, ids, backprop.Tensor)
    loss.backward()
    theirs, y = [torch.tensor(weight, requires_grad=True) for weight in weights], torch.tensor(ids)
    x = torch.cat([F.one_hot(y, V), torch.eye(T)], 1).double()
    reference = F.cross_entropy(F.scaled_dot_product_attention(*(x @ w for w in theirs), is_causal=True)[2:], y[:-2])
    reference.backward()
    assert loss.data == pytest.approx(reference.item())
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.grad, b.grad, atol=1e-12)


def test_backprop_adds_up_the_gradients_of_a_tensor_that_is_used_twice():
    x = backprop.Tensor(np.array([2.0, 3.0]))
    square = x * x
    (square * square + square).sum().backward()
    np.testing.assert_allclose(x.grad, 4 * x.data**3 + 2 * x.data)


@pytest.mark.slow
def test_backprops_head_learns_where_to_look(capsys):
    backprop.main(["--text", "text.txt"])
    printed = capsys.readouterr().out
    attention = np.array([line.replace(".", "0").split() for line in printed.splitlines()[-backprop.T :]], int)
    assert attention.diagonal(-2).min() > 80 and max(map(float, re.findall(r"at most (\S+)", printed))) < 1e-12


@torch.no_grad()
def test_the_logit_lens_is_the_model_cut_short():
    model, ids = random_model(depth=3), torch.randint(50, (9,))
    lens = look_inside.logit_lens(model, ids)
    assert look_inside.surprise(model, ids).mean().item() * math.log(2) == pytest.approx(
        model(ids[None, :-1], ids[None, 1:])[1].item()
    )
    for depth in (3, 2, 1, 0):
        model.blocks = model.blocks[:depth]
        torch.testing.assert_close(lens[depth], model(ids[None])[0][0])


@torch.no_grad()
def test_a_head_that_is_taken_out_is_one_whose_values_are_zero():
    model, x = random_model(), torch.randint(50, (1, 9))
    whole, without = model(x)[0], look_inside.without_head(model, 1, 2)(x)[0]
    assert torch.equal(model(x)[0], whole) and not torch.allclose(whole, without, atol=1e-2)
    model.blocks[1].attn.qkv.weight.view(3, 4, 8, 32)[2, 2] = 0
    torch.testing.assert_close(without, model(x)[0])


def test_look_inside_finds_a_planted_head(trained, monkeypatch, capsys):
    pictures, ckpt = [], str(trained / "runs/base/ckpt_final.pt")
    ids = sample.text_prompt(sample.load(ckpt)[1], " owl cat dog owl cat")
    maps = torch.eye(len(ids)).repeat(2, 2, 1, 1)
    maps[1, 0] = torch.eye(len(ids)).roll(-2, 1).tril()  # the next token came three places before itself
    monkeypatch.setattr(sample, "attention_maps", lambda model, ids: maps)
    monkeypatch.setattr(look_inside._for_lessons, "draw_attention", lambda maps, *_: pictures.extend(maps))
    look_inside.main(["--ckpt", ckpt, " owl cat dog owl cat"])
    printed = capsys.readouterr().out
    assert "\n2 tokens could be copied" in printed and "block 2, head 1 gives the originals 100%" in printed
    assert pictures[0] == "block 2, head 1"
    with pytest.raises(UserError, match="to 64 tokens"):
        look_inside.main(["--ckpt", ckpt, prose(30)])


@pytest.mark.slow
def test_look_inside_shows_a_chat_models_own_reply(trained, capsys):
    look_inside.main(["--ckpt", str(trained / "runs/chat/ckpt_final.pt"), "the cat", "$\\x$ \x1b[2J 語"])
    printed = capsys.readouterr().out
    assert re.search(r"\n mat +0\.\d .*' mat'\n", printed) and "\x1b" not in printed
    assert Path("runs/inside.png").read_bytes().startswith(b"\x89PNG")


def runs_by(law, parameters):
    return [
        scaling.Result(0, parameters, D, 6 * parameters * D, law.loss(parameters, D))
        for D in np.geomspace(1e8, 1e12, 30)
    ]


def test_scaling_recovers_chinchillas_law_and_its_crossover():
    law = scaling.Law(E=1.69, A=406.4, B=410.7, alpha=0.34, beta=0.28)
    small, medium, large = (runs_by(law, N) for N in (1e8, 1e9, 1e10))
    assert scaling.fit(small + medium + large) == pytest.approx(law)
    flops = scaling.overtakes(small, medium)
    assert law.loss(1e8, flops / 6e8) == pytest.approx(law.loss(1e9, flops / 6e9), abs=2e-3)
    assert scaling.overtakes(small[:10], medium) is None


@pytest.mark.slow
def test_scaling_predicts_without_the_held_back_run_and_repeats_none(monkeypatch, capsys):
    monkeypatch.setattr(scaling, "WIDTHS", (8, 16, 24))
    monkeypatch.setattr(scaling, "STEPS", (4, 8, 16))
    monkeypatch.setattr(scaling, "HELD_BACK", (32, 16))
    scaling.main(["--text", "text.txt"])
    printed, (last,) = capsys.readouterr().out, Path("runs/scaling").glob("*/width-32-*")
    header, final = log(last, "params")[0], log(last, "bpb")[-1]
    assert re.search(rf"predicts .*\n +32 +{header['params']:,} +16,384 +\S+ +{final['bpb']:.3f}\n", printed), printed
    assert Path("runs/scaling/scaling.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr(train, "main", lambda argv: pytest.fail("trained again"))
    scaling.main(["--text", "text.txt"])
    assert capsys.readouterr().out == printed
    Path("text.txt").write_text(prose(800, seed=1), encoding="utf-8")
    with pytest.raises(pytest.fail.Exception):
        scaling.main(["--text", "text.txt"])
