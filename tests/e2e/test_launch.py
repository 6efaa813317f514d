"""What a launcher or a shell sets up around a job: Slurm's variables, ranks and ulimit."""

import json
import re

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
