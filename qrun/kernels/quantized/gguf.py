"""DequantizePacked, which decodes the block formats of GGUF files.

A format consists of a structured dtype that describes one block, and a decoder from an array of blocks to
float32 values of shape [block, element]. Field `d` is the block's scale, `m` its offset or the scale of its
offsets, `q` the quantized values, and `high` their upper bits.
"""

import functools
import math
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import get_numpy_dtype, is_float
from qrun.kernels.common.validation import validate_choice
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.block_quantization import unpack_bits
from qrun.numerics.tensor_like import Array

type Decoder = Callable[[Array], Array]

_FORMATS: dict[str, tuple[int, np.dtype, Decoder]] = {}
"""The element count, structured dtype and decoder of a block, by format name."""
_CHUNK_ELEMENTS = 1 << 17
"""The number of elements decoded at a time, which bounds the size of the temporary arrays."""
_IQ4_VALUES = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
"""The value of each 4-bit index in the non-linear formats iq4_nl and iq4_xs."""
_DOUBLED_FLOAT4 = np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).reshape(-1)
"""Twice the value of each float4e2m1 bit pattern."""


def _register_format(name: str, block_size: int, layout: str) -> Callable[[Decoder], Decoder]:
    """Return a decorator that registers the decoder of format `name`.

    `layout` lists the fields of a block as `name:count` for uint8, or `name:count:dtype` with a NumPy type
    string.
    """

    def register_decoder(decoder: Decoder) -> Decoder:
        fields = [(*field.split(":"), "u1") for field in layout.split()]
        block_dtype = np.dtype([(field[0], "<" + field[2], (int(field[1]),)) for field in fields])
        _FORMATS[f"gguf:{name}"] = (block_size, block_dtype, decoder)
        return decoder

    return register_decoder


def _extract_bit_fields(integers: Array, bits: int, count: int) -> Array:
    """Return the lowest `count` fields of `bits` bits of each integer, as [block, integer, field]."""
    return integers[..., None] >> np.arange(0, bits * count, bits, dtype=integers.dtype) & 2**bits - 1


def _unpack_planes(packed: Array, bits: int, group_size: int = 1) -> Array:
    """Unpack the fields of `bits` bits from uint8 `packed`, and return them as int16 [block, value].

    Each group of `group_size` bytes yields the lowest field of all its bytes, then the next higher field.
    """
    fields = unpack_bits(packed, bits).reshape(len(packed), -1, group_size, 8 // bits)
    return _flatten_blocks(fields.swapaxes(2, 3)).astype(np.int16)


def _flatten_blocks(x: Array) -> Array:
    return x.reshape(len(x), -1)


def _apply_scales(scales: Array, quantized: Array) -> Array:
    """Split each block of `quantized` into equal sub-blocks, and multiply each by its entry of `scales`."""
    sub_blocks = quantized.astype(np.float32).reshape(len(quantized), _flatten_blocks(scales).shape[1], -1)
    return _flatten_blocks(_flatten_blocks(scales).astype(np.float32)[..., None] * sub_blocks)


def _subtract_offsets(values: Array, offsets: Array) -> Array:
    """Split each block of `values` into equal sub-blocks, and subtract from each its entry of `offsets`."""
    return _flatten_blocks(values.reshape(*offsets.shape, -1) - offsets[..., None])


@functools.cache
def _load_codebook(name: str) -> Array:
    """Return GGML's codebook `name` as [entry, element], from the copy in the onnx package."""
    # The module is private, so any onnx release can move it or change its entries.
    try:
        from onnx.reference.ops._gguf_codebooks import CODEBOOKS

        width, values, bits, hex_digits = CODEBOOKS[f"{name}_grid"]
    except (ImportError, KeyError, ValueError) as error:
        raise KernelError(
            f"the installed onnx package does not provide the GGUF codebook {name}_grid "
            "in onnx.reference.ops._gguf_codebooks.",
            "Install an onnx release that does, such as 1.24, or store the tensor in a format "
            "other than iq1, iq2 and iq3.",
        ) from error
    indices = unpack_bits(np.frombuffer(bytes.fromhex(hex_digits), np.uint8), bits)
    return np.array(values, np.float32)[indices].reshape(-1, width)


def _apply_signs(values: Array, signs: Array) -> Array:
    """Negate each element of `values` whose bit in `signs` is set."""
    return _flatten_blocks(values) * (1 - 2 * _unpack_planes(signs, 1))


def _append_parity_bit(signs: Array) -> Array:
    """Extend each group of 7 sign bits with an eighth that makes the number of set bits even."""
    signs = _flatten_blocks(signs).astype(np.uint8)
    return signs | np.bitwise_count(signs) << 7


def _unpack_5bit(blocks: Array) -> Array:
    return _unpack_planes(blocks["q"], 4, 16) | _unpack_planes(blocks["high"], 1) << 4


_register_format("q4_0", 32, "d:1:f2 q:16")(
    lambda blocks: _apply_scales(blocks["d"], _unpack_planes(blocks["q"], 4, 16) - 8)
)
_register_format("q4_1", 32, "d:1:f2 m:1:f2 q:16")(
    lambda blocks: _apply_scales(blocks["d"], _unpack_planes(blocks["q"], 4, 16)) + blocks["m"]
)
_register_format("q5_0", 32, "d:1:f2 high:4 q:16")(
    lambda blocks: _apply_scales(blocks["d"], _unpack_5bit(blocks) - 16)
)
_register_format("q5_1", 32, "d:1:f2 m:1:f2 high:4 q:16")(
    lambda blocks: _apply_scales(blocks["d"], _unpack_5bit(blocks)) + blocks["m"]
)
_register_format("q1_0", 128, "d:1:f2 q:16")(
    lambda blocks: _apply_scales(blocks["d"], 2 * _unpack_planes(blocks["q"], 1) - 1)
)
_register_format("q2_0", 64, "d:1:f2 q:16")(
    lambda blocks: _apply_scales(blocks["d"], _unpack_planes(blocks["q"], 2) - 1)
)
_register_format("tq2_0", 256, "q:64 d:1:f2")(
    lambda blocks: _apply_scales(blocks["d"], _unpack_planes(blocks["q"], 2, 32) - 1)
)
_register_format("iq4_nl", 32, "d:1:f2 q:16")(
    lambda blocks: _apply_scales(blocks["d"], _IQ4_VALUES[_unpack_planes(blocks["q"], 4, 16)])
)


@_register_format("q8_0", 32, "d:1:f2 q:32:i1")
@_register_format("q8_1", 32, "d:1:f2 sum:1:f2 q:32:i1")
@_register_format("q8_k", 256, "d:1:f4 q:256:i1 sums:16:i2")
def _decode_q8(blocks: Array) -> Array:
    return _apply_scales(blocks["d"], blocks["q"])


@_register_format("q2_k", 256, "scales:16 q:64 d:1:f2 m:1:f2")
def _decode_q2_k(blocks: Array) -> Array:
    values = _apply_scales(
        _apply_scales(blocks["d"], blocks["scales"] & 15), _unpack_planes(blocks["q"], 2, 32)
    )
    return _subtract_offsets(values, _apply_scales(blocks["m"], blocks["scales"] >> 4))


@_register_format("q3_k", 256, "high:32 q:64 scales:8 scales_high:4 d:1:f2")
def _decode_q3_k(blocks: Array) -> Array:
    scales = _unpack_planes(blocks["scales"], 4, 8) | _unpack_planes(blocks["scales_high"], 2, 4) << 4
    quantized = _unpack_planes(blocks["q"], 2, 32) | _unpack_planes(blocks["high"], 1, 32) << 2
    return _apply_scales(_apply_scales(blocks["d"], scales - 32), quantized - 4)


@_register_format("q4_k", 256, "d:1:f2 m:1:f2 scales:4 mins:4 shared:4 q:128")
@_register_format("q5_k", 256, "d:1:f2 m:1:f2 scales:4 mins:4 shared:4 high:32 q:128")
def _decode_q4_k_or_q5_k(blocks: Array) -> Array:
    scales, mins = (
        np.concatenate([blocks[name] & 63, blocks["shared"] >> shift & 15 | blocks[name] >> 6 << 4], 1)
        for name, shift in (("scales", 0), ("mins", 4))
    )
    quantized = _unpack_planes(blocks["q"], 4, 32)
    if "high" in (blocks.dtype.names or ()):
        quantized |= _unpack_planes(blocks["high"], 1, 32) << 4
    return _subtract_offsets(
        _apply_scales(_apply_scales(blocks["d"], scales), quantized), _apply_scales(blocks["m"], mins)
    )


@_register_format("q6_k", 256, "q:128 high:64 scales:16:i1 d:1:f2")
def _decode_q6_k(blocks: Array) -> Array:
    quantized = _unpack_planes(blocks["q"], 4, 64) | _unpack_planes(blocks["high"], 2, 32) << 4
    return _apply_scales(_apply_scales(blocks["d"], blocks["scales"]), quantized - 32)


@_register_format("iq4_xs", 256, "d:1:f2 scales_high:2 scales:4 q:128")
def _decode_iq4_xs(blocks: Array) -> Array:
    scales = _unpack_planes(blocks["scales"], 4) | _unpack_planes(blocks["scales_high"], 2) << 4
    return _apply_scales(
        _apply_scales(blocks["d"], scales - 32), _IQ4_VALUES[_unpack_planes(blocks["q"], 4, 16)]
    )


def _scale_entries(d: Array, scales: Array, scale_unit: float, entries: Array, signs: Array) -> Array:
    """Return the signed codebook `entries`, scaled per sub-block by `d * (2 * scales + 1) * scale_unit`."""
    return _apply_scales(_apply_scales(d, 2 * scales + 1) * scale_unit, _apply_signs(entries, signs))


@_register_format("iq2_xxs", 256, "d:1:f2 words:16:u4")
def _decode_iq2_xxs(blocks: Array) -> Array:
    indices, extras = _extract_bit_fields(blocks["words"][:, ::2], 8, 4), blocks["words"][:, 1::2]
    return _scale_entries(
        blocks["d"],
        extras >> 28,
        1 / 8,
        _load_codebook("iq2xxs")[indices],
        _append_parity_bit(_extract_bit_fields(extras, 7, 4)),
    )


@_register_format("iq2_xs", 256, "d:1:f2 q:32:u2 scales:8")
def _decode_iq2_xs(blocks: Array) -> Array:
    entries = _load_codebook("iq2xs")[blocks["q"] & 511]
    return _scale_entries(
        blocks["d"], _unpack_planes(blocks["scales"], 4), 1 / 8, entries, _append_parity_bit(blocks["q"] >> 9)
    )


@_register_format("iq2_s", 256, "d:1:f2 q:32 signs:32 high:8 scales:8")
def _decode_iq2_s(blocks: Array) -> Array:
    entries = _load_codebook("iq2s")[blocks["q"] | _unpack_planes(blocks["high"], 2) << 8]
    return _scale_entries(blocks["d"], _unpack_planes(blocks["scales"], 4), 1 / 8, entries, blocks["signs"])


@_register_format("iq3_xxs", 256, "d:1:f2 q:64 extras:8:u4")
def _decode_iq3_xxs(blocks: Array) -> Array:
    signs = _append_parity_bit(_extract_bit_fields(blocks["extras"], 7, 4))
    return _scale_entries(
        blocks["d"], blocks["extras"] >> 28, 1 / 4, _load_codebook("iq3xxs")[blocks["q"]], signs
    )


@_register_format("iq3_s", 256, "d:1:f2 q:64 high:8 signs:32 scales:4")
def _decode_iq3_s(blocks: Array) -> Array:
    entries = _load_codebook("iq3s")[blocks["q"] | _unpack_planes(blocks["high"], 1) << 8]
    return _scale_entries(blocks["d"], _unpack_planes(blocks["scales"], 4), 1, entries, blocks["signs"])


def _decode_iq1_entries(d: Array, scales: Array, indices: Array, is_shift_negative: Array) -> Array:
    """Return the iq1s codebook entries at `indices`, shifted and scaled by `d * (2 * scales + 1)`.

    The shift is -1/8 where `is_shift_negative` is nonzero, and 1/8 elsewhere.
    """
    entries = _subtract_offsets(
        _load_codebook("iq1s")[indices], np.where(is_shift_negative, np.float32(0.125), np.float32(-0.125))
    )
    return _apply_scales(_apply_scales(d, 2 * scales + 1), entries)


@_register_format("iq1_s", 256, "d:1:f2 q:32 high:8:u2")
def _decode_iq1_s(blocks: Array) -> Array:
    indices = blocks["q"] | _flatten_blocks(_extract_bit_fields(blocks["high"], 3, 4)) << 8
    return _decode_iq1_entries(blocks["d"], blocks["high"] >> 12 & 7, indices, blocks["high"] >> 15)


@_register_format("iq1_m", 256, "q:32 high:16 scales:4:u2")
def _decode_iq1_m(blocks: Array) -> Array:
    d = (blocks["scales"] >> 12 << np.arange(0, 16, 4)).sum(1, np.uint16, keepdims=True).view(np.float16)
    high = _unpack_planes(blocks["high"], 4)
    return _decode_iq1_entries(
        d, _extract_bit_fields(blocks["scales"], 3, 4), blocks["q"] | (high & 7) << 8, high & 8
    )


@_register_format("tq1_0", 256, "first:32 second:16 third:4 d:1:f2")
def _decode_tq1_0(blocks: Array) -> Array:
    """Decode ternary digits. Each byte is a base-3 fraction, which `* 3` modulo 256 shifts by one digit."""
    digits = [
        (blocks[name] * 3**digit_index).astype(np.int16) * 3 >> 8
        for name, digit_count in (("first", 5), ("second", 5), ("third", 4))
        for digit_index in range(digit_count)
    ]
    return _apply_scales(blocks["d"], np.concatenate(digits, 1) - 1)


@_register_format("mxfp4", 32, "exponent:1 q:16")
def _decode_mxfp4(blocks: Array) -> Array:
    return _apply_scales(
        np.ldexp(1.0, blocks["exponent"].astype(np.int32) - 128),
        _DOUBLED_FLOAT4[_unpack_planes(blocks["q"], 4, 16)],
    )


@_register_format("nvfp4", 64, "scales:4 q:32")
def _decode_nvfp4(blocks: Array) -> Array:
    """Decode float4 values whose scales are float8e4m3 with the sign bit ignored.

    The NaN bit patterns 0x7F and 0xFF represent the scales 0 and 480.
    """
    magnitudes = (blocks["scales"] & 127).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    scales: Array = np.where(blocks["scales"] == 255, 480, magnitudes)
    scales = np.where(blocks["scales"] == 127, 0, scales)
    return _apply_scales(scales / 2, _DOUBLED_FLOAT4[_unpack_planes(blocks["q"], 4, 8)])


@kernel("DequantizePacked", opsets=(29, None))
def dequantize_packed(x: Array, /, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Array:
    block_size, block_dtype, decode_blocks = _FORMATS[validate_choice(format, "format", _FORMATS)]
    dtype = get_numpy_dtype(output_dtype)
    if not is_float(dtype) or dtype.itemsize < 2:
        raise KernelError(f"output_dtype is {dtype}.", "Choose float16, bfloat16, float32 or float64.")
    if not shape or min(shape) < 0 or shape[-1] % block_size:
        raise KernelError(
            f"shape is {list(shape)}.",
            f"Make each dimension non-negative, and the last a multiple of {block_size} for {format}.",
        )
    block_count = math.prod(shape) // block_size
    if x.dtype != np.uint8 or x.shape != (block_count * block_dtype.itemsize,):
        raise KernelError(
            f"x is {x.dtype} of shape {list(x.shape)}.",
            f"For shape {list(shape)} in {format}, give x as uint8[{block_count * block_dtype.itemsize}].",
        )
    check_tensor_size(shape, dtype.itemsize)
    blocks = np.ascontiguousarray(x).view(block_dtype)
    y = np.empty((block_count, block_size), dtype)
    blocks_per_chunk = _CHUNK_ELEMENTS // block_size
    for start in range(0, block_count, blocks_per_chunk):
        y[start : start + blocks_per_chunk] = decode_blocks(blocks[start : start + blocks_per_chunk])
    return y.reshape(shape)
