"""Say whether an exercise is done, and if it is not, what seems to be wrong.

    python -m exercises.check 1     # one exercise, by its number or its name
    python -m exercises.check       # all of them, a line each

exercises/README.md has the questions. A check takes seconds, and leaves runs/ and data/ alone.
"""

import sys
from collections.abc import Sequence

import torch

from exercises.checks import Wrong, change_it, fork_it, write_it
from support import flags
from support.console import run_script, show

NAMES = "bpe_merge attention loss bits_per_byte top_p dpo_loss advantages cheat no_positions exact_muon min_p sums \
experts distillation calculator idea".split()
CHECKS = vars(write_it) | vars(change_it) | vars(fork_it)  # a check is named for its exercise
IN_BUILD = "This exercise is one of its steps: begin with `python -m exercises.build my_gpt`."  # 2, 3 and 5


def verdict(name: str) -> tuple[str, str]:
    """The mark, and what to say. Any other error in the learner's code keeps its traceback."""
    if name == "calculator":
        return "in extras/tools.py", "There is nothing to check: read that file, which teaches a model to call a tool."
    if name not in CHECKS:
        return "in exercises.build", IN_BUILD
    torch.manual_seed(0)
    try:
        return "right", CHECKS[name]()
    except Wrong as wrong:
        return "not yet", str(wrong)
    except NotImplementedError as error:
        if error.args:  # torch's, and not a stub's
            raise
        return "not yet", f"Write your code in exercises/{name}.py, in place of `raise NotImplementedError`."


def main(argv: Sequence[str] | None = None) -> None:
    names = {str(number): name for number, name in enumerate(NAMES, 1)}
    parser = flags.Parser(__doc__)
    parser.add_argument("exercise", nargs="?", choices=[*names, *NAMES], metavar="EXERCISE", help=", ".join(NAMES))
    exercise = parser.parse_args(argv).exercise
    if exercise:
        mark, message = verdict(names.get(exercise, exercise))
        show(f"{mark.capitalize()}. {message}")
        sys.exit(mark != "right")
    for number, name in names.items():
        try:
            mark, _ = verdict(name)
        except Exception as error:  # one broken exercise must not hide the others
            mark = f"raises {type(error).__name__}"
        show(f"{number:>2}. {name:16}{mark}")


if __name__ == "__main__":
    run_script(main)
