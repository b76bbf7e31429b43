"""PDF, DOCX and EPUB files to plain text, each by an optional library."""

from __future__ import annotations

import logging
from pathlib import Path

from support import UserError
from support.cli.console import need

LIBRARIES = {  # for each ending, the module to import and the package to install
    ".pdf": ("pypdf", "pypdf"),
    ".docx": ("pypandoc", "pypandoc-binary"),
    ".epub": ("pypandoc", "pypandoc-binary"),
}


class NoText(UserError):
    """The library found no text in the file."""


def text(path: Path, kind: str) -> str:
    library = need(*LIBRARIES[kind])
    logging.getLogger(library.__name__).setLevel(logging.ERROR)  # they warn of every flaw that they work around
    try:
        if kind == ".pdf":
            found = "\n".join(page.extract_text() for page in library.PdfReader(path).pages)
        else:
            found = library.convert_text(path.read_bytes(), "plain", kind[1:], ["--wrap=none"], encoding="utf-8")
    except Exception as error:  # a parser can fail in any way on a damaged file
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:150]
        raise NoText(f"{path} cannot be read as {kind[1:].upper()} ({cause}): export it as plain text") from None
    if not found.strip():
        raise NoText(f"{path} holds no text: if it is a scan, run it through OCR first")
    return found
