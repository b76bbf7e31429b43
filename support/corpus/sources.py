"""The files that a corpus is made from: gathering them, recording them, and finding them again."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support import UserError, demo, files
from support.cli.console import note, progress
from support.files import converting
from support.files.finding import Found
from support.files.skip_report import listing

_LISTED = 100  # a record goes into every checkpoint, so beyond this many files it keeps only their joint digest
_LIBRARIES = converting.LIBRARIES | {".xlsx": ("openpyxl",)}

Texts = dict[str, Found]  # the files of "train" and of "val"


def find(names: Sequence[str], data: Path, avoid: Sequence[Path] = (), allow_skips: bool = False) -> Found:
    found = files.search(names, data, avoid, allow_skips, also=converting.LIBRARIES)
    found.leave_out(_lacks_a_library, lost=True)
    return found


def _lacks_a_library(source: files.Source) -> str | None:
    """One PDF in a folder of notes should not demand a library, so without one it is skipped like any other file."""
    needed = _LIBRARIES.get(converting.format_of(source.path), ()) if source.in_folder else ()
    missing = [converting.PACKAGES.get(name, name) for name in needed if not importlib.util.find_spec(name)]
    return f"for want of a library (pip install {' '.join(missing)})" if missing else None


def find_held_out(names: Sequence[str], data: Path, avoid: Sequence[Path] = (), allow_skips: bool = False) -> Found:
    """A text to score. Of a data set's folder, that is its validation split, or else its test split."""
    found = find(names, data, avoid, allow_skips)
    if splits := {source.split for source in found.sources} & {"validation", "test"}:
        found.keep_split("validation" if "validation" in splits else "test")
    return found


def gather(recipe: dict[str, Any], data: Path, out: Path, allow_skips: bool = False) -> Texts:
    """The training text and the validation text that the flags name. No file is in both, nor a copy of one."""
    train = find(recipe["text"] or [], data, [out], allow_skips)
    val = find_held_out(recipe["val_text"] or [], data, [out], allow_skips)
    if not recipe["text"]:
        note("no --text: learning from the source of Python's standard library")
        train.sources = [files.Source(path, True) for path in demo.library_files()]
    if not recipe["val_text"] and (published := [source for source in train.sources if source.split == "validation"]):
        note(f"scoring on the validation split: {listing([source.path for source in published])}")
        train.sources, val.sources = [source for source in train.sources if source.split != "validation"], published
    train.keep_split("train")
    for text in (val, train):
        hashing = progress(iterable=text.sources, desc="hashing", unit=" files", delay=1)
        text.sources = [source._replace(digest=files.digest(source.path)) for source in hashing]
    if recipe["text"]:
        first = {source.digest: source for source in reversed(val.sources + train.sources)}
        copy = "whose content is held out, or is read already"
        for text in (val, train):
            text.leave_out(lambda one: None if one is first[one.digest] or not one.path.stat().st_size else copy)
    return {"train": train, "val": val}


def record(texts: Texts) -> dict[str, Any]:
    """What corpus.json keeps of the files."""
    listed = {
        part: [[str(path.absolute()), in_folder, digest] for path, in_folder, _, digest in text.sources]
        for part, text in texts.items()
    }
    return summary(listed)


def described(recipe: dict[str, Any]) -> str:
    return ", ".join(recipe["text"] or ["Python's standard library"])


def summary(listed: dict[str, list[list[Any]]]) -> dict[str, Any]:
    """One digest of the files' names and content, wherever they lie, and the list itself if it is short."""
    placeless = [[[Path(path).name, *rest] for path, *rest in listed[part]] for part in ("train", "val")]
    return {"digest": files.digest_of(placeless), "sources": listed if sum(map(len, placeless)) <= _LISTED else None}


def find_again(about: dict[str, Any], names: dict[str, Any], data: Path, out: Path) -> Texts:
    """The very files that a corpus was made from: where they were, or else behind the flags in `names`."""
    listed = about["sources"] or {}
    entries = [(Path(path), digest) for part in listed.values() for path, _, digest in part]
    at_hand = {digest: path for path, digest in entries if path.is_file() and files.digest(path) == digest}
    if not listed or any(digest not in at_hand for _, digest in entries):
        texts = gather(names, data, out)
        if record(texts)["digest"] == about["digest"]:
            return {part: Found(text.sources, allow_skips=True) for part, text in texts.items()}
        at_hand |= {source.digest: source.path for text in texts.values() for source in text.sources}
        changed = [str(path) for path, digest in entries if digest not in at_hand]
        if changed or not listed:
            what = changed[0] if changed else described(about["recipe"])
            raise UserError(f"{what} has changed since this run began: put it back, or find its tokens with --data")
    return {
        part: Found([files.Source(at_hand[digest], inside) for _, inside, digest in entries], allow_skips=True)
        for part, entries in listed.items()
    }
