"""What does each idea buy? Take one out at a time, and train again.

    python -m bench.ablations       # prints the tables of docs/guide/ablations.md

Each run has one thread, and its own folder in runs/ablations. A finished run is not repeated, so remove that folder
after changing the code. An idea that has no flag is taken out here, by patching the function that holds it. The first
row of a table is run with three seeds, to show how large a difference has to be, and the others with the first seed.
"""

from __future__ import annotations

import contextlib
import functools
import json
import multiprocessing
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import sample
import sft
import train
from model import GPT
from support.cli import arguments
from support.cli.console import note, run_script, show
from support.runs import checkpoint

_SEEDS = (0, 1, 2)
_Job = tuple[Path, str, list[Any]]  # a run's folder, the name of what it changes, and its flags
_ONE_BLOCK = ["--depth", 1, "--width", 128]

_PRETRAINING: dict[str, list[Any]] = {  # name: flags
    "default": [],
    "no sampled softmax": ["--full-softmax"],
    "a uniform draw": ["--softmax-draw", "uniform"],
    "no start from counts": ["--no-from-counts"],
    "plain": ["--plain"],
    "no attention": [],
    "no RoPE": [],
    "one block": _ONE_BLOCK,
    "one block and no RoPE": _ONE_BLOCK,
    "no QK-norm": ["--no-qk-norm"],
    "tied embeddings": ["--tied"],
    "no cool-down": ["--cooldown", 0],
    "characters instead of BPE": ["--tokenizer", "char", "--vocab", 512],
}
_PATCHES: dict[str, Callable[..., Any]] = {  # how a name ends: the patch that takes that idea out
    "no attention": lambda: mock.patch("model.Attention.forward", lambda self, x, *rest: torch.zeros_like(x)),
    "no RoPE": lambda: mock.patch("model._rotate", lambda x, *angles: x),
}


def _padded(batch: train.Batch) -> train.Batch:
    """The same conversations, each in a row of its own, as long as the longest."""
    spans = [(i, row == number) for i, row in enumerate(batch["segments"]) for number in range(1, int(row.max()) + 1)]
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return {name: pad([batch[name][i, span] for i, span in spans]) for name in ("x", "y", "loss_mask")}


_FINE_TUNING: dict[str, Callable[[train.Batch], train.Batch]] = {  # name: what it makes of a training batch
    "default fine-tuning": lambda batch: batch,
    "padding instead of packing": _padded,
    "no document mask": lambda batch: {name: batch[name] for name in ("x", "y", "loss_mask")},
    "no loss mask": lambda batch: batch | {"loss_mask": (batch["segments"] > 0).long()},
}


def _run(job: _Job) -> list[dict[str, Any]]:
    """Make one run, unless it is there, and return its log. The last line also gets the run's CPU time."""
    out, name, flags = job
    seconds = out / "cpu-seconds.txt"  # unlike the time on the clock, this hardly depends on what else is running

    def changed_fit(model: GPT, rows: train.Rows, *rest: Any, **more: Any) -> None:
        train.fit(model, train.Rows(rows.size, lambda numbers: _FINE_TUNING[name](rows.take(numbers))), *rest, **more)

    if not seconds.exists():
        note(f"training {out}")
        torch.set_num_threads(1)
        start = time.process_time()
        with contextlib.ExitStack() as stack, open(os.devnull, "w", encoding="utf-8") as nowhere:
            stack.enter_context(contextlib.redirect_stdout(nowhere))
            stack.enter_context(contextlib.redirect_stderr(nowhere))
            stack.enter_context(mock.patch("sft.fit", changed_fit))
            for ending, patch in _PATCHES.items():
                if name.endswith(ending):
                    stack.enter_context(patch())
            (sft if name in _FINE_TUNING else train).main([*map(str, flags), "--out", str(out)])
        seconds.write_text(f"{time.process_time() - start:.1f}\n", encoding="utf-8")
    *lines, last = _log(out)
    return [*lines, last | {"cpu": float(seconds.read_bytes())}]


def _log(out: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (out / "log.jsonl").read_bytes().splitlines()]


def _table(pool: Any, out: Path, variants: dict[str, list[Any]], score: str, title: str) -> None:
    seeds = {name: _SEEDS[:1] if i else _SEEDS for i, name in enumerate(variants)}
    jobs = [
        (out / f"{name.replace(' ', '-')}-{seed}", name, [*flags, "--seed", seed])
        for name, flags in variants.items()
        for seed in seeds[name]
    ]
    logs = pool.map(_run, jobs)
    show(f"\n| {title} | CPU seconds |\n|---|---|---|")
    for name in variants:
        ends = [next(logs)[-1] for _ in seeds[name]]
        scores, seconds = (f"{end[score]:.3f}" for end in ends), (f"{end['cpu']:.0f}" for end in ends)
        show(f"| {name} | {', '.join(scores)} | {', '.join(seconds)} |")


def _tuned(pool: Any, out: Path, flags: list[Any], optimizer: str) -> list[Any]:
    """Double or halve both learning rates while that helps the training loss. Validation only reports."""
    usual = train.derive(train.Settings.parse(None, [*map(str, flags), "--optimizer", optimizer]), 10**6)

    def rates(power: int) -> list[Any]:
        lr, lr_embed = (rate * 2**power for rate in (usual.lr, usual.lr_embed))
        return ["--optimizer", optimizer, "--lr", lr, "--lr-embed", lr_embed]

    losses, best = dict[int, float](), 0
    while new := [power for power in (best - 1, best, best + 1) if power not in losses]:
        jobs = [(out / f"tuning-{optimizer}-{2**power}", optimizer, flags + rates(power)) for power in new]
        for power, log in zip(new, pool.map(_run, jobs), strict=True):
            losses[power] = statistics.mean([line["loss"] for line in log if "loss" in line][-40:])
        best = min(losses, key=losses.__getitem__)
    note(f"the best is {' '.join(map(str, rates(best)))}")
    return rates(best)


@torch.inference_mode()
def _cache(base: Path) -> None:
    """Greedy writing, from one token on."""
    torch.set_num_threads(1)
    model = checkpoint.resized(checkpoint.load(base)[0], context=512).eval()

    def without_cache(count: int) -> None:
        ids = torch.zeros(1, 1, dtype=torch.long)
        for _ in range(count):  # a new cache for every token: all is computed again
            ids = torch.cat([ids, model(ids, cache=model.new_cache())[0].argmax(-1)], 1)

    def with_cache(count: int) -> None:
        list(sample.generate(model, [0], sample.Sampling(max_tokens=count, temperature=0)))

    def speed(write: Callable[[int], None], count: int) -> float:
        start = time.process_time()
        write(count)
        return count / (time.process_time() - start)

    show("\n| Tokens written in a CPU second | in a text of 128 | in a text of 512 |\n|---|---|---|")
    for name, write in {"with the KV cache": with_cache, "without it": without_cache}.items():
        short, long = (statistics.median(speed(write, count) for _ in range(3)) for count in (128, 512))
        show(f"| {name} | {short:.0f} | {long:.0f} |")


def _ablate(args: Namespace, pool: Any) -> None:
    def corpus(name: str, *more: Any) -> list[Any]:
        """Flags for a data folder, which is built once before several runs share it."""
        flags = ["--data", args.out / f"data-{name}", "--device", "cpu", "--batch", 8, *more]
        flags += ["--text", *args.text] if args.text else []
        list(pool.map(_run, [(args.out / f"first-{name}", "", [*flags, "--steps", 1])]))
        return flags

    flags, short = corpus("bpe"), ["--steps", max(1, args.steps * 2 // 5)]
    variants = {name: [*flags, "--steps", args.steps, *more] for name, more in _PRETRAINING.items()}
    variants["characters instead of BPE"] += corpus("char", *_PRETRAINING["characters instead of BPE"])
    for optimizer, name in {"adamw": "AdamW", "sgd": "SGD"}.items():
        variants[f"{name} instead of Muon"] = variants["default"] + _tuned(pool, args.out, flags + short, optimizer)
    _table(pool, args.out, variants, "bpb", "Pretraining | Bits per byte")

    base = args.out / "default-0/ckpt_final.pt"
    flags = ["--base", base, "--data", args.out / "data-bpe", "--device", "cpu", *short]
    flags += ["--chats", *args.chats] if args.chats else []
    list(pool.map(_run, [(args.out / "first-chats", "default fine-tuning", [*flags, "--steps", 1])]))
    _table(pool, args.out, dict.fromkeys(_FINE_TUNING, flags), "val", "Fine-tuning | Loss on held-out replies")
    _cache(base)


def _main() -> None:
    parser = arguments.Parser(__doc__)
    add = parser.add_argument
    add("--text", nargs="+", help="(Python's library)")
    add("--chats", nargs="+", help="(the default chats)")
    add("--steps", type=arguments.count, default=528, help="of a run; tuning and fine-tuning take two fifths (528)")
    add("--jobs", type=arguments.count, default=2, help="runs at a time (2)")
    add("--out", type=Path, default="runs/ablations", metavar="DIR", help="(runs/ablations)")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        _ablate(args, pool)


if __name__ == "__main__":
    run_script(_main)
