"""A Hugging Face model, by hub name or folder, to its files and weights."""

from __future__ import annotations

import json
import re
from pathlib import Path

from torch import Tensor

from support import UserError
from support.cli.console import need

_SMALL_FILES, _WEIGHTS = ["*.json", "*.model", "*.jinja", "merges.txt"], ["model*.safetensors"]  # no code or pickles


def folder(name: str | Path, with_weights: bool = True) -> Path:
    """The folder itself, or the one that the hub's library downloads the model to."""
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(name)):
            raise UserError(f"{name} is neither a model's folder nor a hub name like HuggingFaceTB/SmolLM2-135M")
        download, gated = need("huggingface_hub").snapshot_download, need("huggingface_hub.errors").GatedRepoError
        wanted = _SMALL_FILES + _WEIGHTS if with_weights else _SMALL_FILES
        try:
            path = Path(download(str(name), allow_patterns=wanted, ignore_patterns=["*/*"]))
        except gated:
            raise UserError(
                f"{name} cannot be downloaded until you accept its licence at https://huggingface.co/{name} "
                "and log in with `hf auth login`"
            ) from None
        except Exception as error:  # the library passes on its HTTP client's errors, which share no base class
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:150]
            raise UserError(f"{name} is no folder here, and cannot be downloaded: {cause}") from None
    if (path / "adapter_config.json").is_file() and not (path / "config.json").is_file():
        raise UserError(
            f"{name} is a LoRA adapter, and not a whole model: merge it into its base model first, "
            "with merge_and_unload() and save_pretrained() of the peft library"
        )
    if not (path / "config.json").is_file():
        raise UserError(f"{name} has no config.json, so it is not a Hugging Face model: check the name")
    return path


def weights(path: Path) -> dict[str, Tensor]:
    """The tensors in a folder's safetensors file, or in all its shards."""
    safetensors, load = need("safetensors"), need("safetensors.torch").load_file
    index, names = path / "model.safetensors.index.json", ["model.safetensors"]
    if index.is_file() and not (path / names[0]).is_file():
        try:
            names = sorted({str(name) for name in json.loads(index.read_bytes())["weight_map"].values()})
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{index} is damaged or incomplete: fetch it again") from None
    found: dict[str, Tensor] = {}
    for name in names:
        if not (path / name).is_file():
            raise UserError(f"{path} has no {name}. Only safetensors weights are read: a pickle could run code")
        try:
            found |= load(path / name)
        except safetensors.SafetensorError as error:
            raise UserError(f"{path / name} is damaged or incomplete ({error}): fetch it again") from None
    if broken := [name for name, weight in found.items() if weight.is_floating_point() and not weight.isfinite().all()]:
        raise UserError(f"{path} is damaged: its weight {broken[0]} is not finite")
    return found
