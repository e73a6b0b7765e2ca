"""Liveness analysis of a sequence of nodes in execution order."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence

from qrun.graph.ir import Node


def find_last_indices[Item: Hashable](items_by_step: Iterable[Iterable[Item]]) -> dict[Item, int]:
    """Return, for each item, the index of the last step that lists it."""
    return {item: index for index, items in enumerate(items_by_step) for item in items}


def compute_last_use(nodes: Sequence[Node], output_names: Iterable[str]) -> dict[str, int]:
    """Return, for each tensor, the index of the last node that reads or writes it.

    The tensors in `output_names` outlive every node, and get the index `len(nodes)`.
    """
    names_by_node = ((*filter(None, node.outputs), *node.reads) for node in nodes)
    return find_last_indices(itertools.chain(names_by_node, [output_names]))


def find_live_inputs(nodes: Sequence[Node]) -> list[str]:
    """Return the tensors that `nodes` read and do not produce, in order of first use."""
    produced = {name for node in nodes for name in node.outputs}
    return list(dict.fromkeys(name for node in nodes for name in node.reads if name not in produced))


def count_live_tensors(nodes: Sequence[Node], last_use: Mapping[str, int]) -> list[int]:
    """Return the number of node outputs that are live before each node, and after the last one."""
    count_changes = [0] * (len(nodes) + 2)
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            count_changes[index + 1] += 1
            count_changes[last_use[name] + 1] -= 1
    return list(itertools.accumulate(count_changes[:-1]))
