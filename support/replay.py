"""Replay: while a chat model learns your chats, hold it to what it used to say in others.

Before the first step, its probabilities are noted for each token of their replies. Each row of a batch then brings a
few of them along, and their loss is the KL divergence from what was noted: 0 for as long as the model is unchanged.

There is a set of such chats for each earlier fine-tuning, which that run's folder keeps. An imported model also writes
a set of its own, since a good chat model can write both sides of a chat (Xu et al. 2024, arXiv:2406.08464).
"""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import json
import math
import random
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import sample
from model import ALL, GPT
from support import UserError, chats, files, splits
from support.checkpoint import Start
from support.console import is_rank_zero, note
from support.readers.messages import as_context, is_learned
from support.replies import padded, questions, turn
from support.saving import TAUGHT, Saver
from tokenizer import Chat, Tokenizer
from train import Batch, Loss, Rows, where_needed

_OPENINGS = (  # how the questions begin. None names a topic: the model chooses those
    "What is the|Who was|How many|Where is|Which|When did|Why do|What does|Who is|How do|"
    "Is|What are|Can you|In which|Do|Write a|How much|Tell me|What|Where do"
).split("|")
_QUESTION_TOKENS, _TOKENS = 12, 36  # the most in a question after its opening, and in a question and its reply
_DRAWS = 3  # of each question
_MOST = 2048  # chats in a set
NOTED_IDS = 32  # at each position. All the others count as one

# ---- The loss


def added_to(
    rows: Rows, loss: Loss, model: GPT, yours: list[Chat], start: Start, saver: Saver, weight: float | None = None
) -> tuple[Rows, Loss]:
    """Rows that each bring some of the model's own chats, and the stage's `loss` with their KL added.

    DPO and RL give that a `weight`. They are to change the manner, so only the first sentences count, with the facts.
    """
    args = saver.args
    is_sft = weight is None
    sets = saver.remembered("replayed", lambda: _own_chats(model, yours, start, args, is_sft))
    if not is_sft:
        sets = [_first_sentences(own, start.tok) for own in sets]

    def take(numbers: np.ndarray) -> Batch:
        batch = rows.take(numbers)
        for i, own in enumerate(sets):
            count, length = own["x"].shape
            per_row = _per_row(args, len(sets), length)
            chosen = numbers[:, None] * per_row + np.arange(per_row)
            for name in own:
                batch[f"own{i}_{name}"] = own[name][chosen % count]  # (B, per_row, ...)
        return batch

    def loss_with_replay(model: GPT, batch: Batch, args: Any) -> dict[str, Tensor]:
        losses = loss(model, batch, args)
        total = 0
        for i, own in enumerate(sets):
            brought = {name: batch[f"own{i}_{name}"].flatten(0, 1) for name in own}
            total += divergence(model, **brought)
        kl = total / batch["loss_mask"].sum()
        losses["kl" if is_sft else "replay_kl"] = kl
        losses["loss"] = losses["loss"] + (weight or 1) * kl  # in sft.py, a token weighs as much as one of yours
        return losses

    return Rows(rows.size, take), loss_with_replay


def divergence(model: GPT, x: Tensor, replayed: Tensor, base_ids: Tensor, base_p: Tensor) -> Any:
    """The sum, over the replayed tokens, of p * log(p / q): p is what was noted, and q what the model predicts now."""
    logits, at = needed_logits(model, x, replayed)
    log_q = logits.log_softmax(-1)
    log_q = log_q.gather(-1, base_ids[at].long())
    p = base_p[at]
    kl = F.kl_div(log_q, p, reduction="none").sum(-1)
    q_rest = _rest(log_q.exp())
    kl += F.kl_div(q_rest.log(), _rest(p), reduction="none")
    kl = F.threshold(kl, 1e-5, 0.0)  # less is rounding, which Adam would turn into a full step for a rare token
    return (kl * replayed[at]).sum()


def needed_logits(model: GPT, x: Tensor, mask: Tensor) -> tuple[Tensor, Any]:
    """The logits of padded rows (B, T), in float32, and the index of their positions: at least those of the mask."""
    at = where_needed(mask)
    if at is not ALL:  # a CPU also skips the padding that all these rows have
        end = at.any(0).cumsum(0).argmax() + 1
        x = x[:, :end]
        at = at.nonzero(as_tuple=True)
    logits, _ = model(x, at=at)
    return logits.float(), at


def _rest(noted: Tensor) -> Tensor:
    """The probability of all the ids that were not noted. Without it, an unchanged model would have a gradient."""
    return (1 - noted.sum(-1)).clamp(min=1e-6)


def _per_row(args: Any, sets: int, length: int) -> int:
    tokens = args.replay * args.context / sets
    return max(1, round(tokens / length))


def _first_sentences(own: Batch, tok: Tokenizer) -> Batch:
    is_end = [piece.rstrip(b" ").endswith((b".", b"!", b"\n")) for piece in tok.token_bytes]
    in_reply = own["replayed"].roll(1, 1)  # "replayed" marks the position before each token of the reply
    ends = torch.tensor(is_end)[own["x"]] & in_reply
    in_first = ends.cumsum(1) == 0
    return own | {"replayed": own["replayed"] & in_first}


# ---- The chats


def _own_chats(model: GPT, yours: list[Chat], start: Start, args: Any, with_later_turns: bool) -> list[Batch]:
    tok, rows = start.tok, args.steps * args.batch
    sets = earlier_chats(yours, start, args)
    lengths = [max(args.context, 256)] * len(sets)
    if start.imported or not _taught(start, args):
        system = _system_turn(statistics.mode(map(splits.system_text, yours)))  # that is how the model will be asked
        empty_prompt, _ = tok.render([*system, turn("user", "")], prompt=True)
        length = len(empty_prompt) + _TOKENS
        count = rows * _per_row(args, len(sets) + 1, length)
        count = min(_MOST, math.ceil(count / 2))  # so a run meets each of them twice
        written = _write(model, tok, system, count, length, args.seed)
        sets += _without(yours, [written])
        lengths.append(length + 128 if with_later_turns else length)
    note(f"replaying {len(splits.joined(sets)):,} chats, to keep what the model knows. --replay 0 turns this off")

    noted = []
    for own, length in zip(sets, lengths, strict=False):
        length = min(length, model.config.context)
        needed = min(_MOST, rows * _per_row(args, len(sets), length))
        if with_later_turns:
            own = _among(yours, own, needed, args.seed)
        noted.append(_noted(model, tok, own[:needed], length))
    return noted


def _system_turn(text: str | None) -> Chat:
    return [turn("system", text)] if text else []


def _write(model: GPT, tok: Tokenizer, system: Chat, count: int, length: int, seed: int) -> list[Chat]:
    """The model finishes some questions, and answers them in what is left of `length` tokens.

    Each question is the shortest of a few draws, since it is the short ones that look like yours.
    """
    note(f"the model is writing {count:,} chats of its own")
    openings = list(itertools.islice(itertools.cycle(_OPENINGS), count))
    prompts = []
    for words in openings:
        opening = turn("user", words)
        _, _, closing = tok.encode_turn(opening)
        ids, _ = tok.render([*system, opening])
        prompts += [ids[: len(ids) - len(closing)]] * _DRAWS  # the user's turn, left open
    ends = [token for token, piece in enumerate(tok.token_bytes) if b"?" in piece or b"\n" in piece]
    inventing = sample.Sampling(max_tokens=_QUESTION_TOKENS, temperature=0.8, seed=seed)
    drawn = map(tok.text, sample.continue_all(model, tok, prompts, inventing, also_stop=ends))
    written = []
    for words in openings:
        question = words + min(itertools.islice(drawn, _DRAWS), key=len)
        written.append([*system, turn("user", question.strip())])

    prompts = [tok.render(chat, prompt=True)[0] for chat in written]
    greedy = sample.Sampling(max_tokens=_TOKENS, temperature=0)
    replies = sample.continue_all(model, tok, prompts, greedy)
    for chat, prompt, ids in zip(written, prompts, replies, strict=True):
        reply = tok.text(ids[: length - len(prompt)])
        chat.append(turn("assistant", reply))
    note(f"one of them: {chat[-2]['content']} [{reply}]")
    return written


def _without(yours: list[Chat], sets: list[list[Chat]]) -> list[list[Chat]]:
    """The sets without their replies to what your chats ask too. The old reply would work against your new one."""
    asked = questions(yours)
    kept = []
    for own in copy.deepcopy(sets):
        for question, reply in itertools.pairwise(splits.joined(own)):
            if splits.words(question["content"]) in asked:
                reply.update(as_context(reply))
        kept.append([chat for chat in own if any(map(is_learned, chat))])
    return list(filter(None, kept))


def _among(yours: list[Chat], own: list[Chat], count: int, seed: int) -> list[Chat]:
    """Conversations of two of the model's chats and the beginnings of one or two of your exchanges, in any order.

    Otherwise the model would keep its answers only until it had been asked a question of yours.
    """
    rng = random.Random(seed)
    conversations = []
    for first in itertools.islice(itertools.cycle(own), count):
        parts = [first, rng.choice(own)]
        for chat in rng.choices(yours, k=rng.randint(1, 2)):
            beginnings = [turn(one["role"], one["content"][:80]) for one in chat[-2:]]
            parts.append(list(map(as_context, beginnings)))
        rng.shuffle(parts)
        turns = [one for one in splits.joined(parts) if one["role"] != "system"]
        conversations.append(_system_turn(splits.system_text(first)) + turns)
    return conversations


@torch.no_grad()
def _noted(model: GPT, tok: Tokenizer, own: list[Chat], length: int) -> Batch:
    """A row for each chat, with the model's probabilities. Noting them now spares a second copy of the model."""
    examples = [np.array(tok.render(chat)) for chat in own]
    batch = padded([example[:, : length + 1] for example in examples])
    x, replayed = batch["x"], batch["loss_mask"] == 1
    base_p = torch.zeros(*x.shape, NOTED_IDS)
    base_ids = base_p.int()
    device = model.eval().embed.weight.device
    for first in range(0, len(x), 4):
        rows = slice(first, first + 4)
        at = replayed[rows]
        logits, _ = model(x[rows].to(device), at=at)
        p, ids = logits.float().softmax(-1).topk(NOTED_IDS)
        base_p[rows][at] = p.cpu()
        base_ids[rows][at] = ids.int().cpu()
    return {"x": x, "replayed": replayed, "base_ids": base_ids, "base_p": base_p}


# ---- What the model was taught before. Its run's folder keeps that, and the checkpoint, which may be shared, does not.


def can_chat(args: Any, start: Start) -> bool:
    if args.replay and not start.content.get("chat"):
        raise UserError(f"--replay needs a model that can chat already, and {args.base} cannot: leave it out")
    _taught(start, args)  # a fault in their file must show before the run, and not as it is saved
    return bool(start.content.get("chat"))


def usual_amount(args: Any, start: Start) -> float:
    """Of replay, in sft.py. A small model cannot write its own questions, and forgets sooner, so it needs more."""
    if not can_chat(args, start) or args.replay is not None:
        return 0.0
    has_no_chats_to_keep = start.imported and start.content.get("stage") not in ("sft", "extras.lora")
    if not (has_no_chats_to_keep or _taught(start, args)):
        problem = f"{args.base} would forget its answers: there is no {TAUGHT} beside it, with the chats that it knows"
        remedy = f"Put that file there, or add those chats to --chats and pass --replay {0.5 if start.imported else 0}"
        raise UserError(f"{problem}.\n{remedy}.")
    if start.imported:
        return 0.5
    amount = 3072 / (args.batch * args.context)  # a step on a few short chats needs as many replayed tokens as any
    return round(min(16.0, max(1.0, amount)), 2)


def earlier_chats(yours: list[Chat], start: Start, args: Any) -> list[list[Chat]]:
    """Some of the chats of each fine-tuning that the model of --base has had, as far as `yours` leave them true."""
    return _without(yours, _taught(start, args))


def _taught(start: Start, args: Any) -> list[list[Chat]]:
    sources = start.content.get("sources")  # digests of the latest one's data
    if sources and not start.resumed and "taught" not in start.memory:
        path = Path(args.base).with_name(TAUGHT)
        if path.exists():
            start.memory["taught"] = _read_taught(path, sources)
        else:
            start.memory["taught"] = _read_again(start, args.data)
    return start.memory.get("taught", [])


def _read_taught(path: Path, sources: list[str]) -> list[list[Chat]]:
    problem = "is damaged, or belongs to another checkpoint: put the right one there, or move it away"
    with contextlib.suppress(ValueError, LookupError, TypeError):
        kept = json.loads(path.read_bytes())
        if kept["flatgpt_taught"] > 1:
            problem = "is from a newer flatgpt: update with `git pull`"
        elif kept["digest"] == files.digest_of([sources, kept["runs"]]):
            return kept["runs"]
    raise UserError(f"{path} {problem}")


def _read_again(start: Start, data: str) -> list[list[Chat]]:
    """The chats of the files that a checkpoint's settings name, if they are still the very ones that it was taught."""
    theirs = start.content["args"]
    options = theirs.get("encoding"), data, theirs.get("columns"), theirs.get("system")
    found = []
    with contextlib.suppress(UserError), contextlib.redirect_stderr(io.StringIO()):
        for name in theirs.get("chats") or [Path(data, "chats.jsonl")]:
            if Path(name).is_file():  # a stranger's checkpoint must not make us fetch a URL, or search a folder
                found += chats.read(name, *options, allow_skips=True)
    is_the_same = files.digest_of(found, digits=64) in start.content["sources"]
    return [_some(found, theirs.get("system"))] if is_the_same else []


def keep_taught(new: list[Chat], start: Start, saver: Saver) -> None:
    """Leave the earlier chats and the `new` ones beside the final checkpoint, for the next fine-tuning."""
    runs = earlier_chats(new, start, saver.args)
    if new:
        runs.append(_some(new, start.tok.spec["chat"]["system"]))
    kept = {"flatgpt_taught": 1, "digest": files.digest_of([start.sources, runs]), "runs": runs}
    if is_rank_zero():
        files.write_json(saver.out / TAUGHT, kept)


def _some(found: list[Chat], system: str | None) -> list[Chat]:
    """A sample, without the model's default system text. A later run may change that, and will ask with the new one."""
    some = random.Random(0).sample(found, min(_MOST, len(found)))
    usual = turn("system", system)
    return [chat[1:] if chat[0] == usual else chat for chat in some]
