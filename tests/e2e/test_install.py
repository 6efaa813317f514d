"""The installed tree, moved and used away from the checkout."""

import shutil
import subprocess

import pytest
from harness import BUILD, FIXTURES, ROOT, error_of, expected, generate, jsonl, parse_jsonl, run

pytestmark = pytest.mark.skipif(
    "LOCKSTEP_SANITIZE:BOOL=ON" in (BUILD / "CMakeCache.txt").read_text(),
    reason="only a sanitized program can load a sanitized library",
)


def call(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    root = tmp_path_factory.mktemp("install")
    call("cmake", "--install", BUILD, "--prefix", root / "first")
    return (root / "first").rename(root / "moved")


@pytest.fixture(scope="module")
def example(prefix):
    build = prefix.parent / "example"
    call("cmake", "-S", prefix / "share/doc/lockstep/library", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", build)
    return build / "library_example"


@pytest.mark.skipif(not (BUILD / "build.ninja").exists(), reason="asks Ninja")
def test_what_the_quickstart_builds_is_enough_to_install(prefix):
    assert "--target programs" in (ROOT / "scripts/quickstart.sh").read_text()
    built = call("ninja", "-C", BUILD, "-t", "commands", "programs")
    installed = [path.relative_to(prefix) for path in [*prefix.glob("bin/*"), *prefix.glob("lib/*.so")]]
    assert "lib/liblockstep.so" in map(str, installed)
    assert [path for path in installed if f"-o {path}" not in built] == []


def test_the_main_job_runs_from_a_moved_prefix(prefix, tmp_path):
    program = prefix / "bin" / "lockstep"
    [case, *_] = expected("gptj")["cases"]
    source = ["--ckpt-dir", FIXTURES / "gptj"]
    run(program, "convert", *source, "--output-dir", "model", "--n-inference-gpus", 2, cwd=tmp_path)
    request = {"prompt": case["prompt"], "max_tokens": 12, "temperature": 0}
    flags = ["--model", "model", "--input", "-", "--dtype", "fp32"]
    done = run(program, "generate", *flags, ranks=2, cwd=tmp_path, stdin=jsonl([request]))
    assert parse_jsonl(done.stdout)[0]["choices"][0]["token_ids"] == case["token_ids"]


def test_gptj_example_finds_the_installed_configs(prefix, tmp_path):
    stderr = run(prefix / "bin" / "gptj_example", status=1, cwd=tmp_path).stderr
    assert f"reading {prefix}/share/lockstep/configs/gptj_config.ini" in stderr


def test_only_the_public_header_is_installed_and_nothing_points_into_the_checkout(prefix):
    assert [path.name for path in prefix.rglob("*.h")] == ["lockstep.h"]
    for path in prefix.rglob("*.cmake"):
        assert str(ROOT) not in path.read_text()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_program_built_against_the_installed_library_generates(example, ranks):
    prompts = ["the tide", "holds its shard"]
    results = generate("gptj", [{"prompt": text, "max_tokens": 12, "temperature": 0} for text in prompts])
    texts = "".join(result["choices"][0]["text"] + "\n" for result in results)
    stdout = run(example, FIXTURES / "gptj", *prompts, "\x01" * 200, ranks=ranks).stdout
    assert stdout == texts.replace("\r", "\n") + "failed: prompt has 200 tokens; this model holds 128\n"


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_library_reports_a_failure_to_load_once(example, ranks):
    assert "there is no folder" in error_of(example, FIXTURES / "nowhere", "tide", ranks=ranks)


def test_the_library_looks_for_the_plugin_beside_itself(example, prefix, tmp_path):
    # Without any sign of a GPU it would not look at all.
    call("g++", "-shared", "-x", "c++", "/dev/null", "-o", tmp_path / "libcuda.so.1")
    plugin = prefix / "lib" / "liblockstep_cuda.so"
    plugin.unlink(missing_ok=True)
    assert str(plugin) in run(example, FIXTURES / "gptj", "tide", env={"LD_LIBRARY_PATH": tmp_path}).stderr


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="needs dpkg-dev")
def test_the_debian_package_depends_on_mpi_but_not_on_cuda(tmp_path):
    call("cpack", "--config", BUILD / "CPackConfig.cmake", "-G", "DEB", "-B", tmp_path)
    [package] = tmp_path.glob("*.deb")
    depends = call("dpkg-deb", "--field", package, "Depends")
    assert "openmpi-bin" in depends
    assert "libpcre2" in depends
    assert not any(name in depends for name in ("cuda", "cublas", "nccl"))
    assert "./usr/bin/gptj_example" in call("dpkg-deb", "--contents", package)
