#!/usr/bin/env python3
"""Prints the CPU's speed and memory for quantized checkpoints, beside their source under --quantize int4.

Example: published_formats.py --source HuggingFaceTB/SmolLM2-360M --checkpoints smollm2-gptq
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

PROMPT_LENGTH = 128
STEPS = 32


def bench(common: list[str], program: Path) -> dict[str, Any]:
    command = [str(program), "bench", "--json", "--batch", "1", "--repeats", "1", *common]
    command += ["--prompt-len", str(PROMPT_LENGTH), "--gen-len", str(STEPS)]
    report: dict[str, Any] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return report


def peak_bytes(common: list[str], program: Path) -> int:
    """Of a job, since `bench` takes more memory to measure the bandwidth. Loading counts too."""
    request = {"prompt": list(range(10, 10 + PROMPT_LENGTH)), "max_tokens": STEPS, "ignore_eos": True}
    with tempfile.TemporaryDirectory() as folder:
        summary = Path(folder) / "summary.json"
        command = [str(program), "generate", "--input", "-", "--summary", str(summary), *common]
        subprocess.run(command, input=json.dumps(request), text=True, capture_output=True, check=True)
        return int(json.loads(summary.read_text())["peak_memory_bytes"])


def median_and_spread(reports: list[dict[str, Any]], key: str) -> str:
    values = [report[key] for report in reports]
    median = statistics.median(values)
    return f"{median:.1f} ±{(max(values) - min(values)) / 2 / median:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", required=True, help="the unquantized model: a folder or a hub name")
    parser.add_argument("--checkpoints", required=True, nargs="+", type=Path, help="folders")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--lockstep", type=Path, default=Path(__file__).parents[2] / "build/bin/lockstep")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as shards:
        convert = [args.lockstep, "convert", "--ckpt-dir", args.source, "--output-dir", shards]
        subprocess.run([*convert, "--quantize", "int4"], check=True)
        cases = {"--quantize int4": (Path(shards), list[str]())}
        for folder in args.checkpoints:
            cases[folder.name] = (folder, [])
            cases[f"{folder.name}, with --quantize int4"] = (folder, ["--quantize", "int4"])
        flags = {
            name: ["--device", "cpu", "--threads", str(args.threads), "--model", str(folder), *more]
            for name, (folder, more) in cases.items()
        }
        rounds = [{name: bench(flags[name], args.lockstep) for name in cases} for _ in range(args.rounds)]

        print("| Weights | Prefill | Decode | Files, MB | Peak memory, MB | Peak ÷ (files + cache) |")
        print("|---|---|---|---|---|---|")
        for name, (folder, _) in cases.items():
            reports = [each[name] for each in rounds]
            files = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
            peak = peak_bytes(flags[name], args.lockstep)
            speeds = (median_and_spread(reports, f"{phase}_tokens_per_s") for phase in ("prefill", "decode"))
            share = peak / (files + reports[0]["cache_bytes"])
            print(f"| {name} | {' | '.join(speeds)} | {files / 1e6:.0f} | {peak / 1e6:.0f} | {share:.2f} |")


if __name__ == "__main__":
    main()
