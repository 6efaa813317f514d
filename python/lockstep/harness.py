"""The model `lockstep` for lm-evaluation-harness. `python -m lockstep.harness` is `lm_eval` with it added."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import transformers
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
    resolve_max_length,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from lockstep import LockstepError, LockstepWarning, Pipeline
from lockstep._model_files import has_own_tokenizer, manifest_of, positions_of, text_files_of

DEFAULT_OUTPUT_TOKENS = 256  # The harness's own.
MOST_CONTINUATIONS = 64  # In one request. More of them find their context in the prefix cache.

Score = tuple[float, bool]  # A continuation's log-probability, and whether greedy decoding gives it.

# From transformers' names to the engine's.
FIELDS = {"num_beams": "beam_width", "min_new_tokens": "min_tokens", "bad_words_ids": "bad_words"}
# Arguments of the `hf` model that change only how fast PyTorch runs.
SPEED_OPTIONS = {
    "batch_size",
    "max_batch_size",
    "logits_cache",
    "attn_implementation",
    "low_cpu_mem_usage",
    "parallelize",
}
# Generation settings, with the values that ask for nothing.
IDLE_SETTINGS = [("early_stopping", False), ("num_return_sequences", 1), ("use_cache", True)]


def _load_tokenizer(source: str, revision: str | None, **settings: Any) -> Any:
    if not Path(source).is_dir():
        return transformers.AutoTokenizer.from_pretrained(source, revision=revision, **settings)
    folder = text_files_of(source, None)
    manifest = manifest_of(folder)
    if not any(folder.glob("tokenizer*")) and not (folder / "vocab.json").exists():
        if not manifest.get("default_tokenizer"):
            raise LockstepError(f"{source} ships no tokenizer; name one with tokenizer=")
        return _load_tokenizer(manifest["default_tokenizer"], None, **settings)
    if manifest and not (folder / "config.json").exists():
        # Shards keep their config in the manifest. It picks the tokenizer's class, and so its end token.
        settings["config"] = transformers.AutoConfig.for_model(**manifest["config"])
    return transformers.AutoTokenizer.from_pretrained(folder, **settings)


@register_model("lockstep")
class LockstepLM(TemplateLM):
    """The named arguments mean what they do to the `hf` model. The others are Pipeline's options."""

    def __init__(
        self,
        pretrained: str,
        tokenizer: str | None = None,
        max_length: int | None = None,
        device: str | None = None,
        dtype: str | None = None,
        revision: str | int | None = None,
        trust_remote_code: bool = False,
        use_fast_tokenizer: bool = True,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        peft: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        # The harness makes a number of a revision that is all digits. Like transformers, a folder has none.
        revision = None if revision is None or Path(pretrained).is_dir() else str(revision)
        lora = options.pop("lora", peft)
        self._pipeline = Pipeline(
            pretrained,
            lora=lora,
            tokenizer=tokenizer,
            revision=revision,
            # The harness asks for "cuda:0" unless told otherwise, even where there is no GPU.
            device="auto" if device == "cuda:0" else device,
            dtype=dtype and str(dtype).removeprefix("torch."),
            **{name: value for name, value in options.items() if name not in SPEED_OPTIONS},
        )
        if not tokenizer and lora and has_own_tokenizer(lora):
            tokenizer = lora
        self.tokenizer = _load_tokenizer(
            tokenizer or pretrained,
            None if tokenizer else revision,
            trust_remote_code=trust_remote_code,
            use_fast=use_fast_tokenizer,
            **({} if add_bos_token is None else {"add_bos_token": add_bos_token}),
        )
        self._think_end_token = think_end_token
        self._template_variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_variables["enable_thinking"] = enable_thinking
        self._add_bos_token = add_bos_token
        self._prefix_token_id = prefix_token_id
        self.max_length: int = (
            max_length or positions_of(pretrained, revision) or resolve_max_length(None, self.tokenizer)
        )

    @property
    def eot_token_id(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise LockstepError("the tokenizer names no end token; give one that does with tokenizer=")
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        start = self.tokenizer.bos_token_id if self._prefix_token_id is None else self._prefix_token_id
        return self.eot_token_id if start is None else int(start)

    @property
    def tokenizer_name(self) -> str:
        """Part of the key under which the harness caches requests."""
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The harness joins this text with its own, so it comes from the tokenizer, as for the `hf` model."""
        if not self.tokenizer.chat_template:
            raise LockstepError("this model has no chat template; leave out --apply_chat_template")

        def render(messages: list[dict[str, str]]) -> str:
            text = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **self._template_variables,
            )
            return str(text)

        try:
            return render(chat_history)
        except jinja2.TemplateError:
            # The `hf` model does the same, for templates that refuse a system message.
            text = render([message for message in chat_history if message["role"] != "system"])
            warnings.warn("the chat template refuses a system message, so it is left out", LockstepWarning, 2)
            return text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            has_start = string.startswith(str(self.tokenizer.decode(self.prefix_token_id)))
            add_special_tokens = self._add_bos_token is not False and not has_start
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens))

    def _score(
        self, pairs: list[tuple[list[int], list[int]]], disable_tqdm: bool
    ) -> Iterator[tuple[int, Score]]:
        """The index and score of each context and continuation, as they are done."""
        sharing: dict[tuple[int, ...], list[int]] = {}
        for index, (context, continuation) in enumerate(pairs):
            if len(continuation) > self.max_length:
                raise ValueError(
                    f"a continuation has {len(continuation)} tokens; max_length is {self.max_length}"
                )
            sharing.setdefault(tuple(context[len(continuation) - self.max_length - 1 :]), []).append(index)
        # Sorted, so that contexts which begin alike, as with the same few shots, run one after another.
        groups = [
            (context, indices[first : first + MOST_CONTINUATIONS])
            for context, indices in sorted(sharing.items())
            for first in range(0, len(indices), MOST_CONTINUATIONS)
        ]
        requests = [
            {"prompt": context, "continuations": [pairs[i][1] for i in indices]}
            for context, indices in groups
        ]
        results = self._pipeline.stream(requests, progress=not disable_tqdm)
        for result, (_, indices) in zip(results, groups, strict=True):
            for index, choice in zip(indices, result["choices"], strict=True):
                yield index, (choice["cumulative_logprob"], choice["is_greedy"])

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[tuple[str, str], list[int], list[int]]],
        disable_tqdm: bool = False,
        **_: Any,
    ) -> list[Score]:
        scores = {}
        for index, score in self._score(
            [(context, continuation) for _, context, continuation in requests], disable_tqdm
        ):
            scores[index] = score
            self.cache_hook.add_partial("loglikelihood", requests[index][0], score)
        return [scores[index] for index in range(len(requests))]

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        windows = get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1
        )
        return list(map(make_disjoint_window, windows))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        documents = [self._windows(request.args[0]) for request in requests]
        bodies = [
            {"prompt": context, "continuations": [scored]}
            for windows in documents
            for context, scored in windows
        ]
        results = self._pipeline.stream(bodies, progress=not disable_tqdm)
        totals = []
        for request, windows in zip(requests, documents, strict=True):
            totals.append(sum((next(results)["choices"][0]["cumulative_logprob"] for _ in windows), 0.0))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def _generation_request(self, context: str, settings: dict[str, Any]) -> dict[str, Any]:
        named = normalize_gen_kwargs(settings, DEFAULT_OUTPUT_TOKENS)
        fields = {
            FIELDS.get(name, name): value
            for name, value in named.items()
            if (name, value) not in IDLE_SETTINGS
        }
        fields.pop("do_sample")  # By now the temperature says the same.
        if (ends := fields.pop("eos_token_id", None)) is not None:
            fields.update(stop_token_ids=ends if isinstance(ends, list) else [ends], ignore_eos=True)
        fields["max_tokens"] = fields.pop("max_gen_toks")
        until = handle_stop_sequences(fields.pop("until"), eos=self.tokenizer.eos_token)
        fields["stop"] = [text for text in until if text]
        room = self.max_length - fields["max_tokens"]
        if room <= 0:
            raise ValueError(f"max_gen_toks is {fields['max_tokens']}; max_length is {self.max_length}")
        prompt = self.tok_encode(context)[-room:]
        # These two count the prompt too.
        if (longest := fields.pop("max_length", None)) is not None:
            if longest <= len(prompt):
                raise ValueError(f"a prompt has {len(prompt)} tokens; the task's max_length is {longest}")
            fields["max_tokens"] = min(longest, self.max_length) - len(prompt)
        if (shortest := fields.pop("min_length", None)) is not None:
            fields.setdefault("min_tokens", max(0, shortest - len(prompt)))
        return {"temperature": 0, **fields, "prompt": prompt}

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        bodies = [self._generation_request(*request.args) for request in requests]
        results = self._pipeline.stream(bodies, progress=not disable_tqdm)
        texts = []
        for result, body, request in zip(results, bodies, requests, strict=True):
            if "warning" in result:
                warnings.warn(result["warning"], LockstepWarning, stacklevel=2)
            text = self.tokenizer.decode(result["choices"][0]["token_ids"], skip_special_tokens=True)
            texts.append(
                postprocess_generated_text(text, body["stop"], think_end_token=self._think_end_token)
            )
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts


if __name__ == "__main__":
    cli_evaluate()
