"""Structured output. The jsonschema package, Pydantic and Python's `re` say what is valid."""

import json
import os
import random
import re
import shutil

import jsonschema
import pytest
from chat_models import CLOCK, EOS, error_in, ids_of, make_tokenizer, template, user, write_model
from harness import FIXTURES, error_of, generate, ids, unnumbered
from schemas import (
    BOOLEAN,
    FORMATS,
    INTEGER,
    MODELS,
    SCHEMAS,
    TREE,
    Loose,
    array,
    closed,
    random_schema,
    string,
)

TOKENIZER = make_tokenizer()
RANDOM_SCHEMAS = int(os.environ.get("LOCKSTEP_RANDOM_SCHEMAS", "400"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("structured") / "m", TOKENIZER, template("turns"))


@pytest.fixture(scope="module", params=["llama3", "llama2", "sentencepiece"])
def any_model(request, tmp_path_factory):
    """Byte-level, and SentencePiece's two kinds of file. Each vocabulary is padded."""
    folder = tmp_path_factory.mktemp("structured") / "m"
    if request.param != "sentencepiece":
        return write_model(folder, make_tokenizer(request.param))
    write_model(folder, make_tokenizer("llama2"))
    (folder / "tokenizer.json").unlink()
    for name in ("tokenizer.model", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "tokenizers" / "sentencepiece" / name, folder)
    return folder


def hurry(model):
    """Biases that make a random model close its strings, lists and outputs before long."""
    vocab = json.loads((model / "config.json").read_text())["vocab_size"]
    spelled = generate(
        model, [{"prompt": [1], "max_tokens": 1, "allowed_token_ids": [token]} for token in range(vocab)]
    )
    texts = [result["choices"][0]["text"] for result in spelled]
    strength = {'"': 9, "]": 3, "}": 3, ",": 3, "\\": 6, "@": 6, ".": 4, "": 3}
    return json.dumps({token: strength[text] for token, text in enumerate(texts) if text in strength})


def asking(kind, value, **fields):
    return {"prompt": [1], "structured_outputs": {kind: value}, **fields}


def hot(model, requests, n=24, **options):
    return generate(
        model,
        requests,
        "--temperature",
        3,
        "--n",
        n,
        "--max-tokens",
        400,
        "--logit-bias",
        hurry(model),
        **options,
    )


def finished(result):
    return [choice["text"] for choice in result["choices"] if choice["finish_reason"] == "stop"]


def assert_valid(text, schema):
    validator = jsonschema.Draft202012Validator
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))
    json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False).encode()  # No half of a surrogate pair.


def is_valid(text, schema):
    try:
        assert_valid(text, schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def test_every_finished_output_is_valid(any_model):
    assert set(FORMATS) <= set(jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers)
    for schema, result in zip(
        SCHEMAS, hot(any_model, [asking("json", each) for each in SCHEMAS]), strict=True
    ):
        assert len(set(finished(result))) >= 2, schema
        for text in finished(result):
            assert_valid(text, schema)


def test_pydantic_reads_what_its_schemas_give(any_model):
    classes = [*MODELS, Loose]
    results = hot(any_model, [asking("json", each.model_json_schema()) for each in classes])
    for each, result in zip(classes, results, strict=True):
        assert finished(result) and "warning" not in result
        for text in finished(result):
            assert_valid(text, each.model_json_schema())
            assert each is Loose or each.model_validate_json(text)


def test_random_schemas_are_enforced_or_refused(model):
    rng = random.Random(0)
    schemas = [random_schema(rng) for _ in range(RANDOM_SCHEMAS)]
    results = hot(model, [asking("json", schema) for schema in schemas], n=6, status=3)
    for schema, result in zip(schemas, results, strict=True):
        if "error" in result:
            assert re.search("cannot be enforced|no value satisfies", error_in(result)), schema
        for text in [] if "error" in result else finished(result):
            assert is_valid(text, schema), (text, schema)
    assert sum("error" not in result and bool(finished(result)) for result in results) > 0.7 * len(schemas)


REGEXES = [
    r"\(\d{3}\) \d{3}-\d{4}",
    r"(yes|no|)(, (ja|né|是))*!?",
    r"^[^\W\d]{2,4}\s\S.$",
    r"[]a-c\-]+?x{2}y{,2}{z}",
    r"(?P<year>19|20)\d\d\u00e9\x41[😀-🙏]",
    r"(?=.*b)(?!a)[ab]{3}",
]


def test_regexes_choices_and_grammars(any_model):
    choices = ["yes", "yes!", " no", 'a"\\\n|', "大小"]
    sums = 'root ::= term ("+" term){0,2}\nterm ::= [0-9] | "(" root ")" | "é"'
    requests = [
        *(asking("regex", each) for each in REGEXES),
        asking("choice", choices, n=200),
        asking("grammar", sums),
    ]
    *matched, chosen, summed, any_json = hot(
        any_model, [*requests, {"prompt": [1], "response_format": {"type": "json_object"}}]
    )
    for regex, result in zip(REGEXES, matched, strict=True):
        assert len(set(finished(result))) >= 2
        assert [text for text in finished(result) if not re.fullmatch(regex, text)] == []
    assert set(finished(chosen)) == set(choices)
    assert len(set(finished(summed))) > 5
    for text in finished(summed):
        assert re.fullmatch(r"[\d+()é]+", text) and compile(text, "sum", "eval")
    assert {type(json.loads(text)) for text in finished(any_json)} == {dict}


# Texts that a model might try to write: some valid and some not.
ATTEMPTS = [
    (
        closed(a=INTEGER, b=array(string())),
        [
            '{"a":-1,"b":[]}',
            '{ "a": 0, "b": ["", "x"] }',
            json.dumps({"a": 1, "b": ["é🙂\n"]}, indent=4),
            '{"a": 1}',
            '{"a": 01, "b": []}',
        ],
    ),
    (
        closed([], a=INTEGER, b=INTEGER, c=INTEGER),
        ["{}", '{"b": 1}', '{"a": 1, "c": 2}', '{"a": 1,}', '{,"b": 1}'],
    ),
    (
        closed(a=BOOLEAN) | {"additionalProperties": INTEGER},
        ['{"a": true, "ab": 1}', '{"a": true, "a": 1}', '{"a": true, "\\u0061": 1}'],
    ),
    (string(minLength=2, maxLength=3), ['"é\\n\\""', '"\\ud83d\\ude42"', '"🙂🙂🙂"', '"abcd"', '"a\tb"']),
    (
        string(minLength=2, maxLength=2),
        ['"\\u00e9\\\\"', '"\\u00e9"', '"a\\x"', '"\\n\\n\\n"', '"a\\"', '"a\\u00"'],
    ),
    (string(pattern="\\S"), ['"two words"', '" "']),
    (string(pattern="^https://"), ['"https://a.b/c"', '"http://a"']),
    (string(format="date"), ['"2024-02-29"', '"2000-02-29"', '"1900-02-29"', '"2023-04-31"', '"1999-12-31"']),
    (
        string(format="uri"),
        ['"http://localhost:27017/a?b"', '"https://GitHub.com"', '"http://127.0.0.1/"', '"a b"'],
    ),
    (string(pattern="^[\\w\\W]{2}$"), ['"é\\n"', '"é"']),
    ({"type": "number", "minimum": 0, "exclusiveMaximum": 1e11}, ["99999999999", "99999999999.999999"]),
    ({"enum": list(range(200))}, ["1", "10", "199", "200"]),
    (
        {"anyOf": [closed(t=string(maxLength=4), k={"const": 1}), closed(t=string(), k={"const": 2})]},
        [json.dumps({"t": text, "k": k}) for text in ("a\nb", 'a\n"bc') for k in (1, 2)],
    ),
    (string(format="ipv6"), ['"::1"', '"fe80::1:2"', '"1::2::3"']),
    ({"type": "number"}, ["-0.5e+10", "0", "1.", ".5"]),
    (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 10.5},
        ["0", "0.0", "0.01", "10", "10.5", "10.50", "10.51"],
    ),
    ({"type": "integer", "minimum": -3, "multipleOf": 3}, ["-3", "-6", "0", "123", "124"]),
    ({"enum": ["a/b", 2]}, ['"a/b"', "2", '"a"']),
    (TREE, ['{"v": true, "kids": [{"v": false, "kids": []}, {"v": true}]}', '{"v": true, "kids": [{}]}']),
    (
        {"prefixItems": [INTEGER, BOOLEAN], "maxItems": 3},
        ["[]", "[1]", "[1, true]", '[1, true, "x"]', "[1, 2]", "[1, true, 1, 1]"],
    ),
    (array(INTEGER, minItems=2, maxItems=3), ["[1]", "[1, 2]", "[1, 2, 3]", "[1, 2, 3, 4]"]),
]


def test_a_model_may_write_what_is_valid_and_nothing_else(tmp_path):
    cases = [(schema, text) for schema, texts in ATTEMPTS for text in texts]
    script, requests = [0], []
    for schema, text in cases:
        requests.append(asking("json", schema, prompt=[0] * len(script)))
        script += ids_of(TOKENIZER, text + EOS)
    results = generate(
        write_model(tmp_path / "m", TOKENIZER, script=script),
        requests,
        "--temperature",
        0,
        "--max-tokens",
        64,
    )
    written = [(text, finished(result) == [text]) for (_, text), result in zip(cases, results, strict=True)]
    assert written == [(text, is_valid(text, schema)) for schema, text in cases]


def test_bytes_never_add_up_to_a_surrogate(tmp_path):
    tokenizer = make_tokenizer("llama2")
    surrogate = [tokenizer.token_to_id(f"<0x{byte}>") for byte in ("22", "ED", "A0", "80", "22")]
    model = write_model(tmp_path / "m", tokenizer, script=[0, *surrogate])
    requests = [
        asking("json", string(maxLength=1)),
        asking("json", string()),
        asking("grammar", "root ::= [^a]{3}"),
    ]
    for result in generate(model, requests, "--temperature", 0):
        assert ids(result)[0][:2] == surrogate[:2]
        assert ids(result)[0][2] != surrogate[2]


def test_white_space_is_bounded(model):
    spaces = {
        token: 100 for token in range(TOKENIZER.get_vocab_size()) if TOKENIZER.decode([token]).isspace()
    }
    schema = closed(a=array(BOOLEAN, minItems=1, maxItems=1))
    requests = [
        {"prompt": [1], "structured_outputs": {"json": schema, "disable_any_whitespace": each}}
        for each in (False, True)
    ]
    loose, compact = generate(model, requests, "--logit-bias", json.dumps(spaces), "--max-tokens", 300)
    assert_valid(*finished(loose), schema)
    assert finished(compact) in (['{"a": [true]}'], ['{"a": [false]}'])


def doubling(levels):
    """A short schema that unfolds into 2 ** levels cases."""
    return {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(levels)]}


def test_what_cannot_be_enforced_fails_its_own_request_by_name(model):
    chain = {"$defs": {str(i): array({"$ref": f"#/$defs/{i + 1}"}) for i in range(3000)}, "$ref": "#/$defs/0"}
    schemas = {
        "not at #/properties/a cannot be enforced": closed(a={"not": INTEGER}),
        **{
            f"{name} at # cannot": {name: {}}
            for name in ("if", "contains", "dependentRequired", "unevaluatedProperties")
        },
        "uniqueItems at # can be enforced only": array(string(), uniqueItems=True),
        "multipleOf at #/items can be enforced only": array({"type": "number", "multipleOf": 0.01}),
        'format at # is "regex", which cannot': string(format="regex"),
        "oneOf at # cannot be enforced": {"oneOf": [INTEGER, {"type": "number"}]},
        "minProperties at # cannot": {"type": "object", "minProperties": 2},
        "pattern at # is refused: it has a back reference": string(pattern=r"(a)\1"),
        "pattern at # cannot be enforced beside this maxLength": string(pattern="^[a-z]+$", maxLength=9000),
        "exclusiveMinimum at # cannot be enforced": {
            "type": "number",
            "exclusiveMinimum": 0,
            "maximum": 1e-9,
        },
        "$ref at # must point into this schema": {"$ref": "https://example.com/a.json"},
        'found "#/$defs/absent"': {"$ref": "#/$defs/absent"},
        "leads back to itself": {"$ref": "#"},
        "type at # must be null, boolean": {"type": "text"},
        "required at #/properties/a must be a list of texts, found true": closed(a={"required": True}),
        "maxLength at # must be a whole number": string(maxLength="9"),
        "no value satisfies the schema": {"type": "integer", "minimum": 3, "maximum": 2},
        "that are not required; the limit is 500": closed([], **{f"k{i}": BOOLEAN for i in range(501)}),
        "not valid JSON": "{",
        "bytes; the limit is 262144": {"enum": list(map(str, range(50000)))},
        "passes the limit of": doubling(20),
        "nest deeper than the limit": chain,
    }
    cases = {
        **{message: asking("json", schema) for message, schema in schemas.items()},
        "a lookbehind, which cannot": asking("regex", "(?<=a)b"),
        "a word boundary, which cannot": asking("regex", r"\ba"),
        "a ( that is never closed": asking("regex", "(a"),
        "more than 4096 states": asking("regex", "[ab]*a[ab]{30}"),
        "Lookahead assertion is not supported": asking("grammar", 'root ::= Regex("(?!a).")'),
        "more than the limit of 300 items": asking("grammar", "root ::= " + '("|" | "a")? ' * 301),
        'Rule "b" is not defined': asking("grammar", "root ::= b"),
        "choice must be a list of at least one text": asking("choice", []),
        '"whitespace_pattern", which is not supported': asking("whitespace_pattern", " "),
        "cannot be given together with": asking("regex", "a", response_format={"type": "json_object"}),
        "json_schema.schema must be a JSON schema": {
            "prompt": [1],
            "response_format": {"type": "json_schema"},
        },
        'response_format has "schema"': {
            "prompt": [1],
            "response_format": {"type": "json_object", "schema": {}},
        },
        "the grammar allows no next token": asking("choice", ["a"], allowed_token_ids=ids_of(TOKENIZER, "b")),
    }
    *refused, good = generate(model, [*cases.values(), asking("choice", ["a"])], status=3)
    for message, result in zip(cases, refused, strict=True):
        assert message in error_in(result)
    assert finished(good) == ["a"]
    assert "needs a tokenizer" in error_in(generate("llama3", [asking("choice", ["a"])], status=3)[0])


def test_a_grammar_of_only_the_empty_text_still_scores_its_prompt(model):
    scored = {"prompt": [1, 2, 3], "prompt_logprobs": 0}
    empty = [asking("regex", "^$", **scored, beam_width=width) for width in (1, 2)]
    *results, plain = generate(model, [*empty, {**scored, "max_tokens": 0}])
    assert [(finished(r), r["prompt_logprobs"]) for r in results] == [([""], plain["prompt_logprobs"])] * 2


def test_a_grammar_beside_tools_takes_no_escape_for_a_character(model):
    [backslash] = ids_of(TOKENIZER, "\\")
    request = {"messages": [user("a")], "tools": [CLOCK], "chat_template_kwargs": {"enable_thinking": False}}
    request.update(structured_outputs={"grammar": r'root ::= "a" [^\\]{3}'}, logit_bias={backslash: 100}, n=8)
    assert all(backslash not in tokens for tokens in ids(generate(model, [request])[0]))


def test_a_key_that_is_no_keyword_is_named_in_a_warning(model):
    [result] = generate(
        model, [asking("json", {"type": "boolean", "maxlength": 3, "x-order": 1, "title": "a"})]
    )
    assert result["warning"].endswith("have no effect: maxlength")


def test_nothing_but_the_grammar_ends_an_output(model):
    [a], [end] = ids_of(TOKENIZER, "a"), ids_of(TOKENIZER, EOS)
    letters = {"allowed_token_ids": [a, end]}
    requests = [
        asking("regex", "a{3}", **letters, max_tokens=3),
        asking("regex", "a{3}", **letters, stop="aa", ignore_eos=True, min_tokens=9),
        asking("regex", "a{3}b?", **letters, include_stop_str_in_output=True, skip_special_tokens=False),
        asking("regex", "a+", **letters, min_tokens=3, logit_bias={end: 100}),
        asking("choice", [""]),
    ]
    results = generate(model, requests)
    assert [ids(result)[0] for result in results] == [[a] * 3] * 2 + [[a, a, a, end]] * 2 + [[]]
    assert [finished(result) for result in results] == [["aaa"]] * 4 + [[""]]
    assert results[1]["warning"] == "stop has no effect on structured output"
    [result] = generate(model, [asking("regex", "ab|ba", stop_token_ids=[a], logit_bias={a: 100})])
    assert finished(result) in (["ab"], ["ba"])


RECORD = closed(
    a={"enum": ["x", "é"]},
    b=array({"type": "integer", "minimum": 0, "maximum": 99}, maxItems=2),
    c=string(maxLength=3),
)
WAYS = [
    {"temperature": 0},
    {"n": 3, "temperature": 2},
    {"top_k": 3},
    {"top_p": 0.8, "min_p": 0.01},
    {"beam_width": 3, "n": 3},
    {"repetition_penalty": 1.5, "frequency_penalty": 1},
]
MIXED = [
    {"custom_id": i, "seed": i, "max_tokens": 150, "logprobs": 2, **asking("json", RECORD, **way)}
    for i, way in enumerate(WAYS)
] + [{"custom_id": "free", "prompt": [1, 2], "seed": 0}]


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_works_with_every_way_of_decoding_whatever_the_batch(model, device, ranks):
    together = generate(model, MIXED, "--deterministic", device=device, ranks=ranks)
    alone = generate(model, MIXED[::-1], "--deterministic", "--max-batch", 1, device=device, ranks=ranks)
    assert unnumbered(together) == unnumbered(alone)[::-1]
    assert list(map(ids, together)) == list(map(ids, generate(model, MIXED)))
    for way, result in zip(WAYS, together, strict=False):
        assert len(set(map(tuple, ids(result)))) == len(finished(result)) == way.get("n", 1)
        for text in finished(result):
            assert_valid(text, RECORD)


def test_stages_and_replicas_change_nothing():
    vocab = ["--tokenizer", FIXTURES / "gptj"]
    requests = [{**request, "max_tokens": 100} for request in MIXED]
    assert generate("gptj", requests, *vocab, "--pp", 2, "--dp", 2, ranks=4) == generate(
        "gptj", requests, *vocab
    )


def test_log_probabilities_stay_the_models_own(model):
    results = generate(model, MIXED[:-1])
    choices = [choice for result in results for choice in result["choices"]]
    scoring = [
        {"prompt": [1, *choice["token_ids"]], "max_tokens": 0, "prompt_logprobs": 2} for choice in choices
    ]
    for choice, scored in zip(choices, generate(model, scoring), strict=True):
        assert choice["logprobs"]["token_logprobs"] == scored["prompt_logprobs"][1:]
        assert choice["logprobs"]["top_token_ids"] == scored["prompt_top_token_ids"][1:]


def test_a_schema_file_is_the_default_for_chats_and_completions(tmp_path, model):
    schema = closed(z=BOOLEAN, a={"const": "é"})
    path = tmp_path / "schema.json"
    path.write_bytes(
        json.dumps(schema, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    )
    requests = [
        {"messages": [user("a")], "chat_template_kwargs": {"enable_thinking": False}},
        {"prompt": "a"},
        asking("choice", ["own"]),
        {"prompt": "a", "guided_choice": ["old"]},
        {"prompt": "a", "response_format": {"type": "text"}, "seed": 1},
    ]
    chat, completion, own, old, free = generate(model, requests, "--json-schema", path, "--max-tokens", 200)
    for text in (chat["choices"][0]["message"]["content"], *finished(completion)):
        assert list(json.loads(text)) == ["z", "a"]
    assert finished(own) + finished(old) == ["own", "old"]
    assert ids(free) == ids(generate(model, [{"prompt": "a", "seed": 1, "max_tokens": 200}])[0])

    job = ["lockstep", "generate", "--model", model, "--input", "-", "--json-schema", path]
    path.write_text(json.dumps({"name": "wrapped", "schema": {"not": BOOLEAN}}))
    assert "not at # cannot be enforced" in error_of(*job)
    assert "expected an ordinary file" in error_of(*job[:-1], "/dev/stdin", status=2)
    path.write_text("{")
    assert "schema.json: not valid JSON" in error_of(*job, status=2)
