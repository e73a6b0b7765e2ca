"""Run a model on another runtime, in a subprocess that exchanges `.npz` files with qrun."""

import contextlib
import importlib.util
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from qrun.analysis.divergence import runtime_worker
from qrun.errors import InputError, QrunError
from qrun.graph.ir import Graph
from qrun.numerics.tensor_like import Array
from qrun.onnx_io.exporter import export_model
from qrun.tensor_io.formats.binary import write_npz
from qrun.tensor_io.read import list_tensors, load_entry
from qrun.tensor_io.tensor_spec import TensorSpec

_PLACEHOLDERS = ("{model}", "{inputs}", "{outputs}")
_COMMAND_EXAMPLE = f"Write it as in --runtime-command 'python run.py {' '.join(_PLACEHOLDERS)}'."
_INSTALL_COMMANDS = {
    "onnxruntime": "pip install onnxruntime",
    # Its metadata excludes the NumPy that qrun needs, and requires the telemetry package.
    "openvino": "pip install --no-deps openvino",
}
_MAX_EMBEDDED_WEIGHT_BYTES = 3 << 29  # 1.5 GiB; a protobuf message is limited to 2 GiB.
_LOG_TAIL_BYTES = 4096
_MAX_LOG_LINES = 3


class RuntimeFailureError(QrunError):
    """The runtime's process exited with an error or wrote no outputs, as when it rejects a model."""


@dataclass(frozen=True)
class ExternalRuntime:
    """A command whose `arguments` contain {model}, {inputs} and {outputs}. `name` denotes it in messages."""

    name: str
    arguments: Sequence[str]
    timeout_seconds: float

    def __post_init__(self) -> None:
        if not 0 < self.timeout_seconds < math.inf:
            raise InputError(f"the timeout is {self.timeout_seconds}.", "Pass a positive number of seconds.")

    def run_model(
        self, model: Path | Graph, feeds: Mapping[str, Array], output_names: Sequence[str]
    ) -> dict[str, Array]:
        """Return the outputs that the runtime writes for `model`, whose outputs are `output_names`."""
        with tempfile.TemporaryDirectory(prefix="qrun-", ignore_cleanup_errors=True) as directory_name:
            directory = Path(directory_name)
            model_path = model.absolute() if isinstance(model, Path) else _save_graph(model, directory)
            inputs_path = directory / "inputs.npz"
            outputs_path = directory / "outputs.npz"
            with inputs_path.open("wb") as file:
                write_npz(file, feeds)
            paths = dict(zip(_PLACEHOLDERS, (model_path, inputs_path, outputs_path), strict=True))
            arguments = [
                re.sub(r"\{\w+\}", lambda match: str(paths.get(match[0], match[0])), argument)
                for argument in self.arguments
            ]
            self._run_process(arguments, directory / "log.txt")
            return self._read_outputs(outputs_path, output_names)

    def _run_process(self, arguments: Sequence[str], log_path: Path) -> None:
        # The log is a file, because a pipe would stay open as long as any descendant lives.
        with log_path.open("wb") as log:
            try:
                process = subprocess.Popen(
                    arguments,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
                    start_new_session=True,
                )
            except OSError as error:
                raise InputError(
                    f"cannot start {arguments[0]!r}: {error.strerror}.",
                    "Check the program's path and permissions. The command runs without a shell.",
                ) from None
        try:
            status = process.wait(self.timeout_seconds)
        except subprocess.TimeoutExpired:
            raise InputError(
                f"{self.name} did not finish within {self.timeout_seconds:g} s{_read_log_tail(log_path)}",
                "Check that it does not hang, or pass a larger --timeout.",
            ) from None
        finally:
            if process.returncode is None:
                _kill_process_group(process)
        if status:
            cause = f"exited with status {status}" if status > 0 else f"was terminated by signal {-status}"
            raise RuntimeFailureError(
                f"{self.name} {cause}{_read_log_tail(log_path)}",
                "Check that it can run this model on these inputs.",
            )

    def _read_outputs(self, path: Path, output_names: Sequence[str]) -> dict[str, Array]:
        remedy = "Make it save every output of {model} to {outputs} with numpy.savez, by name or in order."
        if not path.exists():
            raise RuntimeFailureError(f"{self.name} exited with status 0, but wrote no outputs.", remedy)
        try:
            entries = {entry.name: entry for entry in list_tensors(path)}
            outputs = {
                name: load_entry(entry, TensorSpec())
                for index, name in enumerate(output_names)
                if (entry := entries.get(name) or entries.get(f"arr_{index}"))
            }
        except InputError as error:
            raise RuntimeFailureError(f"{self.name} wrote invalid outputs: {error.cause}", remedy) from None
        return outputs


def find_installed_runtime(name: str, thread_count: int, timeout_seconds: float) -> ExternalRuntime:
    """Return the runtime that the Python package `name` provides, without importing that package."""
    if name not in runtime_worker.RUNNERS:
        raise InputError(
            f"there is no runtime {name!r}.",
            f"Choose {' or '.join(runtime_worker.RUNNERS)}, or use --runtime-command.",
        )
    if importlib.util.find_spec(name) is None:
        raise InputError(
            f"the Python package {name} is not installed.",
            f"Run `{_INSTALL_COMMANDS[name]}`, or start it in another environment with --runtime-command.",
        )
    # -P keeps the script's directory out of sys.path, where its modules would shadow other packages.
    arguments = (sys.executable, "-P", runtime_worker.__file__, name, str(thread_count), *_PLACEHOLDERS)
    return ExternalRuntime(name, arguments, timeout_seconds)


def parse_runtime_command(command: str | Sequence[str], timeout_seconds: float) -> ExternalRuntime:
    """Return the runtime that `command` starts. A string is split into arguments at unquoted spaces."""
    if isinstance(command, str):
        try:
            # On Windows a backslash separates directories, so it must not act as an escape character.
            command = shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)
        except ValueError as error:
            raise InputError(f"cannot split the runtime command: {error}.", _COMMAND_EXAMPLE) from None
    arguments = list(map(os.fspath, command))
    if missing := [text for text in _PLACEHOLDERS if not any(text in argument for argument in arguments)]:
        raise InputError(f"the runtime command lacks {' and '.join(missing)}.", _COMMAND_EXAMPLE)
    return ExternalRuntime("the runtime command", arguments, timeout_seconds)


def is_exchangeable(value: object) -> bool:
    """Return whether `value` is a tensor that a standard `.npz` file can hold."""
    return isinstance(value, np.ndarray) and is_exchangeable_dtype(value.dtype)


def is_exchangeable_dtype(dtype: np.dtype) -> bool:
    # The types of ml_dtypes are not subclasses of these. `isbuiltin` is 0 for any unpickled dtype.
    return issubclass(dtype.type, np.bool_ | np.integer | np.floating)


def _save_graph(graph: Graph, directory: Path) -> Path:
    path = directory / "model.onnx"
    is_large = sum(value.nbytes for value in graph.constants.values()) > _MAX_EMBEDDED_WEIGHT_BYTES
    onnx.save(export_model(graph), path, save_as_external_data=is_large, location="model.onnx_data")
    return path


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    """Kill `process` and, except on Windows, the processes that it started."""
    if sys.platform == "win32":
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _read_log_tail(path: Path) -> str:
    """Return the end of a sentence that quotes the last lines of the log, without a traceback's frames."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    messages = [line for line in lines if line.strip() and not line.startswith(("  ", "Traceback "))]
    return f": {' | '.join(messages[-_MAX_LOG_LINES:])}" if messages else "."
