import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import DOCS, JSONL, ROOT, documents, prepare, prose, put, users_model

from support import corpus, files
from support.corpus import passages
from support.readers import converting

CSV = "id,text\n" + "".join('1,"{}"\n'.format(doc.replace('"', '""')) for doc in DOCS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", JSONL.replace("\\n", "\\r\\n")),
        ("a.JSONL.gz", gzip.compress(JSONL.encode())),
        ("a.json", json.dumps([{"text": doc} for doc in DOCS], indent=2)),
        ("a.csv", CSV),
        ("a.csv", ("My export\n\n" + CSV.replace("id,", "id;").replace('1,"', '1;"') + ";\n").encode("utf-16")),
        ("a.csv.gz", gzip.compress(CSV.encode())),
    ],
    ids=range(7),
)
def test_tables_give_a_document_a_row(name, content):
    assert documents("--text", put(name, content)) == DOCS


def test_parquet_field_and_limit():
    pq.write_table(pa.table({"body": [DOCS[0], None, *DOCS[1:]]}), "a.parquet")
    assert documents("--text", "a.parquet", "--field", "body", "--limit", 3) == DOCS[:3]
    with pytest.raises(ValueError, match="columns body.*--field"):
        documents("--text", "a.parquet")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_however_saved_gives_the_same_text(encoding):
    assert documents("--text", put("a.txt", prose(300).replace("\n", "\r\n").encode(encoding))) == [prose(300)]


def test_a_legacy_encoding_is_refused_by_place_then_read_beside_utf8():
    put("d/a.txt", "plain words, and more\nun café\n".encode("cp1252"))
    put("d/b.txt", "thé 語")
    with pytest.raises(ValueError, match=r"a.txt, line 2.*--encoding"):
        documents("--text", "d")
    assert documents("--text", "d", "--encoding", "cp1252") == ["plain words, and more\nun café\n", "thé 語"]


def test_separator_lines_and_a_document_a_line():
    put("a.txt", "one small cat\n<|endoftext|>\r\ntwo dogs\n\nsay <|endoftext| here\n<|endoftext|>")
    assert documents("--text", "a.txt") == ["one small cat\n", "two dogs\n\nsay <|endoftext| here\n"]
    assert documents("--text", "a.txt", "--split", "lines") == ["one small cat", "two dogs", "say <|endoftext| here"]


@pytest.mark.parametrize("before", [20, 2**19 - 5])
def test_an_end_of_text_marker_inside_a_line_ends_a_document(before):
    text = put("a.txt", "a" * before + "<|endoftext|>two<|endoftext|>\nthree")
    found = list(passages([files.Source(Path(text), False)], {}))
    assert found[-2:] == [(1, "two"), (2, "three")]


def test_a_folder_skips_and_counts_what_is_not_text(capsys):
    for name, content in [("a.md", DOCS[0]), ("deep/b.py", DOCS[1]), ("deep/c.json", "{ // settings\n}")]:
        put(f"d/{name}", content)
    for name, content in [(".git/x", "x"), (".env", "x"), ("p.png", b"\x89PNG\0\0"), ("sums.csv", "a,b\n1,2\n")]:
        put(f"d/{name}", content)
    if sys.platform != "win32":  # where only an administrator may make a link
        Path("d/deep/loop").symlink_to(Path("d").resolve())
    assert documents("--text", "d", "d/a.md") == [DOCS[0], DOCS[1]]
    said = capsys.readouterr().err
    assert "2 hidden" in said and "1 binary: p.png (6.00B)" in said and "sums.csv" in said


def test_the_current_folder_does_not_feed_on_its_own_output():
    assert prepare("--text", ".").about == prepare("--text", ".").about


def test_cutting_into_passages_changes_no_id():
    made = prepare("--text", put("a.txt", prose(9000, 1).replace("\n", "  ")), "--val-text", "text.txt")
    assert made.train[1:].tolist() == made.tokenizer.encode(Path("a.txt").read_text(encoding="utf-8"))


def test_the_split_of_one_file_draws_from_all_of_it_and_loses_nothing():
    made = prepare("--text", put("a.txt", "".join(f" {i}" for i in range(60_000))))
    train, val = ([int(n) for n in made.tokenizer.decode(ids[1:]).split()] for ids in (made.train, made.val))
    assert sorted(train + val) == list(range(60_000))
    assert 0.03 < len(val) / 60_000 < 0.07 and {n // 10_000 for n in val} == set(range(6))


def test_a_tiny_text_still_has_both_parts(capsys):
    made = prepare("--text", put("a.txt", prose(10)), "--vocab", 8192)
    assert made.tokenizer.decode([*made.train[1:], *made.val[1:]]) == prose(10) and len(made.val) > 1
    assert "nearest to 8,192" in capsys.readouterr().err


def test_tokens_are_reused_until_anything_changes(capsys):
    def built(*flags):
        capsys.readouterr()
        made = prepare(*flags)
        assert made.tokenizer.decode(made.train[1:40]) in Path("text.txt").read_text(encoding="utf-8")
        return "rebuilding" in capsys.readouterr().err

    prepare("--text", "text.txt")
    assert not built("--text", "text.txt") and not built()
    assert built("--vocab", 300) and not built() and built("--tokenizer", "char")
    assert built("--text", "text.txt")
    stat = os.stat("text.txt")
    put("text.txt", Path("text.txt").read_bytes().replace(b"the", b"teh"))
    os.utime("text.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert built("--text", "text.txt")
    put("data/train.bin", Path("data/train.bin").read_bytes()[:-2])
    assert built()
    prepare("--text", put("other.txt", prose(99).upper()), "--data", "other").tokenizer.save("data/tokenizer.json")
    assert built()


def test_a_users_tokenizer_says_what_it_loses_and_may_not_lose_a_tenth(capsys):
    for _ in ("as it builds", "as it reuses"):
        assert len(prepare("--text", "text.txt", "--tokenizer", put("my.model", users_model())).train) > 99
        assert "drops or replaces" in capsys.readouterr().err
    with pytest.raises(ValueError, match="(?s)drops or replaces.*--allow-skips"):
        prepare("--text", put("greek.txt", "αλφα βητα γαμμα " * 99), "--tokenizer", "my.model")


@pytest.mark.parametrize("text", [prose(900, 1), prose(900, 1).replace(" ", "")], ids=["words", "no spaces"])
def test_a_dummy_prefix_adds_no_space_at_a_cut(text):
    lossless = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    assert documents("--text", put("a.txt", text), "--tokenizer", put("my.model", users_model(**lossless))) == [text]
    made = prepare()
    assert made.tokenizer.adds_space and (" " not in text or made.train[1:].tolist() == made.tokenizer.encode(text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("wiki.xml-p1p30", "<page>\n  <title>Owls</title>\n  <text>They fly by night.</text>\n</page>\n"),
        ("film.srt", "1\n00:00:01,000 --> 00:00:02,500\nThe owl is out.\n"),
        ("app.log", '{"level": "info", "took": 12}\n{"level": "warn", "took": 97}\n'),
        ("build.log", "\x1b[1m\x0fok\x1b[m\x0f \x07café |\x08/\x08\n" * 30),
    ],
    ids=["XML", "subtitles", "JSON log", "colours"],
)
def test_markup_is_learned_as_typed_and_every_run_shows_its_opening(name, text, capsys):
    assert documents("--text", put(name, text)) == [text]
    made = corpus.load(Path("data"))
    capsys.readouterr()
    prepare("--text", name, "--val-text", "val.txt")
    prepare()
    corpus.restore({"data": "data"}, made.about, made.tokenizer)
    assert capsys.readouterr().err.count(f"the text begins: {repr(text)[:25]}") == 3


def test_of_a_notebook_the_cells_are_learned():
    picture = {"output_type": "display_data", "data": {"image/png": "iVBORw0KGgo" * 99}}
    cells = [
        {"cell_type": "markdown", "source": [DOCS[0]]},
        {"cell_type": "code", "source": "f(1)", "outputs": [picture]},
    ]
    (text,) = documents("--text", put("a.ipynb", json.dumps({"cells": cells, "nbformat": 4})))
    assert DOCS[0] in text and "f(1)" in text and "iVBOR" not in text and "cell_type" not in text


@pytest.mark.parametrize("name", ["AA/wiki_00", "rows.jsonl.txt", "part.0001"])
def test_json_lines_are_known_under_any_name(name):
    put(f"d/{name}", JSONL)
    assert documents("--text", "d") == documents("--text", "d", "--field", "text") == DOCS
    put(f"d/{name}", JSONL.replace('"Text"', '"body"'))
    assert documents("--text", "d", "--field", "body") == DOCS
    put(f"d/{name}", json.dumps([{"text": doc} for doc in DOCS], indent=1))
    assert documents("--text", "d") == DOCS


def test_json_lines_without_the_field_are_not_learned_raw():
    with pytest.raises(ValueError, match="fields id, body.*--field"):
        documents("--text", put("part_00", JSONL.replace('"Text"', '"body"')))


def test_a_field_that_no_file_has_is_refused(tok):
    with pytest.raises(ValueError, match="no file is a table"):
        prepare("--text", "text.txt", "--field", "body")
    with pytest.raises(ValueError, match="no file is a table"):
        corpus.encode(tok, ["text.txt"], {"field": "body"}, Path("data"))


def test_a_list_of_texts_gives_a_line_each():
    songs = [{"lines": ["The owl is out,", "the moon is up."]}, {"lines": ["One line\n", "", "and another"]}]
    put("a.json", json.dumps(songs))
    assert documents("--text", "a.json", "--field", "lines") == [
        "The owl is out,\nthe moon is up.",
        "One line\n\nand another",
    ]
    with pytest.raises(ValueError, match="holds a list, not text.*--field"):
        documents("--text", put("b.json", json.dumps([{"text": [{"role": "user"}]}] * 2)))


def test_plain_text_loads_neither_the_readers_nor_the_default_chats():
    put("d/a.txt", prose(99))
    put("d/LICENSE", prose(9, 1))
    code = (
        "import sys; from support import corpus\n"
        "flags = dict.fromkeys(corpus.RECIPE) | {'text': ['d'], 'data': 'data', 'out': 'out', 'allow_skips': False}\n"
        "corpus.prepare(flags); print(*sys.modules)"
    )
    loaded = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True
    )
    assert "support.held_out" in loaded and "support.readers" not in loaded and "support.demo" not in loaded


def test_no_format_that_must_be_converted_is_taken_for_plain_text():
    assert set(converting.CONVERTED) <= set(corpus.DOCUMENTS)


def test_a_vocabulary_past_65535():
    text = "".join(chr(0x20000 + i) + chr(0x30000 + i) + " " for i in range(34_000))
    made = prepare("--text", put("a.txt", text), "--val-text", "text.txt", "--tokenizer", "char", "--vocab", 70_000)
    assert np.max(made.train[1:]) > 65_535 and made.tokenizer.decode(made.train[1:]) == text


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_on_one_huge_line():
    put("val.txt", "Held out, and nowhere else.")

    def peak(copies):
        put("big.txt", prose(30_000).replace("\n", " ") * copies)
        code = (
            "import train; from support import corpus\n"
            "corpus.prepare(train.Settings(text=['big.txt'], val_text=['val.txt']).to_dict())\n"
            "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        )
        return int(subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}))

    assert peak(50) < 1.3 * peak(10)


def test_a_row_that_holds_the_word_text_is_no_header():
    with pytest.raises(ValueError, match="--field"):
        documents("--text", put("a.csv", "id,type,body\n1,text,Hello there\n2,text,Hello again\n"))


def test_damaged_utf8_is_never_read_as_another_encoding():
    with pytest.raises(ValueError, match="line 2.*rest of the file is UTF-8"):
        documents("--text", put("a.txt", "Café déjà vu, once more\n".encode() + b"it\x92s"), "--encoding", "cp1252")


def test_an_edited_chat_format_survives():
    spec = prepare("--text", "text.txt").tokenizer.spec
    put("data/tokenizer.json", json.dumps(spec | {"chat": spec["chat"] | {"system": "Be kind."}}, indent=2))
    assert prepare("--text", "text.txt").tokenizer.spec["chat"]["system"] == "Be kind."
