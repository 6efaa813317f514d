"""What is particular to experts and hybrids. test_families.py compares them with transformers."""

import json
import random
import re
import shutil
import struct

import pytest
from checkpoint_files import (
    assert_matches,
    convert,
    copy_of,
    edit_header,
    edit_json,
    edit_tensors,
    join_safetensors,
    mean_error,
    pack,
    read_tensors,
    refusal,
    requests_for,
    split_safetensors,
    swap_halves,
    unpack,
    write_tensors,
)
from harness import CUDA, FIXTURES, MIXTURES_AND_HYBRIDS, error_of, expected, generate, ids, jsonl, run

MXFP4 = "gpt-oss-mxfp4"
GPTQ = "quantized/moe-gptq"
ROUNDED_INPUTS = 2**-4  # As for any integer weights on the CPU.


def prompt_scores(model, fixture, *flags, **options):
    results = generate(model, requests_for(fixture), *flags, **options)
    return [score for result in results for score in result["prompt_logprobs"][1:]]


@pytest.mark.parametrize("fixture", MIXTURES_AND_HYBRIDS)
def test_two_stages_small_steps_and_beams(fixture):
    assert_matches(fixture, "--pp", 2, "--step-tokens", 7, ranks=2)
    case = expected(fixture)["cases"][1]
    request = {"prompt": case["prompt"], "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    assert ids(generate(fixture, [{**request, "beam_width": 3, "n": 3}])[0]) == case["beams"]


# Rounding changes some tokens' experts, and stays in a recurrent state. With weights and inputs rounded to
# 8 bits, transformers itself errs by 0.10 on qwen3.5-text and 0.14 on nemotron-h.
@pytest.mark.parametrize("fixture", MIXTURES_AND_HYBRIDS)
def test_int8_stays_close(fixture):
    assert mean_error(fixture, "--quantize", "int8") < 2**-2


# fp16 rounds 8 times as finely as int8 does, and bf16 about as finely.
@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize(
    ("fixture", "dtype", "flags", "tolerance"),
    [
        ("qwen3.5-moe", "fp16", (), 2**-5),
        ("nemotron-h-latent", "fp16", (), 2**-5),
        (MXFP4, "bf16", (), 2**-2),
        ("mixtral", "fp16", ("--quantize", "int8"), 2**-2),
        ("qwen3-moe-fused", "bf16", ("--quantize", "fp8"), 2**-2),
    ],
    ids=str,
)
def test_16_bits_on_a_gpu_stay_close(fixture, dtype, flags, tolerance, device):
    assert mean_error(fixture, *flags, dtype=dtype, device=device) < tolerance


def test_ties_go_to_the_lower_experts_and_the_others_are_never_used(tmp_path, device):
    """With a router of zeros, all rows go to experts 0 and 1, which then are one MLP of twice the width."""
    tied, dense = copy_of("mixtral", tmp_path / "tied"), copy_of("mixtral", tmp_path / "dense")
    tensors = read_tensors("mixtral")
    merged = {name: tensor for name, tensor in tensors.items() if "block_sparse_moe" not in name}
    for layer in ("model.layers.0.", "model.layers.1."):
        tensors[f"{layer}block_sparse_moe.gate.weight"] = [[0.0] * 32] * 4
        gate, down, up = (
            [tensors[f"{layer}block_sparse_moe.experts.{e}.w{w}.weight"] for e in (0, 1)] for w in (1, 2, 3)
        )
        merged[f"{layer}mlp.gate_proj.weight"] = gate[0] + gate[1]
        merged[f"{layer}mlp.up_proj.weight"] = up[0] + up[1]
        merged[f"{layer}mlp.down_proj.weight"] = [[x / 2 for x in a + b] for a, b in zip(*down, strict=True)]
    write_tensors(tied, tensors)
    edit_tensors(tied, r"experts\.[23]", lambda data: b"\xff" * len(data))  # NaN.
    write_tensors(dense, merged)
    edit_json(dense / "config.json", model_type="mistral", intermediate_size=80)
    found = prompt_scores(tied, "mixtral", device=device)
    assert found == pytest.approx(prompt_scores(dense, "mixtral"), abs=5e-4)


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_mxfp4_on_a_gpu_gives_transformers_tokens_and_scores(ranks, device):
    assert_matches(MXFP4, device=device, ranks=ranks)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_mxfp4_on_the_cpu_matches_transformers(ranks):
    assert mean_error(MXFP4, ranks=ranks) < ROUNDED_INPUTS


@pytest.mark.parametrize(
    ("pattern", "change"), [("_blocks", swap_halves), ("_scales", lambda data: bytes(b + 1 for b in data))]
)
def test_mxfp4_in_another_order_or_scale_would_fail(tmp_path, pattern, change):
    model = copy_of(MXFP4, tmp_path)
    edit_tensors(model, pattern, change)
    assert mean_error(MXFP4, model=model) > 2 * ROUNDED_INPUTS


def test_mxfp4_stays_at_four_bits_in_shards_and_in_a_plan(tmp_path):
    def planned(*model):
        report = run("lockstep", "doctor", "--device", "cpu", "--memory-limit", "1000G", *model).stdout
        return re.search(r"weights ([\d.]+) \w+", report)[1]

    shards = convert(MXFP4, tmp_path / "shards", 4)
    assert generate(shards, requests_for(MXFP4)) == generate(MXFP4, requests_for(MXFP4))
    (tmp_path / "config").mkdir()
    shutil.copy(FIXTURES / MXFP4 / "config.json", tmp_path / "config")
    assert planned("--model", shards) == planned("--model", FIXTURES / MXFP4)
    assert planned("--model", tmp_path / "config", "--dtype", "bf16") == planned("--model", shards)
    # 19.11 billion weights of experts at 4.5 bits, and 1.80 billion others at 16.
    assert float(planned("--preset", "gpt-oss-20b")) == pytest.approx(10.75 + 3.6, rel=0.01)


def entries_of(fixture):
    header, data = split_safetensors(FIXTURES / fixture / "model.safetensors")
    return {name: (e["dtype"], e["shape"], data[slice(*e["data_offsets"])]) for name, e in header.items()}


def save_entries(folder, entries):
    header, data = {}, b""
    for name, (dtype, shape, content) in entries.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    join_safetensors(folder / "model.safetensors", header, data)


def dequantize(entries, module):
    """Replaces a module of 4-bit GPTQ by the floats that it stands for."""
    _, (_, outputs), words = entries.pop(f"{module}.qweight")
    dtype, shape, scales = entries.pop(f"{module}.scales")
    scales = unpack(scales, dtype, shape)
    groups = [group for (group,) in struct.iter_unpack("<i", entries.pop(f"{module}.g_idx")[2])]
    # Each of a word's eight zero points is stored as 1 less.
    zeros = [word + 0x11111111 for (word,) in struct.iter_unpack("<I", entries.pop(f"{module}.qzeros")[2])]
    zeros = [word >> shift & 15 for word in zeros for shift in range(0, 32, 4)]
    words = [word for (word,) in struct.iter_unpack("<I", words)]
    weight = [
        [
            ((words[i // 8 * outputs + o] >> i % 8 * 4 & 15) - zeros[g * outputs + o]) * scales[g][o]
            for i, g in enumerate(groups)
        ]
        for o in range(outputs)
    ]
    entries[f"{module}.weight"] = ("F32", [outputs, len(groups)], pack(weight, "F32"))


def shuffle_groups(entries, expert):
    for seed, modules in enumerate([("gate_proj", "up_proj"), ("down_proj",)]):
        groups = random.Random(f"{expert} {seed}").sample([i // 32 for i in range(128)], 128)
        for module in modules:
            entries[f"{expert}.{module}.g_idx"] = ("I32", [128], struct.pack("<128i", *groups))


def double_groups(entries, expert):
    for module in ("gate_proj", "up_proj", "down_proj"):
        entries[f"{expert}.{module}.g_idx"] = (
            "I32",
            [128],
            struct.pack("<128i", *(i // 64 for i in range(128))),
        )
        for part in ("scales", "qzeros"):
            dtype, (rows, cols), content = entries[f"{expert}.{module}.{part}"]
            entries[f"{expert}.{module}.{part}"] = (dtype, [rows // 2, cols], content[: len(content) // 2])


def leave_unquantized(entries, expert):
    for module in ("gate_proj", "up_proj", "down_proj"):
        dequantize(entries, f"{expert}.{module}")


@pytest.mark.parametrize(
    ("change", "device", "ranks"),
    [
        (shuffle_groups, "cpu", 2),
        (double_groups, "cpu", 4),
        (leave_unquantized, "cpu", 1),
        pytest.param(shuffle_groups, "cuda", 1, marks=CUDA.marks),
    ],
)
def test_experts_may_be_quantized_in_different_ways(tmp_path, change, device, ranks):
    entries = entries_of(GPTQ)
    for expert in (1, 3):
        change(entries, f"model.layers.0.mlp.experts.{expert}")
    mixed, plain = copy_of(GPTQ, tmp_path / "mixed"), copy_of(GPTQ, tmp_path / "plain")
    save_entries(mixed, entries)
    for name in [name for name in entries if name.endswith(".qweight") and "experts" in name]:
        dequantize(entries, name.removesuffix(".qweight"))
    save_entries(plain, entries)
    options = {"device": device, "ranks": ranks}
    pairs = zip(prompt_scores(mixed, GPTQ, **options), prompt_scores(plain, GPTQ, **options), strict=True)
    errors = [abs(a - b) for a, b in pairs]
    rounds_inputs = device == "cpu" and change is not leave_unquantized
    assert sum(errors) / len(errors) < (ROUNDED_INPUTS if rounds_inputs else 5e-4)
    log = run("lockstep", "generate", "--model", mixed, "--device", "cpu", "--input", "-").stderr
    assert log.count("is held unquantized") == (change is leave_unquantized)


def stack_experts(entries, block, matrices):
    """As transformers holds them. `matrices` gives each stack's modules, whose rows follow each other."""
    pattern = re.compile(rf"(.*)\.{block}\.experts\.0\.(\w+)\.weight(\w*)")
    for layer, first, part in [found.groups() for found in map(pattern.fullmatch, list(entries)) if found]:
        for stack, modules in matrices.items():
            if first == modules[0]:
                at = f"{layer}.{block}.experts"
                count = sum(
                    re.fullmatch(rf"{at}\.\d+\.{first}\.weight", name) is not None for name in entries
                )
                pieces = [entries.pop(f"{at}.{e}.{m}.weight{part}") for e in range(count) for m in modules]
                dtype, (rows, cols), _ = pieces[0]
                content = b"".join(piece[2] for piece in pieces)
                entries[f"{at}.{stack}{part}"] = (dtype, [count, rows * len(modules), cols], content)


@pytest.mark.parametrize(
    ("fixture", "block", "matrices", "renames"),
    [
        (
            "mixtral",
            "block_sparse_moe",
            {"gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]},
            {"block_sparse_moe": "mlp"},
        ),
        ("jamba", "feed_forward", {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}, {}),
        ("nemotron-h", "mixer", {"up_proj": ["up_proj"], "down_proj": ["down_proj"]}, {"backbone": "model"}),
        (
            "granite-hybrid",
            "block_sparse_moe",
            {},
            {
                "moe.input_linear.weight": "moe.experts.gate_up_proj",
                "moe.output_linear.weight": "moe.experts.down_proj",
                "router.layer": "router",
            },
        ),
    ],
    ids=["mixtral", "jamba", "nemotron-h", "granite-hybrid"],
)
def test_the_layout_that_transformers_holds_gives_the_same_bits(tmp_path, fixture, block, matrices, renames):
    entries = entries_of(fixture)
    stack_experts(entries, block, matrices)
    for old, new in renames.items():
        entries = {name.replace(old, new): entry for name, entry in entries.items()}
    assert entries.keys() != entries_of(fixture).keys()
    model = copy_of(fixture, tmp_path)
    save_entries(model, entries)
    assert generate(model, requests_for(fixture)) == generate(fixture, requests_for(fixture))


STACK = "model.layers.0.mlp.experts."


def test_stacked_fp8_experts_may_have_scales_for_their_inputs(tmp_path):
    fixture = "quantized/moe-fp8-block"
    entries = entries_of(fixture)
    # Its gates end in the middle of a block of scales, so they cannot be stacked as they are.
    stack_experts(entries, "mlp", {"down_proj": ["down_proj"]})
    entries[f"{STACK}down_proj_activation_scale"] = ("F32", [4], pack([0.5] * 4, "F32"))
    model = copy_of(fixture, tmp_path)
    save_entries(model, entries)
    assert generate(model, requests_for(fixture)) == generate(fixture, requests_for(fixture))


def test_a_wrapper_whose_names_repeat_language_model_gives_the_same_bits(tmp_path):
    entries = {
        name.replace("language_model.", 3 * "language_model.").replace("visual.", "language_model.visual."): e
        for name, e in entries_of("qwen3.5").items()
    }
    assert any(name.startswith("model.language_model.visual.") for name in entries)
    model = copy_of("qwen3.5", tmp_path)
    save_entries(model, entries)
    assert generate(model, requests_for("qwen3.5")) == generate("qwen3.5", requests_for("qwen3.5"))
    assert "visual" not in run("lockstep", "generate", "--model", model, "--input", "-").stderr


@pytest.mark.parametrize("absent", [{}, {"head_dim": None}])
def test_nemotron_h_may_give_its_head_size_as_attention_head_dim(tmp_path, absent):
    model = copy_of("nemotron-h", tmp_path)
    config = json.loads((model / "config.json").read_text())
    config["attention_head_dim"] = config.pop("head_dim")
    (model / "config.json").write_text(json.dumps(config | absent))
    assert_matches("nemotron-h", model=model)


def write_adapter(folder, module, outputs, inputs):
    """One of rank 1. Returns what it adds to the module's weight."""
    draw = random.Random(0)
    left, right = ([draw.uniform(-0.5, 0.5) for _ in range(count)] for count in (outputs, inputs))
    folder.mkdir()
    at = f"base_model.model.{module}"
    write_tensors(folder, {f"{at}.lora_A.weight": [right], f"{at}.lora_B.weight": [[x] for x in left]})
    (folder / "model.safetensors").replace(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"r": 1, "lora_alpha": 1}')
    return [[x * y for y in right] for x in left]


@pytest.mark.parametrize(
    ("fixture", "stored", "in_peft"),
    [
        ("nemotron-h", "backbone.layers.2.mixer.q_proj", "model.layers.2.mixer.q_proj"),
        ("mixtral", "model.layers.0.block_sparse_moe.gate", "model.layers.0.mlp.gate"),
        (MXFP4, "model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.q_proj"),
    ],
)
def test_an_adapter_gives_the_scores_of_the_merged_weights(tmp_path, fixture, stored, in_peft):
    entries = entries_of(fixture)
    dtype, shape, content = entries[f"{stored}.weight"]
    update = write_adapter(tmp_path / "adapter", in_peft, *shape)
    rows = zip(unpack(content, dtype, shape), update, strict=True)
    weight = [[a + b for a, b in zip(*pair, strict=True)] for pair in rows]
    merged = copy_of(fixture, tmp_path / "merged")
    save_entries(merged, entries | {f"{stored}.weight": ("F32", shape, pack(weight, "F32"))})
    wanted = pytest.approx(prompt_scores(merged, fixture), abs=5e-4)
    assert prompt_scores(fixture, fixture, "--lora", tmp_path / "adapter") == wanted
    assert prompt_scores(fixture, fixture) != wanted


def test_an_adapter_for_an_mxfp4_expert_is_refused(tmp_path):
    write_adapter(tmp_path / "adapter", f"{STACK}0.down_proj", 64, 160)
    assert "down_proj.weight, which is quantized" in refusal(FIXTURES / MXFP4, "--lora", tmp_path / "adapter")


@pytest.mark.parametrize(
    ("fixture", "change", "reason"),
    [
        ("qwen3-moe-fused", lambda h: h[f"{STACK}down_proj"].update(shape=[6, 24, 32]), "expert 0 of"),
        ("qwen3-moe-fused", lambda h: h[f"{STACK}down_proj"].update(shape=[6, 768]), "a stack of matrices"),
        ("qwen3-moe-fused", lambda h: h[f"{STACK}gate_up_proj"].update(dtype="I16"), "I16"),
        ("qwen3-moe-fused", lambda h: h[f"{STACK}gate_up_proj"].update(shape=[6, 32, 48]), "gate half of"),
        (
            "qwen3-moe",
            lambda h: h.update(spare=h.pop(f"{STACK}5.up_proj.weight")),
            "experts.5.up_proj.weight",
        ),
        (MXFP4, lambda h: h.update(spare=h.pop(f"{STACK}down_proj_scales")), "there is no"),
        (MXFP4, lambda h: h[f"{STACK}down_proj_blocks"].update(shape=[4, 64, 10, 8]), "call for [64, 5, 16]"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tmp_path, fixture, change, reason):
    model = copy_of(fixture, tmp_path)
    edit_header(model, change)
    assert reason in refusal(model)


def test_an_mxfp4_scale_that_is_nan_is_named(tmp_path):
    model = copy_of(MXFP4, tmp_path)
    edit_tensors(model, f"{STACK}down_proj_scales", lambda data: data[:-1] + b"\xff")
    assert re.match(rf"expert 3 of {STACK}down_proj_blocks .* a scale that is not finite", refusal(model))


def test_fp4_is_no_value_of_quantize():
    assert "needs no such option" in error_of(
        "lockstep", "generate", "--model", FIXTURES / MXFP4, "-q", "fp4", status=2
    )


@pytest.mark.parametrize("batch", [1, 64])
def test_bench_counts_the_experts_that_were_used(batch):
    flags = ["--model", FIXTURES / "mixtral", "--device", "cpu", "--dtype", "fp32", "--batch", batch]
    report = json.loads(
        run("lockstep", "bench", *flags, "--prompt-len", 2, "--gen-len", 2, "--repeats", 1, "--json").stdout
    )
    experts = next(op for op in report["decode_ops"] if op["op"] == "mix_experts")
    # In each of 2 layers, one token reads 2 experts of 3 x 32 x 40 floats, and 64 tokens read all 4.
    weights = 2 * 3 * 32 * 40
    read = (2 if batch == 1 else 4) * weights * 4 / batch
    assert experts["flops_per_token"] == 2 * 2 * weights
    floor = max(read / report["read_bytes_per_s"], experts["flops_per_token"] / report["matmul_flops"])
    assert experts["floor_seconds_per_token"] == pytest.approx(floor, rel=0.01)


def test_a_plan_counts_all_experts_in_memory_and_the_chosen_ones_in_a_step():
    report = run("lockstep", "doctor", "--preset", "qwen3-30b-a3b", "--gpus", 1, "--gpu-memory", "80G").stdout
    gigabytes, decode = re.search(r"--dp 1 +([\d.]+) GB +\d+ tokens +(\d+)", report).groups()
    assert float(gigabytes) == pytest.approx(2 * 30.53, rel=0.01)
    # A token reads 3.35 billion weights, less 0.31 of the embedding, at the assumed 3,000 GB/s.
    assert int(decode) == pytest.approx(3000 / (2 * 3.04), rel=0.02)


def test_a_plan_shows_the_rank_with_the_largest_share_of_the_experts():
    report = run("lockstep", "doctor", "--preset", "gpt-oss-20b", "--gpus", 8, "--gpu-memory", "80G").stdout
    # Of an expert's 90 chunks of columns, some ranks have 11 and some 12. The other weights split evenly.
    assert float(re.search(r"--tp 8 .*? ([\d.]+) GB", report)[1]) > 10.75 * 12 / 90 + 3.6 / 8


def test_a_tuned_job_resumes_to_the_same_bytes(tmp_path):
    flags = ["--model", FIXTURES / "qwen3.5-moe", "--device", "cpu", "--threads", 1, "--step-tokens", 4]
    run("lockstep", "tune", *flags, "--output", tmp_path / "profile.json")
    (tmp_path / "in.jsonl").write_text(jsonl(requests_for("qwen3.5-moe")))
    output = tmp_path / "out.jsonl"
    flags += ["--input", tmp_path / "in.jsonl", "--output", output]
    run("lockstep", "generate", *flags)
    whole = output.read_bytes()
    output.write_bytes(b"".join(whole.splitlines(keepends=True)[:2]))
    log = run("lockstep", "generate", *flags, "--resume", "--gemm-profile", tmp_path / "profile.json").stderr
    assert "(2 resumed)" in log and re.search(r"[1-9]\d* hits, 0 misses", log)
    assert output.read_bytes() == whole
