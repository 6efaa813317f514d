"""From a row to its prompt."""

import itertools
import json
import math
from typing import Any

import jinja2
import jinja2.meta
import jinja2.nodes
import jinja2.sandbox

from lockstep._errors import LockstepError
from lockstep.table._sources import Row, Source

RESERVED = {"self", "none", "None", "true", "True", "false", "False"}
ODD_NAMES = 'A column with an unusual name is written {{ row["its name"] }}'


def _for_prompt(cell: Any) -> Any:
    """A cell reads the same from any format, and from any system."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    return cell.replace("\r\n", "\n") if isinstance(cell, str) else cell


def _printed(value: Any) -> Any:
    if callable(value) and not isinstance(value, jinja2.Undefined):
        raise TypeError(f"it prints a function, not a column. {ODD_NAMES}")
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return _for_prompt(value)


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """row.items is the column, if there is one, and not the dictionary's method."""
        return (
            obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)
        )


def _reserved_words_in(text: str, environment: jinja2.Environment) -> set[str]:
    words = [(kind, word) for _, kind, word in environment.lex(text) if kind != "whitespace"]
    return {
        word
        for (_, before), (kind, word) in itertools.pairwise(words)
        if kind == "name" and before not in (".", "is", "not")
    } & RESERVED


def _keys_of_row(tree: jinja2.nodes.Template) -> set[str]:
    """Those in row["..."]."""
    return {
        lookup.arg.value
        for lookup in tree.find_all(jinja2.nodes.Getitem)
        if lookup.node == jinja2.nodes.Name("row", "load") and isinstance(lookup.arg, jinja2.nodes.Const)
    }


def _advice(name: str, columns: list[str]) -> str:
    if name in (column.strip() for column in columns):
        return "Remove the spaces around that name in the file"
    if any(mark in column for column in columns for mark in ";|\t"):
        return "If another character separates them, name it with --delimiter"
    return ODD_NAMES


class RowTemplate:
    """Its variables are the columns, and `row`. What a cell holds is never read as a template."""

    def __init__(self, text: str, source: Source) -> None:
        environment = _Environment(undefined=jinja2.StrictUndefined, finalize=_printed)
        try:
            tree = environment.parse(text)
            self._template = environment.from_string(text)
        except jinja2.TemplateSyntaxError as error:
            raise LockstepError(
                f"the template is not Jinja, at line {error.lineno}: {error.message}. {ODD_NAMES}"
            ) from None
        self._columns = source.columns
        if not self._columns:  # JSON Lines without a row.
            return
        listed = f"{source.name} has the columns {', '.join(map(repr, self._columns))}"
        for name in sorted(_reserved_words_in(text, environment) & set(self._columns)):
            raise LockstepError(f"{name} is a word of Jinja's, so write that column as row[{name!r}]")
        named = jinja2.meta.find_undeclared_variables(tree) - {"row"}
        named |= set() if "row" in self._columns else _keys_of_row(tree)
        for name in sorted(named - set(self._columns), key=str):
            raise LockstepError(f"the template uses {name!r}, but {listed}. {_advice(name, self._columns)}")
        if not {name.name for name in tree.find_all(jinja2.nodes.Name)} & {"row", *self._columns}:
            raise LockstepError(
                f"the template uses no column, so all prompts would be the same. "
                f"Write one as {{{{ name }}}}; {listed}"
            )

    def render(self, row: Row) -> str:
        """May raise anything, since a template is a program."""
        cells = {column: _for_prompt(row.get(column)) for column in self._columns}
        return self._template.render({"row": cells, **cells})
