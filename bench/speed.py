"""The speedrun: raw text to a stated score on two CPU cores, beside the standing record. docs/speed.md has the rules.

    python -m bench.speed --try="--steps 420 --lr 0.03"    # is my edit, with these flags, a new record?
    python -m bench.speed --only decode                    # how fast a model writes, beside transformers
    python -m bench.speed --only step --try="--depth 12"   # how fast it trains, and in how much memory

Rivals take turns, because a machine's speed drifts from minute to minute.
"""

import collections
import copy
import hashlib
import json
import math
import os
import shlex
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sample
import train
from extras import compare, weight_names
from model import GPT, Config
from support import UserError, checkpoint, files, flags, int8
from support.console import need, run_script, show
from support.machine import Machine, for_sampling
from tokenizer import Tokenizer

RECIPES = "bench/recipes.json"
URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def shakespeare(names: Sequence[str], folder: Path) -> compare.Flags:
    """The first 90% to train on, and the rest to score on, as nanoGPT splits it."""
    text = b""
    for name in names or [URL]:
        text += files.local(name, Path("data")).read_bytes()
    if hashlib.sha256(text).hexdigest() != SHA256:
        raise UserError(f"{name} is not Tiny Shakespeare, by its hash: fetch {URL}, and pass it as --text")
    cut = len(text) * 9 // 10
    first, rest = folder / "train.txt", folder / "val.txt"
    first.write_bytes(text[:cut])
    rest.write_bytes(text[cut:])
    return {"text": [first], "val_text": [rest]}


def read_recipe(recipes: dict[str, list[str]], name: str) -> compare.Flags:
    """A name that is not among the recipes is itself train.py's flags."""
    return compare.read_changes(" ".join(recipes.get(name, [name])), {})


def speedrun(args: Namespace, folder: Path) -> None:
    recipes = json.loads((compare.ROOT / RECIPES).read_bytes())
    old_recipes = json.loads(compare.from_git(args.against, RECIPES)[RECIPES])
    changes = compare.read_changes(args.changes, {})
    recipe = compare.pinned(read_recipe(recipes, args.recipe), changes, {})
    yours = compare.copy_code(None, folder), recipe
    record = compare.copy_code(args.against, folder), read_recipe(old_recipes, args.recipe)
    rivals = {args.against: record}
    if yours != record:
        rivals["yours"] = yours

    if args.recipe.startswith("shakespeare"):
        text = shakespeare(args.text + args.val_text, folder)
    elif args.text:
        text = {"text": args.text}
        if args.val_text:
            text["val_text"] = args.val_text
    else:
        raise UserError("only the recipes for Shakespeare fetch their text: give --text")

    os.environ.update(OMP_NUM_THREADS="2", MKL_NUM_THREADS="2")
    if sys.platform == "linux":  # the tokenizer has threads of its own
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[:2])
    scores, ratios = [], []
    for seed in range(args.runs):
        runs = []
        for name, (code, recipe) in rivals.items():
            out = Path(tempfile.mkdtemp(dir=folder))  # so each run starts from the raw text
            settings = recipe | text | {"seed": seed, "device": "cpu"}
            [run] = compare.side_by_side(compare.run, [(code, settings, out, out)])  # a signal ends it too
            if "error" in run:
                raise UserError(f"{name} failed: {run['error']}")
            show(f"{name}, seed {seed}: {run['bpb']:.4f} bits per byte in {run['seconds']:.1f} s")
            runs.append(run)
        if run["scored"] != runs[0]["scored"]:
            raise UserError(f"your run was scored on other bytes than {args.against}'s: its tokenizer may lose text")
        scores.append(run["bpb"])
        ratios.append(math.log(run["seconds"] / runs[0]["seconds"]))

    timing = compare.judge(ratios, variants=1, margin=0.02)
    if yours != record:
        show(f"time: {math.exp(timing['difference']):.3f} of {args.against}'s, which is {timing['verdict']}")
    if args.recipe in recipes:
        target = float(args.recipe.rpartition("-")[2])  # a recipe's name ends in it
        holds = max(scores) <= target and args.runs >= 3
        verdict = "holds" if holds else "is not shown to hold"
        show(f"{target} {verdict} over three seeds; the worst is {max(scores):.4f}")
        show("a new record" if holds and timing["verdict"] == "better" else "no new record")


def decode(args: Namespace) -> None:
    """Greedy tokens in float32 on the CPU. Speed does not depend on the weights, so the rival's are random."""
    model = checkpoint.load(args.ckpt)[0] if args.ckpt else GPT(Config())
    model = for_sampling(model, "cpu")
    transformers = need("transformers")
    config = transformers.AutoConfig.for_model(**weight_names.settings(model.config), eos_token_id=None)
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    tok, prompt = Tokenizer.train(["any text"], 300), torch.arange(8)
    count, rounds = (100, 9) if model.num_params() < 10**7 else (24, 3)
    greedy = sample.Sampling(max_tokens=count, min_tokens=count, temperature=0)
    rivals = {"transformers": theirs, "flatgpt": model}
    if args.int8:
        rivals["flatgpt with --int8"] = quantised = copy.deepcopy(model)
        int8.quantize(quantised)
    speeds = collections.defaultdict(list)
    for _ in range(1 + rounds):  # the first warms up
        for name, rival in rivals.items():
            start = time.perf_counter()
            if rival is theirs:
                rival.generate(prompt[None], max_new_tokens=count, do_sample=False)
            else:
                list(sample.generate(rival, tok, prompt.tolist(), greedy))
            speeds[name].append(count / (time.perf_counter() - start))
    for name in rivals:
        show(f"{name}: {statistics.median(speeds[name][1:]):,.1f} tokens/s")


def step(args: Namespace) -> None:
    """Steps of train.py on random ids, with the flags of --try. The first two, which may compile, are not timed."""
    settings = train.Settings.parse(None, shlex.split(args.changes))
    machine = Machine(settings.device, settings.dtype)
    settings = train.derive(settings, 10**12, machine)
    vocab = settings.vocab or Config.vocab
    text: Any = Namespace(tokenizer=range(vocab), train=np.random.randint(vocab, size=2**20))
    model, rows, loss = train.set_up(settings, text, None, machine)
    loss = machine.prepare(model, loss, settings)
    optimizer = train.make_optimizer(model, settings)
    batch = train.batch_at(rows, 0, settings.batch, 0)

    def seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(2 + args.runs):
            start = time.perf_counter()
            work()
            machine.wait()
            times.append(time.perf_counter() - start)
        return statistics.median(times[2:])

    speed = batch["x"].numel() / seconds(lambda: train.step(model, optimizer, batch, loss, settings, machine))
    memory = peak_memory(machine.device)
    square = torch.randn(2048, 2048, device=machine.device, dtype=machine.dtype)  # for a device with no data sheet
    peak = machine.peak_flops() or machine.replicas * 2 * 2048**3 / seconds(lambda: square @ square)
    share = speed * model.flops_per_token() / peak
    show(f"{machine}: {speed:,.0f} tokens/s, {share:.0%} of {peak / 1e12:.3g} TFLOP/s, in {memory / 1e9:.2f} GB")


def peak_memory(device: torch.device) -> float:
    """In bytes. On a CPU, it is that of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return need("psutil").Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(argv: Sequence[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("--only", choices=["quality", "decode", "step"], help="the speedrun, as by default; decoding; or a step")
    add("--recipe", default="shakespeare-2.12", help="one of bench/recipes.json (%(default)s), or train.py's flags")
    add("--try", dest="changes", default="", metavar="FLAGS", help="your changes to the recipe")
    add("--against", default="HEAD", metavar="REV", help="the git revision that holds the record (HEAD)")
    add("--text", nargs="+", default=[], help="without it, Tiny Shakespeare is downloaded")
    add("--val-text", nargs="+", default=[])
    add("--runs", type=flags.count, default=3, help="of each rival, each with another seed; or the steps to time (3)")
    add("--ckpt", help="for decode: the model (one of the default size)")
    add("--int8", action="store_true", help="for decode: also with quantised weights")
    args = parser.parse_args(argv)
    if args.only == "decode":
        decode(args)
    elif args.only == "step":
        step(args)
    else:
        with tempfile.TemporaryDirectory() as folder:
            speedrun(args, Path(folder))


if __name__ == "__main__":
    run_script(main)
