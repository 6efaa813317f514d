"""Guessed tokens change no byte of a result."""

import json
import math
import random

import pytest
from chat_models import make_tokenizer, write_model
from checkpoint_files import copy_of, edit_json, read_tensors, write_tensors
from harness import CUDA, FIXTURES, error_of, jsonl, run, summary_of

KINDS = [
    {"temperature": 0},
    {"temperature": 1.5, "top_k": 3, "n": 2},
    {"temperature": 0.7, "repetition_penalty": 1.2, "frequency_penalty": 0.1, "presence_penalty": 0.3},
    {"allowed_token_ids": [3, 4, 5, 6], "no_repeat_ngram_size": 5, "frequency_penalty": 0.05},
    {"allowed_token_ids": [3, 4, 5, 6], "stop_token_ids": [6], "min_tokens": 20},
    {"beam_width": 2, "max_tokens": 4},
]


def echoing_requests(tokens=36):
    """Each comes twice, so that earlier outputs give right guesses. Few distinct tokens give wrong ones."""
    rng = random.Random(1)
    common = {"max_tokens": tokens, "logprobs": 2, "ignore_eos": True}
    return 2 * [
        {"prompt": rng.choices(range(3, 9), k=rng.randint(3, 20)), "seed": seed, **common, **kind}
        for seed, kind in enumerate(KINDS)
    ]


def check_on_against_off(tmp_path, model, requests, *flags, **options):
    (plain, off), (guessed, on) = (
        summary_of(tmp_path, model, requests, "--max-batch", 3, "--speculate", mode, *flags, **options)
        for mode in ("off", "on")
    )
    assert json.dumps(guessed) == json.dumps(plain)
    assert off["guessed_tokens"] == 0
    assert 0 < on["accepted_tokens"] < on["guessed_tokens"]
    assert on["steps"] < off["steps"]
    return plain


@pytest.mark.parametrize(
    "model",
    ["llama3", "gemma2", "mistral", "phi3", "mamba", "mamba2", "qwen3.5-moe-text", "jamba", "gpt-oss"],
)
def test_every_kind_of_cache_takes_guesses_back(tmp_path, model):
    check_on_against_off(tmp_path, model, echoing_requests(), dtype="bf16")


@pytest.mark.parametrize("layout", ["--tp", "--pp", "--dp"])
def test_several_ranks(tmp_path, layout):
    requests = echoing_requests() * (2 if layout == "--dp" else 1)
    check_on_against_off(tmp_path, "granite-hybrid-dense", requests, layout, 2, ranks=2)


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize(("model", "flags"), [("gemma2", ("--kv-dtype", "fp8")), ("qwen3.5-text", ())])
def test_a_deterministic_gpu(tmp_path, device, model, flags):
    options = {"device": device, "dtype": "fp16", "env": {"LOCKSTEP_GPU_CHECK": 0}}
    check_on_against_off(tmp_path, model, echoing_requests(12), "--deterministic", *flags, **options)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("fixture", ["qwen3", "mamba2", "qwen3.5-text"])
def test_a_wrong_guess_that_overflows_fails_no_request(tmp_path, fixture, device):
    model, tensors = copy_of(fixture, tmp_path), read_tensors(fixture)
    embedding = next(tensor for name, tensor in tensors.items() if "embed" in name)
    tensors.setdefault("lm_head.weight", list(embedding))
    embedding[50] = [math.nan] * len(embedding[50])
    write_tensors(model, tensors)
    edit_json(model / "config.json", tie_word_embeddings=False)
    requests = [
        {"prompt": [3, 4, 5, 6, 7, 7], "max_tokens": 1, "allowed_token_ids": [50]},  # Never runs its 50.
        {"prompt": [3, 4, 5, 6], "max_tokens": 9, "logit_bias": {"7": 100}, "presence_penalty": 1},
        {"prompt": [9, 9, 9, 50, 9, 9], "max_tokens": 4},
        {
            "prompt": [3, 4, 5, 6, 7],
            "max_tokens": 9,
            "allowed_token_ids": [7, 50],
            "bad_words": [[6, 7, 50], [7, 7, 7]],
        },
    ]
    options = {"device": device, "dtype": "fp16", "status": 3, "env": {"LOCKSTEP_GPU_CHECK": 0}}
    (plain, _), (guessed, summary) = (
        summary_of(tmp_path, model, requests, "--max-batch", 1, "--speculate", mode, **options)
        for mode in ("off", "on")
    )
    assert guessed == plain
    assert ["choices" in result for result in guessed] == [True, True, False, False]
    assert summary["guessed_tokens"] > summary["accepted_tokens"]


def test_copies_of_state_take_no_room_from_the_longest_request(tmp_path):
    model = copy_of("jamba", tmp_path)
    edit_json(model / "config.json", max_position_embeddings=262144)
    flags = ["--device", "cpu", "--dtype", "fp32", "--max-batch", 8, "--memory-limit", "8MB", "--dry-run"]
    off, auto = (
        run(
            "lockstep",
            "generate",
            "--model",
            model,
            "--input",
            "-",
            *flags,
            "--speculate",
            mode,
            stdin='{"prompt": [1]}',
        ).stdout.split()[-2]
        for mode in ("off", "auto")
    )
    assert int(auto) == int(off) < 262144


def test_grammars_and_stop_strings(tmp_path):
    model = write_model(tmp_path / "m", make_tokenizer())
    properties = {"colour": {"enum": ["red", "rose", "green"]}, "note": {"type": "string", "maxLength": 9}}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    kinds = [
        {"structured_outputs": {"json": schema}},
        {"structured_outputs": {"regex": "(one|two|three)( and (one|two|three)){9}"}, "stop": "two and one"},
    ]
    requests = [{"prompt": [1], "max_tokens": 60, "logprobs": 1, "n": 4, **kind} for kind in 2 * kinds]
    results = check_on_against_off(tmp_path, model, requests)
    assert any(choice["text"].count(" and ") < 9 for choice in results[1]["choices"])


def test_what_a_grammar_forces_is_guessed_the_first_time(tmp_path):
    model = write_model(tmp_path / "m", make_tokenizer())
    request = {"prompt": [1], "max_tokens": 60, "structured_outputs": {"regex": "§¶†‡"}}
    (result,), summary = summary_of(tmp_path, model, [request])
    assert result["choices"][0]["text"] == "§¶†‡"
    assert 2 * summary["steps"] <= summary["completion_tokens"]


def test_an_ambiguous_grammar_is_followed_without_guesses_once_it_is_slow(tmp_path):
    """Its masks cost more with each token. A regex for the same texts gets guesses to the end."""
    tokenizer = make_tokenizer()
    model = write_model(tmp_path / "m", tokenizer, positions=1024)
    letters = [tokenizer.token_to_id(letter) for letter in "ab"]
    request = {"prompt": [1], "max_tokens": 450, "temperature": 100, "allowed_token_ids": letters}
    (slow, ambiguous), (quick, regex) = (
        summary_of(tmp_path, model, [request | {"structured_outputs": form}], "--speculate", "on")
        for form in ({"grammar": 'root ::= s "!"\ns ::= s s | [ab]'}, {"regex": "[ab]+!"})
    )
    assert slow == quick
    assert ambiguous["guessed_tokens"] < regex["guessed_tokens"]


def test_auto_runs_doubtful_guesses_in_a_small_batch_and_not_in_a_full_one(tmp_path):
    request = {"prompt": [1], "max_tokens": 30, "allowed_token_ids": [5, 6], "temperature": 100}
    _, alone = summary_of(tmp_path, "llama3", [request])
    _, full = summary_of(tmp_path, "llama3", [request | {"n": 64}])
    _, told = summary_of(tmp_path, "llama3", [request | {"n": 64}], "--speculate", "on")
    assert alone["steps"] == 30 - alone["accepted_tokens"] < 30
    assert 10 * full["guessed_tokens"] < told["guessed_tokens"]


def test_a_job_resumes_under_another_setting_and_from_a_state_without_the_counts(tmp_path):
    requests = echoing_requests()
    (tmp_path / "in.jsonl").write_text(jsonl(requests))
    out, state = tmp_path / "out.jsonl", tmp_path / "out.jsonl.resume"
    job = ["generate", "--model", FIXTURES / "llama3", "--input", "in.jsonl", "--output", out]
    run("lockstep", *job, "--speculate", "off", cwd=tmp_path)
    whole = out.read_text()
    out.write_text(whole[: whole.index("\n") + 1])
    saved = json.loads(state.read_text())
    del saved["work"]["guessed_tokens"], saved["work"]["accepted_tokens"]
    state.write_text(json.dumps(saved))

    run("lockstep", *job, "--resume", "--speculate", "on", "--summary", "summary.json", cwd=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert out.read_text() == whole
    assert summary["guessed_tokens"] == summary["this_attempt"]["guessed_tokens"] > 0
    assert summary["steps"] > summary["this_attempt"]["steps"]


def test_another_value_is_refused():
    arguments = ["generate", "--model", FIXTURES / "llama3", "--input", "-", "--speculate", "yes"]
    assert 'expected auto, on or off, found "yes"' in error_of("lockstep", *arguments, status=2)
