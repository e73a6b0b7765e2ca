"""The files in samples/ pass `qrun verify` and match the script that generates them."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import qrun
from qrun.cli import main

SAMPLES = Path(__file__).parent.parent / "samples"


def test_the_samples_pass_exactly(backend):
    assert main(["verify", "--exact", "--backend", backend, str(SAMPLES)]) == 0


def test_the_script_writes_the_same_test_directories(tmp_path):
    subprocess.run([sys.executable, SAMPLES / "make_samples.py", tmp_path], check=True)
    generated, committed = (
        {path.relative_to(root): path.read_bytes() for path in root.rglob("*.pb")}
        for root in (tmp_path, SAMPLES)
    )
    assert generated and generated == committed


def test_the_float_model_is_close_to_the_quantized_network():
    feeds = {"x": np.load(SAMPLES / "cnn/x.npy")}
    reference, quantized = (
        qrun.Session(SAMPLES / name).run(feeds)["logits"] for name in ("cnn_float.onnx", "cnn/model.onnx")
    )
    assert 0 < np.linalg.norm(reference - quantized) < 0.05 * np.linalg.norm(reference)
