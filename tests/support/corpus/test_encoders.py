import random
from pathlib import Path

import numpy as np
import pytest
from conftest import prose
from test_corpus import prepare, put
from test_tokenizer import users_model

from support.corpus import encoders
from tokenizer import Tokenizer

BITS = [*"ab \n\t.,'é語🦉\u2581\u2585\u00a0", "  ", "    ", "the ", "고양이", "aaaa", "<|end|>", "def f(x):\n", "1234"]
BITS += [
    " " + "abcdefghijklmnopqrs"[:n] + last for n in (6, 7, 13, 14, 15, 16) for last in "ab"
]  # around the keys' sizes


def scramble(rng, most):
    return "".join(rng.choices(BITS[: rng.choice([4, len(BITS)])], k=rng.randrange(most)))


@pytest.mark.parametrize("vocab", [270, 400, 1500])
def test_encoding_by_words_gives_exactly_the_tokenizers_ids(vocab, monkeypatch):
    rng = random.Random(vocab)
    tok = Tokenizer.train([prose(200), *(scramble(rng, 40) for _ in range(300))], vocab)
    passages = [scramble(rng, 30) + " the" * 9 * rng.randrange(4) + scramble(rng, 30) for _ in range(1500)] + [""]
    expected = [np.array(tok.encode(passage), "<u2").tobytes() for passage in passages]
    monkeypatch.setattr(encoders, "_BATCH", 100_000)
    with monkeypatch.context() as patch:
        patch.setattr(encoders, "_whole", lambda *_: pytest.fail("not the fast path"))
        assert list(encoders.encode_all(tok, passages, "<u2", own_bpe=True)) == expected
    for odd in (["a\0b the the the the"], [""], ["語" * 99]):
        assert list(encoders.encode_all(tok, odd, "<u4", True)) == [np.array(tok.encode(odd[0]), "<u4").tobytes()]


@pytest.mark.parametrize("kind", ["unigram", "char", "my.model"])
def test_other_tokenizers_encode_whole_passages(kind, monkeypatch):
    put("my.model", users_model())
    monkeypatch.setattr(encoders, "_by_words", None)
    made = prepare("--text", put("a.txt", prose(20)), "--val-text", "text.txt", "--tokenizer", kind)
    assert made.train[1:].tolist() == made.tokenizer.encode(Path("a.txt").read_text(encoding="utf-8"))
