"""A request's result is the same to the bit, however it is scheduled."""

import random
import re

import pytest
from checkpoint_files import copy_of, edit_json
from harness import (
    DENSE_VARIANTS,
    FIXTURES,
    MIXTURES_AND_HYBRIDS,
    error_of,
    expected,
    generate,
    ids,
    program_for,
    run,
    summary_of,
    unforeseen,
    unnumbered,
)

GREEDY = {"temperature": 0, "ignore_eos": True}


def varied_requests(count, seed=1):
    rng = random.Random(seed)
    header = rng.choices(range(61), k=37)
    kinds = [
        {"temperature": 0},
        {"repetition_penalty": 1.3},
        {"n": 2, "top_p": 0.9},
        {"beam_width": 2},
        {"prompt_logprobs": 1},
    ]
    return [
        {
            "custom_id": f"r{i}",
            "prompt": (header if i % 2 else []) + rng.choices(range(61), k=[4, 5, 6, 3, 2, 9, 30][i % 7]),
            "max_tokens": rng.randint(1, 30),
            "logprobs": 1,
            "ignore_eos": True,
            **({} if i % 5 == 3 else {"seed": i}),
            **kinds[i % 5],
        }
        for i in range(count)
    ]


@pytest.mark.parametrize(
    "model", ["gptj", "mamba", "llama3", "mamba2", "hybrid", *DENSE_VARIANTS, *MIXTURES_AND_HYBRIDS]
)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_results_do_not_depend_on_scheduling(model, dtype):
    requests = varied_requests(30)
    alone = generate(model, requests, "--max-batch", 1, "--no-prefix-reuse", "--threads", 1, dtype=dtype)
    for flags in (
        ["--threads", 3],
        ["--max-batch", 5, "--step-tokens", 7],
        ["--fixed-batches", "--max-batch", 4],
    ):
        assert generate(model, requests, *flags, dtype=dtype) == alone, flags
    order = random.Random(2).sample(range(30), 30)
    shuffled = generate(model, [requests[i] for i in order], dtype=dtype)
    assert unnumbered(shuffled) == unnumbered(alone[i] for i in order)


@pytest.mark.parametrize(
    "model",
    ["gptj", "mamba", "hybrid", "gemma2", "phi3", "bloom", "gpt-oss-mxfp4", "nemotron-h", "qwen3.5-moe"],
)
def test_sums_over_ranks_do_not_depend_on_scheduling(model, device):
    requests = varied_requests(20 if device == "cpu" else 5)
    options = {"device": device, "dtype": "bf16", "ranks": 4 if device == "cpu" else 2}
    alone = generate(
        model,
        requests,
        "--deterministic",
        "--max-batch",
        1,
        "--step-tokens",
        5,
        "--no-prefix-reuse",
        **options,
    )
    assert generate(model, requests, "--deterministic", **options) == alone


def bytes_in(text):
    amount, unit = re.search(r"([\d.]+) (kB|MB)", text).groups()
    return int(float(amount) * {"kB": 1e3, "MB": 1e6}[unit])


def least_memory(model, device="cpu"):
    message = error_of(
        program_for(model),
        "generate",
        "--model",
        FIXTURES / model,
        "--prompt",
        "a",
        "--dtype",
        "fp32",
        "--device",
        device,
        "--threads",
        1,
        "--memory-limit",
        1,
    )
    return bytes_in(message.split("at least")[1])


@pytest.mark.parametrize(
    ("model", "tokens", "room"),
    [("gptj", 100, 450_000), ("hybrid", 600, 1_500_000), ("qwen3.5-moe-text", 600, 1_500_000)],
)
def test_a_full_cache_preempts_and_gives_the_same_results(tmp_path, model, tokens, room):
    if model.startswith("qwen"):
        model = copy_of(model, tmp_path)
        edit_json(model / "config.json", max_position_embeddings=1024)
    requests = unforeseen(
        {"prompt": [i + 1] * 3, "max_tokens": tokens, "logprobs": 0, "seed": i} for i in range(12)
    )
    limit = least_memory(model) + room
    cramped, summary = summary_of(tmp_path, model, requests, "--memory-limit", limit, "--threads", 1)
    assert summary["preemptions"] > 0
    assert cramped == generate(model, requests)


def test_a_full_cache_computes_nothing_twice_if_outputs_run_to_their_limit(tmp_path):
    requests = [{"prompt": [i + 1] * 3, "max_tokens": 100, "seed": i, "ignore_eos": True} for i in range(12)]
    limit = least_memory("gptj") + 450_000
    cramped, summary = summary_of(tmp_path, "gptj", requests, "--memory-limit", limit, "--threads", 1)
    wrong_guesses = summary["guessed_tokens"] - summary["accepted_tokens"]
    assert summary["computed_tokens"] - wrong_guesses == 12 * (3 + 99)
    assert cramped == generate("gptj", requests)


@pytest.mark.parametrize(
    "model", ["gptj", "mamba", "hybrid", "mistral", "gemma3", "phi3", "gpt-oss", "qwen3.5-moe"]
)
def test_a_shared_header_is_reused(tmp_path, model, device):
    requests = [{"prompt": list(range(64)) + [70 + i, 7], "max_tokens": 2, **GREEDY} for i in range(6)]
    results, summary = summary_of(tmp_path, model, requests, device=device)
    assert summary["prefix_hit_tokens"] >= 4 * 64
    assert results == generate(model, requests, "--no-prefix-reuse")


@pytest.mark.parametrize("model", ["gptj", "mamba", "mamba2", "hybrid", "qwen3.5"])
def test_a_reused_slot_holds_nothing_of_the_request_before(model, device):
    short = {"custom_id": "short", "prompt": [7], "max_tokens": 3, "logprobs": 0, **GREEDY}
    long = {"prompt": list(range(60)), "max_tokens": 3, **GREEDY}
    after = generate(model, [long, short], "--max-batch", 1, device=device)[1:]
    assert unnumbered(after) == unnumbered(generate(model, [short], "--max-batch", 1, device=device))


@pytest.mark.parametrize("model", ["mamba", "mamba2", "gptj", "hybrid", "qwen3.5-moe"])
def test_a_prompt_may_be_split_at_any_point(model):
    rng = random.Random(3)
    requests = [
        {
            "prompt": rng.choices(range(61), k=length),
            "max_tokens": 2,
            "prompt_logprobs": 0,
            "logprobs": 0,
            **GREEDY,
        }
        for length in [*range(1, 6), *range(29, 34)]
    ]
    whole = generate(model, requests)
    for chunk in range(1, 34):
        assert generate(model, requests, "--max-batch", 1, "--step-tokens", chunk, "--threads", 1) == whole, (
            chunk
        )


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        ("gptj", 2, ["--pp", 2]),
        ("mamba", 4, ["--pp", 2]),
        ("gptj", 3, ["--dp", 3]),
        ("mamba2", 4, ["--dp", 2]),
        ("hybrid", 4, ["--pp", 2]),
        ("hybrid", 6, ["--pp", 6]),  # Its stages have pages, state slots or neither.
        ("qwen3.5-moe", 4, ["--pp", 2]),
        ("nemotron-h", 4, ["--pp", 4]),
        ("gpt-oss", 4, ["--dp", 2]),
        ("gptj-deep", 5, ["--pp", 5]),
        ("llama3", 8, ["--tp", 2, "--pp", 2, "--dp", 2]),
    ],
)
def test_any_mix_of_layouts_gives_the_reference_tokens(model, ranks, flags, device):
    cases = expected(model)["cases"][: 7 if device == "cpu" else 3]
    greedy = [{"prompt": case["prompt"], "max_tokens": 12, **GREEDY} for case in cases]
    beams = [{**greedy[1], "beam_width": 3, "n": 3}]
    results = generate(model, greedy + beams, *flags, "--step-tokens", 16, ranks=ranks, device=device)
    assert [ids(result) for result in results] == [[case["token_ids"]] for case in cases] + [
        cases[1]["beams"]
    ]


@pytest.mark.parametrize("model", ["gptj", "hybrid", "jamba"])
def test_stages_and_replicas_change_no_bit(model):
    requests = varied_requests(40)
    assert generate(model, requests, "--pp", 2, "--dp", 2, "--max-batch", 4, ranks=4) == generate(
        model, requests
    )


def test_a_replica_gets_all_of_a_request():
    fields = {"prompt": ["the rank", "a"], "echo": True, "logprobs": 2, "prompt_logprobs": 1, "min_tokens": 2}
    fields |= {"logit_bias": {"7": 3}, "bad_words": ["e", [5, 6]], "stop": ["th"], "stop_token_ids": [9]}
    fields |= {"model": "named", "length_penalty": 2, "no_repeat_ngram_size": 2}
    requests = [{"custom_id": i, "body": fields} for i in range(8)]
    alone, shared = generate("gptj", requests), generate("gptj", requests, "--dp", 2, ranks=2)
    for result in alone + shared:
        del result["response"]["body"]["created"]
    assert shared == alone


def test_the_memory_plan_is_printed_for_each_rank_before_loading():
    log = run("lockstep", "generate", "--model", FIXTURES / "gptj", "--prompt", "a", ranks=2).stderr
    for rank in (0, 1):
        assert re.search(rf"rank {rank}: weights .*, cache .*, scratch .*; .* free", log.split("loaded")[0])


@pytest.mark.parametrize("limit", [500_000, 2_000_000, 9_000_000])
def test_a_hybrids_cache_groups_share_one_budget_and_use_it_up(limit):
    flags = ["--model", FIXTURES / "hybrid", "--input", "-", "--device", "cpu", "--threads", 1]
    log = run(program_for("hybrid"), "generate", *flags, "--pp", 3, "--memory-limit", limit, ranks=3).stderr
    plans = re.findall(r"rank \d: (weights .*);", log)
    totals = [sum(map(bytes_in, plan.split(","))) for plan in plans]
    assert len(totals) == 3
    assert max(totals) == pytest.approx(limit, rel=0.05)


def test_a_hybrid_that_lacks_pages_shrinks_its_batch_and_keeps_its_step_size():
    flags = ["--model", FIXTURES / "hybrid", "--input", "-", "--device", "cpu", "--threads", 1, "--pp", 6]
    log = run(program_for("hybrid"), "generate", *flags, "--memory-limit", "3M", ranks=6).stderr
    batch, tokens = map(int, re.search(r"up to (\d+) sequences in flight and (\d+) tokens", log).groups())
    assert 1 < batch < 64 and tokens == 512


def test_a_model_that_cannot_fit_says_what_would():
    message = error_of(
        "lockstep",
        "bench",
        "--preset",
        "gptj-6b",
        "--device",
        "cpu",
        "--dtype",
        "fp32",
        "--memory-limit",
        "5G",
    )
    # 6.05 billion parameters take 24.2 GB in fp32, 12.1 in 16 bits, 6.4 in int8 and 4.2 in int4.
    assert re.search(r"weights 24\.2\d GB", message)
    # Attention is 7.5 GB of that, in 16 heads. One of 5 ranks has 4 heads and 5.2 GB; one of 6 has 3 and 4.2.
    assert "What would fit: 6 ranks with this much memory each (mpirun -n 6); --quantize int4\n" in message
