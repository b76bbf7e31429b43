"""What a reader sees of a web page, Markdown, PDF, DOCX or EPUB file, as Markdown or plain text."""

from __future__ import annotations

import logging
import re
from pathlib import Path

from support import UserError
from support.cli.console import need
from support.files.decoding import clean, head, open_text, suffix
from support.files.skip_report import SkipReport

LIBRARIES = {  # for each format, the modules that it needs
    ".pdf": ("pypdf",),
    ".docx": ("pypandoc",),
    ".epub": ("pypandoc",),
    ".html": ("markdownify", "html5lib"),
}
PACKAGES = {"pypandoc": "pypandoc-binary"}  # where pip has another name

_HIDDEN_STYLE = r"(display\s*:\s*none|visibility\s*:\s*hidden)"
_UNSEEN_IN_MARKDOWN = re.compile(  # code comes first, because inside it everything is visible
    r"(?P<code>^[ \t>*-]*(?P<fence>`{3,}(?!.*`)|~{3,})(?s:.*?)(\n[ \t>]*(?P=fence)[`~]*[ \t]*$|\Z)"
    r"|(?P<ticks>`+)(.|\n(?!\n))+?(?P=ticks)|\\[<`])"
    r"|^ {0,3}<!--(?s:.*?)(-->|\Z)|<!--(?s:.*?)-->|^\[(//|comment)\]: .*"
    rf"|<(?P<tag>script|style|\w+(?=[^<>]*(\shidden[\s=>]|{_HIDDEN_STYLE})))\b(?s:.*?)</(?P=tag)>",
    re.MULTILINE | re.IGNORECASE,
)


class NoText(UserError):
    """The library found no text in the file."""


def format_of(path: Path) -> str:
    """A file's ending, with one spelling for web pages and one for Markdown."""
    kind = suffix(path)
    if kind in (".htm", ".xhtml") or (not kind and re.match(r"(?i)\s*<(!doctype html|html)", head(path))):
        return ".html"
    return ".md" if kind in (".markdown", ".mdx") else kind


def visible_text(path: Path, encoding: str | None, report: SkipReport) -> str:
    """Any file but a table, whole. Markdown and plain text keep their line numbers."""
    kind = format_of(path)
    if kind in (".pdf", ".docx", ".epub"):
        text = _converted(path, kind, report)
    else:
        with open_text(path, encoding) as file:
            text = file.read()
        text = _from_html(text, path, report) if kind == ".html" else text
    if kind in LIBRARIES and not text.strip():
        raise NoText(f"{path} holds no text: if it is a scan, run it through OCR first")

    def seen(found: re.Match[str]) -> str:
        if not found["code"]:
            report.count("comments, scripts and hidden passages that are left out", path)
        return found["code"] or "\n" * found[0].count("\n")

    return _UNSEEN_IN_MARKDOWN.sub(seen, text) if kind == ".md" else clean(text)


def _from_html(html: str, path: Path, report: SkipReport) -> str:
    markdownify, _ = map(need, LIBRARIES[".html"])
    page = need("bs4").BeautifulSoup(html, "html5lib")  # it closes tags as a browser does
    unseen = page.select("script, template, noscript, [hidden]")
    unseen += page.find_all(style=re.compile(_HIDDEN_STYLE, re.IGNORECASE))
    if unseen:
        report.count("comments, scripts and hidden passages that are left out", path, len(unseen))
    for element in [*unseen, *page.select("head, style")]:
        element.extract()
    plain = {"escape_asterisks": False, "escape_underscores": False, "strip": ["a", "img"]}
    converter = markdownify.MarkdownConverter(heading_style="atx", bullets="-", table_infer_header=True, **plain)
    return str(converter.convert_soup(page)).strip() + "\n"


def _converted(path: Path, kind: str, report: SkipReport) -> str:
    library, *_ = (need(module, PACKAGES.get(module, "")) for module in LIBRARIES[kind])
    logging.getLogger(library.__name__).setLevel(logging.ERROR)  # they warn of every flaw that they work around
    try:
        if kind == ".pdf":
            return "\n".join(page.extract_text() for page in library.PdfReader(path).pages)
        return str(library.convert_text(path.read_bytes(), "plain", kind[1:], ["--wrap=none"], encoding="utf-8"))
    except Exception as error:  # a parser can fail in any way on a damaged file
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:150]
        raise NoText(f"{path} cannot be read as {kind[1:].upper()} ({cause}): export it as plain text") from None
