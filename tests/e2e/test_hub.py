"""Hub names, with huggingface_hub 0.36 and the current one, against a small hub on this machine."""

import hashlib
import http.server
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from checkpoint_files import refusal
from harness import FIXTURES, ROOT, environment, error_of, expected, generate, run, script

OLD_LIBRARY = ROOT / ".venv" / "huggingface_hub-0.36"
# The folder that each repository has on each branch.
BRANCHES = {
    "tiny/sharded": {"main": "llama-head48"},
    "tiny/pickled": {"main": "llama3-bin"},
    "tiny/model": {"main": "gptj", "old": "gpt2"},
    "ownerless": {"main": "gpt2"},
    "tiny/adapter": {"main": "adapters/llama"},
    "llama-head48": {"main": "llama-head48"},  # The base that it names.
}


def commit_of(fixture):
    return hashlib.sha1(fixture.encode()).hexdigest()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        self.server.asked.append(name)
        if repository not in BRANCHES:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        branches = BRANCHES[repository]
        fixture = {**branches, **{commit_of(fixture): fixture for fixture in branches.values()}}.get(revision)
        if fixture is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": commit_of(fixture)}
        if not (FIXTURES / fixture / name).is_file():
            return self.answer(
                404, {} if self.server.is_mirror else {**headers, "X-Error-Code": "EntryNotFound"}
            )
        content = (FIXTURES / fixture / name).read_bytes()
        return self.answer(200, {**headers, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content)

    def do_GET(self):
        self.do_HEAD()

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": str(len(content))}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.is_mirror = [], False
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def online(hub, tmp_path):
    return {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": tmp_path / "home",
        "HF_HUB_CACHE": tmp_path / "cache",
        "HF_HUB_OFFLINE": "",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "LOCKSTEP_PYTHON": sys.executable,
    }


@pytest.fixture(params=["0.36", "current"])
def either_library(request, online):
    if request.param == "current":
        return online
    assert OLD_LIBRARY.is_dir(), "scripts/test.sh installs it"
    return {**online, "PYTHONPATH": OLD_LIBRARY}


def assert_runs(name, fixture, env, *flags, **options):
    case = expected(fixture)["cases"][2]
    request = {"prompt": case["prompt"], "temperature": 0, "max_tokens": 12, "ignore_eos": True}
    arguments = ["--model", name, "--input", "-", "--device", "cpu", "--dtype", "fp32", *flags]
    done = run("lockstep", "generate", *arguments, stdin=json.dumps(request), env=env, **options)
    assert json.loads(done.stdout)["choices"][0]["token_ids"] == case["token_ids"]
    return done


def download(env, name, revision, *files):
    """As another program would fill the cache."""
    program = f"""from huggingface_hub import hf_hub_download
for file in {files!r}:
    hf_hub_download({name!r}, file, revision={revision!r})"""
    subprocess.run([sys.executable, "-c", program], env=environment(env), check=True)


@pytest.mark.parametrize(
    ("name", "fixture"), [("tiny/sharded", "llama-head48"), ("tiny/pickled", "llama3"), ("ownerless", "gpt2")]
)
def test_needed_files_are_fetched_once(hub, online, either_library, name, fixture):
    assert_runs(name, fixture, either_library)
    assert "expected.json" not in hub.asked
    hub.asked.clear()
    for env in (online, {**online, "PYTHONPATH": OLD_LIBRARY}):
        assert "warning" not in assert_runs(name, fixture, env).stderr
    assert hub.asked == []


def test_planning_and_a_dry_run_fetch_no_weights_and_a_summary_names_the_commit(hub, online, tmp_path):
    model = ["--model", "tiny/model", "--device", "cpu"]
    run("lockstep", "doctor", *model, env=online)
    run("lockstep", "doctor", *model, "--gpus", 2, "--gpu-memory", "1G", env=online)
    run("lockstep", "generate", *model, "--prompt", "a", "--dry-run", env=online)
    assert "config.json" in hub.asked and not any(
        "safetensors" in name or ".bin" in name for name in hub.asked
    )
    assert_runs("tiny/model", "gpt2", online, "--revision", "old", "--summary", tmp_path / "s.json")
    summary = json.loads((tmp_path / "s.json").read_text())
    assert (summary["model"], summary["revision"]) == ("tiny/model", commit_of("gpt2"))


def test_an_adapter_is_fetched_and_finds_its_base(either_library):
    assert_runs("tiny/adapter", "adapters/llama", either_library)
    assert_runs(FIXTURES / "llama-head48", "adapters/llama", either_library, "--lora", "tiny/adapter")


def test_a_mirror_need_not_say_why_a_file_is_not_found(hub, either_library):
    hub.is_mirror = True
    assert "warning" not in assert_runs("tiny/sharded", "llama-head48", either_library).stderr


def test_an_interrupted_download_is_completed(hub, online):
    assert_runs("tiny/sharded", "llama-head48", online, ranks=2)
    lost = next(online["HF_HUB_CACHE"].rglob("model-00002-*"))
    lost.unlink()
    assert f"lacks its {lost.name}" in refusal("tiny/sharded", env={**online, "HF_HUB_OFFLINE": "1"})
    assert_runs("tiny/sharded", "llama-head48", online)


def test_a_snapshot_gets_the_tokenizer_and_end_tokens_that_it_lacks(either_library):
    download(either_library, "tiny/model", "main", "config.json", "model.safetensors")
    offline = assert_runs("tiny/model", "gptj", {**either_library, "HF_HUB_OFFLINE": "1"})
    assert "lacks its generation_config.json" in offline.stderr
    assert json.loads(assert_runs("tiny/model", "gptj", either_library).stdout)["choices"][0]["text"]
    assert list(either_library["HF_HUB_CACHE"].rglob("snapshots/*/generation_config.json"))


def test_a_cached_model_runs_when_the_hub_is_down(hub, online):
    download(online, "tiny/model", "main", "config.json", "model.safetensors")
    hub.shutdown()
    hub.server_close()
    assert "the hub cannot be reached" in assert_runs("tiny/model", "gptj", online).stderr


def test_shards_may_link_on_into_the_caches_shared_blobs(hub, online, tmp_path):
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

    snapshot = Path(
        assert_runs("tiny/sharded", "llama-head48", online).stderr.split("weights: ")[1].split(",")[0]
    )
    for shard in snapshot.glob("*.safetensors"):
        blob = shard.resolve()
        cache, size = online["HF_HUB_CACHE"], blob.stat().st_size
        publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash=blob.name, cache_dir=cache, expected_size=size
        )
        assert shard.resolve().parent == cache / "blobs" / blob.name[:2]
    hub.asked.clear()
    (tmp_path / "links").mkdir()
    for file in snapshot.iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    for name in ("tiny/sharded", snapshot, tmp_path / "links"):
        assert_runs(name, "llama-head48", online)
    assert hub.asked == []


def test_a_revision_is_a_branch_or_a_commit(tmp_path, either_library):
    download(either_library, "tiny/model", commit_of("gpt2"), "config.json", "model.safetensors")
    offline = {**either_library, "HF_HUB_OFFLINE": "1"}
    assert_runs("tiny/model", "gpt2", offline, "--revision", commit_of("gpt2"))
    assert "lacks its config.json at main" in refusal("tiny/model", env=offline)
    converting = ["lockstep", "convert", "--ckpt-dir", "tiny/model", "--output-dir", tmp_path / "shards"]
    run(*converting, "--revision", "old", env=either_library)
    assert_runs(tmp_path / "shards", "gpt2", either_library)
    assert "has no revision typo" in refusal("tiny/model", "--revision", "typo", env=either_library)


def test_a_folder_has_no_revision():
    arguments = ["generate", "--model", FIXTURES / "gptj", "--prompt", "a", "--revision", "old"]
    assert "is a folder" in error_of("lockstep", *arguments, status=2)


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline_forbids_a_download(hub, either_library, variable):
    assert variable in refusal("tiny/model", env={**either_library, variable: "1"})
    assert hub.asked == []


def test_an_unknown_name_says_what_to_check(either_library):
    assert "Check the name" in refusal("tiny/nothing", env=either_library)


def test_a_tokenizer_is_fetched_without_weights(hub, online):
    generate("gptj-ft", [{"prompt": "a"}], "--tokenizer", "tiny/model", env=online)
    assert "tokenizer.json" in hub.asked and "model.safetensors" not in hub.asked


def test_set_ups_own_python_is_found_in_a_new_shell(tmp_path, online):
    assert_runs("ownerless", "gpt2", {**online, "LOCKSTEP_PYTHON": "", "PATH": tmp_path})


def test_a_folder_needs_no_python(tmp_path, online):
    python = script(tmp_path / "python3", f"touch {tmp_path}/ran")
    assert_runs(FIXTURES / "gpt2", "gpt2", {**online, "LOCKSTEP_PYTHON": python})
    assert not (tmp_path / "ran").exists()


def test_code_in_the_current_folder_is_not_loaded(tmp_path, online):
    for module in ("json", "huggingface_hub", "importlib"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit(9)")
    assert_runs("ownerless", "gpt2", online, cwd=tmp_path)


@pytest.mark.parametrize("path", ["./gptj", "/no/such/folder", "a/b/c", "tiny/model", "two words/x"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, online, tmp_path, path):
    (tmp_path / "tiny").mkdir()
    assert f'there is no folder "{path}"' in refusal(path, env=online, cwd=tmp_path)
    assert hub.asked == []
