"""Byte-pair encoding (BPE) by hand, beside the library that tokenizer.py leaves it to.

    python -m lessons.bpe                                     # on Python's library
    python -m lessons.bpe --text my_books/ --show " nothing"  # on your text, and a word of your choice

Spell the text in single characters. Find the commonest pair of neighbours, and merge it everywhere into one new token.
Repeat. The list of merges is the whole tokenizer: to encode a new text, make the same merges in the same order
(Sennrich et al. 2015, arXiv:1508.07909). Nobody tells it what a word or an ending is. They come out of the counts.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from support import UserError, corpus, flags
from support.console import run_script, show
from tokenizer import Tokenizer

Pair = tuple[str, str]
Word = tuple[str, ...]  # its tokens so far

WORD = re.compile(r" *[^ ]+| +")  # a word takes the spaces before it, and no merge crosses from one word to the next
# A token is spaces, letters or other signs. Else "dog", "dog." and "dog!" would each use up an id. Digits stay single.
TOKEN = re.compile(r" +| ?[^\W\d_]+| ?(?:[^\w \t]|_)+")


def count_pairs(words: dict[Word, int]) -> Counter[Pair]:
    """How often each two tokens stand side by side. Each different word is read once, and weighs as its count."""
    pairs: Counter[Pair] = Counter()
    for word, times in words.items():
        for pair in pairwise(word):
            pairs[pair] += times
    return pairs


def merge(word: Word, pair: Pair) -> Word:
    """The word with each occurrence of the pair, from left to right, joined into one token."""
    merged: list[str] = []
    for token in word:
        if merged and (merged[-1], token) == pair:
            merged[-1] += token
        else:
            merged.append(token)
    return tuple(merged)


def commonest(pairs: Counter[Pair]) -> Pair | None:
    """Ties go as in sentencepiece: to the shortest, and then by the alphabet, where it writes a space as ▁."""
    ranked = []
    for pair, count in pairs.items():
        token = "".join(pair)
        if TOKEN.fullmatch(token):
            ranked.append((-count, len(token), token.replace(" ", "▁"), pair))
    return min(ranked)[-1] if ranked else None


def learn(texts: Iterable[str], merges: int) -> Iterator[tuple[Pair, int]]:
    """Yield each merge, and how often its pair occurred."""
    counts: Counter[Word] = Counter()
    for text in texts:
        counts.update(map(tuple, WORD.findall(text)))  # at first, each character is a token
    words = dict(counts)
    for _ in range(merges):
        pairs = count_pairs(words)
        best = commonest(pairs)
        if best is None:
            return
        yield best, pairs[best]
        words = {merge(word, best): times for word, times in words.items()}


def encode(text: str, merges: Sequence[Pair]) -> list[str]:
    tokens: list[str] = []
    for characters in WORD.findall(text):
        word = tuple(characters)
        for pair in merges:
            word = merge(word, pair)
        tokens += word
    return tokens


@dataclass(frozen=True)
class Settings(flags.Flags):
    text: flags.Paths | None = None  # files, folders or URLs; without it, Python's library
    merges: flags.Count = 100  # how many to learn
    show: str = " return the string"  # a text to encode with them


def main(argv: Sequence[str] | None = None) -> None:
    args = Settings.parse(__doc__, argv)
    text = corpus.gather({"text": args.text, "val_text": None}, Path("data"), Path("runs"))["train"]
    excerpt = corpus.first_pass(corpus.passages(text.sources, {}, text.report), 150_000, hold_out=False)
    text.check_and_print()
    texts = [part[:1000].rstrip() for part in excerpt.sample]  # cut as the library's trainer would cut them
    if not texts:
        raise UserError("there is no text in what --text names")

    learned = list(learn(texts, args.merges))
    characters = set("".join(texts))
    tok = Tokenizer.train(texts, vocab=262 + 2 * len(characters) + args.merges)  # with room for every character
    theirs = [piece.decode() for piece in tok.token_bytes[257:]]  # its merges follow <unk> and the 256 bytes

    show(f"{'merge':>5}{'count':>8}  {'pair':26}{'new token':20}sentencepiece's")
    for i, token in enumerate(theirs[: min(20, len(learned))]):
        (left, right), count = learned[i]
        pair = f"{left!r} + {right!r}"
        show(f"{i + 1:5}{count:8,}  {pair:26}{left + right!r:20}{token!r}")
    merges = [pair for pair, _ in learned]
    ours = {left + right for left, right in merges}
    shared = ours.intersection(theirs[: len(merges)])
    show(f"Of these {len(merges)} new tokens, sentencepiece's first {len(merges)} have {len(shared)}.\n")

    before = "|".join(args.show)
    show(f"{'at first':>15}  {before}")
    for number in range(1, len(merges) + 1):
        after = "|".join(encode(args.show, merges[:number]))
        if after != before:
            show(f"{f'after merge {number}':>15}  {after}")
        before = after


if __name__ == "__main__":
    run_script(main)
