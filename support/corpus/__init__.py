"""The tokens that a run asks for: reused if the data folder holds them, and built by one run at a time if not."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import numpy as np

from support import UserError
from support.cli.console import note
from support.corpus import data_folder, sources, tokenizing, vocabulary
from support.corpus.data_folder import READING, Corpus, load, made_from
from support.corpus.documents import passages
from support.files.locking import lock
from tokenizer import Tokenizer

__all__ = ["Corpus", "encode", "load", "prepare", "restore", "shared"]

_FLAGS = ("text", "val_text", *READING, "tokenizer", "vocab")


def prepare(args: Any, tok: Tokenizer | None = None) -> Corpus:
    """The corpus that train.py's flags ask for, built unless the data folder holds it. `tok` overrides the flags."""
    data = Path(args.data)
    there = load(data)
    if there is None and data.is_dir():
        with lock(data, wait=True):  # another run may be building it just now
            there = load(data)
    about = there.about if there else data_folder.read_about(data)
    recipe = {name: getattr(args, name) for name in _FLAGS}
    recipe |= {name: list(recipe[name]) for name in ("text", "val_text") if recipe[name]}  # as JSON gives them back
    if about and not args.text:  # go on with what is there, except where a flag says otherwise
        recipe = about["recipe"] | {name: value for name, value in recipe.items() if value is not None}
        if there and recipe == about["recipe"] and (tok is None or _has_tokenizer(there, recipe, tok)):
            note(f"using the tokens in {data}, made from {', '.join(recipe['text'] or ['the standard library'])}")
            return there
    recipe["tokenizer"] = recipe["tokenizer"] or "bpe"
    if tok is None and recipe["tokenizer"] not in vocabulary.KINDS:
        tok = vocabulary.named(recipe["tokenizer"], data)
    texts = sources.gather(recipe, data, Path(args.out))
    for text in texts.values():
        text.check_and_print()
    plan = {"recipe": recipe, **sources.record(texts)}
    if there and not _difference(there, plan, tok) and _same_paths(there.about, plan):
        return there  # without the lock, which a run that trains in this folder holds for hours
    del there  # Windows cannot replace a file that is still mapped
    with lock(data, wait=True):
        return _reuse(data, plan, tok) or data_folder.build(data, plan, texts, tok)


def restore(args: Any, about: dict[str, Any], tok: Tokenizer) -> Corpus:
    """The very tokens that a run was started on, even if the data folder has since been used for other text."""
    data, wanted = Path(args.data), data_folder.upgraded(about)
    if there := _holding(data, wanted):
        return there
    with lock(data, wait=True):
        if there := _holding(data, wanted):
            return there
        note(f"rebuilding {data}: it no longer holds this run's tokens")
        names = {flag: getattr(args, flag) or about["recipe"][flag] for flag in ("text", "val_text")}
        texts = sources.find_again(wanted, names, data, Path(args.out))
        return data_folder.build(data, wanted, texts, tok)


def shared(args: Any, about: dict[str, Any]) -> Corpus:
    """The corpus that the first process has prepared."""
    there = load(Path(args.data))
    if there is None or there.about["id"] != about["id"]:
        raise UserError(
            f"{args.data} is not this run's: give runs on different text their own --data, "
            "and on several machines put --data and --out on a shared disk"
        )
    return there


def encode(tok: Tokenizer, names: list[str], reading: dict[str, Any], data: Path) -> np.ndarray:
    """The ids that these files would have as --val-text, in memory, with the same notes."""
    text, ids = sources.find(names, data), io.BytesIO()
    sources.count_held_out_splits(text)
    text.check_and_print()
    tokenizing.write(tok, passages(text.sources, reading, text.report), "<u4", ids, ids)
    text.check_and_print()
    if not ids.tell():
        raise UserError(f"there is no text in {', '.join(names)}")
    if not reading.get("limit"):
        text.report.print_read(source.path for source in text.sources)
    return np.frombuffer(ids.getbuffer(), "<u4")


def _reuse(data: Path, plan: dict[str, Any], tok: Tokenizer | None) -> Corpus | None:
    """The folder's corpus if it is the planned one. Otherwise a note says why it is not."""
    there = load(data)
    if there is None:
        if data_folder.read_about(data):
            note(f"rebuilding {data}: its files are incomplete, or do not belong together")
        return None
    if difference := _difference(there, plan, tok):
        note(f"rebuilding {data}: it was made {difference}")
        return None
    if not _same_paths(there.about, plan):  # the project was copied or moved
        there.about |= plan
        data_folder.write_about(data, there.about)
    return there


def _holding(data: Path, about: dict[str, Any]) -> Corpus | None:
    """The folder's corpus, if it has the tokens that `about` describes."""
    there = load(data)
    if there and made_from(there.about) == made_from(about):
        return there if all(there.about[key] == about[key] for key in ("tokenizer", "tokens")) else None
    return None


def _difference(there: Corpus, plan: dict[str, Any], tok: Tokenizer | None) -> str | None:
    if made_from(there.about) != made_from(plan):
        return "from other text"
    return None if _has_tokenizer(there, plan["recipe"], tok) else "with another tokenizer"


def _has_tokenizer(there: Corpus, recipe: dict[str, Any], tok: Tokenizer | None) -> bool:
    """Whether the corpus has the tokenizer that is asked for, apart from the user's edit of its chat template."""
    if tok is None:
        size = recipe["vocab"] or vocabulary.default_size(there.about["bytes"])
        return there.about["learned"] == [recipe["tokenizer"], size]
    if vocabulary.fingerprint(tok) != there.about["tokenizer"]:
        return False
    return tok.spec == there.tokenizer.spec or vocabulary.is_edited(there.tokenizer, there.about)


def _same_paths(about: dict[str, Any], plan: dict[str, Any]) -> bool:
    return all(about["recipe"][name] == plan["recipe"][name] for name in ("text", "val_text"))
