"""Decode dump files into model tensors, from the dtype and layout in which the device wrote them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.divergence.dump_files import DumpFile
from qrun.dtype_limits import get_integer_limits
from qrun.errors import InputError
from qrun.graph.dtypes import is_float, is_integer
from qrun.numerics.tensor_like import Array

_MAX_DEQUANTIZED_ERROR_LSB = 0.15
"""The maximum distance in LSB from a dequantized value to a quantization level. float16 adds up to 0.125."""


@dataclass(frozen=True)
class QuantizedReference:
    """A quantized tensor that a dump file may hold, either as quantized values or dequantized.

    `golden` is its expected value. `scale` is NaN unless quantization is per tensor, so that floats are
    never classified as dequantized with a per-channel scale.
    """

    name: str
    golden: Array
    scale: Array
    zero_point: Array


@dataclass(frozen=True)
class DumpTensor:
    """The `values` that the dump `file` holds for the model tensor named `tensor`.

    `shape` is the model's shape. `channels_last` is None if the file's shape does not determine the layout.
    `dequantized` is set if `values` were recovered by quantizing the file's floats.
    """

    tensor: str
    file: str
    values: Array
    shape: tuple[int, ...]
    channels_last: bool | None
    dequantized: bool = False

    def to_model_layout(self, layouts: Mapping[int, bool]) -> Array:
        """Return `values` in the model's layout.

        `layouts` maps a rank to whether the dump is channels-last. It applies if `channels_last` is None.
        """
        is_channels_last = (
            layouts.get(len(self.shape), False) if self.channels_last is None else self.channels_last
        )
        return (
            from_channels_last(self.values, self.shape)
            if is_channels_last
            else self.values.reshape(self.shape)
        )


def from_channels_last(values: Array, shape: tuple[int, ...]) -> Array:
    """Convert `values` from channels-last element order to the channels-first `shape`."""
    return np.moveaxis(values.reshape(shape[0], *shape[2:], shape[1]), -1, 1)


def decode_dump_file(
    file: DumpFile, name: str, golden: Array | None, reference: QuantizedReference | None
) -> DumpTensor:
    """Decode `file`, which is named after the tensor `name`.

    `golden` is the expected value of `name`, or None for a float inside a QDQ group that runs on integers.
    `reference` is the quantized tensor that the file may hold instead.
    """
    expected = golden if golden is not None else reference.golden if reference else None
    assert expected is not None, "every dumped tensor is computed, or its quantized form is"
    dtype = np.dtype(np.float32) if golden is None else golden.dtype
    values = file.read()
    if file.raw:
        values = _view_raw_bytes(values, file.label, name, dtype, expected.shape, reference)
    if values.dtype.kind == "O" or values.size != expected.size:
        raise InputError(
            f"{file.label} holds {values.dtype} {list(values.shape)}, but {name!r} is {dtype} "
            f"{list(expected.shape)}.",
            "Check that --inputs are the device's inputs and that the file is unpadded, or remove it.",
        )
    channels_last = False if file.in_model_layout else _detect_channels_last(values.shape, expected.shape)
    tensor = DumpTensor(
        tensor=name, file=file.label, values=values, shape=expected.shape, channels_last=channels_last
    )
    if reference is not None and is_integer(values.dtype):
        return replace(tensor, tensor=reference.name)
    if reference is not None and is_float(values.dtype):
        quantized, dequantized = _recover_quantized(values, reference, reference.name == name)
        if quantized is not None:
            return replace(tensor, tensor=reference.name, values=quantized, dequantized=dequantized)
    return tensor


def _detect_channels_last(file_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool | None:
    """Return whether `file_shape` is the channels-last form of `shape`, or None if it is ambiguous."""
    if len(shape) < 3 or shape[1] == 1 or all(size == 1 for size in shape[2:]):
        return False
    nchw_dims, nhwc_dims, file_dims = (
        [size for size in sizes if size != 1]
        for sizes in (shape, (shape[0], *shape[2:], shape[1]), file_shape)
    )
    return None if (file_dims == nchw_dims) == (file_dims == nhwc_dims) else file_dims == nhwc_dims


def _view_raw_bytes(
    data: Array,
    label: str,
    name: str,
    dtype: np.dtype,
    shape: tuple[int, ...],
    reference: QuantizedReference | None,
) -> Array:
    """View the bytes `data` as `dtype` or, if their count differs, as the dtype that the count implies.

    For example, a device may write 8-bit quantized values as float32 or int32.
    """
    element_count = int(np.prod(shape))
    itemsize = dtype.itemsize if not element_count else data.size / element_count
    if itemsize == dtype.itemsize and data.size == element_count * dtype.itemsize:
        return data.view(dtype)
    if reference is not None and itemsize == reference.golden.itemsize:
        return data.view(reference.golden.dtype)
    if itemsize in (2, 4, 8) and (is_float(dtype) or reference is not None):
        integers = data.view(f"<i{int(itemsize)}")
        # Read as integers, all floats but zero and the subnormals are far larger than quantized values.
        fits_dtype = not is_float(dtype) and np.all(np.abs(integers.astype(np.float64)) < 256**dtype.itemsize)
        return integers if fits_dtype else data.view(f"<f{int(itemsize)}")
    if itemsize == 4 and dtype == np.int64:
        return data.view("<i4")
    raise InputError(
        f"{label} has {data.size:,} bytes, but {name!r} is {dtype} {list(shape)}, which takes "
        f"{element_count * dtype.itemsize:,}.",
        "Check that --inputs are the device's and that the file is complete and unpadded, or remove it.",
    )


def _recover_quantized(
    values: Array, reference: QuantizedReference, has_quantized_name: bool
) -> tuple[Array | None, bool]:
    """Return the quantized values that the floats `values` represent, and whether they were dequantized.

    The first result is None if they represent no quantized values. `has_quantized_name` is set if the file
    is named after the quantized tensor itself.
    """
    values = values.astype(np.float32)
    requantized = values / reference.scale.astype(np.float32) + reference.zero_point.astype(np.float32)
    limits = get_integer_limits(reference.golden.dtype)

    def is_quantized(x: Array, max_error: float) -> bool:
        return bool(
            np.all((np.abs(x - np.rint(x)) <= max_error) & (x > limits.min - 1) & (x < limits.max + 1))
        )

    dequantized = is_quantized(requantized, _MAX_DEQUANTIZED_ERROR_LSB)
    if has_quantized_name and values.size and is_quantized(values, 0):
        # The file may hold the quantized values themselves, converted to float.
        mean = reference.golden.astype(np.float32).mean()
        if not dequantized or abs(values.mean() - mean) < abs(requantized.mean() - mean):
            return values.astype(reference.golden.dtype), False
    if dequantized:
        return np.rint(requantized).astype(np.int32).astype(reference.golden.dtype), True
    if has_quantized_name and np.isnan(reference.scale):
        raise InputError(
            f"the dump has floats for {reference.name!r}, which is quantized per channel.",
            "Dump its quantized values, or name the file after the output of its DequantizeLinear.",
        )
    if has_quantized_name:
        return np.rint(np.nan_to_num(requantized, nan=2.0**30).clip(-(2.0**30), 2.0**30)).astype(
            np.int32
        ), True
    return None, False
