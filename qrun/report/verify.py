"""Format the results of `qrun verify` for the terminal and as JUnit XML."""

from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from qrun.analysis.verification.verify import CaseResult
from qrun.errors import QrunError
from qrun.report.console import escape_text, format_quantity, print_error, print_line
from qrun.report.diff import (
    format_arithmetic_hint,
    format_check_lines,
    format_nan_matches,
    format_thresholds,
    format_tolerance,
)

_STATUS_LABELS = {
    "passed": ("ok    ", "green"),
    "failed": ("FAIL  ", "bold red"),
    "error": ("ERROR ", "bold red"),
}
# A case lists only this many failed outputs; --json is complete.
_MAX_LISTED_FAILURES = 5


def print_case(result: CaseResult) -> None:
    summary = f"  {_summarize_passed_case(result)}" if result.status == "passed" else ""
    print_line(_STATUS_LABELS[result.status], str(result.case), (summary, "dim"))
    for line in _format_details(result):
        print_line(f"      {line}")


def _summarize_passed_case(result: CaseResult) -> str:
    """Return what was compared, with the tolerance if the case passes only because of it."""
    checks = [check for data_set in result.data_sets for check in data_set.checks]
    diffs = [check.diff for check in checks]
    values = format_quantity(sum(diff.count for diff in diffs), "value")
    nan_matches = format_nan_matches(sum(diff.nan_matches for diff in diffs))
    max_error = max((diff.max_error or 0 for diff in diffs), default=0)
    if max_error and result.tolerance:
        thresholds = format_thresholds(threshold for check in checks for threshold in check.thresholds)
        error = thresholds or f"largest error {max_error:.3g}"
        return f"{values}, {error} ({format_tolerance(result.tolerance)}){nan_matches}"
    return f"{values} equal{nan_matches}"


def print_case_error(result: CaseResult) -> None:
    if result.error:
        print_error(QrunError(f"{result.case}: {result.error}", result.remedy or ""))


def _format_details(result: CaseResult) -> list[str]:
    """Return the lines that describe a case's failed outputs, its tolerance and its note."""
    failures = [
        (data_set.name, check)
        for data_set in result.data_sets
        for check in data_set.checks
        if not check.diff.passed
    ]
    lines = []
    for name, check in failures[:_MAX_LISTED_FAILURES]:
        first, *rest = format_check_lines(check)
        lines += [f"{name}, {first}", *rest]
    if len(failures) > _MAX_LISTED_FAILURES:
        lines.append(
            f"and {format_quantity(len(failures) - _MAX_LISTED_FAILURES, 'more output')}; --json lists all"
        )
    if failures and result.tolerance:
        lines.append(f"Tolerance: {format_tolerance(result.tolerance)}.")
    if hint := format_arithmetic_hint(result.matching_arithmetics, result.closest_arithmetic):
        lines.append(hint)
    return [*lines, result.note] if result.note else lines


def count_statuses(results: Sequence[CaseResult]) -> dict[str, int]:
    counts = Counter(result.status for result in results)
    return {"passed": counts["passed"], "failed": counts["failed"], "errors": counts["error"]}


def print_totals(results: Sequence[CaseResult]) -> None:
    passed, failed, errors = count_statuses(results).values()
    text = (
        f"{passed:,} passed"
        + f", {failed:,} failed" * bool(failed)
        + f", {errors:,} could not run" * bool(errors)
    )
    print_line((text, "bold red" if failed or errors else "bold green"))


def render_junit_xml(results: Sequence[CaseResult]) -> str:
    _, failed, errors = count_statuses(results).values()
    attributes = {
        "tests": str(len(results)),
        "failures": str(failed),
        "errors": str(errors),
        "time": f"{sum(result.elapsed_s for result in results):.3f}",
    }
    root = ElementTree.Element("testsuites", attributes)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "qrun verify", "skipped": "0", **attributes})
    for result in results:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname="qrun.verify",
            name=escape_text(result.case),
            time=f"{result.elapsed_s:.3f}",
        )
        case.set("assertions", str(sum(len(data_set.checks) for data_set in result.data_sets)))
        if result.status != "passed":
            lines = [
                escape_text(line) for line in (result.error, result.remedy, *_format_details(result)) if line
            ]
            tag = "failure" if result.status == "failed" else "error"
            ElementTree.SubElement(case, tag, message=lines[0]).text = "\n".join(lines)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"
