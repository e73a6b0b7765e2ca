"""A tensor that is written reads back unchanged, in every format and every dtype that the format supports."""

import io
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from qrun.errors import InputError
from qrun.tensor_io.formats.hex_and_c import parse_c_array, parse_hex, write_c_array, write_hex
from qrun.tensor_io.read import read_tensor
from qrun.tensor_io.write import open_sample_writer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=5)

DTYPES = sorted(helper.tensor_dtype_to_np_dtype(code).name for code in helper.get_all_tensor_dtypes())
SUB_BYTE_WIDTHS = {
    **{"bool": 1, "int2": 2, "uint2": 2, "int4": 4, "uint4": 4},
    **{"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6},
}
NOT_REAL = {"object", "complex64", "complex128"}
UNSUPPORTED_DTYPES = {
    **dict.fromkeys((".npy", ".npz", ".pb", ".json"), set()),
    **dict.fromkeys((".bin", ".raw"), {"object"}),
    **dict.fromkeys((".csv", ".tsv", ".txt"), NOT_REAL),
    ".safetensors": {"object", "complex128", *SUB_BYTE_WIDTHS} - {"bool"},
}


@st.composite
def generate_tensors(draw, dtype):
    """Draw arbitrary bit patterns, which include subnormals, infinities and NaN."""
    shape = tuple(draw(st.lists(st.integers(1, 3), max_size=3)))
    size = math.prod(shape)
    if dtype == "object":
        strings = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=4)
        return np.array(draw(st.lists(strings, min_size=size, max_size=size)), object).reshape(shape)
    byte_count = size * np.dtype(dtype).itemsize
    data = np.frombuffer(draw(st.binary(min_size=byte_count, max_size=byte_count)), np.uint8)
    return (data & (2 ** SUB_BYTE_WIDTHS.get(dtype, 8) - 1)).view(dtype).reshape(shape)


def save_tensor(path, values):
    with open_sample_writer(path, ["x"], 1) as add:
        add({"x": values})
    return path


def assert_same_values(actual, expected):
    """Compare by `repr`, which distinguishes -0.0 from 0.0 and ignores NaN payloads."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert repr(actual.tolist()) == repr(expected.tolist())


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # Signaling NaN.
@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [
        (suffix, name)
        for suffix, excluded in UNSUPPORTED_DTYPES.items()
        for name in DTYPES
        if name not in excluded
    ],
)
@seeded
@given(data=st.data())
def test_tensor_files_round_trip(tmp_path_factory, suffix, dtype, data):
    expected = data.draw(generate_tensors(dtype))
    path = save_tensor(tmp_path_factory.getbasetemp() / f"round_trip{suffix}", expected)
    dynamic_batch = ("N", *expected.shape[1:]) if expected.ndim and dtype not in SUB_BYTE_WIDTHS else None
    for shape in (expected.shape, dynamic_batch or expected.shape):
        assert_same_values(read_tensor(path, expected.dtype, shape), expected)


@pytest.mark.parametrize("suffix", UNSUPPORTED_DTYPES)
def test_empty_tensors_round_trip(tmp_path, suffix):
    for shape in [(0,), (0, 3), (2, 0), (2, 0, 3)]:
        expected = np.empty(shape, np.float32)
        path = save_tensor(tmp_path / f"x{suffix}", expected)
        assert_same_values(read_tensor(path, expected.dtype, shape), expected)


@pytest.mark.parametrize("suffix", UNSUPPORTED_DTYPES)
def test_unsupported_dtypes_are_rejected_on_write(tmp_path, suffix):
    for dtype in UNSUPPORTED_DTYPES[suffix]:
        with pytest.raises(InputError, match="cannot|only real"):
            save_tensor(tmp_path / f"x{suffix}", np.full(2, "a" if dtype == "object" else 0, dtype))
    assert not list(tmp_path.iterdir())


@settings(seeded, max_examples=100)
@given(
    suffix=st.sampled_from([".csv", ".tsv", ".txt"]),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    first_value=st.integers(0, 2),
    dtype=st.sampled_from(["int64", "float32"]),
)
def test_saved_ranges_are_not_read_as_header_or_index(tmp_path_factory, suffix, shape, first_value, dtype):
    expected = (np.indices(shape).sum(0) + first_value).astype(dtype)
    path = save_tensor(tmp_path_factory.getbasetemp() / f"range{suffix}", expected)
    assert_same_values(read_tensor(path, expected.dtype, ("N", "M" if shape[1] > 1 else 1)), expected)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("dtype", [name for name in DTYPES if name not in NOT_REAL])
@seeded
@given(data=st.data())
def test_test_bench_files_round_trip(dtype, data):
    expected = data.draw(generate_tensors(dtype)).ravel()
    write_hex(file := io.BytesIO(), expected)
    assert_same_values(parse_hex(file.getvalue().decode(), expected.dtype), expected)
    write_c_array(file := io.BytesIO(), "x", expected)
    assert_same_values(parse_c_array(file.getvalue().decode(), expected.dtype), expected)
