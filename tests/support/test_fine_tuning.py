"""One contract for every stage: resuming to the bit, an honest score, nothing private saved, and no ruined model."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    TAUGHT,
    TINY,
    assert_same_run,
    calls,
    chat,
    curve,
    finish,
    interrupted,
    log,
    many_ids,
    prose,
    put,
    same_bits,
    torchrun,
    weights,
    write_chats,
    write_pairs,
    write_reward,
)

import sft
import train
from extras import dpo, lora, post_training, rl
from support import UserError, checkpoint

STAGES = {"sft": sft, "lora": lora, "dpo": dpo, "rl": rl}
MODULES = STAGES | {"train": train}
RUNS = ["train", "train --fast --vocab 2400", "sft --replay 0", "sft --replay 1"]
RUNS += ["lora --rank 2 --alpha 2 --replay 0"]  # with the usual --alpha, a rounding error grows tenfold in each step
RUNS += ["dpo", "dpo --rank 2 --replay 1", "rl --kl 0.1", "rl --kl 0.1 --rank 2"]


def flags(stage, trained, data):
    shutil.copy(trained / "runs/chat/ckpt_final.pt", "base.pt")
    shutil.copy(trained / "runs/chat/taught.json", ".")
    more = ["--reward", write_reward("return reply.count('o')"), "--group", "4", "--max-tokens", "8"] * (stage == "rl")
    return ["--base", "base.pt", "--pairs" if stage == "dpo" else "--chats", str(data), "--out", "run", *more]


def data_for(stage, count=30, path="c.jsonl"):
    """Rows with unequal numbers of targets."""
    chats = [chat(prose(1, i), TAUGHT[i % 4][1]["content"]) for i in range(count)]
    return write_pairs(count, path) if stage == "dpo" else write_chats(path, chats)


def a_run(name, trained):
    """The stage's module, and the flags of a short run."""
    stage, *more = name.split()
    if "--fast" in more:
        many_ids()
    if stage == "train":
        given = [*TINY, "--text", "text.txt", "--out", "run"]
    else:
        given = [*flags(stage, trained, data_for(stage)), "--val-frac", "0.2"]
    return MODULES[stage], [*given, *more, *"--steps 4 --batch 5 --device cpu --dtype float32".split()]


# ---- Resuming, micro-batches and processes change nothing


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_ends_on_the_same_bits(name, trained, monkeypatch, capsys):
    module, given = a_run(name, trained)
    given += ["--dropout", "0.1"]
    module.main([*given, "--out", "whole"])
    interrupted(monkeypatch, 1, lambda: module.main(given))
    script = f"-m {module.__name__}" if "." in module.__name__ else f"{module.__name__}.py"
    assert f"python {script} --resume --out run" in capsys.readouterr().err
    module.main(["--resume", "--out", "run"])
    assert same_bits(weights("whole"), weights("run")) and curve("whole") == curve("run")


@pytest.mark.parametrize("name", RUNS)
def test_micro_batches_change_nothing(name, trained):
    module, given = a_run(name, trained)
    module.main([*given, "--micro-batch", "5", "--out", "whole"])
    module.main([*given, "--micro-batch", "2"])
    assert_same_numbers("run", "whole")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "processes"), [*((name, 2) for name in RUNS[1:]), ("sft --replay 0", 3)])
def test_several_processes_go_on_from_one(name, processes, trained, monkeypatch):
    module, given = a_run(name, trained)
    module.main([*given, "--out", "alone"])
    interrupted(monkeypatch, 0, lambda: module.main(given))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    finish(torchrun(processes, module.__file__, "--resume", "--out", "run", "--micro-batch", 1))
    assert_same_numbers("run", "alone")
    assert weights("run").keys() == weights("alone").keys()


def assert_same_numbers(a, b):
    """All that is logged, the norm of the gradient and each stage's own numbers too."""
    assert_same_run(a, b)
    for ours, theirs in zip(curve(a), curve(b), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("name", RUNS[2:])
def test_a_resumed_run_needs_the_files_that_it_began_with_wherever_they_now_are(name, trained, monkeypatch):
    stage, (module, given) = name.split()[0], a_run(name, trained)
    data_flag, resume = "--pairs" if stage == "dpo" else "--chats", ["--resume", "--out", "run"]
    interrupted(monkeypatch, 2, lambda: module.main(given))
    with pytest.raises(UserError, match="not from a run of"):
        train.main(resume)
    with pytest.raises(UserError, match=r"other\.jsonl has changed"):
        module.main([*resume, data_flag, data_for(stage, 29, "other.jsonl")])
    if stage == "rl":
        write_reward("return 1")
        with pytest.raises(UserError, match=r"reward\.py has changed"):
            module.main(resume)
        write_reward("return reply.count('o')")
    Path("base.pt").rename("kept.pt")
    if stage != "sft":  # the others read it again, for its frozen weights or as their reference
        with pytest.raises(UserError, match=r"base\.pt is gone"):
            module.main(resume)
        shutil.copy("run/ckpt_000003.pt", "base.pt")
        with pytest.raises(UserError, match=r"base\.pt has changed"):
            module.main(resume)
        Path("base.pt").unlink()
        resume += ["--base", "kept.pt"]
    module.main([*resume, data_flag, str(Path("c.jsonl").rename("moved.jsonl"))])
    assert len(log("run")) == 4


def test_a_resumed_run_may_name_its_columns_if_they_give_the_same_chats(trained, monkeypatch):
    """An earlier release read a table with a label without them."""
    given = flags("sft", trained, put("c.csv", "question,answer\nthe cat,sat\nthe owl,flew\n"))
    interrupted(monkeypatch, 0, lambda: sft.main([*given, "--steps", "2", "--replay", "0"]))
    put("c.csv", "question,answer,label\nthe cat,sat,calm\nthe owl,flew,glad\n")
    with pytest.raises(UserError, match="--columns question answer"):
        sft.main(["--resume", "--out", "run"])
    with pytest.raises(UserError, match="now reads otherwise"):
        sft.main(["--resume", "--out", "run", "--columns", "question", "label"])
    sft.main(["--resume", "--out", "run", "--columns", "question", "answer"])
    assert len(log("run")) == 2


# ---- What is scored was not trained on


def write_splits(stage, **splits):
    """A folder whose files have these numbers for questions."""
    Path("set").mkdir()
    reply = {"chosen": "owl", "rejected": "dog"} if stage == "dpo" else {"completion": "owl"}
    for name, numbers in splits.items():
        rows = [json.dumps({"prompt": str(i), **reply}) for i in numbers]
        Path(f"set/{name}.jsonl").write_text("\n".join(rows), encoding="utf-8")
    return "set"


def trained_and_scored(stage, monkeypatch, flags):
    """The text of the rows that reach the loop, with [ before each run of learned tokens where there is a mask."""
    seen = calls(monkeypatch, post_training if stage in ("dpo", "rl") else sft, "fit")
    STAGES[stage].main([*flags, "--steps", "1", "--batch", "2", "--replay", "0"])
    ((_, rows, val, _, _, saver, *_),) = seen
    texts = []
    for some in (rows, val):
        batch, text = some.take(np.arange(some.size)), ""
        mask = batch.get("reply_mask", batch["loss_mask"]).flatten().tolist()
        for token, was_learned, is_learned in zip(batch["y"].flatten().tolist(), [0, *mask], mask, strict=False):
            text += "[" * (is_learned > was_learned) + saver.tok.decode([token])
        texts.append(text)
    return texts


def questions(*given):
    return [sorted({*map(int, re.findall(r"<\|user\|>(\d+)", text))}) for text in trained_and_scored(*given)]


@pytest.mark.parametrize("stage", ["sft", "dpo", "rl"])
def test_a_folders_splits_are_respected_and_a_copy_is_only_trained_on(stage, trained, monkeypatch, capsys):
    data = write_splits(stage, train=[1, 2, 3, 4], validation=[4, 5], test=[6, 7])
    assert questions(stage, monkeypatch, flags(stage, trained, data)) == [[1, 2, 3, 4], [5]]
    assert re.search("1 of the 2 .* are also trained on", capsys.readouterr().err)


@pytest.mark.parametrize(("name", "wanted"), [("test", [[1, 2], [3]]), ("other", [[1, 2, 3], []])])
def test_val_chats_inside_the_folder_are_never_on_both_sides(name, wanted, trained, monkeypatch):
    given = flags("sft", trained, write_splits("sft", train=[1, 2], **{name: [3]}))
    assert questions("sft", monkeypatch, [*given, "--val-chats", f"set/{name}.jsonl"]) == wanted


@pytest.mark.parametrize("stage", STAGES)
def test_a_copy_of_the_training_file_gives_no_score(stage, trained, capsys):
    data = write_splits(stage, train=[1, 2], validation=[2, 1])
    more = ["--val-chats", "set/validation.jsonl"] if stage in ("sft", "lora") else []
    STAGES[stage].main([*flags(stage, trained, data), *more, "--steps", "1"])
    assert "this run gets no score" in capsys.readouterr().err and not log("run", "val")


def shared_opening():
    """Chats of several turns, which begin alike but for case and the last stop."""
    return [chat(["Hi", "hi"][i % 2], ["a cat.", "A cat"][i % 2], f"owl {i}", f"dog {i}") for i in range(40)]


def unrolled():
    """Each conversation is stored once for each of its turns."""
    whole = [chat(*(f"{word} {i}" for word in "a cat the owl on dog".split())) for i in range(14)]
    return [turns[:end] for turns in whole for end in (2, 4, 6)]


@pytest.mark.parametrize("make", [shared_opening, unrolled])
def test_no_scored_reply_is_trained_on_and_no_chat_is_dropped_for_it(make, trained, monkeypatch, capsys):
    given = [*flags("sft", trained, write_chats("c.jsonl", make())), "--val-frac", "0.3"]
    texts = trained_and_scored("sft", monkeypatch, given)
    learned, scored = ({reply.lower().strip(".") for reply in re.findall(r"\[(.*?)<", text)} for text in texts)
    every = {turn["content"].lower().strip(".") for turns in make() for turn in turns[1::2]}
    assert scored and not scored & learned and scored | learned == every
    assert "to validate on are also trained on, so they are not scored" in capsys.readouterr().err


# ---- Nothing private is saved, and no ruined model


def saved_text(*folders):
    """The bytes of each file. A checkpoint is an archive that compresses nothing."""
    return {path.name: path.read_bytes() for folder in folders for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.parametrize("stage", ["train", "sft"])
def test_a_urls_token_is_in_no_file_and_no_message_and_the_run_resumes(stage, trained, server, monkeypatch, capsys):
    url = f"{server.url}/{'a.txt' if stage == 'train' else 'c.csv'}?token=abc123"
    given = [*TINY, "--text", url, "--out", "run"] if stage == "train" else flags(stage, trained, url)
    main = MODULES[stage].main
    interrupted(monkeypatch, 1, lambda: main([*given, "--steps", "4", "--keep", "1"]))
    main(["--resume", "--out", "run"])
    saved = saved_text("run", "data")
    assert len(log("run")) == 4 and "ckpt_000002.pt" in saved and "abc123" not in str(capsys.readouterr())
    assert not [name for name, content in saved.items() if b"abc123" in content]


@pytest.mark.parametrize("stage", ["train", *STAGES])
def test_no_path_of_the_users_is_in_what_they_share_and_the_run_resumes(stage, trained, folder, monkeypatch):
    (home := folder / "home/wren").mkdir(parents=True)
    Path("text.txt").rename(home / "text.txt")
    (home / "project").mkdir()
    monkeypatch.chdir(home / "project")
    if stage == "train":
        given = [*TINY, "--text", str(home / "text.txt"), "--data", str(home / "data")]
    else:
        data = write_pairs(9, home / "p.jsonl") if stage == "dpo" else write_chats(home / "c.jsonl", TAUGHT)
        given = [*flags(stage, trained, data), "--batch", "2"]
    if stage == "sft":  # a best checkpoint stays only if it is clearly better than the last
        val = write_chats(home / "v.jsonl", [chat("cat", "sat on the mat")])
        given += ["--base", str(trained / "runs/base/ckpt_final.pt"), "--val-chats", val, "--eval-every", "1"]
    main = MODULES[stage].main
    interrupted(monkeypatch, 1, lambda: main([*given, "--steps", "3", "--out", str(home / "run")]))
    saved = saved_text(home / "run")
    main(["--resume", "--out", str(home / "run")])
    saved = {name: content for name, content in (saved | saved_text(home / "run")).items() if "ckpt_0" not in name}
    assert {"ckpt_final.pt", "log.jsonl", "ckpt_best_val.pt" if stage == "sft" else "log.jsonl"} <= saved.keys()
    assert not [name for name, content in saved.items() if b"wren" in content]


@pytest.mark.parametrize("held_out", ["0", "0.2"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_run_that_ruins_the_model_fails_and_writes_no_final_checkpoint(stage, held_out, trained):
    given = [*flags(stage, trained, data_for(stage)), "--val-frac", held_out, "--steps", "10", "--batch", "4"]
    with pytest.raises(UserError, match="(?s)diverged.*lower --lr"):
        STAGES[stage].main([*given, "--optimizer", "adamw", "--lr", "0.3"])
    assert not Path("run/ckpt_final.pt").exists()


def test_a_run_that_only_overfits_is_saved(trained, capsys):
    val = write_chats("v.jsonl", [chat("the hill", prose(2))])
    given = [*flags("sft", trained, trained / "chats.jsonl"), "--base", str(trained / "runs/base/ckpt_final.pt")]
    sft.main([*given, "--val-chats", val, "--steps", "40"])
    first, *_, last = log("run", "val")
    assert last["val"] > 1.25 * first["val"] + 1 and "overfitting" in capsys.readouterr().err
    assert checkpoint.read("run/ckpt_final.pt")["step"] == 40
