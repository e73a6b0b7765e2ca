"""Results do not depend on the floating-point control state that another library leaves on the thread."""

import ctypes
import platform
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrun
from tests.support.model_builder import ModelBuilder

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def set_flush_to_zero():
    if sys.platform == "win32":
        ctypes.CDLL("ucrtbase")._controlfp(0x01000000, 0x03000000)  # _DN_FLUSH, _MCW_DN
        return
    library = ctypes.CDLL(None)
    environment = (ctypes.c_uint32 * 16)()
    library.fegetenv(environment)
    if IS_X86:
        environment[1 if sys.platform == "darwin" else 7] |= 0x8040  # MXCSR.FTZ and DAZ
    else:
        environment[2 if sys.platform == "darwin" else 0] |= 1 << 24  # FPCR.FZ
    library.fesetenv(environment)


def set_round_toward_zero():
    if sys.platform == "win32":
        ctypes.CDLL("ucrtbase").fesetround(0x300)
    else:
        ctypes.CDLL(None).fesetround(0xC00 if IS_X86 else 0xC00000)


def probe_control_state():
    """Return the bits of a subnormal product and of an inexact quotient."""
    return (np.float32([2.0**-100, 1]) / np.float32([2.0**30, 3])).tobytes()


@pytest.mark.parametrize("change_state", [set_flush_to_zero, set_round_toward_zero])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_run_uses_the_default_state_and_restores_the_callers(change_state, threads, backend):
    x = np.random.default_rng(0).random(1 << 20, np.float32) * np.float32(2.0**-100)
    graph = ModelBuilder()
    folded_factor = graph.add_node("Div", np.float32(2.0**-30), np.float32(3))
    y = graph.add_node("Mul", graph.add_feed(x), folded_factor)
    model = graph.build_model(
        graph.add_node("Add", y, graph.add_node("Mul", np.float32(2.0**-100), np.float32(2.0**-30)))
    )
    expected = x * (np.float32(2.0**-30) / np.float32(3)) + np.float32(2.0**-130)
    default_state = probe_control_state()

    def run_with_changed_state():
        change_state()
        changed_state = probe_control_state()
        session = qrun.Session(model, backend=backend, threads=threads)
        results = [result for _ in range(4) for result in session.run(graph.feeds).values()]
        assert default_state != changed_state == probe_control_state()
        return results

    with ThreadPoolExecutor(1) as executor:  # The state ends with the thread.
        for actual in executor.submit(run_with_changed_state).result():
            assert_array_equal(actual, expected, strict=True)
