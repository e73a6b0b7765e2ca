"""The HTML page of `qrun eval`: quality against size and latency, and the flipped samples."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qrun.analysis.evaluation.results import Evaluation, FlippedSample, ModelEvaluation
from qrun.analysis.inputs.samples import Sample
from qrun.report import evaluation as formatting
from qrun.report.html import render_html

_MAX_LISTED_SAMPLES = 200
_THUMBNAIL_PIXELS = 96
_MIN_IMAGE_SIDE = 5  # A shorter axis holds channels.
_X_RANGE = (80, 500)
_Y_RANGE = (250, 20)
_MARKER_SPACING = 22


@dataclass(frozen=True)
class _Axis:
    """Maps the range of `ticks` linearly to `pixel_range`."""

    column: formatting.Column
    ticks: Sequence[float]
    pixel_range: tuple[int, int]

    def to_pixels(self, value: float) -> float:
        start, stop = self.pixel_range
        return round(start + (stop - start) * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)

    def format_tick(self, value: float) -> str:
        if self.column is formatting.LATENCY_COLUMN:
            return f"{value:,g} ms"
        return self.column.format_value(value) if value else "0"


@dataclass(frozen=True)
class _Marker:
    """The point (`x`, `y`) of a row, in pixels. Its label is at `label_y`, where it covers no other."""

    row_index: int
    quality: float
    x: float
    y: float
    label_y: float

    @property
    def is_displaced(self) -> bool:
        return self.label_y != self.y


def render_evaluation_page(
    result: Evaluation, samples: Sequence[Sample], class_names: Mapping[int, str], max_drop: float | None
) -> str:
    rows = formatting.list_rows(result)
    columns = formatting.select_columns(result)
    quality = columns[0]
    # Only the reference lacks a quality, which is then its agreement or cosine with itself.
    qualities = [1.0 if (value := quality.get_value(row)) is None else value for row in rows]
    points = [(index, value) for index, value in enumerate(qualities) if math.isfinite(value)]
    y_ticks = _select_ticks([value for _, value in points] or [0], math.inf if result.token_count else 1)
    y_axis = _Axis(quality, y_ticks, _Y_RANGE)
    x_axes = [
        _Axis(column, _select_ticks([0, *(column.get_value(row) or 0 for row in rows)], math.inf), _X_RANGE)
        for column in (formatting.SIZE_COLUMN, formatting.LATENCY_COLUMN)
    ]
    listed_samples = [(model.flipped_samples or [])[:_MAX_LISTED_SAMPLES] for model in result.models]
    indices = sorted({sample.index for group in listed_samples for sample in group if sample.text is None})
    return render_html(
        "evaluation.html",
        result=result,
        rows=rows,
        columns=columns,
        charts=[(x_axis, _arrange_markers(rows, points, x_axis, y_axis)) for x_axis in x_axes],
        y_axis=y_axis,
        listed_samples=listed_samples,
        thumbnails={index: _encode_thumbnail(samples[index]) for index in indices},
        class_names=class_names,
        classify_flip=_classify_flip,
        verdict=None if max_drop is None else formatting.format_verdict(result, max_drop),
        formatting=formatting,
    )


def _arrange_markers(
    rows: Sequence[ModelEvaluation], points: Sequence[tuple[int, float]], x_axis: _Axis, y_axis: _Axis
) -> list[_Marker]:
    markers: list[_Marker] = []
    for row_index, quality in points:
        x = x_axis.to_pixels(x_axis.column.get_value(rows[row_index]) or 0)
        y = label_y = y_axis.to_pixels(quality)
        step = _MARKER_SPACING if y < sum(_Y_RANGE) / 2 else -_MARKER_SPACING
        while any(math.dist((x, label_y), (other.x, other.label_y)) < _MARKER_SPACING for other in markers):
            label_y += step
        markers.append(_Marker(row_index, quality, x, y, label_y))
    return markers


def _select_ticks(values: Sequence[float], upper_limit: float) -> list[float]:
    """Return multiples of 1, 2 or 5 times a power of ten that enclose `values`, up to `upper_limit`."""
    low = min(values)
    high = max(values)
    if high - low < 1e-6 * max(1, high):
        low -= 0.01 * max(1, low)
    magnitude = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= (high - low) / 5)
    multiples = range(math.floor(low / step), math.ceil(high / step) + 1)
    return list(dict.fromkeys(min(upper_limit, round(multiple * step, 12)) for multiple in multiples))


def _classify_flip(sample: FlippedSample) -> tuple[str, str]:
    """Return the effect of the flip on accuracy, and its CSS class."""
    if sample.target == sample.reference_prediction:
        return "became wrong", "bad"
    return ("became correct", "good") if sample.target == sample.prediction else ("still wrong", "muted")


def _encode_thumbnail(sample: Sample) -> str | None:
    """Return the first input as a PNG data URI, scaled to its own range, or None if it is not an image."""
    from PIL import Image

    value = next(iter(sample.feeds.values()), None)
    if not isinstance(value, np.ndarray) or value.ndim < 3 or value.dtype.kind not in "iuf":
        return None
    pixels = np.nan_to_num(np.squeeze(value).astype(np.float32), posinf=0, neginf=0)
    if pixels.ndim == 3 and pixels.shape[0] == 3:
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)) or min(pixels.shape[:2]) < _MIN_IMAGE_SIDE:
        return None
    image = Image.fromarray(np.rint((pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))).astype(np.uint8))
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
