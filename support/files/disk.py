"""Writing a file so that it is either whole or absent, holding a folder, and recognising a file later."""

import hashlib
import json
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import filelock

from support import UserError
from support.cli.console import note

_PATIENCE = 5.0  # seconds


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename. A kill or a full disk leaves the old file, never half of the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(6)}.flatgpt-partial")  # each writer has its own
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def check_replaceable(path: Path) -> None:
    """Find out before the long work whether another program keeps the file open."""
    if sys.platform == "win32" and path.exists():
        _replace(path, path)


def _replace(new: Path, path: Path) -> None:
    """Windows cannot rename a file that is open, nor replace one. A reader or a virus scanner is soon done with it."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return os.replace(new, path)
        except PermissionError:
            if sys.platform != "win32":
                raise
            if time.monotonic() > deadline:
                why = "it is read-only, or open in another run or program. Close that, or write somewhere else"
                raise UserError(f"{path} cannot be replaced: {why}") from None
            time.sleep(0.05)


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


def digest(path: Path) -> str:
    """A fingerprint of the content. Sizes and dates can stay the same when a file changes."""
    sha = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            sha.update(block)
    return sha.hexdigest()[:32]


def digest_of(value: object, digits: int = 32) -> str:
    """The same for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:digits]


def is_ours(path: Path) -> bool:
    """Every tokenizer, token file and log that the scripts write starts with its format's name and version."""
    with path.open("rb") as file:
        return bool(re.match(rb'(\xef\xbb\xbf)?\{\s*"flatgpt_', file.read(40)))
