"""ONNX's cases on the native backend, which has to compile several hundred kernels for them."""

from qrun.runtime.native.tracer import Tracer
from tests.test_conformance import parametrize_cases, run_case


@parametrize_cases
def test_case_natively(name):
    run_case(name, "native")


@parametrize_cases
def test_case_with_symbolic_sizes(name, monkeypatch):
    """Trace as after a change of every input dimension, so that the kernels receive symbolic shapes."""
    make_size = Tracer._resolve_size

    def make_symbolic_size(self, key, value, minimum):
        self._size_history[key] = None
        return make_size(self, key, value, minimum)

    monkeypatch.setattr(Tracer, "_resolve_size", make_symbolic_size)
    run_case(name, "native")
