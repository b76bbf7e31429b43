"""The checks of the forks. They go by behaviour, so any design with the names in README.md can pass."""

import json
from pathlib import Path
from typing import Any

import torch
from torch.distributions import Categorical, kl_divergence
from torch.utils.flop_counter import FlopCounterMode

import train
from exercises.checks import close, compare, expect, random_batch, random_model, shaped
from model import Config


def experts() -> str:
    expect(hasattr(Config(), "experts"), "model.Config has no field `experts` yet.")
    expect(hasattr(train.Settings(), "experts"), "train.Settings has no field `experts`, so there is no --experts yet.")
    model = random_model(experts=8)
    batch = random_batch()
    x = torch.randn(4, 64, 32)
    dense = random_model().get_submodule("blocks.0.ffn")
    mixture = model.get_submodule("blocks.0.ffn")
    expect(hasattr(dense, "down"), "Without --experts the model should be as it was, so that old checkpoints load.")
    with FlopCounterMode(display=False) as counter:
        y = shaped(mixture(x), 4, 64, 32)
    one = sum(p.numel() for p in dense.parameters())
    size = sum(p.numel() for p in mixture.parameters()) / one
    cost = counter.get_total_flops() / (2 * one * 4 * 64)
    expect(size > 8, f"With 8 experts and a router, a block's `ffn` should be over 8 times as large, not {size:.1f}.")
    expect(cost < 2.5, f"8 experts cost {cost:.1f} times the arithmetic of one. Run each on its own positions only.")
    alone = mixture(x[:1, :5])
    expect(close(alone, y[:1, :5]), "A position's result depends on the other positions of the batch.")
    y.square().sum().backward()
    for name, p in mixture.named_parameters():
        learns = p.grad is not None and p.grad.abs().max() > 1e-3
        expect(learns, f"ffn.{name} gets no gradient. Multiply an expert's output by the router's probability for it.")
    losses = train.next_token_loss(model, batch, train.Settings())
    expect("balance" in losses, 'train.next_token_loss should also return the load-balancing loss, as "balance".')
    expect(losses["balance"].requires_grad, "The load-balancing loss has no gradient, so it cannot teach the router.")
    added = losses["loss"] - model(**batch)[1]
    expect(added > 1e-4, 'The load-balancing loss is logged, but the loop minimises only "loss". Add it to that.')
    return f"8 experts have {size:.1f} times the weights of one, for {cost:.2f} times the arithmetic. Now try it."


def distillation() -> str:
    function: Any = getattr(train, "distillation_loss", None)
    expect(function, "train.py has no function distillation_loss yet.")
    student, teacher, batch = random_model(), random_model(), random_batch()
    counted = batch["loss_mask"] == 1
    ours = Categorical(logits=student(batch["x"])[0].detach())
    theirs = Categorical(logits=teacher(batch["x"])[0].detach())
    kl = kl_divergence(theirs, ours)
    backwards = kl_divergence(ours, theirs)
    right = kl[counted].mean()
    mistakes = {
        "That is KL(student || teacher). The teacher's probabilities are the weights.": backwards[counted].mean(),
        "The sign is wrong.": -right,
        "The loss mask is not used.": kl.mean(),
        "Sum over the vocabulary, and take the mean over the positions only.": right / 50,
        "That is the cross-entropy: take the teacher's entropy off.": right + theirs.entropy()[counted].mean(),
    }
    losses = function(student, batch, train.Settings(), teacher=teacher)
    expect(isinstance(losses, dict) and "loss" in losses, 'Like next_token_loss, it should return {"loss": ...}.')
    compare(shaped(losses["loss"]).detach(), right, mistakes, "A random student and teacher")
    losses["loss"].backward()
    expect(teacher.embed.weight.grad is None, "The teacher gets gradients, which wastes time. Use torch.no_grad().")
    expect(hasattr(train.Settings(), "teacher"), "The loss is right. Now give train.py the flag --teacher.")
    return "The loss is right. Now train a student with it, and try a teacher that has another tokenizer."


def idea() -> str:
    path = Path("runs/idea/results.json")
    expect(path.exists(), f"There is no {path} yet. Judge your idea with `python -m extras.compare --out runs/idea`.")
    verdicts = {row["verdict"] for row in json.loads(path.read_bytes())}
    verdicts &= {"better", "worse", "unclear"}
    expect(verdicts, "No variant has run to its end yet. Read what extras.compare printed about them.")
    return f"Any verdict is a result, and you have: {', '.join(sorted(verdicts))}. Is that what you predicted?"
