"""DequantizePacked when the onnx package does not provide the GGUF codebooks."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from qrun import QrunError
from qrun.kernels.quantized import gguf


@pytest.fixture(
    params=[
        None,
        SimpleNamespace(),
        SimpleNamespace(CODEBOOKS={}),
        SimpleNamespace(CODEBOOKS={"iq2xxs_grid": (8, "")}),
    ],
    ids=["no-module", "no-table", "no-entry", "other-entry-layout"],
)
def missing_codebooks(request, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx.reference.ops._gguf_codebooks", request.param)
    gguf._load_codebook.cache_clear()


def test_a_missing_codebook_is_an_error_that_names_it(missing_codebooks):
    with pytest.raises(QrunError, match="(?s)GGUF codebook iq2xxs_grid.*Install an onnx release"):
        gguf.dequantize_packed(np.zeros(66, np.uint8), format="gguf:iq2_xxs", shape=[256])


def test_other_formats_need_no_codebook(missing_codebooks):
    block = np.concatenate([np.float16([0.5]).view(np.uint8), np.arange(32, dtype=np.uint8)])
    actual = gguf.dequantize_packed(block, format="gguf:q8_0", shape=[32])
    assert actual.tolist() == [value / 2 for value in range(32)]
