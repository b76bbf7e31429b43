"""The tables that are not text: parquet and Arrow through pyarrow, and Excel workbooks through openpyxl."""

from __future__ import annotations

import datetime
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support import UserError
from support.cli.console import need, note

_BATCH = 256  # rows that are turned into Python objects at a time


def columnar_rows(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    """The rows of a .parquet or an .arrow file."""
    pyarrow = need("pyarrow")
    try:
        for batch in _parquet_batches(path) if kind == ".parquet" else _arrow_batches(path):
            for start in range(0, len(batch), _BATCH):
                for row in batch.slice(start, _BATCH).to_pylist():
                    yield {name: _whole(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is a damaged or incomplete {kind[1:]} file: {error}") from None


def sheets(path: Path) -> Iterator[tuple[str, list[list[str]]]]:
    """Each sheet's name, and its rows as text. A formula gives the value that was saved with it."""
    openpyxl = need("openpyxl")
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the styles and drawings that it does not read
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            found = [(sheet.title, _cells(sheet, path)) for sheet in book.worksheets]
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, SyntaxError) as error:  # the last is broken XML
        raise UserError(f"{path} is damaged, or no Excel workbook ({error}): save it again, as .xlsx or CSV") from None
    yield from found


def _parquet_batches(path: Path) -> Iterator[Any]:
    with need("pyarrow.parquet").ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
        yield from table.iter_batches(batch_size=_BATCH)


def _arrow_batches(path: Path) -> Iterator[Any]:
    """`datasets` saves Arrow's stream format. Its file format, which Feather is, starts with a signature."""
    ipc = need("pyarrow.ipc")
    with path.open("rb") as file:
        if file.peek(6).startswith(b"ARROW1"):
            table = ipc.open_file(file)
            yield from map(table.get_batch, range(table.num_record_batches))
        else:
            yield from ipc.open_stream(file)


def _whole(value: Any) -> Any:
    """One empty cell makes pandas store a column of whole numbers as floats. 9.0 was 9."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _cells(sheet: Any, path: Path) -> list[list[str]]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut the rows short
    rows, formatted = [], []
    for cells in sheet.iter_rows():
        rows.append([_text(cell) for cell in cells])
        numbers = (cell for cell in cells if cell.value is not None and cell.data_type in "nd")
        formatted += [cell for cell in numbers if cell.number_format not in ("General", "0", "@")]
    if formatted:
        first = formatted[0]
        note(
            f"{path}, sheet {sheet.title}: {len(formatted):,} numbers or dates are read without their format "
            f"({first.coordinate} is {_text(first)}). To keep them as they are shown, save the sheet as CSV"
        )
    return rows


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error such as #N/A
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, float):
        return f"{value:.15g}"  # as many digits as Excel keeps
    return str(need("openpyxl.utils.escape").unescape(str(value)))
