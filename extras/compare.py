"""Is my change better? Train with it and without it, over several seeds, and judge the difference.

    python -m extras.compare --text my_books/ --steps 300 --try="--lr 0.01,0.02,0.04" --try=--fast
    python -m extras.compare --steps 300 --lr 0.01,0.02,0.04 --try="--optimizer adamw --lr 0.001,0.002,0.004"
    python -m extras.compare --stage dpo --base runs/chat/ckpt_final.pt --try="--beta 0.5"
    python -m extras.compare --steps 300 --against HEAD    # my edit, against the last commit

One run misleads, because another seed alone can move the score more than a good idea does. So the baseline and each
variant are trained with the same seeds. Two runs with one seed share their first weights and their order of the data,
and much of the luck cancels in their difference. A paired t-test then says whether luck could explain what is left.

Numbers with commas between them are a sweep. The best of several runs is partly the luckiest, so a sweep chooses on a
seed of its own, and only its choice is trained on the seeds that judge.
"""

import functools
import importlib.util
import io
import itertools
import json
import math
import os
import re
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import time
import zipfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import sft
import train
from extras import dpo, plot, rl
from support import UserError, corpus, files, flags
from support.console import note, progress, run_script, show
from support.flags import PATHS, add_flags, as_flags, flag
from support.log import read_log
from support.machine import get_device

ROOT = Path(__file__).resolve().parent.parent
Flags = dict[str, Any]  # settings of a script, by name. A tuple of values is a sweep
Result = dict[str, Any]  # what is known of a run, or of a row of the table


class Stage(NamedTuple):
    settings: type[train.Training]
    measure: str = "bpb"  # its score, as the log names it
    sign: int = 1  # or -1, if a higher score is better
    margin: float = 0.001  # a smaller difference does not matter


PRETRAINING = Stage(train.Settings)
STAGES = {
    "train": PRETRAINING,
    "sft": Stage(sft.Settings),
    "dpo": Stage(dpo.Settings, "val_accuracy", -1, 0.05),  # its loss and its margin would grow with --beta
    "rl": Stage(rl.Settings, "val_reward", -1, 0.05),  # a hundred prompts give only a coarse score
}

# ---- 1. The verdict

RISK = 0.05  # the probability that a table shows a win or a loss that is not there


@functools.cache
def t_value(risk: float, degrees: int) -> float:
    """What Student's |t| exceeds with this probability. Where t = sqrt(degrees) tan(a), a's density is cos(a)^(d-1)."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    middles = angles[1:] - angles[1] / 2
    area = np.cumsum(np.cos(middles) ** (degrees - 1))
    angle = np.interp(1 - risk, area / area[-1], angles[1:])
    return math.sqrt(degrees) * math.tan(angle)


def judge(differences: Sequence[float], variants: int, margin: float, sign: int = 1) -> Result:
    """Each variant is one more chance of a fluke, so they share the risk out (Bonferroni's correction)."""
    seeds = len(differences)
    mean = statistics.fmean(differences)
    row: Result = {"difference": mean, "interval": None, "verdict": "unclear"}
    if seeds == 1:
        return row | {"why": "one seed cannot tell: try 3"}
    spread = statistics.stdev(differences)
    if sign < 0 and spread < 1e-9:  # an accuracy or a reward moves in steps, and a few seeds may take the same by luck
        spread = abs(mean)

    def reach(n: int) -> float:
        """How far the confidence interval reaches to each side of the mean of n seeds."""
        return t_value(RISK / variants, n - 1) * spread / n**0.5

    row["interval"] = [mean - reach(seeds), mean + reach(seeds)]
    matters = abs(mean) >= margin
    enough = abs(mean) if matters else margin - abs(mean)  # to rule out zero, or else to rule out the margin
    if reach(seeds) >= enough:
        for needed in range(seeds, seeds + 100):
            if reach(needed) < enough:
                return row | {"why": f"about {needed} seeds would settle it"}
        return row | {"why": "over 100 seeds would settle it"}
    if not matters:
        return row | {"why": "too small to matter"}
    return row | {"verdict": "better" if sign * mean < 0 else "worse", "why": ""}


# ---- 2. One run, and several side by side

OF_A_GPT = {"heads", "kv_heads", "head_size", "ffn_width"}  # the derived settings that another kind of model lacks
# What every run says about its settings, its progress and its saving. Any other line is a note.
ROUTINE = re.compile(
    r"$|step \d|saved |using the tok|rebuilding |waiting |[\d,]+ parameters|  (--|python |flatgpt |asked|reply|\d+ of)"
)
# How a run says, before its first step, that it has nothing to validate on.
UNSCORED = re.compile(r"(?!the text begins| ).*(gets? no score|too few chats to validate|; 0 held out)")
STOPS = signal.SIGINT, signal.SIGTERM
PROCESSES: list[subprocess.Popen] = []  # every run that has been started


def fingerprint(*values: object) -> str:
    return files.digest_of(repr(values), 12)


def from_git(revision: str, pattern: str) -> dict[str, bytes]:
    """The files of a revision whose names match the pattern."""
    git = ["git", "archive", "--format=zip", "--end-of-options", revision, pattern]
    try:
        packed = subprocess.check_output(git, cwd=ROOT, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        raise UserError(f"--against needs git, and a revision of a clone: {revision} is none in {ROOT}") from None
    archive = zipfile.ZipFile(io.BytesIO(packed))
    return {name: archive.read(name) for name in archive.namelist()}


def copy_code(revision: str | None, out: Path) -> Path:
    """The code of a git revision, or of the working tree. Runs use this copy, so you may go on editing."""
    if revision:
        code = from_git(revision, "*")
    else:
        paths = set(ROOT.glob("*.py"))
        for module in ROOT.glob("[!.]*/*.py"):
            paths.update(module.parent.rglob("*.py"))
        code = {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in paths}
    is_needed = re.compile(r"(?!tests/).*\.py|support/.*\.txt").fullmatch
    code = {name: code[name] for name in sorted(code) if is_needed(name)}
    folder = out / "code" / fingerprint(code)
    for name, source in code.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source)
    return folder


def run(code: Path, flags: Flags, data: Path, out: Path, stage: Stage = PRETRAINING, hear: Callable = len) -> Result:
    """Run a stage, and return its settings, score, seconds and notes, or else its `error`. `hear` gets each line."""
    script = stage.settings.stage.replace(".", "/")
    command = [sys.executable, f"{code / script}.py", f"--data={data}", f"--out={out}"]
    for name, value in flags.items():
        if isinstance(value, bool):
            command += as_flags({name: value})
        else:
            command += [flag(name), *map(str, np.ravel(value))]

    began = time.monotonic()
    said = ""
    env = os.environ | {"PYTHONPATH": f"{code}{os.pathsep}{os.getenv('PYTHONPATH', code)}"}  # for a script in extras/
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=env) as process:
        PROCESSES.append(process)
        for raw in process.stderr or ():
            line = raw.decode(errors="replace").rstrip()
            said += "\n" + line
            if UNSCORED.match(line):
                process.kill()
                return {"error": "nothing is held out, so there is no score: give --val-text, or a larger --val-frac"}
            if not re.search("\n(error: |Traceback)", said):
                hear(line)
    seconds = time.monotonic() - began

    if process.returncode == 1:
        mistake = said.partition("\nerror: ")[2] or said.rpartition("\n")[2]  # or the last line of a traceback
        return {"error": mistake.replace("\n", " ")}
    if process.returncode or {"prepare", "show"} & set(flags):
        return {"error": "the run stopped before it had a score"}
    return read_result(data, out) | {"seconds": seconds, "notes": said.splitlines()}


def read_result(data: Path, out: Path) -> Result:
    """The last line of a finished run's log, with its settings, and a fingerprint of what was scored."""
    header, *_, last = read_log(out / "log.jsonl")
    settings = header["args"] | dict.fromkeys(OF_A_GPT - set(header["config"]))
    if "base" in settings:  # the loss over the bits per byte depends only on which replies were scored
        scored = last.get("bpb") and round(last["val"] / last["bpb"], 8)
    else:
        with files.lock(data, wait=True):
            text = corpus.load(data)
        assert text, f"the tokens in {data} do not load"
        scored = fingerprint(b"".join(text.tokenizer.token_bytes[token] for token in text.val))
        _, settings["vocab"] = text.about["learned"] or (None, None)
    return last | {"settings": settings, "params": header["params"], "scored": scored}


def side_by_side(work: Callable, turns: list[tuple], jobs: int = 1) -> list[Result]:
    """Call `work` for each turn, so many at a time. Ctrl-C and SIGTERM end every run, even one that is starting."""
    signals = []
    usual = {stop: signal.signal(stop, lambda number, _: signals.append(number)) for stop in STOPS}
    pool = ThreadPoolExecutor(jobs)
    futures = [pool.submit(work, *turn) for turn in turns]
    while not all(map(Future.done, futures)):
        time.sleep(0.02)
        if signals:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in PROCESSES:
                process.kill()
    for stop in STOPS:
        signal.signal(stop, usual[stop])
    if signals:
        sys.exit(128 + signals[0])
    return list(map(Future.result, futures))


# ---- 3. All the runs


@dataclass
class Variant:
    name: str
    code: Path
    changes: Flags  # what --try gave
    against: "Variant | None"  # the variant that differs from it in just one thing: those changes, or the code
    flags: Flags  # all that the script is given
    runs: dict[int, Result]  # by what is added to the seed
    data: Path = Path()  # the folder of its tokens
    error: str = ""
    edge: str = ""  # the flags whose best value is the first or the last of their sweep


def run_once(variant: Variant, repeat: int, args: Namespace) -> None:
    """A finished run is reused, as long as the code, the flags and the data are the same."""

    def hear(line: str) -> None:
        args.bar.set_postfix_str(line[:70])
        if not ROUTINE.match(line):
            args.note_once(line)

    if variant.error:
        return
    seed = variant.flags.get("seed", 0) + repeat
    flags = variant.flags | {"seed": seed}
    key = fingerprint(variant.code.name, variant.data.name, args.stage, sorted(flags.items()))
    name = re.sub("[^A-Za-z0-9.]+", "-", variant.name).strip("-")
    saved = args.out / f"{name[:40]}-seed{seed}-{key}/scores.json"
    if not saved.exists():
        place = args.places.pop()
        result = run(variant.code, flags | place, variant.data, saved.parent, args.stage, hear)
        args.places.append(place)
        if "error" in result:
            variant.error = result["error"]
            return
        files.write_json(saved, result)
    result = json.loads(saved.read_bytes())
    variant.runs[repeat] = result | {"out": str(saved.parent)}
    for line in result["notes"]:
        hear(line)
    hear(f"{variant.name}, seed {seed}: {result[args.stage.measure]:.4f} in {result['seconds']:.0f} s")
    args.bar.update()


def train_all(variants: list[Variant], repeats: Sequence[int], args: Namespace) -> None:
    """The variants take turns, so that a machine whose speed drifts treats them alike."""
    turns = [(variant, repeat, args) for repeat, variant in itertools.product(repeats, variants)]
    with progress(total=len(turns), unit="run") as args.bar:
        side_by_side(run_once, turns, len(args.places))


# ---- 4. A variant's flags and tokens

LENGTHS = {"steps", "tokens", "epochs", "minutes"}
RATES = {"lr", "lr_embed", "weight_decay"}
PINNED = {"depth", "width", "vocab", "context", "batch", "steps", "dropout", "max_tokens", *OF_A_GPT, *RATES}
# What suits only the baseline is derived anew: Muon's learning rate would be no fair test of AdamW.
FREED_BY = dict.fromkeys(("optimizer", "fast", "from_counts", "tied", "rank"), RATES)
FREED_BY |= {"heads": {"kv_heads", "head_size"}, "model": OF_A_GPT | RATES}
DOWNLOADS = ["downloads/[!.]*", "downloads/[!.]*/**/*", "chats.jsonl"]  # what a data folder holds, besides its tokens
TOKENS = ["train.bin", "val.bin", "tokenizer.json"]
TRIAL = 1000  # this is added to the seed of a run that only chooses, and does not judge


def pinned(given: Flags, changes: Flags, like: Flags) -> Flags:
    """A variant's flags: its changes, over the given flags, over the settings of the run that it is to be like."""
    names = set(PINNED)
    for name, freed in FREED_BY.items():
        if name in changes and changes[name] != like.get(name):
            names -= freed
    flags = {name: like[name] for name in names if like.get(name) is not None}
    flags |= given
    if LENGTHS & set(changes):  # train.py takes only one length
        dropped = LENGTHS
    elif "steps" in flags and "minutes" not in flags:
        dropped = LENGTHS - {"steps"}
    else:
        dropped = LENGTHS - set(given)
    return {name: flags[name] for name in flags if name not in dropped} | changes


@functools.cache
def contents(path: Path) -> list[str]:
    """The digests of a file, or of the files in a folder. A URL has none."""
    paths = [path, *sorted(path.rglob("*"))]
    return [files.digest(file) for file in paths if file.is_file()]


def tokenizing_code(code: Path) -> list[str]:
    paths = code / "tokenizer.py", *code.glob("support/**/*.py")
    return sorted(map(files.digest, paths))


def borrow(folder: Path, args: Namespace) -> None:
    """Link what is ready in --data into a folder of ours. A run replaces files, and never writes into one."""
    folder.mkdir()
    patterns = DOWNLOADS
    if args.ready and args.is_alike:  # the record of those tokens, with absolute paths that hold in any folder
        (folder / "corpus.json").write_text(json.dumps(args.ready))
        patterns = DOWNLOADS + TOKENS
    for pattern in patterns:
        for path in filter(Path.is_file, args.data.glob(pattern)):
            link = folder / path.relative_to(args.data)
            link.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path, link)
            except OSError:  # it may be on another disk
                shutil.copyfile(path, link)


def prepare(variant: Variant, args: Namespace) -> None:
    """Choose a variant's data folder. Variants share one if the flags, files and code that make tokens are the same."""
    typed = {name: variant.flags.get(name) for name in args.given | variant.changes}
    recipe = list(map(typed.get, corpus.RECIPE))
    read = [tokenizing_code(variant.code)]
    for key in PATHS:
        read += [contents(Path(name)) for name in np.ravel(typed.get(key) or [])]
    if not typed.keys() & {"text", "chats", "pairs"}:  # the runs go on with what --data holds
        read += [args.ready, contents(args.data / "chats.jsonl")]
    variant.data = args.out / f"data-{fingerprint(recipe, read, args.is_alike)}"
    if not variant.data.exists():
        borrow(variant.data, args)

    # Under --minutes, tokenizing and choosing a depth would cost only the first seed its time. A pilot run does both.
    is_ready = variant.against and variant.changes and variant.data == variant.against.data
    if "minutes" in variant.flags and not is_ready:
        train_all([variant], [TRIAL], args)
        pilot = variant.runs.pop(TRIAL, {})
        variant.flags = pinned(variant.flags, {}, pilot.get("settings", {}))
    if "init" in typed or not any(recipe):  # the tokenizer is settled, and a --vocab would only ask for the text
        variant.flags.pop("vocab", None)


def best(name: str, code: Path, changes: Flags, against: Variant | None, args: Namespace) -> Variant:
    """A variant that is ready to be trained. If its flags hold a sweep, each combination is tried, and one chosen."""
    like = {}
    if against:
        train_all([against], [0], args)
        if against.error:
            raise UserError(f"{against.name} failed: {against.error}")
        like = against.runs[0]["settings"]
    if not changes:  # an edit may be to the very rules that derive the settings, so only its length is pinned
        like = {"steps": like.get("steps")}
    flags = pinned(args.given, changes, like)
    ranges = swept(flags)

    stem = re.sub(r"--\S+[ =][\d.e-]+,\S+", "", name).split()  # without the sweep
    candidates = []
    for values in itertools.product(*ranges.values()):
        choice = dict(zip(ranges, values, strict=True))
        candidate = Variant(" ".join(stem + as_flags(choice)), code, changes, against, flags | choice, {})
        candidate.edge = " ".join(flag(key) for key in ranges if choice[key] not in ranges[key][1:-1])
        prepare(candidate, args)
        candidates.append(candidate)
    if not ranges:
        return candidate
    train_all(candidates, [TRIAL], args)
    show_table([row_of(candidate, args.stage) for candidate in candidates])
    show("")
    finished = [candidate for candidate in candidates if not candidate.error]
    winner = min(finished, key=lambda one: args.stage.sign * one.runs[TRIAL][args.stage.measure], default=candidate)
    return replace(winner, runs={})


def swept(flags: Flags) -> Flags:
    return {name: values for name, values in flags.items() if isinstance(values, tuple)}


# ---- 5. The table

COLUMNS = {  # the heading, and how a row's entries are written under it
    "": "{name}",
    "parameters": "{params:,}",
    "tokens": "{tokens:,}",
    "seconds": "{seconds:.0f}",
    "bits per byte": "{bpb:.4f}",
    "accuracy": "{val_accuracy:.4f}",
    "reward": "{val_reward:.4f}",
    "at its sweep's edge": "{edge}",
    "against": "{against}",
    "difference": "{difference:+.4f}",
    "interval": "{interval[0]:+.4f} to {interval[1]:+.4f}",
    "verdict": "{verdict}: {why}",
}


def each(variant: Variant, key: str) -> list[Any]:
    """One entry of the results, for each seed."""
    return [variant.runs[repeat][key] for repeat in sorted(variant.runs)]


def row_of(variant: Variant, stage: Stage) -> Result:
    row: Result = {"name": variant.name}
    if variant.error:
        return row | {"verdict": "failed", "why": variant.error}
    for key in ("params", "tokens", "seconds"):
        row[key] = statistics.median_low(each(variant, key))  # not the mean, since the first run may have to tokenize
    scores = each(variant, stage.measure)
    return row | {stage.measure: statistics.fmean(scores), "scores": scores, "runs": each(variant, "out")}


def judged(variant: Variant, variants: int, args: Namespace) -> Result:
    """A variant's row, with how it differs from the one that it is judged against, and the verdict."""
    against, stage = variant.against, args.stage
    row = row_of(variant, stage) | {"edge": variant.edge}
    if variant.error or not against:
        return row
    if against.error:
        return row | {"verdict": "failed", "why": f"its runs finished, but not those of {against.name}"}
    new = variant.runs[0]["settings"]
    old = against.runs[0]["settings"]
    known = set(new) & set(old) - {"out", "data", "device", "tokens", *PATHS}
    differs = {}
    for name in sorted(known | set(variant.changes)):
        if new[name] not in (None, old.get(name)):
            differs[name] = new[name]
    note(f"{variant.name} differs from {against.name} in: {' '.join(as_flags(differs)) or 'no setting'}")
    row |= {"against": against.name, "differs": differs, "baseline_scores": each(against, stage.measure)}

    if each(variant, "scored") != each(against, "scored"):  # a tokenizer that lower-cases has less to predict
        return row | {
            "verdict": "none",
            "why": "scored on other bytes: a tokenizer loses text, or other text is held out",
        }
    differences = np.subtract(row["scores"], row["baseline_scores"])
    row |= judge(differences.tolist(), variants, args.margin or stage.margin, stage.sign)
    ratio = sum(each(variant, "tokens")) / sum(each(against, "tokens"))
    if ratio != 1:
        row["why"] = f"on {ratio:.4g} times the tokens; {row['why']}".rstrip("; ")
    return row


def cell(form: str, row: Result) -> str:
    try:
        return form.format_map(row).rstrip(": ")
    except (KeyError, TypeError):  # this row has no such entry
        return ""


def show_table(rows: list[Result]) -> None:
    columns = []
    for heading, form in COLUMNS.items():
        cells = [heading] + [cell(form, row) for row in rows]
        width = max(map(len, cells))
        if any(cells[1:]):
            columns.append([text.ljust(width) for text in cells])
    for line in zip(*columns, strict=True):
        show("  ".join(line).rstrip())


def report(variants: list[Variant], args: Namespace) -> None:
    rows = [judged(variant, len(variants) - 1, args) for variant in variants]
    files.write_json(args.out / "results.json", rows[1:], indent=2)
    show_table(rows)
    if importlib.util.find_spec("matplotlib"):
        first_seeds = [row["runs"][0] for row in rows if "runs" in row]
        x = "time" if "minutes" in args.given else "steps"
        y = [] if args.stage.measure == "bpb" else [f"--y={args.stage.measure}"]
        plot.main([*first_seeds, *y, f"--x={x}", f"--out={args.out / 'curves.png'}"])


# ---- 6. The flags, and the comparison


def number_or_sweep(number: Any, text: str) -> Any:
    values = sorted(set(map(number, text.split(","))))
    return tuple(values) if len(values) > 1 else values[0]


def parser_for(stage: Stage) -> flags.Parser:
    """The flags of a stage's script. Only a number can be swept, so a comma in a text or a path stays a comma."""
    parser = flags.Parser(None)
    add_flags(parser, stage.settings, defaults=False)
    for action in parser._actions:
        if action.metavar in ("N", "X") and action.dest != "seed":
            action.type = functools.partial(number_or_sweep, action.type)
    return parser


def check_varied(varied: Flags, given: Flags) -> None:
    """A flag that changes what is scored, or how, would give a false verdict."""
    fixed = {"out", "data", "resume", "val_text", "val_chats", "val_frac", "pairs", "reward", "max_tokens"}
    if not given.keys() & {"val_text", "val_chats"}:
        fixed |= {"text", "chats", "columns", *corpus.READING}
    if "base" in given:  # what does not fit is not scored
        fixed.add("context")
    for name in fixed.intersection(varied):
        remedy = "Give it once, outside --try. The data may vary beside a --val-text or --val-chats"
        raise UserError(f"{flag(name)} cannot vary: all runs share their folders, and are scored alike.\n{remedy}.")


def read_changes(text: str, given: Flags, stage: Stage = PRETRAINING) -> Flags:
    """The flags of one --try."""
    words = text.split() if sys.platform == "win32" else shlex.split(text)
    changes = vars(parser_for(stage).parse_args(words))
    check_varied(changes, given)
    return changes


def read_args(argv: Sequence[str] | None) -> Namespace:
    """Our own flags. `given` has those that go to the stage's script, and `ready` the record of --data's tokens."""
    parser = flags.Parser(__doc__)
    parser.epilog = parser_for(PRETRAINING).format_help()
    add = parser.add_argument
    add("--try", dest="tries", action="append", default=[], metavar="FLAGS", help='a variant, as in --try="--lr 0.04"')
    add("--against", metavar="REV", help="the baseline is this git revision, and the working tree is a variant")
    add("--stage", choices=STAGES, default="train", help="a later one takes --base, and its own script's other flags")
    add("--seeds", type=flags.count, default=3, help="runs of each variant (3)")
    add("--margin", type=flags.positive, help="the least difference that matters (0.001; 0.05 for dpo and rl)")
    add("--jobs", type=flags.count, help="runs at a time (one for each GPU, or for every four cores)")
    add("--out", type=Path, default="runs/compare")
    add("--data", type=Path, default="data")
    args, others = parser.parse_known_args(argv)
    args.stage = STAGES[args.stage]
    args.given = given = vars(parser_for(args.stage).parse_args(others))
    given.pop("resume", None)  # finished runs are always reused

    if not args.tries and not args.against:
        raise UserError('there is nothing to compare: give --try="--lr 0.01,0.04", or --against HEAD for an edit')
    if len(LENGTHS & set(given)) > 1:
        raise UserError("give only one of --steps, --tokens, --epochs and --minutes")
    check_varied(swept(given), given)
    args.ready = corpus.read_about(args.data)
    args.recipe = args.ready["recipe"] if args.ready and "text" not in given else {}
    for name in given.get("text") or args.recipe.get("text") or []:
        if Path(name).resolve() in (args.out / "code").resolve().parents:
            raise UserError(f"--out {args.out} is inside --text, so its files would be trained on: choose another")
    return args


def share_the_machine(args: Namespace) -> list[Flags]:
    """The flags of each place where a run can go. Each has a GPU, or an equal share of the cores."""
    device = args.given.get("device") or get_device()
    gpus = torch.cuda.device_count()
    cores = torch.get_num_threads()
    jobs = args.jobs or {"cuda": gpus, "cpu": cores // 4}.get(device, 1)
    if jobs < 2 or "minutes" in args.given or re.search("--minutes|--device", str(args.tries)):
        return [{}]  # where time decides the result, one run must not slow another
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(cores // jobs or 1)
    if device == "cuda" and gpus:
        return [{"device": f"cuda:{place % gpus}"} for place in range(jobs)]
    return [{}] * jobs


def main(argv: Sequence[str] | None = None) -> None:
    args = read_args(argv)
    tries = {text: read_changes(text, args.given, args.stage) for text in args.tries}
    code = copy_code(None, args.out)
    old_code = copy_code(args.against, args.out)
    args.is_alike = tokenizing_code(code) == tokenizing_code(old_code)
    if args.stage is PRETRAINING and not args.is_alike:  # ready tokens would hide the edit, so read their text again
        args.given = {name: value for name, value in args.recipe.items() if value} | args.given
    args.places = share_the_machine(args)
    args.note_once = functools.cache(note)
    note(f"{args.seeds} runs of each variant, {len(args.places)} at a time. Ctrl-C loses no finished run")

    ours = best(args.against or "baseline", old_code, {}, None, args)
    variants = [ours]
    if args.against:
        ours = best("working tree", code, {}, ours, args)
        variants.append(ours)
    for text, changes in tries.items():
        variants.append(best(text, code, changes, ours, args))
    train_all(variants, range(args.seeds), args)
    report(variants, args)


if __name__ == "__main__":
    run_script(main)
