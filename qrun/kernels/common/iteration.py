"""The iteration indices of enclosing Loop, Scan and SequenceMap nodes, which seed the random streams."""

from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

from qrun.graph.ir import Node

_RANDOM_OPERATORS = frozenset(
    ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
)
_ITERATION_INDICES: ContextVar[tuple[int, ...]] = ContextVar("iteration_indices", default=())
"""One index for each enclosing loop, outermost first."""


def run_iteration[*Inputs, Result](
    index: int, body: Callable[[*Inputs], Result], /, *inputs: *Inputs
) -> Result:
    """Call `body(*inputs)` as iteration `index` of a loop."""
    token = _ITERATION_INDICES.set((*_ITERATION_INDICES.get(), index))
    try:
        return body(*inputs)
    finally:
        _ITERATION_INDICES.reset(token)


def is_inside_loop() -> bool:
    return bool(_ITERATION_INDICES.get())


def create_random_state(seed: int) -> np.random.RandomState:
    """Return the stream of `seed` for the current iteration.

    Where every enclosing loop is in iteration 0, it is the stream that the node has outside a loop.
    """
    indices = _ITERATION_INDICES.get()
    seed %= 2**32
    return np.random.RandomState([seed, *indices] if any(indices) else seed)


def uses_random_state(node: Node) -> bool:
    """Return whether `node`, or a node in its subgraphs at any depth, can draw random numbers."""
    has_training_mode = node.op_type == "Dropout" and any(node.inputs[2:])
    if has_training_mode or node.op_type in _RANDOM_OPERATORS:
        return True
    return any(uses_random_state(inner) for graph in node.subgraphs.values() for inner in graph.nodes)
