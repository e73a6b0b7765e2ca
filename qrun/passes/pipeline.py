"""The sequence of passes that prepares a graph for one arithmetic."""

from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.numerics.target_arithmetic import TARGETS
from qrun.passes.lower_qdq import lower_qdq

ARITHMETICS = ("exact", "literal", *TARGETS)


def prepare_graph(graph: Graph, arithmetic: str) -> Graph:
    """Return the graph that runs under `arithmetic`. Every tensor of `graph` can still be requested."""
    if arithmetic not in ARITHMETICS:
        raise InputError(
            f"there is no arithmetic {arithmetic!r}.", f"Choose one of {', '.join(ARITHMETICS)}."
        )
    if arithmetic == "literal":
        return graph
    if arithmetic == "exact":
        return lower_qdq(graph)
    from qrun.passes.target_arithmetic import apply_target_arithmetic  # It imports the targets' kernels.

    return apply_target_arithmetic(lower_qdq(graph, TARGETS[arithmetic]), graph, arithmetic)
