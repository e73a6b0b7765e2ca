"""Run a model natively with a guard page after each allocation, and compare it with the NumPy backend."""

import ctypes
import mmap

import numpy as np
import pytest

import qrun
from qrun.jit.isa import get_available_isas


def allocate_guarded(shape, dtype):
    """Return an array that ends at an inaccessible page, so that any access past its end crashes."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    accessible_bytes = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, accessible_bytes + mmap.PAGESIZE), np.uint8)
    memory[:accessible_bytes] = 0xFF  # NaN, so that a read of uninitialized memory changes the result.
    page = ctypes.c_void_p(memory.ctypes.data + accessible_bytes)
    assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[accessible_bytes - size : accessible_bytes].view(dtype).reshape(shape)


def copy_to_guarded(array):
    copy = allocate_guarded(array.shape, array.dtype)
    copy[...] = array
    return copy


@pytest.fixture(params=[isa.name for isa in get_available_isas()])
def isa(request, monkeypatch):
    monkeypatch.setenv("QRUN_ISA", request.param)
    return request.param


@pytest.fixture
def assert_backends_match(isa, monkeypatch):
    monkeypatch.setattr("qrun.runtime.output_pool.OutputPool.allocate_array", staticmethod(allocate_guarded))
    monkeypatch.setattr(
        "qrun.runtime.native.arena.allocate_arena_memory", lambda size: allocate_guarded(size, np.uint8)
    )
    monkeypatch.setattr("qrun.compiler.packing.weights.allocate_weights", allocate_guarded)
    monkeypatch.setattr("qrun.jit.thread_pool._MIN_CYCLES_TO_WAKE_WORKERS", 0)

    def run_and_compare(model, *feed_sets, **options):
        """Run all `feed_sets` in one session, so that the later ones are traced with symbolic sizes."""
        native = qrun.Session(model, **options)
        reference = qrun.Session(model, backend="numpy")
        for feeds in feed_sets:
            timings = []
            actual = native.run({name: copy_to_guarded(x) for name, x in feeds.items()}, timings=timings)
            assert any(timing.backend == "native" for timing in timings)
            for name, expected in reference.run(feeds).items():
                np.testing.assert_array_equal(actual[name], expected, name, strict=True)
                if expected.dtype.kind == "f":
                    signs = (np.signbit(x) & ~np.isnan(x) for x in (actual[name], expected))
                    np.testing.assert_array_equal(*signs, f"signs of {name}")

    return run_and_compare
