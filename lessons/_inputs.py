"""What the scripts in lessons/ read and draw."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from support import UserError, corpus, files
from support.cli.console import need, note
from support.corpus import Corpus, sources, tokenizing
from support.corpus.documents import passages
from support.runs import checkpoint, log_file, run_folder


class Result(NamedTuple):
    width: int
    parameters: int
    tokens: int
    flops: float
    bpb: float


def excerpt(names: Sequence[str] | None, most: int) -> list[str]:
    """Passages from all over these files, or else Python's library, of up to `most` characters together."""
    text = sources.gather({"text": names, "val_text": None}, Path("data"), Path("runs"))["train"]
    found = tokenizing.first_pass(passages(text.sources, {}, text.report), most, hold_out=False)
    text.check_and_print()
    if found.size < 20:
        raise UserError(f"there is {'too little' if found.size else 'no'} text in {', '.join(names or [])}")
    return found.sample


def finished_run(run: Path, data: Path) -> tuple[Corpus, dict[str, Any], list[log_file.Line]]:
    """The tokens that a pretraining run learned from, its settings, and the lines of its log that have a score."""
    if not all((run / name).is_file() for name in (run_folder.FINAL, run_folder.LOG)):
        raise UserError(f"there is no finished run in {run}: run `python train.py`, or name one with --run")
    saved, text = checkpoint.read(run / run_folder.FINAL), corpus.load(data)
    if saved.get("stage", "train") != "train" or "corpus" not in saved:
        raise UserError(f"{run} is not a run of train.py: name one with --run")
    if text is None or text.about["id"] != saved["corpus"]["id"]:
        raise UserError(f"{data} does not hold the tokens that {run} learned from: name their folder with --data")
    return text, saved["args"], [line for line in log_file.read(run / run_folder.LOG) if "bpb" in line]


def prepare(args: Any, wanted: int) -> Corpus:
    """The tokens for a sweep whose longest run reads `wanted` of them."""
    text = corpus.prepare(args)
    if (epochs := wanted / len(text.train)) > 1.5:
        note(f"the longest runs will read this text {epochs:.0f} times, and the law holds only for text that is new")
    return text


def run_once(main: Callable[[list[str]], None], flags: list[str], out: Path) -> Result:
    """The result of a training script's run, which is made in silence, unless `out` holds it already."""
    flags, record = [*flags, f"--out={out}"], out / "flags.txt"
    if not (record.exists() and record.read_text(encoding="utf-8") == " ".join(flags)):
        record.unlink(missing_ok=True)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            main(flags)
        record.write_text(" ".join(flags), encoding="utf-8")
    model, last = checkpoint.load(out / run_folder.FINAL)[0], log_file.read(out / run_folder.LOG)[-1]
    tokens = last["tokens"]
    return Result(model.config.width, model.num_params(), tokens, tokens * model.flops_per_token(), last["bpb"])


def draw_attention(maps: dict[str, np.ndarray], tokens: list[str], path: Path) -> None:
    """A panel for each map, under its title."""
    columns, inches = min(2, len(maps)), min(9, 1.5 + 0.125 * len(tokens))
    rows = -(-len(maps) // columns)
    figure = need("matplotlib.figure").Figure(figsize=(columns * inches, rows * inches), layout="constrained")
    labels = {"labels": [token.replace(" ", "·") for token in tokens], "parse_math": False}
    labels["fontsize"] = min(8, 500 / len(tokens))
    for number, (title, weights) in enumerate(maps.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.imshow(weights, cmap="Blues", vmin=0, vmax=1)
        axes.set_title(title, fontsize=11)
        axes.set_yticks(range(len(tokens)), **labels)
        axes.set_xticks(range(len(tokens)), rotation=90, **labels)
    figure.suptitle("How much each position (a row) attends to each other (a column)")
    _save(figure, path)


def draw_scaling(curves: dict[int, list[Result]], held_back: Result, law: Callable[..., Any], path: Path) -> None:
    """Each width's runs, and the law's line through them."""
    figure = need("matplotlib.figure").Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    for i, runs in enumerate([*curves.values(), [held_back]]):
        last = runs[-1]
        style: dict[str, Any] = {"color": f"C{i}", "marker": "o"}
        label = f"width {last.width}: {last.parameters:,} parameters"
        if last is held_back:
            label, style = label + ", held back", style | {"marker": "*", "markersize": 13}
        axes.loglog([run.flops for run in runs], [run.bpb for run in runs], label=label, **style)
        tokens = np.geomspace(min(runs[0].tokens, last.tokens / 4), 1.5 * last.tokens)
        axes.loglog(tokens * last.flops / last.tokens, law(last.parameters, tokens), ":", color=f"C{i}")
    axes.plot([], [], ":", color="gray", label="the fitted law")
    axes.yaxis.set_major_formatter("{x:.1f}")
    axes.yaxis.set_minor_formatter("{x:.1f}")
    axes.yaxis.set_minor_locator(need("matplotlib.ticker").MultipleLocator(0.2))
    axes.set(xlabel="compute for training, in floating-point operations (FLOPs)", ylabel="bits per byte")
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    with files.replacing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # such a character is drawn as a box
        figure.savefig(file, format="png", dpi=90)
    note(f"saved {path}")
