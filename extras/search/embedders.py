"""Texts to vectors of length 1, by an embedding model, by a T5's encoder or by one of our checkpoints."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extras.huggingface import hub
from extras.shared.mesh import Mesh
from extras.t5 import Pretrained
from model import GPT
from support import UserError
from support.cli.console import need
from support.runs import checkpoint

RECOMMENDED = "sentence-transformers/all-MiniLM-L6-v2"
WINDOW = 8192  # texts that are sorted by length together: enough to find their like, few enough to hold
_E5 = re.compile(r"\be5-(small|base|large)(-v2)?\W*$")  # their cards ask for prefixes that their files do not name


class Encoder:
    """A text counts by its first `context` tokens, and `cut` counts the texts that were longer."""

    library = False  # whether sentence-transformers runs the model
    mesh: Mesh
    context: int
    cut = 0
    prefixes: Sequence[str] = ("", "")  # what goes before a query, and before a row

    def __call__(self, texts: list[str], batch: int | None = None, queries: bool = False) -> np.ndarray:
        """(N, C) vectors of length 1. Under torchrun each line of the mesh does its share, and all get the whole."""
        vectors, cut = zip(*self.mesh.map(lambda mine: self._embed(mine, batch, queries), texts), strict=True)
        self.cut += sum(cut)
        return np.stack(vectors)

    def _embed(self, texts: list[str], batch: int | None, queries: bool) -> list[tuple[np.ndarray, bool]]:
        """Each text's vector, and whether the text was cut."""
        raise NotImplementedError


def load(name: str, mesh: Mesh, context: int = 512, data: str = "data", library: bool = True) -> Encoder:
    """An embedding model is known by its modules.json. Without `library`, even that kind is read as a plain T5."""
    if name == RECOMMENDED:  # say what to install before anything is downloaded
        need("sentence_transformers", "sentence-transformers")
    if library and not _is_checkpoint(name) and (hub.folder(name, with_weights=False) / "modules.json").is_file():
        return _EmbeddingModel(name, mesh, context)
    return MeanOfStates(name, mesh, context, data)


def _is_checkpoint(name: str) -> bool:
    path = Path(name).expanduser()
    return path.is_file() or path.suffix == ".pt" or (path / "ckpt_final.pt").exists()


class _EmbeddingModel(Encoder):
    """A model that was trained to put a question near its answer. Its library knows how it pools its states."""

    library = True

    def __init__(self, name: str, mesh: Mesh, context: int) -> None:
        if mesh.shards > 1:
            raise UserError(f"each device holds the whole of {name}: make MODEL 1 in --mesh DATA,MODEL")
        load_model = need("sentence_transformers", "sentence-transformers").SentenceTransformer
        need("transformers").utils.logging.disable_progress_bar()
        try:
            no_pickles = {"use_safetensors": True}
            model = load_model(os.path.expanduser(name), device=str(mesh.device), model_kwargs=no_pickles)
        except Exception as error:  # a download or a damaged file can fail in any way
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:150]
            raise UserError(f"{name} cannot be loaded as an embedding model: {cause}") from None
        self.model, self.mesh = model.float(), mesh
        self.context = model.max_seq_length = min(context, model.max_seq_length)
        own = model.prompts.get("query") or "", model.prompts.get("document") or model.prompts.get("passage") or ""
        self.prefixes = ("query: ", "passage: ") if _E5.search(name) and not any(own) else own

    def _embed(self, texts: list[str], batch: int | None, queries: bool) -> list[tuple[np.ndarray, bool]]:
        if not texts:
            return []
        tok, prefix = self.model.tokenizer, self.prefixes[not queries]
        for special in tok.all_special_tokens:  # with a space in it, a "[SEP]" in the text stays text
            texts = [text.replace(special, f"{special[0]} {special[1:]}") for text in texts]
        encode = self.model.encode_query if queries else self.model.encode_document
        vectors = encode(texts, prompt=prefix, batch_size=batch or 32, normalize_embeddings=True)
        whole = tok([prefix + text for text in texts], truncation=True, max_length=self.context + 1)["input_ids"]
        return [(vector, len(ids) > self.context) for vector, ids in zip(vectors, whole, strict=True)]


class MeanOfStates(Encoder):
    """Any model turns each token into a state that reflects the words around it. Their mean stands for the text."""

    def __init__(self, name: str, mesh: Mesh, context: int, data: str) -> None:
        self.mesh, self.context = mesh, context
        self.end: list[int] = []  # what a text ends in, even if it is cut
        if _is_checkpoint(name):
            model, tok, _ = checkpoint.load(Path(name).expanduser(), data)
            if mesh.shards > 1:
                _shard(model, mesh.grid["model"])
            model.to(mesh.device).eval()
            self.width, self.context = model.config.width, min(context, model.config.context)
            self.tokenize = lambda text: tok.encode(text) or [tok["<|endoftext|>"]]
            self.states = lambda ids, mask: model.states(ids)  # no token sees the padding that comes after it
        else:
            t5 = Pretrained(name, mesh, decoder=False)
            self.width, self.tokenize, self.states = t5.model.config.width, t5.encode, t5.model.encode
            self.end = t5.encode("")

    @torch.no_grad()
    def _embed(self, texts: list[str], batch: int | None, queries: bool) -> list[tuple[np.ndarray, bool]]:
        whole = [self.tokenize(self.prefixes[not queries] + text) for text in texts]
        rows = [ids if len(ids) <= self.context else ids[: self.context - len(self.end)] + self.end for ids in whole]
        vectors = torch.empty(len(rows), self.width)
        for some in self.mesh.batches([len(row) for row in rows], batch):
            ids, mask = self.mesh.padded([rows[i] for i in some])
            # Padding must stay out of both attention and the mean, or a vector would depend on its neighbours' length.
            total = (self.states(ids, mask) * mask[..., None]).sum(1)  # (B, C)
            vectors[some] = F.normalize(total, dim=1).cpu()  # the sum points the same way as the mean
        return [(vector, len(ids) > self.context) for vector, ids in zip(vectors.numpy(), whole, strict=True)]


def _shard(model: GPT, mesh: Any) -> None:
    """t5_model.shard, for a GPT. Its qkv cannot be cut between heads, so it is taken apart first."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if model.config.kind != "gpt" or model.config.kv_heads % mesh.size() or model.config.ffn_width % mesh.size():
        raise UserError(f"{mesh.size()} devices cannot share this model's heads: change MODEL in --mesh DATA,MODEL")
    for block in model.blocks:
        attention: Any = block.attn
        attention.qkv = _Apart(attention.qkv.weight.detach().split(attention.qkv.sizes))
        first = {name: ColwiseParallel() for name in ("attn.qkv.parts.*", "ffn.gate", "ffn.up")}
        parallelize_module(block, mesh, {**first, "attn.out": RowwiseParallel(), "ffn.down": RowwiseParallel()})


class _Apart(nn.Module):
    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(weight.size(1), len(weight), bias=False) for weight in weights)
        self.load_state_dict({f"parts.{i}.weight": weight for i, weight in enumerate(weights)})

    def forward(self, x: Tensor) -> list[Tensor]:
        return [part(x) for part in self.parts]
