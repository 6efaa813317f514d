"""LoRA adapters that peft wrote. Their expected results are peft's own, unmerged, in float64."""

import json
import shutil

import pytest
from checkpoint_files import (
    assert_matches,
    convert,
    convert_arguments,
    copy_of,
    edit_json,
    mean_error,
    read_tensors,
    refusal,
    requests_for,
    split_safetensors,
    unpack,
    write_tensors,
)
from harness import BUILD, FIXTURES, error_of, expected, generate, run
from jobs import Job

ADAPTERS = FIXTURES / "adapters"
MERGEABLE = sorted(folder.name for folder in ADAPTERS.iterdir() if folder.name != "dora")


def base_of(name):
    return expected(f"adapters/{name}")["base"]


def assert_matches_peft(name, *flags, adapter=None, model=None, **options):
    lora = ["--lora", adapter or ADAPTERS / name]
    assert_matches(f"adapters/{name}", *lora, *flags, model=model or base_of(name), **options)


def read_adapter(name):
    header, data = split_safetensors(ADAPTERS / name / "adapter_model.safetensors")
    return {key: unpack(data[slice(*e["data_offsets"])], e["dtype"], e["shape"]) for key, e in header.items()}


def with_tensors(tmp_path, name, tensors):
    adapter = copy_of(f"adapters/{name}", tmp_path)
    write_tensors(adapter, tensors)
    (adapter / "model.safetensors").replace(adapter / "adapter_model.safetensors")
    return adapter


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", MERGEABLE)
def test_an_adapter_gives_pefts_tokens_and_scores(name, ranks):
    assert_matches_peft(name, ranks=ranks)


@pytest.mark.parametrize("name", ["neox", "embedding-tied"])
def test_on_both_back_ends_with_ranks_and_stages(name, device):
    assert_matches_peft(name, "--pp", 2, ranks=4, device=device)


@pytest.mark.parametrize("name", MERGEABLE)
def test_convert_stores_the_merged_weights(tmp_path, name):
    shards = convert(base_of(name), tmp_path, 2, "--lora", ADAPTERS / name, "--dtype", "fp32")
    assert_matches(f"adapters/{name}", model=shards)


@pytest.mark.parametrize("name", ["gpt2", "phi3", "saved-head-tied"])
def test_the_base_may_be_shards(tmp_path, name):
    assert_matches_peft(name, model=convert(base_of(name), tmp_path, 2))


def test_shards_keep_the_bases_type(tmp_path):
    lora = ["--lora", ADAPTERS / "saved-modules"]
    shards = convert("mistral", tmp_path, 1, *lora)
    tensors = json.loads((shards / "lockstep.json").read_text())["content"]["tensors"]
    assert {entry["dtype"] for entry in tensors.values() if entry["shape"][1] > 1} == {"bf16"}
    requests = requests_for("mistral")
    assert generate(shards, requests, dtype="auto") == generate("mistral", requests, *lora, dtype="auto")


def test_quantizing_comes_after_merging(tmp_path):
    lora = ["--lora", ADAPTERS / "llama"]
    merged = convert("llama-head48", tmp_path, 1, *lora, "--dtype", "fp32")
    requests = requests_for("adapters/llama")
    for flags in (["--quantize", "int4"], ["--quantize", "int8"]):
        assert generate("llama-head48", requests, *lora, *flags) == generate(merged, requests, *flags)
    assert mean_error("adapters/llama", *lora, "--quantize", "int8", model="llama-head48") < 2**-4


def test_an_adapter_as_the_model_finds_its_base(tmp_path):
    assert_matches("adapters/llama", cwd=FIXTURES, ranks=2)
    arguments = ["--ckpt-dir", ADAPTERS / "llama", "--output-dir", tmp_path, "--dtype", "fp32"]
    run("lockstep", "convert", *arguments, cwd=FIXTURES)
    assert_matches("adapters/llama", model=tmp_path)


@pytest.mark.parametrize(("base", "reason"), [("/trainer/base", '"/trainer/base"'), (None, "names no base")])
def test_a_base_that_is_not_found_is_asked_for(tmp_path, base, reason):
    adapter = copy_of("adapters/llama", tmp_path)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=base)
    message = refusal(adapter)
    assert reason in message and f"Name the base with --model, and give --lora {adapter}" in message


def test_an_adapter_beside_whole_weights_is_merged_only_when_named(tmp_path):
    model = copy_of("llama-head48", tmp_path)
    for path in (ADAPTERS / "llama").glob("adapter_*"):
        shutil.copy(path, model)
    assert_matches("llama-head48", model=model)
    assert f"add --lora {model}" in run("lockstep", "doctor", "--device", "cpu", "--model", model).stderr
    assert_matches_peft("llama", adapter=model, model=model)


def test_the_first_pattern_in_the_file_counts(tmp_path):
    adapter = copy_of("adapters/rslora", tmp_path)
    config = adapter / "adapter_config.json"
    patterns = json.loads(config.read_text())["alpha_pattern"]
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    assert_matches_peft("rslora", adapter=adapter)
    config.write_bytes(config.read_bytes()[3:])
    edit_json(config, alpha_pattern=dict(reversed(patterns.items())))
    assert mean_error("adapters/rslora", "--lora", adapter, model="mistral") > 0.01


def test_an_adapter_may_add_tokens_and_bring_its_tokenizer(tmp_path):
    """The new token's rows repeat those of token 5, so it reads as that does, and is as likely."""
    base = read_tensors("gptj")
    names = ["transformer.wte.weight", "lm_head.weight", "lm_head.bias"]
    adapter = with_tensors(
        tmp_path, "llama", {f"base_model.model.{n}": [*base[n], base[n][5]] for n in names}
    )
    added = len(base["lm_head.bias"])
    tokenizer = json.loads((FIXTURES / "gptj/tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["<new>"] = added
    tokenizer["added_tokens"].append({**tokenizer["added_tokens"][0], "id": added, "content": "<new>"})
    (adapter / "tokenizer.json").write_text(json.dumps(tokenizer))
    scored = {"max_tokens": 0, "prompt_logprobs": 0}
    requests = [{"prompt": prompt, **scored} for prompt in ("<new><new><new>", [5, 5, 5])]
    shards = convert("gptj", tmp_path / "shards", 1, "--lora", adapter)
    for new, old in (generate("gptj", requests, "--lora", adapter), generate(shards, requests)):
        assert new["prompt_logprobs"] == old["prompt_logprobs"]


def test_the_copies_that_peft_writes_of_a_saved_module_change_nothing(tmp_path):
    tensors = read_adapter("saved-modules")
    head = tensors["base_model.model.lm_head.weight"]
    tensors["base_model.model.lm_head.modules_to_save.weight"] = head
    tensors["base_model.model.lm_head.original_module.weight"] = head[::-1]
    assert_matches_peft("saved-modules", adapter=with_tensors(tmp_path, "saved-modules", tensors))


def test_the_tensors_decide_what_stays_tied(tmp_path):
    adapter = copy_of("adapters/saved-head-tied", tmp_path)
    edit_json(adapter / "adapter_config.json", ensure_weight_tying=True)
    assert_matches_peft("saved-head-tied", adapter=adapter)


def test_a_faint_adapter_makes_shards_no_sibling_of_their_base(tmp_path):
    adapter = copy_of("adapters/llama", tmp_path)
    edit_json(adapter / "adapter_config.json", lora_alpha=0.01)
    plain = convert("llama-head48", tmp_path / "plain", 1)
    convert(plain, tmp_path / "both", 1, "--quantize", "int4")
    arguments = [*convert_arguments(plain, tmp_path / "both", 2), "--quantize", "int4", "--lora", adapter]
    assert "quantized from different files" in error_of(*arguments)


def test_resume_notices_a_changed_adapter(tmp_path):
    adapter = copy_of("adapters/llama", tmp_path)
    job = Job(tmp_path, 5, model="llama-head48")
    job.run("--lora", adapter)
    assert "the model has changed" in job.refusal("--resume")
    moved = shutil.move(adapter, tmp_path / "moved")
    job.run("--resume", "--lora", moved)
    weights = moved / "adapter_model.safetensors"
    content = weights.read_bytes()
    weights.write_bytes(content[:-4] + bytes(4))
    assert "the model has changed" in job.refusal("--resume", "--lora", moved)
    weights.write_bytes(content)
    edit_json(moved / "adapter_config.json", lora_alpha=99)
    assert "the model has changed" in job.refusal("--resume", "--lora", moved)


@pytest.mark.parametrize(
    ("model", "name", "reason"),
    [
        ("llama3", "dora", "DoRA"),
        ("mistral", "llama", "trained on another model"),
        ("gpt2", "neox", "trained on another model"),
        ("gptj", "mamba", "trained on another model"),
        ("quantized/awq", "llama", "which is quantized (awq)"),
        ("shards-v1-int4", "neox", "which is quantized (int4)"),
        ("gpt2", "../gpt2", "holds no adapter"),
    ],
)
def test_what_cannot_be_merged_exactly_is_refused(model, name, reason):
    assert reason in refusal(FIXTURES / model, "--lora", ADAPTERS / name)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"task_type": "SEQ_CLS"}, 'task_type is "SEQ_CLS"'),
        ({"r": 99}, "gives it 99"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, "is no regex"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, changes, reason):
    adapter = copy_of("adapters/llama", tmp_path)
    edit_json(adapter / "adapter_config.json", **changes)
    assert reason in refusal(FIXTURES / "llama-head48", "--lora", adapter)


@pytest.mark.parametrize("part", ["lora_A", "lora_B"])
def test_half_of_an_update_is_refused(tmp_path, part):
    tensors = read_adapter("llama")
    del tensors[f"base_model.model.model.layers.0.mlp.up_proj.{part}.weight"]
    message = refusal(FIXTURES / "llama-head48", "--lora", with_tensors(tmp_path, "llama", tensors))
    assert "layers.0.mlp.up_proj.lora_B" in message


def test_an_update_that_is_not_finite_is_named(tmp_path):
    tensors = read_adapter("llama")
    tensors["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"][0][0] = float("nan")
    message = refusal(FIXTURES / "llama-head48", "--lora", with_tensors(tmp_path, "llama", tensors))
    assert (
        "layers.1.mlp.up_proj" in message and "with its adapter holds a value that is not finite" in message
    )


def test_two_adapters_or_none_to_merge_into_are_usage_errors():
    lora = ["generate", "--prompt", "a", "--lora", ADAPTERS / "llama"]
    assert "only one" in error_of("lockstep", *lora, "--model", ADAPTERS / "llama", status=2)
    assert "found nothing" in error_of(
        "lockstep", "generate", "--model", FIXTURES / "gptj", "--lora", "", status=2
    )
    assert "--lora needs a --model" in error_of("lockstep", *lora, "--preset", "mamba-130m", status=2)


def test_the_library_takes_an_adapter():
    case = expected("adapters/llama")["cases"][2]
    done = run(
        BUILD / "test-bin/adapter_program", FIXTURES / "llama-head48", ADAPTERS / "llama", *case["prompt"]
    )
    assert [int(word) for word in done.stdout.split()] == case["token_ids"]
