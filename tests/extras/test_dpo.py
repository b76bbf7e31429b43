import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, chat, log, prose, random_model, same_bits, weights
from test_from_hf import imported, their_model
from test_machine import assert_same_run, finish, torchrun
from test_run import curve, interrupted

from extras import dpo
from extras.shared import post_training
from support import UserError
from support.runs import checkpoint

PAIRS = [(chat("the cat", "sat on the mat"), chat("the cat", "ran")), (chat("a", "owl"), chat("a", "dog and a bird"))]


def write_pairs(count=30, path="pairs.jsonl"):
    rows = [{"prompt": prose(1, i), "chosen": "the owl" + " sat" * (i % 3), "rejected": "a dog"} for i in range(count)]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


@pytest.fixture
def flags(trained):
    shutil.copy(trained / "runs/chat/ckpt_final.pt", "base.pt")
    given = "--base base.pt --steps 6 --batch 5 --val-frac 0.2 --device cpu --dtype float32"
    return [*given.split(), "--pairs", write_pairs()]


def batch_of(tok, pairs):
    return dpo.pair_rows([[np.array(tok.render(c)) for c in pair] for pair in pairs]).take(np.arange(len(pairs)))


def reply_probability(model, tok, turns):
    """Token by token, with no padding and no mask. Also the count of the tokens."""
    ids, start = tok.render(turns)[0], len(tok.render(turns[:-1], prompt=True)[0])
    each = [model(torch.tensor([ids[:i]]))[0][0, -1].double().softmax(-1)[ids[i]] for i in range(start, len(ids))]
    return math.prod(each), len(each)


@pytest.mark.parametrize("sft_weight", [0, 0.7])
def test_the_loss_and_its_gradient_are_the_papers(tok, sft_weight):
    model, reference = random_model(0, vocab=len(tok)), random_model(1, vocab=len(tok))
    wanted = 0
    for pair in PAIRS:
        (won, tokens), (lost, _) = (reply_probability(model, tok, turns) for turns in pair)
        (won_before, _), (lost_before, _) = (reply_probability(reference, tok, turns) for turns in pair)
        a, b = (won / won_before) ** 0.3, (lost / lost_before) ** 0.3
        wanted = wanted + (-(a / (a + b)).log() - sft_weight * won.log() / tokens) / len(PAIRS)
    gradients = torch.autograd.grad(wanted, list(model.parameters()))
    loss = dpo.dpo_loss(model, batch_of(tok, PAIRS), dpo.Settings(beta=0.3, sft_weight=sft_weight), reference)["loss"]
    loss.backward()
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-4)
    torch.testing.assert_close([p.grad for p in model.parameters()], list(gradients), atol=1e-4, rtol=1e-3)
    assert all(p.grad is None for p in reference.parameters())


def test_a_worked_example(monkeypatch):
    probabilities = {"model": [0.4, 0.1, 0.1, 0.2, 0.3, 0.1], "reference": [0.2, 0.2, 0.2, 0.2, 0.1, 0.1]}
    monkeypatch.setattr(dpo, "log_probs", lambda which, _: torch.tensor(probabilities[which]).log()[:, None])
    batch = dict.fromkeys(["x", "y", "reply"], torch.ones(3, 2, 1))
    got = dpo.dpo_loss("model", batch, dpo.Settings(beta=1, sft_weight=0), "reference")  # odds of 4, 1/2 and 3
    wanted = {"loss": -math.log(4 / 5 * 1 / 3 * 3 / 4) / 3, "margin": math.log(6) / 3, "accuracy": 2 / 3}
    wanted |= {"chosen": math.log(3) / 3, "rejected": -math.log(2) / 3}
    assert {name: value.item() for name, value in got.items()} == pytest.approx(wanted, abs=1e-6)


def test_it_learns_and_micro_batches_change_nothing(flags):
    dpo.main(flags)
    dpo.main([*flags, "--micro-batch", "2", "--out", "parts"])
    assert_same_run("runs/dpo", "parts")
    first, last = log("runs/dpo", "val")
    assert (first["val_margin"], first["val_accuracy"], last["val_accuracy"]) == (0, 0.5, 1)
    assert last["val_margin"] == pytest.approx(log("parts", "val")[-1]["val_margin"], abs=1e-4)
    assert last["val"] < first["val"] and last["val_chosen"] > 0 > last["val_rejected"]
    assert checkpoint.load("runs/dpo/ckpt_final.pt")[2]["chat"]


def test_a_resumed_run_keeps_its_reference_and_its_pairs(flags, monkeypatch, capsys):
    dpo.main([*flags, "--out", "whole"])
    interrupted(monkeypatch, 2, lambda: dpo.main(flags))
    assert "python -m extras.dpo --resume" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"--pairs .*other\.jsonl.* has changed"):
        dpo.main(["--resume", "--pairs", write_pairs(31, "other.jsonl")])
    Path("base.pt").rename("kept.pt")
    with pytest.raises(UserError, match=r"base\.pt is gone"):
        dpo.main(["--resume"])
    shutil.copy("whole/ckpt_final.pt", "base.pt")
    with pytest.raises(UserError, match="--base .* has changed"):
        dpo.main(["--resume"])
    Path("kept.pt").replace("base.pt")
    dpo.main(["--resume", "--pairs", write_pairs(30, "moved.jsonl")])
    assert same_bits(weights("whole"), weights("runs/dpo")) and curve("whole") == curve("runs/dpo")


def test_no_prompt_is_on_both_sides_and_long_pairs_are_counted(tok, capsys):
    pairs = [(chat(str(i), good), chat(str(i), "dog")) for i in range(30) for good in ("cat", "owl")]
    pairs.append((chat("a", "cat"), chat("a", prose(30))))
    train, val, context = post_training.split_pairs(pairs, tok, dpo.Settings(val_frac=0.3), 32)
    ours, theirs = ({tok.decode(rejected[0]) for _, rejected in side} for side in (train, val))
    assert len(ours) + len(theirs) == 30 and ours and theirs and context == 32
    assert "1 pairs left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "says"), [("--context 4", "too long"), ("--label-smoothing 0.1", "does not apply"), ("--beta 0", "--beta")]
)
def test_mistakes_are_named(flags, more, says):
    with pytest.raises(UserError, match=says):
        dpo.main([*flags, *more.split()])


def test_an_imported_model_on_the_default_pairs():
    their_model(max_position_embeddings=256)
    imported()
    dpo.main(["--base", "model.pt", "--steps", "2", "--batch", "2", "--val-frac", "0.01", "--lr", "0.001"])
    assert log("runs/dpo", "val")[-1]["val_margin"] > 0 and checkpoint.load("runs/dpo/ckpt_final.pt")[1].imported


@pytest.mark.slow
def test_two_processes_go_on_from_one(flags, monkeypatch):
    dpo.main([*flags, "--out", "alone"])
    interrupted(monkeypatch, 1, lambda: dpo.main(flags))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    finish(torchrun(2, "extras/dpo.py", "--resume"))
    assert_same_run("runs/dpo", "alone")
    assert log("runs/dpo", "val")[-1]["val_margin"] == pytest.approx(log("alone", "val")[-1]["val_margin"], abs=1e-3)
