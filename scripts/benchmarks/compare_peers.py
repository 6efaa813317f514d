#!/usr/bin/env python3
"""Measures Lockstep on the CPU beside llama.cpp, transformers and CTranslate2.

Writes table.md and chart.svg in the work folder, which also keeps the models (about 25 GB) and each shape's
latest timings, so shapes can be measured one at a time. Example: compare_peers.py --work-dir /tmp/peers
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import engines
import presets
import transformers
from matplotlib import rcParams
from matplotlib.figure import Figure

ENGINES = ["Lockstep", "llama.cpp", "transformers", "CTranslate2"]
# Tokens a second in each round, by row of the table, then by engine, then by setting.
Timings = dict[str, dict[str, dict[str, list[float]]]]


@dataclass(frozen=True)
class Case:
    precision: str
    batch: int
    prompt_length: int


@dataclass(frozen=True)
class Shape:
    config: Any
    cases: list[Case]
    preset: str | None = None


def preset_shape(name: str, precisions: list[str], layers: int | None = None) -> Shape:
    """A shape that Lockstep and llama.cpp each fill with random weights of their own."""
    # At batch 16, long prompts would take most of the run and are not what is timed.
    cases = [Case(precision, *size) for precision in precisions for size in ((1, 512), (16, 8))]
    return Shape(presets.config(name, layers), cases, name)


QUANTIZED = [Case("int8", 1, 128), Case("int4", 1, 128)]
ATTENTION = [Case("bf16", 1, 128), Case("bf16", 16, 128)]
RECURRENT = [Case("bf16", 1, 128), Case("bf16", 16, 8)]  # A step's cost does not depend on the position.
SHAPES = {
    "mamba-130m": Shape(transformers.MambaConfig(num_hidden_layers=24), RECURRENT + QUANTIZED),
    "mamba2-130m": Shape(
        transformers.Mamba2Config(
            hidden_size=768,
            num_hidden_layers=24,
            num_heads=24,
            n_groups=1,
            vocab_size=50288,
            tie_word_embeddings=True,
            chunk_size=32,
        ),
        RECURRENT,
    ),
    "smollm2-135m": Shape(
        transformers.LlamaConfig(
            hidden_size=576,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            intermediate_size=1536,
            vocab_size=49152,
            tie_word_embeddings=True,
        ),
        [*ATTENTION, Case("bf16", 1, 2000), *QUANTIZED],
    ),
    "qwen3-0.6b": Shape(
        transformers.Qwen3Config(
            hidden_size=1024,
            num_hidden_layers=28,
            num_attention_heads=16,
            num_key_value_heads=8,
            intermediate_size=3072,
            max_position_embeddings=40960,
            tie_word_embeddings=True,
        ),
        ATTENTION,
    ),
    "gemma3-1b": Shape(
        transformers.Gemma3TextConfig(
            hidden_size=1152,
            num_attention_heads=4,
            num_key_value_heads=1,
            intermediate_size=6912,
            vocab_size=262144,
            max_position_embeddings=32768,
            sliding_window=512,
        ),
        ATTENTION,
    ),
    "gptj-6b-4-layers": Shape(transformers.GPTJConfig(n_layer=4), ATTENTION),
    "qwen3-30b-a3b-4-layers": preset_shape("qwen3-30b-a3b", ["bf16", "int4"], layers=4),
    "gpt-oss-20b-4-layers": preset_shape("gpt-oss-20b", ["mxfp4"], layers=4),
    "qwen3.5-0.8b": preset_shape("qwen3.5-0.8b", ["bf16", "int4"]),
}


def measure(name: str, args: argparse.Namespace) -> Timings:
    """The engines take turns, so that a slow spell of the machine falls on all of them."""
    shape = SHAPES[name]
    preset = (shape.preset, shape.config.num_hidden_layers) if shape.preset else None
    timings: Timings = {}
    for _ in range(args.rounds):
        for case in shape.cases:
            work = engines.Work(
                args.work_dir / name,
                case.precision,
                case.batch,
                case.prompt_length,
                args.steps,
                args.threads,
                preset,
            )
            context = f", {case.prompt_length:,} tokens" if case.prompt_length > 128 else ""
            for (engine, setting), run in engines.contenders(
                shape.config.model_type, work, args.lockstep
            ).items():
                if engine not in ("Lockstep", *args.peers):
                    continue
                speed = run()
                rates = {f"prefill{context}": speed.prefill} if case.batch == 1 else {}
                rates[f"decode, batch {case.batch}{context}"] = speed.decode
                for phase, rate in rates.items():
                    row = timings.setdefault(f"{name} {case.precision} {phase}", {})
                    row.setdefault(engine, {}).setdefault(setting, []).append(rate)
    engines.transformers_model.cache_clear()
    engines.ctranslate2_generator.cache_clear()
    return timings


def at_best_settings(timings: Timings) -> dict[str, dict[str, list[float]]]:
    return {
        row: {engine: max(settings.values(), key=median) for engine, settings in by_engine.items()}
        for row, by_engine in timings.items()
    }


def table(timings: Timings) -> str:
    def cell(rates: list[float]) -> str:
        digits = 1 if median(rates) < 100 else 0
        return f"{median(rates):,.{digits}f} ±{(max(rates) - min(rates)) / 2 / median(rates):.0%}"

    lines = [f"| Work | {' | '.join(ENGINES)} | Lockstep ÷ best peer |", "|---" * (len(ENGINES) + 2) + "|"]
    for row, rates in at_best_settings(timings).items():
        cells = [cell(rates[engine]) if engine in rates else "–" for engine in ENGINES]
        best_peer = max(median(rates[engine]) for engine in ENGINES[1:] if engine in rates)
        lines.append(f"| {row} | {' | '.join(cells)} | {median(rates['Lockstep']) / best_peer:.2f} |")
    return "\n".join(lines) + "\n"


def draw_chart(timings: Timings, path: Path) -> None:
    rows = at_best_settings(timings)
    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", label="Lockstep")
    for engine, marker in zip(ENGINES[1:], "os^", strict=True):
        points = [
            (median(rates[engine]) / median(rates["Lockstep"]), index)
            for index, rates in enumerate(rows.values())
            if engine in rates
        ]
        axes.scatter([x for x, _ in points], [y for _, y in points], marker=marker, label=engine)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(
        xlim=(0, None),
        ylim=(len(rows) - 0.5, -0.5),
        xlabel="Speed as a share of Lockstep's (right is faster)",
    )
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper right", ncols=len(ENGINES), frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", required=True, type=Path)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--peers", nargs="+", choices=ENGINES[1:], default=ENGINES[1:])
    parser.add_argument("--rounds", type=int, default=3, help="0 only writes the models")
    parser.add_argument("--steps", type=int, default=16, help="decode steps in each run")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--lockstep", type=Path, default=Path(__file__).parents[2] / "build/bin/lockstep")
    args = parser.parse_args()

    for name in args.shapes:
        folder = args.work_dir / name
        if not (folder / "written").exists():
            shape = SHAPES[name]
            write = engines.write_preset if shape.preset else engines.write_models
            write(shape.config, folder, sorted({case.precision for case in shape.cases}))
            (folder / "written").touch()
        if args.rounds > 0:
            (folder / "timings.json").write_text(json.dumps(measure(name, args)))

    timings: Timings = {}
    for name in SHAPES:
        if (path := args.work_dir / name / "timings.json").exists():
            timings |= json.loads(path.read_text())
    if timings:
        (args.work_dir / "table.md").write_text(table(timings), "utf-8")
        draw_chart(timings, args.work_dir / "chart.svg")
        print(table(timings), end="")


if __name__ == "__main__":
    main()
