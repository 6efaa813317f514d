import collections
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

from lockstep._command import Command
from lockstep._engine import Engine
from lockstep._errors import LockstepError, LockstepWarning, RequestError
from lockstep._progress import progress_bar
from lockstep._requests import Fields, Items, Record, request_line

Conversation = Sequence[Mapping[str, Any]]
SamplingParams = Fields | Sequence[Fields] | None

# Less than a job's, since all that the engine has read still runs when a stream is given up.
LOOK_AHEAD = 2048


def _text_of(choice: Record) -> str:
    text: str | None = (choice["message"]["content"] or "") if "message" in choice else choice["text"]
    if text is None:
        raise LockstepError("this model has no tokenizer: name one with tokenizer=, or call generate()")
    return text


def _ended_while_reasoning(choice: Record) -> bool:
    message = choice.get("message", {})
    return "reasoning_content" in message and message["content"] is None and "tool_calls" not in message


def _renumber(result: Record, index: int, has_own_id: bool) -> None:
    """The engine counts requests over all calls."""
    result["line"] = index + 1
    if not has_own_id:
        result["custom_id"] = str(index)
    if result.get("error"):
        result["error"]["message"] = re.sub(r"^line \d+", f"request {index}", result["error"]["message"])


def _raise_first_error(results: list[Record]) -> None:
    for index, result in enumerate(results):
        if result.get("error"):
            raise RequestError(result["error"]["message"], index, results)


def _lost_with_texts(results: list[Record]) -> list[str]:
    """What a caller who gets only the texts must be told."""
    messages = list(dict.fromkeys(result["warning"] for result in results if "warning" in result))
    if any(_ended_while_reasoning(choice) for result in results for choice in result.get("choices", [])):
        advice = 'raise max_tokens, or pass chat_template_kwargs={"enable_thinking": False}'
        messages.append(f"an answer is empty, as it ended within its reasoning; {advice}")
    if errors := [result["error"]["message"] for result in results if result.get("error")]:
        messages.append(f"{len(errors)} prompt(s) failed, and give None. The first is {errors[0]}")
    return messages


class Pipeline:
    """A model that stays loaded on tp x pp x dp ranks, until close() or the end of a `with` block.

    Options are flags of `lockstep generate`, with underscores: tp=2, dtype="bf16", max_tokens=200.
    """

    def __init__(self, model: str | os.PathLike[str], *, verbose: bool = False, **options: Any) -> None:
        self._default_n = int(options.get("n") or 1)
        command = Command(model, {"look_ahead": LOOK_AHEAD, **options})
        self._default_fields = command.default_fields
        json.dumps(self._default_fields)  # Raises for a value that would fail every request.
        self._engine = Engine(command, verbose)
        # The answer shows that the model has loaded, and that it can take the defaults.
        [answer] = self._engine.stream([request_line({"prompt": [0], "max_tokens": 0}, self._default_fields)])
        self._pass_on_warnings()
        if "error" in answer:
            self.close()
            raise LockstepError(answer["error"]["message"].partition(": ")[2])

    @overload
    def __call__(self, prompts: Iterable[Any], *, keep_errors: Literal[True], **fields: Any) -> Any: ...

    @overload
    def __call__(self, prompts: Iterable[Any], *, n: int, **fields: Any) -> str | list[str]: ...

    @overload
    def __call__(self, prompts: str | Conversation, **fields: Any) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, prompts: Iterable[Any], **fields: Any) -> list[str]: ...

    def __call__(self, prompts: Iterable[Any], **fields: Any) -> Any:
        """The `n` texts that continue or answer each prompt, in one list.

        One text or one conversation alone gives just its text, if `n` is 1. Keywords are those of generate().
        With `keep_errors`, a prompt that fails gives None for each of its texts.
        """
        keep_errors, items = fields.pop("keep_errors", False), Items(prompts)
        answered = list(self._answer(items, **fields))
        results = [result for _, result in answered]
        self._pass_on_warnings()
        if not keep_errors:
            _raise_first_error(results)
        for message in _lost_with_texts(results):
            warnings.warn(message, LockstepWarning, stacklevel=2)
        texts: list[str | None] = []
        for index, (n, result) in enumerate(answered):
            choices = result.get("choices")
            if choices and len(choices) < n:  # Later texts would be taken for this prompt's.
                raise RequestError(
                    f"request {index}: n is {n}, but the bans leave only {len(choices)} beam(s); "
                    "generate() returns those",
                    index,
                    results,
                )
            texts += map(_text_of, choices) if choices else [None] * n
        return texts[0] if items.single and len(texts) == 1 else texts

    def generate(
        self,
        requests: Iterable[Any],
        sampling_params: SamplingParams = None,
        *,
        keep_errors: bool = False,
        **fields: Any,
    ) -> list[Record]:
        """The whole result of each prompt or request. A failed one raises, unless `keep_errors` is set.

        `fields` are request fields, such as max_tokens, for the requests that lack them; and `progress`.
        """
        results = [result for _, result in self._answer(Items(requests), sampling_params, **fields)]
        self._pass_on_warnings()
        if not keep_errors:
            _raise_first_error(results)
        return results

    def stream(
        self,
        requests: Iterable[Any],
        sampling_params: SamplingParams = None,
        *,
        keep_errors: bool = False,
        **fields: Any,
    ) -> Iterator[Record]:
        """As generate(), but it yields results in order as they come, and reads a bounded way ahead."""
        for index, (_, result) in enumerate(self._answer(Items(requests), sampling_params, **fields)):
            if result.get("error") and not keep_errors:
                raise RequestError(result["error"]["message"], index)
            yield result
        self._pass_on_warnings()

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(
        self,
        items: Items,
        sampling_params: SamplingParams = None,
        progress: bool | None = None,
        use_tqdm: bool | None = None,
        **fields: Any,
    ) -> Iterator[tuple[int, Record]]:
        """Each request's `n`, and its result."""
        sent: collections.deque[tuple[Any, bool]] = collections.deque()

        def lines() -> Iterator[bytes]:
            for request in items.requests(fields, sampling_params):
                sent.append((request.get("n"), request.get("custom_id") is not None))
                yield request_line(request, self._default_fields)

        with progress_bar(use_tqdm if progress is None else progress, items.count) as bar:
            for index, result in enumerate(self._engine.stream(lines())):
                n, has_own_id = sent.popleft()
                _renumber(result, index, has_own_id)
                if bar is not None:
                    bar.update()
                yield n if isinstance(n, int) and n > 0 else self._default_n, result

    def _pass_on_warnings(self) -> None:
        for message in self._engine.log.take_warnings():
            warnings.warn(message, LockstepWarning, stacklevel=3)
