"""lockstep tune, bench and doctor."""

import json
import re
import shutil

import pytest
from harness import FIXTURES, cuda_plugin, error_of, expected, jsonl, parse_jsonl, run

CASE = expected("gptj")["cases"][3]
REQUEST = jsonl([{"prompt": CASE["prompt"], "max_tokens": 12, "temperature": 0, "ignore_eos": True}])
PLUGIN = {"LOCKSTEP_CUDA_PLUGIN": cuda_plugin()}


def model_on(device, dtype="fp32"):
    return ["--model", FIXTURES / "gptj", "--device", device, "--dtype", dtype, "--threads", 1]


def tune(profile, device, *flags):
    run("lockstep", "tune", *model_on(device), "--step-tokens", 8, "--output", profile, *flags, env=PLUGIN)
    return json.loads(profile.read_text())


def hits_and_misses(profile, device, ranks=1):
    """Also checks that the run gives the right tokens."""
    arguments = [*model_on(device), "--input", "-", "--gemm-profile", profile]
    done = run("lockstep", "generate", *arguments, stdin=REQUEST, env=PLUGIN, ranks=ranks, cwd="/")
    assert parse_jsonl(done.stdout)[0]["choices"][0]["token_ids"] == CASE["token_ids"]
    return tuple(map(int, re.search(r"(\d+) hits, (\d+) misses", done.stderr).groups()))


def test_a_profile_is_used_from_any_folder_and_on_the_ranks_it_was_made_for(tmp_path, device):
    profile = tmp_path / "profile.json"
    entries = tune(profile, device, "--tp", 2)["entries"]
    assert all(entry["seconds"] <= entry["default_seconds"] for entry in entries)
    # Two layer matrices at 8 rows and at 1, and the head at 1.
    assert hits_and_misses(profile, device, ranks=2) == (5, 0)
    assert hits_and_misses(profile, device) == (0, 5)
    tune(profile, device)
    assert hits_and_misses(profile, device) == hits_and_misses(profile, device, ranks=2) == (5, 0)


@pytest.mark.parametrize(
    "change", [{"choice": "bogus:999"}, {"device": "another"}, {"dtype": "fp16"}, {"rows": "x"}], ids=str
)
def test_a_stale_or_foreign_entry_is_a_miss(tmp_path, device, change):
    profile = tmp_path / "profile.json"
    content = tune(profile, device)
    profile.write_text(
        json.dumps({**content, "entries": [{**entry, **change} for entry in content["entries"]]})
    )
    assert hits_and_misses(profile, device) == (0, 5)


def test_tune_prints_only_the_entries_that_beat_the_default(tmp_path):
    profile = tmp_path / "profile.json"
    log = run("lockstep", "tune", *model_on("cpu"), "--step-tokens", 8, "--output", profile).stderr
    entries = json.loads(profile.read_text())["entries"]
    changed = [entry for entry in entries if entry["seconds"] < entry["default_seconds"]]
    assert sorted(re.findall(r"(\S+) takes .* the default's speed", log)) == sorted(
        e["choice"] for e in changed
    )
    assert f"{len(entries) - len(changed)} keep the default" in log


def test_a_profile_stored_in_version_1_keeps_all_its_entries(tmp_path):
    profile = shutil.copy(FIXTURES / "profile-v1.json", tmp_path / "profile.json")
    stored = json.loads(profile.read_text())["entries"]
    merged = tune(profile, "cpu", "--tp", 4)["entries"]
    assert stored
    assert all(entry in merged for entry in stored)


def test_a_file_that_is_no_profile_is_named_and_kept(tmp_path):
    other = shutil.copy(FIXTURES / "gptj" / "config.json", tmp_path / "config.json")
    assert "config.json is not a tuning profile" in error_of(
        "lockstep", "tune", *model_on("cpu"), "--output", other
    )
    assert other.read_bytes() == (FIXTURES / "gptj" / "config.json").read_bytes()


def test_bench_reports_rates_ceilings_and_floors():
    shape = ["--batch", 2, "--prompt-len", 8, "--gen-len", 4, "--requests", 5, "--repeats", 1]
    report = json.loads(run("lockstep", "bench", *model_on("cpu"), *shape, "--json").stdout)
    assert min(report[f"{phase}_tokens_per_s"] for phase in ("prefill", "decode", "output")) > 0
    # A decode step reads the head's 301 x 64 floats once for its two tokens.
    head = next(op for op in report["decode_ops"] if op["op"] == "linear 64 to 301")
    floor = max(301 * 64 * 4 / 2 / report["read_bytes_per_s"], 2 * 301 * 64 / report["matmul_flops"])
    assert head["floor_seconds_per_token"] == pytest.approx(floor, rel=0.01)


def test_bench_holds_integer_weights_to_the_integer_ceiling():
    shape = ["--batch", 1, "--prompt-len", 32, "--gen-len", 2, "--repeats", 1, "--quantize", "int8"]
    report = json.loads(run("lockstep", "bench", *model_on("cpu"), *shape, "--json").stdout)
    flops = {op["op"]: op["flops_per_token"] for op in report["prefill_ops"]}
    linear = sum(count for op, count in flops.items() if op.startswith("linear"))
    seconds = linear / report["integer_matmul_ops"] + flops["attention"] / report["matmul_flops"]
    share = seconds * report["prefill_tokens_per_s"]
    assert report["prefill_share_of_matmul_rate"] == pytest.approx(share, rel=0.001)


def test_bench_can_give_the_first_prompt_a_length_of_its_own():
    shape = ["--batch", 3, "--prompt-len", 2, "--first-prompt-len", 20, "--gen-len", 2, "--repeats", 1]
    report = json.loads(run("lockstep", "bench", *model_on("cpu"), *shape, "--json").stdout)
    attention = next(op for op in report["prefill_ops"] if op["op"] == "attention")
    pairs = 20 * 21 / 2 + 2 * 3  # Of a query and a key, each with 4 flops a dimension in 2 layers.
    assert attention["flops_per_token"] == round(pairs * 4 * 64 * 2 / 24)


def test_doctor_without_a_gpu_says_why_and_succeeds(tmp_path):
    absent = {"LOCKSTEP_CUDA_PLUGIN": tmp_path / "absent.so"}
    report = run("lockstep", "doctor", "--model", FIXTURES / "mamba", ranks=2, env=absent).stdout
    assert re.search(r"no GPU can be used: .*absent\.so", report)
    assert re.search(r"rank 1 on .*: replica 0, stage 0, tensor rank 1", report)
    assert "memory plan, rank 1: weights" in report


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_doctor_checks_each_op_and_an_all_reduce_on_a_gpu(device):
    report = run("lockstep", "doctor", "--device", device, ranks=2, env=PLUGIN).stdout
    for check in ("linear", "attention", "selective_scan", "all-reduce"):
        assert len(re.findall(rf"  {check}\b.* ok ", report)) >= 2, report


def test_doctor_lists_the_layouts_that_fit_other_gpus():
    report = run("lockstep", "doctor", "--preset", "gptj-6b", "--gpus", 4, "--gpu-memory", "12G").stdout
    # 12.1 GB of weights need at least two such GPUs.
    assert set(re.findall(r"--tp (\d) --pp (\d) --dp (\d)", report)) == {
        tuple(t) for t in ("122", "141", "212", "221", "411")
    }
    assert "roofline estimate" in report


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_bench_keeps_two_gpus_in_step_when_a_batch_is_padded(device):
    shape = ["--batch", 3, "--prompt-len", 2, "--gen-len", 3, "--repeats", 1]
    report = json.loads(
        run("lockstep", "bench", *model_on(device), *shape, "--json", ranks=2, env=PLUGIN).stdout
    )
    assert report["decode_tokens_per_s"] > 0


def test_tune_leaves_another_programs_file_alone(tmp_path):
    theirs = tmp_path / "gemm_config.in"
    theirs.write_text("batch_size, seq_len, head_num\n")
    message = error_of("lockstep", "tune", "--model", FIXTURES / "gptj", "--output", theirs)
    assert "is not a tuning profile" in message and 'found "batch_size' in message
    assert theirs.read_text() == "batch_size, seq_len, head_num\n"
