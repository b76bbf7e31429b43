"""The verdict against Student's tables and a simulation, what is pinned, and whole comparisons of tiny models."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, chat, log, prose, python, refused, users_model, write_chats, write_pairs, write_reward

import train
from extras import compare
from support import UserError, files
from support.machine import Machine

RUN = [*TINY, "--text", "text.txt", "--steps", "30", "--out", "out"]
LIKE = train.derive(train.Settings(vocab=4096), 10**6, Machine("cpu")).to_dict()


@pytest.fixture(autouse=True)
def quick_runs(monkeypatch):
    monkeypatch.setattr(sys, "executable", python())
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):  # runs side by side set these, which must not outlast the test
        monkeypatch.setenv(name, "1")


def started(*flags):
    command = [python(), "-m", "extras.compare", *flags]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env)


def results():
    return json.loads(Path("out/results.json").read_bytes())


@pytest.mark.parametrize(
    ("risk", "degrees", "table"),
    [(0.05, 1, 12.706), (0.05, 2, 4.303), (0.01, 2, 9.925), (0.01, 1, 63.657), (0.05, 9, 2.262), (0.05, 100, 1.984)],
)
def test_t_is_that_of_the_tables(risk, degrees, table):
    assert compare.t_value(risk, degrees) == pytest.approx(table, abs=0.002)


@pytest.mark.parametrize(("seeds", "variants"), [(2, 1), (3, 4), (6, 2)])
@pytest.mark.parametrize(("margin", "least"), [(1e-9, 0.03), (0.001, 0)])
def test_at_most_one_table_in_twenty_has_a_false_verdict(seeds, variants, margin, least):
    """Nothing differs but luck, and all the variants of a table meet the same baseline."""
    scores = np.random.default_rng(0).normal(1.5, 0.003, (1000, 1 + variants, seeds))
    tables = (scores[:, 1:] - scores[:, :1]).tolist()
    wrong = [any(compare.judge(row, variants, margin)["verdict"] != "unclear" for row in table) for table in tables]
    assert least <= np.mean(wrong) <= 0.05 + 2 * (0.05 * 0.95 / len(tables)) ** 0.5


def test_verdicts_and_the_seeds_that_would_settle_one():
    def said(*differences):
        row = compare.judge(differences, 1, 0.001)
        return f"{row['verdict']} {row['why']}".strip()

    assert said(-0.010, -0.011, -0.012) == "better" and said(0.010, 0.011, 0.012) == "worse"
    assert said(0, 0, 0) == said(-0.0002, -0.0002, -0.0002) == "unclear too small to matter"
    assert said(-1.0).startswith("unclear one seed")
    assert said(0, 0.01, 0.02) == "unclear about 7 seeds would settle it"  # 2.447 / sqrt(7) < 1 < 2.571 / sqrt(6)


def test_one_pair_in_six_that_flips_by_luck_is_seldom_a_verdict():
    flips = np.random.default_rng(0).integers(2, size=(2, 1000, 2)) / 6
    verdicts = [compare.judge(row, 1, 0.05, sign=-1)["verdict"] for row in (flips[0] - flips[1]).tolist()]
    assert verdicts.count("unclear") >= 950
    assert compare.judge([1 / 6] * 7, 1, 0.05, sign=-1)["verdict"] == "better"


def derived(given, changes):
    flags = compare.pinned(given, changes, LIKE)
    assert len(compare.LENGTHS & flags.keys()) == 1
    settings = train.derive(train.Settings(**flags), 10**6, Machine("cpu")).to_dict()
    return {name for name in LIKE if settings[name] != LIKE[name]} - {"tokens"}


def test_a_variant_changes_only_what_it_names():
    for name, value in {"depth": 6, "width": 256, "batch": 64, "lr": 0.04, "context": 32}.items():
        assert derived({}, {name: value}) == derived({"epochs": 1.08}, {name: value}) == {name}
    assert derived({}, {"heads": 1}) == {"heads", "kv_heads"}


def test_another_method_gets_rates_of_its_own():
    assert derived({}, {"optimizer": "adamw"}) == {"optimizer", "lr", "weight_decay"}
    assert {"from_counts", "lr_embed"} <= derived({}, {"fast": True})
    assert compare.pinned({"lr": 0.5}, {"optimizer": "adamw"}, LIKE)["lr"] == 0.5


@pytest.mark.parametrize("given", [{}, {"steps": 9}, {"epochs": 2}, {"minutes": 1}])
@pytest.mark.parametrize("changes", [{"steps": 5}, {"tokens": 5}, {"minutes": 5}, {}])
def test_there_is_one_length(given, changes):
    kept = compare.LENGTHS & compare.pinned(given, changes, LIKE).keys()
    assert kept == (set(changes) or {"minutes" if "minutes" in given else "steps"})


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ([], "nothing to compare"),
        (["--try=--lr x"], "--lr"),
        (["--try=--limit 5"], "--val-text"),
        (["--try=--lr 0.1,x"], "--lr: must be a number .*, not x"),
        (["--try=--fast", "--seed", "1,2"], "--seed"),
        (["--try=--fast", "--limit", "5,6"], "--limit cannot vary"),
        (["--try=--fast", "--minutes", "1"], "only one"),
        (["--try=--fast", "--text", "."], "inside --text"),
        (["--against", "no-such-revision"], "a revision of a clone"),
    ],
)
def test_a_mistake_is_refused_before_any_run(flags, says):
    with pytest.raises(UserError, match=says):
        compare.main([*RUN, *flags])
    assert not list(Path().glob("out/*/log.jsonl")) and ("--against" in flags or not Path("out").exists())


@pytest.mark.parametrize(
    ("stage", "change"),
    [
        ("sft", "--val-frac 0.5"),
        ("sft", "--context 8"),
        ("dpo", "--pairs a"),
        ("rl", "--reward a"),
        ("rl", "--chats a"),
    ],
)
def test_what_decides_the_score_cannot_vary(stage, change):
    with pytest.raises(UserError, match=f"{change.split()[0]} cannot vary"):
        compare.main(["--stage", stage, "--base", "base.pt", f"--try={change}"])


def test_fine_tuning_runs_that_were_scored_on_other_replies_are_told_apart():
    def scored(nats, tokens, size):
        last = {"val": nats / tokens, "bpb": nats / np.log(2) / size}
        Path("log.jsonl").write_text(
            json.dumps({"args": {"base": ""}, "config": {}, "params": 1}) + "\n" + json.dumps(last)
        )
        return compare.read_result(Path(), Path())["scored"]

    assert scored(700, 300, 1000) == scored(523.1, 300, 1000) != scored(700, 299, 996)


def test_only_numbers_are_swept():
    changes = compare.read_changes("--lr=2e-2,0.01,0.02 --batch 4,4 --system 1,2", {}, compare.STAGES["sft"])
    assert changes == {"lr": (0.01, 0.02), "batch": 4, "system": "1,2"}


@pytest.fixture
def pretend(monkeypatch):
    """It takes a function from a run's flags to its score, in place of training, and returns every run's flags."""
    seen = []

    def pretend(score):
        def run(code, flags, data, out, stage, hear):
            seen.append(flags)
            if score(flags) is None:
                return {"error": "diverged"}
            numbers = dict.fromkeys(["params", "tokens", "seconds", "scored"], 1)
            return numbers | {stage.measure: score(flags), "settings": flags, "notes": []}

        compare.contents.cache_clear()
        monkeypatch.setattr(compare, "run", run)
        return seen

    monkeypatch.setattr(compare.plot, "main", len)
    return pretend


def test_a_sweep_is_judged_by_its_best_against_the_best_on_seeds_that_did_not_choose(pretend, capsys):
    def score(flags):
        ideal = 1 if flags.get("optimizer") == "adamw" else 20
        return abs(flags["lr"] - ideal) + flags["seed"] if flags["lr"] < 40 else None

    seen = pretend(score)
    compare.main([*RUN, "--lr", "10,20,40", "--try=--optimizer adamw --lr 2,4,8", "--try=--lr 50,60", "--try=--fast"])
    adamw, ruined, fast = results()
    assert (adamw["name"], adamw["against"]) == ("--optimizer adamw --lr 2.0", "baseline --lr 20.0")
    assert (adamw["scores"], adamw["baseline_scores"], adamw["verdict"]) == ([1, 2, 3], [0, 1, 2], "worse")
    assert (adamw["edge"], fast["edge"], fast["name"], ruined["verdict"]) == ("--lr", "", "--fast --lr 20.0", "failed")
    assert {flags["lr"] for flags in seen if flags["seed"] < 3} == {2, 20}
    assert "edge" in capsys.readouterr().out.splitlines()[-5]


@pytest.mark.parametrize(
    ("stage", "chosen", "verdict"), [("sft", 2, "worse"), ("dpo", 3, "better"), ("rl", 3, "better")]
)
def test_each_stage_knows_which_way_is_better(stage, chosen, verdict, pretend):
    pretend(lambda flags: flags["lr"] * (100 + flags["seed"]))
    compare.main(["--stage", stage, "--base", "base.pt", "--lr", "1", "--try=--lr 2,3", "--out", "out"])
    assert (results()[0]["differs"], results()[0]["verdict"]) == ({"lr": chosen}, verdict)


@pytest.mark.parametrize(
    ("flags", "places"),
    [
        ("--device cuda", {"cuda:0", "cuda:1"}),
        ("--device cuda --jobs 1", {"cuda"}),
        ("--device cuda --minutes 1", {"cuda"}),
        ("--device cuda:1", {"cuda:1"}),
    ],
)
def test_runs_side_by_side_have_a_gpu_each(flags, places, pretend, monkeypatch):
    """Each run of a sweep waits until every place is in use."""
    together, used = threading.Barrier(len(places), timeout=20), []

    def score(flags):
        if "lr" in flags and flags["seed"]:
            used.append(flags["device"])
            together.wait()
        return 1

    pretend(score)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    compare.main([*flags.split(), "--seeds", "1", "--try=--lr 1,2", "--out", "out"])
    assert set(used) == places


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "dpo", "rl"])
def test_a_later_stage_is_judged_by_what_its_log_says(stage, trained, capsys):
    chats = write_chats("c.jsonl", [chat(prose(1, i), "o") for i in range(30)])
    own = {
        "sft": ["--chats", chats, "--try=--join"],
        "dpo": ["--pairs", write_pairs(), "--try=--beta 5"],
        "rl": ["--chats", chats, "--reward", write_reward(), "--max-tokens", "4", "--try=--group 2"],
    }
    flags = f"--stage {stage} --base {trained}/runs/chat/ckpt_final.pt --steps 2 --replay 0 --device cpu --out out"
    flags = [*flags.split(), "--seeds", "1", *own[stage]]
    if stage != "rl":  # which holds its prompts out as DPO does
        assert "no score" in refused(compare.main, [*flags, "--val-frac", "0"], capsys)
    compare.main([*flags, "--val-frac", "0.2"])
    [row], measure = results(), compare.STAGES[stage].measure
    assert row["verdict"] == "unclear" and row["scores"] == [log(row["runs"][0], measure)[-1][measure]]
    assert not Path("data").exists()


@pytest.mark.slow
def test_ready_tokens_need_no_text_and_are_never_altered(server):
    def held():
        return {
            path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path("data").rglob("*") if path.is_file()
        }

    Path("val.txt").write_text(prose(60, seed=1), encoding="utf-8")
    train.main(["--prepare", "--text", "text.txt", f"{server.url}/more.txt", "--val-text", "val.txt"])
    before = held()
    flags = [*TINY, "--steps", "2", "--seeds", "1", "--out", "out"]
    Path("text.txt").rename("gone.txt")
    compare.main([*flags, "--try=--lr 0.03"])
    assert results()[0]["verdict"] == "unclear"
    Path("gone.txt").rename("text.txt")
    compare.main([*flags, "--try=--tokenizer char"])
    assert results()[0]["verdict"] == "unclear" and held() == before and len(server.requests) == 1
    assert len({path.read_bytes() for path in Path("out").glob("data-*/train.bin")}) == 2


@pytest.mark.slow
def test_a_run_that_only_tokenizes_is_no_baseline(capsys):
    assert "before it had a score" in refused(compare.main, [*RUN, "--prepare", "--try=--fast"], capsys)


@pytest.mark.slow
def test_flags_are_judged_and_ctrl_c_loses_no_run():
    flags = [*RUN, "--seeds", "2", "--try=--grad-clip 1", "--try=--lr 1e-6 --lr-embed 0", "--try=--lr 1e30"]
    with started(*flags) as one:
        list(itertools.takewhile(lambda line: not line.startswith("baseline, seed 0"), one.stderr))
        one.send_signal(signal.SIGINT)
    assert one.returncode == 130
    [first] = Path("out").glob("*/scores.json")
    written = first.stat().st_mtime_ns
    compare.main([*flags, "--jobs", "2"])
    assert [row["verdict"] for row in results()] == ["unclear", "worse", "failed"]
    assert results()[0]["difference"] == 0 and "lower --lr" in results()[2]["why"]
    assert first.stat().st_mtime_ns == written and len(list(Path("out").glob("data-*"))) == 1


def test_ctrl_c_just_as_a_run_starts_ends_that_run(monkeypatch):
    children, start = [], subprocess.Popen

    def start_and_interrupt(_, **options):
        children.append(start([sys.executable, "-c", "import time; time.sleep(20)"], **options))
        signal.raise_signal(signal.SIGINT)
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", start_and_interrupt)
    with pytest.raises(SystemExit, match="130"):
        compare.side_by_side(compare.run, [(Path(), {}, Path("data"), Path("out"))] * 50)
    assert len(children) < 50 and all(child.wait(5) != 0 for child in children)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="a program cannot catch this signal there")
def test_sigterm_ends_every_run_too():
    with started(*RUN, "--steps", "100000", "--lr", "0.01,0.02", "--jobs", "2", "--try=--fast") as one:
        while len(list(Path("out").glob("*/ckpt_*.pt"))) < 2:
            assert one.poll() is None
            time.sleep(0.02)
        one.terminate()
    for folder in Path("out").glob("baseline-*"):
        for _ in range(100):  # a run holds its folder's lock for as long as it lives
            with contextlib.suppress(BlockingIOError), files.lock(folder, wait=False):
                break
            time.sleep(0.05)
        else:
            pytest.fail("train.py runs on")
    assert one.returncode == 128 + signal.SIGTERM and not list(Path("out").glob("*/ckpt_final.pt"))


@pytest.mark.slow
def test_a_text_that_gets_no_score_is_refused_before_any_step_until_it_changes(capsys):
    Path("text.txt").write_text("The owl sat on the hill and then it flew over the moon.\n" * 900)
    flags = [*RUN, "--seeds", "1", "--try=--lr 0.03"]
    assert "--val-text" in refused(compare.main, flags, capsys)
    assert not any('"loss"' in path.read_text() for path in Path("out").glob("*/log.jsonl"))
    Path("text.txt").write_text(prose(800), encoding="utf-8")
    compare.contents.cache_clear()
    compare.main(flags)
    assert results()[0]["verdict"] == "unclear"


@pytest.mark.slow
def test_the_table_shows_the_tokens_and_a_tokenizer_that_loses_text_gets_no_verdict(capsys):
    Path("text.txt").write_text(prose(800).title(), encoding="utf-8")
    Path("val.txt").write_text(prose(60, seed=1).title(), encoding="utf-8")
    Path("lower.model").write_bytes(users_model(normalization_rule_name="nfkc_cf"))
    tries = ["--try=--batch 8", "--try=--tokenizer char", "--try=--tokenizer lower.model --allow-skips"]
    for _ in ("trained", "reused"):
        compare.main([*RUN, "--val-text", "val.txt", "--seeds", "2", *tries])
        table, said = capsys.readouterr()
        assert "this tokenizer" in said and len(set(said.splitlines())) == len(said.splitlines())
        assert "tokens/s" not in said and "step 0" not in said
    more, characters, lower = results()
    assert more["why"].startswith("on 2 times the tokens") and "tokens" not in characters["why"]
    assert "difference" in characters and "difference" not in lower and lower["verdict"] == "none"
    baseline, doubled = table.splitlines()[1:3]
    assert f" {30 * 4 * 32:,} " in baseline and f" {30 * 8 * 32:,} " in doubled and "2 times the tokens" in doubled


@pytest.fixture
def edit(monkeypatch):
    """A function that makes one edit to a clone, which is then the working tree."""
    clone = compare.copy_code(None, Path("clone")).absolute()
    git = ["git", "-C", clone, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    monkeypatch.setattr(compare, "ROOT", clone)
    edited = []

    def edit(name, before, lines):
        source = (clone / name).read_text(encoding="utf-8")
        assert before in source
        (clone / name).write_text(source.replace(before, lines + before), encoding="utf-8")
        edited.append(f" M {name}\n")

    yield edit
    assert [subprocess.check_output([*git, "status", "--short", "--ignored"], text=True)] == edited


@pytest.mark.slow
def test_an_edit_is_judged_against_the_commit_and_a_flag_against_the_edit(edit):
    edit("train.py", "\nif __name__ ==", "\nlr_factor = lambda *_, **__: 1e-4\n")
    compare.main([*RUN, "--seeds", "2", "--against", "HEAD", "--try=--keep 2"])
    tree, flag = results()
    assert (tree["against"], tree["verdict"]) == ("HEAD", "worse")
    assert (flag["against"], flag["difference"]) == ("working tree", 0)
    assert len(list(Path("out").glob("data-*"))) == 1


@pytest.mark.slow
def test_an_edit_that_lower_cases_the_text_gets_no_verdict(edit):
    Path("text.txt").write_text(prose(800).title(), encoding="utf-8")
    train.main(["--prepare", "--text", "text.txt"])  # these tokens must not hide the edit
    lower = """
plain_encode = Tokenizer.encode
Tokenizer.encode = lambda self, text, *more, **options: plain_encode(self, text.lower(), *more, **options)
"""
    edit("tokenizer.py", "\nif __name__ ==", lower)
    compare.main([*TINY, "--steps", "2", "--out", "out", "--seeds", "1", "--against", "HEAD"])
    [tree] = results()
    assert tree["verdict"] == "none" and "other bytes" in tree["why"] and "difference" not in tree


@pytest.mark.slow
def test_under_minutes_one_pilot_run_chooses_the_shape_for_all():
    compare.main([*TINY, "--text", "text.txt", "--out", "out", "--minutes", "0.01", "--seeds", "1", "--try=--lr 0.03"])
    assert len(list(Path("out").glob(f"*-seed{compare.TRIAL}-*"))) == 1 and results()[0]["differs"]["lr"] == 0.03


def test_a_run_is_reused_only_with_the_same_code_flags_and_text(pretend, monkeypatch):
    def times_run(code="a", lr=1):
        Path("out", code).mkdir(parents=True, exist_ok=True)
        Path("out", code, "tokenizer.py").touch()
        monkeypatch.setattr(compare, "copy_code", lambda *_: Path("out", code))
        seen = pretend(lambda flags: 1)
        compare.main([*RUN, "--seeds", "1", f"--try=--lr {lr}"])
        return len(seen)

    assert [times_run(), times_run(), times_run("b"), times_run(lr=2)] == [2, 2, 4, 5]
    Path("text.txt").write_text(prose(800, seed=1), encoding="utf-8")
    assert times_run() == 7


def test_a_baseline_that_fails_on_a_later_seed_is_named_as_the_cause(pretend):
    pretend(lambda flags: 1 if "lr" in flags or flags["seed"] < 2 else None)
    compare.main([*RUN, "--try=--lr 0.01"])
    [row] = results()
    assert (row["verdict"], row["why"]) == ("failed", "its runs finished, but not those of baseline")
