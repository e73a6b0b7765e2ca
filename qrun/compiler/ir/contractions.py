"""The kinds of `Contraction` in the trace IR."""

from dataclasses import dataclass

from qrun.compiler.ir.microkernels import GemmMicrokernel, TileShape
from qrun.compiler.ir.ops import Contraction


@dataclass(frozen=True)
class BlockFormat:
    """The format of weights that have one scale for each block of `size` elements along K.

    With `scale_bytes` of 2, every scale is a bfloat16 value, and only its high half is stored.
    """

    size: int
    bits: int
    scale_bytes: int
    has_zero_points: bool


@dataclass(eq=False)
class Gemm(Contraction):
    """A matrix multiplication, or a convolution as an implicit one.

    The last `k_rank` axes of the activations form K. Their other axes broadcast to the result, except that
    `vector_axis` has the group count as its size. The weights have leading axes of the result's rank,
    followed by (panels, K steps, values) if they are packed and by (K, N) otherwise.

    Further operands are the activations' per-block scales and sums if there is a `block_format`, and their
    scalar zero point if the microkernel subtracts it. With `overlaps_last_panel`, the last panel holds the
    last NR columns instead of padding. With `skips_zeros`, a bounded microkernel omits the chunks in which
    all activations equal the zero point. Each of `thread_count` threads may need scratch memory.
    """

    microkernel: GemmMicrokernel
    tile_shape: TileShape
    k_rank: int
    thread_count: int
    overlaps_last_panel: bool = False
    skips_zeros: bool = False
    block_format: BlockFormat | None = None


@dataclass(eq=False)
class Depthwise(Contraction):
    """A depthwise convolution of padded [batch, channel, (height,) width]. Each pair is (height, width)."""

    kernel_shape: tuple[int, int]
    strides: tuple[int, int]
    dilations: tuple[int, int]


@dataclass(eq=False)
class Winograd(Contraction):
    """A 3x3 convolution of padded uint8 [batch, channel, height, width], with scratch memory per thread."""

    tile_shape: TileShape
    thread_count: int
