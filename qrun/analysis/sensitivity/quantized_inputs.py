"""Convert feeds that are meant for a quantized model's integer inputs to feeds for its float model."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from qrun.analysis.sensitivity.model_io import Feeds, IoMapping
from qrun.analysis.sensitivity.qdq.quantization_grid import run_dequantize
from qrun.dtype_limits import get_integer_limits
from qrun.errors import InputError
from qrun.graph.dtypes import is_float, is_integer
from qrun.graph.ir import Graph, ValueInfo
from qrun.numerics.tensor_like import Array
from qrun.runtime.input_validation import validate_feeds

_MAX_CLIPPED_FRACTION = 0.5
"""Integers of which a larger fraction lies outside the input's float range are not float model inputs."""


def find_integer_inputs(reference: Graph, quantized: Graph, io_mapping: IoMapping) -> dict[str, ValueInfo]:
    """Return the integer inputs of `quantized` that are float in `reference`, by their name there."""
    float_names = {info.name for info in reference.inputs if info.dtype is not None and is_float(info.dtype)}
    return {
        io_mapping.inputs[info.name]: info
        for info in quantized.required_inputs
        if info.dtype is not None and is_integer(info.dtype) and io_mapping.inputs[info.name] in float_names
    }


class InputDequantizer:
    """Dequantizes each feed that has the dtype of its entry in `integer_inputs`.

    `float_io_graph` is the result of `add_float_io`, in which a QuantizeLinear consumes each such input.
    """

    def __init__(self, integer_inputs: Mapping[str, ValueInfo], float_io_graph: Graph) -> None:
        self.integer_inputs = integer_inputs
        self._graph = float_io_graph
        self.dequantized_names: set[str] = set()
        """The inputs that were dequantized in any sample so far."""

    def convert_feeds(self, feeds: Feeds) -> Feeds:
        """Return `feeds` for the float model. Raise InputError for quantized values of another dtype."""
        if not self.integer_inputs or not isinstance(feeds, Mapping):
            return feeds
        return {
            name: self._convert_value(name, value) if name in self.integer_inputs else value
            for name, value in feeds.items()
        }

    def _convert_value(self, name: str, value: object) -> Array:
        info = self.integer_inputs[name]
        assert info.dtype is not None
        untyped_input = Graph((), (ValueInfo(name, None, info.shape),), (), {})
        array = np.asarray(validate_feeds(untyped_input, {name: value})[name])
        if not array.size or not (is_float(array.dtype) or is_integer(array.dtype)):
            return array
        quantized = array.astype(info.dtype)
        if not np.array_equal(quantized, array):
            return array
        node = replace(self._graph.consumers[info.name][0], op_type="DequantizeLinear")
        tensor = run_dequantize(node, quantized, self._graph.constants)
        if array.dtype == info.dtype:
            self.dequantized_names.add(name)
            return tensor.values
        params = tensor.params
        low, high, lsb = (values[params.group_indices] for values in (*params.bounds, params.lsb))
        clipped_fraction = np.mean((array < low - lsb) | (array > high + lsb))
        if clipped_fraction > _MAX_CLIPPED_FRACTION:
            limits = get_integer_limits(info.dtype)
            raise InputError(
                f"input {name!r} seems to hold quantized values: all are integers from {limits.min} to "
                f"{limits.max}, and {clipped_fraction:.0%} lie outside its float range of {low.min():.4g} to "
                f"{high.max():.4g}.",
                f"Pass the float model's input, or save the values as {info.dtype} in a .npy file.",
            )
        return array
