"""Write a file or a directory atomically, and never overwrite an input."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from qrun.errors import InputError
from qrun.tensor_io.signals import SignalGuard


def check_file_target(path: Path, protected_paths: Iterable[Path] = ()) -> None:
    """Raise InputError if `open_atomic_file` would reject `path`, so a command fails early."""
    with _wrap_write_errors(path):
        if path.is_dir():
            raise InputError(f"{path} is a directory.", "Give the name of a file to write.")
        if path.exists() and any(other.exists() and path.samefile(other) for other in protected_paths):
            raise InputError(
                f"writing {path} would overwrite an input.", "Choose another name for the output."
            )
        if path.is_file() or not path.exists():  # A device or a pipe is written in place.
            _check_writable_directory(path.resolve().parent)


def check_directory_target(path: Path) -> None:
    """Raise InputError if `open_atomic_directory` would reject `path`, so a command fails early."""
    with _wrap_write_errors(path):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(
                f"{path} already exists and is not an empty directory.", "Remove it, or choose another name."
            )
        _check_writable_directory(path.resolve())


def _check_writable_directory(directory: Path) -> None:
    """Raise OSError if `directory` or, if it is missing, its nearest ancestor cannot get a new entry."""
    ancestor = next((path for path in (directory, *directory.parents) if path.exists()), directory)
    if not ancestor.is_dir():
        raise NotADirectoryError(f"{ancestor} is not a directory")
    if not os.access(ancestor, os.W_OK):
        raise PermissionError(f"there is no permission to write to {ancestor}")


@contextlib.contextmanager
def open_atomic_file(path: Path, protected_paths: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that replaces `path` if the block raises no exception.

    Raises InputError if `path` is the same file as one of `protected_paths`.
    """
    check_file_target(path, protected_paths)
    with _wrap_write_errors(path):
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()
        temporary_path = _make_temporary_path(target.parent)
        with SignalGuard() as guard:
            try:
                with temporary_path.open("xb") as file:
                    if target.exists():
                        shutil.copymode(target, temporary_path)
                    yield file
                temporary_path.replace(target)
            finally:
                guard.defer_signals()
                temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str, protected_paths: Iterable[Path] = ()) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with open_atomic_file(path, protected_paths) as file:
        file.write(text.encode(errors="backslashreplace"))


@contextlib.contextmanager
def open_atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory whose entries move to `path` if the block raises no exception.

    Raises InputError if `path` exists and is not an empty directory.
    """
    check_directory_target(path)
    with _wrap_write_errors(path):
        target = path.resolve()
        # An existing directory is not replaced: it may be a mount point or a shell's working directory.
        target_exists = target.exists()
        temporary_path = _make_temporary_path(target if target_exists else target.parent)
        with SignalGuard() as guard:
            try:
                temporary_path.mkdir()
                yield temporary_path
                guard.defer_signals()  # A signal between two renames would leave half of the entries.
                if target_exists:
                    for entry in list(temporary_path.iterdir()):
                        entry.rename(target / entry.name)
                else:
                    temporary_path.rename(target)
            finally:
                guard.defer_signals()
                shutil.rmtree(temporary_path, ignore_errors=True)


def _make_temporary_path(directory: Path) -> Path:
    """Create `directory` if it is missing, and return a random hidden path in it."""
    directory.mkdir(parents=True, exist_ok=True)
    return directory / f".qrun-{os.urandom(6).hex()}.part"


@contextlib.contextmanager
def _wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError other than a broken pipe to an InputError that names `path`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror or error}.",
            "Choose a writable path on a file system with enough free space.",
        ) from None
