"""llama.cpp's part in whole_job.py: writes a GGUF file, or runs the job through the C interface."""

import platform
import time
from pathlib import Path
from typing import Any

import job_peer
import llama_cpp
import numpy as np

STEP_TOKENS = 512  # Its default physical batch.
CACHE_PADDING = 256

Row = tuple[int, int, int, bool]  # A token, its position, its sequence, and whether logits are wanted.


def export(model: str, path: Path) -> None:
    """`path` is named after one of llama_cpp_peer.FILE_TYPES."""
    import llama_cpp_peer
    import transformers

    with job_peer.staged(path) as file:
        weights = transformers.AutoModelForCausalLM.from_pretrained(model)
        llama_cpp_peer.write_files(weights, file.parent, [path.stem])


class Context:
    """Room for all of the requests at once. It lasts as long as the process."""

    def __init__(
        self, path: Path, requests: list[job_peer.Request], threads: int, flash_attention: bool, unified: bool
    ) -> None:
        llama_cpp.set_verbose(False)
        llama_cpp.llama_backend_init()
        if platform.machine() == "x86_64" and b"AVX2 = 1" not in llama_cpp.llama_print_system_info():
            raise RuntimeError("this llama.cpp was built without AVX2; install llama-cpp-python from source")
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        lengths = [len(request.prompt) + request.max_tokens for request in requests]
        longest = -(-max(lengths) // CACHE_PADDING) * CACHE_PADDING
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = sum(lengths) if unified else len(requests) * longest
        options.n_batch = options.n_ubatch = STEP_TOKENS
        options.n_seq_max = len(requests)
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        options.kv_unified = unified
        self.context = llama_cpp.llama_init_from_model(model, options)
        if not self.context:
            raise RuntimeError("llama.cpp could not make a context")
        self.unified = unified
        self.batch = llama_cpp.llama_batch_init(STEP_TOKENS, 0, 1)
        self.vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.memory = llama_cpp.llama_get_memory(self.context)

    def extend(self, rows: list[Row], answers: list[list[int]]) -> None:
        """Runs the rows, and adds the likeliest token to the answer of each that wants logits."""
        batch = self.batch
        for first in range(0, len(rows), STEP_TOKENS):
            step = rows[first : first + STEP_TOKENS]
            batch.n_tokens = len(step)
            for index, (token, position, sequence, wanted) in enumerate(step):
                batch.token[index] = token
                batch.pos[index] = position
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = sequence
                batch.logits[index] = wanted
            if llama_cpp.llama_decode(self.context, batch) != 0:
                raise RuntimeError("llama_decode failed")
            sequences = [sequence for _, _, sequence, wanted in step if wanted]
            if sequences:
                shape = (len(sequences), self.vocab)
                logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), shape)
                for sequence, token in zip(sequences, logits.argmax(-1).tolist(), strict=True):
                    answers[sequence].append(token)

    def generate(self, requests: list[job_peer.Request]) -> list[list[int]]:
        """Sequences leave the batch as they end.

        With a cache for each, llama.cpp runs a batch in one pass only if its sequences have consecutive
        numbers and equal lengths. So prompts then go one by one, and the longest answers get the lowest
        numbers, which leaves no gaps.
        """
        llama_cpp.llama_memory_clear(self.memory, False)
        order = sorted(range(len(requests)), key=lambda index: -requests[index].max_tokens)
        by_sequence = [requests[index] for index in order]
        answers: list[list[int]] = [[] for _ in requests]
        prompts = [
            [(token, at, sequence, at == len(request.prompt) - 1) for at, token in enumerate(request.prompt)]
            for sequence, request in enumerate(by_sequence)
        ]
        for rows in [sum(prompts, [])] if self.unified else prompts:
            self.extend(rows, answers)
        for done in range(1, by_sequence[0].max_tokens):
            rows = []
            for sequence, request in enumerate(by_sequence):
                if done < request.max_tokens:
                    rows.append((answers[sequence][-1], len(request.prompt) + done - 1, sequence, True))
                elif done == request.max_tokens:
                    llama_cpp.llama_memory_seq_rm(self.memory, sequence, -1, -1)
            self.extend(rows, answers)
        return [answer for _, answer in sorted(zip(order, answers, strict=True))]


def run(path: Path, requests: list[job_peer.Request], threads: int, options: dict[str, Any]) -> job_peer.Run:
    context = Context(path, requests, threads, **options)
    context.generate(job_peer.warm_up(requests))
    start = time.perf_counter()
    answers = context.generate(requests)
    return job_peer.Run(time.perf_counter() - start, answers, f"llama-cpp-python {llama_cpp.__version__}")


if __name__ == "__main__":
    job_peer.main(export, run)
