"""Vectors against transformers and a row at a time, search against a full sort, and tables as people save them."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import ROOT, prose, random_model
from test_t5 import KINDS, ours, refused, tiny, torchrun  # noqa: F401  (tiny is a fixture)

from extras import embed
from extras.t5 import Mesh
from support import checkpoint

TEXTS = [prose(1 + i % 4, i).strip().replace("\n", " ") for i in range(23)]
TABLE = 'Name,Description,Score\ncat,sat on the mat,1\n,,2\nowl,"flew, quietly",3\n고양이,café,\n'
TEMPLATE = ["--template", "{name}: {Description}"]


@pytest.fixture
def models(tiny, tok):  # noqa: F811
    model = random_model(vocab=len(tok), context=24, kv_heads=2)
    checkpoint.save(Path("gpt.pt"), model.config, model.state_dict(), tok, 0)
    return tiny | {"gpt": "gpt.pt"}


def index(model, *flags, name="t.csv", content=TABLE, out="t.idx"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    embed.main(["index", name, "--model", model, "--out", out, "--device", "cpu", *flags])
    return np.array(embed._Index(Path(out)).vectors)


def search(capsys, *flags, name="t.idx"):
    capsys.readouterr()
    embed.main(["search", name, *map(str, flags)])
    lines = capsys.readouterr().out.splitlines()
    return [json.loads(line, parse_constant=lambda word: pytest.fail(f"{word} is not JSON")) for line in lines]


@pytest.mark.parametrize("kind", [*KINDS, "gpt"])
@torch.no_grad()
def test_a_vector_is_the_mean_of_a_rows_states_whatever_its_batch_and_order(models, kind, tok):
    if kind == "gpt":
        model = checkpoint.load("gpt.pt")[0].eval()
        states = [model.states(torch.tensor([tok.encode(text)[:24]])) for text in TEXTS]
    else:
        model, encode = transformers.T5EncoderModel.from_pretrained(models[kind]), ours(models[kind]).encode
        states = [model(torch.tensor([encode(text)])).last_hidden_state for text in TEXTS]
    wanted = F.normalize(torch.cat([some.mean(1) for some in states])).numpy()
    encoder = embed._Encoder(models[kind], Mesh("cpu"))
    for batch in (1, 5, None):
        np.testing.assert_allclose(encoder(TEXTS, batch), wanted, atol=1e-5)
    np.testing.assert_allclose(encoder(TEXTS[::-2]), wanted[::-2], atol=1e-5)


def test_a_folder_with_only_an_encoder_will_do(models):
    transformers.T5EncoderModel.from_pretrained(models["gated"]).save_pretrained("half")
    shutil.copy(Path(models["gated"], "tokenizer.json"), "half")
    assert np.array_equal(index("half", *TEMPLATE), index(models["gated"], *TEMPLATE))


def test_batches_hold_each_row_once_and_little_padding():
    lengths = np.random.default_rng(0).integers(1, 200, 3000).tolist() + [50_000]
    batches = list(Mesh("cpu")._batches(lengths))
    assert sorted(i for batch in batches for i in batch) == list(range(3001))
    assert sum(len(batch) * max(lengths[i] for i in batch) for batch in batches) < 1.02 * sum(lengths)


@pytest.mark.parametrize("kind", ["gated", "gpt"])
def test_search_ranks_by_cosine(models, kind, capsys, monkeypatch):
    monkeypatch.setattr(embed, "_WINDOW", 10)
    vectors = index(models[kind], name="t.txt", content="\n".join(TEXTS))
    Path("queries.txt").write_text("\n\n".join(TEXTS), encoding="utf-8")
    found = search(capsys, "--queries", "queries.txt", "--top-k", 3)
    assert [line["query"] for line in found] == [text for text in TEXTS for _ in range(3)]
    assert [line["row"] for line in found] == np.argsort(-vectors @ vectors.T)[:, :3].flatten().tolist()
    found = search(capsys, "--top-k", 1000, TEXTS[7])
    assert found[0] == {"row": 7, "score": pytest.approx(1, abs=1e-5), "text": TEXTS[7]}
    assert [line["score"] for line in found] == pytest.approx(sorted(vectors @ vectors[7])[::-1], abs=1e-5)


def test_equal_scores_come_in_the_order_of_their_rows():
    vectors = np.eye(2, dtype=np.float32)[[0, 1] * 50]
    embed._write(Path("i"), {"width": 2}, iter([vectors]), [embed._record(i, {}) for i in range(100)])
    found = list(embed._Index(Path("i")).search(vectors[:70], 3))
    assert [[line["row"] for line in lines] for lines in found] == [[0, 2, 4], [1, 3, 5]] * 35


def test_empty_rows_keep_their_numbers_and_no_field_is_lost(models, capsys):
    index("gpt.pt", *TEMPLATE)
    assert "skipped 1 empty rows" in capsys.readouterr().err
    found = search(capsys, "owl: flew, quietly")
    assert found[0] == {
        "row": 2,
        "score": pytest.approx(1),
        "name": "owl",
        "description": "flew, quietly",
        "_score": "3",
    }
    assert sorted(line["row"] for line in found) == [0, 2, 3]
    rows = '{"text": null}\n{"other": 1}\n{"text": "a\\u009b\\u2028\\ud83d", "x": [NaN], "row": 9}\n{"text": " "}\n'
    index("gpt.pt", name="t.jsonl", content=rows)
    (line,) = search(capsys, "a")
    assert line | {"score": 0} == {"row": 2, "score": 0, "text": "a\x9b\u2028\ud83d", "x": [None], "_row": 9}


ROWS = [{"name": "cat", "description": "sat on the mat"}, {"NAME": "고양이", "description": "café, 語"}]
SAVED = {
    "excel.csv": "\ufeffParts list\r\n\r\nName;Description;\r\ncat;sat on the mat;\r\n;;\r\n고양이;café, 語;\r\n",
    "unicode.txt": "name\tdescription\ncat\tsat on the mat\n고양이\tcafé, 語\n".encode("utf-16"),
    "rows.jsonl.gz": gzip.compress("\n\n".join(map(json.dumps, ROWS)).encode()),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(models, name):
    wanted = embed._Encoder("gpt.pt", Mesh("cpu"))(["cat sat on the mat", "고양이 café, 語"])
    for columns in (["name,description"], ["Name", "description"]):
        assert np.array_equal(index("gpt.pt", "--columns", *columns, name=name, content=SAVED[name]), wanted)


def test_long_rows_are_cut_and_counted(models, capsys):
    rows = "the cat " * 40 + "sat\n" + "the cat " * 50 + "flew\nowl\n"
    vectors = index(models["original"], "--context", "16", name="t.txt", content=rows)
    assert "2 rows are longer" in capsys.readouterr().err and np.allclose(vectors[0], vectors[1], atol=1e-6)


def test_an_index_knows_its_model(models, tok, capsys, monkeypatch):
    index("gpt.pt", *TEMPLATE)
    before = search(capsys, "cat")
    Path("elsewhere").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("elsewhere")
        assert search(capsys, "cat", name="../t.idx") == before
    Path("gpt.pt").rename("moved.pt")
    assert "which is gone" in refused(embed.main, ["search", "t.idx", "cat"], capsys)
    assert search(capsys, "cat", "--model", "moved.pt") == before
    other = random_model(1, vocab=len(tok))
    checkpoint.save(Path("gpt.pt"), other.config, other.state_dict(), tok, 0)
    assert "not the model that built" in refused(embed.main, ["search", "t.idx", "cat"], capsys)


def test_a_failed_rebuild_leaves_the_old_index(models, monkeypatch):
    before = index("gpt.pt", *TEMPLATE)
    monkeypatch.setattr(embed._Encoder, "_embed", lambda self, texts, _: [(np.full(32, np.nan), False)] * len(texts))
    with pytest.raises(ValueError, match="not finite"):
        index("gpt.pt", "--columns", "name")
    assert np.array_equal(embed._Index(Path("t.idx")).vectors, before) and not list(Path().glob(".*"))


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("index t.csv --columns name price", "has no header with the columns 'name', 'price'"),
        ("index t.csv", "--columns or --template"),
        ("index t.jsonl --columns price", "has the columns name, and no 'price'"),
        ("index t.jsonl --columns name", "no row with any text"),
        ("index t.csv --template name", "name a column"),
        ("index t.csv --template {name} --columns name", "not allowed with"),
        ("index nope.csv", "does not exist"),
        ("index .", "is a folder"),
        ("index gpt.pt", "not a text file"),
        ("index text.txt --out t.csv", "is not an index: choose another --out"),
        ("index text.txt --model nope.pt", "nope.pt does not exist"),
        ("search t.idx", "either a QUERY"),
        ("search t.idx cat --top-k 0", "--top-k"),
        ("search nope.idx cat", "does not exist"),
        ("search t.csv cat", "is not an index"),
        ("search short.idx cat", "damaged or incomplete"),
        ("search newer.idx cat", "from a newer flatgpt"),
    ],
)
def test_a_mistake_gets_one_short_message(models, flags, says, capsys):
    index("gpt.pt", *TEMPLATE)
    Path("t.jsonl").write_text('{"name": ""}\n')
    Path("short.idx").write_bytes(Path("t.idx").read_bytes()[:-5])
    Path("newer.idx").write_bytes(Path("t.idx").read_bytes().replace(b'_index": 1', b'_index": 2'))
    command, *rest = flags.split()
    defaults = ["--model", "gpt.pt", "--out", "new.idx"] * (command == "index")
    assert says in refused(embed.main, [command, *defaults, *rest], capsys)
    assert not Path("new.idx").exists() and Path("t.csv").read_text(encoding="utf-8") == TABLE


def test_an_index_of_format_1_still_opens(capsys):
    """Never regenerate it: a new format gets a new folder. Its model is the checkpoint of format 1."""
    folder, model = ROOT / "tests/formats/index-1", ROOT / "tests/formats/1/run/ckpt_000004.pt"
    expected = json.loads((folder / "expected.json").read_bytes())
    found = search(capsys, expected["query"], "--model", model, name=str(folder / "animals.idx"))
    assert found == [line | {"score": pytest.approx(line["score"], abs=1e-4)} for line in expected["results"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "lines", "shards", "rows"), [("gated", 2, 2, 23), ("gpt", 1, 2, 23), ("gpt", 3, 1, 2)]
)
def test_a_mesh_builds_the_index_of_one_process(models, kind, lines, shards, rows):
    alone = index(models[kind], name="t.txt", content="\n".join(["", *TEXTS[:rows]]))
    flags = ["--model", models[kind], "--out", "mesh.idx", "--batch", 5, "--mesh", f"{lines},{shards}"]
    torchrun(lines * shards, "-m", "extras.embed", "index", "t.txt", *flags, "--device", "cpu")
    shared = embed._Index(Path("mesh.idx"))
    assert len(alone) == rows and bytes(shared.records) == bytes(embed._Index(Path("t.idx")).records)
    np.testing.assert_allclose(shared.vectors, alone, atol=1e-5)


@pytest.mark.real
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
@torch.no_grad()
def test_a_real_model_gives_the_vectors_of_a_padded_transformers_loop(name, capsys):
    rows = [
        "The dog barked at the postman.",
        "Interest rates rose again.",
        "Bake the bread for an hour.",
        "word " * 200,
    ]
    vectors = index(name, "--context", "128", name="t.txt", content="\n".join(rows))
    options = {"padding": "max_length", "truncation": True, "max_length": 128, "return_tensors": "pt"}
    batch = transformers.AutoTokenizer.from_pretrained(name)(rows, **options)
    states = transformers.T5EncoderModel.from_pretrained(name)(**batch).last_hidden_state
    np.testing.assert_allclose(vectors, F.normalize((states * batch["attention_mask"][..., None]).sum(1)), atol=1e-5)
    assert search(capsys, "Banks made loans more expensive.")[0]["row"] == 1
