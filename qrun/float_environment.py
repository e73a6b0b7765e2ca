"""Compute under the default IEEE 754 control state, whatever another library set on the thread.

Flush-to-zero, denormals-are-zero and the rounding mode are per-thread CPU state. ONNX Runtime's
`session.set_denormal_as_zero` and libraries built with `-ffast-math` change them and do not restore them.
"""

import ctypes
import functools
import math
import sys
from collections.abc import Callable

_SMALLEST_SUBNORMAL = math.ulp(0.0)
_BELOW_HALF_ULP = math.ldexp(1.0, -60)
_FENV_BYTES = 64  # At least sizeof(fenv_t) on every supported platform.


def is_default_environment() -> bool:
    """Return whether this thread keeps subnormals and rounds to nearest. Python floats use that state."""
    return _SMALLEST_SUBNORMAL * 2.0 > 0.0 and 1.0 + _BELOW_HALF_ULP == 1.0 - _BELOW_HALF_ULP


def use_default_float_environment[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate `function` to run under the default control state, and restore the caller's afterwards."""

    @functools.wraps(function)
    def call_in_default_environment(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_default_environment():
            return function(*args, **kwargs)
        library, default_environment = _load_c_library()
        saved_environment = ctypes.create_string_buffer(_FENV_BYTES)
        library.fegetenv(saved_environment)
        try:
            library.fesetenv(default_environment)
            if not is_default_environment():
                raise RuntimeError("fesetenv did not restore the default floating-point control state")
            return function(*args, **kwargs)
        finally:
            library.fesetenv(saved_environment)

    return call_in_default_environment


@functools.cache
def _load_c_library() -> tuple[ctypes.CDLL, object]:
    """Return the library that has `fesetenv`, and the value of its `FE_DFL_ENV` macro."""
    if sys.platform == "win32":
        # The control word masks all exceptions, and the status word is clear.
        control_word = 0x3F00003F if "AMD64" in sys.version else 0
        return ctypes.CDLL("ucrtbase"), (ctypes.c_ulong * 2)(control_word, 0)
    library = ctypes.CDLL(None)
    if sys.platform == "darwin":
        return library, ctypes.byref(ctypes.c_char.in_dll(library, "_FE_DFL_ENV"))
    return library, ctypes.c_void_p(-1)
