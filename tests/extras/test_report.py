import functools
import re

import pytest
from helpers import TAUGHT, chat, random_model

import sample
from extras import report
from support import UserError, demo

DOCSTRINGS = functools.cache(demo.docstrings)


@pytest.fixture(autouse=True)
def parse_the_library_once(monkeypatch):
    monkeypatch.setattr(demo, "docstrings", DOCSTRINGS)


def pupil(can_add=True, can_recall=True):
    """A stand-in for a model, which answers by rule."""
    docstrings = {f"What does {name} do?": text for name, text in demo.docstrings().items()}

    def reply(turns):
        question = turns[-1]["content"]
        if question in docstrings:
            return docstrings[question]
        if len(numbers := [int(number) for number in re.findall(r"\d+", question)]) == 2:
            return f"It is {sum(numbers)}." if can_add else f"Not {sum(numbers)}, but 1{sum(numbers)}."
        if question == "What is my name?":  # without recall, it reads only the exchange before
            given = re.match(r"My name is (\w+)", turns[0 if can_recall else -3]["content"])
            return f"You are {given[1]}." if given else "No idea."
        return "I don't know."

    return lambda chats: [reply(turns) for turns in chats]


def marks(reply_to):
    return report._print_card(reply_to, report._lessons())


def test_a_pupil_who_knows_everything_gets_full_marks(capsys):
    assert marks(pupil()) == [1, 1, 1, 1, 1]
    card = capsys.readouterr().out
    assert card.count("100%") == card.count("bot> ") == 5 and "wrong" not in card


def test_each_lesson_is_marked_on_its_own(capsys):
    assert marks(pupil(can_add=False, can_recall=False)) == [1, 0, 0.2, 1, 0]
    assert capsys.readouterr().out.count("(wrong)") == 3
    assert marks(lambda chats: ["I don't know."] * len(chats)) == [0, 0, 0, 1, 0]


def test_batched_replies_are_those_of_sample(tok):
    model = random_model(vocab=len(tok)).eval()
    chats = [chat(text) for text in ("the cat", "the dog", "a bird flew over", "the owl")] + [TAUGHT[0][:3]]
    alone = [sample.complete(model, tok, turns, sample.Sampling(20, temperature=0)) for turns in chats]
    assert report.replies(model, tok, chats, 20) == alone and len(set(alone)) > 2


def test_a_reply_ends_where_the_model_ends_it(trained):
    model, tok = sample.load(trained / "runs/chat/ckpt_final.pt")
    assert report.replies(model, tok, [turns[:1] for turns in TAUGHT]) == [turns[1]["content"] for turns in TAUGHT]


def test_it_says_when_a_model_was_taught_something_else(trained, capsys):
    report.main([str(trained / "runs/chat/ckpt_final.pt"), "--device", "cpu"])
    printed = capsys.readouterr()
    assert printed.out.count(" 0%") == 5 and "taught these lessons" in printed.err and "chats.jsonl" in printed.err
    with pytest.raises(UserError, match="nope.pt"):
        report.main(["nope.pt"])
