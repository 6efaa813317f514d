"""A table's rows become a file of requests, the engine runs that, and the results are joined to the rows."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from lockstep._batch import nameless_file, read_results, resume_flags, run_to_end
from lockstep._command import Command
from lockstep._errors import LockstepError, LockstepWarning
from lockstep._requests import Record, request_line
from lockstep.table._answers import Answers
from lockstep.table._output import Output
from lockstep.table._sinks import check_writable, joined_batches, joined_schema, write_table
from lockstep.table._sources import ARROW_ERRORS, ArrowSource, Row, Source, open_source
from lockstep.table._template import RowTemplate

PathLike = str | os.PathLike[str]
HOPELESS_START = 100  # As in the engine: if the template fails on this many first rows, it would on the rest.


def _by_row(message: str) -> str:
    """The engine has one line for each row."""
    message = message.replace("the input has changed", "the table or the template has changed")
    return re.sub(
        r"(failed (?:like|at)) line (\d+):|line (\d+) of the input",
        lambda at: f"{at[1]} row {at[2]}:" if at[1] else f"row {at[3]}",
        message,
    )


def _read_schema(schema: Any) -> Record | None:
    """From a file, a dictionary or a Pydantic model."""
    if isinstance(schema, str | os.PathLike):
        try:
            schema = json.loads(Path(schema).read_bytes())
        except (OSError, ValueError) as error:
            raise LockstepError(f"cannot read the schema {str(schema):.200}: {error}") from None
    elif hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if schema is not None and not isinstance(schema, dict):
        raise LockstepError(f"the schema must be a JSON object, found {schema!r:.60}")
    is_wrapped = (
        schema and "schema" in schema and not {"type", "properties"} & schema.keys()
    )  # As OpenAI has it.
    return _read_schema(dict(schema["schema"])) if schema and is_wrapped else schema


def _in_memory(table: Any) -> Source:
    if getattr(table, "ndim", None) == 1 and hasattr(table, "iloc"):
        raise LockstepError("the input is a Series; expected a table. Give its .to_frame()")
    try:
        if hasattr(table, "iloc"):
            return ArrowSource("the DataFrame", pa.Table.from_pandas(table.rename(columns=str)))
        return ArrowSource("the table", pa.table(table))
    except (TypeError, ValueError, *ARROW_ERRORS) as error:
        raise LockstepError(
            f"the input must be a file's name, an Arrow table or a DataFrame that Arrow can hold: {error}. "
            "A column of mixed types needs .astype(str)"
        ) from None


def _stamp(path: Path | None) -> tuple[int, ...] | None:
    status = path.stat() if path and path.exists() else None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None


@dataclasses.dataclass(kw_only=True)
class TableJob:
    """run() documents these. `options` and `flags` are the engine's, as keywords and as they are typed."""

    model: PathLike
    input: Any
    template: str
    output: PathLike | None = None
    json_schema: Any = None
    system: str | None = None
    prefix: str = ""
    delimiter: str | None = None
    encoding: str | None = None
    quoting: str | None = None
    resume: bool = False
    overwrite: bool = False
    retry_errors: bool = False
    dry_run: bool = False
    progress: bool | None = None
    verbose: bool = False
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    flags: Sequence[str] = ()

    def __post_init__(self) -> None:
        """Checks all that can be checked without the model."""
        if self.options.get("n") not in (None, 1) or self.options.get("shard"):
            raise LockstepError(
                "a table has one answer for each of its rows, so it takes neither n nor shard"
            )
        self._resume_flags = resume_flags(self.resume, self.overwrite, self.retry_errors)
        self._command = Command(self.model, self.options, self.flags)
        self._path = Path(self.input) if isinstance(self.input, str | os.PathLike) else None
        self._output = None
        if self.output is not None:
            if (
                self._path
                and self._path.exists()
                and Path(self.output).exists()
                and self._path.samefile(self.output)
            ):
                raise LockstepError(f"the input and the output are the same file, {self.output}")
            self._output = Output(
                Path(self.output), self.resume or self.retry_errors, self.overwrite or self.dry_run
            )
        elif self.resume or self.retry_errors:
            raise LockstepError("resuming needs an output, beside which the results are kept")
        self._stamp = _stamp(self._path)
        self._source = (
            open_source(self._path, self.delimiter, self.encoding, self.quoting)
            if self._path
            else _in_memory(self.input)
        )
        self._template = RowTemplate(self.template, self._source)
        self._schema = _read_schema(self.json_schema)
        self.warnings: list[str] = []

    def run(self) -> Any:
        """The table, if there is no output."""
        with self._work_folder() as folder, self._schema_flags(folder) as schema_flags:
            is_chat = self._has_chat_template(schema_flags)  # Which has the engine check the schema first.
            self.answers = Answers(self._schema, self.prefix, self._source)
            check_writable(self._output.kind if self._output else "", self._source)
            results = folder / "results.jsonl"
            target = ["--dry-run"] if self.dry_run else [f"--output={results}", *self._resume_flags]
            with nameless_file(folder, self._request_lines(is_chat)) as requests:
                self.engine_status, self.warnings = run_to_end(
                    self._command,
                    [f"--input={requests}", *target, *schema_flags],
                    verbose=self.verbose,
                    progress=False if self.dry_run else self.progress,
                    reword=_by_row,
                    unit="row",
                )
            return None if self.dry_run else self._join(map(self.answers.of, read_results(results)))

    def notes(self) -> list[str]:
        """What a user should know of the rows that run() has given."""
        counted = [
            (self.answers.errors, "an error", self.answers.first_error),
            (self.answers.warned, "a warning", self.answers.first_warning),
        ]
        return [
            f"{count} row(s) have {what}. The first is {first}" for count, what, first in counted if count
        ]

    @contextlib.contextmanager
    def _work_folder(self) -> Iterator[Path]:
        with self._output.work_folder() if self._output else tempfile.TemporaryDirectory() as folder:
            yield Path(folder)

    @contextlib.contextmanager
    def _schema_flags(self, folder: Path) -> Iterator[list[str]]:
        with nameless_file(folder, [json.dumps(self._schema).encode()]) as path:
            yield [] if self._schema is None else [f"--json-schema={path}"]

    def _has_chat_template(self, flags: list[str]) -> bool:
        """The engine knows where templates are kept, and loads no weights to tell."""
        try:
            run_to_end(self._command, ["--dry-run", "--chat=?", *flags], stdout=subprocess.DEVNULL)
        except LockstepError as error:
            if "has no chat template" not in str(error):
                raise
            if self.system is not None:
                raise LockstepError(
                    "a system message needs a chat template, and this model has none"
                ) from None
            return False
        return True

    def _request_lines(self, is_chat: bool) -> Iterator[bytes]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        count, failures = 0, []
        for count, row in enumerate(self._source.rows(), 1):
            request: Record
            try:
                text = self._template.render(row)
                text.encode()  # Raises for half of a surrogate pair.
                request = (
                    {"messages": [*system, {"role": "user", "content": text}]}
                    if is_chat
                    else {"prompt": text}
                )
            except Exception as error:
                request = {"error": f"the template failed: {type(error).__name__}: {error}"}
                failures += [request["error"]] if count <= HOPELESS_START else []
                if len(failures) == HOPELESS_START:
                    break
            yield request_line(request, self._command.default_fields)
        if failures and len(failures) == count:
            raise LockstepError(f"the first {count} row(s) all fail. In row 1, {failures[0]}")

    def _check_unchanged(self) -> None:
        if _stamp(self._path) != self._stamp:
            raise LockstepError(
                f"{self._path} changed while the job ran. "
                "If its prompts are still the same, --resume gives the table at once"
            )

    def _join(self, answers: Iterator[Row]) -> Any:
        self._check_unchanged()
        if self._output:
            with self._output.replacement() as partial:
                write_table(partial, self._output.kind, self._source, self.answers, answers)
                self._check_unchanged()
            return None
        added = self.answers.schema
        table = pa.Table.from_batches(
            joined_batches(self._source, added, answers), joined_schema(self._source, added)
        )
        if not hasattr(self.input, "iloc"):
            return table
        import pandas  # The caller has it.

        # With these a column that has a missing value keeps its type, and large integers their digits.
        nullable = {pa.int64(): pandas.Int64Dtype(), pa.bool_(): pandas.BooleanDtype()}
        columns = table.select(added.names).to_pandas(ignore_metadata=True, types_mapper=nullable.get)
        return pandas.concat([self.input, columns.set_axis(self.input.index)], axis=1)


def run(model: PathLike, input: Any, template: str, output: PathLike | None = None, **options: Any) -> Any:
    """Answers a Jinja `template` for each row of `input`: a file, an Arrow table or a DataFrame.

    It writes `output`; without one, it returns an Arrow table, or a DataFrame for a DataFrame. The keywords
    json_schema, system, prefix, delimiter, encoding, quoting, resume, overwrite and retry_errors are the
    command's flags. Any others are as for `pipeline`.
    """
    names = {field.name for field in dataclasses.fields(TableJob)} - {"options", "flags"}
    own = {name: options.pop(name) for name in names & options.keys()}
    own.setdefault("progress", options.pop("use_tqdm", None))
    job = TableJob(model=model, input=input, template=template, output=output, options=options, **own)
    table = job.run()
    # The engine's own tally of errors would say the same as the notes.
    for message in [*(each for each in job.warnings if " failed like " not in each), *job.notes()]:
        warnings.warn(message, LockstepWarning, stacklevel=2)
    return table
