"""From a result to the columns that are added to its row."""

import json
import re
from typing import Any

import pyarrow as pa

from lockstep._errors import LockstepError
from lockstep._requests import Record
from lockstep.table._sources import Row, Source

ARROW_TYPES = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
MOST_REFERENCES = 32  # In a row, since they may go in a circle.


def _resolve(schema: Any, root: Record) -> Record:
    """Follows $ref, and an allOf of one."""
    for _ in range(MOST_REFERENCES):
        if not isinstance(schema, dict):
            break
        if len(schema.get("allOf", [])) == 1 and "properties" not in schema:
            schema = schema["allOf"][0]
        elif str(schema.get("$ref")).startswith("#"):
            path, schema = schema["$ref"].split("/")[1:], root
            for key in path:
                schema = schema.get(key) if isinstance(schema, dict) else None
        else:
            return schema
    return {}


def _types_of(schema: Any, root: Record, depth: int = 0) -> set[str]:
    schema = _resolve(schema, root)
    if "enum" in schema or "const" in schema:
        return {JSON_TYPES.get(type(value), "any") for value in schema.get("enum") or [schema.get("const")]}
    if "type" in schema:
        return set(schema["type"]) if isinstance(schema["type"], list) else {schema["type"]}
    branches = schema.get("anyOf") or schema.get("oneOf")
    if not branches or depth > 1:
        return {"any"}
    return set().union(*(_types_of(branch, root, depth + 1) for branch in branches))


def _column_type(schema: Any, root: Record) -> str | None:
    """None for a field that is kept as JSON text: a list, an object, or one of several types."""
    types = _types_of(schema, root) - {"null"}
    if types == {"integer", "number"}:
        return "number"
    return types.pop() if len(types) == 1 and types <= ARROW_TYPES.keys() else None


class Answers:
    """The columns are output, each field of the schema, finish_reason and error, each after `prefix`."""

    def __init__(self, schema: Record | None, prefix: str, source: Source) -> None:
        self._prefix = prefix
        properties = _resolve(schema, schema).get("properties", {}) if schema else {}
        self._field_types = {name: _column_type(field, schema or {}) for name, field in properties.items()}
        for name in {"output", "finish_reason", "error"} & self._field_types.keys():
            raise LockstepError(
                f"the schema's field {name!r} has the name of a column that is always added; rename it"
            )
        types = {"output": None, **self._field_types, "finish_reason": None, "error": None}
        self.schema = pa.schema(
            [(prefix + name, ARROW_TYPES[kind or "string"]) for name, kind in types.items()]
        )
        # These hold the field's own value where the output is JSON.
        self.json_columns = [prefix + name for name, kind in self._field_types.items() if kind is None]
        for name in self.schema.names:
            if name in source.columns:
                raise LockstepError(
                    f"{source.name} already has a column {name!r}, which the answers would replace. "
                    "Rename it, or give --prefix to put before the new columns' names"
                )
        self.errors = 0
        self.first_error = ""
        self.warned = 0
        self.first_warning = ""

    def of(self, result: Record) -> Row:
        """Also counts the errors and warnings."""
        cells = self._cells(result)
        if cells.get("error"):
            self.errors += 1
            self.first_error = self.first_error or f"row {result['line']}: {cells['error']}"
        if "warning" in result:
            self.warned += 1
            self.first_warning = self.first_warning or f"row {result['line']}: {result['warning']}"
        return dict.fromkeys(self.schema.names) | {self._prefix + name: cell for name, cell in cells.items()}

    def _cells(self, result: Record) -> Row:
        if result.get("error"):
            return {"error": re.sub(r"^line \d+: ", "", result["error"]["message"])}
        [choice] = result["choices"]
        text = choice["message"]["content"] if "message" in choice else choice["text"]
        cells = {"output": text, "finish_reason": choice["finish_reason"]}
        if not self._field_types:
            return cells
        try:
            answer = json.loads(text or "")
        except ValueError:
            return {
                **cells,
                "error": "the answer was cut off; start again with --overwrite and a higher --max-tokens",
            }
        fields = {}
        for name, kind in self._field_types.items():
            value = answer.get(name) if isinstance(answer, dict) else None
            try:
                fields[name] = _as_cell(value, kind)
            except (OverflowError, UnicodeError):
                cells["error"] = f"the answer's {name} does not fit its column; output has it whole"
        return cells | fields


def _as_cell(value: Any, kind: str | None) -> Any:
    if value is None:
        return None
    if kind == "number":
        return float(value)
    if kind == "integer":
        int(value).to_bytes(8, "little", signed=True)  # Raises past 64 bits.
        return int(value)
    cell = json.dumps(value, ensure_ascii=False) if kind is None else value
    str(cell).encode()  # Raises for half of a surrogate pair.
    return cell
