"""What comes before pretraining's loop: the tokens, the settings in full, and a model, all in the cheapest order."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from model import GPT, Config
from support import UserError, corpus
from support.cli.console import command, note
from support.cli.settings import flag
from support.corpus import Corpus
from support.machine import Machine, memory
from support.runs import checkpoint, stopwatch
from support.runs import resume as _resume
from support.runs.run import Run

_SHAPE = ("depth", "width", "heads", "kv_heads", "tied", "qk_norm")


def start(
    args: Any, machine: Machine, derive: Callable[..., Any], learn: Callable[[GPT, Corpus, Run], None]
) -> tuple[GPT, Corpus, Run]:
    """A new run. `args`, `derive` and `learn` are train.py's."""
    deadline = time.monotonic() + 60 * (args.minutes or 0) - 4  # Python and torch took about 4 s to start
    initial, tok = None, None
    if args.init:
        initial, tok, _ = checkpoint.load(args.init, args.data)
        args = _with_shape_of(initial.config, args)
    devices, imported = machine.world * machine.spread, bool(tok and tok.imported)
    derive = functools.partial(derive, devices=devices, imported=imported, device=machine.device.type)

    def checked_config(args: Any, vocab: int) -> Config:
        config = initial.config if initial else _config(args, vocab)
        machine.check(config, args.batch)
        memory.check_training(config, args, machine)
        return dataclasses.replace(config, context=args.context, dropout=args.dropout)

    def new_model(args: Any) -> GPT:
        config = checked_config(args, len(text.tokenizer))
        torch.manual_seed(args.seed)
        model = checkpoint.new_model(config)
        if initial:
            model.load_state_dict(initial.state_dict())
        return model

    checked_config(derive(args, 1), args.vocab or 1)  # refuse bad sizes before the long work
    text = _on_every_process(lambda: corpus.prepare(args, tok), args, machine)
    if args.minutes:
        args = stopwatch.plan(args, text, machine, deadline, derive, stopwatch.timer(new_model, learn, text, machine))
    args = derive(args, len(text.train))
    return new_model(args), text, Run(args, machine, text.tokenizer, {"chat": False, "corpus": text.about})


def resume(args: Any, last: Path, machine: Machine) -> tuple[GPT, Corpus, Run]:
    model, tok, saved = checkpoint.load(last)
    args = args.unless_given(**_resume.implied(saved["args"]))  # a script's own settings may lack the newer ones
    text = _on_every_process(lambda: corpus.restore(args, saved["corpus"], tok), args, machine)
    return model, text, Run(args, machine, tok, {"chat": False, "corpus": text.about}, saved)


def _on_every_process(make: Callable[[], Corpus], args: Any, machine: Machine) -> Corpus:
    """The first process makes the corpus and keeps it open, so that no other run's rebuild can take it away."""
    made: list[Corpus] = []

    def first() -> dict[str, Any]:
        made.append(make())
        return made[0].about

    about = machine.once(first)
    return made[0] if made else corpus.shared(args, about)


def say_what_next(run: Run, text: Corpus) -> None:
    chats = ["--chats", "YOUR_CHATS.csv"] if text.about["recipe"]["text"] else []
    sample, tune = command("sample", "--ckpt", run.final), command("sft", "--base", run.final, *chats)
    note(f"\nsaved {run.final}. Next:\n  {sample}\n  {tune}")


def _config(args: Any, vocab: int) -> Config:
    """Each setting that the model's Config has a field for goes there, so a fork's new one needs no more than that."""
    kind = checkpoint.config_class(args.model)
    fields = {field.name for field in dataclasses.fields(kind)}
    if foreign := [name for name in _SHAPE if name in args.given - fields]:
        raise UserError(f"{flag(foreign[0])} does not apply to --model {args.model}: leave it out")
    try:
        return kind(**{name: value for name, value in args.to_dict().items() if name in fields} | {"vocab": vocab})
    except ValueError as error:  # sizes that do not fit each other
        raise UserError(error) from None


def _with_shape_of(config: Config, args: Any) -> Any:
    """With --init, the shape and the tokenizer are the checkpoint's."""
    theirs = {"model": config.kind} | {name: getattr(config, name, None) for name in _SHAPE}
    for name, value in (theirs | {"tokenizer": None, "vocab": config.vocab}).items():
        if name in args.given and getattr(args, name) != value:
            raise UserError(f"{flag(name)} differs from the checkpoint of --init: leave it out")
    args = args.unless_given(**{name: value for name, value in theirs.items() if value is not None})
    if args.from_counts:
        raise UserError("--from-counts would overwrite the embeddings of --init: leave it out")
    return args.fill(context=min(config.context, 1024))
