"""The on-disk cache of machine code, graphs and plans. A failed read or write is ignored.

An entry can hold values that are derived from a confidential model, such as corrected biases, so it is
encrypted. Its name, a hash of everything that the content depends on, is the secret: the file is named by a
hash of that name. The file holds an HMAC of the content, followed by the content XOR a SHAKE-256 keystream of
the name and that HMAC (the SIV construction).
"""

import contextlib
import errno
import functools
import hashlib
import hmac
import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qrun.errors import InputError

MAX_BYTES = 64 << 20
"""The total size above which the oldest entries are evicted."""
_CHECKSUM_BYTES = 32
_SUFFIX = ".qrun-code"
_UNHASHED_DIRECTORIES = frozenset(("__pycache__", "analysis", "cli", "report", "templates", "tensor_io"))
_EVICTIONS_PER_CAPACITY = 8
"""A process evicts on its first write, and again whenever it has written this fraction of `MAX_BYTES`."""
_bytes_until_eviction = 0

if sys.platform == "win32":
    from qrun.jit.windows_acl import is_private_directory
else:

    def is_private_directory(directory: Path) -> bool:
        """Return whether only this user and root can write to `directory`."""
        status = directory.stat()
        return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _get_cache_path() -> Path:
    """Return the path of the cache directory, which may not exist."""
    if root := os.environ.get("QRUN_CACHE_DIR"):
        return Path(root, "code")
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qrun", "code")
    except RuntimeError:
        raise InputError("the user has no home directory for the cache.", "Set QRUN_CACHE_DIR.") from None


def _open_cache_directory() -> Path | None:
    """Return the cache directory, or None if it cannot be created or another user can write to it."""
    try:
        directory = _get_cache_path()
        directory.mkdir(0o700, parents=True, exist_ok=True)
        return directory if is_private_directory(directory) else None
    except OSError, InputError:
        return None


def make_entry_name(*key: object) -> str:
    """Return the name of the entry for this version of qrun and `key`, whose `repr` must identify it.

    The name decrypts the entry, so it must reach the disk only inside another entry.
    """
    return hashlib.sha256(_compute_source_hash() + repr(key).encode()).hexdigest()


@functools.cache
def _compute_source_hash() -> bytes:
    """Return a hash of the versions of Python and NumPy, and of the source files that can affect an entry."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
    package = Path(__file__).parent.parent
    has_sources = False
    for directory, subdirectories, file_names in os.walk(package):
        subdirectories[:] = sorted(set(subdirectories) - _UNHASHED_DIRECTORIES)
        for file_name in sorted(name for name in file_names if name.endswith(".py")):
            with open(os.path.join(directory, file_name), "rb", buffering=0) as file:
                digest.update(file.readall())
            has_sources = True
    if not has_sources:  # Without them in the key, the cache would return code of another version.
        raise FileNotFoundError(
            errno.ENOENT, "the code cache key needs its source files, but found none", str(package)
        )
    return digest.digest()


def _list_entries(directory: Path) -> list[tuple[Path, os.stat_result]]:
    """Return the path and status of each entry in `directory`, newest first."""
    entries = []
    for path in directory.glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):  # Another process has evicted it.
            entries.append((path, path.stat()))
    return sorted(entries, key=lambda entry: -entry[1].st_mtime)


class CacheStatus(NamedTuple):
    """The cache's location and size. `is_enabled` is false if the directory is missing or not private."""

    directory: Path
    is_enabled: bool
    entry_count: int
    byte_count: int
    max_byte_count: int


def get_status() -> CacheStatus:
    directory = _get_cache_path()
    sizes = [status.st_size for _, status in _list_entries(directory)]
    return CacheStatus(directory, _open_cache_directory() is not None, len(sizes), sum(sizes), MAX_BYTES)


def clear_entries() -> int:
    """Delete every entry and return their number. Other files in the directory remain."""
    entries = _list_entries(_get_cache_path())
    for path, _ in entries:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot delete {str(path)!r}: {error.strerror}.", "Check the directory's permissions."
            ) from None
    return len(entries)


def _make_file_name(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest() + _SUFFIX


def _compute_checksum(name: str, content: bytes) -> bytes:
    return hmac.digest(name.encode(), content, "sha256")


def _apply_keystream(name: str, checksum: bytes, data: bytes) -> bytes:
    """Encrypt or decrypt `data`. `checksum` is the nonce, so two contents never share a keystream."""
    keystream = hashlib.shake_256(name.encode() + checksum).digest(len(data))
    return (np.frombuffer(data, np.uint8) ^ np.frombuffer(keystream, np.uint8)).tobytes()


def read_entry(name: str) -> bytes | None:
    """Return the content stored under `name`, or None if the entry is missing or corrupt."""
    if (directory := _open_cache_directory()) is None:
        return None
    try:
        stored = (directory / _make_file_name(name)).read_bytes()
    except OSError:
        return None
    checksum = stored[:_CHECKSUM_BYTES]
    content = _apply_keystream(name, checksum, stored[_CHECKSUM_BYTES:])
    return content if checksum == _compute_checksum(name, content) else None


def write_entry(name: str, content: bytes) -> None:
    """Store `content` under `name` atomically, so that concurrent readers never see a partial entry."""
    if (directory := _open_cache_directory()) is None:
        return
    import tempfile  # A process that only reads entries starts sooner without it.

    global _bytes_until_eviction
    with contextlib.suppress(OSError):
        _bytes_until_eviction -= len(content)
        if _bytes_until_eviction < 0:
            _bytes_until_eviction = MAX_BYTES // _EVICTIONS_PER_CAPACITY
            _evict_oldest_entries(directory)
        descriptor, temporary_path = tempfile.mkstemp(_SUFFIX, dir=directory)
        try:
            with open(descriptor, "wb") as file:
                checksum = _compute_checksum(name, content)
                file.write(checksum + _apply_keystream(name, checksum, content))
            os.replace(temporary_path, directory / _make_file_name(name))
        finally:
            Path(temporary_path).unlink(missing_ok=True)


def _evict_oldest_entries(directory: Path) -> None:
    """Delete the oldest entries beyond `MAX_BYTES`."""
    total_bytes = 0
    for path, status in _list_entries(directory):
        total_bytes += status.st_size
        if total_bytes > MAX_BYTES:
            path.unlink(missing_ok=True)
