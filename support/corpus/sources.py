"""The files that a corpus is made from: gathering them, recording them, and finding them again."""

from __future__ import annotations

import contextlib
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
from support.files.finding import is_url, search
from support.files.skip_report import Account

_LISTED = 100  # a record goes into every checkpoint, so beyond this many files it keeps only their joint digest
_LIBRARIES = converting.LIBRARIES | {".xlsx": ("openpyxl", "openpyxl")}
_HELD_OUT_NAMES = {"test", "val", "valid", "validation", "dev", "eval"}
_REMEDY = "put it back, or find its tokens with --data"


@dataclass
class Text:
    """The files behind --text or --val-text, and the account of what is left out of them."""

    sources: list[files.Source]
    account: Account = field(default_factory=Account)
    accepted: bool = False  # a run has already begun on it

    def settle(self) -> None:
        """Tell what was left out, and stop if that is most of a new text."""
        self.account.tell()
        if not self.accepted:
            self.account.check(source.path for source in self.sources)


def find(names: Sequence[str], data: Path, avoid: Sequence[Path] = ()) -> Text:
    """One PDF in a folder of notes should not demand a library, so without one it is skipped like any other file."""
    text = Text([])
    for source in search(names, data, avoid, text.account, also=converting.LIBRARIES):
        library = _LIBRARIES.get(files.suffix(source.path))
        if library and source.in_folder and not importlib.util.find_spec(library[0]):
            text.account.skip(source.path, f"for want of a library (pip install {library[1]})", lost=True)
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
                text.account.count("test or validation files among the training files (pass those as --val-text)", path)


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


def find_again(about: dict[str, Any], data: Path, out: Path) -> dict[str, Text]:
    """The very files that a corpus was made from, where they were or where they have moved with the project."""
    recipe = about["recipe"]
    names = (recipe["text"] or []) + (recipe["val_text"] or [])
    for url in filter(is_url, names):
        with contextlib.suppress(UserError):  # an earlier download may still be at hand
            files.local(url, data)
    if about["sources"]:
        return {
            part: Text([_same_file(path, inside, digest, data) for path, inside, digest in listed], accepted=True)
            for part, listed in about["sources"].items()
        }
    places = {name: [name] if is_url(name) else _places(name, data) for name in names}
    for attempt in range(max(map(len, places.values()), default=1) if all(places.values()) else 0):
        now = {name: found[min(attempt, len(found) - 1)] for name, found in places.items()}
        moved = {flag: [now[name] for name in recipe[flag] or []] for flag in ("text", "val_text")}
        with contextlib.suppress(UserError):
            texts = gather(moved, data, out)
            if record(texts)["digest"] == about["digest"]:
                return {part: Text(text.sources, accepted=True) for part, text in texts.items()}
    where = ", ".join(names) or "Python's standard library"
    raise UserError(f"the text in {where} has changed since this run began: {_REMEDY}")


def _same_file(path: str, in_folder: bool, digest: str, data: Path) -> files.Source:
    for place in map(Path, _places(path, data)):
        if place.is_file() and files.digest(place) == digest:
            return files.Source(place, in_folder)
    raise UserError(f"{path} has changed since this run began: {_REMEDY}")


def _places(name: str, data: Path) -> list[str]:
    """Where /old/project/notes may be now: there still, or as project/notes or notes, here or by the data folder."""
    parts, bases = Path(name).parts, (Path.cwd(), data.absolute().parent, data.absolute())
    guesses = [base.joinpath(*parts[start:]) for start in range(1, len(parts)) for base in bases]
    if not Path(name).exists() or Path(name, data.name).is_dir():  # it may be the project itself, from `--text .`
        guesses.append(Path.cwd())
    return [str(path) for path in dict.fromkeys([Path(name), *guesses]) if path.exists()]
