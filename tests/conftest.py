"""Fixtures for all tests, and the selection of the test modules that the platform can run."""

import os
import sys

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

LINUX_ONLY_PATHS = [
    "fuzz/test_fuzz.py",  # fork without exec, which is unsafe on macOS
    "jit/test_thread_pool.py",  # fork, pthread_getcpuclockid and sched_getaffinity
]
POSIX_ONLY_PATHS = [
    # These modules use guard pages from mprotect.
    *(
        f"compiler/test_{name}.py"
        for name in ("attention", "bounded_gemm", "data_movement", "native_loops", "same_bits", "selection")
    ),
    "jit/test_code_cache.py",  # chmod; system/test_windows.py tests the access control lists instead
    "onnx_io/test_external_data.py",  # setrlimit
    "runtime/test_native.py",  # uname
]

# pytest still collects a path from this list if the command line names it.
collect_ignore = []
if sys.platform != "linux":
    collect_ignore += LINUX_ONLY_PATHS
if os.name != "posix":
    collect_ignore += POSIX_ONLY_PATHS


@pytest.fixture(scope="session", autouse=True)
def isolate_code_cache(tmp_path_factory):
    """Use a temporary code cache instead of the user's, unless QRUN_CACHE_DIR is set."""
    os.environ.setdefault("QRUN_CACHE_DIR", str(tmp_path_factory.mktemp("code")))


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    return request.param
