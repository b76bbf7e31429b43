"""What the scripts say: results to standard output, notes to standard error, and mistakes in a line or two."""

import contextlib
import errno
import importlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from tqdm import tqdm

from support import UserError

# Control characters can move the cursor, retitle the window or reorder a line. Tab and newline are harmless.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|RESOURCE_EXHAUSTED|bad_alloc")
AFTER_SUCCESS: list[Callable[[], object]] = []  # what `run_script` calls at the end, unless the script has failed


def is_rank_zero() -> bool:
    """Of torchrun's processes, only the first one talks."""
    return os.environ.get("RANK", "0") == "0"


def show(text: str, end: str = "\n") -> None:
    """Print a result. A closed pipe ends the script, quietly."""
    if is_rank_zero():
        try:
            print(_CONTROL.sub("", text), end=end, flush=True)
        except OSError as error:
            _silence(sys.stdout)
            if sys.platform == "win32" and error.errno == errno.EINVAL:  # which is how Windows reports a closed pipe
                raise BrokenPipeError from None
            error.filename = "standard output"
            raise


def show_json(value: object) -> None:
    """Print a line of JSON Lines. What a terminal would obey is escaped, and so is what it may be unable to show."""
    line = json.dumps(value, ensure_ascii=str(sys.stdout.encoding).lower() != "utf-8")
    show(re.sub("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", line))


def note(text: str) -> None:
    """Print a note. If nobody is listening any more, the work goes on."""
    if is_rank_zero():
        try:
            tqdm.write(_CONTROL.sub("", text), file=sys.stderr)
        except OSError:
            _silence(sys.stderr)


def progress(**options: Any) -> "tqdm[Any]":
    """A progress bar, drawn only on a terminal."""
    return tqdm(**options, disable=not (is_rank_zero() and sys.stderr.isatty()), leave=False, dynamic_ncols=True)


def command(script: str, *arguments: object) -> str:
    """A command for the user to type next, quoted for their shell."""
    quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
    installed = "flatgpt.support.launcher" in sys.modules
    name = f"-m {script}" if "." in script else f"{script}.py"
    start = f"flatgpt {script.removeprefix('extras.')}" if installed else f"python {name}"
    if "--resume" in arguments and (processes := os.environ.get("LOCAL_WORLD_SIZE")):
        start = f"torchrun --nproc-per-node {processes} " + (f"--no-python {start}" if installed else name)
    return f"{start} {quote([str(a) for a in arguments])}".strip()


def need(module: str, package: str = "") -> Any:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        package = package or module.partition(".")[0]
        raise UserError(f"this needs {package}, which is optional: pip install {package}") from None


@contextlib.contextmanager
def blaming(what: str, remedy: str = "", errors: Any = Exception) -> Iterator[None]:
    """Make these `errors` a user's. A library meets a damaged file or a failed download with any, even a bare one."""
    try:
        yield
    except errors as error:
        cause = " ".join(str(error).split()) or repr(error)
        raise UserError(f"{what}: {cause[:200]}\n{remedy}".strip()) from None


def run_script(main: Callable[[], object]) -> None:
    """Run a script's main(). A user's mistake ends in one message; `python -X dev` shows the traceback instead."""
    closed = [name for name in ("stdin", "stdout", "stderr") if getattr(sys, name) is None]
    for name in closed:
        setattr(sys, name, open(os.devnull, "r+", encoding="utf-8"))  # noqa: SIM115
    if "stdout" in closed:
        note("standard output is closed, so the results will not be shown")
    # Windows' console takes any text, but a pipe or a file would get a code page of some 250 characters.
    encoding = "utf-8" if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING") else None
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="replace")  # any other encoding shows "?" for what it lacks
    try:
        main()
        sys.stdout.flush()
        while AFTER_SUCCESS:
            AFTER_SUCCESS.pop()()
    except BrokenPipeError:
        _silence(sys.stdout)
    except KeyboardInterrupt:
        note("\ninterrupted")
        sys.exit(130)
    except (UserError, OSError, MemoryError, RuntimeError) as error:
        message = explain(error)
        if message is None or sys.flags.dev_mode:
            raise
        if not is_rank_zero():  # the first process has most likely met it too: let that speak, and torchrun end us
            time.sleep(10)
            os.environ["RANK"] = "0"  # it has not, so this process speaks
        note(f"error: {message}")
        sys.exit(1)


def explain(error: BaseException) -> str | None:
    """What to tell the user about an error, or None if it looks like a bug."""
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))):
        return "out of memory: when training, pass a smaller --micro-batch, which changes no result, or a smaller model"
    if type(error).__name__ in ("InductorError", "BackendCompilerFailed", "TritonMissing", "GPUTooOldForTriton"):
        return f"torch.compile does not work here ({str(error).splitlines()[0][:200]}): pass --no-compile"
    if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):  # a full disk, or no permission
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) if isinstance(error, UserError) else None


def _silence(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
