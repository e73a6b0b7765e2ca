"""Group nodes by the module path in their names, so that repeated layers form one row."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

_INDEX_PATTERN = re.compile(r"(?<=[./_])\d+(?=[./]|$)")
"""The index of a repeated module, as in layers.3 or block_3. The digit of fc1 names a distinct module."""


class TimedNode(Protocol):
    name: str
    time_ms: float
    share: float
    macs: int


@dataclass(frozen=True)
class ScopeProfile:
    """The totals of the `instances` modules whose path matches `scope`, in which * stands for an index."""

    scope: str
    instances: int
    time_ms: float
    share: float
    macs: int


def aggregate_by_scope(nodes: Iterable[TimedNode]) -> list[ScopeProfile]:
    """Return the totals of each scope, the slowest first, or an empty list if no timed scope repeats."""
    nodes_by_scope = defaultdict(list)
    for node in nodes:
        if node.time_ms or node.macs:
            nodes_by_scope[_INDEX_PATTERN.sub("*", _get_module_path(node.name))].append(node)
    scopes = [
        ScopeProfile(
            scope=scope or "/",
            instances=len({_get_module_path(node.name) for node in members}),
            time_ms=sum(node.time_ms for node in members),
            share=sum(node.share for node in members),
            macs=sum(node.macs for node in members),
        )
        for scope, members in nodes_by_scope.items()
    ]
    has_repeats = any(scope.instances > 1 for scope in scopes)
    return sorted(scopes, key=lambda scope: -scope.time_ms) if has_repeats else []


def _get_module_path(node_name: str) -> str:
    return node_name.rpartition("/" if "/" in node_name else ".")[0]
