import itertools
import math
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import calls, log, many_ids, pretrain, prose, random_model, same_bits, weights

import model as gpt
import train
from muon import Muon
from support import UserError, checkpoint, corpus, minutes, sampled_softmax
from support.machine import Machine
from support.saving import Saver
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
    sgd = torch.optim.SGD(model.parameters(), lr=1.0)
    monkeypatch.setattr(train, "make_optimizer", lambda *_: sgd)
    machine = Machine("cpu", "float32")
    args = train.derive(Settings(steps=1, batch=8, context=60, cooldown=0, **settings), 10**6, machine)
    with Saver(args, machine, tok, None, {}) as saver:
        train.fit(model, train.Rows(8, lambda numbers: batch), train.Rows(0, None), args, machine, saver, loss)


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


def test_how_the_parameters_are_grouped():
    model = random_model(depth=1, tied=False)
    model.blocks[0].experts = torch.nn.Parameter(torch.ones(3, 8, 4))
    optimizer = train.make_optimizer(model, Settings(lr=0.02, lr_embed=0.001, weight_decay=0.5))
    found = {
        name: (isinstance(part, Muon), group["lr"], group["lr"] * group["weight_decay"])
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
    adamw = train.make_optimizer(model, Settings(optimizer="adamw", lr=1, lr_embed=1, weight_decay=0))
    assert isinstance(adamw, torch.optim.AdamW)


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


def test_checkpoint_activations_as_a_flag(monkeypatch):
    recomputed = calls(monkeypatch, gpt, "checkpoint")
    pretrain("--steps", 3, "--dropout", 0.1, "--out", "kept")
    assert not recomputed
    pretrain("--steps", 3, "--dropout", 0.1, "--checkpoint-activations")
    assert len(recomputed) >= 3 and same_bits(weights(), weights("kept"))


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
    pretrain("--steps", 40, "--optimizer", optimizer)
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


def sampled_batches(batch, tokens, model, **settings):
    """The batch as each step of a run with --fast would get it."""
    args = Settings(batch=len(batch["y"]), context=batch["y"].size(1), **settings)
    rows = train.Rows(1, lambda numbers: dict(batch))
    rows, loss = sampled_softmax.where_possible(model, rows, train.next_token_loss, tokens, args, None)
    assert loss is sampled_softmax.sampled_loss
    while True:
        yield rows.take(None)


@pytest.mark.parametrize(("draw", "count"), [("uniform", 1024), ("frequency", 1024), ("groups", 640)])
def test_the_sampled_ids_hold_every_target_and_their_sum_is_right_on_average(draw, count):
    y = torch.randint(300, (4, 50), generator=torch.Generator().manual_seed(0)) * 10
    odds, sums = torch.rand(5000, generator=torch.Generator().manual_seed(0)) ** 4, []
    text = np.random.default_rng(0).choice(5000, 20_000, p=odds.double().sqrt() / odds.double().sqrt().sum())
    for batch in itertools.islice(sampled_batches({"y": y}, text, random_model(vocab=5000), softmax_draw=draw), 100):
        ids = batch["sampled_ids"][0]
        assert len(ids.unique()) == count and torch.equal(ids[batch["target_places"]], y) and batch["y"] is y
        sums.append((odds[ids] * batch["logit_correction"][0].exp()).sum())
    assert np.mean(sums) == pytest.approx(odds.sum().item(), rel=0.015)


@pytest.mark.parametrize(("vocab", "draw"), [(2560, "frequency"), (9000, "frequency"), (2560, "groups")])
def test_a_batch_with_unusually_many_targets_keeps_them_all(vocab, draw):
    y = torch.arange(2048).view(16, 128)
    batch = next(sampled_batches({"y": y}, np.arange(vocab), random_model(vocab=vocab), softmax_draw=draw))
    assert torch.equal(batch["sampled_ids"].gather(1, batch["target_places"]), y)


def test_with_groups_the_true_probabilities_get_no_gradient_on_average(monkeypatch):
    """Targets are drawn by the model's own probabilities. Without the targets' correction, rare ids would rise."""
    monkeypatch.setattr(sampled_softmax, "_GROUP", 8)  # many small groups, whose luck averages out
    rng, model, y = np.random.default_rng(0), random_model(vocab=2100, tied=False), torch.zeros(64, 8).long()
    model.unembed.weight.data[:, 0] = 0
    states = F.one_hot(y, model.config.width).float()  # so that the logits are that column, and all ids are as likely
    text = np.r_[np.arange(2100), np.arange(1050).repeat(20)]  # in which the later half of them are seldom drawn
    batches = sampled_batches({"y": y, "loss_mask": torch.ones_like(y)}, text, model)
    for _ in range(20):
        y[:] = torch.from_numpy(rng.integers(2100, size=y.shape))
        (sampled_softmax.cross_entropy(model, states, next(batches)) / 20).backward()
    assert abs(model.unembed.weight.grad[1050:, 0].sum()) < 0.03


@pytest.mark.parametrize("tied", [False, True])
def test_the_sampled_loss_is_cross_entropy_over_the_sampled_ids(tied):
    model, x, y = random_model(vocab=3000, tied=tied), torch.randint(3000, (2, 9)), torch.randint(3000, (2, 9))
    batch = next(sampled_batches({"x": x, "y": y, "loss_mask": torch.ones_like(y)}, np.arange(3000), model))
    logits, places = model(x)[0][..., batch["sampled_ids"][0]] + batch["logit_correction"][0], batch["target_places"]
    ours = train.cross_entropy(model, model.states(x), batch)
    torch.testing.assert_close(ours, F.cross_entropy(logits.mT, places))
    corrected = logits + F.one_hot(places, 640) * batch["target_correction"][..., None]
    losses = ours, F.cross_entropy(corrected.mT, places)
    grads = [torch.autograd.grad(loss, model.parameters()) for loss in losses]
    torch.testing.assert_close(*grads, atol=1e-5, rtol=1e-3)


def planned(text_tokens, *flags):
    args = train.derive(Settings.parse("", list(map(str, flags))), text_tokens, Machine("cpu"))
    return args, gpt.Config(32_768, args.context, args.depth, args.width, args.heads)


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("", (2, 0, 0)),
        ("--from-counts", (2, 0, 0)),
        ("--fast", (1, 64, 192)),
        ("--fast --depth 4", (2, 64, 384)),
        ("--fast --heads 4 --ffn-width 99", (4, 0, 99)),
        ("--fast --depth 6", (6, 0, 0)),
    ],
)
def test_only_a_small_fast_model_gets_thinner_blocks_and_only_once(flags, shape):
    args, _ = planned(10**8, *flags.split())
    assert (args.heads, args.head_size, args.ffn_width) == shape
    assert train.derive(args, 10**8, Machine("cpu")) == args  # --minutes hands on settings that it has derived


def test_a_large_batch_is_sampled_too_unless_the_run_began_without(capsys):
    flags = ["--steps", 1, "--fast", "--vocab", 2400, "--batch", 160, "--context", 16, "--no-from-counts"]
    many_ids()
    pretrain(*flags)
    assert "sampled softmax over 640" in capsys.readouterr().err
    content = torch.load("runs/base/ckpt_final.pt") | {"format": 3}
    content["args"] = log(key="args")[0]["args"]
    for batch, was_full in [(8, False), (160, True)]:
        content["args"]["batch"] = batch
        assert checkpoint.upgrade(content)["args"]["full_softmax"] is was_full


def test_the_shape_flags_reach_the_model():
    pretrain("--steps", 1, "--head-size", 6, "--ffn-width", 10)
    found = weights()
    assert len(found["blocks.0.attn.q_norm.weight"]) == 6 and len(found["blocks.0.ffn.up.weight"]) == 10


def test_the_figures_beside_the_settings_are_the_default_runs():
    args, source = train.derive(Settings(), 2_700_000, Machine("cpu")), Path(train.__file__).read_text(encoding="utf-8")
    figures = dict(re.findall(r"(?m)^    (\w+): \w+ = AUTO  # .* \(([\d.,]+)\)$", source))
    assert {"steps", "lr", "lr_embed", "width"} <= figures.keys()
    printed = {name: float(text.replace(",", "")) for name, text in figures.items()}
    assert printed == pytest.approx({name: getattr(args, name) for name in figures}, rel=0.3, abs=0)
    assert all(getattr(args, name) == getattr(gpt.Config, name) for name in ("depth", "width", "heads", "context"))
    assert not args.from_counts and train.derive(Settings(fast=True), 2_700_000, Machine("cpu")).from_counts


def test_the_depth_scales_to_gpt_2():
    args, config = planned(10**10, "--depth", 12)
    assert (config.width, config.heads, config.ffn_width) == (768, 12, 2048)
    assert 2e9 < args.steps * args.batch * args.context < 3e9 and args.dropout == 0 and not args.from_counts


def test_a_small_text_gets_few_passes_and_more_decay():
    (small, _), (large, _) = planned(100_000), planned(10**8)
    assert small.steps * small.batch * small.context == pytest.approx(8 * 100_000, rel=0.01)
    assert small.weight_decay > 5 * large.weight_decay and small.dropout > large.dropout


def plan_for(speed, *flags):
    """The settings of --minutes for a text of 50 million tokens, on a machine that does `speed(args)` a second."""
    text = corpus.Corpus(SimpleNamespace(imported=False), range(10**8 // 2), range(1000), {})

    def rehearse(trial, machine):
        return 60 * trial.minutes * speed(trial) / trial.batch / trial.context

    args = Settings.parse("", list(map(str, flags)))
    return minutes.plan(args, text, None, Machine("cpu"), train.derive, lambda *_: (), rehearse)


@pytest.mark.parametrize(
    ("minutes", "depth", "early"), [(1, 2, False), (30, 3, False), (120, 4, False), (10**5, 8, True)]
)
def test_minutes_fixes_the_size_and_the_steps(minutes, depth, early):
    def speed(args):  # a machine that does 100 GFLOP/s
        return 1e11 / (72 * args.depth * args.width**2)

    args = plan_for(speed, "--minutes", minutes)
    tokens = args.steps * args.batch * args.context
    assert args.depth == depth
    assert tokens == pytest.approx(8 * 10**8 // 2 if early else 60 * minutes * speed(args), rel=0.1)


def test_minutes_compiles_only_the_shape_that_it_will_train():
    timed = []

    def speed(args):  # 100 GFLOP/s, and five times that when compiled, which calls for a larger batch
        timed.append(args)
        return (5e11 if args.compile else 1e11) / (72 * args.depth * args.width**2)

    args = plan_for(speed, "--minutes", 30, "--compile")
    compiled = [(trial.depth, trial.batch, trial.context, trial.dropout) for trial in timed if trial.compile]
    assert len(timed) > 3 and args.compile and compiled == [(args.depth, args.batch, args.context, args.dropout)]
    assert args.steps * args.batch * args.context / speed(args) == pytest.approx(1800, rel=0.1)


def test_a_warmup_that_is_longer_than_the_run_is_refused():
    with pytest.raises(UserError, match="--warmup 2000 is longer"):
        pretrain("--warmup", 2000, "--steps", 30)


def test_minutes_on_a_real_clock_records_its_plan():
    pretrain("--minutes", 0.01)
    assert len(log()) == log(key="args")[0]["args"]["steps"] >= 1
