"""Passages to token files: a sample for the tokenizer, the validation split, and the ids."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from support.cli.console import progress
from support.corpus.encoders import encode_all
from tokenizer import Tokenizer

_HELD_OUT = 0.05  # at most; a large corpus gives 250 kB or a thousandth

Passages = Iterator[tuple[int, str]]  # each with its document's number


class Survey(NamedTuple):
    size: int  # in bytes
    documents: int
    sample: list[str]


def survey(text: Passages, most: int, hold_out: bool) -> Survey:
    """One pass over the text, for its size and an even sample of up to `most` characters."""
    size, document, sample, kept, least = 0, -1, [], 0, _HELD_OUT * hold_out
    with progress(desc="reading", unit="B", unit_scale=True, delay=1) as bar:
        for number, (document, passage) in enumerate(text):  # noqa: B007
            size += len(passage.encode())
            if number % 1024 == 0:
                bar.update(size - bar.n)
            if _lot(number) >= least:
                sample.append((_lot(number), passage))
                kept += len(passage)
            if kept > most:
                least += (1 - least) / 4
                sample = [(lot, passage) for lot, passage in sample if lot >= least]
                kept = sum(len(passage) for _, passage in sample)
    return Survey(size, document + 1, [passage for _, passage in sample])


def opening(found: Survey) -> str:
    """A model that has seen few documents begin cannot begin one, so sampling will open a paragraph instead."""
    for end in (".\n\n", "\n\n", ".\n", "\n") if found.documents < 200 else ():
        if sum(end in passage for passage in found.sample) > len(found.sample) / 4:
            return end
    return ""


def held_out_share(size: int) -> float:
    return min(_HELD_OUT, max(0.001, 250_000 / size))


def _lot(number: int) -> float:
    """Multiples of the golden ratio fall evenly in [0, 1), so those under a share are spread over the whole text."""
    return (number + 1) * 0.6180339887498949 % 1


def write(
    tok: Tokenizer,
    text: Passages,
    dtype: str,
    train: IO[bytes],
    val: IO[bytes],
    share: float = 0,
    size: int | None = None,
    own_bpe: bool = False,
) -> None:
    """Encode passages of `size` bytes in all, and deal `share` of them to `val`."""
    separator = np.array([tok["<|endoftext|>"]], dtype).tobytes()
    text, ahead = itertools.tee(text)
    encoded = encode_all(tok, (passage for _, passage in ahead), dtype, own_bpe)
    last = {train: -1, val: -1}  # the document that each file is in
    with progress(desc="tokenizing", total=size, unit="B", unit_scale=True) as bar:
        for number, (ids, (document, passage)) in enumerate(zip(encoded, text, strict=True)):
            file = val if _lot(number) < share else train
            file.write(ids if last[file] == document else separator + ids)
            last[file] = document
            if not bar.disable:
                bar.update(len(passage.encode()))
