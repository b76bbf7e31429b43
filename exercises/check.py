"""Say whether an exercise is done, and if it is not, what seems to be wrong.

    python -m exercises.check attention     # one exercise
    python -m exercises.check               # all of them, a line each

exercises/README.md has the questions. A check needs no trained model, and leaves runs/ and data/ alone.
"""

import sys
from collections.abc import Callable, Sequence

import torch

from exercises.checks import Wrong, change_it, fork_it, write_it
from support.cli import arguments
from support.cli.console import run_script, show

CHECKS = {check.__name__: check for check in [*write_it.CHECKS, *change_it.CHECKS, *fork_it.CHECKS]}


def verdict(check: Callable[[], str]) -> tuple[bool, str]:
    """Whether it passed, and what to say. Any other error in the learner's code keeps its traceback."""
    torch.manual_seed(0)
    try:
        return True, check()
    except Wrong as wrong:
        return False, str(wrong)
    except NotImplementedError as error:
        if error.args:  # torch's, and not a stub's
            raise
        return False, f"Write your code in exercises/{check.__name__}.py, in place of `raise NotImplementedError`."


def scoreboard() -> None:
    for number, (name, check) in enumerate(CHECKS.items(), 1):
        try:
            mark = "right" if verdict(check)[0] else "not yet"
        except Exception as error:  # one broken exercise must not hide the others
            mark = f"raises {type(error).__name__}"
        show(f"{number:2}. {name:16}{mark}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments.Parser(__doc__)
    parser.add_argument("name", nargs="?", choices=list(CHECKS), metavar="NAME", help=", ".join(CHECKS))
    if (name := parser.parse_args(argv).name) is None:
        return scoreboard()
    right, message = verdict(CHECKS[name])
    show(f"{'Right' if right else 'Not yet'}. {message}")
    if not right:
        sys.exit(1)


if __name__ == "__main__":
    run_script(main)
