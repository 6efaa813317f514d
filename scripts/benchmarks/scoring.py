"""Times lm-evaluation-harness on a 5-shot multiple-choice task, with `lockstep` and with `hf`, taking turns.

It also checks that the two give the same scores, and that `lockstep perplexity` equals the harness's rolling
log-likelihood. Usage: scoring.py [MODEL]. It needs lm_eval, accelerate and torch.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import lm_eval.api.instance
import lm_eval.models.huggingface
import lockstep.harness
from lockstep._command import find_program

ROOT = Path(__file__).resolve().parents[2]
QUESTIONS = 24
TURNS = 3
HF_BATCH_SIZES = (1, 8)

Record = dict[str, Any]


def questions(count: int, rng: random.Random) -> list[Record]:
    """Each has a passage of the licence, and four ways to go on."""
    words = (ROOT / "LICENSE").read_text().split()

    def passage(start: int, length: int) -> str:
        return " ".join(words[start : start + length])

    made = []
    for _ in range(count):
        start, right = rng.randrange(len(words) - 70), rng.randrange(4)
        starts = [start + 50 if i == right else rng.randrange(len(words) - 10) for i in range(4)]
        made.append(
            {"text": passage(start, 50), "choices": [passage(at, 6) for at in starts], "right": right}
        )
    return made


def tasks() -> dict[str, Record]:
    rng = random.Random(0)
    splits = {"train": questions(40, rng), "test": questions(QUESTIONS, rng)}
    common = {
        "custom_dataset": lambda **_: datasets.DatasetDict(
            {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
        ),
        "task": "passages",
        "output_type": "multiple_choice",
        "test_split": "test",
        "fewshot_split": "train",
        "num_fewshot": 5,
        "doc_to_target": "right",
    }
    listed = "{% for choice in choices %}{{ 'ABCD'[loop.index0] }}. {{ choice }}\n{% endfor %}"
    return {
        "Answers in words, and other shots for each question, as in ARC": {
            **common,
            "doc_to_text": "Passage: {{ text }}\nIt goes on:",
            "doc_to_choice": "choices",
        },
        "Answers by letter, and the same shots for all, as in MMLU": {
            **common,
            "doc_to_text": "Passage: {{ text }}\n" + listed + "Answer:",
            "doc_to_choice": list("ABCD"),
            "fewshot_config": {"sampler": "first_n"},
        },
    }


def evaluate(model: Any, task: Record) -> tuple[float, list[float]]:
    """The seconds in the model's call, tokenizing included, and each choice's score."""
    seconds = 0.0

    def timed(requests: list[Any]) -> Any:
        nonlocal seconds
        start = time.perf_counter()
        scores = type(model).loglikelihood(model, requests)
        seconds += time.perf_counter() - start
        return scores

    model.loglikelihood = timed
    report = lm_eval.simple_evaluate(model, tasks=[dict(task)], bootstrap_iters=0, log_samples=True)
    samples = report["samples"]["passages"]
    return seconds, [score for sample in samples for score, _ in sample["filtered_resps"]]


def compare_task(name: str, peer: Any, task: Record) -> str:
    times: dict[Any, list[float]] = {key: [] for key in ("lockstep", *HF_BATCH_SIZES)}
    sizes: Sequence[int] = HF_BATCH_SIZES
    for _ in range(TURNS):
        # Loaded anew, so that no turn finds the last one's prefixes in the cache.
        seconds, ours = evaluate(lockstep.harness.LockstepLM(name, dtype="float32"), task)
        times["lockstep"].append(seconds)
        for size in sizes:
            peer.batch_size_per_gpu = size
            seconds, theirs = evaluate(peer, task)
            times[size].append(seconds)
        sizes = [min(sizes, key=times.__getitem__)]  # The first turn's fastest goes on.
    medians = {key: statistics.median(values) for key, values in times.items()}
    [best] = sizes
    cells = [
        f"{medians[key]:.1f} s ({min(times[key]):.1f} to {max(times[key]):.1f})" for key in ("lockstep", best)
    ]
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    return f"{cells[0]} | {cells[1]}, batch {best} | {medians[best] / medians['lockstep']:.1f}× | {gap:.0e}"


def compare_perplexity(name: str, peer: Any) -> str:
    text = (ROOT / "LICENSE").read_text()
    request = lm_eval.api.instance.Instance("loglikelihood_rolling", {}, (text,), 0)
    [theirs] = peer.loglikelihood_rolling([request])
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        print(text, end="", file=file, flush=True)
        flags = ["--model", name, "--dtype", "fp32", "--input", file.name, "--window", str(peer.max_length)]
        ours = json.loads(subprocess.check_output([find_program(), "perplexity", *flags]).splitlines()[0])
    return (
        f"Rolling log-likelihood of {ours['tokens']} tokens: {ours['logprob']:.3f}, and with hf {theirs:.3f}"
    )


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2"
    peer = lm_eval.models.huggingface.HFLM(name, device="cpu", dtype="float32", max_length=1024)
    rows = [f"| {title} | {compare_task(name, peer, task)} |" for title, task in tasks().items()]
    rolling = compare_perplexity(name, peer)
    print(
        "| Task | lockstep | hf | Gain | Largest difference in a score |\n|---|---|---|---|---|",
        *rows,
        sep="\n",
    )
    print(rolling)


if __name__ == "__main__":
    main()
