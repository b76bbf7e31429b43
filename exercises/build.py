"""Build it yourself: a copy of flatgpt in which you write the central functions, and then train a model on them.

    python -m exercises.build my_gpt            # make the copy. Its README.md says how to go on
    python -m exercises.build my_gpt --check    # which functions are right, and what is wrong with the first other one
    python -m exercises.build my_gpt --json     # a mark for each, for a teacher

The copy is made from the source as it is now. It has only what the first run needs, so it holds no solution: the tests,
lessons, exercises, guide, git history and other models stay behind. That is why the check is run from here.
"""

import _thread
import contextlib
import inspect
import re
import shutil
import sys
import textwrap
import threading
import traceback
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace

import torch
import torch._dynamo  # an optimizer imports this, which takes so long that it must not count as the student's time

from exercises.checks import Task, Wrong, try_examples
from exercises.checks.build_it import TASKS
from support import UserError, flags
from support.console import run_script, show, show_json

ROOT = Path(__file__).parents[1]
FILES = "tokenizer.py model.py muon.py train.py sft.py sample.py support/**/*.py extras/__init__.py extras/report.py \
extras/plot.py extras/tools.py extras/users_file.py run.sh run.cmd requirements.txt LICENSE .gitignore"
SECONDS = 5  # after which a check is stopped. A right answer takes a small fraction of that
UNWRITTEN = "Read its docstring, and put your code in place of `raise NotImplementedError`."
README = """# Your own GPT

This is flatgpt without its central functions, which you write. They are in model.py, train.py, muon.py, sft.py and
sample.py, and are numbered in teaching order: begin by searching model.py for "Step 1."

Each one's docstring says what it must do, and which chapter of the guide, {root}/docs/guide.md, explains it.
Its examples show a tensor as a list, and the check runs them. Shapes have the letters at the top of model.py.
Put your code in place of `raise NotImplementedError`. Keep the names and the arguments, and leave the other code as it
is. You may add imports, and helpers in the file that uses them. Check your work from flatgpt's own folder:

```sh
cd "{root}"
source .venv/bin/activate
python -m exercises.build "{folder}" --check
```

The check lists each step as right, wrong, or not yet written, and explains the first that is not right. It tries each
function with flatgpt's own in place of your others, so one mistake does not spoil the rest.
A `print` in your code shows while it runs.

The last step is the first run. `./run.sh` in this folder, or `run.cmd` on Windows, trains a model with your code in a
few minutes, teaches it to chat, and lets you talk to it.
"""


def make_copy(folder: Path) -> None:
    if folder.exists():
        raise UserError(f"{folder} exists, and is left as it is: add --check to check it, or name a new folder")
    for pattern in FILES.split():
        for path in ROOT.glob(pattern):
            target = folder / path.relative_to(ROOT)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    with contextlib.suppress(OSError):  # without this link, run.sh installs torch again
        (folder / ".venv").symlink_to((ROOT / ".venv").resolve(strict=True))

    for number, name in enumerate(TASKS, 1):
        source = inspect.getsource(resolve_name(name))
        signature = re.split(r"(?<=:\n)", source)[0]  # up to the first line that ends in a colon
        body = f'"""Step {number}. {inspect.getdoc(TASKS[name])}\n"""\nraise NotImplementedError\n'
        stub = signature + textwrap.indent(body, "    " * name.count("."))
        path = file_of(name, folder)
        path.write_text(path.read_text("utf-8").replace(source, stub), "utf-8")
    (folder / "README.md").write_text(README.format(root=ROOT, folder=folder), "utf-8")
    show(f"Made {folder}, with {len(TASKS)} functions for you to write. Begin with {folder}/README.md.")


def file_of(name: str, folder: Path) -> Path:
    return folder / f"{name.partition('.')[0]}.py"


def load(name: str, folder: Path) -> Task:
    """Run the student's file, and put the real functions in place of all of theirs but this one."""
    path = file_of(name, folder)
    code = ModuleType(path.stem)  # what it imports from the other files is the real code
    exec(compile(path.read_bytes(), path, "exec"), vars(code))
    files = SimpleNamespace(**{path.stem: code})
    for other in TASKS:
        if other != name and other.startswith(path.stem):
            owner, _, function = other.rpartition(".")
            setattr(attrgetter(owner)(files), function, resolve_name(other))
    return Task(attrgetter(name)(files), resolve_name(name), code)


def mistake(name: str, folder: Path) -> str:
    """What is wrong with one function, or "" if it is right."""
    timer = threading.Timer(SECONDS, _thread.interrupt_main)  # as Ctrl-C does. Windows has no signal.alarm
    timer.start()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what the student prints must not get into the JSON
            task = load(name, folder)
            torch.manual_seed(0)
            try_examples(TASKS[name], task.code)
            TASKS[name](task)
        return ""
    except Wrong as wrong:
        return str(wrong)
    except KeyboardInterrupt:
        if not timer.finished.wait(0.2):  # it really was Ctrl-C
            raise
        return f"Your function was stopped after {SECONDS} seconds. Is there a loop that never ends?"
    except (Exception, SystemExit) as error:
        if repr(error) == "NotImplementedError()":
            return UNWRITTEN
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if folder in Path(frame.filename).parents]  # the others show solutions
        lines = traceback.format_list(theirs) + traceback.format_exception_only(error)
        return "Your code raises this error. (NoneType often means that a `return` is missing.)\n" + "".join(lines)
    finally:
        timer.cancel()


def main(argv: Sequence[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("folder", type=Path, help="where the copy is, or is to be made")
    parser.add_argument("--check", action="store_true", help="check the copy. It exits with 1 until all is right")
    parser.add_argument("--json", action="store_true", help="the same, but print every function's mark as JSON")
    args = parser.parse_args(argv)
    folder = args.folder.resolve()
    if not (args.check or args.json):
        return make_copy(folder)
    if not (folder / "model.py").exists():
        raise UserError(f"{folder} has no model.py: to make a copy, name a new folder without --check or --json")

    marks = {}
    verdict = ""
    for name in TASKS:
        hint = mistake(name, folder)
        marks[name] = {"right": not hint, "hint": hint}
        if hint and not verdict:
            verdict = f"\nNext is {name}, in {file_of(name, folder)}. {hint}"
        if not args.json:
            mark = {"": "right", UNWRITTEN: "not yet"}.get(hint, "wrong")
            show(f"{len(marks):>2}. {name:28}{mark}")
    if args.json:
        show_json(marks)
    else:
        show(verdict or f"\nAll are right. The last step is the first run, on your own code: {folder}/run.sh")
    sys.exit(bool(verdict))


if __name__ == "__main__":
    run_script(main)
