"""A scaling law: train small models, fit a formula to their scores, predict a larger one, and then train it to see.

    python -m lessons.scaling      # or with --text my_books/. Runs that have finished are not repeated

A small model reads more tokens for the same compute, so it leads at first. But it runs out of room, and a larger one
overtakes it. Hoffmann et al. (2022, arXiv:2203.15556) fit the loss of a model with N parameters after D tokens as

    loss = E + A / N^alpha + B / D^beta:  what no model could predict, the cost of being small, and of reading little.

That is how a laboratory chooses the size of a model that it can afford to train only once.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import train
from lessons import _inputs
from lessons._inputs import Result  # a run's width, parameters, tokens, flops and bpb (bits per byte)
from model import GPT, Config
from support.cli import arguments
from support.cli.console import need, run_script, show

WIDTHS, STEPS = (16, 32, 48), (128, 256, 512, 1024, 2048)  # each width is trained anew for each number of steps
HELD_BACK = (64, 2048)  # a width and its steps
# The vocabulary is small and the start is random, because large embeddings or bigram counts would do most of the work.
VOCAB, FLAGS = 512, "--depth 2 --heads 2 --context 64 --batch 16 --no-from-counts --dropout 0 --dtype float32"
STEP_TOKENS, DATA, OUT = 16 * 64, Path("data/scaling"), Path("runs/scaling")


class Law(NamedTuple):
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, N: Any, D: Any) -> Any:
        return self.E + self.A / N**self.alpha + self.B / D**self.beta


def fit(runs: Sequence[Result]) -> Law:
    """Given the exponents, the rest is linear least squares. So try many exponents, and keep the best."""
    N, D, loss = np.array([(run.parameters, run.tokens, run.bpb) for run in runs]).T
    laws = []
    for alpha, beta in itertools.product(np.arange(0.02, 1.5, 0.02), repeat=2):
        E, A, B = np.linalg.lstsq(np.stack([N**0, N**-alpha, D**-beta], 1), loss, rcond=None)[0]
        laws.append(Law(max(0, E), A, B, alpha, beta))  # no text can be predicted in fewer than 0 bits
    return min(laws, key=lambda law: np.square(law.loss(N, D) - loss).sum())


def overtakes(small: Sequence[Result], large: Sequence[Result]) -> float | None:
    """The compute from which the large model stays ahead, on the straight lines between the runs in a log-log plot."""
    x = np.linspace(np.log(large[0].flops), np.log(small[-1].flops), 1000)
    a, b = (np.interp(x, *np.log([(run.flops, run.bpb) for run in runs]).T) for runs in (small, large))
    return float(np.exp(x[a <= b].max(initial=x[0]))) if b[-1] < a[-1] else None


def trained(width: int, steps: int, folder: Path) -> Result:
    flags = [*FLAGS.split(), f"--width={width}", f"--steps={steps}", f"--data={DATA}"]
    run = _inputs.run_once(train.main, flags, out=folder / f"width-{width}-steps-{steps}")
    show(f"{width:5}{run.parameters:12,}{run.tokens:12,}{run.flops:10.1e}{run.bpb:15.3f}")
    return run


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments.Parser(__doc__)
    parser.add_argument("--text", nargs="+", metavar="PATH", help="files or URLs (as last time, or Python's library)")
    args = train.Settings(text=parser.parse_args(argv).text, vocab=VOCAB, data=str(DATA), out=str(OUT))
    need("matplotlib")
    text = _inputs.prepare(args, wanted=STEP_TOKENS * max(STEPS))
    folder = OUT / text.about["id"][:8]  # each text has its own runs

    show(f"width{'parameters':>12}{'tokens':>12}{'FLOPs':>10}{'bits per byte':>15}")
    curves = {width: [trained(width, steps, folder) for steps in STEPS] for width in WIDTHS}
    for small, large in itertools.pairwise(WIDTHS):
        flops = overtakes(curves[small], curves[large])
        show(f"Width {large} " + (f"is ahead of {small} from {flops:.1e} FLOPs." if flops else f"is behind {small}."))

    law = fit([run for runs in curves.values() for run in runs])
    show(f"bits per byte = {law.E:.2f} + {law.A:.3g} / N^{law.alpha:.2f} + {law.B:.3g} / D^{law.beta:.2f}")
    width, steps = HELD_BACK
    N = GPT(Config(len(text.tokenizer), depth=2, width=width, heads=2, tied=False)).num_params()
    predicted = law.loss(N, STEP_TOKENS * steps)
    show(f"For a model of width {width}, the law predicts {predicted:.3f} bits per byte. Now to train it:")
    run = trained(width, steps, folder)
    show(f"The prediction was off by {predicted / run.bpb - 1:+.1%}.")
    _inputs.draw_scaling(curves, run, law.loss, OUT / "scaling.png")


if __name__ == "__main__":
    run_script(main)
