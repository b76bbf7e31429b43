"""One process at a time in a folder."""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.cli.console import note


@contextmanager
def lock(folder: Path, wait: bool) -> Iterator[None]:
    """Hold the folder, which is made if need be. If another process holds it, wait or raise BlockingIOError.

    The lock ends with the process, however that ends, and leaves no file in the folder.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            _acquire(folder, stack, wait=False)
        except BlockingIOError:
            if not wait:
                raise
            note(f"waiting for another run, which is using {folder}")
            _acquire(folder, stack, wait=True)
        yield


def _acquire(folder: Path, stack: ExitStack, wait: bool) -> None:
    if sys.platform == "win32":  # Windows cannot lock a folder, so a file elsewhere stands for it
        import filelock  # comes with torch

        name = hashlib.sha256(os.fsencode(os.path.normcase(folder.resolve()))).hexdigest()[:32]
        stand_in = filelock.FileLock(Path(tempfile.gettempdir(), f"flatgpt-{name}.lock"))
        try:
            stack.enter_context(stand_in.acquire(timeout=-1 if wait else 0))
        except filelock.Timeout:
            raise BlockingIOError(f"{folder} is in use") from None
    else:
        import fcntl

        handle = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, handle)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:  # some network disks have no locks
            pass
