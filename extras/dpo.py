"""Direct preference optimisation (DPO): teach a chat model which of two replies is the better one.

    python -m extras.dpo --base runs/chat/ckpt_final.pt                          # to show its working in word problems
    python -m extras.dpo --base runs/chat/ckpt_final.pt --pairs my_pairs.jsonl   # rows of prompt, chosen and rejected

It is easier to compare two replies than to write a good one. RLHF fits a reward model to such comparisons, and then
raises that reward by reinforcement learning, less beta times the KL divergence from the reference model, which is
the model as it began. Rafailov et al. (2023, arXiv:2305.18290) saw that the best policy for a reward r has

    r(reply) = beta * log(p(reply) / p_reference(reply)) + a constant for each prompt.

So the model is its own reward model. Fit this implicit reward to the comparisons, and there is nothing left to do:
no second model to train, and no sampling.
"""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from extras.shared import post_training
from model import GPT
from sft import Example, chat_rows
from support.cli.console import run_script
from support.cli.settings import Amount, Encoding, File, Fraction, Paths, Positive
from support.demo import arithmetic
from support.machine import Machine
from support.runs import fine_tuning, resume
from tokenizer import Chat
from train import Batch, Rows, Training, derive_rates, fit


@dataclass(frozen=True)
class Settings(Training):  # train.Training has the optimizer's and the schedule's
    stage: ClassVar[str] = "extras.dpo"
    hidden: ClassVar[list[str]] = ["label_smoothing"]
    # Preferences
    base: File | None = None  # the chat model to start from, which is also the reference model
    pairs: Paths | None = None  # files, folders or URLs; without it, word problems with and without the working
    encoding: Encoding | None = None  # of the files that are not Unicode, such as cp1252
    beta: Positive = 0.1  # the weight of the KL term: a larger one keeps the model nearer to the reference
    sft_weight: Amount = 0.0  # the weight of an added cross-entropy on the chosen replies
    val_frac: Fraction = 0.05  # the share of the prompts to hold out for validation
    lr_embed: Amount = 0.0  # the peak learning rate of the embeddings and the RMSNorm weights
    weight_decay: Amount = 0.0  # it would make the model forget what it has learned
    dropout: Fraction = 0.0  # it would add noise to the comparison with the reference model
    out: str = "runs/dpo"  # the folder of checkpoints and log.jsonl


def derive(args: Settings, pairs: int, width: int, devices: int = 1, imported: bool = False) -> Settings:
    """One epoch, in small steps: nothing in the loss protects what the pairs are not about."""
    args = args.fill(batch=max(devices, min(pairs, 16)))
    epoch = pairs / args.batch  # in steps
    args = args.fill(steps=math.ceil(args.epochs * epoch if args.epochs else max(20, epoch)))
    args = args.fill(eval_every=max(10, args.steps // 8))
    return derive_rates(args.fill(lr=5e-6) if imported else args, width, scale=0.04, imported=imported)


def log_probs(model: GPT, batch: Batch, temperature: float = 1.0) -> Tensor:
    """The log of the probability that the model gives each target (B, T), and 0 where the loss mask is 0."""
    counts = batch["loss_mask"] == 1
    states = model.states(batch["x"], batch.get("segments"))[counts]  # only the replies need logits
    values = -F.cross_entropy(model.logits(states).float() / temperature, batch["y"][counts], reduction="none")
    return values.new_zeros(counts.shape).masked_scatter(counts, values)


def dpo_loss(model: GPT, batch: Batch, args: Settings, reference: GPT) -> dict[str, Tensor]:
    """In the Bradley-Terry model, a reply is preferred with probability sigmoid(its reward - the other's reward).

    The loss is -log of that. Its gradient raises the chosen reply and lowers the rejected one, in proportion to
    sigmoid(-margin), so a pair that is already ranked rightly by a wide margin teaches no more.
    """
    both = {"x": batch["x"].flatten(0, 1), "y": batch["y"].flatten(0, 1), "loss_mask": batch["reply"].flatten(0, 1)}
    log_p = log_probs(model, both).sum(-1).view(-1, 2)  # (B, 2): a reply's probability is the product of its tokens'
    with torch.no_grad():
        log_p_reference = log_probs(reference, both).sum(-1).view(-1, 2)
    chosen, rejected = (args.beta * (log_p - log_p_reference)).unbind(1)  # the implicit rewards
    margin = chosen - rejected
    # The margin also grows when both replies become less probable, and the probability then goes to replies that
    # nobody has judged. A cross-entropy on the chosen one holds it up (Pang et al. 2024, arXiv:2404.19733).
    cross_entropy = -log_p[:, 0] / batch["reply"][:, 0].sum(-1)
    return {
        "loss": (-F.logsigmoid(margin) + args.sft_weight * cross_entropy).mean(),
        "margin": margin.mean(),
        "accuracy": (margin.sign().mean() + 1) / 2,  # the share of the pairs ranked rightly, where a tie counts half
        "chosen": chosen.mean(),
        "rejected": rejected.mean(),
    }


def pair_rows(pairs: Sequence[tuple[Example, Example]]) -> Rows:
    """A row is a pair, so a batch has the shape (B, 2, T), and its two replies stay in one micro-batch."""

    def take(numbers: np.ndarray) -> Batch:
        examples = [example for number in numbers for example in pairs[number % len(pairs)]]
        longest = max(example.shape[1] for example in examples)
        padded = np.stack([np.pad(example, [(0, 0), (0, longest - example.shape[1])]) for example in examples])
        ids, reply = torch.from_numpy(padded).long().unflatten(0, (-1, 2)).unbind(2)
        each_pair = torch.ones(len(numbers))  # the loss is a mean over pairs, however long their replies are
        return {"x": ids[..., :-1], "y": ids[..., 1:], "reply": reply[..., 1:], "loss_mask": each_pair}

    return Rows(len(pairs), take)


def _word_problem_pairs() -> list[tuple[Chat, Chat]]:
    """The chosen reply shows its working. The rejected one guesses, and is a little off."""
    rng, pairs = random.Random(0), []
    for question, worked, answer in arithmetic.word_problems(1000, seed=101):
        guess = arithmetic.bare(answer + rng.choice([-1, 1]) * rng.randint(1, 20))
        prompt = {"role": "user", "content": question}
        chosen, rejected = ([prompt, {"role": "assistant", "content": reply}] for reply in (worked, guess))
        pairs.append((chosen, rejected))
    return pairs


def main(argv: Sequence[str] | None = None) -> None:
    args, last = resume.parse(Settings, __doc__, argv, Settings.hidden)
    machine = Machine(args.device, args.dtype)
    model, tok, resumed = fine_tuning.load_base(args, last)
    pairs = post_training.read_pairs(args, machine) if args.pairs else _word_problem_pairs()
    sources = post_training.sources(args, resumed, "base", pairs=pairs)
    train, val, context = post_training.split_pairs(pairs, tok, args, model.config.context)
    args = post_training.sized(args, context, 2, model.config, machine)
    args = derive(args, len(train), model.config.width, machine.world, tok.imported)
    model, run = fine_tuning.start(model, tok, args, machine, sources, resumed)
    loss = functools.partial(dpo_loss, reference=post_training.reference(args, machine))

    def also_validate() -> dict[str, float]:
        return post_training.validate(model, pair_rows(val), lambda batch: loss(model, batch, args), machine)

    held_out = chat_rows([chosen for chosen, _ in val], context) if val else None
    fit(model, pair_rows(train), held_out, run, loss=loss, also_validate=also_validate)
    fine_tuning.say_what_next(run)


if __name__ == "__main__":
    run_script(main)
