"""A Hugging Face model, by hub name or folder, to its files, its weights and its tokenizer."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from support import UserError
from support.console import blaming, need
from tokenizer import Tokenizer

PROBE = "Def f(x):\n\treturn  12345 # café, 고양이 🦉 it's\n\n2. B!\n\n"  # a text on which tokenizers tend to differ
_SMALL_FILES = ["*.json", "*.model", "*.jinja", "merges.txt"]  # no code or pickles
_END = "<|endoftext|>"
_WEIGHTS = "model*.safetensors"


def folder(name: str | Path, with_weights: bool = True, known_by: str = "config.json") -> Path:
    """The folder itself, or the one that the hub's library downloads the model to."""
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(name)):
            raise UserError(f"{name} is neither a model's folder nor a hub name like HuggingFaceTB/SmolLM2-135M")
        download = need("huggingface_hub").snapshot_download
        wanted = [*_SMALL_FILES, _WEIGHTS] if with_weights else _SMALL_FILES
        remedy = "Check the name. If the model is gated, accept its licence on the hub and run `hf auth login`."
        with blaming(f"{name} is no folder here, and cannot be downloaded", remedy):
            path = Path(download(str(name), allow_patterns=wanted, ignore_patterns=["*/*"]))
    if not (path / "config.json").is_file() and not (path / known_by).is_file():
        raise UserError(f"{name} has no config.json, so it is no whole model. If it is a LoRA adapter, merge it first")
    return path


def config(path: Path, name: str = "config.json") -> dict[str, Any]:
    with blaming(f"{path / name} is damaged", "Fetch it again."):
        return dict(json.loads((path / name).read_bytes()))


def weights(path: Path) -> dict[str, Tensor]:
    """The tensors in a folder's safetensors file, or in all its shards."""
    shards = sorted(path.glob("model.safetensors")) or sorted(path.glob(_WEIGHTS))
    if not shards:
        raise UserError(f"{path} has no model.safetensors. Only safetensors weights are read: a pickle could run code")
    load = need("safetensors.torch").load_file
    found = {}
    for shard in shards:
        with blaming(f"{shard} is damaged or incomplete", "Fetch it again."):
            found.update(load(shard))
    for name, weight in found.items():
        if weight.is_floating_point() and not weight.isfinite().all():
            raise UserError(f"{path} is damaged: its weight {name} is not finite")
    return found


def tokenizer(name: str | Path, vocab: int = 0) -> Tokenizer:
    """A published tokenizer as ours, with the same ids. `vocab` is its model's number of ids, which may be larger."""
    theirs, stops = published_tokenizer(name)
    backend = theirs.backend_tokenizer
    size = max(backend.get_vocab().values()) + 1
    if 0 < vocab < size:
        raise UserError(f"the tokenizer has more ids than the model's {vocab:,}")
    table = _token_bytes(backend, vocab or size)
    special = _special_tokens(backend)
    letter = theirs.encode("a", add_special_tokens=False)[0]
    with_start = theirs.encode("a")
    start = theirs.decode(with_start[: with_start.index(letter)])
    # A model that has never chatted has learned no special tokens for it, so its roles are plain words.
    plain = {role: [f"{role.title()}:\n", "\n"] for role in ("system", "user", "tool")}
    plain["assistant"] = ["Assistant:\n", stops[0]]
    spec = {
        "flatgpt_tokenizer": 1,
        "markers": special,
        "aliases": {} if _END in special else {_END: start or theirs.eos_token or stops[0]},
        "text_start": start,
        "chat": {"start": start, "system": "", "roles": plain},
        "huggingface": backend.to_str(),
        "bytes": [piece.hex() for piece in table],
        "adds_space": table[letter].startswith(b" "),
    }
    tok = Tokenizer(spec)
    ids = theirs.encode(PROBE, add_special_tokens=False)
    if tok.encode(PROBE) != ids or tok.decode(ids) != backend.decode(ids):
        raise UserError(f"this {type(backend.model).__name__} tokenizer does not map ids to bytes in a way known here")
    return tok


def published_tokenizer(name: str | Path) -> tuple[Any, list[str]]:
    """transformers' tokenizer for a hub name, a folder or a file, and the special tokens that end a text."""
    # Not AutoTokenizer, which may build the tokenizer anew, and then drops steps such as SmolLM2's Digits.
    library = need("transformers").PreTrainedTokenizerFast
    path = Path(name).expanduser()
    if not path.is_file():
        path = folder(name, with_weights=False, known_by="tokenizer.json") / "tokenizer.json"
    if not path.is_file():
        raise UserError(f"{name} has no tokenizer.json: save its tokenizer there with transformers' save_pretrained")
    settings: dict[str, Any] = {}
    with blaming(f"the tokenizer in {name} does not load"):
        if path.name == "tokenizer.json":  # then the files beside it belong to it
            theirs = library.from_pretrained(path.parent)
            for file in ("config.json", "generation_config.json"):
                if path.with_name(file).is_file():
                    settings |= config(path.parent, file)
        else:
            theirs = library(tokenizer_file=str(path))
    backend = theirs.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()

    # The model's own settings come first: its tokenizer's eos_token has been wrong for both Qwen2.5 and Llama 3.
    special = _special_tokens(backend)
    ids = np.ravel(settings.get("eos_token_id", []))
    stops = [text for text, token in special.items() if token in ids] or [theirs.eos_token or _END]
    if stops[0] not in special:
        raise UserError(f"{name} has no special token to end a text: name its eos_token in a tokenizer_config.json")
    return theirs, stops


def _special_tokens(backend: Any) -> dict[str, int]:
    added = backend.get_added_tokens_decoder()
    return {token.content: i for i, token in added.items() if token.special}


def _token_bytes(backend: Any, vocab: int) -> list[bytes]:
    """Each id's bytes. A vocabulary spells them in one of two ways, and added tokens are plain text."""
    characters = need("transformers.convert_slow_tokenizer").bytes_to_unicode()  # GPT-2's way: one for each byte
    byte_of = {char: byte for byte, char in characters.items()}
    decoder = json.loads(backend.to_str())["decoder"]
    byte_level = "ByteLevel" in str(decoder)
    added = backend.get_added_tokens_decoder()
    table = []
    for token in range(vocab):
        piece = backend.id_to_token(token) or ""  # some tables are padded to a round size
        if token in added:
            data = b"" if added[token].special else piece.encode()
        elif byte_level and set(piece) <= byte_of.keys():
            data = bytes(byte_of[char] for char in piece)
        elif byte_level:
            data = piece.encode()
        elif re.fullmatch("<0x[0-9A-F]{2}>", piece):  # sentencepiece's way
            data = bytes.fromhex(piece[3:5])
        else:
            data = piece.replace("\u2581", " ").encode()
        table.append(data)
    return table
