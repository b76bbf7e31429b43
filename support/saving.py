"""A run's folder: saving into it, stopping without losing anything, and how an earlier run makes room."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor

from model import GPT
from support import UserError, checkpoint, corpus, files, log
from support.checkpoint import Start
from support.console import command, note, show
from support.flags import with_paths
from support.log import Log
from support.machine import Machine, return_freed
from tokenizer import Tokenizer

if TYPE_CHECKING:
    from train import Training

FINAL, BEST, TAUGHT = "ckpt_final.pt", "ckpt_best_val.pt", "taught.json"
STARTING = ".flatgpt-starting"  # a new run has been started in this folder, and has saved nothing yet
STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SAVE_SECONDS = 180.0
_ROOT = Path(__file__).resolve().parent.parent
_T = TypeVar("_T")
_S = TypeVar("_S", bound="Training")
ToSave = Callable[[dict[str, Tensor]], dict[str, Any]]  # a model's weights to a checkpoint's "model", and any more


@dataclass
class Saver(contextlib.ExitStack, Generic[_S]):
    """Writes a run's checkpoints. The folder is its own until its `with` ends."""

    args: _S
    machine: Machine
    tok: Tokenizer
    start: Start | None
    about: dict[str, Any]  # entries for each checkpoint
    to_save: ToSave | None = None
    keep_best: bool = False  # also save the weights of the lowest validation loss

    def __post_init__(self) -> None:
        super().__init__()
        args, start = self.args, self.start
        self.out = Path(args.out)
        self._stopped = start.content if start and start.resumed else {}
        self.first_step: int = self._stopped.get("step", 0)
        self.memory = start.memory if start else {}
        self.about["from_scratch"] = not (start and start.imported)
        if start and start.sources:
            self.about["sources"] = start.sources
        if args.warmup > args.steps and not self._stopped:
            raise UserError(f"--warmup {args.warmup} is longer than the run's {args.steps} steps: shorten it")

    def remembered(self, name: str, work: Callable[[], _T]) -> _T:
        """What `work` gave as the run began. It is saved with the run, since the model that it used moves on."""
        if name not in self.memory:
            with self.machine.autocast():
                self.memory[name] = self.machine.on_rank_zero(work)
        return self.memory[name]

    def begin(self, model: GPT, optimizer: torch.optim.Optimizer) -> Log:
        """Take the folder, and open the log. A stopped run gets its optimizer's state back."""
        self._model, self._optimizer = model, optimizer
        args, machine, stopped = self.args, self.machine, self._stopped
        log.say_settings(model, args, machine)
        self._requests = _catch_stops(self)
        self.about["code"] = machine.on_rank_zero(self._take_folder)
        header: log.Line = {"config": model.config.to_dict(), "args": shareable(args.to_dict())}
        header |= {"params": model.num_params(), "steps": args.steps, "code": self.about["code"]}
        self.log = Log(model, args, machine, header, self.first_step, stopped.get("time", 0))
        self.callback(self.log.close)
        machine.restore(model, optimizer, stopped.pop("optimizer", {}))
        if stopped.get("scaler"):
            machine.scaler.load_state_dict(stopped["scaler"])
        if stopped:
            note(f"resuming at step {self.first_step:,}")
        else:
            self._save(0)  # so there is always something to resume
        return_freed()
        self._saved_at = time.monotonic()
        return self.log

    def _take_folder(self) -> list[dict[str, Any]]:
        """Returns the record of the code that has made this run, with an entry for each version."""
        try:  # two live runs in one folder would prune each other's checkpoints
            self.enter_context(files.lock(self.out, wait=False))
        except BlockingIOError:
            raise UserError(f"another run is still using {self.out}: stop it, or choose another --out") from None
        if not self._stopped:
            _make_room(self.out)
        earlier = [path for path in numbered(self.out) if step_of(path) <= self.first_step]
        self._kept = list(filter(is_checkpoint, earlier))

        commit, edits = _code()
        version: dict[str, Any] = {"commit": commit, "edited": files.digest_of(edits) if edits else False}
        versions = self._stopped.get("code", [])
        if versions and version.items() <= versions[-1].items():
            return versions
        version["step"] = self.first_step
        if edits:
            with files.replacing(self.out / f"source_{self.first_step:06}.diff") as file:
                first_line = json.dumps({"flatgpt_source": 1, **version})  # git apply passes over it
                file.write(f"{first_line}\n{edits}".encode(errors="surrogateescape"))
        return [*versions, version]

    def save_if_due(self, done: int) -> None:
        """Save at --save-every, every few minutes, and before leaving on a signal."""
        args = self.args
        if self.keep_best and done % args.eval_every == 0 and self.log.best_and_latest()[0]["step"] == done:
            self._write(BEST, done)
        is_overdue = time.monotonic() - self._saved_at > _SAVE_SECONDS
        is_overdue, *stops = self.machine.any([is_overdue, *(stop in self._requests for stop in STOPS)])
        if is_overdue or any(stops) or done % (args.save_every or args.steps) == 0:
            path = self._save(done)
        if any(stops):
            script = self.machine.script if args.stage == "train" else args.stage
            note(f"saved {path}. To go on:\n  {command(script, '--resume', '--out', args.out)}")
            self.machine.any([False])  # torchrun ends everyone once one has left, so leave together
            sys.exit(128 + STOPS[stops.index(True)])

    def save_final(self) -> Path:
        args = self.args
        path = self._write(FINAL, args.steps)
        usual = 3 if args.save_every else 0  # or else the numbered checkpoints were only for --resume
        self.machine.on_rank_zero(lambda: self._prune(args.keep or usual))
        self.log.close()
        if self.log.validations:
            show(f"step {args.steps:,}: {self.log.scores()}")  # only now: a closed pipe must not cost the run
        if self.keep_best:
            self.machine.on_rank_zero(self._tell_of_overfitting)
        return path

    def say_what_next(self) -> None:
        path = self.out / FINAL
        note(f"\nsaved {path}. Next:\n  {command('sample', '--ckpt', path)}")
        if "corpus" in self.about:
            chats = ["--chats", "YOUR_CHATS.csv"] if self.about["corpus"]["recipe"]["text"] else []
            note(f"  {command('sft', '--base', path, *chats)}")

    def _tell_of_overfitting(self) -> None:
        best, latest = self.log.best_and_latest()
        has_overfitted = latest["val"] - best["val"] > 0.05 * max(1, best["val"])
        if not (has_overfitted and best["step"]):
            (self.out / BEST).unlink(missing_ok=True)
        if has_overfitted:
            there = f"That checkpoint is {self.out / BEST}" if best["step"] else "That is the model of --base"
            note(
                f"the validation loss was clearly better earlier, which is overfitting: {best['val']:.3f} at step "
                f"{best['step']:,}, and {latest['val']:.3f} at step {latest['step']:,}.\n"
                f"{there}. It may do better on new questions, and worse on the taught ones"
            )

    def _save(self, done: int) -> Path:
        path = self._write(f"ckpt_{done:06}.pt", done, resumable=True)
        self.machine.on_rank_zero(lambda: self._prune(self.args.keep or 3, new=path))
        self._saved_at = time.monotonic()
        return path

    def _prune(self, keep: int, new: Path | None = None) -> None:
        """Older checkpoints may go, now that a new one is safe. So may what a killed run left half written."""
        every = [*self._kept, new] if new else self._kept
        self._kept = [path for path in every if step_of(path) or path == new]  # step 0's is needed only until the next
        del self._kept[: -keep or None]
        partial = [*self.out.glob(".ckpt_*.flatgpt-partial"), *self.out.glob(".log.*.flatgpt-partial")]
        for path in {*every, *partial, self.out / STARTING} - set(self._kept):
            with contextlib.suppress(PermissionError):  # Windows cannot delete one that sample.py is reading
                path.unlink(missing_ok=True)

    def _write(self, name: str, done: int, resumable: bool = False) -> Path:
        """Only a checkpoint to resume from says where the files lie. The others are for sharing."""
        args, machine = self.args, self.machine
        self.log.flush()  # this stops the run if a loss was not finite
        return_freed()
        weights, states = machine.export(self._model, self._optimizer)
        entries: dict[str, Any] = self.about | {"stage": args.stage, "witness": checkpoint.witness(self._model)}
        entries["args"] = shareable(args.to_dict() | {"data": os.path.abspath(args.data)}, keep_paths=resumable)
        if resumable:
            entries |= {"optimizer": states, "scaler": machine.scaler.state_dict(), "for_resuming": self.memory}
            entries |= {"home": os.getcwd(), "time": self.log.seconds()}
        elif "corpus" in entries:
            entries["corpus"] = corpus.shareable(entries["corpus"])

        def write() -> None:
            self.log.sync()
            saved = self.to_save(weights) if self.to_save else {"model": weights}
            checkpoint.save(self.out / name, self._model.config, saved.pop("model"), self.tok, done, **saved, **entries)

        machine.on_rank_zero(write)
        return_freed()
        return self.out / name


def shareable(values: dict[str, Any], keep_paths: bool = False) -> dict[str, Any]:
    """Settings to write down: a URL loses its secrets, and a path what may tell the user's name."""
    return with_paths(values, lambda name: files.shareable(name, keep_paths))


def _code() -> tuple[str | None, str]:
    """The commit that this clone is at, and how its Python differs from that. A copy without git has neither."""

    def git(*words: str) -> str:
        done = subprocess.run(["git", "-C", str(_ROOT), *words], capture_output=True, check=False)
        return done.stdout.decode(errors="surrogateescape")

    with contextlib.suppress(OSError):
        commit = (_ROOT / ".git").exists() and git("rev-parse", "--verify", "HEAD").strip()
        if commit:
            edits = git("diff", "--no-color", "--no-ext-diff", "HEAD", "--", "*.py")
            loaded = {str(getattr(module, "__file__", "")) for module in list(sys.modules.values())}
            for name in git("ls-files", "--others", "--exclude-standard", "*.py").splitlines():
                if str(_ROOT / name) in loaded:  # a new file that the run uses. Any other may be private
                    edits += git("diff", "--no-color", "--no-index", os.devnull, name)
            return commit, edits
    return None, ""


# ---- The files in the folder


def numbered(out: Path) -> list[Path]:
    """The files that are named like the checkpoints of an unfinished run, the oldest first."""
    found = [path for path in out.glob("ckpt_*.pt") if re.fullmatch(r"ckpt_(\d{6}|[1-9]\d{6,})\.pt", path.name)]
    return sorted(found, key=step_of)


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("ckpt_"))


def is_checkpoint(path: Path) -> bool:
    try:
        return {"format", "config"} <= torch.load(path, map_location="cpu", weights_only=True, mmap=True).keys()
    except Exception:  # a damaged archive can fail in any of a dozen ways
        return False


def earlier_run(out: Path) -> list[Path]:
    """The files of an earlier run in `out`. Someone else's file under one of our names is an error."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file: name a folder")
    ours = [out / FINAL, out / BEST, out / log.FILE, out / TAUGHT, *numbered(out), *out.glob("source_[0-9]*.diff")]
    found = list(filter(Path.exists, ours))
    for path in found:
        if not (is_checkpoint(path) if path.suffix == ".pt" else files.is_ours(path)):
            raise UserError(f"{path} is damaged or was not written by flatgpt: move it, or choose another --out")
    if found and (out / log.TENSORBOARD).is_dir():
        found.append(out / log.TENSORBOARD)
    return found


def _make_room(out: Path) -> None:
    if old := earlier_run(out):
        number = 1
        while (folder := out / f"previous-{number}").exists():
            number += 1
        folder.mkdir()
        for path in old:
            path.rename(folder / path.name)
        note(f"the earlier run in {out} has moved to {folder}")


# ---- Ctrl-C, SIGTERM and a closed terminal ask a run to save and stop. A second Ctrl-C ends it at once.


def _catch_stops(stack: contextlib.ExitStack) -> set[int]:
    """The signals that come until the stack is closed. One that is being ignored, as under nohup, stays ignored."""
    received: set[int] = set()
    if threading.current_thread() is threading.main_thread():
        for number in STOPS:
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                before = signal.signal(number, lambda number, _: received.add(number))
                stack.callback(signal.signal, number, before)
        # Python runs a handler only when torch's operation returns, but it writes to this socket at once.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        listener = threading.Thread(target=_answer_ctrl_c, args=[reader], daemon=True)
        listener.start()
        stack.callback(listener.join)
        stack.enter_context(writer)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
    return received


def _answer_ctrl_c(reader: socket.socket) -> None:
    first = math.inf
    with reader:
        while number := reader.recv(1):
            if number[0] != signal.SIGINT:
                continue
            if first == math.inf:
                first = time.monotonic()
                note("finishing this step, and then saving. Press Ctrl-C again to leave now")
            elif time.monotonic() - first > 0.05:  # a wrapper may pass on the very same Ctrl-C
                note("left without saving: --resume goes on from the last checkpoint")
                os._exit(128 + signal.SIGINT)
