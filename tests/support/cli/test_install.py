"""The installer's choices, on made-up machines. Nothing here reaches a network."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT

from support.cli import install as _install

VENV = Path(".venv")
INSIDE = _install._python_in(VENV)
PIN = re.search("torch==(.*)", (ROOT / "requirements.txt").read_text())[1]


def named(version):
    return f"py -{version}" if os.name == "nt" else f"python{version}"


class Computer:
    """Stands in for every program that the installer starts: Pythons, venv, pip and nvidia-smi."""

    def __init__(self, monkeypatch):
        self.pythons, self.system, self.machine = {sys.executable: (3, 12)}, "linux", "x86_64"
        self.cards, self.settings, self.newest_torch, self.fails_at, self.failure = None, "", PIN, None, None
        self.installs = []  # the arguments of each `pip install` that could use a network
        monkeypatch.setattr(subprocess, "check_output", lambda command, **_: self.ask(command).encode())
        monkeypatch.setattr(subprocess, "call", lambda command, **_: self.do(command))
        monkeypatch.setattr(shutil, "which", lambda _: self.cards is not None)

    def make(self, version, **packages):
        VENV.mkdir(exist_ok=True)
        (VENV / "state").write_text(json.dumps({"python": version, **packages}))

    def state(self):
        return json.loads((VENV / "state").read_text())

    def ask(self, command):
        if command[0] == "nvidia-smi" and self.cards:
            assert command[1:] == ["--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
            return self.cards
        if command[-2] == "-c":
            name = " ".join(command[:-2])
            state = self.state() if name == INSIDE else {"python": self.pythons.get(name)}
            if state["python"]:
                return json.dumps([state["python"], self.system, self.machine, True, state.get("torch", "")])
        if command[-2:] == ["config", "list"]:
            return self.settings
        if "--no-index" in command and self.state().get("rest"):
            return ""
        raise subprocess.CalledProcessError(1, command)

    def do(self, command):
        if "venv" in command:
            self.make(self.pythons[" ".join(command[:-3])])
        else:
            self.installs.append(command[command.index("install") + 1 :])
        if self.fails_at in command:
            if self.failure:
                raise self.failure
            return 1
        if "install" in command:
            state = self.state() | ({"torch": self.newest_torch} if "--no-deps" in command else {"rest": True})
            self.make(state.pop("python"), **state)
        return 0

    def install(self):
        _install.main([".venv", str(ROOT / "requirements.txt")])

    def refusal(self):
        with pytest.raises(SystemExit) as stop:
            self.install()
        return stop.value.code

    def indexes(self):
        return [word for install in self.installs for word in install if "://" in word]


@pytest.fixture
def computer(monkeypatch):
    return Computer(monkeypatch)


@pytest.mark.parametrize("system", ["linux", "win32"])
@pytest.mark.parametrize(
    ("cards", "build", "says"),
    [
        (None, "cpu", "0.2 GB"),
        ("580.65.06, 7.5\n", "cu130", "3 GB"),  # T4
        ("591.44, 12.0\r\n", "cu130", "3 GB"),  # RTX 5090
        ("580.65.06, 7.0\n", "cu126", "3 GB"),  # V100
        ("535.104.05, 9.0\n", "cu126", "3 GB"),  # H100, with an older driver
        ("575.51.03, 12.0\n", "cu128", "3 GB"),
        ("580.65.06, 8.6\n580.65.06, 6.1\n", "cu126", "3 GB"),  # one build serves both
        ("580.65.06, 3.5\n580.65.06, 8.6\n", "cu130", "3 GB"),
        ("520.61.05, 8.6\n", "cpu", "driver 520"),
        ("535.104.05, 3.7\n", "cpu", "capability 3.7"),
        ("580.65.06, [N/A]\n", "cpu", "GPU will not be used"),
        ("", "cpu", "GPU will not be used"),  # nvidia-smi fails
    ],
)
def test_the_build_suits_the_card_and_its_driver(system, cards, build, says, computer, capsys):
    computer.system, computer.cards = system, cards
    computer.install()
    assert computer.indexes() == [f"https://download.pytorch.org/whl/{build}"] and says in capsys.readouterr().err
    assert not any("-q" in install for install in computer.installs)  # it would hide the progress


@pytest.mark.parametrize("cards", [None, "580.65.06, 7.0\n"])
@pytest.mark.parametrize(
    "setting",
    [
        "global.index-url='https://x/'",
        "install.extra-index-url='file:///x'",
        ":env:.find-links='/x'",
        ":env:.no-index='1'",
    ],
)
def test_pips_own_sources_are_the_only_ones(setting, cards, computer, capsys):
    computer.settings, computer.cards = f"global.cert='/x'\n{setting}\n", cards
    computer.install()
    assert computer.installs and not computer.indexes() and ("cu126" in capsys.readouterr().err) == bool(cards)


def test_pips_other_settings_are_no_source(computer):
    computer.settings = "global.cert='/x'\n:env:.find-links=''\ndownload.index-url='https://x/'\n"
    computer.install()
    assert computer.indexes()


def test_an_older_mac_gets_the_newest_torch_that_it_can_and_keeps_it(computer):
    computer.system, computer.machine, computer.newest_torch = "darwin", "arm64", "2.11.0"
    computer.install()
    computer.install()
    first, second = computer.installs
    assert first == ["--no-deps", f"torch>=2.9,<={PIN}"]
    assert [word for word in second if "torch" in word] == ["torch==2.11.0"] and "sentencepiece==" in " ".join(second)


def test_an_intel_mac_is_sent_to_the_notebook(computer):
    computer.system = "darwin"
    assert re.search("Intel Macs.*docs/colab.ipynb", computer.refusal()) and not VENV.exists()


def test_an_old_python_is_named_and_its_environment_gives_way_to_a_newer_one(computer):
    computer.pythons = {sys.executable: (3, 9)}
    computer.make((3, 9))
    assert "3.10 to 3.14" in computer.refusal() and computer.state() == {"python": [3, 9]}
    computer.pythons |= {named("3.11"): (3, 11), named("3.13"): (3, 13)}
    computer.install()
    assert computer.state()["python"] == [3, 13] and Path(".venv-old-1/state").exists()


def test_a_python_that_is_too_new_is_the_last_resort(computer):
    computer.pythons, computer.fails_at = {sys.executable: (3, 15)}, "--no-deps"
    assert "3.15 is too new" in computer.refusal() and computer.installs[0][-1] == "torch>=2.9"
    computer.fails_at = None
    computer.install()
    assert [word for word in computer.installs[-1] if "==" in word] == [f"torch=={PIN}"]
    shutil.rmtree(VENV)
    computer.pythons[named("3.10")] = (3, 10)
    computer.install()
    assert computer.state()["python"] == [3, 10]


def test_a_users_own_torch_is_kept(computer):
    computer.make((3, 11), torch="2.10.0+rocm7.0")
    computer.install()
    assert [install[0] for install in computer.installs] == ["torch==2.10.0+rocm7.0"] and not computer.indexes()


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("before", "fails_at"),
    [(None, "venv"), (None, "--no-deps"), (None, f"torch=={PIN}"), ("2.5.1", f"torch=={PIN}"), (PIN, f"torch=={PIN}")],
)
def test_a_failed_install_leaves_all_as_it_was(before, fails_at, failure, computer):
    if before:
        computer.make((3, 11), torch=before)
    computer.fails_at, computer.failure = fails_at, failure
    assert computer.refusal()
    assert list(Path().glob(".venv*")) == [VENV] * bool(before)
    assert not before or computer.state() == {"python": [3, 11], "torch": before}


def test_python_3_6_can_read_the_installer():
    for name in ("__init__.py", "_install.py"):
        tree = ast.parse((ROOT / "support" / name).read_bytes(), feature_version=(3, 6))
        assert not [node for node in ast.walk(tree) if getattr(node, "module", "") == "__future__"]


def test_both_launchers_take_the_same_steps():
    sh, cmd = ((ROOT / name).read_text() for name in ("run.sh", "run.cmd"))
    steps = re.findall(r"^(?:\[ -t 0 \] && exec )?\$python (.*)", sh, re.MULTILINE)
    assert len(steps) > 3 and steps == re.findall("^%python% (?!-c)(.*)", cmd, re.MULTILINE)


def wheel(name, version, needs=""):
    with zipfile.ZipFile(f"wheels/{name}-{version}-py3-none-any.whl", "w") as archive:
        about = f"{name}-{version}.dist-info"
        archive.writestr(f"{name}.py", f"print({name!r}, {version!r})")
        archive.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{about}/RECORD", "")


@pytest.mark.slow
def test_the_real_pip_takes_the_newest_torch_up_to_the_pin_and_what_it_needs(monkeypatch, capfd):
    best = f"{PIN}+cpu"
    Path("wheels").mkdir()
    wheel("needed", "1.0")
    for version in ("2.9.0", best, "99.0"):
        wheel("torch", version, "Requires-Dist: needed\n")
    for name, value in {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": "wheels"}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    _install.main([".venv", f"torch=={PIN}"])
    assert "pip is set to use" in capfd.readouterr().err
    _install.main([".venv", f"torch=={PIN}"])
    assert capfd.readouterr() == ("", "")
    with pytest.raises(SystemExit, match="pip failed"):
        _install.main([".venv", f"torch=={PIN}", "absent"])
    printed = subprocess.check_output([INSIDE, "-c", "import torch, needed"], text=True)
    assert printed.split() == ["torch", best, "needed", "1.0"]
