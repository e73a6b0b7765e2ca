"""Transform and pack the weights of a Winograd F(4x4, 3x3) convolution."""

import numpy as np

from qrun.compiler.packing.weights import allocate_weights, pad_to_multiples
from qrun.numerics.tensor_like import Array

WINOGRAD_OUTPUT_TILE_SIZE = 4
WINOGRAD_INPUT_TILE_SIZE = 6
WINOGRAD_POSITION_COUNT = WINOGRAD_INPUT_TILE_SIZE**2
"""The elements of a transformed tile. Each position is a separate GEMM over the channels."""

_WEIGHT_TRANSFORM = np.array(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]], np.float32
)
"""Winograd's matrix G, with its rows scaled to integers."""
_MAX_TRANSFORM_GAIN = 12 * 12
"""The 2-D transform multiplies a magnitude by at most the square of the largest absolute row sum."""
_ACCUMULATOR_LIMIT = 2**25
"""Results are exact only if they fit 26 signed bits: see `qrun.compiler.codegen.winograd`."""
_INT16_MAX = 32767


def pack_winograd(w: Array, zero_point: Array, *, nr: int) -> Array | None:
    """Return the transform of `w - zero_point` as int16 [panels, 36, channel pairs, nr * 2].

    `w` is [output channel, input channel, 3, 3], and a panel holds `nr` output channels.
    Return None if a transformed weight overflows int16, or if some uint8 input could overflow the result.
    """
    filters = np.subtract(w, zero_point, dtype=np.float32).reshape(*w.shape[:2], 9)
    # For each filter, the larger magnitude of the positive weights' sum and the negative weights' sum.
    one_sided_sums = (np.abs(filters).sum((1, 2)) + np.abs(filters.sum((1, 2)))) / 2
    if 255 * float(one_sided_sums.max()) >= _ACCUMULATOR_LIMIT:
        return None
    padded = np.asarray(pad_to_multiples(filters, {-3: nr, -2: 2}))
    panels = padded.reshape(-1, nr, padded.shape[1] // 2, 2, 9).transpose(0, 4, 2, 1, 3)
    packed = allocate_weights((panels.shape[0], WINOGRAD_POSITION_COUNT, panels.shape[2], 2 * nr), np.int16)
    transform_2d = np.kron(_WEIGHT_TRANSFORM, _WEIGHT_TRANSFORM)
    may_overflow = _MAX_TRANSFORM_GAIN * np.abs(filters).max() > _INT16_MAX
    for target, source in zip(packed, panels, strict=True):
        # The values are integers far below 2**24, so float32 sums are exact in any order.
        transformed = transform_2d @ source.reshape(9, -1)
        if may_overflow and np.abs(transformed).max() > _INT16_MAX:
            return None
        target.reshape(WINOGRAD_POSITION_COUNT, -1)[...] = transformed
    return packed
