"""Format the result of `qrun repair` for the terminal. The HTML report shares its text."""

from collections.abc import Iterator
from pathlib import Path

from qrun.analysis.repair.edits import METHODS
from qrun.analysis.repair.results import ModelSummary, RepairResult, SearchStep
from qrun.report.compare import format_decibels, format_divergence, format_part, format_percentage
from qrun.report.console import create_table, escape_text, format_quantity, print_line, stdout_console
from qrun.report.units import format_bytes, format_milliseconds

# These limits keep the report on one screen; --json and --html are complete.
_MAX_CHANGES_PER_METHOD = 3
_MAX_OUTPUTS = 4
_MAX_NAME_LENGTH = 33


def format_samples(result: RepairResult) -> str:
    unit = result.sample_unit
    searched = format_quantity(result.search_samples, unit)
    if not result.reserved_samples:
        return f"Searched and measured on {searched}."
    reserved = format_quantity(result.reserved_samples, f"other {unit}")
    return f"Searched on {searched}, and measured on {reserved}."


def format_verdict(result: RepairResult) -> str:
    if result.status == "sound":
        reason = "is sound" if result.target_sqnr_db is None else "is sound: it meets the target"
        return f"The model {reason}, so it is left unchanged."
    if result.status == "not_improved":
        return "No change within the limits made the model better, so it is left unchanged."
    before, after = (format_quality(summary) for summary in (result.before, result.after))
    measure = "KL divergence" if result.metric == "kl_divergence" else "SQNR"
    return f"{measure} {before} -> {after}, with {format_quantity(len(result.changes), 'change')}."


def format_quality(summary: ModelSummary | SearchStep) -> str:
    if summary.kl_divergence is None:
        return format_decibels(summary.sqnr_db)
    return format_divergence(summary.kl_divergence)


def format_target(result: RepairResult) -> str:
    """Return the sentence on `--target-sqnr`, or "" if it was not given."""
    if result.target_sqnr_db is None:
        return ""
    target = f"The target of {result.target_sqnr_db:g} dB"
    if result.passed:
        return f"{target} is met."
    if not result.reserved_samples and result.after.sqnr_db >= result.target_sqnr_db:
        return f"{target} is not verified, since no sample is reserved. Pass more samples."
    return f"{target} is missed. Lower it, or allow a larger size or more methods."


def list_summary_rows(result: RepairResult, max_outputs: int | None = None) -> Iterator[tuple[str, str, str]]:
    """Yield the label of each figure, with its text before and after. The worst outputs come first."""
    before = result.before
    after = result.after
    if result.metric == "kl_divergence":
        yield "KL divergence", format_quality(before), format_quality(after)
    pairs = sorted(zip(before.outputs, after.outputs, strict=True), key=lambda pair: pair[0].sqnr_db)
    for old, new in pairs[:max_outputs]:
        yield f"SQNR of {old.name}", format_decibels(old.sqnr_db), format_decibels(new.sqnr_db)
        for old_part, new_part in zip(old.parts, new.parts, strict=True):
            yield (
                f"  {format_part(old_part)}",
                format_decibels(old_part.sqnr_db),
                format_decibels(new_part.sqnr_db),
            )
        if old.top1_agreement is not None:
            yield (
                "  Top-1 agreement",
                format_percentage(old.top1_agreement),
                format_percentage(new.top1_agreement),
            )
    yield "Size", format_bytes(before.size_bytes), format_bytes(after.size_bytes)
    layers = [f"{summary.integer_layers:,} of {result.layers:,}" for summary in (before, after)]
    yield "Integer layers (up to 8 bits)", layers[0], layers[1]
    yield "Latency (ms)", format_milliseconds(before.latency_ms), format_milliseconds(after.latency_ms)


def print_repair(result: RepairResult, output_path: Path) -> None:
    print_line(format_samples(result))
    if result.changes:
        _print_changes(result)
    table = create_table("", *((">Before", ">After") if result.changes else (">Model",)))
    for row in list_summary_rows(result, _MAX_OUTPUTS):
        table.add_row(*map(escape_text, row[: len(table.columns)]))
    stdout_console.print()
    stdout_console.print(table)
    stdout_console.print()
    for note in result.notes:
        print_line(("note: ", "yellow"), note)
    print_line((format_verdict(result), "bold"))
    if target := format_target(result):
        print_line((target, "green" if result.passed else "bold red"))
    data_suffix = f" and {output_path.name}.data" if result.uses_external_data else ""
    print_line(f"Wrote {output_path}{data_suffix}.")


def _print_changes(result: RepairResult) -> None:
    table = create_table("Method", "Tensor or layer", "Change")
    for method in METHODS:
        changes = [change for change in result.changes if change.method == method]
        # A row that says "1 more" would take the place of the change itself.
        shown = changes[: _MAX_CHANGES_PER_METHOD + (len(changes) == _MAX_CHANGES_PER_METHOD + 1)]
        for index, change in enumerate(shown):
            name = escape_text(change.name)
            shortened = name if len(name) <= _MAX_NAME_LENGTH else f"..{name[2 - _MAX_NAME_LENGTH :]}"
            table.add_row("" if index else method, shortened, change.description)
        if len(shown) < len(changes):
            table.add_row("", f"and {len(changes) - len(shown):,} more", "")
    stdout_console.print()
    stdout_console.print(table)
