#!/usr/bin/env python3
"""Writes the LoRA adapters of tests/fixtures/adapters, for the checkpoints beside that folder.

expected.json names the base and holds what peft computes in float64, with the adapter left unmerged.

Needs what make_fixtures.py needs, and peft 0.22 or later. Beside gptqmodel, peft also needs optimum.
Usage: scripts/make_adapter_fixtures.py [--output DIR] [--seed N] [NAME...]
"""

import argparse
import copy
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from make_fixtures import PROMPT_LENGTHS, make_case, oracle, randomize, set_up_torch, write_each
from torch import Tensor

BASES = Path(__file__).resolve().parents[1] / "tests/fixtures"
# With randomize()'s A, this makes the change of a matrix about half as large as the matrix.
B_FACTOR = 0.2


@dataclass
class Adapter:
    base: str
    targets: list[str] | str
    config: dict[str, Any]


def lora(base: str, targets: list[str] | str, **options: Any) -> Adapter:
    return Adapter(base, targets, dict(r=4, lora_alpha=8) | options)


Q_AND_V = ["q_proj", "v_proj"]
ADAPTERS = {
    "llama": lora("llama-head48", "all-linear"),
    # The first key that matches counts. "proj" and "^layers..." match nothing.
    "rslora": lora(
        "mistral",
        "all-linear",
        use_rslora=True,
        lora_alpha=3,
        rank_pattern={"^model.layers.0.mlp.down_proj": 6, r"layers\.1\..*\.(q|k)_proj": 3, "v_proj": 2},
        alpha_pattern={
            "^layers.0.mlp.up_proj": 50,
            "^model.layers.1.self_attn.o_proj": 1,
            "o_proj": 7,
            "proj": 50,
        },
    ),
    "gpt2": lora("gpt2", ["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True),
    "neox": lora("gpt-neox", "all-linear"),
    "phi3": lora("phi3", ["qkv_proj", "gate_up_proj"]),
    "mamba": lora("mamba", ["in_proj", "x_proj"]),
    "saved-modules": lora(
        "mistral",
        Q_AND_V,
        modules_to_save=[
            "input_layernorm",
            "post_attention_layernorm",
            "model.norm",
            "lm_head",
            "embed_tokens",
        ],
    ),
    "saved-head-tied": lora("qwen3", Q_AND_V, modules_to_save=["lm_head"]),
    "embedding-tied": lora("qwen3", ["embed_tokens", "q_proj"]),
    "embedding-scaled": lora("gemma3-text", ["embed_tokens", "q_proj"]),
    "head": lora("mistral", ["lm_head", "q_proj"]),
    "head-tied": lora("qwen3", ["lm_head", "q_proj"]),
    "bias-all": lora("llama3", Q_AND_V, bias="all"),
    "lora-bias": lora("qwen2", Q_AND_V, lora_bias=True),
    "dora": lora("llama3", "all-linear", use_dora=True),
    "gemma3": lora("gemma3", "all-linear"),
    "llama-bin": lora("llama-head48", Q_AND_V),
}


def load_base(name: str, dtype: torch.dtype | str) -> Any:
    is_wrapper = "text_config" in json.loads((BASES / name / "config.json").read_text())
    loader = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    return loader.from_pretrained(BASES / name, dtype=dtype, attn_implementation="eager")


def imitate_training(name: str, parameter: Tensor) -> None:
    if "lora_magnitude_vector" in name:
        parameter *= torch.empty_like(parameter).uniform_(0.6, 1.4)
    elif "lora_embedding_A" in name:
        randomize(name, parameter, stored_transposed=True)
    else:
        randomize(name, parameter)
    if "lora_B" in name and parameter.ndim == 2 or "lora_embedding_B" in name:
        parameter *= B_FACTOR


def write_fixture(name: str, folder: Path) -> None:
    adapter = ADAPTERS[name]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=adapter.targets, **copy.deepcopy(adapter.config)
    )
    base = load_base(adapter.base, "auto")
    base.name_or_path = adapter.base
    model = peft.get_peft_model(base, config)
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            imitate_training(key, parameter)
    saved = model.peft_config["default"]
    saved.target_modules = sorted(saved.target_modules)  # A set's order differs from run to run.
    shutil.rmtree(folder, ignore_errors=True)
    # This is peft's own rule, which it would otherwise follow with a search of the hub for the base.
    with_embeddings = any(target in saved.target_modules for target in ("embed_tokens", "lm_head"))
    model.save_pretrained(
        folder, safe_serialization=not name.endswith("-bin"), save_embedding_layers=with_embeddings
    )
    (folder / "README.md").unlink()

    reference = oracle(peft.PeftModel.from_pretrained(load_base(adapter.base, torch.float64), folder).eval())
    cases = [make_case(reference, length) for length in PROMPT_LENGTHS]
    plain = oracle(load_base(adapter.base, torch.float64))
    for case in cases:
        choices = plain([case["prompt"] + case["token_ids"][:-1]])[0, len(case["prompt"]) - 1 :].argmax(-1)
        if choices.tolist() != case["token_ids"]:
            break
    else:
        raise ValueError(f"{name} changes no token")
    (folder / "expected.json").write_text(json.dumps({"base": adapter.base, "cases": cases}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ADAPTERS), help=f"any of {', '.join(ADAPTERS)}")
    parser.add_argument("--output", type=Path, default=BASES / "adapters")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    set_up_torch()
    write_each(parser, arguments, ADAPTERS, arguments.output, write_fixture)


if __name__ == "__main__":
    main()
