"""Turns chat messages into token ids with a model's own template."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from lockstep._engine import LockstepError
from lockstep._model_files import text_files_of


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> jinja2.Environment:
    """What templates written for transformers expect. They are downloaded code, hence the sandbox."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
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
        config_file, template_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
        source = template_file.read_text("utf-8") if template_file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        if not source:
            raise LockstepError(f"{model} has no chat template; give its prompts as text")
        if not (folder / "tokenizer.json").exists():
            raise LockstepError(f"chat messages need a tokenizer.json, and {model} has none")
        self._source = source
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        return _environment().from_string(self._source)

    def encode(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        try:
            text = self._template.render(
                messages=messages, add_generation_prompt=True, **self._special_tokens
            )
        except jinja2.TemplateError as error:
            raise LockstepError(f"the chat template failed: {error}") from None
        # The template writes any start token itself; given the text, the engine would add a second.
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids
