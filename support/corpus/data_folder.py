"""The four files of a data folder: reading them if they belong together, and building them."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from support import UserError, files
from support.cli.arguments import is_url
from support.cli.console import note
from support.corpus import held_out, sources, tokenizing, vocabulary
from support.corpus.documents import passages
from support.corpus.sources import Texts
from support.files.disk import check_replaceable
from support.files.skip_report import SkipReport
from tokenizer import Tokenizer

FORMAT, _TOKENS_FORMAT = 3, 1
_FILES = ("corpus.json", "tokenizer.json", "train.bin", "val.bin")
_HEADER = 128  # bytes of JSON before a token file's ids
_SAMPLE = 6_000_000  # characters that the tokenizer learns from, at most
_SEARCHED = 8_000_000  # training tokens among which the held-out text is looked for
# Windows cannot replace a file while any run has it mapped, so there a token file up to this size is read instead.
_READ_WHOLE = 2**28 if sys.platform == "win32" else 0
READING = ("split", "field", "encoding", "limit")  # the flags that decide how files become documents


@dataclass
class Corpus:
    tokenizer: Tokenizer
    train: np.ndarray  # memory-mapped ids: each document, with <|endoftext|> before it
    val: np.ndarray
    about: dict[str, Any]  # corpus.json


def load(data: Path) -> Corpus | None:
    """What the data folder holds, if all its files are whole and belong together."""
    about, tok = read_about(data), vocabulary.stored(data)
    if not about or not tok or vocabulary.fingerprint(tok) != about["tokenizer"]:
        return None
    parts = []
    try:
        for part in ("train", "val"):
            with (data / f"{part}.bin").open("rb") as file:  # opened once: another run may replace it at any moment
                header = json.loads(file.read(_HEADER))
                if os.fstat(file.fileno()).st_size <= _READ_WHOLE:
                    parts.append(np.frombuffer(file.read(), header["dtype"]))
                else:
                    parts.append(np.memmap(file, header["dtype"], "r", offset=_HEADER))
            if header["id"] != about["id"] or len(parts[-1]) != about["tokens"][part]:
                return None
    except (FileNotFoundError, ValueError):
        return None
    return Corpus(tok, parts[0], parts[1], about)


def read_about(data: Path) -> dict[str, Any] | None:
    for path in (data / name for name in _FILES):
        if path.exists() and path.stat().st_size and not files.is_ours(path):
            raise UserError(f"{path} was not written by flatgpt, and is in the way: choose another folder with --data")
    try:
        about: dict[str, Any] = json.loads((data / "corpus.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if about["flatgpt_corpus"] > FORMAT:
        raise UserError(f"{data} was written by a newer flatgpt: update this one, or choose another --data")
    return renamed(upgraded(about), lambda name: name if is_url(name) else os.path.abspath(data / name))


def _write_about(data: Path, about: dict[str, Any]) -> None:
    """Paths inside the project are stored from the data folder. So they do not name the user, and they move with it."""
    project = Path.cwd() if data.absolute().is_relative_to(Path.cwd()) else data.parent
    about = renamed(about, lambda name: os.path.relpath(name, data) if Path(name).is_relative_to(project) else name)
    with files.replacing(data / "corpus.json") as file:
        file.write(json.dumps(about).encode())


def upgraded(about: dict[str, Any]) -> dict[str, Any]:
    """Version 1 listed every file, and had no joint digest. Versions 1 and 2 kept a URL's query."""
    if about["flatgpt_corpus"] == 1:
        about = about | {"flatgpt_corpus": 2} | sources.summary(about["sources"])
    return renamed(about, lambda name: files.shareable(name, keep_path=True))


def renamed(about: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """A copy in which every path and URL has been through `rename`."""
    recipe, listed = dict(about["recipe"]), about["sources"]
    recipe |= {flag: [*map(rename, recipe[flag])] for flag in ("text", "val_text") if recipe[flag]}
    if recipe["tokenizer"] not in vocabulary.KINDS:
        recipe["tokenizer"] = rename(recipe["tokenizer"])
    listed = listed and {part: [[rename(path), *rest] for path, *rest in some] for part, some in listed.items()}
    return about | {"recipe": recipe, "sources": listed}


def made_from(about: dict[str, Any]) -> list[Any]:
    """What decides the text. Where the files lie does not."""
    return [about["digest"], *(about["recipe"][name] for name in READING)]


def build(data: Path, plan: dict[str, Any], texts: Texts, tok: Tokenizer | None) -> Corpus:
    """Fill the folder, whose lock the caller holds. `plan` is the start of corpus.json, or all of an earlier one."""
    for name in _FILES:
        check_replaceable(data / name)
        for stale in data.glob(f".{name}*.flatgpt-partial"):  # from a run that was killed
            stale.unlink()
    edit = vocabulary.edited(data, read_about(data), tok)
    recipe, (found, held) = plan["recipe"], _first_pass(texts, plan)
    about: dict[str, Any] = {"flatgpt_corpus": FORMAT, "learned": None} | plan
    if tok is None:
        size = recipe["vocab"] or vocabulary.default_size(found.size, plan["largest_vocab"])
        about["learned"] = [recipe["tokenizer"], size]
        if len(tok := Tokenizer.train(found.sample, size, recipe["tokenizer"])) != size:
            note(f"the vocabulary has {len(tok):,} ids, the nearest to {size:,} that this text allows")
    about |= {"bytes": found.size, "opening": tokenizing.opening(found), "tokenizer": vocabulary.fingerprint(tok)}
    about.setdefault("chat", tok.spec["chat"])
    about["probe"] = tok.encode(vocabulary.PROBE)
    about.setdefault("id", files.digest_of([made_from(about), *map(about.get, ("tokenizer", "code_digest", "probe"))]))

    with files.replacing(data / "train.bin") as train, files.replacing(data / "val.bin") as val:
        about["tokens"] = _write_tokens(tok, texts, found.split, held, about, train, val)
        if any(plan[key] != about[key] for key in ("bytes", "tokens") if key in plan):
            raise UserError("this run's files no longer give the same tokens: find its tokens with --data")
    with files.replacing(data / "tokenizer.json") as file:
        file.write(json.dumps(tok.spec | edit).encode())
    _write_about(data, about)
    tokens = f"{about['tokens']['train']:,} tokens, vocabulary {len(tok):,}"
    note(f"{found.size / 1e6:,.2f} MB in {found.documents:,} documents: {tokens}")

    corpus = load(data)
    if corpus is None or corpus.about["id"] != about["id"]:  # on a disk that has no locks
        raise UserError(f"another run is writing to {data}: give each its own --data")
    return corpus


def _first_pass(texts: Texts, plan: dict[str, Any]) -> tuple[tokenizing.FirstPass, set[int]]:
    """Read everything once, so that all notes and mistakes come before the long work.

    The set has the fingerprints of the validation text, if the training text has any of them.
    """
    train, val, recipe = texts["train"], texts["val"], plan["recipe"]
    held = held_out.fingerprints(passages(val.sources, recipe | {"limit": None}, val.report))
    val.check_and_print()
    if recipe["val_text"] and not held:
        raise UserError(f"there is no text in {', '.join(recipe['val_text'])}")
    skips_copies = plan["flatgpt_corpus"] >= 3  # an earlier run goes on with the text that it began with
    held = held if skips_copies else set()
    text = held_out.without(held, passages(train.sources, recipe, train.report), train.report)
    found = tokenizing.first_pass(text, max(_SAMPLE, 100 * (recipe["vocab"] or 0)), hold_out=not val.sources)
    train.check_and_print()
    if found.size < 20:
        problem = f"there is {'too little' if found.size else 'no'} text in {sources.described(recipe)}"
        remedy = " to train on, besides what is held out: give --text and --val-text different texts, or only --text"
        raise UserError(problem + remedy * bool(held))
    if found.split:
        found.split.skips_copies = skips_copies
    if recipe["text"] and not recipe["limit"]:
        train.print_read()
    return found, held if train.report.counts[held_out.COPIES] else set()


def _write_tokens(
    tok: Tokenizer,
    texts: Texts,
    split: held_out.Split | None,
    held: set[int],
    about: dict[str, Any],
    train: IO[bytes],
    val: IO[bytes],
) -> dict[str, int]:
    """Write both token files, and count their tokens."""
    recipe, dtype = about["recipe"], "<u2" if len(tok) <= 65_536 else "<u4"
    header = json.dumps({"flatgpt_tokens": _TOKENS_FORMAT, "dtype": dtype, "id": about["id"]}).ljust(_HEADER).encode()
    train.write(header)
    val.write(header)
    text = held_out.without(held, passages(texts["train"].sources, recipe), SkipReport())
    if copies := tokenizing.write(tok, text, dtype, train, val, split, about["bytes"]):
        note(f"{held_out.COPIES}: {copies:,}")
    tokenizing.write(tok, passages(texts["val"].sources, recipe | {"limit": None}), dtype, val, val)
    item = np.dtype(dtype).itemsize
    train.flush()
    if val.tell() == _HEADER:  # too few different passages for any to be drawn: the last tenth is held out
        ids = np.fromfile(train.name, dtype, offset=_HEADER)
        cut = max(1, len(ids) - 1 - len(ids) // 10)
        val.write(ids[:1].tobytes() + ids[cut:].tobytes())
        train.truncate(train.seek(_HEADER + cut * item))
    if split and split.skips_copies:
        val.flush()
        if held_out.is_repeated(*(np.fromfile(file.name, dtype, _SEARCHED, offset=_HEADER) for file in (train, val))):
            note("this text repeats itself, so nothing can be held out, and it gets no score. --val-text takes another")
            val.truncate(val.seek(_HEADER + item))
    return {"train": (train.tell() - _HEADER) // item, "val": (val.tell() - _HEADER) // item}
