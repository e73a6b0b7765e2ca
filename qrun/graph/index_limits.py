"""Find the range of valid values of a tensor that indexes tables, such as token IDs and positions."""

from qrun.graph.ir import Dimension, Graph, Node
from qrun.graph.op_traits import OpTrait, find_indexed_tables, find_op_types

_INDEX_FORWARDING_OPS = find_op_types(OpTrait.FORWARDS_INDICES)
_TABLE_CONVERSION_OPS = find_op_types(OpTrait.KEEPS_SHAPE) - {"Clip"}


def find_index_limit(graph: Graph, name: str, outer_scopes: tuple[Graph, ...] = ()) -> int | None:
    """Return the size of the smallest table that the tensor `name` indexes, or None if there is none."""
    sizes: list[int] = []
    pending = [name]
    visited = {name}
    while pending:
        tensor_name = pending.pop()
        for node in graph.consumers.get(tensor_name, ()):
            sizes += (
                _get_indexed_size(node, table, (graph, *outer_scopes))
                for table in find_indexed_tables(node, tensor_name)
            )
            sizes += filter(
                None,
                (
                    find_index_limit(body, tensor_name, (graph, *outer_scopes))
                    for body in node.subgraphs.values()
                ),
            )
            if node.op_type in ("Concat", "Where") or (
                node.op_type in _INDEX_FORWARDING_OPS and node.inputs[:1] == (tensor_name,)
            ):
                pending += (output for output in node.outputs if output not in visited)
                visited.update(node.outputs)
    return min(sizes, default=None)


def _get_indexed_size(lookup: Node, table: str, scopes: tuple[Graph, ...]) -> int:
    """Return the smallest size among the axes of `table` that `lookup` indexes.

    An unknown size counts as 1, because only index 0 is then certain to be valid.
    """
    shape: tuple[Dimension, ...] = ()
    for graph in scopes:
        while (node := graph.producers.get(table)) and node.op_type in _TABLE_CONVERSION_OPS:
            table = node.inputs[0]
        declared = (info.shape or () for info in graph.inputs if info.name == table)
        shape = shape or (graph.constants[table].shape if table in graph.constants else next(declared, ()))
    axis = lookup.attributes.get("axis", lookup.attributes.get("gather_axis", 0))
    indexed_sizes = shape if lookup.op_type.endswith("ND") else shape[axis:][:1]
    return max(1, min((size if isinstance(size, int) else 1 for size in indexed_sizes), default=1))
