"""A run's log.jsonl, and its copy for TensorBoard."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from support import files
from support.cli.console import need
from support.runs import run_folder

_FORMAT = 1
Line = dict[str, Any]


def read(path: Path) -> list[Line]:
    """The lines that are whole. A kill can tear the last one, and a live run may be writing it."""
    lines = []
    for text in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict)]


class Log:
    def __init__(self, out: Path, header: Line, first_step: int, tensorboard: bool) -> None:
        """A resumed run's log may have run ahead of its checkpoint. Those lines go: their steps are taken again."""
        self.path = out / run_folder.LOG
        old = read(self.path) if first_step and self.path.exists() else []
        self.kept = [line for line in old if "step" in line and line["step"] < first_step + ("time" in line)]
        with files.replacing(self.path) as file:
            lines = [{"flatgpt_log": _FORMAT, **header}, *self.kept]
            file.write("".join(json.dumps(line) + "\n" for line in lines).encode())
        self._board = None
        if tensorboard:  # purge_step=0 hides what earlier files in the folder hold, so all is written again
            self._board = need("torch.utils.tensorboard").SummaryWriter(out / run_folder.TENSORBOARD, purge_step=0)
            self._draw(self.kept)

    def append(self, lines: list[Line]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
        self._draw(lines)

    def _draw(self, lines: list[Line]) -> None:
        for line in lines:
            for name, value in line.items():
                if self._board and name != "step" and value is not None:
                    self._board.add_scalar(name, value, line["step"])

    def sync(self) -> None:
        """After a power cut, the log must not be behind the checkpoint."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        if self._board:
            self._board.close()
