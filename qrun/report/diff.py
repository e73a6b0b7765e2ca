"""Format the differences between actual and expected tensors."""

import math
from collections.abc import Iterable, Sequence

from qrun.analysis.metrics import Diff
from qrun.analysis.verification.arithmetic_hints import ArithmeticDistance
from qrun.analysis.verification.tensor_check import Check, Threshold
from qrun.analysis.verification.tolerances import CheckTolerance
from qrun.report.console import escape_text, format_quantity

_THRESHOLD_TEMPLATES = {
    "sqnr_db": "SQNR {:.2f} dB",
    "cosine": "cosine {:.6f}",
    "top_k": "highest classes agree in {:.2%} of rows",
}


def format_value(value: object) -> str:
    """Return `value` with the fewest digits that distinguish it from every other value of its dtype."""
    return repr(value) if isinstance(value, str) else str(value)


def format_tolerance(tolerance: CheckTolerance) -> str:
    if tolerance.has_thresholds:
        limits = (
            ("SQNR at least {:g} dB", tolerance.min_sqnr_db),
            ("cosine at least {}", tolerance.min_cosine),
            ("same top {:,}", tolerance.top_k),
        )
        return ", ".join(template.format(limit) for template, limit in limits if limit is not None)
    float_tolerance = "bit-exact" if tolerance.exact else f"rtol {tolerance.rtol:g}, atol {tolerance.atol:g}"
    return float_tolerance + (f", quantized values within {tolerance.steps:,} LSB" if tolerance.steps else "")


def format_thresholds(thresholds: Iterable[Threshold]) -> str:
    """Return the lowest value of each metric among `thresholds`."""
    descending = sorted(thresholds, key=lambda threshold: -threshold.value)
    lowest = {threshold.metric: threshold for threshold in descending}
    return ", ".join(
        template.format(lowest[metric].value) + ("" if lowest[metric].passed else " (too low)")
        for metric, template in _THRESHOLD_TEMPLATES.items()
        if metric in lowest
    )


def format_nan_matches(nan_matches: int) -> str:
    """Return a clause to append to a verdict, which is empty if `nan_matches` is 0."""
    return f", {nan_matches:,} matched as NaN" if nan_matches else ""


def format_check_lines(check: Check) -> list[str]:
    """Return the verdict line of `check`, followed on a mismatch by the magnitude and indices of errors."""
    diff = check.diff
    name = escape_text(check.output)
    if diff.problem:
        return [f"{name}: {diff.problem}"]
    if check.thresholds:
        return [f"{name}: {format_thresholds(check.thresholds)}{format_nan_matches(diff.nan_matches)}"]
    lsb = "" if check.max_error_lsb is None else f" ({check.max_error_lsb:.3g} LSB)"
    if diff.passed:
        verdict = f"within tolerance, largest error {diff.max_error:.3g}{lsb}" if diff.max_error else "equal"
        return [
            f"{name}: {format_quantity(diff.count, 'value')} {verdict}{format_nan_matches(diff.nan_matches)}"
        ]
    percentage = f"{100 * diff.differing / diff.count:.3g}%"
    lines = [f"{name}: {diff.differing:,} of {format_quantity(diff.count, 'value')} differ ({percentage})"]
    if magnitude := _format_error_magnitude(diff, lsb):
        lines.append(f"  {magnitude}")
    if diff.differing > len(diff.worst):
        index_ranges = ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in diff.region)
        lines.append(f"  first at {list(diff.first or ())}, all within [{index_ranges}]; largest errors:")
    return lines + [
        f"  at {list(worst.index)}: got {format_value(worst.actual)}, expected {format_value(worst.expected)}"
        for worst in diff.worst
    ]


def _format_error_magnitude(diff: Diff, lsb: str) -> str:
    if diff.max_error is None:
        return ""
    largest = f"largest error {diff.max_error:{',' if isinstance(diff.max_error, int) else '.6g'}}{lsb}"
    if diff.sqnr_db is None or not math.isfinite(diff.sqnr_db):
        return largest
    return f"{largest}, SQNR {diff.sqnr_db:.1f} dB, cosine {diff.cosine:.6f}"


def format_arithmetic_hint(matching: Sequence[str], closest: ArithmeticDistance | None) -> str:
    """Name the arithmetics that match or, without any, the closest one. The result may be empty."""
    if matching:
        alternatives = " or ".join(filter(None, (", ".join(matching[:-1]), matching[-1])))
        return f"The expected values match --arithmetic {alternatives}."
    if closest is None:
        return ""
    sqnr = f", SQNR {closest.sqnr_db:.1f} dB" if math.isfinite(closest.sqnr_db) else ""
    return (
        f"No arithmetic matches. The closest is {closest.arithmetic}: "
        f"{closest.differing:,} of {format_quantity(closest.count, 'value')} differ{sqnr}."
    )
