"""Retrieval-augmented generation (RAG): a chat that looks up each answer in your own files.

    python -m extras.embed index faq.csv                  # or a folder of documents
    python -m extras.ask faq.idx                          # quote the best row or section
    python -m extras.ask faq.idx --ckpt runs/smol.pt      # let a chat model answer from it

A model has two memories. Its weights are one: training writes a fact there slowly, tied to the words in which it was
taught, and where a fact is missing the model makes one up. Its prompt is the other: what stands there, it can copy.
So leave the weights alone, and take three steps for each question (Lewis et al. 2020, arXiv:2005.11401):

1. Retrieve the row of the index that is nearest to the question.
2. Augment the prompt with that row.
3. Generate the reply, and show the row's place, so that the reader can check it.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import sample
from extras.mesh import Mesh
from extras.search import passages
from extras.search.index_rows import cell
from extras.search.ranking import Hit, Retriever
from model import GPT
from support import UserError, checkpoint, demo, flags, terminal
from support.console import run_script, show
from support.machine import for_sampling
from support.replies import turn
from tokenizer import Chat, Tokenizer

GREEDY = sample.Sampling(temperature=0, max_tokens=256)  # a fact should not be left to chance
_EXAMPLES = {
    "Could I drop in after work?": "The museum closes at 5 pm, and at 9 pm on Fridays.",
    "Do I have to pay to leave my coat?": "Lockers take a 2 dollar coin. They are in the basement.",
}


def calibrate(retriever: Retriever) -> float:
    """The cosine that counts as near. Some row is always the nearest, even to a question about something else.

    How near it comes by chance depends on the model and on the index. So ask some fifty questions about everything
    under the sun, and take the cosine that four in five of them stay below. A few will be on the topic, after all.
    """
    by_chance = [cosines.max() for cosines in retriever.cosines(demo.OFF_TOPIC)]
    return max(0.25, float(np.quantile(by_chance, 0.8)))


def retrieve(retriever: Retriever, question: str, threshold: float) -> list[Hit]:
    """The best row by meaning and by keywords, among those that are near enough in meaning.

    A manual has many sections on like subjects. So those that score almost as well follow, while there is room.
    """
    (hits,) = retriever.search([question], top_k=5, with_keywords=True)
    near = [hit for hit in hits if hit.cosine >= threshold]
    chosen = near[:1]
    for hit in near[1:]:
        sections = [other.row.section for other in (*chosen, hit)]
        is_close = hit.score > near[0].score - 1  # within a standard deviation
        has_room = all(sections) and len("".join(sections)) <= passages.QUOTE
        repeats = any(a in b for a, b in itertools.permutations(sections, 2))
        if is_close and has_room and not repeats:
            chosen.append(hit)
    return chosen


def augment(question: str, hits: list[Hit]) -> Chat:
    """A small model follows examples better than orders, so it is shown two first: that is few-shot prompting.

    It is asked to quote, because in its own words it loses the fact half the time. A larger model can be given more
    freedom: change the prompt, and measure the effect with `python -m bench.ask`.
    """
    if not hits:
        return [turn("user", question)]
    chat: Chat = []
    for asked, source in [*_EXAMPLES.items(), (question, hits[0].row.quote())]:
        prompt = f"Question: {asked}\n\nAnswer by quoting this source: {source}"
        chat += [turn("user", prompt), turn("assistant", source)]
    return chat[:-1]  # the last reply is the model's to write


def load_chat_model(path: str, device: str | None = None) -> tuple[GPT, Tokenizer]:
    model, tok, saved = checkpoint.load(path)
    if not saved.get("chat"):
        raise UserError(f"{path} continues text, and cannot chat: name a chat model, or leave out --ckpt to quote")
    return for_sampling(model, device), tok


def generate(model: GPT, tok: Tokenizer, chat: Chat) -> None:
    """Print the reply as it is written."""
    ids = sample.chat_prompt(tok, chat, model.config.context)
    pieces = sample.stream(model, tok, ids, GREEDY)
    counter = itertools.count()
    terminal.print_as_it_comes((text for text, _ in zip(pieces, counter, strict=False)), stoppable=True)
    if next(counter) >= GREEDY.max_tokens:
        show(f"[cut short at {GREEDY.max_tokens} tokens: without --ckpt, the source is quoted whole]")


def _show_source(hit: Hit) -> None:
    """One line, whatever the file's name and the row hold. A row's own question shows at a glance if it is a miss."""
    source = hit.row.place
    if hit.row.question():
        source += f': "{hit.row.question()}"'
    show(f"[source: {' '.join(source.split())}, cosine {hit.cosine:.2f}]")


def main(argv: Sequence[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("index", type=Path, help="a file that `python -m extras.embed index` wrote")
    add("--ckpt", help="a chat model to word the reply; without one, the row is quoted")
    add("--prompt", help="one question; without it, a chat opens")
    add("--threshold", type=flags.between(-1, 1), help="the least cosine that counts as near (derived)")
    add("--model", help="where the index's embedding model is now, if it has moved")
    add("--as-indexed", action="store_true", help="quote the text as it was, even if its files are no longer so")
    add("--device", help="cpu, cuda, cuda:1 or mps (the best here)")
    args = parser.parse_args(argv)
    if args.prompt is not None and not args.prompt.strip():
        raise UserError("--prompt is empty: ask a question, or leave the flag out to chat")
    chat_model = load_chat_model(args.ckpt, args.device) if args.ckpt else None
    mesh = Mesh(args.device)
    retriever = Retriever(args.index, mesh, args.model, as_indexed=args.as_indexed)
    threshold = calibrate(retriever) if args.threshold is None else args.threshold

    system: Chat = []  # each question stands alone, so only the text of /system carries over
    questions = [args.prompt] if args.prompt else terminal.messages(system)
    for question in map(cell, questions):
        hits = retrieve(retriever, question, threshold)
        if not hits:
            guess = ", so this is the model's own guess" if chat_model else ""
            show(f"[no source: nothing in the index is near enough (cosine {threshold:.2f}){guess}]")
        if chat_model:
            with terminal.forgiving():
                generate(*chat_model, system + augment(question, hits))
            if hits:
                _show_source(hits[0])
        else:
            for hit in hits:
                show(hit.row.quote())
                _show_source(hit)


if __name__ == "__main__":
    run_script(main)
