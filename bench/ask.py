"""How often an assistant answers rightly from a file of questions and answers.

    python -m bench.ask                                     # quoting from the campsite's FAQ
    python -m bench.ask my_faq/ --ckpt runs/smol.pt         # also a model's replies from what is retrieved
    python -m bench.ask my_faq/ --ckpt runs/faq/ckpt_final.pt --alone     # a model without an index

The folder has faq.csv, with the columns question and answer, and up to three files of questions to ask:
paraphrases.csv rewords the FAQ's, general.csv is common knowledge, and not_in_faq.csv is on the topic but has no answer
there. A reply is right if the regular expression in the column must_match is found in it, in any letter case.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import sample
from extras import ask, embed
from extras.search import embedders
from extras.search.ranking import Hit, Retriever
from extras.shared.mesh import Mesh
from support import UserError
from support.cli import arguments
from support.cli.console import note, run_script, show
from support.files import tables

_FILES = {"paraphrases": ["question", "must_match"], "general": ["question", "must_match"], "not_in_faq": ["question"]}


def _questions(path: Path, columns: list[str]) -> list[dict[str, str]]:
    rows = list(tables.rows(path, lambda keys: set(columns) <= set(keys), " and ".join(columns)))
    for place, row in rows:
        if not all(row.get(column) for column in columns):
            raise UserError(f"{place}: fill in its {' and '.join(columns)}")
        try:
            re.compile(row.get("must_match", ""))
        except re.error as error:
            raise UserError(f"{place}: must_match is not a regular expression ({error})") from None
    return [row for _, row in rows]


def _score(what: str, asked: list[dict[str, str]], replies: list[str], each: bool) -> None:
    right = [
        bool(re.search(row["must_match"], reply, re.IGNORECASE)) for row, reply in zip(asked, replies, strict=True)
    ]
    for row, reply, is_right in zip(asked, replies, right, strict=True) if each else []:
        note(f"  {'right' if is_right else 'WRONG'}: {row['question']} -> {reply!r}")
    show(f"{what}: {sum(right)} of {len(asked)}")


def _main(argv: Sequence[str] | None = None) -> None:
    add = (parser := arguments.Parser(__doc__)).add_argument
    add("folder", nargs="?", type=Path, default=Path(__file__).with_name("campsite"), help="(bench/campsite)")
    add("--model", default=embedders.RECOMMENDED, help="the embedding model (%(default)s)")
    add("--ckpt", help="a chat model")
    add("--alone", action="store_true", help="ask the chat model without an index")
    add("--show", action="store_true", help="print each reply")
    args = parser.parse_args(argv)
    paths = {name: path for name in _FILES if (path := args.folder / f"{name}.csv").is_file()}
    if not paths:
        raise UserError(f"{args.folder} has no paraphrases.csv, general.csv or not_in_faq.csv to ask")
    if args.alone and not args.ckpt:
        raise UserError("--alone needs a chat model: name it with --ckpt")
    questions = {name: _questions(path, _FILES[name]) for name, path in paths.items()}
    chat_model = ask.load_chat_model(args.ckpt) if args.ckpt else None

    hits: dict[str, list[Hit | None]] = {name: [None] * len(asked) for name, asked in questions.items()}
    if not args.alone:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            index = Path(folder, "faq.idx")
            embed.main(["index", str(args.folder / "faq.csv"), "--model", args.model, "--out", str(index)])
            retriever = Retriever(index, Mesh())
            threshold = ask.calibrate(retriever)
            show(f"threshold: {threshold:.2f}")
            for name, asked in questions.items():
                hits[name] = [ask.retrieve(retriever, row["question"], threshold) for row in asked]
                show(f"{name}, given no row: {hits[name].count(None)} of {len(asked)}")
                if name == "paraphrases":
                    quotes = [hit.row.quote() if hit else "" for hit in hits[name]]
                    _score("paraphrases, quoted rightly", asked, quotes, args.show)
    for name, asked in questions.items():
        if chat_model and "must_match" in _FILES[name]:
            chats = [ask.augment(row["question"], hit) for row, hit in zip(asked, hits[name], strict=True)]
            replies = [sample.complete(*chat_model, chat, ask.GREEDY) for chat in chats]
            _score(f"{name}, answered rightly", asked, replies, args.show)


if __name__ == "__main__":
    run_script(_main)
