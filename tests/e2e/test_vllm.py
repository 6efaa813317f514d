"""vLLM's own fields and flags."""

import pytest
from chat_models import EOS, ids_of, make_tokenizer, write_model
from harness import FIXTURES, command, error_of, expected, generate, ids, jsonl, parse_jsonl, run

GPTJ = FIXTURES / "gptj"
CASE = expected("gptj")["cases"][0]
GREEDY = {"prompt": CASE["prompt"], "max_tokens": 12, "temperature": 0, "ignore_eos": True}


def test_special_tokens_and_stops_in_the_text(tmp_path):
    tokenizer = make_tokenizer()
    model = write_model(tmp_path / "m", tokenizer, script=[0, *ids_of(tokenizer, "a<|call|>bc!d")])
    keep, bang = {"include_stop_str_in_output": True}, {"stop_token_ids": ids_of(tokenizer, "!")}
    cases = [
        ({}, "a<|call|>bc!d"),
        ({"skip_special_tokens": True}, "abc!d"),
        ({"skip_special_tokens": True, "stop": "ab"}, ""),
        ({"stop": ["!", "bc"], **keep}, "a<|call|>bc"),
        (bang, "a<|call|>bc"),
        ({**bang, **keep}, "a<|call|>bc!"),
        (keep, "a<|call|>bc!d"),
        ({**keep, "skip_special_tokens": False}, "a<|call|>bc!d" + EOS),
    ]
    results = generate(
        model, [{"prompt": [0], "temperature": 0, "logprobs": 0, **fields} for fields, _ in cases]
    )
    assert [result["choices"][0]["text"] for result in results] == [text for _, text in cases]
    assert results[1]["choices"][0]["logprobs"]["text_offset"][:3] == [0, 1, 1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_allowed_token_ids_equals_banning_all_others(device, ranks):
    allowed = [0, 31, 32, 150, 151, 300]
    ways = [{"temperature": 0}, {"n": 4}, {"top_k": 2}, {"top_p": 0.7}, {"beam_width": 2, "n": 2}]
    bans = [[token] for token in range(301) if token not in allowed]
    requests = [
        {**GREEDY, "max_tokens": 4, "temperature": 1, "seed": 1, **way, **limit}
        for way in ways
        for limit in ({"allowed_token_ids": allowed}, {"bad_words": bans})
    ]
    results = list(map(ids, generate("gptj", requests, "--deterministic", device=device, ranks=ranks)))
    assert results[0::2] == results[1::2]


def test_use_beam_search_takes_its_width_from_n():
    beams = {**GREEDY, "temperature": 1, "use_beam_search": True}
    three, best, one = generate("gptj", [{**beams, "n": 3}, {**beams, "best_of": 3}, beams])
    assert (ids(three), ids(best), ids(one)) == (CASE["beams"], CASE["beams"][:1], [CASE["token_ids"]])


@pytest.mark.parametrize(
    "layout", [["--tensor-parallel-size", 2], ["-tp=2"], ["-dp", 2], ["--pipeline_parallel_size", 2]], ids=str
)
def test_a_vllm_command_needs_only_another_name(tmp_path, layout):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": GREEDY}
    (tmp_path / "in file.jsonl").write_text(jsonl([line]))
    flags = """
        --dtype float32 --max-model-len 0.1k --max-num-seqs 4 --max_num_batched_tokens 32
        --kv-cache-dtype auto --gpu-memory-utilization 0.5 --trust-remote-code --enforce-eager
        --served-model-name mine --seed 1 --enable-auto-tool-choice --tool-call-parser hermes
        --no-enable-prefix-caching --stop -tp
    """
    files = ["-i", "in file.jsonl", "-o", "out.jsonl"]
    done = run("lockstep", "run-batch", *files, "--model", GPTJ, *flags.split(), *layout, cwd=tmp_path)
    [result] = parse_jsonl((tmp_path / "out.jsonl").read_text())
    assert (ids(result["response"]["body"]), result["response"]["body"]["model"]) == (
        [CASE["token_ids"]],
        "mine",
    )
    assert "starting 2 ranks" in done.stderr
    assert "up to 4 sequences in flight and 32 tokens a step" in done.stderr
    assert '"--stop": "[\\"-tp\\"]"' in (tmp_path / "out.jsonl.resume").read_text()


@pytest.mark.parametrize(
    ("theirs", "ours"), [("bfloat16", "bf16"), ("half", "fp16"), ("float16", "fp16"), ("float", "fp32")]
)
def test_vllms_names_of_types(theirs, ours):
    request = [{**GREEDY, "logprobs": 0}]
    assert generate("gptj", request, dtype=theirs) == generate("gptj", request, dtype=ours)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tool-call-parser", "mistral"], "expected one of hermes"),
        (["--max-model-len", "8q"], 'such as 4096 or 32K, found "8q"'),
        (["--enable-lora"], 'unexpected argument "--enable-lora"'),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(flags, message):
    assert message in error_of("lockstep", "run-batch", "--model", GPTJ, "--prompt", "a", *flags, status=2)


def test_the_ranks_get_standard_input_only_if_they_read_it():
    start = ["lockstep", "generate", "--model", GPTJ, "-tp", 2, "--dtype", "fp32"]
    assert ids(parse_jsonl(run(*start, "-i", "-", stdin=jsonl([GREEDY])).stdout)[0]) == [CASE["token_ids"]]
    then_cat = ["sh", "-c", '"$@" >/dev/null; cat', "sh", *command(*start, "--prompt", "a")]
    assert run("/usr/bin/env", *then_cat, stdin="unread").stdout == "unread"
