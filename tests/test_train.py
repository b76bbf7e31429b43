import math
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import log, pretrain, prose, random_model, same_bits, weights

import train
from support import _defaults, _flags, checkpoint, corpus
from support.machine import Machine
from train import batch_at, lr_factor, text_rows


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


@pytest.mark.parametrize("micro_batch", [8, 3, 2])
def test_accumulation_gives_the_gradient_of_the_whole_batch(micro_batch):
    model = random_model()
    row = torch.randint(50, (8, 61))
    mask = torch.ones(8, 60, dtype=torch.long)
    mask[:2, 1:] = 0  # a part with 2 targets, beside parts with over 100
    x, y = row[:, :-1], row[:, 1:]
    plain = F.cross_entropy(model(x)[0][mask == 1], y[mask == 1])
    grads = torch.autograd.grad(plain, model.parameters())
    clip = min(1, 1 / torch.cat([g.flatten() for g in grads]).norm())
    expected = [p.detach() - clip * g for p, g in zip(model.parameters(), grads, strict=True)]
    args = _flags.pretraining("").parse_args(["--batch", "8", "--context", "60", "--micro-batch", str(micro_batch)])
    machine = Machine("cpu", "float32")
    machine.prepare(model, args)
    assert len(machine.parts({"x": x})) == math.ceil(8 / micro_batch)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    loss = train.train_step(model, optimizer, {"x": x, "y": y, "loss_mask": mask}, args, machine)
    torch.testing.assert_close(loss, plain)
    torch.testing.assert_close([p.detach() for p in model.parameters()], expected)


def test_steps_count_updates_not_micro_batches():
    pretrain("--steps", 3, "--batch", 16, "--micro-batch", 1, "--lr", 0.02)
    assert [line["step"] for line in log()] == [0, 1, 2]
    assert all(0 < line["lr"] <= 0.02 for line in log())


def test_the_score_is_plain_cross_entropy_over_the_files_bytes():
    val = Path("val.txt")
    val.write_text(prose(40, seed=1), encoding="utf-8")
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


def test_init_starts_from_a_checkpoints_weights_and_tokenizer(trained):
    Path("other.txt").write_text("zebra " * 9 + prose(800, seed=5), encoding="utf-8")
    train.main(["--init", str(trained / "runs/base/ckpt_final.pt"), "--text", "other.txt", "--steps", "2"])
    assert corpus.load(Path("data")).tokenizer.spec == corpus.load(trained / "data").tokenizer.spec
    assert log(key="val")[0]["val"] < 0.8 * log(trained / "runs/base", "val")[0]["val"]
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


def test_the_shortlist_holds_every_target_and_its_sum_is_right_on_average():
    y = torch.randint(300, (4, 50), generator=torch.Generator().manual_seed(0)) * 10
    odds, sums = torch.rand(5000, generator=torch.Generator().manual_seed(0)) ** 4, []
    for seed in range(100):
        batch = train.with_shortlist({"y": y}, 5000, np.random.default_rng(seed))
        assert len(batch["shortlist"].unique()) == 1024 and torch.equal(batch["shortlist"][batch["y"]], y)
        sums.append((odds[batch["shortlist"]] * batch["boost"].exp()).sum())
    assert np.mean(sums) == pytest.approx(odds.sum().item(), rel=0.015)


def test_the_loss_on_a_shortlist_is_cross_entropy_over_it():
    model, x, y = random_model(vocab=3000, tied=False), torch.randint(3000, (2, 9)), torch.randint(3000, (2, 9))
    batch = train.with_shortlist({"x": x, "y": y}, 3000, np.random.default_rng(0))
    logits = model(x)[0][..., batch["shortlist"]] + batch["boost"]
    losses = model(**batch)[1], F.cross_entropy(logits.flatten(0, 1), batch["y"].flatten())
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, model.parameters()) for loss in losses), atol=1e-5, rtol=1e-3
    )


def planned(text_tokens, *flags):
    args = _flags.pretraining("").parse_args(list(map(str, flags)))
    config = _defaults.shape(args, 32_768)
    _defaults.training(args, text_tokens, _defaults.budget(args), Machine("cpu"))
    return args, config


def test_the_depth_scales_to_gpt_2():
    args, config = planned(10**10, "--depth", 12)
    assert (config.width, config.heads, config.ffn_width) == (768, 12, 2048)
    assert 2e9 < args.steps * args.batch * args.context < 3e9 and args.dropout == 0


def test_a_small_text_gets_few_passes_and_more_decay():
    (small, _), (large, _) = planned(100_000), planned(10**8)
    assert small.steps * small.batch * small.context == pytest.approx(8 * 100_000, rel=0.01)
    assert small.weight_decay > 5 * large.weight_decay and small.dropout > large.dropout


@pytest.mark.parametrize(("minutes", "depth", "early"), [(1, 2, False), (30, 4, False), (10**5, 8, True)])
def test_minutes_fixes_the_size_and_the_steps(minutes, depth, early, capsys):
    def speed(config, args):  # a machine that does 100 GFLOP/s
        return 1e11 / (72 * config.depth * config.width**2)

    args = _flags.pretraining("").parse_args(["--minutes", str(minutes), "--kv-heads", "2"])
    text = corpus.Corpus(range(512), range(10**8 // 2), range(1000), {})
    args = _defaults.minutes(args, text, Machine("cpu"), time.monotonic() + 60 * minutes, speed)
    seconds = args.steps * args.batch * args.context / speed(_defaults.shape(args, 512), args)
    assert args.depth == depth and ("end early" in capsys.readouterr().err) == early
    assert early or seconds == pytest.approx(60 * minutes, rel=0.1)


def test_minutes_on_a_real_clock_records_its_plan():
    pretrain("--minutes", 0.01)
    assert len(log()) == log(key="args")[0]["args"]["steps"] >= 1
