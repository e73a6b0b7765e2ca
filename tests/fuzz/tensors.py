"""Tensors of a generated graph, whose dimensions hold one size for each run of the graph."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import helper

QONNX_DOMAIN = "qonnx.custom_op.general"
RUN_COUNT = 8
EMPTY_RUN = 5  # The only run in which a size may be 0. Operator preconditions are not enforced there.
F16, F32, F64, I8, U8, I16, U16, I32, I64, BOOL = map(
    np.dtype, ["f2", "f4", "f8", "i1", "u1", "i2", "u2", "i4", "i8", "?"]
)
SUB_BYTE_DTYPES = [np.dtype(getattr(ml_dtypes, name)) for name in ("int4", "uint4", "int2", "uint2")]


class PreconditionError(Exception):
    """The chosen operator does not apply to the chosen tensor."""


def check_precondition(condition):
    """Raise PreconditionError unless `condition`, a scalar or one value per run, holds outside EMPTY_RUN."""
    values = np.asarray(condition)
    if not (np.delete(values, EMPTY_RUN) if values.ndim else values).all():
        raise PreconditionError


def make_dim(size):
    """Return a static dimension: a vector that holds `size` for each run."""
    return np.full(RUN_COUNT, size, np.int64)


def is_static(dim):
    return bool((dim == dim[0]).all())


def multiply_dims(dims):
    return math.prod(dims, start=make_dim(1))


def replace_item(items, index, value):
    return [*items[:index], value, *items[index + 1 :]]


def get_onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def make_value_info(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, get_onnx_type(dtype), shape)


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: np.dtype
    dims: list
    quantization: tuple | None = None  # The scale and zero point of the DequantizeLinear that produced it.

    @property
    def rank(self):
        return len(self.dims)
