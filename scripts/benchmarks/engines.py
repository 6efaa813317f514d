"""Times prefill and greedy decode in each engine, on random weights of one shape."""

import json
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ctranslate2
import llama_cpp_peer
import random_gguf
import torch
import transformers

LLAMA_CPP_TYPES = {"bf16": "bf16", "int8": "Q8_0", "int4": "Q4_0", "mxfp4": "MXFP4"}
AS_STORED = ("bf16", "mxfp4")  # In mxfp4, all but the experts is bf16.
CTRANSLATE2_TYPES = {"bf16": "float32", "int8": "int8"}  # It has no 16-bit type on a CPU.
CTRANSLATE2_FAMILIES = ("gptj", "llama")


@dataclass(frozen=True)
class Work:
    folder: Path
    precision: str
    batch: int
    prompt_length: int
    steps: int  # Of decoding, after the prompt's own token.
    threads: int
    preset: tuple[str, int] | None  # A name and a count of layers, in place of the folder's checkpoint.

    def prompts(self) -> list[list[int]]:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(10, 30000, (self.batch, self.prompt_length), generator=generator).tolist()


@dataclass(frozen=True)
class Speed:
    """In tokens a second."""

    prefill: float
    decode: float


def write_models(config: Any, folder: Path, precisions: list[str]) -> None:
    """Gives every engine the same random weights, each in its own format."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "hf")
    if config.model_type in llama_cpp_peer.ARCHITECTURES:
        llama_cpp_peer.write_files(model, folder, [LLAMA_CPP_TYPES[p] for p in precisions])
    if config.model_type in CTRANSLATE2_FAMILIES:

        class Converter(ctranslate2.converters.TransformersConverter):
            def load_model(self, *_: Any, **__: Any) -> Any:
                return model

            def load_tokenizer(self, *_: Any, **__: Any) -> Any:
                vocab = {str(token): token for token in range(config.vocab_size)}
                return SimpleNamespace(get_vocab=lambda: vocab, bos_token="0", eos_token="0", unk_token="0")

        Converter(str(folder / "hf")).convert(str(folder / "ctranslate2"), force=True)


def write_preset(config: Any, folder: Path, precisions: list[str]) -> None:
    """Only llama.cpp needs files: Lockstep draws a preset's weights as it loads."""
    random_gguf.write_files(config, folder, [LLAMA_CPP_TYPES[p] for p in precisions])


def time_steps(work: Work, forward: Callable[[list[list[int]], int], Any]) -> Speed:
    """`forward` takes each sequence's new tokens and their position, and returns the last tokens' logits."""
    forward([prompt[: 128 // work.batch] for prompt in work.prompts()], 0)  # Warms up.
    tokens = work.prompts()
    position = 0
    times = [time.perf_counter()]
    for _ in range(1 + work.steps):
        logits = forward(tokens, position)
        position += len(tokens[0])
        tokens = [[token] for token in logits.argmax(-1).tolist()]
        times.append(time.perf_counter())
    return speed_from(work, times)


def speed_from(work: Work, times: list[float]) -> Speed:
    """`times` holds the start, and then when each step ended."""
    return Speed(
        work.batch * work.prompt_length / (times[1] - times[0]),
        work.batch * work.steps / (times[-1] - times[1]),
    )


def time_lockstep(work: Work, program: Path) -> Speed:
    command = [str(program), "bench", "--json", "--device", "cpu", "--dtype", "bf16", "--repeats", "1"]
    if work.preset:
        name, layers = work.preset
        command += ["--preset", name, "--layers", str(layers)]
    else:
        command += ["--model", str(work.folder / "hf")]
    command += ["--threads", str(work.threads), "--batch", str(work.batch)]
    command += ["--prompt-len", str(work.prompt_length), "--gen-len", str(work.steps + 1)]
    if work.precision not in AS_STORED:
        command += ["--quantize", work.precision]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return Speed(report["prefill_tokens_per_s"], report["decode_tokens_per_s"])


def time_llama_cpp(work: Work, flash_attention: bool) -> Speed:
    path = work.folder / f"{LLAMA_CPP_TYPES[work.precision]}.gguf"
    length = work.prompt_length + work.steps
    with llama_cpp_peer.LlamaCpp(path, work.batch, length, work.threads, flash_attention) as peer:
        return time_steps(work, peer.forward)


@cache
def transformers_model(folder: Path, dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "hf", dtype=dtype)


def time_transformers(work: Work, dtype: torch.dtype) -> Speed:
    torch.set_num_threads(work.threads)
    model = transformers_model(work.folder, dtype)
    cache_name = "cache_params" if model.config.model_type.startswith("mamba") else "past_key_values"
    state = None

    def forward(tokens: list[list[int]], position: int) -> Any:
        nonlocal state
        past = {cache_name: state} if position > 0 else {}
        output = model(torch.tensor(tokens), use_cache=True, logits_to_keep=1, **past)
        state = output[cache_name]
        return output.logits[:, -1]

    with torch.inference_mode():
        return time_steps(work, forward)


@cache
def ctranslate2_generator(folder: Path, precision: str, threads: int) -> Any:
    compute_type = CTRANSLATE2_TYPES[precision]
    return ctranslate2.Generator(
        str(folder / "ctranslate2"), compute_type=compute_type, intra_threads=threads
    )


def time_ctranslate2(work: Work) -> Speed:
    generator = ctranslate2_generator(work.folder, work.precision, work.threads)
    prompts = [[str(token) for token in prompt] for prompt in work.prompts()]
    generator.generate_batch([prompts[0][:16]], max_length=1, include_prompt_in_result=False)  # Warms up.
    ends: dict[int, float] = {}
    start = time.perf_counter()
    generator.generate_batch(
        prompts,
        min_length=work.steps + 1,
        max_length=work.steps + 1,
        include_prompt_in_result=False,
        callback=lambda token: ends.update({token.step: time.perf_counter()}),
    )
    if len(ends) != work.steps + 1:
        raise RuntimeError(f"CTranslate2 took {len(ends)} steps; expected {work.steps + 1}")
    return speed_from(work, [start, *ends.values()])


def contenders(family: str, work: Work, lockstep: Path) -> dict[tuple[str, str], Callable[[], Speed]]:
    """By engine and setting, all that can do this work."""
    found = {("Lockstep", ""): lambda: time_lockstep(work, lockstep)}
    if family in llama_cpp_peer.ARCHITECTURES or family in random_gguf.ARCHITECTURES:
        found["llama.cpp", ""] = lambda: time_llama_cpp(work, flash_attention=False)
    if family in llama_cpp_peer.LIKE_LLAMA:
        found["llama.cpp", "flash attention"] = lambda: time_llama_cpp(work, flash_attention=True)
    if work.precision == "bf16" and not work.preset:
        found["transformers", ""] = lambda: time_transformers(work, torch.bfloat16)
        # It can be the faster of the two on a processor without bf16 instructions.
        found["transformers", "fp32"] = lambda: time_transformers(work, torch.float32)
    if family in CTRANSLATE2_FAMILIES and work.precision in CTRANSLATE2_TYPES:
        found["CTranslate2", ""] = lambda: time_ctranslate2(work)
    return found
