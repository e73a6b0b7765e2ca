"""The methods of repair, and one application of a method to a quantizer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.numerics.tensor_like import Array

type Method = Literal["split", "recalibrate", "per-channel", "drop", "fold", "bias", "widen", "float"]
METHODS: tuple[Method, ...] = get_args(Method.__value__)


@dataclass(frozen=True, eq=False)
class Edit:
    """Applies `method` to `quantizer`, which for "bias" is that of the layer's weights.

    `channel_values` holds the divisor of each channel for "fold", and the offset of each for "bias".
    "recalibrate" covers `range_fraction` of an activation's calibrated range or, with `is_reduced`, gives
    8-bit weights 7 bits.
    """

    method: Method
    quantizer: Quantizer
    channel_values: Array | None = None
    range_fraction: float = 1.0
    is_reduced: bool = False


def list_removed_quantizers(edits: Iterable[Edit]) -> list[Quantizer]:
    return list(dict.fromkeys(edit.quantizer for edit in edits if edit.method in ("split", "drop", "float")))
