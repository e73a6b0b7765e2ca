"""The microkernel that skips zero activations is exact for any data. The oracle is int64 NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal
from onnx import helper

import qrun
from tests.support.model_builder import make_model


@pytest.fixture
def assert_exact_product(assert_backends_match, isa, tmp_path, monkeypatch):
    def run_and_compare(op_type, x, w, expected, *, w_zero_point=0, threads=1, **attributes):
        """Multiply `x` by `w`. It is quantized in the graph, which makes the layer eligible."""
        nodes = [
            helper.make_node("QuantizeLinear", ["x", "scale", "zero_point"], ["q"]),
            helper.make_node(op_type, ["q", "w", "zero_point", "w_zero_point"], ["y"], **attributes),
        ]
        constants = {
            "scale": np.float32(1),
            "zero_point": np.uint8(0),
            "w": w,
            "w_zero_point": w.dtype.type(w_zero_point),
        }
        feeds = {"x": x.astype(np.float32)}
        model = make_model(nodes, feeds, constants, ["y"])
        with monkeypatch.context() as patch:
            patch.setenv("QRUN_DUMP_DIR", str(tmp_path))
            assert_array_equal(qrun.Session(model, threads=threads).run(feeds)["y"], expected)
        (ir_path,) = tmp_path.glob("*/ir.txt")
        assert ("is_sparse=True" in ir_path.read_text()) == (isa == "avx2")
        assert_backends_match(model, feeds, threads=threads)

    return run_and_compare


def test_groups_at_the_limit_of_each_partial_sum(assert_exact_product):
    """Each row repeats one group, whose eight, four or two activations total 256 or 257, or more."""
    groups = [
        *([32] * 7 + [last] for last in (32, 33)),
        *([64] * 3 + [last] + [64] * 4 for last in (64, 65)),
        [64] * 7 + [65],
        [128] * 8,
        *([128] * index + [129] + [128] * (7 - index) for index in range(0, 8, 2)),
        [255, 1] * 4,
        [255] * 8,
        [1] * 8,
        [0] * 8,
    ]
    a = np.tile(groups, 1024)
    w = np.tile(np.int8([127, -128, -1, 1, 0, 51, -77, 126]), (a.shape[1], 32))
    assert_exact_product("MatMulInteger", a, w, a @ w.astype(np.int64))


def draw_sparse_rows(rng, shape):
    """Return uint8 values whose density and magnitude differ from row to row."""
    density = rng.choice([0, 0.002, 0.1, 0.4, 1], (*shape[:-1], 1))
    magnitude = rng.choice([10, 40, 80, 200], (*shape[:-1], 1))
    values = (np.abs(rng.standard_normal(shape)) * magnitude).clip(0, 255).astype(np.int64)
    return values * (rng.random(shape) < density)


@pytest.mark.parametrize(
    ("row_count", "k", "column_count", "threads"),
    [(1, 2048, 256, 1), (53, 2080, 301, 2), (300, 2048, 320, 1)],
)
def test_random_matmul(assert_exact_product, row_count, k, column_count, threads):
    rng = np.random.default_rng(row_count)
    a = draw_sparse_rows(rng, (row_count, k))
    a[0, -1] = 200
    w = rng.integers(0, 256, (k, column_count), np.uint8)
    expected = a @ (w.astype(np.float64) - 120)
    assert_exact_product("MatMulInteger", a, w, expected, w_zero_point=120, threads=threads)


@pytest.mark.parametrize(("group", "stride", "threads"), [(1, 1, 1), (1, 2, 2), (2, 1, 2)])
def test_random_convolution(assert_exact_product, group, stride, threads):
    rng = np.random.default_rng([group, stride])
    x = draw_sparse_rows(rng, (2, 3, 5, group * 256))
    w = rng.integers(-128, 128, (group * 260, 256, 3, 3), np.int8)
    patches = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
    patches = patches[:, ::stride, ::stride]
    expected = np.einsum(
        "nhwgk,gfk->ngfhw",
        patches.reshape(*patches.shape[:3], group, -1),
        w.astype(np.int64).reshape(group, 260, -1),
    )
    assert_exact_product(
        "ConvInteger",
        np.moveaxis(x, -1, 1).copy(),
        w,
        expected.reshape(2, -1, *expected.shape[3:]),
        threads=threads,
        group=group,
        strides=[stride] * 2,
        pads=[1] * 4,
    )
