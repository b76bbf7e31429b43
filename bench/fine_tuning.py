"""What fine-tuning taught a chat model, and what it kept.

    python -m bench.fine_tuning runs/smol.pt runs/chat/ckpt_final.pt --taught bench/campsite/faq.csv

A taught question comes back if the greedy reply is the taught one, to the letter. A row of --questions is answered
rightly if the first 48 tokens of the greedy reply match the regular expression in its column must_match.
bench/general.csv has 50 model-written questions of common knowledge.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from support._writing import continue_all

from model import GPT
from support import chats
from support.cli import arguments
from support.cli.console import run_script, show
from support.cli.settings import MachineSettings, add_flags
from support.machine import Machine
from support.runs import checkpoint
from tokenizer import Chat, Tokenizer


def replies(model: GPT, tok: Tokenizer, asked: list[Chat], max_tokens: int = 48) -> list[str]:
    special = set(tok.markers.values())
    written = continue_all(model, [tok.render(chat, prompt=True)[0] for chat in asked], special, max_tokens)
    return [tok.decode(token for token in ids if token not in special) for ids in written]


def taught(model: GPT, tok: Tokenizer, path: str) -> list[tuple[bool, str]]:
    found = chats.read(path)
    longest = max(len(tok.encode(chat[-1]["content"])) for chat in found)
    said = replies(model, tok, [chat[:-1] for chat in found], longest + 4)
    return [(reply == chat[-1]["content"], reply) for chat, reply in zip(found, said, strict=True)]


def matched(model: GPT, tok: Tokenizer, path: str) -> list[tuple[bool, str]]:
    with open(path, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    said = replies(model, tok, [[{"role": "user", "content": row["question"]}] for row in rows])
    return [(bool(re.search(row["must_match"], text, re.I)), text) for row, text in zip(rows, said, strict=True)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments.Parser(__doc__)
    add, general = parser.add_argument, str(Path(__file__).parent / "general.csv")
    add("ckpts", nargs="+", metavar="CKPT")
    add("--taught", nargs="+", default=[], metavar="PATH", help="the chats that it was fine-tuned on")
    add("--questions", nargs="+", default=[general], metavar="CSV", help="columns question and must_match")
    add("--replies", action="store_true", help="print each reply")
    add_flags(parser, MachineSettings)
    args = parser.parse_args(argv)
    machine = Machine(args.device, args.dtype)
    for ckpt in args.ckpts:
        model, tok, _ = checkpoint.load(ckpt, args.data)
        for score, path in [*((taught, path) for path in args.taught), *((matched, path) for path in args.questions)]:
            with machine.autocast():
                marks = score(model.to(machine.device), tok, path)
            for right, reply in marks if args.replies else []:
                show(f"  {'right' if right else 'wrong'}: {reply!r}")
            show(f"{ckpt}: {sum(right for right, _ in marks)} of {len(marks)} on {path}")


if __name__ == "__main__":
    run_script(main)
