"""Files that earlier versions wrote. Never regenerate one: a new format gets a new folder."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from conftest import ROOT, log

import train
from support import corpus
from support.machine import Machine
from support.runs import checkpoint


@pytest.mark.parametrize("version", sorted(path.name for path in (ROOT / "tests/formats").glob("[0-9]*")))
@pytest.mark.parametrize("from_python", [False, True])
def test_old_files_open_whole_and_resume(version, from_python):
    shutil.copytree(ROOT / "tests/formats" / version, ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text(encoding="utf-8"))
    text = corpus.load(Path("tokens"))
    assert text.tokenizer.decode(text.val) == expected["val"]
    model, tok, _ = checkpoint.load("run/ckpt_000004.pt")
    assert tok.encode(expected["text"]) == expected["ids"]
    logits = model(torch.tensor([expected["ids"]]))[0][0, -1, -8:]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)
    if from_python:
        args = Namespace(**torch.load("run/ckpt_000004.pt")["args"] | {"data": "tokens"})
        train.pretrain(args, Path("run/ckpt_000004.pt"), Machine("cpu", "float32"))
    else:
        train.main(["--resume", "--out", "run", "--data", "tokens"])
    assert [line["loss"] for line in log("run")] == pytest.approx(expected["losses"], abs=1e-3)
