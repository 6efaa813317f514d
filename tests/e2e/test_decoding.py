"""Each request field, against transformers' answers where it has the field."""

import json
import math
import shutil
import struct
from collections import Counter

import pytest
from harness import FIXTURES, expected, generate, ids, summary_of

ANSWERS = json.loads((FIXTURES / "decoding.json").read_text())
GREEDY = {"temperature": 0, "ignore_eos": True}

both_models = pytest.mark.parametrize("model", ["gptj", "mamba"])


def altered_copy(tmp_path, model, config=None, tensor=None, change=None):
    """A fixture with other config values, or with change(index, value) applied to one fp32 tensor."""
    folder = shutil.copytree(FIXTURES / model, tmp_path / model)
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text(json.dumps({**json.loads((folder / name).read_text()), **(config or {})}))
    if tensor:
        data = bytearray((folder / "model.safetensors").read_bytes())
        start = 8 + struct.unpack_from("<Q", data)[0]
        begin, end = json.loads(data[8:start])[tensor]["data_offsets"]
        layout = f"<{(end - begin) // 4}f"
        values = struct.unpack_from(layout, data, start + begin)
        struct.pack_into(layout, data, start + begin, *(change(i, value) for i, value in enumerate(values)))
        (folder / "model.safetensors").write_bytes(data)
    return folder


@both_models
@pytest.mark.parametrize("ranks", [1, 2])
def test_all_options_mixed_in_one_batch_equal_transformers(model, device, ranks):
    cases = ANSWERS[model]["cases"]
    if device == "cuda":
        cases = cases[:13] if ranks == 1 else cases[13:]
    results = generate(model, [case["request"] for case in cases], device=device, ranks=ranks)
    for case, result in zip(cases, results, strict=True):
        assert ids(result) == case["token_ids"], case["request"]


@both_models
@pytest.mark.parametrize("max_batch", [1, 2, 64])
def test_beams_equal_transformers_in_any_batch_size(model, max_batch):
    cases = expected(model)["cases"]
    requests = [{"prompt": c["prompt"], "max_tokens": 12, "beam_width": 3, "n": 3, **GREEDY} for c in cases]
    assert [ids(r) for r in generate(model, requests, "--max-batch", max_batch)] == [
        c["beams"] for c in cases
    ]


@both_models
def test_logprobs_are_the_models_own_whatever_the_filters(model, device):
    answers = ANSWERS[model]
    base = {"prompt": answers["prompt"], "max_tokens": 1, "logprobs": 3, "prompt_logprobs": 2}
    variants = [
        {"temperature": 0},
        {"temperature": 0.3, "top_k": 2},
        {"logit_bias": {"9": 50}},
        {"beam_width": 2},
    ]
    for result in generate(model, [{**base, **variant} for variant in variants], device=device):
        choice = result["choices"][0]
        scores = choice["logprobs"]
        wanted = answers["next_logprobs"]
        assert scores["token_logprobs"] == pytest.approx([wanted[choice["token_ids"][0]]], abs=5e-4)
        assert scores["top_token_ids"] == answers["top_token_ids"][-1:]
        best = [wanted[token] for token in dict.fromkeys(scores["top_token_ids"][0] + choice["token_ids"])]
        assert list(scores["top_logprobs"][0].values()) == pytest.approx(best, abs=5e-4)
        assert result["prompt_top_token_ids"] == [None] + [row[:2] for row in answers["top_token_ids"][:-1]]


@both_models
def test_a_prompt_is_scored_without_generating(model, device):
    cases = expected(model)["cases"]
    requests = [{"prompt": case["prompt"], "max_tokens": 0, "prompt_logprobs": 0} for case in cases]
    for case, result in zip(cases, generate(model, requests, device=device), strict=True):
        assert result["prompt_logprobs"][0] is None
        assert result["prompt_logprobs"][1:] == pytest.approx(case["prompt_logprobs"], abs=5e-4)
        assert ids(result) == [[]]


def filtered_distribution(logprobs, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    ranked = sorted(((math.exp(lp / temperature), token) for token, lp in enumerate(logprobs)), reverse=True)
    ranked = ranked[: top_k or None]
    total, before, kept = sum(p for p, _ in ranked), 0.0, {}
    for p, token in ranked:
        if before < top_p * total and p >= min_p * ranked[0][0]:
            kept[token] = p
        before += p
    return {token: p / sum(kept.values()) for token, p in kept.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_k": 9999},
        {"top_p": 0.4},
        {"top_p": 0.9999},
        {"min_p": 0.3},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.2},
    ],
    ids=str,
)
def test_samples_follow_the_filtered_distribution(settings):
    answers = ANSWERS["gptj"]
    request = {"prompt": answers["prompt"], "max_tokens": 1, "n": 1000, **settings}
    counts = Counter(tokens[0] for result in generate("gptj", [request] * 20) for tokens in ids(result))
    wanted = {
        token: 20000 * p for token, p in filtered_distribution(answers["next_logprobs"], **settings).items()
    }
    assert counts.keys() <= wanted.keys()
    cells = [(counts[token], count) for token, count in wanted.items() if count >= 5]
    chi_square = sum((seen - count) ** 2 / count for seen, count in cells)
    assert chi_square < len(cells) + 4 * math.sqrt(2 * len(cells))


def test_copies_of_a_prompt_differ_and_repeat_on_a_rerun():
    copies = [{"prompt": [5, 6], "ignore_eos": True}] * 8
    first = generate("gptj", copies)
    assert len({str(ids(result)) for result in first}) == 8
    assert generate("gptj", copies) == first
    assert generate("gptj", copies, "--seed", 1) != first


def test_a_seeded_request_is_the_same_anywhere_in_the_job_and_on_any_device(device):
    seeded = {"custom_id": "s", "prompt": [5, 6], "seed": 7, "n": 3, "top_p": 0.9, "ignore_eos": True}
    alone = generate("gptj", [seeded])[0]
    assert len({str(tokens) for tokens in ids(alone)}) == 3
    assert generate("gptj", [{"prompt": [9]}, seeded], "--seed", 3, device=device)[1] == {**alone, "line": 2}


def test_settings_that_have_no_effect_are_flagged():
    beams, plain = generate(
        "gptj", [{"prompt": [5], "beam_width": 2, "seed": 1, "top_p": 0.5}, {"prompt": [5]}]
    )
    assert "top_p, seed" in beams["warning"]
    assert "warning" not in plain


def test_temperature_zero_stays_greedy_beside_sampling(device):
    case = expected("gptj")["cases"][2]
    base = {"prompt": case["prompt"], "max_tokens": 12, "ignore_eos": True}
    settings = [{"temperature": 0}, {"temperature": 1}, {"top_k": 1}, {"temperature": 1e-30}, {"top_p": 0}]
    results = generate("gptj", [{**base, **each} for each in settings], device=device)
    assert [ids(result) == [case["token_ids"]] for result in results] == [True, False, True, True, True]


def test_the_end_token_ends_the_row_and_the_loop(tmp_path, device):
    case = next(c for c in expected("mamba")["cases"] if c["token_ids"][2] not in c["token_ids"][:2])
    folder = altered_copy(tmp_path, "mamba", {"eos_token_id": case["token_ids"][2]})
    request = {"prompt": case["prompt"], "max_tokens": 1000, "temperature": 0}
    (result,), summary = summary_of(tmp_path, folder, [request], device=device)
    (two,) = generate("mamba", [{**request, "max_tokens": 2}])
    assert result["choices"][0] == {
        **two["choices"][0],
        "token_ids": case["token_ids"][:3],
        "finish_reason": "stop",
    }
    assert result["usage"] == {"prompt_tokens": len(case["prompt"]), "completion_tokens": 3}
    assert summary["steps"] == (3 if device == "cpu" else 4)  # A GPU runs one step ahead.
    (longer,) = generate(folder, [{**request, "max_tokens": 8, "min_tokens": 5}], device=device)
    assert case["token_ids"][2] not in ids(longer)[0][:5]


def token_of(text):
    return json.loads((FIXTURES / "gptj" / "tokenizer.json").read_text())["model"]["vocab"][text]


def forced(text, **fields):
    """A request whose every token is `text`."""
    return {"prompt": [5], "max_tokens": 5, "logit_bias": {token_of(text): 100}, **GREEDY, **fields}


def test_stop_strings_match_inside_and_across_tokens():
    requests = [
        forced("hat", stop="at"),
        forced("hat", stop=["zz", "thath"]),
        forced("hat", stop="a", min_tokens=3),
    ]
    choices = [result["choices"][0] for result in generate("gptj", requests)]
    assert [(c["text"], len(c["token_ids"]), c["finish_reason"]) for c in choices] == [
        ("h", 1, "stop"),
        ("ha", 3, "stop"),
        ("hathath", 3, "stop"),
    ]


def test_a_bad_word_is_banned_with_and_without_its_leading_space():
    requests = [forced(spelling, bad_words=[word]) for spelling in ("t", "Ġt") for word in ("t", " t")]
    for result in generate("gptj", requests):
        assert not {token_of("t"), token_of("Ġt")} & set(ids(result)[0])
    assert ids(generate("gptj", [forced("Ġt")])[0]) == [[token_of("Ġt")] * 5]


def test_banning_every_token_is_an_error_record(device):
    (result,) = generate(
        "gptj", [{"prompt": [5], "bad_words": [[t] for t in range(301)]}], device=device, status=3
    )
    assert "ban every token" in result["error"]["message"]


def test_echo_puts_the_prompt_and_its_scores_first():
    (result,) = generate(
        "gptj", [{**forced("hat", echo=True, logprobs=0, prompt_logprobs=0), "prompt": "the rank"}]
    )
    choice = result["choices"][0]
    assert choice["text"] == "the rank" + "hat" * 5
    assert choice["logprobs"]["token_logprobs"][:-5] == result["prompt_logprobs"]


def test_non_finite_logits_fail_only_their_own_request(tmp_path, device):
    case = expected("gptj")["cases"][3]
    nan_row = altered_copy(
        tmp_path,
        "gptj",
        None,
        "transformer.wte.weight",
        lambda i, value: math.nan if i // 64 == 300 else value,
    )
    good = {"prompt": case["prompt"], "max_tokens": 12, **GREEDY}
    requests = [good, {"prompt": [300] * 20}, {"prompt": [1, 300], "beam_width": 2}, good]
    for max_batch in (1, 8):
        results = generate(nan_row, requests, "--max-batch", max_batch, device=device, status=3)
        assert ids(results[0]) == ids(results[3]) == [case["token_ids"]]
        assert "line 2: the model gave logits that are not finite" in results[1]["error"]["message"]
        assert "line 3: " in results[2]["error"]["message"]


def test_fp16_overflow_is_reported_with_the_way_out(tmp_path, device):
    name = "transformer.h.0.attn.v_proj.weight"
    folder = altered_copy(tmp_path, "gptj", None, name, lambda _, value: math.copysign(30000, value))
    (result,) = generate(folder, [{"prompt": [5, 6, 7]}], device=device, dtype="fp16", status=3)
    assert "--dtype bf16 --kv-dtype bf16" in result["error"]["message"]
    assert (
        "choices"
        in generate(folder, [{"prompt": [5, 6, 7]}], "--kv-dtype", "bf16", device=device, dtype="bf16")[0]
    )


def test_mamba_in_bf16_does_not_drift_over_512_steps(device):
    request = {"prompt": ANSWERS["drift"]["prompt"], "max_tokens": 0, "prompt_logprobs": 0}
    exact = generate("mamba", [request])[0]["prompt_logprobs"][1:]
    stepped = generate("mamba", [request], "--step-tokens", 1, dtype="bf16", device=device)[0][
        "prompt_logprobs"
    ][1:]
    errors = [abs(a - b) for a, b in zip(exact, stepped, strict=True)]
    assert sum(errors) / 512 < ANSWERS["drift"]["mean_error"]  # transformers' own, in bf16
    assert max(errors) < ANSWERS["drift"]["largest_error"]
    assert sum(errors[-128:]) < 2 * sum(errors[:128])


def test_lengths_work_up_to_the_limit_and_are_refused_past_it():
    requests = [{"prompt": [5] * length, "max_tokens": 4, **GREEDY} for length in (123, 124, 125, 129)]
    under, at, over, far = generate("gptj", requests, status=3)
    assert len(ids(under)[0]) == len(ids(at)[0]) == 4
    assert (
        over["error"]["message"] == "line 3: prompt has 125 tokens and max_tokens is 4; this model holds 128"
    )
    assert far["error"]["message"] == "line 4: prompt has 129 tokens; this model holds 128"


@both_models
def test_a_prompt_of_4097_tokens_equals_transformers(tmp_path, model):
    long = ANSWERS[model]["long"]
    folder = altered_copy(tmp_path, model, {"n_positions": long["length"] + 1} if model == "gptj" else {})
    prompt = [(i * i + 3 * i) % 301 for i in range(long["length"])]
    choice = generate(folder, [{"prompt": prompt, "max_tokens": 1, "logprobs": 0, **GREEDY}])[0]["choices"][0]
    assert choice["token_ids"] == [long["token"]]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([long["logprob"]], abs=5e-4)


def test_a_beam_at_a_dead_end_leaves_the_others_to_go_on(device):
    request = {"prompt": [9], "max_tokens": 3, "beam_width": 2, "logit_bias": {5: 20}, "ignore_eos": True}
    dead_end, all_banned = generate(
        "gptj",
        [{**request, "bad_words": [[*lead, t] for t in range(301)]} for lead in ([9, 5], [])],
        device=device,
        status=3,
    )
    assert ids(dead_end)[0][0] != 5
    assert ids(dead_end)[0][1:] == [5, 5]
    assert "ban every token" in all_banned["error"]["message"]


def test_too_many_copies_of_a_long_prompt_are_refused():
    (result,) = generate("mamba", [{"prompt": [1] * 20_000, "n": 1024}], status=3)
    assert "pass the limit of 16777216" in result["error"]["message"]


@pytest.mark.parametrize("model", ["gpt2", "gptj"])
def test_a_token_is_scored_after_a_full_context(model, device):
    context = [i % 100 for i in range(128)]
    scored = {"max_tokens": 0, "prompt_logprobs": 128}
    requests = [{"prompt": context + tail, **scored} for tail in ([], [1], [2], [1, 2])]
    full, one, two, over = generate(model, requests, device=device, status=3)
    assert one["prompt_logprobs"][1:-1] == pytest.approx(full["prompt_logprobs"][1:], abs=1e-5)
    assert one["prompt_logprobs"][-1] != two["prompt_logprobs"][-1]
    assert one["prompt_top_token_ids"][-1] == two["prompt_top_token_ids"][-1]
    assert "prompt has 130 tokens" in over["error"]["message"]
