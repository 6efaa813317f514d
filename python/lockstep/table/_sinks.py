"""The tables that are written: each row of a source, with its answer's columns after its own."""

import base64
import csv
import io
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from lockstep._errors import LockstepError
from lockstep.table._answers import Answers
from lockstep.table._sources import ARROW_ERRORS, CsvSource, Row, Source

# A spreadsheet may run a cell that begins so. The last four are the signs' full-width forms.
FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
NUMBER = re.compile(r" *[-+]?[0-9]+(\.[0-9]+)? *")


def _as_json(value: Any) -> Any:
    """For the types that Parquet has and JSON lacks."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else json.dumps(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or isinstance(value, str | int) else str(value)


def _as_csv(value: Any) -> Any:
    value = _as_json(value)
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and FORMULA.match(value) and not NUMBER.fullmatch(value)
    return "'" + value if is_formula else value


def _write_csv(path: Path, delimiter: str, source: Source, added: list[str], answers: Iterator[Row]) -> None:
    # The cells of a CSV file stay as they were, whatever they hold. All others are made safe.
    own = str if isinstance(source, CsvSource) else _as_csv
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        # Quoting all text keeps a cell whole in a spreadsheet that splits at semicolons too.
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([*map(own, source.columns), *map(_as_csv, added)])
        for row, answer in zip(source.rows(), answers, strict=True):
            writer.writerow(
                [*(own(row.get(name)) for name in source.columns), *map(_as_csv, answer.values())]
            )


def _write_json_lines(path: Path, source: Source, json_columns: list[str], answers: Iterator[Row]) -> None:
    # Half of a surrogate pair becomes the escape that it was read from.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row, answer in zip(source.rows(), answers, strict=True):
            values = {name: json.loads(answer[name]) for name in json_columns if answer[name] is not None}
            file.write(json.dumps(_as_json(row | answer | values), ensure_ascii=False) + "\n")


def joined_schema(source: Source, added: pa.Schema) -> pa.Schema:
    return pa.schema([*source.schema(), *added], source.schema().metadata)


def joined_batches(source: Source, added: pa.Schema, answers: Iterator[Row]) -> Iterator[pa.RecordBatch]:
    schema = joined_schema(source, added)
    for batch in source.batches():
        more = pa.RecordBatch.from_pylist(list(itertools.islice(answers, batch.num_rows)), added)
        yield pa.RecordBatch.from_arrays([*batch.columns, *more.columns], schema=schema)


def check_writable(kind: str, source: Source) -> None:
    """So that a table which Parquet cannot hold is refused before the model runs."""
    if kind != "parquet":
        return
    try:
        pyarrow.parquet.ParquetWriter(io.BytesIO(), source.schema()).close()
        for _ in source.batches():
            pass
    except (UnicodeError, *ARROW_ERRORS) as error:
        raise LockstepError(
            f"{source.name} cannot be written as Parquet ({error}). Write .jsonl or .csv"
        ) from None


def write_table(path: Path, kind: str, source: Source, columns: Answers, answers: Iterator[Row]) -> None:
    if kind == "parquet":
        with pyarrow.parquet.ParquetWriter(path, joined_schema(source, columns.schema)) as writer:
            for batch in joined_batches(source, columns.schema, answers):
                writer.write_batch(batch)
    elif kind == "jsonl":
        _write_json_lines(path, source, columns.json_columns, answers)
    else:
        _write_csv(path, "\t" if kind == "tsv" else ",", source, columns.schema.names, answers)
