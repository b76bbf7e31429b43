"""Any path or URL to clean text, and writing a file so that it is either whole or absent.

These are the names that the scripts use. The work is done in the modules that they come from.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from support.files.decoding import clean, open_text, suffix
from support.files.disk import digest, is_ours, replacing
from support.files.finding import Source, is_url, local, search
from support.files.skip_report import SkipReport

__all__ = ["Source", "absolute", "clean", "digest", "find", "is_ours", "local", "open_text", "replacing", "suffix"]


def absolute(name: str) -> str:
    """A name that still means the same from another working directory."""
    return name if is_url(name) else os.path.abspath(os.path.expanduser(name))


def find(names: Sequence[str], data: Path, avoid: Sequence[Path] = ()) -> list[Source]:
    """The files behind any mix of files, folders and URLs: each once, in a fixed order. Notes name the rest."""
    report = SkipReport()
    found = search(names, data, avoid, report)
    report.print_new()
    return found
