"""A report of what was left out of the user's files or read in a doubtful way, told in one line for each kind."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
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
        self._skipped: dict[str, dict[Path, int]] = defaultdict(dict)  # for each reason, the files and their sizes
        self._lost: set[str] = set()  # the reasons whose files may hold text that the user wanted
        self._pages: dict[Path, tuple[int, int]] = {}  # how many of a PDF's pages were lost, and of how many
        self.counts: Counter[str] = Counter()
        self._first: dict[str, object] = {}
        self._printed: set[str] = set()

    def skip(self, path: Path, why: str, lost: bool = False, detail: str = "") -> None:
        """Leave a file out. `why` follows a number, as in "3 hidden". The first file's `detail` is shown."""
        self._first.setdefault(why, f". {detail}" if detail else "")
        self._skipped[why][path] = path.stat().st_size if path.is_file() else 0
        if lost:
            self._lost.add(why)

    def lose_pages(self, path: Path, lost: int, pages: int) -> None:
        self._pages[path] = lost, pages
        self.count("PDF pages without text, which may be scanned or damaged (OCR may read them)", path, lost)

    def count(self, what: str, place: object, times: int = 1) -> None:
        """Count something that is worth a note, and keep the place where it first happened."""
        self.counts[what] += times
        self._first.setdefault(what, place)

    def print_new(self) -> None:
        """Print what has not been printed yet."""
        lines = [
            f"skipped {len(sizes):,} {why}: {_listing(sizes)}{self._first[why]}" for why, sizes in self._skipped.items()
        ]
        lines += [f"{what}: {times:,} (the first: {self._first[what]})" for what, times in self.counts.items()]
        for line in lines:
            if line not in self._printed:
                note(line)
        self._printed.update(lines)

    def print_read(self, found: Iterable[Path]) -> None:
        """Say which files were read, unless there is only one."""
        skipped = {path for sizes in self._skipped.values() for path in sizes}
        sizes = {path: path.stat().st_size for path in found if path not in skipped}
        if len(sizes) > 1:
            note(f"read {len(sizes):,} files: {_listing(sizes)}")

    def check(self, found: Iterable[Path], allow_skips: bool = False) -> None:
        """Apply the rule for lost data to the files' bytes. A page counts as an even share of its file."""
        lost = {path: size for why in self._lost for path, size in self._skipped[why].items()}
        sizes = {path: path.stat().st_size for path in found} | lost if lost or self._pages else {}
        lost |= {path: sizes[path] * some // pages for path, (some, pages) in self._pages.items() if path in sizes}
        total = sum(sizes.values())
        what = f"{_size(sum(lost.values()))} of {_size(total)} cannot be read: {_listing(lost)}"
        if len(sizes) == 1 and self._pages:
            what = "{:,} of the {:,} pages of {} have no text".format(*next(iter(self._pages.values())), *sizes)
        remedy = "Make them readable as the notes above say, or name only the files and folders that you want"
        check_lost(sum(lost.values()), total, what, remedy, allow_skips)


def _listing(sizes: dict[Path, int]) -> str:
    """A few files by name, and more by their endings, the largest first."""
    groups: dict[str, list[Path]] = defaultdict(list)
    for path in sizes:
        groups[path.name if len(sizes) <= 4 else path.suffix.lower() or "without an ending"].append(path)
    totals = Counter({name: sum(sizes[path] for path in paths) for name, paths in groups.items()})
    parts = []
    for name, total in totals.most_common(6):
        label = f"{len(groups[name]):,} {name}" if len(groups[name]) > 1 else groups[name][0].name
        parts.append(f"{label} ({_size(total)})" if total else label)
    return ", ".join(parts) + (", and others" if len(groups) > 6 else "")


def _size(size: int) -> str:
    return f"{size} B" if size < 1000 else tqdm.format_sizeof(size, "B")
