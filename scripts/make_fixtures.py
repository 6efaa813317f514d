#!/usr/bin/env python3
"""Writes the tiny random-weight checkpoints of tests/fixtures, with what transformers computes for them.

Needs torch and transformers 5.27 or later.
Usage: scripts/make_fixtures.py [--output DIR] [--seed N] [NAME...]
"""

import argparse
import copy
import json
import shutil
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

VOCAB = 101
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


def like_llama(**options: Any) -> dict[str, Any]:
    sizes = dict(hidden_size=32, num_attention_heads=4, num_key_value_heads=2, intermediate_size=40)
    return {**sizes, "pad_token_id": None, **options}


def opt(**options: Any) -> dict[str, Any]:
    return dict(hidden_size=32, num_attention_heads=4, ffn_dim=40, **options)


def wrapped(model_type: str, text: dict[str, Any], **options: Any) -> Fixture:
    """A text model beside a vision tower."""
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    vision.update(image_size=4, patch_size=2)
    return Fixture(model_type, torch.bfloat16, dict(text_config=text, vision_config=vision, **options))


GEMMA3 = like_llama(
    head_dim=16,
    query_pre_attn_scalar=6,
    num_hidden_layers=3,
    sliding_window=9,
    sliding_window_pattern=2,
    rope_parameters=dict(
        sliding_attention=dict(rope_type="default", rope_theta=30.0),
        full_attention=dict(rope_type="linear", rope_theta=900.0, factor=8.0),
    ),
)
# The prompt of 17 tokens grows past this context, and later ones start past it.
SHORT_CONTEXT = 24
LONGROPE = dict(
    rope_type="longrope", partial_rotary_factor=0.75, short_factor=[1, 1.1, 1.3], long_factor=[1.2, 3, 9]
)
YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=32, beta_fast=4)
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
    "llama-dynamic": Fixture(
        "llama",
        torch.bfloat16,
        like_llama(
            max_position_embeddings=SHORT_CONTEXT, rope_parameters=dict(rope_type="dynamic", factor=4.0)
        ),
    ),
    "mistral": Fixture("mistral", torch.bfloat16, like_llama(sliding_window=20)),
    "mistral3": wrapped(
        "mistral3",
        like_llama(model_type="mistral", head_dim=12, sliding_window=None),
        tie_word_embeddings=False,
    ),
    "qwen2": Fixture(
        "qwen2",
        torch.bfloat16,
        like_llama(use_sliding_window=True, sliding_window=7, max_window_layers=1, rope_parameters=YARN),
    ),
    "qwen3": Fixture("qwen3", torch.bfloat16, like_llama(head_dim=32, tie_word_embeddings=True)),
    "phi3": Fixture(
        "phi3",
        torch.bfloat16,
        like_llama(
            sliding_window=33, original_max_position_embeddings=SHORT_CONTEXT, rope_parameters=LONGROPE
        ),
    ),
    "granite": Fixture(
        "granite",
        torch.bfloat16,
        like_llama(
            embedding_multiplier=5.0, residual_multiplier=0.6, attention_multiplier=0.2, logits_scaling=1.5
        ),
    ),
    "smollm3": Fixture(
        "smollm3",
        torch.bfloat16,
        like_llama(no_rope_layer_interval=2, use_sliding_window=True, sliding_window=16),
    ),
    # Tensor-core attention pads its heads. Under a cap on scores, the keys' bias counts.
    "gemma2": Fixture(
        "gemma2",
        torch.bfloat16,
        like_llama(
            head_dim=40,
            query_pre_attn_scalar=30,
            sliding_window=17,
            attn_logit_softcapping=2.0,
            final_logit_softcapping=3.0,
            attention_bias=True,
        ),
    ),
    "gemma3-text": Fixture("gemma3_text", torch.bfloat16, GEMMA3),
    "gemma3": wrapped("gemma3", GEMMA3, mm_tokens_per_image=4),
    "opt": Fixture("opt", torch.float16, opt()),
    "opt-post-norm": Fixture("opt", torch.float16, opt(do_layer_norm_before=False, word_embed_proj_dim=20)),
    "bloom": Fixture("bloom", torch.float16, dict(hidden_size=36, n_head=12)),
    "bloom-normed-residual": Fixture(
        "bloom", torch.float16, dict(hidden_size=16, n_head=4, apply_residual_connection_post_layernorm=True)
    ),
    # No rank count but 7 divides its heads.
    "falcon": Fixture(
        "falcon", torch.bfloat16, dict(hidden_size=42, num_attention_heads=7, ffn_hidden_size=40)
    ),
    "falcon-alibi": Fixture(
        "falcon",
        torch.bfloat16,
        dict(
            hidden_size=36,
            num_attention_heads=12,
            ffn_hidden_size=40,
            alibi=True,
            bias=True,
            multi_query=False,
            parallel_attn=False,
        ),
    ),
    "falcon-grouped": Fixture(
        "falcon",
        torch.bfloat16,
        dict(
            hidden_size=32,
            num_attention_heads=8,
            num_kv_heads=2,
            ffn_hidden_size=40,
            new_decoder_architecture=True,
        ),
    ),
    "gpt-bigcode": Fixture("gpt_bigcode", torch.float16, dict(n_embd=32, n_head=4, n_inner=40)),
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


def exactly_quantizable(rows: int, cols: int, gets_8_bits: bool) -> Tensor:
    """Weights that --quantize int4 and fp8 leave unchanged, so that transformers stays their oracle.

    A group of 32 is whole numbers times a power of two, of either sign. For int4 they span its 15 steps,
    up to 14, which FP8 scales to its largest value, 14 * 32. For int8 they are 0, or its largest level.
    """
    ends, others = (
        ([127], [-127, 0, 127]) if gets_8_bits else ([-1, 0, 14], [-1, -1, -1, 0, 0, 1, 1, 2, 3, 5])
    )
    groups = (rows, cols // 32)
    levels = torch.tensor(others)[torch.randint(len(others), (*groups, 32))]
    levels[..., : len(ends)] = torch.tensor(ends)
    levels = levels.gather(-1, torch.rand(levels.shape).argsort())
    signs = 2 * torch.randint(2, (*groups, 1)) - 1
    weights = (levels * signs * 2.0 ** torch.randint(3, (*groups, 1))).flatten(1)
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


def class_for(fixture: Fixture) -> Any:
    is_wrapper = "text_config" in fixture.config
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def random_model(fixture: Fixture) -> Any:
    common = dict(vocab_size=VOCAB, num_hidden_layers=2, bos_token_id=0, eos_token_id=0)
    if "mamba" not in fixture.model_type and fixture.model_type != "bloom":
        common["max_position_embeddings"] = 128
    keys = copy.deepcopy(fixture.config)
    if "text_config" in keys:
        keys["text_config"] = common | keys["text_config"]
    else:
        keys = common | keys
    config = transformers.AutoConfig.for_model(fixture.model_type, **keys)
    model = class_for(fixture).from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if fixture.survives_quantizing and parameter.ndim == 2:
            rows, cols = parameter.shape
            parameter.copy_(
                exactly_quantizable(rows, cols, gets_8_bits=".layers." not in name or "v_proj" in name)
            )
        else:
            randomize(name, parameter, stored_transposed=fixture.model_type == "gpt2" and ".h." in name)
        if "gemma" in fixture.model_type and name.endswith("norm.weight"):
            parameter -= 1  # The model adds it again.
    return model.to(fixture.dtype)


def oracle(model: Any) -> LogProbabilities:
    """transformers in float64 and with no cache."""
    model = model.double()
    rotary = getattr(model.config, "rope_parameters", None) or {}

    def log_probabilities(sequences: list[list[int]]) -> Any:
        # transformers keeps the base of the longest sequence so far, until it meets a short one. That is how
        # to get the two bases that Lockstep uses from it.
        if rotary.get("rope_type") == "dynamic":
            context = model.config.max_position_embeddings
            model(torch.ones(1, int(context * rotary["factor"]) if len(sequences[0]) > context else 1).long())
        return model(torch.tensor(sequences), use_cache=False).logits.double().log_softmax(-1)

    return log_probabilities


def best_beams(model: LogProbabilities, prompt: list[int]) -> list[list[int]]:
    beams: list[list[int]] = [[]]
    scores = torch.zeros(1, dtype=torch.float64)
    for _ in range(NEW_TOKENS):
        totals = scores[:, None] + model([prompt + beam for beam in beams])[:, -1]
        scores, best = totals.flatten().topk(BEAMS)
        beams = [beams[index // totals.shape[1]] + [index % totals.shape[1]] for index in best.tolist()]
    return beams


def make_case(model: LogProbabilities, length: int) -> dict[str, Any]:
    """Each token is scored in a pass of its own, since a sequence's length may decide how it rotates."""
    while True:
        prompt = torch.randint(1, VOCAB, (length,)).tolist()
        tokens: list[int] = []
        steps = []
        for _ in range(NEW_TOKENS):
            steps.append(model([prompt + tokens])[0, -1].topk(2))
            tokens.append(int(steps[-1].indices[0]))
        if all(step.values[0] - step.values[1] > LEAST_MARGIN for step in steps):
            break
    table = model([prompt])[0, :-1]
    return {
        "prompt": prompt,
        "token_ids": tokens,
        "token_logprobs": [round(float(step.values[0]), 7) for step in steps],
        "beams": best_beams(model, prompt),
        "prompt_logprobs": [
            round(float(row[token]), 7) for row, token in zip(table, prompt[1:], strict=True)
        ],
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


def write_fixture(name: str, folder: Path) -> None:
    fixture = FIXTURES[name]
    model = random_model(fixture)
    for stale in (name, f"{name}-bin"):
        shutil.rmtree(folder.with_name(stale), ignore_errors=True)
    model.save_pretrained(folder, max_shard_size=fixture.shard_bytes)
    if name == "llama3":
        save_as_views(model, folder.with_name(f"{name}-bin"))
    # Loading it again gives the oracle the stored values, with rotary frequencies that were never rounded.
    stored = class_for(fixture).from_pretrained(folder, dtype=torch.float64, attn_implementation="eager")
    reference = oracle(stored)
    cases = [make_case(reference, length) for length in PROMPT_LENGTHS]
    (folder / "expected.json").write_text(json.dumps({"cases": cases}) + "\n")


def set_up_torch() -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()


def write_each(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    known: Container[str],
    output: Path,
    write: Callable[[str, Path], None],
) -> None:
    """Each of arguments.names starts from the same seed, so it does not depend on the others."""
    for name in arguments.names:
        if name not in known:
            parser.error(f"there is no fixture {name}")
        torch.manual_seed(arguments.seed)
        write(name, output / name)
        print(output / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FIXTURES), help=f"any of {', '.join(FIXTURES)}")
    parser.add_argument("--output", type=Path, default=Path(__file__).resolve().parents[1] / "tests/fixtures")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    set_up_torch()
    write_each(parser, arguments, FIXTURES, arguments.output, write_fixture)


if __name__ == "__main__":
    main()
