"""Check one tensor: elementwise, in LSB if it is dequantized, or against thresholds for the whole tensor."""

import math
from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.metrics import EXACT, Diff, Tolerance, diff_tensors
from qrun.analysis.verification.dequantized_tensors import describe_dequantized_tensor
from qrun.analysis.verification.output_summary import reshape_to_class_scores
from qrun.analysis.verification.tolerances import CheckTolerance
from qrun.graph.dtypes import is_float, is_integer
from qrun.graph.ir import Graph
from qrun.numerics.tensor_like import Array
from qrun.passes.qdq_patterns import find_quant_param_names


@dataclass(frozen=True)
class Threshold:
    """`metric` is "sqnr_db", "cosine" or "top_k", the fraction of rows whose highest classes agree."""

    metric: str
    value: float
    minimum: float
    passed: bool


@dataclass(frozen=True)
class Check:
    """The result of comparing one tensor. For an element of a sequence, `output` is `name[index]`.

    If there are `thresholds`, they decide `diff.passed`. `max_error_lsb` is the largest error of a
    dequantized tensor that is compared in LSB.
    """

    output: str
    diff: Diff
    thresholds: tuple[Threshold, ...] = ()
    max_error_lsb: float | None = None


def check_tensor(graph: Graph, name: str, actual: Array, expected: Array, tolerance: CheckTolerance) -> Check:
    """Compare `actual` with `expected` as values of the tensor `name`, which may be absent from `graph`."""
    diff = diff_tensors(actual, expected, tolerance)
    if diff.problem or not diff.max_error:
        return Check(name, diff)
    # Thresholds exclude non-finite values, and mean nothing for indices and labels.
    is_numeric = is_float(actual.dtype) or (is_integer(actual.dtype) and actual.itemsize <= 2)
    if tolerance.has_thresholds and is_numeric and diff.max_error < math.inf:
        if is_integer(actual.dtype) and (zero_point := _find_zero_point(graph, name)):
            centered = diff_tensors(
                actual.astype(np.int32) - zero_point, expected.astype(np.int32) - zero_point
            )
            diff = replace(diff, sqnr_db=centered.sqnr_db, cosine=centered.cosine)
        if thresholds := _measure_thresholds(actual, expected, diff, tolerance):
            return Check(name, replace(diff, passed=all(each.passed for each in thresholds)), thresholds)
    if tolerance.steps and is_float(actual.dtype) and (scale := _find_scale(graph, name, actual)) is not None:
        return _check_in_lsb(name, actual, expected, scale, diff, tolerance)
    return Check(name, diff)


def _find_zero_point(graph: Graph, name: str) -> int:
    """Return the zero point of the quantized tensor `name` if it is one constant, and otherwise 0."""
    zero_point = graph.constants.get(find_quant_param_names(graph).get(name, ("", ""))[1])
    return int(zero_point.item()) if zero_point is not None and zero_point.size == 1 else 0


def _find_scale(graph: Graph, name: str, values: Array) -> Array | None:
    """Return the scale of the dequantized tensor `name`, which broadcasts against its `values`."""
    tensor = describe_dequantized_tensor(graph, name)
    if tensor is None:
        return None
    if tensor.is_per_tensor or tensor.movements:  # The smallest scale is safe in every channel.
        return np.asarray(tensor.scale.min(), np.float64)
    return tensor.scale.astype(np.float64).reshape(-1, *[1] * (values.ndim - 1 - tensor.axis % values.ndim))


def _check_in_lsb(
    name: str, actual: Array, expected: Array, scale: Array, diff: Diff, tolerance: CheckTolerance
) -> Check:
    """Accept the errors that round to at most `tolerance.steps` LSB. `diff` is under the float rule."""
    with np.errstate(invalid="ignore"):
        errors_lsb = np.abs(actual.astype(np.float64) - expected.astype(np.float64)) / scale
    # The default rtol would accept many LSB of a 16-bit tensor, so only a chosen one also applies.
    has_default_float_rule = (tolerance.rtol, tolerance.atol) == (Tolerance.rtol, Tolerance.atol)
    remaining = diff_tensors(
        np.where(errors_lsb < tolerance.steps + 0.5, expected, actual),
        expected,
        EXACT if has_default_float_rule else tolerance,
    )
    return Check(
        name,
        replace(remaining, max_error=diff.max_error, sqnr_db=diff.sqnr_db, cosine=diff.cosine),
        max_error_lsb=float(np.nan_to_num(errors_lsb, posinf=np.inf).max()),
    )


def _measure_thresholds(
    actual: Array, expected: Array, diff: Diff, tolerance: CheckTolerance
) -> tuple[Threshold, ...]:
    """Return the thresholds of `tolerance` that apply to this tensor."""
    measurements = [
        ("sqnr_db", diff.sqnr_db, tolerance.min_sqnr_db),
        ("cosine", diff.cosine, tolerance.min_cosine),
    ]
    if tolerance.top_k is not None:
        measurements.append(("top_k", _measure_top_k_agreement(actual, expected, tolerance.top_k), 1.0))
    return tuple(
        Threshold(metric, value, minimum, value >= minimum)
        for metric, value, minimum in measurements
        if value is not None and minimum is not None
    )


def _measure_top_k_agreement(actual: Array, expected: Array, top_k: int) -> float | None:
    """Return the fraction of rows whose `top_k` highest classes are the expected ones, in any order.

    Any of the classes that tie in `expected` will do. With at most `top_k` classes the check could not fail,
    so the result is None.
    """
    actual_rows, expected_rows = (reshape_to_class_scores(x.astype(np.float64)) for x in (actual, expected))
    if actual_rows is None or expected_rows is None or actual_rows.shape[1] <= top_k:
        return None
    classes = np.argsort(-actual_rows, axis=1, kind="stable")[:, :top_k]
    chosen_scores = np.sort(-np.take_along_axis(expected_rows, classes, axis=1), axis=1)
    highest_scores = np.sort(np.partition(-expected_rows, top_k - 1, axis=1)[:, :top_k], axis=1)
    return float((chosen_scores == highest_scores).all(axis=1).mean())
