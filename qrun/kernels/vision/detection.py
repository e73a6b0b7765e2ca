"""Object detection operators: NonMaxSuppression, RoiAlign and MaxRoiPool."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import Node
from qrun.kernels.common.interpolation import Sampler, Tap, compute_linear_taps, to_indices
from qrun.kernels.common.validation import as_scalar, validate_choice
from qrun.kernels.common.window_attributes import resolve_per_axis_attribute
from qrun.kernels.registry import kernel
from qrun.kernels.tensor.gather import normalize_indices
from qrun.limits import check_tensor_size
from qrun.numerics.dispatch import clamp, clamp_min, maximum, minimum, to_compute_dtype
from qrun.numerics.reductions import reduce_max
from qrun.numerics.tensor_like import Array


def _read_optional_scalar(tensor: Array | None, name: str, default: float) -> Array | float:
    return default if tensor is None or tensor.size == 0 else as_scalar(tensor, name)


def _select_boxes(boxes: Array, order: Array, max_count: int, iou_threshold: Array | float) -> list[int]:
    """Return the indices of at most `max_count` boxes that greedy non-maximum suppression selects.

    `boxes` has five rows: min y, min x, max y, max x and area. `order` lists the candidates by descending
    score.
    """
    selected: list[int] = []
    remaining = boxes[:, order]
    while order.size and len(selected) < max_count:
        selected.append(order[0])
        best, remaining = remaining[:, :1], remaining[:, 1:]
        order = order[1:]
        sides = np.asarray(minimum(remaining[2:4], best[2:4]) - maximum(remaining[:2], best[:2]))
        intersection = sides[0] * sides[1]
        overlapping = (
            (sides[0] > 0)
            & (sides[1] > 0)
            & (intersection / (remaining[4] + best[4] - intersection) > iou_threshold)
        )
        if overlapping.any():
            remaining, order = remaining[:, ~overlapping], order[~overlapping]
    return selected


@kernel("NonMaxSuppression", opsets=(10, None))
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    /,
    *,
    center_point_box: int = 0,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise KernelError(
            f"boxes has shape {list(boxes.shape)} and scores {list(scores.shape)}.",
            "Give them shapes [batch, boxes, 4] and [batch, classes, boxes].",
        )
    max_count = int(_read_optional_scalar(max_output_boxes_per_class, "max_output_boxes_per_class", 0))
    max_iou = _read_optional_scalar(iou_threshold, "iou_threshold", 0.0)
    if not 0 <= max_iou <= 1:
        raise KernelError(f"iou_threshold is {max_iou}.", "Set it between 0 and 1.")
    eligible = ~(scores <= _read_optional_scalar(score_threshold, "score_threshold", np.nan)) & (
        scores == scores
    )
    first, second = np.split(boxes.swapaxes(1, 2), 2, 1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.asarray(minimum(first, second)), _compute_maximum(first, second)
    box_table = np.concatenate([low, high, (high - low)[:, :1] * (high - low)[:, 1:]], 1)
    selected = []
    for image, label in np.argwhere(eligible.any(2)):
        candidates = np.flatnonzero(eligible[image, label])
        order = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        selected += [
            (image, label, box) for box in _select_boxes(box_table[image], order, max_count, max_iou)
        ]
    return np.array(selected, np.int64).reshape(-1, 3)


def _allocate_pooled_output(x: Array, rois: Array, roi_columns: int, bins: Sequence[int]) -> Array:
    """Validate `x` and `rois`, and return zeros of shape [region, channel, *bins]."""
    if x.ndim != 4 or rois.ndim != 2 or rois.shape[1] != roi_columns:
        raise KernelError(
            f"X has shape {list(x.shape)} and rois {list(rois.shape)}.",
            f"Give X rank 4, and rois {roi_columns} columns.",
        )
    if not np.isfinite(np.asarray(to_compute_dtype(rois))).all():
        raise KernelError("rois holds infinity or NaN.", "Give finite coordinates.")
    check_tensor_size(shape := (len(rois), x.shape[1], *bins), 4)
    return np.zeros(shape, x.dtype)


def _compute_bin_taps(
    start: Array, bin_size: Array, bin_count: int, sample_count: int, size: int
) -> list[Tap]:
    """Return the linear taps of a region along one axis, each of shape [sample_count, bin_count].

    A sample at most one pixel outside the image reads the edge. A sample further outside reads zero.
    """
    sample_index, bin_index = np.indices((sample_count, bin_count), start.dtype, sparse=True)
    coordinates = start + bin_index * bin_size + (sample_index + 0.5) * bin_size / sample_count
    outside = (coordinates < -1) | (coordinates > size)
    return [
        (np.where(outside, -1, index), weight)
        for index, weight in compute_linear_taps(np.asarray(clamp(coordinates, 0, size - 1)))
    ]


def _compute_maximum(a: Array, b: Array) -> Array:
    return np.asarray(maximum(a, b))


@kernel("RoiAlign", opsets=(10, None))
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    /,
    *,
    node: Node,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    """Run RoiAlign. Mode "max" takes the largest weighted corner, as ONNX Runtime and onnx.reference do."""
    transforms = ("output_half_pixel", "half_pixel")
    transform = coordinate_transformation_mode or transforms[node.opset >= 16]
    is_half_pixel = validate_choice(transform, "coordinate_transformation_mode", transforms) == "half_pixel"
    combine: Callable[[Array, Array], Array] = (
        np.add if validate_choice(mode, "mode", ("avg", "max")) == "avg" else _compute_maximum
    )
    bins = resolve_per_axis_attribute((output_height, output_width), "output_height and output_width", 2, 1)
    y = _allocate_pooled_output(x, rois, 4, bins)
    sampler = Sampler(x)
    if batch_indices.shape != (len(rois),):
        raise KernelError(
            f"batch_indices has shape {list(batch_indices.shape)}.", "Give one for each region."
        )
    corners = (
        np.asarray(to_compute_dtype(rois)).reshape(-1, 2, 2)[..., ::-1] * spatial_scale - 0.5 * is_half_pixel
    )
    for region, (image, (start, end)) in enumerate(
        zip(normalize_indices(batch_indices, len(x), 0), corners, strict=True)
    ):
        bin_sizes = (end - start if is_half_pixel else np.asarray(clamp_min(end - start, 1))) / np.array(
            bins, start.dtype
        )
        sample_counts = [
            sampling_ratio if sampling_ratio > 0 else int(np.ceil(bin_size)) for bin_size in bin_sizes
        ]
        if min(sample_counts) < 1:
            continue
        check_tensor_size((*bins, *sample_counts, x.shape[1]), 4)
        row_taps, column_taps = map(
            _compute_bin_taps, start, bin_sizes, bins, sample_counts, x.shape[2:], strict=True
        )
        row_taps = [(index[:, None, :, None], weight[:, None, :, None]) for index, weight in row_taps]
        column_taps = [(index[:, None], weight[:, None]) for index, weight in column_taps]
        weighted_corners = sampler.iter_weighted_corners(image, (row_taps, column_taps))
        values = functools.reduce(combine, weighted_corners)
        count = sample_counts[0] * sample_counts[1]
        pooled = functools.reduce(combine, values.reshape(count, *values.shape[2:]))
        y[region] = np.moveaxis(pooled / count if mode == "avg" else pooled, -1, 0)
    return y


def _compute_bin_slices(first: int, last: int, bin_count: int, size: int) -> list[slice]:
    """Divide the inclusive range [first, last] into `bin_count` slices, clipped to [0, size)."""
    edges = np.arange(bin_count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / bin_count)
    starts, ends = (np.clip(to_indices(side) + first, 0, size) for side in (np.floor(edges), np.ceil(edges)))
    return list(map(slice, starts[:-1], ends[1:], strict=True))


@kernel("MaxRoiPool")
def max_roi_pool(
    x: Array, rois: Array, /, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    bins = resolve_per_axis_attribute(pooled_shape, "pooled_shape", 2, 1)
    y = _allocate_pooled_output(x, rois, 5, bins)
    x = np.asarray(to_compute_dtype(x))
    rois = np.asarray(to_compute_dtype(rois))
    scaled = (rois[:, 1:] * spatial_scale).astype(np.float64)
    corners = to_indices(np.trunc(scaled + np.copysign(0.5, scaled))).tolist()
    for region, image in enumerate(normalize_indices(to_indices(rois[:, 0]), len(x), 0)):
        left, top, right, bottom = corners[region]
        column_slices = _compute_bin_slices(left, right, bins[1], x.shape[3])
        for row, rows in enumerate(_compute_bin_slices(top, bottom, bins[0], x.shape[2])):
            for column, columns in enumerate(column_slices):
                if (patch := x[image, :, rows, columns]).size:
                    y[region, :, row, column] = reduce_max(patch, (1, 2))[:, 0, 0]
    return y
