"""Turns chat messages into text with a model's own template."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from lockstep._engine import LockstepError
from lockstep._model_files import text_files_of


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """Marks the assistant's words for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _read_if_present(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _environment() -> jinja2.Environment:
    """What templates written for transformers expect. They are downloaded code, hence the sandbox."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **style: json.dumps(
        value, **{"ensure_ascii": False, **style}
    )
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment


class ChatTemplate:
    def __init__(self, model: str, revision: str | None) -> None:
        folder = text_files_of(model, revision)
        config, template_file = (
            _read_if_present(folder / "tokenizer_config.json"),
            folder / "chat_template.jinja",
        )
        source = template_file.read_text("utf-8") if template_file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        if not source:
            raise LockstepError(f"{model} has no chat template; give its prompts as text")
        if "added_tokens_decoder" not in config:
            config.update(_read_if_present(folder / "special_tokens_map.json"))
        self._source = source
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        return _environment().from_string(self._source)

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, **self._special_tokens
            )
        except jinja2.TemplateError as error:
            raise LockstepError(f"the chat template failed: {error}") from None
