"""Which tokenizer a corpus gets: a learned one or the user's, with any chat template that the user has edited."""

import base64
import inspect
import json
import math
import re
from pathlib import Path
from typing import Any

import sentencepiece as spm

from support import UserError, files
from support.cli.arguments import is_url
from support.cli.console import note
from tokenizer import Tokenizer

KINDS = ("bpe", "unigram", "char")
_ROLES = ("system", "user", "assistant", "tool")
# The ids of this text are kept with the tokens, so that a stopped run notices an edit of `Tokenizer.encode`.
PROBE = "The  Owl's 1234 eggs,\n\n\tx² ﬁ É 語 🦉 and then " + "".join(map(chr, range(33, 127)))


def default_size(text_bytes: int, largest: int) -> int:
    """A power of two near 2.5 * sqrt(bytes). More pieces shorten the text, but each needs examples."""
    return int(min(32_768, max(512, 2 ** round(math.log2(min(largest, 2.5 * math.sqrt(text_bytes)))))))


def fingerprint(tok: Tokenizer) -> str:
    """Of what decides the ids. The chat template does not, so a user may edit it."""
    return files.digest_of(tok.spec | {"chat": None})


def code_digest() -> str:
    """Changes when a learner edits the functions that make the tokens."""
    return files.digest_of([inspect.getsource(Tokenizer.encode), inspect.getsource(Tokenizer.train)])


def encodes_as_before(tok: Tokenizer, about: dict[str, Any]) -> bool:
    """Whether `encode` still does what it did for these tokens. Before version 3, that was what sentencepiece does."""
    if "probe" in about or tok.imported:
        return tok.encode(PROBE) == about.get("probe", tok.encode(PROBE))
    library = spm.SentencePieceProcessor(model_proto=base64.b64decode(tok.spec["sentencepiece"]))
    return tok.encode(PROBE) == library.encode(PROBE)


def named(name: str, data: Path) -> Tokenizer:
    """The tokenizer in the file that --tokenizer names."""
    if not is_url(name) and not Path(name).is_file():
        raise UserError(f"--tokenizer takes bpe, unigram, char or a sentencepiece file, and there is no file {name}")
    path = files.local(name, data)
    try:
        tok = load_tokenizer(path) if files.is_ours(path) else Tokenizer.from_sentencepiece(path.read_bytes())
    except (RuntimeError, OSError):
        raise UserError(f"{path} is neither a sentencepiece .model file nor a tokenizer.json from flatgpt") from None
    probe = "  A  b\n\n\tx² ﬁ 語 🦉 "
    if (back := tok.decode(tok.encode(probe))) != probe:
        note(f"this tokenizer loses text, so its bits per byte compare with no other's: {probe!r} becomes {back!r}")
    return tok


def stored(data: Path) -> Tokenizer | None:
    """The data folder's tokenizer. A broken one may be the user's work, so it is an error, and never replaced."""
    path = data / "tokenizer.json"
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        return load_tokenizer(path)
    except UserError as error:
        raise UserError(f"{error}\nFix {path}, or delete it to have it made again.") from None


def is_edited(tok: Tokenizer, about: dict[str, Any] | None) -> bool:
    """Whether the data folder's tokenizer has another chat template than it came with."""
    if about and "chat" in about and about["tokenizer"] == fingerprint(tok):
        return tok.spec["chat"] != about["chat"]
    if tok.imported:
        return False
    return tok.spec["chat"] != Tokenizer.from_sentencepiece(base64.b64decode(tok.spec["sentencepiece"])).spec["chat"]


def edited(data: Path, about: dict[str, Any] | None, new: Tokenizer | None) -> dict[str, Any]:
    """The user's edit of the data folder's tokenizer, to lay over the spec of the `new` one (None: a learned one)."""
    old = stored(data)
    if old is None or not is_edited(old, about):
        return {}
    path = data / "tokenizer.json"
    if (old.imported or (new and new.imported)) and not (new and fingerprint(new) == fingerprint(old)):
        raise UserError(
            f"{path} has an edited chat template, and the new tokenizer has other special tokens: "
            "choose another --data, or delete that file"
        )
    note(f"keeping the edited chat template in {path}")
    return {"chat": old.spec["chat"]}


def load_tokenizer(path: Path) -> Tokenizer:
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
        if not tok.imported and (typos := set(re.findall(r"<\|[^\s<>]*>?|<\w+\|>", text)) - tok.markers.keys()):
            return f"has {min(typos)}, which is not one of the special tokens {', '.join(tok.markers)}"
    return None
