"""Vector constants give the same lanes with and without the subclass of llvmlite's `ir.Constant`."""

import ctypes

import numpy as np
import pytest
from llvmlite import ir

from qrun.jit import llvm_backend, vector_constants
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.isa import select_isa


def test_the_installed_llvmlite_supports_literal_constants():
    assert vector_constants._USE_LITERALS


def test_a_constant_class_that_needs_its_constructor_is_detected(monkeypatch):
    monkeypatch.setattr(ir.Constant, "type", property(lambda self: None), raising=False)
    assert not vector_constants._supports_literal_constants()


def test_a_literal_that_is_not_printed_verbatim_is_detected(monkeypatch):
    monkeypatch.setattr(vector_constants._LiteralConstant, "get_reference", lambda self: "undef")
    assert not vector_constants._supports_literal_constants()


@pytest.mark.parametrize("use_literals", [True, False])
def test_splats_and_shuffles_compute_the_expected_lanes(use_literals, monkeypatch, tmp_path):
    monkeypatch.setenv("QRUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(vector_constants, "_USE_LITERALS", use_literals)
    fn = FunctionBuilder(select_isa(), 1, {})
    (address,) = fn.parameters
    shuffled = (fn.load(address, np.float32, 4) + 0.5).shuffle_lanes([3, 1, 0, 2, -1])
    fn.store(address, shuffled.resize_lanes(4))
    ir_text = fn.finish_module()
    assert ("poison" in ir_text) == use_literals
    code = llvm_backend.load_function(fn.isa, ir_text, lambda: ir_text)
    values = np.float32([10, 20, 30, 40])
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(code.address)(values.ctypes.data)
    assert values.tolist() == [40.5, 20.5, 10.5, 30.5]
