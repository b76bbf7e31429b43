"""A report of what was left out of the user's files or read in a doubtful way, told in one line for each kind."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from tqdm import tqdm

from support import UserError
from support.cli.console import note


def check_lost(lost: float, total: float, what: str, remedy: str, allowed: bool) -> None:
    """The one rule for data that a stage cannot use: it may lose a tenth, and more only with --allow-skips.

    `what` says what was lost and why, as in "9 of 10 pairs are too long".
    """
    if lost > total / 10 and not allowed:
        raise UserError(f"{what}, which is over a tenth.\n{remedy}, or pass --allow-skips to go on without them.")


class SkipReport:
    def __init__(self) -> None:
        self.skipped: dict[str, list[Path]] = defaultdict(list)  # for each reason, the files
        self.lost: dict[Path, float] = {}  # the share of each file that may be text which the user wanted
        self.counts: Counter[str] = Counter()
        self._first: dict[str, object] = {}
        self._printed: set[str] = set()

    def skip(self, path: Path, why: str, lost: bool = False, detail: str = "") -> None:
        """Leave a file out. `why` follows a number, as in "3 hidden". The first file's `detail` is shown."""
        self._first.setdefault(why, f". {detail}" if detail else "")
        self.skipped[why].append(path)
        if lost:
            self.lost[path] = 1

    def count(self, what: str, place: object, times: int = 1) -> None:
        """Count something that is worth a note, and keep the place where it first happened."""
        self.counts[what] += times
        self._first.setdefault(what, place)

    def print_new(self) -> None:
        """Print what has not been printed yet."""
        lines = [f"skipped {len(got):,} {why}: {listing(got)}{self._first[why]}" for why, got in self.skipped.items()]
        lines += [f"{what}: {times:,} (the first: {self._first[what]})" for what, times in self.counts.items()]
        for line in lines:
            if line not in self._printed:
                note(line)
        self._printed.update(lines)

    def check(self, found: Iterable[Path], allow_skips: bool) -> None:
        """Apply the rule for lost data to the files' bytes."""
        if self.lost:
            lost = int(sum(_size(path) * share for path, share in self.lost.items()))
            total = _size(*{*found, *self.lost})
            what = f"{lost / max(1, total):.0%} of {_bytes(total)} cannot be read: {listing(self.lost)}"
            remedy = "Make them readable as the notes above say, or name only the files and folders that you want"
            check_lost(lost, total, what, remedy, allow_skips)


def listing(paths: Collection[Path]) -> str:
    """A few files by name, and more by their endings, the largest first."""
    groups: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        groups[path.name if len(paths) <= 4 else path.suffix.lower() or "without an ending"].append(path)
    parts = []
    for name, total in Counter({name: _size(*group) for name, group in groups.items()}).most_common(6):
        label = f"{len(groups[name]):,} {name}" if len(groups[name]) > 1 else groups[name][0].name
        parts.append(f"{label} ({_bytes(total)})" if total else label)
    return ", ".join(parts) + (", and others" if len(groups) > 6 else "")


def _size(*paths: Path) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _bytes(size: int) -> str:
    return f"{size} B" if size < 1000 else tqdm.format_sizeof(size, "B")
