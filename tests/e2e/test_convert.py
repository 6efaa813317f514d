"""`lockstep convert` and the shards that it writes."""

import fcntl
import json
import math
import os
import resource
import shutil
import signal
import subprocess
import time

import pytest
from checkpoint_files import (
    assert_matches,
    convert,
    convert_arguments,
    copy_of,
    edit_json,
    join_safetensors,
    mean_error,
    read_tensors,
    refusal,
    requests_for,
    split_safetensors,
    write_mesh_jax,
    write_tensors,
)
from harness import FIXTURES, command, environment, error_of, generate


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("source", "fixture", "written_for", "ranks"),
    [
        ("gptj-ft", "gptj", 4, 2),
        ("mamba-original", "mamba", 2, 2),
        ("gpt2", "gpt2", 1, 4),
        ("llama3-bin", "llama3", 4, 3),
        ("mamba2-grouped", "mamba2-grouped", 4, 1),
    ],
)
def test_shards_run_on_any_rank_count(tmp_path, source, fixture, written_for, ranks):
    convert(source, tmp_path, written_for)
    assert_matches(fixture, model=tmp_path, ranks=ranks)


def test_mesh_transformer_jax_converts(tmp_path):
    assert_matches("gptj-deep", model=convert(write_mesh_jax(tmp_path / "step_1"), tmp_path / "out"), ranks=2)


def test_version_1_sample_still_loads():
    assert_matches("falcon-mamba", model="shards-v1")


@pytest.mark.parametrize("ranks", [1, 2])
def test_version_1_int4_keeps_its_weights_when_converted_again(tmp_path, ranks):
    convert("shards-v1-int4", tmp_path, ranks, "--quantize", "int4")
    requests = requests_for("gpt-neox")
    assert generate(tmp_path, requests) == generate("shards-v1-int4", requests)


@pytest.mark.parametrize("fixture", ["quantized/awq-neox", "quantized/gptq-gptj", "gpt-oss-mxfp4"])
def test_version_2_samples_still_load(fixture):
    requests = requests_for(fixture)
    assert generate(f"shards-v2/{fixture.removeprefix('quantized/')}", requests) == generate(
        fixture, requests
    )


def test_newer_version_is_refused(tmp_path):
    model = copy_of("shards-v1", tmp_path)
    edit_json(model / "lockstep.json", version=3)
    assert "version is 3" in refusal(model)


def test_shard_from_another_conversion_is_refused(tmp_path):
    target = convert("gpt2", tmp_path / "a")
    (convert("gpt2", tmp_path / "b", 2, "--dtype", "bf16") / "rank-1.safetensors").replace(
        target / "rank-1.safetensors"
    )
    assert "rank-1.safetensors is damaged or from another conversion" in refusal(target)


def test_each_value_is_stored_once_in_the_dtype_asked_for(tmp_path):
    target = convert("gptj", tmp_path, 2, "--dtype", "bf16")
    entries = [
        entry for path in target.glob("*.safetensors") for entry in split_safetensors(path)[0].values()
    ]
    assert (
        sum(e["shape"][0] * e["shape"][1] for e in entries)
        == len(split_safetensors(FIXTURES / "gptj/model.safetensors")[1]) // 4
    )
    assert {entry["dtype"] for entry in entries if entry["shape"][1] > 1} == {"BF16"}
    assert (target / "tokenizer.json").read_bytes() == (FIXTURES / "gptj/tokenizer.json").read_bytes()


def test_tokenizer_can_come_from_elsewhere(tmp_path):
    assert (convert("gptj-bin", tmp_path, 1, "--tokenizer", FIXTURES / "gptj") / "tokenizer.json").exists()


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("fixture", ["gptj", "llama-head48", "mamba"])
def test_quantized_shards_equal_quantizing_on_load(tmp_path, fixture, quantization):
    shards = convert(fixture, tmp_path, 2, "--quantize", quantization)
    requests = requests_for(fixture)
    assert generate(shards, requests) == generate(fixture, requests, "--quantize", quantization)


def test_quantized_shards_are_cut_within_groups_for_another_rank_count(tmp_path):
    shards = convert("llama3", tmp_path, 3, "--quantize", "int8")
    assert mean_error("llama3", model=shards, ranks=2) < 2**-4  # As for bf16, which has as many bits.


def test_target_that_is_not_empty_needs_overwrite(tmp_path):
    target = convert("gptj", tmp_path)
    (target / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    assert "--overwrite" in error_of(*convert_arguments("gpt2", tmp_path))
    assert contents(tmp_path) == before

    convert("gpt2", tmp_path, 2, "--overwrite")
    assert_matches("gpt2", model=target)
    assert (target / "notes.txt").read_text() == "mine"
    assert not (target / "tokenizer.json").exists()  # It belonged to the other model.


def test_overwrite_never_destroys_the_source(tmp_path):
    source = copy_of("gptj-ft", tmp_path)
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    assert "being converted" in error_of(*convert_arguments(source, tmp_path / "link"), "--overwrite")
    assert contents(source) == before


def test_failed_conversion_keeps_the_earlier_one(tmp_path):
    source = copy_of("gpt2", tmp_path)
    convert(source, tmp_path / "out")
    before = contents(tmp_path / "out")
    tensors = read_tensors("gpt2")
    tensors["transformer.h.1.mlp.c_proj.weight"][-1][-1] = -1e5
    write_tensors(source, tensors)
    message = error_of(*convert_arguments(source, tmp_path / "out"), "--overwrite", "--dtype", "fp16")
    assert "transformer.h.1.mlp.c_proj.weight" in message
    assert contents(tmp_path / "out") == before


def zero_model(folder, layers, width, vocab):
    """A GPT-J whose weights are a hole in their file, so that a large one costs nothing to make."""
    folder.mkdir()
    config = {"model_type": "gptj", "n_layer": layers, "n_embd": width, "n_inner": width, "vocab_size": vocab}
    (folder / "config.json").write_text(json.dumps({**config, "rotary_dim": 2}))
    header, size = {}, 0
    for name, entry in split_safetensors(FIXTURES / "gptj/model.safetensors")[0].items():
        shape = [vocab if length == 301 else width for length in entry["shape"]]
        for copy in {name.replace(".0.", f".{i}.") for i in range(layers) if ".1." not in name}:
            header[copy] = {
                "dtype": "F32",
                "shape": shape,
                "data_offsets": [size, size + 4 * math.prod(shape)],
            }
            size += 4 * math.prod(shape)
    path = folder / "model.safetensors"
    join_safetensors(path, header, b"")
    os.truncate(path, path.stat().st_size + size)
    return folder


def start(*words, **options):
    return subprocess.Popen(command(*words), env=environment(), stderr=subprocess.DEVNULL, **options)


def test_killed_conversion_leaves_nothing_that_looks_finished(tmp_path):
    output = tmp_path / "out"
    with start(*convert_arguments(zero_model(tmp_path / "large", 2, 128, 10**6), output)) as process:
        while process.poll() is None and not (output / "2-gpu.partial/rank-0.safetensors").exists():
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "did not finish" in refusal(output)
    assert_matches("gptj", model=convert("gptj", output))
    assert [path.name for path in output.iterdir()] == ["2-gpu"]


def test_failed_write_leaves_nothing(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert start(*convert_arguments("gptj", tmp_path), preexec_fn=limit_file_size).wait() == 1
    assert not list(tmp_path.iterdir())


def test_disk_space_is_checked_first(tmp_path):
    if shutil.disk_usage(tmp_path).free > 2**41:
        pytest.skip("this disk has room for any model")
    source = zero_model(tmp_path / "huge", 1, 2**14, 2**24)
    message = error_of(*convert_arguments(source, tmp_path / "out"))
    shutil.rmtree(source)
    assert "the shards need 2205." in message


def test_memory_does_not_grow_with_layers_or_ranks(tmp_path):
    def peak_bytes(layers, ranks):
        source = zero_model(tmp_path / str(layers), layers, 320, 100)
        _, status, usage = os.wait4(start(*convert_arguments(source, source, ranks)).pid, 0)
        assert status == 0
        shutil.rmtree(source)
        return usage.ru_maxrss * 1024

    assert peak_bytes(64, 4) - peak_bytes(4, 1) < 20e6  # The larger model has 157 MB.


def test_two_conversions_cannot_share_a_target(tmp_path):
    (tmp_path / "2-gpu.partial").mkdir()
    held = os.open(tmp_path / "2-gpu.partial", os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    assert "another conversion" in error_of(*convert_arguments("gpt2", tmp_path))
    os.close(held)


def test_impossible_requests_write_nothing(tmp_path):
    assert "Rank counts that work: 1, 2, 3, 4" in error_of(*convert_arguments("gptj", tmp_path / "out", 5))
    assert "fp8" in error_of(*convert_arguments("gptj", tmp_path / "out"), "--quantize", "fp8", status=2)
    assert not (tmp_path / "out").exists()


def test_int4_keeps_8_bits_for_values_and_at_a_deep_models_ends(tmp_path):
    shards = convert("gptj-deep", tmp_path, 1, "--quantize", "int4")
    tensors = json.loads((shards / "lockstep.json").read_text())["content"]["tensors"]
    wanted = {f"{layer}.attn.v_proj" for layer in range(12)}
    wanted |= {
        f"{layer}.{part}" for layer in (0, 11) for part in ("mlp.fc_in", "mlp.fc_out", "attn.out_proj")
    }
    found = {name for name, entry in tensors.items() if entry["quantization"] == "int8" and ".h." in name}
    assert found == {f"transformer.h.{name}.weight" for name in wanted}
