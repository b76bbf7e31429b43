"""One process at a time in a folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from support.cli.console import note


@contextmanager
def lock(folder: Path, wait: bool) -> Iterator[None]:
    """Hold the folder until this process lets go or ends. If another holds it, wait or raise BlockingIOError."""
    folder.mkdir(parents=True, exist_ok=True)
    file = filelock.FileLock(folder / ".flatgpt.lock")
    try:
        held = file.acquire(timeout=0)
    except filelock.Timeout:
        if not wait:
            raise BlockingIOError(f"{folder} is in use") from None
        note(f"waiting for another run, which is using {folder}")
        held = file.acquire()
    with held:
        yield
