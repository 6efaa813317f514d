"""The Python package, on the built program."""

import itertools
import json
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
from chat_models import CLOCK, make_tokenizer, template, user, write_model
from harness import BUILD, ENVIRONMENT, FIXTURES, ROOT, environment, expected, generate
from jobs import wait_until
from transformers import AutoTokenizer

sys.path.insert(0, str(ROOT / "python"))
from lockstep import LockstepError, LockstepWarning, RequestError, pipeline, run_batch  # noqa: E402

GPTJ = FIXTURES / "gptj"
OPTIONS = {"device": "cpu", "dtype": "fp32", "temperature": 0, "max_tokens": 12, "ignore_eos": True}
CASES = expected("gptj")["cases"]


@pytest.fixture(autouse=True)
def built_program(monkeypatch):
    for name, value in {**ENVIRONMENT, "LOCKSTEP_PROGRAM": str(BUILD / "bin" / "lockstep")}.items():
        monkeypatch.setenv(name, value)


def token_ids(pipe, prompts):
    return [result["choices"][0]["token_ids"] for result in pipe.generate([{"prompt": p} for p in prompts])]


@pytest.mark.parametrize("tp", [1, 2])
def test_the_model_stays_loaded_between_calls(tmp_path, tp):
    model = shutil.copytree(GPTJ, tmp_path / "a folder; $name")
    texts = ["Tell me about tides.", "Größe:\n大小 🙂"]
    results = generate("gptj", [{"prompt": text, "max_tokens": 5, "temperature": 0} for text in texts])
    continued = [result["choices"][0]["text"] for result in results]
    with pipeline(model, tp=tp, **OPTIONS) as pipe:
        shutil.rmtree(model)
        assert token_ids(pipe, [case["prompt"] for case in CASES]) == [case["token_ids"] for case in CASES]
        assert pipe(texts, max_tokens=5) == continued
        assert pipe(texts[0], max_tokens=5) == continued[0]
        assert pipe([]) == []
    with pytest.raises(LockstepError, match="closed"):
        pipe(texts)


def test_n_gives_that_many_texts_for_each_prompt():
    sampled = {"temperature": 1, "max_tokens": 12, "ignore_eos": True, "seed": 5}
    results = generate("gptj", [{"prompt": prompt, "n": 3, **sampled} for prompt in "ab"])
    texts = [choice["text"] for result in results for choice in result["choices"]]
    assert len(set(texts)) == 6
    with pipeline(GPTJ, **OPTIONS) as plain, pipeline(GPTJ, n=3, **OPTIONS) as three:
        assert plain(["a", "b"], n=3, **sampled) == three(["a", "b"], **sampled) == texts
        assert plain("a", n=3, **sampled) == three("a", **sampled) == texts[:3]
        assert three("a", n=1, **sampled) == texts[0]


def test_too_few_beams_are_not_mixed_with_the_next_prompts():
    all_but_one = [[token] for token in range(301) if token != 5]
    with pipeline(GPTJ, **OPTIONS) as pipe, pytest.raises(LockstepError, match="n is 2, but .* only 1"):
        pipe(["a", "b"], n=2, beam_width=2, bad_words=all_but_one)


def test_lists_and_dictionaries_work_as_defaults_as_they_do_in_a_call():
    prompt, output = CASES[0]["prompt"], CASES[0]["token_ids"]
    with pipeline(GPTJ, **OPTIONS) as plain:
        [whole] = plain([prompt])
        for name, value, neutral in [
            ("stop", ["never\n", whole[2:4]], []),
            ("stop_token_ids", (output[1],), []),
            ("bad_words", ["never", output[:2]], []),
            ("logit_bias", {output[0]: -100}, {}),
        ]:
            with pipeline(GPTJ, **OPTIONS, **{name: value}) as pipe:
                assert pipe([prompt]) == plain([prompt], **{name: value}) != [whole]
                assert pipe([prompt], **{name: None}) == pipe([prompt])
                assert pipe([prompt], **{name: neutral}) == [whole]


def test_the_engines_warnings_are_pythons(tmp_path):
    profile = json.loads((FIXTURES / "profile-v1.json").read_text())
    profile["entries"] = [{**entry, "device": "another"} for entry in profile["entries"]]
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    with pytest.warns(LockstepWarning, match="tune again to use it") as at_load:
        pipe = pipeline(GPTJ, gemm_profile=tmp_path / "profile.json", **OPTIONS)
    with pipe:
        with pytest.warns(LockstepWarning, match="length_penalty has no effect") as in_call:
            pipe(["a", "b"], length_penalty=2)
        assert [warning.filename for warning in [*at_load, *in_call]] == [__file__] * 2
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            pipe("a")


@pytest.mark.parametrize("variables", [{"SLURM_PROCID": "1"}, {"PMI_RANK": "1", "PMI_SIZE": "2"}], ids=str)
def test_a_task_of_a_larger_job_has_a_pipeline_of_its_own(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pipeline(GPTJ, **OPTIONS) as pipe:
        assert token_ids(pipe, [CASES[0]["prompt"]]) == [CASES[0]["token_ids"]]


def test_more_requests_than_a_pipe_holds_and_several_threads():
    with pipeline(GPTJ, **OPTIONS) as pipe, ThreadPoolExecutor(2) as threads:
        answers = list(threads.map(lambda case: token_ids(pipe, [case["prompt"]] * 4000), CASES[:2]))
    assert answers == [[case["token_ids"]] * 4000 for case in CASES[:2]]


def test_a_bad_request_raises_the_engines_words_and_the_pipeline_goes_on():
    with pipeline(GPTJ, **OPTIONS) as pipe:
        with pytest.raises(LockstepError, match="^request 1: prompt has the token id 301"):
            pipe([[1], [301]])
        [record] = pipe.generate([{"prompt": "a", "max_new_tokens": 3}], keep_errors=True)
        assert 'unknown field "max_new_tokens"' in record["error"]["message"]
        assert token_ids(pipe, [CASES[0]["prompt"]]) == [CASES[0]["token_ids"]]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (FIXTURES / "nowhere", {}, "there is no folder"),
        (GPTJ, {"tp": 5}, "5 ranks"),
        (GPTJ, {"dtype": "fp64"}, "--dtype: expected auto, fp32"),
        (GPTJ, {"stop": [1]}, "^stop must be a string or a list of strings"),
    ],
)
def test_a_failure_to_load_raises_the_engines_words(model, options, message):
    with pytest.raises(LockstepError, match=message):
        pipeline(model, **options)


def test_a_missing_program_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("LOCKSTEP_PROGRAM", str(tmp_path / "absent"))
    with pytest.raises(LockstepError, match="cannot start .*absent"):
        pipeline(GPTJ)


def chat_model(tmp_path, template):
    model = shutil.copytree(GPTJ, tmp_path / "chat")
    config = {"chat_template": template, "bos_token": {"content": "<|endoftext|>"}}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    return pipeline(model, **OPTIONS)


def test_messages_go_through_the_chat_template(tmp_path):
    template = (
        "{{ bos_token }}{% for m in messages %}\n{{ m.role }}: {{ m.content }}\n  {% endfor %}\n"
        "{% if add_generation_prompt %}bot:{% endif %}"
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tides?"}]
    with chat_model(tmp_path, template) as pipe:
        requests = [{"prompt": messages}, {"prompt": "<|endoftext|>system: Be brief.\nuser: Tides?\nbot:"}]
        chat, text = pipe.generate([{**request, "prompt_logprobs": 0} for request in requests])
        assert chat["prompt_logprobs"] == text["prompt_logprobs"]
        assert [pipe(messages)] == pipe([messages]) == [text["choices"][0]["text"]]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_chat_template_that_cannot_be_used_says_why(tmp_path, template, message):
    with chat_model(tmp_path, template) as pipe, pytest.raises(LockstepError, match=message):
        pipe([{"role": "user", "content": "Tides?"}])


def test_chat_fields_work_in_a_call_and_as_defaults(tmp_path):
    model = write_model(tmp_path / "m", make_tokenizer(), template("thinking"), positions=400)
    chat, plain = [user("Tides?")], {"chat_template_kwargs": {"enable_thinking": False}}
    choice = {"structured_outputs": {"choice": ["ebb"]}}
    with pipeline(model, device="cpu", add_special_tokens=True, **plain, **choice) as pipe:
        assert pipe([chat, "a"]) == ["ebb", "ebb"]
        assert pipe(chat, structured_outputs={"regex": "flow"}) == "flow"
        assert pipe(chat, tools=[CLOCK], tool_choice=CLOCK) == ""
        with pytest.warns(LockstepWarning, match="ended within its reasoning"):
            assert pipe(chat, chat_template_kwargs={"open_thinking": True}, max_tokens=1) == ""
        [result] = pipe.generate(
            [{"messages": chat, "response_format": {"type": "text"}, "ignore_eos": True}]
        )
    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(
        chat, add_generation_prompt=True, enable_thinking=False
    )["input_ids"]
    assert result["usage"] == {"prompt_tokens": len(prompt), "completion_tokens": 400 - len(prompt)}


@pytest.mark.parametrize("add", [False, True])
def test_add_special_tokens_may_be_a_default(tmp_path, add):
    model = shutil.copytree(FIXTURES / "gptj", tmp_path / "model")
    (model / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "GPTNeoXTokenizer", "add_bos_token": true}'
    )
    with pipeline(model, device="cpu", add_special_tokens=add) as pipe:
        assert pipe.generate([{"prompt": "a"}])[0]["usage"]["prompt_tokens"] == 1 + add


def test_a_default_that_a_call_would_refuse_is_not_taken_for_text():
    with pytest.raises(TypeError, match="set"):
        pipeline(FIXTURES / "gptj", device="cpu", stop={"a", "b"})


def test_generators_and_numpy_values():
    prompts = [case["prompt"] for case in CASES]
    with pipeline(
        GPTJ,
        **{**OPTIONS, "max_tokens": np.int64(12)},
        tp=np.int64(1),
        logit_bias={np.int32(1): np.float32(0)},
    ) as pipe:
        texts = pipe(prompts)
        assert pipe(np.array(prompt) for prompt in prompts) == texts
        assert (
            pipe(np.array([prompts[3]] * 2), temperature=np.float32(0), ignore_eos=np.True_) == [texts[3]] * 2
        )
        assert pipe([list(np.array(prompts[2]))]) == [texts[2]]
        assert pipe(np.array(["a", "b"])) == pipe(pandas.Series(["a", "b"], index=[5, 4])) == pipe(["a", "b"])
        with pytest.raises(TypeError, match="found a table"):
            pipe(pandas.DataFrame({"prompt": ["a"]}))


def test_a_stream_yields_from_an_endless_input_and_may_be_nested_or_dropped():
    taken = itertools.count()
    endless = (CASES[next(taken) % 2]["prompt"] for _ in itertools.count())
    with pipeline(GPTJ, **OPTIONS) as pipe:
        for index, result in enumerate(itertools.islice(pipe.stream(endless), 50)):
            assert result["choices"][0]["token_ids"] == CASES[index % 2]["token_ids"]
            assert token_ids(pipe, [CASES[2]["prompt"]]) == [CASES[2]["token_ids"]]
        halves = pipe.stream([case["prompt"] for case in CASES], max_tokens=6)
        rest = pipe.stream(
            case["prompt"] + half["choices"][0]["token_ids"] for case, half in zip(CASES, halves, strict=True)
        )
        assert [result["choices"][0]["token_ids"][:6] for result in rest] == [
            case["token_ids"][6:] for case in CASES
        ]


def test_an_exception_in_the_callers_generator_leaves_the_pipeline_working():
    with pipeline(GPTJ, **OPTIONS) as pipe:
        with pytest.raises(ZeroDivisionError):
            pipe([1 // i] for i in range(99, -1, -1))
        assert token_ids(pipe, [CASES[0]["prompt"]]) == [CASES[0]["token_ids"]]


def test_errors_name_the_callers_index_and_good_results_are_kept():
    with pipeline(GPTJ, **OPTIONS) as pipe:
        good = pipe("a")
        prompts = ["a", [301], float("nan"), None, b"a", "a"]
        with pytest.warns(LockstepWarning, match="4 prompt.s. failed.* request 1: prompt has the token id"):
            assert pipe(prompts, keep_errors=True) == [good, None, None, None, None, good]
        with pytest.warns(LockstepWarning):
            assert pipe([[301], "a"], keep_errors=True, n=2) == [None, None, good, good]
        with pytest.raises(RequestError) as raised:
            pipe.generate(prompts)
        results = raised.value.results
        assert raised.value.index == 1 and results[5]["choices"][0]["text"] == good
        assert [result["custom_id"] for result in results] == list("012345")
        assert results[2]["error"]["message"] == "request 2: prompt must be a value of JSON, found nan"
        assert len(pipe.generate([[301]] * 200, keep_errors=True)) == 200
        stream = pipe.stream(prompts)
        assert next(stream)["choices"][0]["text"] == good
        with pytest.raises(RequestError, match="^request 1: "):
            next(stream)


def test_vllms_keywords():
    theirs = {
        "tensor_parallel_size": 2,
        "max_model_len": 100,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "trust_remote_code": True,
        "gpu_memory_utilization": 0.5,
        "disable_custom_all_reduce": True,
        "cpu_offload_gb": 0,
        "quantization": None,
    }
    case = CASES[4]
    with pipeline(model=GPTJ, device="cpu", dtype="float32", **theirs) as pipe:
        params = [{"temperature": 0, "max_tokens": size, "top_k": -1, "ignore_eos": True} for size in (3, 5)]
        results = pipe.generate([{"prompt_token_ids": case["prompt"]}] * 2, params, use_tqdm=False)
        assert [result["choices"][0]["token_ids"] for result in results] == [
            case["token_ids"][:3],
            case["token_ids"][:5],
        ]
        assert pipe([case["prompt"]], sampling_params=params[0]) == [results[0]["choices"][0]["text"]]
        with pytest.raises(LockstepError, match="--max-model-len holds 100"):
            pipe("a", max_tokens=100)
        with pytest.raises(LockstepError, match="1 prompts, but 2 sampling_params"):
            pipe.generate("a", params)
    with pytest.raises(LockstepError, match="different values"):
        pipeline(GPTJ, tp=1, tensor_parallel_size=2)


def test_the_bar_is_shown_only_where_it_is_wanted(capsys):
    with pipeline(GPTJ, **OPTIONS) as pipe:
        pipe(["a"] * 3)
        assert capsys.readouterr().err == ""
        pipe(["a"] * 3, progress=True)
        assert "3/3" in capsys.readouterr().err


def test_a_batch_that_is_killed_resumes_to_an_unbroken_runs_results(tmp_path):
    program = f"""import lockstep
prompts = ([i % 400] for i in range(20000))
lockstep.run_batch({str(GPTJ)!r}, prompts, "out.jsonl", resume=True, device="cpu", stop=["e", "a"])"""
    env = environment({"PYTHONPATH": ROOT / "python"})
    output = tmp_path / "out.jsonl"
    process = subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=env, stderr=subprocess.PIPE)
    wait_until(lambda: output.exists() and output.stat().st_size, process).kill()
    process.communicate()
    prompts, options = [[i % 400] for i in range(20000)], {"device": "cpu", "stop": ["e", "a"]}
    with pytest.raises(LockstepError, match="exists"):
        run_batch(GPTJ, prompts, output, **options)
    with pytest.raises(LockstepError, match="the input has changed"):
        run_batch(GPTJ, prompts[1:], output, resume=True, **options)
    with pytest.warns(LockstepWarning, match="4950 failed like request 301: "):
        resumed = list(run_batch(GPTJ, prompts, output, resume=True, summary=tmp_path / "s.json", **options))
    assert 0 < json.loads((tmp_path / "s.json").read_text())["resumed"] < 20000
    assert resumed == generate(
        "gptj", [{"prompt": prompt, "stop": ["e", "a"]} for prompt in prompts], dtype="auto", status=3
    )


def test_a_pipeline_takes_an_adapter():
    case = expected("adapters/llama")["cases"][2]
    with pipeline(FIXTURES / "llama-head48", lora=FIXTURES / "adapters/llama", **OPTIONS) as pipe:
        (result,) = pipe.generate([{"prompt": case["prompt"]}])
    assert result["choices"][0]["token_ids"] == case["token_ids"]


@pytest.mark.parametrize(("speculate", "guesses"), [("auto", True), (True, True), (False, False)])
def test_speculate_takes_a_name_or_a_truth_value(tmp_path, speculate, guesses):
    requests, summary = [{"prompt": [1], "allowed_token_ids": [5]}], tmp_path / "summary.json"
    list(run_batch(GPTJ, requests, tmp_path / "out.jsonl", summary=summary, speculate=speculate, **OPTIONS))
    assert (json.loads(summary.read_text())["accepted_tokens"] > 0) == guesses
