"""Continuations and perplexity, against transformers' figures and lm-evaluation-harness's own cutting."""

import gzip
import json
import math
import random
import subprocess

import openai.types
import pytest
from chat_models import BOS, EOS, error_in, ids_of, make_tokenizer, template, user, write_model
from harness import (
    FIXTURES,
    command,
    environment,
    error_of,
    expected,
    generate,
    ids,
    jsonl,
    parse_jsonl,
    run,
    summary_of,
)
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from transformers import AutoTokenizer


def sums(result):
    return [choice["cumulative_logprob"] for choice in result["choices"]]


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [("gptj", 1, []), ("gptj", 2, ["--pp", 2]), ("mamba", 2, []), ("hybrid", 2, ["--dp", 2])],
)
def test_scores_are_those_of_transformers(device, model, ranks, flags):
    cases = expected(model)["cases"]
    other = [(case["token_ids"][0] + 1) % 100 for case in cases]
    greedy = [
        {"prompt": case["prompt"], "continuations": [case["token_ids"], case["token_ids"][:1], [token]]}
        for case, token in zip(cases, other, strict=True)
    ]
    whole = cases[-1]
    cuts = [1, 16, 17, len(whole["prompt"]) - 1]
    split = [{"prompt": whole["prompt"][:cut], "continuations": [whole["prompt"][cut:]]} for cut in cuts]
    results = generate(model, greedy + split, *flags, device=device, ranks=ranks)
    for case, result in zip(cases, results, strict=False):
        assert sums(result)[:2] == pytest.approx(
            [sum(case["token_logprobs"]), case["token_logprobs"][0]], abs=1e-3
        )
        assert [choice["is_greedy"] for choice in result["choices"]] == [True, True, False]
        assert result["usage"] == {"prompt_tokens": len(case["prompt"]) + 14, "completion_tokens": 0}
    for cut, result in zip(cuts, results[len(cases) :], strict=True):
        assert sums(result) == pytest.approx([sum(whole["prompt_logprobs"][cut - 1 :])], abs=1e-3)


@pytest.mark.parametrize("model", ["pages", "mamba"])
@pytest.mark.parametrize("batch", [1, 64])
def test_the_context_is_computed_once_and_changes_no_bit(tmp_path, model, batch):
    folder = write_model(tmp_path / "m", make_tokenizer()) if model == "pages" else model
    rng = random.Random(0)
    requests = [
        {
            "prompt": rng.choices(range(100), k=600),
            "continuations": [rng.choices(range(100), k=3) for _ in range(16)],
        }
        for _ in range(3)
    ]
    results, summary = summary_of(tmp_path, folder, requests, "--max-batch", batch)
    assert summary["computed_tokens"] == 3 * (599 + 16 * 3)
    assert results == generate(folder, requests, "--no-prefix-reuse")


class Cutter(TemplateLM):
    """The harness's own joining and cutting, with the `hf` model's way to encode."""

    backend = "causal"
    loglikelihood_rolling = generate_until = None

    def __init__(self, folder):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    @property
    def eot_token_id(self):
        return self.tokenizer.bos_token_id

    def tok_encode(self, string, add_special_tokens=None):
        return self.tokenizer.encode(
            string, add_special_tokens=add_special_tokens is None and not string.startswith(BOS)
        )

    def _loglikelihood_tokens(self, requests, **_):
        return [(context, continuation) for _, context, continuation in requests]

    def cut(self, pairs):
        return self.loglikelihood(
            [Instance("loglikelihood", {}, pair, 0) for pair in pairs], disable_tqdm=True
        )


def by_prompt_logprobs(folder, pairs, ranks=1):
    requests = [
        {"prompt": context + scored, "max_tokens": 0, "prompt_logprobs": 0} for context, scored in pairs
    ]
    return [
        sum(result["prompt_logprobs"][len(context) :])
        for (context, _), result in zip(pairs, generate(folder, requests, ranks=ranks), strict=True)
    ]


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "neox"])
def test_texts_are_joined_and_cut_as_by_the_harness(tmp_path, kind):
    folder = write_model(tmp_path / "m", make_tokenizer(kind))
    text = "the rank and the other  thing,\n\n is\u00a0there\u3000 then"
    pairs = [(text[:cut], text[cut : cut + size]) for cut in range(len(text)) for size in (1, 9)]
    pairs += [(BOS + "the", " rank"), ("", BOS + "the"), ("the", EOS)]
    results = generate(
        folder, [{"prompt": a, "continuations": [b], "return_token_ids": True} for a, b in pairs], status=3
    )
    cuts = Cutter(folder).cut(pairs)
    for (context, scored), result in zip(cuts, results, strict=True):
        if scored:
            assert (result["prompt_token_ids"], ids(result)) == (context, [scored])
        else:  # The harness fails an assertion there.
            assert "merges into the prompt's last token" in error_in(result)
    assert any("spans the join" in result.get("warning", "") for result in results)
    scored = [score for result in results if "choices" in result for score in sums(result)]
    assert scored == pytest.approx(by_prompt_logprobs(folder, [cut for cut in cuts if cut[1]]), abs=1e-9)


def test_continuations_follow_messages_and_spell_no_control_token(tmp_path):
    tokenizer = make_tokenizer()
    folder = write_model(tmp_path / "m", tokenizer, template("thinking"))
    chat, end = [user("Tides?")], tokenizer.token_to_id(EOS)
    [result] = generate(folder, [{"messages": chat, "continuations": ["the moon", f"a{EOS}b", [end]]}])
    cutter = Cutter(folder)
    context = cutter.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    before = ids_of(tokenizer, context.rstrip())
    pairs = [
        (before, ids_of(tokenizer, context + "the moon")[len(before) :]),
        (ids_of(tokenizer, context), [end]),
    ]
    assert sums(result)[::2] == pytest.approx(by_prompt_logprobs(folder, pairs), abs=1e-9)
    assert end not in ids(result)[1]
    assert tokenizer.decode(ids(result)[1]).strip() == f"a{EOS}b"


def test_a_scored_chat_warns_of_its_prompt_and_not_of_an_answer(tmp_path):
    tools = [{"type": "function", "function": {"name": "clock", "strict": True}}]
    request = {"messages": [user("Tides?")], "tools": tools, "continuations": [[5]]}
    steered = {**request, "tool_choice": "required", "parallel_tool_calls": False}
    with_tools = write_model(tmp_path / "a", make_tokenizer(), template("thinking"))
    plain, forced = generate(with_tools, [request, steered])
    assert "warning" not in plain
    assert forced["warning"].endswith("have no effect: tool_choice, parallel_tool_calls")
    assert sums(forced) == sums(plain)
    [untold] = generate(write_model(tmp_path / "b", make_tokenizer(), template("turns")), [request])
    assert "does not read tools" in untold["warning"]


def test_the_envelope_logprobs_and_fields_without_effect():
    body = {"prompt": "the", "continuations": [" rank"], "logprobs": 2, "temperature": 0.5, "user": "u"}
    [result] = generate(
        "gptj", [{"method": "POST", "url": "/v1/completions", "body": body}], "--n", 3, "--echo"
    )
    answer = result["response"]["body"]
    [choice] = openai.types.Completion.model_validate(answer).choices
    assert choice.text == " rank"
    assert sum(choice.logprobs.token_logprobs) == pytest.approx(choice.cumulative_logprob, abs=1e-9)
    assert answer["warning"].endswith("have no effect: temperature")


def test_bad_continuations_are_named():
    bad = {
        "must be a list of texts": [" a", [], [1, 2]],
        r"continuations[1] has no token to score, since it is empty": [[" a", ""], [[1], []]],
        "continuations has the token id 301": [[[301]]],
        "continuations[0], if it is not a text, must be": [[{"a": 1}], [None]],
        "may hold up to 1024, found 1025": [[[1]] * 1025],
        "prompt has 1 tokens and continuations[0] has 129; this model holds 128": [[[1] * 129]],
    }
    cases = [
        (message, {"prompt": [5], "continuations": each}) for message, lists in bad.items() for each in lists
    ]
    cases += [("follow one prompt", {"prompt": ["a", "b"], "continuations": [" c"]})]
    results = generate("gptj", [request for _, request in cases], status=3)
    for (message, _), result in zip(cases, results, strict=True):
        assert message in error_in(result)


def test_truncation_fits_each_continuation():
    context = list(range(200))
    request = {"prompt": context, "continuations": [[1], [1, 2, 3]], "truncate_prompt_tokens": -1}
    [result] = generate("gptj", [request])
    assert sums(result) == pytest.approx(
        by_prompt_logprobs("gptj", [(context[-128:], [1]), (context[-126:], [1, 2, 3])]), abs=1e-9
    )


def test_generated_choices_and_beams_have_their_sum_on_request():
    case = expected("gptj")["cases"][3]
    common = {"prompt": case["prompt"], "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    plain, greedy, beams = generate(
        "gptj",
        [common, {**common, "logprobs": 0}, {**common, "logprobs": 0, "beam_width": 3, "n": 3, "echo": True}],
    )
    assert "cumulative_logprob" not in plain["choices"][0]
    assert sums(greedy) == pytest.approx([sum(case["token_logprobs"])], abs=1e-3)
    assert sums(beams) == pytest.approx(
        by_prompt_logprobs("gptj", [(case["prompt"], beam) for beam in case["beams"]]), abs=1e-9
    )


def perplexity(model, file, *flags, **options):
    arguments = ["--model", FIXTURES / model, "--input", file, "--device", "cpu", "--dtype", "fp32", *flags]
    return parse_jsonl(run("lockstep", "perplexity", *arguments, **options).stdout)


@pytest.mark.parametrize(
    ("window", "stride", "flags"),
    [(None, None, []), (7, 7, []), (8, 3, ["--dp", 2]), (5, 1, ["--tp", 2]), (1, 1, [])],
)
def test_perplexity_is_the_harnesss_rolling_log_likelihood(tmp_path, window, stride, flags):
    folder = write_model(tmp_path / "m", make_tokenizer(), positions=32)
    texts = ["the rank, é " * count for count in (20, 1, 0, 2, 3)] + [BOS + "the"]
    (tmp_path / "d.jsonl").write_text(jsonl({"text": text, "other": 1} for text in texts))
    sizes = ["--window", window, "--stride", stride] if window else []
    *documents, total = perplexity(folder, tmp_path / "d.jsonl", *sizes, *flags, ranks=2 if flags else 1)
    cutter, window, stride = Cutter(folder), window or 32, stride or 32
    for text, document in zip(texts, documents, strict=True):
        tokens = cutter.tok_encode(text)
        windows = get_rolling_token_windows(tokens, cutter.prefix_token_id, window, window - stride + 1)
        pairs = [make_disjoint_window(each) for each in windows]
        logprob = sum(by_prompt_logprobs(folder, pairs, ranks=2 if "--tp" in flags else 1))
        assert document["logprob"] == pytest.approx(logprob, abs=1e-9)
        assert (document["tokens"], document["bytes"]) == (len(tokens), len(text.encode()))
    logprob, tokens, size = (
        sum(document[key] for document in documents) for key in ("logprob", "tokens", "bytes")
    )
    assert total["perplexity"] == pytest.approx(math.exp(-logprob / tokens))
    assert total["bits_per_byte"] == pytest.approx(-logprob / size / math.log(2))


def test_a_text_file_is_one_document_however_it_is_saved(tmp_path):
    text = "the rank\n\nof é tide\n" * 400  # More than Mamba's window.
    forms = {"a.txt": text.encode(), "b.md": b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()}
    forms |= {"c.txt.gz": gzip.compress(text.encode()), "d.jsonl": json.dumps({"text": text}).encode()}
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
    first, *others = (perplexity("mamba", tmp_path / name) for name in forms)
    assert first[0]["tokens"] > first[1]["window"] == 2048
    assert others == [first] * 3


def test_each_document_of_a_stream_is_answered_before_the_next_comes():
    words = command(
        "lockstep", "perplexity", "--model", FIXTURES / "gptj", "--input", "-", "--dp", 2, ranks=2
    )
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment()
    ) as process:
        for line in (1, 2):
            print('{"text": "the rank"}', file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["line"] == line
        assert json.loads(process.communicate(timeout=60)[0])["documents"] == 2


def test_a_bad_document_is_left_out_of_the_total():
    lines = '{"custom_id": 7, "text": "the rank"}\n{"text": 3}\nnone\n{"body": "a"}\n{"text": ""}\n'
    good, *bad, empty, total = perplexity("gptj", "-", stdin=lines, status=3)
    assert [error_in(each)[:18] for each in bad] == [
        "line 2: text must ",
        "line 3: expected o",
        "line 4: expected a",
    ]
    assert (good["custom_id"], empty["tokens"], empty["perplexity"]) == (7, 0, None)
    assert (total["documents"], total["errors"], total["logprob"]) == (2, 3, good["logprob"])


@pytest.mark.parametrize(
    ("content", "flags", "status", "message"),
    [
        ("é".encode("latin-1"), [], 1, "UTF-8"),
        ("the".encode("utf-16"), [], 1, "UTF-16"),
        (b'{"text": "a"}\n', [], 1, "Name a file of JSON Lines .jsonl"),
        (b"a", ["--window", 129], 2, "the window has 129 tokens; this model holds 128"),
        (b"a", ["--window", 8, "--stride", 9], 2, "--stride must be at most the window"),
    ],
)
def test_perplexity_names_what_is_wrong(tmp_path, content, flags, status, message):
    (tmp_path / "d.txt").write_bytes(content)
    assert message in error_of(
        "lockstep",
        "perplexity",
        "--model",
        FIXTURES / "gptj",
        "--input",
        tmp_path / "d.txt",
        *flags,
        status=status,
    )
