"""T5: turn one text into another, on one device or split across several.

    python -m extras.t5 generate google/flan-t5-small --prompt "translate English to German: The house is wonderful."
    python -m extras.t5 finetune google/flan-t5-small --chats pairs.csv --out runs/t5
    torchrun --nproc-per-node 4 -m extras.t5 finetune google/flan-t5-small --chats pairs.csv --out runs/t5 --mesh 2,2

The encoder reads the prompt once, and the decoder writes the reply a token at a time, as a GPT does. The model is in
t5_model.py. Under torchrun, `--mesh` shares out the rows and the model: see mesh.py.
"""

import itertools
import math
import os
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import sample
from extras import t5_model
from extras.mesh import Mesh, MeshSettings, run_command
from support import UserError, chats, files, flags, hub, splits
from support.console import blaming, need, note, progress, run_script, show
from support.files import check_lost
from support.flags import Amount, Count, Fraction, Positive, Probability, Whole
from support.readers.messages import is_learned
from tokenizer import Chat
from train import lr_factor, shuffled


@dataclass(frozen=True)
class Generating(MeshSettings):
    # What to write
    system: str | None = None  # the system text, if the model was tuned with one
    max_tokens: Count = 256  # stop after this many
    temperature: Amount = 0.0  # 0 always takes the likeliest token
    top_k: Whole = 0  # draw from this many of the likeliest tokens only; 0 means all
    top_p: Probability = 1.0  # draw only from the likeliest tokens whose probabilities add up to this
    seed: Whole | None = None  # repeats a draw


@dataclass(frozen=True)
class FineTuning(flags.TableSettings, MeshSettings):  # TableSettings adds --columns, --encoding and --allow-skips
    # The data
    context: Count = 2048  # the most tokens in a prompt, and in a reply
    val_frac: Fraction = 0.03  # the share of the chats to hold out
    # The training
    steps: Count | None = None  # updates to make
    epochs: Positive | None = None  # or passes over the data; without either 4, within 60 to 2,000 steps, or at least 1
    batch: Count = 16  # pairs in a step, over all devices
    micro_batch: Count | None = None  # pairs at a time on a device: fewer need less memory
    lr: Positive = 1e-3  # AdamW's peak learning rate
    dropout: Fraction | None = None  # without it, the model's own
    seed: Whole = 0  # of the order of the pairs, and of dropout


class Pair(NamedTuple):
    source: list[int]  # the ids to read
    target: list[int]  # the ids to write
    reply: str  # the target as it was typed


# ---- 1. The model, its tokenizer, and generation
class Pretrained:
    """A T5 and its tokenizer, from a hub name or a folder in the Hugging Face layout, placed on a mesh."""

    def __init__(self, name: str | Path, mesh: Mesh, decoder: bool = True, **changes: Any) -> None:
        transformers = need("transformers")
        folder = hub.folder(name)
        self.mesh, self.config = mesh, hub.config(folder)
        self.start = self.config.get("decoder_start_token_id") or 0
        weights = hub.weights(folder)
        self.model = t5_model.from_hugging_face(self.config, weights, decoder, **changes)
        with blaming(f"{name} has no readable tokenizer"):
            if {"tokenizer.json", "spiece.model"}.isdisjoint(os.listdir(folder)):
                raise UserError("it needs a tokenizer.json or a spiece.model")  # transformers would make an empty one
            self.tok = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if mesh.shards > 1:
            t5_model.shard(self.model, mesh.grid["model"])
        self.model.to(mesh.device)  # after the cut, so that a device never has to hold the whole

    def encode(self, text: str) -> list[int]:
        return self.tok.encode(files.clean(text), verbose=False)

    def source(self, turns: Chat) -> list[int]:
        """T5 has no special tokens for roles. A lone question stands as it is; several turns are labelled in words."""
        if len(turns) == 1:
            return self.encode(turns[0]["content"])
        return self.encode(" ".join(f"{turn['role']}: {turn['content']}" for turn in turns))

    def cannot_read(self, ids: list[int]) -> bool:
        return ids.count(self.tok.unk_token_id) > len(ids) / 10  # a stray sign does no harm

    def save(self, out: Path) -> None:
        """Every process calls this, and the first one writes. config.json comes last: with it, a folder is whole."""
        weights = t5_model.to_hugging_face(self.model)
        for key in self.config.keys() & {"dtype", "torch_dtype"}:
            self.config[key] = "float32"
        self.config.pop("_name_or_path", None)  # the folder, with its user's name, from which it was once loaded

        def write() -> None:
            self.tok.save_pretrained(out)
            with files.replacing(out / "model.safetensors") as file:
                file.write(need("safetensors.torch").save(weights, {"format": "pt"}))
            files.write_json(out / "config.json", self.config, indent=2)

        self.mesh.on_rank_zero(write)

    def generate(self, sources: list[list[int]], how: sample.Sampling) -> list[str]:
        """A reply to each source. The shards of a model must draw alike, so seed torch alike in them."""
        lengths = [len(source) for source in sources]
        written = self.mesh.map(lambda some: self._write(some, how), sources, lengths, most=64)
        if any(self.tok.eos_token_id not in ids for ids in written):
            note(f"a reply was cut short at {how.max_tokens} tokens")
        return self.tok.batch_decode(written, skip_special_tokens=True)

    @torch.no_grad()
    def _write(self, sources: list[list[int]], how: sample.Sampling) -> list[list[int]]:
        """Once the encoder has read the prompts, the decoder is a language model like any other."""
        model, end = self.model.eval(), self.tok.eos_token_id
        source, mask = self.mesh.padded(sources)
        memory = model.encode(source, mask)
        cache = model.new_cache()
        x = source.new_full((len(sources), 1), self.start)
        has_ended = torch.zeros_like(x).bool()
        written: list[torch.Tensor] = []
        while len(written) < how.max_tokens and not has_ended.all():
            logits = model.decode(x, memory, mask, cache)[:, -1]
            x = sample.draw(logits, how, torch.rand(x.shape))
            x[has_ended] = end  # a finished row waits for the others
            has_ended = x == end
            written.append(x)
        return torch.cat(written, 1).tolist()


def _generate(args: Generating, mesh: Mesh, model: str, prompt: list[str]) -> None:
    t5 = Pretrained(model, mesh)
    system = [{"role": "system", "content": args.system}] if args.system else []
    sources = [t5.source([*system, {"role": "user", "content": text}]) for text in prompt]
    if any(map(t5.cannot_read, sources)):
        raise UserError("over a tenth of a prompt is characters that T5 lacks, such as {, < and most non-Latin text")
    seed = mesh.on_rank_zero(torch.seed) if args.seed is None else args.seed
    torch.manual_seed(hash((seed, mesh.rank)))
    how = sample.Sampling(args.max_tokens, temperature=args.temperature, top_k=args.top_k, top_p=args.top_p)
    for reply in t5.generate(sources, how):
        show(reply)


# ---- 2. Fine-tuning
def _pairs(t5: Pretrained, conversations: list[Chat], context: int, allow_skips: bool) -> list[Pair]:
    """Each reply that is to be learned, with all that came before it."""
    pairs, total, lost = [], 0, Counter[str]()
    for chat in conversations:
        for i, turn in enumerate(chat):
            if not is_learned(turn):
                continue
            total += 1
            source = t5.source(chat[:i])
            target = t5.encode(turn["content"])
            if len(target) > context:  # half a reply would teach the model not to stop
                lost["replies too long"] += 1
            elif t5.tok.unk_token_id in target:
                lost["replies with characters that T5 lacks"] += 1
            else:
                if len(source) > context:  # the question is at one end or the other, so the middle goes
                    del source[context // 2 : -context // 2]
                    lost["prompts cut in the middle"] += 1
                elif t5.cannot_read(source):
                    lost["prompts with many characters that T5 lacks"] += 1
                pairs.append(Pair(source, target, turn["content"]))
    if lost:
        what = f"{lost.total():,} of {total:,} pairs lose text ({', '.join(f'{n:,} {why}' for why, n in lost.items())})"
        check_lost(lost.total(), total, what, "Pass a larger --context, or avoid {, < and non-Latin text", allow_skips)
        note(what)
    return pairs


def _backward(t5: Pretrained, batch: list[Pair], micro_batch: int | None) -> float:
    """The batch's mean loss. Each group of processes is left with the gradients of its own rows."""
    model, mesh = t5.model.train(), t5.mesh
    targets = sum(len(pair.target) for pair in batch)
    mine = batch[mesh.rank :: mesh.replicas]
    lengths = [len(pair.source + pair.target) for pair in mine]
    loss = torch.zeros((), device=mesh.device)
    for rows in mesh.batches(lengths, micro_batch):
        source, mask = mesh.padded(mine[i].source for i in rows)
        y, real = mesh.padded(mine[i].target for i in rows)
        x = F.pad(y, (1, -1), value=t5.start)  # moved one place to the right, so that each id predicts the next
        logits = model(source, mask, x)
        part = F.cross_entropy(logits[real], y[real], reduction="sum") / targets
        part.backward()
        loss += part.detach()
    return mesh.add_up(loss, "data").item()


@torch.no_grad()
def _add_up_and_clip(t5: Pretrained) -> float:
    """Sum the groups' gradients, and scale them down to a norm of 1 if it is larger. Returns the norm as it was."""
    mesh, gradients = t5.mesh, []
    squares = torch.zeros((), device=mesh.device)
    for p in t5.model.parameters():
        gradient: Any = p.grad
        copies = mesh.shards  # a weight that every shard holds must count once
        if hasattr(gradient, "to_local"):  # it is a DTensor, of which this shard has a piece
            gradient, copies = gradient.to_local(), 1
        gradients.append(mesh.add_up(gradient, "data"))
        squares += gradient.norm() ** 2 / copies
    norm = mesh.add_up(squares, "model").sqrt().item()
    for gradient in gradients:
        gradient /= max(1.0, norm)
    return norm


def _epochs(pairs: list[Pair], seed: int) -> Iterator[Pair]:
    """The pairs again and again, in a new order each time."""
    for epoch in itertools.count():
        for i in shuffled(len(pairs), seed, epoch):
            yield pairs[i]


def _fit(t5: Pretrained, pairs: list[Pair], steps: int, args: FineTuning, out: Path) -> None:
    """train.py's loop in small. Its own step cannot serve: torch's clipping wants weights of one kind."""
    groups = [{"params": p} for p in t5.model.parameters()]  # a group cannot mix sharded weights with whole ones
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    torch.manual_seed(hash((args.seed, t5.mesh.rank)))  # dropout must be alike in the processes that share a model
    stream = _epochs(pairs, args.seed)
    warmup, tenth = min(20, steps // 10), math.ceil(steps / 10)
    losses, saved_at = [], time.monotonic()
    for step in progress(iterable=range(steps), unit="step"):
        batch = list(itertools.islice(stream, args.batch))
        loss = _backward(t5, batch, args.micro_batch)
        norm = _add_up_and_clip(t5)
        if not math.isfinite(loss + norm):
            raise UserError(f"the loss or its gradient is not finite at step {step}: try a lower --lr")
        for group in optimizer.param_groups:
            group["lr"] = args.lr * lr_factor(step, steps, warmup=warmup)
        optimizer.step()
        optimizer.zero_grad()

        losses.append(loss)
        is_last = step + 1 == steps
        if len(losses) % tenth == 0 or is_last:
            recent = statistics.mean(losses[-tenth:])
            note(f"step {step + 1:,}: loss {recent:.4f}")
            if recent > 2 * losses[0] + 1:
                raise UserError(f"the loss rose from {losses[0]:.2f} to {recent:.2f}: try a lower --lr")
        is_due = time.monotonic() - saved_at > 180  # a long run that is stopped leaves something to use
        if is_last or t5.mesh.any([is_due])[0]:
            t5.save(out)
            saved_at = time.monotonic()


def _score(t5: Pretrained, val: list[Pair]) -> None:
    """The share of replies that the model writes word for word."""
    longest = max(len(pair.target) for pair in val)
    greedy = sample.Sampling(longest + 1, temperature=0)
    written = t5.generate([pair.source for pair in val], greedy)
    right = 0
    for ours, pair in zip(written, val, strict=True):
        right += ours.split() == pair.reply.split()
    show(f"exact match: {right / len(val):.1%} of {len(val):,} held-out replies")


def _finetune(args: FineTuning, mesh: Mesh, model: str, paths: list[str], out: Path) -> None:
    def read(split: str) -> list[Chat]:
        if out.is_file() or any(out.glob("*")):
            raise UserError(f"{out} is already in use: move it, or choose another --out")
        found = []
        for path in paths:
            found += chats.read(path, args.encoding, columns=args.columns, allow_skips=args.allow_skips, split=split)
        return found

    if args.steps and args.epochs:
        raise UserError("--steps is not allowed with --epochs: give one of them")
    if args.batch < mesh.replicas:
        raise UserError(f"a batch of {args.batch} rows cannot feed {mesh.replicas} groups of processes: raise --batch")
    conversations, published = mesh.on_rank_zero(lambda: (read("train"), read("validation")))
    share = 0 if published else args.val_frac
    conversations, held = splits.hold_out(conversations, share, {})
    held = splits.untrained_replies(published + held, conversations)  # chats that differ may share an exchange

    changes: dict[str, Any] = {} if args.dropout is None else {"dropout": args.dropout}
    t5 = Pretrained(model, mesh, **changes)
    train = _pairs(t5, conversations, args.context, args.allow_skips)
    val = _pairs(t5, held, args.context, args.allow_skips or not published)
    if not train:
        raise UserError("no pair is left to train on: pass a larger --context")
    epoch = len(train) / args.batch  # in steps
    length = max(60, epoch, min(4 * epoch, 2000))
    if args.epochs:
        length = args.epochs * epoch
    steps = args.steps or math.ceil(length)

    out.mkdir(parents=True, exist_ok=True)  # to find out now if it cannot be written
    note(f"{len(train):,} pairs, {len(val):,} held out: {steps:,} steps of {args.batch} on {mesh}")
    _fit(t5, train, steps, args, out)
    note(f"saved {out}")
    if val:
        _score(t5, val)


def main(argv: Sequence[str] | None = None) -> None:
    generate, finetune = flags.Parser(__doc__), flags.Parser(__doc__)
    for parser in (generate, finetune):
        parser.add_argument("model", help="a T5's hub name or folder")
    generate.add_argument("--prompt", action="append", required=True, help="may be repeated, for a line of output each")
    finetune.add_argument("--chats", dest="paths", nargs="+", required=True, help="any files or URLs that sft.py reads")
    finetune.add_argument("--out", type=Path, required=True, help="a new folder, for the model")
    run_command(__doc__, argv, generate=(_generate, Generating, generate), finetune=(_finetune, FineTuning, finetune))


if __name__ == "__main__":
    run_script(main)
