"""Generation: talk to a model, or let it continue a text.

    python sample.py                                                    # chat with runs/chat, or else try runs/base
    python sample.py --ckpt runs/base/ckpt_final.pt --prompt "import"   # continue a text

The model only gives logits for the next token. Generation is autoregressive: draw one token by those logits, append
it, and ask again. At heart, `generate` below is this:

    for _ in range(max_tokens):
        logits = model(ids)        # 1. predict
        token = draw(logits)       # 2. draw
        ids = ids + [token]        # 3. append it, and ask again

A chat is the same thing: the conversation so far, the special token that opens the assistant's turn, and whatever the
model adds until it draws <|end|>.

Sections 2 and 3 are the whole idea, and the places to edit. The rest gets text in and out:

    main -> text_prompt, or converse -> chat_prompt      text to ids
         -> stream -> generate -> draw -> probabilities   ids to more ids, and those to text

From Python, use `load`, `complete` and `attention_maps`.
"""

import copy
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model import GPT, LAST, Cache, attend
from support import UserError, batched, checkpoint, int8, terminal
from support.console import note, run_script
from support.flags import AUTO, Count, Factor, File, Flags, Probability, PromptSettings, Temperature, Whole
from support.machine import Machine, can_cache, for_sampling
from tokenizer import Chat, Tokenizer

Ids = list[int]

# ---- 1. Settings. Each is a flag too: top_k is --top-k.


@dataclass(frozen=True)
class Sampling(Flags):
    # How to draw a token
    max_tokens: Count = 256  # stop after this many
    min_tokens: Whole = 0  # do not stop before this many
    temperature: Temperature = 0.8  # divides the logits, and 0 takes the likeliest token. sample.py chats at 0.3
    top_k: Whole = 0  # draw from this many of the likeliest tokens only; 0 means all
    top_p: Probability = 1.0  # draw only from the likeliest tokens whose probabilities add up to this
    repetition_penalty: Factor = 1.0  # above 1, tokens that have been seen become less probable
    seed: Whole | None = None  # repeats a draw

    def __post_init__(self) -> None:
        self.check_ranges()

    def ruled_out(self, count: int, special: Ids, not_first: Sequence[int]) -> Ids:
        """The ids that may not be drawn once `count` have been. Too early, those are the ones that end a text."""
        ids = []
        if count < self.min_tokens:
            ids += special
        if count == 0:
            ids += not_first
        return ids


@dataclass(frozen=True)
class Settings(Sampling, PromptSettings):  # PromptSettings adds --device, --int8, and how to read --prompts
    # What to write
    ckpt: str | None = None  # the checkpoint; without it, runs/chat/ckpt_final.pt, or else runs/base/ckpt_final.pt
    prompt: str | None = None  # without it, a chat model opens a conversation
    stdin: bool = False  # read all of standard input as one prompt, after --prompt if there is one
    prompts: File | None = None  # answer a file of prompts, one to a line or in a table, as JSON Lines
    chat: bool = AUTO  # reply to the prompt, or continue it; a fine-tuned model replies
    system: str | None = None  # a chat's system text; without it, the one that the model was tuned with
    samples: Count = 1  # how many texts to draw, in one batch


# ---- 2. Logits to a token


def probabilities(logits: Tensor, how: Sampling) -> Tensor:
    """Logits (B, V) to probabilities. A low temperature sharpens them, and top-k and top-p cut off the unlikely tail.

    Top-p is also called nucleus sampling (Holtzman et al. 2019, arXiv:1904.09751).
    """
    logits = logits - logits.amax(-1, keepdim=True)  # this changes no probability, and keeps the numbers small
    logits = logits / max(how.temperature, 1e-30)
    if 0 < how.top_k < logits.size(-1):
        lowest = logits.topk(how.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < lowest, -torch.inf)
    if how.top_p < 1:
        sorted_p, order = logits.softmax(-1).sort(descending=True)  # 0.5  0.3  0.15  0.05
        before = sorted_p.cumsum(-1) - sorted_p  # 0.0  0.5  0.8   0.95: a top_p of 0.7 keeps the first two
        in_tail = before >= max(how.top_p, 1e-30)
        in_tail = torch.zeros_like(in_tail).scatter(1, order, in_tail)  # undo the sorting
        logits = logits.masked_fill(in_tail, -torch.inf)
    return logits.softmax(-1)


def draw(logits: Tensor, how: Sampling, points: Tensor, texts: Sequence[Ids] = ()) -> Tensor:
    """Logits (B, V) to an id for each row (B, 1). `points` has a random number from 0 to 1 for each.

    Lay a row's probabilities end to end along a line, and take the id on which its point falls. That is what
    torch.multinomial does, but here each text brings its own random numbers, whatever else is in the batch.
    """
    logits = logits.float()
    penalty = how.repetition_penalty
    if penalty != 1:  # lower the logit of each id that is in the row's text already, whichever its sign
        for row, seen in zip(logits, texts, strict=True):
            old = row[seen]
            row[seen] = torch.where(old > 0, old / penalty, old * penalty)
    if how.temperature == 0:  # greedy decoding
        return logits.argmax(-1, keepdim=True)
    ends = probabilities(logits, how).cumsum(-1)  # 0.15 0.5 0.05 0.3 end at 0.15 0.65 0.7 1.0
    places = (1 - points.to(ends)) * ends[:, -1:]  # above 0 and at most the last end, so on an id that is possible
    return torch.searchsorted(ends, places)


# ---- 3. Generation


@torch.inference_mode()
def generate(
    model: GPT,
    tok: Tokenizer,
    prompt: Ids,
    how: Sampling,
    past: "Past | None" = None,  # the KV cache of a conversation's earlier turns
    not_first: Sequence[int] = (),  # ids that may not come first: see `heal`
) -> Iterator[int]:
    """Yield the ids that follow a prompt, one at a time. This is the loop of --prompt and of the chat."""
    model.eval()
    past = past or Past()
    rng = np.random.default_rng(how.seed)
    special = list(tok.special_tokens.values())  # any of these ends the text, as <|end|> ends a reply
    ids = fit_context(tok, prompt, model.config.context)
    for count in range(how.max_tokens):
        x, cache = past.unread(model, ids)  # usually just the newest id: the KV cache stands for the others
        logits, _ = model(x, cache=cache, at=LAST)  # 1. predict: (1, V)
        logits[:, how.ruled_out(count, special, not_first)] = -torch.inf  # usually none
        point = torch.from_numpy(rng.random((1, 1), np.float32))
        token = int(draw(logits, how, point, [ids]))  # 2. draw
        yield token
        if token in special:
            break
        ids = fit_context(tok, [*ids, token], model.config.context)  # 3. append it, and ask again
        if len(ids) > model.config.context:
            note("\n[this reply has filled the model's context]")
            break


class Past:
    """A KV cache (see model.Cache), and the ids that it has read.

    Once it has read 5 8 2, the text 5 8 2 9 costs only the work for the 9. Any other text starts a new cache.
    """

    def __init__(self) -> None:
        self.read: Ids = []
        self.cache: list[Cache] | None = None

    def unread(self, model: GPT, ids: Ids) -> tuple[Tensor, list[Cache] | None]:
        """The ids that the model has yet to read, as a batch of one row, and the cache that stands for the others."""
        start = len(self.read)
        goes_on = start < len(ids) and ids[:start] == self.read
        if not (self.cache and goes_on and self.cache[-1].length == start):  # Ctrl-C may have left it half filled
            start = 0
            self.cache = model.new_cache() if can_cache(model) else None  # some edits of model.py rule a cache out
        self.read = ids
        return torch.tensor([ids[start:]], device=model.embed.weight.device), self.cache


def fit_context(tok: Tokenizer, ids: Ids, context: int) -> Ids:
    """What to keep of ids that have outgrown the context.

    A text goes on from its later half. A conversation forgets its oldest exchanges, but never its system text, which
    comes before the first of them, nor its last message. So it may still be too long.
    """
    if len(ids) <= context:
        return ids
    user = tok.spec["chat"]["roles"]["user"][0]
    opening = tok.encode(user.rstrip(), allow_special=True)
    starts = [i for i in range(len(ids)) if ids[i : i + len(opening)] == opening]  # of each exchange
    if not starts:
        return ids[-max(1, context // 2) :]
    system = ids[: starts[0]]
    for start in starts:
        if len(system) + len(ids) - start <= context:
            break
    return system + ids[start:]


# ---- 4. Prompts to ids, and ids to text


def text_prompt(tok: Tokenizer, text: str, default: str = "") -> Ids:
    """A text starts as documents did in training, after <|endoftext|>. Without a text, `default` stands in for both."""
    separator = [tok["<|endoftext|>"]]
    if not text:
        return tok.encode(default) or separator
    start = tok.spec.get("text_start", "<|endoftext|>")  # an imported model may have another, or none
    first, *others = re.split(r"<\|endoftext\|>\n?", text)
    ids = tok.encode(start, allow_special=True) + tok.encode(first)
    for document in others:
        ids += separator + tok.encode(document)
    return ids


def chat_prompt(tok: Tokenizer, chat: Chat, context: int) -> Ids:
    """The conversation as the model was taught it, with the assistant's turn left open."""
    ids, _ = tok.render(chat, prompt=True)
    ids = fit_context(tok, ids, context)
    if len(ids) > context:
        lengths = f"takes {len(ids):,} tokens with any system text, and the model's context is {context:,}"
        raise UserError(f"the message {chat[-1]['content'][:30]!r}... {lengths}: shorten it")
    return ids


def heal(tok: Tokenizer, prompt: Ids) -> tuple[Ids, Ids]:
    """Token healing. Returns the ids that the model is to read, and those that it may not draw first.

    A space belongs to the token of the word after it, as in " cat". So after "the ", the model could hardly write a
    word. Take the space back, and let it draw any token that begins with one: it reads "the", and may draw " cat".
    """
    last = tok.token_bytes[prompt[-1]]
    if set(last) != set(b" ") or len(prompt) == 1:
        return prompt, []
    not_first = [token for token, piece in enumerate(tok.token_bytes) if not piece.startswith(last)]
    return prompt[:-1], not_first


def stream(model: GPT, tok: Tokenizer, prompt: Ids, how: Sampling, past: Past | None = None) -> Iterator[str]:
    """The text that follows a prompt, as it is drawn."""
    kept, not_first = heal(tok, prompt)
    tokens = generate(model, tok, kept, how, past, not_first)
    return terminal.as_text(tok, prompt, kept, tokens)


# ---- 5. The chat, and the script


def converse(model: GPT, tok: Tokenizer, chat: Chat, how: Sampling) -> None:
    """Answer each message on standard input. The model's only memory is the conversation, which is in every prompt."""
    past = Past()
    for message in terminal.messages(chat):  # commands such as /undo change `chat` in there
        with terminal.forgiving():  # a message that is too long does not end the chat
            turn = {"role": "user", "content": message}
            prompt = chat_prompt(tok, [*chat, turn], model.config.context)
            reply = terminal.print_as_it_comes(stream(model, tok, prompt, how, past), stoppable=True)
            chat += [turn, {"role": "assistant", "content": reply}]


def main(argv: Sequence[str] | None = None) -> None:
    args = Settings.parse(__doc__, argv)
    model, tok, saved = checkpoint.load(args.ckpt or checkpoint.default_path(), args.data)
    args = derive(args, saved.get("chat", False))
    model = for_sampling(model, args.device, args.dtype, args.plain)
    if args.int8:
        int8.quantize(model)

    def prompt_for(chat: Chat) -> Ids:
        if args.chat:
            return chat_prompt(tok, chat, model.config.context)
        # A model that has read only a few documents has hardly seen one begin. It does better to begin a paragraph.
        paragraph = saved.get("corpus", {}).get("opening", "")
        return text_prompt(tok, chat[-1]["content"], default=paragraph)

    system = [{"role": "system", "content": args.system}] if args.system else []
    if args.prompts:
        chats = batched.read_prompts(args)
        prompts = [prompt_for(chat) for chat in chats]
        batched.print_as_json(chats, complete_all(model, tok, prompts, args))
    elif args.chat and args.prompt is None:
        converse(model, tok, system, args)
    else:
        text = args.prompt or ""
        prompt = prompt_for([*system, {"role": "user", "content": text}])
        lead = "" if args.chat else text
        if args.samples == 1:
            terminal.print_as_it_comes(stream(model, tok, prompt, args), lead)
        else:
            terminal.print_samples(complete_all(model, tok, [prompt] * args.samples, args), lead)


def derive(args: Settings, can_chat: bool) -> Settings:
    """Fill in the settings that were left open."""
    args = args.fill(chat=can_chat)
    args = args.unless_given(max_tokens=max(args.max_tokens, args.min_tokens))
    if args.chat:
        args = args.unless_given(temperature=0.3)
    if args.stdin:
        args = replace(args, prompt=terminal.whole_input(args.prompt, args.chat))
    terminal.check_flags(args)
    return args


# ---- 6. Many prompts at once


def continue_all(model: GPT, tok: Tokenizer, prompts: Sequence[Ids], how: Sampling, **options: Any) -> list[Ids]:
    """For --prompts and --samples. For one token a model must read all its weights, and a batch shares that cost.

    support/batched.py has a loop of its own, with a row for each prompt. It draws with `draw`, above.
    """
    return batched.generate(model, tok, prompts, how, draw, fit_context, **options)


def complete_all(model: GPT, tok: Tokenizer, prompts: Sequence[Ids], how: Sampling) -> Iterator[str]:
    """`stream` for many prompts: the text that follows each."""
    return batched.complete(tok, prompts, functools.partial(continue_all, model, tok, how=how), heal)


# ---- 7. From Python


def load(path: str | Path, device: str | None = "cpu") -> tuple[GPT, Tokenizer]:
    """A checkpoint's model, ready to generate with, and its tokenizer. A `device` of None means the best one here."""
    model, tok, _ = checkpoint.load(path)
    model.to(Machine(device, alone=True).device)
    return model.eval(), tok


def complete(model: GPT, tok: Tokenizer, prompt: str | Chat, how: Sampling | None = None) -> str:
    """What comes after a text, or the reply to a list of turns like [{"role": "user", "content": "Hi"}]."""
    if isinstance(prompt, str):
        ids = text_prompt(tok, prompt)
    else:
        ids = chat_prompt(tok, prompt, model.config.context)
    return "".join(stream(model, tok, ids, how or Sampling()))


@torch.no_grad()
def attention_maps(model: GPT, ids: Sequence[int]) -> Tensor:
    """(blocks, heads, T, T): how much each position (a row) attends to each other (a column)."""
    maps = []

    def attend_and_record(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        one_hot = torch.eye(len(ids)).to(v)  # with these for values, attention returns its weights
        maps.append(attend(q, k, one_hot, mask)[0])
        return attend(q, k, v, mask)

    twin = copy.deepcopy(model).eval()  # so that `model` stays as it is
    for block in twin.blocks:
        block.attn.attend = attend_and_record  # type: ignore[union-attr]
    x = torch.as_tensor(ids, device=model.embed.weight.device)
    twin(x[None], at=LAST)
    return torch.stack(maps)


if __name__ == "__main__":
    run_script(main)
