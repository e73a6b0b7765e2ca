"""Fusion and layout decisions, as the dump shows them. A lost fusion or an added copy fails here."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from llvmlite import binding
from onnx import numpy_helper

import qrun
from qrun.errors import InputError
from tests.support.model_builder import ModelBuilder

SAMPLES = Path(__file__).parents[2] / "samples"
SAMPLE_LAUNCH_COUNTS = {
    "cnn": 16,
    "convtranspose": 22,
    "dequantizelinear": 1,
    "dynamicquantizelinear": 5,
    "qlinearconv": 5,
    "qlinearmatmul": 2,
}
"""On the portable instruction set, which every machine has."""


@pytest.fixture(autouse=True)
def dump_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("QRUN_ISA", "portable")
    monkeypatch.setenv("QRUN_DUMP_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def list_launches(dump_directory):
    def run_model(builder, output, **options):
        qrun.Session(builder.build_model(output), **options).run(builder.feeds)
        (schedule_path,) = dump_directory.glob("*/schedule.txt")
        return re.findall(r"^\d+: (\w+)", schedule_path.read_text(), re.MULTILINE)

    return run_model


def make_ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(("fuse", "expected"), [(True, ["pointwise"]), (False, ["pointwise"] * 3)])
def test_an_elementwise_chain_is_one_launch(fuse, expected, list_launches):
    builder = ModelBuilder()
    y = builder.add_node(
        "Neg",
        builder.add_node("Add", builder.add_node("Abs", builder.add_feed(make_ones(64))), make_ones(64)),
    )
    assert list_launches(builder, y, fuse=fuse) == expected


def test_bias_activation_and_residual_join_the_gemm_epilogue(list_launches):
    builder = ModelBuilder()
    x = builder.add_feed(make_ones(16, 32))
    y = builder.add_node("Relu", builder.add_node("Gemm", x, make_ones(32, 32), make_ones(32)))
    assert list_launches(builder, builder.add_node("Add", y, x)) == ["gemm"]


@pytest.mark.parametrize(("step_count", "expected"), [(2, ["gemm"]), (7, ["gemm", "pointwise"])])
def test_a_long_chain_after_a_16_bit_result_leaves_the_epilogue(step_count, expected, list_launches):
    builder = ModelBuilder()
    y = builder.add_node("MatMul", builder.add_feed(make_ones(16, 32)), make_ones(32, 32))
    for step in range(step_count):
        parameters = np.float32(0.01 + step), np.uint16(30000)
        quantized = builder.add_node("QuantizeLinear", builder.add_node("Erf", y), *parameters)
        y = builder.add_node("DequantizeLinear", quantized, *parameters)
    assert list_launches(builder, y) == expected


def test_two_gemms_do_not_share_a_launch(list_launches):
    builder = ModelBuilder()
    x = builder.add_feed(make_ones(16, 32))
    y = builder.add_node("Add", *(builder.add_node("MatMul", x, make_ones(32, 32)) for _ in range(2)))
    assert list_launches(builder, y) == ["gemm", "gemm"]


def test_a_reduction_absorbs_its_elementwise_producer(list_launches):
    builder = ModelBuilder()
    x = builder.add_feed(make_ones(16, 64))
    (launch,) = list_launches(builder, builder.add_node("ReduceSum", builder.add_node("Mul", x, x), [1]))
    assert "reduc" in launch


def test_views_need_no_launch(list_launches):
    builder = ModelBuilder()
    x = builder.add_node("Transpose", builder.add_node("Reshape", builder.add_feed(make_ones(512)), [16, 32]))
    y = builder.add_node("MatMul", builder.add_node("Slice", x, [4], [20]), make_ones(16, 8))
    assert list_launches(builder, y) == ["gemm"]


def test_producers_write_directly_into_a_concatenation(list_launches):
    builder = ModelBuilder()
    x = builder.add_feed(make_ones(16, 32))
    y = builder.add_node(
        "Concat", *(builder.add_node("MatMul", x, make_ones(32, 32)) for _ in range(2)), axis=1
    )
    assert list_launches(builder, y) == ["gemm", "gemm"]


def test_activations_stay_channels_last_between_convolutions(list_launches):
    builder = ModelBuilder()
    y = builder.add_feed(make_ones(1, 16, 8, 8))
    for _ in range(3):
        y = builder.add_node("Relu", builder.add_node("Conv", y, make_ones(16, 16, 1, 1)))
    assert list_launches(builder, y) == ["transpose", "gemm", "gemm", "gemm", "transpose"]


@pytest.mark.parametrize("name", sorted(path.parent.name for path in SAMPLES.glob("*/model.onnx")))
def test_each_sample_has_its_launch_count_and_no_fallback(name):
    session = qrun.Session(SAMPLES / name / "model.onnx")
    paths = sorted((SAMPLES / name).glob("test_data_set_0/input_*.pb"))
    feeds = {
        info.name: numpy_helper.to_array(onnx.load_tensor(path))
        for info, path in zip(session.inputs, paths, strict=True)
    }
    timings = []
    session.run(feeds, timings=timings)
    assert [timing.fallback_reason for timing in timings if timing.backend != "native"] == []
    assert len(timings) == SAMPLE_LAUNCH_COUNTS[name]


def test_the_dump_has_the_ir_and_valid_llvm_text(list_launches, dump_directory):
    builder = ModelBuilder()
    list_launches(
        builder,
        builder.add_node(
            "Relu", builder.add_node("MatMul", builder.add_feed(make_ones(5, 7)), make_ones(7, 9))
        ),
    )
    (region_directory,) = dump_directory.iterdir()
    assert re.search(
        r"float32\[5, 9\] = Gemm<.*inlined  # 'MatMul0'", (region_directory / "ir.txt").read_text()
    )
    binding.parse_assembly((region_directory / "launch_0.ll").read_text()).verify()


def test_an_unwritable_dump_directory_is_an_error(list_launches, dump_directory, monkeypatch):
    (dump_directory / "file").touch()
    monkeypatch.setenv("QRUN_DUMP_DIR", str(dump_directory / "file"))
    builder = ModelBuilder()
    with pytest.raises(InputError, match="QRUN_DUMP_DIR"):
        list_launches(builder, builder.add_node("Neg", builder.add_feed(make_ones(64))))
