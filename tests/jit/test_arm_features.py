"""ARM feature detection uses a private NumPy table, and falls back to baseline NEON without it."""

import sys
from types import SimpleNamespace

import pytest

from qrun.jit import isa

NUMPY_MODULE_NAME = "numpy._core._multiarray_umath"


def test_the_installed_numpy_has_the_feature_table():
    assert isinstance(sys.modules[NUMPY_MODULE_NAME].__cpu_features__["ASIMDDP"], bool)


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (SimpleNamespace(__cpu_features__={"ASIMDDP": True}), {"neon", "dotprod"}),
        (SimpleNamespace(__cpu_features__={"ASIMDDP": False}), {"neon"}),
        (SimpleNamespace(__cpu_features__={}), {"neon"}),
        (SimpleNamespace(__cpu_features__=["ASIMDDP"]), {"neon"}),
        (SimpleNamespace(), {"neon"}),
        (None, {"neon"}),
    ],
)
def test_the_dot_product_is_used_only_if_numpy_reports_it(module, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("platform.machine", lambda: "aarch64")
        patch.setitem(sys.modules, NUMPY_MODULE_NAME, module)
        actual = isa._detect_host_features.__wrapped__()
    assert actual == expected
