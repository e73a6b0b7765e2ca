"""A hash of the bytes that a graph was loaded from, computed while the caller does other work."""

import hashlib
import threading
from collections.abc import Mapping

import numpy as np

from qrun.memory.constant_cache import release_mapped_pages

_CHUNK_BYTES = 32 << 20
"""Bounds the mapped pages that hashing keeps resident. The thread needs the GIL once per chunk."""


class ContentHash:
    """The SHA-256 hash of `structure_key` and of the snapshots of a model's weights.

    The snapshots are the memory that runs use, so a write to the model's files cannot falsify the hash.
    """

    def __init__(self, structure_key: str, data_by_location: Mapping[str, memoryview]) -> None:
        self.byte_count = sum(map(len, data_by_location.values()))
        self._structure_key = structure_key
        self._data_by_location = data_by_location
        self._thread: threading.Thread | None = None
        self._digest: str | None = None

    def start_hashing(self) -> None:
        """Compute the hash on another thread."""
        thread = threading.Thread(target=self._compute_digest, name="qrun-hash", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # The OS cannot start another thread, so `get_digest` does the work.
            return
        self._thread = thread

    def get_digest(self) -> str:
        if self._thread is not None:
            self._thread.join()
        return self._digest or self._compute_digest()  # The thread does not exist in a forked process.

    def _compute_digest(self) -> str:
        digest = hashlib.sha256(self._structure_key.encode())
        for location, data in sorted(self._data_by_location.items()):
            digest.update(repr((location, len(data))).encode())
            content = np.frombuffer(data, np.uint8)
            for start in range(0, len(data), _CHUNK_BYTES):
                digest.update(chunk := content[start : start + _CHUNK_BYTES])
                release_mapped_pages(chunk)
        self._digest = digest.hexdigest()
        return self._digest
