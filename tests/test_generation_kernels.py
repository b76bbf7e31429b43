"""The kernels for generating on a CPU give what the model gives without them."""

import pytest
import torch
import torch.nn.functional as F
from conftest import random_model

import model as gpt
from support import _kernels, _one_token
from support.machine import Machine


@torch.inference_mode()
def token_by_token(model, x):
    cache = model.new_cache()
    return torch.cat([model(x[:, i : i + 1], cache=cache)[0] for i in range(x.size(1))], 1)


def counting_steps(monkeypatch):
    step, taken = _one_token._step, []
    monkeypatch.setattr(_one_token, "_step", lambda *args: taken.append(1) or step(*args))
    return taken


@pytest.mark.parametrize("config", [{}, {"kv_heads": 2, "head_size": 16}, {"kv_heads": 1, "qk_norm": False}])
def test_one_token_at_a_time_gives_the_logits_of_the_whole_text(config, monkeypatch):
    model, x = random_model(**config), torch.randint(50, (3, 40))
    expected = model(x)[0]
    Machine("cpu", "float32").for_sampling(model)
    taken = counting_steps(monkeypatch)
    torch.testing.assert_close(token_by_token(model, x), expected, atol=1e-4, rtol=1e-4)
    assert len(taken) > 60


@pytest.mark.parametrize("change", ["plain", "activation", "parts"])
def test_a_changed_or_plain_model_writes_without_the_kernel(change, monkeypatch):
    model, x = random_model(), torch.randint(50, (1, 9))
    _kernels.choose(model, plain=change == "plain")
    if change == "activation":
        monkeypatch.setattr(gpt.FeedForward, "forward", lambda self, x: self.down(F.gelu(self.gate(x)) * self.up(x)))
    if change == "parts":
        model.blocks[1].ffn = torch.nn.Linear(32, 32)
    Machine("cpu", "float32").for_sampling(model)
    taken = counting_steps(monkeypatch)
    torch.testing.assert_close(token_by_token(model, x), model(x)[0], atol=1e-4, rtol=1e-4)
    assert not taken
