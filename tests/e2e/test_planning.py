"""`lockstep doctor` for GPUs that are not here."""

import json
import re
import shutil

import pytest
from harness import FIXTURES, error_of, jsonl, run

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def plan(tmp_path):
    def plan(config, requests, *flags, gpus=8, memory="80GiB"):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "in.jsonl").write_text(jsonl(requests))
        cluster = ["--gpus", gpus, "--gpu-memory", memory]
        return run(
            "lockstep", "doctor", "--model", tmp_path, *cluster, "--input", tmp_path / "in.jsonl", *flags
        ).stdout

    return plan


def distinct(count, length, **fields):
    return [{"prompt": [i + 1] * length, **fields} for i in range(count)]


def hours(report):
    return float(re.search(r"Estimate: ([\d.]+) hours", report)[1])


def recommended(report):
    [layout] = re.findall(r"Recommended: .* --tp (\d+) --pp (\d+) --dp (\d+)", report)
    return tuple(map(int, layout))


def test_a_small_model_gets_replicas_and_a_large_one_room_for_its_cache(plan):
    requests = distinct(8000, 100, max_tokens=2000)
    assert recommended(plan({**LLAMA_70B, "num_hidden_layers": 8}, requests)) == (1, 1, 8)
    report = plan(LLAMA_70B, requests)
    assert (
        "--tp 2 --pp 1 --dp 4" in report
    )  # It fits, with 141 GB on two GPUs, but only a few sequences at once.
    assert recommended(report)[2] <= 2
    assert "in bf16" in report and "not been checked against a GPU" in report


def test_tensor_ranks_are_not_recommended_across_slow_links(plan):
    assert recommended(plan(LLAMA_70B, distinct(2000, 1000, max_tokens=1), "--gpu-link", 10))[0] == 1


def test_estimates_lie_above_the_hardwares_limits_and_within_twice(plan):
    prefill = 2 * 68.5e9 * 2000 * 1000 / (8 * 798e12) / 3600
    assert prefill < hours(plan(LLAMA_70B, distinct(2000, 1000, max_tokens=1))) < 2 * prefill
    decode = 10000 * 139e9 / 3000e9 / 3600
    assert (
        decode < hours(plan(LLAMA_70B, distinct(1, 1, max_tokens=10000), gpus=1, memory="200G")) < 2 * decode
    )


def test_shared_prefixes_samples_and_answer_lengths_are_counted(plan):
    shared = [{"prompt": [1] * 1600 + [i + 2] * 10, "n": 3, "max_tokens": 50} for i in range(100)]
    assert "2600 prompt tokens to compute, and 15000 to generate" in plan(LLAMA_70B, shared)
    assert "and 6000 to generate" in plan(LLAMA_70B, shared, "--answer-tokens", 20)
    report = plan(
        LLAMA_70B, [{"messages": [{"role": "user", "content": "Why are there tides?"}]}, {"prompt": 1}]
    )
    assert "tokens of texts are guessed" in report and "and 256 to generate" in report
    assert "Left out: 1 failed like line 2" in report


def test_a_layout_whose_cache_is_too_small_for_a_request_is_passed_over(plan):
    report = plan(LLAMA_70B, distinct(1, 100_000), gpus=2)
    assert "too small" in report and "No layout's cache holds the longest request" in report
    assert "Recommended" in plan(
        LLAMA_70B, distinct(1, 100_000), "--quantize", "fp8", "--kv-dtype", "fp8", gpus=2
    )


def test_a_config_alone_gives_the_checkpoints_plan(tmp_path):
    shutil.copy(FIXTURES / "mamba/config.json", tmp_path)
    alone, whole = (
        run("lockstep", "doctor", "--device", "cpu", "--model", folder).stdout
        for folder in (tmp_path, FIXTURES / "mamba")
    )
    for pattern in ("model: .*", "weights .*;"):
        assert re.findall(pattern, alone) == re.findall(pattern, whole) != []
    assert "no weights" in error_of("lockstep", "generate", "--model", tmp_path, "--prompt", "a")
