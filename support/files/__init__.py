"""Any path or URL to clean text, and writing a file so that it is either whole or absent."""

import os
from collections.abc import Sequence
from pathlib import Path

from support.cli.arguments import is_url
from support.files.decoding import clean, open_text, suffix
from support.files.disk import digest, digest_of, is_ours, replacing
from support.files.download import without_secrets
from support.files.finding import Source, local, search

__all__ = ["Source", "clean", "digest", "digest_of", "is_ours", "local", "open_text", "replacing", "search", "suffix"]


def shareable(name: str, keep_path: bool = False) -> str:
    """A name for what others may see: a URL loses its query and password, and a path all that lies above this folder.

    `keep_path` is for messages, and for files from which a run must find its data again.
    """
    if is_url(name):
        return without_secrets(name)
    if keep_path or not (Path(name).is_absolute() or ".." in Path(name).parts):
        return name
    path = Path(os.path.abspath(name))
    is_inside = path.is_relative_to(Path.cwd()) and Path.cwd() not in Path.home().parents
    return str(path.relative_to(Path.cwd())) if is_inside else "~" if path == Path.home() else path.name


def find(names: Sequence[str], data: Path) -> list[Path]:
    """The files behind any mix of files, folders and URLs. Notes name the rest."""
    found = search(names, data)
    found.report.print_new()
    return [source.path for source in found.sources]
