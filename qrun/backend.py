"""The `onnx.backend` interface, through which ONNX's own test runner and other tools run qrun."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper
from onnx.backend import base

from qrun.errors import InputError, QrunError
from qrun.session import Session

type Inputs = Mapping[str, object] | Sequence[object] | npt.ArrayLike
"""Input values by name or by position, or the value of a single input."""


class BackendRep(base.BackendRep):
    """A prepared model, which wraps a `Session`."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._output_tuple_type = base.namedtupledict("Outputs", [info.name for info in session.outputs])

    def run(self, inputs: Inputs, **kwargs: object) -> tuple[Any, ...]:
        """Run the model, and return its outputs as a tuple that can also be indexed by output name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            # `session.inputs` omits the graph inputs that have a default value.
            graph_inputs = self.session.graph.inputs
            names = [
                info.name
                for info in (graph_inputs if len(values) == len(graph_inputs) else self.session.inputs)
            ]
            if len(values) != len(names):
                raise InputError(f"got {len(values)} input values.", f"Pass one for each of {names}.")
            inputs = dict(zip(names, values, strict=True))
        results = self.session.run(inputs)
        return self._output_tuple_type(*(results[info.name] for info in self.session.outputs))


class Backend(base.Backend):
    """The ONNX backend. The keyword arguments of its methods are passed to `Session`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise InputError(f"unsupported device {device!r}.", "Use CPU.")
        # ONNX's test runner also passes its tolerances as keyword arguments.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        session = Session(model, **options)
        session.validate_outputs()
        return BackendRep(session)

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except QrunError:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Mapping[str, object] | Sequence[object],
        device: str = "CPU",
        outputs_info: Sequence[object] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one `node`. The keyword `opset_version` applies to its domain, and defaults to the latest."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=False))
        graph = helper.make_graph(
            [node],
            "node",
            [_make_value_info(name, value) for name, value in inputs.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", _get_latest_opset(node.domain)))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), inputs, device, **kwargs)


def _get_latest_opset(domain: str) -> int:
    """Return the latest opset version of `domain`. Only ONNX's two main domains have a version above 1."""
    if domain == onnx.defs.ONNX_DOMAIN:
        return onnx.defs.onnx_opset_version()
    return onnx.defs.onnx_ml_opset_version() if domain == onnx.defs.ONNX_ML_DOMAIN else 1


def _make_value_info(name: str, value: object) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element_type = (
            helper.np_dtype_to_tensor_dtype(np.asarray(value[0]).dtype) if value else onnx.TensorProto.FLOAT
        )
        return helper.make_tensor_sequence_value_info(name, element_type, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype), None)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
