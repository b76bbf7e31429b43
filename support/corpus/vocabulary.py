"""Which tokenizer a corpus gets: a learned one or the user's, with any chat template that the user has edited."""

from __future__ import annotations

import base64
import hashlib
import json
import math
from pathlib import Path
from typing import Any

from support import UserError, files
from support.cli.console import note
from support.corpus.chat_template import load_tokenizer
from support.files.finding import is_url
from tokenizer import Tokenizer

KINDS = ("bpe", "unigram", "char")


def default_size(text_bytes: int) -> int:
    """A power of two near 2.5 * sqrt(bytes). More pieces shorten the text, but each needs examples."""
    return int(min(32_768, max(512, 2 ** round(math.log2(2.5 * math.sqrt(text_bytes))))))


def learn(sample: list[str], kind: str, size: int) -> Tokenizer:
    tok = Tokenizer.train(sample, size, kind)
    if len(tok) != size:
        note(f"the vocabulary has {len(tok):,} ids, the nearest to {size:,} that this text allows")
    return tok


def fingerprint(tok: Tokenizer) -> str:
    """Of what decides the ids. The chat template does not, so a user may edit it."""
    return hashlib.sha256(json.dumps(tok.spec | {"chat": None}, sort_keys=True).encode()).hexdigest()[:32]


def named(name: str, data: Path) -> Tokenizer:
    """The tokenizer in the file that --tokenizer names."""
    if not is_url(name) and not Path(name).is_file():
        raise UserError(f"--tokenizer takes bpe, unigram, char or a sentencepiece file, and there is no file {name}")
    path = files.local(name, data)
    try:
        tok = load_tokenizer(path) if files.is_ours(path) else Tokenizer.from_sentencepiece(path.read_bytes())
    except (RuntimeError, OSError):
        raise UserError(f"{name} is neither a sentencepiece .model file nor a tokenizer.json from flatgpt") from None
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
