"""A file's bytes to clean text: decompressed, decoded, and with one kind of line end."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from support import UserError
from support.cli.console import need

_COMPRESSED = re.compile(rb"(?P<gzip>\x1f\x8b)|(?P<xz>\xfd7zXZ\0)|(?P<bzip2>BZh\d1AY)|(?P<zstd>\(\xb5/\xfd|P\*M\x18)")
_SIGNATURES = {b"PAR1\x15": ".parquet", b"%PDF-": ".pdf"}  # a download often has no ending
_HEAD, _BLOCK = 4096, 1 << 20
MAX_RATIO, ALLOWANCE = 100, 16_000_000  # a file may unpack to this many times its size, and this many bytes more


def suffix(path: Path) -> str:
    """The ending that tells the format: ".csv" for a.csv, a.CSV.gz and a.csv.zst alike."""
    with path.open("rb") as file:
        signed = _SIGNATURES.get(file.read(5))
    return signed or Path(re.sub(r"\.(gz|xz|bz2|zstd?)$", "", path.name.lower())).suffix


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """The file as text: decompressed, decoded, without a byte order mark, and with "\\n" for every kind of line end.

    `encoding` is for the files that are not Unicode, so that one folder may hold both kinds.
    """
    with _open_bytes(path) as file:
        codec = _unicode_form(file.peek(_HEAD)[:_HEAD])
        if codec == "utf-8" and encoding and not _is_mostly_utf8(path):
            codec = encoding
        try:
            yield io.TextIOWrapper(file, encoding=codec)
        except UnicodeError:
            advice = "Name the file's encoding, as in --encoding cp1252 (Western), cp949 (Korean) or shift_jis"
            if _is_mostly_utf8(path):  # any --encoding would garble all the rest
                advice = "The rest of the file is UTF-8: fix or remove this line"
            place = f"{path}, line {_first_bad_line(path, codec)}"
            raise UserError(f"{place}: this is not {codec.removesuffix('-sig')} text. {advice}") from None


def head(path: Path, size: int = _HEAD) -> str:
    """The first few thousand characters, to tell what kind of file this is. Undecodable bytes become U+FFFD."""
    with _open_bytes(path) as file:
        start = file.read(size)
    return start.decode(_unicode_form(start), "replace")


def clean(text: str) -> str:
    """What `open_text` does, for text that was stored in a field. Half of an escaped emoji becomes U+FFFD."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text.replace("\r\n", "\n").replace("\r", "\n"))


def check_zip(path: Path) -> None:
    """DOCX, EPUB and Excel files are zip archives, which say how large they will be."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        _check_size(sum(part.file_size for part in archive.infolist()), path.stat().st_size, path)


def _check_size(unpacked: int, packed: int, path: Path) -> None:
    if unpacked > ALLOWANCE + MAX_RATIO * packed:
        limit = f"{MAX_RATIO} times its size plus {ALLOWANCE / 1e6:.0f} MB"
        raise UserError(f"{path} unpacks to more than the limit of {limit}: if you trust it, save it as plain text")


class _Limited(io.RawIOBase):
    """A compressed stream does not say how large it will be, so it is measured as it is read."""

    def __init__(self, unpacked: Any, packed: IO[bytes], path: Path) -> None:
        self.unpacked, self.packed, self.path = unpacked, packed, path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        _check_size(self.unpacked.tell(), self.packed.tell(), self.path)
        return int(self.unpacked.readinto(buffer))


@contextlib.contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        compressed = _COMPRESSED.match(file.peek(8))
        if not compressed:
            yield file
            return
        kind = str(compressed.lastgroup)
        damage: tuple[type[Exception], ...] = (EOFError, OSError, zlib.error, lzma.LZMAError)
        if kind == "zstd":
            zstd = need("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "backports.zstd")
            unpacked = zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})  # zstd --long
            damage += (zstd.ZstdError,)
        else:
            unpacked = {"gzip": gzip, "xz": lzma, "bzip2": bz2}[kind].open(file)
        try:
            yield io.BufferedReader(_Limited(unpacked, file, path), 1 << 16)
        except damage as error:
            if getattr(error, "errno", None):  # the disk's fault, not the file's
                raise
            raise UserError(f"{path} is a damaged or incomplete {kind} file: fetch it again") from None


def _unicode_form(start: bytes) -> str:
    """The library goes by the byte order mark, or else by the zeros in the first character, if that is ASCII."""
    codec = json.detect_encoding(start)
    is_guess = codec.endswith(("-le", "-be"))  # a binary file has zeros too, but no spaces between words
    return "utf-8" if is_guess and not re.search(r"\w[ \n]", start.decode(codec, "replace")) else codec


def _is_mostly_utf8(path: Path) -> bool:
    """Whether the bytes beyond ASCII are UTF-8, damage aside. In a legacy encoding only a few are, by chance."""
    decoder, good, bad = codecs.getincrementaldecoder("utf-8")("replace"), 0, 0
    with _open_bytes(path) as file:
        while block := file.read(_BLOCK):
            text = decoder.decode(block)
            broken = text.count("\ufffd") - block.count("\ufffd".encode())
            good, bad = good + len(text) - len(text.encode("ascii", "ignore")) - broken, bad + broken
    return good >= max(1, 2 * bad)


def _first_bad_line(path: Path, codec: str) -> int:
    decoder, line = codecs.getincrementaldecoder(codec)(), 1
    with _open_bytes(path) as file:
        try:
            while block := file.readline(_BLOCK):
                line += decoder.decode(block).count("\n")
        except UnicodeError:
            pass
    return line
