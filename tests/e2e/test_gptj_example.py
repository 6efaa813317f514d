"""gptj_example and gpt_gemm, as a user of FasterTransformer runs them."""

import configparser
import json
import re
import shutil

import pytest
from checkpoint_files import write_faster_transformer, write_mesh_jax
from harness import FIXTURES, HOST_PLUGIN, ROOT, cuda_plugin, error_of, expected, generate, run

CASES = expected("gptj")["cases"]
PROMPTS = [case["prompt"] for case in CASES]
OUTPUTS = [case["token_ids"] for case in CASES]
ROW_LENGTH = max(map(len, PROMPTS)) + 12
# The expected outputs were made with no end token. This id is in none, and never among the best beams.
END = 299

INI = f"""\
[ft_instance_hyperparameter]
max_batch_size=8 ; never read
max_seq_len=128
beam_width=1
top_k=1
top_p=0.0
temperature=1.0
repetition_penalty=1.0
presence_penalty=0.0
min_length=0
len_penalty=0.0
beam_search_diversity_rate=0.0
tensor_para_size=1
pipeline_para_size=1
data_type=fp32
enable_custom_all_reduce=0
model_name=tiny_GPTJ
model_dir={FIXTURES / "gptj"}

[request]
request_batch_size={len(CASES)} # rows
request_output_len=12 # new tokens
memory_len=0

[tiny_GPTJ]
head_num=4
size_per_head=16
inter_size=256
vocab_size=301
decoder_layers=2
rotary_embedding=8
start_id=0
end_id={END}
prompt_learning_type=2
num_tasks=1

[tiny_GPTJ_task_0]
task_name=task_0
prompt_length=5

[lockstep]
device=cpu
seed=0
"""


def csv(rows, separator=", ", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


def ini_with(**values):
    text = INI
    for key, value in values.items():
        text, count = re.subn(rf"(?m)^{key}=.*$", f"{key}={value}", text)
        assert count == 1, key
    return text


def padded(outputs, prompts=PROMPTS, end=END):
    length = max(map(len, prompts)) + 12
    rows = [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]
    return [row + [end] * (length - len(row)) for row in rows]


class Checkout:
    """A tree with FasterTransformer's paths. Programs run in its build folder."""

    def __init__(self, root):
        self.build = root / "build"
        self.inputs = root / "examples" / "cpp" / "gptj"
        self.build.mkdir()
        self.inputs.mkdir(parents=True)
        self.write("start_ids.csv", csv(PROMPTS))
        self.set()

    def write(self, name, content):
        (self.inputs / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def set(self, **values):
        self.write("gptj_config.ini", ini_with(**values))
        return self

    def run(self, *arguments, program="gptj_example", **options):
        return run(program, *arguments, cwd=self.build, **options)

    def out(self):
        return [list(map(int, line.split())) for line in (self.build / "out").read_text().splitlines()]

    def rows(self, *arguments, **options):
        self.run(*arguments, **options)
        return self.out()

    def outputs(self):
        return [row[len(prompt) : len(prompt) + 12] for prompt, row in zip(PROMPTS, self.rows(), strict=True)]

    def error(self, **options):
        message = error_of("gptj_example", cwd=self.build, **options)
        assert not (self.build / "out").exists()
        return message


@pytest.fixture
def ft(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.parametrize(("model", "ranks"), [("gptj", 1), ("gptj-ft", 2), ("gptj-ft", 4)])
def test_out_and_the_printed_lines_have_fastertransformers_form(ft, model, ranks):
    done = ft.set(model_dir=FIXTURES / model).run(ranks=ranks)
    rows = padded(OUTPUTS)
    assert (ft.build / "out").read_text() == csv(rows, " ", " \n")
    lines = done.stdout.splitlines()
    assert lines[0] == f"Total ranks: {ranks}."
    assert lines[2:5] == [
        f"Writing {len(rows) * ROW_LENGTH} elements",
        "".join(f"{token:5d} " for token in rows[0][:10]),
        f"zeroCount = {sum(row.count(0) for row in rows)}",
    ]
    assert re.fullmatch(
        rf"\[INFO\] request_batch_size 7 beam_width 1 head_num 4 size_per_head 16 "
        rf"total_output_len {ROW_LENGTH} decoder_layers 2 vocab_size 301 "
        r"FT-CPP-decoding-beamsearch-time \d+\.\d\d ms",
        lines[5],
    )
    assert "no effect" not in done.stderr


def test_a_folder_without_config_ini_takes_its_sizes_from_the_runs(ft, tmp_path):
    model = shutil.copytree(FIXTURES / "gptj-ft", tmp_path / "weights")
    (model / "2-gpu" / "config.ini").unlink()
    assert ft.set(model_dir=model).rows() == padded(OUTPUTS)


def write_ini_as_fauxpilot_does(folder, fixture, **changes):
    """Its converter writes its own arguments, then the transformers config, as Python prints them."""
    config = json.loads((FIXTURES / fixture / "config.json").read_text())
    arguments = {"saved_dir": "/models/c/fastertransformer/1", "in_file": "c-hf", "infer_gpu_num": 2}
    others = {
        "id2label": {0: "LABEL_0", 1: "LABEL_1"},
        "pruned_heads": {},
        "_name_or_path": "",
        "prefix": None,
    }
    values = {**arguments, **config, **others, "weight_data_type": "fp32", **changes}
    ini = configparser.ConfigParser()
    ini["gpt"] = {key: str(value) for key, value in values.items()}
    with open(folder / "config.ini", "w") as file:
        ini.write(file)


@pytest.fixture
def faster_transformer_gptj(tmp_path):
    return shutil.copytree(FIXTURES / "gptj-ft", tmp_path / "weights") / "2-gpu"


def test_fauxpilots_folder_runs_with_the_settings_that_it_records(ft, faster_transformer_gptj):
    folder = faster_transformer_gptj
    write_ini_as_fauxpilot_does(folder, "gptj")
    assert ft.set(model_dir=folder.parent).rows() == padded(OUTPUTS)
    for change in ({"activation_function": "relu"}, {"layer_norm_epsilon": 1.0}):
        write_ini_as_fauxpilot_does(folder, "gptj", **change)
        assert ft.rows() != padded(OUTPUTS)

    end = OUTPUTS[0][1]
    write_ini_as_fauxpilot_does(folder, "gptj", eos_token_id=end)
    fits, too_long = generate(
        folder, [{"prompt": PROMPTS[0], "temperature": 0}, {"prompt": [1] * 129}], status=3
    )
    assert fits["choices"][0]["token_ids"] == OUTPUTS[0][: OUTPUTS[0].index(end) + 1]
    assert "holds 128" in too_long["error"]["message"]


def test_fauxpilots_folder_asks_for_codegens_tokenizer(tmp_path, faster_transformer_gptj):
    write_ini_as_fauxpilot_does(faster_transformer_gptj, "gptj", tokenizer_class="CodeGenTokenizer")
    arguments = ["--model", faster_transformer_gptj, "--input", "-", "--device", "cpu"]
    done = run("lockstep", "generate", *arguments, env={"HF_HUB_CACHE": tmp_path / "empty"})
    assert "using Salesforce/codegen-350M-mono" in done.stderr


def test_a_gpt2_folder_may_have_transformers_keys_too(tmp_path):
    folder = write_faster_transformer("gpt2", tmp_path, 2, "F32")
    write_ini_as_fauxpilot_does(folder, "gpt2")
    case = expected("gpt2")["cases"][2]
    [result] = generate(
        folder, [{"prompt": case["prompt"], "max_tokens": 12, "temperature": 0, "ignore_eos": True}]
    )
    assert result["choices"][0]["token_ids"] == case["token_ids"]


def test_gptj_may_be_under_gpt_with_fastertransformers_keys(ft, faster_transformer_gptj):
    ini = faster_transformer_gptj / "config.ini"
    ini.write_text(ini.read_text().replace("[gptj]", "[gpt]"))
    assert ft.set(model_dir=ini.parent).rows() == padded(OUTPUTS)


def early_ini(is_half, **values):
    text = ini_with(**{"len_penalty": 1.0, **values}).replace("data_type=fp32", f"is_half={is_half}")
    return text.replace("inter_size=256\n", "")


def test_an_ini_from_before_mid_2022_runs_on_a_folder_of_its_time(ft, faster_transformer_gptj):
    (faster_transformer_gptj / "config.ini").unlink()
    ft.write("gptj_config.ini", early_ini(0, model_dir=faster_transformer_gptj.parent))
    stderr = ft.run().stderr
    assert ft.out() == padded(OUTPUTS)
    assert "in fp32" in stderr
    assert "no effect" not in stderr
    ft.write("gptj_config.ini", early_ini(1))
    assert "in fp16" in ft.run().stderr


def test_beside_is_half_a_len_penalty_of_1_is_none(ft):
    ft.write("gptj_config.ini", early_ini(0, beam_width=3, len_penalty=2.0))
    assert "len_penalty is '2.0'; expected 1" in ft.error()
    end = CASES[0]["beams"][0][1]
    ft.write("gptj_config.ini", early_ini(0, beam_width=3, end_id=end))
    assert (
        ft.rows()
        == ft.set(beam_width=3, end_id=end).rows()
        != ft.set(beam_width=3, end_id=end, len_penalty=1).rows()
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_beams_are_lines_of_their_own_best_first(ft, ranks):
    beams = [beam for case in CASES for beam in case["beams"]]
    prompts = [prompt for prompt in PROMPTS for _ in range(3)]
    assert ft.set(beam_width=3, top_k=0, top_p=0.5).rows(ranks=ranks) == padded(beams, prompts)


def test_len_penalty_trades_short_beams_for_long_ones(ft):
    end = CASES[0]["beams"][0][1]
    short, long = (ft.set(beam_width=3, end_id=end, len_penalty=value).rows()[0] for value in (0, 5))
    assert short == padded([CASES[0]["beams"][0][:2]] * 7, end=end)[0]
    assert end not in long[: len(PROMPTS[0]) + 2]


def test_a_row_ends_at_the_inis_end_id_but_not_before_min_length(ft):
    end = OUTPUTS[0][1]
    cut = [output[: output.index(end) + 1] if end in output else output for output in OUTPUTS]
    assert ft.set(end_id=end).rows() == padded(cut, end=end)
    assert all(end not in output[:9] for output in ft.set(end_id=end, min_length=9).outputs())


def test_presence_penalty_counts_the_prompt_too(ft):
    assert any(set(prompt) & set(output) for prompt, output in zip(PROMPTS, OUTPUTS, strict=True))
    for prompt, output in zip(PROMPTS, ft.set(presence_penalty=100).outputs(), strict=True):
        assert len(set(output) - set(prompt)) == 12 or END in output


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        ({"repetition_penalty": 2.0}, {"temperature": 0, "repetition_penalty": 2.0}),
        ({"top_k": 5, "temperature": 0.7}, {"top_k": 5, "temperature": 0.7}),
        ({"top_k": 0, "top_p": 0.5}, {"top_p": 0.5}),
    ],
)
def test_decoding_keys_mean_what_the_request_fields_do(ft, keys, fields):
    requests = [{"prompt": p, "max_tokens": 12, "ignore_eos": True, "stop_token_ids": [END]} for p in PROMPTS]
    results = generate("gptj", [{**request, **fields} for request in requests], "--seed", 3)
    outputs = [result["choices"][0]["token_ids"] for result in results]
    assert outputs != OUTPUTS
    assert ft.set(seed=3, **keys).rows() == padded(outputs)


def test_a_stop_phrase_ends_its_row_and_stays_in_it(ft):
    ft.write("stop_words.csv", csv([OUTPUTS[0][1:3] + OUTPUTS[1][:1], [2, 3, -1]]))
    outputs = ft.outputs()
    assert outputs[0] == OUTPUTS[0][:3] + [END] * 9
    assert outputs[1] == OUTPUTS[1][:1] + [END] * 11


FIRST, SECOND = OUTPUTS[0][:1], OUTPUTS[1][1:3]


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param([FIRST + SECOND, [1, 3, -1]], id="offsets"),
        pytest.param([FIRST + SECOND, [1, 3]], id="offsets-without-filler"),
        pytest.param([FIRST + SECOND + [0], [1, 3, -1, -1]], id="offsets-with-padded-ids"),
        pytest.param([FIRST, SECOND], id="plain-list-of-two"),
        pytest.param([FIRST, SECOND, SECOND], id="plain-list"),
    ],
)
def test_bad_phrases_are_never_completed(ft, rows):
    ft.write("bad_words.csv", csv(rows))
    outputs = ft.outputs()
    assert all(FIRST[0] not in output for output in outputs)
    assert outputs[1][:2] == OUTPUTS[1][:2]
    assert outputs[1][2] != OUTPUTS[1][2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad_words.csv", "7,8,9\n1,1,1\n", "line 2: expected an offset above 1 and at most 3 in column 2"),
        ("bad_words.csv", "7,8\n3,9\n", "at most 2 in column 1, found 3"),
        ("stop_words.csv", "7,8,9\n2,-1,-1\n", "the offsets cover 2 of the 3 ids"),
        ("stop_words.csv", "7,8,9\n1,-1,3\n", "in column 2, found -1"),
        ("stop_words.csv", "7,301\n2,-1\n", "line 1, column 2: expected a token id from 0 to 300, found 301"),
        ("start_ids.csv", "1,2\n\n3,x\n", "line 3, column 2: expected a token id, found 'x'"),
        ("start_ids.csv", "1,,2\n", "line 1, column 2: expected a token id, found an empty cell"),
        ("start_ids.csv", "1,234;5\n", "found '1,234'"),
        ("start_ids.csv", "99999999999\n", "found '99999999999'"),
        ("start_ids.csv", "\n", "is empty"),
        ("start_ids.csv", "1,2\n".encode("utf-16"), "saved as UTF-16"),
        ("gptj_config.ini", INI + "top_k\n", "expected key=value, [section] or a comment; found 'top_k'"),
        ("gptj_config.ini", INI + "seed=1\n", "[lockstep] seed is '0' on line 43 and '1' on line 44"),
        ("gptj_config.ini", INI.replace("top_p=0.0\n", ""), "[ft_instance_hyperparameter] top_p is missing"),
        ("gptj_config.ini", INI + "seed=" + "0" * 9000, "line 44 has 9005 bytes; the limit is 8000"),
    ],
    ids=lambda value: repr(value[-20:]),
)
def test_a_malformed_file_is_refused_with_the_place(ft, name, content, message):
    ft.write(name, content)
    error = ft.error()
    assert name in error
    assert message in error


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"head_num": 16}, "[tiny_GPTJ] head_num is '16'; expected the checkpoint's 4"),
        ({"size_per_head": 32}, "size_per_head is '32'; expected the checkpoint's 16"),
        ({"inter_size": 128}, "inter_size is '128'; expected the checkpoint's 256"),
        ({"vocab_size": 50400}, "vocab_size is '50400'; expected the checkpoint's 301"),
        ({"decoder_layers": 1}, "decoder_layers is '1'; expected the checkpoint's 2"),
        ({"rotary_embedding": 4}, "rotary_embedding is '4'; expected the checkpoint's 8"),
        ({"end_id": 301}, "end_id is '301'; expected a whole number from 0 to 300"),
        ({"model_name": "other"}, "model_name is 'other'"),
        ({"model_dir": FIXTURES / "mamba"}, "a model with attention"),
        ({"data_type": "int8"}, "data_type is 'int8'; expected fp32, fp16 or bf16"),
        ({"top_p": "0,5"}, "line 6: [ft_instance_hyperparameter] top_p is '0,5'; expected a number"),
        ({"top_k": "4x"}, "top_k is '4x'; expected a whole number"),
        ({"max_seq_len": 13}, f"max_seq_len is '13'; expected at least {ROW_LENGTH}"),
        ({"max_seq_len": 999, "request_output_len": 128}, "this model holds 128"),
        ({"memory_len": 13}, "memory_len is '13'"),
        ({"beam_width": 2, "beam_search_diversity_rate": -0.5}, "beam_search_diversity_rate is '-0.5'"),
        ({"beam_width": 2, "temperature": 0.7}, "temperature is '0.7'"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(ft, values, message):
    assert message in ft.set(**values).error()


def test_all_ranks_end_with_one_message(ft):
    assert "head_num" in ft.set(head_num=16).error(ranks=2)


def test_a_mistyped_key_is_pointed_out(ft):
    ft.write("gptj_config.ini", INI.replace("min_length", "min_lenght"))
    assert "line 10: [ft_instance_hyperparameter] has no key min_lenght" in ft.run().stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (INI.replace("[lockstep]", "[lockstp]"), "line 42: the keys in [lockstp] have no effect"),
        (INI.replace("[request]", "[requests]"), "line 21: the keys in [requests] have no effect"),
        (
            INI.replace("hyperparameter", "hyperparameters"),
            "line 2: the keys in [ft_instance_hyperparameters]",
        ),
        ("top_k=5\n" + INI, "line 1: the keys before the first section have no effect"),
    ],
    ids=["optional", "required", "first", "none"],
)
def test_a_mistyped_section_is_pointed_out(ft, text, message):
    ft.write("gptj_config.ini", text + "[another_model]\nhead_num=2\n")
    stderr = ft.run(status=None).stderr
    assert message in stderr
    assert stderr.count("no effect") == 1


SAVED_AS = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old-mac": lambda text: text.replace("\n", "\r").rstrip(),
    "spreadsheet": lambda text: ",,\n" + text.replace("\n", ",,\r\n,,,\r\n"),
    "indented": lambda text: "\n" + text.replace("\n", " \n\t "),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them_read_like_clean_ones(ft, form):
    ft.write("gptj_config.ini", SAVED_AS[form](INI))
    ft.write("start_ids.csv", SAVED_AS[form](csv(PROMPTS)))
    ft.write("stop_words.csv", SAVED_AS[form](csv([OUTPUTS[0][:2], [2, -1]])))
    assert ft.rows() == padded([OUTPUTS[0][:2], *OUTPUTS[1:]])


@pytest.mark.parametrize(("separator", "cell"), [(";", "{}"), ("\t", "{}"), (",", '"{}"'), (",", "{}.0")])
def test_cells_may_be_written_as_other_tools_write_them(ft, separator, cell):
    ft.write("start_ids.csv", csv([map(cell.format, prompt) for prompt in PROMPTS], separator))
    assert ft.rows() == padded(OUTPUTS)


def test_ini_lines_may_be_long_or_quoted_and_names_ignore_case(ft, tmp_path):
    long_path = "/." * 500 + str(shutil.copytree(FIXTURES / "gptj", tmp_path / "try #2 ;new"))
    text = ini_with(
        model_dir=f'"{long_path}" # ' + "remark " * 2000, top_k="1#greedy", data_type="FP32", device="CPU"
    )
    ft.write("gptj_config.ini", text.replace("[request]", "[ Request ]").replace("head_num=", "HEAD_NUM : "))
    assert ft.rows() == padded(OUTPUTS)


def test_csv_files_beside_a_named_ini_come_first(ft, tmp_path):
    (tmp_path / "mine.ini").write_text(ini_with(request_batch_size=1))
    (tmp_path / "start_ids.csv").write_text(csv(PROMPTS[2:3]))
    assert ft.rows("../mine.ini") == [PROMPTS[2] + OUTPUTS[2]]


def test_request_batch_size_sets_the_number_of_rows(ft):
    assert ft.set(request_batch_size=2).rows() == padded(OUTPUTS)[:2]
    assert "has 7 prompt(s) and request_batch_size is 8" in ft.set(request_batch_size=8).run().stderr
    assert ft.out()[7][: ROW_LENGTH - 12] == [END] * (ROW_LENGTH - 12)


def test_without_prompts_rows_start_from_start_id(ft):
    (ft.inputs / "start_ids.csv").unlink()
    [start] = PROMPTS[0]
    assert ft.set(start_id=start, request_batch_size=2).rows() == [OUTPUTS[0]] * 2


def test_with_no_ini_in_sight_ours_is_read(tmp_path):
    (tmp_path / "build").mkdir()
    stderr = run("gptj_example", cwd=tmp_path / "build", status=1).stderr
    assert f"reading {ROOT / 'configs' / 'gptj_config.ini'}" in stderr
    assert "start_ids.csv: 8 prompt(s)" in stderr
    assert "no effect" not in stderr
    assert "../models/j6b_ckpt" in stderr.split("error: ")[1]


@pytest.mark.parametrize(
    "content",
    [
        "batch_size, seq_len, head_num ### batchCount, n, m, k\n8 1 16 256 1 ### 1 192 8 64 99 -1 -1 0.07\n",
        "8 1 16 256 1 ### 1 192 8 64 99 -1 -1 -1 -1 -1 -1 -1 0.075000\n",
        "",
    ],
    ids=["whole", "no-header", "empty"],
)
def test_fastertransformers_gemm_config_never_breaks_a_run(ft, content):
    (ft.build / "gemm_config.in").write_text(content)
    assert f"gpt_gemm 7 1 {ROW_LENGTH - 12} 4 16 256 301 0 1" in ft.run().stderr
    assert ft.out() == padded(OUTPUTS)


def test_gpt_gemm_with_other_sizes_makes_the_run_print_the_right_command(ft):
    ft.set(request_batch_size=1).write("start_ids.csv", csv(PROMPTS[1:2]))
    ft.run(1, 1, 2, 4, 8, 256, 301, 0, 1, program="gpt_gemm")
    warning = re.search(r"do not match this model.*gpt_gemm (.*)", ft.run(ranks=2).stderr)
    assert warning[1].startswith("1 1 2 4 16 256 301 0 2 --device cpu --threads ")

    ft.run(*warning[1].split(), program="gpt_gemm")
    stderr = ft.run(ranks=2).stderr
    assert re.search(r"gemm_config.in: [1-9]\d* hits, 0 misses", stderr)
    assert "gpt_gemm" not in stderr
    assert ft.out() == [PROMPTS[1] + OUTPUTS[1]]


def test_fastertransformers_three_commands_work_as_typed(ft):
    cases = expected("gptj-deep")["cases"]
    prompts, outputs = ([case[key] for case in cases] for key in ("prompt", "token_ids"))
    end = max(set(range(104)).difference(*outputs))
    sizes = {"size_per_head": 4, "inter_size": 32, "vocab_size": 104, "decoder_layers": 12}
    ft.set(
        model_dir="../models/j6b_ckpt/",
        request_batch_size=len(cases),
        end_id=end,
        rotary_embedding=2,
        **sizes,
    )
    ft.write("start_ids.csv", csv(prompts))
    write_mesh_jax(ft.build / "step_383500")

    folders = ["--output-dir", "../models/j6b_ckpt", "--ckpt-dir", "./step_383500/"]
    ft.run("convert", *folders, "--n-inference-gpus", 2, program="lockstep")
    ft.run(1, 1, 32, 16, 128, 16384, 50400, 1, 1, program="gpt_gemm")
    stderr = ft.run(ranks=2).stderr
    assert ft.out() == padded(outputs, prompts, end)
    assert "do not match this model" in stderr
    assert f"gpt_gemm {len(cases)} 1 {max(map(len, prompts))} 4 4 32 104 0 2" in stderr


@pytest.mark.skipif(not HOST_PLUGIN.exists(), reason="needs the host build of the CUDA sources")
def test_tuning_and_running_on_the_cuda_back_end(ft):
    plugin = {"LOCKSTEP_CUDA_PLUGIN": cuda_plugin()}
    ft.set(request_batch_size=1, device="cuda").write("start_ids.csv", csv(PROMPTS[1:2]))
    ft.run(1, 1, 2, 4, 16, 256, 301, 0, "--device", "cuda", program="gpt_gemm", env=plugin)
    stderr = ft.run(env=plugin).stderr
    assert re.search(r"gemm_config.in: [1-9]\d* hits, 0 misses", stderr)
    assert ft.out() == [PROMPTS[1] + OUTPUTS[1]]


def test_gpt_gemm_appends_only_when_asked(ft):
    def dtypes_after(data_type, append):
        ft.run(1, 1, 1, 2, 8, 32, 16, data_type, 1, append, program="gpt_gemm")
        return {entry["dtype"] for entry in json.loads((ft.build / "gemm_config.in").read_text())["entries"]}

    assert dtypes_after(0, 1) == {"fp32"}
    assert dtypes_after(1, 1) == {"fp32", "fp16"}
    assert dtypes_after(2, 0) == {"bf16"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("1 1 32 16", "size_per_head is required"),
        ("1 1 32 16 256 16384 50400 3", "data_type: expected a whole number from 0 to 2"),
        ("1 1 32 16 99999999 16384 50400 1", "size_per_head: expected a whole number"),
    ],
)
def test_gpt_gemm_checks_its_arguments(tmp_path, arguments, message):
    assert message in error_of("gpt_gemm", *arguments.split(), status=2, cwd=tmp_path)


@pytest.mark.parametrize("program", ["gptj_example", "gpt_gemm", "mamba_example"])
def test_help_has_an_example_and_there_is_a_version(program):
    assert program in run(program, "--help").stdout.split("Example:")[1]
    assert re.fullmatch(r"lockstep \d+\.\d+\.\d+\n", run(program, "--version").stdout)
