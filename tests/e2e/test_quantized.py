"""Checkpoints that AWQ, GPTQ, compressed-tensors and FP8's own packages wrote."""

import json
import math
import re
import shutil
import struct

import pytest
from checkpoint_files import (
    assert_matches,
    convert,
    convert_arguments,
    copy_of,
    edit_header,
    edit_json,
    edit_tensors,
    mean_error,
    refusal,
    requests_for,
    split_safetensors,
    swap_halves,
)
from harness import CUDA, FIXTURES, error_of, generate, run

NAMES = sorted(folder.name for folder in (FIXTURES / "quantized").iterdir())
# For integer weights the CPU rounds each input by up to 2^-8 of its chunk's largest: about as bf16 does.
ROUNDED_INPUTS = 2**-4


def quantized(name):
    return f"quantized/{name}"


def with_scheme(tmp_path, name, change):
    model = copy_of(quantized(name), tmp_path)
    scheme = json.loads((model / "config.json").read_text())["quantization_config"]
    if callable(change):
        change(scheme)
    else:
        scheme |= change
    edit_json(model / "config.json", quantization_config=scheme)
    return model


def weights_of(scheme):
    return scheme["config_groups"]["group_0"]["weights"]


# In fp32 the GEMV rounds no input, so any change to a weight's value would show.
@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_gives_transformers_tokens_and_scores(name, device):
    assert_matches(quantized(name), "--deterministic", device=device)


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize(
    ("name", "ranks"),
    [("gptq-desc-act", 4), ("gptq-gptj", 2), ("awq-neox", 2), ("ct-w4-asym", 2), ("fp8-block", 2)],
)
def test_several_gpus_do_so_too(name, ranks, device):
    assert_matches(quantized(name), device=device, ranks=ranks)


# The tolerances are those of unquantized models, and of --quantize fp8 where inputs are rounded to FP8.
@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("awq-neox", "fp16", 2**-7),
        ("gptq-gptj", "fp16", 2**-7),
        ("ct-w4", "bf16", 2**-4),
        ("fp8-block", "bf16", 2**-4),
        ("ct-fp8", "bf16", 2**-2),
    ],
)
def test_16_bit_activations_on_a_gpu_stay_close(name, dtype, tolerance, device):
    assert mean_error(quantized(name), dtype=dtype, device=device) < tolerance


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("name", NAMES)
def test_the_cpu_matches_transformers(name, ranks):
    if "fp8" in name:
        assert_matches(quantized(name), ranks=ranks)
    else:
        assert mean_error(quantized(name), ranks=ranks) < ROUNDED_INPUTS


@pytest.mark.parametrize("name", ["gptq-desc-act", "ct-mixed"])
def test_stages_and_batches_change_no_bit(name):
    requests = requests_for(quantized(name))
    whole = generate(quantized(name), requests)
    assert generate(quantized(name), requests, "--pp", 2, ranks=2) == whole
    assert generate(quantized(name), requests, "--max-batch", 1, "--step-tokens", 3) == whole


def one_more(data):
    return bytes(min((byte >> 4) + 1, 15) << 4 | min((byte & 15) + 1, 15) for byte in data)


@pytest.mark.parametrize(
    ("name", "pattern", "change"),
    [
        ("awq", "qweight", swap_halves),
        ("awq", "qzeros", swap_halves),
        ("awq", "qzeros", one_more),
        ("gptq", "qweight", swap_halves),
        ("gptq", "qzeros", one_more),
        ("gptq-v2", "qzeros", one_more),
        ("gptq-desc-act", "g_idx", lambda data: data[4:] + data[:4]),
        ("ct-w4", "weight_packed", swap_halves),
        ("ct-w4-asym", "weight_zero_point", one_more),
    ],
)
def test_a_swapped_order_or_a_zero_point_off_by_one_would_fail(tmp_path, name, pattern, change):
    model = copy_of(quantized(name), tmp_path)
    edit_tensors(model, pattern, change)
    assert mean_error(quantized(name), model=model) > 2 * ROUNDED_INPUTS


def bytes_of_levels(*paths):
    """Of all that is no float of 16 or 32 bits, less the zero points, which shards keep in whole bytes."""
    entries = [entry for path in paths for entry in split_safetensors(path)[0].items()]
    kept = [e for name, e in entries if e["dtype"] not in ("F32", "F16", "BF16") and "zero" not in name]
    return sum(e["data_offsets"][1] - e["data_offsets"][0] for e in kept)


@pytest.mark.parametrize("name", NAMES)
def test_shards_give_the_same_bits_and_stay_quantized(tmp_path, name):
    shards = convert(quantized(name), tmp_path, 2)
    requests = requests_for(quantized(name))
    assert generate(shards, requests) == generate(quantized(name), requests)
    source = FIXTURES / quantized(name) / "model.safetensors"
    assert bytes_of_levels(*shards.glob("*.safetensors")) == pytest.approx(bytes_of_levels(source), rel=0.1)


def test_quantize_keeps_what_has_as_few_bits_and_rounds_the_rest():
    requests = requests_for(quantized("gptq-int8"))  # Its head is quantized, and its embedding is not.
    as_stored = generate(quantized("gptq-int8"), requests)
    assert generate(quantized("gptq-int8"), requests, "--quantize", "int4") != as_stored
    for name in ("gptq-int8", "awq"):
        assert mean_error(quantized(name), "--quantize", "int8") < ROUNDED_INPUTS
    assert mean_error(quantized("awq"), "--quantize", "int4") < ROUNDED_INPUTS


def test_the_format_is_logged_and_a_config_alone_plans_its_size(tmp_path):
    def planned(model):
        report = run("lockstep", "doctor", "--device", "cpu", "--model", model).stdout
        return re.search(r"weights ([\d.]+ \w+)", report)[1]

    model = FIXTURES / quantized("awq-g32")
    shutil.copy(model / "config.json", tmp_path)
    assert planned(tmp_path) == planned(model)
    done = run(
        "lockstep", "generate", "--model", model, "--device", "cpu", "--input", "-", stdin='{"prompt": [1]}'
    )
    assert "stored as fp16; run as fp16, quantization awq" in done.stderr


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("awq", {"version": "GEMM", "quant_method": "AWQ"}),
        ("gptq", {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}),
        ("gptq-v2", {"quant_method": "auto-round", "packing_format": "auto_round:gptqmodel"}),
        ("awq", {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}),
        ("gptq-int8", {"bits": 4, "group_size": 128, "dynamic": {".*": {"bits": 8, "group_size": -1}}}),
        ("gptq", {"quant_method": "auto-round", "packing_format": "auto_round:gptq"}),
        ("ct-fp8-block", lambda scheme: weights_of(scheme).update(block_structure="128x128")),
        ("ct-fp8", {"quant_method": "fbgemm_fp8"}),
        ("ct-w4", lambda scheme: weights_of(scheme).pop("strategy")),
    ],
)
def test_other_spellings_of_a_config_give_the_same(tmp_path, name, change):
    requests = requests_for(quantized(name))
    assert generate(with_scheme(tmp_path, name, change), requests) == generate(quantized(name), requests)


def test_settings_may_be_in_the_quantizers_own_file(tmp_path):
    model = copy_of(quantized("gptq"), tmp_path)
    edit_json(model / "config.json", quantization_config=None)
    assert "has no quantization_config to say how" in refusal(model)
    (model / "quantize_config.json").write_text('{"bits": 4, "group_size": 128, "desc_act": false}')
    (model / "model.safetensors").rename(model / "gptq_model-4bit-128g.safetensors")
    assert mean_error(quantized("gptq"), model=model) < ROUNDED_INPUTS


def test_settings_that_quantize_nothing_are_no_obstacle(tmp_path):
    model = copy_of("llama-head48", tmp_path)
    (model / "quantize_config.json").write_text('{"bits": 3}')
    edit_json(model / "config.json", compression_config={"sparsity_config": {"format": "dense"}})
    assert_matches("adapters/llama", "--lora", FIXTURES / "adapters/llama", model=model)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, 'quant_method is "bitsandbytes"'),
        ("gptq", {"quant_method": None, "load_in_8bit": True}, "bitsandbytes"),
        ("gptq", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"bits": 2}, "bits is 2"),
        ("gptq", {"group_size": 16}, "group_size is 16"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"bits": 8}, "bits is 8"),
        ("ct-w4", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("ct-w4", {"format": "dense"}, 'format is "dense"'),
        ("ct-w4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-w4", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ("ct-w4", lambda scheme: weights_of(scheme).update(num_bits=3), "num_bits is 3"),
        ("fp8-block", {"fmt": "e5m2"}, "e5m2"),
    ],
)
def test_other_formats_are_refused_by_name_with_what_to_do(tmp_path, name, change, named):
    message = refusal(with_scheme(tmp_path, name, change))
    assert named in message and "or its unquantized one with --quantize" in message


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for model in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        assert "is in GGUF, which Lockstep does not read" in refusal(model)


def test_a_format_is_no_value_of_quantize():
    error = error_of("lockstep", "generate", "--model", FIXTURES / quantized("awq"), "-q", "awq", status=2)
    assert "needs no such option" in error


def test_the_cpu_rounds_no_weights_to_fp8():
    assert "fp8 needs a GPU" in refusal(FIXTURES / "llama3", "--quantize", "fp8")


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "pattern", "start", "reason"),
    [
        ("awq", f"{UP}.scales", struct.pack("<e", math.inf), "a scale that is not finite"),
        ("ct-fp8", f"{UP}.weight$", b"\x7f", "a value that is not finite"),
        ("gptq-desc-act", f"{UP}.g_idx", struct.pack("<i", 4), "names group 4; expected 0 to 3"),
        ("gptq-desc-act", f"{UP}.g_idx", struct.pack("<i", -1), "names group -1"),
        ("ct-w4", f"{UP}.weight_shape", struct.pack("<q", 7), "the tensors beside it call for [7, 16]"),
        ("gptq-zero-bias", f"{UP}.bias", struct.pack("<e", 1), "has no place"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, name, pattern, start, reason):
    model = copy_of(quantized(name), tmp_path)
    edit_tensors(model, pattern, lambda data: start + data[len(start) :])
    for message in (refusal(model), error_of(*convert_arguments(model, tmp_path / "shards", 1))):
        assert message.startswith(UP) and reason in message


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("awq", lambda h: h.update(other=h.pop(f"{UP}.qzeros")), f"there is no {UP}.qzeros"),
        ("awq", lambda h: h[f"{UP}.qweight"]["shape"].reverse(), "the tensors beside it call for"),
        ("awq", lambda h: h[f"{UP}.qweight"].update(dtype="F32"), "expected a contiguous tensor of I32"),
        ("gptq-asym", lambda h: h[f"{UP}.qzeros"].update(shape=[8, 16]), "makes 2 bits"),
        ("ct-fp8", lambda h: h[f"{UP}.weight_scale"].update(shape=[128, 2]), "no group or block size"),
        ("ct-fp8", lambda h: h[f"{UP}.weight"].update(dtype="U8"), "has type U8"),
    ],
)
def test_tensors_that_do_not_fit_each_other_are_named(tmp_path, name, change, reason):
    model = copy_of(quantized(name), tmp_path)
    edit_header(model, change)
    assert reason in refusal(model)
