"""Classify the cause of each quantizer's error, and find the dominant quantizers."""

import math
from collections.abc import Sequence

import numpy as np

from qrun.analysis.sensitivity.range_statistics import RangeStatistics
from qrun.analysis.sensitivity.results import Cause, Finding

_MIN_RANGE_UTILIZATION = 0.25
"""Seven-bit weights, and a signed dtype for values of one sign, use half of their range by design."""
_CHANNEL_IMBALANCE_RATIO = 8
"""A channel this many times smaller than the largest loses 3 bits to a shared scale."""
_OUTLIER_FRACTION = 0.03
"""If a smaller fraction of the values is far from zero, those values count as outliers."""
_MAX_DOMINANT_COUNT = 5
"""A verdict that names more quantizers than this no longer localizes the error."""
_MIN_GAIN_CORRELATION = 0.7
"""At this correlation with the values, a constant gain explains half of the error's energy."""
_TARGET_SHARE = 0.8
"""The verdict counts the quantizers that cause this fraction of the noise."""
_MIN_DOMINANT_SHARE = 0.6
"""Quantizers are dominant only if they cause at least this fraction of the noise."""


def diagnose_error(statistics: RangeStatistics) -> tuple[Cause, str]:
    """Return the likely cause of a quantizer's error, and a text with the evidence and a suggested fix."""
    if statistics.is_mismatched:
        return _diagnose_mismatch(statistics)
    if statistics.get_noise_fraction(statistics.sums["clipped_noise"]) > 0.5:
        clipped_percent = _format_percent(statistics.get_ratio("clipped"))
        return "narrow", (
            f"The range is too narrow: {clipped_percent} of the values are clipped, and the largest is "
            f"{np.max(statistics.range_utilization):.3g} times the limit. Widen it, or calibrate on data "
            "like this."
        )
    if statistics.bits > 16 or not statistics.local_error.noise:
        return "rounding", "The error is rounding only."
    is_underused = statistics.range_utilization < _MIN_RANGE_UTILIZATION
    if statistics.get_noise_fraction(statistics.group_noise[is_underused].sum()) > 0.5:
        used_percent = _format_percent(statistics.range_utilization[is_underused].max())
        return "wide", (
            f"The range is too wide: values reach only {used_percent} of it. Outliers "
            "stretched it during calibration, or the scale is wrong."
        )
    small_magnitude, largest_magnitude = statistics.channel_magnitudes
    far_fraction = statistics.get_ratio("far", "nonzero")
    channel_ratio = largest_magnitude / small_magnitude
    # Channel imbalance is not the cause if even the largest channel uses little of the range.
    if channel_ratio >= _CHANNEL_IMBALANCE_RATIO and (
        far_fraction >= _OUTLIER_FRACTION or largest_magnitude >= 2**statistics.bits / 32
    ):
        return "channels", (
            f"One scale covers channels of very different size: the largest is {channel_ratio:,.0f} times "
            "a small one. Use a scale per channel, equalize the channels, or use more bits."
        )
    if far_fraction < _OUTLIER_FRACTION:
        return "outliers", (
            f"Outliers stretch the range: only {_format_percent(far_fraction)} of the nonzero values lie "
            "more than a sixteenth of it from zero. Clip them, use finer scales, or use more bits."
        )
    return "rounding", "The range fits the values, so the error is due to rounding. Only more bits reduce it."


def _diagnose_mismatch(statistics: RangeStatistics) -> tuple[Cause, str]:
    """Distinguish a wrong scale, whose error is proportional to the values, from any other mismatch."""
    noise, signal, dot_product = (
        statistics.sums[f"mismatched_{quantity}"] for quantity in ("noise", "signal", "product")
    )
    if (
        not signal
        or not math.isfinite(noise)
        or abs(dot_product) < _MIN_GAIN_CORRELATION * math.sqrt(noise * signal)
    ):
        return "mismatch", (
            "The quantized values do not represent the float values: the zero point is wrong, a Relu or "
            "Clip is missing, or the values were modified."
        )
    gain = 1 + dot_product / signal
    evidence = f"values dequantize to {gain:.3g} times their size, so they were quantized with another scale."
    if gain < 1:
        return "narrow", f"The range is too narrow: {evidence}"
    return "wide", f"The range is too wide, as if stretched by outliers: {evidence}"


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def compute_verdict(findings: Sequence[Finding], measured_noise: float) -> tuple[int, str]:
    """Return the number of dominant quantizers, or 0 if none dominate, and a text that reports it.

    `findings` is in rank order, and each fraction in the text is a sum of their shares. `measured_noise` is
    the noise-to-signal ratio of the quantized model's outputs, or their KL divergence if that is ranked.
    """
    if not any(finding.share for finding in findings):
        return 0, "No quantizer that could be analysed changes the outputs."
    cumulative_shares = np.cumsum([finding.share for finding in findings])
    required_count = int(np.argmax(cumulative_shares >= _TARGET_SHARE)) + 1
    top_count = min(required_count, _MAX_DOMINANT_COUNT, math.ceil(len(findings) / 2))
    top_share = cumulative_shares[top_count - 1]
    subject = "first quantizer causes" if top_count == 1 else f"first {top_count} quantizers cause"
    if top_share < _MIN_DOMINANT_SHARE:
        return 0, (
            f"The error is spread over many quantizers: the {subject} {top_share:.0%} of the noise, and "
            f"{_TARGET_SHARE:.0%} takes {required_count} of the {len(findings)}. Consider more bits or finer "
            "scales."
        )
    text = f"The {subject} about {top_share:.0%} of the noise."
    remaining_noise = sum(
        min(10 ** (-finding.effect_db / 10), 1e200)
        if finding.kl_divergence is None
        else finding.kl_divergence
        for finding in findings[top_count:]
    )
    # Noise stops adding up once it dominates the outputs, so a small share can still be a large error.
    if remaining_noise > (1 - _MIN_DOMINANT_SHARE) * measured_noise > 0:
        text += (
            f" The other {len(findings) - top_count} together still cause much of the measured error, so "
            "they need attention too."
        )
    return top_count, text
