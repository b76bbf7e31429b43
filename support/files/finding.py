"""Files, folders and URLs to the files that can be read, with a report of the rest."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from support import UserError
from support.cli.console import progress
from support.files import decoding
from support.files.disk import is_ours
from support.files.download import download
from support.files.skip_report import SkipReport

_BINARY_TABLES = (".parquet", ".arrow", ".xlsx")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_HIDDEN_ON_WINDOWS = ("desktop.ini", "thumbs.db")
_ARCHIVES = (".zip", ".tar", ".tgz", ".txz", ".tbz2", ".7z", ".rar")
_AN_ARCHIVE = "an archive: unpack it first"
_WITHOUT_TEXT = (  # pictures, sound, film, fonts, compiled code and weights: skipping these loses nothing
    ".png .jpg .jpeg .gif .webp .bmp .tif .tiff .ico .heic .avif .psd .mp3 .wav .flac .ogg .m4a .mp4 .mov .mkv .avi "
    ".webm .ttf .otf .woff .woff2 .eot .pyc .so .o .a .dll .dylib .exe .class .jar .wasm .pt .safetensors .gguf"
).split()


class Source(NamedTuple):
    path: Path
    in_folder: bool  # found by walking a folder, rather than named by the user


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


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
    names: Sequence[str], data: Path, avoid: Sequence[Path], report: SkipReport, also: Collection[str] = ()
) -> list[Source]:
    """Each file once, in a fixed order. `also` has the endings of further binary formats that the caller reads."""
    found: dict[Path, Source] = {}
    avoided = {folder.resolve(): "under --out" for folder in avoid}
    avoided[(data / "downloads").resolve()] = "among the downloads"
    chats = (data / "chats.jsonl").resolve()
    for name in names:
        top = local(name, data)
        in_folder = top.is_dir()
        paths = _walk(top, avoided, set(), report) if in_folder else [top]
        for path in progress(iterable=paths, desc="finding files", unit=" files", delay=1):
            real, unreadable = path.resolve(), _why_unreadable(path, also)
            if unreadable and not in_folder:
                raise UserError(f"{name} is {unreadable}")
            if in_folder and (is_ours(path) or real == chats):
                report.skip(path, "written by flatgpt")
            elif unreadable and path.suffix.lower() in _WITHOUT_TEXT:
                report.skip(path, "binary")
            elif unreadable:
                why = "packed" if unreadable == _AN_ARCHIVE else "of an unknown format"
                report.skip(path, why, lost=True, detail=f"{path.name} is {unreadable}")
            elif in_folder and _is_metadata(path):
                report.skip(path, "with a data set's metadata")
            else:
                if real in found:
                    report.count("files that are named more than once, and are read only once", path)
                if real not in found or not in_folder:
                    found[real] = Source(path, in_folder)
    return list(found.values())


def _walk(folder: Path, avoided: dict[Path, str], visited: set[Path], report: SkipReport) -> Iterator[Path]:
    visited.add(folder.resolve())  # a link may lead in a circle
    for path in sorted(folder.iterdir(), key=lambda path: path.name):  # on Windows, paths would sort without case
        if path.name.startswith((".", "~$")) or path.name.lower() in _HIDDEN_ON_WINDOWS:  # ~$ is Office's lock
            report.skip(path, "hidden")
        elif not os.access(path, os.R_OK) or not (path.is_dir() or path.is_file()):
            report.skip(path, "unreadable", lost=True)
        elif path.is_file():
            yield path
        elif why := avoided.get(path.resolve()):
            for inner in filter(Path.is_file, path.rglob("*")):
                report.skip(inner, why)
        elif path.resolve() not in visited:
            yield from _walk(path, avoided, visited, report)


def _is_metadata(path: Path) -> bool:
    """What the datasets library saves beside the rows."""
    return path.name in _METADATA or (path.name == "state.json" and path.with_name("dataset_info.json").exists())


def _why_unreadable(path: Path, also: Collection[str]) -> str | None:
    """What the file is and what to do about it, unless it is text or a known binary format."""
    kind = decoding.suffix(path)
    if kind in _ARCHIVES:
        return _AN_ARCHIVE
    start = decoding.head(path)
    if start.startswith("version https://git-lfs.github.com/spec/") and "oid sha256:" in start:
        raise UserError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder")
    if kind in _BINARY_TABLES or kind in also:
        return None
    controls = len(re.findall("[\0-\x08\x0e-\x19]", start))  # one stray NUL does not make a text binary
    if kind == ".pdf" or start.startswith("PK\x03\x04") or controls > 1 + len(start) // 100:
        return "not a text file: save or export it as UTF-8 text, CSV or JSON Lines"
    return None
