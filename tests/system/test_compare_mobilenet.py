"""`compare --keep-float` restores the accuracy of a real model, as ONNX Runtime measures it."""

import os
from pathlib import Path

import numpy as np
import onnx

import qrun
from qrun.cli import main
from tests.analysis.sensitivity.models import measure_ort_sqnr, quantize_model

MODELS = Path(os.environ.get("QRUN_SHARED", Path(__file__).parents[3] / "shared")) / "models"


def test_sixteen_quantizers_in_float_raise_the_sqnr_of_mobilenet_v3_to_7_db(tmp_path):
    paths = MODELS / "mobilenetv3_float.onnx", MODELS / "mobilenetv3_qdq.onnx", tmp_path / "fixed.onnx"
    arguments = [
        "compare",
        *paths[:2],
        "--inputs",
        MODELS / "photos.npy",
        "--keep-float",
        16,
        "--write",
        paths[2],
    ]
    assert main(list(map(str, arguments))) == 0
    reference, quantized, mixed_precision = map(onnx.load, paths)
    onnx.checker.check_model(mixed_precision, full_check=True)
    before, after = (
        sum(node.op_type == "QuantizeLinear" for node in m.graph.node) for m in (quantized, mixed_precision)
    )
    assert before - after <= 16
    feeds = {"image": np.load(MODELS / "photos.npy")}
    assert measure_ort_sqnr(reference, quantized, feeds) < 2
    assert measure_ort_sqnr(reference, mixed_precision, feeds) >= 7


def test_nodes_to_exclude_give_onnx_runtime_the_promised_sqnr():
    reference = onnx.load(MODELS / "mobilenetv3_float.onnx")
    feeds = {"image": np.load(MODELS / "photos.npy")}
    quantized = quantize_model(reference, "qdq", feeds, per_channel=True)
    repair = qrun.compare(reference, quantized, feeds, keep_float=40).repair
    requantized = quantize_model(
        reference, "qdq", feeds, per_channel=True, nodes_to_exclude=repair.nodes_to_exclude
    )
    assert repair.unnamed_nodes and not repair.extra_layers
    assert repair.sqnr_db > measure_ort_sqnr(reference, quantized, feeds) + 8
    assert measure_ort_sqnr(reference, requantized, feeds) > repair.sqnr_db - 2
