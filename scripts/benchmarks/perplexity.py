#!/usr/bin/env python3
"""Prints a table of a pretrained model's perplexity in Lockstep, transformers and llama.cpp.

Example: perplexity.py --model openai-community/gpt2 --text manual.txt
"""

import argparse
import json
import math
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import llama_cpp_peer
import torch
import transformers

Windows = list[list[int]]
LOCKSTEP_SETTINGS = [
    ("auto", None),
    ("fp32", None),
    ("fp16", None),
    ("bf16", None),
    ("auto", "int8"),
    ("auto", "int4"),
]


def mean_loss(logits: torch.Tensor, window: list[int]) -> float:
    return float(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(window[1:])))


def perplexity(losses: list[float]) -> float:
    return math.exp(sum(losses) / len(losses))


def in_transformers(model: Any, windows: Windows) -> float:
    with torch.inference_mode():
        return perplexity([mean_loss(model(torch.tensor([window])).logits[0], window) for window in windows])


def in_llama_cpp(path: Path, windows: Windows, threads: int) -> float:
    with llama_cpp_peer.LlamaCpp(path, 1, len(windows[0]), threads, flash_attention=False) as peer:
        return perplexity(
            [mean_loss(torch.from_numpy(peer.forward([w], 0, all_logits=True)), w) for w in windows]
        )


def in_lockstep(args: argparse.Namespace, windows: Windows, dtype: str, quantize: str | None) -> float:
    requests = "".join(
        json.dumps({"prompt": w, "max_tokens": 0, "prompt_logprobs": 0}) + "\n" for w in windows
    )
    command = [args.lockstep, "generate", "--device", "cpu", "--model", args.model, "--input", "-"]
    command += ["--threads", str(args.threads), "--dtype", dtype] + (
        ["--quantize", quantize] if quantize else []
    )
    output = subprocess.run(command, input=requests, stdout=subprocess.PIPE, text=True, check=True).stdout
    return perplexity([-p for line in output.splitlines() for p in json.loads(line)["prompt_logprobs"][1:]])


def shard_bytes(args: argparse.Namespace, quantize: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        command = [args.lockstep, "convert", "--ckpt-dir", args.model, "--output-dir", folder]
        subprocess.run([*command, "--quantize", quantize], check=True)
        return sum(path.stat().st_size for path in Path(folder).glob("*/*.safetensors"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder or a hub name")
    parser.add_argument("--text", required=True, type=Path)
    parser.add_argument("--windows", type=int, default=8, help="how many stretches of the text to score")
    parser.add_argument("--length", type=int, default=512, help="tokens in each")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--lockstep", default=Path(__file__).parents[2] / "build/bin/lockstep")
    args = parser.parse_args()

    tokens = transformers.AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text("utf-8-sig"))
    if len(tokens) < args.windows * args.length:
        parser.error(f"{args.text} has {len(tokens)} tokens; expected at least {args.windows * args.length}")
    windows = [tokens[i * args.length : (i + 1) * args.length] for i in range(args.windows)]

    torch.set_num_threads(args.threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    reference = in_transformers(model, windows)
    results = {"transformers fp32": reference}
    file_bytes = {}
    for dtype, quantize in LOCKSTEP_SETTINGS:
        if quantize:
            file_bytes[f"Lockstep {quantize}"] = shard_bytes(args, quantize)
        results[f"Lockstep {quantize or dtype}"] = in_lockstep(args, windows, dtype, quantize)
    if model.config.model_type in llama_cpp_peer.ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            llama_cpp_peer.write_files(model, Path(folder), ["Q8_0", "Q4_K_M"])
            for path in sorted(Path(folder).iterdir(), reverse=True):
                results[f"llama.cpp {path.stem}"] = in_llama_cpp(path, windows, args.threads)
                file_bytes[f"llama.cpp {path.stem}"] = path.stat().st_size

    print("| Engine | Perplexity | Change | Bits a weight, by the files' size |\n|---|---|---|---|")
    for name, value in results.items():
        bits = f"{8 * file_bytes[name] / model.num_parameters():.3f}" if name in file_bytes else ""
        print(f"| {name} | {value:.4f} | {value / reference - 1:+.4%} | {bits} |")


if __name__ == "__main__":
    main()
