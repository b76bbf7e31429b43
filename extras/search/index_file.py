"""An index's file: a line of JSON, the (N, C) vectors, N + 1 offsets, at those the rows, and a checksum."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from extras.search.index_rows import Row, cell
from support import UserError, corpus, files
from support.console import command

_FORMAT = 3
_KEYS = {"flatgpt_index", "rows", "width", "model", "context", "witness"}


class Index:
    """The file is mapped, not copied: the system keeps as much of it in memory as fits."""

    _checked: object = None

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"{path} {'is a folder' if path.exists() else 'does not exist'}: name an index file")
        first = _first_line(path)
        if not first:
            raise UserError(f"{path} is not an index: `{command('extras.embed', 'index', path)}` builds one")
        self.path = path
        self.damaged = UserError(f"{path} is damaged or incomplete: build it again")
        self.metadata = {"library": False, "prefixes": ["", ""], **header(path)}  # format 1 has neither of these two
        if _KEYS - self.metadata.keys():
            raise self.damaged
        version = self.metadata["flatgpt_index"]
        if version > _FORMAT:
            raise UserError(f"{path} is from a newer flatgpt: update with `git pull`")
        content: np.ndarray = np.memmap(path, mode="r")
        if version >= 3:
            content, checksum = np.split(content, [-4])
            if zlib.crc32(content.data) != int.from_bytes(checksum, "little"):
                raise self.damaged

        N, C = self.metadata["rows"], self.metadata["width"]
        sizes = len(first), 4 * N * C, 8 * (N + 1)
        _, vectors, offsets, self.records = np.split(content, np.cumsum(sizes))
        if not self.records.size:
            raise self.damaged
        self.vectors = vectors.view("<f4").reshape(N, C)
        self.offsets = offsets.view("<u8")
        # Formats 1 and 2 have no checksum, but the rows must end with the file, and each vector must have length 1.
        is_unit = version >= 3 or np.allclose(np.linalg.norm(self.vectors, axis=1), 1, atol=5e-4)
        if self.offsets[-1] != self.records.size or not is_unit:
            raise self.damaged

    def row(self, i: int) -> Row:
        start, end = self.offsets[i : i + 2]
        try:
            number, fields, *rest = json.loads(self.records[start:end].tobytes())
        except ValueError:
            raise self.damaged from None
        if not rest:  # format 1 has only the fields
            rest = [cell(list(fields.values())), f"row {number}"]
        return Row(number, fields, *rest)

    def check_current(self) -> None:
        """Refuse to speak for files that are not as they were when they were indexed."""
        remedy = "index again, or pass --as-indexed to get the text as it was then"
        if "files" not in self.metadata:
            raise UserError(
                f"{self.path} is of an earlier format, which cannot tell if its files have changed: {remedy}"
            )
        then = {follow(way, self.path): digest for way, digest in self.metadata["files"].items()}
        source = follow(self.metadata["source"], self.path)
        watched = filter(Path.exists, [*then, *source.rglob("*")])
        stamps = [(path, path.stat().st_mtime_ns, path.stat().st_size) for path in watched]
        if stamps == self._checked:  # a chat checks before each reply, but reads the files only if these are new
            return
        for file, digest in then.items():
            if not file.is_file():
                raise UserError(f"{file} is gone since {self.path} was built: {remedy}")
            if files.digest(file) != digest:
                raise UserError(f"{file} has changed since {self.path} was built: {remedy}")
        for file in readable_files(source):
            if file not in then:
                raise UserError(f"{file} was not there, or was not read, when {self.path} was built: {remedy}")
        self._checked = stamps


def readable_files(source: Path) -> list[Path]:
    """The files that an index of `source` answers for. They must not depend on the working directory, or on --data."""
    return corpus.find_texts([str(source)], data=source / ".nowhere", allow_skips=True).paths


def way_to(file: Path, index: Path) -> str:
    """A file's path as an index keeps it. People share indexes, so it is relative, and without the user's name."""
    folder = index.parent.resolve()
    file = Path(os.path.abspath(file))
    if file.drive == folder.drive:
        file = Path(os.path.relpath(file, folder))
    parts = ["<user>" if part == Path.home().name else part for part in file.parts]
    return "./" + ("/".join(parts) or ".")


def follow(way: str, index: Path) -> Path:
    """The opposite of `way_to`."""
    user = Path.home().name
    parts = [user if part == "<user>" else part for part in way.split("/")]
    path = index.parent.resolve().joinpath(*parts)
    return Path(os.path.normpath(path))


def _record(row: Row) -> bytes:
    """A row as it is stored. Python would write NaN, which is not JSON, so that becomes null."""
    as_json = json.dumps(row.fields, default=str)
    fields = json.loads(as_json, parse_constant=lambda _: None)
    if not fields.get(""):  # an empty column without a name
        fields.pop("", None)
    return json.dumps(row._replace(fields=fields)).encode() + b"\n"


def write(out: Path, metadata: dict[str, Any], vectors: np.ndarray, rows: list[Row]) -> None:
    N, C = vectors.shape
    first = json.dumps({"flatgpt_index": _FORMAT, "rows": N, "width": C} | metadata)
    first += " " * (63 - len(first) % 64) + "\n"  # the matrix starts at a multiple of 64 bytes
    records = [_record(row) for row in rows]
    offsets = np.cumsum([0, *map(len, records)], dtype="<u8")
    matrix = np.ascontiguousarray(vectors, "<f4")
    parts: list[Any] = [first.encode(), matrix, offsets, *records]
    checksum = 0
    with files.replacing(out) as file:
        for part in parts:
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(checksum.to_bytes(4, "little"))


def header(path: Path) -> dict[str, Any]:
    """What an index's first line holds, or nothing if that is damaged or the file is no index."""
    try:
        return json.loads(_first_line(path))
    except ValueError:
        return {}


def _first_line(path: Path) -> bytes:
    """Of an index. Any other file gives nothing."""
    with path.open("rb") as file:
        return file.readline() if file.peek().startswith(b'{"flatgpt_index"') else b""
