"""Pretraining: learn to predict the next token of a text.

    python train.py                                        # on Python's own library
    python train.py --text my_books/ --minutes 10 --fast   # on your files, for about that long
    python train.py --optimizer adamw                      # with the optimizer of lessons/one_page.py
    python train.py --resume                               # go on after Ctrl-C or a crash

Cut the text into rows of tokens. Take a batch of rows, measure how surprised the model is by each next token, and move
every weight a little towards less surprise. Repeat, with smaller moves at the end. At heart, the file is this:

    model = GPT(config)                                 # 2 blocks of width 128: 1.5 million weights
    optimizer = make_optimizer(model)                   # section 3
    for n in range(1056):                               # `fit`, in section 5
        x, y = batch_at(rows, n)                        # section 2: 8 rows of 128 tokens, and their next tokens
        logits, loss = model(x, y)                      # section 4
        loss.backward()                                 # `step`, in section 5
        optimizer.step()
        optimizer.zero_grad()

Muon, the optimizer of the matrices, is momentum whose update is evened out so that all directions learn alike.

Later stages run the same loop. It has three helpers, none of which changes what is learned. `machine` puts tensors on
the CPU or the GPUs, `log` prints numbers and writes them to log.jsonl, and `saver` writes the checkpoints.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import sample
from model import ALL, GPT, QKV, Config
from muon import Combined, Muon
from support import bigram_start, checkpoint, minutes, resume, sampled_softmax
from support.checkpoint import Start
from support.console import is_rank_zero, run_script, show
from support.corpus import Corpus
from support.flags import (
    AUTO,
    Amount,
    Count,
    File,
    Fraction,
    Paths,
    Positive,
    ReadingSettings,
    RunSettings,
    Share,
    TokenizerName,
    Vocab,
    Whole,
)  # fmt: skip
from support.log import Log
from support.machine import Machine, get_device, unmap_pages  # noqa: F401  (your own scripts may take get_device)
from support.resume import read_corpus
from support.sampled_softmax import cross_entropy  # noqa: F401  (for a loss of your own that starts from the states)
from support.saving import Saver
from tokenizer import Tokenizer

# ---- 1. Settings. Each is a flag too: lr_embed is --lr-embed.
# AUTO follows from the model's size and the text's, by the rules at the end. In brackets is its value in a bare run.
# Put a number in its place, or pass the flag, and no rule touches it. Every run prints the values that it has.
# A type is a range: Count is 1, 2, ...; Whole 0, 1, ...; Positive > 0; Amount >= 0; Share 0 to 1; Fraction below 1.


@dataclass(frozen=True)
class Training(RunSettings):  # every stage has these. RunSettings adds --device, --compile, --resume and the like
    # Optimization
    steps: Count = AUTO  # updates to make (1,056)
    epochs: Positive | None = None  # or passes over the data, which may be a fraction
    context: Count = AUTO  # tokens in a row (128)
    batch: Count = AUTO  # rows in a step, over all devices (8)
    optimizer: Literal["muon", "adamw", "sgd"] = "muon"  # for the matrices in the blocks
    lr: Positive = AUTO  # their peak learning rate (0.015)
    lr_embed: Amount = AUTO  # that of the embeddings and the RMSNorm weights (0.006)
    warmup: Whole = AUTO  # steps over which the learning rate rises to its peak (20)
    cooldown: Share = 0.7  # the share of the steps, at the end, over which it falls to zero
    grad_clip: Amount = 1.0  # a gradient with a larger norm is scaled down to this; 0 turns clipping off
    weight_decay: Amount = AUTO  # each step shrinks the weights by this times the learning rate (0.02)
    dropout: Fraction = AUTO  # the share of activations that are zeroed at random, against overfitting (0)
    label_smoothing: Fraction = 0.0  # the share of each target that is spread over the whole vocabulary
    eval_every: Count = AUTO  # steps between measurements of the validation loss (132)
    seed: Whole = 0  # decides the first weights, the order of the rows and dropout


@dataclass(frozen=True)
class Settings(Training, ReadingSettings):  # ReadingSettings adds --field, --split and --encoding
    # The text
    text: Paths | None = None  # files, folders or URLs; without it, what --data holds, or else Python's library
    val_text: Paths | None = None  # the validation text; without it, passages are held out of --text
    limit: Count | None = None  # stop after this many documents
    tokenizer: TokenizerName | None = None  # bpe, as by default; unigram; char; a file; or a Hugging Face name
    vocab: Vocab | None = None  # ids in the vocabulary; without it, a power of two that suits the text and the model
    prepare: bool = False  # only tokenize the text into --data, which may then be copied to another machine
    # The model
    depth: Count = AUTO  # blocks (2). It is the dial of size: the width, the context and the run's length follow it
    width: Count = AUTO  # the size of each position's vector (128)
    heads: Count = AUTO  # attention heads (2)
    kv_heads: Count = AUTO  # key-value heads; fewer than --heads is grouped-query attention (2)
    head_size: Whole = Config.head_size  # the size of each head's queries, keys and values; 0 means width / heads
    ffn_width: Whole = Config.ffn_width  # the inner width of the feed-forward network; 0 means about 8/3 of the width
    tied: bool = Config.tied  # use one embedding for both input and output
    qk_norm: bool = Config.qk_norm  # with it the model is a Qwen3, and without it a Llama
    model: Literal["gpt", "gpt2", "relm"] = "gpt"  # the others are in extras/: GPT-2, and a model without attention
    init: File | None = None  # a checkpoint whose weights, shape and tokenizer to start from
    # The run
    tokens: Positive = AUTO  # tokens to train on, in at most 8 epochs, unless --steps or --epochs is given (1,081,344)
    minutes: Positive | None = None  # or time this machine, and choose the depth and the tokens that take this long
    out: str = "runs/base"  # the folder of checkpoints and log.jsonl
    # Shortcuts for a small model, which a bare run does not take
    fast: bool = False  # --from-counts, sampled softmax, a larger --vocab and thinner blocks
    from_counts: bool | None = None  # start both embeddings from the text's bigram counts; --fast does in a short run
    full_softmax: bool = False  # with --fast, train on the logits of the whole vocabulary all the same
    softmax_draw: Literal["groups", "frequency", "uniform"] = "groups"  # how the sampled softmax draws its ids


# ---- 2. Data

Batch = dict[str, Tensor]  # x (the ids), y (the targets) and loss_mask (1 where a target counts): each (B rows, T)


class Rows(NamedTuple):
    """A data set: `size` rows, and a function from row numbers to a batch. The numbers run on over the epochs."""

    size: int
    take: Callable[[np.ndarray], Batch]


def text_rows(tokens: np.ndarray, context: int) -> Rows:
    """Windows of the text. Each token's target is the next: 5 8 2 9 gives x = 5 8 2 and y = 8 2 9.

    Each epoch cuts the text in other places, so that a token is not always learned with the same ones before it:

        epoch 0   [a b c d] [e f g h] [i j k l]
        epoch 1    a b c [d e f g] [h i j k] [l      and round to the start
    """
    size = math.ceil((len(tokens) - 1) / context)
    shift = 2 * (context // 3) + 1  # an odd number, so that the cuts are slow to come back to the same places

    def take(numbers: np.ndarray) -> Batch:
        epoch, row = np.divmod(numbers[:, None], size)
        places = row * context + np.arange(context + 1)  # (B, T + 1)
        window = tokens[(places + epoch * shift) % len(tokens)]
        unmap_pages(tokens)  # they are read from a file, and need not stay in memory
        ids = torch.tensor(window.astype(np.int64))
        in_text = torch.tensor(places[:, 1:] < len(tokens))  # the last row runs past the end
        x, y = ids[:, :-1], ids[:, 1:]
        return {"x": x, "y": y, "loss_mask": in_text}

    return Rows(size, take)


def batch_at(rows: Rows, n: int, batch_size: int, seed: int) -> Batch:
    """The batch of step n. Each epoch visits every row once, in a new random order. A resumed run gets the same."""
    numbers = []
    for count in range(n * batch_size, (n + 1) * batch_size):
        epoch, i = divmod(count, rows.size)
        order = shuffled(rows.size, seed, epoch)
        numbers.append(epoch * rows.size + order[i])
    return rows.take(np.array(numbers))


@functools.lru_cache(maxsize=1)  # shuffle once an epoch, and not for every row
def shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


# ---- 3. The optimizer and its schedule


def make_optimizer(model: GPT, args: Training) -> torch.optim.Optimizer:
    """Muon (see muon.py) for the matrices in the blocks, and AdamW (arXiv:1711.05101) for all the other weights.

    weights                    optimizer   learning rate    weight decay
    matrices in the blocks     Muon        lr               yes
    the input embedding        AdamW       6 * lr_embed     yes
    the output embedding       AdamW       lr_embed         yes
    RMSNorm weights            AdamW       lr_embed         no
    """
    matrices, embeddings, vectors = [], [], []
    for name, p in model.named_parameters():
        if p.ndim < 2:
            vectors.append(p)  # the RMSNorm weights
        elif name.startswith("blocks.") and "embed" not in name:
            matrices.append(p)
        elif p is not model.embed.weight:
            embeddings.append(p)  # the output embedding, and any table or head that you add

    def group(params: Sequence[Tensor], lr: float, decays: bool = True) -> dict[str, Any]:
        """PyTorch multiplies the decay by the group's own learning rate. This undoes that, so all shrink alike."""
        decay = args.weight_decay * args.lr / lr if lr and decays else 0.0
        return {"params": params, "lr": lr, "weight_decay": decay}

    # A row of the input embedding learns only when its token comes up, so it takes larger steps, unless it is tied.
    input_lr = args.lr_embed if model.unembed is None else 6 * args.lr_embed
    in_blocks = [group(matrices, args.lr)]
    others = [
        group([model.embed.weight], input_lr),
        group(embeddings, args.lr_embed),
        group(vectors, args.lr_embed, decays=False),
    ]

    if args.optimizer == "sgd":
        return torch.optim.SGD(in_blocks + others, momentum=0.9, nesterov=True)
    if args.optimizer == "adamw":
        return torch.optim.AdamW(in_blocks + others, betas=(0.9, 0.99), eps=1e-10, fused=True)
    split = {layer.weight: layer.sizes for layer in model.modules() if isinstance(layer, QKV)}  # q, k and v apart
    muon = Muon(in_blocks, momentum=0.9, split=split, float32=args.dtype == "float32")
    adamw = torch.optim.AdamW(others, betas=(0.7, 0.99), eps=1e-10, fused=True)  # less momentum suits the embeddings
    return Combined(muon, adamw)


def lr_factor(step: int, steps: int, warmup: int = 20, cooldown: float = 0.5) -> float:
    """The share of the peak learning rate: warm up, stay flat, cool down (Hägele et al. 2024, arXiv:2405.18392)."""
    up = (step + 1) / max(1, warmup)
    down = (steps - step) / max(1, cooldown * steps)
    return max(0.0, min(1.0, up, down))


# ---- 4. The loss, and the score

Loss = Callable[[GPT, Batch, Any], dict[str, Tensor]]  # a later stage may have its own


def next_token_loss(model: GPT, batch: Batch, args: Training) -> dict[str, Tensor]:
    """The loop minimises "loss", and logs every entry. To add a term or a logged number, add it here."""
    x, y, mask = batch["x"], batch["y"], batch["loss_mask"]
    segments = batch.get("segments")  # only the rows of sft.py have these
    at = where_needed(mask)  # the logits will be those of y[at]. For all (B, T, V) of them, leave `at` out
    logits, loss = model(x, y, mask, segments=segments, at=at, label_smoothing=args.label_smoothing)
    return {"loss": loss}


def where_needed(mask: Tensor) -> Any:
    """Logits are costly, so a CPU skips the positions that do not count. A GPU or a compiler needs a fixed shape."""
    if mask.is_cpu and not torch.compiler.is_compiling():
        return mask == 1
    return ALL


@torch.no_grad()
def evaluate(model: GPT, rows: Rows, tok: Tokenizer, machine: Machine, max_rows: int = 0) -> tuple[float, float]:
    """Cross-entropy per token, and bits per byte, on all the rows or on `max_rows` evenly spaced ones.

    A larger vocabulary makes fewer and harder tokens, so only bits per byte compares models with different ones.
    This has its own call of F.cross_entropy, so that no edit of the loss changes how a model is scored.
    """
    count = min(max_rows or rows.size, rows.size)
    numbers = np.arange(count) * rows.size // count
    bytes_of = torch.tensor([len(piece) for piece in tok.token_bytes])
    nats = tokens = text_bytes = 0.0
    model.eval()
    for some in machine.my_share(numbers, model.config):
        batch = rows.take(some)
        targets = batch["y"][batch["loss_mask"] == 1]
        tokens += len(targets)
        text_bytes += bytes_of[targets].sum().item()

        batch = machine.put(batch)
        at = where_needed(batch["loss_mask"])
        with machine.autocast():
            logits, _ = model(batch["x"], segments=batch.get("segments"), at=at)
        y = batch["y"].where(batch["loss_mask"] == 1, -100)  # F.cross_entropy ignores a target of -100
        logits = logits.float().flatten(0, -2)
        nats += F.cross_entropy(logits, y[at].flatten(), reduction="sum").item()
    model.train()
    nats, tokens, text_bytes = machine.total([nats, tokens, text_bytes])  # over all GPUs
    bits = nats / math.log(2)
    return nats / max(1, tokens), bits / max(1, text_bytes)


# ---- 5. One step, and the loop. Every stage runs these two.


def step(
    model: GPT, optimizer: torch.optim.Optimizer, batch: Batch, loss: Loss, args: Training, machine: Machine
) -> dict[str, Tensor]:
    """One update of the weights. Returns the numbers to log."""
    numbers: dict[str, Tensor] = {}
    targets = max(1, int(batch["loss_mask"].sum()))
    # Gradient accumulation: a batch too large for memory comes in micro-batches, whose gradients add up.
    for micro_batch in machine.micro_batches(batch):
        share = int(micro_batch["loss_mask"].sum()) / targets  # on a laptop there is usually just one, and this is 1
        with machine.autocast():  # mixed precision, where the device has it
            losses = loss(model, machine.put(micro_batch), args)  # 1. forward: how surprised is the model?
        (share * losses["loss"]).backward()  # 2. backward: add d(loss)/d(weight) to each weight's .grad
        for name, value in losses.items():
            numbers[name] = numbers.get(name, 0) + share * value.detach()
    machine.finish_gradients(optimizer, numbers)  # on a laptop there is nothing left to do

    largest = args.grad_clip or math.inf
    numbers["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), largest)
    optimizer.step()  # 3. update: move each weight against its gradient
    optimizer.zero_grad()  # or the next step's gradients would add to these
    return numbers


def fit(
    model: GPT,
    train: Rows,
    val: Rows,  # held out of training. There may be none
    args: Training,
    machine: Machine,
    saver: Saver,
    loss: Loss = next_token_loss,
    also_validate: Callable[[], dict[str, float]] = dict,  # more numbers to log beside each validation loss
) -> Log:
    """Train for `args.steps` steps, and score the model now and then."""
    loss = machine.prepare(model, loss, args)  # moves the model to the device, and compiles the loss for --compile
    optimizer = make_optimizer(model, args)
    peak_lrs = [group["lr"] for group in optimizer.param_groups]
    log = saver.begin(model, optimizer)  # opens the run's folder and its log. From here on, Ctrl-C saves the run

    def validate(done: int, max_rows: int) -> None:
        scores = {}
        if val.size:
            scores["val"], scores["bpb"] = evaluate(model, val, saver.tok, machine, max_rows)
        log.validation(done, scores | also_validate())

    few_rows = max(16, args.batch * args.eval_every // 64)  # on the way, a sample of the rows will do
    if saver.first_step == 0:
        validate(0, few_rows)  # a new model's loss is ln V
    for n in range(saver.first_step, args.steps):
        factor = lr_factor(n, args.steps, args.warmup, args.cooldown)
        for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
            group["lr"] = peak_lr * factor
        machine.seed(args.seed, n)  # dropout depends only on these two, so resuming is exact
        batch = batch_at(train, n, args.batch, args.seed)
        numbers = step(model, optimizer, batch, loss, args, machine)
        log.step(n, lr=peak_lrs[0] * factor, **numbers)

        done = n + 1
        if done < args.steps:
            if done % args.eval_every == 0:
                validate(done, few_rows)
            saver.save_if_due(done)
    validate(args.steps, max_rows=0)
    return log


# ---- 6. The run


def main(argv: Sequence[str] | None = None) -> None:
    args, last = resume.parse(Settings, __doc__, argv)  # `last` is the checkpoint that --resume goes on from
    pretrain(args, last, Machine(args.device, args.dtype))


def pretrain(args: Settings, last: Path | None, machine: Machine) -> None:
    """From text to a saved model."""
    start = None  # a checkpoint to go on from, if there is one
    if last or args.init:
        start = resume.read_start(args, last)
        args = resume.with_shape_of(start, args)

    # 1. Train a tokenizer, and encode the text. The data folder keeps both for the next run.
    text = read_corpus(args, start, largest_vocab(args, start, machine), machine)
    if args.prepare:
        return

    # 2. Give every AUTO its value.
    if args.minutes and not last:
        args = minutes.plan(args, text, start, machine, derive, set_up, rehearse)
    args = derive(args, len(text.train), machine, start)

    # 3. Build the model, and cut the text into rows.
    model, train, loss = set_up(args, text, start, machine)
    val = text_rows(text.val, args.context)
    if args.from_counts and not start:
        bigram_start.start_from_counts(model, text.train, args.seed)

    # 4. Train, and save.
    tok = start.tok if start else text.tokenizer
    with Saver(args, machine, tok, start, {"corpus": text.about}) as saver:
        log = fit(model, train, val, args, machine, saver, loss)
        check_for_divergence(log)
        path = saver.save_final()  # runs/base/ckpt_final.pt

    # 5. A loss is not the result: read what the model writes.
    if is_rank_zero():
        show_a_sample(path, text, args.seed)
    saver.say_what_next()


def set_up(args: Settings, text: Corpus, start: Start | None, machine: Machine) -> tuple[GPT, Rows, Loss]:
    """The model, the rows that it learns from, and the loss."""
    config = checkpoint.config_for(args, len(text.tokenizer), start)  # from the settings that Config has too
    machine.check(config, args)
    torch.manual_seed(args.seed)
    if args.model == "gpt":
        model = GPT(config)
    else:
        model = checkpoint.new_model(config)
    if start:
        checkpoint.load_weights(model, start)
    rows = text_rows(text.train, args.context)
    if args.fast and not args.full_softmax:
        return model, *sampled_softmax.where_possible(model, rows, next_token_loss, text.train, args, start)
    return model, rows, next_token_loss


def check_for_divergence(log: Log) -> None:
    """A run that has ruined the model is not saved. A validation loss that rises alone is only overfitting."""
    if "kl" in log.first or not log.has_fallen("val"):  # the validation loss cannot see what replay is to protect
        log.refuse_a_rise("loss", times=1.25, plus=1)
    log.refuse_a_rise("val", times=10, plus=50)


def show_a_sample(path: Path, text: Corpus, seed: int) -> None:
    model, tok = sample.load(path)
    prompt = sample.text_prompt(tok, "", text.about["opening"])
    pieces = sample.stream(model, tok, prompt, sample.Sampling(max_tokens=60, seed=seed))
    show("\n" + "".join(pieces))


# ---- Appendix: the rules behind AUTO. `fill` leaves alone a flag that you gave. extras/compare.py varies just one.
#
#     --depth   width   heads   context   tokens         batch   lr      lr_embed
#     2         128     2       128       1.1 million    8       0.015   0.006
#     6         384     6       384       146 million    64      0.015   0.0035
#     12        768     12      768       2.5 billion    256     0.015   0.0024     if the text is that long

AnyStage = TypeVar("AnyStage", bound=Training)  # the settings of this stage, or of a later one


def derive(args: Settings, text_tokens: int, machine: Machine, start: Start | None = None) -> Settings:
    imported = bool(start and start.imported)  # a published model, which --init goes on from
    args = derive_shape(args, text_tokens, machine.device.type)
    args = derive_length(args, text_tokens, machine.devices, imported)
    args = derive_rates(args, args.width, 0.3 if args.init else 1.0, imported)
    if args.fast or args.from_counts:
        args = bigram_start.adjusted(args, text_tokens)
    return derive_regularization(args, text_tokens)


def derive_shape(args: Settings, text_tokens: int, device: str) -> Settings:
    """1. The shape is Config's, scaled by the depth: a deeper model is wider, has more heads, and sees further.

    Among models of one size, the exact shape matters little (Kaplan et al. 2020, arXiv:2001.08361).
    """
    deeper = {"cuda": 2, "mps": 1}.get(device, 0)  # what trains in a few minutes there
    args = args.fill(depth=Config.depth + deeper)
    args = args.fill(width=Config.width // Config.depth * args.depth)
    heads = max(Config.heads, args.width * Config.heads // Config.width)
    while heads > 1 and args.width % (2 * heads):  # RoPE needs heads of an even size
        heads -= 1
    args = args.fill(heads=heads)
    args = args.fill(kv_heads=Config.kv_heads or args.heads)
    longer = max(1, args.depth // Config.depth)
    if text_tokens < 1_000_000:  # a small text gains from context
        longer = max(longer, 2)
    return args.fill(context=Config.context * min(8, longer))


def derive_length(args: Settings, text_tokens: int, devices: int, imported: bool) -> Settings:
    """2. About 20 tokens for each weight is compute-optimal (Hoffmann et al. 2022, arXiv:2203.15556).

    Depth 2 gets only 2.75, so as to end in minutes, and depth 12 gets 30. Repeating a text helps less with each epoch
    (Muennighoff et al. 2023, arXiv:2305.16264), so a run makes at most 8.
    """
    if imported and not (args.steps or args.tokens):  # but a model that was pretrained elsewhere reads the text once
        args = args.fill(epochs=1.0)
    weights = 12 * args.depth * args.width**2  # in each block, 4 C^2 in attention and 8 C^2 in the feed-forward network
    per_weight = min(30, 2.75 * max(1, args.depth - 1))
    args = args.fill(tokens=per_weight * weights)
    tokens = min(args.tokens, 8 * text_tokens)
    if args.epochs:
        tokens = args.epochs * text_tokens
    per_step = step_tokens(tokens)
    if args.fast and per_step < 4096:  # a token then costs little beside an update of the embeddings
        per_step *= 2
    rows = min(per_step, text_tokens / 8) / args.context
    power_of_two = 2 ** int(math.log2(max(1, rows)))
    args = args.fill(batch=max(devices, power_of_two))
    return args.fill(steps=math.ceil(tokens / args.batch / args.context))


def step_tokens(tokens: float) -> float:
    """A long run can use a large batch (McCandlish et al. 2018, arXiv:1812.06162). A short one needs many updates."""
    return max(1024, tokens ** (2 / 3) / 6)


def derive_rates(args: AnyStage, width: int, scale: float, imported: bool) -> AnyStage:
    """3. The learning rates of every stage. `scale` is below 1 for a model that has been trained already.

    These won a sweep at width 128. Muon's step has the same effect at any width. The others' adds up over the width,
    so a wider model needs smaller ones (Yang et al. 2022, arXiv:2203.03466).
    """
    if imported:  # trillions of tokens went into it, so it gets small steps, by the optimizer that it was trained with
        args = args.unless_given(optimizer="adamw")
        args = args.fill(lr_embed=2e-5, weight_decay=0.0, dropout=0.0)
        scale = 0.2
    narrow = (128 / width) ** 0.5
    lr, lr_embed = 0.002 * narrow, 0.006 * narrow
    if args.optimizer == "muon":
        lr = 0.015
    elif args.optimizer == "sgd":
        lr = lr_embed = 0.3 * narrow
    args = args.fill(lr=round(lr * scale, 6), lr_embed=round(lr_embed * scale, 6))
    args = args.fill(warmup=min(20, args.steps // 10))
    return args.fill(eval_every=max(50, min(1000, math.ceil(args.steps / 8))))


def derive_regularization(args: Settings, text_tokens: int) -> Settings:
    """4. More epochs need more regularisation, against overfitting.

    Weight decay makes what was seen once fade in about an epoch (Wang and Aitchison 2024, arXiv:2405.13698).
    """
    steps_per_epoch = text_tokens / args.batch / args.context
    shrink = min(0.007, max(0.0003, 1 / steps_per_epoch))  # the share that each step takes from every weight
    if args.optimizer == "sgd":
        shrink = 0.0
    args = args.fill(weight_decay=round(shrink / args.lr, 4))
    if args.steps > 4 * steps_per_epoch:
        return args.fill(dropout=0.1)
    return args.fill(dropout=Config.dropout)


def largest_vocab(args: Settings, start: Start | None, machine: Machine) -> int:
    """5. The logits of a larger vocabulary would cost far more than the blocks, unless they are sampled."""
    draft = derive(args, 1, machine)  # the shape does not depend on the text
    machine.check(checkpoint.config_for(draft, 1, start), draft)  # so impossible sizes are refused before any work
    return 32_768 if args.fast else 16 * draft.depth * draft.width


# ---- For --minutes, support/minutes.py tries ever deeper models, and times a few real steps of each.


def rehearse(model: GPT, rows: Rows, loss: Loss, args: Training, machine: Machine) -> float:
    """Time some steps of a model that is then thrown away. Returns how many there is time for."""
    loss = machine.prepare(model, loss, args)
    optimizer = make_optimizer(model, args)
    stopwatch = minutes.Stopwatch(args, machine)
    for n in stopwatch:
        batch = batch_at(rows, n, args.batch, args.seed)
        step(model, optimizer, batch, loss, args, machine)
    return stopwatch.steps_left()


if __name__ == "__main__":
    run_script(main)
