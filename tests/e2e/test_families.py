"""Every family computes what transformers does, however it is split."""

import json

import pytest
from checkpoint_files import (
    assert_matches,
    convert,
    copy_of,
    cut,
    edit_json,
    join_safetensors,
    mean_error,
    read_tensors,
    refusal,
    requests_for,
    split_safetensors,
    write_tensors,
)
from harness import CUDA, DENSE_VARIANTS, FIXTURES, MIXTURES_AND_HYBRIDS, expected, generate

FAMILIES = [
    *DENSE_VARIANTS,
    *MIXTURES_AND_HYBRIDS,
    "gptj",
    "codegen",
    "gpt2",
    "gpt-neox",
    "gpt-neox-sequential",
    "llama3",
    "llama-head48",
    "mamba",
    "falcon-mamba",
    "mamba2",
    "mamba2-grouped",
    "hybrid",
]
# Their tokens are scored otherwise within a prompt than when they were generated.
ROTATE_BY_LENGTH = ["llama-dynamic", "phi3"]
DEVICES = ["cpu", CUDA]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("fixture", FAMILIES)
def test_family_gives_the_reference_tokens_and_scores(fixture, ranks, device):
    assert_matches(fixture, ranks=ranks, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_odd_head_size(device):
    assert_matches("gpt2-head87", device=device)


@pytest.mark.parametrize(
    ("fixture", "ranks"), [("llama3", 3), ("llama3", 6), ("mamba2-grouped", 3), ("falcon-mamba", 5)]
)
def test_rank_count_need_not_be_a_power_of_two(fixture, ranks):
    assert_matches(fixture, ranks=ranks)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("fixture", "ranks"), [("gptj", 3), ("gpt2", 3), ("bloom", 5)])
def test_rank_count_need_not_divide_the_heads(fixture, ranks, device):
    assert_matches(fixture, ranks=ranks, device=device)


def llama_with_15_heads(folder):
    """llama3, with a fifth query head on each of its 3 KV heads. The output projection ignores it."""
    model, tensors = copy_of("llama3", folder), read_tensors("llama3")
    for name, tensor in tensors.items():
        if "q_proj" in name:
            tensors[name] = [row for group in cut(tensor, 3) for row in group[:8] + group]
        elif name.endswith("o_proj.weight"):
            tensors[name] = [[x for group in cut(row, 3) for x in [0.0] * 8 + group] for row in tensor]
    write_tensors(model, tensors)
    edit_json(model / "config.json", num_attention_heads=15)
    return model


@pytest.mark.parametrize("device", DEVICES)
def test_ranks_may_hold_unequal_numbers_of_kv_heads(tmp_path, device):
    model = llama_with_15_heads(tmp_path)
    assert_matches("llama3", model=model, ranks=2, device=device)
    assert_matches("llama3", "--pp", 2, "--step-tokens", 24, model=model, ranks=4, device=device)
    assert "Rank counts that work: 1, 2, 3, 5, 15" in refusal(model, ranks=4)


def test_unequal_shares_give_the_same_bits_in_any_batch(tmp_path):
    model, requests = llama_with_15_heads(tmp_path), requests_for("llama3")
    alone = generate(model, requests, "--max-batch", 1, "--step-tokens", 3, ranks=2)
    assert alone == generate(model, requests, ranks=2)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_shards_of_unequal_heads_run_on_any_rank_count(tmp_path, ranks):
    shards = convert(llama_with_15_heads(tmp_path), tmp_path / "shards", 2)
    assert_matches("llama3", model=shards, ranks=ranks)


@pytest.mark.parametrize(
    ("fixture", "stages", "ranks"),
    [("gptj-deep", 5, 5), ("gpt2", 2, 2), ("llama3", 2, 4), ("mamba2", 2, 4), ("hybrid", 2, 2)],
)
def test_pipeline_stages(fixture, stages, ranks):
    assert_matches(fixture, "--pp", stages, ranks=ranks)


# Gemma's stages differ in their caches, and the second of OPT's begins with a norm of the first's last layer.
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fixture", DENSE_VARIANTS)
def test_two_stages_and_small_steps(fixture, device):
    assert_matches(fixture, "--pp", 2, "--step-tokens", 24, ranks=2, device=device)


@pytest.mark.parametrize("fixture", [*DENSE_VARIANTS, *MIXTURES_AND_HYBRIDS])
def test_shards_give_the_same_on_another_rank_count(tmp_path, fixture):
    convert(fixture, tmp_path, 4)
    assert_matches(fixture, model=tmp_path)


# Weights and inputs each move by up to 2^-8 of their group's largest: about as far as bf16 moves them.
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fixture", [name for name in DENSE_VARIANTS if name not in ROTATE_BY_LENGTH])
def test_int8_stays_close(fixture, device):
    assert mean_error(fixture, "--quantize", "int8", dtype="fp16", device=device) < 2**-4


@pytest.mark.parametrize("fixture", [*DENSE_VARIANTS, *MIXTURES_AND_HYBRIDS])
def test_quantized_shards_give_what_quantizing_on_loading_does(tmp_path, fixture):
    convert(fixture, tmp_path, 1, "--quantize", "int4")
    requests = requests_for(fixture)
    assert (
        generate(tmp_path, requests)
        == generate(fixture, requests, "--quantize", "int4")
        != generate(fixture, requests)
    )


# fp16 rounds to 2^-11 and bf16 to 2^-8; about 16 such errors are allowed on logits of about 1.
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 2**-7), ("bf16", 2**-4)])
@pytest.mark.parametrize(
    "fixture",
    [
        "gptj",
        "gpt2",
        "gpt-neox",
        "llama3",
        "falcon-mamba",
        "mamba2",
        "qwen3",
        "gemma2",
        "gemma3",
        "opt-post-norm",
        "bloom",
    ],
)
def test_half_precision_stays_close(fixture, dtype, tolerance, device):
    assert mean_error(fixture, dtype=dtype, device=device, ranks=2 if fixture == "mamba2" else 1) < tolerance


# int4 and FP8 hold llama-exact's weights exactly, so transformers' results for them still apply. Its prompts
# make a step of 131 rows, which goes to cuBLASLt; --deterministic sends every row through the GEMV instead.
@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize(
    "flags", [("int4",), ("int4", "--deterministic"), ("fp8", "--deterministic")], ids=" ".join
)
def test_quantized_weights_on_a_gpu_give_the_reference_tokens_and_scores(flags, device):
    assert_matches("llama-exact", "--quantize", *flags, device=device)


# Activations are rounded too: to the dtype, on the CPU to 8 bits, and for cuBLASLt and the cache to FP8. That
# rounds 13 times by up to 2^-4, which as a random walk moves logits of about 1.3 by 2^-3. Twice is allowed.
@pytest.mark.parametrize(
    ("device", "dtype", "flags", "tolerance"),
    [
        ("cpu", "fp32", ("int4",), 2**-4),
        pytest.param("cuda", "fp16", ("int4",), 2**-7, marks=CUDA.marks),
        pytest.param("cuda", "bf16", ("int4",), 2**-4, marks=CUDA.marks),
        pytest.param("cuda", "fp16", ("fp8",), 2**-2, marks=CUDA.marks),
        pytest.param("cuda", "bf16", ("fp8", "--kv-dtype", "fp8"), 2**-2, marks=CUDA.marks),
    ],
    ids=str,
)
def test_a_quantized_model_stays_close(device, dtype, flags, tolerance):
    assert mean_error("llama-exact", "--quantize", *flags, dtype=dtype, device=device) < tolerance


def test_impossible_rank_count_lists_those_that_work():
    message = refusal(FIXTURES / "llama3", ranks=5)
    assert "12 attention heads" in message and "1, 2, 3, 4, 6, 12" in message


@pytest.mark.parametrize(
    ("fixture", "changes", "named"),
    [
        ("gptj", {"model_type": "olmo"}, 'model_type is "olmo"; expected one of gptj'),
        ("gptj", {"model_type": "olmo"}, "qwen3, phi3, granite, smollm3, gemma2, gemma3_text"),
        ("gptj", {"model_type": "olmo"}, "gemma3, mistral3"),
        ("gptj", {"activation_function": "mish"}, "activation_function"),
        ("gptj", {"rotary_dim": 7}, "rotary_dim is 7"),
        ("gptj", {"rotary_dim": None}, "rotary_dim is null"),
        ("gptj", {"n_head": 5}, "n_head is 5"),
        ("gptj", {"n_embd": "64"}, 'n_embd is "64"'),
        ("gptj", {"n_layer": 10**9}, "n_layer is 1000000000"),
        ("gptj", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gpt-neox", {"hidden_act": "mish"}, "hidden_act"),
        ("llama3", {"head_dim": 0}, "head_dim is 0"),
        ("mamba", {"conv_kernel": 9}, "conv_kernel is 9"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        (
            "llama3",
            {"rope_parameters": {"rope_type": "proportional"}},
            'rope_parameters.rope_type is "proportional"',
        ),
        ("qwen2", {"rope_scaling": {"type": "mrope"}}, 'rope_scaling.type is "mrope"'),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 0.5}}, "rope_scaling.factor is 0.5"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ("qwen2", {"use_sliding_window": False}, "layer_types"),
        ("qwen2", {"layer_types": ["full_attention"]}, "one for each of the 2 layers"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("mistral", {"attention_chunk_size": 8}, "attention_chunk_size"),
        ("mistral", {"rope_scaling": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("mistral3", {"text_config": {"model_type": "olmo"}}, 'text_config.model_type is "olmo"'),
        ("mistral3", {"quantization_config": {"bits": 8}}, "quantization_config"),
        ("gemma3", {"text_config": None}, "text_config is null"),
        ("gemma3-text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3-text", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("granite", {"sliding_window": 8}, "sliding_window"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "long_factor"),
        ("phi3", {"lm_head_bias": True}, "lm_head_bias"),
        ("opt", {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact"),
        ("falcon", {"num_ln_in_parallel_attn": 2}, "num_ln_in_parallel_attn"),
        ("falcon-grouped", {"parallel_attn": False}, "parallel_attn"),
        ("gpt-bigcode", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama3", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama3", {"num_key_value_heads": 5}, "num_key_value_heads is 5"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5; expected at most the 4 experts"),
        ("mixtral", {"num_local_experts": 1025}, "num_local_experts is 1025"),
        ("mixtral", {"num_local_experts": 3}, "gate.weight"),
        ("qwen3-moe", {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        ("gpt-oss", {"swiglu_alpha": 1}, "swiglu_alpha is 1; expected 1.702"),
        ("jamba", {"attn_layer_offset": 4}, "attn_layer_offset is 4"),
        ("jamba", {"sliding_window": 8}, "sliding_window"),
        ("granite-hybrid", {"mamba_d_head": 3}, "mamba_d_head"),
        ("granite-hybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("nemotron-h", {"hybrid_override_pattern": "ME*-M*X"}, "hybrid_override_pattern"),
        ("nemotron-h", {"hybrid_override_pattern": "--"}, "hybrid_override_pattern"),
        ("nemotron-h", {"n_group": 5}, "n_group is 5"),
        ("nemotron-h", {"n_group": 6, "topk_group": 1}, "topk_group is 1"),
        ("qwen3.5-text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5-text", {"linear_num_value_heads": 5}, "linear_num_value_heads is 5"),
        ("qwen3.5-text", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("mamba", {"hidden_act": "relu"}, "hidden_act"),
        ("mamba2", {"n_groups": 3}, "n_groups is 3"),
        ("mamba-original", {"rms_norm": False}, "rms_norm"),
        ("mamba-original", {"d_intermediate": 128}, "d_intermediate"),
        ("mamba-original", {"attn_layer_idx": [1]}, "attn_layer_idx"),
        ("mamba-original", {"ssm_cfg": {"layer": "Mamba3"}}, "ssm_cfg.layer"),
        ("mamba-original", {"ssm_cfg": {"layer": "Mamba2", "norm_before_gate": True}}, "norm_before_gate"),
        ("mamba-original", {"ssm_cfg": {"layer": "Mamba2", "d_ssm": 64}}, "d_ssm"),
    ],
)
def test_option_that_is_not_implemented_is_refused_by_name(tmp_path, fixture, changes, named):
    model = copy_of(fixture, tmp_path)
    edit_json(model / "config.json", **changes)
    assert named in refusal(model)


@pytest.mark.parametrize(
    ("fixture", "changes"),
    [
        ("llama-head48", {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 4}}),
        ("gpt-neox", {"rope_parameters": None, "rotary_pct": 0.5, "rotary_emb_base": 10000}),
        ("llama-dynamic", {"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 4}}),
        (
            "qwen2",
            {
                "rope_parameters": None,
                "layer_types": None,
                "max_position_embeddings": 32,
                "rope_theta": 100,
                "rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 4, "mscale": 0},
            },
        ),
        ("qwen3", {"sliding_window": 8, "max_window_layers": 0, "layer_types": None}),
        (
            "phi3",
            {
                "rope_parameters": None,
                "partial_rotary_factor": 0.75,
                "rope_scaling": {"type": "su", "short_factor": [1, 1.1, 1.3], "long_factor": [1.2, 3, 9]},
            },
        ),
        ("mistral", {"head_dim": None, "layer_types": ["sliding_attention"] * 2}),
        ("smollm3", {"layer_types": None, "no_rope_layers": None}),
        ("gemma2", {"layer_types": None, "hidden_act": "gelu"}),
        (
            "gemma3-text",
            {
                "layer_types": None,
                "sliding_window_pattern": 2,
                "rope_parameters": None,
                "rope_theta": 900,
                "rope_local_base_freq": 30,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
            },
        ),
        (
            "bloom",
            {"hidden_size": None, "n_embed": 36, "n_head": None, "num_attention_heads": 12, "n_inner": None},
        ),
        ("falcon", {"num_kv_heads": 7, "rope_parameters": None}),
        ("falcon-grouped", {"num_ln_in_parallel_attn": None}),
        ("falcon-mamba", {"expand": 16}),  # As in falcon-mamba-7b, where intermediate_size wins.
        ("mamba", {"time_step_rank": "auto", "d_model": 1, "ssm_cfg": {}}),
        ("mamba2", {"time_step_limit": [0.0, float("inf")], "norm_before_gate": True}),
    ],
)
def test_configs_as_older_versions_wrote_them(tmp_path, fixture, changes):
    model = copy_of(fixture, tmp_path)
    edit_json(model / "config.json", **changes)
    assert_matches(fixture, model=model)


@pytest.mark.parametrize(
    ("fixture", "renames"),
    [
        ("opt", {"model.decoder.": "decoder."}),
        ("opt-post-norm", {"model.decoder.embed_tokens.": "lm_head."}),
        ("bloom", {"transformer.": ""}),
        (
            "gemma3",
            {"language_model.model.": "model.language_model.", "vision_tower.": "model.vision_tower."},
        ),
        (
            "mistral3",
            {
                "language_model.model.": "model.language_model.",
                "language_model.lm_head": "lm_head",
                "multi_modal_projector.": "model.multi_modal_projector.",
            },
        ),
    ],
)
def test_tensors_under_their_other_published_names(tmp_path, fixture, renames):
    model = copy_of(fixture, tmp_path)
    header, data = split_safetensors(model / "model.safetensors")
    for old, new in renames.items():
        names = [name for name in header if name.startswith(old)]
        assert names
        header.update({new + name.removeprefix(old): header.pop(name) for name in names})
    join_safetensors(model / "model.safetensors", header, data)
    assert_matches(fixture, model=model)


@pytest.mark.parametrize("place", ["text_config", "config.json", "generation_config.json"])
def test_a_wrappers_end_tokens_count_wherever_they_stand(tmp_path, place):
    model = copy_of("gemma3", tmp_path)
    (model / "generation_config.json").write_text("{}")
    if place == "text_config":
        text = json.loads((model / "config.json").read_text())["text_config"]
        edit_json(model / "config.json", text_config={**text, "eos_token_id": [1, 5]})
    else:
        edit_json(model / place, eos_token_id=[1, 5])
    results = generate(
        model, [{"prompt": [9], "logit_bias": {token: 100}, "max_tokens": 2} for token in (0, 1, 5)]
    )
    assert [result["choices"][0]["finish_reason"] for result in results] == ["length", "stop", "stop"]


def test_ministral3_is_mistral_until_its_queries_would_be_scaled(tmp_path):
    model = copy_of("mistral3", tmp_path)
    text = json.loads((model / "config.json").read_text())["text_config"]
    text["rope_parameters"].update(llama_4_scaling_beta=0.1, original_max_position_embeddings=90)
    edit_json(model / "config.json", text_config={**text, "model_type": "ministral3"})
    assert_matches("mistral3", model=model)
    (result,) = generate(model, [{"prompt": [1] * 90, "max_tokens": 1}], status=3)
    assert "holds 90" in result["error"]["message"]


def test_original_mamba2_config_pads_the_vocabulary(tmp_path):
    model = copy_of("mamba2-grouped", tmp_path)
    mixer = {"layer": "Mamba2", "d_state": 8, "headdim": 4, "ngroups": 3, "d_conv": 3, "dt_limit": [0.2, 1]}
    sizes = {"d_model": 24, "n_layer": 2, "vocab_size": 90, "pad_vocab_size_multiple": 101}
    (model / "config.json").write_text(json.dumps({**sizes, "ssm_cfg": mixer, "tie_embeddings": False}))
    assert_matches("mamba2-grouped", model=model)


def test_codegen2_fuses_attention_in_eight_blocks(tmp_path):
    model = copy_of("codegen", tmp_path)
    tensors = read_tensors("codegen")
    for name in [name for name in tensors if "qkv_proj" in name]:
        q, v, k = (cut(sum(cut(tensors[name], 12)[part::3], []), 8) for part in range(3))
        tensors[name] = [row for block in range(8) for row in q[block] + v[block] + k[block]]
    write_tensors(model, tensors)
    edit_json(model / "config.json", head_dim=128)
    assert_matches("codegen", model=model, ranks=2)


def test_generation_config_names_the_end_tokens(tmp_path):
    model = copy_of("llama-head48", tmp_path)
    case = expected("llama-head48")["cases"][3]
    edit_json(model / "generation_config.json", eos_token_id=[100, case["token_ids"][1]])
    (result,) = generate(model, [{"prompt": case["prompt"], "temperature": 0}])
    assert result["choices"][0]["finish_reason"] == "stop"
    assert result["usage"]["completion_tokens"] <= 2


def test_stored_head_wins_over_a_config_that_ties_it(tmp_path):
    model = copy_of("gpt-neox", tmp_path)
    edit_json(model / "config.json", tie_word_embeddings=True)
    assert_matches("gpt-neox", model=model)


def test_weight_too_large_for_fp16_is_named(tmp_path):
    model = copy_of("gpt2", tmp_path)
    tensors = read_tensors("gpt2")
    tensors["transformer.h.1.mlp.c_fc.weight"][3][70] = 7e4
    write_tensors(model, tensors)
    message = refusal(model, "--dtype", "fp16", ranks=2)
    assert "transformer.h.1.mlp.c_fc.weight" in message and "fp16" in message


@pytest.mark.parametrize(
    ("fixture", "bias", "is_idle"),
    [
        ("gpt2", "transformer.h.1.attn.c_attn.bias", lambda row: 32 <= row < 64),
        ("gpt-neox", "gpt_neox.layers.1.attention.query_key_value.bias", lambda row: 12 <= row % 24 < 16),
    ],
)
def test_a_large_key_bias_that_softmax_cancels_costs_no_precision(tmp_path, fixture, bias, is_idle, device):
    model = copy_of(fixture, tmp_path)
    tensors = read_tensors(fixture)
    tensors[bias] = [value + 5000 * is_idle(row) for row, value in enumerate(tensors[bias])]
    write_tensors(model, tensors)
    options = {"device": device, "dtype": "fp16", "ranks": 2}
    assert mean_error(fixture, model=model, **options) < 2 * mean_error(fixture, **options)
