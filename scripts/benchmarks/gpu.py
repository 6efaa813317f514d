#!/usr/bin/env python3
"""Prints a table of Lockstep's output tokens/s on one GPU, beside its H100 targets and transformers.

Both engines get random fp16 weights and greedy decoding. transformers runs one fixed batch in each of its
settings, for as long as --minutes allows, and its best is shown. gpt-oss's experts are MXFP4 in Lockstep and
fp16 in transformers.
"""

import argparse
import importlib.util
import json
import multiprocessing
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import presets


@dataclass(frozen=True)
class Work:
    name: str
    preset: str
    batch: int  # In flight.
    prompt_length: int
    output_length: int
    requests: int
    target: int | None = None
    fp8: bool = False


TABLE = [
    Work("GPT-J-6B fp16, batch 1", "gptj-6b", 1, 128, 128, 1, 230),
    Work("GPT-J-6B fp16, 128/128, queued", "gptj-6b", 512, 128, 128, 2000, 15_000),
    Work("GPT-J-6B fp16, 2048/128, queued", "gptj-6b", 60, 2048, 128, 2000, 1_550),
    Work("GPT-J-6B FP8, 128/128, queued", "gptj-6b", 1024, 128, 128, 2000, 30_000, fp8=True),
    Work("Mamba-2.8B, batch 1", "mamba-2.8b", 1, 128, 128, 1, 360),
    Work("Mamba-1.4B, batch 128, 2048/128", "mamba-1.4b", 128, 2048, 128, 128, 7_000),
    Work("Qwen3-30B-A3B, batch 1", "qwen3-30b-a3b", 1, 128, 128, 1),
    Work("Qwen3-30B-A3B, batch 64, 128/128", "qwen3-30b-a3b", 64, 128, 128, 64),
    Work("gpt-oss-20b, batch 1", "gpt-oss-20b", 1, 128, 128, 1),
    Work("gpt-oss-20b, batch 64, 128/128", "gpt-oss-20b", 64, 128, 128, 64),
    Work("Qwen3.5-0.8B, batch 1", "qwen3.5-0.8b", 1, 128, 128, 1),
    Work("Qwen3.5-0.8B, batch 64, 128/128", "qwen3.5-0.8b", 64, 128, 128, 64),
]


def time_lockstep(work: Work, args: argparse.Namespace) -> dict[str, Any]:
    flags = {
        "--device": args.device,
        "--dtype": "fp16",
        "--preset": work.preset,
        "--batch": work.batch,
        "--prompt-len": work.prompt_length,
        "--gen-len": work.output_length,
        "--requests": work.requests,
        "--repeats": 3 if work.batch == 1 else 1,
        **({"--layers": args.layers} if args.layers else {}),
        **({"--quantize": "fp8", "--kv-dtype": "fp8"} if work.fp8 else {}),
    }
    command = [str(args.lockstep), "bench", "--json", *(str(word) for flag in flags.items() for word in flag)]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    return json.loads(done.stdout) if done.returncode == 0 else {}


def run_transformers(work: Work, args: argparse.Namespace, results: Any) -> None:
    """Puts (tokens/s, setting) on `results` as each setting ends, the quickest to try first."""
    import torch
    import transformers

    with torch.device(args.device):
        config = presets.config(work.preset, args.layers)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()

    def seconds(batch: int, length: int, **options: Any) -> float:
        prompts = torch.randint(1, 30_000, (batch, work.prompt_length), device=args.device)
        start = time.perf_counter()
        model.generate(
            prompts, do_sample=False, min_new_tokens=length, max_new_tokens=length, pad_token_id=0, **options
        ).cpu()
        return time.perf_counter() - start

    seconds(1, 2)
    for batch in sorted({max(work.batch // share, 1) for share in (8, 2, 1)}):
        try:
            results.put((batch * work.output_length / seconds(batch, work.output_length), f"batch {batch}"))
        except torch.OutOfMemoryError:
            return
    if work.batch == 1 and work.preset.startswith("gptj"):
        times = [seconds(1, work.output_length, cache_implementation="static") for _ in range(3)]
        results.put((work.output_length / min(times), "static cache"))


def time_transformers(work: Work, args: argparse.Namespace, limit: float) -> tuple[float, str] | None:
    """In a process of its own, which can be stopped and which gives the GPU's memory back."""
    context = multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    process = context.Process(target=run_transformers, args=(work, args, results))
    process.start()
    process.join(limit)
    process.kill()
    process.join()
    found = []
    while not results.empty():
        found.append(results.get())
    return max(found, default=None)


def capped(work: Work, most: int) -> Work:
    sizes = ("batch", "prompt_length", "output_length", "requests")
    changes: dict[str, Any] = {size: min(getattr(work, size), most) for size in sizes}
    return replace(work, **changes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name holds this")
    parser.add_argument(
        "--minutes", type=float, default=8, help="in all; transformers gets what Lockstep leaves"
    )
    parser.add_argument("--lockstep", default=Path(__file__).parents[2] / "build/bin/lockstep")
    trial = parser.add_argument_group("to try the script on a small machine; the targets then mean nothing")
    trial.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    trial.add_argument("--layers", type=int)
    trial.add_argument("--most", type=int, default=sys.maxsize, help="caps batches, lengths and requests")
    args = parser.parse_args()
    table = [capped(work, args.most) for work in TABLE if args.only.lower() in work.name.lower()]
    if not table:
        parser.error(f"no row's name holds {args.only!r}; the rows are {'; '.join(w.name for w in TABLE)}")

    deadline = time.monotonic() + 60 * args.minutes
    reports = {work: time_lockstep(work, args) for work in table}
    peers: dict[Work, tuple[float, str] | None] = {}
    if importlib.util.find_spec("transformers") is None:
        print("transformers is not installed, so only Lockstep is timed", file=sys.stderr)
    else:
        rows = [work for work in table if not work.fp8]
        for done, work in enumerate(rows):
            peers[work] = time_transformers(work, args, (deadline - time.monotonic()) / (len(rows) - done))

    print(next((report["device"] for report in reports.values() if report), "no run succeeded"), end="\n\n")
    print("| Work | Target | Lockstep | Scratch | transformers | Ratio |\n|---|---|---|---|---|---|")
    for work, report in reports.items():
        rate = report.get("output_tokens_per_s")
        peer = peers.get(work)
        cells = [
            work.name,
            f"{work.target:,}" if work.target else "none",
            f"{rate:,.1f} | {report['scratch_bytes'] / 1e9:.2f} GB" if rate else "failed | ",
            f"{peer[0]:,.1f} ({peer[1]})" if peer else "not measured",
            f"{rate / peer[0]:.1f}" if rate and peer else "",
        ]
        print(f"| {' | '.join(cells)} |")
    return 0 if all(reports.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
