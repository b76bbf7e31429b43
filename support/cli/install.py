"""The virtual environment of run.sh and run.cmd: a Python that torch supports, and the build that suits the GPU.

    python -m support.cli.install FOLDER requirements.txt [MORE.txt or PACKAGE ...]

Any Python from 3.6 must be able to run this file, to find a better one or say which is needed. Hence the quoted types.
"""

import itertools
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from support import UserError

_OLDEST, _NEWEST = (3, 10), (3, 14)  # the Pythons for which the versions in requirements.txt have wheels
_OLDEST_TORCH = "2.9"
_PYTORCH = "https://download.pytorch.org/whl/"
_NOTEBOOK = "docs/colab.ipynb runs flatgpt in a browser, with nothing to install"

# PyTorch's CUDA builds, the best first: the least driver, and the least and greatest compute capability of the card.
_CUDA_BUILDS = {"cu130": (580, 7.5, 99.0), "cu126": (525, 5.0, 9.0), "cu128": (570, 7.5, 12.1)}

_OWN_SOURCE = re.compile(r"^(global|install|:env:)\.(index-url|extra-index-url|find-links|no-index)='[^']", re.M)
_DESCRIBE = """
import importlib.metadata, json, platform, sys
torch = [package.version for package in importlib.metadata.distributions(name="torch")] + [""]
print(json.dumps([sys.version_info[:2], sys.platform, platform.machine(), sys.maxsize > 2**32, torch[0]]))
"""


class _Python(NamedTuple):
    command: "list[str]"
    version: "tuple[int, ...]"
    system: str
    machine: str
    is_64_bit: bool
    torch: str  # the installed version, if any

    def is_for_intel_macs(self) -> bool:
        return self.system == "darwin" and self.machine == "x86_64"

    def can_have_torch(self) -> bool:
        return self.version >= _OLDEST and self.is_64_bit and not self.is_for_intel_macs()

    def is_supported(self) -> bool:
        return self.can_have_torch() and self.version <= _NEWEST


def install(folder: Path, requirements: "list[str]") -> None:
    """Add to the environment if it can be used. Otherwise make a new one, and on any failure put all back as it was."""
    python = _describe([_python_in(folder)])
    if python and (_numbers(python.torch) >= _numbers(_OLDEST_TORCH) if python.torch else python.is_supported()):
        _add_packages(python, requirements)
        return
    aside = None
    if os.path.lexists(folder):
        names = (Path(f"{folder}-old-{n}") for n in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        folder.rename(aside)
    try:
        base = _find_python()
        _say(f"making {folder} with Python {_dotted(base.version)}")
        _do([*base.command, "-m", "venv", str(folder)], f"could not make {folder}: the lines above say why")
        _add_packages(base._replace(command=[_python_in(folder)], torch=""), requirements)
    except BaseException:  # Ctrl-C too
        shutil.rmtree(folder, ignore_errors=True)
        if aside:
            aside.rename(folder)
        raise
    if aside:
        _say(f"the earlier {folder} had no Python or torch that flatgpt can use. It is now {aside}, and may be deleted")


def _python_in(folder: Path) -> str:
    return str(folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))


def _describe(command: "list[str]") -> "_Python | None":
    answer = _ask([*command, "-c", _DESCRIBE])
    if not answer:
        return None
    version, *rest = json.loads(answer.splitlines()[-1])
    return _Python(command, tuple(version), *rest)


def _find_python() -> _Python:
    """This Python if it is supported, or else the newest that is. One that is too new is the last resort."""
    versions = [f"3.{minor}" for minor in range(_NEWEST[1], _OLDEST[1] - 1, -1)]
    others = [["py", f"-{version}"] if os.name == "nt" else [f"python{version}"] for version in versions]
    found = []
    for python in filter(None, map(_describe, [[sys.executable], *others, ["python3"], ["python"]])):
        if python.is_supported():
            return python
        found.append(python)
    for python in found:
        if python.can_have_torch():
            return python
    if found and all(python.is_for_intel_macs() for python in found):
        raise UserError(
            f"torch {_OLDEST_TORCH} and later are not made for Intel Macs, but {_NOTEBOOK}.\n"
            "If this Mac has an Apple chip, then its Python is Intel's: install one from https://www.python.org"
        )
    raise UserError(
        f"flatgpt needs a 64-bit Python from {_dotted(_OLDEST)} to {_dotted(_NEWEST)}, and none was found "
        f"(this is {platform.python_version()}).\nInstall one from https://www.python.org, and run this again"
    )


def _add_packages(python: _Python, requirements: "list[str]") -> None:
    pip = [*python.command, "-m", "pip", "--disable-pip-version-check"]
    pin = next(line.partition("==")[2] for line in requirements if line.startswith("torch=="))
    others = [line for line in requirements if not line.startswith("torch==")]
    torch = f"torch>={_OLDEST_TORCH},<={pin}"  # pip takes the newest that has a wheel here, which is mostly the pin
    advice = "pip failed, and the lines above say why. docs/install.md has the remedies"
    if python.version > _NEWEST:  # the pinned versions came out before this Python did
        torch, others = f"torch>={_OLDEST_TORCH}", [re.sub(r"^([\w.-]+)==", r"\1>=", line) for line in others]
        advice = f"pip failed, perhaps as Python {_dotted(python.version)} is too new: install {_dotted(_NEWEST)} too"

    if python.torch and _ask([*pip, "install", "--no-index", f"torch=={python.torch}", *others]) is not None:
        return  # all is there, and no network was needed to find that out
    settings = _ask([*pip, "config", "list"])
    if settings is None:  # uv makes environments without pip
        _do([*python.command, "-m", "ensurepip"], "this environment has no pip: move it away, and run this again")
        settings = _ask([*pip, "config", "list"]) or ""
    if not python.torch:
        # Only torch itself comes from PyTorch's index: pip 23 refuses that index's copies of what torch needs.
        source = _torch_source(python, bool(_OWN_SOURCE.search(settings)))
        _do([*pip, "install", "--no-deps", *source, torch], f"{advice}.\nIf no torch fits this machine, {_NOTEBOOK}")
        python = _describe(python.command) or python
    _do([*pip, "install", f"torch=={python.torch}", *others], advice)


def _torch_source(python: _Python, pip_has_its_own: bool) -> "list[str]":
    """Say which build of torch is coming, and return pip's flags for it."""
    if pip_has_its_own:
        _say("installing torch from the index or files that pip is set to use: 0.1 to 3 GB, depending on their build")
        build = _build()
        if build != "cpu":
            _say(f"the build for this GPU is {build}: if they have another, see docs/install.md")
        return []
    if python.system == "darwin":
        _say("installing torch for Apple's chips: a download of about 0.1 GB")
        return []
    build = _build()
    what = "the CPU: a download of about 0.2 GB" if build == "cpu" else f"this GPU ({build}): a download of about 3 GB"
    _say(f"installing torch for {what}")
    return ["--index-url", _PYTORCH + build]


def _build() -> str:
    """The build that can use the most of this machine's NVIDIA cards."""
    if not shutil.which("nvidia-smi"):  # it comes with the driver
        return "cpu"
    answer = _ask(["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]) or ""
    cards = [(int(driver), float(card)) for driver, card in re.findall(r"^(\d+)[\d.]*, *(\d+\.\d+)", answer, re.M)]

    def usable(build: str) -> int:
        least_driver, oldest, newest = _CUDA_BUILDS[build]
        return sum(driver >= least_driver and oldest <= capability <= newest for driver, capability in cards)

    best = max(_CUDA_BUILDS, key=usable)
    if usable(best):
        return best
    why = "driver {} with a card of compute capability {}".format(*cards[0]) if cards else "what nvidia-smi reports"
    _say(f"no CUDA build of torch suits {why}, so the GPU will not be used: see docs/install.md")
    return "cpu"


def _ask(command: "list[str]") -> "str | None":
    """What a command prints, or None if it fails or does not exist."""
    try:
        return subprocess.check_output(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL).decode("latin-1")
    except (OSError, subprocess.CalledProcessError):
        return None


def _do(command: "list[str]", advice: str) -> None:
    """Run a command in sight, with its progress bars. Standard output is kept for results."""
    if subprocess.call(command, stdout=sys.stderr):
        raise UserError(advice)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _numbers(version: str) -> "list[int]":
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _dotted(version: "tuple[int, ...]") -> str:
    return ".".join(map(str, version))


def main(argv: "list[str]") -> None:
    folder, *wanted = argv
    try:
        texts = [Path(name).read_text(encoding="utf-8") if name.endswith(".txt") else name for name in wanted]
        lines = [line.partition("#")[0].strip() for text in texts for line in text.splitlines()]
        install(Path(folder), [line for line in lines if line])
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main(sys.argv[1:])
