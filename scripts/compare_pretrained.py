#!/usr/bin/env python3
"""Runs the main job on pretrained models, and compares its greedy fp32 tokens with transformers'.

Needs torch and transformers. Example: scripts/compare_pretrained.py openai-community/gpt2
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

NEW_TOKENS = 64
# Two logits closer than this may swap through fp32 rounding alone.
NEAR_TIE = 1e-3
PROMPTS = [
    "The",
    "My cat wrote all this CUDA code for a new language model and",
    "In the last couple of days, a",
    "Once upon a time, in a village by the sea,",
    "The capital of Australia is",
    "def fibonacci(n):\n    ",
    "#include <stdio.h>\n\nint main(void) {",
    "1, 1, 2, 3, 5, 8, 13,",
    "Q: Why is the sky blue?\nA:",
    "Dear Sir or Madam,\n\nI am writing to",
    "To bake a loaf of bread, first",
    "Die Größe des Universums ist",
    "La cuisine française est célèbre pour",
    "東京は日本の首都であり、",
    "I love it 🙂🙂 and",
    "The theorem states that for every prime p > 2,",
    "SELECT name, COUNT(*) FROM orders",
    "   Three spaces, a\ttab and a line\r\nlater,",
    '"Where were you last night?" she asked.',
    "The committee met on Tuesday to discuss the budget for the coming year. After three hours of debate, in "
    "which every member spoke at least twice and the chair threatened to resign, it agreed only that",
]


def run_main_job(program: Path, model: str, ranks: int, device: str, folder: Path) -> list[dict[str, Any]]:
    """Converts, tunes, and runs the prompts under mpirun: the bundle's own, if the program is in a bundle."""
    options = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    shards, profile, requests, results = (folder / name for name in ("model", "profile", "in", "out.jsonl"))
    requests.write_text("".join(json.dumps({"prompt": prompt, **options}) + "\n" for prompt in PROMPTS))
    mpirun = shutil.which("mpirun", path=program.parent) or "mpirun"
    launcher = [mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", ranks]
    run = ["--model", shards, "--dtype", "fp32", "--device", device, "--step-tokens", 32, "--threads", 1]
    commands: list[list[object]] = [
        [program, "convert", "--ckpt-dir", model, "--output-dir", shards, "--n-inference-gpus", ranks],
        [program, "tune", *run, "--tp", ranks, "--output", profile],
        [
            *launcher,
            program,
            "generate",
            *run,
            "--gemm-profile",
            profile,
            "--input",
            requests,
            "--output",
            results,
        ],
    ]
    for command in commands:
        subprocess.run([str(word) for word in command], check=True)
    return [json.loads(line) for line in results.read_text(encoding="utf-8").split("\n") if line]


def compare(name: str, program: Path, device: str) -> bool:
    """One pass of transformers over our tokens gives its own greedy choice at every step."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    heads = getattr(transformers.AutoConfig.from_pretrained(name), "num_attention_heads", 2)
    ranks = next((count for count in (2, 3) if heads % count == 0), 1)
    with tempfile.TemporaryDirectory() as folder:
        results = run_main_job(program, name, ranks, device, Path(folder))
    # Only now, so that the two copies are never in memory together.
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    equal, near_ties, worst = 0, 0, 0.0
    for prompt, result in zip(PROMPTS, results, strict=True):
        choice = result["choices"][0]
        prompt_ids, ours = tokenizer(prompt).input_ids, choice["token_ids"]
        assert len(ours) == NEW_TOKENS and result["usage"]["prompt_tokens"] == len(prompt_ids), prompt
        logits = model(torch.tensor([prompt_ids + ours[:-1]])).logits[0, -NEW_TOKENS:]
        table = logits.double().log_softmax(-1)
        scores = table[range(NEW_TOKENS), ours]
        worst = max(worst, float((scores - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().max()))
        gaps = table.max(-1).values - scores
        for step in gaps.nonzero().flatten().tolist():
            theirs = int(table[step].argmax())
            print(f"  {prompt!r}, step {step}: {theirs} beats our {ours[step]} by {gaps[step]:.1e}")
        equal += bool(gaps.max() == 0)
        near_ties += bool(0 < gaps.max() < NEAR_TIE)
    print(
        f"{name} on {ranks} rank(s): {equal} of {len(PROMPTS)} prompts equal for {NEW_TOKENS} tokens, "
        f"{near_ties} differ only at near-ties; log-probabilities within {worst:.1e}"
    )
    return equal + near_ties == len(PROMPTS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="hub names or folders")
    parser.add_argument(
        "--program", type=Path, default=Path(__file__).resolve().parents[1] / "build/bin/lockstep"
    )
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    results = [compare(name, arguments.program, arguments.device) for name in arguments.models]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
