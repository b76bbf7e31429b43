"""A data folder that is shared, moved, edited, or made from very many files."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import prose
from test_corpus import prepare, put

import train
from support import UserError, corpus
from support.corpus import sources, tokenizing
from support.files import locking


def restore(made, about=None, text=None):
    return corpus.restore(train.Settings(text=text), about or made.about, made.tokenizer)


def test_the_lock_admits_one():
    with locking.lock(Path("d"), wait=False), pytest.raises(BlockingIOError), locking.lock(Path("d"), wait=False):
        pass
    with locking.lock(Path("d"), wait=False):
        pass


@pytest.mark.parametrize(("second", "builds"), [("text.txt", 1), ("other.txt", 2)])
def test_of_two_runs_one_builds_and_the_other_waits(second, builds, monkeypatch):
    put("other.txt", prose(800).upper())
    put("data/.train.bin.0123.flatgpt-partial", "from a run that was killed")
    building, waiting, surveys, survey = threading.Event(), threading.Event(), [], tokenizing.first_pass

    def slow_survey(*args, **options):
        surveys.append(building.set())
        assert waiting.wait(10)
        return survey(*args, **options)

    monkeypatch.setattr(tokenizing, "first_pass", slow_survey)
    monkeypatch.setattr(locking, "note", lambda _: waiting.set())
    with ThreadPoolExecutor() as pool:
        first = pool.submit(prepare, "--text", "text.txt")
        assert building.wait(10)
        runs = {"text.txt": first.result, second: pool.submit(prepare, "--text", second).result}
    for name, result in runs.items():
        assert result().tokenizer.decode(result().train[1:40]) in Path(name).read_text(encoding="utf-8")
    assert len(surveys) == builds and not list(Path("data").glob("*partial"))


def test_ready_tokens_need_no_lock(monkeypatch):
    made = prepare("--text", "text.txt")
    monkeypatch.setattr(corpus, "lock", None)
    assert prepare("--text", "text.txt").about == restore(made).about == made.about


@pytest.mark.parametrize("record", ["listed", "unlisted", "version 1"])
def test_a_moved_project_finds_its_text(record, monkeypatch, capsys):
    monkeypatch.setattr(sources, "_LISTED", 0 if record == "unlisted" else 9)
    for n in range(3):
        put(f"old/my/notes/{n}.txt", prose(99, n))
    monkeypatch.chdir("old")
    made = prepare("--text", "my/notes")
    about, ids = made.about, made.train.tolist()
    if record == "version 1":
        about = {key: about[key] for key in about.keys() - {"digest", "chat"}} | {"flatgpt_corpus": 1, "id": "other"}
    monkeypatch.chdir("..")
    shutil.copytree("old", "new")
    put("old/my/notes/1.txt", "The original goes its own way.")
    monkeypatch.chdir("new")
    capsys.readouterr()
    assert prepare("--text", "my/notes").about["recipe"]["text"] == [str(Path("my/notes").absolute())]
    assert restore(made, about).train.tolist() == ids and "rebuilding" not in capsys.readouterr().err
    shutil.rmtree("data")
    assert restore(made, about, ["my/notes"]).train.tolist() == ids
    shutil.rmtree("data")
    put("my/notes/1.txt", "And so does the copy.")
    with pytest.raises(UserError, match="notes has changed" if record == "unlisted" else "1.txt has changed"):
        restore(made, about, ["my/notes"])


def test_many_files_are_not_listed_in_what_checkpoints_keep():
    for n in range(300):
        put(f"d/{n}.txt", prose(2, n))
    assert len(json.dumps(prepare("--text", "d").about)) < 2000


def edit_chat(folder, system):
    spec = json.loads(Path(folder, "tokenizer.json").read_bytes())
    put(f"{folder}/tokenizer.json", json.dumps(spec | {"chat": spec["chat"] | {"system": system}}, indent=2))


def test_an_edited_chat_template_survives_every_rebuild():
    first = prepare("--text", "text.txt")
    edit_chat("data", "Be kind.")
    for vocab in (300, 310):
        assert prepare("--vocab", vocab).tokenizer.spec["chat"]["system"] == "Be kind."
    restore(first)
    assert corpus.load(Path("data")).tokenizer.spec["chat"]["system"] == "Be kind."


def test_a_template_that_came_with_a_tokenizer_is_no_edit():
    prepare("--text", "text.txt", "--data", "theirs")
    for system in ("Be kind.", "Be brief."):
        edit_chat("theirs", system)
        made = prepare("--text", "text.txt", "--tokenizer", "theirs/tokenizer.json")
        assert made.tokenizer.spec["chat"]["system"] == system
    assert not prepare("--text", "text.txt").tokenizer.spec["chat"]["system"]


@pytest.mark.parametrize(
    ("typo", "says"),
    [
        (('"chat":', '"chat"'), "broken JSON.*line 1"),
        (("markers", "m"), "Fix"),
        (('"roles"', '"role"'), "needs the keys start, system and roles"),
        (('"user":', '"usr":'), "the role 'user'"),
        (('["<|user|>"', '["<|usr|>"'), "usr.*not one of the special tokens"),
        (('"system": ""', '"system": null'), "None where it needs a text"),
    ],
)
def test_a_broken_tokenizer_is_named_and_kept(typo, says):
    broken = json.dumps(prepare("--text", "text.txt").tokenizer.spec).replace(*typo)
    with pytest.raises(UserError, match="mine.json"):
        prepare("--text", "text.txt", "--tokenizer", put("mine.json", broken))
    put("data/tokenizer.json", broken)
    with pytest.raises(UserError, match=says):
        prepare("--text", "text.txt", "--vocab", 300)
    assert Path("data/tokenizer.json").read_text() == broken
