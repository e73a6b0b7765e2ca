"""Expand wildcards in the tensor names of `--outputs`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.passes.constant_folding import find_varying_tensors


def has_wildcard(text: str) -> bool:
    return "*" in text or "?" in text


def expand_output_patterns(graph: Graph, patterns: Iterable[str]) -> list[str]:
    """Replace each pattern that is no tensor's name by the node outputs that match it, in execution order.

    Tensors that depend on no input, such as dequantized weights, match only if no other tensor does.
    """
    varying_names = find_varying_tensors(graph) | {info.name for info in graph.outputs}
    names = []
    for pattern in patterns:
        if pattern in graph.names or not has_wildcard(pattern):
            names.append(pattern)
            continue
        # Brackets are common in tensor names, so they are not wildcards.
        matches = [name for name in graph.producers if fnmatchcase(name, pattern.replace("[", "[[]"))]
        if not matches:
            raise InputError(f"no node output matches {pattern!r}.", "List them all with --outputs '*'.")
        names += [name for name in matches if name in varying_names] or matches
    return list(dict.fromkeys(names))
