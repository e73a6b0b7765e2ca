"""Call the command line, and write the small models and test directories that its tests need."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qrun.cli import main

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "samples"


@dataclass
class CliResult:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        def reject_constant(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.stdout, parse_constant=reject_constant)


def run_cli(*arguments):
    out = io.StringIO()
    err = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(map(str, arguments)))
    assert not re.search("internal (fault|error)", err.getvalue()), err.getvalue()
    return CliResult(status, out.getvalue(), err.getvalue())


def get_cli_error(*arguments):
    """Run a command that must exit with status 2 and suggest a fix, and return its standard error."""
    result = run_cli(*arguments)
    assert result.status == 2, result
    assert len(result.stderr[result.stderr.index("error: ") :].splitlines()) >= 2, result.stderr
    return result.stderr


def start_cli(*arguments, python=(), env=None, **options):
    """Start qrun in a subprocess. `python` holds interpreter options, and `options` go to `Popen`."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    command = [sys.executable, *python, "-m", "qrun", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}), **options)


def make_value_info(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def save_model(path, nodes, inputs, outputs, constants=None):
    """Write a model to `path`. `inputs` are ValueInfoProtos; `outputs` are ValueInfoProtos or names."""
    outputs = [
        helper.make_empty_tensor_value_info(item) if isinstance(item, str) else item for item in outputs
    ]
    initializers = [numpy_helper.from_array(value, name) for name, value in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


def save_identity_model(path, *inputs, outputs=None):
    """Write a model that copies each of `inputs` to an output. `outputs` defaults to y0, y1 and so on."""
    outputs = outputs or [f"y{index}" for index in range(len(inputs))]
    nodes = [
        helper.make_node("Identity", [info.name], [name], name)
        for info, name in zip(inputs, outputs, strict=True)
    ]
    return save_model(path, nodes, list(inputs), outputs)


def save_data_set(case, inputs, outputs, data_set_index=0):
    """Write a data set into the test directory `case`.

    Each of `inputs` and `outputs` is a protobuf message, or an array, which is saved without a name.
    """
    data_set_directory = case / f"test_data_set_{data_set_index}"
    data_set_directory.mkdir(parents=True)
    for prefix, values in (("input", inputs), ("output", outputs)):
        for index, value in enumerate(values):
            message = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            (data_set_directory / f"{prefix}_{index}.pb").write_bytes(message.SerializeToString())
    return case


def save_case(case, actual, expected):
    """Write a test directory whose model returns `actual` and whose stored output is `expected`."""
    save_identity_model(case / "model.onnx", make_value_info("x", actual.dtype, None))
    return save_data_set(case, [actual], [expected])
