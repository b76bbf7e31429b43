"""The checks of the forks. They go by behaviour, so any design with the names in README.md can pass."""

import contextlib
import importlib
import importlib.util
import io
import random
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import sample
import train
from exercises.checks import Wrong, close, compare, expect, random_model, shaped
from model import Config
from support import UserError
from support.runs import checkpoint, log_file
from tokenizer import Chat, Tokenizer


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder with a small text in it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        words = random.Random(0).choices("the cat dog owl sat ran on over mat hill".split(), k=3000)
        Path(folder, "text.txt").write_text(" ".join(words))
        yield Path(folder)


def pretrain(folder: Path, name: str, *more: str) -> Path:
    """A second of train.py, in silence. Returns the checkpoint."""
    flags = "--depth 1 --width 32 --context 32 --batch 8 --steps 60 --device cpu --dtype float32".split()
    flags += [f"--text={folder / 'text.txt'}", f"--data={folder / 'data'}", f"--out={folder / name}"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        train.main([*flags, "--no-from-counts", *more])
    return folder / name / "ckpt_final.pt"


def experts() -> str:
    expect(hasattr(Config(), "experts"), "model.Config has no field `experts` yet.")
    expect(hasattr(train.Settings(), "experts"), "train.Settings has no field `experts`, so there is no --experts yet.")
    dense, mixture = (random_model(**more).get_submodule("blocks.0.ffn") for more in ({}, {"experts": 8}))
    expect(hasattr(dense, "down"), "Without --experts the model should be as it was, so that old checkpoints load.")
    x, sizes, costs = torch.randn(4, 64, 32), [], []
    for ffn in (dense, mixture):
        with FlopCounterMode(display=False) as counter:
            y = shaped(ffn(x), 4, 64, 32)
        sizes.append(sum(p.numel() for p in ffn.parameters()))
        costs.append(counter.get_total_flops())
    size, cost = sizes[1] / sizes[0], costs[1] / costs[0]
    expect(size > 8, f"With 8 experts and a router, a block's `ffn` should be over 8 times as large, not {size:.1f}.")
    expect(cost < 2.5, f"8 experts cost {cost:.1f} times the arithmetic of one. Run each on its own positions only.")
    expect(close(mixture(x[:1, :5]), y[:1, :5]), "A position's result depends on the other positions of the batch.")
    y.square().sum().backward()
    for name, p in mixture.named_parameters():
        expect(
            p.grad is not None and p.grad.abs().max() > 1e-3,
            f"ffn.{name} gets no gradient. A choice has none, so multiply an expert's output by the probability that "
            "the router gave it among all the experts.",
        )
    with scratch() as folder:
        final = pretrain(folder, "experts", "--experts=4")
        lines, (model, tok) = log_file.read(final.with_name("log.jsonl")), sample.load(final)
    expect(getattr(model.config, "experts", 0) == 4, "--experts does not reach the model's Config.")
    scores = [line["val"] for line in lines if "val" in line]
    expect(scores[-1] < 0.6 * scores[0], f"It hardly learns: the loss goes from {scores[0]:.2f} to {scores[-1]:.2f}.")
    batch = {"x": torch.randint(len(tok), (4, 32)), "y": torch.randint(len(tok), (4, 32))}
    losses = train.next_token_loss(model, batch | {"loss_mask": torch.ones(4, 32)}, train.Settings())
    expect("balance" in losses, 'train.next_token_loss should also return the load-balancing loss, as "balance".')
    expect(losses["balance"].requires_grad, "The load-balancing loss has no gradient, so it cannot teach the router.")
    added = losses["loss"] - model(batch["x"], batch["y"])[1]
    expect(added > 1e-4, 'The load-balancing loss is logged, but the loop minimises only "loss". Add it to that.')
    return f"8 experts have {size:.1f} times the weights of one, for {cost:.2f} times the arithmetic, and a run learns."


def distillation() -> str:
    function: Any = getattr(train, "distillation_loss", None)
    expect(function, "train.py has no function distillation_loss yet.")
    student, teacher, (x, y) = random_model(), random_model(), torch.randint(50, (2, 2, 4))
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    with torch.no_grad():
        ours, theirs = (torch.distributions.Categorical(logits=gpt(x)[0]) for gpt in (student, teacher))
    kl, backwards = torch.distributions.kl_divergence(theirs, ours), torch.distributions.kl_divergence(ours, theirs)
    mistakes = {
        "That is KL(student || teacher). The teacher's probabilities are the weights.": backwards[mask == 1].mean(),
        "The loss mask is not used.": kl.mean(),
        "Sum over the vocabulary, and take the mean over the positions only.": kl[mask == 1].mean() / 50,
        "That is the cross-entropy: take the teacher's entropy off.": (kl + theirs.entropy())[mask == 1].mean(),
    }
    losses = function(student, {"x": x, "y": y, "loss_mask": mask}, train.Settings(), teacher=teacher)
    expect(isinstance(losses, dict) and "loss" in losses, 'Like next_token_loss, it should return {"loss": ...}.')
    compare(shaped(losses["loss"]).detach(), kl[mask == 1].mean(), mistakes, "A random student and teacher")
    losses["loss"].backward()
    expect(teacher.embed.weight.grad is None, "The teacher gets gradients, which wastes time. Use torch.no_grad().")

    expect(hasattr(train.Settings(), "teacher"), "The loss is right. Now give train.py the flag --teacher.")
    with scratch() as folder:
        alone, tok = sample.load(pretrain(folder, "alone"))
        teacher, path = random_model(vocab=len(tok), tied=False), folder / "teacher.pt"  # its tastes are not the text's
        checkpoint.save(path, teacher.config, teacher.state_dict(), tok, 0)
        taught = sample.load(pretrain(folder, "taught", f"--teacher={path}"))[0]
        x = torch.tensor([tok.encode((folder / "text.txt").read_text())[:32]])
        with torch.no_grad():
            wanted = teacher(x)[0][0].softmax(-1)
            far, near = (F.kl_div(m(x)[0][0].log_softmax(-1), wanted, reduction="batchmean") for m in (alone, taught))
        expect(near < far / 3, "A run with --teacher ends little nearer to the teacher. Does train.fit get your loss?")
        checkpoint.save(path, teacher.config, teacher.state_dict(), Tokenizer.train(["another text"], 300), 0)
        with contextlib.suppress(UserError):
            pretrain(folder, "confused", f"--teacher={path}")
            raise Wrong("A teacher with another tokenizer means other tokens by its ids. Refuse it with a UserError.")
    return f"The KL divergence from a teacher ends at {near:.2f} with --teacher, and at {far:.2f} without."


def calculator() -> str:
    expect(importlib.util.find_spec("extras.calculator"), "There is no extras/calculator.py yet.")
    code = importlib.import_module("extras.calculator")
    for name in ("calculate", "respond", "chats"):
        expect(hasattr(code, name), f"extras/calculator.py has no function `{name}` yet.")
    for expression, right in {"347+285": "632", "7 - 12": "-5", "1234*5678": "7006652"}.items():
        found = code.calculate(expression)
        expect(found == right, f"calculate({expression!r}) should be {right!r}, and it is {found!r}.")
    for expression in ("len('abc')", "2+", ""):
        found = code.calculate(expression)
        why = "A model may write anything, so never pass its text to eval."
        expect(found == "error", f"calculate({expression!r}) should be 'error', and it is {found!r}. {why}")

    def played(question: Chat, replies: list[str]) -> tuple[Chat, list[Chat]]:
        """What `respond` adds when the model writes these replies, and what the model was shown each time."""
        shown: list[Chat] = []

        def write(chat: Chat) -> str:
            expect(len(shown) < len(replies), "`respond` asks the model again and again. It must know when to stop.")
            shown.append(list(chat))
            return replies[len(shown) - 1]

        return code.respond(list(question), write), shown

    question = [{"role": "user", "content": "What is 2 + 3 + 4?"}]
    for texts in (["Hello!"], ["calc(2+3)", "5", "It is 5."], ["calc(2+3)", "5", "calc(5+4)", "9", "It is 9."]):
        turns = [{"role": ("assistant", "tool")[i % 2], "content": text} for i, text in enumerate(texts)]
        added, shown = played(question, texts[::2])
        expect(added == turns, f"If the model writes {texts[::2]}, `respond` should return\n{turns}\nand not\n{added}")
        expect(shown[-1] == question + turns[:-1], "The model must be shown the whole chat, with the tool's turns.")
    played(question, ["calc(1+1)"] * 50)  # a model that never stops calling

    chats = code.chats(200)
    expect(len(chats) == 200, f"chats(200) should return 200 chats, and it returns {len(chats)}.")
    for chat in chats:
        roles = [turn["role"] for turn in chat]
        expect(roles == ["user", "assistant", "tool", "assistant"], f"A chat's roles are {roles}.")
        asked, call, result, reply = (turn["content"] for turn in chat)
        expect(played(chat[:1], [call, reply])[0] == chat[1:], f"`respond` would not go as this chat does: {chat}")
        copied = sorted(re.findall(r"\d+", asked)) == sorted(re.findall(r"\d+", call)) and result in reply
        expect(copied, f"The call should have the question's numbers, and the reply the tool's result: {chat}")
    different = len({chat[1]["content"] for chat in chats})
    expect(
        different > 150, f"Only {different} of 200 calls differ. A model would memorise them, and not learn to copy."
    )
    return "The tool, the loop and the chats agree with each other. Now fine-tune on the chats, and ask it something."


CHECKS = [experts, distillation, calculator]
