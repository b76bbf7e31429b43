"""The names that a user's own script relies on."""

import json
import shutil

import pytest
import torch

import sample
from model import GPT, Config
from muon import Muon
from tokenizer import Tokenizer
from train import get_device, lr_factor


def test_a_users_own_fine_tuning_script(trained, capsys):
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    tok = Tokenizer.load("data/tokenizer.json")
    assert len({tok[m] for m in ["<|endoftext|>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>"]}) == 5
    ids = tok.encode("the moon sat on a owl", allow_special=False)
    assert isinstance(ids, list) and tok.decode(ids) == "the moon sat on a owl"

    ck = torch.load("runs/base/ckpt_final.pt", map_location="cpu")
    cfg = Config(**ck["config"])
    assert cfg.context == 64 and cfg.to_dict() == ck["config"] and ck["step"] == 40
    assert all(tensor.dtype == torch.float32 for tensor in ck["model"].values())
    model = GPT(cfg)
    model.load_state_dict(ck["model"])
    assert model.num_params() == sum(tensor.numel() for tensor in ck["model"].values())

    assert get_device() in ("cuda", "mps", "cpu")
    rows = torch.tensor([[tok["<|endoftext|>"], *ids]] * 2, dtype=torch.int32)
    x, y, m = rows[:, :-1], rows[:, 1:], torch.ones_like(rows)[:, 1:]
    logits, _ = model(x)
    assert logits.shape == (2, len(ids), len(tok))

    matrices = [p for name, p in model.named_parameters() if p.ndim == 2 and "embed" not in name]
    optimizer = Muon(matrices, lr=0.02, split={block.attn.qkv.weight: 3 for block in model.blocks})
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: lr_factor(step, 40, warmup=20, cooldown=0.5))
    for _ in range(40):
        _, loss = model(x, y, loss_mask=m)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    optimizer.load_state_dict(optimizer.state_dict())

    torch.save({"config": cfg.to_dict(), "model": model.state_dict(), "step": 40}, "mine.pt")
    sample.main(["--ckpt", "mine.pt", "--temperature", "0", "--prompt", "the", "--max-tokens", str(len(ids) - 1)])
    assert capsys.readouterr().out == "the moon sat on a owl\n"


@pytest.mark.parametrize("run", ["base", "chat"])
def test_the_log(trained, run):
    head, *lines = map(json.loads, (trained / "runs" / run / "log.jsonl").read_text(encoding="utf-8").splitlines())
    assert {"config", "args", "params", "steps"} <= head.keys()
    assert all({"step", "loss", "lr"} <= line.keys() or {"step", "val", "bpb", "time"} <= line.keys() for line in lines)
    assert [line["step"] for line in lines if "loss" in line] == list(range(head["steps"]))
