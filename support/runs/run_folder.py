"""The files in a run's folder: which are ours, which to resume from, and how an earlier run makes room."""

from __future__ import annotations

import itertools
import re
import sys
from pathlib import Path
from typing import Any

import torch

from support import UserError, files
from support.cli.console import note
from support.runs import checkpoint

FINAL, BEST, LOG, TENSORBOARD = "ckpt_final.pt", "ckpt_best_val.pt", "log.jsonl", "tensorboard"


def numbered(out: Path) -> list[Path]:
    """The files that are named like the checkpoints of an unfinished run, the oldest first."""
    found = [path for path in out.glob("ckpt_*.pt") if re.fullmatch(r"ckpt_(\d{6}|[1-9]\d{6,})\.pt", path.name)]
    return sorted(found, key=step_of)


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("ckpt_"))


def is_checkpoint(path: Path) -> bool:
    try:
        return {"format", "config"} <= torch.load(path, map_location="cpu", weights_only=True, mmap=True).keys()
    except Exception:  # a damaged archive can fail in any of a dozen ways
        return False


def earlier_run(out: Path) -> list[Path]:
    """The files of an earlier run in `out`. Someone else's file under one of our names is an error."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file: name a folder")
    found = [path for path in (out / FINAL, out / BEST, *numbered(out), out / LOG) if path.exists()]
    for path in found:
        if not (files.is_ours(path) if path.name == LOG else is_checkpoint(path)):
            raise UserError(f"{path} is damaged or was not written by flatgpt: move it, or choose another --out")
    return found + ([out / TENSORBOARD] if found and (out / TENSORBOARD).is_dir() else [])


def make_room(out: Path) -> None:
    if old := earlier_run(out):
        folder = next(path for n in itertools.count(1) if not (path := out / f"previous-{n}").exists())
        folder.mkdir()
        for path in old:
            path.rename(folder / path.name)
        note(f"the earlier run in {out} has moved to {folder}")


def latest(out: Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint that --resume goes on from, and its content."""
    if (out / FINAL).exists():
        checkpoint.read(out / FINAL)
        note(f"the run in {out} has finished: see {out / FINAL}. To train on from it, pass it as --init or --base")
        sys.exit(0)
    for path in reversed(numbered(out)):
        try:
            return path, checkpoint.read(path)
        except UserError as error:
            note(f"{error}. It is passed over")
    raise UserError(f"there is no checkpoint to resume in {out}: check --out, or start without --resume")
