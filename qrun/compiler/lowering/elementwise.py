"""Lower calls of elementwise functions, with simplifications that change no bit of the result."""

import functools
from collections.abc import Hashable, Sequence

import numpy as np

from qrun.compiler.codegen.isa_overrides import round_and_saturate_specialized
from qrun.compiler.ir.ops import ArrayFunction, Elementwise, UntraceableError
from qrun.compiler.ir.traced_tensor import LookupTable, Trace, TracedTensor, convert_dtype, reinterpret_bits
from qrun.compiler.lowering.conversion_placement import hoist_quantization, sink_dequantization
from qrun.jit import lookup_table
from qrun.jit.vector import SUPPORTED_UFUNCS, Vector
from qrun.memory.pointers import make_pointer
from qrun.numerics.quantization import round_and_saturate, toggle_signedness
from qrun.numerics.shape_ops import broadcast_shapes
from qrun.numerics.tensor_like import Array, Operand

_FLOAT16 = np.dtype(np.float16)
_TABLE_ENTRY_COUNT = 256
_LOOKUP_COST = 2
"""The cost of a table lookup, in elementwise operations. A lookup replaces any longer expression."""
_MAX_TABLE_OPERATIONS = 64
"""Bounds the time and the recursion depth of computing a table."""


def look_up_bytes(indices: Vector, table_address: Vector, *, dtype: np.dtype) -> Vector:
    """Emit a lookup of the 8-bit `indices` in the 256-byte table at `table_address`."""
    return lookup_table.look_up_bytes(indices.view(np.uint8), table_address).view(dtype)


def lower_elementwise(
    trace: Trace, function: ArrayFunction, *arguments: Operand, **options: Hashable
) -> TracedTensor:
    """Return the traced result of `function(*arguments, **options)`."""
    if not (
        function in SUPPORTED_UFUNCS
        or hasattr(function, "is_elementwise_primitive")
        or function in (np.where, convert_dtype, reinterpret_bits, toggle_signedness)
    ):
        raise UntraceableError(function.__name__)
    # NumPy's float64 is a subclass of float, but has a dtype and so is an operand.
    literals = tuple(
        x if isinstance(x, int | float) and type(x) in (bool, int, float) else None for x in arguments
    )
    operands = [
        sink_dequantization(trace.as_tensor(x))
        for x, literal in zip(arguments, literals, strict=True)
        if literal is None
    ]
    if function is toggle_signedness and operands[0].is_signedness_toggle:
        return operands[0].operands[0]
    if function is np.add and (folded := _fold_integer_constants(operands)) is not None:
        return folded
    if function is round_and_saturate and len(operands) == 2:
        zero_point = operands[1].constant
        if zero_point is not None and zero_point.ndim == 0:
            hoisted = hoist_quantization(
                operands[0], lambda ratio: lower_elementwise(trace, function, ratio, operands[1], **options)
            )
            if hoisted is not None:
                return hoisted
        function = round_and_saturate_specialized
        options = {
            **options,
            "is_bounded": _is_bounded(operands[0]),
            "has_zero_point": zero_point is None or bool(zero_point.any()),
        }
    operand_dtypes = tuple(x.dtype for x in operands)
    dtype = _infer_result_dtype(function, literals, repr(literals), operand_dtypes, tuple(options.items()))
    dtypes = {dtype, *operand_dtypes}
    if _FLOAT16 in dtypes and not (
        function is convert_dtype and dtypes == {_FLOAT16, np.dtype(np.float32)} and trace.isa.features
    ):
        raise UntraceableError("arithmetic in float16")
    operation = Elementwise(function, literals, options)
    result = TracedTensor(trace, operation, operands, broadcast_shapes(*(x.shape for x in operands)), dtype)
    result = trace.deduplicate_tensor(result, function, repr(literals), *options.items())
    table = result.lookup_table = _derive_lookup_table(operation, operands)
    if (
        table is not None
        and table.operation_count > _LOOKUP_COST
        and dtype.kind in "iu"
        and dtype.itemsize == 1
    ):
        return result if function is toggle_signedness else _replace_with_lookup(result, table)
    return result


@functools.lru_cache(4096)
def _infer_result_dtype(
    function: ArrayFunction,
    literals: tuple[float | None, ...],
    literals_repr: str,
    operand_dtypes: tuple[np.dtype, ...],
    options: tuple[tuple[str, Hashable], ...],
) -> np.dtype:
    """Return the dtype that NumPy gives the result. `literals_repr` tells 1 from 1.0 in the cache key."""
    if function in (np.add, np.multiply) and all(dtype == np.bool_ for dtype in operand_dtypes):
        raise UntraceableError("arithmetic on booleans")
    for literal in literals:
        for dtype in operand_dtypes:
            # NumPy can compare with a number outside the dtype's range, but machine code cannot.
            if type(literal) is int and dtype.kind in "iu":
                limits = np.iinfo(dtype)
                if not limits.min <= literal <= limits.max:
                    raise UntraceableError(f"the constant {literal}, which is outside {dtype}")
    operation = Elementwise(function, literals, dict(options))
    return np.asarray(operation.apply_to([np.ones(1, dtype) for dtype in operand_dtypes])).dtype


def _fold_integer_constants(addends: Sequence[TracedTensor]) -> TracedTensor | None:
    """Return `(x + a) + b` as `x + (a + b)` for int32 constants, or None if `addends` have another form.

    This merges a bias with the zero point correction.
    """
    if len(addends) != 2 or (outer_constant := addends[1].constant) is None:
        return None
    inner_addends = addends[0].operands
    if addends[0].elementwise_function is not np.add or len(inner_addends) != 2:
        return None
    inner_constant = inner_addends[1].constant
    if inner_constant is None or any(x.dtype != np.int32 for x in (*inner_addends, addends[1])):
        return None
    return inner_addends[0] + (inner_constant + outer_constant)


def _is_bounded(x: TracedTensor) -> bool:
    """Return whether `x` is an int32 accumulator times a constant that keeps it within ±2**30."""
    if x.elementwise_function is not np.multiply or len(x.operands) != 2:
        return False
    converted = x.operands[0]
    multiplier = x.operands[1].constant
    is_int32 = converted.elementwise_function is convert_dtype and converted.operands[0].dtype == np.int32
    return is_int32 and multiplier is not None and bool(np.all(np.abs(multiplier) <= 0.5))


def _derive_lookup_table(operation: Elementwise, operands: Sequence[TracedTensor]) -> LookupTable | None:
    """Return the result's table if `operands` depend only on one 8-bit tensor and on scalar constants."""
    inputs: list[LookupTable | Array] = []
    for x in operands:
        if x.constant is not None and x.ndim == 0:
            inputs.append(x.constant)
        elif x.lookup_table is not None:
            inputs.append(x.lookup_table)
        elif x.dtype.itemsize == 1 and x.dtype != np.bool_:
            bit_patterns = np.arange(_TABLE_ENTRY_COUNT, dtype=np.uint8)
            inputs.append(LookupTable(x, functools.partial(bit_patterns.view, x.dtype), 0))
        else:
            return None
    tables = [x for x in inputs if isinstance(x, LookupTable)]
    operation_count = sum(x.operation_count for x in tables) + (operation.function is not toggle_signedness)
    if (
        not tables
        or operation_count > _MAX_TABLE_OPERATIONS
        or any(x.source is not tables[0].source for x in tables)
    ):
        return None

    def compute_values() -> Array:
        return operation.apply_to([x.compute_values() if isinstance(x, LookupTable) else x for x in inputs])

    return LookupTable(tables[0].source, compute_values, operation_count)


def _replace_with_lookup(x: TracedTensor, table: LookupTable) -> TracedTensor:
    """Return the 8-bit tensor `x` as one lookup in `table`, or the table's source if it is the identity."""
    values = table.compute_values()
    if table.source.dtype == x.dtype and np.array_equal(values.view(np.uint8), np.arange(_TABLE_ENTRY_COUNT)):
        return table.source
    address = make_pointer(np.array(lookup_table.pack_table(x.trace.isa, values.view(np.uint8))))
    lookup = Elementwise(look_up_bytes, (None, None), {"dtype": x.dtype})
    result = TracedTensor(x.trace, lookup, (table.source, x.trace.as_tensor(address)), x.shape, x.dtype)
    result.lookup_table = LookupTable(table.source, lambda: values, _LOOKUP_COST)
    return result
