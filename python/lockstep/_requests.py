"""From what a caller passes to the engine's request lines."""

import itertools
import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lockstep._errors import LockstepError

Record = dict[str, Any]
Fields = Mapping[str, Any]

# A mapping with one of these keys is a whole request; any other is a message.
REQUEST_KEYS = {"prompt", "prompt_token_ids", "messages", "body"}
_NONE = object()


def plain(value: Any) -> Any:
    """With the values of NumPy, pandas, PyTorch and Arrow replaced by Python's own."""
    if value is None or type(value) in (int, float, str, bool):
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    for method in ("tolist", "as_py"):
        if hasattr(value, method):
            return plain(getattr(value, method)())
    return value


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and not REQUEST_KEYS & item.keys()


class Items:
    """A call's prompts or requests. `single` says that it was given just one, and not in a list."""

    def __init__(self, given: Any) -> None:
        if hasattr(given, "columns"):
            raise TypeError("expected prompts, found a table. Give one of its columns, or use lockstep.table")
        self.single = isinstance(given, str | Mapping)
        self.count = 1 if self.single else operator.length_hint(given) or None
        items = iter([given] if self.single else given)
        first = next(items, _NONE)
        self._items: Iterable[Any] = [] if first is _NONE else itertools.chain([first], items)
        if isinstance(first, Mapping) and "role" in first and _is_message(first) and not self.single:
            self.single, self.count, self._items = True, 1, [list(self._items)]

    def requests(
        self, fields: Fields, sampling_params: Fields | Sequence[Fields] | None = None
    ) -> Iterator[Record]:
        """A request's own fields come before its sampling_params, and those before `fields`."""
        if not isinstance(sampling_params, Mapping | Sequence | None):
            raise TypeError(
                f"sampling_params must be a dict of fields, or a list of those, found {sampling_params!r}"
            )
        if isinstance(sampling_params, Sequence):
            items = list(self._items)
            if len(items) != len(sampling_params):
                raise LockstepError(
                    f"there are {len(items)} prompts, but {len(sampling_params)} sampling_params"
                )
            return (
                _as_request(item, {**fields, **own}) for item, own in zip(items, sampling_params, strict=True)
            )
        shared = {**fields, **(sampling_params or {})}
        return (_as_request(item, shared) for item in self._items)


def with_defaults(request: Record, defaults: Fields) -> Record:
    if isinstance(request.get("body"), dict):  # OpenAI's Batch envelope.
        return {**request, "body": with_defaults(request["body"], defaults)}
    return {**request, **{name: value for name, value in defaults.items() if request.get(name) is None}}


def _as_request(item: Any, fields: Fields) -> Record:
    item = plain(item)
    request = item if isinstance(item, dict) else {"prompt": item}
    if "prompt_token_ids" in request:  # vLLM's name. Any prompt beside it is only the text of those ids.
        request["prompt"] = request.pop("prompt_token_ids")
    prompt = request.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        request["messages"] = request.pop("prompt")
    return with_defaults(request, plain(fields))


def request_line(request: Record, default_fields: Fields) -> bytes:
    """A request that has no form in JSON gets an error record, so that the others still run."""
    body = request["body"] if isinstance(request.get("body"), dict) else request
    if body.get("continuations") is None and "error" not in request:  # The defaults are all about generating.
        request = with_defaults(request, default_fields)
    try:
        return json.dumps(request, allow_nan=False).encode() + b"\n"
    except (TypeError, ValueError):
        name, value = next((name, value) for name, value in request.items() if not _is_json({name: value}))
        kept = {
            key: request[key]
            for key in ("custom_id", "metadata")
            if key in request and _is_json(request[key])
        }
        return (
            json.dumps({**kept, "error": f"{name} must be a value of JSON, found {value!r:.80}"}).encode()
            + b"\n"
        )


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True
