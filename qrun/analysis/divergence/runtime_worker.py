"""Run a model on ONNX Runtime or OpenVINO: `runtime_worker.py RUNTIME THREADS MODEL INPUTS OUTPUTS`.

This script runs in a process of its own, so that a crash or a hang in the runtime cannot affect qrun. It
imports nothing from qrun. INPUTS and OUTPUTS are `.npz` files.
"""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def run_onnxruntime(model_path: str, feeds: dict[str, Any], thread_count: int) -> list[Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = importlib.import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
    return session.run(None, feeds)


def run_openvino(model_path: str, feeds: dict[str, Any], thread_count: int) -> list[Any]:
    # Importing openvino sends an event if openvino_telemetry can be imported, and otherwise uses a stub.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    core = importlib.import_module("openvino").Core()
    model = core.read_model(model_path)
    used_feeds = {name: feeds[name] for port in model.inputs for name in port.names & feeds.keys()}
    model.reshape({name: list(value.shape) for name, value in used_feeds.items()})
    # Without the hint, CPUs that support bfloat16 or float16 compute float32 operators in those types.
    settings = {"INFERENCE_NUM_THREADS": thread_count, "INFERENCE_PRECISION_HINT": "f32"}
    return list(core.compile_model(model, "CPU", settings)(used_feeds).to_tuple())


RUNNERS: dict[str, Callable[[str, dict[str, Any], int], list[Any]]] = {
    "onnxruntime": run_onnxruntime,
    "openvino": run_openvino,
}


def main(runtime: str, thread_count: str, model_path: str, inputs_path: str, outputs_path: str) -> None:
    """Save the outputs by position. An output that is not a tensor of numbers is left out."""
    with np.load(inputs_path) as archive:
        feeds = dict(archive)
    results = RUNNERS[runtime](model_path, feeds, int(thread_count))
    arrays: dict[str, Any] = {
        f"arr_{index}": value
        for index, value in enumerate(results)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject
    }
    np.savez(outputs_path, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
