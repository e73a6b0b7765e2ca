"""Compile a launch (one call of a generated loop nest) to machine code.

Its argument record, a nested named tuple, is flattened into a list of 8-byte run-time arguments. A
`Subroutine` in it becomes two: the function's address, and the offset of its own list, which follows the
caller's.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qrun.compiler.codegen.isa_overrides import PRIMITIVE_OVERRIDES
from qrun.compiler.codegen.launch import Launch, Subroutine
from qrun.compiler.ir.layout import Address
from qrun.compiler.ir.symbolic_shapes import IntLike, SymInt
from qrun.jit import llvm_backend
from qrun.jit.call_table import MAX_ARGUMENTS
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.isa import Isa
from qrun.jit.llvm_backend import NativeFunction
from qrun.jit.vector import Vector

type RuntimeArgument = IntLike | Address | NativeFunction

_ARGUMENT_BYTES = 8
_DISPATCHER_ARGUMENT_COUNT = 2
"""Each argument list starts with the item count and the cycle estimate, which only the dispatcher reads."""
_RUNTIME_ARGUMENT_TYPES = frozenset((int, SymInt, Address))
_describe_dtype: Callable[[np.dtype], str] = functools.cache(repr)
"""NumPy formats a dtype in Python code, which would dominate the time to build a cache key."""


class _FunctionKey(NamedTuple):
    """Stands for a function's address in an argument list, until the function is compiled."""

    key: str


def emit_launch(isa: Isa, launch: Launch | Subroutine) -> str:
    """Return the LLVM text of the function for `launch`, without its subroutines.

    That of a launch is `(argument_list, begin, end, thread_index)`, and computes the work items in
    [begin, end). That of a subroutine has its own parameters in place of `begin` and `end`.
    """
    is_launch = isinstance(launch, Launch)
    parameter_count = 4 if is_launch else len(inspect.signature(launch.emit).parameters)
    fn = FunctionBuilder(isa, parameter_count, PRIMITIVE_OVERRIDES)
    indices = itertools.count(_DISPATCHER_ARGUMENT_COUNT if is_launch else 0)
    launch.emit(fn, _load_arguments(fn, launch.arguments, indices), *fn.parameters[1:-1])
    return fn.finish_module()


def _load_arguments(fn: FunctionBuilder, record: Any, indices: Iterator[int]) -> object:
    """Return the nested tuples `record` with a load in place of each size and address, depth first."""
    argument_list = fn.parameters[0]

    def load_argument() -> Vector:
        return fn.load(argument_list, offset=_ARGUMENT_BYTES * next(indices))

    if type(record) in _RUNTIME_ARGUMENT_TYPES:
        return load_argument()
    if isinstance(record, Subroutine):
        address = load_argument()
        callee_arguments = argument_list + load_argument()
        return lambda *parameters: fn.call_address(address, callee_arguments, *parameters, fn.thread_index)
    if not isinstance(record, tuple):
        return record
    fields = [_load_arguments(fn, field, indices) for field in record]
    return record._make(fields) if hasattr(record, "_make") else tuple(fields)


def list_functions(launch: Launch) -> list[Launch | Subroutine]:
    """Return `launch`, followed by the distinct subroutines that it calls at any depth."""
    sources: dict[str, Launch | Subroutine] = {}
    key = _flatten_function(launch, [], sources)
    return [sources.pop(key), *sources.values()]


def compile_launches(
    isa: Isa, launches: Sequence[Launch]
) -> tuple[list[NativeFunction], list[list[RuntimeArgument]]]:
    """Return the machine code and the argument list of each of `launches`.

    Sizes, strides and addresses are run-time arguments, so launches that differ only in those share code.
    """
    sources: dict[str, Launch | Subroutine] = {}
    keys = []
    argument_lists = []
    for launch in launches:
        arguments: list[Any] = [launch.item_count, launch.cycles]
        keys.append(_flatten_function(launch, arguments, sources))
        if len(arguments) > MAX_ARGUMENTS:  # The limits on tensor rank and fusion group size rule this out.
            raise RuntimeError(f"a launch has {len(arguments)} arguments, but the limit is {MAX_ARGUMENTS}")
        argument_lists.append(arguments)
    emitters = {key: functools.partial(emit_launch, isa, source) for key, source in sources.items()}
    functions = llvm_backend.load_functions(isa, emitters)
    return [functions[key] for key in keys], [
        [functions[x.key] if type(x) is _FunctionKey else x for x in arguments]
        for arguments in argument_lists
    ]


def _flatten_function(
    source: Launch | Subroutine, arguments: list[Any], sources: dict[str, Launch | Subroutine]
) -> str:
    """Return the cache key of `source`, and append its run-time arguments to `arguments`.

    `source` and its subroutines are added to `sources` under their keys.
    """
    key_parts = [type(source).__name__, source.emit.__name__]
    subroutines: dict[int, Subroutine] = {}
    _flatten_record(source.arguments, arguments, key_parts, subroutines)
    for index, subroutine in subroutines.items():
        callee_arguments: list[Any] = []
        arguments[index] = _FunctionKey(_flatten_function(subroutine, callee_arguments, sources))
        arguments[index + 1] = _ARGUMENT_BYTES * len(arguments)
        arguments += callee_arguments
    key = " ".join(key_parts)
    sources.setdefault(key, source)
    return key


def _flatten_record(
    record: tuple[Any, ...], arguments: list[Any], key_parts: list[str], subroutines: dict[int, Subroutine]
) -> None:
    """Append the sizes and addresses of `record` to `arguments`, depth first, and all else to `key_parts`.

    Each subroutine reserves two arguments, and is added to `subroutines` under the index of the first.
    """
    key_parts.append(f"{type(record).__name__}(")
    for field in record:
        if type(field) in _RUNTIME_ARGUMENT_TYPES:
            arguments.append(field)
            key_parts.append("?")
        elif not isinstance(field, tuple):
            key_parts.append(_describe_dtype(field) if isinstance(field, np.dtype) else repr(field))
        elif isinstance(field, Subroutine):
            subroutines[len(arguments)] = field
            arguments += (None, None)
            key_parts.append("call")
        else:
            _flatten_record(field, arguments, key_parts, subroutines)
    key_parts.append(")")
