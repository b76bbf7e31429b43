"""Which tokenizer a corpus gets: a learned one or the user's, with any chat template that the user has edited."""

from __future__ import annotations

import base64
import hashlib
import inspect
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece as spm

from support import UserError, files
from support.cli.console import note
from support.corpus.chat_template import load_tokenizer
from support.files.finding import is_url
from tokenizer import Tokenizer

KINDS = ("bpe", "unigram", "char")
CHECKED = 10_000  # tokens whose text is encoded again, to notice an edit of `Tokenizer.encode`
_PROBE = "The  Owl's 1234 eggs,\n\n\tx² ﬁ É 語 🦉 <|end|> " + "".join(map(chr, range(33, 127)))


def default_size(text_bytes: int, largest: int) -> int:
    """A power of two near 2.5 * sqrt(bytes). More pieces shorten the text, but each needs examples."""
    return int(min(32_768, max(512, 2 ** round(math.log2(min(largest, 2.5 * math.sqrt(text_bytes)))))))


def learn(sample: list[str], kind: str, size: int) -> Tokenizer:
    tok = Tokenizer.train(sample, size, kind)
    if len(tok) != size:
        note(f"the vocabulary has {len(tok):,} ids, the nearest to {size:,} that this text allows")
    return tok


def fingerprint(tok: Tokenizer) -> str:
    """Of what decides the ids. The chat template does not, so a user may edit it."""
    return hashlib.sha256(json.dumps(tok.spec | {"chat": None}, sort_keys=True).encode()).hexdigest()[:32]


def code_digest() -> str:
    """Changes when a learner edits the functions that make the tokens."""
    code = inspect.getsource(Tokenizer.encode) + inspect.getsource(Tokenizer.train)
    return hashlib.sha256(code.encode()).hexdigest()[:32]


def encoding_digest(tok: Tokenizer, train: np.ndarray) -> str:
    """Of the ids that `encode` gives for some of the training text, and for all kinds of characters."""
    text = _start_of(train, tok)
    ids = [tok.encode(_PROBE), *(tok.encode(text[i : i + 1000]) for i in range(0, len(text), 1000))]
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:32]


def encodes_as_before(tok: Tokenizer, train: np.ndarray, about: dict[str, Any]) -> bool:
    """Whether `encode` still does what it did for these tokens. Before version 3, that was what sentencepiece does."""
    if "encoding_digest" in about:
        return encoding_digest(tok, train) == about["encoding_digest"]
    if tok.imported:
        return True
    library = spm.SentencePieceProcessor(model_proto=base64.b64decode(tok.spec["sentencepiece"]))
    text = (
        (_PROBE + _start_of(train, tok)).replace("\u2581", "").replace("<|", "")
    )  # the corners in which the two differ
    return tok.encode(text) == library.encode(text)


def _start_of(train: np.ndarray, tok: Tokenizer) -> str:
    return b"".join(tok.token_bytes[token] for token in train[:CHECKED].tolist()).decode(errors="ignore")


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
