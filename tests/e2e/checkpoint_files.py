"""Reads the fixtures' weights, and writes them in other layouts. A tensor is a nested list of floats."""

import json
import re
import shutil
import struct
import zipfile

import pytest
from harness import FIXTURES, expected, generate, run


def copy_of(fixture, folder):
    return shutil.copytree(FIXTURES / fixture, folder / fixture)


def convert_arguments(source, output, ranks=2):
    return [
        "lockstep",
        "convert",
        "--ckpt-dir",
        FIXTURES / source,
        "--output-dir",
        output,
        "--n-inference-gpus",
        ranks,
    ]


def convert(source, output, ranks=2, *flags):
    run(*convert_arguments(source, output, ranks), *flags)
    return output / f"{ranks}-gpu"


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def requests_for(fixture):
    options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    return [{"prompt": case["prompt"], **options} for case in expected(fixture)["cases"]]


def assert_matches(fixture, *flags, model=None, **options):
    """The model, by default the fixture itself, gives what transformers gave for the fixture."""
    results = generate(model or fixture, requests_for(fixture), *flags, **options)
    for result, case in zip(results, expected(fixture)["cases"], strict=True):
        choice = result["choices"][0]
        assert choice["token_ids"] == case["token_ids"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(case["token_logprobs"], abs=5e-4)
        assert result["prompt_logprobs"][1:] == pytest.approx(case["prompt_logprobs"], abs=5e-4)


def mean_error(fixture, *flags, model=None, **options):
    """Of log-probabilities along the expected tokens, which lower precision need not choose itself."""
    cases = expected(fixture)["cases"]
    requests = [
        {"prompt": c["prompt"] + c["token_ids"], "max_tokens": 0, "prompt_logprobs": 0} for c in cases
    ]
    errors = []
    for result, case in zip(generate(model or fixture, requests, *flags, **options), cases, strict=True):
        wanted = case["prompt_logprobs"] + case["token_logprobs"]
        errors += [abs(a - b) for a, b in zip(result["prompt_logprobs"][1:], wanted, strict=True)]
    return sum(errors) / len(errors)


def refusal(model, *flags, **options):
    """The one message with which a model is refused, before any output."""
    arguments = ["--model", model, "--input", "-", "--device", "cpu", *flags]
    done = run("lockstep", "generate", *arguments, stdin='{"prompt": [1]}\n', status=1, **options)
    assert done.stdout == "" and done.stderr.count("error: ") == 1, done.stderr
    return done.stderr.split("error: ")[1]


def shape_of(tensor):
    return [len(tensor), *shape_of(tensor[0])] if isinstance(tensor, list) else []


def flat(tensor):
    return [value for row in tensor for value in flat(row)] if isinstance(tensor[0], list) else tensor


def transpose(matrix):
    return [list(column) for column in zip(*matrix, strict=True)]


def cut(tensor, parts):
    size = len(tensor) // parts
    return [tensor[part * size : (part + 1) * size] for part in range(parts)]


def pack(tensor, dtype):
    values = flat(tensor)
    if dtype == "BF16":
        return b"".join(struct.pack("<f", value)[2:] for value in values)
    return struct.pack(f"<{len(values)}{'f' if dtype == 'F32' else 'e'}", *values)


def unpack(data, dtype, shape):
    if dtype == "BF16":
        data = b"".join(b"\0\0" + data[i : i + 2] for i in range(0, len(data), 2))
    tensor = [value for (value,) in struct.iter_unpack("<e" if dtype == "F16" else "<f", data)]
    for size in reversed(shape[1:]):
        tensor = cut(tensor, len(tensor) // size)
    return tensor


def split_safetensors(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header.pop("__metadata__", None)
    return header, content[end:]


def join_safetensors(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def edit_tensors(folder, pattern, change):
    """Applies `change` to the bytes of each tensor whose name matches."""
    header, data = split_safetensors(folder / "model.safetensors")
    data = bytearray(data)
    places = [slice(*entry["data_offsets"]) for name, entry in header.items() if re.search(pattern, name)]
    assert places
    for place in places:
        data[place] = change(bytes(data[place]))
    join_safetensors(folder / "model.safetensors", header, data)


def edit_header(folder, change):
    header, data = split_safetensors(folder / "model.safetensors")
    change(header)
    join_safetensors(folder / "model.safetensors", header, data)


def swap_halves(data):
    return bytes((byte << 4 | byte >> 4) & 255 for byte in data)


def read_tensors(fixture):
    header, data = split_safetensors(FIXTURES / fixture / "model.safetensors")
    return {
        name: unpack(data[slice(*e["data_offsets"])], e["dtype"], e["shape"]) for name, e in header.items()
    }


def write_tensors(folder, tensors):
    header, data = {}, b""
    for name, tensor in tensors.items():
        begin = len(data)
        data += pack(tensor, "F32")
        header[name] = {"dtype": "F32", "shape": shape_of(tensor), "data_offsets": [begin, len(data)]}
    join_safetensors(folder / "model.safetensors", header, data)


def npy(tensor, dtype):
    descr = {"BF16": "|V2", "F32": "<f4", "step": "<u4"}[dtype]
    text = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {tuple(shape_of(tensor))}, }}\n".encode()
    data = struct.pack("<I", tensor) if dtype == "step" else pack(tensor, dtype)
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text + data


def write_mesh_jax(folder):
    """gptj-deep as mesh-transformer-jax saves it: 8 shards, each a list of arrays cut into 16 pieces."""
    tensors = read_tensors("gptj-deep")

    def split(tensor, dtype="BF16"):
        return [npy(part, dtype) for part in cut(tensor, 8)]

    def split_outputs(matrix):
        return [npy(transpose(part), "BF16") for part in cut(matrix, 8)]

    def summed(vector):
        return [npy([value / 8 for value in vector], "BF16")] * 8

    def norm(name):
        bias, weight = tensors[f"{name}.bias"], tensors[f"{name}.weight"]
        return [[npy(v, "BF16")] + [npy([idle] * len(v), "BF16")] * 7 for v, idle in ((bias, 0), (weight, 1))]

    offsets = [(i - 8) / 16 for i in range(16)]
    embedding = [
        [a - b for a, b in zip(row, offsets, strict=True)] for row in tensors["transformer.wte.weight"]
    ]
    arrays = [summed(offsets), split(embedding, "F32")]
    for layer in sorted(range(12), key=str):
        at = f"transformer.h.{layer}."
        arrays += [split_outputs(tensors[f"{at}attn.{name}_proj.weight"]) for name in "qvk"]
        arrays += [
            split(transpose(tensors[at + "attn.out_proj.weight"])),
            split(tensors[at + "mlp.fc_in.bias"]),
            split_outputs(tensors[at + "mlp.fc_in.weight"]),
            summed(tensors[at + "mlp.fc_out.bias"]),
            split(transpose(tensors[at + "mlp.fc_out.weight"])),
            *norm(at + "ln_1"),
        ]
    arrays += [split(tensors["lm_head.bias"]), split_outputs(tensors["lm_head.weight"])]
    arrays += [*norm("transformer.ln_f"), [npy(383500, "step")] * 8]

    for shard in range(8):
        (folder / f"shard_{shard}").mkdir(parents=True)
        for piece in range(16):
            with zipfile.ZipFile(folder / f"shard_{shard}" / f"{piece}.npz", "w") as archive:
                for index, array in enumerate(arrays[piece * 8 : (piece + 1) * 8]):
                    with archive.open(f"arr_{index}.npy", "w", force_zip64=True) as member:
                        member.write(array[shard])
    (folder / "config.json").write_text('{"n_head": 4, "rotary_dim": 2}')
    return folder


def gpt2_with_neox_names(tensors):
    """With matrices as [outputs, inputs] too, which leaves only the order of q, k and v to differ."""
    names = {
        "transformer.h.": "layers.",
        "transformer.wte": "embed_in",
        "transformer.ln_f": "final_layer_norm",
        "ln_1": "input_layernorm",
        "ln_2": "post_attention_layernorm",
        "attn.c_attn": "attention.query_key_value",
        "attn.c_proj": "attention.dense",
        "c_fc": "dense_h_to_4h",
        "mlp.c_proj": "mlp.dense_4h_to_h",
    }
    renamed = {}
    for name, tensor in tensors.items():
        for old, new in names.items():
            name = name.replace(old, new)
        renamed[name] = transpose(tensor) if "layers" in name and len(shape_of(tensor)) == 2 else tensor
    return renamed


def write_faster_transformer(fixture, folder, ranks, dtype):
    """One of the GPT-2 and GPT-NeoX fixtures, as FasterTransformer's converter for that family writes it."""
    config = json.loads((FIXTURES / fixture / "config.json").read_text())
    tensors = {name.removeprefix("gpt_neox."): tensor for name, tensor in read_tensors(fixture).items()}
    neox = config["model_type"] == "gpt_neox"
    if neox:
        parallel = int(config["use_parallel_residual"])
        ini = f"[gptneox]\ninter_size = 64\nrotary_embedding = 4\nuse_gptj_residual = {parallel}\n"
        files = {"lm_head.weight": tensors["embed_out.weight"]}
    else:
        tensors = gpt2_with_neox_names(tensors)
        ini = "[gpt]\ninter_size = 72\nmax_pos_seq_len = 128\n"
        files = {"wpe": tensors["transformer.wpe.weight"]}
    ini += "head_num = 4\nsize_per_head = 8\nnum_layer = 2\nvocab_size = 101\nstart_id = 0\nend_id = 0\n"
    files["wte"] = tensors["embed_in.weight"]

    for name, tensor in tensors.items():
        if "query_key_value" in name:
            thirds = [sum(cut(tensor, 12)[i::3], []) for i in range(3)] if neox else cut(tensor, 3)
            parts = [sum((cut(third, ranks)[rank] for third in thirds), []) for rank in range(ranks)]
            parts = [transpose(part) if name.endswith("weight") else part for part in parts]
        elif "h_to_4h" in name:
            parts = [transpose(part) if name.endswith("weight") else part for part in cut(tensor, ranks)]
        elif "dense" in name and name.endswith("weight"):
            parts = cut(transpose(tensor), ranks)
        else:
            parts = []
            if "dense" in name or "norm" in name:
                divisor = ranks if neox and "dense" in name else 1
                files[name.replace("layer_norm", "layernorm")] = [value / divisor for value in tensor]
        files.update({f"{name}.{rank}": part for rank, part in enumerate(parts)})
    if neox and parallel:
        for at in ("layers.0.", "layers.1."):
            biases = zip(
                files[at + "attention.dense.bias"], files[at + "mlp.dense_4h_to_h.bias"], strict=True
            )
            files[at + "mlp.attention.bias.sum"] = [a + b for a, b in biases]

    folder = folder / f"{ranks}-gpu"
    folder.mkdir(parents=True)
    (folder / "config.ini").write_text(f"{ini}weight_data_type = fp{dtype[1:]}\n")
    for name, tensor in files.items():
        (folder / f"model.{name}.bin").write_bytes(pack(tensor, dtype))
    return folder
