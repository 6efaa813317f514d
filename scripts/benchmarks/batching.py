"""Measures what the batch engine gains, each time beside the same engine without the feature.

Usage: batching.py [scale] [mixed] [prefix] [grouping] [grouping_time] [replicas] [deterministic].
The last needs a GPU.
"""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LOCKSTEP = str(ROOT / "build" / "bin" / "lockstep")
GPT2 = ["--model", "openai-community/gpt2", "--dtype", "bf16"]
SMOLLM = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "bf16"]
MAMBA = ["--preset", "mamba-130m", "--dtype", "bf16"]

Request = dict[str, Any]


def run_job(requests: Iterable[Request], *flags: str, ranks: int = 1) -> dict[str, float]:
    """The job's own summary, whose time leaves out loading."""
    launcher = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-n", str(ranks)] if ranks > 1 else []
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/in.jsonl", "w") as file:
            file.writelines(json.dumps(request) + "\n" for request in requests)
        files = ["--input", "in.jsonl", "--output", "out.jsonl", "--summary", "summary.json"]
        plain_steps = ["--temperature", "0", "--ignore-eos", "--speculate", "off"]
        command = [*launcher, LOCKSTEP, "generate", *files, *plain_steps, *flags]
        done = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True)
        if done.returncode != 0:
            sys.exit(done.stderr)
        return json.loads(Path(folder, "summary.json").read_text())


def tokens(rng: random.Random, count: int, vocab: int = 50000) -> list[int]:
    return rng.choices(range(vocab), k=count)


def report(title: str, without: dict[str, float], with_it: dict[str, float]) -> None:
    before, after = without["seconds"], with_it["seconds"]
    print(f"{title}: {before:.2f} s against {after:.2f} s, {before / after:.2f}x", flush=True)


def scale() -> None:
    rng = random.Random(1)
    model = ["--model", str(ROOT / "tests" / "fixtures" / "gptj"), "--device", "cpu", "--threads", "1"]
    # The short job runs on both sides of the long one, and the median counts: a second is easily disturbed.
    runs = [
        run_job(({"prompt": tokens(rng, 4, 301), "max_tokens": 2} for _ in range(count)), *model)
        for count in (100_000, 100_000, 1_000_000, 100_000, 100_000, 100_000)
    ]
    _, _, small, _, _, large = sorted(runs, key=lambda run: run["seconds"])
    report("1,000,000 requests against 100,000", large, small)
    more, less = large["peak_memory_bytes"] / 1e6, small["peak_memory_bytes"] / 1e6
    print(f"  peak memory: {more:.1f} MB against {less:.1f} MB, {more / less:.3f}x")


def mixed() -> None:
    """Output lengths have a long tail, as real ones do: log-normal, with a median of 20 tokens."""
    rng = random.Random(2)
    requests = [
        {"prompt": tokens(rng, rng.randint(4, 32)), "max_tokens": min(256, 1 + int(rng.lognormvariate(3, 1)))}
        for _ in range(640)
    ]
    flags = [*GPT2, "--max-batch", "16"]
    report(
        "mixed lengths, fixed against continuous batches",
        run_job(requests, *flags, "--fixed-batches"),
        run_job(requests, *flags),
    )


def prefix() -> None:
    rng = random.Random(3)
    header = tokens(rng, 1000)
    requests = [{"prompt": header + tokens(rng, 12), "max_tokens": 8} for _ in range(64)]
    for model in (GPT2, MAMBA):
        without = run_job(requests, *model, "--no-prefix-reuse")
        report(f"{model[1]}, shared header, reuse off against on", without, run_job(requests, *model))


def questions_on(documents: int, length: int, vocab: int) -> tuple[list[Request], list[Request], int]:
    """Five questions on each: listed document by document, question by question, and the least work."""
    rng = random.Random(6)
    texts = [tokens(rng, length, vocab) for _ in range(documents)]
    questions = [[number, *tokens(rng, 12, vocab)] for number in range(5)]
    by_document = [{"prompt": text + question, "max_tokens": 4} for text in texts for question in questions]
    by_question = [request for first in range(5) for request in by_document[first::5]]
    return by_document, by_question, documents * (length + 5 * (13 + 3))


def grouping() -> None:
    """Counts, which do not depend on the model's size."""
    by_document, by_question, least = questions_on(400, 256, 61)
    for kind, fixture in (("attention", "bloom"), ("Mamba", "mamba")):
        model = ["--model", str(ROOT / "tests" / "fixtures" / fixture), "--device", "cpu", "--threads", "1"]
        for ranks in (1, 2):
            for order, requests in (("document", by_document), ("question", by_question)):
                without, with_it = (
                    run_job(requests, *model, "--dp", str(ranks), *flags, ranks=ranks)["computed_tokens"]
                    / least
                    for flags in (["--look-ahead", "0"], [])
                )
                print(
                    f"{kind}, {ranks} replica(s), {order} by {order}: {with_it:.3f}x the least work, "
                    f"against {without:.3f}x in input order",
                    flush=True,
                )


def grouping_time() -> None:
    _, requests, _ = questions_on(80, 256, 49000)
    flags = [*SMOLLM, "--max-batch", "16"]
    without, with_it = run_job(requests, *flags, "--look-ahead", "0"), run_job(requests, *flags)
    report("question by question, input order against grouped", without, with_it)
    print(f"  computed tokens: {without['computed_tokens']} against {with_it['computed_tokens']}")


def replicas() -> None:
    """Two separate jobs at once, with half of the requests each, are the most that the cores allow."""
    rng = random.Random(4)
    requests = [{"prompt": tokens(rng, 256), "max_tokens": 1} for _ in range(64)]
    flags = [*GPT2, "--device", "cpu", "--threads", "1"]
    for _ in range(3):
        alone = run_job(requests, *flags)
        report("prefill, one rank against --dp 2", alone, run_job(requests, *flags, "--dp", "2", ranks=2))
        with ThreadPoolExecutor(2) as pool:
            halves = list(pool.map(lambda half: run_job(half, *flags), (requests[:32], requests[32:])))
        report("  against two separate jobs", alone, max(halves, key=lambda half: half["seconds"]))


def deterministic() -> None:
    rng = random.Random(5)
    requests = [{"prompt": tokens(rng, 128), "max_tokens": 128} for _ in range(500)]
    flags = ["--preset", "gptj-6b", "--device", "cuda"]
    report(
        "--deterministic against the default",
        run_job(requests, *flags, "--deterministic"),
        run_job(requests, *flags),
    )


def main() -> None:
    benchmarks: list[Callable[[], None]] = [
        scale,
        mixed,
        prefix,
        grouping,
        grouping_time,
        replicas,
        deterministic,
    ]
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    names = sys.argv[1:] or list(by_name)[:-1]
    if not set(names) <= by_name.keys():
        sys.exit(__doc__)
    for name in names:
        by_name[name]()


if __name__ == "__main__":
    main()
