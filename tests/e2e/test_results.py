"""Results can be joined back to their requests, and read with OpenAI's types."""

import json
import random

import pytest
from checkpoint_files import copy_of
from harness import FIXTURES, generate, ids, jsonl, parse_jsonl, run, summary_of
from openai.types import Completion
from tokenizers import Tokenizer, processors

MODEL = ["generate", "--model", FIXTURES / "gptj", "--device", "cpu", "--max-tokens", 1]
TOKENIZER = Tokenizer.from_file(str(FIXTURES / "gptj" / "tokenizer.json"))


def run_lines(tmp_path, lines, *flags, **options):
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    return run("lockstep", *MODEL, "--input", tmp_path / "in.jsonl", *flags, **options)


def test_an_error_record_has_its_own_id_or_none(tmp_path):
    cases = [
        ('{"custom_id":"s40","prompt":"a",}', "s40"),
        ('{"prompt":"\\ud800","custom_id":"s41"}', "s41"),
        ('{"custom_id":7,"prompt":"a","top_p":NaN}', 7),
        ('{"body":{"custom_id":"inner"},"custom_id":"outer",', "outer"),
        ('{"prompt":"\\"custom_id\\":\\"s40\\"",', None),
        ('{"custom_id":"s4', None),
        ('{"custom_id":4', None),
        ("{'custom_id': 'single quotes'}", None),
    ]
    results = parse_jsonl(run_lines(tmp_path, [line for line, _ in cases], status=3).stdout)
    assert [(result["line"], result["custom_id"]) for result in results] == [
        (number, wanted) for number, (_, wanted) in enumerate(cases, 1)
    ]
    assert all(result["error"] for result in results)


@pytest.mark.parametrize("digits", ["12345678901234567890123", "-0.10", "1E5"])
def test_a_number_for_an_id_comes_back_as_it_was_written(tmp_path, digits):
    done = run_lines(tmp_path, [f'{{"custom_id": {digits}, "prompt": [1]}}'])
    assert done.stdout.startswith(f'{{"custom_id": {digits},')


@pytest.mark.parametrize("from_file", [True, False])
def test_repeated_ids_run_and_are_counted(tmp_path, from_file):
    given = ["b", None, "a", "\u009b[2J", "1", "a", "\u009b[2J", 1, "a"]
    lines = jsonl({"custom_id": name, "prompt": [1]} for name in given)
    flags = ["--summary", tmp_path / "summary.json"]
    done = (
        run_lines(tmp_path, [lines], *flags)
        if from_file
        else run("lockstep", *MODEL, "--input", "-", *flags, stdin=lines)
    )
    assert [result["custom_id"] for result in parse_jsonl(done.stdout)] == ["b", "1", *given[2:]]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["repeated_ids"], summary["first_repeated_id"]) == (4, 'custom_id "1" is on lines 2 and 5')
    assert "4 request(s) repeat an id" in done.stderr
    assert summary["first_repeated_id"] in done.stderr


def test_repeats_are_found_among_more_ids_than_memory_holds(tmp_path):
    rng = random.Random(1)
    names = [f"{'long ' * 12}{rng.randrange(10**6)}" for _ in range(40_000)]
    requests = [{"custom_id": name, "prompt": [1], "max_tokens": 0} for name in names]
    assert summary_of(tmp_path, "gptj", requests)[1]["repeated_ids"] == len(names) - len(set(names)) > 0


def test_control_characters_do_not_reach_the_log(tmp_path):
    log = run_lines(tmp_path, [json.dumps({"custom_id": "\u009b2J\x1b[1m", "prompt": [1]})] * 2).stderr
    assert "2J" in log
    assert not {"\u009b", "\x1b"} & set(log)


def test_a_list_of_prompts_is_answered_prompt_by_prompt():
    greedy = {"temperature": 0, "max_tokens": 3, "n": 2, "ignore_eos": True}
    prompts = ["a", "the rank", [1, 2], ["a"], ["a", "the rank"], [[1, 2]]]
    a, rank, numbers, one, two, nested = generate("gptj", [{**greedy, "prompt": p} for p in prompts])
    assert (one["choices"], nested["choices"]) == (a["choices"], numbers["choices"])
    assert ids(two) == ids(a) + ids(rank)
    assert [choice["index"] for choice in two["choices"]] == [0, 1, 2, 3]
    assert two["usage"] == {key: a["usage"][key] + rank["usage"][key] for key in a["usage"]}


def test_fields_that_ask_for_nothing_are_accepted():
    idle = {"best_of": 1, "suffix": None, "stream_options": None}
    assert generate("gptj", [{"prompt": "a", **idle}]) == generate("gptj", [{"prompt": "a"}])


def test_add_special_tokens_decides_whether_a_start_token_is_added(tmp_path):
    model = copy_of("gptj", tmp_path)
    start = TOKENIZER.id_to_token(0)
    with_start = Tokenizer.from_str(TOKENIZER.to_str())
    with_start.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, 0)]
    )
    with_start.save(str(model / "tokenizer.json"))
    cases = [("the rank", True), (f"{start}the rank", True), (f"{start}the rank", False), ("the rank", False)]
    results = generate(model, [{"prompt": text, "add_special_tokens": add} for text, add in cases])
    assert [result["usage"]["prompt_tokens"] for result in results] == [
        len(with_start.encode(text, add_special_tokens=add)) for text, add in cases
    ]
    assert ["add_special_tokens" in result.get("warning", "") for result in results] == [
        False,
        True,
        False,
        False,
    ]


def test_an_echo_joins_a_character_that_the_output_completes():
    *start, last = TOKENIZER.encode("a大").ids
    request = {"prompt": start, "max_tokens": 1, "echo": True, "logit_bias": {last: 100}, "logprobs": 0}
    (choice,) = generate("gptj", [request])[0]["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a大", [0, 1, 1, 1])


def enveloped(bodies, model="gptj"):
    lines = [
        {"custom_id": str(i), "method": "POST", "url": "/v1/completions", "body": b}
        for i, b in enumerate(bodies)
    ]
    return [
        Completion.model_validate(result["response"]["body"], strict=True)
        for result in generate(model, lines)
    ]


@pytest.mark.parametrize("model", ["gptj", "mamba"], ids=["tokenizer", "no-tokenizer"])
def test_enveloped_results_are_openai_completions(model):
    bodies = [
        {"prompt": prompt, "model": name, "logprobs": logprobs, "n": 2, "max_tokens": tokens}
        for prompt, name in [([5, 6], None), ([[5], [6, 7]], "named")]
        for logprobs in (None, 0, 3)
        for tokens in (0, 5)
    ]
    for body, completion in zip(bodies, enveloped(bodies, model), strict=True):
        assert completion.model == (body["model"] or str(FIXTURES / model))
        assert completion.created > 1.7e9
        for choice in completion.choices:
            assert (choice.logprobs is None) == (body["logprobs"] is None)
            if scores := choice.logprobs:
                assert len(scores.text_offset) == len(scores.tokens) == len(choice.token_ids)
                for token, logprob, top in zip(
                    scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True
                ):
                    assert top[token] == logprob
                    assert body["logprobs"] <= len(top) <= body["logprobs"] + 1


def test_an_echo_has_the_prompts_tokens_and_offsets_and_a_leading_null():
    prompt = "the rank of größe"
    (choice,) = generate("gptj", [{"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1}])[0][
        "choices"
    ]
    scores, encoding = choice["logprobs"], TOKENIZER.encode(prompt)
    assert scores["text_offset"] == [start for start, _ in encoding.offsets] + [len(prompt)]
    assert scores["tokens"][:2] == [TOKENIZER.decode([token]) for token in encoding.ids[:2]]
    assert [value is None for value in scores["token_logprobs"]] == [True] + [False] * len(encoding)
    assert scores["top_logprobs"][0] is None
