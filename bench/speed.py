"""How fast flatgpt is on this machine, beside transformers where that is installed.

    python -m bench.speed                                   # a training step, decoding, and a fine-tuning epoch
    python -m bench.speed --text book.txt --recipe books-1.69   # and the time from raw text to a checkpoint

Rivals take turns, and each figure is a median, because a shared machine's speed drifts from minute to minute.
"""

from __future__ import annotations

import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

import sample
import sft
import train
from extras import relm
from extras.huggingface import weight_names
from model import GPT, Config
from support import UserError, chats, demo
from support.cli import arguments
from support.cli.console import run_script, show
from support.machine import Machine, int8
from support.runs import checkpoint
from support.runs.stopwatch import Stopwatch
from tokenizer import Tokenizer

_HERE = Path(__file__).parent
_DEFAULT = Config(vocab=8192, context=192, depth=2, width=128, heads=2, tied=False)  # what ./run.sh trains


def _race(rounds: int, machine: Machine, **rivals: Callable[[], object]) -> dict[str, float]:
    """Each rival's median seconds, after a round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, rival in rivals.items():
            start = time.perf_counter()
            rival()
            torch.zeros(1, device=machine.device).item()  # wait for the device
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def _steps(
    model: GPT, rows: train.Rows, machine: Machine, more: Callable[[list[float]], bool], **settings: Any
) -> list[float]:
    """The seconds of each step of train.py's own loop, which goes on while `more(seconds)`."""
    args = train.Settings(steps=1, weight_decay=0.1, dropout=0.0, **settings)
    watch = Stopwatch(train.derive_rates(args, model.config.width, 1.0, False), machine, cast(Tokenizer, None), more)
    train.fit(model, rows, None, watch)
    return watch.seconds


def _theirs(cfg: Config, machine: Machine) -> Any:
    """The same architecture in transformers, or None. Speed does not depend on the weights."""
    if not importlib.util.find_spec("transformers"):
        return None
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {name: getattr(cfg, ours) for ours, name in weight_names.SIZES.items()}
    config = AutoConfig.for_model("qwen3" if cfg.qk_norm else "llama", **sizes, bos_token_id=None, eos_token_id=None)
    return AutoModelForCausalLM.from_config(config).to(machine.device)


def _step(args: Namespace, machine: Machine) -> None:
    """The model's own operations over those of one large product. Muon's are paid for, and not counted."""
    cfg = Config(vocab=4096, context=128, depth=4, width=192, heads=3)
    model, square = checkpoint.new_model(cfg), torch.randn(2048, 2048).to(machine.device, machine.dtype)
    rows, peaks = train.text_rows(np.random.default_rng(0).integers(4096, size=9999), 128), []

    def take_turns(seconds: list[float]) -> bool:
        peaks.append(_race(1, machine, peak=lambda: square @ square)["peak"])
        return len(seconds) <= 15

    step = statistics.median(_steps(model, rows, machine, take_turns, batch=16, context=128, compile=args.compile)[1:])
    ours, peak = model.flops_per_token() * 2048 / step / 1e9, 2 * 2048**3 / statistics.median(peaks) / 1e9
    show(f"step: {step * 1e3:.0f} ms, {ours:.0f} GFLOP/s, {ours / peak:.0%} of the peak of {peak:.0f}")
    if args.profile:
        with torch.profiler.profile() as profile:
            _steps(model, rows, machine, lambda seconds: len(seconds) < 5, batch=16, context=128, compile=args.compile)
        show(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=15))


def _decode(args: Namespace, machine: Machine) -> None:
    model = checkpoint.load(args.ckpt)[0] if args.ckpt else checkpoint.new_model(_DEFAULT)
    Machine(dtype="float32").for_sampling(model)
    for name, layer in (int8.layers(model) if args.int8 else {}).items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, layer)
    count, rounds = (100, 9) if model.num_params() < 10**7 else (24, 3)
    theirs, prompt = _theirs(model.config, machine), list(range(8))
    greedy, drawn = (sample.Sampling(max_tokens=count, temperature=t) for t in (0, 0.8))
    rivals: dict[str, Callable[[], object]] = {
        "greedy": lambda: list(sample.generate(model, prompt, greedy)),
        "one": lambda: list(sample.generate(model, prompt, drawn)),
        "eight": lambda: list(sample.generate(model, prompt, drawn, samples=8)),
    }
    if theirs:
        ids = torch.tensor([prompt], device=machine.device)
        rivals["theirs"] = lambda: theirs.eval().generate(ids, max_new_tokens=count, do_sample=False)
    seconds = _race(rounds, machine, **rivals)
    versus = f", {seconds['theirs'] / seconds['greedy']:.2f} times transformers" if theirs else ""
    show(f"decode: {count / seconds['greedy']:,.0f} tokens/s{versus}")
    show(f"decode: 8 samples take {seconds['eight'] / seconds['one']:.2f} times as long as one")


def _epoch(args: Namespace, machine: Machine) -> None:
    """Both make the same number of updates. Theirs pads each batch to its longest chat, and uses fused AdamW."""
    with tempfile.TemporaryDirectory() as folder:
        if not args.chats:
            demo.write_chats(Path(folder, "chats.jsonl"))
        found = chats.read(args.chats or Path(folder, "chats.jsonl"))
    if args.ckpt:
        model, tok, _ = checkpoint.load(args.ckpt)
    else:
        model, tok = GPT(_DEFAULT), Tokenizer.train([turn["content"] for chat in found for turn in chat], 8192)
    examples = [np.array(tok.render(chat)) for chat in found]
    context = max(128, *(example.shape[1] for example in examples))
    model, rows = checkpoint.resized(model, context=context), sft.chat_rows(examples, context)
    size = max(1, 1024 // context)
    steps, theirs = -(-rows.size // size), _theirs(model.config, machine)
    rivals: dict[str, Callable[[], object]] = {
        "ours": lambda: _steps(model, rows, machine, lambda seconds: len(seconds) < steps, batch=size, context=context)
    }

    def padded() -> None:
        optimizer = torch.optim.AdamW(theirs.train().parameters(), fused=True)
        for numbers in np.array_split(np.random.default_rng(0).permutation(len(examples)), steps):
            some = [torch.from_numpy(examples[i].T) for i in numbers]
            ids, learned = torch.nn.utils.rnn.pad_sequence(some, batch_first=True).to(machine.device).unbind(-1)
            with machine.autocast():
                loss = theirs(ids, labels=ids.masked_fill(learned == 0, -100), use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    seconds = _race(3, machine, **rivals | ({"theirs": padded} if theirs else {}))
    full = sum(example.shape[1] for example in examples) / (rows.size * (context + 1))
    versus = f", {seconds['theirs'] / seconds['ours']:.2f} times a padded transformers loop" if theirs else ""
    show(f"epoch: {seconds['ours']:.1f} s for {len(examples):,} chats in rows {full:.0%} full{versus}")


def _context(args: Namespace, machine: Machine) -> None:
    """What a token costs the GPT and the attention-free model, as the text before it grows."""
    for length in (512, 2048, 8192):
        sizes: dict[str, Any] = {"vocab": 4096, "context": length + 99, "depth": 2, "width": 128}
        for model in (GPT(Config(**sizes, heads=2)), relm.ReLM(relm.Config(**sizes))):
            show(f"context {length}, {model.config.kind}: {_token_costs(model, length, machine)}")


def _token_costs(model: GPT, length: int, machine: Machine) -> str:
    rows = train.text_rows(np.random.default_rng(0).integers(4096, size=9999), length)
    size, x = max(1, 2048 // length), train.batch_at(rows, 0, 1, 0)["x"].to(machine.device)
    seconds = _steps(model, rows, machine, lambda seconds: len(seconds) < 3, batch=size, context=length)
    learn = statistics.median(seconds[1:]) / (size * length)
    with torch.inference_mode():
        cache = model.new_cache()
        model.eval()(x, cache=cache)
        write = _race(60, machine, write=lambda: model(x[:, :1], cache=cache))["write"]
    return f"{learn * 1e3:.2f} ms a token to train, {write * 1e3:.2f} ms to write"


def _quality(args: Namespace, machine: Machine) -> None:
    """The whole process, from raw text to a saved checkpoint, with no data folder yet."""
    flags = json.loads((_HERE / "recipes.json").read_text(encoding="utf-8")).get(args.recipe, args.recipe.split())
    flags += ["--text", *args.text, *(["--val-text", *args.val_text] if args.val_text else [])]
    for seed in range(args.runs):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, str(_HERE.parent / "train.py"), *flags, "--seed", str(seed)]
            start = time.perf_counter()
            done = subprocess.run([*command, "--data", folder, "--out", folder], capture_output=True, check=False)
            seconds = time.perf_counter() - start
            if done.returncode:
                raise UserError(f"train.py failed: {done.stderr.decode(errors='replace')}")
            last = json.loads(Path(folder, "log.jsonl").read_bytes().splitlines()[-1])
        show(f"quality: {last['bpb']:.4f} bits per byte in {seconds:.1f} s (seed {seed})")


def _main() -> None:
    parts = {"step": _step, "decode": _decode, "epoch": _epoch, "quality": _quality, "context": _context}
    parser = arguments.Parser(__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=list(parts))
    add("--text", nargs="+", help="for quality: the text to train on")
    add("--val-text", nargs="+")
    add("--recipe", default="", help="a name from bench/recipes.json, or train.py's flags: --recipe='--minutes 1'")
    add("--runs", type=arguments.count, default=3, help="of the recipe, each with another seed (3)")
    add("--ckpt", help="for decode and epoch: the model (one of the default size)")
    add("--chats", help="for epoch: the chats (the default ones)")
    add("--int8", action="store_true", help="for decode: with quantised weights")
    add("--compile", action="store_true", help="for step")
    add("--profile", action="store_true", help="for step: show where the time goes")
    args, machine = parser.parse_args(), Machine()
    if "quality" in (args.only or []) and not args.text:
        raise UserError("quality needs --text")
    show(f"torch {torch.__version__} on {machine}, {torch.get_num_threads()} threads")
    for name in args.only or list(parts)[: 4 if args.text else 3]:
        parts[name](args, machine)


if __name__ == "__main__":
    run_script(_main)
