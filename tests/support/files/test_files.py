"""What is read, what is left out, and what is said about it."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import random
import sys
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest
from conftest import prose
from test_corpus import DOCS, JSONL, documents, prepare, put

from support import UserError, corpus, files
from support.corpus import sources

NOISE = random.Random(0).randbytes(50_000)
STORY = "The owl woke and flew over the barn."


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize(("ending", "pack"), [("xz", lzma.compress), ("bz2", bz2.compress), ("zst", zstd)])
def test_compressed_files_are_read_whole_or_refused(ending, pack):
    if ending == "zst" and sys.version_info < (3, 14):
        pytest.importorskip("backports.zstd")
    halves = pack(JSONL[:99].encode()) + pack(JSONL[99:].encode())  # as parallel compressors write them
    assert documents("--text", put(f"a.jsonl.{ending}", halves)) == DOCS
    with pytest.raises(UserError, match="damaged or incomplete"):
        documents("--text", put(f"b.txt.{ending}", pack(prose(900).encode())[:-30]))


def test_an_archive_is_named():
    with tarfile.open("a.tar.gz", "w:gz") as tar, zipfile.ZipFile("a.zip", "w") as packed:
        tar.add("text.txt")
        packed.write("text.txt")
    for name in ("a.tar.gz", "a.zip"):
        with pytest.raises(UserError, match=f"{name} is an archive: unpack"):
            prepare("--text", name)


def test_a_git_lfs_pointer_is_named():
    put("d/a.parquet", f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 19447282\n")
    with pytest.raises(UserError, match="a.parquet is a Git LFS pointer.*git lfs pull"):
        prepare("--text", "d")


def test_a_saved_data_set_gives_its_rows_and_not_its_metadata(capsys):
    for name in ("dataset_dict.json", "train/dataset_info.json", "train/state.json"):
        put(f"d/{name}", '{"splits": ["train"]}')
    table = pa.table({"text": DOCS})
    with pa.ipc.new_stream("d/train/data-00000-of-00001.arrow", table.schema) as writer:
        writer.write_table(table)
    assert documents("--text", "d") == DOCS
    assert "skipped 3 with a data set's metadata" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [("rows.dat", NOISE, r"rows.dat \(50.0kB\)"), ("train.jsonl", json.dumps({"story": prose(99)}), "train.jsonl")],
    ids=["binary", "no field"],
)
def test_a_folder_that_is_mostly_skipped_stops_training_and_evaluation(name, content, says, tok):
    put("d/README.md", DOCS[0])
    put(f"d/{name}", content)
    with pytest.raises(UserError, match=f"most of the bytes were skipped: {says}"):
        prepare("--text", "d")
    with pytest.raises(UserError, match=f"most of the bytes were skipped: {says}"):
        corpus.encode(tok, ["d"], {}, Path("data"))


def test_history_pictures_and_earlier_runs_are_counted_but_stop_nothing(capsys):
    put("d/README.md", DOCS[0])
    for name in (".git/pack", "runs/a.txt", "runs/old/b.txt", *(f"{n}.png" for n in range(5))):
        put(f"d/{name}", NOISE)
    assert documents("--text", "d", "d/README.md", "--out", "d/runs") == DOCS[:1]
    said = capsys.readouterr().err
    assert "5 .png (250kB)" in said and "2 under --out" in said and "named more than once" in said


@pytest.mark.parametrize(
    ("name", "content", "flags", "says"),
    [
        ("test.jsonl", JSONL, {}, "--val-text"),
        ("page.html", f"<p>{STORY}</p>", {}, "read as source"),
        ("letter", "{\\rtf1 " + STORY + "}", {}, "read as source"),
        ("notes.ipynb", json.dumps({"cells": [STORY]}), {}, "read as source"),
        ("a.txt", "one<|endoftext|>two\n<|endoftext|>\n<|im_end|>", {}, "ends a document): 2"),
        ("a.jsonl", json.dumps({"text": "<|im_start|>hi</s>"}), {}, "ends a document): 2"),
        ("a.jsonl.txt", JSONL, {"field": "text"}, "--field is not used"),
        ("a.jsonl.txt", JSONL, {}, "rename them to .jsonl"),
    ],
    ids=range(8),
)
def test_a_doubtful_reading_gets_a_note(name, content, flags, says, capsys, tok):
    put("d/train.jsonl", JSONL)
    prepare("--text", "d")
    assert says not in capsys.readouterr().err
    put(f"d/{name}", content)
    prepare("--text", "d", *(word for flag, value in flags.items() for word in (f"--{flag}", value)))
    assert capsys.readouterr().err.count(says) == 1
    corpus.encode(tok, ["d"], flags, Path("data"))
    assert says in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_without_a_byte_order_mark_is_read_or_refused(encoding):
    with files.open_text(Path(put("a.txt", f"The {prose(20)}".encode(encoding)))) as file:
        assert file.read() == f"The {prose(20)}"
    for start in ("고양이", "가는", "一"):
        with contextlib.suppress(UserError):
            assert documents("--text", put("a.txt", f"{start} {STORY}".encode(encoding))) == [f"{start} {STORY}"]


@pytest.mark.parametrize(
    "text", ["A\0 stray zero does not make this UTF-16.\n", "Nor does one at a line's end.\n\0" * 2]
)
def test_a_stray_zero_is_not_utf16(text):
    with files.open_text(Path(put("a.txt.gz", gzip.compress(text.encode())))) as file:
        assert file.read() == text


def test_an_array_of_numbers_is_not_utf32():
    with pytest.raises(UserError, match="not a text file"):
        files.find([put("a.dat", b"\x20\0\0\0\0\0\0\xf0" * 99)], Path("data"))


def pdf(text):
    pypdf = pytest.importorskip("pypdf")
    name, entries, writer, out = (
        pypdf.generic.NameObject,
        pypdf.generic.DictionaryObject,
        pypdf.PdfWriter(),
        io.BytesIO(),
    )
    page, drawing = writer.add_blank_page(400, 99), pypdf.generic.ContentStream(None, None)
    font = entries({name("/Subtype"): name("/Type1"), name("/BaseFont"): name("/Helvetica")})
    page[name("/Resources")] = entries({name("/Font"): entries({name("/F"): font})})
    drawing.set_data(f"BT /F 9 Tf ({text}) Tj ET".encode())
    page.replace_contents(drawing)
    writer.write(out)
    return out.getvalue()


def test_a_pdf_gives_its_text_and_a_scan_is_named(capsys, monkeypatch):
    assert documents("--text", put("paper", pdf(STORY))) == [STORY]
    with pytest.raises(UserError, match="scan.pdf holds no text.*OCR"):
        prepare("--text", put("d/scan.pdf", pdf("")))
    with pytest.raises(UserError, match="cut.pdf cannot be read as PDF"):
        prepare("--text", put("cut.pdf", pdf(STORY)[:200]))
    put("d/a.txt", prose(99))
    assert documents("--text", "d") == [prose(99)] and "1 without text: scan.pdf" in capsys.readouterr().err
    monkeypatch.setitem(sources._LIBRARIES, ".pdf", ("not_installed", "pypdf"))
    assert documents("--text", "d") == [prose(99)] and "pip install pypdf" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["docx", "epub"])
def test_word_files_and_ebooks(kind):
    text = f"{STORY} Café 고양이. {STORY} {STORY}\n\nThe end.\n"
    pytest.importorskip("pypandoc").convert_text(text, kind, "markdown", outputfile=f"a.{kind}")
    assert [document.strip() for document in documents("--text", f"a.{kind}")] == [text.strip()]


def test_two_writers_of_one_file_do_not_mix():
    with files.replacing(Path("d/a")) as first:
        first.write(b"first")
        with files.replacing(Path("d/a")) as second:
            second.write(b"the second")
            assert len(list(Path("d").glob(".a*.flatgpt-partial"))) == 2
    assert [path.read_bytes() for path in Path("d").iterdir()] == [b"first"]
