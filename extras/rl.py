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

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

import sample
from extras import lora, numerals, post_training, rewards
from extras.rewards import Reward
from model import GPT
from support import UserError, chats, demo, resume, splits
from support.checkpoint import Start
from support.console import run_script
from support.flags import AUTO, Amount, Count, File, Paths, Positive
from support.log import Log
from support.machine import Machine
from support.saving import Saver
from tokenizer import Chat, Tokenizer
from train import Batch, Rows


@dataclass(frozen=True)
class Settings(post_training.Settings):  # which has --base and --rank. A row of a batch is a prompt
    stage: ClassVar[str] = "extras.rl"
    replay_weight: ClassVar[float] = 0.02  # a policy gradient is weak, and the weight that suits DPO would drown it
    hidden: ClassVar[list[str]] = ["label_smoothing", "shard", "compile"]
    # Reinforcement learning
    chats: Paths | None = None  # files, folders or URLs of prompts, with or without answers; without it, word problems
    system: str | None = None  # a system text for each prompt that has none. The model remembers it
    reward: File | None = None  # a file with `def reward(question, reply, answer)`; without it, the last number counts
    group: Count = 8  # replies to sample for each prompt
    temperature: Positive = 1.0  # of that sampling: a higher one explores more
    max_tokens: Count = AUTO  # a reply is cut off after this many
    kl: Amount = 0.0  # the weight of the KL divergence from the reference model; the GRPO paper has 0.04
    out: str = "runs/rl"  # the folder of checkpoints and log.jsonl


# ---- 1. Attempts, and their rewards


Task = Chat  # the prompt, and then as a reply the file's answer, which may be empty


def same_last_number(question: str, reply: str, answer: str) -> float:
    """The default reward. It says nothing about how to get there: the model must find that working pays."""
    wanted = numerals.answer_value(answer)
    return float(wanted is not None and numerals.last_number(reply) == wanted)


def attempt(
    model: GPT, tasks: list[Task], reward: Reward, saver: Saver[Settings], points: np.ndarray | None = None
) -> Batch:
    """Sample G replies to each prompt by the random `points` (B * G, T), or else the greedy one, and score them.

    A special token ends a reply, and is part of it, because when to stop is one of the model's choices.
    """
    args, tok = saver.args, saver.tok
    group, temperature = args.group, args.temperature
    if points is None:
        group, temperature = 1, 0
    how = sample.Sampling(max_tokens=args.max_tokens, temperature=temperature)
    asked = splits.joined([task] * group for task in tasks)
    prompts = [prompt_ids(task, tok) for task in asked]
    with saver.machine.autocast():
        replies = sample.continue_all(model, tok, prompts, how, points=points)

    examples, earned, cut = [], [], []
    for task, prompt, reply in zip(asked, prompts, replies, strict=True):
        mask = [0] * len(prompt) + [1] * len(reply)
        examples.append(np.array([prompt + reply, mask]))
        earned.append(reward(rewards.question(task), tok.text(reply), task[-1]["content"]))
        cut.append(reply[-1] not in tok.special_tokens.values())
    batch = post_training.group_batch(examples, group, args)
    batch["rewards"] = torch.tensor(earned).view(-1, group)
    batch["cut"] = torch.tensor(cut).view(-1, group)
    return batch


def prompt_ids(task: Task, tok: Tokenizer) -> list[int]:
    """With the assistant's turn left open."""
    return tok.render(task[:-1], prompt=True)[0]


def attempt_rows(model: GPT, tasks: list[Task], reward: Reward, saver: Saver[Settings]) -> Rows:
    """The data of RL is the model's own replies, so they are sampled as each batch is taken."""
    args, machine, watch = saver.args, saver.machine, rewards.Watch(saver)

    def take(numbers: np.ndarray) -> Batch:
        mine = numbers[machine.rank :: machine.replicas]  # under torchrun, each process samples for its own rows
        asked, points = [], []
        for number in mine:
            asked.append(tasks[number % len(tasks)])
            rng = np.random.default_rng([args.seed, number, 2])  # so neither --resume nor torchrun changes the draws
            points.append(rng.random((args.group, args.max_tokens), "f"))
        batch = attempt(model, asked, reward, saver, np.concatenate(points))
        watch.see(asked[0], batch)
        rows = torch.arange(len(numbers)) // machine.replicas  # copies of these rows fill the places of the others'
        return {name: tensor[rows.clamp(max=len(mine) - 1)] for name, tensor in batch.items()}

    return Rows(len(tasks), take)


# ---- 2. The loss


def advantages(rewards: Tensor) -> Tensor:
    """By how many standard deviations each reply (B, G) beat its group. A group of equal rewards gets zeros."""
    rewards = rewards - rewards[:, :1]  # this changes nothing but rounding, which the division would magnify
    baseline = rewards.mean(1, keepdim=True)
    spread = rewards.std(1, keepdim=True)
    return (rewards - baseline) / (spread + 1e-6)


def grpo_loss(model: GPT, batch: Batch, args: Settings, reference: GPT | None = None) -> dict[str, Tensor]:
    """-advantage * log p(token) + kl * KL, averaged over each reply's tokens, and then over the replies.

    The paper has a clipped ratio p / p_old in place of log p, so as to make several updates from one batch of samples.
    We make one, so the ratio is 1, nothing is clipped, and the gradient is the same.
    """
    rewards = batch["rewards"]  # (B, G)
    lengths = batch["reply_mask"].sum(-1)
    log_p = post_training.log_probs(model, batch, args.temperature)  # (B, G, T)
    loss = -advantages(rewards) * log_p.sum(-1) / lengths

    each = {"reward": rewards, "length": lengths, "cut": batch["cut"]}
    each["equal"] = rewards.amin(1) == rewards.amax(1)  # such a group teaches nothing
    if reference:
        with torch.no_grad(), lora.without_adapters(reference):
            log_p_reference = post_training.log_probs(reference, batch, args.temperature)
        log_ratio = log_p_reference - log_p
        # An estimate of KL(model || reference) from the sampled token alone, which is unbiased and never negative.
        estimates = log_ratio.exp() - log_ratio - 1
        each["kl"] = estimates.sum(-1) / lengths
        loss = loss + args.kl * each["kl"]
    each["loss"] = loss
    return {name: values.float().mean() for name, values in each.items()}


# ---- 3. The run


def read_tasks(args: Settings, start: Start, machine: Machine) -> tuple[list[Task], list[Task], Settings]:
    """The tasks to train on, and those to validate on. The context must hold a prompt and --max-tokens more."""
    reader = functools.partial(chats.read_tasks, system=args.system)
    found, published = splits.read(reader, args.chats or [], args, start, machine)
    given = splits.joined(found)
    splits.remember_system(args.system, [prompt for prompt, _ in given], start)
    if not args.chats:
        for problem in demo.word_problems(2000, seed=102):
            given.append(([{"role": "user", "content": problem.question}], problem.worked))
    tasks = rewards.as_tasks(given, bool(args.reward), args)
    read_again = [args.reward, args.base] if args.kl or args.rank else [args.reward]  # by a resumed run
    splits.check_sources(start, [tasks], args.chats, read_again)

    # A reply gets half the context, up to 256. An imported model's tokens are costly: with no answer to reach, 48.
    has_answers = any(answer for _, answer in given)
    most = 48 if start.imported and not has_answers else 256
    context = args.context or start.config.context
    args = args.fill(max_tokens=min(context // 2, most))

    def length(task: Task) -> int:
        return len(prompt_ids(task, start.tok)) + args.max_tokens

    what = f"prompts, with --max-tokens {args.max_tokens},"
    val = rewards.as_tasks(published, bool(args.reward), args)
    return post_training.split(tasks, val, lambda task: task[:-1], length, what, args, start)


def check_for_ruin(log: Log) -> None:
    """The loss of reinforcement learning says nothing, but the reward must not have collapsed."""
    first, last = log.first["reward"], log.last("reward")
    if first - last > max(0.25, abs(first) / 2):
        raise log.diverged(f"the run diverged: its reward went from {first:,.2f} to {last:,.2f}")


def derive(args: Settings, prompts: int, start: Start, machine: Machine) -> Settings:
    """A few small steps: the gradient is noisy."""
    if args.rank:
        args = args.fill(lr=5e-4)
    batch, steps = 8, 40
    if start.imported:  # each reply costs far more
        batch, steps = 4, 20
        args = args.fill(lr=2e-5)
    args = args.fill(batch=max(machine.devices, batch))
    return post_training.derive(args, prompts, steps, 0.06, start, machine)


def main(argv: Sequence[str] | None = None) -> None:
    args, last = resume.parse(Settings, __doc__, argv)
    if not 2 <= args.group <= 1024:
        raise UserError("a reply is judged against the others in its group: pass a --group from 2 to 1024")
    machine = Machine(args.device, args.dtype)
    reward = rewards.load(args.reward) if args.reward else same_last_number
    start = resume.read_start(args, last, weights_from_base=bool(args.rank))
    train, val, args = read_tasks(args, start, machine)
    args = derive(args, len(train), start, machine)
    model, saver = post_training.policy(start, args, machine)

    rows = attempt_rows(model, train, reward, saver)
    reference = post_training.reference(model, args, machine) if args.kl else None
    loss = functools.partial(grpo_loss, reference=reference)

    def also_validate() -> dict[str, float]:  # the reward of the greedy reply to each held-out prompt
        if not val:
            return {}
        return {"val_reward": attempt(model, val, reward, saver)["rewards"].mean().item()}

    post_training.teach(model, rows, loss, train, val, start, saver, also_validate, check_for_ruin)


if __name__ == "__main__":
    run_script(main)
