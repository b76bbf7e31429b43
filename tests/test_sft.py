import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import TAUGHT, chat, log, prose, random_model, same_bits, weights, write_chats
from support.runs.best import Best, Score
from test_run import interrupted, names

import sample
import sft
from model import Config
from support import UserError
from support.runs import checkpoint


def examples(tok, chats):
    return [np.array(tok.render(c)) for c in chats]


def split(chats, tok, val_chats=(), **settings):
    job = SimpleNamespace(chats=chats, val_chats=list(val_chats), tok=tok, config=Config(context=32))
    return sft.split(job, sft.Settings(context=32, **settings))[:2]


def replies(rows, tok):
    batch = rows.take(np.arange(rows.size))
    return tok.decode(batch["y"][batch["loss_mask"] == 1]).split("<|end|>")[:-1]


def tune(trained, chats, *flags):
    sft.main(
        ["--base", str(trained / "runs/base/ckpt_final.pt"), "--chats", write_chats("c.jsonl", chats), *map(str, flags)]
    )


def test_best_fit_by_hand_and_as_a_property():
    assert sft.pack([3, 6, 8, 1], 10) == [[2], [1, 0, 3]]  # first fit would put the 1 beside the 8
    rng = random.Random(0)
    lengths = [rng.randint(5, 100) for _ in range(500)]
    rows = sft.pack(lengths, 128)
    assert sorted(i for row in rows for i in row) == list(range(500))
    assert max(sum(lengths[i] for i in row) for row in rows) <= 128
    assert sum(lengths) / (128 * len(rows)) > 0.95


def test_a_packed_row_learns_exactly_the_replies(tok):
    chats = [[{"role": "system", "content": "the owl"}, *chat("a", "cat", "the", "dog")], chat("moon", "hill")]
    rows = sft.chat_rows(examples(tok, chats), 64)
    batch = rows.take(np.arange(rows.size))
    assert rows.size == 1
    assert tok.decode(batch["y"][batch["loss_mask"] == 1]) == "cat<|end|>dog<|end|>hill<|end|>"


def test_a_packed_rows_loss_is_that_of_its_chats_alone(tok):
    model, alone = random_model(vocab=len(tok)), examples(tok, TAUGHT[:2])
    packed = model(**sft.chat_rows(alone, 80).take(np.arange(1)))[1]
    tensors = [torch.from_numpy(example) for example in alone]
    total = sum(model(e[:1, :-1], e[:1, 1:], e[1:, 1:])[1] * e[1].sum() for e in tensors)
    torch.testing.assert_close(packed, total / sum(e[1].sum() for e in tensors))


def test_the_context_grows_to_hold_the_chats(trained):
    tune(trained, [chat(prose(15, seed), "the cat") for seed in range(6)], "--steps", 1)
    assert checkpoint.read("runs/chat/ckpt_final.pt")["config"]["context"] > 96


def test_long_chats_are_cut_after_a_reply_or_left_out_and_counted(tok, capsys):
    chats = [chat("a", "cat", prose(30), "dog"), chat(prose(30), "owl"), chat("a", "hill")]
    assert sorted(replies(split(chats, tok)[0], tok)) == ["cat", "hill"]
    assert "1 chats cut at a turn, 1 left out" in capsys.readouterr().err
    with pytest.raises(ValueError, match="--context"):
        split(chats[1:2], tok)
    with pytest.raises(ValueError, match="--val-chats .* --context"):
        split(chats, tok, chats[1:2])


def test_five_chats_train_and_say_what_they_lack(trained, capsys):
    tune(trained, [chat(f"the {i}", "cat") for i in range(5)], "--epochs", 1, "--batch", 8)
    said = capsys.readouterr().err
    assert "too few chats to validate" in said and "no chat has a second exchange" in said
    assert len(log("runs/chat")) == 1 and log("runs/chat")[0]["loss"] > 0


def test_a_file_that_is_named_twice_counts_twice(trained, capsys):
    chats = write_chats("c.jsonl", TAUGHT)
    sft.main(["--base", str(trained / "runs/base/ckpt_final.pt"), "--chats", chats, chats, "--show"])
    out, err = capsys.readouterr()
    assert "8 chats in" in err and any(f"<|assistant|>[{one[1]['content']}<|end|>]" in out for one in TAUGHT)


def test_copies_stay_on_one_side_and_a_new_chat_moves_no_other(tok):
    def sides(chats):
        return [set(replies(rows, tok)) - {"new"} for rows in split(chats, tok, val_frac=0.3)]

    chats = [chat("a", str(i)) for i in range(40)] * 10
    train, val = sides(chats)
    assert not train & val and 5 < len(val) < 20
    assert sides([chat("a", "new"), *chats]) == [train, val]


def test_four_chats_come_back_and_stop(trained):
    model, tok, _ = checkpoint.load(trained / "runs/chat/ckpt_final.pt")
    for turns in TAUGHT:
        for end in (1, 3):
            prompt = sample.chat_prompt(tok, turns[:end], model.config.context)
            assert "".join(sample.stream(model, tok, prompt, sample.Sampling(temperature=0))) == turns[end]["content"]


def test_columns_a_system_text_and_one_chat_as_it_will_be_learned(trained, capsys):
    Path("fragen.csv").write_text("frage,antwort,id\nthe cat,sat,1\n", encoding="utf-8")
    flags = ["--base", str(trained / "runs/base/ckpt_final.pt"), "--chats", "fragen.csv", "--steps", "1"]
    with pytest.raises(ValueError, match="--columns"):
        sft.main(flags)
    sft.main([*flags, "--columns", "frage", "antwort", "--system", "be kind"])
    said = capsys.readouterr().err
    assert "<|system|>be kind<|end|><|user|>the cat<|end|><|assistant|>[sat<|end|>]" in said
    assert ('--system "be kind"' if sys.platform == "win32" else "--system 'be kind'") in said


def test_a_short_file_is_taught_whole_and_so_is_one_with_val_chats(tok):
    chats = [chat("a", str(i)) for i in range(600)]
    train, val = split(chats[:100], tok)
    assert len(replies(train, tok)) == 100 and val is None
    assert 5 < len(replies(split(chats, tok)[1], tok)) < 40
    train, val = split(chats, tok, [chat("the", "owl")])
    assert len(replies(train, tok)) == 600 and replies(val, tok) == ["owl"]


@pytest.mark.slow
def test_the_run_ends_with_replies_and_keeps_the_checkpoint_that_validated_best(trained, monkeypatch, capsys):
    val = write_chats("v.jsonl", [chat("the hill", "sat on the moon and the cat ran under a bird")])
    flags = ["--val-chats", val, "--steps", 40, "--eval-every", 4]
    interrupted(monkeypatch, 30, lambda: tune(trained, TAUGHT[:2], *flags))
    sft.main(["--resume"])
    out, err = capsys.readouterr()
    best = min(log("runs/chat", "val"), key=lambda line: line["val"])
    assert 0 < best["step"] < 30 and f"{best['val']:.3f} at step {best['step']}," in err and "ckpt_best_val.pt" in err
    model, tok, saved = checkpoint.load("runs/chat/ckpt_best_val.pt")
    ids, mask = map(torch.tensor, tok.render(chat("the hill", "sat on the moon and the cat ran under a bird")))
    assert model(ids[None, :-1], ids[None, 1:], mask[None, 1:])[1].item() == pytest.approx(best["val"], abs=0.03)
    assert saved["step"] == best["step"] and "optimizer" not in saved
    held, first, second = out.split("\n\n")[1:]
    assert held.startswith("held out: the hill\nreply: ") and "wanted:   sat on the moon" in held
    assert first == "taught:   the cat\nreply:    sat on the mat" and "flew under the moon" in second

    tune(trained, TAUGHT[:2], "--val-chats", "c.jsonl", "--steps", 8, "--eval-every", 4)  # this one only gets better
    assert "better earlier" not in capsys.readouterr().err and "ckpt_best_val.pt" not in names("runs/chat")
    assert "ckpt_best_val.pt" in names("runs/chat/previous-1")


def test_a_samples_loss_is_not_compared_with_that_of_all_the_validation_chats():
    best = Best(None)
    assert [best.beaten_by(Score(i, val, val / 2), False) for i, val in enumerate([3, 2, 2.01])] == [True, True, False]
    assert not best.beaten_by(Score(3, 5.0, 5 / 2.1), True) and not best.clearly_better_earlier()
    assert not best.beaten_by(Score(3, 5.0, 5 / 2), True) and best.clearly_better_earlier()[0].step == 1


def test_val_chats_and_val_frac_are_refused_together(trained):
    with pytest.raises(UserError, match="--val-chats and --val-frac"):
        tune(trained, TAUGHT, "--val-chats", "c.jsonl", "--val-frac", 0.5)


def test_minutes_set_the_steps_and_the_timing_leaves_no_trace(trained, capsys):
    tune(trained, TAUGHT, "--minutes", 0.001)  # gone before the first step
    assert len(log("runs/chat")) == 1 and "time for 1 of the usual 60 steps" in capsys.readouterr().err
    tune(trained, TAUGHT, "--steps", 1, "--out", "one")
    assert same_bits(weights("one"), weights("runs/chat"))


@pytest.mark.slow
def test_more_minutes_than_are_needed_end_early(trained, capsys):
    tune(trained, TAUGHT, "--minutes", 2)
    assert len(log("runs/chat")) == 120 and "end early" in capsys.readouterr().err
