"""The results of a comparison. Field names are JSON keys. An SQNR is infinite if there is no error."""

from dataclasses import dataclass, field
from typing import Literal

from onnx import ModelProto

type QuantizerKind = Literal["activation", "weight", "bias"]
type Cause = Literal["narrow", "wide", "outliers", "channels", "mismatch", "rounding"]
type Metric = Literal["sqnr", "kl_divergence"]


@dataclass(frozen=True)
class PartQuality:
    """The error of an output's indices from `start` up to `stop` along `axis`.

    `all_zero` is true if the quantized model gives only zeros there.
    """

    axis: int
    start: int
    stop: int
    sqnr_db: float
    all_zero: bool


@dataclass(frozen=True)
class OutputQuality:
    """The error of one output. `top1_agreement` is None unless it holds class scores or labels.

    `parts` is empty unless the output concatenates parts of very different magnitude. `sqnr_db` is then that
    of the worst part.
    """

    name: str
    sqnr_db: float
    cosine: float
    max_error: float
    top1_agreement: float | None
    parts: list[PartQuality]


@dataclass(frozen=True)
class Matches:
    """The tensors and layers that have a counterpart in the float model, excluding shape arithmetic.

    `layers` counts the convolutions and matrix multiplications with quantized weights. `skeleton_sqnr_db` is
    the output SQNR of the model with its quantizers removed. A low value means that the models differ by more
    than quantization.
    """

    tensors: int
    matched_tensors: int
    layers: int
    matched_layers: int
    unmatched: list[str]
    float_only: list[str]
    pairs: dict[str, str]
    skeleton_sqnr_db: float


@dataclass(frozen=True)
class Histogram:
    """Equal bins from `start` to `stop`, and the quantizer's representable range from `low` to `high`.

    With several scales, `unit` is "code": each value is counted as value / scale + zero point.
    """

    start: float
    stop: float
    counts: list[int]
    low: float
    high: float
    unit: Literal["value", "code"]


@dataclass(frozen=True)
class ChannelRanges:
    """The smallest and the largest float value of each channel, in the unit of the histogram."""

    minima: list[float]
    maxima: list[float]


@dataclass(frozen=True)
class Finding:
    """The measurements of one quantizer. `tensor`, `scale_tensor` and `nodes` refer to the quantized model.

    `name` is the float model's tensor or, for a weight, its layer. `effect_db` is the output SQNR with only
    this quantizer enabled, or NaN if the outputs are not finite even without it. For a language model,
    `kl_divergence` is that of the logits in the same run. `share` is this quantizer's fraction of the noise,
    or of the KL divergence, summed over all quantizers.
    `own_sqnr_db` is the tensor's SQNR when the float model's values are quantized; `accumulated_sqnr_db`
    includes the error of earlier layers. `error_over_scale` is the root mean square error in LSB, which is
    0.29 for rounding alone. `codes_used` is the fraction of the quantization levels that occur. `depth` is
    the quantizer's index in graph order, and `absorbed` names the Relu or Clip that was folded into it.
    `estimated` is true if the effect is a fraction of that of several quantizers together.
    `channel_ranges` is None unless `cause` is "channels".
    """

    rank: int
    name: str
    kind: QuantizerKind
    tensor: str
    scale_tensor: str | None
    float_tensor: str | None
    nodes: list[str]
    nodes_to_exclude: list[str]
    storage: str
    scales: int
    dynamic: bool
    absorbed: str | None
    depth: int
    effect_db: float
    kl_divergence: float | None
    estimated: bool
    share: float
    own_sqnr_db: float
    accumulated_sqnr_db: float | None
    clipped: float
    codes_used: float
    error_over_scale: float
    cause: Cause
    explanation: str
    histogram: Histogram
    channel_ranges: ChannelRanges | None


@dataclass(frozen=True)
class Repair:
    """The mixed-precision model that keeps the quantizers in `ranks` in float, and its measured error.

    `gain_db` is that of the KL divergence for a language model. In `nodes_to_exclude`, the empty name stands
    for `unnamed_nodes` nodes. `extra_layers` further layers share a name in that list.
    """

    ranks: list[int]
    kept_float: list[str]
    outputs: list[OutputQuality]
    sqnr_db: float
    kl_divergence: float | None
    gain_db: float
    bytes_before: int
    bytes_after: int
    nodes_to_exclude: list[str]
    unnamed_nodes: int
    extra_layers: int
    model: ModelProto = field(repr=False)


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. `quantizers` is in descending order of noise on the first `swept_samples`.

    `sqnr_db` combines the outputs with equal weight. `kl_divergence` is None except for a language model,
    where it is the noise that is ranked, in nats per token. `culprits` is the number of top-ranked quantizers
    that cause most of the noise, or 0 if the noise is spread over many.
    """

    samples: int
    swept_samples: int
    sqnr_db: float
    kl_divergence: float | None
    outputs: list[OutputQuality]
    matching: Matches
    verdict: str
    culprits: int
    quantizers: list[Finding]
    repair: Repair | None
    notes: list[str]

    def find_outputs_below(self, min_sqnr_db: float) -> list[OutputQuality]:
        """Return the quantized model's outputs whose SQNR is below `min_sqnr_db` or is NaN."""
        return [output for output in self.outputs if not output.sqnr_db >= min_sqnr_db]
