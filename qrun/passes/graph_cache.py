"""Compute a property of an immutable graph once."""

import functools
import weakref
from collections.abc import Callable

from qrun.graph.ir import Graph


def cache_per_graph[Result](function: Callable[[Graph], Result]) -> Callable[[Graph], Result]:
    """Memoize `function` for the lifetime of its argument. The result must not refer to that graph."""
    results: weakref.WeakKeyDictionary[Graph, Result] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def get_result(graph: Graph) -> Result:
        if graph not in results:
            results[graph] = function(graph)
        return results[graph]

    return get_result
