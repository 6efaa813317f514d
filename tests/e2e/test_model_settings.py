"""A model's settings mean what they do to transformers, wherever its files state them."""

import json
import random

import pytest
from checkpoint_files import (
    assert_matches,
    copy_of,
    edit_json,
    join_safetensors,
    read_tensors,
    refusal,
    split_safetensors,
    write_tensors,
)
from harness import FIXTURES, generate, run
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

SEEDS = range(12)
SCORE = [{"prompt": list(range(1, 70)), "max_tokens": 0, "prompt_logprobs": 0}]


def scatter_rotary_settings(rng, model):
    """States each setting in random places, some with a value that must lose to another place's."""
    config = json.loads((model / "config.json").read_text())
    neox = config["model_type"] == "gpt_neox"
    del config["rope_parameters"]
    for key in ("rope_parameters", "rope_scaling"):
        kind = rng.choice(["absent", None, "empty", "default", "linear", "llama3", "yarn"])
        if kind == "absent":
            continue
        config[key] = kind and {}
        if kind not in (None, "empty"):
            config[key][rng.choice(["type", "rope_type"])] = kind
            if rng.random() < 0.6:
                config[key]["rope_theta"] = rng.choice([50, 700.0])
            if neox and rng.random() < 0.5:
                config[key]["partial_rotary_factor"] = 0.75
        if kind in ("linear", "llama3", "yarn"):
            config[key]["factor"] = rng.choice([2, 8.0])
        if kind == "llama3":
            config[key].update(low_freq_factor=1.0, high_freq_factor=4.0)
            config[key]["original_max_position_embeddings"] = rng.choice([32, 64.0])
    for key, value in {"rotary_emb_base": 90, "rotary_pct": 0.5}.items() if neox else [("rope_theta", 90)]:
        if rng.random() < 0.5:
            config[key] = value
    (model / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fixture", ["llama3", "gpt-neox"])
def test_rotary_settings_in_any_place_are_auto_configs(tmp_path, fixture, seed):
    """The fixtures show that the form in which transformers saves these settings gives its results."""
    scattered, saved = copy_of(fixture, tmp_path / "scattered"), copy_of(fixture, tmp_path / "saved")
    scatter_rotary_settings(random.Random(seed), scattered)
    edit_json(saved / "config.json", rope_parameters=AutoConfig.from_pretrained(scattered).rope_parameters)
    assert generate(scattered, SCORE) == generate(saved, SCORE)


def as_set(tokens):
    return {tokens} - {None} if not isinstance(tokens, list) else set(tokens)


@pytest.mark.parametrize("seed", SEEDS)
def test_end_tokens_in_any_file_end_the_output(tmp_path, seed):
    rng = random.Random(seed)
    model = copy_of("gptj", tmp_path)
    spelling = AutoTokenizer.from_pretrained(model).convert_ids_to_tokens
    edit_json(model / "config.json", eos_token_id=rng.choice([None, 1, [1, 2]]))
    edit_json(model / "generation_config.json", eos_token_id=rng.choice([None, 3, [2, 3]]))
    if rng.random() < 0.3:
        (model / "generation_config.json").unlink()
    for name, token in (("tokenizer_config.json", 4), ("special_tokens_map.json", 5)):
        if rng.random() < 0.5:
            (model / name).write_text(json.dumps({"eos_token": spelling(token)}))

    has_file = (model / "generation_config.json").exists()
    wanted = as_set(GenerationConfig.from_pretrained(model).eos_token_id) if has_file else set()
    wanted = wanted or as_set(AutoConfig.from_pretrained(model).eos_token_id)
    wanted |= as_set(AutoTokenizer.from_pretrained(model).eos_token_id)
    run("lockstep", "convert", "--ckpt-dir", model, "--output-dir", tmp_path / "shards")
    forced = [{"prompt": [9], "logit_bias": {token: 100}, "max_tokens": 2} for token in range(7)]
    for folder in (model, tmp_path / "shards"):
        reasons = [result["choices"][0]["finish_reason"] for result in generate(folder, forced)]
        assert {token for token, reason in enumerate(reasons) if reason == "stop"} == wanted


def test_a_tokenizer_that_states_no_class_has_its_familys(tmp_path):
    model = copy_of("gptj", tmp_path)
    (model / "tokenizer_config.json").write_text('{"add_bos_token": true, "add_eos_token": true}')
    wanted = AutoTokenizer.from_pretrained(model).encode("the rank")
    run("lockstep", "convert", "--ckpt-dir", model, "--output-dir", tmp_path / "shards")
    for folder in (model, tmp_path / "shards"):
        assert generate(folder, [{"prompt": "the rank"}]) == generate(folder, [{"prompt": wanted}])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stored_head_that_differs_anywhere_is_used(tmp_path, seed):
    rng = random.Random(seed)
    tensors = read_tensors("gpt2")
    head = [row[:] for row in tensors["transformer.wte.weight"]]
    head[rng.randrange(101) if seed else 100][rng.randrange(32)] += 1
    tied, untied = copy_of("gpt2", tmp_path / "tied"), copy_of("gpt2", tmp_path / "untied")
    edit_json(untied / "config.json", tie_word_embeddings=False)
    for model in (tied, untied):
        write_tensors(model, {**tensors, "lm_head.weight": head})
    assert generate(tied, SCORE) == generate(untied, SCORE) != generate("gpt2", SCORE)


@pytest.mark.parametrize(
    ("fixture", "old", "new"),
    [
        ("gpt2", "transformer.wte.weight", "lm_head.weight"),
        ("llama3", "model.embed_tokens.weight", "lm_head.weight"),
        ("mamba2", "backbone.embeddings.weight", "lm_head.weight"),
        ("gpt-neox", "embed_out.weight", "lm_head.weight"),
    ],
)
def test_a_head_or_a_tied_embedding_may_be_named_lm_head(tmp_path, fixture, old, new):
    model = copy_of(fixture, tmp_path)
    tensors = read_tensors(fixture)
    tensors[new] = tensors.pop(old)
    write_tensors(model, tensors)
    assert_matches(fixture, model=model)


@pytest.mark.parametrize("stale", [0, 1])
def test_the_index_says_which_copy_of_a_tensor_counts(tmp_path, stale):
    model = copy_of("llama-head48", tmp_path)
    files = sorted(model.glob("*.safetensors"))
    name, entry = next(iter(split_safetensors(files[1 - stale])[0].items()))
    header, data = split_safetensors(files[stale])
    zeros = bytes(entry["data_offsets"][1] - entry["data_offsets"][0])
    header[name] = {**entry, "data_offsets": [len(data), len(data) + len(zeros)]}
    join_safetensors(files[stale], header, data + zeros)
    assert_matches("llama-head48", model=model)


@pytest.mark.parametrize("content", ["", "\n", "{}"])
def test_an_empty_generation_config_says_nothing(tmp_path, content):
    model = copy_of("gpt2", tmp_path)
    (model / "generation_config.json").write_text(content)
    (result,) = generate(model, [{"prompt": [9], "logit_bias": {0: 100}}])
    assert result["choices"][0]["token_ids"] == [0]


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {}},
        {"sliding_window": None},
        {"sliding_window": 128},
        {"sliding_window": 8, "use_sliding_window": False},
        {"sliding_window": 8, "layer_types": ["full_attention"] * 2},
        {"num_hidden_layers": 2.0},
    ],
    ids=str,
)
def test_a_setting_that_changes_nothing_is_accepted(tmp_path, changes):
    model = copy_of("llama3", tmp_path)
    edit_json(model / "config.json", **changes)
    assert_matches("llama3", model=model)


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": 8},
        {"attention_chunk_size": 8},
        {"is_causal": False},
        {"pruned_heads": {"0": [1]}},
        {"per_layer_config": {"0": {"head_dim": 4}}},
        {"transformers_weights": "other.safetensors"},
        {"num_hidden_layers": 2.5},
    ],
    ids=str,
)
def test_one_that_is_not_implemented_is_refused_by_name(tmp_path, changes):
    model = copy_of("llama3", tmp_path)
    edit_json(model / "config.json", **changes)
    assert f"{next(iter(changes))} is " in refusal(model)


@pytest.mark.parametrize(
    ("fixture", "stored", "run_as"),
    [("gptj", "fp32", "fp16"), ("gpt2", "fp16", "fp16"), ("llama3", "bf16", "bf16")],
)
def test_the_default_types_are_logged_and_naming_them_changes_nothing(fixture, stored, run_as):
    arguments = ["generate", "--model", FIXTURES / fixture, "--device", "cpu", "--input", "-"]
    default, named = (
        run("lockstep", *arguments, *flags, stdin=json.dumps(SCORE[0])) for flags in ([], ["--dtype", run_as])
    )
    types = f"stored as {stored}; run as {run_as}, quantization none, cache {run_as}"
    logged = f"weights: {FIXTURES / fixture}, {types}\n"
    assert logged in default.stderr and logged in named.stderr
    assert default.stdout == named.stdout


def test_gemma_runs_in_bf16_however_it_is_stored(tmp_path):
    model = copy_of("gemma2", tmp_path)
    write_tensors(model, read_tensors("gemma2"))
    done = run(
        "lockstep",
        "generate",
        "--model",
        model,
        "--device",
        "cpu",
        "--input",
        "-",
        stdin=json.dumps(SCORE[0]),
    )
    assert "stored as fp32; run as bf16, quantization none, cache bf16" in done.stderr
