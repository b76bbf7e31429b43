"""The one rule for chats, pairs and tasks: what is scored is never trained on, judged by its content."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

from support import UserError
from support.cli.console import note

_T = TypeVar("_T")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def is_held_out(content: object, share: float) -> bool:
    """Decided by the content itself, so copies stay on one side, and nothing changes sides when the file grows."""
    return int(digest(content)[:8], 16) / 16**8 < share


def split(
    items: list[_T],
    given: list[_T],
    share: float,
    for_resuming: dict[str, Any],
    what: str,
    content: Callable[[_T], object] = lambda item: item,
) -> tuple[list[_T], list[_T]]:
    """What to train on, and what to validate on: the `given` ones, and a `share` of the items.

    A resumed run may be given others. It trains on what it began with all the same, and those are then not scored.
    """
    keys = [digest(content(item)) for item in items]
    copies = set(for_resuming.setdefault("held_out", sorted({digest(content(item)) for item in given} & {*keys})))
    rest = [item for item, key in zip(items, keys, strict=True) if key not in copies]
    if not rest:
        raise UserError(f"all the {what} are among those to validate on, so none is left to train on: name others")
    if copies:
        note(f"{len(items) - len(rest):,} {what} are also among those to validate on, and so are not trained on")
    held = [is_held_out(content(item), share) for item in rest]
    if all(held) or len(rest) * share < 1:  # too few to spare any
        held = [False] * len(rest)
    train = [item for item, out in zip(rest, held, strict=True) if not out]
    trained = {digest(content(item)) for item in train} if given else set()
    val = [item for item in given if digest(content(item)) not in trained]
    return train, val + [item for item, out in zip(rest, held, strict=True) if out]
