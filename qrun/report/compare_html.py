"""Render the result of `qrun compare` as an HTML page, and compute the geometry of its charts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qrun.analysis.metrics import compute_sqnr_db
from qrun.analysis.sensitivity.results import ChannelRanges, Comparison, Finding, Histogram
from qrun.report import compare as formatting
from qrun.report.console import format_quantity
from qrun.report.html import render_html

# Only the worst quantizers get a histogram, which keeps the page small.
_MAX_HISTOGRAMS = 12
# SQNR is clamped to this magnitude, so that negligible errors do not compress the rest of the chart.
_CEILING_DB = 80
_TICK_DB = 10
_MAX_CHANNEL_BARS = 160


@dataclass(frozen=True, kw_only=True)
class _DepthChart:
    """SQNR against depth in the network. Coordinates run from 0 to 1, x rightwards and y downwards."""

    ticks: list[tuple[int, float]]
    """The value in dB and the y coordinate of each grid line."""
    points: list[tuple[Finding, float, float]]
    """Each quantizer with the coordinates of its effect on the outputs."""
    line: list[tuple[float, float]]
    """The coordinates of each tensor's accumulated SQNR."""


@dataclass(frozen=True, kw_only=True)
class _HistogramChart:
    """A histogram with coordinates from 0 to 1. The representable range is x = `low` to `high`."""

    low: float
    high: float
    bars: list[tuple[float, float, bool]]
    """The x coordinate and height of each nonempty bin, and whether its values are clipped."""
    bar_width: float


@dataclass(frozen=True, kw_only=True)
class _ChannelChart:
    """Channel ranges with coordinates from 0 to 1. The representable range is y = `top` to `bottom`."""

    top: float
    bottom: float
    bars: list[tuple[float, float, float]]
    """The x coordinate of each bar, and the y coordinates of its maximum and minimum."""
    bar_width: float
    channel_count: int


def render_comparison_page(result: Comparison, float_model: Path, quantized_model: Path) -> str:
    worst_quantizers = result.quantizers[:_MAX_HISTOGRAMS]
    return render_html(
        "compare.html",
        result=result,
        float_model=float_model,
        quantized_model=quantized_model,
        depth=_build_depth_chart(result.quantizers),
        histograms=[(finding, _build_histogram_chart(finding.histogram)) for finding in worst_quantizers],
        channel_charts={
            finding.rank: _build_channel_chart(finding.channel_ranges, finding.histogram)
            for finding in worst_quantizers
            if finding.channel_ranges
        },
        formatting=formatting,
        format_quantity=format_quantity,
    )


def _get_effect_db(finding: Finding) -> float:
    """Return the ranked effect in decibels. A KL divergence of 1 nat is 0 dB."""
    return finding.effect_db if finding.kl_divergence is None else compute_sqnr_db(1, finding.kl_divergence)


def _build_depth_chart(findings: Sequence[Finding]) -> _DepthChart:
    levels_db = [
        min(max(level_db, -_CEILING_DB), _CEILING_DB)
        for finding in findings
        for level_db in (_get_effect_db(finding), finding.accumulated_sqnr_db)
        if level_db is not None and math.isfinite(level_db)
    ] or [0]
    low_db = _TICK_DB * math.floor(min(levels_db) / _TICK_DB)
    high_db = _TICK_DB * (math.floor(max(levels_db) / _TICK_DB) + 1)
    high_db = min(high_db, max(_CEILING_DB, low_db + _TICK_DB))

    def compute_y(level_db: float) -> float:
        return (high_db - min(max(level_db, low_db), high_db)) / (high_db - low_db)

    ordered = sorted(findings, key=lambda finding: finding.depth)
    x_positions = [(finding, (finding.depth + 0.5) / len(ordered)) for finding in ordered]
    return _DepthChart(
        ticks=[(level_db, compute_y(level_db)) for level_db in range(low_db, high_db + 1, _TICK_DB)],
        points=[
            (finding, x, compute_y(_get_effect_db(finding)))
            for finding, x in x_positions
            if not math.isnan(_get_effect_db(finding))
        ],
        line=[
            (x, compute_y(finding.accumulated_sqnr_db))
            for finding, x in x_positions
            if finding.accumulated_sqnr_db is not None
        ],
    )


def _build_histogram_chart(histogram: Histogram) -> _HistogramChart:
    """Return a chart with logarithmic heights, which keeps rare clipped values and outliers visible."""
    extent = histogram.stop - histogram.start
    bin_count = len(histogram.counts)
    low, high = ((bound - histogram.start) / extent for bound in (histogram.low, histogram.high))
    max_height = math.log1p(max(histogram.counts)) or 1
    bars = []
    for index, count in enumerate(histogram.counts):
        if count:
            is_clipped = (index + 1) / bin_count < low or index / bin_count > high
            bars.append((index / bin_count, math.log1p(count) / max_height, is_clipped))
    return _HistogramChart(low=low, high=high, bars=bars, bar_width=1 / bin_count)


def _build_channel_chart(ranges: ChannelRanges, histogram: Histogram) -> _ChannelChart:
    """Return a chart of the channels, widest first. Of many, it shows an evenly spaced selection."""
    limits = np.array([ranges.maxima, ranges.minima])
    order = np.argsort(limits[1] - limits[0], kind="stable")
    shown = order[np.linspace(0, len(order) - 1, min(len(order), _MAX_CHANNEL_BARS)).round().astype(int)]

    def compute_y(value: float) -> float:
        return (histogram.stop - value) / (histogram.stop - histogram.start)

    return _ChannelChart(
        top=compute_y(histogram.high),
        bottom=compute_y(histogram.low),
        bars=[
            (index / len(shown), compute_y(maximum), compute_y(minimum))
            for index, (maximum, minimum) in enumerate(limits[:, shown].T.tolist())
        ],
        bar_width=1 / len(shown),
        channel_count=len(order),
    )
