import json
import math
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    chat,
    imported,
    interrupted,
    log,
    prose,
    put,
    random_model,
    random_relm,
    their_model,
    write_pairs,
)

import sample
from extras import dpo
from support import UserError, chats, checkpoint, replay
from support.machine import Machine

PAIRS = [
    (chat("the cat sat on the mat", "and then"), chat("the cat sat on the mat", "ran")),
    (chat("a", "owl"), chat("a", "dog and a bird flew over the hill")),
]


@pytest.fixture
def flags(trained):
    shutil.copy(trained / "runs/chat/ckpt_final.pt", "base.pt")
    given = "--base base.pt --steps 6 --batch 5 --val-frac 0.2 --device cpu --dtype float32"
    return [*given.split(), "--pairs", write_pairs()]


def split(tok, pairs, **settings):
    rows = [json.dumps({"chosen": chosen, "rejected": rejected}) for chosen, rejected in pairs]
    args = dpo.Settings(**{"pairs": [put("p.jsonl", "\n".join(rows))], "val_frac": 0} | settings)
    return dpo.read_pairs(args, checkpoint.Start("", random_model().config, tok, {}), Machine("cpu"))


def batch_of(tok, pairs, reference, **settings):
    machine, numbers = Machine("cpu", "float32"), np.arange(len(pairs))
    machine.micro_batch = 1
    saver = SimpleNamespace(machine=machine, tok=tok, args=dpo.Settings(**settings))
    return dpo.pair_rows(pairs, numbers, reference, saver).take(numbers)


def reply_probability(model, tok, turns):
    """Token by token, with no padding and no mask. Also the count of the tokens."""
    ids, start = tok.render(turns)[0], len(tok.render(turns[:-1], prompt=True)[0])
    each = [model(torch.tensor([ids[:i]]))[0][0, -1].double().softmax(-1)[ids[i]] for i in range(start, len(ids))]
    return math.prod(each), len(each)


@pytest.mark.parametrize(
    ("make", "sft_weight", "how"),
    [
        (random_model, 0, "plain"),
        *((make, 0.7, how) for make in (random_model, random_relm) for how in ("padded", "recomputed", "tight")),
    ],
)
def test_the_loss_and_its_gradient_are_the_papers(tok, make, sft_weight, how, monkeypatch):
    """One pair has the longer prompt, and the other the longer reply. A tight context holds just one of them."""
    context = max(len(tok.render(turns)[0]) for pair in PAIRS for turns in pair) - 1 if how == "tight" else 80
    model, reference = make(vocab=len(tok), context=context), random_model(1, vocab=len(tok))
    wanted = 0
    for pair in PAIRS:
        (won, tokens), (lost, _) = (reply_probability(model, tok, turns) for turns in pair)
        with torch.no_grad():
            (won_before, _), (lost_before, _) = (reply_probability(reference, tok, turns) for turns in pair)
        a, b = (won / won_before) ** 0.3, (lost / lost_before) ** 0.3
        wanted = wanted + (-(a / (a + b)).log() - sft_weight * won.log() / tokens) / len(PAIRS)
    gradients = torch.autograd.grad(wanted, list(model.parameters()))
    model.checkpoint_activations = how == "recomputed"
    batch = batch_of(tok, PAIRS, reference, context=context, compile=how == "padded")
    if how == "padded":  # as on a GPU, which computes every position
        monkeypatch.setattr(replay, "where_needed", lambda mask: ...)
    loss = dpo.dpo_loss(model, batch, dpo.Settings(beta=0.3, sft_weight=sft_weight))["loss"]
    loss.backward()
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-4)
    torch.testing.assert_close([p.grad for p in model.parameters()], list(gradients), atol=1e-4, rtol=1e-3)
    assert all(p.grad is None for p in reference.parameters())


def test_a_worked_example(monkeypatch):
    now, before = torch.tensor([[0.4, 0.1], [0.1, 0.2], [0.3, 0.1]]), torch.tensor([[0.2, 0.2], [0.2, 0.2], [0.1, 0.1]])
    monkeypatch.setattr(dpo, "pair_log_probs", lambda *_: now.log())
    batch = {"log_p_reference": before.log(), "reply_mask": torch.ones(3, 2, 1)}
    got = dpo.dpo_loss(None, batch, dpo.Settings(beta=1, sft_weight=0))  # odds of 4, 1/2 and 3
    wanted = {"loss": -math.log(4 / 5 * 1 / 3 * 3 / 4) / 3, "margin": math.log(6) / 3, "accuracy": 2 / 3}
    wanted |= {"chosen": math.log(3) / 3, "rejected": -math.log(2) / 3, "chosen_loss": -math.log(0.012) / 3}
    assert {name: value.item() for name, value in got.items()} == pytest.approx(wanted, abs=1e-6)


def test_it_learns(flags):
    dpo.main(flags)
    first, last = log("runs/dpo", "val")
    assert (first["val_margin"], first["val_accuracy"], last["val_accuracy"]) == (0, 0.5, 1)
    assert last["val"] < first["val"] and last["val_chosen"] > 0 > last["val_rejected"]
    assert checkpoint.load("runs/dpo/ckpt_final.pt")[2]["chat"]


def test_two_columns_of_whole_conversations_are_a_pair(flags, capsys):
    rows = [json.dumps({"chosen_messages": chosen, "rejected_messages": rejected}) for chosen, rejected in PAIRS]
    columns = ["--columns", "chosen_messages", "rejected_messages"]
    dpo.main([*flags, "--pairs", put("p.jsonl", "\n".join(rows)), *columns, "--steps", "2"])
    assert "2 prompts to train on" in capsys.readouterr().err and log("runs/dpo")[1]["accuracy"] == 1


def test_no_prompt_is_on_both_sides_and_long_pairs_are_counted(tok, capsys):
    pairs = [(chat(str(i), good), chat(str(i), "dog")) for i in range(30) for good in ("cat", "owl")]
    pairs.append((chat("a", "cat"), chat("a", prose(30))))
    train, val, _ = split(tok, pairs, val_frac=0.3, context=32)
    ours, theirs = ({pair[0][0]["content"] for pair in side} for side in (train, val))
    assert len(ours) + len(theirs) == 30 and ours and theirs
    assert "1 of the 61 pairs are too long" in capsys.readouterr().err


def test_the_context_grows_for_long_pairs_or_they_are_refused(tok):
    pairs = [(chat(str(i), "cat"), chat(str(i), prose(30 if i else 1))) for i in range(10)]
    assert len(split(tok, pairs)[0]) == 10
    with pytest.raises(UserError, match="(?s)9 of the 10 pairs.*--context.*--allow-skips"):
        split(tok, pairs, context=80)


def test_with_a_rank_the_frozen_model_is_the_reference_and_the_change_is_of_that_rank(flags):
    dpo.main([*flags, "--rank", "2", "--lr", "0.003"])
    first, last = log("runs/dpo", "val")
    assert first["val_margin"] == pytest.approx(0, abs=1e-5) and last["val_accuracy"] == 1
    (base, tok, _), tuned = checkpoint.load("base.pt"), checkpoint.load("runs/dpo/ckpt_final.pt")[0]
    batch = batch_of(tok, split(tok, chats.read_pairs("pairs.jsonl"), val_frac=0.2)[1], base)
    rewards = 0.1 * (dpo.pair_log_probs(tuned, batch) - dpo.pair_log_probs(base, batch)).mean(0)
    assert rewards.tolist() == pytest.approx([last["val_chosen"], last["val_rejected"]], abs=1e-4)
    change = tuned.blocks[0].ffn.up.weight - base.blocks[0].ffn.up.weight
    assert torch.linalg.matrix_rank(change, atol=1e-5) == 2 and torch.equal(tuned.embed.weight, base.embed.weight)


def test_it_ends_with_held_out_replies_from_before_and_after(flags, monkeypatch, capsys):
    interrupted(monkeypatch, 3, lambda: dpo.main([*flags, "--lr", "0.03", "--sft-weight", "9"]))
    dpo.main(["--resume"])
    out = capsys.readouterr().out
    shown = re.findall(r"(?:held out|untaught): (.*)\nbefore:   (.*)\nafter:    (.*)", out)
    assert len(shown) >= 4 and any(before != after for _, before, after in shown)
    prompts = {" ".join(pair[0][0]["content"].split()): pair[0][:1] for pair in chats.read_pairs("pairs.jsonl")}
    for question, *replies in shown:
        for path, reply in zip(("base.pt", "runs/dpo/ckpt_final.pt"), replies, strict=True):
            prompt = prompts.get(question, chat(question))
            alone = sample.complete(*sample.load(path), prompt, sample.Sampling(48, temperature=0))
            assert reply.removesuffix(" ...") == " ".join(alone.split())


@pytest.mark.parametrize(
    ("more", "says"),
    [
        ("--context 4", "too long"),
        ("--label-smoothing 0.1", "does not apply"),
        ("--beta 0", "--beta"),
        ("--rank 100000", "above the model's width"),
    ],
)
def test_mistakes_are_named(flags, more, says):
    with pytest.raises(UserError, match=says):
        dpo.main([*flags, *more.split()])


@pytest.mark.slow
def test_an_imported_model_on_the_default_pairs():
    their_model(max_position_embeddings=256)
    imported()
    dpo.main(["--base", "model.pt", "--steps", "2", "--batch", "2", "--val-frac", "0.01", "--lr", "0.001"])
    assert log("runs/dpo", "val")[-1]["val_margin"] > 0 and checkpoint.load("runs/dpo/ckpt_final.pt")[1].imported


@pytest.mark.slow
def test_no_16_bit_copy_of_a_frozen_matrix_is_kept_for_the_backward_pass():
    their_model(intermediate_size=200)
    imported()
    flags = [*"--base model.pt --rank 2 --steps 1 --replay 0 --dtype bfloat16".split(), "--pairs", write_pairs(4)]
    kept = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.add(saved.shape) or saved, lambda saved: saved):
        dpo.main(flags)
        assert kept and (32, 200) not in kept
        dpo.main([*flags, "--no-checkpoint-activations"])
        assert (32, 200) in kept


@pytest.mark.parametrize(("pairs", "epochs"), [(54, 1.85), (16_000, 1)])
def test_an_imported_model_meets_a_few_pairs_twice_and_many_once(pairs, epochs):
    start = SimpleNamespace(imported=True, content={}, config=random_model().config, memory={})
    args = dpo.derive(dpo.Settings(rank=4, context=64), pairs, start, Machine("cpu"))
    assert args.steps * args.batch / pairs == pytest.approx(epochs, abs=0.01)
