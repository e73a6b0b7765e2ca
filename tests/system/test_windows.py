"""Behavior that only Windows can show: scripts/on-windows -m pytest tests/system/test_windows.py"""

import ctypes
import os
import sys

import numpy as np
import pytest

from qrun.jit import code_cache
from tests.support.cli_runner import SAMPLES, make_value_info, run_cli, save_identity_model, start_cli

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")

OWNER_ONLY_DACL = "D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)"


def set_dacl(path, sddl):
    advapi32 = ctypes.WinDLL("advapi32")
    descriptor = ctypes.c_void_p()
    assert advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW(
        sddl, 1, ctypes.byref(descriptor), None
    )
    dacl_security_information = 4
    assert advapi32.SetFileSecurityW(str(path), dacl_security_information, descriptor)


def test_the_default_backend_runs_with_a_cold_and_a_warm_cache(tmp_path):
    for _ in range(2):
        process = start_cli("verify", SAMPLES / "cnn", "--exact", env={"QRUN_CACHE_DIR": str(tmp_path)})
        stdout, stderr = process.communicate()
        assert (process.returncode, stderr) == (0, "")
        assert "1 passed" in stdout
        assert list(tmp_path.glob("code/*.qrun-code"))


@pytest.mark.parametrize("flags", [[], ["--json"], ["--help"]])
def test_a_closed_pipe_exits_with_141(flags):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = start_cli(
        "verify", SAMPLES / "qlinearconv", "--backend", "numpy", *flags, stdout=write_descriptor
    )
    os.close(write_descriptor)
    assert (process.communicate()[1], process.returncode) == ("", 141)


@pytest.mark.parametrize(
    ("extra_entry", "is_trusted"),
    [
        ("", True),
        ("(A;OICI;FR;;;WD)", True),
        ("(A;OICI;FA;;;WD)", False),
        ("(A;OICI;FW;;;WD)", False),
    ],
)
def test_the_cache_is_unused_if_other_users_can_write_to_it(extra_entry, is_trusted, tmp_path, monkeypatch):
    monkeypatch.setenv("QRUN_CACHE_DIR", str(tmp_path))
    code_cache.write_entry("name", b"code")
    assert code_cache.read_entry("name") == b"code"
    set_dacl(tmp_path / "code", OWNER_ONLY_DACL + extra_entry)
    assert code_cache.read_entry("name") == (b"code" if is_trusted else None)


def test_the_cache_is_unused_if_it_belongs_to_another_user(tmp_path, monkeypatch):
    from qrun.jit import windows_acl

    monkeypatch.setenv("QRUN_CACHE_DIR", str(tmp_path))
    code_cache.write_entry("name", b"code")
    assert code_cache.read_entry("name") == b"code"
    # Changing the owner needs a second account, so the process takes another identity instead.
    monkeypatch.setattr(windows_acl, "_get_user_sid", lambda: "S-1-5-21-1-2-3-4242")
    monkeypatch.setattr(windows_acl, "_TRUSTED_SIDS", frozenset())
    assert code_cache.read_entry("name") is None


@pytest.mark.parametrize("target", ["out.npy", "out.npz", "out.json", "out/"])
def test_saved_samples_are_read_back(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_identity_model("m.onnx", make_value_info("x", "float32", [1, 2]))
    np.save("x.npy", np.float32([[1, 2], [3, 4]]))
    arguments = ("m.onnx", "-i", "x.npy", "--split")
    assert run_cli(*arguments, "--save", target).status == 0
    assert run_cli(*arguments, "--expect", target, "--exact").status == 0
    assert sorted(os.listdir()) == sorted(["m.onnx", "x.npy", target.rstrip("/")])
