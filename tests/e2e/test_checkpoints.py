"""Every layout gives the same model, and a broken one is refused by name before any output."""

import json
import os
import pickle
import shutil
import zipfile

import pytest
from checkpoint_files import (
    assert_matches,
    copy_of,
    edit_json,
    flip_byte,
    join_safetensors,
    read_tensors,
    refusal,
    requests_for,
    split_safetensors,
    write_faster_transformer,
    write_mesh_jax,
    write_tensors,
)
from harness import FIXTURES, generate


def rezip(path, compression=zipfile.ZIP_STORED, **replacements):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, replacements.get(name.split("/", 1)[1], content))


@pytest.fixture(scope="module")
def mesh_jax(tmp_path_factory):
    return write_mesh_jax(tmp_path_factory.mktemp("jax") / "step_383500")


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize(
    ("layout", "fixture"),
    [("gptj-bin", "gptj"), ("gptj-ft", "gptj"), ("mamba-original", "mamba"), ("llama3-bin", "llama3")],
)
def test_layout_gives_the_reference_tokens(layout, fixture, ranks):
    assert_matches(fixture, model=layout, ranks=ranks)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_mesh_transformer_jax_with_layers_in_text_order(mesh_jax, ranks):
    assert_matches("gptj-deep", model=mesh_jax, ranks=ranks)


@pytest.mark.parametrize(("written_for", "ranks"), [(2, 1), (4, 2), (1, 4)])
@pytest.mark.parametrize(("fixture", "dtype"), [("gpt2", "F16"), ("gpt-neox", "F32")])
def test_faster_transformer_folder_on_any_rank_count(tmp_path, fixture, dtype, written_for, ranks):
    assert_matches(
        fixture, model=write_faster_transformer(fixture, tmp_path, written_for, dtype), ranks=ranks
    )


def test_faster_transformer_sequential_neox_gets_its_whole_biases(tmp_path):
    fixture = "gpt-neox-sequential"
    with_tanh = copy_of(fixture, tmp_path)
    edit_json(with_tanh / "config.json", hidden_act="gelu_fast")
    converted = write_faster_transformer(fixture, tmp_path, 2, "F32").rename(tmp_path / "renamed")
    assert generate(converted, requests_for(fixture)) == generate(with_tanh, requests_for(fixture))


def test_gpt2_as_published_has_no_prefix_and_stores_its_masks(tmp_path):
    model = copy_of("gpt2", tmp_path)
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in read_tensors("gpt2").items()}
    write_tensors(model, {**tensors, "h.0.attn.bias": [[[[1, 0], [1, 1]]]]})
    assert_matches("gpt2", model=model)


def test_zip64(tmp_path, monkeypatch):
    model = copy_of("gptj-bin", tmp_path)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)
    rezip(model / "pytorch_model.bin")
    assert b"PK\x06\x06" in (model / "pytorch_model.bin").read_bytes()[-200:]
    assert_matches("gptj", model=model)


def test_config_saved_by_windows(tmp_path):
    config = copy_of("gpt2", tmp_path) / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    assert_matches("gpt2", model=config.parent)


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 30),
    "long": lambda path: path.write_bytes(path.read_bytes() + bytes(4)),
    "altered": lambda path: flip_byte(path, path.stat().st_size // 2),
    "pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize(
    ("fixture", "file", "damage"),
    [
        (fixture, file, damage)
        for fixture, file, kinds in [
            ("gpt2", "config.json", "missing empty cut pipe"),
            ("gpt2", "model.safetensors", "missing empty cut long pipe"),
            ("llama-head48", "model-00002-of-00002.safetensors", "missing cut"),
            ("gptj-bin", "pytorch_model.bin", "empty cut altered"),
            ("gptj-ft", "2-gpu/model.layers.1.attention.dense.weight.1.bin", "missing cut long pipe"),
            ("gptj-ft", "2-gpu/config.ini", "missing empty"),
            ("shards-v1", "rank-1.safetensors", "missing cut long altered"),
            ("shards-v1", "lockstep.json", "missing cut altered"),
        ]
        for damage in kinds.split()
    ],
)
def test_damaged_file_is_named(tmp_path, fixture, file, damage):
    model = copy_of(fixture, tmp_path)
    DAMAGE[damage](model / file)
    assert file in refusal(model)


@pytest.mark.parametrize(
    ("file", "damage"),
    [("shard_7/15.npz", "missing"), ("shard_0/3.npz", "missing"), ("shard_2/4.npz", "cut")],
)
def test_damaged_mesh_jax_piece_is_named(tmp_path, mesh_jax, file, damage):
    model = shutil.copytree(mesh_jax, tmp_path / "copy")
    DAMAGE[damage](model / file)
    assert file in refusal(model)


def test_mesh_jax_attention_is_not_guessed_for_another_size_than_gptj_6b(tmp_path, mesh_jax):
    model = shutil.copytree(mesh_jax, tmp_path / "model")
    (model / "config.json").unlink()
    assert "does not record its attention" in refusal(model)


def test_altered_mesh_jax_array_fails_its_crc(tmp_path, mesh_jax):
    piece = shutil.copytree(mesh_jax, tmp_path / "copy") / "shard_5/2.npz"
    flip_byte(piece, piece.read_bytes().index(b"PK\x03\x04", 4) - 1)
    assert "shard_5/2.npz is damaged: member arr_0.npy" in refusal(tmp_path / "copy")


def test_damage_that_only_one_rank_reads_ends_all_ranks(tmp_path):
    model = copy_of("shards-v1", tmp_path)
    flip_byte(model / "rank-1.safetensors", -1)
    assert "out_proj.weight in" in refusal(model, ranks=2)


@pytest.mark.parametrize(
    ("fixture", "changes", "named"),
    [
        ("gptj", {"vocab_size": 300}, "has shape [301, 64]; the model's configuration calls for [300, 64]"),
        ("gptj", {"n_layer": 3}, "no tensor transformer.h.2.ln_1.weight"),
        ("gptj", {"n_layer": 1}, "transformer.h.1."),
        ("gptj", {"model_type": "llama"}, "no tensor model.embed_tokens.weight"),
        ("llama3", {"mlp_bias": False}, "mlp.down_proj.bias"),
    ],
)
def test_config_that_disagrees_with_the_tensors(tmp_path, fixture, changes, named):
    model = copy_of(fixture, tmp_path)
    edit_json(model / "config.json", **changes)
    assert named in refusal(model)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("fp32", "fp16", "model.wte.bin has 77056 bytes; expected 38528"),
        ("fp32", "int8", "weight_data_type"),
        ("num_layer = 2", "num_layer = 1", "model.layers.1.input_layernorm.weight.bin"),
        ("[gptj]", "[gpt]\nmodel_variant = opt-pre", "model_variant"),
    ],
)
def test_faster_transformer_ini_that_disagrees_with_the_files(tmp_path, old, new, named):
    ini = copy_of("gptj-ft", tmp_path) / "2-gpu/config.ini"
    ini.write_text(ini.read_text().replace(old, new))
    assert named in refusal(ini.parent)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"dtype": "F32"}, "has 6464 bytes; expected 12928"),
        ({"dtype": "I16"}, "has type I16"),
        ({"shape": [2**40, 2**40]}, "shape"),
        ({"data_offsets": [0, 2**50], "shape": [2**49]}, "wte.weight"),
    ],
)
def test_mislabelled_tensor(tmp_path, changes, named):
    path = copy_of("gpt2", tmp_path) / "model.safetensors"
    header, data = split_safetensors(path)
    header["transformer.wte.weight"].update(changes)
    join_safetensors(path, header, data)
    assert named in refusal(path.parent)


@pytest.mark.parametrize(
    ("fixture", "file", "content", "named"),
    [
        ("gpt2", "model.safetensors", (2**40).to_bytes(8, "little") + b"{}", "the limit is"),
        ("gpt2", "model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("gptj-bin", "pytorch_model.bin", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "Save it again"),
    ],
)
def test_file_of_another_kind(tmp_path, fixture, file, content, named):
    model = copy_of(fixture, tmp_path)
    (model / file).write_bytes(content)
    assert named in refusal(model)


def test_pickle_runs_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    model = copy_of("gptj-bin", tmp_path)
    rezip(model / "pytorch_model.bin", **{"data.pkl": pickle.dumps({"weight": MakesFolder()}, 2)})
    assert "posix.mkdir" in refusal(model)
    assert not (tmp_path / "made").exists()


def test_compressed_archive_is_refused(tmp_path):
    model = copy_of("gptj-bin", tmp_path)
    rezip(model / "pytorch_model.bin", zipfile.ZIP_DEFLATED)
    assert "compressed" in refusal(model)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_index_cannot_lead_outside_its_folder(tmp_path, way):
    model = copy_of("llama-head48", tmp_path)
    name = "model-00002-of-00002.safetensors"
    outside = (model / name).rename(tmp_path / name)
    index = model / "model.safetensors.index.json"
    if way == "link":
        (model / name).symlink_to(outside)
    else:
        listed = json.dumps(f"../{name}" if way == "relative" else str(outside))
        index.write_text(index.read_text().replace(f'"{name}"', listed))
    assert "its folder" in refusal(model)


def test_folder_of_links_to_another_is_followed(tmp_path):
    for file in (FIXTURES / "llama-head48").iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert_matches("llama-head48", model=tmp_path)


def test_folder_without_a_checkpoint(tmp_path):
    assert "holds no checkpoint" in refusal(tmp_path)
