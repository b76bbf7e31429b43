"""Files, folders and URLs to the files that can be read, with a report of the rest."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from support import UserError
from support.cli.arguments import is_url
from support.cli.console import note, progress
from support.files import decoding, left_out
from support.files.download import download
from support.files.skip_report import SkipReport, listing

_BINARY_TABLES = (".parquet", ".arrow", ".xlsx")
TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *_BINARY_TABLES)
_SPLIT = re.compile(r"(?i)(?<![a-z])((?P<train>train(ing)?)|(?P<test>test(ing)?)|val(id|idation)?|dev|eval)(?![a-z])")
_HIDDEN_ON_WINDOWS = ("desktop.ini", "thumbs.db")
_ARCHIVES = (".zip", ".tar", ".tgz", ".txz", ".tbz2", ".7z", ".rar")
_WITHOUT_TEXT = (  # pictures, sound, film, fonts, compiled code and weights: skipping these loses nothing
    ".png .jpg .jpeg .gif .webp .bmp .tif .tiff .ico .heic .avif .psd .mp3 .wav .flac .ogg .m4a .mp4 .mov .mkv .avi "
    ".webm .ttf .otf .woff .woff2 .eot .pyc .so .o .a .dll .dylib .exe .class .jar .wasm .pt .safetensors .gguf"
).split()


class Source(NamedTuple):
    path: Path
    in_folder: bool  # found by walking a folder, rather than named by the user
    split: str | None = None  # "train", "validation" or "test", if that folder is a published data set
    digest: str = ""  # of the content, for those who have asked


@dataclass
class Found:
    """The files behind some names, and the report of what is left out of them."""

    sources: list[Source]
    allow_skips: bool = False
    report: SkipReport = field(default_factory=SkipReport)

    def leave_out(self, why: Callable[[Source], str | None], lost: bool = False) -> None:
        """Skip each file for which `why` gives a reason."""
        reasons = {source: why(source) for source in self.sources}
        self.sources = [source for source, reason in reasons.items() if not reason]
        for source, reason in reasons.items():
            if reason:
                self.report.skip(source.path, reason, lost)

    def keep_split(self, wanted: str) -> None:
        why = "of the {} split (name one to have it read)"
        self.leave_out(lambda source: None if source.split in (None, wanted) else why.format(source.split))

    def check_and_print(self) -> None:
        """Say what was left out, and stop if too much of it was lost."""
        self.report.print_new()
        self.report.check((source.path for source in self.sources), self.allow_skips)

    def print_read(self) -> None:
        skipped = set().union(*self.report.skipped.values())
        if len(read := [source.path for source in self.sources if source.path not in skipped]) > 1:
            note(f"read {len(read):,} files: {listing(read)}")


def local(name: str, data: Path) -> Path:
    """The path behind a name. A URL is downloaded into the data folder, once."""
    if is_url(name):
        return download(name, data / "downloads")
    path = Path(os.path.expanduser(name))
    if not path.exists():
        raise UserError(f"{name} does not exist: check the path")
    if not (path.is_file() or path.is_dir()):
        raise UserError(f"{name} is a pipe or a device, and is needed more than once: save it to a file")
    return path


def search(
    names: Sequence[str], data: Path, avoid: Sequence[Path] = (), allow_skips: bool = False, also: Collection[str] = ()
) -> Found:
    """Each file once, in a fixed order. `also` has the endings of further binary formats that the caller reads."""
    found: dict[Path, Source] = {}
    report, avoided = SkipReport(), {folder.resolve(): "under --out" for folder in avoid}
    avoided[(data / "downloads").resolve()] = "among the downloads"
    chats = (data / "chats.jsonl").resolve()
    for name in names:
        top = local(name, data)
        in_folder = top.is_dir()
        paths = _walk(top, avoided, set(), report) if in_folder else [top]
        for path in progress(iterable=paths, desc="finding files", unit=" files", delay=1):
            real, unreadable = path.resolve(), _why_unreadable(path, also)
            if unreadable and not in_folder:
                raise UserError(f"{path if is_url(name) else name} is {unreadable}")
            if in_folder and (why := "written by flatgpt" if real == chats else left_out.why(path)):
                report.skip(path, why)
            elif unreadable and path.suffix.lower() in _WITHOUT_TEXT:
                report.skip(path, "binary")
            elif unreadable:
                report.skip(path, "that cannot be read", lost=True, detail=f"{path.name} is {unreadable}")
            elif not in_folder:
                found[real] = Source(path, False)
            elif real not in found:
                found[real] = Source(path, True, published_split(path, top))
    return Found(list(found.values()), allow_skips, report)


def _walk(folder: Path, avoided: dict[Path, str], visited: set[Path], report: SkipReport) -> Iterator[Path]:
    visited.add(folder.resolve())  # a link may lead in a circle
    for path in sorted(folder.iterdir(), key=lambda path: path.name):  # on Windows, paths would sort without case
        if path.name.startswith((".", "~$")) or path.name.lower() in _HIDDEN_ON_WINDOWS:  # ~$ is Office's lock
            report.skip(path, "hidden")
        elif not os.access(path, os.R_OK) or not (path.is_dir() or path.is_file()):
            report.skip(path, "unreadable", lost=True)
        elif path.is_file():
            yield path
        elif why := avoided.get(path.resolve()) or left_out.why_folder(path):
            for inner in filter(Path.is_file, path.rglob("*")):
                report.skip(inner, why)
        elif path.resolve() not in visited:
            yield from _walk(path, avoided, visited, report)


def published_split(path: Path, folder: Path) -> str | None:
    """Which split of a data set a file is, by the part of its path below the `folder` that the user named.

    test.jsonl and validation.csv always are one. test-0001.parquet, wiki.valid.txt and dev/a.txt are one only if the
    same name is there both for training and for scoring. So test_cases.json and a folder of notes called dev are not.
    """
    if (kind := decoding.suffix(path)) not in (*TABLES, ".txt", ".raw", ".tokens"):
        return None
    for part in reversed(path.relative_to(folder).parts):
        word, path = _SPLIT.search(part), path.parent
        if not word:
            continue
        is_plain = kind in TABLES and re.fullmatch(r"(?i)(train|test|val|valid|validation)\..*", part)
        twins = [name for name in os.listdir(path) if _without_split(name) == _without_split(part)]
        if is_plain or len({bool(found["train"]) for found in map(_SPLIT.search, twins) if found}) == 2:
            return "train" if word["train"] else "test" if word["test"] else "validation"
    return None


def _without_split(name: str) -> str:
    """What the names of a data set's files have in common: all but the split, and a shard's number and hash."""
    return re.sub(r"\*[-_]?\d[\w-]*", "*", _SPLIT.sub("*", name.lower()))


def _why_unreadable(path: Path, also: Collection[str]) -> str | None:
    """What the file is and what to do about it, unless it is text or a known binary format."""
    kind = decoding.suffix(path)
    if kind in _ARCHIVES:
        return "an archive: unpack it first"
    start = decoding.head(path)
    if start.startswith("version https://git-lfs.github.com/spec/") and "oid sha256:" in start:
        raise UserError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder")
    if kind in _BINARY_TABLES or kind in also:
        return None
    controls = len(re.findall("[\0-\x08\x0e-\x19]", start))  # one stray NUL does not make a text binary
    if kind == ".pdf" or start.startswith("PK\x03\x04") or controls > 1 + len(start) // 100:
        return "not a text file: save or export it as UTF-8 text, CSV or JSON Lines"
    return None
