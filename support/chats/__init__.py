"""Rows to conversations, whatever layout they come in.

python -m support.chats FILE     # print what sft.py would learn from, as JSON Lines
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from support import UserError, files
from support.chats import layouts, messages
from support.chats.row_report import RowReport
from support.cli import arguments
from support.cli.console import note, progress, show
from support.files import tables
from tokenizer import Chat

_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>|</s>|<eos>|<end_of_turn>|\[/INST\]")
_HELD_OUT = re.compile(r"(test|val|valid|validation|dev)([.-]|$)", re.IGNORECASE)
_SHOWN = 300  # characters of each turn in the example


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
    answer's, and `system` is the text for chats that bring none. What was used and left out goes to standard error.
    """
    if split == "validation":
        return []
    chats: list[Chat] = []
    report, named = RowReport(), _two_columns(columns)
    for row in _rows(path, encoding, Path(data), named, report):
        with report.row():
            chat = layouts.conversation(row, named, report)
            if system and not any(turn["role"] == "system" for turn in chat):
                chat.insert(0, {"role": "system", "content": files.clean(system)})
            if any(_SPECIAL_TOKEN.search(turn["content"]) for turn in chat):
                report.warn("a chat with a special token such as <|im_end|> in its text, which is read as letters")
            chats.append(chat)
    report.print(f"{path}: {len(chats):,} chat{'s' * (len(chats) != 1)}")
    if not chats:
        raise UserError(f"{path} holds no conversation with a reply to learn")
    return chats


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
    if split == "validation":
        return []
    pairs: list[tuple[Chat, Chat]] = []
    report = RowReport()
    for row in _rows(path, encoding, Path(data), None, report):
        with report.row():
            pairs.append(layouts.preference(row, report))
    report.print(f"{path}: {len(pairs):,} pair{'s' * (len(pairs) != 1)}")
    if not pairs:
        raise UserError(f"{path} holds no preferences: a row needs a prompt, and a chosen and a rejected reply")
    return pairs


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


def _two_columns(columns: Sequence[str] | None) -> layouts.Columns:
    if not columns:
        return None
    names = [tables.key(name) for name in columns]
    if len(names) != 2 or names[0] == names[1]:
        raise UserError("--columns takes two different names: the question's column, then the answer's")
    return names[0], names[1]


def _rows(
    path: str | Path, encoding: str | None, data: Path, columns: layouts.Columns, report: RowReport
) -> Iterator[dict[str, Any]]:
    """Every row that has a layout. A folder may hold other files too: they are skipped, unless that is all."""
    unfit: list[tuple[Path, str]] = []
    with progress(unit=" rows") as bar:
        count = 0
        for file, in_folder in files.find([str(path)], data):
            report.place = str(file)
            if in_folder and files.suffix(file) not in tables.SUFFIXES:
                report.skip("a file that is not a table")
                continue
            if in_folder and any(_HELD_OUT.match(name) for name in (file.name, file.parent.name)):
                report.warn("a file named as a test or validation split, which is read like the others")
            before = count
            try:
                for row in _file_rows(file, encoding, columns, report):
                    count += 1
                    bar.update()
                    yield row
            except tables.NoSuchColumns as error:
                message = f"{error}.\n{layouts.advice(error.names)}"
                if not in_folder or count > before:
                    raise UserError(message) from None
                unfit.append((file, message))
    if unfit and not count:
        raise UserError(unfit[0][1])
    for file, _ in unfit:
        report.place = str(file)
        report.skip("a file in no known layout: give its own path to see why")


def _file_rows(
    file: Path, encoding: str | None, columns: layouts.Columns, report: RowReport
) -> Iterator[dict[str, Any]]:
    wanted = " and ".join(columns) if columns else layouts.WANTED
    for place, outer in tables.rows(file, lambda keys: layouts.fits(keys, columns), wanted, encoding):
        report.place = place
        try:
            yield from layouts.unnest(outer, columns)
        except tables.NoSuchColumns as error:
            raise tables.NoSuchColumns(f"{place}: {error}", error.names) from None


def _example(chat: Chat) -> str:
    lines = ["the first chat, with what is learned in [brackets]:"]
    for turn in chat:
        text = turn["content"][:_SHOWN] + " ..." * (len(turn["content"]) > _SHOWN)
        text = f"[{text}]" if messages.is_learned(turn) else text
        lines.append(f"  {turn['role']}: " + text.replace("\n", "\n    "))
    return "\n".join(lines)


def main() -> None:
    parser = arguments.Parser(__doc__)
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE")
    add("--columns", nargs=2, metavar=("QUESTION", "ANSWER"), help="the two columns or keys to learn from")
    add("--system", metavar="TEXT", help="the system text of the chats that have none")
    add("--encoding", type=arguments.encoding, help="of files that are not Unicode, such as cp1252")
    args = parser.parse_args()
    for name in args.files:
        chats = read(name, args.encoding, columns=args.columns, system=args.system)
        note(_example(chats[0]))
        for chat in chats:
            line = json.dumps({"messages": chat}, ensure_ascii=sys.stdout.encoding.lower() != "utf-8")
            show(re.sub("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda found: f"\\u{ord(found[0]):04x}", line))
