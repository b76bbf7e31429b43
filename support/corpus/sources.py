"""The files that a corpus is made from: gathering them, recording them, and finding them again."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from support import UserError, demo, files
from support.cli.console import note, progress
from support.files import converting, tables
from support.files.finding import search
from support.files.skip_report import SkipReport

_LISTED = 100  # a record goes into every checkpoint, so beyond this many files it keeps only their joint digest
_LIBRARIES = converting.LIBRARIES | {".xlsx": ("openpyxl",)}
_HELD_OUT_NAMES = {"test", "val", "valid", "validation", "dev", "eval"}


@dataclass
class Text:
    """The files behind --text or --val-text, and the report of what is left out of them."""

    sources: list[files.Source]
    report: SkipReport = field(default_factory=SkipReport)
    allow_skips: bool = False

    def check_and_print(self) -> None:
        """Say what was left out, and stop if too much of it was lost."""
        self.report.print_new()
        self.report.check((source.path for source in self.sources), self.allow_skips)


def find(names: Sequence[str], data: Path, avoid: Sequence[Path] = ()) -> Text:
    """One PDF in a folder of notes should not demand a library, so without one it is skipped like any other file."""
    text = Text([])
    for source in search(names, data, avoid, text.report, also=converting.LIBRARIES):
        needed = _LIBRARIES.get(converting.format_of(source.path), ()) if source.in_folder else ()
        if missing := [converting.PACKAGES.get(name, name) for name in needed if not importlib.util.find_spec(name)]:
            text.report.skip(source.path, f"for want of a library (pip install {' '.join(missing)})", lost=True)
        else:
            text.sources.append(source)
    return text


def gather(recipe: dict[str, Any], data: Path, out: Path) -> dict[str, Text]:
    """The training text and the validation text that the flags name."""
    if recipe["text"]:
        train = find(recipe["text"], data, [out])
    else:
        note("no --text: learning from the source of Python's standard library")
        train = Text([files.Source(path, True) for path in demo.library_files()])
    val = find(recipe["val_text"] or [], data, [out])
    if val.sources:
        held_out = {source.path.resolve() for source in val.sources}  # it may lie in the training folder
        rest = [source for source in train.sources if source.path.resolve() not in held_out]
        if train.sources and not rest:
            note("--val-text is the training text itself, so the validation loss will flatter the model")
        train.sources = rest or train.sources
    count_held_out_splits(train)
    return {"train": train, "val": val}


def count_held_out_splits(text: Text) -> None:
    """A published data set has a test.jsonl beside its train.jsonl, or a test/ beside its train/."""
    words = {
        path: {path.parent.name.lower(), *re.findall("[a-z]+", path.name.lower())}
        for path, _ in text.sources
        if {".txt", *tables.SUFFIXES}.intersection(path.suffixes)
    }
    if any("train" in found for found in words.values()):
        for path, found in words.items():
            if found & _HELD_OUT_NAMES and "train" not in found:
                text.report.count("test or validation files among the training files (pass those as --val-text)", path)


def record(texts: dict[str, Text]) -> dict[str, Any]:
    """What corpus.json keeps of the files."""
    listed = {
        part: [
            [str(path.absolute()), in_folder, files.digest(path)]
            for path, in_folder in progress(iterable=text.sources, desc="hashing", unit=" files", delay=1)
        ]
        for part, text in texts.items()
    }
    return summary(listed)


def summary(listed: dict[str, list[list[Any]]]) -> dict[str, Any]:
    """One digest of the files' names and content, wherever they lie, and the list itself if it is short."""
    placeless = [[[Path(path).name, *rest] for path, *rest in listed[part]] for part in ("train", "val")]
    digest = hashlib.sha256(json.dumps(placeless).encode()).hexdigest()[:32]
    return {"digest": digest, "sources": listed if sum(map(len, placeless)) <= _LISTED else None}


def find_again(about: dict[str, Any], names: dict[str, Any], data: Path, out: Path) -> dict[str, Text]:
    """The very files that a corpus was made from: where they were, or else behind the flags in `names`."""
    listed = about["sources"] or {}
    entries = [(Path(path), digest) for part in listed.values() for path, _, digest in part]
    at_hand = {digest: path for path, digest in entries if path.is_file() and files.digest(path) == digest}
    if not listed or any(digest not in at_hand for _, digest in entries):
        texts = gather(names, data, out)
        if record(texts)["digest"] == about["digest"]:
            return {part: Text(text.sources, allow_skips=True) for part, text in texts.items()}
        at_hand |= {files.digest(path): path for text in texts.values() for path, _ in text.sources}
        changed = [str(path) for path, digest in entries if digest not in at_hand]
        if changed or not listed:
            what = changed[0] if changed else ", ".join(names["text"] or ["Python's standard library"])
            raise UserError(f"{what} has changed since this run began: put it back, or find its tokens with --data")
    return {
        part: Text([files.Source(at_hand[digest], inside) for _, inside, digest in entries], allow_skips=True)
        for part, entries in listed.items()
    }
