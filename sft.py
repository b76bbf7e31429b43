"""Supervised fine-tuning (SFT): teach a pretrained model to answer.

    python sft.py --base runs/base/ckpt_final.pt                        # on questions about Python's library
    python sft.py --base runs/base/ckpt_final.pt --chats my_chats.csv   # on your own
    python sft.py --base runs/base/ckpt_final.pt --show                 # look at one packed row

It is pretraining again, on conversations (Ouyang et al. 2022, arXiv:2203.02155), with two differences. A loss mask
makes only the assistant's tokens count: the model is to write replies, not questions. And conversations differ in
length, so several are packed into each row, where padding would waste most of it. A document mask, made from the
segment numbers, confines attention to each conversation, so that none can see its neighbours.

    ids        <|endoftext|> <|user|> hi <|end|> <|assistant|> Hello ! <|end|> <|endoftext|> <|user|> ...
    loss mask  0             0        0  0       0             1     1 1       0             0
    segment    1             1        1  1       1             1     1 1       2             2

A model that trains only on your chats forgets what else it knew. So an imported chat model first writes chats of its
own, and is held to its replies in those while it learns yours. This is replay (Marek et al. 2026, arXiv:2605.26097).
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F

from model import GPT
from support.cli.console import run_script, show
from support.cli.settings import AUTO, Amount, Columns, Encoding, File, Fraction, Paths, Positive
from support.machine import Machine
from support.runs import fine_tuning, resume, sft_job
from support.runs import replay as _replay
from support.runs.run import Run
from tokenizer import Chat
from train import Batch, Rows, Training, cross_entropy, derive_rates, fit, step_tokens

Example = np.ndarray  # (2, length): a conversation's ids, and its loss mask


@dataclass(frozen=True)
class Settings(Training):  # train.Training has the optimizer's and the schedule's
    stage: ClassVar[str] = "sft"
    # Fine-tuning
    base: File | None = None  # the checkpoint to start from
    chats: Paths | None = None  # files, folders or URLs; without it, questions about Python's library
    columns: Columns | None = None  # the two columns or keys to read, if the file's own are not recognised
    system: str | None = None  # a system text for each chat that has none
    encoding: Encoding | None = None  # of the files that are not Unicode, such as cp1252
    val_frac: Fraction = AUTO  # the share of the chats to hold out for validation
    val_chats: Paths | None = None  # or other chats to validate on
    replay: Amount = AUTO  # the tokens of the model's own chats that are added to a row, for each token of yours
    minutes: Positive | None = None  # time this machine, and take as many steps as fit in this time
    weight_decay: Amount = 0.0  # it would make the model forget its pretraining
    dropout: Fraction = 0.0  # the share of activations that are zeroed at random, against overfitting
    show: bool = False  # print one packed row, with what is learned in [brackets], and stop
    out: str = "runs/chat"  # the folder of checkpoints and log.jsonl


def derive(args: Settings, rows: int, width: int, devices: int = 1, imported: bool = False) -> Settings:
    """Four epochs; but enough steps for a handful of chats to sink in, and fewer epochs on a large set."""
    batch, fewest_steps = int(step_tokens(rows * args.context) / args.context), 60
    if imported:  # a model that was pretrained elsewhere learns from fewer tokens, and each costs far more
        batch, fewest_steps = min(batch // 2, rows // 8), min(80, 20 * rows)
    args = args.fill(batch=max(devices, min(rows, batch)), replay=0.5 if imported else 0.0)
    epoch = rows / args.batch  # in steps
    steps = args.epochs * epoch if args.epochs else max(fewest_steps, epoch, min(4 * epoch, 1000))
    args = args.fill(steps=math.ceil(steps))
    args = args.fill(eval_every=max(10, min(1000, math.ceil(args.steps / 8))), lr_embed=0.0 if args.replay else AUTO)
    return derive_rates(args, width, scale=0.5, imported=imported)


def _derive_context(lengths: list[int], base_context: int, imported: bool) -> int:
    """Rows that hold 99% of the chats. Short ones would pack badly, and very long ones are slow."""
    needed = 32 * math.ceil(sorted(lengths)[math.ceil(0.99 * (len(lengths) - 1))] / 32)
    shortest, longest = min(base_context, 256 if imported else 512, sum(lengths)), max(base_context, 2048)
    return max(shortest, min(needed, longest))


def pack(lengths: Sequence[int], room: int) -> list[list[int]]:
    """Which items share a row, by best-fit packing (Ding et al. 2024, arXiv:2404.10830).

    The longest item goes first, and each goes to the fullest row that still has room for it.
    """
    rows: list[list[int]] = []
    free: list[tuple[int, int]] = []  # (room left, row), sorted
    for item in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        best = bisect.bisect_left(free, (lengths[item], 0))
        if best < len(free):
            left, row = free.pop(best)
        else:
            left, row = room, len(rows)
            rows.append([])
        rows[row].append(item)
        bisect.insort(free, (left - lengths[item], row))
    return rows


def chat_rows(examples: Sequence[Example], context: int) -> Rows:
    """Packed rows. With RoPE, attention sees only distances, so a chat reads the same anywhere in its row."""
    rows = pack([example.shape[1] for example in examples], context + 1)  # x and y each leave out one token

    def take(numbers: np.ndarray) -> Batch:
        ids, learned, segments = np.zeros((3, len(numbers), context + 1), np.int64)
        for i, number in enumerate(numbers):
            end = 0
            for segment, item in enumerate(rows[number % len(rows)], 1):
                start, end = end, end + examples[item].shape[1]
                ids[i, start:end], learned[i, start:end] = examples[item]
                segments[i, start:end] = segment
        batch = {"x": ids[:, :-1], "y": ids[:, 1:], "loss_mask": learned[:, 1:], "segments": segments[:, :-1]}
        return {name: torch.from_numpy(array) for name, array in batch.items()}

    return Rows(len(rows), take)


def shorten(example: Example, context: int) -> Example | None:
    """Cut a conversation after its last reply that fits. Half a reply would teach the model not to stop."""
    learned = np.append(example[1], 0)
    ends = np.flatnonzero(learned[:-1] > learned[1:]) + 1
    ends = ends[ends <= context + 1]
    return example[:, : ends[-1]] if len(ends) else None


def is_held_out(chat: Chat, share: float) -> bool:
    """Decided by the chat's own text, so copies stay on one side, and no chat changes sides when the file grows."""
    return int(fine_tuning.digest(chat)[:8], 16) / 16**8 < share


def split(job: sft_job.Job, args: Settings) -> tuple[Rows, Rows | None, Settings]:
    """The rows to train on and to validate on. A short file is taught whole: each chat may hold a fact that matters."""
    whole = sft_job.tokenize(job)
    context = args.context or _derive_context([one.shape[1] for one in whole], job.config.context, job.tok.imported)
    args = args.fill(context=context, val_frac=0.0 if job.val_chats or len(job.chats) < 500 else 0.03)
    short = [shorten(example, context) for example in whole]
    sft_job.check_lengths(job, whole, short, context)
    held = [is_held_out(chat, args.val_frac) for chat in job.chats] + [True] * len(job.val_chats)
    train = [example for example, out in zip(short, held, strict=True) if example is not None and not out]
    val = [example for example, out in zip(short, held, strict=True) if example is not None and out]
    if not train or (len(train + val) * args.val_frac < 1 and not job.val_chats):  # too few to spare any
        train, val = train + val, []
    rows = chat_rows(train, context)
    fine_tuning.describe(job.chats, train, len(val), rows.size, context, job.tok)
    return rows, chat_rows(val, context) if val else None, args


def replay_loss(model: GPT, batch: Batch, args: Settings) -> dict[str, torch.Tensor]:
    """Cross-entropy on your replies, plus on each replayed token the KL divergence from the base model's prediction."""
    states, replayed = model.states(batch["x"], batch["segments"]), batch["replayed"]
    log_p = model.logits(states[replayed]).float().log_softmax(-1).gather(1, batch["base_ids"][replayed])
    kl = F.kl_div(log_p, batch["base_p"][replayed], reduction="sum") / batch["loss_mask"].sum()  # tokens weigh alike
    return {"loss": cross_entropy(model, states, batch, args.label_smoothing) + kl, "kl": kl}


def main(argv: Sequence[str] | None = None) -> None:
    args, last = resume.parse(Settings, __doc__, argv)
    job = sft_job.read(args, last, Machine(args.device, args.dtype))  # the base model, its tokenizer and the chats
    train, val, args = split(job, args)
    if args.show:
        return show(fine_tuning.bracketed_row(train.take(np.array([train.size * 3 // 4])), job.tok))

    def learn(model: GPT, run: Run) -> None:
        if not run.args.replay:
            return fit(model, train, val, run)
        fit(model, _replay.added(train, model, job.chats, run, times=2), val, run, loss=replay_loss)

    model, run = sft_job.start(job, args, train.size, derive, learn)  # for --minutes, it times `learn` first
    learn(model, run)
    sft_job.finish(job, model, run, [chat for chat in job.chats if val and is_held_out(chat, args.val_frac)])


if __name__ == "__main__":
    run_script(main)
