"""Convert TensorProtos and Constant attributes to validated, read-only, aligned arrays."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from qrun import limits
from qrun.errors import KernelError, ModelError
from qrun.graph.dtypes import get_bit_width, get_numpy_dtype
from qrun.graph.ir import freeze_array
from qrun.numerics.tensor_like import Array
from qrun.onnx_io.external_data import ExternalData

_CORRUPT_MODEL_REMEDY = "The model is corrupt: download or export it again."
_MAX_RANK = 64  # NumPy's limit.
# NumPy requires the nonzero dimensions to span under 2**63 bytes, even in an empty array. An element has up
# to 16 bytes.
_ELEMENT_COUNT_LIMIT = 2**59
_CONSTANT_TYPES: dict[str, tuple[type, tuple[type, ...]]] = {
    "value_float": (np.float32, (float, int)),
    "value_int": (np.int64, (int,)),
    "value_string": (object, (str,)),
}


def read_tensor(tensor: TensorProto, external_data: ExternalData) -> Array:
    label = f"tensor {tensor.name!r}" if tensor.name else "a constant tensor"
    dtype = get_numpy_dtype(tensor.data_type)
    shape = _validate_shape(tensor.dims, label)
    element_bits = get_bit_width(dtype)
    byte_count = -(-math.prod(shape) * element_bits // 8)
    raw_data: bytes | memoryview
    if dtype.hasobject or not (tensor.data_location == TensorProto.EXTERNAL or tensor.HasField("raw_data")):
        return _read_typed_field(tensor, label, dtype, shape, byte_count)
    raw_data = (
        external_data.read_tensor_bytes(tensor, label, byte_count)
        if tensor.data_location
        else tensor.raw_data
    )
    if len(raw_data) != byte_count:
        raise ModelError(
            f"{label} holds {len(raw_data):,} bytes, but {dtype}{list(shape)} needs {byte_count:,} bytes.",
            _CORRUPT_MODEL_REMEDY,
        )
    if element_bits < 8:
        packed = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(raw_data))
        return freeze_array(numpy_helper.to_array(packed))
    if dtype.kind == "b":  # Generated code relies on a bool's byte being 0 or 1.
        return freeze_array(np.frombuffer(raw_data, np.uint8).astype(bool).reshape(shape))
    return freeze_array(np.frombuffer(raw_data, dtype).reshape(shape))


def _validate_shape(dims: Sequence[int], label: str) -> tuple[int, ...]:
    shape = tuple(dims)
    if (
        len(shape) > _MAX_RANK
        or min(shape, default=0) < 0
        or math.prod(filter(None, shape)) >= _ELEMENT_COUNT_LIMIT
    ):
        raise ModelError(f"{label} has the invalid shape {list(shape)}.", _CORRUPT_MODEL_REMEDY)
    return shape


def _read_typed_field(
    tensor: TensorProto, label: str, dtype: np.dtype, shape: tuple[int, ...], byte_count: int
) -> Array:
    """Read `tensor` from a repeated field such as `float_data`. `byte_count` is its size as raw data."""
    values = getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))
    expected_count = (
        byte_count if get_bit_width(dtype) in (2, 4) else math.prod(shape) * (2 if dtype.kind == "c" else 1)
    )
    if len(values) != expected_count:
        raise ModelError(
            f"{label} holds {len(values):,} values, but {dtype}{list(shape)} needs {expected_count:,}.",
            _CORRUPT_MODEL_REMEDY,
        )
    if dtype.hasobject:
        return freeze_array(np.array([decode_text(value) for value in values], object).reshape(shape))
    if dtype.kind == "b":
        return freeze_array(np.array(values, bool).reshape(shape))
    try:
        return freeze_array(numpy_helper.to_array(tensor))
    except ValueError as error:
        raise ModelError(f"cannot read {label}: {error}", _CORRUPT_MODEL_REMEDY) from None


def decode_text(value: str | bytes) -> str:
    """Return `value` as str. protobuf returns bytes for string attributes and for non-UTF-8 names."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def read_sparse_tensor(sparse: SparseTensorProto, external_data: ExternalData) -> Array:
    """Return `sparse` as a dense array. Its indices are flat, or one row of coordinates for each value."""
    label = f"sparse tensor {sparse.values.name!r}"
    values = read_tensor(sparse.values, external_data)
    shape = _validate_shape(sparse.dims, label)
    try:
        limits.check_tensor_size(shape, values.itemsize)
    except KernelError as error:
        raise ModelError(f"{label}: {error.cause}", error.remedy) from None
    dense = np.full(shape, "", object) if values.dtype.hasobject else np.zeros(shape, values.dtype)
    if values.size:
        indices = read_tensor(sparse.indices, external_data)
        if indices.dtype.kind not in "iu" or indices.shape not in ((values.size,), (values.size, len(shape))):
            raise ModelError(
                f"{label} does not have one integer index for each of its values.", _CORRUPT_MODEL_REMEDY
            )
        target = dense.reshape(-1) if indices.ndim == 1 else dense
        coordinates = indices.reshape(values.size, target.ndim)
        if np.any((coordinates < 0) | (coordinates >= target.shape)) or not target.ndim:
            raise ModelError(f"{label} has an index outside its shape {list(shape)}.", _CORRUPT_MODEL_REMEDY)
        target[tuple(coordinates.T)] = values.reshape(-1)
    return freeze_array(dense)


def get_constant_value(attributes: Mapping[str, object]) -> Array | None:
    """Return the output of a Constant node, or None unless `attributes` is one value of a valid type."""
    if len(attributes) != 1:
        return None
    ((name, value),) = attributes.items()
    if name in ("value", "sparse_value"):
        return value if isinstance(value, np.ndarray) else None
    dtype, python_types = _CONSTANT_TYPES.get(name.removesuffix("s"), (None, ()))
    items = value if isinstance(value, tuple) else (value,)
    if dtype is None or not all(isinstance(item, python_types) for item in items):
        return None
    return freeze_array(np.array(value, dtype))
