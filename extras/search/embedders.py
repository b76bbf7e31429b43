"""Texts to vectors of length 1, by an embedding model, by a T5's encoder or by one of our checkpoints."""

import copy
import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from extras.mesh import Mesh
from extras.t5 import Pretrained
from support import UserError, checkpoint, hub
from support.console import blaming, need, note
from support.files import check_lost

RECOMMENDED = "sentence-transformers/all-MiniLM-L6-v2"
_E5 = re.compile(r"\be5-(small|base|large)(-v2)?\W*$")  # their cards ask for prefixes that their files do not name


@dataclass
class Encoder:
    """A model as the search uses it. A text counts by its first `context` tokens."""

    mesh: Mesh
    context: int
    tokenize: Callable[[str], list[int]]
    embed: Callable[[list[str], str, bool], np.ndarray]  # a batch of texts, their prefix, and whether they are queries
    prefixes: Sequence[str] = ("", "")  # what goes before a query, and before a row
    library: bool = False  # whether sentence-transformers runs the model

    def __call__(self, texts: list[str], batch: int | None = None, queries: bool = False) -> np.ndarray:
        """(N, C) vectors of length 1. Under torchrun each data-parallel group does a share."""
        prefix = self.prefixes[0 if queries else 1]
        lengths = self._lengths(texts).clip(max=self.context)
        vectors = self.mesh.map(lambda some: self.embed(some, prefix, queries), texts, list(lengths), batch)
        return np.stack(vectors)

    def _lengths(self, texts: list[str]) -> np.ndarray:
        return np.array([len(self.tokenize(text)) for text in texts])

    def check_lengths(self, texts: list[str], allow_skips: bool) -> None:
        """What lies beyond the context cannot be found by its meaning, so it counts as lost."""
        lengths = self._lengths(texts)
        beyond = lengths[lengths > self.context] - self.context
        lost, total = beyond.sum(), lengths.sum()
        if lost:
            what = f"{len(beyond):,} rows are longer than {self.context} tokens, and lose {lost:,} of {total:,} tokens"
            remedy = "Pass a smaller --passage-length, shorten a table's rows, or raise --context if the model allows"
            check_lost(lost, total, what, remedy, allow_skips)
            note(what)


def load(name: str, mesh: Mesh, context: int = 512, data: str = "data", library: bool = True) -> Encoder:
    """An embedding model is known by its modules.json. Without `library`, even that kind is read as a plain T5."""
    if name == RECOMMENDED:  # say what to install before anything is downloaded
        need("sentence_transformers", "sentence-transformers")
    path = Path(name).expanduser()
    if path.is_file() or path.suffix == ".pt" or (path / "ckpt_final.pt").exists():
        encoder = _checkpoint(path, mesh, context, data)
    elif library and Path(hub.folder(name, False, known_by="modules.json"), "modules.json").is_file():
        encoder = _embedding_model(name, mesh, context)
    else:
        t5 = Pretrained(name, mesh, decoder=False)
        return _mean_pooling(mesh, context, t5.encode, t5.model.encode, end=t5.encode(""))
    if mesh.shards > 1:
        raise UserError(f"only a T5 is split between devices, and {name} is none: make MODEL 1 in --mesh DATA,MODEL")
    return encoder


def _embedding_model(name: str, mesh: Mesh, context: int) -> Encoder:
    """A model that was trained to put a question near its answer. Its library knows how it pools hidden states."""
    load_model = need("sentence_transformers", "sentence-transformers").SentenceTransformer
    need("transformers").utils.logging.disable_progress_bar()
    with blaming(f"{name} cannot be loaded as an embedding model"):
        no_pickles = {"use_safetensors": True}
        model = load_model(os.path.expanduser(name), device=str(mesh.device), model_kwargs=no_pickles)
    model.float()
    context = min(context, model.max_seq_length)
    tok = model.tokenizer
    if model.max_seq_length == math.inf:  # a static model, such as model2vec's: a table of one vector for each token
        tok.no_truncation()
        tokenize = functools.partial(copy.deepcopy(tok).encode, add_special_tokens=False)
        tok.enable_truncation(context)
    else:
        tokenize = functools.partial(tok.encode, verbose=False)
        model.max_seq_length = context
    prompt = model.prompts.get
    prefixes = prompt("query") or "", prompt("document") or prompt("passage") or ""
    if _E5.search(name) and not any(prefixes):
        prefixes = "query: ", "passage: "

    def embed(texts: list[str], prefix: str, queries: bool) -> np.ndarray:
        for special in getattr(tok, "all_special_tokens", []):  # with a space in it, a "[SEP]" stays text
            texts = [text.replace(special, f"{special[0]} {special[1:]}") for text in texts]
        encode = model.encode_query if queries else model.encode_document
        return encode(texts, prompt=prefix, batch_size=len(texts), normalize_embeddings=True)

    return Encoder(mesh, context, tokenize, embed, prefixes, library=True)


def _checkpoint(path: Path, mesh: Mesh, context: int, data: str) -> Encoder:
    """A GPT needs no mask, since no token sees the padding that comes after it."""
    model, tok, _ = checkpoint.load(path, data)
    model.to(mesh.device).eval()
    context = min(context, model.config.context)
    empty = [tok["<|endoftext|>"]]
    return _mean_pooling(mesh, context, lambda text: tok.encode(text) or empty, lambda ids, _: model.states(ids), [])


def _mean_pooling(
    mesh: Mesh,
    context: int,
    tokenize: Callable[[str], list[int]],
    states: Callable[[Tensor, Tensor], Tensor],  # (B, T) ids and their mask to (B, T, C)
    end: list[int],  # what a text ends in, even if it is cut
) -> Encoder:
    """Any model turns each token into a hidden state, which reflects its context. Their mean stands for the text."""

    @torch.no_grad()
    def embed(texts: list[str], prefix: str, queries: bool) -> np.ndarray:
        rows = [tokenize(prefix + text) for text in texts]
        for row in rows:
            if len(row) > context:
                row[context - len(end) :] = end
        ids, mask = mesh.padded(rows)
        # Padding must stay out of both attention and the mean, or a vector would depend on its neighbours' length.
        real = states(ids, mask) * mask[..., None]
        return F.normalize(real.sum(1)).cpu().numpy()  # (B, C): the sum points the same way as the mean

    return Encoder(mesh, context, tokenize, embed)
