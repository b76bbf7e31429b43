"""The files that a corpus is made from: gathering them, recording them, and finding them again."""

from __future__ import annotations

import hashlib
import importlib.util
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from support import UserError, demo, files
from support.cli.console import note, progress
from support.files import converting
from support.files.finding import search
from support.files.skip_report import SkipReport

_LISTED = 100  # a record goes into every checkpoint, so beyond this many files it keeps only their joint digest
_LIBRARIES = converting.LIBRARIES | {".xlsx": ("openpyxl",)}


@dataclass
class Text:
    """The files behind --text or --val-text, and the report of what is left out of them."""

    sources: list[files.Source]
    report: SkipReport = field(default_factory=SkipReport)
    allow_skips: bool = False
    digests: dict[Path, str] = field(default_factory=dict)

    def check_and_print(self) -> None:
        """Say what was left out, and stop if too much of it was lost."""
        self.report.print_new()
        self.report.check((source.path for source in self.sources), self.allow_skips)


def find(names: Sequence[str], data: Path, avoid: Sequence[Path] = (), allow_skips: bool = False) -> Text:
    """One PDF in a folder of notes should not demand a library, so without one it is skipped like any other file."""
    text = Text([], allow_skips=allow_skips)
    for source in search(names, data, avoid, text.report, also=converting.LIBRARIES):
        needed = _LIBRARIES.get(converting.format_of(source.path), ()) if source.in_folder else ()
        if missing := [converting.PACKAGES.get(name, name) for name in needed if not importlib.util.find_spec(name)]:
            text.report.skip(source.path, f"for want of a library (pip install {' '.join(missing)})", lost=True)
        else:
            text.sources.append(source)
    return text


def gather(recipe: dict[str, Any], data: Path, out: Path, allow_skips: bool = False) -> dict[str, Text]:
    """The training text and the validation text that the flags name. No file is in both, nor a copy of one."""
    if recipe["text"]:
        train = find(recipe["text"], data, [out], allow_skips)
    else:
        note("no --text: learning from the source of Python's standard library")
        train = Text([files.Source(path, True) for path in demo.library_files()])
    val = find_held_out(recipe["val_text"] or [], data, [out], allow_skips)
    splits = _splits(train, recipe["text"] or [], data)
    if not recipe["val_text"] and "validation" in splits.values():
        val.sources = [source for source in train.sources if splits[source] == "validation"]
        note(f"scoring on the validation split: {', '.join(path.name for path, _ in val.sources)[:200]}")
        splits = {source: split for source, split in splits.items() if split != "validation"}
    _keep(train, splits, (None, "train"))
    seen: set[str] = set()
    for text in (val, train):
        for path, _ in progress(iterable=text.sources, desc="hashing", unit=" files", delay=1):
            digest = files.digest(path)
            if digest in seen and recipe["text"] and path.stat().st_size:
                text.report.skip(path, "whose content is held out, or is read already")
            else:
                text.digests[path] = digest
            seen.add(digest)
        text.sources = [source for source in text.sources if source.path in text.digests]
    return {"train": train, "val": val}


def find_held_out(names: Sequence[str], data: Path, avoid: Sequence[Path] = (), allow_skips: bool = False) -> Text:
    """A text to score. Of a data set's folder, that is its validation split, or else its test split."""
    text = find(names, data, avoid, allow_skips)
    splits = _splits(text, names, data)
    if wanted := next((split for split in ("validation", "test") if split in splits.values()), None):
        _keep(text, splits, (None, wanted))
    return text


def _splits(text: Text, names: Sequence[str], data: Path) -> dict[files.Source, str | None]:
    """Each file's published split. One that is named by itself has none."""
    splits: dict[files.Source, str | None] = dict.fromkeys(text.sources)
    for folder in filter(Path.is_dir, (files.local(name, data) for name in names)):
        inside = [source for source in text.sources if source.in_folder and source.path.is_relative_to(folder)]
        splits |= {source: files.published_split(source.path, folder) for source in inside}
    return splits


def _keep(text: Text, splits: dict[files.Source, str | None], wanted: Sequence[str | None]) -> None:
    text.sources = [source for source, split in splits.items() if split in wanted]
    for source, split in splits.items():
        if split not in wanted:
            text.report.skip(source.path, f"of the {split} split (name one to have it read)")


def record(texts: dict[str, Text]) -> dict[str, Any]:
    """What corpus.json keeps of the files."""
    listed = {
        part: [[str(path.absolute()), in_folder, text.digests[path]] for path, in_folder in text.sources]
        for part, text in texts.items()
    }
    return summary(listed)


def described(recipe: dict[str, Any]) -> str:
    return ", ".join(recipe["text"] or ["Python's standard library"])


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
        at_hand |= {digest: path for text in texts.values() for path, digest in text.digests.items()}
        changed = [str(path) for path, digest in entries if digest not in at_hand]
        if changed or not listed:
            what = changed[0] if changed else described(about["recipe"])
            raise UserError(f"{what} has changed since this run began: put it back, or find its tokens with --data")
    return {
        part: Text([files.Source(at_hand[digest], inside) for _, inside, digest in entries], allow_skips=True)
        for part, entries in listed.items()
    }
