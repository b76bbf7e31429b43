"""A checkpoint: tensors and plain values in one file, with all that is needed to use the model."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
import os
import pickle
import warnings
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from model import GPT, Config
from support import UserError, files
from support.console import blaming, note
from support.corpus import load_tokenizer
from support.flags import flag
from support.machine import is_only_rounding, made_up_text
from tokenizer import Tokenizer

if TYPE_CHECKING:
    from train import Settings, Training

_FORMAT = 4
# Each kind of model is a module, which has a Config and this class.
KINDS = {"gpt": ("model", "GPT"), "gpt2": ("extras.gpt2", "GPT2"), "relm": ("extras.relm", "ReLM")}
# Wrong content raises one of these. Any other error is a bug, and keeps its traceback.
_blaming = functools.partial(blaming, errors=(AttributeError, KeyError, TypeError, ValueError, RuntimeError))


@dataclass
class Start:
    """An open checkpoint, such as the one that a run starts from."""

    path: str | Path
    config: Config
    tok: Tokenizer
    content: dict[str, Any]
    resumed: bool = False  # whether it is this very run, stopped
    memory: dict[str, Any] = field(default_factory=dict)  # what this run must remember if it is stopped
    sources: list[str] = field(default_factory=list)  # digests, by which it would then know its data

    @property
    def imported(self) -> bool:
        """Whether it was pretrained elsewhere. One that train.py began may have a published tokenizer too."""
        return self.tok.imported and not self.content.get("from_scratch")


# ---- Models


def load(path: str | Path, data: str | Path = "data") -> tuple[GPT, Tokenizer, dict[str, Any]]:
    """A checkpoint's model, its tokenizer, and the rest of its content."""
    start = open_start(path, data)
    model = new_model(start.config)
    load_weights(model, start, to_train_on=False)
    del start.content["model"]
    return model, start.tok, start.content


def default_path() -> Path:
    chat, base = Path("runs/chat/ckpt_final.pt"), Path("runs/base/ckpt_final.pt")
    if not chat.exists():
        if not base.exists():
            raise UserError("there is no model in runs/ yet: run `python train.py`, or name one with --ckpt")
        return base
    if base.exists() and base.stat().st_mtime > chat.stat().st_mtime:
        note(f"{chat} answers, but there is a newer base model: to try that, pass --ckpt {base}")
    return chat


def open_start(path: str | Path, data: str | Path) -> Start:
    content = read(path)
    beside = Path(data) / "tokenizer.json"
    if "tokenizer" not in content and not beside.is_file():
        raise UserError(f"{path} holds no tokenizer, and {data} has no tokenizer.json: name its folder with --data")
    with _blaming(f"the tokenizer of {path} does not load"):
        tok = Tokenizer(content["tokenizer"]) if "tokenizer" in content else load_tokenizer(beside)
    with _blaming(f"{path} is not a checkpoint of this model"):
        config = _config_class(content.get("kind", "gpt"))(**content["config"])
    if "tokenizer" not in content and len(tok) != config.vocab:
        raise UserError(f"{path} has {config.vocab} ids and {data}/tokenizer.json has {len(tok)}: check --data")
    return Start(path, config, tok, content)


def _config_class(kind: str) -> Any:
    if kind not in KINDS:
        raise UserError(f"this flatgpt has no model of the kind {kind!r}: update it with `git pull`")
    return importlib.import_module(KINDS[kind][0]).Config


def config_for(args: Settings, vocab: int, start: Start | None) -> Config:
    """Each setting that the model's Config has a field for goes there, so a fork's new one needs no more than that."""
    if start and start.resumed:
        return start.config
    kind = _config_class(args.model)
    fields = {field.name for field in dataclasses.fields(kind)}
    foreign = args.given & Config().to_dict().keys() - fields
    if foreign:
        raise UserError(f"{flag(min(foreign))} does not apply to --model {args.model}: leave it out")
    values = start.config.to_dict() if start else {"vocab": vocab}
    for name in fields & args.to_dict().keys() - {"vocab"}:
        values[name] = getattr(args, name)
    try:
        return kind(**values)
    except ValueError as error:  # sizes that do not fit each other
        raise UserError(error) from None


def new_model(config: Config) -> GPT:
    module, name = KINDS[config.kind]
    return getattr(importlib.import_module(module), name)(config)


def model_to_tune(start: Start, args: Training) -> GPT:
    """The model with at least the run's context, and with its dropout. It takes the weights away from `start`."""
    context = max(args.context, start.config.context)
    torch.manual_seed(args.seed)
    model = new_model(dataclasses.replace(start.config, context=context, dropout=args.dropout))
    load_weights(model, start)
    del start.content["model"]
    return model


def resized(model: GPT, **changes: Any) -> GPT:
    """A model that shares these weights, under another context or dropout."""
    new = new_model(dataclasses.replace(model.config, **changes))
    new.load_state_dict(model.state_dict(), assign=True)
    return new


def load_weights(model: GPT, start: Start, to_train_on: bool = True) -> None:
    """Give a model the weights that fit it, and say if an edit of model.py has made it another model.

    A new run may train on with other weights than were saved. For any other use, those must change no logit.
    """
    ours, saved = model.state_dict(), start.content["model"]
    new = ours.keys() - saved.keys()
    try:
        model.load_state_dict(saved, strict=False)
    except RuntimeError:  # by now it has copied all but those of another shape
        new |= {name for name in ours.keys() - new if ours[name].shape != getattr(saved[name], "shape", None)}
    unused = saved.keys() - ours.keys()
    witness = start.content.get("witness")
    is_same = witness and _agrees(model, witness)
    if new or unused:
        what = f"new weights: {_listing(new)}; left out: {_listing(unused)}"
        may_differ = not start.resumed and (to_train_on or is_same)
        if new == ours.keys() or not may_differ:
            remedy = "Use the model.py that saved it, or train on from it with --init, which keeps what fits."
            raise UserError(f"{start.path} is not a checkpoint of this model ({what}).\n{remedy}")
        note(f"keeping what fits of {start.path}; {what}")
    if witness and not is_same:
        note(f"this model.py gives other logits than the one that saved {start.path}. Its run's log names that code")


def _listing(names: set[str]) -> str:
    more = f" and {len(names) - 6} more" if len(names) > 6 else ""
    return ", ".join(sorted(names)[:6]) + more or "none"


@torch.no_grad()
def witness(model: GPT) -> dict[str, Any]:
    """A few logits for a made-up text. They are saved, so that a change in what the model computes shows later."""
    was_training = model.training
    logits, _ = model.eval()(made_up_text(model, 64))
    model.train(was_training)
    return {"logits": logits[0, :, :16].cpu().clone(), "on_cpu": logits.is_cpu}


def _agrees(model: GPT, saved: dict[str, Any]) -> bool:
    now, then = witness(model)["logits"], saved["logits"]
    difference = now[: len(then)] - then[: len(now)]  # the context may have changed
    return is_only_rounding(difference, then, saved["on_cpu"])


# ---- The file


def save(path: Path, config: Config, weights: dict[str, Tensor], tok: Tokenizer, step: int, **more: Any) -> None:
    if not _finite(weights):
        raise UserError(f"the weights are not finite at step {step}, so they were not saved: try a lower --lr")
    content = {"format": _FORMAT, "kind": config.kind, "config": config.to_dict()}
    content |= {"model": weights, "step": step, "tokenizer": tok.spec, "chat": False}
    with files.replacing(path) as file:
        try:
            torch.save(content | more, file)
        except RuntimeError as error:  # torch hides a full disk behind its failure to close the archive
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def read(path: str | Path) -> dict[str, Any]:
    """A checkpoint's content. `weights_only` means that a stranger's file cannot run code."""
    if not Path(path).is_file():
        what = "is a folder: name a ckpt_*.pt inside it" if Path(path).is_dir() else "does not exist: check the path"
        raise UserError(f"{path} {what}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True)
        intact = _checksums_match(path)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a damaged archive can fail in any of a dozen ways
        foreign = isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path)
        why = "it holds more than tensors and plain values" if foreign else "it is cut short, or another kind of file"
        raise UserError(f"{path} is not a checkpoint that can be loaded: {why}") from None
    if not intact:
        raise UserError(f"{path} is damaged: its content does not match its checksums")
    if not isinstance(content, dict):
        content = {}
    if isinstance(content.get("format"), int) and content["format"] > _FORMAT:
        raise UserError(f"{path} has format {content['format']}, from a newer flatgpt: update with `git pull`")
    if not all(isinstance(content.get(key), dict) for key in ("config", "model")):
        raise UserError(f"{path} is not a flatgpt checkpoint: it lacks a config or a model")
    if not _finite(content["model"]):
        raise UserError(f"{path} is damaged: it has weights that are not finite")
    with _blaming(f"{path} is damaged"):
        return upgrade(content)


def _checksums_match(path: str | Path) -> bool:
    """A checkpoint is a zip archive, whose checksums torch writes but never reads. A script may have left them at 0."""
    if not zipfile.is_zipfile(path):
        return True
    with zipfile.ZipFile(path) as archive:
        return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None


def _finite(weights: dict[str, Any]) -> bool:
    return all(tensor.isfinite().all() for tensor in weights.values() if isinstance(tensor, Tensor))


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's content, as today's format has it. Today's defaults must not decide what it left unsaid."""
    memory = content.get("for_resuming", {})
    if isinstance(memory.get("replayed"), dict):  # before format 4, there was one set of replayed chats
        memory["replayed"] = [memory["replayed"]]
    args = content.get("args")
    if content.get("format") == 3 and args and args.get("softmax_draw") == "groups":
        whole_sample = args["batch"] * args["context"] * 5 // 8  # if that was over half of the ids, none were drawn
        args["full_softmax"] |= 2 * whole_sample > content["config"]["vocab"]
    if content.get("format", 0) >= 3:
        return content
    if content.get("kind", "gpt") == "gpt":
        content["config"] = {"vocab": 4096, "depth": 3, "heads": 4, "tied": True} | content["config"]
    if not isinstance(args, dict) or "steps" not in args:
        return content
    stage = content.setdefault("stage", "sft" if "base" in args else "train")
    if args.get("system") and "tokenizer" in content and stage != "extras.rl":
        content["tokenizer"]["chat"]["system"] = args["system"]  # a model remembers the text that it was tuned with

    implied: dict[str, Any] = {"grad_clip": 1.0, "plain": False, "allow_skips": True, "cooldown": 0.7}
    implied["warmup"] = min(20, args["steps"] // 10)
    implied["eval_every"] = max(50, min(1000, math.ceil(args["steps"] / 8)))
    if stage == "train":
        implied |= {"fast": not args.get("plain"), "from_counts": False, "softmax_draw": "uniform", "ffn_width": 0}
    else:
        implied["replay"] = 0.0
    if stage in ("sft", "extras.lora"):
        implied["join"] = False
    content["args"] = implied | args
    if "optimizer" in content:  # a stopped run, which trained on every split of a folder
        content.setdefault("for_resuming", {})["every_split"] = True
        beside = os.path.dirname(args["data"])  # the earliest do not say where the project was
        if Path(beside, args["out"]).is_dir():
            content.setdefault("home", beside)
    return content
