"""The tables that are read. Each can be read many times, and only a batch of rows is in memory at once."""

import abc
import codecs
import collections
import contextlib
import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from lockstep._errors import LockstepError

Row = dict[str, Any]

BATCH_ROWS = 4096
LONGEST_CELL = 16 << 20  # In characters. It is the engine's limit for a request.
FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
ADVICE_BY_SUFFIX = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save it as CSV UTF-8"),
    **dict.fromkeys((".gz", ".zst"), "Only an input may be compressed"),
}
NO_TITLE = "The first row must hold the columns' names, with no title above them"
NO_QUOTING = "If quotes in this file are just text, give --quoting none"
ARROW_ERRORS = (pa.ArrowException, OverflowError)


def format_of(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        advice = ADVICE_BY_SUFFIX.get(path.suffix.lower(), "Its name says which")
        raise LockstepError(f"{path} must be a .csv, .tsv, .parquet or .jsonl table. {advice}")
    return FORMATS[path.suffix.lower()]


def in_batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while batch := list(itertools.islice(rest, BATCH_ROWS)):
        yield batch


class Source(abc.ABC):
    name: str
    columns: list[str]

    @abc.abstractmethod
    def rows(self) -> Iterator[Row]: ...

    @abc.abstractmethod
    def schema(self) -> pa.Schema: ...

    def batches(self) -> Iterator[pa.RecordBatch]:
        schema = self.schema()
        return (pa.RecordBatch.from_pylist(rows, schema) for rows in in_batches(self.rows()))

    def _set_columns(self, columns: list[str]) -> None:
        for column, count in collections.Counter(columns).items():
            if count > 1:
                raise LockstepError(
                    f"{self.name} has {count} columns named {column!r}; expected one. {NO_TITLE}"
                )
        self.columns = columns


def _values(column: pa.Array) -> list[Any]:
    """Arrow's own text stands in where Python's types would lose digits, or cannot hold a date."""
    if column.type == pa.float32():
        column = column.cast(pa.string()).cast(pa.float64())
    if column.type != pa.time64("ns"):
        with contextlib.suppress(OverflowError, ValueError):
            return list(column.to_pylist())
    return list(column.cast(pa.string()).to_pylist())


class ArrowSource(Source):
    """A table in memory, or a Parquet file."""

    def __init__(self, name: str, table: pa.Table | pyarrow.parquet.ParquetFile) -> None:
        self.name, self._table = name, table
        self._set_columns(self.schema().names)

    def schema(self) -> pa.Schema:
        return self._table.schema if isinstance(self._table, pa.Table) else self._table.schema_arrow

    def batches(self) -> Iterator[pa.RecordBatch]:
        if isinstance(self._table, pa.Table):
            yield from self._table.to_batches(BATCH_ROWS)
            return
        try:
            yield from self._table.iter_batches(BATCH_ROWS)
        except (OSError, *ARROW_ERRORS) as error:
            raise LockstepError(f"{self.name} is damaged: {error}") from None

    def rows(self) -> Iterator[Row]:
        for batch in self.batches():
            try:
                columns = [_values(column) for column in batch.columns]
            except ARROW_ERRORS as error:
                raise LockstepError(f"{self.name} holds a value that Python cannot: {error}") from None
            for cells in zip(*columns, strict=True):
                yield dict(zip(self.columns, cells, strict=True))


@contextlib.contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Arrow unpacks a .gz or a .zst."""
    try:
        with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as text:
            yield text
    except UnicodeError as error:
        raise LockstepError(
            f"{path} is not {encoding.removesuffix('-sig').upper()} text ({error}). Save it as CSV UTF-8, "
            "or give --encoding: often cp1252 for Excel's plain CSV, and utf-16 for its Unicode text"
        ) from None
    except OSError as error:
        raise LockstepError(f"cannot read {path}: {error}") from None


class CsvSource(Source):
    """Every cell is text, so 007 stays 007.

    Python's reader is used, and not Arrow's, which takes all that follows an unclosed quote for one cell.
    """

    def __init__(
        self, path: Path, delimiter: str | None, usual_delimiter: str, encoding: str, quoting: str | None
    ) -> None:
        self._quoting = quoting
        self.name, self._path, self._encoding = str(path), path, encoding
        self._delimiter = delimiter or usual_delimiter
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
        if delimiter is None:
            self._refuse_other_delimiters()
        records = self._records()
        self._header = next((cells for _, cells in records if cells), [])
        if not self._header:
            raise LockstepError(f"{path} is empty; expected a first row with the columns' names")
        # A spreadsheet also saves the empty rows and columns that were once used.
        used = {index for index, name in enumerate(self._header) if name}
        self._row_count = 0
        for count, cells in enumerate(self._cells(), 1):
            used.update(index for index, cell in enumerate(cells) if cell)
            self._row_count = count if any(cells) else self._row_count
        self._used = sorted(used)
        self._set_columns([self._header[index] for index in self._used])

    def schema(self) -> pa.Schema:
        return pa.schema([(column, pa.string()) for column in self.columns])

    def rows(self) -> Iterator[Row]:
        for cells in itertools.islice(self._cells(), self._row_count):
            yield {self._header[index]: cells[index] for index in self._used}

    def _refuse_other_delimiters(self) -> None:
        with _open_text(self._path, self._encoding) as text:
            first = next((line for line in text if line.strip()), "")
        if first.startswith("sep="):
            raise LockstepError(
                f"{self.name} begins with {first.strip()!r}; expected the columns' names. Remove that line"
            )
        for other, name, typed in [
            (";", "semicolons", "';'"),
            ("\t", "tabs", "tab"),
            (",", "commas", ","),
            ("|", "bars", "'|'"),
        ]:
            if other in first and self._delimiter not in first:
                raise LockstepError(f"{self.name} separates its columns by {name}. Give --delimiter {typed}")

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each with the line on which it begins."""
        with _open_text(self._path, self._encoding) as text:
            quoting: Any = csv.QUOTE_NONE if self._quoting == "none" else csv.QUOTE_MINIMAL
            reader, line = csv.reader(text, delimiter=self._delimiter, quoting=quoting, strict=True), 1
            try:
                for cells in reader:
                    self._refuse_swallowed_rows(line, cells)
                    yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise LockstepError(
                    f"{self.name}: the row at line {line} has a stray or unclosed quote ({error}). "
                    f"{NO_QUOTING}"
                ) from None

    def _refuse_swallowed_rows(self, line: int, cells: list[str]) -> None:
        """Many programs write tabs without quoting. There, two stray quotes would join rows."""
        if (
            self._delimiter == "\t"
            and self._quoting is None
            and any("\t" in cell and "\n" in cell for cell in cells)
        ):
            raise LockstepError(
                f"{self.name}: a quoted cell at line {line} holds tabs and line ends, as other rows would. "
                f"{NO_QUOTING}; otherwise --quoting csv"
            )

    def _cells(self) -> Iterator[list[str]]:
        width = len(self._header)
        records = itertools.dropwhile(lambda record: not record[1], self._records())
        for line, cells in itertools.islice(records, 1, None):
            if width == 1 and not cells:  # There, a blank line is how an empty cell is saved.
                yield [""]
            elif len(cells) == width:
                yield cells
            elif "".join(cells).strip():
                raise LockstepError(
                    f"{self.name}: the row at line {line} has {len(cells)} cell(s); expected {width}. "
                    f"A cell that holds {self._delimiter!r} needs quotes, with no space before them. "
                    f"{NO_TITLE}"
                )


class JsonLinesSource(Source):
    """Rows may differ in their keys and types, unless they are to go to Parquet."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.name, self._path, self._encoding = str(path), path, encoding
        self._set_columns(list(dict.fromkeys(key for row in self.rows() for key in row)))
        self._schema: pa.Schema | None = None

    def rows(self) -> Iterator[Row]:
        with _open_text(self._path, self._encoding) as text:
            for number, line in enumerate(text, 1):
                if not line.strip():
                    continue
                try:
                    row = json.loads(line.removeprefix("\ufeff"))  # Files joined by `cat` have several.
                except (ValueError, RecursionError) as error:
                    raise LockstepError(
                        f"{self.name}: line {number} is not JSON; expected one object a line ({error})"
                    ) from None
                if not isinstance(row, dict):
                    raise LockstepError(
                        f"{self.name}: line {number} must be a JSON object, found {row!r:.60}"
                    )
                yield row

    def schema(self) -> pa.Schema:
        if self._schema is None:
            types = {column: pa.schema([(column, pa.null())]) for column in self.columns}
            for rows in in_batches(self.rows()):
                for column in self.columns:
                    try:
                        found = pa.schema([(column, pa.array([row.get(column) for row in rows]).type)])
                        types[column] = pa.unify_schemas([types[column], found], promote_options="permissive")
                    except ARROW_ERRORS as error:
                        raise LockstepError(
                            f"{self.name}: the column {column!r} fits no one type of Parquet's "
                            f"({error}). Write .jsonl or .csv"
                        ) from None
            self._schema = pa.schema([each.field(0) for each in types.values()])
        return self._schema


def open_source(path: Path, delimiter: str | None, encoding: str | None, quoting: str | None) -> Source:
    kind = format_of(path.with_suffix("") if path.suffix in (".gz", ".zst") else path)
    if not path.is_file():
        raise LockstepError(
            f"{path} is a folder; expected one file" if path.is_dir() else f"there is no file {path}"
        )
    if kind == "parquet":
        try:
            return ArrowSource(str(path), pyarrow.parquet.ParquetFile(path))
        except (OSError, *ARROW_ERRORS) as error:
            raise LockstepError(f"{path} is no Parquet file, or is damaged: {error}") from None
    try:
        encoding = "utf-8-sig" if codecs.lookup(encoding or "utf-8").name == "utf-8" else str(encoding)
    except LookupError:
        raise LockstepError(
            f"there is no encoding {encoding!r}; expected one such as cp1252 or utf-16"
        ) from None
    if kind == "jsonl":
        return JsonLinesSource(path, encoding)
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and len(delimiter) != 1:
        raise LockstepError(f"the delimiter must be one character, or tab, found {delimiter!r}")
    if quoting not in (None, "csv", "none"):
        raise LockstepError(f"quoting must be csv or none, found {quoting!r}")
    return CsvSource(path, delimiter, "\t" if kind == "tsv" else ",", encoding, quoting)
