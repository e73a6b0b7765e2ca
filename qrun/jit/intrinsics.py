"""Operations that map to different instructions on each instruction set, with bit-identical results."""

import numpy as np
from llvmlite import ir

from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.vector import Vector, VectorOperand, concatenate_vectors

_CURRENT_ROUNDING_MODE = 4
"""`_MM_FROUND_CUR_DIRECTION`, the rounding operand of an AVX-512 intrinsic that selects the thread's mode."""


def fused_multiply_add(*operands: VectorOperand) -> Vector:
    """Emit `a * b + c` in float32 with a single rounding. At least one operand must be a `Vector`."""
    fn = next(operand.fn for operand in operands if isinstance(operand, Vector))
    a, b, c = fn.unify_operands(operands, [np.float32] * 3)
    return fn.call_function(f"llvm.fma.{a.intrinsic_suffix}", np.float32, a.lanes, a, b, c)


def _get_x86_intrinsic(fn: FunctionBuilder, operation: str) -> str:
    """Return the name of the full-register intrinsic for an `operation` that AVX2 and AVX-512 both have."""
    return f"llvm.x86.avx512.{operation}.512" if fn.isa.lanes == 16 else f"llvm.x86.avx2.{operation}"


def dot_int16(accumulator: Vector, a: Vector, b: Vector) -> Vector:
    """Add two adjacent products of int16 `a` and `b` to each lane of the int32 register `accumulator`."""
    fn = accumulator.fn
    lanes = accumulator.lanes
    if fn.isa.has_vnni:
        return fn.call_function(f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", np.int32, lanes, accumulator, a, b)
    if fn.isa.has_feature("avx2"):
        return accumulator + fn.call_function(_get_x86_intrinsic(fn, "pmadd.wd"), np.int32, lanes, a, b)
    products = a.astype(np.int32) * b.astype(np.int32)
    return accumulator + (
        products.shuffle_lanes(range(0, a.lanes, 2)) + products.shuffle_lanes(range(1, a.lanes, 2))
    )


def dot_int8(accumulator: Vector, a: Vector, b: Vector, *, a_is_uint4: bool = False) -> Vector:
    """Add four adjacent products of 8-bit `a` and int8 `b` to each lane of the int32 register `accumulator`.

    If `a_is_uint4` is true, every value of `a` must be in [0, 15], which makes its signedness irrelevant.
    """
    fn = accumulator.fn
    lanes = accumulator.lanes
    if fn.isa.has_vnni and a.dtype == np.uint8:
        return fn.call_function(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", np.int32, lanes, accumulator, a, b)
    if fn.isa.has_feature("dotprod") and (a_is_uint4 or a.dtype == np.int8):
        return fn.call_function("llvm.aarch64.neon.sdot.v4i32.v16i8", np.int32, lanes, accumulator, a, b)
    for shift in (0, 8):  # Widen the odd bytes to 16 bits, then the even bytes.
        widened = (x.view(np.int16 if x.dtype == np.int8 else np.uint16) << shift >> 8 for x in (a, b))
        accumulator = dot_int16(accumulator, *(operand.view(np.int16) for operand in widened))
    return accumulator


def dot_pairs_saturating(a: Vector, b: Vector) -> Vector:
    """Return the sums of two adjacent products of uint8 `a` and int8 `b`, saturated to int16. x86 only."""
    return a.fn.call_function(_get_x86_intrinsic(a.fn, "pmadd.ub.sw"), np.int16, a.lanes // 2, a, b)


def sum_int16_pairs(x: Vector) -> Vector:
    """Return the int32 sum of each two adjacent lanes of the int16 register `x`."""
    fn = x.fn
    return dot_int16(fn.make_constant(0, np.int32, x.lanes // 2), x, fn.make_constant(1, np.int16, x.lanes))


def interleave_halves(a: Vector, b: Vector) -> list[Vector]:
    """Return the lanes of `a` and `b` interleaved: from the low half of each 128-bit block, then the high.

    Each result is one instruction, because no lane leaves its block.
    """
    block_lanes = 16 // a.dtype.itemsize
    half_lanes = block_lanes // 2
    return [
        a.shuffle_lanes(
            [
                block + start + lane + source
                for block in range(0, a.lanes, block_lanes)
                for lane in range(half_lanes)
                for source in (0, a.lanes)
            ],
            b,
        )
        for start in (0, half_lanes)
    ]


def shuffle_bytes(values: Vector, indices: Vector) -> Vector:
    """Return the elements at `indices` of 16 uint8 `values`. x86 only."""
    return values.fn.call_function("llvm.x86.ssse3.pshuf.b.128", np.uint8, 16, values, indices)


def pack_mask_bits(mask: Vector) -> Vector:
    """Return an int64 whose bit `i` is lane `i` of the boolean vector `mask`."""
    builder = mask.fn.builder
    bits = builder.bitcast(mask.value, ir.IntType(mask.lanes))
    return Vector(mask.fn, builder.zext(bits, ir.IntType(64)), np.int64)


def pin_to_register(x: Vector, index: int | None = None) -> Vector:
    """Return the register `x`, and on AVX2 keep LLVM from moving its computation past other pinned ones.

    LLVM reorders an unrolled tile to shorten dependency chains, which spills accumulators if the tile
    already fills the register file. It can also fail to allocate such a tile, which fixed register `index`
    values prevent.
    """
    if not x.fn.isa.uses_maddubs:
        return x
    function_type = ir.FunctionType(x.value.type, [x.value.type])
    constraint = "=x,0" if index is None else f"={{ymm{index}}},0"
    return Vector(x.fn, x.fn.builder.asm(function_type, "", constraint, [x.value], side_effect=True), x.dtype)


def round_to_uint8(x: Vector, zero_point: Vector | None, *, small: bool) -> Vector:
    """Return `rint(x) + zero_point` for float32 `x`, saturated to uint8. NaN becomes 0. x86 only.

    If `small` is true, `x` must be within ±2**30, and no upper clamp is emitted.
    """
    fn = x.fn
    lanes = fn.isa.lanes
    # NaN and every out-of-range value convert to the minimum int32, so large values must be clamped first.
    rounded = [_round_to_int32(register) for register in (x if small else x.min(512.0)).split_lanes(lanes)]
    if zero_point is not None and zero_point.lanes:
        zero_points = zero_point.astype(np.int32).split_lanes(lanes)
        rounded = [register + addend for register, addend in zip(rounded, zero_points, strict=True)]
    pack_to_int16 = _get_x86_intrinsic(fn, "packssdw")
    pack_to_uint8 = _get_x86_intrinsic(fn, "packuswb")
    uint8_registers = []
    for start in range(0, len(rounded), 4):
        group = rounded[start : start + 4]
        int16_registers = [
            fn.call_function(pack_to_int16, np.int16, 2 * lanes, group[index], group[: index + 2][-1])
            for index in range(0, len(group), 2)
        ]
        if zero_point is not None and not zero_point.lanes:
            addend = zero_point.astype(np.int16).splat(2 * lanes)
            int16_registers = [
                fn.call_function(
                    f"llvm.sadd.sat.{addend.intrinsic_suffix}", np.int16, 2 * lanes, register, addend
                )
                for register in int16_registers
            ]
        packed = fn.call_function(pack_to_uint8, np.uint8, 4 * lanes, int16_registers[0], int16_registers[-1])
        # The pack instructions work within each 128-bit block, which interleaves groups of four values.
        order = [4 * block + source for source in range(4) for block in range(lanes // 4)]
        uint8_registers.append(packed.view(np.int32).shuffle_lanes(order).view(np.uint8))
    return concatenate_vectors(uint8_registers).resize_lanes(x.lanes)


def _make_unmasked_operands(fn: FunctionBuilder, dtype: type[np.generic]) -> tuple[Vector, Vector, Vector]:
    """Return the pass-through, mask and rounding operands that enable all lanes of an AVX-512 intrinsic."""
    return (
        fn.make_constant(0, dtype, 16),
        fn.make_constant(-1, np.int16),
        fn.make_constant(_CURRENT_ROUNDING_MODE, np.int32),
    )


def _round_to_int32(x: Vector) -> Vector:
    """Convert one float32 register to int32 on x86, rounding to nearest even."""
    fn = x.fn
    if fn.isa.lanes == 8:
        return fn.call_function("llvm.x86.avx.cvt.ps2dq.256", np.int32, 8, x)
    unmasked = _make_unmasked_operands(fn, np.int32)
    return fn.call_function("llvm.x86.avx512.mask.cvtps2dq.512", np.int32, 16, x, *unmasked)


def scale_by_exponent(x: Vector, exponent: Vector) -> Vector:
    """Return `x * 2**exponent` for float32 vectors with the same lane count. AVX-512 only."""
    fn = x.fn
    unmasked = _make_unmasked_operands(fn, np.float32)
    registers = [
        fn.call_function("llvm.x86.avx512.mask.scalef.ps.512", np.float32, 16, *operands, *unmasked)
        for operands in zip(x.split_lanes(16), exponent.split_lanes(16), strict=True)
    ]
    return concatenate_vectors(registers).resize_lanes(x.lanes)


def emit_spin_loop_hint(fn: FunctionBuilder) -> None:
    """Emit `pause` on x86 or `yield` on ARM, which tell the CPU that the thread is in a spin wait."""
    if fn.isa.family == "x86":
        fn.call_void_function("llvm.x86.sse2.pause")
    elif fn.isa.family == "arm":
        fn.call_void_function("llvm.aarch64.hint", fn.make_constant(1, np.int32))
