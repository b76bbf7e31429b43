"""Check flatgpt on a new machine, and measure its speed there. It needs no network, and writes only temporary files.

    python -m bench.hardware                          # every check, on the best device here
    python -m bench.hardware --only eager packed      # some of them

Each check runs in a process of its own, so a crash or a hang in one does not stop the others. The last line is a row
for "What has run where" in docs/scaling.md. On a CPU, the first run and the measurements of speed are made small.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import importlib.util
import io
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

import sample
import sft
import train
from bench.speed import _theirs
from extras import dpo, report, rl
from model import GPT, Config
from support import _kernels, demo
from support.cli import arguments
from support.cli.console import note, run_script, show
from support.machine import Machine
from support.runs.stopwatch import Stopwatch
from tokenizer import Tokenizer

_ROOT = Path(__file__).resolve().parent.parent
_PATIENCE = 900  # seconds, after which a check counts as hung
_STEPS = 20
# A vocabulary of 2,048 is the smallest that trains by sampled softmax. From counts, the loss would fall too little.
_SMALL_RUN = f"--limit 12 --vocab 2048 --depth 2 --heads 4 --kv-heads 2 --batch 4 --context 64 --steps {_STEPS}".split()
_SMALL_RUN += ["--micro-batch", "2", "--no-from-counts"]


class _Failed(Exception):
    """A check ran, and its result is wrong."""


def _expect(holds: bool, finding: str) -> str:
    if not holds:
        raise _Failed(finding)
    return finding


def _flags_for(machine: Machine) -> list[str]:
    return ["--device", str(machine.device), "--dtype", str(machine.dtype).removeprefix("torch.")]


def _logged(out: str, key: str) -> list[Any]:
    lines = [json.loads(line) for line in Path(out, "log.jsonl").read_bytes().splitlines()]
    return [line[key] for line in lines if key in line]


def _gap(out: str, reference: str) -> float:
    """The largest difference between two runs' losses. A step that overflowed in float16 has none."""
    ours, theirs = (_logged(run, "loss") + _logged(run, "val") for run in (out, reference))
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=True) if a is not None and b is not None)


@contextlib.contextmanager
def _compiling(wanted: bool) -> Iterator[None]:
    """torch.compile can give up without a word, and run the code as it is. So count the graphs that it makes."""
    if not wanted:
        yield
        return
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    yield
    graphs = counters["stats"]["unique_graphs"] - before
    _expect(graphs == 1, f"torch.compile made {graphs} graphs instead of one")


def _pretraining(machine: Machine, compiled: bool) -> str:
    """A short run of train.py must follow the same run on the CPU in float32."""
    train.main([*_SMALL_RUN, "--device", "cpu", "--dtype", "float32", "--out", "reference"])
    with _compiling(compiled):
        train.main([*_SMALL_RUN, *_flags_for(machine), "--out", "run", *["--compile"] * compiled])
    first, *_, last = _logged("reference", "val")
    gap, fall = _gap("run", "reference"), first - last
    return _expect(gap < 0.05 * fall, f"the loss stays within {gap:.4f} of the CPU's, while it falls by {fall:.2f}")


def _packed(machine: Machine, compiled: bool) -> str:
    """Chats that share a row must give the gradient that each gives alone, by the textbook formulas on the CPU."""
    torch.manual_seed(0)
    model, rng = GPT(Config(vocab=512, context=256, depth=1, width=128, heads=2, kv_heads=1)), np.random.default_rng(0)
    for p in model.parameters():  # a new block would ignore its attention, and so hide a wrong mask
        torch.nn.init.normal_(p, mean=p.ndim == 1, std=0.1)
    chats = [np.stack([rng.integers(512, size=n), np.arange(n) > n // 2]) for n in (150, 140, 60, 50, 40, 30, 20)]
    alone = copy.deepcopy(model)
    _kernels.choose(alone, plain=True)
    for ids, learned in map(torch.from_numpy, chats):
        share = learned.sum() / sum(chat[1].sum() for chat in chats)
        (share * alone(ids[None, :-1], ids[None, 1:], learned[None, 1:])[1]).backward()

    rows = sft.chat_rows(chats, 256)
    args = sft.Settings(batch=rows.size, context=256, compile=compiled)
    forward = machine.wrap(model, train.next_token_loss, args)
    _kernels.choose(model)
    with _compiling(compiled), machine.autocast():
        loss = forward(machine.put(rows.take(np.arange(rows.size))))["loss"]
    loss.backward()
    pairs = [(cast(Any, a.grad).cpu(), b.grad) for a, b in zip(model.parameters(), alone.parameters(), strict=True)]
    error = float(torch.stack([torch.dist(a, b) / b.norm() for a, b in pairs]).max())  # type: ignore[arg-type,union-attr]
    return _expect(error < 0.1, f"every weight's gradient is within {error:.2%} of that of the chats alone")


def _resuming(machine: Machine) -> str:
    """Going on from the checkpoint halfway must give the unbroken run, dropout included."""
    train.main([*_SMALL_RUN, *_flags_for(machine), "--dropout", "0.2", "--save-every", "10", "--out", "run"])
    Path("run/ckpt_final.pt").unlink()
    Path("whole").mkdir()
    Path("whole/log.jsonl").write_bytes(Path("run/log.jsonl").read_bytes())
    train.main(["--resume", "--out", "run"])
    gap, allowed = _gap("run", "whole"), 0 if machine.device.type == "cpu" else 0.005  # a GPU sums in a varying order
    return _expect(gap <= allowed, f"the loss stays within {gap:.4f} of the unbroken run's")


def _first_run(machine: Machine) -> str:
    """What ./run.sh does, and then two steps of each later stage. A CPU makes too few steps to learn the lessons."""
    here, small, chat = _flags_for(machine), machine.device.type == "cpu", "runs/chat/ckpt_final.pt"
    started, fewer = time.monotonic(), []
    if small:
        demo.write_chats(Path("all.jsonl"))
        Path("some.jsonl").write_bytes(b"".join(Path("all.jsonl").read_bytes().splitlines(keepends=True)[:500]))
        fewer = ["--chats", "some.jsonl", "--steps", "30"]
    train.main([*here, *(["--limit", "12", "--depth", "1", "--steps", "10"] if small else [])])
    sft.main([*here, "--base", "runs/base/ckpt_final.pt", *fewer])
    with contextlib.redirect_stdout(io.StringIO()) as card:
        report.main([chat, "--device", str(machine.device)])
    marks, seconds = [int(mark) for mark in re.findall(r"(\d+)%  \(", card.getvalue())], time.monotonic() - started
    sample.main(["--device", str(machine.device), "--prompt", "Who are you?"])
    for stage in (dpo, rl):
        stage.main([*here, "--base", chat, "--steps", "2", "--batch", "2", "--val-frac", "0.01"])
    first, *_, last = _logged("runs/chat", "val")
    finding = f"{seconds:.0f} s; the chats' loss falls from {first:.2f} to {last:.2f}; the report's marks are {marks}"
    return _expect(last < first and (small or min(marks[:4]) > 50), finding)  # the fifth lesson is taught badly


def _speed_setup(machine: Machine, compiled: bool) -> tuple[GPT, train.Rows, train.Settings]:
    """The model of docs/scaling.md's GPT-2-size recipe, and the rows that each of its eight GPUs has in a step."""
    small = machine.device.type == "cpu"
    depth, context, vocab = (1, 64, 1024) if small else (12, 1024, 32_768)
    batch = 32 if machine.device.type == "cuda" else 8
    args = train.derive(train.Settings(depth=depth, context=context, batch=batch, compile=compiled), 10**10)
    model = GPT(Config(vocab, context, depth, args.width, args.heads, tied=False))
    return model, train.text_rows(np.random.default_rng(0).integers(vocab, size=10**6), context), args


def _more_steps(machine: Machine, seconds: list[float]) -> bool:
    """The first two steps only warm up."""
    return len(seconds) < 5 or (machine.device.type != "cpu" and sum(seconds[2:]) < 5)


def _our_speed(machine: Machine, compiled: bool) -> str:
    """train.py's own loop, with Muon."""
    model, rows, args = _speed_setup(machine, compiled)
    watch = Stopwatch(args, machine, cast(Tokenizer, None), functools.partial(_more_steps, machine))
    with _compiling(compiled):
        train.fit(model, rows, None, watch)
    return _measured(model, args, machine, watch.seconds)


def _their_speed(machine: Machine) -> str:
    """transformers' Qwen3 of the same shape, not compiled, with fused AdamW, on the same micro-batches."""
    model, rows, args = _speed_setup(machine, compiled=False)
    machine._plan_micro_batch(model, args)
    theirs, seconds = _theirs(model.config, machine).train(), cast(list[float], [])
    optimizer = torch.optim.AdamW(theirs.parameters(), fused=True)
    while _more_steps(machine, seconds):
        started = time.perf_counter()
        for batch, share, _ in machine.micro_batches(train.batch_at(rows, len(seconds), args.batch, 0)):
            with machine.autocast():
                loss = theirs(batch["x"], labels=batch["x"], use_cache=False).loss
            machine.scaler.scale(loss * share).backward()
        machine.scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        machine.step(optimizer)
        optimizer.zero_grad()
        loss.item()  # wait for the device
        seconds.append(time.perf_counter() - started)
    return _measured(model, args, machine, seconds)


def _measured(model: GPT, args: train.Settings, machine: Machine, seconds: list[float]) -> str:
    speed, memory = args.batch * args.context / statistics.median(seconds[2:]), ""
    if machine.device.type == "cuda":
        memory = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB at the peak"
    elif machine.device.type == "mps":  # it keeps no peak, but it holds on to what it has taken
        memory = f", {torch.mps.driver_allocated_memory() / 1e9:.1f} GB held"
    peak = machine.peak_flops()
    used = speed * model.flops_per_token() / (peak or _product_flops(machine))
    size = f"{model.num_params() / 1e6:,.1f} million parameters, {machine.micro_batch} rows at a time"
    return f"{speed:,.0f} tokens/s, {used:.0%} {'MFU' if peak else 'of a large product'}{memory} ({size})"


def _product_flops(machine: Machine) -> float:
    """The operations a second of one large matrix product, which stands in for a peak that is not known."""
    size, seconds = 512 if machine.device.type == "cpu" else 8192, []
    square = torch.randn(size, size, device=machine.device, dtype=machine.dtype)
    for _ in range(5):
        started = time.perf_counter()
        (square @ square)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


_CHECKS: dict[str, Callable[[Machine], str]] = {
    "eager": functools.partial(_pretraining, compiled=False),
    "compiled": functools.partial(_pretraining, compiled=True),
    "packed": functools.partial(_packed, compiled=False),
    "packed-compiled": functools.partial(_packed, compiled=True),
    "resume": _resuming,
    "first-run": _first_run,
    "speed": functools.partial(_our_speed, compiled=False),
    "speed-compiled": functools.partial(_our_speed, compiled=True),
    "transformers": _their_speed,
}
_MEASUREMENTS = ("speed", "speed-compiled", "transformers")


def _run_here(name: str, machine: Machine) -> None:
    """Run one check in this process and this folder, and leave its outcome in a file."""
    try:
        outcome = True, _CHECKS[name](machine)
    except Exception as error:
        traceback.print_exc()
        kind = "" if isinstance(error, _Failed) else f"{type(error).__name__}: "
        outcome = False, kind + str(error).strip().partition("\n")[0][:200]
    Path("outcome.json").write_text(json.dumps(outcome), encoding="utf-8")


def _run_apart(name: str, machine: Machine) -> tuple[bool, str]:
    """Whether a check passed, and what it found. If it failed, the end of what it printed is shown."""
    command = [sys.executable, "-m", "bench.hardware", "--inside", name, *_flags_for(machine)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        outcome, said = Path(folder, "outcome.json"), Path(folder, "said.txt")
        try:
            with said.open("wb") as file:
                done = subprocess.run(command, cwd=folder, env=env, stdout=file, stderr=file, timeout=_PATIENCE)
            ended = f"its process ended with status {done.returncode}"
        except subprocess.TimeoutExpired:
            ended = f"it had not ended after {_PATIENCE} s"
        passed, finding = json.loads(outcome.read_bytes()) if outcome.exists() else (False, ended)
        if not passed:
            note("\n".join(said.read_text(encoding="utf-8", errors="replace").splitlines()[-40:]))
    return passed, finding


def _row(machine: Machine, outcomes: dict[str, tuple[bool, str]]) -> str:
    """The path, what it has run on, and what it has not."""
    kind = machine.device.type
    chip = torch.cuda.get_device_name(machine.device) if kind == "cuda" else platform.machine()
    passed = [f"{name}: {found}" if name in _MEASUREMENTS else name for name, (ok, found) in outcomes.items() if ok]
    others = [f"{name} failed" if name in outcomes else name for name in _CHECKS if not outcomes.get(name, [False])[0]]
    where = f"{chip}, {platform.system()}, torch {torch.__version__}{', made small' if kind == 'cpu' else ''}"
    return f"| {machine} | {where}: {'; '.join(passed) or 'nothing'} | {'; '.join(others)} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments.Parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_CHECKS), metavar="CHECK", help=", ".join(_CHECKS))
    parser.add_argument("--device", help="cpu, cuda, cuda:1 or mps; without it, the best one here")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto")
    parser.add_argument("--inside", choices=list(_CHECKS), help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    machine = Machine(args.device, args.dtype)
    if args.inside:
        return _run_here(args.inside, machine)
    note(f"torch {torch.__version__} on {machine}")
    outcomes = {}
    for name in args.only or _CHECKS:
        if name == "transformers" and not importlib.util.find_spec("transformers"):
            show(f"{name:16} skipped: pip install transformers")
            continue
        started = time.monotonic()
        passed, finding = outcomes[name] = _run_apart(name, machine)
        show(f"{name:16} {'ok' if passed else 'FAILED':6} {time.monotonic() - started:4.0f} s  {finding}")
    show("\n" + _row(machine, outcomes))
    if not all(passed for passed, _ in outcomes.values()):
        sys.exit(1)


if __name__ == "__main__":
    run_script(main)
