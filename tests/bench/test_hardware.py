"""bench/hardware.py on a CPU: its checks pass, and they notice the faults that they are for."""

import re

import pytest
import torch

import model as gpt
from bench import hardware
from support import _kernels, _optimizers
from support.machine import Machine


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compiled", "resume", "first-run", "speed", "transformers"])
def test_a_check_passes(name):
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):  # capture the graph, but generate no code for it
        assert re.search(r"\d", hardware._CHECKS[name](Machine("cpu", "float32")))


def test_packed_notices_chats_that_see_each_other(monkeypatch):
    assert hardware._CHECKS["packed"](Machine("cpu"))
    monkeypatch.setattr(_kernels, "_attend", lambda q, k, v, mask: gpt.attend_fused(q, k, v, None))
    with pytest.raises(hardware._Failed):
        hardware._CHECKS["packed"](Machine("cpu"))


@pytest.mark.slow
def test_eager_notices_an_optimizer_that_does_nothing(monkeypatch):
    step, steps = _optimizers.AdamW.step, iter(range(hardware._STEPS, -hardware._STEPS, -1))
    monkeypatch.setattr(_optimizers.AdamW, "step", lambda self: next(steps) > 0 and step(self))  # in the second run
    with pytest.raises(hardware._Failed):
        hardware._CHECKS["eager"](Machine("cpu"))


@pytest.mark.slow
def test_resume_notices_lost_optimizer_state(monkeypatch):
    monkeypatch.setattr(Machine, "restore", lambda *_: None)
    with pytest.raises(hardware._Failed):
        hardware._CHECKS["resume"](Machine("cpu"))


@pytest.mark.slow
def test_a_failed_check_does_not_stop_the_next(monkeypatch, capsys):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with pytest.raises(SystemExit, match="1"):
        hardware.main(["--only", "packed-compiled", "speed", "--device", "cpu"])
    failed, passed, _, row = capsys.readouterr().out.splitlines()
    assert re.match("packed-compiled +FAILED .* 0 graphs", failed) and re.match("speed +ok .* tokens/s", passed)
    _, path, ran, not_run, _ = row.split("|")
    assert "cpu" in path and "tokens/s" in ran and "packed-compiled failed" in not_run and "resume" in not_run
