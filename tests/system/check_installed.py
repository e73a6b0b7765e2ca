"""Run every command of an installed qrun outside the checkout: `python check_installed.py QRUN_EXECUTABLE`.

The script imports only NumPy and onnx, so the interpreter of qrun's own environment can run it.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SAMPLES = Path(__file__).resolve().parents[2] / "samples"
TIMEOUT_SECONDS = 300
WORDS = ["one", "two", "three", "four"]
CNN = "cnn/model.onnx --inputs cnn/x.npy"
MODEL_PAIR = "cnn_float.onnx cnn/model.onnx --inputs samples.npy"

# Each case is a command line, its exit status, and a part of its text report. The JSON run of a case uses
# "json" for {form}, and the text run uses "text".
CASES = [
    (f"run {CNN} --top 1", 0, "1. class 1"),
    ("run decoder/model.onnx --text 'one two'", 0, "float32 [1, 2, 4]"),
    ("verify cnn --exact --junit {form}.xml", 0, "1 passed"),
    ("inspect cnn/model.onnx", 0, "logits"),
    (f"profile {CNN} --repeats 3 --html profile_{{form}}.html", 0, "Conv"),
    (f"profile {CNN} --repeats 3 --baseline profile.json", 0, "ms against"),
    (f"compare {MODEL_PAIR} --html compare_{{form}}.html", 0, "8 samples"),
    ("eval cnn/model.onnx --reference cnn_float.onnx -i samples.npy --html eval_{form}.html", 0, "8 samples"),
    ("eval decoder/model.onnx --text 'one two three four'", 0, "erplexity"),
    (f"repair {MODEL_PAIR} --target-sqnr 150 --output {{form}}.onnx --html repair_{{form}}.html", 1, "Wrote"),
    ("generate decoder/model.onnx --prompt one --max-tokens 3", 0, "three four one"),
    (f"locate {CNN} --dump cnn_device", 1, "First mismatch"),
    (f"vectors {CNN} --out {{form}}_vectors --format c --layout cmsis-nn", 0, "text_vectors"),
    ("cache", 0, "files"),
]


def save_decoder(directory):
    """Write a language model that predicts the next entry of `WORDS`. Its chat template appends "two"."""
    directory.mkdir()
    table = np.roll(np.eye(len(WORDS), dtype=np.float32), 1, axis=1)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "input_ids"], ["logits"])],
        "decoder",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "tokens", len(WORDS)])],
        [numpy_helper.from_array(table, "table")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), directory / "model.onnx")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": WORDS[0]},
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "chat_template.jinja").write_text("{{ messages[0].content }} two")


def run_command(executable, arguments, expected_status, directory):
    """Return the stdout of `executable`, run in `directory` with a cache of its own."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        [executable, *arguments],
        cwd=directory,
        env=environment | {"QRUN_CACHE_DIR": str(directory / "cache")},
        capture_output=True,
        encoding="utf-8",
        timeout=TIMEOUT_SECONDS,
    )
    if result.returncode != expected_status or "Traceback" in result.stderr:
        sys.exit(
            f"qrun {shlex.join(arguments)} exited with {result.returncode}, expected {expected_status}:\n"
            f"{result.stdout}{result.stderr}"
        )
    return result.stdout


def check_commands(executable, directory):
    shutil.copytree(SAMPLES, directory, dirs_exist_ok=True)
    save_decoder(directory / "decoder")
    samples = np.random.default_rng(0).normal(size=(8, 3, 32, 32))
    np.save(directory / "samples.npy", samples.astype(np.float32))
    for command_line, expected_status, expected_text in CASES:
        arguments = shlex.split(command_line.format(form="text"))
        report = run_command(executable, arguments, expected_status, directory)
        assert expected_text in report, f"the report of {command_line} lacks {expected_text!r}:\n{report}"
        if "--html" in arguments:
            page_path = directory / arguments[arguments.index("--html") + 1]
            assert "</html>" in page_path.read_text(encoding="utf-8"), f"{page_path.name} is incomplete"
        arguments = shlex.split(command_line.format(form="json"))
        document = run_command(executable, [*arguments, "--json"], expected_status, directory)
        assert json.loads(document), f"the JSON document of {command_line} is empty"
        (directory / f"{arguments[0]}.json").write_text(document, encoding="utf-8")
        print(f"ok    qrun {shlex.join(arguments)}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not (executable_path := shutil.which(sys.argv[1])):
        sys.exit(f"usage: {sys.argv[0]} QRUN_EXECUTABLE")
    with tempfile.TemporaryDirectory() as directory_name:
        check_commands(os.path.abspath(executable_path), Path(directory_name))
