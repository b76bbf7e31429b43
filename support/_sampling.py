"""What comes before and after sample.py's loop: loading the model, checking the flags, and turning ids into text."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from model import GPT
from support import UserError, _kernels
from support.cli import terminal
from support.machine import Machine, int8, memory
from support.runs import checkpoint
from tokenizer import Tokenizer


@dataclasses.dataclass
class Sampling:
    """How to draw a token, for a caller in Python. sample.Settings explains each field, and makes it a flag."""

    max_tokens: int = 256
    min_tokens: int = 0
    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None


def load(path: str | Path, device: str | None = "cpu") -> tuple[GPT, Tokenizer]:
    """A checkpoint's model, ready to generate with, and its tokenizer. A `device` of None means the best one here."""
    model, tok, _ = checkpoint.load(path)
    return model.to(Machine(device).device).eval(), tok


def start(args: Any) -> tuple[GPT, Tokenizer, str, Any]:
    """The model on its device, its tokenizer, how a paragraph ends in its corpus, and sample.Settings filled in."""
    machine = Machine(args.device, "float32" if args.dtype == "auto" else args.dtype)
    model, tok, saved = checkpoint.load(args.ckpt or terminal.default_checkpoint(), args.data)
    args = args.fill(chat=saved.get("chat", False)).unless_given(max_tokens=max(args.max_tokens, args.min_tokens))
    if args.stdin:
        text = terminal.whole_input()
        parts = [args.prompt, text.rstrip("\n") if args.chat else text]
        args = dataclasses.replace(args, prompt="\n\n".join(part for part in parts if part))
    _check(args)
    memory.check_sampling(model.config, args.samples, len(tok.encode(args.prompt or "")), machine)
    _kernels.choose(model, plain=args.plain)
    machine.for_sampling(model)
    if args.int8:
        int8.quantize(model)
    return model, tok, saved.get("corpus", {}).get("opening", ""), args


def _check(args: Any) -> None:
    """Refuse flags that contradict each other."""
    if args.min_tokens > args.max_tokens:
        raise UserError("--min-tokens is above --max-tokens: lower it")
    if args.system and not args.chat:
        raise UserError("--system is for chats, and this model continues text: add --chat to try it all the same")
    if args.chat and args.prompt is None and args.samples > 1:
        raise UserError("a conversation takes one reply at a time: give --samples a --prompt")


def how(args: Any) -> Sampling:
    return Sampling(**{name: getattr(args, name) for name in vars(Sampling())})


def as_text(
    steps: Iterable[list[int | None]], tok: Tokenizer, prompt: list[int], samples: int = 1, lead: str = ""
) -> Iterator[str]:
    """What sample.generate yields, as the first sample's text piece by piece, and then each of the others whole."""
    decoders = [tok.decoder() for _ in range(samples)]
    for decode in decoders:
        for token in prompt:  # what an id reads as can depend on those before it
            decode(token)
    others = [lead] * samples
    yield lead
    for tokens in steps:
        texts = ["" if token is None else decode(token) for decode, token in zip(decoders, tokens, strict=True)]
        others = [so_far + text for so_far, text in zip(others, texts, strict=True)]
        yield texts[0]
    for text in others[1:]:
        yield "\n---\n" + text
