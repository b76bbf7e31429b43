import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sft
import train
from model import GPT, Config
from support import machine
from tokenizer import Tokenizer

ROOT = Path(__file__).parent.parent
TINY = ["--depth", "1", "--width", "32", "--heads", "2", "--context", "32", "--batch", "4", "--device", "cpu"]
WORDS = "the a cat dog owl bird sat ran flew on over under mat hill moon café 고양이 語 and then quietly".split()


def pytest_configure():
    """Under nohup, or in a script's background, these arrive ignored. The tests send them, also to their children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


def prose(sentences, seed=0):
    rng = random.Random(seed)
    ends = [". ", ". ", ".\n", ".\n\n"]
    return "".join(" ".join(rng.choices(WORDS, k=rng.randint(3, 9))) + rng.choice(ends) for _ in range(sentences))


def many_ids():
    """A text with enough different tokens for sampled softmax, at --vocab 2400."""
    words = random.Random(0).choices([chr(0x4E00 + i) for i in range(1500)], k=9000)
    Path("text.txt").write_text(" ".join(words), encoding="utf-8")


def calls(monkeypatch, owner, name):
    """The arguments of each call of a function, from now on."""
    function, seen = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args, **more: seen.append(args) or function(*args, **more))
    return seen


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def write_chats(path, chats):
    Path(path).write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats), encoding="utf-8")
    return str(path)


def random_model(seed=0, **config):
    """A model with no weight left at its initial zero or one, so that every path matters."""
    torch.manual_seed(seed)
    model = GPT(Config(**{"vocab": 50, "context": 80, "depth": 2, "width": 32, "heads": 4} | config))
    for p in model.parameters():
        torch.nn.init.normal_(p, mean=p.ndim == 1, std=0.2)
    return model


def log(out="runs/base", key="loss"):
    lines = [json.loads(line) for line in Path(out, "log.jsonl").read_text(encoding="utf-8").splitlines()]
    return [line for line in lines if key in line]


def weights(out="runs/base"):
    return torch.load(Path(out, "ckpt_final.pt"))["model"]


def same_bits(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def script(name, *args, **options):
    """Run a script in a process of its own: on the CPU, unless `args` name a device."""
    device = ["--device", "cpu"] if name in ("train.py", "sft.py", "sample.py") else []
    command = [sys.executable, str(ROOT / name), *device, *map(str, args)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, check=False, **options)


def pretrain(*flags, text="text.txt"):
    train.main([*TINY, *(["--text", text] if text else []), *map(str, flags)])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ValueError as error:
        if item.get_closest_marker("real") and "cannot be downloaded" in str(error):
            pytest.skip(str(error))
        raise


def pytest_terminal_summary(terminalreporter):
    """A check against the real thing that could not run must not pass for one that did."""
    for report in terminalreporter.stats.get("skipped", []):
        if "real" in report.keywords:
            terminalreporter.write_sep("!", f"NOT TESTED: {report.nodeid}", red=True, bold=True)
            terminalreporter.write_line(report.longrepr[2])


@pytest.fixture(scope="session", autouse=True)
def cpu_by_default():
    """A test that names no device gets the CPU, so that a Mac or a box of GPUs runs the same tests as any laptop."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "get_device", lambda: "cpu")
        yield


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Every test runs in an empty folder, with a small text in it."""
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(prose(800), encoding="utf-8")
    return tmp_path


@pytest.fixture(scope="session")
def tok():
    return Tokenizer.train([prose(800), "def f(x):\n    return x\n" * 20], 400)


TAUGHT = [
    chat("the cat", "sat on the mat", "and then", "ran over the hill"),
    chat("the owl", "flew under the moon", "and then", "sat quietly"),
    chat("a dog", "ran and ran", "고양이", "café 語"),
    chat("a bird", "flew", "the moon", "over the owl"),
]


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with data/, runs/base, and a runs/chat that knows TAUGHT by heart."""
    home = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        Path("text.txt").write_text(prose(800), encoding="utf-8")
        pretrain("--steps", 40, "--depth", 2, "--width", 64, "--context", 64)
        sft.main(["--base", "runs/base/ckpt_final.pt", "--chats", write_chats("chats.jsonl", TAUGHT)])
    return home
