"""The tokens that a run asks for: reused if the data folder holds them, and built by one run at a time if not."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import numpy as np

from support import UserError, files
from support.cli.console import note
from support.cli.settings import TextSettings
from support.corpus import data_folder, sources, tokenizing, vocabulary
from support.corpus.data_folder import READING, Corpus, load, made_from
from support.corpus.documents import passages
from support.files.locking import lock
from tokenizer import Tokenizer

__all__ = ["Corpus", "encode", "load", "prepare", "restore", "shareable", "shared"]

_FLAGS = ("text", "val_text", *READING, "tokenizer", "vocab")


def prepare(args: TextSettings, tok: Tokenizer | None = None, largest_vocab: int = 32_768) -> Corpus:
    """The corpus that train.py's flags ask for, built unless the data folder holds it. `tok` overrides the flags."""
    flags = vars(args)
    data = Path(flags["data"])
    there = load(data)
    if there is None and data.is_dir():
        with lock(data, wait=True):  # another run may be building it just now
            there = load(data)
    about = there.about if there else data_folder.read_about(data)
    recipe = {name: flags[name] for name in _FLAGS}
    recipe |= {name: list(recipe[name]) for name in ("text", "val_text") if recipe[name]}  # as JSON gives them back
    if about and not args.text:  # go on with what is there, except where a flag says otherwise
        recipe = about["recipe"] | {name: value for name, value in recipe.items() if value is not None}
        if there and recipe == about["recipe"] and _serves_as_it_is(there, tok):
            note(f"using the tokens in {data}, made from {sources.described(recipe)}")
            return there
    recipe["tokenizer"] = recipe["tokenizer"] or "bpe"
    if tok is None and recipe["tokenizer"] not in vocabulary.KINDS:
        tok = vocabulary.named(recipe["tokenizer"], data)
    texts = sources.gather(recipe, data, Path(flags["out"]), flags["allow_skips"])
    for text in texts.values():
        text.report.print_new()
    plan = {"flatgpt_corpus": data_folder.FORMAT, "recipe": data_folder.shareable_recipe(recipe, keep_path=True)}
    plan |= sources.record(texts) | {"code_digest": vocabulary.code_digest(), "largest_vocab": largest_vocab}
    if there and not _difference(there, plan, tok) and _is_recorded(there.about, plan):
        return there  # without the lock, which a run that trains in this folder holds for hours
    del there  # Windows cannot replace a file that is still mapped
    with lock(data, wait=True):
        return _reuse(data, plan, texts, tok) or data_folder.build(data, plan, texts, tok)


def restore(args: TextSettings, about: dict[str, Any], tok: Tokenizer) -> Corpus:
    """The very tokens that a run was started on, even if the data folder has since been used for other text."""
    flags, wanted = vars(args), data_folder.upgraded(about)
    data = Path(flags["data"])
    if there := _holding(data, wanted):
        return there
    with lock(data, wait=True):
        if there := _holding(data, wanted):
            return there
        note(f"rebuilding {data}: it no longer holds this run's tokens")
        names = {flag: flags[flag] or about["recipe"][flag] for flag in ("text", "val_text")}
        return data_folder.build(data, wanted, sources.find_again(wanted, names, data, Path(flags["out"])), tok)


def shareable(about: dict[str, Any]) -> dict[str, Any]:
    """What a final checkpoint may keep of `Corpus.about`: no path that lies above the working directory."""
    return about | {"recipe": data_folder.shareable_recipe(about["recipe"], keep_path=False), "sources": None}


def shared(args: TextSettings, about: dict[str, Any]) -> Corpus:
    """The corpus that the first process has prepared."""
    data = Path(vars(args)["data"])
    there = load(data)
    if there is None or there.about["id"] != about["id"]:
        raise UserError(
            f"{data} is not this run's: give runs on different text their own --data, "
            "and on several machines put --data and --out on a shared disk"
        )
    return there


def encode(tok: Tokenizer, names: list[str], reading: dict[str, Any], data: Path) -> np.ndarray:
    """The ids that these files would have as --val-text, in memory, with the same notes."""
    text, ids = sources.find_held_out(names, data, allow_skips=bool(reading.get("allow_skips"))), io.BytesIO()
    tokenizing.write(tok, passages(text.sources, reading, text.report), "<u4", ids, ids)
    text.check_and_print()
    if not ids.tell():
        raise UserError(f"there is no text in {', '.join(files.shareable(name, keep_path=True) for name in names)}")
    if not reading.get("limit"):
        text.report.print_read(source.path for source in text.sources)
    return np.frombuffer(ids.getbuffer(), "<u4")


def _serves_as_it_is(there: Corpus, tok: Tokenizer | None) -> bool:
    """For a run without --text. An earlier release's tokens are checked once against their text, if that is at hand."""
    recipe = there.about["recipe"]
    if _is_stale(there) or (tok is not None and not _has_tokenizer(there, there.about, tok)):
        return False
    names = (recipe["text"] or []) + (recipe["val_text"] or [])
    return "code_digest" in there.about or not all(Path(name).exists() for name in names)


def _reuse(data: Path, plan: dict[str, Any], texts: dict[str, sources.Text], tok: Tokenizer | None) -> Corpus | None:
    """The folder's corpus if it is the planned one. Otherwise a note says why it is not."""
    there = load(data)
    if there is None:
        if data_folder.read_about(data):
            note(f"rebuilding {data}: its files are incomplete, or do not belong together")
        return None
    if difference := _difference(there, plan, tok):
        note(f"rebuilding {data}: it was made {difference}")
        return None
    if "code_digest" not in there.about and not data_folder.is_still_right(there, plan, texts):
        note(f"rebuilding {data}: it was made by an earlier release, whose tokens differ")
        return None
    if not _is_recorded(there.about, plan):  # the project was copied or moved, or an earlier release wrote it
        there.about |= plan | {"encoding_digest": vocabulary.encoding_digest(there.tokenizer, there.train)}
        data_folder.write_about(data, there.about)
    return there


def _holding(data: Path, about: dict[str, Any]) -> Corpus | None:
    """The folder's corpus, if it has the tokens that `about` describes."""
    there = load(data)
    if not there or made_from(there.about) != made_from(about):
        return None
    if any(there.about.get(key) != about[key] for key in ("tokenizer", "tokens", "encoding_digest") if key in about):
        return None
    if not vocabulary.encodes_as_before(there.tokenizer, there.train, about):
        raise UserError("Tokenizer.encode has changed since this run began: undo the edit, or start without --resume")
    return there


def _difference(there: Corpus, plan: dict[str, Any], tok: Tokenizer | None) -> str | None:
    if made_from(there.about) != made_from(plan):
        return "from other text"
    if not _has_tokenizer(there, plan, tok):
        return "with another tokenizer"
    return "before tokenizer.py changed" if _is_stale(there) else None


def _is_stale(there: Corpus) -> bool:
    is_same_code = there.about.get("code_digest") in (None, vocabulary.code_digest())
    return not (is_same_code and vocabulary.encodes_as_before(there.tokenizer, there.train, there.about))


def _has_tokenizer(there: Corpus, plan: dict[str, Any], tok: Tokenizer | None) -> bool:
    """Whether the corpus has the tokenizer that is asked for, apart from the user's edit of its chat template."""
    if tok is None:
        size = plan["recipe"]["vocab"] or vocabulary.default_size(there.about["bytes"], plan["largest_vocab"])
        return there.about["learned"] == [plan["recipe"]["tokenizer"], size]
    if vocabulary.fingerprint(tok) != there.about["tokenizer"]:
        return False
    return tok.spec == there.tokenizer.spec or vocabulary.is_edited(there.tokenizer, there.about)


def _is_recorded(about: dict[str, Any], plan: dict[str, Any]) -> bool:
    return "code_digest" in about and all(
        about["recipe"][name] == plan["recipe"][name] for name in ("text", "val_text")
    )
