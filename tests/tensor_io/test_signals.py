"""A signal during an atomic write leaves no temporary file and no partial result."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support.cli_runner import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

SETUP_SCRIPT = """
import os, resource, shutil, signal
from pathlib import Path
from qrun.tensor_io.atomic_write import open_atomic_file, open_atomic_directory
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for number in (signal.SIGHUP, signal.SIGQUIT):
    signal.signal(number, signal.SIG_DFL)
"""


def run_script(script, directory):
    command = [sys.executable, "-c", SETUP_SCRIPT + textwrap.dedent(script)]
    return subprocess.run(command, cwd=directory, env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGQUIT"])
def test_a_library_caller_is_terminated_by_the_signal_after_nested_cleanup(name, tmp_path):
    (tmp_path / "file").write_text("old")
    script = f"""
        with open_atomic_directory(Path("directory")), open_atomic_file(Path("file")) as file:
            file.write(b"new")
            signal.raise_signal(signal.{name})
    """
    assert run_script(script, tmp_path) == -getattr(signal, name)
    assert os.listdir(tmp_path) == ["file"]
    assert (tmp_path / "file").read_text() == "old"


def test_a_second_signal_does_not_interrupt_the_cleanup(tmp_path):
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        remove_tree = shutil.rmtree
        shutil.rmtree = lambda *a, **k: (signal.raise_signal(signal.SIGINT), remove_tree(*a, **k))
        with open_atomic_directory(Path("directory")):
            signal.raise_signal(signal.SIGINT)
    """
    assert run_script(script, tmp_path) == -signal.SIGINT
    assert os.listdir(tmp_path) == []


def test_a_signal_between_renames_does_not_leave_a_partial_directory(tmp_path):
    script = """
        rename = Path.rename
        Path.rename = lambda *a: (rename(*a), signal.raise_signal(signal.SIGTERM))
        with open_atomic_directory(Path(".")) as directory:
            for name in "abc":
                (directory / name).touch()
    """
    assert run_script(script, tmp_path) == -signal.SIGTERM
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "c"]


def test_the_callers_signal_handlers_are_preserved(tmp_path):
    script = """
        received = []
        handler = lambda number, frame: received.append(number)
        signal.signal(signal.SIGTERM, handler)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with open_atomic_file(Path("file")):
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGTERM)
            assert received == [signal.SIGTERM]
        assert signal.getsignal(signal.SIGTERM) is handler
        assert signal.getsignal(signal.SIGQUIT) == signal.SIG_DFL
    """
    assert run_script(script, tmp_path) == 0
    assert os.listdir(tmp_path) == ["file"]
