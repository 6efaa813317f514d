"""OpenVINO GenAI's part in whole_job.py: exports a model, or runs the job with continuous batching."""

import os
import shutil
import time
from pathlib import Path
from typing import Any

import job_peer
import numpy as np

# Both report their use unless these are set before they are imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["NNCF_CI"] = "1"

import openvino  # noqa: E402
import openvino_genai  # noqa: E402

CACHE_GB = 1
GROUP = 64  # The default of 128 does not divide SmolLM2's widths.


def export(model: str, path: Path) -> None:
    """`path` is named bf16, for the weights as stored, or after one of NNCF's modes."""
    import nncf
    from optimum.exporters.openvino import main_export

    stored = path.with_name("bf16")
    if not stored.exists():
        with job_peer.staged(stored) as folder:
            main_export(model, folder, task="text-generation-with-past", convert_tokenizer=True)
    if path == stored:
        return
    with job_peer.staged(path) as folder:
        shutil.copytree(stored, folder, ignore=shutil.ignore_patterns("openvino_model.*"))
        compressed = nncf.compress_weights(
            openvino.Core().read_model(stored / "openvino_model.xml"),
            mode=nncf.CompressWeightsMode(path.name),
            group_size=GROUP if path.name.startswith("int4") else None,
        )
        openvino.save_model(compressed, folder / "openvino_model.xml", compress_to_fp16=False)


def generate(pipeline: Any, requests: list[job_peer.Request]) -> list[list[int]]:
    prompts = [openvino.Tensor(np.array([request.prompt], np.int64)) for request in requests]
    configs = [
        openvino_genai.GenerationConfig(max_new_tokens=request.max_tokens, ignore_eos=True)
        for request in requests
    ]
    return [result.m_generation_ids[0] for result in pipeline.generate(prompts, configs)]


def run(path: Path, requests: list[job_peer.Request], threads: int, options: dict[str, Any]) -> job_peer.Run:
    """`options` are the CPU plugin's properties, and `step_tokens`."""
    properties = {"INFERENCE_NUM_THREADS": threads, **options}
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = CACHE_GB
    scheduler.max_num_seqs = len(requests)
    scheduler.max_num_batched_tokens = properties.pop("step_tokens", scheduler.max_num_batched_tokens)
    pipeline = openvino_genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)
    generate(pipeline, job_peer.warm_up(requests))
    start = time.perf_counter()
    answers = generate(pipeline, requests)
    return job_peer.Run(time.perf_counter() - start, answers, openvino_genai.__version__)


if __name__ == "__main__":
    job_peer.main(export, run)
