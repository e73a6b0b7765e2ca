"""Read the rows of a large `.npy` file or `.npz` member one at a time."""

import contextlib
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO

import numpy as np

from qrun.numerics.tensor_like import Array

_MIN_STREAMED_BYTES = 1 << 20  # A smaller array is faster to read at once.

type StreamOpener = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class StoredArray:
    """A C-order numeric array that begins at byte `offset` of a stream.

    A memory map would not do: its pages count as the process's memory, and a member may be compressed.
    """

    open_stream: StreamOpener
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def read_row(self, index: int) -> Array:
        """Return entry `index` along axis 0, which it keeps."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with self.open_stream() as stream:
            stream.seek(self.offset + index * row_bytes)
            values = np.frombuffer(stream.read(row_bytes), self.dtype).reshape(1, *self.shape[1:])
        return values.astype(self.dtype.newbyteorder("="))


def open_stored_array(open_stream: StreamOpener) -> StoredArray | None:
    """Return the array in an `.npy` stream, or None if it is small or cannot be read row by row."""
    with open_stream() as stream, contextlib.suppress(ValueError):
        if np.lib.format.read_magic(stream) != (1, 0):  # Only records need a later version.
            return None
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
        is_large = len(shape) > 1 and math.prod(shape) * dtype.itemsize >= _MIN_STREAMED_BYTES
        if is_large and not is_fortran_order and dtype.kind in "biuf":
            return StoredArray(open_stream, stream.tell(), shape, dtype)
    return None
