"""Loads and stores of partial and strided vectors, without the scalar loops of `FunctionBuilder`."""

from collections.abc import Sequence

import numpy as np

from qrun.jit.vector import Vector, concatenate_vectors


def store_partial(address: Vector, value: Vector, count: Vector) -> None:
    """Store the first `min(count, value.lanes)` lanes of `value`. `count` must be positive.

    Without mask registers, this is two stores of the same width, which overlap. AVX2's masked stores do not
    exist for bytes, and are microcoded on AMD's CPUs.
    """
    fn = value.fn
    if fn.isa.has_mask_registers:
        fn.store(address, value, count=count)
        return
    value = value.astype(np.uint8) if value.dtype == np.bool_ else value
    itemsize = value.dtype.itemsize
    count = count.min(value.lanes)
    scratch = fn.allocate_stack(value.lanes * itemsize)
    fn.store(scratch, value)

    def store_pieces(width: int) -> None:
        """Emit the stores for a `count` of at most `2 * width`."""
        if width == 1:
            for offset in (0, (count - 1) * itemsize):
                fn.store(address, fn.load(scratch, value.dtype, offset=offset), offset=offset)
            return
        for fills_piece in fn.if_else(count >= width):
            if fills_piece:
                for offset in (0, (count - width) * itemsize):
                    fn.store(address, fn.load(scratch, value.dtype, width, offset=offset), offset=offset)
            else:
                store_pieces(width // 2)

    store_pieces(1 << max(0, (value.lanes - 1).bit_length() - 1))


def load_partial_by_overread(address: Vector, dtype: np.dtype, lanes: int, count: Vector) -> Vector:
    """Load `lanes` values, all of which must be readable, and zero those from lane `count` on."""
    fn = address.fn
    lane_dtype = np.dtype(f"u{dtype.itemsize}")
    is_valid = fn.make_constant(range(lanes), lane_dtype) < count.min(lanes).astype(lane_dtype)
    return fn.select(is_valid, fn.load(address, dtype, lanes), fn.make_constant(0, dtype))


def load_deinterleaved(address: Vector, dtype: np.dtype, lanes: int, step: int) -> Vector:
    """Load `lanes` values that are `step` elements apart, and read nothing past the last one."""
    span = (lanes - 1) * step + 1
    starts = [min(start, span - lanes) for start in range(0, lanes * step, lanes)]
    parts = [address.fn.load(address, dtype, lanes, offset=start * dtype.itemsize) for start in starts]
    last_start = lanes * (step - 1)
    indices = [index if index < last_start else index + step - 1 for index in range(0, span, step)]
    return concatenate_vectors(parts).shuffle_lanes(indices)


def load_strided(address: Vector, dtype: np.dtype, lanes: int, stride: Vector) -> Vector:
    """Load `lanes` values that are `stride` bytes apart."""
    return build_vector([address.fn.load(address, dtype, offset=stride * lane) for lane in range(lanes)])


def store_strided(address: Vector, value: Vector, stride: Vector) -> None:
    """Store the lanes of `value`, `stride` bytes apart."""
    for lane in range(value.lanes):
        value.fn.store(address, value.extract_lane(lane), offset=stride * lane)


def build_vector(scalars: Sequence[Vector]) -> Vector:
    """Return the vector whose lanes are `scalars`."""
    fn = scalars[0].fn
    value = scalars[0].splat(len(scalars)).value
    for lane, scalar in enumerate(scalars[1:], 1):
        value = fn.builder.insert_element(value, scalar.value, fn.make_constant(lane, np.int32).value)
    return Vector(fn, value, scalars[0].dtype)
