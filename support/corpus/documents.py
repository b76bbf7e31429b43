"""Files to documents, and documents to passages small enough that memory stays flat."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from support import UserError, files
from support.files import converting, decoding, tables
from support.files.skip_report import SkipReport

_PASSAGE = 1000  # characters: a passage has between one and two times as many, except a document's last
_CUT = re.compile(r"(?<=\S) ")  # no piece spans the start of a word, so a cut here does not change the ids
_SEPARATOR = re.compile(r"^[ \t]*<\|endoftext\|>[ \t]*(?:\n|\Z)|<\|endoftext\|>\n?", re.MULTILINE)
_SPECIAL = re.compile(r"<(?:\|\w+\||/s|(?:start|end)_of_turn)>")  # <|im_end|>, </s> and <end_of_turn>
_BLOCK = 1 << 18


def passages(
    sources: Sequence[files.Source], reading: dict[str, Any], report: SkipReport | None = None
) -> Iterator[tuple[int, str]]:
    """Each passage with its document's number. `reading` has the flags; `report` collects what to tell."""
    report = report or SkipReport()
    document, held, started = 0, "", False
    for fragment in itertools.chain.from_iterable(_fragments(source, reading, report) for source in sources):
        if fragment is None:
            if started or held.strip():
                yield document, held
                document += 1
                if document == reading.get("limit"):
                    return
            held, started = "", False
            continue
        held, start = held + fragment, 0
        while len(held) - start > 2 * _PASSAGE:
            cut = _CUT.search(held, start + _PASSAGE, start + 2 * _PASSAGE)
            end = cut.start() if cut else start + 2 * _PASSAGE
            yield document, held[start:end]
            start, started = end, True
        held = held[start:]


def _fragments(source: files.Source, reading: dict[str, Any], report: SkipReport) -> Iterator[str | None]:
    """A file's text a bit at a time, with None after each document."""
    for block in _blocks(source, reading, report):
        if block is None:
            yield None
            continue
        for i, part in enumerate(_SEPARATOR.split(block) if "<|endoftext|>" in block else [block]):
            if "<" in part and (special := _SPECIAL.findall(part)):
                what = "special tokens that are read as letters (only <|endoftext|> ends a document)"
                report.count(what, f"{special[0]} in {source.path}", len(special))
            for j, piece in enumerate(part.split("\n") if reading.get("split") == "lines" else [part]):
                if i or j:
                    yield None
                yield piece


def _blocks(source: files.Source, reading: dict[str, Any], report: SkipReport) -> Iterator[str | None]:
    """A named file that holds nothing to read is an error. In a folder, it is skipped."""
    kind = converting.format_of(source.path)
    try:
        if kind in converting.LIBRARIES or kind == ".md":
            yield from (converting.visible_text(source.path, reading.get("encoding"), report), None)
        elif _is_table(source, kind, reading):
            for text in _field(source.path, reading, report):
                yield from (text, None)
        else:
            yield from _plain(source.path, kind, reading, report)
    except (tables.NoSuchColumns, converting.NoText) as error:
        problem = str(error) if kind in converting.LIBRARIES else f"{error}: name the one to read with --field"
        if not source.in_folder:
            raise UserError(problem) from None
        why = "without text" if kind in converting.LIBRARIES else "without the field"
        report.skip(source.path, why, lost=True, detail=problem)


def _plain(path: Path, kind: str, reading: dict[str, Any], report: SkipReport) -> Iterator[str | None]:
    start = decoding.head(path)
    if kind in converting.MARKUP or re.match(r"\s*\{\\rtf", start):
        report.count("files that are read as source, with their markup (export them as text to leave it out)", path)
    elif kind != ".json" and re.match(r'\{\s*"\w+"\s*:.*(\}\s*\n\{"|\}?\s*\Z)', start):
        report.count("files that look like JSON Lines, but are read as plain text (rename them to .jsonl)", path)
    if reading.get("field"):
        report.count("files that are read as plain text, so that --field is not used", path)
    with files.open_text(path, reading.get("encoding")) as file:
        while block := file.read(_BLOCK):
            block += file.readline(_BLOCK)
            while "<" in block[-12:] and block[-1] != "\n" and len(block) < 3 * _BLOCK and (more := file.read(1)):
                block += more  # so as not to cut an <|endoftext|> in two
            yield block
    yield None


def _field(path: Path, reading: dict[str, Any], report: SkipReport) -> Iterator[str]:
    field = tables.key(reading.get("field") or "text")
    rows = tables.rows(path, lambda keys: field in keys, f"a {field!r} field", reading.get("encoding"), report)
    for number, (place, row) in enumerate(rows):
        if not isinstance(row, dict) or field not in row:
            has = f"the fields {', '.join(row)[:200]}" if isinstance(row, dict) else "no fields"
            raise (UserError if number else tables.NoSuchColumns)(f"{place} has {has}, and no {field!r}")
        text = row[field]
        if isinstance(text, (list, dict, bytes)):
            raise UserError(f"{place}: {field!r} holds a {type(text).__name__}, not text")
        if text is None or text != text or not str(text).strip():  # pandas writes an empty cell as NaN
            report.count("skipped empty rows", place)
        else:
            yield files.clean(str(text))


def _is_table(source: files.Source, kind: str, reading: dict[str, Any]) -> bool:
    """The ending decides, except that a folder of source code holds .json files with comments, which are no JSON."""
    if kind == ".json" and source.in_folder:
        try:
            next(tables.rows(source.path, lambda _: False, "", reading.get("encoding")), None)
        except UserError as error:
            raise tables.NoSuchColumns(str(error)) from None
    return kind in tables.SUFFIXES or (not kind and not source.in_folder and bool(reading.get("field")))
