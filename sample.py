"""Generation: talk to a model, or let it continue a text.

    python sample.py                                                    # chat with runs/chat, or else try runs/base
    python sample.py --ckpt runs/base/ckpt_final.pt --prompt "import"   # continue a text

The model only gives logits for the next token. Generation is autoregressive: draw one token by those logits, append
it, and ask again. A chat is the same thing: the conversation so far, the special token that opens the assistant's turn,
and whatever the model adds until it draws <|end|>. From Python, use `load`, `complete` and `attention_maps`.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from model import GPT, Cache
from support import _sampling
from support._attention_maps import attention_maps  # noqa: F401  (for callers in Python)
from support._sampling import Sampling, load  # noqa: F401  (a Sampling has the settings under "How to draw a token")
from support.cli import terminal
from support.cli.console import note, run_script
from support.cli.settings import AUTO, Amount, Count, MachineSettings, Positive, Probability, Whole
from tokenizer import Chat, Tokenizer


@dataclass(frozen=True)
class Settings(MachineSettings):
    # What to write
    ckpt: str | None = None  # the checkpoint; without it, runs/chat/ckpt_final.pt, or else runs/base/ckpt_final.pt
    prompt: str | None = None  # without it, a chat model opens a conversation
    stdin: bool = False  # read all of standard input as one prompt, after --prompt if there is one
    chat: bool = AUTO  # reply to the prompt, or continue it; a fine-tuned model replies
    system: str | None = None  # a chat's system text
    samples: Count = 1  # how many texts to draw, in one batch
    # How to draw a token
    max_tokens: Count = 256  # stop after this many
    min_tokens: Whole = 0  # do not stop before this many
    temperature: Amount = AUTO  # divides the logits, and 0 takes the likeliest token: 0.8, or 0.3 in a chat
    top_k: Whole = 0  # draw from this many of the likeliest tokens only; 0 means all
    top_p: Probability = 1.0  # draw only from the likeliest tokens whose probabilities add up to this
    repetition_penalty: Positive = 1.0  # above 1, tokens that have been seen become less probable
    seed: Whole | None = None  # repeats a draw
    # Speed
    int8: bool = False  # quantise the weights to 8 bits: a large model writes faster on a CPU, and a little worse
    plain: bool = False  # run the textbook form of attention and RMSNorm, with no kernel


def probabilities(logits: Tensor, how: Sampling) -> Tensor:
    """Logits (B, V) to probabilities. A low temperature sharpens them, and top-k and top-p cut off the unlikely tail.

    Top-p is also called nucleus sampling (Holtzman et al. 2019, arXiv:1904.09751).
    """
    logits = (logits - logits.amax(-1, keepdim=True)) / max(how.temperature, 1e-30)
    if 0 < how.top_k < logits.size(-1):
        logits = logits.masked_fill(logits < logits.topk(how.top_k).values[:, -1:], -torch.inf)
    if how.top_p < 1:
        sorted_p, order = logits.softmax(-1).sort(descending=True)
        enough = sorted_p.cumsum(-1) - sorted_p >= how.top_p  # the likelier tokens reach top_p without this one
        logits = logits.masked_fill(enough.scatter(1, order, enough), -torch.inf)
    return logits.softmax(-1)


def penalize(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Lower the logits of the ids in `seen` (B, T), whichever their sign."""
    old = logits.gather(1, seen)
    return logits.scatter(1, seen, torch.where(old > 0, old / penalty, old * penalty))


class Past:
    """A KV cache, and the ids that it has read. Keeping it from one reply to the next is called prefix caching."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.cache: list[Cache] = []

    def rewind(self, model: GPT, prompt: list[int]) -> None:
        """Keep the ids that `prompt` starts with too. Their keys and values do not depend on what comes after them."""
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(self.ids, prompt, strict=False))
        self.ids = [token for token, _ in shared]
        if self.ids and isinstance(self.cache[0], Cache):  # a model without attention cannot go back
            for cache in self.cache:
                cache.length = len(self.ids)
        else:
            self.ids, self.cache = [], model.new_cache()


@torch.inference_mode()
def generate(
    model: GPT, prompt: list[int], how: Sampling, stop: Collection[int] = (), samples: int = 1, past: Past | None = None
) -> Iterator[list[int | None]]:
    """Yield the next id of each sample, or None for one that has drawn an id in `stop`."""
    device, context = next(model.parameters()).device, model.config.context
    generator = torch.Generator(device)
    generator.seed() if how.seed is None else generator.manual_seed(how.seed)
    model.eval()
    ids = torch.tensor([prompt] * samples, device=device)  # (B, T), growing
    past = past if past and samples == 1 else Past()
    past.rewind(model, prompt[-context:-1])  # the last id must be read in any case, for its logits
    new = ids[:, -context:][:, len(past.ids) :]
    done = [False] * samples
    for count in range(how.max_tokens):
        if len(past.ids) + new.size(1) > context:  # full: read the later half afresh, and go on from there
            past.rewind(model, [])
            new = ids[:, -max(1, context // 2) :]
        logits = model.forward(new, cache=past.cache)[0][:, -1].float()  # only the new ids are computed
        past.ids += new[0].tolist()
        if how.repetition_penalty != 1:
            logits = penalize(logits, ids[:, -context:], how.repetition_penalty)
        if count < how.min_tokens:
            logits[:, list(stop)] = -torch.inf
        if how.temperature == 0:
            new = logits.argmax(-1, keepdim=True)
        else:  # lay the probabilities end to end, and see where a random point falls
            ends = probabilities(logits, how).cumsum(-1)
            point = 1 - torch.rand(samples, 1, generator=generator, device=device)
            new = torch.searchsorted(ends, point * ends[:, -1:])
        ids = torch.cat([ids, new], 1)
        tokens = new[:, 0].tolist()
        done = [was or token in stop for was, token in zip(done, tokens, strict=True)]
        if all(done):
            return
        yield [None if was else token for was, token in zip(done, tokens, strict=True)]


def stream(
    model: GPT, tok: Tokenizer, prompt: list[int], how: Sampling, samples: int = 1, lead: str = ""
) -> Iterator[str]:
    """The first sample's text as it comes, then the others whole, each after `lead`. A special token ends one."""
    steps = generate(model, prompt, how, set(tok.markers.values()), samples)
    return _sampling.as_text(steps, tok, prompt, samples, lead)


def text_prompt(tok: Tokenizer, text: str, opening: str = "") -> list[int]:
    """A text starts as documents did in training, after <|endoftext|>.

    A model that has read only a few documents has hardly seen that token. With no text to go on, it does better
    after `opening`, which is how a paragraph ends in its corpus, such as ".\\n\\n".
    """
    if not text:
        return tok.encode(opening) or [tok["<|endoftext|>"]]
    return tok.encode(tok.spec.get("text_start", "<|endoftext|>"), allow_special=True) + tok.encode(text)


def chat_prompt(tok: Tokenizer, chat: Chat, context: int) -> list[int]:
    """Drop the oldest exchanges, but never the system text, until a third of the context is left for the reply."""
    system, turns = (chat[:1], chat[1:]) if chat[0]["role"] == "system" else ([], chat)
    turns = turns[-2 * context - 1 :]  # older ones cannot fit, so do not render them
    while len(ids := tok.render(system + turns, prompt=True)[0]) > context * 2 // 3 and len(turns) > 1:
        turns = turns[2:]
    if len(ids) > context:
        note(f"this message takes {len(ids)} tokens, and the model reads only the last {context}")
    return ids


def complete(model: GPT, tok: Tokenizer, prompt: str | Chat, how: Sampling | None = None) -> str:
    """What comes after a text, or the reply to a list of turns like [{"role": "user", "content": "Hi"}]."""
    ids = text_prompt(tok, prompt) if isinstance(prompt, str) else chat_prompt(tok, prompt, model.config.context)
    return "".join(stream(model, tok, ids, how or Sampling()))


def converse(model: GPT, tok: Tokenizer, start: Chat, how: Sampling) -> None:
    """Answer each message on standard input. The model's only memory is the conversation, which is in every prompt."""
    chat, past = list(start), Past()
    for message in terminal.messages(chat):  # commands such as /undo change `chat` in there
        chat.append({"role": "user", "content": message})
        ids = chat_prompt(tok, chat, model.config.context)
        steps = generate(model, ids, how, set(tok.markers.values()), past=past)
        chat.append({"role": "assistant", "content": terminal.print_reply(_sampling.as_text(steps, tok, ids))})


def main(argv: Sequence[str] | None = None) -> None:
    model, tok, opening, args = _sampling.start(Settings.parse(__doc__, argv))  # loads --ckpt, and fills in --chat
    how = _sampling.how(args.fill(temperature=0.3 if args.chat else 0.8))
    start = [{"role": "system", "content": args.system}] if args.system else []
    if not args.chat:
        ids = text_prompt(tok, args.prompt or "", opening)
        terminal.print_as_it_comes(stream(model, tok, ids, how, args.samples, lead=args.prompt or ""))
    elif args.prompt is not None:
        ids = chat_prompt(tok, [*start, {"role": "user", "content": args.prompt}], model.config.context)
        terminal.print_as_it_comes(stream(model, tok, ids, how, args.samples))
    else:
        converse(model, tok, start, how)


if __name__ == "__main__":
    run_script(main)
