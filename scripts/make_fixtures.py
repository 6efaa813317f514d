#!/usr/bin/env python3
"""Writes the tiny random-weight checkpoints of tests/fixtures, with what transformers computes for them.

Needs torch and transformers 5.27 or later.
Usage: scripts/make_fixtures.py [--output DIR] [--seed N] [NAME...]
"""

import argparse
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

PROMPT_LENGTHS = [1, 2, 3, 5, 17, 33, 70]
NEW_TOKENS = 12
BEAMS = 3
# A greedy choice closer than this could fairly go either way in fp32, so such a prompt is drawn again.
LEAST_MARGIN = 2e-3

LogProbabilities = Callable[[list[list[int]]], Tensor]  # [sequences, positions] -> [..., vocabulary]


@dataclass
class Fixture:
    model_type: str
    dtype: torch.dtype
    config: dict[str, Any]
    shard_bytes: int = 10**9
    survives_quantizing: bool = False


def neox(**options: Any) -> dict[str, Any]:
    return dict(hidden_size=32, num_attention_heads=4, intermediate_size=64, rotary_pct=0.5, **options)


def mamba2(**options: Any) -> dict[str, Any]:
    return dict(hidden_size=24, state_size=8, chunk_size=16, **options)


LLAMA3_ROTARY = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)

FIXTURES = {
    # Deep enough for mesh-transformer-jax's order of layers, and with sizes that its 8 shards divide.
    "gptj-deep": Fixture(
        "gptj",
        torch.bfloat16,
        dict(n_embd=16, n_head=4, rotary_dim=2, n_inner=32, num_hidden_layers=12, vocab_size=104),
    ),
    "codegen": Fixture("codegen", torch.float16, dict(n_embd=48, n_head=8, rotary_dim=4, n_inner=50)),
    "gpt2": Fixture("gpt2", torch.float16, dict(n_embd=32, n_head=4, n_inner=72)),
    "gpt2-head87": Fixture(
        "gpt2",
        torch.bfloat16,
        dict(
            n_embd=87, n_head=1, n_inner=9, activation_function="relu", scale_attn_by_inverse_layer_idx=True
        ),
    ),
    "gpt-neox": Fixture("gpt_neox", torch.float16, neox(hidden_act="gelu_fast")),
    "gpt-neox-sequential": Fixture("gpt_neox", torch.float16, neox(use_parallel_residual=False)),
    # On 2 and 4 ranks, the query heads of a rank cut across the 3 groups.
    "llama3": Fixture(
        "llama",
        torch.bfloat16,
        dict(
            hidden_size=36,
            num_attention_heads=12,
            num_key_value_heads=3,
            head_dim=8,
            intermediate_size=43,
            attention_bias=True,
            mlp_bias=True,
            tie_word_embeddings=True,
            rope_parameters=LLAMA3_ROTARY,
        ),
    ),
    "llama-head48": Fixture(
        "llama",
        torch.float16,
        dict(
            hidden_size=32,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=48,
            intermediate_size=160,
            rope_parameters=dict(rope_type="linear", rope_theta=1e4, factor=4.0),
        ),
        shard_bytes=80_000,
    ),
    # Its heads are wide enough for tensor-core attention.
    "llama-exact": Fixture(
        "llama",
        torch.bfloat16,
        dict(hidden_size=64, num_attention_heads=2, num_key_value_heads=1, head_dim=64, intermediate_size=96),
        survives_quantizing=True,
    ),
    "falcon-mamba": Fixture(
        "falcon_mamba",
        torch.bfloat16,
        dict(hidden_size=10, state_size=5, time_step_rank=3, use_bias=True, tie_word_embeddings=False),
    ),
    "mamba2": Fixture(
        "mamba2",
        torch.float32,
        mamba2(num_heads=4, head_dim=12, n_groups=1, use_bias=True, tie_word_embeddings=True),
    ),
    "mamba2-grouped": Fixture(
        "mamba2",
        torch.float16,
        mamba2(num_heads=12, head_dim=4, n_groups=3, conv_kernel=3, time_step_limit=(0.2, 1.0)),
    ),
}


def exactly_quantizable(rows: int, cols: int, is_head: bool) -> Tensor:
    """Weights that --quantize int4 and fp8 leave unchanged, so that transformers stays their oracle.

    Both formats scale by the largest weight, of a group of 32 or of a row. Here all others are that one
    times a power of two, or 0. Under int4 the head and embedding get int8, whose largest level is 127.
    """
    largest, others = (127, [-127, 0, 127]) if is_head else (-8, [-4, -2, -1, 0, 1, 2, 4])
    levels = torch.tensor(others)[torch.randint(len(others), (rows, cols // 32, 32))]
    levels.scatter_(-1, torch.randint(32, (rows, cols // 32, 1)), largest)
    weights = (levels * 2.0 ** torch.randint(3, (rows, cols // 32, 1))).flatten(1)
    return weights * 2 ** (1.3 / cols**0.5 / weights.std()).log2().round()


def randomize(name: str, parameter: Tensor, stored_transposed: bool = False) -> None:
    """Every parameter matters: unlike a fresh model's, biases are not 0 and norms are not 1."""
    if name.endswith("A_log"):
        parameter.uniform_(-2, 1)
    elif name.endswith("bias"):
        parameter.normal_(0, 0.2)
    elif parameter.ndim == 1:
        parameter.normal_(1, 0.2)
    else:
        parameter.normal_(0, 1.3 / parameter.shape[0 if stored_transposed else -1] ** 0.5)


def random_model(fixture: Fixture) -> Any:
    keys = dict(vocab_size=101, num_hidden_layers=2, bos_token_id=0, eos_token_id=0)
    if "mamba" not in fixture.model_type:
        keys["max_position_embeddings"] = 128
    config = transformers.AutoConfig.for_model(fixture.model_type, **{**keys, **fixture.config})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if fixture.survives_quantizing and parameter.ndim == 2:
            rows, cols = parameter.shape
            parameter.copy_(exactly_quantizable(rows, cols, is_head=".layers." not in name))
        else:
            randomize(name, parameter, stored_transposed=fixture.model_type == "gpt2" and ".h." in name)
    return model.to(fixture.dtype)


def oracle(model: Any) -> LogProbabilities:
    """transformers in float64 and with no cache."""
    model = model.double()
    return lambda sequences: model(torch.tensor(sequences), use_cache=False).logits.double().log_softmax(-1)


def best_beams(model: LogProbabilities, prompt: list[int]) -> list[list[int]]:
    beams: list[list[int]] = [[]]
    scores = torch.zeros(1, dtype=torch.float64)
    for _ in range(NEW_TOKENS):
        totals = scores[:, None] + model([prompt + beam for beam in beams])[:, -1]
        scores, best = totals.flatten().topk(BEAMS)
        beams = [beams[index // totals.shape[1]] + [index % totals.shape[1]] for index in best.tolist()]
    return beams


def make_case(model: LogProbabilities, vocab: int, length: int) -> dict[str, Any]:
    while True:
        prompt = torch.randint(1, vocab, (length,)).tolist()
        tokens = list(prompt)
        for _ in range(NEW_TOKENS):
            tokens.append(int(model([tokens])[0, -1].argmax()))
        table = model([tokens[:-1]])[0]
        best = table[length - 1 :].topk(2).values
        if (best[:, 0] - best[:, 1]).min() > LEAST_MARGIN:
            break
    scores = [round(float(row[token]), 7) for row, token in zip(table, tokens[1:], strict=True)]
    return {
        "prompt": prompt,
        "token_ids": tokens[length:],
        "token_logprobs": scores[length - 1 :],
        "beams": best_beams(model, prompt),
        "prompt_logprobs": scores[: length - 1],
    }


def save_as_views(model: Any, folder: Path) -> None:
    """Two torch.save files and their index, holding every kind of view that a state dict can."""
    folder.mkdir()
    model.config.save_pretrained(folder)
    state = model.state_dict()
    vectors = [name for name, tensor in state.items() if tensor.ndim == 1]
    pieces = torch.cat([state[name] for name in vectors]).split([len(state[name]) for name in vectors])
    state.update(zip(vectors, pieces, strict=True))  # One storage, at many offsets.
    for name, tensor in state.items():
        if name.endswith("q_proj.weight"):
            state[name] = tensor.T.contiguous().T
        elif name.endswith("k_proj.weight"):
            state[name] = functional.pad(tensor, (3, 2, 1, 0))[1:, 3:-2]
        elif name.endswith("v_proj.weight"):
            state[name] = tensor.repeat_interleave(2, 1)[:, ::2]
        elif name.endswith("o_proj.weight"):
            state[name] = torch.nn.Parameter(tensor)
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.arange(4)

    files = [f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2)]
    places = {name: files[".mlp." in name and name not in vectors] for name in state}
    for file, protocol in zip(files, (2, 4), strict=True):
        part = {name: tensor for name, tensor in state.items() if places[name] == file}
        torch.save(part, folder / file, pickle_protocol=protocol)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}, indent=1) + "\n")


def write_fixture(name: str, output: Path) -> None:
    fixture = FIXTURES[name]
    model = random_model(fixture)
    for stale in (name, f"{name}-bin"):
        shutil.rmtree(output / stale, ignore_errors=True)
    model.save_pretrained(output / name, max_shard_size=fixture.shard_bytes)
    if name == "llama3":
        save_as_views(model, output / f"{name}-bin")
    # Loading it again gives the oracle the stored values, with rotary frequencies that were never rounded.
    stored = transformers.AutoModelForCausalLM.from_pretrained(
        output / name, dtype=torch.float64, attn_implementation="eager"
    )
    reference = oracle(stored)
    cases = [make_case(reference, model.config.vocab_size, length) for length in PROMPT_LENGTHS]
    (output / name / "expected.json").write_text(json.dumps({"cases": cases}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FIXTURES), help=f"any of {', '.join(FIXTURES)}")
    parser.add_argument("--output", type=Path, default=Path(__file__).resolve().parents[1] / "tests/fixtures")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for name in arguments.names:
        if name not in FIXTURES:
            parser.error(f"there is no fixture {name}")
        torch.manual_seed(arguments.seed)
        write_fixture(name, arguments.output)
        print(arguments.output / name)


if __name__ == "__main__":
    main()
