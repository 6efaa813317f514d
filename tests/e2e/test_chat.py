"""Chat requests and their results: defaults, OpenAI's types, reasoning, tool calls and resuming."""

import json

import jsonschema
import pytest
from chat_models import (
    CLOCK,
    EOS,
    WEATHER,
    error_in,
    ids_of,
    make_tokenizer,
    message_of,
    template,
    user,
    write_model,
)
from harness import error_of, generate, ids, jsonl, parse_jsonl, run, unnumbered
from openai.types.chat import ChatCompletion, completion_create_params
from transformers import AutoTokenizer

HELLO = [user("Why are there tides?")]
TOKENIZER = make_tokenizer()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("chat") / "m", TOKENIZER, template("thinking"), positions=512)


def enveloped(body, url="/v1/chat/completions"):
    return {"method": "POST", "url": url, "body": body}


def test_a_chat_is_the_completion_of_its_prompt(model, device):
    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(HELLO, add_generation_prompt=True)[
        "input_ids"
    ]
    fields = {"max_tokens": 12, "seed": 3, "n": 2, "top_k": 50, "repetition_penalty": 1.2}
    requests = [
        {"messages": HELLO, "logprobs": True, "top_logprobs": 2, **fields},
        {"prompt": prompt, "logprobs": 2, **fields},
    ]
    chat, completion = generate(model, requests, "--deterministic", device=device)
    assert (ids(chat), chat["usage"]) == (ids(completion), completion["usage"])
    for ours, theirs in zip(chat["choices"], completion["choices"], strict=True):
        assert ours["message"] == {"role": "assistant", "content": TOKENIZER.decode(ours["token_ids"])}
        entries = ours["logprobs"]["content"]
        assert [entry["logprob"] for entry in entries] == theirs["logprobs"]["token_logprobs"]
        assert [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries] == [
            list(top.values())[:2] for top in theirs["logprobs"]["top_logprobs"]
        ]
        spelled = b"".join(bytes(entry["bytes"]) for entry in entries)
        assert spelled.decode(errors="replace") == TOKENIZER.decode(ours["token_ids"], False)


def test_a_chat_goes_on_to_the_models_length_unless_asked(model):
    requests = [{}, {"max_tokens": 20}, {"max_completion_tokens": 3, "max_tokens": 20}]
    requests = [{"messages": HELLO, "ignore_eos": True, **each} for each in requests]
    whole, twenty, three, completion = generate(model, [*requests, {"prompt": "a", "ignore_eos": True}])
    assert sum(whole["usage"].values()) == 512
    assert [len(ids(result)[0]) for result in (twenty, three, completion)] == [20, 3, 16]
    assert sum(generate(model, requests[:1], "--max-model-len", 100)[0]["usage"].values()) == 100
    assert len(ids(generate(model, requests[:1], "--max-tokens", 5)[0])[0]) == 5
    [refusal] = generate(model, [{"messages": [user("a b " * 99)]}], "--max-model-len", 100, status=3)
    assert "--max-model-len holds 100" in error_in(refusal)


def test_defaults_come_from_the_model_then_flags_then_the_line(tmp_path, model):
    own = write_model(tmp_path / "m", TOKENIZER, template("thinking"), positions=512)
    stated = {"temperature": 0.3, "top_k": 5, "repetition_penalty": 1.5}
    (own / "generation_config.json").write_text(
        json.dumps({**stated, "do_sample": True, "max_new_tokens": 9})
    )
    run("lockstep", "convert", "--ckpt-dir", own, "--output-dir", tmp_path / "shards")
    chat = {"messages": HELLO, "seed": 1}
    for folder in (own, tmp_path / "shards"):
        found = generate(
            folder, [chat, {**chat, "top_k": 90}, {"prompt": "a", "seed": 1}], "--temperature", 4
        )
        in_full = {**chat, **stated, "temperature": 4, "max_tokens": 9}
        assert found == generate(
            model, [in_full, {**in_full, "top_k": 90}, {"prompt": "a", "seed": 1, "temperature": 4}]
        )
    log = run("lockstep", "generate", "--model", own, "--chat", "a", "--top-k", 2).stderr
    assert "generation_config.json: temperature 0.3, repetition_penalty 1.5, max_tokens 9\n" in log
    assert generate(own, [chat], "--generation-config", "vllm") == generate(model, [chat])


def test_chat_prints_the_answer(model):
    [result] = generate(model, [{"messages": HELLO, "max_tokens": 9, "allowed_token_ids": [70, 71, 72]}])
    flags = ["--max-tokens", 9, "--allowed-token-ids", "70,71,72", "--dtype", "fp32", "--device", "cpu"]
    printed = run("lockstep", "generate", "--model", model, "--chat", HELLO[0]["content"], *flags).stdout
    assert printed == message_of(result)["content"] + "\n"


SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
# For each of the openai package's fields: values that change the answer, ones that do not, and refused ones.
WORKS = {
    "frequency_penalty": -2,
    "presence_penalty": -9,
    "logit_bias": {"70": 100},
    "logprobs": True,
    "max_completion_tokens": 2,
    "max_tokens": 2,
    "messages": [{"role": "developer", "content": [{"type": "text", "text": "a"}]}, user("b")],
    "model": "other",
    "n": 2,
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": SCHEMA, "strict": True},
    },
    "seed": 2,
    "stop": list("abcdefghijklmnopqrstuvwxyz"),
    "temperature": 0,
    "tools": [CLOCK],
    "top_p": 0.01,
}
IGNORED = {
    "audio": None,
    "metadata": {"a": "b"},
    "modalities": ["text"],
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "a"},
    "prompt_cache_key": "a",
    "prompt_cache_options": {"mode": "explicit"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "high",
    "response_format": {"type": "text"},
    "safety_identifier": "a",
    "service_tier": "flex",
    "store": True,
    "stream": False,
    "tool_choice": "none",
    "top_logprobs": 0,
    "user": "a",
    "verbosity": "medium",
}
REFUSED = {
    "audio": {"format": "wav", "voice": "alloy"},
    "function_call": "auto",
    "functions": [CLOCK["function"]],
    "modalities": ["text", "audio"],
    "moderation": {"model": "a"},
    "stream": True,
    "stream_options": {"include_usage": True},
    "tool_choice": "required",
    "tools": [{"type": "custom", "custom": {"name": "a"}}],
    "top_logprobs": 2,
    "verbosity": "low",
    "web_search_options": {},
}


def test_each_of_openais_fields_works_or_is_harmless_or_is_refused_by_name(model):
    known = set(completion_create_params.CompletionCreateParamsNonStreaming.__annotations__)
    base = {"model": "m", "messages": HELLO, "max_tokens": 20, "seed": 1}
    # A field that a later version of the package adds must be refused too.
    refused = {**dict.fromkeys(known - {*WORKS, *IGNORED}, "new"), **REFUSED}
    changes = [{}, *({name: value} for group in (WORKS, IGNORED, refused) for name, value in group.items())]
    results = iter(generate(model, [enveloped({**base, **change}) for change in changes], status=3))

    def answer():
        body = ChatCompletion.model_validate(next(results)["response"]["body"])
        return body.model, body.choices

    plain = answer()
    assert [name for name in WORKS if answer() == plain] == []
    assert [name for name in IGNORED if answer() != plain] == []
    for name, result in zip(refused, results, strict=True):
        assert name in error_in(result)
        assert result["response"]["status_code"] == 400


def test_a_bad_chat_gets_an_error_that_names_the_item(model):
    image = {"type": "image_url", "image_url": {"url": "a.png"}}
    broken_call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
    cases = {
        'messages[0] content part 1 has the type "image_url"': {"messages": [user(["a", image])]},
        "messages must be a list of at least one message, found []": {"messages": []},
        'messages must be a list of at least one message, found "a"': {"messages": "a"},
        "messages[1] role must be a text, found null": {"messages": [user("a"), {"content": "a"}]},
        "messages[0] has neither content nor tool_calls": {"messages": [user(None)]},
        "messages[0] content must be a text or a list of text parts, found 5": {"messages": [user(5)]},
        "messages[0] tool_calls has broken arguments": {"messages": [broken_call]},
        "either prompt or messages": {"messages": HELLO, "prompt": "a"},
        "tools is for a request with messages": {"prompt": "a", "tools": [CLOCK]},
        "echo must be false in a chat": {"messages": HELLO, "echo": True},
        "chat_template must be null": {"messages": HELLO, "chat_template": "{{ 1 }}"},
        "must not hold messages": {"messages": HELLO, "chat_template_kwargs": {"messages": []}},
        "cannot both be true": {
            "messages": HELLO,
            "continue_final_message": True,
            "add_generation_prompt": True,
        },
        'tool_choice names "clock", which is not among': {
            "messages": HELLO,
            "tools": [WEATHER],
            "tool_choice": CLOCK,
        },
        'two functions named "clock"': {"messages": HELLO, "tools": [CLOCK, CLOCK]},
        "the field messages is missing": enveloped({"prompt": "a"}),
        "the field prompt is missing": enveloped({"messages": HELLO}, "/v1/completions"),
        'found "/v1/embeddings"': enveloped({"input": "a"}, "/v1/embeddings"),
    }
    for message, result in zip(cases, generate(model, list(cases.values()), status=3), strict=True):
        assert message in error_in(result)


def scripted_choice(tmp_path, name, written, tags="added", kind="llama3", **fields):
    """The choice that comes of a model that wants to write this: a text, or a list of texts and ids."""
    tokenizer = make_tokenizer(kind, tags)
    request = {"messages": HELLO, "temperature": 0, **fields}
    plain = write_model(tmp_path / "plain", tokenizer, template(name))
    [counted] = generate(plain, [{**request, "max_tokens": 0}])
    parts = [written] if isinstance(written, str) else written
    script = [
        token for part in parts for token in (ids_of(tokenizer, part) if isinstance(part, str) else [part])
    ]
    model = write_model(
        tmp_path / "m", tokenizer, template(name), [0] * counted["usage"]["prompt_tokens"] + script
    )
    [result] = generate(model, [enveloped(request)])
    body = result["response"]["body"]
    ChatCompletion.model_validate(body)
    return body["choices"][0]


def summary(choice):
    message = choice["message"]
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])
    ]
    return message.get("reasoning_content"), message["content"], calls, choice["finish_reason"]


ARGUMENTS = '{"unit": "°C", "city": "</tool_call>"}'
TAGGED = '<tool_call>\n{"name": "weather", "arguments": {"unit": "°C", "city": "}"}}\n</tool_call>'
TAGGED_CALL = ("weather", '{"unit": "°C", "city": "}"}')
BARE = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
TOOLS = {"tools": [WEATHER, CLOCK]}
JSON_ANSWER = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
OPENED = {"chat_template_kwargs": {"open_thinking": True}}
THOUGHT = "<think>\na < b\n</think>\n\n"


@pytest.mark.parametrize("tags", ["added", "special", "text"])
@pytest.mark.parametrize(
    ("written", "fields", "wanted"),
    [
        (THOUGHT + "Yes<|call|>.", {}, ("a < b", "Yes.", [], "stop")),
        ("so\n</think>\n\nYes", OPENED, ("so", "Yes", [], "stop")),
        ("still thinking", OPENED, ("still thinking", None, [], "stop")),
        (THOUGHT + '{"a": true} and more', JSON_ANSWER, ("a < b", '{"a": true}', [], "stop")),
        ('{"a": true}', JSON_ANSWER, (None, '{"a": true}', [], "stop")),
        (
            "x</think>\n\n yes",
            {**OPENED, "structured_outputs": {"choice": [" yes", "no"]}},
            ("x", " yes", [], "stop"),
        ),
        (
            f"{THOUGHT}Let me see.\n{TAGGED}\n{TAGGED}",
            TOOLS,
            ("a < b", "Let me see.", [TAGGED_CALL] * 2, "tool_calls"),
        ),
        (
            f"{THOUGHT}{TAGGED}\n{TAGGED}",
            {**TOOLS, "tool_choice": "required"},
            ("a < b", None, [TAGGED_CALL] * 2, "tool_calls"),
        ),
        (f"{TAGGED}\n{TAGGED}", {**TOOLS, "tool_choice": WEATHER}, (None, None, [TAGGED_CALL], "stop")),
        (TAGGED, {**TOOLS, **JSON_ANSWER}, (None, None, [TAGGED_CALL], "tool_calls")),
    ],
)
def test_reasoning_and_tagged_calls_are_set_apart(tmp_path, tags, written, fields, wanted):
    assert summary(scripted_choice(tmp_path, "thinking", written, tags, **fields)) == wanted


ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
TO_WEATHER = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
BEGUN = {"messages": [user("a"), user("<think>So")], "continue_final_message": True}
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "written", "fields", "wanted"),
    [
        ("thinking", "Yes <think>a</think>", {}, (None, "Yes <think>a</think>", [], "stop")),
        ("thinking", "a<|call|>", {"skip_special_tokens": False}, (None, "a<|call|>", [], "stop")),
        ("thinking", " on</think>\n\nYes", BEGUN, ("on", "Yes", [], "stop")),
        ("thinking", TAGGED, {}, (None, TAGGED, [], "stop")),
        ("thinking", TAGGED, {**TOOLS, "tool_choice": "none"}, (None, TAGGED, [], "stop")),
        (
            "thinking",
            TAGGED * 2,
            {**TOOLS, "parallel_tool_calls": False},
            (None, None, [TAGGED_CALL], "tool_calls"),
        ),
        (
            "thinking",
            "<tool_call>{oops}</tool_call>",
            TOOLS,
            (None, "<tool_call>{oops}</tool_call>", [], "stop"),
        ),
        (
            "thinking",
            f"<tool_call>{BARE}</tool_call>",
            TOOLS,
            (None, None, [("weather", ARGUMENTS)], "tool_calls"),
        ),
        (
            "headers",
            f'<|python_tag|>{BARE}; {{"name": "clock"}}',
            TOOLS,
            (None, None, [("weather", ARGUMENTS), ("clock", "{}")], "tool_calls"),
        ),
        (
            "headers",
            '{"name": "Ada", "parameters": {}}',
            TOOLS,
            (None, '{"name": "Ada", "parameters": {}}', [], "stop"),
        ),
        (
            "headers",
            BARE,
            {**TOOLS, "tool_choice": "required"},
            (None, None, [("weather", ARGUMENTS)], "tool_calls"),
        ),
        ("channels", f"{ANALYSIS}{FINAL}Yes", {}, ("hm", "Yes", [], "stop")),
        ("channels", [f"{ANALYSIS}{FINAL}a<|", "end|>b"], {}, ("hm", "a<|end|>b", [], "stop")),
        ("channels", ANALYSIS, {}, ("hm", None, [], "stop")),
        ("channels", f'{ANALYSIS}{FINAL}{{"a": false}}!', JSON_ANSWER, ("hm", '{"a": false}', [], "stop")),
        (
            "channels",
            f"{ANALYSIS}{TO_WEATHER}{ARGUMENTS}<|call|>",
            {"tools": [WEATHER]},
            ("hm", None, [("weather", ARGUMENTS)], "tool_calls"),
        ),
    ],
)
def test_other_forms_of_reply(tmp_path, name, written, fields, wanted):
    assert summary(scripted_choice(tmp_path, name, written, **fields)) == wanted


def test_content_lacks_the_space_with_which_sentencepiece_begins_a_text(tmp_path):
    assert summary(scripted_choice(tmp_path, "brackets", "the rank", kind="llama2"))[1] == "the rank"


@pytest.mark.parametrize("name", ["thinking", "headers", "channels"])
def test_a_model_that_knows_no_tools_still_makes_valid_calls_when_it_must(tmp_path, name):
    model = write_model(tmp_path / "m", TOKENIZER, template(name))
    clock = {
        "type": "function",
        "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}},
    }
    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    hurry = {str(TOKENIZER.token_to_id(token)): 9 for token in (EOS, "</think>", "<|end|>")}
    base = {"messages": HELLO, "tools": [WEATHER, clock], "n": 16, "temperature": 2, "logit_bias": hurry}
    results = generate(model, [{**base, "tool_choice": each} for each in ("required", WEATHER, only_clock)])
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in base["tools"]}
    for result, names in zip(results, [{"weather", "clock"}, {"weather"}, {"clock"}], strict=True):
        ended = [choice["message"] for choice in result["choices"] if choice["finish_reason"] != "length"]
        calls = [call for message in ended for call in message["tool_calls"]]
        assert {call["function"]["name"] for call in calls} == names
        assert len({call["id"] for call in calls}) == len(calls)
        for call in calls:
            assert call["id"].isalnum() and len(call["id"]) == 9
            jsonschema.validate(json.loads(call["function"]["arguments"]), schemas[call["function"]["name"]])


def test_replicas_and_stages_change_no_chat(model):
    forms = [
        {},
        JSON_ANSWER,
        {"tools": [CLOCK], "tool_choice": "required"},
        {"logprobs": True, "return_token_ids": True},
    ]
    requests = [{"messages": HELLO, "max_tokens": 40, **form} for form in forms * 3]
    assert generate(model, requests, "--dp", 3, ranks=3) == generate(model, requests)


def test_a_resumed_job_keeps_its_date_and_refuses_another_template(tmp_path):
    model = write_model(
        tmp_path / "m", TOKENIZER, "{{ strftime_now('%Y-%m-%d %H:%M:%S') }}{{ messages[0].content }}"
    )
    requests = [
        {"messages": HELLO, "return_token_ids": True, "max_tokens": 30, **form}
        for form in ({}, JSON_ANSWER, {})
    ]
    (tmp_path / "in.jsonl").write_text(jsonl(requests))
    output, state = tmp_path / "out.jsonl", tmp_path / "out.jsonl.resume"
    job = ["lockstep", "generate", "--model", model, "-i", tmp_path / "in.jsonl", "-o", output, "--resume"]

    def resumed_after_one_line(**options):
        output.write_text(output.read_text().split("\n")[0] + "\n")
        run(*job, **options)
        return output.read_bytes()

    run(*job, env={"TZ": "EAST-5"})
    assert output.read_bytes() == resumed_after_one_line(env={"TZ": "WEST8"})
    state.write_text(json.dumps({**json.loads(state.read_text()), "created": 86400}))
    last = parse_jsonl(resumed_after_one_line().decode())[-1]
    assert TOKENIZER.decode(last["prompt_token_ids"]).startswith("1970-01-02 05:00:00")

    (tmp_path / "other.jinja").write_text("other")
    assert "the chat template has changed" in error_of(*job, "--chat-template", tmp_path / "other.jinja")
    assert "--max-model-len has changed" in error_of(*job, "--max-model-len", 200)
    (model / "generation_config.json").write_text('{"top_k": 3}')
    assert "generation_config.json has changed" in error_of(*job)
    (model / "chat_template.jinja").write_text("other")
    assert "the chat template has changed" in error_of(*job)


def test_a_chats_neighbours_change_nothing(model):
    requests = [
        {"messages": [user("a" * i)], "seed": i, "max_tokens": 20, "logprobs": True, "custom_id": i}
        for i in range(8)
    ]
    assert (
        unnumbered(generate(model, requests))
        == unnumbered(generate(model, requests[::-1], "--max-batch", 1))[::-1]
    )


def test_the_cpp_library_answers_as_the_program_does(tmp_path):
    model = write_model(tmp_path / "m", make_tokenizer(tags="text"), template("headers"), positions=400)
    requests = [
        {"custom_id": "a", "messages": HELLO, "temperature": 0},
        {
            "custom_id": 5,
            "messages": HELLO,
            "seed": 1,
            "tools": [CLOCK],
            "tool_choice": CLOCK,
            "max_tokens": 9,
        },
        {"custom_id": "c", "prompt": ["a", "b"], "beam_width": 2},
    ]
    printed = run("../test-bin/chat_program", model, stdin=jsonl(requests)).stdout
    greedy, constrained, refused, results = printed.split("\n", 3)
    wanted = generate(model, requests)
    assert unnumbered(parse_jsonl(results)) == unnumbered(wanted)
    assert greedy == f"|{len(ids(wanted[0])[0])}|"
    assert constrained.endswith('|"ebb"')
    assert refused.startswith("messages[0] content has a text that is not UTF-8")
