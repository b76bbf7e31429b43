import io
import shutil
from pathlib import Path

import pytest
import torch
from conftest import chat, random_model
from test_model import reference

import sample
from model import attend_fused
from sample import Sampling, generate, penalize, probabilities
from support.runs import checkpoint

CHANCES = torch.tensor([[0.15, 0.5, 0.05, 0.3]])


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({}, [15, 50, 5, 30]),
        ({"temperature": 0.5}, [225, 2500, 25, 900]),
        ({"temperature": 1e-40}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 5, 0, 3]),
        ({"top_k": 99}, [15, 50, 5, 30]),
        ({"top_p": 0.81}, [15, 50, 0, 30]),
        ({"top_p": 0.79}, [0, 5, 0, 3]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_filters_by_hand(how, expected):
    got = probabilities(CHANCES.log(), Sampling(**{"temperature": 1.0} | how))
    torch.testing.assert_close(got, torch.tensor([expected]) / sum(expected))


def test_the_penalty_by_hand():
    assert penalize(torch.tensor([[2.0, -2.0, 1.0]]), torch.tensor([[0, 1, 1]]), 2.0).tolist() == [[1, -4, 1]]


def test_draws_follow_the_chances():
    model = random_model(vocab=6)
    draws = next(generate(model, [1], Sampling(temperature=1.0, top_k=4, seed=0), samples=4000))
    expected = probabilities(model(torch.tensor([[1]]))[0][:, -1], Sampling(temperature=1.0, top_k=4))[0]
    torch.testing.assert_close(torch.tensor(draws).bincount(minlength=6) / 4000, expected, atol=0.025, rtol=0)


@pytest.mark.parametrize("config", [{}, {"kv_heads": 2, "qk_norm": False, "tied": False}])
def test_greedy_equals_the_uncached_loop_and_goes_past_the_context(config):
    model, ids = random_model(context=16, **config), [1, 2, 3]
    for _ in range(14):
        ids.append(int(model(torch.tensor([ids]))[0][0, -1].argmax()))
    made = [tokens[0] for tokens in generate(model, [1, 2, 3], Sampling(max_tokens=50, temperature=0))]
    assert made[:14] == ids[3:] and len(made) == 50


def test_stopping_min_tokens_and_seeds():
    model, stop = random_model(), set(range(25))
    steps = list(generate(model, [1], Sampling(min_tokens=5, seed=1), stop, samples=6))
    assert 5 < len(steps) < 40 and None not in steps[4] and None in steps[-1]
    assert not stop & {token for tokens in steps for token in tokens}
    assert steps == list(generate(model, [1], Sampling(min_tokens=5, seed=1), stop, samples=6))
    assert steps != list(generate(model, [1], Sampling(min_tokens=5, seed=2), stop, samples=6))


def test_the_oldest_turns_go_and_the_system_text_stays(tok):
    turns = [{"role": "system", "content": "owl"}, *chat(*[f"cat {i}" for i in range(41)])]
    ids = sample.chat_prompt(tok, turns, 90)
    assert 30 < len(ids) <= 60
    assert tok.decode(ids).startswith("<|endoftext|><|system|>owl<|end|><|user|>")
    assert tok.decode(ids).endswith("<|user|>cat 40<|end|><|assistant|>")


def test_a_conversation_remembers_until_reset(trained, monkeypatch, capsys):
    monkeypatch.chdir(trained)
    monkeypatch.setattr("sys.stdin", io.StringIO("the cat\nand then\n\n/reset\nthe owl\nand then"))
    sample.main(["--temperature", "0"])
    assert capsys.readouterr().out == "sat on the mat\nran over the hill\nflew under the moon\nsat quietly\n"


def test_a_base_model_continues_the_prompt(trained, capsys):
    flags = ["--ckpt", str(trained / "runs/base/ckpt_final.pt"), "--max-tokens", "9", "--samples", "3", "--seed", "0"]
    sample.main([*flags, "--prompt", "the owl"])
    texts = capsys.readouterr().out.split("\n---\n")
    assert len(set(texts)) == 3 and all(text.startswith("the owl") for text in texts)


def test_a_model_of_one_file_opens_a_paragraph(trained):
    _, tok, content = checkpoint.load(trained / "runs/base/ckpt_final.pt")
    assert tok.decode(sample.text_prompt(tok, "", content["corpus"]["opening"])) == ".\n\n"


def test_an_older_chat_model_is_used_with_a_word_about_the_newer_base(trained, capsys):
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    for noted in (False, True):
        sample.main(["--prompt", "the owl", "--temperature", "0"])
        out, err = capsys.readouterr()
        assert out == "flew under the moon\n" and ("pass --ckpt" in err) == noted
        Path("runs/base/ckpt_final.pt").touch()


def test_replies_and_continuations_from_python(trained):
    model, tok = sample.load(trained / "runs/chat/ckpt_final.pt")
    assert sample.complete(model, tok, chat("the owl"), Sampling(temperature=0)) == "flew under the moon"
    model, tok = sample.load(trained / "runs/base/ckpt_final.pt")
    first = model(torch.tensor([[tok["<|endoftext|>"], *tok.encode("the")]]))[0][0, -1].argmax()
    assert sample.complete(model, tok, "the", Sampling(max_tokens=1, temperature=0)) == tok.decode([first])


@pytest.mark.parametrize("length", [1, 9])
def test_the_attention_maps_are_those_of_transformers(length):
    model, ids = random_model(kv_heads=2), list(range(length))
    theirs = reference(model)
    theirs.set_attn_implementation("eager")
    expected = torch.cat(theirs(torch.tensor([ids]), output_attentions=True).attentions)
    torch.testing.assert_close(sample.attention_maps(model, ids), expected, atol=1e-5, rtol=1e-4)
    assert model.blocks[0].attn.kernel is attend_fused
