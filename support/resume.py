"""Where a run starts: from nothing, from the checkpoint of --init or --base, or with --resume from its own.

A resumed run has the settings and the data that it began with, whatever the defaults have become.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from support import UserError, checkpoint, corpus, saving
from support.checkpoint import Start
from support.console import is_rank_zero, need, note
from support.corpus import Corpus
from support.flags import PATHS, RunSettings, as_flags, flag, with_paths
from support.machine import Machine, has_device, prefer_memory_to_speed
from support.saving import FINAL, STARTING

if TYPE_CHECKING:
    from train import Settings

_S = TypeVar("_S", bound=RunSettings)
# These change where and how a run computes, but not its updates. The last four may change if they give the same data.
_FREE = {*RunSettings().to_dict(), *"allow_skips eval_every val_chats mesh show chats pairs reward columns".split()}
_SHAPE = set("model tokenizer vocab depth width heads kv_heads head_size ffn_width tied qk_norm".split())

# ---- The settings


def parse(settings: type[_S], doc: str | None, argv: Sequence[str] | None) -> tuple[_S, Path | None]:
    """The settings, and the checkpoint to go on from, if any."""
    args = settings.parse(doc, argv, settings.hidden)
    for name in args.given.intersection(settings.hidden):
        raise UserError(f"{flag(name)} does not apply to this script: leave it out")
    if args.tensorboard:
        need("tensorboard")
    if not args.resume:
        _check_new_run(args)
        return args, None
    last, content = _latest(Path(args.out))
    return _as_it_began(args, last, content), last


def _check_new_run(args: RunSettings) -> None:
    values, out = args.to_dict(), Path(args.out)
    lengths = [flag(name) for name in ("minutes", "tokens", "steps", "epochs") if name in args.given]
    if len(lengths) > 1:
        raise UserError(f"{lengths[0]} and {lengths[1]} both set the length of the run: leave one out")
    for name in ("fast", "from_counts"):
        if args.plain and values.get(name):
            raise UserError(f"--plain refuses the shortcut of {flag(name)}: leave one out")
    if values.get("show") or values.get("prepare"):
        return
    moving = [path.resolve() for path in saving.earlier_run(out)]
    for name in ("base", "init"):
        if values.get(name) and Path(values[name]).resolve() in moving:
            raise UserError(f"--out {out} holds the checkpoint of --{name}, which would be moved: choose another")
    if moving and is_rank_zero():  # they stay until the first step, and --resume must not take them for this run's
        (out / STARTING).touch()


def _latest(out: Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint that --resume goes on from, and its content."""
    if (out / STARTING).exists():
        remedy = f"Start it again without --resume. To go on with the earlier run there, delete {out / STARTING}"
        raise UserError(f"the latest run in {out} stopped before its first step, so it saved nothing.\n{remedy}.")
    if (out / FINAL).exists():
        checkpoint.read(out / FINAL)
        note(f"the run in {out} has finished: see {out / FINAL}. To train on from it, pass it as --init or --base")
        sys.exit(0)
    for path in reversed(saving.numbered(out)):
        try:
            return path, checkpoint.read(path)
        except UserError as error:
            note(f"{error}. It is passed over")
    raise UserError(f"there is no checkpoint to resume in {out}: check --out, or start without --resume")


def _as_it_began(args: _S, last: Path, content: dict[str, Any]) -> _S:
    if not content.get("args") or content.get("stage") != args.stage:
        raise UserError(f"{last} is not from a run of {args.stage}: check --out")
    saved = _in_this_project(content["args"], content.get("home"), last.parent)
    saved = saving.shareable(saved, keep_paths=True) | {"out": args.out, "resume": True}
    if saved["device"] and not has_device(saved["device"]):
        saved["device"] = None
    now = saving.shareable(args.to_dict(), keep_paths=True)
    for name in sorted(saved.keys() - now.keys() - _FREE):
        raise UserError(f"{last} has the setting {flag(name)}, and this code does not: use the code that began it")
    for name in sorted(args.given - _FREE):
        value = saved.get(name, getattr(type(args), name))
        has_moved = name in ("base", "init") and value and not Path(value).exists()  # its content counts, if needed
        if not (has_moved or _is_the_same(name, now[name], value)):
            began = f"without {flag(name)}" if value is None else f"with {as_flags({name: value})[0]}"
            raise UserError(f"this run began {began}, and --resume cannot change that: leave it out, or start anew")
    return args.pin(**{name: saved[name] for name in saved.keys() & now.keys() - args.given})


def _is_the_same(name: str, now: object, then: object) -> bool:
    """A URL's token may have been renewed, which changes the hash that stands for it after a #."""
    if name in PATHS:
        now, then = (re.sub("#[0-9a-f]{12}", "", repr(value)) for value in (now, then))
    return now == then


def _in_this_project(saved: dict[str, Any], home: str | None, out: Path) -> dict[str, Any]:
    """The settings, with their paths following the project from `home` if that has been copied or moved.

    A copy uses its own data folder, even if it has to be rebuilt: the original's may be in use.
    """
    here = os.path.abspath(out)
    if home:
        was = os.path.abspath(Path(home, saved["out"]))
        if here == was:
            return saved
        inside = os.sep + os.path.relpath(was, home)
        new_home = here.removesuffix(inside) if here.endswith(inside) else os.getcwd()

        def follow(path: str) -> str:
            if Path(path).is_relative_to(home):
                there = new_home / Path(path).relative_to(home)
                if there.exists() or path == saved["data"]:
                    return str(there)
            return path

        moved = with_paths(saved, follow)
        if moved["data"] != saved["data"]:
            return moved
        saved = moved
    if not Path(saved["data"]).is_dir():  # it is on another machine
        saved["data"] = RunSettings.data
    return saved


# ---- The checkpoint


def read_start(args: RunSettings, last: Path | None, weights_from_base: bool = False) -> Start:
    """The checkpoint `last`, or else that of --base or --init.

    Rounding makes LoRA's merge impossible to undo, so it resumes with `weights_from_base`, and its own adapters.
    """
    base = getattr(args, "base", None) or getattr(args, "init", None)
    path = last or base
    if not path:
        raise UserError("name the model to fine-tune, as in --base runs/base/ckpt_final.pt")
    if weights_from_base:
        prefer_memory_to_speed()
    start = checkpoint.open_start(path, args.data)
    if last:
        start.resumed = True
        start.memory = start.content.get("for_resuming", {})
    if last and weights_from_base:
        del start.content["model"]  # before the next takes its memory
        original = checkpoint.read(still_there(str(base)))
        start.content |= {"model": original["model"], "witness": original.get("witness")}
    return start


def with_shape_of(start: Start, args: Settings) -> Settings:
    """--init decides the shape and the tokenizer. A setting that a fork has added to Config may still be given."""
    if start.resumed:
        return args
    theirs = start.config.to_dict() | {"model": start.config.kind, "tokenizer": None}
    for name in sorted(args.given & _SHAPE):
        if getattr(args, name) != theirs.get(name):
            raise UserError(f"{flag(name)} differs from the checkpoint of --init: leave it out")
    if args.from_counts:
        raise UserError("--from-counts would overwrite the embeddings of --init: leave it out")
    names = theirs.keys() & args.to_dict().keys() - {"vocab", "context", "dropout"}
    args = args.unless_given(**{name: theirs[name] for name in names})
    return args.fill(context=min(start.config.context, 1024))


# ---- The data


def read_corpus(args: Settings, start: Start | None, largest_vocab: int, machine: Machine) -> Corpus:
    """The tokens that the flags ask for, or those that a stopped run began with. The first process prepares them."""
    machine.check_shared(args.out)
    made = []  # it keeps them open, so that no other run's rebuilding can take them away

    def make() -> dict[str, Any]:
        if start and start.resumed:
            made.append(corpus.restore(args.to_dict(), start.content["corpus"], start.tok))
        else:
            made.append(corpus.prepare(args.to_dict(), start.tok if start else None, largest_vocab))
        return made[0].about

    about = machine.on_rank_zero(make)
    text = made[0] if made else corpus.shared(args.to_dict(), about)
    if about.get("unscored"):
        text.val = text.val[:1]
    return text


def still_there(name: str) -> Path:
    if not Path(name).is_file():
        raise UserError(f"{name} is gone, and this run needs it: put it back, or name its new place")
    return Path(name)
