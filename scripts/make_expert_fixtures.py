#!/usr/bin/env python3
"""Writes the mixture-of-experts and hybrid checkpoints of tests/fixtures, as make_fixtures.py does.

Needs what make_fixtures.py needs.
Usage: scripts/make_expert_fixtures.py [--output DIR] [--seed N] [NAME...]
"""

import argparse
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from make_fixtures import (
    BEAMS,
    NEW_TOKENS,
    PROMPT_LENGTHS,
    YARN,
    Fixture,
    LogProbabilities,
    class_for,
    like_llama,
    make_case,
    oracle,
    random_model,
    randomize,
    set_up_torch,
    write_each,
)
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.utils.quantization_config import Mxfp4Config

# A choice among experts or beams closer than this, in logits, could fairly go either way in fp32.
LEAST_GAP = 5e-4
MXFP4_BLOCK = 32

Keys = dict[str, Any]
Tensors = dict[str, Tensor]
# Changes the config and the tensors that transformers saved into the form that their publisher uses.
Edit = Callable[[Keys, Tensors], None]


@dataclass
class Checkpoint:
    fixture: Fixture
    edit: Edit | None = None
    fused: bool = False  # Keeps the names and the 3-D expert tensors that transformers has in memory.


def old_rotary_keys(config: Keys) -> None:
    rotary = config.pop("rope_parameters")
    config["rope_theta"] = rotary.pop("rope_theta")
    config["rope_scaling"] = None if rotary["rope_type"] == "default" else rotary


def old_layer_kinds(kinds: list[str]) -> list[str]:
    return [{"linear_attention": "mamba", "full_attention": "attention"}.get(kind, kind) for kind in kinds]


def as_qwen3_moe(config: Keys, tensors: Tensors) -> None:
    old_rotary_keys(config)
    config["num_experts"] = config.pop("num_local_experts")


def as_mxfp4(config: Keys, tensors: Tensors) -> None:
    """Draws each expert again as random levels and scales, of about the size that it had."""
    old_rotary_keys(config)
    del config["dtype"], config["swiglu_alpha"]
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = dict(quant_method="mxfp4", modules_to_not_convert=plain)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weights = tensors.pop(name)
        experts, inputs, outputs = weights.shape
        blocks = (experts, outputs, inputs // MXFP4_BLOCK)
        # The 16 levels have a deviation of about 3.
        middle = 127 + round(float((weights.float().std() / 3).log2()))
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, MXFP4_BLOCK // 2), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(middle - 2, middle + 2, blocks, dtype=torch.uint8)


def as_granite(config: Keys, tensors: Tensors) -> None:
    old_rotary_keys(config)
    config["layer_types"] = old_layer_kinds(config["layer_types"])
    del config["time_step_limit"]


def as_nemotron_with_pattern(config: Keys, tensors: Tensors) -> None:
    letters = dict(linear_attention="M", full_attention="*", mlp="-", moe="E")
    kinds = config.pop("layers_block_type")
    config["hybrid_override_pattern"] = "".join(letters[kind] for kind in kinds)
    # Published configs name a rotary base, though the model has no positions.
    config.update(num_hidden_layers=len(kinds), rope_theta=10000, partial_rotary_factor=1.0)
    del config["mtp_layers_block_type"], config["time_step_limit"]


def as_nemotron_with_list(config: Keys, tensors: Tensors) -> None:
    for key in ("layers_block_type", "mtp_layers_block_type"):
        config[key] = old_layer_kinds(config[key])
    tensors["mtp.layers.0.norm.weight"] = torch.randn(config["hidden_size"]).bfloat16()


def as_qwen3_5(config: Keys, tensors: Tensors) -> None:
    """Adds a part of the layer that predicts further tokens, and stores some vectors in float32."""
    text = config["text_config"]
    text.update(attn_output_gate=True, mlp_only_layers=[], mamba_ssm_dtype="float32", mtp_num_hidden_layers=1)
    hidden = text["hidden_size"]
    tensors["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden).bfloat16()
    for name in ("mtp.norm.weight", "mtp.layers.0.input_layernorm.weight"):
        tensors[name] = torch.randn(hidden).bfloat16()
    for name in tensors:
        if name.endswith(("A_log", "linear_attn.norm.weight")):
            tensors[name] = tensors[name].float()


def small(model_type: str, **options: Any) -> Fixture:
    return Fixture(model_type, torch.bfloat16, like_llama(**options))


def qwen3_moe(**options: Any) -> Fixture:
    sizes = dict(head_dim=16, moe_intermediate_size=24, num_experts=6, num_experts_per_tok=3)
    return small("qwen3_moe", **sizes, **options)


def gpt_oss(**options: Any) -> Fixture:
    rotary = YARN | dict(beta_slow=1, truncate=False)
    return small(
        "gpt_oss", head_dim=16, sliding_window=9, num_experts_per_tok=2, rope_parameters=rotary, **options
    )


def granite(**options: Any) -> Fixture:
    return small(
        "granitemoehybrid",
        num_hidden_layers=3,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        mamba_n_heads=8,
        mamba_d_state=8,
        mamba_chunk_size=16,
        shared_intermediate_size=48,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        attention_multiplier=0.2,
        logits_scaling=1.5,
        **options,
    )


def nemotron(pattern: str, **options: Any) -> Fixture:
    """The Mamba layers are not `expand` times as wide as the model, just as in published ones."""
    return small(
        "nemotron_h",
        hybrid_override_pattern=pattern,
        num_hidden_layers=len(pattern),
        head_dim=16,
        mamba_num_heads=8,
        mamba_head_dim=6,
        n_groups=4,
        ssm_state_size=8,
        chunk_size=16,
        moe_intermediate_size=24,
        moe_shared_expert_intermediate_size=48,
        num_experts_per_tok=3,
        routed_scaling_factor=2.5,
        **options,
    )


def qwen3_5(value_heads: int, key_dim: int, value_dim: int, layers: int, **options: Any) -> Keys:
    rotary: Keys = dict(rope_type="default", rope_theta=100.0, partial_rotary_factor=0.25)
    return like_llama(
        num_hidden_layers=layers,
        full_attention_interval=2,
        head_dim=32,
        rope_parameters=rotary | dict(mrope_section=[2, 1, 1], mrope_interleaved=True),
        linear_num_key_heads=4,
        linear_num_value_heads=value_heads,
        linear_key_head_dim=key_dim,
        linear_value_head_dim=value_dim,
        **options,
    )


def with_experts(text: Keys) -> Keys:
    sizes = dict(moe_intermediate_size=24, shared_expert_intermediate_size=40)
    experts = sizes | dict(num_experts=5, num_experts_per_tok=2)
    return {key: value for key, value in text.items() if key != "intermediate_size"} | experts


def with_vision(model_type: str, text: Keys, is_tied: bool) -> Fixture:
    vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, num_position_embeddings=4)
    vision.update(patch_size=2, spatial_merge_size=1, out_hidden_size=text["hidden_size"])
    tying = dict(tie_word_embeddings=is_tied)
    return Fixture(model_type, torch.bfloat16, dict(text_config=text | tying, vision_config=vision) | tying)


CHECKPOINTS = {
    "mixtral": Checkpoint(small("mixtral", num_local_experts=4)),
    "qwen3-moe": Checkpoint(
        qwen3_moe(num_hidden_layers=3, mlp_only_layers=[1], norm_topk_prob=True), as_qwen3_moe
    ),
    "qwen3-moe-fused": Checkpoint(qwen3_moe(norm_topk_prob=False), fused=True),
    "gpt-oss": Checkpoint(gpt_oss(num_local_experts=5)),
    # Neither 2 nor 4 ranks divide the 5 blocks of an expert's width.
    "gpt-oss-mxfp4": Checkpoint(
        gpt_oss(hidden_size=64, intermediate_size=160, num_local_experts=4), as_mxfp4
    ),
    # Its layers are Mamba with an MLP, Mamba with experts, attention with an MLP, and Mamba with experts.
    "jamba": Checkpoint(
        small(
            "jamba",
            num_hidden_layers=4,
            num_experts=4,
            attn_layer_period=4,
            attn_layer_offset=2,
            mamba_d_state=8,
            mamba_dt_rank=5,
        )
    ),
    "granite-hybrid": Checkpoint(
        granite(
            intermediate_size=24,
            num_local_experts=5,
            position_embedding_type="nope",
            tie_word_embeddings=True,
        ),
        as_granite,
    ),
    "granite-hybrid-dense": Checkpoint(
        granite(num_local_experts=0, num_experts_per_tok=0, position_embedding_type="rope", mamba_n_groups=4)
    ),
    "nemotron-h": Checkpoint(
        nemotron("ME*-M*E", n_routed_experts=12, n_group=4, topk_group=2), as_nemotron_with_pattern
    ),
    "nemotron-h-latent": Checkpoint(
        nemotron("ME*E", n_routed_experts=6, moe_latent_size=16), as_nemotron_with_list
    ),
    "qwen3.5-text": Checkpoint(Fixture("qwen3_5_text", torch.bfloat16, qwen3_5(8, 16, 8, layers=3))),
    "qwen3.5-moe-text": Checkpoint(
        Fixture("qwen3_5_moe_text", torch.bfloat16, with_experts(qwen3_5(8, 8, 16, layers=3)))
    ),
    "qwen3.5": Checkpoint(with_vision("qwen3_5", qwen3_5(12, 8, 8, layers=2), is_tied=True), as_qwen3_5),
    "qwen3.5-moe": Checkpoint(
        with_vision("qwen3_5_moe", with_experts(qwen3_5(4, 8, 8, layers=2)), is_tied=False),
        as_qwen3_5,
        fused=True,
    ),
}


def adjust(model_type: str, name: str, tensor: Tensor) -> None:
    """Draws what random_model() leaves out, or leaves with too little effect."""
    if name.endswith("e_score_correction_bias"):
        randomize(name, tensor)
    elif name.endswith("sinks"):
        tensor.normal_(1, 1.5)
    elif model_type == "gpt_oss" and name.endswith("experts.gate_up_proj"):
        tensor.normal_(0, 5 / tensor.shape[1] ** 0.5)  # About a sixth of the outputs pass the limit of 7.
    elif model_type == "gpt_oss" and name.endswith("experts.down_proj"):
        tensor.normal_(0, 0.1 / tensor.shape[1] ** 0.5)
    elif "qwen3_5" in model_type and name.endswith("norm.weight") and ".linear_attn." not in name:
        tensor -= 1  # The model adds it again.


def gap_after(scores: Tensor, count: int) -> float:
    """The least lead, in any row, of the best `count` scores over the others."""
    if count >= scores.shape[-1]:
        return float("inf")
    best = scores.topk(count + 1).values
    return float((best[..., -2] - best[..., -1]).min())


def routing_margin(router: Any, logits: Tensor) -> float:
    if not hasattr(router, "e_score_correction_bias"):
        return gap_after(logits, router.top_k)
    groups = (logits.sigmoid() + router.e_score_correction_bias).unflatten(-1, (router.num_group, -1))
    totals = groups.topk(2).values.sum(-1)
    kept = groups.take_along_dim(totals.topk(router.topk_group).indices[..., None], -2).flatten(-2)
    # A sigmoid moves a quarter as far as its logit, at most.
    return 4 * min(gap_after(totals, router.topk_group), gap_after(kept, router.top_k))


class NearTie(Exception):
    pass


def refuse_near_tie(router: Any, inputs: Any, outputs: tuple[Tensor, ...]) -> None:
    if routing_margin(router, outputs[0]) < LEAST_GAP:
        raise NearTie


def refuse_tied_beams(model: LogProbabilities, prompt: list[int]) -> None:
    sequences, scores = [prompt], torch.zeros(1, dtype=torch.float64)
    for _ in range(NEW_TOKENS):
        totals = scores[:, None] + model(sequences)[:, -1]
        if gap_after(totals.flatten(), BEAMS) < LEAST_GAP:
            raise NearTie
        scores, best = totals.flatten().topk(BEAMS)
        places = [divmod(index, totals.shape[1]) for index in best.tolist()]
        sequences = [sequences[beam] + [token] for beam, token in places]
    if -scores.diff().max() < LEAST_GAP:
        raise NearTie


def make_cases(model: Any) -> list[dict[str, Any]]:
    """A prompt is drawn again if its beams nearly tie, or if a router does on any token of its case."""
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(refuse_near_tie)
    reference = oracle(model)
    cases: list[dict[str, Any]] = []
    while len(cases) < len(PROMPT_LENGTHS):
        try:
            case = make_case(reference, PROMPT_LENGTHS[len(cases)])
            refuse_tied_beams(reference, case["prompt"])
        except NearTie:
            continue
        cases.append(case)
    return cases


def edit_files(folder: Path, edit: Edit) -> None:
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    edit(config, tensors)
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def load_exactly(fixture: Fixture, folder: Path) -> Any:
    options: Keys = dict(dtype=torch.float64, attn_implementation="eager", experts_implementation="eager")
    if "quantization_config" in json.loads((folder / "config.json").read_text()):
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    model, report = class_for(fixture).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def write_fixture(name: str, folder: Path) -> None:
    checkpoint = CHECKPOINTS[name]
    model = random_model(checkpoint.fixture)
    for key, tensor in model.state_dict().items():
        adjust(checkpoint.fixture.model_type, key, tensor)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, save_original_format=not checkpoint.fused)
    if checkpoint.edit:
        edit_files(folder, checkpoint.edit)
    cases = make_cases(load_exactly(checkpoint.fixture, folder))
    (folder / "expected.json").write_text(json.dumps({"cases": cases}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(CHECKPOINTS)
    parser.add_argument("names", nargs="*", default=names, help=f"any of {', '.join(names)}")
    parser.add_argument("--output", type=Path, default=Path(__file__).resolve().parents[1] / "tests/fixtures")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    set_up_torch()
    write_each(parser, arguments, CHECKPOINTS, arguments.output, write_fixture)


if __name__ == "__main__":
    main()
