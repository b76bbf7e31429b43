"""Passages to token files: a sample for the tokenizer, and the ids."""

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

import numpy as np

from support.cli.console import progress
from support.corpus.held_out import MOST, Passages, Split, random_key
from tokenizer import Tokenizer


class FirstPass(NamedTuple):
    size: int  # in bytes
    documents: int
    sample: list[str]
    split: Split | None  # if the validation text is to come out of this one


def first_pass(text: Passages, most: int, hold_out: bool) -> FirstPass:
    """One pass over the text, for its size and an even sample of up to `most` characters."""
    size, document, sample, kept, least = 0, -1, [], 0, MOST * hold_out
    split = Split() if hold_out else None
    with progress(desc="reading", unit="B", unit_scale=True, delay=1) as bar:
        for number, (document, passage) in enumerate(text):  # noqa: B007
            size += len(passage.encode())
            if split:
                split.see(number, passage)
            if number % 1024 == 0:
                bar.update(size - bar.n)
            if random_key(number) >= least:
                sample.append((random_key(number), passage))
                kept += len(passage)
            if kept > most:
                least += (1 - least) / 4
                sample = [(key, passage) for key, passage in sample if key >= least]
                kept = sum(len(passage) for _, passage in sample)
    return FirstPass(size, document + 1, [passage for _, passage in sample], split)


def opening(found: FirstPass) -> str:
    """A model that has seen few documents begin cannot begin one, so sampling will open a paragraph instead."""
    for end in (".\n\n", "\n\n", ".\n", "\n") if found.documents < 200 else ():
        if sum(end in passage for passage in found.sample) > len(found.sample) / 4:
            return end
    return ""


def write(
    tok: Tokenizer,
    text: Passages,
    dtype: str,
    train: IO[bytes],
    val: IO[bytes],
    split: Split | None = None,
    size: int | None = None,
) -> int:
    """Encode passages of `size` bytes in all, and deal them as `split` says. Returns how many it left out."""
    separator = np.array([tok["<|endoftext|>"]], dtype).tobytes()
    last = {train: -1, val: -1}  # the document that each file is in
    copies = 0
    with progress(desc="tokenizing", total=size, unit="B", unit_scale=True) as bar:
        for number, (document, passage, ids) in enumerate(_encoded(tok, text, dtype)):
            if not (side := split.side(number, passage) if split else "train"):
                copies += 1
                continue
            file = val if side == "val" else train
            file.write(ids if last[file] == document else separator + ids)
            last[file] = document
            bar.update(len(passage.encode()))
    return copies


def _encoded(tok: Tokenizer, text: Passages, dtype: str) -> Iterator[tuple[int, str, bytes]]:
    """Each passage with its ids, in order. Threads help, because sentencepiece releases Python's lock."""

    def encode(batch: list[tuple[int, str]]) -> list[tuple[int, str, bytes]]:
        return [(document, passage, np.array(tok.encode(passage), dtype).tobytes()) for document, passage in batch]

    batches = iter(lambda: list(itertools.islice(text, 64)), [])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        while some := list(itertools.islice(batches, 64)):  # only so many at a time, so that memory stays flat
            yield from itertools.chain.from_iterable(pool.map(encode, some))
