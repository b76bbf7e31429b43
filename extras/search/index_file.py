"""The file that holds an index: a line of JSON, the (N, C) vectors, N + 1 offsets, and at those the rows as JSON."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from extras.search.index_rows import Row, cell
from support import UserError, files
from support.cli.console import command, speaks

_FORMAT = 2


class Index:
    """The file is mapped, not read: it opens at once, and the system keeps as much of it in memory as fits."""

    def __init__(self, path: Path) -> None:
        header, start = _header(path)
        self.about: dict[str, Any] = {"library": False, "prefixes": ["", ""], **header}  # format 1 knew neither
        N, C = self.about["rows"], self.about["width"]
        content, offsets, records = np.memmap(path, mode="r"), start + 4 * N * C, start + 4 * N * C + 8 * (N + 1)
        if len(content) < records or len(content) != records + int(content[records - 8 : records].view("<u8")[0]):
            raise UserError(f"{path} is damaged or incomplete: build it again")
        self.vectors = content[start:offsets].view("<f4").reshape(N, C)
        self.offsets, self.records = content[offsets:records].view("<u8"), content[records:]

    def __len__(self) -> int:
        return len(self.vectors)

    def row(self, i: int) -> Row:
        number, fields, *rest = json.loads(self.records[self.offsets[i] : self.offsets[i + 1]].tobytes())
        text, place = rest or (cell(fields), f"row {number}")  # format 1 kept only the fields
        return Row(number, fields, text, place)


def record(row: Row) -> bytes:
    """A row as it is stored. Python would write NaN, which is not JSON, so that becomes null."""
    plain = json.loads(json.dumps(row.fields, default=str), parse_constant=lambda _: None)
    fields = {name: value for name, value in plain.items() if name or value}
    return json.dumps([row.number, fields, row.text, row.place]).encode() + b"\n"


def write(out: Path, about: dict[str, Any], vectors: Iterator[np.ndarray], records: list[bytes]) -> None:
    """Every process has to take part in making the vectors, and only the first keeps them."""
    header = json.dumps({"flatgpt_index": _FORMAT, "rows": len(records)} | about).encode()
    offsets = np.cumsum([0, *map(len, records)]).astype("<u8")
    start = [header + b" " * (-(len(header) + 1) % 64) + b"\n"]  # the matrix starts at a multiple of 64 bytes
    parts = itertools.chain(start, (some.astype("<f4").tobytes() for some in vectors), [offsets.tobytes()], records)
    with files.replacing(out) if speaks() else nullcontext() as file:
        for part in parts:
            if file:
                file.write(part)


def is_index(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == b'{"flatgpt_index"'


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """An index's first line, and where it ends."""
    if not path.is_file():
        raise UserError(f"{path} {'is a folder' if path.exists() else 'does not exist'}: name an index file")
    if not is_index(path):
        raise UserError(f"{path} is not an index: `{command('extras.embed', 'index', path)}` builds one")
    with path.open("rb") as file:
        line = file.readline(1 << 20)
    try:
        about = json.loads(line)
    except ValueError:
        raise UserError(f"{path} is damaged or incomplete: build it again") from None
    if about["flatgpt_index"] > _FORMAT:
        raise UserError(f"{path} has format {about['flatgpt_index']}, from a newer flatgpt: update with `git pull`")
    return about, len(line)
