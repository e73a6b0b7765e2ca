"""Render the result of `qrun repair` as an HTML page, and compute the geometry of its charts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from qrun.analysis.repair.results import RepairResult, SearchStep
from qrun.report import repair as formatting
from qrun.report.html import render_html
from qrun.report.units import format_bytes

_CEILING_DB = 100
"""An exact or a non-finite output is drawn at this magnitude."""
_MAX_TICK_INTERVALS = 5
_MIN_SIZE_SPAN = 0.05
"""The size axis spans at least this fraction of the model, so that a negligible growth looks negligible."""


@dataclass(frozen=True)
class _Axis:
    """A linear axis from the first to the last of `ticks`, each a value and its label."""

    ticks: list[tuple[float, str]]

    def get_position(self, value: float) -> float:
        return (value - self.ticks[0][0]) / (self.ticks[-1][0] - self.ticks[0][0])


@dataclass(frozen=True, kw_only=True)
class _Chart:
    """Quality against one cost. `points` holds the x and y value of each step."""

    title: str
    x_axis: _Axis
    y_axis: _Axis
    points: list[tuple[float, float]]


def render_repair_page(result: RepairResult, float_model: Path, quantized_model: Path, output: Path) -> str:
    return render_html(
        "repair.html",
        result=result,
        float_model=float_model,
        quantized_model=quantized_model,
        output=output,
        charts=_build_charts(result) if result.changes else [],
        formatting=formatting,
        format_bytes=format_bytes,
    )


def _build_charts(result: RepairResult) -> list[_Chart]:
    qualities = list(map(_get_quality, result.steps))
    if result.metric == "kl_divergence":
        y_axis = _build_axis([0, *qualities], 1e-6, "{:.3g}".format)
    else:
        targets = [] if result.target_sqnr_db is None else [result.target_sqnr_db]
        y_axis = _build_axis([*qualities, *targets], 1, "{:g} dB".format)
    sizes = [float(step.size_bytes) for step in result.steps]
    size_axis = _build_axis([*sizes, sizes[0] * (1 + _MIN_SIZE_SPAN)], 1, lambda x: format_bytes(round(x)))
    counts = [float(result.layers - step.integer_layers) for step in result.steps]
    count_axis = _build_axis([0, *counts], 1, "{:g}".format)
    costs = (("Size", size_axis, sizes), ("Layers in float or with 16 bits", count_axis, counts))
    return [
        _Chart(title=title, x_axis=axis, y_axis=y_axis, points=list(zip(values, qualities, strict=True)))
        for title, axis, values in costs
    ]


def _get_quality(step: SearchStep) -> float:
    value = step.sqnr_db if step.kl_divergence is None else step.kl_divergence
    return min(max(value, -_CEILING_DB), _CEILING_DB)


def _build_axis(values: Sequence[float], min_interval: float, format_label: Callable[[float], str]) -> _Axis:
    """Return an axis that covers `values`, with ticks at multiples of 1, 2 or 5 times a power of ten."""
    interval = max((max(values) - min(values)) / _MAX_TICK_INTERVALS, min_interval)
    magnitude = 10.0 ** math.floor(math.log10(interval))
    interval = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= interval)
    first = math.floor(min(values) / interval)
    last = max(math.ceil(max(values) / interval), first + 1)
    return _Axis([(index * interval, format_label(index * interval)) for index in range(first, last + 1)])
