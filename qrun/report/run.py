"""Format the results of `qrun MODEL` for the terminal."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from qrun.analysis.verification.arithmetic_hints import ArithmeticHint
from qrun.analysis.verification.coverage import Coverage
from qrun.analysis.verification.output_summary import OutputSummary, RankedClass
from qrun.analysis.verification.run import SampleResult, Timings
from qrun.analysis.verification.tolerances import CheckTolerance
from qrun.graph.text_inputs import is_cache_name
from qrun.numerics.tensor_like import Array
from qrun.report.console import format_quantity, get_terminal_width, print_line
from qrun.report.diff import format_arithmetic_hint, format_check_lines, format_tolerance, format_value

# These limits keep the terminal output short; --json and --save are complete.
_MAX_INPUTS = 4
_MAX_DETAILED_OUTPUTS = 16
_MIN_OMITTED_CACHE_OUTPUTS = 4
_MAX_PRINTED_ELEMENTS = 200
_MAX_MAP_ENTRIES = 20
_MAX_TOP_K_ROWS = 8
_MAX_TIMED_NODES = 10


def _select_omitted_names(outputs: Sequence[OutputSummary]) -> list[str]:
    """Return the names of the KV cache outputs, if there are enough to omit and another output remains."""
    if len(outputs) <= _MIN_OMITTED_CACHE_OUTPUTS:  # This saves compiling the patterns of the names.
        return []
    names = [output.name for output in outputs if is_cache_name(output.name)]
    return names if _MIN_OMITTED_CACHE_OUTPUTS <= len(names) < len(outputs) else []


def print_sample(result: SampleResult, show_name: bool) -> None:
    if show_name:
        print_line((result.name, "bold underline"))
    for info in result.inputs[:_MAX_INPUTS]:
        type_text = info.kind if info.shape is None else f"{info.dtype} {list(info.shape)}"
        print_line((f"input  {info.name}  {type_text}", "dim"))
    if len(result.inputs) > _MAX_INPUTS:
        print_line((f"and {format_quantity(len(result.inputs) - _MAX_INPUTS, 'more input')}", "dim"))
    omitted_names = _select_omitted_names(result.outputs)
    outputs = [output for output in result.outputs if output.name not in omitted_names]
    for index, output in enumerate(outputs):
        print_line("output ", (output.name, "bold"), f"  {_format_type(output)}")
        if statistics := _format_statistics(output):
            print_line(f"  {statistics}")
        if index == 0 or len(outputs) <= _MAX_DETAILED_OUTPUTS:
            for line in _format_top_k_lines(output) or _format_value_lines(output):
                print_line(f"  {line}")
    if omitted_names:
        name_range = f"{omitted_names[0]} to {omitted_names[-1]}"
        print_line((f"and {len(omitted_names):,} KV cache outputs, {name_range}", "dim"))
    if omitted_names or len(outputs) > _MAX_DETAILED_OUTPUTS:
        print_line(("Choose outputs with --outputs NAME to see their values.", "dim"))
    _print_checks(result, include_passed=True)


def print_sample_summary(result: SampleResult) -> None:
    """Print a one-line summary of the first output, followed by the failed checks."""
    output = result.outputs[0]
    if output.top and len(output.top) == 1:
        summary = ", ".join(f"{_format_class(ranked)} ({ranked.value:.6g})" for ranked in output.top[0])
    else:
        summary = f"{output.name}  {_format_statistics(output) or _format_type(output)}"
    print_line((result.name, "bold"), f"  {summary}")
    _print_checks(result, include_passed=False)


def _print_checks(result: SampleResult, include_passed: bool) -> None:
    for check in result.checks:
        if include_passed or not check.diff.passed:
            first, *details = format_check_lines(check)
            print_line(("ok   ", "green") if check.diff.passed else ("FAIL ", "bold red"), first)
            for line in details:
                print_line(f"     {line}")


def print_saved_path(path: str) -> None:
    print_line(f"Saved {path}")


def print_verdict(
    sample_count: int,
    failed_count: int,
    coverage: Coverage,
    tolerance: CheckTolerance,
    hint: ArithmeticHint,
) -> None:
    if failed_count:
        verdict = (
            "FAILED"
            if sample_count == 1
            else f"FAILED: {failed_count:,} of {sample_count:,} samples mismatch"
        )
    else:
        verdict = "PASSED" if sample_count == 1 else f"PASSED: all {sample_count:,} samples match"
    compared = f"{len(coverage.compared_outputs):,} of {format_quantity(coverage.output_count, 'output')}"
    if coverage.other_tensors:
        compared += f" and {format_quantity(len(coverage.other_tensors), 'other tensor')}"
    print_line(
        (verdict, "bold red" if failed_count else "bold green"),
        f" ({format_tolerance(tolerance)}). Compared {compared}: "
        f"{format_quantity(coverage.value_count, 'value')}, {coverage.nan_matches:,} matched as NaN.",
    )
    if hint_text := format_arithmetic_hint(hint.matching, hint.closest):
        print_line("For the first failed sample: " if failed_count > 1 else "", hint_text)


def _format_type(output: OutputSummary) -> str:
    if output.keys:
        return f"map of {format_quantity(len(output.keys), f'{output.dtype} value')}"
    return "empty" if output.shape is None else f"{output.dtype} {list(output.shape)}"


def _format_statistics(output: OutputSummary) -> str:
    parts = []
    if output.mean is not None:
        low, high = (
            f"{bound:.6g}" if "float" in str(output.dtype) else bound for bound in (output.min, output.max)
        )
        parts.append(f"min {low}  max {high}  mean {output.mean:.6g}  std {output.std:.6g}")
    if output.not_finite:
        parts.append(f"{output.not_finite:,} NaN or infinite")
    return "  ".join(parts)


def _format_value_lines(output: OutputSummary) -> list[str]:
    values = output.values
    if values is None or not values.size:
        return []
    if output.keys:
        return _format_map_lines(output.keys, values)
    # `array2string` aligns columns only for built-in dtypes, not for those of ml_dtypes.
    if values.dtype.kind == "V" or values.dtype.name == "float8_e5m2":
        values = values.astype(np.float32 if "float" in values.dtype.name else np.int8)
    edge_items = 3 if sum(size > 1 for size in values.shape) < 3 else 2
    text = np.array2string(
        values,
        max_line_width=max(get_terminal_width() - 2, 20),
        precision=6,
        threshold=_MAX_PRINTED_ELEMENTS,
        edgeitems=edge_items,
    )
    return [line for line in text.splitlines() if line]


def _format_map_lines(keys: Sequence[int | str], values: Array) -> list[str]:
    key_texts = [repr(key) for key in keys[:_MAX_MAP_ENTRIES]]
    width = max(map(len, key_texts))
    lines = [
        f"{key_text:>{width}}: {repr(value) if values.dtype.hasobject else format_value(value)}"
        for key_text, value in zip(key_texts, values, strict=False)
    ]
    if len(keys) > len(lines):
        lines.append(f"... {format_quantity(len(keys) - len(lines), 'more key')}")
    return lines


def _format_class(ranked: RankedClass) -> str:
    return f"{ranked.index} {ranked.label}" if ranked.label else str(ranked.index)


def _format_top_k_lines(output: OutputSummary) -> list[str]:
    """Return the top-k classes of each row of `output`, omitting the middle rows of a long output."""
    rows = output.top or []
    lines = []
    for row_index, row in enumerate(rows):
        if _MAX_TOP_K_ROWS - 1 <= row_index < len(rows) - 1:  # Keep the last row: it predicts the next token.
            lines += (
                [f"... {format_quantity(len(rows) - _MAX_TOP_K_ROWS, 'more row')}"]
                if row_index == _MAX_TOP_K_ROWS - 1
                else []
            )
            continue
        lines += [f"row {row_index}"] if len(rows) > 1 else []
        values = [format_value(ranked.value) for ranked in row]
        width = max(map(len, values))
        index_width = len(str(max(ranked.index for ranked in row)))
        for rank, (ranked, value) in enumerate(zip(row, values, strict=True), 1):
            prefix = f"{rank:>{len(str(len(row)))}}. class {ranked.index:<{index_width}}"
            lines.append(f"{prefix}  {value:>{width}}  {ranked.label or ''}".rstrip())
    return lines


def print_timings(timings: Timings) -> None:
    print_line()
    print_line(
        f"load {timings.load_ms:,.1f} ms, first run {timings.first_run_ms:,.1f} ms, ",
        (f"each later run {timings.run_ms:,.3f} ms", "bold"),
    )
    total_ms = math.fsum(step.elapsed_ms for step in timings.steps) or 1
    print_line((f"{'ms':>9}  Share  Backend  Slowest nodes", "bold"))
    times_ms: dict[tuple[str, str, str], float] = defaultdict(float)
    for step in timings.steps:  # A node may take several steps.
        times_ms[step.backend, "".join(step.nodes[:1]), step.op_type] += step.elapsed_ms
    for (backend, name, op_type), time_ms in sorted(times_ms.items(), key=lambda item: -item[1])[
        :_MAX_TIMED_NODES
    ]:
        print_line(f"{time_ms:9.3f}  {time_ms / total_ms:5.0%}  {backend:7}  {name} ", (op_type, "dim"))
