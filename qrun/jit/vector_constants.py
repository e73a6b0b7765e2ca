"""Vector constants that are written directly as LLVM IR text.

llvmlite's vector constants need one Python object per lane, and its shuffle masks cannot have `poison` lanes,
which let LLVM choose cheaper instructions. The subclass here avoids both limits, but relies on undocumented
details of `ir.Constant`. It is checked at import, and llvmlite's constants replace it if the check fails.
"""

from collections.abc import Sequence

from llvmlite import ir

_INT32_TYPE = ir.IntType(32)


class _LiteralConstant(ir.Constant):
    """A constant whose LLVM IR is the text `literal`."""

    def __init__(self, llvm_type: ir.Type, literal: str) -> None:
        self.type = llvm_type
        self.constant = ()  # `shuffle_vector` checks the range of each element, so there must be none.
        self._literal = literal

    def get_reference(self) -> str:
        return self._literal


def _supports_literal_constants() -> bool:
    """Return whether the installed llvmlite accepts a `_LiteralConstant` and prints it verbatim."""
    vector_type = ir.VectorType(_INT32_TYPE, 2)
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "probe")
    builder = ir.IRBuilder(function.append_basic_block())
    try:
        constant = _LiteralConstant(vector_type, "<i32 1, i32 poison>")
        instruction = str(builder.shuffle_vector(constant, constant, constant))
    except AttributeError, TypeError, ValueError, IndexError:
        return False
    return instruction.count("<2 x i32> <i32 1, i32 poison>") == 3


_USE_LITERALS = _supports_literal_constants()


def make_splat_constant(element: ir.Constant, lanes: int) -> ir.Constant:
    """Return a vector constant with the scalar `element` in each of `lanes` lanes."""
    vector_type = ir.VectorType(element.type, lanes)
    if _USE_LITERALS:
        return _LiteralConstant(vector_type, f"splat ({element})")
    return ir.Constant(vector_type, [element] * lanes)


def make_shuffle_mask(indices: Sequence[int]) -> ir.Constant:
    """Return the mask operand of a `shufflevector`. A negative index marks a lane whose value is unused."""
    mask_type = ir.VectorType(_INT32_TYPE, len(indices))
    if _USE_LITERALS:
        elements = ", ".join("i32 poison" if index < 0 else f"i32 {index}" for index in indices)
        return _LiteralConstant(mask_type, f"<{elements}>")
    return ir.Constant(mask_type, [max(index, 0) for index in indices])
