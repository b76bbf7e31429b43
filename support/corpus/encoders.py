"""Many passages to exactly the ids of `Tokenizer.encode`, but faster: on several cores, and each word only once."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tokenizer import Tokenizer

_BATCH = 1 << 19  # characters in which repeated words are looked for
_THREADS = 8  # at most, since each holds a batch's arrays
_LOW_BYTES = np.array([(1 << 8 * n) - 1 for n in range(9)], np.uint64)  # masks that keep the first n bytes of eight


def encode_all(tok: Tokenizer, passages: Iterable[str], dtype: str, own_bpe: bool) -> Iterator[bytes]:
    """Each passage's ids, in order. `own_bpe` says that `Tokenizer.train` made the tokenizer, as "bpe"."""
    encode, size = functools.partial(_whole, tok, dtype), _BATCH // 8
    if own_bpe:
        encode, size = functools.partial(_by_words, tok, dtype, _cuts(tok)), _BATCH
    threads = min(os.cpu_count() or 1, _THREADS if own_bpe else 64)
    pending: deque[Future[list[bytes]]] = deque()
    with ThreadPoolExecutor(threads) as pool:  # sentencepiece and numpy release Python's lock
        for batch in _batches(passages, size):
            pending.append(pool.submit(encode, batch))
            if len(pending) > threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _batches(passages: Iterable[str], size: int) -> Iterator[list[str]]:
    batch, filled = [], 0
    for passage in passages:
        batch.append(passage)
        filled += len(passage) + 16  # even the shortest takes memory
        if filled >= size:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch


def _whole(tok: Tokenizer, dtype: str, batch: list[str]) -> list[bytes]:
    return [np.array(tok.encode(passage), dtype).tobytes() for passage in batch]


def _by_words(tok: Tokenizer, dtype: str, cuts: np.ndarray, batch: list[str]) -> list[bytes]:
    """BPE only ever merges into a piece, so it cannot merge across two bytes that no piece has side by side.

    Cutting at all such places gives "words", and a text's ids are its words' ids, end to end. Most words are
    repeats, whose ids are copied from their twin.
    """
    parts = [passage.encode() for passage in batch]
    text, passage_ends = b"".join(parts), np.cumsum([len(part) for part in parts])
    # NUL serves as padding and as a separator below. A script without spaces has too few repeats to pay.
    if b"\0" in text or text.count(b" ") + text.count(b"\n") <= len(text) // 50:
        return _whole(tok, dtype, batch)
    is_edge = np.ones(len(text) + 1, bool)
    is_edge[1:-1] = cuts[_windows(text, "<u2")[:-1]]
    is_edge[passage_ends] = True
    edges = np.flatnonzero(is_edge)
    starts, lengths = edges[:-1], np.diff(edges)

    twin = _twins(text, starts, lengths)
    distinct = np.flatnonzero(twin == np.arange(len(twin)))
    if lengths[distinct].sum() > 0.6 * len(text):  # too few repeats after all
        return _whole(tok, dtype, batch)
    ids, bounds = _encode_words(tok, dtype, text, starts[distinct], lengths[distinct])

    rank = np.empty(len(twin), np.intp)
    rank[distinct] = np.arange(len(distinct))
    counts = np.diff(bounds)[rank[twin]]
    copied = ids[_ranges(bounds[rank[twin]], counts)]
    ids_before = np.concatenate([[0], np.cumsum(counts)])  # each edge
    ends = ids_before[np.searchsorted(edges, passage_ends)].tolist()
    return [copied[start:end].tobytes() for start, end in itertools.pairwise([0, *ends])]


def _cuts(tok: Tokenizer) -> np.ndarray:
    """For each pair of bytes, read as a little-endian number, whether a text may be cut between the two."""
    cuts = np.ones(1 << 16, bool)
    cuts[_windows(b"\0".join(tok.token_bytes), "<u2")] = False
    cuts[0x8000:0xC000] = False  # the second byte continues a UTF-8 character
    return cuts


def _twins(text: bytes, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each word, the number of an equal word that stands for it: its own, if it is long or none is found."""
    eights, numbers = _windows(text + bytes(8), "<u8"), np.arange(len(starts))
    front = eights[starts] & _LOW_BYTES[np.minimum(lengths, 8)]
    back = eights[starts + 8] & _LOW_BYTES[np.clip(lengths - 8, 0, 8)]
    slots = ((front + back * np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(45)).astype(np.intp)
    table = np.empty(1 << 19, np.int32)  # a hash table that keeps one word in each slot
    table[slots] = numbers
    twin = table[slots].astype(np.intp)
    equal = (front[twin] == front) & (back[twin] == back) & (lengths < 16)  # under 16 bytes, the padding shows the end
    return np.where(equal, twin, numbers)


def _encode_words(
    tok: Tokenizer, dtype: str, text: bytes, starts: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The words' ids, and where each word's begin and end. A NUL, which is in no piece, keeps the words apart."""
    joined = np.frombuffer(text + b"\0", np.uint8)[_ranges(starts, lengths + 1)]
    joined[np.cumsum(lengths + 1) - 1] = 0
    parts = re.findall(r"(?s).{1,4000}[^\0]*", joined.tobytes().decode())  # BPE slows down on long texts
    ids = np.fromiter(itertools.chain.from_iterable(map(tok.encode, parts)), dtype)
    is_nul = ids == tok.encode("\0")[0]
    return ids[~is_nul], np.concatenate([[0], np.flatnonzero(is_nul) - np.arange(len(starts))])


def _windows(text: bytes, dtype: str) -> np.ndarray:
    """For each byte of the text, the number that it and the next few spell. They overlap in memory."""
    return np.ndarray(len(text), dtype, text + bytes(8), strides=(1,))


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """range(start, start + length) for each pair, end to end."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(ends[-1])
