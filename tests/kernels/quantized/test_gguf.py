"""DequantizePacked against onnx.reference."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx.reference import ReferenceEvaluator

from qrun.kernels.quantized.gguf import _FORMATS
from tests.support.model_builder import make_single_node_model, run_qrun


@pytest.mark.parametrize("format_name", _FORMATS)
def test_packed_formats_match_the_reference_on_random_bytes(format_name):
    block_size, block_dtype, _ = _FORMATS[format_name]
    packed_bytes = np.random.default_rng(0).integers(0, 256, 200 * block_dtype.itemsize, np.uint8)
    model, feeds = make_single_node_model(
        "DequantizePacked", [packed_bytes], opset=29, format=format_name, shape=[200, block_size]
    )
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    assert_array_equal(run_qrun(model, feeds)[0], expected, strict=True)
