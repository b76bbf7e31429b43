"""Pretraining: learn to predict the next token of a text.

    python train.py                                 # on Python's own library
    python train.py --text my_books/ --minutes 10   # on your files, for about that long
    python train.py --resume                        # go on after Ctrl-C or a crash
    python train.py --plain --optimizer adamw       # the textbook run, with no speed trick and no Muon

Cut the text into rows of tokens. Take a batch of rows, measure how surprised the model is by each next token, and move
every weight a little towards less surprise. Repeat, with smaller moves at the end. Later stages run the same loop.

The hyperparameters come first. Each is a flag too (`lr_embed` is --lr-embed), and `derive` fills in those left at AUTO.
On a first reading, skip `derive`: a number in brackets is its choice on a CPU. Read text_rows, next_token_loss and fit.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import sample
from model import GPT, QKV
from muon import Muon
from support import _kernels
from support._optimizers import AdamW, Combined
from support._released import train_step, with_shortlist  # noqa: F401  (for older scripts only)
from support.cli.console import run_script, show
from support.cli.settings import AUTO, Amount, Count, File, Fraction, Positive, RunSettings, Share, TextSettings, Whole
from support.corpus import Corpus
from support.machine import Machine, get_device  # noqa: F401  (scripts take get_device from here)
from support.runs import pretraining, resume
from support.runs.run import Run
from support.shortcuts import sampled_softmax
from support.shortcuts.bigram_start import start_from_counts
from tokenizer import Tokenizer


@dataclass(frozen=True)
class Training(RunSettings):  # RunSettings adds the folders, the device, --compile and --resume
    # Optimization
    steps: Count = AUTO  # updates to make (1,056)
    epochs: Positive | None = None  # or passes over the data, which may be a fraction
    context: Count = AUTO  # tokens in a row (128)
    batch: Count = AUTO  # rows in a step, over all devices (8)
    optimizer: Literal["muon", "adamw", "sgd"] = "muon"  # for the blocks' matrices; an imported model gets adamw
    lr: Positive = AUTO  # the peak learning rate of the blocks' matrices (0.015)
    lr_embed: Amount = AUTO  # the peak learning rate of the embeddings and the RMSNorm weights (0.004)
    warmup: Whole = AUTO  # steps over which the learning rate rises to its peak (20)
    cooldown: Share = 0.7  # the share of the steps, at the end, over which it falls to zero
    grad_clip: Amount = 1.0  # a gradient with a larger norm is scaled down to this; 0 turns clipping off
    weight_decay: Amount = AUTO  # each step shrinks the weights by this times the learning rate
    dropout: Fraction = AUTO  # the share of activations that are zeroed at random, against overfitting
    label_smoothing: Fraction = 0.0  # the share of each target that is spread over the whole vocabulary
    eval_every: Count = AUTO  # steps between measurements of the validation loss
    seed: Whole = 0  # decides the first weights, the order of the rows and dropout
    plain: bool = False  # run the formulas as written here, with no kernel, sampled softmax or start from counts


@dataclass(frozen=True)
class Settings(Training, TextSettings):  # TextSettings adds --text and how to read it, --tokenizer and --vocab
    # The model
    depth: Count = AUTO  # blocks: the one dial of size, which the rest follows (2, and more on a GPU)
    width: Count = AUTO  # the size of each position's vector (128)
    heads: Count = AUTO  # attention heads (2)
    kv_heads: Count = AUTO  # key-value heads; fewer than --heads is grouped-query attention
    tied: bool = False  # use one embedding for input and output, which saves memory; two learn faster
    qk_norm: bool = True  # with it the model is a Qwen3, and without it a Llama
    model: Literal["gpt", "relm"] = "gpt"  # relm is the attention-free model of extras/relm.py
    init: File | None = None  # a checkpoint whose weights, shape and tokenizer to start from
    # Pretraining
    tokens: Positive = AUTO  # the budget of tokens to train on, unless --steps or --epochs is given
    minutes: Positive | None = None  # time this machine, and choose the depth and the budget that take this long
    from_counts: bool = AUTO  # start both embeddings from the text's bigram counts, instead of at random
    full_softmax: bool = False  # train on the logits of the whole vocabulary, instead of by sampled softmax
    softmax_draw: Literal["frequency", "uniform"] = "frequency"  # how sampled softmax draws its ids
    out: str = "runs/base"  # the folder of checkpoints and log.jsonl


_Stage = TypeVar("_Stage", bound=Training)  # the settings of any stage
Batch = dict[str, Tensor]  # x, y, loss_mask and, for packed chats, segments: each of shape (B rows, T positions)


def derive(args: Settings, text_tokens: int, devices: int = 1, imported: bool = False, device: str = "cpu") -> Settings:
    """The settings with a value for each AUTO. The figures on the right are those of `python train.py` on a CPU."""
    args = args.fill(depth={"cuda": 4, "mps": 3}.get(device, 2))  # 2: what this kind of device trains in a few minutes
    shortest = 256 if text_tokens < 1_000_000 else 128  # a small text gains more from context than from more epochs
    args = args.fill(width=64 * args.depth, context=min(1024, max(shortest, 128 * (args.depth // 2))))  # 128 and 128
    fitting = [h for h in range(2, max(2, args.width // 64) + 1) if args.width % (2 * h) == 0]
    args = args.fill(heads=max(fitting, default=1))  # 2: heads of about 64 channels, and two at least
    args = args.fill(kv_heads=args.heads)

    # About 20 tokens for each weight is compute-optimal (Hoffmann et al. 2022, arXiv:2203.15556). Depth 2 gets only
    # 2.75, so as to end in minutes, and that rises to 30 at depth 12. Past 8 epochs, repeating the text helps little.
    if imported and not (args.steps or args.tokens):  # but a model that was pretrained elsewhere reads the text once
        args = args.fill(epochs=1.0)
    block_weights = 12 * args.depth * args.width**2  # 4 C^2 in attention and 8 C^2 after it. Embeddings do not count
    args = args.fill(tokens=min(30, 2.75 * max(1, args.depth - 1)) * block_weights)  # 1,081,344
    tokens = args.epochs * text_tokens if args.epochs else min(args.tokens, 8 * text_tokens)
    rows = min(step_tokens(tokens), text_tokens / 8) / args.context  # 1,756 tokens, or 13.7 rows
    args = args.fill(batch=max(devices, 2 ** int(math.log2(max(1, rows)))))  # 8: rounded down to a power of two
    args = args.fill(steps=math.ceil(tokens / args.batch / args.context))  # 1,056

    # Embeddings set from bigram counts save a short run a few hundred steps. A high lr_embed would erase them.
    new = args.model == "gpt" and not (args.init or args.tied or args.plain)
    args = args.fill(from_counts=new and args.steps * args.batch * args.context < 20_000_000)  # True
    if args.from_counts and args.optimizer != "sgd":
        args = args.fill(lr_embed=round(0.004 * (128 / args.width) ** 0.5, 6))  # 0.004
    args = derive_rates(args, args.width, scale=0.3 if args.init else 1.0, imported=imported)

    # Regularisation grows with the epochs. Weight decay makes what was seen once fade in about an epoch.
    steps_per_epoch = text_tokens / args.batch / args.context
    shrink = min(0.007, max(0.0003, 1 / steps_per_epoch))
    args = args.fill(weight_decay=0.0 if args.optimizer == "sgd" else round(shrink / args.lr, 4))
    return args.fill(dropout=0.1 if args.steps > 4 * steps_per_epoch else 0.0)  # 0


def step_tokens(tokens: float) -> float:
    """A long run can use a large batch (McCandlish et al. 2018, arXiv:1812.06162). A short one needs many updates."""
    return max(1024, tokens ** (2 / 3) / 6)


def derive_rates(args: _Stage, width: int, scale: float, imported: bool) -> _Stage:
    """The rules that every stage shares. `scale` is below 1 for a model that has been trained already."""
    if imported:  # trillions of tokens went into it, so it gets small steps, by the optimizer that it was trained with
        args, scale = args.unless_given(optimizer="adamw").fill(lr_embed=2e-5, weight_decay=0.0, dropout=0.0), 0.2
    # These won a sweep at width 128. Muon's step has the same effect at any width; the others' adds up over it.
    narrow = (128 / width) ** 0.5
    lr = {"muon": 0.015, "adamw": 0.002 * narrow, "sgd": 0.3 * narrow}[args.optimizer]
    lr_embed = (0.3 if args.optimizer == "sgd" else 0.006) * narrow
    args = args.fill(lr=round(lr * scale, 6), lr_embed=round(lr_embed * scale, 6))  # lr is 0.015
    return args.fill(warmup=min(20, args.steps // 10), eval_every=max(50, min(1000, math.ceil(args.steps / 8))))


class Rows(NamedTuple):
    """A data set: `size` rows, and a function from row numbers to a batch. The second epoch starts at `size`."""

    size: int
    take: Callable[[np.ndarray], Batch]


def text_rows(tokens: np.ndarray, context: int) -> Rows:
    """Windows of the text. Each token's target is the next: [5, 8, 2, 9] gives x = [5, 8, 2] and y = [8, 2, 9]."""
    size = math.ceil((len(tokens) - 1) / context)

    def take(numbers: np.ndarray) -> Batch:
        epoch, row = np.divmod(numbers[:, None], size)
        places = row * context + np.arange(context + 1)  # (B, T + 1)
        shift = epoch * (2 * (context // 3) + 1)  # each epoch cuts the text in other places
        ids = torch.from_numpy(tokens[(places + shift) % len(tokens)].astype(np.int64))
        return {"x": ids[:, :-1], "y": ids[:, 1:], "loss_mask": torch.from_numpy(places[:, 1:] < len(tokens))}

    return Rows(size, take)


def batch_at(rows: Rows, step: int, batch_size: int, seed: int) -> Batch:
    """Each epoch visits every row once, in a new random order."""
    places = [divmod(place, rows.size) for place in range(step * batch_size, (step + 1) * batch_size)]
    return rows.take(np.array([epoch * rows.size + _shuffled(rows.size, seed, epoch)[i] for epoch, i in places]))


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def make_optimizer(model: GPT, args: Training) -> torch.optim.Optimizer:
    """Muon for the blocks' matrices, and AdamW (Loshchilov and Hutter 2017, arXiv:1711.05101) for the rest."""
    by_kind: dict[str, list[Tensor]] = {}
    for name, p in model.named_parameters():
        if name == "embed.weight" and model.unembed:
            kind = "input"  # a row of the input embedding learns only when its token comes up, so it must learn fast
        elif "embed" in name:
            kind = "embedding"
        else:
            kind = "matrix" if p.ndim >= 2 else "vector"  # vectors are the RMSNorm weights
        by_kind.setdefault(kind, []).append(p)
    peaks = {"matrix": args.lr, "vector": args.lr_embed, "embedding": args.lr_embed, "input": 6 * args.lr_embed}
    groups = {}
    for kind, params in by_kind.items():
        # A step shrinks a weight by its learning rate times its decay. Make that the same for all but the vectors.
        decay = args.weight_decay * args.lr / peaks[kind] if kind != "vector" and peaks[kind] else 0.0
        groups[kind] = {"params": params, "peak": peaks[kind], "weight_decay": decay}
    if args.optimizer == "sgd":
        return torch.optim.SGD(list(groups.values()), momentum=0.9, nesterov=True)
    if args.optimizer == "adamw":
        return AdamW(list(groups.values()), betas=(0.9, 0.99))
    split = {module.weight: module.sizes for module in model.modules() if isinstance(module, QKV)}  # q, k, v apart
    muon = Muon([groups["matrix"]], momentum=0.9, split=split, float32=args.dtype == "float32")
    adamw = AdamW([groups[kind] for kind in groups if kind != "matrix"], betas=(0.7, 0.99))  # short runs want low betas
    return Combined(list(groups.values()), muon, adamw)


def lr_factor(step: int, steps: int, warmup: int = 20, cooldown: float = 0.5) -> float:  # a run passes its own two
    """The share of the peak learning rate: warm up, stay flat, cool down (Hägele et al. 2024, arXiv:2405.18392)."""
    up = (step + 1) / max(1, warmup)
    down = (steps - step) / max(1, cooldown * steps)
    return max(0.0, min(1.0, up, down))


def cross_entropy(model: GPT, states: Tensor, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
    """The mean of -log(the probability that the model gave the target), over the positions where loss_mask is 1."""
    if model.loss_kernel:  # a faster form of the lines below. If the batch has a shortlist, an estimate of them
        return _kernels.cross_entropy(model, states, batch, label_smoothing)
    logits = model.logits(states).float()  # (B, T, V)
    targets = batch["y"].masked_fill(batch["loss_mask"] == 0, -100)  # F.cross_entropy ignores a target of -100
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=label_smoothing)


def next_token_loss(model: GPT, batch: Batch, args: Training) -> dict[str, Tensor]:
    """What the loop minimises, as "loss". Any other entry is logged. For a new term, use model.logits(states)."""
    states = model.states(batch["x"], batch.get("segments"))  # (B, T, C)
    return {"loss": cross_entropy(model, states, batch, args.label_smoothing)}


@torch.no_grad()
def evaluate(model: GPT, rows: Rows, tok: Tokenizer, machine: Machine, max_rows: int = 0) -> tuple[float, float]:
    """Cross-entropy per token, and bits per byte, on all the rows or on `max_rows` evenly spaced ones.

    A larger vocabulary makes fewer and harder tokens, so only bits per byte compares models with different ones.
    """
    numbers = np.linspace(0, rows.size, min(max_rows or rows.size, rows.size), endpoint=False).astype(int)
    lengths = torch.tensor([len(piece) for piece in tok.token_bytes])
    sums, at_once = np.zeros(3), machine.micro_batch * machine.world
    model.eval()
    for start in range(0, len(numbers), at_once):
        for micro_batch in machine.parts(rows.take(numbers[start : start + at_once])):
            batch, targets = machine.put(micro_batch), micro_batch["y"][micro_batch["loss_mask"] == 1]
            with machine.autocast():
                loss = cross_entropy(model, model.states(batch["x"], batch.get("segments")), batch)
            sums += [loss.item() * len(targets), len(targets), lengths[targets].sum().item()]
    model.train()
    nats, tokens, text_bytes = machine.total(sums.tolist())
    return nats / max(1, tokens), nats / math.log(2) / max(1, text_bytes)


def fit(
    model: GPT,
    train: Rows,
    val: Rows | None,
    run: Run,
    shortlist: sampled_softmax.Sampler = False,
    loss: Callable[..., dict[str, Tensor]] = next_token_loss,
    also_validate: Callable[[], dict[str, float]] = dict,  # more numbers to log beside each validation loss
) -> None:
    """The training loop of every stage. `run` keeps the log and the checkpoints, and `machine` is the hardware."""
    args, machine = run.args, run.machine
    forward = machine.wrap(model, loss, args)  # loss(model, batch, args), on every device, and compiled if asked
    optimizer = make_optimizer(model, args)
    _kernels.choose(model, optimizer, plain=args.plain)

    def validate(done: int) -> None:
        if val:  # on the way, a sample that costs about 1% of the training; at the end, everything
            max_rows = 0 if done == args.steps else max(16, args.batch * args.eval_every // 64)
            run.log_validation(done, *evaluate(model, val, run.tok, machine, max_rows), **also_validate())

    with run.open(model, optimizer):
        if run.first_step == 0:
            validate(0)
        for step in range(run.first_step, args.steps):
            factor = lr_factor(step, args.steps, args.warmup, args.cooldown)
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * factor

            machine.seed(args.seed, step)  # all that is random depends on the seed and the step, so resuming is exact
            batch = batch_at(train, step, args.batch, args.seed)
            # Sampled softmax saves time by scoring only a shortlist of ids. Validation always scores them all.
            if shortlist and model.loss_kernel:
                batch = shortlist(batch, rng=np.random.default_rng([args.seed, step, 1]))

            # Gradient accumulation: a batch too large for memory comes in micro-batches, whose gradients add up.
            # Each counts by its share of the batch's targets, so that every target weighs the same.
            logged: dict[str, Tensor] = {}
            for micro_batch, share, is_last in machine.micro_batches(batch):
                with machine.autocast(forward, share_gradients=is_last):  # mixed precision, where the device has it
                    losses = forward(micro_batch)  # 1. the forward pass: next_token_loss, or another stage's loss
                machine.scaler.scale(losses["loss"] * share).backward()  # 2. add d(loss)/d(weight) to each .grad
                logged = {name: logged.get(name, 0) + share * value.detach() for name, value in losses.items()}

            machine.scaler.unscale_(optimizer)  # the scaler does nothing, except in float16
            grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), args.grad_clip or math.inf)
            machine.step(optimizer)  # 3. optimizer.step(): move each weight against its gradient
            model.zero_grad()  # or the next step's gradients would add to these

            run.log(step, lr=args.lr * factor, grad_norm=grad_norm, **logged)
            if (step + 1) % args.eval_every == 0 or step + 1 == args.steps:
                validate(step + 1)
            run.save_if_due(step + 1)


def pretrain(args: Settings, last: Path | None, machine: Machine) -> None:
    """Start a run, or go on from the checkpoint `last`. It ends with a sample of what the model writes."""

    def learn(model: GPT, text: Corpus, run: Run) -> None:
        train, val = text_rows(text.train, run.args.context), text_rows(text.val, run.args.context)
        fit(model, train, val, run, sampled_softmax.sampler(run.args, text.train, model.config.vocab))

    if last:
        model, text, run = pretraining.resume(Settings.of(args), last, machine)
    else:  # tokenize the text, `derive` the settings and build the model. For --minutes, time `learn` first
        model, text, run = pretraining.start(Settings.of(args), machine, derive, learn)
        if run.args.from_counts:
            start_from_counts(model, text.train, args.seed)
    learn(model, text, run)

    model, tok = sample.load(run.final)
    ids = sample.text_prompt(tok, "", text.about["opening"])
    show("\n" + "".join(sample.stream(model, tok, ids, sample.Sampling(max_tokens=60, seed=args.seed))))
    pretraining.say_what_next(run, text)


def main(argv: Sequence[str] | None = None) -> None:
    args, last = resume.parse(Settings, __doc__, argv)
    pretrain(args, last, Machine(args.device, args.dtype))


if __name__ == "__main__":
    run_script(main)
