import math
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import log, pretrain, prose, random_model, same_bits, weights

import model as gpt
import muon
import train
from muon import Muon
from support import _kernels, corpus
from support.machine import Machine
from support.runs import checkpoint, pretraining, stopwatch
from support.runs.run import Run
from support.shortcuts import sampled_softmax
from train import Settings, batch_at, lr_factor, text_rows


def test_the_schedule_by_hand():
    assert [lr_factor(step, 10, warmup=2, cooldown=0.4) for step in range(11)] == [0.5, *[1] * 6, 0.75, 0.5, 0.25, 0]
    for steps in (1, 3, 30):
        assert all(0 < lr_factor(step, steps) <= 1 for step in range(steps))
    assert lr_factor(9, 10, warmup=0, cooldown=0) == 1


def test_an_epoch_has_every_target_once_and_the_next_is_cut_elsewhere():
    rows = text_rows(np.arange(98), 10)
    first, second = (batch_at(rows, step, rows.size, seed=0) for step in (0, 1))
    assert sorted(first["y"][first["loss_mask"]].tolist()) == list(range(1, 98))
    assert torch.equal((first["x"] + 1) % 98, first["y"])
    assert not set(first["x"][:, 0].tolist()) & set(second["x"][:, 0].tolist())
    assert not torch.equal(first["x"], batch_at(rows, 0, rows.size, seed=1)["x"])


def one_sgd_step(monkeypatch, tok, model, batch, loss=train.next_token_loss, **settings):
    """The real loop on one batch, with an optimizer that subtracts the gradient as it is."""
    sgd = torch.optim.SGD([{"params": model.parameters(), "peak": 1.0}])
    monkeypatch.setattr(train, "make_optimizer", lambda *_: sgd)
    args = train.derive(Settings(steps=1, batch=8, context=60, cooldown=0, **settings), 10**6)
    run = Run(args, Machine("cpu", "float32"), tok, {})
    train.fit(model, train.Rows(8, lambda numbers: batch), None, run, loss=loss)


@pytest.mark.parametrize(
    "settings",
    [{"micro_batch": 8}, {"micro_batch": 3, "grad_clip": 0.1}, {"micro_batch": 2, "grad_clip": 0, "plain": True}],
)
def test_accumulation_gives_the_gradient_of_the_whole_batch(settings, monkeypatch, tok):
    model = random_model()
    row = torch.randint(50, (8, 61))
    mask = torch.ones(8, 60, dtype=torch.long)
    mask[:2, 1:] = 0  # a micro-batch with 2 targets, beside others with over 100
    x, y = row[:, :-1], row[:, 1:]
    plain = F.cross_entropy(model(x)[0][mask == 1], y[mask == 1])
    grads = torch.autograd.grad(plain, model.parameters())
    norm = torch.cat([g.flatten() for g in grads]).norm().item()
    clip = min(1, (settings.get("grad_clip", 1) or math.inf) / norm)
    expected = [p.detach() - clip * g for p, g in zip(model.parameters(), grads, strict=True)]
    one_sgd_step(monkeypatch, tok, model, {"x": x, "y": y, "loss_mask": mask}, **settings)
    assert norm > 0.1 and [log()[0]["loss"], log()[0]["grad_norm"]] == pytest.approx([plain.item(), norm], rel=1e-5)
    torch.testing.assert_close([p.detach() for p in model.parameters()], expected)


def test_a_stages_own_loss_reaches_the_logits_and_its_numbers_are_logged(monkeypatch, tok):
    def loss(model, batch, args):
        z = model.logits(model.states(batch["x"])).logsumexp(-1).mean(1)
        return {"loss": (z * batch["reward"]).mean() + 0 * batch["cube"].sum(), "z": z.mean()}

    model, x = random_model(), torch.randint(50, (8, 60))
    batch = {"x": x, "loss_mask": torch.ones(8, 60), "reward": torch.arange(8) / 8, "cube": torch.ones(8, 2, 2)}
    whole = loss(model, batch, None)
    grads = torch.autograd.grad(whole["loss"], model.parameters())
    expected = [p.detach() - g for p, g in zip(model.parameters(), grads, strict=True)]
    one_sgd_step(monkeypatch, tok, model, batch, loss, micro_batch=3, grad_clip=0)
    torch.testing.assert_close([p.detach() for p in model.parameters()], expected)
    assert log()[0]["z"] == pytest.approx(whole["z"].item())


def test_the_released_step_and_optimizer_take_a_namespace():
    args = Namespace(optimizer="muon", lr=0.02, lr_embed=0.01, weight_decay=0.0, dtype="float32", label_smoothing=0.0)
    vars(args).update(batch=4, context=9, micro_batch=3, compile=False, checkpoint_activations=False)
    machine, x = Machine("cpu", "float32"), torch.randint(50, (4, 9))
    model = machine.prepare(random_model(), args)
    optimizer, batch = train.make_optimizer(model, args), {"x": x, "y": x, "loss_mask": torch.ones_like(x)}
    before = F.cross_entropy(model(x)[0].flatten(0, 1), x.flatten())
    torch.testing.assert_close(train.train_step(model, optimizer, batch, args, machine), before)
    optimizer.load_state_dict(optimizer.state_dict())
    assert [train.train_step(model, optimizer, batch, args, machine) for _ in range(9)][-1] < before / 2
    assert len(optimizer.state) == len(list(model.parameters()))
    added = torch.nn.Parameter(torch.zeros(4, 4))
    added.grad = torch.eye(4)
    optimizer.add_param_group({"params": [added]})
    optimizer.step()
    assert added.diag().max() < 0 and [group["adamw"] for group in optimizer.param_groups] == [True, True, False, False]


def test_how_the_parameters_are_grouped():
    model = random_model(depth=1, tied=False)
    model.blocks[0].experts = torch.nn.Parameter(torch.ones(3, 8, 4))
    optimizer = train.make_optimizer(model, Settings(lr=0.02, lr_embed=0.001, weight_decay=0.5))
    found = {
        name: (isinstance(part, Muon), group["peak"], group["peak"] * group["weight_decay"])
        for part in optimizer.optimizers
        for group in part.param_groups
        for name, p in model.named_parameters()
        if any(p is member for member in group["params"])
    }
    assert found.pop("embed.weight") == pytest.approx((False, 0.006, 0.01))
    assert found.pop("unembed.weight") == pytest.approx((False, 0.001, 0.01))
    assert len(found) == 11 and "blocks.0.experts" in found
    for name, how in found.items():
        assert how == pytest.approx((False, 0.001, 0) if "norm" in name else (True, 0.02, 0.01))
    assert not isinstance(
        train.make_optimizer(model, Settings(optimizer="adamw", lr=1, lr_embed=1, weight_decay=0)), Muon
    )


def test_the_schedules_flags():
    pretrain("--steps", 10, "--warmup", 2, "--cooldown", 0.4, "--lr", 0.02, "--eval-every", 4)
    assert [line["lr"] / 0.02 for line in log()] == pytest.approx([0.5, *[1] * 6, 0.75, 0.5, 0.25])
    assert [line["step"] for line in log(key="val")] == [0, 4, 8, 10]


def test_a_run_prints_flags_that_repeat_it(capsys):
    pretrain("--epochs", 0.05, "--no-qk-norm")
    printed = [
        word for line in capsys.readouterr().err.splitlines() if line.startswith("  --") for word in line.split()
    ]
    assert {"--lr", "--warmup", "--weight-decay", "--steps"} <= set(printed)
    train.main([*printed, "--out", "again", "--device", "cpu"])
    assert same_bits(weights(), weights("again"))


def calls(monkeypatch, owner, name):
    function, seen = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args, **more: seen.append(args) or function(*args, **more))
    return seen


def test_plain_runs_the_textbook_forms_and_agrees_with_the_kernels(monkeypatch):
    flags = ["--steps", 12, "--dtype", "float32", "--heads", 4, "--kv-heads", 2, "--no-from-counts"]
    spies = [calls(monkeypatch, *where) for where in [(gpt, "attend"), (muon, "orthogonalize"), (F, "cross_entropy")]]
    pretrain(*flags, "--out", "fast")
    assert all(len(seen) < 12 for seen in spies)
    fast = [calls(monkeypatch, _kernels, name) for name in ("cross_entropy", "_orthogonalize_all")]
    pretrain(*flags, "--out", "plain", "--plain")
    assert all(len(seen) >= 12 for seen in spies) and not any(fast)
    for key in ("loss", "grad_norm", "val"):
        assert [line[key] for line in log("plain", key)] == pytest.approx(
            [line[key] for line in log("fast", key)], rel=1e-3
        )


@pytest.mark.parametrize(("flags", "ids"), [([], 1024), (["--full-softmax"], 2400), (["--plain"], None)])
def test_the_default_run_uses_sampled_softmax(flags, ids, monkeypatch):
    Path("text.txt").write_text(" ".join(chr(0x4E00 + i * i % 2999) for i in range(9000)), encoding="utf-8")
    seen = calls(monkeypatch, _kernels._ChunkedLoss, "apply")
    pretrain("--steps", 2, "--vocab", 2400, *flags)
    assert [len(embedding) for _, embedding, *_, training in seen if training] == ([ids] * 2 if ids else [])
    assert all(len(embedding) == 2400 for _, embedding, *_, training in seen if not training)


def test_checkpoint_activations_as_a_flag(monkeypatch):
    recomputed = calls(monkeypatch, gpt, "checkpoint")
    pretrain("--steps", 3, "--dropout", 0.1, "--out", "kept")
    assert not recomputed
    pretrain("--steps", 3, "--dropout", 0.1, "--checkpoint-activations")
    assert len(recomputed) == 3 and same_bits(weights(), weights("kept"))


def test_tensorboard_gets_every_number():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    pretrain("--steps", 3, "--tensorboard")
    board = EventAccumulator("runs/base/tensorboard").Reload()
    for key in ("loss", "grad_norm", "bpb"):
        drawn = {event.step: event.value for event in board.Scalars(key)}
        assert drawn == pytest.approx({line["step"]: line[key] for line in log(key=key)})


def test_steps_count_updates_not_micro_batches():
    pretrain("--steps", 3, "--batch", 16, "--micro-batch", 1, "--lr", 0.02)
    assert [line["step"] for line in log()] == [0, 1, 2]
    assert all(0 < line["lr"] <= 0.02 for line in log())


def test_the_score_is_plain_cross_entropy_over_the_files_bytes():
    val = Path("val.txt")
    val.write_text(prose(40, seed=1), encoding="utf-8", newline="\n")
    pretrain("--steps", 20, "--val-text", val, "--label-smoothing", 0.3, "--dropout", 0.2, "--dtype", "float32")
    model, tok, _ = checkpoint.load("runs/base/ckpt_final.pt")
    ids = torch.tensor([tok["<|endoftext|>"], *tok.encode(val.read_text(encoding="utf-8"))])
    windows = zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    nats = sum(F.cross_entropy(model.eval()(x[None])[0][0], y, reduction="sum").item() for x, y in windows)
    first, last = log(key="val")[0], log(key="val")[-1]
    assert last["val"] == pytest.approx(nats / (len(ids) - 1), rel=1e-5)
    assert last["bpb"] == pytest.approx(nats / math.log(2) / len(val.read_bytes()), rel=1e-5)
    assert (first["step"], last["step"]) == (0, 20)


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_each_optimizer_learns(optimizer):
    pretrain("--steps", 40, "--optimizer", optimizer, "--no-from-counts")
    assert log(key="val")[-1]["val"] < 0.8 * log(key="val")[0]["val"]


def test_the_seed_decides_the_run():
    for out, seed in [("a", 0), ("b", 0), ("c", 1)]:
        pretrain("--steps", 3, "--out", out, "--seed", seed, "--dropout", 0.1)
    assert same_bits(weights("a"), weights("b")) and not same_bits(weights("a"), weights("c"))


def test_epochs_may_be_fractional():
    pretrain("--epochs", 0.5)
    assert len(log()) == pytest.approx(0.5 * len(corpus.load(Path("data")).train) / (4 * 32), abs=1)


def test_init_starts_from_a_checkpoints_weights_and_tokenizer(trained, monkeypatch):
    monkeypatch.setattr(train, "lr_factor", lambda *_: 0.0)
    Path("other.txt").write_text("zebra " * 9 + prose(800, seed=5), encoding="utf-8")
    train.main(["--init", str(trained / "runs/base/ckpt_final.pt"), "--text", "other.txt", "--steps", "2"])
    assert corpus.load(Path("data")).tokenizer.spec == corpus.load(trained / "data").tokenizer.spec
    assert same_bits(weights(), weights(trained / "runs/base"))
    with pytest.raises(ValueError, match="--width"):
        train.main(["--init", str(trained / "runs/base/ckpt_final.pt"), "--width", "96"])


@pytest.mark.slow
def test_compile_compiles_once_and_gives_the_same_losses():
    from torch._dynamo.utils import counters

    torch._dynamo.reset()
    counters.clear()
    pretrain("--steps", 8, "--out", "eager", "--dtype", "float32")
    assert counters["stats"]["unique_graphs"] == 0
    pretrain("--steps", 8, "--out", "compiled", "--dtype", "float32", "--compile")
    assert counters["stats"]["unique_graphs"] == 1  # evaluation and sampling add none
    assert [line["loss"] for line in log("compiled")] == pytest.approx(
        [line["loss"] for line in log("eager")], abs=2e-3
    )
    assert weights("compiled").keys() == weights("eager").keys()


@pytest.mark.parametrize("draw", ["uniform", "frequency"])
def test_the_shortlist_holds_every_target_and_its_sum_is_right_on_average(draw):
    y = torch.randint(300, (4, 50), generator=torch.Generator().manual_seed(0)) * 10
    odds, sums = torch.rand(5000, generator=torch.Generator().manual_seed(0)) ** 4, []
    text = np.random.default_rng(0).choice(5000, 20_000, p=odds.double().sqrt() / odds.double().sqrt().sum())
    shortlist = sampled_softmax.sampler(Settings(batch=4, context=50, softmax_draw=draw), text, 5000)
    for seed in range(100):
        batch = shortlist({"y": y}, rng=np.random.default_rng(seed))
        assert len(batch["shortlist"].unique()) == 1024 and torch.equal(batch["shortlist"][batch["y"]], y)
        sums.append((odds[batch["shortlist"]] * batch["boost"].exp()).sum())
    assert np.mean(sums) == pytest.approx(odds.sum().item(), rel=0.015)


@pytest.mark.parametrize("vocab", [2560, 9000])
def test_a_batch_with_unusually_many_targets_keeps_them_all(vocab):
    y = torch.arange(2048).view(16, 128)
    shortlist = sampled_softmax.sampler(Settings(batch=16, context=128), np.arange(vocab), vocab)
    batch = shortlist({"y": y}, rng=np.random.default_rng(0))
    assert torch.equal(batch.get("shortlist", torch.arange(vocab))[batch["y"]], y)


def test_the_loss_on_a_shortlist_is_cross_entropy_over_it():
    model, x, y = random_model(vocab=3000, tied=False), torch.randint(3000, (2, 9)), torch.randint(3000, (2, 9))
    batch = train.with_shortlist({"x": x, "y": y}, 3000, np.random.default_rng(0))
    logits = model(x)[0][..., batch["shortlist"]] + batch["boost"]
    fast = _kernels.cross_entropy(model, model.states(x), batch | {"loss_mask": torch.ones_like(y)}, 0)
    losses = fast, F.cross_entropy(logits.flatten(0, 1), batch["y"].flatten())
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(model(**batch)[1], fast)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, model.parameters()) for loss in losses), atol=1e-5, rtol=1e-3
    )


def planned(text_tokens, *flags):
    args = train.derive(Settings.parse("", list(map(str, flags))), text_tokens)
    return args, pretraining._config(args, 32_768)


def test_the_figures_beside_the_rules_are_the_default_runs():
    args = train.derive(Settings(), 2_700_000)
    assert (args.width, args.context, args.heads, args.tokens) == (128, 128, 2, 1_081_344)
    assert (args.batch, args.steps, args.from_counts, args.dropout) == (8, 1056, True, 0)
    assert (args.lr, args.lr_embed) == (0.015, 0.004) and Settings().width is None


def test_the_depth_scales_to_gpt_2():
    args, config = planned(10**10, "--depth", 12)
    assert (config.width, config.heads, config.ffn_width) == (768, 12, 2048)
    assert 2e9 < args.steps * args.batch * args.context < 3e9 and args.dropout == 0 and not args.from_counts


def test_a_small_text_gets_few_passes_and_more_decay():
    (small, _), (large, _) = planned(100_000), planned(10**8)
    assert small.steps * small.batch * small.context == pytest.approx(8 * 100_000, rel=0.01)
    assert small.weight_decay > 5 * large.weight_decay and small.dropout > large.dropout


@pytest.mark.parametrize(("minutes", "depth", "early"), [(1, 2, False), (30, 4, False), (10**5, 8, True)])
def test_minutes_fixes_the_size_and_the_steps(minutes, depth, early, capsys):
    def speed(args):  # a machine that does 100 GFLOP/s
        return 1e11 / (72 * args.depth * args.width**2)

    args = Settings.parse("", ["--minutes", str(minutes)])
    text = corpus.Corpus(range(512), range(10**8 // 2), range(1000), {})
    args = stopwatch.plan(args, text, Machine("cpu"), time.monotonic() + 60 * minutes, train.derive, speed)
    seconds = args.steps * args.batch * args.context / speed(args)
    assert args.depth == depth and ("end early" in capsys.readouterr().err) == early
    assert early or seconds == pytest.approx(60 * minutes, rel=0.1)


def test_minutes_on_a_real_clock_records_its_plan():
    pretrain("--minutes", 0.01)
    assert len(log()) == log(key="args")[0]["args"]["steps"] >= 1
