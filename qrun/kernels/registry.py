"""The kernel registry, which maps a domain, an operator and an opset to the function that defines it.

A kernel is a function that takes inputs by position, None for an omitted one, and attributes as keywords
with the specification's names and defaults. It returns an array or a tuple of them, and never writes to its
inputs. A sequence is a list, and an empty optional is None. A subgraph arrives as a `Body`. A kernel that
declares the keyword `node` receives its `Node`, for the opset or the requested outputs.
"""

import functools
import importlib
import inspect
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from qrun.graph.ir import Graph, Node


class Body(Protocol):
    """A subgraph attribute. Calling it runs the subgraph on positional inputs and returns its outputs."""

    graph: Graph
    is_traced: bool
    """Whether the node reads a traced tensor. A call on traced tensors records the subgraph's operations."""

    def __call__(self, *inputs: Any) -> list[Any]: ...


@dataclass(frozen=True)
class Kernel:
    """The function that defines an operator for an inclusive range of opsets.

    A `traceable` kernel is written against `TensorLike`, so the native backend can compile it. `exact` is
    false for the few operators outside the determinism guarantee.
    """

    domain: str
    op_type: str
    first_opset: int
    last_opset: int | None
    function: Callable[..., Any]
    traceable: bool
    exact: bool

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


_REGISTRATION_PATTERN = re.compile(rb'kernel\(\s*"(\w+)"')
_LOOKUP_CACHE_SIZE = 4096
"""Holds every operator at several opsets, and bounds what models with unknown operators can add."""
_KERNELS: dict[tuple[str, str], list[Kernel]] = {}
_EXTERNAL_OPERATORS: set[tuple[str, str]] = set()


def kernel[Function: Callable[..., object]](
    op_type: str,
    *,
    domain: str = "",
    opsets: tuple[int, int | None] = (1, None),
    traceable: bool = False,
    exact: bool = True,
) -> Callable[[Function], Function]:
    """Return a decorator that registers a kernel for the inclusive range `opsets`; None is unbounded."""

    def register_function(function: Function) -> Function:
        entry = Kernel(
            domain=domain,
            op_type=op_type,
            first_opset=opsets[0],
            last_opset=opsets[1],
            function=function,
            traceable=traceable,
            exact=exact,
        )
        _KERNELS.setdefault((domain, op_type), []).append(entry)
        if not function.__module__.startswith(f"{__package__}."):
            _EXTERNAL_OPERATORS.add((domain, op_type))
        return function

    return register_function


@functools.cache
def _read_module_sources() -> dict[str, bytes]:
    """Return the source text of each kernel module by name. Reading all is faster than importing two."""
    sources = {}
    package_directory = os.path.dirname(__file__)
    for directory, subdirectories, file_names in os.walk(package_directory):
        subdirectories[:] = sorted(name for name in subdirectories if name.isidentifier() and name[0] != "_")
        package = __package__ + directory.removeprefix(package_directory).replace(os.sep, ".")
        for file_name in sorted(file_names):
            if file_name.endswith(".py") and file_name[0].isalpha():
                with open(os.path.join(directory, file_name), "rb", buffering=0) as file:
                    sources[f"{package}.{file_name.removesuffix('.py')}"] = file.readall()
    return sources


@functools.cache
def _index_registrations() -> dict[str, list[str]]:
    """Return, for each operator, the modules whose text has a call of `kernel` with that literal name."""
    modules_by_op_type: dict[str, list[str]] = {}
    for module, source in _read_module_sources().items():
        for op_type in _REGISTRATION_PATTERN.findall(source):
            modules_by_op_type.setdefault(op_type.decode(), []).append(module)
    return modules_by_op_type


def _list_candidate_modules(op_type: str) -> Iterator[str]:
    """Yield every kernel module, starting with those that are likely to define `op_type`."""
    yield from _index_registrations().get(op_type, ())
    literal = f'"{op_type}"'.encode(errors="replace")
    yield from (module for module, source in _read_module_sources().items() if literal in source)
    yield from _read_module_sources()


def load_all_kernels() -> dict[tuple[str, str], list[Kernel]]:
    """Import every kernel module, and return the kernels by (domain, op_type)."""
    for module in _read_module_sources():
        importlib.import_module(module)
    return _KERNELS


def find_kernel(node: Node) -> Kernel | None:
    return _find_kernel(node.domain, node.op_type, node.opset)


def uses_external_kernel(graph: Graph) -> bool:
    """Return whether `graph` or a subgraph has an operator with a kernel from outside this package."""
    return bool(_EXTERNAL_OPERATORS) and any(
        (node.domain, node.op_type) in _EXTERNAL_OPERATORS for node in graph.walk_nodes()
    )


@functools.lru_cache(_LOOKUP_CACHE_SIZE)
def _find_kernel(domain: str, op_type: str, opset: int) -> Kernel | None:
    """Return the kernel, importing modules only until one has registered it."""
    modules = _list_candidate_modules(op_type)
    while True:
        for entry in _KERNELS.get((domain, op_type), ()):
            if entry.first_opset <= opset <= (entry.last_opset or opset):
                return entry
        if (module := next(modules, None)) is None:
            return None
        importlib.import_module(module)
