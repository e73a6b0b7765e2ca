"""`locate --runtime` names the layers of MobileNetV2 that ONNX Runtime saturates on AVX2 without VNNI."""

import os
from pathlib import Path

import numpy as np
import pytest

import qrun
from qrun.jit.isa import get_available_isas

SHARED = Path(os.environ.get("QRUN_SHARED", Path(__file__).parents[3] / "shared")).resolve()


@pytest.mark.skipif(get_available_isas()[0].name != "avx2", reason="only AVX2 without VNNI saturates")
@pytest.mark.parametrize(
    ("model", "node", "method"),
    [
        ("mobilenetv2_qop/model.onnx", "/conv_stem/Conv_quant", "exposed"),
        ("mobilenetv2_qdq.onnx", "/conv_stem/Conv", "isolated"),
    ],
)
def test_the_saturating_layer_is_named(model, node, method):
    session = qrun.Session(SHARED / "models" / model, threads=1)
    feeds = {session.inputs[0].name: np.load(SHARED / "models/photos.npy")[:1]}
    result = qrun.locate(session, feeds, runtime="onnxruntime")
    assert (result.node, result.cause, result.runtime.method) == (node, "ort-avx2 pair saturation", method)
