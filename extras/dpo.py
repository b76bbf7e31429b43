"""Direct preference optimisation (DPO): teach a chat model which of two replies is the better one.

    python -m extras.dpo --base runs/chat/ckpt_final.pt                          # to show its working in word problems
    python -m extras.dpo --base runs/chat/ckpt_final.pt --pairs my_pairs.jsonl   # rows of prompt, chosen and rejected

It is easier to compare two replies than to write a good one. RLHF fits a reward model to such comparisons, and then
raises that reward by reinforcement learning, less beta times the KL divergence from the reference model, which is
the model as it began. Rafailov et al. (2023, arXiv:2305.18290) saw that the best policy for a reward r has

    r(reply) = beta * log(p(reply) / p_reference(reply)) + a constant for each prompt.

So the model is its own reward model. Fit this implicit reward to the comparisons, and there is nothing left to do:
no second model to train, and no sampling.

Nothing in that loss protects what the pairs are not about, and a real model soon forgets its facts. So an imported
model is also held to the first sentences of its own replies to other questions, by support/replay.py.
"""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import sft
from extras import lora, post_training
from model import GPT
from support import chats, demo, resume, splits
from support.checkpoint import Start
from support.console import note, progress, run_script
from support.flags import AUTO, Amount, Paths, Positive
from support.log import Log
from support.machine import Machine
from support.readers.messages import is_learned
from support.saving import Saver
from tokenizer import Chat
from train import Batch, Rows, shuffled


@dataclass(frozen=True)
class Settings(post_training.Settings):  # which has --base, the reference model, and --rank
    stage: ClassVar[str] = "extras.dpo"
    replay_weight: ClassVar[float] = 0.15  # in the loss
    # Preferences
    pairs: Paths | None = None  # files, folders or URLs; without it, word problems with and without the working
    beta: Positive = AUTO  # the weight of the KL term: a larger one keeps the model nearer to the reference (0.1)
    sft_weight: Amount = AUTO  # the weight of an added cross-entropy on the chosen replies: 1 for an imported model
    out: str = "runs/dpo"  # the folder of checkpoints and log.jsonl


# ---- 1. The loss


def pair_log_probs(model: GPT, batch: Batch) -> Tensor:
    """(B, 2): log p of the chosen and of the rejected reply. A reply's probability is the product of its tokens'."""
    return post_training.log_probs(model, batch).sum(-1)


def dpo_loss(model: GPT, batch: Batch, args: Settings) -> dict[str, Tensor]:
    """In the Bradley-Terry model, a reply is preferred with probability sigmoid(its reward - the other's reward).

    The loss is -log of that. Its gradient raises the chosen reply and lowers the rejected one, in proportion to
    sigmoid(-margin), so a pair that is already ranked rightly by a wide margin teaches no more.
    """
    log_p = pair_log_probs(model, batch)
    rewards = args.beta * (log_p - batch["log_p_reference"])  # the implicit ones
    chosen, rejected = rewards.unbind(1)
    margin = chosen - rejected
    # The margin also grows when both replies become less probable, and the probability then goes to replies that
    # nobody has judged. A cross-entropy on the chosen one holds it up (Pang et al. 2024, arXiv:2404.19733).
    chosen_tokens = batch["reply_mask"][:, 0].sum(-1)
    chosen_loss = -log_p[:, 0] / chosen_tokens
    loss = -F.logsigmoid(margin) + args.sft_weight * chosen_loss

    accuracy = torch.where(margin.abs() < 1e-4, 0.5, margin > 0)  # pairs ranked rightly; a tie counts half
    each = {"loss": loss, "margin": margin, "accuracy": accuracy}
    each |= {"chosen": chosen, "rejected": rejected, "chosen_loss": chosen_loss}
    return {name: values.mean() for name, values in each.items()}


# ---- 2. The pairs


Pair = tuple[Chat, Chat]  # the chosen conversation, and the rejected one


def read_pairs(args: Settings, start: Start, machine: Machine) -> tuple[list[Pair], list[Pair], Settings]:
    """The pairs to train on, those to validate on, and the settings with their context."""
    found, published = splits.read(chats.read_pairs, args.pairs or [], args, start, machine)
    pairs = splits.joined(found) or word_problem_pairs()
    splits.check_sources(start, [pairs], args.pairs, [args.base])

    def prompt_of(pair: Pair) -> Chat:
        return list(takewhile(lambda turn: not is_learned(turn), pair[0]))

    def length(pair: Pair) -> int:
        return max(example.shape[1] for example in sft.render(pair, start.tok)) - 1

    return post_training.split(pairs, published, prompt_of, length, "pairs", args, start)


def word_problem_pairs() -> list[Pair]:
    """The chosen reply shows its working. The rejected one guesses, and is a little off."""
    rng, pairs = random.Random(0), []
    for question, worked, answer in demo.word_problems(1000, seed=101):
        error = rng.choice([-1, 1]) * rng.randint(1, 20)
        prompt = {"role": "user", "content": question}
        chosen = {"role": "assistant", "content": worked}
        rejected = {"role": "assistant", "content": demo.bare(answer + error)}
        pairs.append(([prompt, chosen], [prompt, rejected]))
    return pairs


@torch.no_grad()
def pair_rows(pairs: Sequence[Pair], needed: np.ndarray, reference: GPT, saver: Saver) -> Rows:
    """The reference model never changes. So note its log-probabilities once, and it need not stay in memory."""
    machine, noted = saver.machine, torch.zeros(len(pairs), 2)

    def take(numbers: np.ndarray) -> Batch:
        numbers = numbers % len(pairs)
        examples = sft.render(splits.joined(pairs[n] for n in numbers), saver.tok)
        return post_training.group_batch(examples, 2, saver.args) | {"log_p_reference": noted[numbers]}

    for numbers in progress(iterable=machine.my_share(needed, group=2), desc="the reference model", delay=2):
        with machine.autocast(), lora.without_adapters(reference.eval()):
            noted[numbers] = pair_log_probs(reference, machine.put(take(numbers))).cpu()
    noted = torch.tensor(machine.total(noted.tolist()))  # over all GPUs
    return Rows(len(pairs), take)


# ---- 3. The run


@torch.no_grad()
def validate(model: GPT, rows: Rows, args: Settings, machine: Machine) -> dict[str, float]:
    """The means over the held-out pairs of what `dpo_loss` logs."""
    if not rows.size:
        return {}
    names = ["margin", "accuracy", "chosen", "rejected"]
    sums = np.zeros(len(names))
    model.eval()
    for numbers in machine.my_share(np.arange(rows.size), group=2):
        with machine.autocast():
            found = dpo_loss(model, machine.put(rows.take(numbers)), args)
        sums += [found[name].item() * len(numbers) for name in names]
    model.train()
    means = machine.total(sums / rows.size)
    return {f"val_{name}": mean for name, mean in zip(names, means, strict=True)}


def check_for_ruin(log: Log) -> None:
    """DPO can win its margin by making every reply improbable, the chosen ones too."""
    if not log.has_fallen("val"):
        log.refuse_a_rise("loss", times=1.25, plus=1)
        log.refuse_a_rise("chosen_loss", times=1.25, plus=1)


def derive(args: Settings, pairs: int, start: Start, machine: Machine) -> Settings:
    """One epoch, in small steps. But a few dozen pairs need more than that, and larger steps.

    The model ranks them all rightly within ten steps, long before the replies that it writes have changed.
    """
    batch, fewest_steps = min(16, pairs), 20
    if start.imported:  # each pair costs far more, and the model has far more to lose
        batch, fewest_steps = min(16, math.ceil(pairs / 32)), 50
    args = args.fill(batch=max(machine.devices, batch))
    steps = max(fewest_steps, math.ceil(pairs / args.batch))
    if start.imported:
        adapters_lr = max(2e-4, round(0.02 / steps, 6))
        args = args.fill(lr=adapters_lr if args.rank else 2e-5, beta=0.3, sft_weight=1.0)
    elif args.rank:
        args = args.fill(lr=3e-4)
    args = args.fill(beta=0.1, sft_weight=0.0)
    return post_training.derive(args, pairs, steps, 0.04, start, machine)


def main(argv: Sequence[str] | None = None) -> None:
    args, last = resume.parse(Settings, __doc__, argv)
    machine = Machine(args.device, args.dtype)
    start = resume.read_start(args, last, weights_from_base=bool(args.rank))
    train, val, args = read_pairs(args, start, machine)
    args = derive(args, len(train), start, machine)
    model, saver = post_training.policy(start, args, machine)

    reference = post_training.reference(model, args, machine)
    first_epoch = shuffled(len(train), args.seed, 0)  # a short run needs only some of the pairs
    rows = pair_rows(train, first_epoch[: args.steps * args.batch], reference, saver)
    val_rows = pair_rows(val, np.arange(len(val)), reference, saver)
    del reference

    also_validate = functools.partial(validate, model, val_rows, args, machine)
    chosen = [pair[0] for pair in train]
    val_chosen = [pair[0] for pair in val]
    post_training.teach(model, rows, dpo_loss, chosen, val_chosen, start, saver, also_validate, check_for_ruin)
    note("an accuracy of 1 shows only that the model has begun to move: judge it by its replies to new prompts")


if __name__ == "__main__":
    run_script(main)
