"""Around the rewards of rl.py: loading a user's own, the tasks that the default can judge, and what a run says."""

import inspect
import itertools
import math
import numbers
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extras import numerals, users_file
from sft import FineTuning
from support import UserError, splits
from support.console import note
from support.replies import one_line
from support.saving import Saver
from tokenizer import Chat
from train import Batch

Reward = Callable[[str, str, str], float]  # of the question, the model's reply and the file's answer


def question(chat: Chat) -> str:
    """The user's last message."""
    latest = {turn["role"]: turn["content"] for turn in chat}
    return latest.get("user", "")


def load(path: str) -> Reward:
    """The function `reward` of a user's file."""
    wanted = "def reward(question, reply, answer)"
    module = users_file.run(Path(path), "reward", f"`{wanted}`")
    function: Any = getattr(module, "reward", None)
    try:
        inspect.signature(function).bind("question", "reply", "answer")
    except TypeError:
        raise UserError(f"{path} needs a function of three texts that returns a number: `{wanted}`") from None

    def checked(question: str, reply: str, answer: str) -> float:
        value = function(question, reply, answer)
        if isinstance(value, (np.generic, Tensor)):
            value = value.item()
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise UserError(f"{path} gave {value!r:.60} for the reply {reply[:60]!r}: return a finite number")
        return float(value)

    return checked


def as_tasks(rows: list[tuple[Chat, str]], any_answer: bool, args: FineTuning) -> list[Chat]:
    """Each prompt with its answer as a reply. Unless `any_answer` will do, it must have a value to compare."""
    tasks, others = [], []
    for prompt, answer in rows:
        if any_answer or numerals.answer_value(answer) is not None:
            tasks.append([*prompt, {"role": "assistant", "content": answer}])
        else:
            others.append(answer)
    if others:
        example = one_line(others[0])[-60:]
        cause = f"the default reward compares numbers, and cannot judge {len(others):,} of {len(rows):,} "
        cause += f"answers, such as {example!r}" if example else "prompts, which have no answer"
        remedy = "Pass a reward of your own with --reward FILE.py"
        splits.leave_out(len(others), len(rows), cause, remedy, args.allow_skips)
    return tasks


class Watch:
    """Says what RL's numbers do not: a reply now and then, how many were cut short, and when nothing can be learned."""

    def __init__(self, saver: Saver) -> None:
        self.args, self.tok = saver.args, saver.tok
        self.counts = saver.memory.setdefault("cut", [0, 0])  # the replies that were cut short, and all of them
        self.steps = itertools.count(saver.first_step)
        self.equal_steps = 0  # in a row

    def see(self, first_chat: Chat, batch: Batch) -> None:
        step, rewards = next(self.steps), batch["rewards"]
        self.counts[0] += int(batch["cut"].sum())
        self.counts[1] += rewards.numel()
        if step % self.args.eval_every == 0 or step + 1 == self.args.steps:
            ids = batch["y"][0, 0][batch["reply_mask"][0, 0] == 1]
            reply = one_line(self.tok.text(ids.tolist()))
            note(f"  asked: {one_line(question(first_chat))}\n  reply: {reply}  (reward {rewards[0, 0]:g})")
            cut, total = self.counts
            note(f"  {cut:,} of {total:,} replies so far were cut short at --max-tokens {self.args.max_tokens}")
        patience = min(4, self.args.steps)
        if self.equal_steps < patience:
            are_equal = torch.equal(rewards.amin(1), rewards.amax(1))
            self.equal_steps = self.equal_steps + 1 if are_equal else 0
            if self.equal_steps == patience:
                note(
                    f"for {patience} steps, all replies to a prompt have had the same reward (now {rewards[0, 0]:g}), "
                    "so nothing can be learned from them.\nIf they are too hard, teach some with sft.py first, give "
                    "partial credit, or raise --group or --max-tokens. If they are too easy, stop."
                )
