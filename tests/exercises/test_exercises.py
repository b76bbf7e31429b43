"""Each exercise fails as it is handed out, passes with its solution, and gives the right hint for a common mistake."""

import re
import shutil
import subprocess

import pytest
import torch.nn.functional as F
from helpers import ROOT, TINY, log, python

from exercises import check
from exercises.checks import write_it

NAMES = check.NAMES
IN_BUILD = ["attention", "loss", "top_p"]
SOLVED = [name for name in NAMES if name not in [*IN_BUILD, "calculator", "idea"]]


def test_the_readme_the_checks_and_the_solutions_agree():
    page = (ROOT / "exercises/README.md").read_text(encoding="utf-8")
    sections = re.split(r"^### (\d+)\. ", page, flags=re.MULTILINE)[1:]
    numbers = [str(number) for number, name in enumerate(NAMES, 1) if name not in IN_BUILD]
    assert sections[::2] == numbers
    for number, text in zip(numbers, sections[1::2], strict=True):
        assert ("extras/tools.py" if number == "15" else f"-m exercises.check {number}`") in text
    assert sorted(path.stem for path in (ROOT / "exercises/solutions").glob("*.patch")) == sorted(SOLVED)
    for link in re.findall(r"\]\((?!http|#)([^)#]*)", page):
        assert (ROOT / "exercises" / link).exists(), link


def centred(rewards):
    return rewards - rewards.mean(1, keepdim=True)


MISTAKES = [
    ("bits_per_byte", lambda loss, tokens, text: None, "Yours gives:\nNone"),
    ("bits_per_byte", lambda loss, tokens, text: loss * tokens / 0.693147 / len(text), "per character"),
    ("bpe_merge", lambda ids: (tuple(ids[:2]), 1), "Return the pair itself"),
    ("dpo_loss", lambda a, b, c, d, beta: F.softplus(beta * (b - a)).mean(), "equals the reference model"),
    ("dpo_loss", lambda a, b, c, d, beta: F.softplus(beta * (a - c - b + d)).mean(), "wrong way round"),
    ("dpo_loss", lambda a, b, c, d, beta: -(beta * (a - c - b + d)).sigmoid().log().mean(), "so use logsigmoid"),
    ("advantages", centred, "Divide by the standard deviation"),
    ("advantages", lambda rewards: centred(rewards) / rewards.std(1, keepdim=True, correction=0), "tiny number"),
]


@pytest.mark.parametrize(("name", "attempt", "hint"), MISTAKES, ids=[f"{m[0]}-{m[2]}" for m in MISTAKES])
def test_a_common_mistake_gets_its_hint(name, attempt, hint, monkeypatch):
    function = {"bpe_merge": "commonest_pair"}.get(name, name)
    attempt.__doc__ = getattr(write_it.yours(name), function).__doc__
    monkeypatch.setattr(write_it.yours(name), function, attempt)
    mark, message = check.verdict(name)
    assert mark == "not yet" and hint in message, message


def test_a_learners_own_error_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(
        write_it.yours("advantages").advantages, "__code__", (lambda rewards: rewards @ rewards).__code__
    )
    with pytest.raises(RuntimeError):
        check.main(["advantages"])


@pytest.mark.parametrize("number", ["2", "3", "5", "15"])
def test_the_number_of_an_exercise_that_is_elsewhere_points_there(number, capsys):
    with pytest.raises(SystemExit):
        check.main([number])
    place = "extras/tools.py" if number == "15" else "python -m exercises.build my_gpt"
    assert place in capsys.readouterr().out


def test_any_verdict_on_an_idea_passes_but_a_failed_run_does_not(folder):
    (folder / "runs/idea").mkdir(parents=True)
    for verdict, passes in [("worse", True), ("failed", False)]:
        (folder / "runs/idea/results.json").write_text(f'[{{"verdict": "{verdict}"}}]')
        assert (check.verdict("idea")[0] == "right") == passes


@pytest.fixture
def copy(folder):
    """The source, as a repository of its own: inside another, git would look for the patched files from that root."""
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    for name in ("support", "extras", "exercises"):
        shutil.copytree(ROOT / name, folder / name)
    subprocess.run(["git", "init", "-q"], check=True)


def run_check(*name):
    command = [python(), "-m", "exercises.check", *name]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


@pytest.mark.slow
def test_no_exercise_is_done_without_its_solution(copy):
    assert re.findall(r"\d+\. (\w+) +not yet\n", run_check().stdout) == [*SOLVED, "idea"]
    done = run_check("1")
    assert done.returncode == 1 and done.stdout.startswith("Not yet. Write your code in exercises/bpe_merge.py")


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVED)
def test_the_solution_passes(name, copy, folder):
    applied = subprocess.run(["git", "apply", f"exercises/solutions/{name}.patch"], check=False)
    assert applied.returncode == 0, "the code has moved on: commit, and run exercises/solutions/refresh.sh"
    done = run_check(name)
    assert done.returncode == 0 and done.stdout.startswith("Right. "), done.stdout + done.stderr
    assert not (folder / "runs").exists() and not (folder / "data").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flag"), [("experts", "--experts=4"), ("distillation", "--teacher=teacher/ckpt_final.pt")]
)
def test_a_fork_trains(name, flag, copy):
    subprocess.run(["git", "apply", f"exercises/solutions/{name}.patch"], check=True)
    flags = [*TINY, "--text=text.txt", "--steps=60"]
    code = f"import train; train.main({[*flags, '--out=teacher']}); train.main({[*flags, flag]})"
    subprocess.run([python(), "-c", code], check=True)
    first, *_, last = log(key="val")
    assert last["val"] < 0.8 * first["val"]
