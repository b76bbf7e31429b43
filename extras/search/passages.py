"""A document to passages. One vector stands for a passage, so it should be about one thing: a paragraph is best."""

from __future__ import annotations

import re
from collections.abc import Iterator

LENGTH = 800  # characters. In English they make about 200 tokens, which a small embedding model reads whole

_TEXT = re.compile(r"\S")
_BEFORE_HEADING = re.compile(r"^(?!#)[ \t]*\S.*\n\s*(?=^#{1,6} )", re.MULTILINE)  # Markdown's, after other text
_PARAGRAPH_END = re.compile(r"\n[ \t]*\n")
_WORSE_ENDS = [
    re.compile(r"""[.?!]["'”’)]*\s|[。？！]"""),
    re.compile(r"\n"),
    re.compile(r"\s"),
]  # sentence, line, word


def split(text: str, length: int = LENGTH) -> Iterator[tuple[int, str]]:
    """Each passage, of `length` characters at most, after the number of the line on which it starts."""
    start, end, line = 0, 0, 1
    while found := _TEXT.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        end = start + _first_end(text[start : start + length + 1], length)
        yield line, text[start:end].rstrip()


def _first_end(text: str, length: int) -> int:
    """A short paragraph, such as a title or a question, joins the next. A long one is cut as late as it can be."""
    ends = [_BEFORE_HEADING.search(text), _PARAGRAPH_END.search(text, length // 4)]
    if any(ends):
        return min(found.end() for found in ends if found)
    if len(text) <= length:
        return len(text)
    for pattern in _WORSE_ENDS:
        if places := [found.end() for found in pattern.finditer(text, length // 2, length)]:
            return places[-1]
    return length
