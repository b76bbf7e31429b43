"""Rows in any known layout to conversations, preferences or tasks. What is left out is told on standard error."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from support import UserError, files
from support.chats import layouts, messages, whole_file
from support.chats.layouts import Columns
from support.chats.row_report import RowReport, Unusable
from support.cli.console import progress
from support.files import tables
from support.files.skip_report import SkipReport, check_lost
from tokenizer import Chat

_T = TypeVar("_T")


def read(
    path: str | Path,
    encoding: str | None = None,
    data: str | Path = "data",
    columns: Sequence[str] | None = None,
    system: str | None = None,
    *,
    allow_skips: bool = False,
    split: str = "train",
) -> list[Chat]:
    """The conversations in a file, a folder or at a URL, each a list of {"role", "content"}.

    A reply that is only context, and not to be learned, also has "weight": 0. `columns` names the question's and the
    answer's, and `system` is the text for chats that bring none. Of a folder, `split` reads the files for "train" or
    for "validation", or "all". Losing over a tenth of the rows is an error, unless `allow_skips`.
    """
    return _read("chat", layouts.conversation, path, encoding, data, columns, system, allow_skips, split)


def read_pairs(
    path: str | Path,
    encoding: str | None = None,
    data: str | Path = "data",
    columns: Sequence[str] | None = None,
    *,
    allow_skips: bool = False,
    split: str = "train",
) -> list[tuple[Chat, Chat]]:
    """Each preference as (chosen, rejected): two chats with the same prompt, whose own replies have "weight": 0."""
    return _read("pair", layouts.preference, path, encoding, data, columns, None, allow_skips, split)


def read_tasks(
    path: str | Path,
    encoding: str | None = None,
    data: str | Path = "data",
    columns: Sequence[str] | None = None,
    system: str | None = None,
    *,
    allow_skips: bool = False,
    split: str = "train",
) -> list[tuple[Chat, str]]:
    """Each task as (the prompt's turns, the answer)."""
    tasks = []
    for chat in read(path, encoding, data, columns, system, allow_skips=allow_skips, split=split):
        last = max(i for i, turn in enumerate(chat) if messages.is_learned(turn))
        tasks.append(([messages.as_context(turn) for turn in chat[:last]], chat[last]["content"]))
    return tasks


def _read(
    kind: str,
    convert: Callable[[dict[str, Any], Columns, str, RowReport], _T],
    path: str | Path,
    encoding: str | None,
    data: str | Path,
    columns: Sequence[str] | None,
    system: str | None,
    allow_skips: bool,
    split: str,
) -> list[_T]:
    names = [tables.key(column) for column in columns or []]
    if names and (len(names) != 2 or names[0] == names[1]):
        raise UserError("--columns takes two different names: the question's column, then the answer's")
    name = files.shareable(str(path), keep_path=True)
    if split == "validation" and not os.path.isdir(os.path.expanduser(path)):
        return []
    sources = files.search([str(path)], Path(data), [], skipped := SkipReport())
    splits = [inside and files.published_split(file, Path(path).expanduser()) or "train" for file, inside in sources]
    if split == "validation" and split not in splits:
        return []
    skipped.print_new()
    found: list[_T] = []
    report, unknown = RowReport(), []
    for (file, in_folder), belongs in zip(sources, splits, strict=True):
        report.place, rows = str(file), []
        if split not in ("all", belongs):
            report.skip(f"a file of the {belongs} split: give its own path to read it")
            continue
        if in_folder and files.suffix(file) not in tables.SUFFIXES:
            report.skip("a file that is not a table")
            continue
        try:
            for place, outer in tables.rows(
                file, lambda keys: layouts.fits(keys, names), layouts.wanted(names), encoding
            ):
                rows += [(place, row) for row in layouts.unnest(outer, names, place)]
        except tables.NoSuchColumns as error:
            unknown.append(f"{error}.\n{layouts.advice(error.names)}")
            if rows or not in_folder:
                raise UserError(unknown[-1]) from None
            report.skip("a file in no known layout: give its own path to see why", _count(file, encoding))
        try:
            whole_file.rewrite([row for _, row in rows], names)
            for report.place, row in progress(iterable=rows, unit=" rows"):
                try:
                    found.append(convert(row, names, files.clean(system or ""), report))
                    report.ignore(row)
                except Unusable as why:
                    report.skip(str(why), why.lost)
        except UserError as error:
            raise UserError(f"{report.place}: {error}") from None
    report.print(f"{name}: {len(found):,} {kind}{'s' * (len(found) != 1)}")
    if not found:
        raise UserError(
            unknown[0] if unknown else f"{name} holds no {kind} to learn from: see above for what was left out"
        )
    lost = report.lost.total()
    what = f"{lost:,} of the {lost + len(found):,} rows in {name} cannot be used"
    check_lost(lost, lost + len(found), what, "Repair or remove the rows that are listed above as skipped", allow_skips)
    return found


def _count(file: Path, encoding: str | None) -> int:
    """About how many rows a table in an unknown layout holds. They may stand inside a wrapper."""
    try:
        rows = [row for _, row in tables.rows(file, bool, "any name", encoding)]
    except UserError:
        return file.read_bytes().count(b"\n")
    inner = rows[0].values() if len(rows) == 1 and isinstance(rows[0], dict) else []
    return max(len(rows), sum(len(value) if isinstance(value, list) else isinstance(value, dict) for value in inner))
