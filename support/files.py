"""The user's files: finding them, reading them as clean text, and writing one so that it is either whole or absent.

`search` turns paths, folders and URLs into files, with a report of all that it leaves out. `open_text` reads one of
them, however it was compressed or encoded. Every file that a script saves goes through `replacing`.
"""

import codecs
import hashlib
import io
import json
import os
import re
import secrets
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
from tqdm import tqdm

from support import UserError
from support.console import note, progress
from support.flags import is_url

# ---- 1. What was left out, told in one line for each kind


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
        self.first: dict[str, object] = {}
        self._printed: set[str] = set()

    def skip(self, path: Path, why: str, lost: bool = False, detail: str = "") -> None:
        """Leave a file out. `why` follows a number, as in "3 hidden". The first file's `detail` is shown."""
        self.first.setdefault(why, f". {detail}" if detail else "")
        self.skipped[why].append(path)
        if lost:
            self.lost[path] = 1

    def count(self, what: str, place: object, times: int = 1) -> None:
        """Count something that is worth a note, and keep the place where it first happened."""
        self.counts[what] += times
        self.first.setdefault(what, place)

    def print_new(self) -> None:
        """Print what has not been printed yet."""
        lines = [f"skipped {len(got):,} {why}: {listing(got)}{self.first[why]}" for why, got in self.skipped.items()]
        lines += [f"{what}: {times:,} (the first: {self.first[what]})" for what, times in self.counts.items()]
        for line in lines:
            if line not in self._printed:
                note(line)
        self._printed.update(lines)


def listing(paths: Collection[Path]) -> str:
    """A few files by name, or more by their endings, the largest first."""
    sizes: Counter[str] = Counter()
    for path in paths:
        sizes[path.name if len(paths) <= 4 else f"*{path.suffix.lower()}"] += size_of(path)
    shown = [f"{name} ({tqdm.format_sizeof(size, 'B')})" if size else name for name, size in sizes.most_common(6)]
    return ", ".join(shown) + (", and others" if len(sizes) > 6 else "")


def size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


# ---- 2. Files, folders and URLs to the files that can be read

_BINARY_TABLES = (".parquet", ".arrow", ".xlsx")
TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *_BINARY_TABLES)
_SPLIT = re.compile(r"(?i)(?<![a-z])((?P<train>train(ing)?)|(?P<test>test(ing)?)|val(id|idation)?|dev|eval)(?![a-z])")
_HIDDEN_ON_WINDOWS = ("desktop.ini", "thumbs.db")
_ARCHIVES = (".zip", ".tar", ".tgz", ".txz", ".tbz2", ".7z", ".rar")
_WITHOUT_TEXT = (  # pictures, sound, film, fonts, compiled code and weights: skipping these loses nothing
    ".png .jpg .jpeg .gif .webp .bmp .tif .tiff .ico .heic .avif .psd .mp3 .wav .flac .ogg .m4a .mp4 .mov .mkv .avi "
    ".webm .ttf .otf .woff .woff2 .eot .pyc .so .o .a .dll .dylib .exe .class .jar .wasm .pt .safetensors .gguf"
).split()


class Source(NamedTuple):
    path: Path
    in_folder: bool  # found by walking a folder, rather than named by the user
    split: str | None = None  # "train", "validation" or "test", if that folder is a published data set
    digest: str = ""  # of the content, for those who have asked


@dataclass
class Found:
    """The files behind some names, and the report of what is left out of them."""

    sources: list[Source]
    allow_skips: bool = False
    report: SkipReport = field(default_factory=SkipReport)

    @property
    def paths(self) -> list[Path]:
        return [source.path for source in self.sources]

    @property
    def size(self) -> int:
        return sum(map(size_of, self.paths))

    def leave_out(self, why: Callable[[Source], str | None], lost: bool = False) -> None:
        """Skip each file for which `why` gives a reason."""
        kept = []
        for source in self.sources:
            if reason := why(source):
                self.report.skip(source.path, reason, lost)
            else:
                kept.append(source)
        self.sources = kept

    def keep_split(self, wanted: str) -> None:
        why = "of the {} split (name one to have it read)"
        self.leave_out(lambda source: None if source.split in (None, wanted) else why.format(source.split))

    def leave_out_copies(self) -> None:
        first = {source.digest: source for source in reversed(self.sources) if size_of(source.path)}
        self.leave_out(lambda source: None if first.get(source.digest, source) is source else "that are copies")

    def check_and_print(self) -> None:
        """Say what was left out, and apply the rule for lost data to the files' bytes."""
        self.report.print_new()
        shares = self.report.lost
        lost = int(sum(size_of(path) * share for path, share in shares.items()))
        total = sum(map(size_of, {*self.paths, *shares}))
        what = f"{lost / max(1, total):.0%} of {tqdm.format_sizeof(total, 'B')} cannot be read: {listing(shares)}"
        remedy = "Make them readable as the notes above say, or name only the files and folders that you want"
        check_lost(lost, total, what, remedy, self.allow_skips)

    def print_read(self) -> None:
        read = set(self.paths).difference(*self.report.skipped.values())
        if len(read) > 1:
            note(f"read {len(read):,} files: {listing(read)}")


def local(name: str, data: Path) -> Path:
    """The path behind a name. A URL is downloaded into the data folder, once."""
    if is_url(name):
        from support import download

        path = data / "downloads" / download.file_name(name)
        if name.startswith("hf://"):
            download.from_hub(name, path)
        elif not path.exists():
            with replacing(path) as file:
                download.fetch(name, file)
        return path
    path = Path(os.path.expanduser(name))
    if not path.exists():
        raise UserError(f"{name} does not exist: check the path")
    if not (path.is_file() or path.is_dir()):
        raise UserError(f"{name} is a pipe or a device, and is needed more than once: save it to a file")
    return path


def search(
    names: Sequence[str],
    data: Path,
    avoid: Sequence[Path] = (),
    allow_skips: bool = False,
    also: Collection[str] = (),
    keep_secrets: bool = False,
) -> Found:
    """Each file once, in a fixed order. `also` has the endings of further binary formats that the caller reads.

    A file in a folder that holds a secret is left out, unless the caller will `hide_secrets` as it reads.
    """
    found: dict[Path, Source] = {}
    report, avoided = SkipReport(), {folder.resolve(): "under --out" for folder in avoid}
    avoided |= {(data / name).resolve(): "written by flatgpt" for name in ("downloads", "chats.jsonl")}
    for name in names:
        top = local(name, data)
        in_folder = top.is_dir()
        paths = _walk(top, avoided, set(), report) if in_folder else [top]
        for path in progress(iterable=paths, desc="finding files", unit=" files", delay=1):
            unreadable = _why_unreadable(path, also)
            if unreadable and not in_folder:
                raise UserError(f"{path if is_url(name) else name} is {unreadable}")
            if not in_folder:
                found[path.resolve()] = Source(path, False)
            elif why := _why_left_out(path):
                report.skip(path, why)
            elif unreadable and path.suffix.lower() in _WITHOUT_TEXT:
                report.skip(path, "binary")
            elif unreadable:
                report.skip(path, "that cannot be read", lost=True, detail=f"{path.name} is {unreadable}")
            elif not keep_secrets and _holds_a_secret(path):
                report.skip(path, _PRIVATE, lost=size_of(path) > 2**20)  # that much is more than settings
            else:
                found.setdefault(path.resolve(), Source(path, True, published_split(path, top)))
    return Found(list(found.values()), allow_skips, report)


def _walk(folder: Path, avoided: dict[Path, str], visited: set[Path], report: SkipReport) -> Iterator[Path]:
    visited.add(folder.resolve())  # a link may lead in a circle
    for path in sorted(folder.iterdir(), key=lambda path: path.name):  # on Windows, paths would sort without case
        if path.name.startswith((".", "~$")) or path.name.lower() in _HIDDEN_ON_WINDOWS:  # ~$ is Office's lock
            report.skip(path, "hidden")
        elif not os.access(path, os.R_OK) or not (path.is_dir() or path.is_file()):
            report.skip(path, "unreadable", lost=True)
        elif why := avoided.get(path.resolve()):
            report.skip(path, why)
        elif path.name == "downloads" and path.with_name("corpus.json").exists():  # of another data folder
            report.skip(path, "written by flatgpt")
        elif path.is_file():
            yield path
        elif path.resolve() not in visited:
            yield from _walk(path, avoided, visited, report)


def published_split(path: Path, folder: Path) -> str | None:
    """Which split of a data set a file is, by the part of its path below the `folder` that the user named.

    test.jsonl and validation.csv always are one. test-0001.parquet, wiki.valid.txt and dev/a.txt are one only if the
    same name is there both for training and for scoring. So test_cases.json and a folder of notes called dev are not.
    """
    if (kind := suffix(path)) not in (*TABLES, ".txt", ".raw", ".tokens", ".bin"):
        return None
    for part in reversed(path.relative_to(folder).parts):
        word, path = _SPLIT.search(part), path.parent
        if not word:
            continue
        is_plain = kind in TABLES and re.fullmatch(r"(?i)(train|test|val|valid|validation)\..*", part)
        twins = [name for name in os.listdir(path) if _without_split(name) == _without_split(part)]
        if is_plain or len({bool(found["train"]) for found in map(_SPLIT.search, twins) if found}) == 2:
            return "train" if word["train"] else "test" if word["test"] else "validation"
    return None


def _without_split(name: str) -> str:
    """What the names of a data set's files have in common: all but the split, and a shard's number and hash."""
    return re.sub(r"\*[-_]?\d[\w-]*", "*", _SPLIT.sub("*", name.lower()))


def _why_unreadable(path: Path, also: Collection[str]) -> str | None:
    """What the file is and what to do about it, unless it is text or a known binary format."""
    kind = suffix(path)
    if kind in _ARCHIVES:
        return "an archive: unpack it first"
    start = head(path)
    if start.startswith("version https://git-lfs.github.com/spec/") and "oid sha256:" in start:
        raise UserError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder")
    if kind in _BINARY_TABLES or kind in also:
        return None
    # A terminal's log is valid Unicode with many control characters. Nor does one stray NUL make a text binary.
    controls = start.count("\0")
    if "\ufffd" in start[:-1]:
        controls = len(re.findall("[\0-\x08\x0e-\x19]", start))
    if kind == ".pdf" or start.startswith("PK\x03\x04") or controls > 1 + len(start) // 100:
        return "not a text file: save or export it as UTF-8 text, CSV or JSON Lines"
    return None


def shareable(name: str, keep_path: bool = False) -> str:
    """A name for what others may see: a URL loses its query and password, and a path all that lies above this folder.

    `keep_path` is for messages, and for files from which a run must find its data again.
    """
    if is_url(name):
        from support import download

        return download.without_secrets(name)
    if keep_path or not (Path(name).is_absolute() or ".." in Path(name).parts):
        return name
    path = Path(os.path.abspath(name))
    is_inside = path.is_relative_to(Path.cwd()) and Path.cwd() not in Path.home().parents
    return str(path.relative_to(Path.cwd())) if is_inside else "~" if path == Path.home() else path.name


def find(names: Sequence[str], data: Path) -> list[Path]:
    """The files behind any mix of files, folders and URLs. Notes name the rest."""
    found = search(names, data)
    found.report.print_new()
    return found.paths


# ---- 3. What a folder may hold that is not to be learned or quoted: secrets, metadata and our own output

_PRIVATE = "that may hold secrets (name one to have it read)"
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_MODEL_FILE = re.compile(r".*\.(json|jinja|model)|README\.md|merges\.txt|vocab\.txt")
_PRIVATE_NAME = re.compile(
    r"(?i)(.*\.)?env(\.(local|bak|dev|prod)\w*)?|.*\.(pem|key|p12|pfx|ppk|jks|kdbx|tfvars|tfstate)|id_(rsa|dsa|ecdsa|ed25519)\w*"
    r"|(.*[-_.])?(credentials?|secrets?|kubeconfig|htpasswd|netrc)([-_.].*)?\.(json|ya?ml|toml|ini|cfg|conf|xml)"
    r"|\.?(credentials|secrets|passwords?|api[-_]?keys?|kubeconfig|htpasswd|netrc)(\.(txt|csv|json|xlsx))?"
)
# These patterns open with a rare character, and only then look back at the name before it, which is far faster.
_TOKEN = "|".join(rf"(?<=(?<![\w/-]){name})|(?<=\\n{name})" for name in "ghp_ github_pat_ hf_ xox[bp]- sk-".split())
_SETTING = "|".join(
    rf"""(?<={name}.)|(?<={name}[ "'].)|(?<={name}["'] .)"""
    for name in "password passwd secret secret.key access.key api.key apikey [_-]token".split()
)
# Source code speaks of passwords without holding any, as in `self.password = given` or `password=my_secret`.
_VARIABLE = r"(?i:(?<= = )(?<!^password = )|[a-z_.-]*(?:pass|secret|token|key|string|[._]))[A-Za-z_.-]*\W*$"
# And a token or a secret need be no credential, as in `pad_token="__null__"`, `secret: boolean` or a story.
_WORD = r"(?i:(?<=token.)|(?<=token..)|(?<=token...)|(?<=\ssecret:)) *[^\s\d]{1,21}(?!\S)"
_SECRETS = (  # in each, the first group stays, and the rest is the secret
    r"(PRIVATE KEY(?: BLOCK)?-----)[\s\S]{0,200}?[A-Za-z0-9+/]{40}"
    r"(?:[\w+/=\s\\]{0,8000}(?=-----END)|[\w+/=]*(?:\s+[\w+/=]{20,})*)",  # to its last line, if it has one
    r"(AKIA)(?!\w*EXAMPLE)[A-Z0-9]{16}\b",  # AWS
    rf"([_-])(?:{_TOKEN})(?=[\w-]*[A-Z])(?=[\w-]*[a-z])[\w-]{{32,}}",  # GitHub, Hugging Face, Slack, OpenAI, Anthropic
    # A setting's value, in quotation marks or up to the line's end, unless it is a placeholder or a call.
    rf"""([=:](?i:{_SETTING})(?!{_WORD}) *)(?:(["'])(?![$<{{%[])[^\s"']{{6,}}\2"""
    rf"""|(?!{_VARIABLE}|[$<{{"'=])[^\s()[,;]{{6,}}(?=\s*$))""",
)


def hide_secrets(text: str, path: Path, report: SkipReport) -> str:
    """The text with "[secret]" in place of each private key, access token and password setting."""
    for pattern in _SECRETS:
        text, count = re.subn(pattern, r"\1[secret]", text, flags=re.MULTILINE)
        if count:
            report.count("keys and passwords that are replaced by [secret] (name a file to keep its own)", path, count)
    return text


def _holds_a_secret(path: Path) -> bool:
    report = SkipReport()
    return any(hide_secrets(block, path, report) != block for block in _leniently(path, _unicode_form(_start(path))))


def _why_left_out(path: Path) -> str | None:
    """Why a file that was found in a folder is left out, in words that follow a number."""
    is_exported = _MODEL_FILE.fullmatch(path.name) and any(path.parent.glob("model*.safetensors"))
    if is_ours(path) or is_exported or path.name.startswith("events.out.tfevents"):
        return "from a run or a model"
    if path.name in _METADATA or (path.name == "state.json" and path.with_name("dataset_info.json").exists()):
        return "with a data set's metadata"
    if _PRIVATE_NAME.fullmatch(path.name) or _PRIVATE_NAME.fullmatch(path.resolve().name):
        return _PRIVATE
    return None


# ---- 4. A file's bytes to clean text: decompressed, decoded, and with one kind of line end

_COMPRESSED = re.compile(rb"(?P<gzip>\x1f\x8b)|(?P<xz>\xfd7zXZ\0)|(?P<bzip2>BZh\d1AY)|(?P<zstd>\(\xb5/\xfd|P\*M\x18)")
_SIGNATURES = {b"PAR1\x15": ".parquet", b"%PDF-": ".pdf"}  # a download often has no ending
_BLOCK = 1 << 18
_BAD = "\udc80"  # no text holds this character, so it can stand for bytes that cannot be decoded
codecs.register_error("mark", lambda error: (_BAD, error.end))


def suffix(path: Path) -> str:
    """The ending that tells the format: ".csv" for a.csv, a.CSV.gz and a.csv.zst alike."""
    with path.open("rb") as file:
        signed = _SIGNATURES.get(file.read(5))
    return signed or Path(re.sub(r"\.(gz|xz|bz2|zstd?)$", "", path.name.lower())).suffix


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """The file as text: decompressed, decoded, without a byte order mark, and with "\\n" for every kind of line end.

    `encoding` is for the files that are not Unicode, so that one folder may hold both kinds.
    """
    codec = _unicode_form(_start(path))
    if codec == "utf-8" and encoding and not _is_mostly_utf8(path):
        codec = encoding
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, codec)
    except UnicodeError:
        advice = "Name the file's encoding, as in --encoding cp1252 (Western), cp949 (Korean) or shift_jis"
        if _is_mostly_utf8(path):  # any --encoding would garble all the rest
            advice = "The rest of the file is UTF-8: fix or remove this line"
        line = 1
        for block in _leniently(path, codec):
            line += block.partition(_BAD)[0].count("\n")
            if _BAD in block:
                break
        raise UserError(f"{path}, line {line}: this is not {codec.removesuffix('-sig')} text. {advice}") from None


def blocks(file: IO[str]) -> Iterator[str]:
    """Text in blocks. They end with a line if they can, and never inside an <|endoftext|> or a private key."""
    while block := file.read(_BLOCK) + file.readline(_BLOCK):
        if "PRIVATE KEY" in block[-8000:]:
            block += file.read(8000) + file.readline(_BLOCK)
        while re.search(r"<[|\w]*\Z", block[-12:]) and (more := file.read(1)):
            block += more
        yield block


def head(path: Path) -> str:
    """The first few thousand characters, to tell what kind of file this is. Undecodable bytes become U+FFFD."""
    start = _start(path)
    return start.decode(_unicode_form(start), "replace")


def clean(text: str) -> str:
    """What `open_text` does, for text that was stored in a field. Half of an escaped emoji becomes U+FFFD."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text.replace("\r\n", "\n").replace("\r", "\n"))


def open_bytes(path: Path) -> AbstractContextManager[Any]:
    with path.open("rb") as file:
        signature = _COMPRESSED.match(file.read(8))
    if not signature:
        return path.open("rb")
    from support.readers import compressed

    return compressed.unpacked(path, str(signature.lastgroup))


def _start(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(4096)


def _unicode_form(start: bytes) -> str:
    """The library goes by the byte order mark, or else by the zeros in the first character, if that is ASCII."""
    codec = json.detect_encoding(start)
    is_guess = codec.endswith(("-le", "-be"))  # a binary file has zeros too, but no spaces between words
    return "utf-8" if is_guess and not re.search(r"\w[ \n]", start.decode(codec, "replace")) else codec


def _leniently(path: Path, codec: str) -> Iterator[str]:
    with open_bytes(path) as file:
        yield from blocks(io.TextIOWrapper(file, codec, "mark"))


def _is_mostly_utf8(path: Path) -> bool:
    """Whether the bytes beyond ASCII are UTF-8, damage aside. In a legacy encoding only a few are, by chance."""
    beyond_ascii = bad = 0
    for block in _leniently(path, "utf-8"):
        beyond_ascii += len(block) - len(block.encode("ascii", "ignore"))
        bad += block.count(_BAD)
    return beyond_ascii >= max(1, 3 * bad)


# ---- 5. Writing a file, holding a folder, and recognising a file later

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


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=indent).encode())


def prepare_to_replace(path: Path) -> None:
    """Clear away what a killed writer left, and find out before the long work whether a program keeps the file open."""
    for partial in path.parent.glob(f".{path.name}*.flatgpt-partial"):
        partial.unlink()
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
