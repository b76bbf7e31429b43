"""A run's folder: its log, its checkpoints, and stopping without losing anything."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
import signal
import sys
import threading
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from model import GPT
from support import checkpoint, files
from support._console import command, note, progress, show
from support.machine import Machine
from tokenizer import Tokenizer

_FORMAT = 1
_LOG_EVERY = 10  # steps. Reading a loss makes the host wait for the device, so they are read in batches
_SAVE_SECONDS = 180.0
_FINAL, _LOG = "ckpt_final.pt", "log.jsonl"


class Run:
    """The bookkeeping around the loop. `about` goes into each checkpoint; `resumed` is the content of the last."""

    def __init__(
        self, args: Namespace, machine: Machine, tok: Tokenizer, about: dict[str, Any], resumed: dict[str, Any] | None
    ) -> None:
        self.args, self.machine, self.tok, self.about, self.resumed = args, machine, tok, about, resumed
        self.out = Path(args.out)
        self.step: int = resumed["step"] if resumed else 0
        self._began = time.monotonic() - (resumed["time"] if resumed else 0)
        self._pending: list[tuple[int, Tensor, float]] = []
        self._signal, self._result = 0, ""

    @contextlib.contextmanager
    def open(self, model: GPT, optimizer: torch.optim.Optimizer) -> Any:
        self.model, self.optimizer = model, optimizer
        args, config = self.args, model.config
        note(
            f"{model.num_params():,} parameters (depth {config.depth}, width {config.width}) on {self.machine}: "
            f"{args.steps:,} steps of {args.batch} x {args.context} tokens"
        )
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):  # note the request; `save_if_due` acts on it
                    before = signal.signal(number, lambda number, _: setattr(self, "_signal", number))
                    stack.callback(signal.signal, number, before)
            self._resume() if self.resumed else self._start()
            self._bar = stack.enter_context(progress(total=args.steps, initial=self.step, unit="step"))
            self._first_step, self._first_time = self.step, time.monotonic()
            self._saved_at = self._first_time
            yield
        if self._result:
            show(self._result)

    def _start(self) -> None:
        if old := check_folder(self.out):
            folder = next(path for n in itertools.count(1) if not (path := self.out / f"previous-{n}").exists())
            folder.mkdir()
            for path in old:
                path.rename(folder / path.name)
            note(f"the earlier run in {self.out} has moved to {folder}")
        self._rewrite_log([self._header()])
        self._save()  # so that there is always something to resume

    def _resume(self) -> None:
        assert self.resumed
        saved = self.resumed.pop("optimizer")
        for name, p in self.model.named_parameters():
            self.optimizer.state[p] = {key: value.to(p.device) for key, value in saved[name].items()}
        if self.resumed["scaler"]:
            self.machine.scaler.load_state_dict(self.resumed["scaler"])
        # The log may have run ahead of the checkpoint. Those steps are about to be taken again.
        lines = [self._header()]
        with contextlib.suppress(FileNotFoundError, ValueError):  # a kill can tear the last line
            for text in (self.out / _LOG).read_bytes().splitlines()[1:]:
                line = json.loads(text)
                if self.step and line["step"] < self.step + ("val" in line):
                    lines.append(line)
        self._rewrite_log(lines)
        note(f"resuming at step {self.step:,}")

    def _header(self) -> dict[str, Any]:
        about = {"config": self.model.config.to_dict(), "args": vars(self.args), "params": self.model.num_params()}
        return {"flatgpt_log": _FORMAT, **about, "steps": self.args.steps}

    def _rewrite_log(self, lines: list[dict[str, Any]]) -> None:
        with files.replacing(self.out / _LOG) as file:
            file.write("".join(json.dumps(line) + "\n" for line in lines).encode())

    def _log(self, *lines: dict[str, Any]) -> None:
        with (self.out / _LOG).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)

    def log_loss(self, loss: Tensor, lr: float) -> None:
        """Count one step. Its loss is NaN if its gradient was not finite."""
        self._pending.append((self.step, loss, lr))
        self.step += 1
        self._bar.update()
        if self.step % _LOG_EVERY == 0:
            self._flush()

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        losses = torch.stack([loss for _, loss, _ in pending]).tolist() if pending else []
        scaler, tokens = self.machine.scaler, self.args.batch * self.args.context
        lines: list[dict[str, Any]] = []
        for (step, _, lr), loss in zip(pending, losses, strict=True):
            finite = math.isfinite(loss)
            if not finite and not (scaler.is_enabled() and scaler.get_scale() > 1e-6):  # else the scaler skipped it
                self._log(*lines)
                raise self._diverged(step)
            lines.append({"step": step, "loss": loss if finite else None, "lr": lr, "tokens": step * tokens})
        self._log(*lines)
        if losses:
            self._bar.set_postfix_str(f"loss {losses[-1]:.3f}, {self._rate() * tokens:,.0f} tokens/s", refresh=False)

    def _diverged(self, step: int) -> ValueError:
        return ValueError(
            f"the loss or its gradient is not finite at step {step}. The checkpoints in {self.out} are untouched.\n"
            "Start again with a lower --lr and --lr-embed, or with --dtype float32."
        )

    def _rate(self) -> float:
        return (self.step - self._first_step) / max(1e-9, time.monotonic() - self._first_time)

    def log_val(self, val: float, bpb: float) -> None:
        self._flush()
        if not math.isfinite(val):
            raise self._diverged(self.step)
        seconds, tokens = time.monotonic() - self._began, self.args.batch * self.args.context
        self._log({"step": self.step, "val": val, "bpb": bpb, "time": round(seconds, 3), "tokens": self.step * tokens})
        line = (
            f"step {self.step:,}: val loss {val:.4f}, perplexity {math.exp(min(val, 99)):,.2f}, {bpb:.4f} bits per byte"
        )
        if self.step == self.args.steps:
            self._result = line  # shown after saving: a closed pipe must not cost the run
        elif self.step > self._first_step:
            left = tqdm.format_interval((self.args.steps - self.step) / self._rate())
            note(f"{line} ({self._rate() * tokens:,.0f} tokens/s, {left} left)")
        else:
            note(line)

    def save_if_due(self) -> None:
        """Save at the end, at --save-every, every few minutes, and before leaving on Ctrl-C or SIGTERM."""
        args, stop = self.args, self._signal
        due = time.monotonic() - self._saved_at > _SAVE_SECONDS or (
            args.save_every and self.step % args.save_every == 0
        )
        if due or stop or self.step == args.steps:
            self._flush()
            path = self._save()
            if stop and self.step < args.steps:
                script = "sft" if self.about["chat"] else "train"
                note(f"saved {path}. To go on:\n  {command(script, '--resume', '--out', args.out)}")
                sys.exit(128 + stop)

    def _save(self) -> Path:
        more = self.about | {"args": vars(self.args) | {"data": os.path.abspath(self.args.data)}}
        path = self.out / _FINAL
        if self.step < self.args.steps:
            path = self.out / f"ckpt_{self.step:06}.pt"
            states = {name: self.optimizer.state.get(p, {}) for name, p in self.model.named_parameters()}
            more["optimizer"] = {name: {key: v.cpu() for key, v in state.items()} for name, state in states.items()}
            more |= {"scaler": self.machine.scaler.state_dict(), "time": time.monotonic() - self._began}
        with (self.out / _LOG).open("ab") as log:
            os.fsync(log.fileno())  # after a power cut the log must not be behind the checkpoint
        checkpoint.save(path, self.model, self.tok, self.step, **more)
        numbered = _numbered(self.out)  # only now that the new one is safe
        for old in {*numbered[: -self.args.keep], *self.out.glob(".ckpt_*.flatgpt-partial")}:
            old.unlink()
        if self.step and self.out / "ckpt_000000.pt" in numbered:
            (self.out / "ckpt_000000.pt").unlink(missing_ok=True)
        self._saved_at = time.monotonic()
        return path


def check_folder(out: Path) -> list[Path]:
    """The files of an earlier run in `out`. Someone else's file under one of our names is an error."""
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out {out} is a file: name a folder")
    found = [path for path in (out / _FINAL, *_named_like_ours(out), out / _LOG) if path.exists()]
    for path in found:
        if not (files.is_ours(path) if path.name == _LOG else _is_checkpoint(path)):
            raise ValueError(f"{path} is damaged or was not written by flatgpt: move it, or choose another --out")
    return found


def latest(out: Path) -> Path:
    """The checkpoint that --resume goes on from."""
    if (out / _FINAL).exists():
        checkpoint.read(out / _FINAL)
        note(f"the run in {out} has finished: see {out / _FINAL}. To train on from it, pass it as --init or --base")
        sys.exit(0)
    for path in reversed(_named_like_ours(out)):
        if _is_checkpoint(path):
            return path
        note(f"{path} is damaged, and is passed over")
    raise ValueError(f"there is no checkpoint to resume in {out}: check --out, or start without --resume")


def _named_like_ours(out: Path) -> list[Path]:
    found = [path for path in out.glob("ckpt_*.pt") if re.fullmatch(r"ckpt_(\d{6}|[1-9]\d{6,})\.pt", path.name)]
    return sorted(found, key=lambda path: int(path.stem[5:]))


def _numbered(out: Path) -> list[Path]:
    return [path for path in _named_like_ours(out) if _is_checkpoint(path)]


def _is_checkpoint(path: Path) -> bool:
    try:
        return {"format", "config"} <= torch.load(path, map_location="cpu", weights_only=True, mmap=True).keys()
    except Exception:
        return False
