"""Read model files so that a concurrent or later write to them cannot change a loaded graph.

A mapping of the user's file follows every write to that file, and raises SIGBUS after a truncation. No check
around a run prevents that during the run, so the user's files are only read, never mapped.
"""

import contextlib
import mmap
import os
from collections.abc import Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qrun.errors import ModelError
from qrun.memory.alignment import allocate_aligned

_COPY_BUFFER_BYTES = 1 << 20  # Amortizes the system calls without a noticeable memory cost.
_ALIGNMENT_BYTES = 64

type _FileVersion = tuple[int, int, int, int]


class FileRange(NamedTuple):
    """The `length` bytes at `file_offset`, which a snapshot holds at `snapshot_offset`."""

    file_offset: int
    length: int
    snapshot_offset: int


def align_offset(offset: int) -> int:
    """Return the first snapshot offset from `offset` on that is aligned for every dtype."""
    return offset + -offset % _ALIGNMENT_BYTES


def get_snapshot_size(ranges: Sequence[FileRange]) -> int:
    return ranges[-1].snapshot_offset + ranges[-1].length if ranges else 0


class FileBytes:
    """The bytes of an open file, read on demand. Slices have step 1."""

    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, key: slice) -> bytes:
        start, stop, _ = key.indices(self._size)
        self._file.seek(start)
        return self._file.read(max(0, stop - start))


def read_snapshot(file: BufferedReader, ranges: Sequence[FileRange]) -> memoryview:
    """Copy `ranges` of `file` to the heap. The gaps between them are zero."""
    memory = allocate_aligned(get_snapshot_size(ranges), _ALIGNMENT_BYTES)
    end = 0
    for file_offset, length, start in ranges:
        memory[end:start] = 0
        file.seek(file_offset)
        end = start + file.readinto(memory[start : start + length].data)
    return memory[:end].data.toreadonly()


def map_snapshot(file: BufferedReader, ranges: Sequence[FileRange]) -> memoryview | None:
    """Map a private copy of `ranges` of `file`, or return None if the temporary directory has no space.

    The copy is an anonymous temporary file. Unlike heap memory, its pages can be evicted once the weights
    are packed. The operating system deletes it with the mapping, also if the process is killed.
    """
    import shutil  # Only large models pay for these imports.
    import tempfile

    try:
        # Other programs need space too.
        if shutil.disk_usage(tempfile.gettempdir()).free < 2 * get_snapshot_size(ranges):
            return None
        with tempfile.TemporaryFile() as snapshot:
            buffer = np.empty(_COPY_BUFFER_BYTES, np.uint8).data
            for file_offset, length, start in ranges:
                file.seek(file_offset)
                snapshot.seek(start)
                for remaining in range(length, 0, -_COPY_BUFFER_BYTES):
                    snapshot.write(buffer[: file.readinto(buffer[:remaining])])
            snapshot.flush()
            return memoryview(mmap.mmap(snapshot.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError, ValueError:  # mmap raises ValueError if `file` was truncated to 0 bytes.
        return None


class ChangeDetector:
    """Rejects a load during which a file changed, since the graph could mix two versions of the model."""

    def __init__(self) -> None:
        self._versions: dict[Path, _FileVersion | None] = {}

    def watch_file(self, path: Path) -> None:
        """Record the version of `path`. Call this before opening it."""
        self._versions.setdefault(path, _get_version(path))

    @contextlib.contextmanager
    def reject_changes(self) -> Iterator[None]:
        """Raise ModelError at the end of the block if a watched file changed, in place of any other error."""
        try:
            yield
        except Exception:
            self._check_versions()
            raise
        self._check_versions()

    def _check_versions(self) -> None:
        for path, version in self._versions.items():
            if _get_version(path) != version:
                raise ModelError(
                    f"{str(path)!r} changed while the model was being loaded.",
                    "Wait until the program that writes it has finished, and load the model again.",
                ) from None


def _get_version(path: Path) -> _FileVersion | None:
    """Return a key that changes with each write to `path`, or None if `path` is inaccessible.

    A writer can restore the size and st_mtime_ns, but on POSIX not st_ctime_ns.
    """
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
