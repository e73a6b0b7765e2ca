"""The results of `qrun vectors`."""

from dataclasses import dataclass, field
from typing import Any

from qrun.numerics.tensor_like import Array

_OPERAND_KEYS = ("input", "input2", "weight", "output")
TENSOR_KEYS = (
    *("input", "input2", "float_input", "weights", "bias", "float_bias", "group_index"),
    *("accumulator", "block_accumulator", "output", "output_min", "output_max", "multiplier", "shift"),
    *(f"{key}_{suffix}" for key in _OPERAND_KEYS for suffix in ("scale", "zero_point", "offset")),
    *(f"{key}_{suffix}" for key in ("input", "input2") for suffix in ("multiplier", "shift")),
    *("left_shift", "diff_min", "condition"),
)
"""Every key that `LayerVectors.tensors` can have."""


@dataclass(frozen=True)
class LayerVectors:
    """The golden vectors of one node.

    `tensors` has keys such as "input", "weights", "accumulator" and "output_scale". `names` maps a key to
    the main graph's tensor name, if it has one. `channels_last` lists the keys whose channel axis was moved
    to the end. `observed_bits` and `worst_case_bits` are accumulator widths, or None without an accumulator.

    The layout "cmsis-nn" sets `kernel`, such as "depthwise_convolution". It lists in `from_uint8` the keys
    that hold the model's uint8 values minus 128.
    """

    node: str
    op_type: str
    attributes: dict[str, Any]
    observed_bits: int | None
    worst_case_bits: int | None
    tensors: dict[str, Array] = field(repr=False)
    names: dict[str, str]
    channels_last: tuple[str, ...]
    kernel: str | None = None
    from_uint8: tuple[str, ...] = ()


@dataclass(frozen=True)
class OmittedLayer:
    """A layer without vectors. `reason` completes "because ..."."""

    node: str
    op_type: str
    reason: str
