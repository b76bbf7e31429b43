"""Reinforcement learning (RL): let a chat model try, and make the replies that earn more reward more probable.

    python -m extras.rl --base runs/chat/ckpt_final.pt                                  # on word problems
    python -m extras.rl --base runs/chat/ckpt_final.pt --chats sums.csv --reward my.py  # on your task and reward

Fine-tuning needs someone to write the replies. RL needs only a function that scores them. It cannot be differentiated,
but the expected reward can, and its gradient is the policy gradient (Williams 1992):

    gradient of E[reward] = E[(reward - baseline) * gradient of log p(reply)],  over the model's own replies.

Any baseline that does not depend on the reply leaves this true, and a good one makes it far less noisy. PPO trains a
second network to give it. Group relative policy optimisation, or GRPO (Shao et al. 2024, arXiv:2402.03300), samples
a group of replies to each prompt, and takes their mean reward, which depends only a little on any one of them.
"""

import fractions
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from extras import _rollouts
from extras.dpo import log_probs
from extras.shared import numerals, post_training
from model import GPT
from support.cli.console import run_script
from support.cli.settings import AUTO, Amount, Columns, Count, Encoding, File, Fraction, Paths, Positive
from support.demo import arithmetic
from support.machine import Machine
from support.runs import fine_tuning, resume
from tokenizer import Chat
from train import Batch, Training, derive_rates, fit


@dataclass(frozen=True)
class Settings(Training):  # train.Training has the optimizer's and the schedule's. A row of a batch is a prompt
    stage: ClassVar[str] = "extras.rl"
    hidden: ClassVar[list[str]] = ["label_smoothing", "compile"]
    # Reinforcement learning
    base: File | None = None  # the chat model to start from, which is also the reference model
    chats: Paths | None = None  # files, folders or URLs, whose last replies are the answers; without it, word problems
    columns: Columns | None = None  # the two columns or keys to read, if the file's own are not recognised
    system: str | None = None  # a system text for each chat that has none
    encoding: Encoding | None = None  # of the files that are not Unicode, such as cp1252
    reward: File | None = None  # a file with `def reward(question, reply, answer)`; without it, the last number counts
    group: Count = 8  # replies to sample for each prompt
    temperature: Positive = 1.0  # of that sampling: a higher one explores more
    max_tokens: Count = AUTO  # a reply is cut off after this many
    kl: Amount = 0.0  # the weight of the KL divergence from the reference model; the GRPO paper has 0.04
    val_frac: Fraction = 0.05  # the share of the prompts to hold out for validation
    lr_embed: Amount = 0.0  # the peak learning rate of the embeddings and the RMSNorm weights
    weight_decay: Amount = 0.0  # it would make the model forget what it has learned
    dropout: Fraction = 0.0  # with it, the model that learns would not be the one that sampled
    out: str = "runs/rl"  # the folder of checkpoints and log.jsonl


def derive(args: Settings, prompts: int, width: int, devices: int = 1, imported: bool = False) -> Settings:
    """A few small steps: the gradient is noisy, and nothing in the loss protects what the prompts are not about."""
    args = args.fill(batch=max(devices, 8))
    args = args.fill(steps=math.ceil(args.epochs * prompts / args.batch) if args.epochs else 40)
    args = args.fill(eval_every=max(10, args.steps // 8))
    return derive_rates(args.fill(lr=5e-6) if imported else args, width, scale=0.06, imported=imported)


def last_number(text: str) -> fractions.Fraction | None:
    """The last number, or the one that \\boxed{} or #### marks: 3/4 from "It is 0.75.", but None from "5\\sqrt{2}"."""
    formulas = numerals.formulas([text, *numerals.marked(text)][-1])
    return numerals.value(formulas[-1]) if formulas else None


def answer_value(answer: str) -> fractions.Fraction | None:
    """What an answer is worth, if it marks one number, or has just one in its last sentence that has any."""
    sentences = [text for text in re.split(r"[.!?]\s|。|\n(?=[A-Z])", answer) if numerals.formulas(text)]
    values = {numerals.value(f) for text in numerals.marked(answer) or sentences[-1:] for f in numerals.formulas(text)}
    return values.pop() if len(values) == 1 else None


def same_last_number(question: str, reply: str, answer: str) -> float:
    """The default reward. It says nothing about how to get there: the model must find that working pays."""
    return float(answer_value(answer) is not None and last_number(reply) == answer_value(answer))


def advantages(rewards: Tensor) -> Tensor:
    """By how many standard deviations each reply (B, G) beat its group. A group of equal rewards gets zeros."""
    rewards = rewards - rewards[:, :1]  # this changes nothing but rounding, which the division would magnify
    return (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)


def grpo_loss(model: GPT, replies: Batch, rewards: Tensor, args: Settings, reference: GPT | None) -> dict[str, Tensor]:
    """-advantage * log p(token) + kl * KL, averaged over each reply's tokens, and then over the replies.

    The paper has a clipped ratio p / p_old in place of log p, so as to make several updates from one batch of samples.
    We make one, so the ratio is 1, nothing is clipped, and the gradient is the same.
    """
    lengths = replies["loss_mask"].sum(-1)  # (B * G)
    log_p = log_probs(model, replies, args.temperature)  # (B * G, T), and 0 outside the replies
    loss = -(advantages(rewards).flatten() * log_p.sum(-1) / lengths).mean()
    logged = {"reward": rewards.mean(), "length": lengths.float().mean()}
    logged["equal"] = (rewards.amin(1) == rewards.amax(1)).float().mean()  # the share of groups that teach nothing
    if reference is not None:
        with torch.no_grad():
            log_p_reference = log_probs(reference, replies, args.temperature)
        log_ratio = log_p_reference - log_p
        # An estimate of KL(model || reference) from the sampled token alone, which is unbiased and never negative.
        logged["kl"] = ((log_ratio.exp() - log_ratio - 1).sum(-1) / lengths).mean()
        loss = loss + args.kl * logged["kl"]
    return {"loss": loss, **logged}


def _word_problems() -> list[Chat]:
    problems = arithmetic.word_problems(2000, seed=102)
    return [[{"role": "user", "content": p.question}, {"role": "assistant", "content": p.worked}] for p in problems]


def main(argv: Sequence[str] | None = None) -> None:
    args, last = resume.parse(Settings, __doc__, argv, Settings.hidden)
    machine = Machine(args.device, args.dtype)
    reward = post_training.load_reward(args.reward) if args.reward else same_last_number
    model, tok, resumed = fine_tuning.load_base(args, last)
    post_training.check_sampling(args, model.config)
    chats = fine_tuning.read_chats(args, machine, None)[0] if args.chats else _word_problems()
    files = ["reward", "base"] if args.kl else ["reward"]  # what a resumed run reads again
    sources = post_training.sources(args, resumed, *files, chats=chats)
    args = args.fill(max_tokens=min(256, (args.context or model.config.context) // 2))
    train, val, context = post_training.split_tasks(chats, tok, args, model.config.context)
    if not args.reward:
        post_training.check_answers([answer_value(task.answer) is not None for task in train + val])
    args = post_training.sized(args, context, args.group, model.config, machine)
    args = derive(args, len(train), model.config.width, machine.world, tok.imported)
    model, run = fine_tuning.start(model, tok, args, machine, sources, resumed)
    reference = post_training.reference(args, machine) if args.kl else None
    warn_if_equal = post_training.equal_rewards_warning(min(4, args.steps) * (args.batch // machine.world))

    def attempt(tasks: list[_rollouts.Task], batch: Batch, temperature: float) -> tuple[Batch, Tensor]:
        """Sample the replies to a batch of prompts, and score them."""
        replies, groups = _rollouts.roll_out(model, tok, batch, temperature)
        asked = zip((tasks[number] for number in batch["number"]), groups, strict=True)
        rewards = [[reward(task.question, text, task.answer) for text in group] for task, group in asked]
        return replies, torch.tensor(rewards, device=machine.device)

    def loss(model: GPT, batch: Batch, args: Settings) -> dict[str, Tensor]:
        replies, rewards = attempt(train, batch, args.temperature)
        warn_if_equal(rewards)
        return grpo_loss(model, replies, rewards, args, reference)

    def also_validate() -> dict[str, float]:  # the reward of the greedy reply to each held-out prompt
        rows = _rollouts.prompt_rows(val, 1, args.max_tokens, args.seed)
        return post_training.validate(model, rows, lambda batch: {"reward": attempt(val, batch, 0)[1].mean()}, machine)

    rows = _rollouts.prompt_rows(train, args.group, args.max_tokens, args.seed)
    fit(model, rows, post_training.answer_rows(val, context), run, loss=loss, also_validate=also_validate)
    fine_tuning.say_what_next(run)


if __name__ == "__main__":
    run_script(main)
