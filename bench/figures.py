"""Draw the pictures in docs/, from the runs of bench/ablations.py and the table in docs/speed.md.

python -m bench.ablations && python -m bench.figures
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import model as gpt
import muon
import sft
import train
from bench.ablations import _log
from extras import plot
from support import chats, corpus
from support.cli import arguments
from support.cli.console import need, note, run_script
from support.runs import checkpoint

_DOCS = Path(__file__).parent.parent / "docs"


def _new(width: float = 6, height: float = 3.6) -> Any:
    return need("matplotlib.figure").Figure(figsize=(width, height), layout="constrained")


def _curves(runs: Path) -> Any:
    folders = {"Muon": "default-0", "AdamW": "AdamW-instead-of-Muon-0", "SGD": "SGD-instead-of-Muon-0"}
    return plot._figure({name: _log(runs / folder) for name, folder in folders.items()}, "steps")


def _mask(runs: Path) -> Any:
    """Three short conversations in one row, and the mask that the model makes for it."""
    tok, found = checkpoint.load(runs / "default-0/ckpt_final.pt")[1], chats.read(runs / "data-bpe/chats.jsonl")
    short = {len(ids): np.array([ids, learned]) for ids, learned in map(tok.render, found)}
    examples = [short[length] for length in sorted(short)[:3]]
    row = sft.chat_rows(examples, sum(example.shape[1] for example in examples)).take(np.array([0]))
    sees: Any = gpt.attention_mask(row["x"], 0, row["segments"])
    figure = _new(7.5, 7.5)
    axes = figure.subplots()
    axes.imshow(sees[0, 0] * (1 + row["loss_mask"][0, :, None]), cmap="Blues", vmax=2.4)
    names = [tok.decode([token]) for token in row["x"][0]]
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set_xticks(range(len(names)), names, fontsize=8, rotation=90)
    axes.set_title("What each position (a row) sees. Dark: its next token is learned", fontsize=10)
    return figure


def _spectrum(runs: Path) -> Any:
    """A real gradient, of a trained model's last feed-forward matrix."""
    model, text = checkpoint.load(runs / "default-0/ckpt_final.pt")[0], corpus.load(runs / "data-bpe")
    assert text
    model(**train.batch_at(train.text_rows(text.val, 128), 0, 8, 0))[1].backward()
    gradient: Any = model.get_parameter(f"blocks.{model.config.depth - 1}.ffn.down.weight").grad
    figure = _new()
    axes = figure.subplots()
    axes.semilogy(torch.linalg.svdvals(gradient / gradient.norm()), "k", label="the gradient")
    for count in range(1, len(muon.COEFFICIENTS) + 1):
        with mock.patch("muon.COEFFICIENTS", muon.COEFFICIENTS[:count]):
            axes.semilogy(torch.linalg.svdvals(muon.orthogonalize(gradient, True)), label=f"after step {count}")
    axes.set(xlabel="singular values, largest first", ylabel="size")
    axes.legend()
    return figure


def _speed(runs: Path) -> Any:
    """The rows of docs/speed.md that read | text | run | bits per byte | seconds."""
    page = (_DOCS / "speed.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\w+) \| ([^|]+) \| (\d\.\d+)[^|]*\| ([\d.]+)", page, re.MULTILINE)
    figure = _new(10)
    for axes, text in zip(figure.subplots(1, 2), ("Shakespeare", "books"), strict=True):
        points = sorted((float(seconds), float(bpb), run) for name, run, bpb, seconds in rows if name == text)
        peers = [point for point in points if re.search("nano|gram", point[2])]
        axes.plot(*zip(*(point[:2] for point in points if point not in peers), strict=True), "o-", label="flatgpt")
        for seconds, bpb, run in peers:
            (dot,) = axes.plot(seconds, bpb, "s", label=run)
            if "gram" in run:  # more time buys counting nothing
                axes.axhline(bpb, color=dot.get_color(), linestyle=":")
        axes.set(title=text, xlabel="seconds, from raw text to a checkpoint", ylabel="bits per byte", xlim=0)
        axes.legend()
    return figure


def _main() -> None:
    pictures = {"curves": _curves, "mask": _mask, "spectrum": _spectrum, "speed": _speed}
    parser = arguments.Parser(__doc__)
    parser.add_argument("--runs", type=Path, default="runs/ablations", metavar="DIR", help="(runs/ablations)")
    parser.add_argument("--only", nargs="+", choices=list(pictures))
    args = parser.parse_args()
    (_DOCS / "pictures").mkdir(exist_ok=True)
    for name in args.only or pictures:
        pictures[name](args.runs).savefig(_DOCS / f"pictures/{name}.png", dpi=90)
        note(f"saved docs/pictures/{name}.png")


if __name__ == "__main__":
    run_script(_main)
