"""Checkpoints and tokenizers that do not belong together."""

import json
import math
import shutil

import pytest
from checkpoint_files import (
    assert_matches,
    copy_of,
    edit_json,
    read_tensors,
    refusal,
    write_faster_transformer,
    write_tensors,
)
from harness import FIXTURES, error_of, generate, run

TOKENIZERS = FIXTURES / "tokenizers"


def converting(source, output, ranks, *flags):
    return [
        "lockstep",
        "convert",
        "--ckpt-dir",
        source,
        "--output-dir",
        output,
        "--n-inference-gpus",
        ranks,
        *flags,
    ]


def with_one_weight(fixture, folder, name, change):
    model = copy_of(fixture, folder)
    tensors = read_tensors(fixture)
    tensors[name][-1][-1] = change(tensors[name][-1][-1])
    write_tensors(model, tensors)
    return model


def fine_tuned(folder):
    return with_one_weight("gptj", folder, "transformer.h.1.mlp.fc_out.weight", lambda value: value + 1e-3)


def with_another_tokenizer(folder):
    model = copy_of("gptj", folder)
    (model / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    return model


@pytest.mark.parametrize(
    ("source", "flags", "both", "reason"),
    [
        (lambda _: FIXTURES / "gpt2", [], [], "their configs differ"),
        (fine_tuned, [], [], "their weights differ, first in transformer.h.1.mlp.fc_out.weight"),
        (fine_tuned, [], ["--quantize", "int4"], "quantized from different files"),
        (lambda _: FIXTURES / "gptj", ["--quantize", "int4"], [], "their quantizations are"),
        (lambda _: FIXTURES / "gptj", ["--dtype", "bf16"], [], "their types are"),
        (with_another_tokenizer, [], [], "their tokenizers differ"),
    ],
    ids=["model", "weight", "quantized-weight", "quantization", "dtype", "tokenizer"],
)
def test_siblings_that_differ_are_refused_by_convert_and_on_loading(tmp_path, source, flags, both, reason):
    shards, other = tmp_path / "shards", source(tmp_path)
    run(*converting(FIXTURES / "gptj", shards, 1, *both))
    assert reason in error_of(*converting(other, shards, 2, *flags, *both, "--overwrite"))
    assert [path.name for path in shards.iterdir()] == ["1-gpu"]

    run(*converting(other, tmp_path / "elsewhere", 2, *flags, *both))
    shutil.move(tmp_path / "elsewhere" / "2-gpu", shards)
    for ranks in (1, 2):
        assert reason in refusal(shards, ranks=ranks)
    assert "is ambiguous" in error_of(*converting(shards, tmp_path / "again", 1))
    assert "choices" in generate(shards / "2-gpu", [{"prompt": [1]}])[0]


@pytest.mark.parametrize("flags", [[], ["--dtype", "bf16"], ["--quantize", "int4"]], ids=str)
def test_siblings_of_one_model_load_however_they_were_made(tmp_path, flags):
    run(*converting(FIXTURES / "llama-head48", tmp_path, 1, *flags))
    run(*converting(FIXTURES / "llama-head48", tmp_path, 2, *flags))
    run(*converting(tmp_path, tmp_path, 4))
    request = [{"prompt": [1, 2], "logprobs": 0}]
    assert generate(tmp_path, request, ranks=2) == generate(tmp_path / "2-gpu", request, ranks=2)


def test_shards_that_record_no_source_are_compared_by_weights(tmp_path):
    shards = shutil.copytree(FIXTURES / "shards-v1", tmp_path / "shards" / "2-gpu").parent
    run(*converting(FIXTURES / "falcon-mamba", shards, 4))
    assert "choices" in generate(shards, [{"prompt": [1]}])[0]
    tensor = "backbone.layers.1.mixer.out_proj.weight"
    other = with_one_weight("falcon-mamba", tmp_path, tensor, lambda value: value + 4)
    assert f"first in {tensor}" in error_of(*converting(other, shards, 4, "--overwrite", "--dtype", "bf16"))


def test_quantized_shards_that_record_no_source_are_compared_by_weights(tmp_path):
    int4, shards = ["--quantize", "int4", "--dtype", "fp16"], tmp_path / "shards"
    run(*converting(FIXTURES / "gpt-neox", tmp_path / "first", 1, *int4))
    run(*converting(tmp_path / "first", shards, 1))
    run(*converting(FIXTURES / "gpt-neox", shards, 4, *int4))
    assert "choices" in generate(shards, [{"prompt": [1]}])[0]
    tensor = "gpt_neox.layers.1.mlp.dense_4h_to_h.weight"
    other = with_one_weight("gpt-neox", tmp_path, tensor, lambda value: value + 4)
    assert f"first in {tensor}" in error_of(*converting(other, shards, 4, *int4, "--overwrite"))


def test_todays_int4_is_no_sibling_of_version_1s(tmp_path):
    shards = shutil.copytree(FIXTURES / "shards-v1-int4", tmp_path / "1-gpu").parent
    assert "earlier release" in error_of(*converting(FIXTURES / "gpt-neox", shards, 4, "--quantize", "int4"))
    run(*converting(shards, shards, 2))
    assert "choices" in generate(shards, [{"prompt": [1]}])[0]


def test_faster_transformers_siblings_are_compared_too(tmp_path):
    write_faster_transformer("gpt2", tmp_path, 1, "F32")
    bias = write_faster_transformer("gpt2", tmp_path, 2, "F32") / "model.final_layernorm.bias.bin"
    assert_matches("gpt2", model=tmp_path)
    bias.write_bytes(bytes(bias.stat().st_size))
    assert "first in transformer.ln_f.bias" in refusal(tmp_path)


def test_shards_within_their_source_must_equal_it(tmp_path):
    model = copy_of("gptj", tmp_path)
    run(*converting(model, model, 2))
    assert_matches("gptj", model=model)
    assert (
        f"--model {model}/2-gpu"
        in run(*converting(model, model, 2, "--quantize", "int4", "--overwrite")).stderr
    )
    assert f"{model} is ambiguous" in refusal(model)
    log = run("lockstep", "generate", "--model", model / "2-gpu", "--device", "cpu", "--prompt", "a").stderr
    assert f"weights: {model}/2-gpu, stored as fp32; run as fp16, quantization int4" in log


def with_two_tokens_swapped(folder):
    content = json.loads((FIXTURES / "gptj" / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("model", "tokenizer", "reason"),
    [
        ("gptj", with_two_tokens_swapped, """is "b"; the model's own tokenizer has "a\""""),
        ("gptj", lambda _: TOKENIZERS / "gpt2", "tokens; expected about 30"),
        ("gpt2", lambda _: FIXTURES / "gptj", "tokens; expected about 101"),
    ],
)
def test_a_tokenizer_of_another_model_is_refused(tmp_path, model, tokenizer, reason):
    flags = ["--tokenizer", tokenizer(tmp_path)]
    assert reason in refusal(FIXTURES / model, *flags)
    assert reason in error_of(*converting(FIXTURES / model, tmp_path / "shards", 1, *flags))


def test_a_tokenizer_far_smaller_than_the_vocabulary_is_refused():
    error = error_of(
        "lockstep", "generate", "--preset", "mamba-130m", "--tokenizer", FIXTURES / "gptj", "--prompt", "a"
    )
    assert "does not fit this model" in error


def test_a_tokenizer_that_lacks_the_models_end_token_is_refused(tmp_path):
    model = copy_of("gptj", tmp_path)
    edit_json(model / "generation_config.json", eos_token_id=300)
    content = json.loads((model / "tokenizer.json").read_text())
    del content["model"]["vocab"]["".join(content["model"]["merges"].pop())]
    (model / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    assert "it has 300 tokens; the model's end token is 300" in refusal(model, "--tokenizer", tmp_path)


def test_a_tokenizer_may_stand_in_for_one_that_cannot_be_read(tmp_path):
    model = copy_of("gptj", tmp_path)
    edit_json(model / "tokenizer.json", model={"type": "Unigram"})
    assert generate(model, [{"prompt": "a"}], "--tokenizer", FIXTURES / "gptj") == generate(
        "gptj", [{"prompt": "a"}]
    )


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("part", ["self_attn.v_proj", "mlp.up_proj"])
def test_a_weight_that_is_not_finite_is_named_though_its_matrix_is_fused(tmp_path, part, value):
    name = f"model.layers.1.{part}.weight"
    model = with_one_weight("llama3", tmp_path, name, lambda _: value)
    assert refusal(model, "--quantize", "int8").startswith(f"{name} in ")
    for flags in ([], ["--dtype", "fp16"], ["--dtype", "bf16"], ["--quantize", "int4"]):
        error = error_of(*converting(model, tmp_path / "shards", 1, *flags))
        assert error.startswith(f"{name} in ") and "not finite" in error
