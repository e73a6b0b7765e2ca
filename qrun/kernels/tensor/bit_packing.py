"""Pack and Unpack, which convert between small unsigned integers and a bit stream stored in words."""

from dataclasses import dataclass

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import get_numpy_dtype
from qrun.kernels.common.validation import as_scalar, normalize_axis
from qrun.kernels.registry import kernel
from qrun.numerics.tensor_like import Array


@dataclass(frozen=True)
class _PackingFormat:
    """A packing in which each `group_size` values are the digits of one number in base `radix`.

    The numbers are concatenated, least significant bit first, into words of `word_dtype`.
    """

    radix: int
    group_size: int
    word_dtype: np.dtype

    @property
    def group_bits(self) -> int:
        return (self.radix**self.group_size - 1).bit_length()

    @property
    def group_dtype(self) -> np.dtype:
        """The smallest little-endian dtype that holds both a group's number and the radix."""
        return np.min_scalar_type(self.radix**self.group_size).newbyteorder("<")

    @property
    def digit_weights(self) -> Array:
        return np.array([self.radix**position for position in range(self.group_size)], self.group_dtype)

    def count_groups(self, value_count: int) -> int:
        return -(-value_count // self.group_size)

    def count_words(self, value_count: int) -> int:
        return -(-self.count_groups(value_count) * self.group_bits // (8 * self.word_dtype.itemsize))


def _resolve_format(
    word_dtype: np.dtype, bits: int | None, radix: int | None, group_size: int | None
) -> _PackingFormat:
    """Return the format that either `bits`, or `radix` with `group_size`, describes."""
    if word_dtype not in (np.uint8, np.uint32):
        raise KernelError(f"the words are {word_dtype}.", "Store them as uint8 or uint32.")
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        return _PackingFormat(2**bits, 1, word_dtype)
    if (
        bits is None
        and radix
        and group_size
        and 2 <= radix <= 256
        and 0 < group_size < 63
        and radix**group_size < 2**63
    ):
        return _PackingFormat(radix, group_size, word_dtype)
    raise KernelError(
        f"bits is {bits}, radix {radix} and group_size {group_size}.",
        "Give either bits from 1 to 8, or a radix from 2 to 256 with radix ** group_size below 2**63.",
    )


def _pad_last_axis(x: Array, length: int) -> Array:
    """Return `x` with its last axis zero-padded to `length`."""
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])])


def _unpack_bits(numbers: Array, bit_count: int) -> Array:
    """Return the first `bit_count` bits along the last axis of `numbers`, least significant first."""
    little_endian = np.ascontiguousarray(numbers, numbers.dtype.newbyteorder("<"))
    return np.unpackbits(little_endian.view(np.uint8), -1, bit_count, "little")


def _pack_bits(bits: Array, dtype: np.dtype, element_count: int) -> Array:
    """Pack the last axis of `bits`, least significant first, into `element_count` elements of `dtype`."""
    octets = _pad_last_axis(np.packbits(bits, -1, "little"), element_count * dtype.itemsize)
    return np.ascontiguousarray(octets).view(dtype.newbyteorder("<")).astype(dtype, copy=False)


@kernel("Pack", opsets=(29, None))
def pack(
    x: Array,
    /,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Array:
    packing = _resolve_format(get_numpy_dtype(output_type), bits, radix, group_size)
    axis = normalize_axis(axis, x.ndim)
    if x.dtype != np.uint8 or int(x.max(initial=0)) >= packing.radix:
        raise KernelError(
            f"X is {x.dtype} with values up to {x.max(initial=0)}.",
            f"Give uint8 values below {packing.radix}.",
        )
    values = np.moveaxis(x, axis, -1)
    *outer_shape, value_count = values.shape
    group_count = packing.count_groups(value_count)
    digits = _pad_last_axis(values, group_count * packing.group_size).reshape(
        *outer_shape, group_count, packing.group_size
    )
    numbers = (digits * packing.digit_weights).sum(-1, packing.group_dtype, keepdims=True)
    stream = _unpack_bits(numbers, packing.group_bits).reshape(*outer_shape, group_count * packing.group_bits)
    return np.moveaxis(_pack_bits(stream, packing.word_dtype, packing.count_words(value_count)), -1, axis)


@kernel("Unpack", opsets=(29, None))
def unpack(
    x: Array,
    count: Array,
    /,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Array:
    packing = _resolve_format(x.dtype, bits, radix, group_size)
    axis = normalize_axis(axis, x.ndim)
    words = np.moveaxis(x, axis, -1)
    value_count = int(as_scalar(count, "count"))
    *outer_shape, word_count = words.shape
    if value_count < 0 or word_count != packing.count_words(value_count):
        raise KernelError(
            f"count is {value_count}, but axis {axis} has {word_count} words.",
            "Give the number of values that were packed, and the attributes they were packed with.",
        )
    group_count = packing.count_groups(value_count)
    stream = _unpack_bits(words, group_count * packing.group_bits).reshape(
        *outer_shape, group_count, packing.group_bits
    )
    digits = _pack_bits(stream, packing.group_dtype, 1) // packing.digit_weights % packing.radix
    return np.moveaxis(
        digits.astype(np.uint8).reshape(*outer_shape, group_count * packing.group_size)[..., :value_count],
        -1,
        axis,
    )
