"""Text files to the tokens that train.py learns from, which are kept in the data folder for the next run.

    files -> documents -> passages -> train.bin and val.bin, beside tokenizer.json and the record in corpus.json

The text is read twice, and never held whole: once for its size, the passages to hold out and a sample for the
tokenizer, and once to encode it. A large text is read in parts, by several processes. Start at `prepare`.
"""

import inspect
import itertools
import json
import math
import os
import re
import shutil
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from support import UserError, files, held_out
from support.console import note, progress
from support.files import Found, SkipReport, Source, lock
from support.flags import TOKENIZERS, absolute, is_url, with_paths
from support.held_out import Passage, random_key
from tokenizer import CHAT_TEMPLATE, Tokenizer

FORMAT = 4  # of corpus.json
READING = ("split", "field", "encoding", "limit")  # the flags that decide how files become documents
Rule = Callable[[int], list[Any]]  # from the bytes of a text to the kind and size of its vocabulary
RECIPE = ("text", "val_text", *READING, "tokenizer", "vocab")  # all the flags that decide the tokens

Record = dict[str, Any]  # flags, or what corpus.json holds
_Built = TypeVar("_Built")
Texts = dict[str, Found]  # the files of "train" and of "val"


@dataclass
class Corpus:
    tokenizer: Tokenizer
    train: np.ndarray  # memory-mapped ids: each document, with <|endoftext|> before it
    val: np.ndarray  # only what is scored. A text that gets no score has a lone <|endoftext|> here
    about: Record  # corpus.json


# ---- 1. The tokens that a run asks for


def prepare(flags: Record, tok: Tokenizer | None = None, largest_vocab: int = 32_768) -> Corpus:
    """The corpus that train.py's flags ask for, built unless the data folder holds it. `tok` overrides the flags."""
    data = Path(flags["data"])
    recipe = {name: flags[name] for name in RECIPE}
    if not flags["text"] and data.is_dir():  # go on with what is there, except where a flag says otherwise
        there = _load_or_build(data, bool, lambda: None)  # another run may be building it just now
        about = read_about(data)
        if about:
            recipe = about["recipe"] | {name: value for name, value in recipe.items() if value is not None}
        if there and recipe == there.about["recipe"] and _serves_as_it_is(there, tok):
            note(f"using the tokens in {data}, made from {_described(recipe)}")
            return _announced(there)
        del there  # Windows cannot replace a file that is still mapped
    recipe["tokenizer"] = recipe["tokenizer"] or "bpe"
    if tok is None and recipe["tokenizer"] not in TOKENIZERS:
        tok = _named_tokenizer(recipe["tokenizer"], data)
    texts = gather(recipe, data, Path(flags["out"]), flags["allow_skips"])
    _check_field(texts["train"].sources + texts["val"].sources, recipe)
    plan = {"flatgpt_corpus": FORMAT, "recipe": recipe, "digest": _digest(texts)}
    plan = _renamed(plan, lambda name: files.shareable(absolute(name), keep_path=True))
    plan["key"] = _key(plan)

    def to_learn(text_bytes: int) -> list[Any]:
        """The kind and size of vocabulary. More ids shorten the text, but each needs examples.

        --fast can afford more, since it samples its logits and learns the rare ids from counts.
        """
        ideal = math.sqrt(text_bytes) * (3.5 if flags.get("fast") else 2.5)
        ideal = min(ideal, largest_vocab, 32_768)
        return [recipe["tokenizer"], recipe["vocab"] or max(512, 2 ** round(math.log2(ideal)))]

    def is_current(there: Corpus) -> bool:
        if there.about.get("key") != plan["key"] or not _is_usable(there, tok):
            return False
        return bool(tok) or there.about["learned"] == to_learn(there.about["bytes"])

    corpus = _load_or_build(data, is_current, lambda: _build(data, plan, texts, tok, to_learn))
    corpus.about |= plan  # the same text may lie somewhere else by now
    return _announced(corpus)


def restore(flags: Record, about: Record, tok: Tokenizer) -> Corpus:
    """The very tokens that a stopped run began on, even if the data folder has since been used for other text."""
    data = Path(flags["data"])
    if not _encodes_as_before(tok, about):
        raise UserError("Tokenizer.encode has changed since this run began: undo the edit, or start without --resume")

    def build_again() -> Corpus:
        if about["flatgpt_corpus"] < FORMAT:
            raise UserError(
                f"this run's tokens are not in {data}, and an earlier release made them in another way: "
                "find them with --data, go on with that release, or start anew"
            )
        names = {flag: flags[flag] or about["recipe"][flag] for flag in ("text", "val_text")}
        texts = gather(names, data, Path(flags["out"]), allow_skips=True)
        if _digest(texts) != about["digest"]:
            raise UserError(
                f"{_described(about['recipe'])} has changed since this run began: "
                "put it back, or find its tokens with --data"
            )
        return _build(data, about, texts, tok)

    corpus = _load_or_build(data, lambda there: there.about["id"] == about["id"], build_again)
    if about.get("unscored"):
        corpus.about["unscored"] = True
    return _announced(corpus)


def shared(flags: Record, about: Record) -> Corpus:
    """The corpus that the first process has prepared."""
    there = load(Path(flags["data"]))
    if there is None or there.about["id"] != about["id"]:
        raise UserError(
            f"{flags['data']} is not this run's: give runs on different text their own --data, "
            "and on several machines put --data and --out on a shared disk"
        )
    return there


def encode(tok: Tokenizer, names: list[str], reading: Record, data: Path) -> np.ndarray:
    """The ids of a whole text to score, in memory. It is read as --val-text is, with the same notes."""
    text = _find_held_out(names, data, (), bool(reading.get("allow_skips")))
    if _has_shards(text):
        from support import shards

        return np.concatenate(list(shards.read(text, len(tok), _dtype(tok))))
    _check_field(text.sources, reading)
    whole = _read_whole(text, names, reading)
    if not reading.get("limit"):
        text.print_read()
    return np.concatenate(list(_encoded(tok, whole)))


def _load_or_build(data: Path, is_wanted: Callable[[Corpus], bool], build: Callable[[], _Built]) -> Corpus | _Built:
    """Only one run builds at a time. Ready tokens need no lock, which a run that builds may hold for hours."""

    def ready() -> Corpus | None:
        there = load(data)
        return there if there and is_wanted(there) else None

    if there := ready():
        return there
    with lock(data, wait=True):
        return ready() or build()  # another run may have built it meanwhile


def _key(about: Record) -> str:
    """One digest of the files, the flags that read them, and the code that a learner may edit to get other tokens."""
    reading = [about["recipe"][name] for name in READING]
    code = [inspect.getsource(Tokenizer.encode), inspect.getsource(Tokenizer.train)]
    return files.digest_of([FORMAT, about["digest"], reading, code])


def _serves_as_it_is(there: Corpus, tok: Tokenizer | None) -> bool:
    """For a run without --text. An earlier release's tokens are made again, but only if their text is at hand."""
    about = there.about
    if not _is_usable(there, tok):
        return False
    if "key" in about:
        return about["key"] == _key(about)
    names = (about["recipe"]["text"] or []) + (about["recipe"]["val_text"] or [])
    if all(map(os.path.exists, names)):
        return False
    note("an earlier release made these tokens, whose two parts may overlap, so they get no score: pass --text")
    about["unscored"] = True
    return True


def _announced(corpus: Corpus) -> Corpus:
    """Every run shows the opening of what it will learn, since markup or a wrong column is plain to see there."""
    opening = corpus.tokenizer.decode(corpus.train[1:200])
    note(f"the text begins: {opening[:150]!r}")
    for line in corpus.about.get("notes", []):
        note(line)
    return corpus


def _described(recipe: Record) -> str:
    return ", ".join(recipe["text"] or ["Python's standard library"])


# ---- 2. Finding the files

LIBRARY = Path(sysconfig.get_path("stdlib"))
_LEFT_OUT = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "lib2to3", "__pycache__"}
_BINARY_DOCUMENTS = (".pdf", ".docx", ".epub")
DOCUMENTS = (*_BINARY_DOCUMENTS, *".html .htm .xhtml .md .markdown .mdx .ipynb .rtf".split())
_RTF = re.compile(r"\s*\{\\rtf")
_HTML = re.compile(r"(?i)\s*<(!doctype html|html)")
_JSON_ROWS = re.compile(r'\s*(\{ *"[^"]+" *:.*(\}\s*\n\{|\s*\Z)|\[\s*\{\s*")')  # a row a line, or an array of rows


def gather(recipe: Record, data: Path, out: Path, allow_skips: bool = False) -> Texts:
    """The files of the training text and of the validation text. No file is in both, and a copy is read once."""
    train = find_texts(recipe["text"] or [], data, [out], allow_skips, to_encode=True)
    val = _find_held_out(recipe["val_text"] or [], data, [out], allow_skips)
    if not recipe["text"]:
        note("no --text: learning from the source of Python's standard library")
        train.sources = [Source(path, False) for path in library_files()]  # as if named: nothing is hidden
    published = [source for source in train.sources if source.split == "validation"]
    if published and not recipe["val_text"]:
        note(f"scoring on the validation split: {files.listing([source.path for source in published])}")
        val.sources = published
    held = {path.resolve() for path in val.paths}
    train.leave_out(lambda source: "of the validation text" if source.path.resolve() in held else None)
    train.keep_split("train")
    for text in (train, val):
        hashing = progress(iterable=text.sources, desc="hashing", unit=" files", delay=1)
        text.sources = [source._replace(digest=files.digest(source.path)) for source in hashing]
        if recipe["text"]:
            text.leave_out_copies()
        text.report.print_new()
    return {"train": train, "val": val}


def library_files() -> list[Path]:
    """The default text: the source of Python's library without its tests and generated tables, about 10 MB."""
    found = []
    for folder, inner, names in os.walk(LIBRARY):
        inner[:] = [name for name in inner if name not in _LEFT_OUT and not name.startswith("config-")]
        found += [Path(folder, name) for name in names if re.fullmatch(r"(?!_sysconfigdata).*\.py", name)]
    if not found:
        raise UserError(f"this Python came without its library's source, in {LIBRARY}: use --text and --chats")
    return sorted(found)


def find_texts(
    names: Sequence[str], data: Path, avoid: Sequence[Path] = (), allow_skips: bool = False, to_encode: bool = False
) -> Found:
    """The files that hold text. A text `to_encode` may be token shards, and `passages` will hide its secrets."""
    also = (*_BINARY_DOCUMENTS, ".bin") if to_encode else _BINARY_DOCUMENTS
    found = files.search(names, data, avoid, allow_skips, also, keep_secrets=to_encode)
    found.leave_out(_missing_library, lost=True)
    if _has_shards(found):
        from support import shards

        shards.separate(found)
    return found


def _has_shards(found: Found) -> bool:
    return ".bin" in map(files.suffix, found.paths)


def _missing_library(source: Source) -> str | None:
    """One PDF in a folder of notes should not demand a library, so without one it is skipped like any other file."""
    if not source.in_folder or _kind(source, {}) == "plain":
        return None
    from support.readers import documents

    return documents.missing_library(source.path)


def _find_held_out(names: Sequence[str], data: Path, avoid: Sequence[Path], allow_skips: bool) -> Found:
    """A text to score. Of a data set's folder, that is its validation split, or else its test split."""
    found = find_texts(names, data, avoid, allow_skips, to_encode=True)
    for split in ("validation", "test"):
        if any(source.split == split for source in found.sources):
            found.keep_split(split)
    return found


def _digest(texts: Texts) -> str:
    """Of the files' content and endings, wherever they lie."""
    listed = []
    for text in texts.values():
        listed.append([[files.suffix(path), in_folder, digest] for path, in_folder, _, digest in text.sources])
    return files.digest_of(listed)


def _kind(source: Source, reading: Record) -> str:
    """Whether a file is a "table", a "document" or "plain". Its ending decides, unless its start says otherwise."""
    ending, field = files.suffix(source.path), reading.get("field")
    if ending in files.TABLES:
        return "table"
    start = files.head(source.path)
    if ending in DOCUMENTS or _RTF.match(start) or (not ending and _HTML.match(start)):
        return "document"
    if _JSON_ROWS.match(start):  # which may also be a log, to learn as it is
        is_table = field or ending not in (".txt", ".log") or '"text"' in start.lower()
    else:
        is_table = field and not ending and not source.in_folder
    return "table" if is_table else "plain"


def _check_field(sources: list[Source], reading: Record) -> None:
    if reading.get("field") and all(_kind(source, reading) != "table" for source in sources):
        raise UserError(
            "--field names a column, but no file is a table: leave it out, or end the name in .csv or .json"
        )


# ---- 3. Files to documents, and documents to passages small enough that memory stays flat

_PASSAGE = 1000  # characters: a passage has between one and two times as many, except a document's last
_CUT = re.compile(r"(?<=\S) ")  # no token spans the start of a word, so a cut here does not change the ids
_SEPARATOR = re.compile(r"^[ \t]*<\|endoftext\|>[ \t]*(?:\n|\Z)|<\|endoftext\|>\n?", re.MULTILINE)
_SPECIAL = re.compile(r"<(?:\|\w+\||/s|(?:start|end)_of_turn)>")  # <|im_end|>, </s> and <end_of_turn>


def passages(sources: Sequence[Source], reading: Record, report: SkipReport | None = None) -> Iterator[Passage]:
    """Each passage with its document's number. `reading` has the flags, and `report` collects what to tell."""
    fragments = (_fragments(source, reading, report or SkipReport()) for source in sources)
    return _cut(itertools.chain.from_iterable(fragments), reading.get("limit"))


def _cut(fragments: Iterable[str | None], limit: int | None = None) -> Iterator[Passage]:
    """Fragments of any length, with None after each document, to the passages of up to `limit` documents."""
    document, text, has_begun = 0, "", False
    for fragment in fragments:
        if fragment is None:
            if has_begun or text.strip():
                yield document, text
                document += 1
            if document == limit:
                return
            text, has_begun = "", False
            continue
        text, start = text + fragment, 0
        while len(text) - start > 2 * _PASSAGE:
            end = start + 2 * _PASSAGE
            space = _CUT.search(text, start + _PASSAGE, end)
            if space:
                end = space.start()
            yield document, text[start:end]
            start, has_begun = end, True
        text = text[start:]


def _fragments(source: Source, reading: Record, report: SkipReport) -> Iterator[str | None]:
    """A file's text a bit at a time, with None after each document."""
    if files.suffix(source.path) == ".bin":
        raise UserError(f"{source.path} is not text. Token shards need their --tokenizer, and do not mix with text")
    kind = _kind(source, reading)
    if kind == "plain":
        blocks = _blocks(source.path, reading.get("encoding"))
    else:
        from support.readers import documents

        blocks = documents.read(source, kind == "table", reading, report)
    for block in blocks:
        if source.in_folder:
            block = files.hide_secrets(block, source.path, report)
        parts = _SEPARATOR.split(block) if "<|endoftext|>" in block else [block]
        if reading.get("split") == "lines":
            parts = "\n".join(parts).split("\n")
        for number, part in enumerate(parts):
            if "<" in part and (special := _SPECIAL.findall(part)):
                what = "special tokens that are read as letters (only <|endoftext|> ends a document)"
                report.count(what, f"{special[0]} in {source.path}", len(special))
            if number:
                yield None
            yield part
        if kind != "plain":
            yield None
    yield None


def _blocks(path: Path, encoding: str | None) -> Iterator[str]:
    with files.open_text(path, encoding) as file:
        yield from files.blocks(file)


# ---- 4. Passages to token files

_FILES = ("corpus.json", "tokenizer.json", "train.bin", "val.bin")
_HEADER = 128  # bytes of JSON before a token file's ids
_SAMPLE = 6_000_000  # characters that the tokenizer learns from, at most
_PART = 20_000_000  # bytes of files, at least, that are worth a process of their own
_UNFINISHED = ".flatgpt-parts"  # the folder where each part's tokens wait for the rest


@dataclass
class Survey:
    """What the first pass finds out."""

    size: int  # in bytes
    documents: int
    sample: list[str]  # for the tokenizer
    held: list[Passage]
    share: float = 0  # of the passages that are held out
    text: Any = None  # the files
    found: Any = 0  # what they hold of a validation text that was known beforehand
    parts: Any = None  # the survey of each part of a large text


def first_pass(text: Iterable[Passage], most: int, hold_out: bool, weight: float = 1) -> Survey:
    """The text's size, an even sample of up to `most` characters, and any passages to hold out. None is in both.

    If this is a part of a larger text, `weight` says how much of it, and the part gives that much of each.
    """
    size, document, kept = 0, -1, 0
    sample, held = [], []  # each with its random key: the lowest are held out, and the highest are sampled
    least = held_out.MOST if hold_out else 0
    for number, (document, passage) in enumerate(progress(iterable=text, desc="reading", unit=" passages", delay=1)):
        size += len(passage.encode())
        key = random_key(number)
        if key >= least:
            sample.append((key, passage))
            kept += len(passage)
        elif hold_out and key < held_out.share(size / weight):  # the share only falls as the text grows
            held.append((key, (document, passage)))
        if kept > most * weight:
            least += (1 - least) / 4
            sample = [(key, passage) for key, passage in sample if key >= least]
            kept = sum(len(passage) for _, passage in sample)
    share = held_out.share(size / weight) if hold_out else 0
    chosen = [passage for key, passage in held if key < share]
    return Survey(size, document + 1, [passage for _, passage in sample], chosen, share)


def _read_whole(text: Found, names: list[str] | None, reading: Record) -> list[Passage]:
    """A text to score. If the user gave `names` for it, it must not be empty."""
    whole = list(passages(text.sources, reading, text.report))
    text.check_and_print()
    if names and not whole:
        raise UserError(f"there is no text in {', '.join(files.shareable(name, keep_path=True) for name in names)}")
    return whole


def _build(data: Path, plan: Record, texts: Texts, tok: Tokenizer | None, to_learn: Rule | None = None) -> Corpus:
    """Fill the folder, whose lock the caller holds. `plan` is the start of corpus.json, or all of a stopped run's."""
    for name in _FILES:
        files.prepare_to_replace(data / name)
    if read_about(data):
        note(f"rebuilding {data}: its tokens were made from other text, or in another way")
    edit = _edited_template(data, tok)
    about: Record = {"learned": None, "opening": "", "notes": []}
    with files.replacing(data / "train.bin") as train_file, files.replacing(data / "val.bin") as val_file:
        train_file.seek(_HEADER)
        if tok and _has_shards(texts["train"]):
            from support import shards

            about |= {"bytes": texts["train"].size, "scored": plan["digest"], "read": "shards"}
            val = shards.copy(texts, plan["recipe"], len(tok), _dtype(tok), train_file)
        else:
            tok, val = _tokenize(data, plan, texts, tok, to_learn, about, train_file)
        count = (train_file.tell() - _HEADER) // val.itemsize
        about["tokens"] = {"train": count, "val": len(val)}
        about |= {"tokenizer": _fingerprint(tok), "chat": tok.spec["chat"], "probe": tok.encode(_PROBE)}
        about["id"] = files.digest_of([plan["key"], about["tokenizer"], about["probe"]])
        header = json.dumps({"flatgpt_tokens": 1, "dtype": _dtype(tok), "id": about["id"]}).ljust(_HEADER).encode()
        train_file.seek(0)
        train_file.write(header)
        val_file.write(header + val.tobytes())
        if any(plan[name] != about[name] for name in ("bytes", "tokens", "scored") if name in plan):
            raise UserError("this run's files no longer give the same tokens: find them with --data, or start anew")
    about = plan | about | plan  # the plan has the last word, and the format's name must come first
    files.write_json(data / "tokenizer.json", tok.spec | edit)
    files.write_json(data / "corpus.json", _relative(about, data))
    shutil.rmtree(data / _UNFINISHED, ignore_errors=True)
    note(f"{about['read']}: {count:,} tokens, vocabulary {len(tok):,}")
    return shared({"data": data}, about)  # on a disk that has no locks, another run may have been writing too


def _tokenize(
    data: Path, plan: Record, texts: Texts, tok: Tokenizer | None, to_learn: Rule | None, about: Record, file: IO[bytes]
) -> tuple[Tokenizer, np.ndarray]:
    """Write the training ids to `file`, and return the validation ids. `about` gets what is recorded of the text."""
    train, recipe, notes = texts["train"], plan["recipe"], about["notes"]
    val = _read_whole(texts["val"], recipe["val_text"], recipe | {"limit": None})

    # The first pass reads everything, so that mistakes come before the long work.
    count = min(train.size // _PART, len(train.sources), 256)  # each part must search for the whole validation text
    if count > 1 and not recipe["limit"]:
        from support import parts

        whole = Survey(0, 0, [], [])
        parts.survey(partial(_survey, recipe, val), train, count, whole)
    else:
        whole = _survey(recipe, val, train)
    train.check_and_print()
    if whole.size < 20:
        besides = " besides the validation text" if val else ""
        raise UserError(f"there is {'too little' if whole.size else 'no'} text in {_described(recipe)}{besides}")
    if recipe["text"] and not recipe["limit"]:
        train.print_read()
    short: list[Passage] = []
    if val:
        val = _scored(val, whole.found, recipe, notes)
    elif not whole.held:
        short, whole.held = held_out.last_tenth(list(passages(train.sources, recipe)))
        whole.sample = [passage for _, passage in short]

    if tok is None:
        assert to_learn
        kind, size = about["learned"] = to_learn(whole.size)
        tok = Tokenizer.train(whole.sample, size, kind)
        if len(tok) != size:
            note(f"the vocabulary has {len(tok):,} ids, the nearest to {size:,} that this text allows")
    # A learned tokenizer loses text only by a learner's own edit, which is allowed.
    notes += _check_lossless(tok, whole.sample, train.allow_skips or bool(about["learned"]))

    # The second pass encodes.
    write = partial(_write, recipe, tok.spec, whole.held, short)
    if whole.parts and not short:
        found = parts.encode(write, whole.parts, file, data / _UNFINISHED, [plan["key"], tok.spec])
    else:
        found = write(whole, file)
    if whole.held:
        val = _scored(whole.held, found, recipe, notes)
    ids = np.concatenate(list(_encoded(tok, val or [(0, "")])))
    separator = tok.decode([tok["<|endoftext|>"]])  # an imported tokenizer has its own name for it
    about["scored"] = files.digest_of(tok.decode(ids).split(separator))
    about |= {"bytes": whole.size, "opening": _opening(whole)}
    about["read"] = f"{whole.size / 1e6:,.2f} MB in {whole.documents:,} documents"
    return tok, ids


def _survey(recipe: Record, val: list[Passage], text: Found, weight: float = 1) -> Survey:
    overlap = held_out.Overlap(val)
    watched = overlap.watch(passages(text.sources, recipe, text.report))
    most = max(_SAMPLE, 100 * (recipe["vocab"] or 0))
    survey = first_pass(watched, most, not val, weight)
    survey.text, survey.found = text, overlap.found
    return survey


def _write(
    recipe: Record, spec: Record, held: list[Passage], text: Iterable[Passage], survey: Survey, file: IO[bytes]
) -> np.ndarray:
    """Encode a short `text`, or else all that is not held out. Returns what that holds of the `held` passages."""
    if not text:
        numbered = enumerate(passages(survey.text.sources, recipe))
        text = (passage for number, passage in numbered if random_key(number) >= survey.share)
    overlap = held_out.Overlap(held)
    for ids in _encoded(Tokenizer(spec), overlap.watch(text), survey.size):
        file.write(ids.tobytes())
    return overlap.found


def _scored(val: list[Passage], found: np.ndarray, recipe: Record, notes: list[str]) -> list[Passage]:
    """The validation text without what was trained on. `notes` gets the share that is left out."""
    unseen = held_out.Overlap(val).unseen(found)
    scored = list(_cut(fragment for document in unseen for fragment in (document, None)))
    before = sum(len(passage) for _, passage in val)
    after = sum(len(passage) for _, passage in scored)
    if after < min(200, before / 10):  # at most a few stray words are left
        if recipe["val_text"]:
            raise UserError("the training text holds all of --val-text: take it out of --text, or name another")
        notes.append(
            "this text repeats itself, so all that is held out was trained on, and it gets no score. "
            "--val-text takes another"
        )
        return []
    if after < before:
        notes.append(
            f"{1 - after / before:.2%} of the validation text is also trained on, and is left out of the score"
        )
    return scored


def _dtype(tok: Tokenizer) -> str:
    return "<u2" if len(tok) <= 65_536 else "<u4"


def _encoded(tok: Tokenizer, text: Iterable[Passage], size: int | None = None) -> Iterator[np.ndarray]:
    """The ids of passages of about `size` bytes in all, a batch at a time, with <|endoftext|> before each document."""
    # Some tokenizers, such as Llama 2's, put a space before each text, which is right only at a document's start.
    # So any other passage is encoded behind a character that no token holds, whose ids are then dropped.
    lead = "\U000f0000" if tok.adds_space else ""
    lead_length = len(tok.encode(lead)) if lead else 0

    def encode(batch: list[tuple[Passage, Passage]]) -> np.ndarray:
        ids = []
        for (previous, _), (document, passage) in batch:
            if document == previous:
                ids += tok.encode(lead + passage)[lead_length:]
            else:
                ids += [tok["<|endoftext|>"], *tok.encode(passage)]
        bar.update(sum(len(passage.encode()) for _, (_, passage) in batch))
        return np.array(ids, _dtype(tok))

    pairs = itertools.pairwise(itertools.chain([(-1, "")], text))  # each passage, behind the one before it
    batches = iter(lambda: list(itertools.islice(pairs, 64)), [])
    # Threads help, because sentencepiece releases Python's lock.
    with ThreadPoolExecutor() as pool, progress(desc="tokenizing", total=size, unit="B", unit_scale=True) as bar:
        while some := list(itertools.islice(batches, 64)):  # only so many at a time, so that memory stays flat
            yield from pool.map(encode, some)


def _opening(text: Survey) -> str:
    """A model that has seen few documents begin cannot begin one, so sampling will open a paragraph instead."""
    if text.documents < 200:
        for end in (".\n\n", "\n\n", ".\n", "\n"):
            if sum(end in passage for passage in text.sample) > len(text.sample) / 4:
                return end
    return ""


# ---- 5. Reading the data folder

# Windows cannot replace a file while any run has it mapped, so there a token file up to this size is read instead.
_READ_WHOLE = 2**28 if sys.platform == "win32" else 0


def load(data: Path) -> Corpus | None:
    """What the data folder holds, if all its files are whole and belong together."""
    about, tok = read_about(data), _stored_tokenizer(data)
    if not about or not tok or _fingerprint(tok) != about["tokenizer"]:
        return None
    parts = []
    for part in ("train", "val"):
        try:
            with (data / f"{part}.bin").open("rb") as file:  # opened once: another run may replace it at any moment
                header = json.loads(file.read(_HEADER))
                if os.fstat(file.fileno()).st_size <= _READ_WHOLE:
                    ids = np.frombuffer(file.read(), header["dtype"])
                else:
                    ids = np.memmap(file, header["dtype"], "r", offset=_HEADER)
        except (FileNotFoundError, ValueError):
            return None
        if header["id"] != about["id"] or len(ids) != about["tokens"][part]:
            return None
        parts.append(ids)
    return Corpus(tok, parts[0], parts[1], about)


def read_about(data: Path) -> Record | None:
    """The folder's corpus.json, with absolute paths."""
    for name in _FILES:
        path = data / name
        if path.exists() and path.stat().st_size and not files.is_ours(path):
            raise UserError(f"{path} was not written by flatgpt, and is in the way: choose another folder with --data")
    try:
        about = json.loads((data / "corpus.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if about["flatgpt_corpus"] > FORMAT:
        raise UserError(f"{data} was written by a newer flatgpt: update this one, or choose another --data")
    # Versions 1 to 3 listed every file, and versions 1 and 2 kept a URL's query.
    about.pop("sources", None)
    return _renamed(about, lambda name: files.shareable(name) if is_url(name) else os.path.abspath(data / name))


def shareable(about: Record) -> Record:
    """What a final checkpoint may keep of `Corpus.about`: no path that lies above the working directory."""
    return _renamed(about, files.shareable)


def _relative(about: Record, data: Path) -> Record:
    """Paths are stored from the data folder, so that they move with it. On Windows, none leads to another drive."""
    drive = data.absolute().anchor
    return _renamed(about, lambda name: os.path.relpath(name, data) if Path(name).anchor == drive else name)


def _renamed(about: Record, rename: Callable[[str], str]) -> Record:
    """A copy in which every path and URL has been through `rename`."""
    return about | {"recipe": with_paths(about["recipe"], rename)}


# ---- 6. The tokenizer: a learned one or the user's, with any chat template that the user has edited

_ROLES = ("system", "user", "assistant", "tool")
# The ids of this text are kept with the tokens, so that a run notices any edit that changes what `encode` does.
_PROBE = "The  Owl's 1234 eggs,\n\n\tx² ﬁ É 語 🦉 and then " + "".join(map(chr, range(33, 127)))


def _fingerprint(tok: Tokenizer) -> str:
    """Of what decides the ids. The chat template does not, so a user may edit it."""
    return files.digest_of(tok.spec | {"chat": None})


def _is_usable(there: Corpus, tok: Tokenizer | None) -> bool:
    """Whether `encode` still gives this corpus's ids, and it has any tokenizer that is asked for."""
    templates = (there.about.get("chat"), there.tokenizer.spec["chat"])  # as it came, and as the user has edited it
    if tok and (_fingerprint(tok) != there.about["tokenizer"] or tok.spec["chat"] not in templates):
        return False
    return _encodes_as_before(there.tokenizer, there.about)


def _encodes_as_before(tok: Tokenizer, about: Record) -> bool:
    """Whether `encode` still does what it did for these tokens. Before version 3, that was what the library does."""
    return tok.encode(_PROBE) == about.get("probe", tok.pieces.encode(_PROBE))


def _check_lossless(tok: Tokenizer, sample: list[str], allow_skips: bool) -> list[str]:
    """A tokenizer may drop or replace characters, and the rule for lost data applies. Returns any note."""
    text = "".join(sample[:: 1 + len(sample) // 100])
    back = tok.decode(tok.encode(text))
    lost = (Counter(text) - Counter(back)).total()
    what = f"this tokenizer drops or replaces {lost:,} of {len(text):,} characters in a sample of the text"
    files.check_lost(lost, len(text), what, "Leave out --tokenizer to learn a lossless one", allow_skips)
    return [f"{what}. Its bits per byte are those of the text that it gives back"] if lost else []


def _named_tokenizer(name: str, data: Path) -> Tokenizer:
    """The tokenizer that --tokenizer names: one of ours, one of Hugging Face's, or a sentencepiece model."""
    from support import hub

    if re.fullmatch("hf://[^/]+/[^/]+", name):
        return hub.tokenizer(name.removeprefix("hf://"))
    if not (is_url(name) or os.path.exists(name)):
        raise UserError(f"--tokenizer takes bpe, unigram, char, a hub's OWNER/NAME or a file, and there is no {name}")
    path = files.local(name, data)
    if path.is_dir():
        path = files.local(str(path / "tokenizer.json"), data)
    if files.is_ours(path):
        return load_tokenizer(path)
    if files.head(path).startswith("{"):
        return hub.tokenizer(path)
    try:
        return Tokenizer.from_sentencepiece(path.read_bytes())
    except (RuntimeError, OSError):
        raise UserError(f"{path} is neither a sentencepiece .model file nor a tokenizer.json") from None


def _stored_tokenizer(data: Path) -> Tokenizer | None:
    """The data folder's tokenizer. A broken one may be the user's work, so it is an error, and never replaced."""
    path = data / "tokenizer.json"
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        return load_tokenizer(path)
    except UserError as error:
        raise UserError(f"{error}\nFix {path}, or delete it to have it made again.") from None


def _edited_template(data: Path, new: Tokenizer | None) -> Record:
    """The user's edit of the data folder's tokenizer, to lay over the spec of the `new` one (None: a learned one)."""
    old, about = _stored_tokenizer(data), read_about(data) or {}
    if old is None:
        return {}
    original = old.spec["chat"] if old.imported else CHAT_TEMPLATE
    if about.get("tokenizer") == _fingerprint(old):
        original = about.get("chat", original)
    if old.spec["chat"] == original:
        return {}
    is_same = new and _fingerprint(new) == _fingerprint(old)
    if not is_same and (old.imported or (new and new.imported)):
        raise UserError(
            f"{data / 'tokenizer.json'} has an edited chat template, and the new tokenizer has other special tokens: "
            "choose another --data, or delete that file"
        )
    note(f"keeping the edited chat template in {data / 'tokenizer.json'}")
    return {"chat": old.spec["chat"]}


def load_tokenizer(path: Path) -> Tokenizer:
    """A tokenizer.json, with any mistake in it named."""
    try:
        tok = Tokenizer.load(path)
    except ValueError as error:
        if isinstance(error.__cause__, json.JSONDecodeError):
            raise UserError(f"{path} is broken JSON ({error.__cause__})") from None
        raise UserError(str(error) if error.__cause__ else f"{path}: {error}") from None
    if mistake := _mistake(tok):
        raise UserError(f"{path}: `chat` {mistake}")
    return tok


def _mistake(tok: Tokenizer) -> str | None:
    """A user may edit `chat` in tokenizer.json. A typo there must be named, and not be learned as if it were text."""
    form = tok.spec.get("chat")
    if not isinstance(form, dict) or form.keys() != {"start", "system", "roles"} or not isinstance(form["roles"], dict):
        has = ", ".join(form) if isinstance(form, dict) else "none"
        return f"needs the keys start, system and roles, with an object in roles. It has {has}"
    for role in (*_ROLES, *form["roles"]):
        if not isinstance(pair := form["roles"].get(role), list) or len(pair) != 2:
            return f"needs a list of what opens and what closes the role {role!r}. Its roles are {form['roles']}"
    for text in (form["start"], form["system"], *(text for pair in form["roles"].values() for text in pair)):
        if not isinstance(text, str):
            return f"has {text!r} where it needs a text in quotation marks"
        if not tok.imported and (typos := set(re.findall(r"<\|[^\s<>]*>?|<\w+\|>", text)) - tok.special_tokens.keys()):
            return f"has {min(typos)}, which is not one of the special tokens {', '.join(tok.special_tokens)}"
    return None
