"""How good and how fast semantic search is.

    python -m bench.embed recall --squad dev.json --model google-t5/t5-small runs/base/ckpt_final.pt
    python -m bench.embed speed --squad dev.json       # beside a transformers loop that pads every row to 128
    python -m bench.embed million                      # a query against a million rows; needs 2 GB of disk

The file is SQuAD in its official nested form. Each question should find the passage that it was written about.
"""

from __future__ import annotations

import json
import re
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from bench.speed import _race
from extras.search import embedders, index_file, ranking
from extras.search.index_rows import Row
from extras.shared.mesh import Mesh
from support import UserError
from support.cli import arguments
from support.cli.console import need, run_script, show


def _squad(path: Path | None) -> tuple[list[str], list[str], np.ndarray]:
    """The passages, the questions, and each question's passage."""
    if not path:
        raise UserError("name a SQuAD file with --squad")
    paragraphs = [paragraph for article in json.loads(path.read_bytes())["data"] for paragraph in article["paragraphs"]]
    asked = [(qa["question"], i) for i, paragraph in enumerate(paragraphs) for qa in paragraph["qas"]]
    return [paragraph["context"] for paragraph in paragraphs], [q for q, _ in asked], np.array([i for _, i in asked])


def _recall(args: Namespace, mesh: Mesh) -> None:
    passages, questions, wanted = _squad(args.squad)
    show(f"{len(questions):,} questions, {len(passages):,} passages")

    def report(name: str, scores: np.ndarray) -> None:
        places = (np.argsort(-scores, axis=1, kind="stable") == wanted[:, None]).argmax(1)
        show(f"{name}: " + ", ".join(f"{(places < k).mean():.1%} in the top {k}" for k in (1, 5, 10)))

    bm25 = ranking.BM25(passages)
    keywords = np.array([bm25(question) for question in questions])
    report("BM25", keywords)
    for name in args.model:
        encoder = embedders.load(name, mesh)
        cosines = encoder(questions, queries=True) @ encoder(passages).T
        report(name, cosines)
        both = [ranking.hybrid(c, k, bm25.mean_length) for c, k in zip(cosines, keywords, strict=True)]
        report(f"{name}, hybrid", np.array(both))


def _speed(args: Namespace, mesh: Mesh) -> None:
    passages, questions, _ = _squad(args.squad)
    sentences = [sentence for passage in passages for sentence in re.split(r"(?<=[.?!]) (?=[A-Z])", passage)]
    for name in args.model:
        for kind, texts in {
            "questions": questions[:128],
            "sentences": sentences[:128],
            "passages": passages[:64],
        }.items():
            show(f"{name}, {kind} {_race_padded(name, texts, mesh)}")


@torch.no_grad()
def _race_padded(name: str, texts: list[str], mesh: Mesh) -> str:
    library, ours = need("transformers"), embedders.MeanOfStates(name, mesh, 128, "data")
    tok, model = library.AutoTokenizer.from_pretrained(name), library.T5EncoderModel.from_pretrained(name)
    model.to(mesh.device)

    def padded() -> np.ndarray:
        means = []
        for i in range(0, len(texts), 32):
            batch = tok(texts[i : i + 32], padding="max_length", truncation=True, max_length=128, return_tensors="pt")
            states, mask = model(**batch.to(mesh.device)).last_hidden_state, batch["attention_mask"][..., None]
            means.append((states * mask).sum(1) / mask.sum(1))
        return F.normalize(torch.cat(means)).cpu().numpy()

    found: dict[str, np.ndarray] = {}
    seconds = _race(3, mesh, ours=lambda: found.update(ours=ours(texts)), theirs=lambda: found.update(theirs=padded()))
    tokens = np.mean([min(128, len(ours.tokenize(text))) for text in texts])
    speed = f"{len(texts) / seconds['ours']:.0f} rows/s, {seconds['theirs'] / seconds['ours']:.2f} times transformers"
    return f"of {tokens:.0f} tokens: {speed}; vectors within {np.abs(found['ours'] - found['theirs']).max():.0e}"


def _million(args: Namespace, mesh: Mesh) -> None:
    """The rows are random vectors: an exact search takes as long whatever they hold."""
    encoder, query = embedders.load(args.model[0], mesh), ["Which pump is running too hot?"]
    about = ranking.describe(encoder, args.model[0], query[0])
    vectors = (F.normalize(torch.randn(10_000, about["width"])).numpy() for _ in range(100))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "index")
        index_file.write(path, about, vectors, [index_file.record(Row(i, {}, "", "")) for i in range(1_000_000)])
        search = ranking.Retriever(path, mesh).search
        seconds = _race(5, mesh, one=lambda: list(search(query, 10)), many=lambda: list(search(query * 32, 10)))
    show(f"a million rows of {about['width']}: a query takes {seconds['one']:.3f} s, and 32 {seconds['many']:.3f} s")


def _main() -> None:
    parts = {"recall": _recall, "speed": _speed, "million": _million}
    parser = arguments.Parser(__doc__)
    parser.add_argument("what", choices=list(parts))
    parser.add_argument("--squad", type=Path, metavar="FILE")
    parser.add_argument("--model", nargs="+", default=["google-t5/t5-small"], help="(google-t5/t5-small)")
    args, mesh = parser.parse_args(), Mesh()
    show(f"torch {torch.__version__} on {mesh}, {torch.get_num_threads()} threads")
    parts[args.what](args, mesh)


if __name__ == "__main__":
    run_script(_main)
