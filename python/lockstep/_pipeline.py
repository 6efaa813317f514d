import json
import os
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, overload

from lockstep._engine import Engine, LockstepError, LockstepWarning, Record

Conversation = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Conversation

# As defaults these travel in each request, since not all of their values have a form as a flag.
LIST_FIELDS = {"stop", "stop_token_ids", "allowed_token_ids", "bad_words", "logit_bias"}
# For other options, False is the same as leaving the flag out.
OFF_WHEN_FALSE = {"add_special_tokens", "skip_special_tokens", "add_generation_prompt", "parallel_tool_calls"}


def _begins_with(value: Sequence[Any], kind: type) -> bool:
    return len(value) > 0 and isinstance(value[0], kind)


def _is_collection(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str)


def _as_flag(name: str, value: Any) -> Any:
    needs_json = _is_collection(value) or (name in OFF_WHEN_FALSE and value is not None)
    return json.dumps(value) if needs_json else value


def _with_messages(request: Record) -> Record:
    """Here a prompt may be a conversation, which the engine takes under another name."""
    prompt = request.get("prompt")
    if not (isinstance(prompt, Sequence) and _begins_with(prompt, Mapping)):
        return request
    others = {name: value for name, value in request.items() if name != "prompt"}
    return {**others, "messages": [dict(message) for message in prompt]}


def _text_of(choice: Record) -> Any:
    return (choice["message"]["content"] or "") if "message" in choice else choice["text"]


def _ended_while_reasoning(choice: Record) -> bool:
    message = choice.get("message", {})
    return "reasoning_content" in message and message["content"] is None and "tool_calls" not in message


def _message_of(record: Record) -> str:
    return re.sub(r"^line \d+: ", "", record["error"]["message"])  # The engine counts lines over all calls.


def warnings_in(results: Iterable[Record]) -> list[str]:
    """The results' warnings, each once."""
    return list(dict.fromkeys(result["warning"] for result in results if "warning" in result))


class Pipeline:
    """A model that stays loaded on tp x pp x dp ranks, until close() or the end of a `with` block.

    Other options are flags of `lockstep generate`, with underscores: dtype="bf16", max_tokens=200.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tp: int = 1,
        pp: int = 1,
        dp: int = 1,
        verbose: bool = False,
        **options: Any,
    ) -> None:
        self._default_n = int(options.get("n") or 1)
        self._default_fields = {
            name: value for name, value in options.items() if name in LIST_FIELDS and _is_collection(value)
        }
        flags = {
            name: _as_flag(name, value) for name, value in options.items() if name not in self._default_fields
        }
        layout = {"model": os.fspath(model), "tp": tp, "pp": pp, "dp": dp}
        self._engine = Engine(tp * pp * dp, {**layout, **flags}, verbose)
        # The answer shows that the model has loaded, and that it can take the defaults.
        [answer] = self._run([{"prompt": [0], "max_tokens": 0}])
        if "error" in answer:
            self.close()
            raise LockstepError(_message_of(answer))

    @overload
    def __call__(
        self, prompts: Sequence[Prompt] | Conversation, *, n: int, **fields: Any
    ) -> str | list[str]: ...

    @overload
    def __call__(self, prompts: str | Conversation, **fields: Any) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, prompts: Sequence[Prompt], **fields: Any) -> list[str]: ...

    def __call__(self, prompts: Sequence[Any], **fields: Any) -> str | list[str]:
        """The `n` texts that continue or answer each prompt, in one list.

        One text or one conversation alone gives just its text, if `n` is 1. `fields` are request fields, such
        as max_tokens and temperature.
        """
        single = isinstance(prompts, str) or _begins_with(prompts, Mapping)
        results = self._run([{**fields, "prompt": prompt} for prompt in ([prompts] if single else prompts)])
        self._raise_first_error(results)
        for message in warnings_in(results):
            warnings.warn(message, LockstepWarning, stacklevel=2)
        if any(_ended_while_reasoning(choice) for result in results for choice in result["choices"]):
            advice = 'raise max_tokens, or pass chat_template_kwargs={"enable_thinking": False}'
            warnings.warn(
                f"an answer is empty, as it ended within its reasoning; {advice}", LockstepWarning, 2
            )
        n = fields.get("n") or self._default_n
        for index, result in enumerate(results):
            if len(result["choices"]) < n:  # Later texts would be taken for this prompt's.
                raise LockstepError(
                    f"request {index}: n is {n}, but the bans leave only {len(result['choices'])} beam(s); "
                    "generate() returns those"
                )
        texts: list[str] = [_text_of(choice) for result in results for choice in result["choices"]]
        if None in texts:
            raise LockstepError("this model has no tokenizer: name one with tokenizer=, or call generate()")
        return texts[0] if single and n == 1 else texts

    def generate(self, requests: Sequence[Record], *, keep_errors: bool = False) -> list[Record]:
        """The whole result of each request. A failed one raises, or with `keep_errors` gives its record."""
        results = self._run(requests)
        if not keep_errors:
            self._raise_first_error(results)
        return results

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, requests: Sequence[Record]) -> list[Record]:
        results = self._engine.run([self._with_defaults(_with_messages(r)) for r in requests])
        for message in self._engine.log.take_warnings():
            warnings.warn(message, LockstepWarning, stacklevel=3)
        return results

    @staticmethod
    def _raise_first_error(results: list[Record]) -> None:
        for index, result in enumerate(results):
            if result.get("error"):
                raise LockstepError(f"request {index}: {_message_of(result)}")

    def _with_defaults(self, request: Record) -> Record:
        if isinstance(request.get("body"), dict):  # OpenAI's Batch envelope.
            return {**request, "body": self._with_defaults(request["body"])}
        unset = {name: value for name, value in self._default_fields.items() if request.get(name) is None}
        return {**request, **unset}
