"""What comes before and after a fine-tuning stage's loop: the base model, the chats, and what the user is shown."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from model import GPT
from support import UserError, chats, demo, files
from support.cli.console import command, note
from support.machine import Machine, memory
from support.runs import checkpoint
from support.runs.run import Run
from tokenizer import Chat, Tokenizer

Resumed = dict[str, Any] | None  # the content of the checkpoint that a run goes on from


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def load_base(args: Any, last: Path | None) -> tuple[GPT, Tokenizer, Resumed]:
    model, tok, content = load_whole(args, last)
    return model, tok, content if last else None


def load_whole(args: Any, last: Path | None) -> tuple[GPT, Tokenizer, dict[str, Any]]:
    if not (last or args.base):
        raise UserError("name the model to fine-tune, as in --base runs/base/ckpt_final.pt")
    return checkpoint.load(last or args.base, args.data)


def read_chats(args: Any, machine: Machine, resumed: Resumed) -> tuple[list[Chat], list[str]]:
    """The conversations of --chats, and each source's digest, by which a resumed run knows that they are the same."""
    default = files.absolute(str(Path(args.data) / "chats.jsonl"))
    names = args.chats or [default]
    if names == [default]:
        machine.once(lambda: None if Path(default).exists() else demo.write_chats(Path(default)))
    found = machine.once(
        lambda: [chats.read(name, args.encoding, args.data, args.columns, args.system) for name in names]
    )
    sources = [digest(some) for some in found]
    if resumed and sources != resumed["sources"]:
        changed = [name for name, source in zip(names, sources, strict=True) if source not in resumed["sources"]]
        older_reader = "stage" not in resumed and len(sources) == len(resumed["sources"])
        if not (older_reader and changed and _older_than(changed, Path(args.out, f"ckpt_{resumed['step']:06}.pt"))):
            name = changed[0] if changed else "--chats"
            raise UserError(f"{name} has changed since this run began: put it back, or start anew")
        note(f"the flatgpt that began this run read some rows of {changed[0]} wrongly: from now on they are right")
    return [chat for some in found for chat in some], sources


def _older_than(names: list[str], last: Path) -> bool:
    """Whether these files have not been written since that checkpoint was."""
    found = [path for name in names if Path(name).exists() for path in (Path(name), *Path(name).rglob("*"))]
    return all(path.stat().st_mtime < last.stat().st_mtime for path in found)


def start(
    base: GPT, tok: Tokenizer, args: Any, machine: Machine, sources: list[str], resumed: Resumed
) -> tuple[GPT, Run]:
    """The model with the context and the dropout that this run needs, and the run."""
    memory.check_training(base.config, args, machine)
    model = checkpoint.resized(base, context=max(args.context, base.config.context), dropout=args.dropout)
    return model, Run(args, machine, tok, {"chat": True, "sources": sources}, resumed)


def say_what_next(run: Run) -> None:
    system = ["--system", run.args.system] if getattr(run.args, "system", None) else []
    note(f"saved {run.final}. Next:\n  {command('sample', '--ckpt', run.final, *system)}")


def describe(found: list[Chat], train: list[np.ndarray], held: int, rows: int, context: int, tok: Tokenizer) -> None:
    """Say what will be trained on, and show one chat as it will be learned."""
    if all(sum(turn["role"] == "assistant" for turn in chat) == 1 for chat in found):
        note("no chat has a second exchange, so when you talk to this model, type /reset between questions")
    if not held:
        note("too few chats to validate on: training on all of them. --val-chats takes a file of others")
    full = sum(example.shape[1] for example in train) / (rows * (context + 1))
    note(f"{len(train):,} chats in {rows:,} rows, {full:.1%} full; {held:,} held out")
    text = _bracketed(train[0][0].tolist(), train[0][1].tolist(), tok)
    short = text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"
    note(f"one of them, with what is learned in [brackets]:\n  {short}")


def bracketed_row(batch: dict[str, Tensor], tok: Tokenizer) -> str:
    """A batch's first row, with a line for each conversation."""
    row = {name: tensor[0].tolist() for name, tensor in batch.items()}
    ids, learned = row["x"] + row["y"][-1:], [0, *row["loss_mask"]]
    segments = [*row["segments"], row["segments"][-1] * learned[-1]]  # a row ends in a reply, or else in padding
    lines = []
    for segment, places in itertools.groupby(range(len(ids)), key=segments.__getitem__):
        some = list(places)
        lines.append(_bracketed([ids[i] for i in some], [learned[i] for i in some], tok) if segment else "(padding)")
    return "\n".join(lines)


def _bracketed(ids: Sequence[int], learned: Sequence[int], tok: Tokenizer) -> str:
    runs = itertools.groupby(zip(ids, learned, strict=True), key=lambda pair: pair[1])
    return "".join(("[{}]" if learn else "{}").format(tok.decode(token for token, _ in run)) for learn, run in runs)
