#!/usr/bin/env python3
"""Times Lockstep on the CPU against itself: int8 and int4 beside bf16, and a long prompt beside a short one.

The settings take turns, and each ratio is taken within a round, so that a slow spell of the machine falls on
both of its sides. Example: cpu_widths.py --model HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import median
from typing import Any

SETTINGS = {
    "bf16": ["--prompt-len", "128", "--gen-len", "33"],
    "int8": ["--prompt-len", "128", "--gen-len", "33", "--quantize", "int8"],
    "int4": ["--prompt-len", "128", "--gen-len", "33", "--quantize", "int4"],
    "bf16, 2,000 tokens": ["--prompt-len", "2000", "--gen-len", "9", "--repeats", "1"],
}


def bench(args: argparse.Namespace, flags: list[str]) -> dict[str, Any]:
    command = [args.lockstep, "bench", "--json", "--device", "cpu", "--dtype", "bf16", "--model", args.model]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(done.stderr)
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def with_range(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lockstep", default=Path(__file__).parents[2] / "build/bin/lockstep")
    args = parser.parse_args()

    rounds = [{name: bench(args, flags) for name, flags in SETTINGS.items()} for _ in range(args.rounds)]
    print("| Setting | Prefill | ÷ bf16 | Decode | ÷ bf16 | Decode's share of bandwidth |")
    print("|---" * 6 + "|")
    for name in SETTINGS:
        cells = [name]
        for rate in ("prefill_tokens_per_s", "decode_tokens_per_s"):
            cells.append(f"{median(turn[name][rate] for turn in rounds):,.0f}")
            ratios = [turn[name][rate] / turn["bf16"][rate] for turn in rounds]
            cells.append("–" if name == "bf16" else with_range(ratios, ".2f"))
        cells.append(with_range([turn[name]["decode_share_of_read_bandwidth"] for turn in rounds], ".0%"))
        print(f"| {' | '.join(cells)} |")
    bandwidths = [report["read_bytes_per_s"] / 1e9 for turn in rounds for report in turn.values()]
    print(f"\nBandwidth: {with_range(bandwidths, '.0f')} GB/s")


if __name__ == "__main__":
    main()
