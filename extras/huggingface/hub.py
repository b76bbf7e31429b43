"""A Hugging Face model, by hub name or folder, to its files and weights."""

from __future__ import annotations

import re
from pathlib import Path

from torch import Tensor

from support import UserError
from support.cli.console import need

_SMALL_FILES, _WEIGHTS = ["*.json", "*.model", "*.jinja", "merges.txt"], ["model*.safetensors"]  # no code or pickles


def folder(name: str | Path, with_weights: bool = True, known_by: str = "config.json") -> Path:
    """The folder itself, or the one that the hub's library downloads the model to."""
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(name)):
            raise UserError(f"{name} is neither a model's folder nor a hub name like HuggingFaceTB/SmolLM2-135M")
        download, wanted = need("huggingface_hub").snapshot_download, _SMALL_FILES + _WEIGHTS * with_weights
        try:
            path = Path(download(str(name), allow_patterns=wanted, ignore_patterns=["*/*"]))
        except Exception as error:  # the library passes on its HTTP client's errors, which share no base class
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:150]
            remedy = "Check the name. If the model is gated, accept its licence on the hub and run `hf auth login`."
            raise UserError(f"{name} is no folder here, and cannot be downloaded: {cause}\n{remedy}") from None
    if not (path / "config.json").is_file() and not (path / known_by).is_file():
        raise UserError(f"{name} has no config.json, so it is no whole model. If it is a LoRA adapter, merge it first")
    return path


def weights(path: Path) -> dict[str, Tensor]:
    """The tensors in a folder's safetensors file, or in all its shards."""
    safetensors, load = need("safetensors"), need("safetensors.torch").load_file
    shards = sorted(path.glob("model.safetensors")) or sorted(path.glob("model*.safetensors"))
    if not shards:
        raise UserError(f"{path} has no model.safetensors. Only safetensors weights are read: a pickle could run code")
    found: dict[str, Tensor] = {}
    for shard in shards:
        try:
            found |= load(shard)
        except safetensors.SafetensorError as error:
            raise UserError(f"{shard} is damaged or incomplete ({error}): fetch it again") from None
    if broken := [name for name, weight in found.items() if weight.is_floating_point() and not weight.isfinite().all()]:
        raise UserError(f"{path} is damaged: its weight {broken[0]} is not finite")
    return found
