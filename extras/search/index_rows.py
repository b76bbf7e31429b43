"""What an index is made of: the rows of a table, the lines of a text, or the passages of documents."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from extras.search import passages
from support import UserError, corpus, files, flags
from support.console import note
from support.files import SkipReport, check_lost
from support.readers import converting, tables

_FIELD = re.compile(r"\{([^{}]+)\}")
_PAIRS = [
    ("question", "answer"),
    ("questions", "answers"),
    ("q", "a"),
    ("prompt", "response"),
    ("prompt", "completion"),
]
_USUAL = ["{text}", *(f"{{{question}}} {{{answer}}}" for question, answer in _PAIRS)]  # templates, if none is given
_ADVICE = "name the ones to embed with --columns or --template, or save a table with a question and an answer column"


@dataclass(frozen=True)
class Reading(flags.FileSettings):
    # The rows
    template: str | None = None  # how a row becomes text, as in "{name}: {description}"
    columns: flags.Columns | None = None  # or the columns to join; without either, text, or question and answer
    data: str = "data"  # the folder of downloads

    def templates(self) -> list[str]:
        """The template that the flags give, if they give one."""
        template = self.template
        if template and self.columns:
            raise UserError("--template is not allowed with --columns: give one of them")
        if self.columns:
            names = ",".join(self.columns).split(",")
            template = " ".join(f"{{{name}}}" for name in names if name.strip())
        if template is None:
            return []
        if not _columns(template):
            raise UserError('name a column to embed, as in --columns name or --template "{name}: {description}"')
        return [template]


class Row(NamedTuple):
    number: int
    fields: dict[str, Any]
    text: str  # what is embedded
    place: str  # as in "faq.csv, line 3"
    section: str = ""  # of a document, around the passage

    def quote(self) -> str:
        """What to show a reader: a passage's section, the answer of a question and answer, or else every field."""
        if self.section:
            return self.section
        cells = {name: cell(value) for name, value in self.fields.items() if cell(value)}
        if pair := _question_and_answer(cells):
            return cells[pair[1]]
        if cells.keys() - {"file", "line"} == {"text"}:
            return cells["text"]
        return "\n".join(f"{name}: {text}" for name, text in cells.items())

    def question(self) -> str:
        """The question that this row answers, if it has one."""
        pair = _question_and_answer(self.fields)
        return cell(self.fields[pair[0]]) if pair else ""


def _question_and_answer(names: Collection[str]) -> tuple[str, str] | None:
    """The names of those two columns, if they are among these."""
    return next((pair for pair in _PAIRS if set(pair).issubset(names)), None)


def read(top: Path, args: Reading, length: int | None) -> list[Row]:
    """The rows of a file or a folder. A lone text has a row a line, unless the passages' `length` is given."""
    found = corpus.find_texts([str(top)], Path(args.data), (), args.allow_skips)
    in_folder, templates = top.is_dir(), args.templates()
    rows: list[Row] = []
    for path in found.paths:
        name = str(files.shareable(str(top)) / path.relative_to(top))  # an index gets shared: name no folder above
        kind = converting.format_of(path)
        try:
            if kind in tables.SUFFIXES or (templates and not in_folder):
                for row in _table(path, name, templates or _USUAL, args.encoding, found.report):
                    rows.append(_with_file(row, name) if in_folder else row)
            elif in_folder or length or kind in converting.CONVERTED:
                text = converting.visible_text(path, args.encoding, found.report)
                rows += _document(text, name, kind, length or passages.LENGTH)
            else:
                note(f"each line of {path.name} is a row. For passages, pass --passage-length {passages.LENGTH}")
                rows += _lines(path, name, args.encoding)
        except (tables.NoSuchColumns, converting.NoText) as error:
            if not in_folder:
                raise
            why = "without text that can be read" if isinstance(error, converting.NoText) else "without the columns"
            found.report.skip(path, why, lost=True, detail=str(error))
    found.check_and_print()
    found.print_read()
    if in_folder:
        rows = [row._replace(number=number) for number, row in enumerate(rows)]
    return _usable(rows, top, args.allow_skips)


def queries(name: str, args: Reading) -> list[str]:
    """The lines or the rows of --queries."""
    path = files.local(name, Path(args.data))
    if path.is_dir():
        raise UserError(f"{name} is a folder: name one file")
    files.find([name], Path(args.data))  # which refuses a file that is no text
    if args.templates() or files.suffix(path) in tables.SUFFIXES:
        templates = args.templates() or ["{text}", "{question}"]
        rows = _table(path, path.name, templates, args.encoding, None, need_answers=False)
    else:
        rows = _lines(path, path.name, args.encoding)
    return [row.text for row in _usable(list(rows), path, args.allow_skips)]


def _usable(rows: list[Row], path: Path, allow_skips: bool) -> list[Row]:
    """The rows with a text. A row with nothing in the chosen columns is lost, and so is a question with no answer."""
    lost = [row.place for row in rows if not row.text]
    if len(lost) == len(rows):
        raise UserError(f"{path.name} has no row with any text to embed, or none with an answer")
    if lost:
        what = f"{len(lost):,} of {len(rows):,} rows have no text, or no answer (the first is {lost[0]})"
        check_lost(len(lost), len(rows), what, "Fill them in or name other --columns", allow_skips)
        note(f"{what}: they are skipped")
    return [row for row in rows if row.text]


def _with_file(row: Row, name: str) -> Row:
    if "file" in row.fields:  # the table has a column of that name
        row.fields["_file"] = row.fields.pop("file")
    return row._replace(fields={"file": name} | row.fields)


def _document(text: str, name: str, kind: str, length: int) -> Iterator[Row]:
    for number, passage in enumerate(passages.split(text, length)):
        fields = {"file": name, "line": passage.line, "text": passage.text}
        place = f"{name}, line {passage.line}"
        if kind in converting.CONVERTED and kind != ".md":  # the reader of a PDF or a notebook sees no lines
            del fields["line"]
            place = f"{name}, passage {number + 1}"
        yield Row(number, fields, passage.embedded, place, passage.section)


def _lines(path: Path, name: str, encoding: str | None) -> Iterator[Row]:
    with files.open_text(path, encoding) as file:
        for number, line in enumerate(file):
            if text := cell(line):
                yield Row(number, {"text": text}, text, f"{name}, line {number + 1}")


def _table(
    path: Path,
    name: str,
    templates: list[str],
    encoding: str | None,
    report: SkipReport | None,
    need_answers: bool = True,
) -> Iterator[Row]:
    """A table's rows, made into text by the first of the templates whose columns it has."""

    def template_for(keys: Collection[str]) -> str:
        return next((one for one in templates if _columns(one).issubset(keys)), "")

    wanted = f"the columns of {' or '.join(templates[:2])}: {_ADVICE}"
    any_wanted = _columns("".join(templates))
    rows, seen = [], {}
    for place, value in tables.rows(path, lambda keys: bool(template_for(keys)), wanted, encoding, report):
        for fields in _unnest(value, any_wanted, place):
            rows.append((place.replace(str(path), name, 1), fields))
            seen.update(fields)
    template = template_for(seen)
    if seen and not template:
        raise tables.NoSuchColumns(f"{path} has the columns {', '.join(seen)[:200]}, and not {wanted}")

    pair = _question_and_answer(seen)
    for number, (place, fields) in enumerate(rows):
        text = _filled(template, fields)
        if need_answers and pair and not cell(fields.get(pair[1])):
            text = ""
        if cell(fields):
            yield Row(number, fields, text, place)


def _columns(template: str) -> set[str]:
    return set(map(tables.key, _FIELD.findall(template)))


def _filled(template: str, fields: dict[str, Any]) -> str:
    """A row's text, which is empty if all its cells are."""
    cells = {key: cell(fields.get(key)) for key in _columns(template)}
    text = _FIELD.sub(lambda found: cells[tables.key(found[1])], template)
    return text.strip() if any(cells.values()) else ""


def _unnest(value: Any, wanted: set[str], place: str) -> Iterator[dict[str, Any]]:
    """The rows inside a wrapper such as {"data": [...]}, however deep.

    A row with no wanted column comes out too, so that it is counted as lost.
    """
    if isinstance(value, str):
        value = {"text": value}
    if not isinstance(value, dict):
        raise tables.NoSuchColumns(f"{place}: a row must be an object or a text, not {str(value)[:40]!r}")
    row = tables.lower(value)
    inner = []
    for content in row.values():
        if isinstance(content, list):
            inner += [item for item in content if isinstance(item, dict)]
    if wanted & row.keys() or not inner:
        yield row
        return
    for item in inner:
        yield from _unnest(item, wanted, place)


def cell(value: Any) -> str:
    """Any value as text."""
    if isinstance(value, dict):
        value = [f"{name}: {text}" for name, inner in value.items() if (text := cell(inner))]
    if isinstance(value, list):
        return ", ".join(filter(None, map(cell, value)))
    if value is None or value != value:  # pandas writes an empty cell as NaN
        return ""
    return files.clean(str(value)).strip()
