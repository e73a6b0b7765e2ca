"""Matrix multiplication with weights that are packed in 2, 4 or 8 bits and scaled in blocks along K."""

import numpy as np

from qrun.numerics.dispatch import fma, primitive
from qrun.numerics.matmul_conv import exact_matmul
from qrun.numerics.quantization import quantize_ratio
from qrun.numerics.reductions import reduce_max
from qrun.numerics.tensor_like import Array, TensorLike


def unpack_bits(packed: Array, bits: int) -> Array:
    """Return one uint8 for each `bits`-wide field along the last axis, least significant field first."""
    fields = np.stack([packed >> shift & (2**bits - 1) for shift in range(0, 8, bits)], axis=-1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def quantize_blocks(a: TensorLike) -> tuple[TensorLike, TensorLike]:
    """Quantize float32 `a` [M, block_count, block_size] symmetrically to int8, with one scale per block.

    Returns the quantized values and the scales [M, block_count, 1].
    """
    max_magnitude = reduce_max(np.abs(a), (2,))
    # ONNX Runtime multiplies by 127 / max_magnitude. Dividing by the scale would round some ties differently.
    inverse_scale = np.where(max_magnitude == 0.0, 0.0, 127.0 / max_magnitude)
    return quantize_ratio(a * inverse_scale, np.int8(0)), max_magnitude / 127.0


@primitive
def block_matmul(
    a: TensorLike, a_scales: TensorLike, packed: Array, scales: Array, zero_points: Array | None, bits: int
) -> TensorLike:
    """Return the float32 product [M, N] of block-quantized activations and weights.

    `a` and `a_scales` come from `quantize_blocks`. `packed` holds the weights as [N, block_count,
    block_size * bits / 8]. `scales` is float32 [N, block_count]. `zero_points` is uint8 of that shape, or
    None for 2 ** (bits - 1).

    The accumulator starts at +0. Each block in order adds its exact integer dot product times
    `a_scale * scale` in one fused multiply-add.
    """
    accumulator: TensorLike = np.zeros((a.shape[0], packed.shape[0]), np.float32)
    for block in range(packed.shape[1]):
        zero_point = 2 ** (bits - 1) if zero_points is None else zero_points[:, block, None]
        weights = np.subtract(unpack_bits(packed[:, block], bits), zero_point, dtype=np.float32)
        dot_products = exact_matmul(np.asarray(a[:, block], np.float32), weights.T)
        accumulator = fma(dot_products.astype(np.float32), a_scales[:, block] * scales[:, block], accumulator)
    return accumulator
