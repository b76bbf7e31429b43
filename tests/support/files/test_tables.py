import datetime
import gzip
import json
import sys
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import chat

from support import UserError, chats
from support.files import tables

COLUMNS = {"question": ["When?", "Who?"], "answer": ["At nine.", "A heron."]}
BOTH = [chat("When?", "At nine."), chat("Who?", "A heron.")]


@pytest.mark.parametrize("table", [COLUMNS, {name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}])
def test_json_that_holds_columns(table):
    Path("c.json").write_text(json.dumps(table))
    assert chats.read("c.json") == BOTH


def test_whole_numbers_that_were_stored_as_floats():
    pq.write_table(pa.table({"q": ["a", "b", "c"], "a": [9.0, 2.5, None]}), "c.parquet")
    assert chats.read("c.parquet") == [chat("a", "9"), chat("b", "2.5")]


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_a_folder_saved_by_datasets(writer):
    Path("saved").mkdir()
    Path("saved/state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
    with writer("saved/data.arrow", pa.table(COLUMNS).schema) as file:
        file.write(pa.table(COLUMNS))
    assert chats.read("saved") == BOTH
    Path("cut.arrow").write_bytes(Path("saved/data.arrow").read_bytes()[:-250])
    with pytest.raises(UserError, match="cut.arrow is a damaged"):
        chats.read("cut.arrow")


def test_a_workbook(capsys, monkeypatch):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("FAQ")
    for row in [["Our FAQ"], [], ["Question", "Answer"], ["a", 9.0], [], ["b", datetime.date(2024, 1, 2)], ["c"]]:
        sheet.append(row)
    book.save("c.xlsx")
    assert chats.read("c.xlsx") == [chat("a", "9"), chat("b", "2024-01-02")]
    said = capsys.readouterr().err
    assert "without the header: Sheet" in said and "B6 is 2024-01-02" in said and "sheet FAQ, row 7" in said
    with pytest.raises(UserError, match="no header with x and y"):
        chats.read("c.xlsx", columns=["x", "y"])
    Path("cut.xlsx").write_bytes(Path("c.xlsx").read_bytes()[:-100])
    with pytest.raises(UserError, match="cut.xlsx is damaged"):
        chats.read("cut.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(UserError, match="pip install openpyxl"):
        chats.read("c.xlsx")


def test_quotes_that_may_join_two_rows_of_a_tsv_get_a_note(capsys):
    Path("c.tsv").write_text('q\ta\nOwl?\t"Hoot.\nHeron?\tNothing."\n')
    chats.read("c.tsv")
    assert "may have swallowed rows (the first is on line 2)" in capsys.readouterr().err


def test_the_limit_of_a_json_array_counts_its_text_and_not_its_file(monkeypatch):
    monkeypatch.setattr(tables, "MAX_JSON", 1000)
    Path("c.json.gz").write_bytes(gzip.compress(json.dumps([{"q": "a", "a": "b"}] * 100).encode()))
    with pytest.raises(UserError, match="c.json.gz: a JSON array is limited"):
        chats.read("c.json.gz")
