"""The tokens that a run asks for: reused if the data folder holds them, and built by one run at a time if not."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from support import UserError, files
from support.cli.arguments import absolute
from support.cli.console import note
from support.cli.settings import TextSettings
from support.corpus import data_folder, sources, tokenizing, vocabulary
from support.corpus.data_folder import READING, Corpus, load, made_from
from support.corpus.documents import passages
from support.files.disk import lock
from tokenizer import Tokenizer

__all__ = ["Corpus", "encode", "load", "prepare", "restore", "shareable", "shared"]


def prepare(args: TextSettings, tok: Tokenizer | None = None, largest_vocab: int = 32_768) -> Corpus:
    """The corpus that train.py's flags ask for, built unless the data folder holds it. `tok` overrides the flags."""
    flags = vars(args)
    data = Path(flags["data"])
    if (there := load(data)) is None and data.is_dir():
        with lock(data, wait=True):  # another run may be building it just now
            there = load(data)
    about = there.about if there else data_folder.read_about(data)
    recipe = {name: flags[name] for name in ("text", "val_text", *READING, "tokenizer", "vocab")}
    recipe |= {flag: [*map(absolute, recipe[flag])] for flag in ("text", "val_text") if recipe[flag]}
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
    plan = {"flatgpt_corpus": data_folder.FORMAT, "recipe": recipe, "largest_vocab": largest_vocab}
    plan = data_folder.upgraded(plan | sources.record(texts) | {"code_digest": vocabulary.code_digest()})
    if not there or _difference(there, plan, tok):  # ready tokens need no lock, which a run may hold for hours
        del there  # Windows cannot replace a file that is still mapped
        with lock(data, wait=True):
            there = load(data)
            if not there or (why := _difference(there, plan, tok)):
                if about:
                    note(f"rebuilding {data}: {why if there else 'its files do not belong together'}")
                del there
                return data_folder.build(data, plan, texts, tok)
    there.about |= plan  # the same text may lie somewhere else by now
    return there


def restore(args: TextSettings, about: dict[str, Any], tok: Tokenizer) -> Corpus:
    """The very tokens that a run was started on, even if the data folder has since been used for other text."""
    flags, wanted = vars(args), data_folder.upgraded(about)
    data = Path(flags["data"])
    if not vocabulary.encodes_as_before(tok, about):
        raise UserError("Tokenizer.encode has changed since this run began: undo the edit, or start without --resume")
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
    return data_folder.renamed(about | {"sources": None}, files.shareable)


def shared(args: TextSettings, about: dict[str, Any]) -> Corpus:
    """The corpus that the first process has prepared."""
    data = Path(vars(args)["data"])
    if (there := _holding(data, about)) is None:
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
        text.print_read()
    return np.frombuffer(ids.getbuffer(), "<u4")


def _serves_as_it_is(there: Corpus, tok: Tokenizer | None) -> bool:
    """For a run without --text. An earlier release's tokens are made again, but only if their text is at hand."""
    recipe = there.about["recipe"]
    if _is_stale(there) or (tok is not None and not _has_tokenizer(there, there.about, tok)):
        return False
    names = (recipe["text"] or []) + (recipe["val_text"] or [])
    return "code_digest" in there.about or not all(Path(name).exists() for name in names)


def _holding(data: Path, about: dict[str, Any]) -> Corpus | None:
    """The folder's corpus, if it has the tokens that `about` describes."""
    there = load(data)
    return there if there and there.about["id"] == about["id"] else None


def _difference(there: Corpus, plan: dict[str, Any], tok: Tokenizer | None) -> str | None:
    """Why the folder's corpus is not the planned one."""
    if made_from(there.about) != made_from(plan):
        return "it was made from other text"
    if not _has_tokenizer(there, plan, tok):
        return "it was made with another tokenizer"
    if "code_digest" not in there.about:
        return "it was made by an earlier release, which may have trained on copies of the held-out text"
    return "tokenizer.py has changed" if _is_stale(there) else None


def _is_stale(there: Corpus) -> bool:
    is_same_code = there.about.get("code_digest") in (None, vocabulary.code_digest())
    return not (is_same_code and vocabulary.encodes_as_before(there.tokenizer, there.about))


def _has_tokenizer(there: Corpus, plan: dict[str, Any], tok: Tokenizer | None) -> bool:
    """Whether the corpus has the tokenizer that is asked for, apart from the user's edit of its chat template."""
    if tok is None:
        size = plan["recipe"]["vocab"] or vocabulary.default_size(there.about["bytes"], plan["largest_vocab"])
        return there.about["learned"] == [plan["recipe"]["tokenizer"], size]
    if vocabulary.fingerprint(tok) != there.about["tokenizer"]:
        return False
    return tok.spec == there.tokenizer.spec or vocabulary.is_edited(there.tokenizer, there.about)
