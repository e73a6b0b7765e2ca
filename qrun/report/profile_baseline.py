"""Format the comparison of a profile with its baseline for the terminal."""

from qrun.analysis.profiling.baseline import BaselineComparison
from qrun.report.console import escape_text, print_line
from qrun.report.named_rows import print_named_rows
from qrun.report.units import format_milliseconds


def print_comparison(comparison: BaselineComparison, time_ms: float, node_limit: int) -> None:
    """Print the `node_limit` largest changes, or all if it is 0, and then the verdict."""
    rows = [
        (
            escape_text(node.name),
            escape_text(node.op_type),
            "new" if node.baseline_ms is None else format_milliseconds(node.baseline_ms),
            "removed" if node.time_ms is None else format_milliseconds(node.time_ms),
            f"{node.change_ms:+,.3f}",
            f"{node.time_ms / node.baseline_ms:,.2f}" if node.baseline_ms and node.time_ms else "-",
        )
        for node in comparison.nodes[: node_limit or None]
    ]
    print_named_rows([("Largest changes", "Operator", "Baseline ms", "ms", "Change", "Ratio"), *rows], 1)
    print_line()
    for difference in comparison.differences:
        print_line((f"The settings differ: {difference}.", "yellow"))
    low, high = comparison.interval_percent
    print_line(
        f"{format_milliseconds(time_ms)} ms against {format_milliseconds(comparison.baseline_ms)} ms: ",
        (f"{comparison.change_percent:+,.1f}%", "bold"),
        f" (95% confidence: {low:+,.1f}% to {high:+,.1f}%)",
    )
    if comparison.is_noisy:
        print_line(("The machine is too noisy to judge the median.", "yellow"))
        cpu_change = comparison.cpu_change_percent
        print_line(
            f"The fastest run changed by {comparison.fastest_change_percent:+,.1f}%",
            "." if cpu_change is None else f", and the CPU time by {cpu_change:+,.1f}%.",
        )
    if comparison.passed is not None:
        verdict = ("PASSED", "bold green") if comparison.passed else ("FAILED", "bold red")
        print_line(verdict, f" (--max-regression {comparison.max_regression_percent:g})")
