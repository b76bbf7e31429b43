"""What the chat reader found, used, ignored and skipped, so that nothing is dropped unseen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from support import UserError
from support.cli.console import note
from support.files import tables

_LISTED = 12  # a longer list ends with the number of names that it leaves out


class Unusable(Exception):
    """A well-formed row with nothing to learn. It is skipped and counted, where a broken one stops the reading."""


class RowReport:
    def __init__(self) -> None:
        self.place = ""  # of the row that is being read
        self.layouts: Counter[str] = Counter()
        self._used: Counter[str] = Counter()
        self._ignored: Counter[str] = Counter()
        self._warnings: Counter[tuple[str, str]] = Counter()
        self._first: dict[tuple[str, str], str] = {}

    @contextmanager
    def row(self) -> Iterator[None]:
        """Around the reading of one row: an unusable one is counted, and a broken one is named by its place."""
        try:
            yield
        except Unusable as why:
            self.skip(str(why))
        except UserError as error:
            raise UserError(f"{self.place}: {error}") from None

    @contextmanager
    def fields(self, value: dict[Any, Any], prefix: str = "") -> Iterator[dict[str, Any]]:
        """A copy of a row or a turn. Pop each key that you use: what is left at the end was ignored."""
        left = tables.lower(value)
        filled = [name for name, inner in left.items() if not is_empty(inner)]
        yield left
        for name in filled:
            (self._ignored if name in left else self._used)[prefix + (name or "(unnamed)")] += 1

    def warn(self, what: str, verb: str = "found") -> None:
        self._warnings[verb, what] += 1
        self._first.setdefault((verb, what), self.place)

    def skip(self, why: str) -> None:
        self.warn(why, "skipped")

    def print(self, heading: str) -> None:
        lines = [heading]
        for title, counts in [("layout", self.layouts), ("keys used", self._used), ("keys ignored", self._ignored)]:
            if counts:
                lines.append(f"{title}: {_listed(counts)}")
        for (verb, what), count in self._warnings.items():
            lines.append(f"{verb} {count:,}: {what} (the first is {self._first[verb, what]})")
        note("\n  ".join(lines))


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value in ([], {})  # pandas writes an empty cell as NaN


def take(fields: dict[str, Any], *names: str) -> Any:
    """Pop the first of these keys that holds anything."""
    return next((fields.pop(name) for name in names if name in fields and not is_empty(fields[name])), None)


def _listed(counts: Counter[str]) -> str:
    listed = ", ".join(f"{name[:60]} ({count:,})" for name, count in counts.most_common(_LISTED))
    return listed + (f" and {len(counts) - _LISTED:,} more" if len(counts) > _LISTED else "")
