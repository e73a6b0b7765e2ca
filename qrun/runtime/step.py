"""A node bound to its kernel."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qrun.errors import KernelError, ModelError, QrunError
from qrun.graph.ir import Node, Value
from qrun.kernels.common.iteration import is_inside_loop, uses_random_state
from qrun.kernels.registry import Kernel, find_kernel

type SubgraphRunner = Callable[..., list[Value]]
"""Runs a subgraph. It takes the values of the enclosing scope by name, then the subgraph's inputs."""

type Observer = Callable[[Node, Mapping[str, Any]], None]
"""A callback that receives each executed node and a mapping that holds its inputs and outputs by name.

The native backend passes traced tensors, which have a shape and a dtype but no values.
"""


@dataclass(frozen=True)
class StepTiming:
    """The timing of one NumPy kernel call or one native launch.

    `nodes` lists the nodes of the prepared graph that it computed, with the primary node first.
    `fallback_reason` states why the native backend ran the node on NumPy.
    """

    nodes: tuple[Node, ...]
    backend: str
    start_ns: int
    elapsed_ns: int
    fallback_reason: str | None = None


class Step:
    """A node with its kernel and keyword arguments resolved, and checked against the kernel's signature."""

    def __init__(self, node: Node, subgraphs: Mapping[str, SubgraphRunner]) -> None:
        kernel = find_kernel(node)
        if kernel is None:
            raise ModelError(
                f"{node.describe()} is unsupported.", "See docs/operators.md for the supported operators."
            )
        self.node = node
        self.kernel = kernel
        # A loop body is planned during its first iteration, so the enclosing loops are known here.
        self.varies_per_iteration = is_inside_loop() and uses_random_state(node)
        """Whether constant inputs can give different outputs, which rules out constant folding."""
        self._subgraphs = subgraphs
        self._keyword_arguments = dict(node.attributes)
        if "node" in kernel.signature.parameters:
            self._keyword_arguments["node"] = node
        self._input_names = list(node.inputs)
        while self._input_names and not self._input_names[-1]:
            self._input_names.pop()
        if mismatch := _find_signature_mismatch(
            kernel, len(self._input_names), tuple(self._keyword_arguments)
        ):
            raise ModelError(
                f"{node.describe()} does not match the operator's inputs and attributes: {mismatch}.",
                "Check the node against the operator's specification at this opset.",
            )

    def call_kernel(self, values: Mapping[str, object]) -> dict[str, Any]:
        """Call the kernel on its inputs in `values`, and return the node's outputs by name.

        The values are traced tensors during tracing. Exceptions from the kernel propagate unchanged.
        """
        keywords = self._keyword_arguments
        if self._subgraphs:
            keywords = dict(keywords)
            is_traced = any(hasattr(values.get(name), "apply_primitive") for name in self.node.reads)
            for name, run_subgraph in self._subgraphs.items():
                keywords[name] = functools.partial(run_subgraph, values)
                keywords[name].graph = self.node.subgraphs[name]
                keywords[name].is_traced = is_traced
        results = self.kernel.function(
            *[values[name] if name else None for name in self._input_names], **keywords
        )
        if not isinstance(results, tuple):
            results = (results,)
        if any(self.node.outputs[len(results) :]):
            raise KernelError(
                f"it lists {len(self.node.outputs)} outputs, but the operator returns {len(results)}.",
                "Remove the outputs that the operator does not have.",
            )
        return {
            name: np.asarray(result) if isinstance(result, np.generic) else result
            for name, result in zip(self.node.outputs, results, strict=False)
            if name
        }

    def run(self, values: Mapping[str, object]) -> dict[str, Any]:
        """Return `call_kernel(values)`, and convert an exception to a QrunError that names the node."""
        try:
            return self.call_kernel(values)
        except QrunError as error:
            raise type(error)(f"{self.node.describe()}: {error.cause}", error.remedy) from None
        except MemoryError as error:
            raise KernelError(
                f"{self.node.describe()}: out of memory. {error}", "Use a smaller input, or more memory."
            ) from None
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            input_types = ", ".join(
                _describe_value(values[name]) if name else "none" for name in self._input_names
            )
            raise KernelError(
                f"{self.node.describe()}: invalid inputs ({input_types}): {error}",
                "Check their shapes and dtypes, and the node's attributes, against the specification.",
            ) from error


def run_step(
    step: Step, values: dict[str, Value], timings: list[StepTiming] | None, fallback_reason: str | None = None
) -> None:
    """Run `step` on NumPy and add its outputs to `values`. If `timings` is a list, append the timing."""
    start_ns = time.perf_counter_ns()
    values.update(step.run(values))
    if timings is not None:
        elapsed_ns = time.perf_counter_ns() - start_ns
        timings.append(StepTiming((step.node,), "numpy", start_ns, elapsed_ns, fallback_reason))


@functools.cache
def _find_signature_mismatch(kernel: Kernel, input_count: int, keywords: tuple[str, ...]) -> str:
    """Return why `kernel` cannot accept these arguments, in ONNX terms, or an empty string if it can."""
    try:
        kernel.signature.bind(*[None] * input_count, **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error).replace("keyword argument", "attribute").replace("positional arguments", "inputs")
    return ""


def _describe_value(value: object) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
