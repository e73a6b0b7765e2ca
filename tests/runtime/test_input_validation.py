"""Validation and conversion of feeds."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from qrun.errors import InputError, KernelError
from qrun.graph.ir import Graph, ValueInfo
from qrun.runtime.input_validation import explain_dimension_conflict, validate_feeds


def validate_input(value, dtype, shape=None, kind="tensor"):
    graph = Graph((), (ValueInfo("x", None if dtype is None else np.dtype(dtype), shape, kind),), (), {})
    return validate_feeds(graph, {"x": value})["x"]


def test_a_matching_tensor_is_not_copied():
    x = np.zeros((2, 3, 4), np.float32)[:, ::-1]
    assert validate_input(x, np.float32, ("batch", 3, None)) is x


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([0.1, np.inf, np.nan]), np.float32([0.1, np.inf, np.nan])),
        (np.array([1.5], ">f4"), np.float32([1.5])),
        (np.float32([0.1]), np.float16([0.1])),
        ([[1, 2]], np.int32([[1, 2]])),
        ([], np.int64([])),
        (np.int64([0, 255]), np.uint8([0, 255])),
        (np.int64([-8, 7]), np.array([-8, 7], ml_dtypes.int4)),
        (np.array([0, 15], ml_dtypes.uint4), np.uint8([0, 15])),
        (np.uint8([0, 255]), np.float32([0, 255])),
        ([0, 1], np.array([False, True])),
        ([True, False], np.int64([1, 0])),
        ([0.5, -448.0], np.array([0.5, -448], ml_dtypes.float8_e4m3fn)),
        (["é", "b"], np.array(["é", "b"], object)),
        (np.frombuffer(b"\0" + np.float32(2).tobytes(), np.float32, offset=1), np.float32([2])),
    ],
)
def test_safe_conversions_are_applied(value, expected):
    result = validate_input(value, expected.dtype)
    assert_array_equal(result, expected, strict=True)
    assert result.flags.aligned


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.float32([1]), np.uint8, "float32, but the model expects uint8.\nThe input is quantized"),
        ([1.5], np.int64, "are integers"),
        ([-1, 3], np.uint8, "from -1 to 3 are out of range"),
        (np.uint64([2**63]), np.int64, "are out of range"),
        ([8], ml_dtypes.int4, "from -8 to 7"),
        ([2], bool, "from 0 to 1"),
        ([1e39], np.float32, "cannot represent the value 1e"),
        ([2**24 + 1], np.float32, "cannot represent the value 16777217"),
        ([0.3], ml_dtypes.float8_e4m3fn, "cannot represent the value 0.3"),
        ([1j], np.float32, "complex128"),
        (["1"], np.float32, "is text"),
        ([1.0], object, "expects text"),
        (None, np.float32, "Python objects"),
        ([[1], [2, 3]], np.int64, "not a tensor"),
        (np.zeros(1, "M8[s]"), None, "not an ONNX data type"),
    ],
)
def test_unsafe_conversions_are_rejected(value, dtype, message):
    with pytest.raises(InputError, match=message):
        validate_input(value, dtype)


@pytest.mark.parametrize(
    ("actual_shape", "declared_shape", "remedy"),
    [
        ((1, 8, 6, 3), ("n", 3, 8, 6), "x.transpose(0, 3, 1, 2)"),
        ((1, 3, 8, 6), (1, None, None, 3), "x.transpose(0, 2, 3, 1)"),
        ((8, 6, 3), (1, 3, 8, 6), "x[None].transpose(0, 3, 1, 2)"),
        ((3, 8, 6), ("n", 3, 8, 6), "x[None]."),
        ((1, 2, 5), (2, 5), "x[0]"),
        ((4,), (2, 2, 2), "rank 3, not 1"),
        ((4,), (), "rank 0, not 1"),
        ((2, 5), ("n", 4), "axis 1 of size 4"),
    ],
)
def test_a_shape_mismatch_suggests_a_fix(actual_shape, declared_shape, remedy):
    with pytest.raises(InputError, match="input 'x' has shape") as raised:
        validate_input(np.zeros(actual_shape, np.float32), np.float32, declared_shape)
    assert remedy in raised.value.remedy


def test_a_scalar_is_accepted_for_a_one_element_vector():
    assert_array_equal(validate_input(1.25, np.float32, (1,)), np.float32([1.25]), strict=True)


def test_sequences_are_converted_and_optionals_default_to_none():
    assert [item.dtype for item in validate_input([[1.0], [2.0, 3.0]], np.float32, kind="sequence")] == [
        np.float32
    ] * 2
    assert validate_feeds(Graph((), (ValueInfo("x", kind="optional"),), (), {}), {}) == {"x": None}


TWO_INPUT_GRAPH = Graph(
    (), (ValueInfo("ids", shape=("length",)), ValueInfo("mask", shape=("length",))), (), {}
)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [({"ids": [1]}, "'mask' is missing"), ({"IDs": [1]}, "no input 'IDs'"), ([1], "Pass a dict")],
)
def test_feeds_must_map_the_declared_input_names(feeds, message):
    with pytest.raises(InputError, match=message):
        validate_feeds(TWO_INPUT_GRAPH, feeds)


def test_a_named_dimension_conflict_is_reported_only_after_a_failure():
    feeds = validate_feeds(TWO_INPUT_GRAPH, {"ids": [1], "mask": [1, 1]})
    failure = KernelError("no broadcast.")
    assert "'length' is 1 in input 'ids' but 2 in input 'mask'" in str(
        explain_dimension_conflict(TWO_INPUT_GRAPH, feeds, failure)
    )
    assert explain_dimension_conflict(TWO_INPUT_GRAPH, {**feeds, "ids": feeds["mask"]}, failure) is failure
