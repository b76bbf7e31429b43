"""The chats of --replay: having the base model write them, and adding them to the rows. sft.py has their loss.

A chat model can write both sides of a conversation (Xu et al. 2024, arXiv:2406.08464): given an open user's turn, it
makes up a question. It then replies. Its probabilities for each token of the reply are noted before training begins, so
no second copy of the model is kept. All of this is saved with the run, so that --resume goes on with the same chats.

    ids        your chats, packed ...     <|user|> Why is ... <|end|> <|assistant|> The sky ...   <|user|> Who ...
    loss mask  1 on your replies          0        0   0  0   0       0             0   0   0     0        0
    replayed   0                          0        0   0  0   0       0             1   1   1     0        0
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model import GPT
from support._writing import continue_all
from support.cli.console import note
from support.runs.run import Run
from tokenizer import Chat, Tokenizer

_OPENINGS = (  # how the questions begin. None names a topic: the model chooses those
    "What is the", "Who was", "How many", "Where is", "Which", "When did", "Why do", "What does", "Who is", "How do",
    "Is", "What are", "Can you", "In which", "Do", "Write a", "How much", "Tell me", "What", "Where do",
)  # fmt: skip
_QUESTION, _EXCHANGE = 12, 36  # the most tokens in a question after its opening, and in a question and its reply
_DRAWS, _TEMPERATURE = 3, 0.8  # for each question
_TOP = 32  # only so many of the likeliest ids are noted at each position. The rest have little probability
_MOST = 2048  # chats. A longer run sees each more often
Replayed = dict[str, Tensor]  # a row for each chat: x and replayed (N, T), and base_ids and base_p (N, T, _TOP)


def room(args: Any, tok: Tokenizer, chats: list[Chat]) -> int:
    """The tokens by which each row grows."""
    length = _length(tok, chats)
    return _per_row(args, length) * length if args.replay else 0


def added(rows: Any, base: GPT, chats: list[Chat], run: Run, times: float) -> Any:
    """train.Rows that each end in some of the base model's own chats, each of which the run meets so many `times`."""
    args, machine, length = run.args, run.machine, _length(run.tok, chats)
    per_row = _per_row(args, length)
    count = min(_MOST, math.ceil(args.steps * args.batch * per_row / times))
    if "replayed" not in run.for_resuming:
        run.for_resuming["replayed"] = machine.once(lambda: _write(base, chats, run, count))
    for embedding in (base.embed, base.unembed or base.embed):  # if they do not learn, spare their optimizer state
        embedding.requires_grad_(args.lr_embed > 0)
    replayed: Replayed = run.for_resuming["replayed"]

    def take(numbers: np.ndarray) -> dict[str, Tensor]:
        own = rows.take(numbers)
        chosen = torch.from_numpy((numbers[:, None] * per_row + np.arange(per_row)) % len(replayed["x"]))
        more = {name: tensor[chosen].flatten(1, 2) for name, tensor in replayed.items()}
        segments = -1 - torch.arange(per_row).repeat_interleave(length)  # your chats count up, and these count down
        more["segments"] = segments.expand(len(numbers), -1)
        return {name: _joined(own.get(name), more.get(name), args.context, per_row * length) for name in own | more}

    return rows._replace(take=take)


def stand_in(tok: Tokenizer, chats: list[Chat]) -> Replayed:
    """One chat of nothing but zeros, which costs as much to train on as a real one. It is for timing a step."""
    length = _length(tok, chats)
    x, top = torch.zeros(1, length, dtype=torch.long), (1, length, min(_TOP, len(tok)))
    replayed = torch.arange(length)[None] >= length - (_EXCHANGE - _QUESTION)
    return {"x": x, "replayed": replayed, "base_ids": torch.zeros(top, dtype=torch.long), "base_p": torch.zeros(top)}


def _joined(left: Any, right: Any, left_length: int, right_length: int) -> Tensor:
    """Two parts of a batch's rows, end to end. A part that is None is zeros."""
    left = right.new_zeros(len(right), left_length, *right.shape[2:]) if left is None else left
    right = left.new_zeros(len(left), right_length, *left.shape[2:]) if right is None else right
    return torch.cat([left, right], 1)


def _system(chats: list[Chat]) -> Chat:
    """The system turn that most of your chats have, if any, since that is how the model will be asked."""
    texts = Counter(chat[0]["content"] if chat[0]["role"] == "system" else None for chat in chats)
    text = texts.most_common(1)[0][0]
    return [] if text is None else [{"role": "system", "content": text}]


def _length(tok: Tokenizer, chats: list[Chat]) -> int:
    """Of each replayed chat. A longer reply is cut short, with no token to end it, so the model learns no brevity."""
    return len(tok.render([*_system(chats), {"role": "user", "content": ""}], prompt=True)[0]) + _EXCHANGE


def _per_row(args: Any, length: int) -> int:
    return max(1, round(args.replay * args.context / length))


def _write(base: GPT, chats: list[Chat], run: Run, count: int) -> Replayed:
    tok, machine, system, length = run.tok, run.machine, _system(chats), _length(run.tok, chats)
    note(f"the model is writing {count:,} chats of its own, to keep what it knows. --replay 0 turns this off")
    base.to(machine.device)
    with machine.autocast():
        questions = _questions(base, tok, system, count, run.args.seed)
        turns = [[*system, {"role": "user", "content": question}] for question in _unlike(chats, questions)]
        prompts = [tok.render(chat, prompt=True)[0][:length] for chat in turns]
        replies = continue_all(base, prompts, set(tok.markers.values()), length, longest=length + 1)
        x, replayed = torch.zeros(2, len(prompts), length, dtype=torch.long)
        for i, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            ids = (prompt + reply)[:-1]
            x[i, : len(ids)], replayed[i, len(prompt) - 1 : len(ids)] = torch.tensor(ids), 1
        tops = [_likeliest(base, *some) for some in zip(x.split(8), (replayed == 1).split(8), strict=True)]
    note(f"one of them:\n  {turns[0][-1]['content']} [{tok.decode(replies[0])}]")
    base_p, base_ids = map(torch.cat, zip(*tops, strict=True))
    return {"x": x, "replayed": replayed == 1, "base_ids": base_ids, "base_p": base_p}


def _questions(base: GPT, tok: Tokenizer, system: Chat, count: int, seed: int) -> list[str]:
    """Each is the shortest of a few draws. The model's own are long, and it is the short ones that look like yours."""
    openings = [words for words in itertools.islice(itertools.cycle(_OPENINGS), count) for _ in range(_DRAWS)]
    closing = len(tok.encode(tok.spec["chat"]["roles"]["user"][1], allow_special=True))
    turns = [tok.render([*system, {"role": "user", "content": words}])[0] for words in openings]
    prompts, special = [ids[: len(ids) - closing] for ids in turns], set(tok.markers.values())
    stop = special | {token for token, piece in enumerate(tok.token_bytes) if b"?" in piece or b"\n" in piece}
    written = continue_all(base, prompts, stop, _QUESTION, temperature=_TEMPERATURE, seed=seed)
    rests = [tok.decode(token for token in ids if token not in special) for ids in written]
    drawn = [(words + rest).strip() for words, rest in zip(openings, rests, strict=True)]
    return [min(drawn[i : i + _DRAWS], key=len) for i in range(0, len(drawn), _DRAWS)]


def _unlike(chats: list[Chat], questions: list[str]) -> list[str]:
    """Without those that your chats ask too, where the old reply would work against yours."""
    yours = {turn["content"].casefold().strip(" ?.") for chat in chats for turn in chat if turn["role"] == "user"}
    return [question for question in questions if question.casefold().strip(" ?.") not in yours] or [""]


@torch.no_grad()
def _likeliest(base: GPT, x: Tensor, replayed: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities of the likeliest next ids, scaled to add up to 1, and those ids. Both are (B, T, _TOP)."""
    device = next(base.parameters()).device
    logits = base.logits(base.states(x.to(device))[replayed.to(device)]).float()
    top = logits.topk(min(_TOP, logits.size(-1)))
    p, ids = torch.zeros(*x.shape, top.values.size(1)), torch.zeros(*x.shape, top.values.size(1), dtype=torch.long)
    p[replayed], ids[replayed] = F.softmax(top.values, -1).cpu(), top.indices.cpu()
    return p, ids
