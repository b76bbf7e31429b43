"""How often a search finds the passage that a question was written about, in a SQuAD file of the official form."""

import json
from pathlib import Path

import numpy as np

from extras.search import embedders, ranking
from extras.shared.mesh import Mesh
from support.cli import arguments
from support.cli.console import run_script, show


def main() -> None:
    add = (parser := arguments.Parser(__doc__)).add_argument
    add("what", choices=["recall"])
    add("--squad", type=Path, required=True, metavar="FILE")
    add("--model", nargs="+", default=["google-t5/t5-small"], help="(google-t5/t5-small)")
    args = parser.parse_args()
    paragraphs = [part for article in json.loads(args.squad.read_bytes())["data"] for part in article["paragraphs"]]
    passages = [paragraph["context"] for paragraph in paragraphs]
    questions = [qa["question"] for paragraph in paragraphs for qa in paragraph["qas"]]
    wanted = np.array([i for i, paragraph in enumerate(paragraphs) for _ in paragraph["qas"]])

    def report(name: str, scores: np.ndarray) -> None:
        places = (np.argsort(-scores, axis=1, kind="stable") == wanted[:, None]).argmax(1)
        show(f"{name}: " + ", ".join(f"{(places < k).mean():.1%} in the top {k}" for k in (1, 5, 10)))

    bm25 = ranking.BM25(passages)
    keywords = np.array([bm25(question) for question in questions])
    report("BM25", keywords)
    for name in args.model:
        encoder = embedders.load(name, Mesh())
        cosines = encoder(questions, queries=True) @ encoder(passages).T
        report(name, cosines)
        both = [ranking.hybrid(c, k, bm25.mean_length) for c, k in zip(cosines, keywords, strict=True)]
        report(f"{name}, hybrid", np.array(both))


if __name__ == "__main__":
    run_script(main)
