"""What a launcher or a shell sets up around a job: Slurm's variables, ranks and ulimit."""

import json
import re
import shutil

import pytest
from harness import BUILD, FIXTURES, error_of, expected, jsonl, parse_jsonl, run, script

CASE = expected("gptj")["cases"][0]
REQUEST = jsonl([{"prompt": CASE["prompt"], "max_tokens": 12, "temperature": 0, "ignore_eos": True}])
GENERATE = ["lockstep", "generate", "--device", "cpu", "--dtype", "fp32", "--input", "-"]
GPTJ = ["--model", FIXTURES / "gptj"]
BATCH_SCRIPT = {"SLURM_PROCID": 0, "SLURM_NTASKS": 2}
SECOND_TASK = {"SLURM_PROCID": 1, "SLURM_NTASKS": 2}
STEP = {"SLURM_STEP_NUM_TASKS": 2}


def tokens_in(done):
    return [result["choices"][0]["token_ids"] for result in parse_jsonl(done.stdout)]


@pytest.mark.parametrize(
    "env",
    [
        SECOND_TASK,
        {**BATCH_SCRIPT, **STEP},
        {"PMI_RANK": 0, "PMI_SIZE": 2},
        {**SECOND_TASK, "PMIX_RANK": 1, "OMPI_MCA_ess_singleton_isolated": 1},
    ],
    ids=["second-task", "first-task", "launcher-of-another-mpi", "pmix-that-mpi-cannot-reach"],
)
def test_tasks_that_would_each_run_the_whole_job_are_refused(env):
    assert "srun --mpi=pmix" in error_of(*GENERATE, *GPTJ, stdin=REQUEST, env=env)


@pytest.mark.parametrize(
    ("env", "ranks"),
    [
        pytest.param(BATCH_SCRIPT, 1, id="batch-script"),
        pytest.param(BATCH_SCRIPT, 2, id="mpirun-in-a-batch-script"),
        pytest.param({**SECOND_TASK, **STEP}, 2, id="mpirun-whose-daemons-srun-started"),
        pytest.param({**BATCH_SCRIPT, "SLURM_STEP_NUM_TASKS": 1}, 1, id="step-of-one-task"),
        pytest.param({**BATCH_SCRIPT, **STEP, "SLURM_PTY_PORT": 1}, 1, id="interactive-shell"),
        pytest.param({"SLURM_NTASKS": 2, **STEP}, 1, id="as-the-refusal-advises"),
    ],
)
def test_a_job_that_slurm_runs_once_is_not(env, ranks):
    assert tokens_in(run(*GENERATE, *GPTJ, stdin=REQUEST, env=env, ranks=ranks)) == [CASE["token_ids"]]


def as_if_on_two_hosts(tmp_path, model, has_tokenizer):
    """Each rank finds a copy of its own under the name `model`. Only rank `has_tokenizer` has a tokenizer."""
    for rank in range(2):
        shutil.copytree(FIXTURES / model, tmp_path / str(rank) / "model")
        (tmp_path / str(rank) / "model" / "tokenizer.json").unlink(missing_ok=True)
    shutil.copy(FIXTURES / "mamba" / "tokenizer.json", tmp_path / str(has_tokenizer) / "model")
    return script(tmp_path / "host", f'cd "{tmp_path}/$OMPI_COMM_WORLD_RANK" && exec "$@"')


@pytest.mark.parametrize(("model", "has_tokenizer"), [("mamba", 0), ("mamba", 1), ("mamba-original", 0)])
def test_replicas_that_differ_in_having_a_tokenizer_are_refused(tmp_path, model, has_tokenizer):
    host = as_if_on_two_hosts(tmp_path, model, has_tokenizer)
    flags = ["--model", "model", "--dp", 2, "--watchdog", 20]
    message = error_of(*GENERATE, *flags, ranks=2, through=host, stdin=REQUEST)
    assert f"rank {has_tokenizer} finds a tokenizer in model, and rank {1 - has_tokenizer} none" in message


def test_only_a_replicas_first_rank_needs_the_tokenizer(tmp_path):
    host = as_if_on_two_hosts(tmp_path, "mamba-original", 0)
    done = run(*GENERATE, "--model", "model", "--watchdog", 20, ranks=2, through=host, stdin=REQUEST)
    [whole] = parse_jsonl(run(*GENERATE, "--model", FIXTURES / "mamba", stdin=REQUEST).stdout)
    assert parse_jsonl(done.stdout)[0]["choices"][0]["text"] == whole["choices"][0]["text"] != ""


def test_a_message_between_ranks_may_have_more_bytes_than_an_int_counts():
    sizes = [0, 2**31 + 5, 3]
    done = run(BUILD / "test-bin" / "large_message", *sizes, ranks=2)
    assert list(map(int, done.stdout.split())) == sizes


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("limit", ["-v", "-d"])
def test_the_plan_fits_a_ulimit_which_each_rank_has_to_itself(tmp_path, limit, ranks):
    # With this many positions the cache would take 8 GB or more for each rank, if the host has that.
    model = tmp_path / "model"
    model.mkdir()
    (model / "model.safetensors").write_bytes((FIXTURES / "gptj" / "model.safetensors").read_bytes())
    config = json.loads((FIXTURES / "gptj" / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "n_positions": 2**18}))
    limited = script(tmp_path / "limited", f'ulimit {limit} 2000000; exec "$@"')
    done = run(*GENERATE, "--model", model, stdin=REQUEST, through=limited, ranks=ranks)
    assert tokens_in(done) == [CASE["token_ids"]]
    free = [float(amount) for amount in re.findall(r"([\d.]+) GB free before loading", done.stderr)]
    assert len(free) == ranks
    assert all(1.024 < amount <= 2.048 for amount in free)
