import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import ROOT, chat, script

from support import _tables, chats

HI = chat("hi", "Hello, é")


def read(content, name="c.jsonl"):
    text = content if isinstance(content, (str, bytes)) else json.dumps(content)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return chats.read(name)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": HI},
        HI,
        {"Messages": [{"Role": "USER", "Content": [{"type": "text", "text": "hi"}]}, HI[1]]},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "Hello, é"}]},
        {"instruction": "hi", "input": "", "output": "Hello, é"},
        {"instruction": "hi", "context": None, "response": "Hello, é", "category": "x"},
        {"prompt": "hi", "completion": "Hello, é"},
        {"prompt": HI[:1], "completion": HI[1:]},
        {" Question": "hi", "ANSWER": "Hello, é"},
        {"Q": "hi", "A": "Hello, é", "label": 0},
    ],
)
def test_each_shape_as_lines_and_as_an_array(row):
    assert (
        read(f"{json.dumps(row)}\n\n{json.dumps(row)}") == read(json.dumps([row, row], indent=1), "c.json") == [HI, HI]
    )


def test_inputs_and_passages_join_the_prompt():
    assert read({"instruction": "Add", "input": "1 1", "output": 2}) == [chat("Add\n\n1 1", "2")]
    expected = [chat("Owls fly.\n\nWho?", "Owls")]
    qas = [{"question": "Who?", "answers": [{"text": "Owls"}, {"text": "x"}]}, {"question": "Why?", "answers": []}]
    assert read({"data": [{"paragraphs": [{"context": "Owls fly.", "qas": qas}]}]}, "c.json") == expected
    flat = {"context": "Owls fly.", "question": "Who?", "answers": {"text": ["Owls", "x"], "answer_start": [0, 1]}}
    pq.write_table(pa.Table.from_pylist([flat]), "c.parquet")
    assert read(flat) == chats.read("c.parquet") == expected


@pytest.mark.parametrize(
    "content",
    [
        'Q,A\nhi,"Hello, é"\n',
        "\ufeffMy FAQ;\r\n\r\nquestion;Answer\r\n;\r\nhi;Hello, é\r\n\r\n",
        "sep=;\nid;Q;A;\n1;hi;Hello, é;\n",
        'question, answer\nhi, "Hello, é"',
        "prompt\tcompletion\nhi\tHello, é\n".encode("utf-16"),
        'messages\n"' + json.dumps(HI).replace('"', '""') + '"\n',
    ],
    ids=range(6),
)
def test_tables_however_saved(content):
    assert read(content, "c.csv") == [HI]


def test_quotes_in_a_tsv_are_text_unless_they_quote_the_cell():
    assert read('q\ta\n"Hi" she said\tyes\n', "c.tsv") == [chat('"Hi" she said', "yes")]
    assert read('q\ta\n"two\nlines"\tyes\n', "c.tsv") == [chat("two\nlines", "yes")]


def test_tool_calls_are_learned_and_their_results_are_not(tok):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
    turns = [
        HI[0],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        HI[1],
    ]
    ids, mask = tok.render(read({"messages": turns})[0])
    learned = tok.decode(i for i, learn in zip(ids, mask, strict=True) if learn)
    assert learned == '{"name": "add", "arguments": {"x": 1}}<|end|>Hello, é<|end|>' and "2<|end|>" in tok.decode(ids)


def test_what_is_skipped_is_counted(capsys):
    rows = [{"messages": HI}, {"messages": [HI[0], {"role": "assistant"}]}, {"q": "hi", "a": None}]
    assert read("\n".join(map(json.dumps, rows))) == [HI]
    assert "skipped 2: no reply (the first is c.jsonl, line 2)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("c.jsonl", '{"q": "a", "a": "b"}\n\n{"q": "a", "a"\n{"q": "a", "a": "b"}', "line 3: broken JSON"),
        ("c.json", '[\n{"q": "a", "a": "b"},\n{"q": oops}]', "line 3: broken JSON"),
        ("c.json", '[\n{"q": "a", "a": "b"},\n', "never closed"),
        ("c.json", '[\n{"q": "a", "a": "b"},\n{"x": 1}]', "line 3: this row has the keys x"),
        ("c.jsonl", '{"messages": [{"role": "cat", "content": "x"}]}', "line 1: a turn has the role 'cat'"),
        ("c.jsonl", '{"messages": "hi"}', "line 1: the turns must be a list"),
        ("c.jsonl", '{"q": ' + "[" * 101 + "]" * 101 + "}", "100 levels"),
        ("c.jsonl", '{"q": ' + "[" * 99_999, "100 levels"),
        ("c.csv", "q,a\nx,y\nx,y,z\n", "line 3: 3 cells under 2 columns"),
        ("c.csv", 'q,a\nx,"y\nx,y\n', "line 2: broken row"),
        ("c.csv", "name,age\nx,1\n", "no header with"),
        ("c.csv", "q,a\n", "no conversation"),
    ],
    ids=range(12),
)
def test_a_broken_row_is_named(name, content, says):
    with pytest.raises(ValueError, match=f"{name}.*{says}"):
        read(content, name)


def test_a_row_past_the_limit(monkeypatch):
    monkeypatch.setattr(_tables, "MAX_ROW", 50)
    with pytest.raises(ValueError, match="line 1: a row is limited"):
        read({"q": "x" * 50, "a": "y"})


@pytest.mark.parametrize("console", ["utf-8", "ascii"])
def test_the_command_prints_what_reads_back_the_same(console):
    found = read({"q": "hi\x1b\x9b", "a": "語"})
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": console}
    assert read(script("support/chats.py", "c.jsonl", env=env).stdout, "again.jsonl") == found


def test_shapes_that_are_easy_to_misread():
    assert read({"instruction": "Count", "output": ["one", "two"]}) == [chat("Count", "one\ntwo")]
    assert read({"prompt": "hi", "completion": HI[1:]}) == read({"prompt": HI[:1], "completion": "Hello, é"}) == [HI]
    assert read({"question": "Add", "input": "1 1", "answer": 0}) == [chat("Add\n\n1 1", "0")]
    assert read([{"role": "doctor", "q": "hi", "a": "Hello, é"}], "c.json") == [HI]
    assert read([dict(reversed(turn.items())) for turn in HI], "c.json") == [HI]
    cell = "{'text': array(['Owls'], dtype=object), 'answer_start': array([0], dtype=int32)}"
    assert read(f'question,answers\nWho?,"{cell}"\n', "c.csv") == [chat("Who?", "Owls")]
