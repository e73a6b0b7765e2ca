"""The terminal report of `qrun eval`, and the table that its HTML page shares."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from qrun.analysis.evaluation.results import Evaluation, FlippedSample, ModelEvaluation
from qrun.report.console import escape_text, format_quantity, print_line
from qrun.report.units import format_bytes, format_milliseconds, format_percent, format_ratio

_MAX_LISTED_SAMPLES = 5
_MAX_TEXT_LENGTH = 60


@dataclass(frozen=True)
class Column:
    """A column that shows the field `key` of `ModelEvaluation`."""

    title: str
    key: str
    format_value: Callable[..., str]

    def get_value(self, model: ModelEvaluation) -> float | None:
        return getattr(model, self.key)

    def format_cell(self, model: ModelEvaluation) -> str:
        value = self.get_value(model)
        return "-" if value is None else self.format_value(value)


SIZE_COLUMN = Column("Size", "size_bytes", format_bytes)
LATENCY_COLUMN = Column("Latency", "latency_ms", lambda value: f"{format_milliseconds(value)} ms")
_QUALITY_COLUMNS = (
    Column("Top-1", "accuracy", format_percent),
    Column("Top-5", "top5_accuracy", format_percent),
    Column("Perplexity", "perplexity", "{:.5g}".format),
    Column("KL", "kl_divergence", "{:.4g}".format),
    Column("Agreement", "top1_agreement", format_percent),
    Column("Mean cosine", "mean_cosine", format_ratio),
    Column("Worst", "min_cosine", format_ratio),
    Column("Neighbors", "neighbor_agreement", format_percent),
)


def list_rows(result: Evaluation) -> list[ModelEvaluation]:
    return [*filter(None, [result.reference]), *result.models]


def select_columns(result: Evaluation) -> list[Column]:
    """Return the columns that have values. The first is the main measure of quality."""
    columns = [column for column in _QUALITY_COLUMNS if column.get_value(result.models[0]) is not None]
    return [*columns, SIZE_COLUMN, LATENCY_COLUMN]


def format_scope(result: Evaluation) -> str:
    if result.token_count is None:
        return f"output {result.output!r}, {format_quantity(result.sample_count, 'sample')}"
    windows = format_quantity(result.sample_count, "window")
    return f"output {result.output!r}, {format_quantity(result.token_count, 'predicted token')} in {windows}"


def format_class(index: int | None, class_names: Mapping[int, str]) -> str:
    return "NaN" if index is None else class_names.get(index, str(index))


def format_findings(result: Evaluation, model: ModelEvaluation) -> list[str]:
    """Return sentences on how `model` differs from the reference."""
    sentences = []
    samples = format_quantity(result.sample_count, "sample")
    if model.non_finite_count:
        sentences.append(f"{model.non_finite_count:,} of {samples} gave NaN or infinite values.")
    if model.accuracy_difference is not None and model.accuracy_difference_interval:
        low, high = (f"{100 * bound:+.2f}" for bound in model.accuracy_difference_interval)
        sentences.append(
            f"Top-1 changes by {_format_points(model.accuracy_difference)} points "
            f"(95% confidence interval {low} to {high})."
        )
    if model.flipped_samples is not None:
        outcome = ""
        if model.flipped_samples and model.lost_count is not None:
            outcome = f": {model.lost_count:,} became wrong, {model.gained_count:,} became correct"
        sentences.append(f"{len(model.flipped_samples):,} of {samples} flipped{outcome}.")
    if model.perplexity is not None and model.quality_drop is not None:
        sentences.append(f"Perplexity changes by {_format_points(model.quality_drop)}%.")
    if model.min_cosine_index is not None and model.min_cosine != 1:
        sentences.append(f"The worst cosine is that of sample {model.min_cosine_index}.")
    return sentences


def format_verdict(result: Evaluation, max_drop: float) -> tuple[bool, str]:
    """Return whether every model is within `max_drop`, and a sentence that says so."""
    first = result.models[0]
    if first.perplexity is not None:
        measure = "rise in perplexity"
    elif first.mean_cosine is not None:
        measure = "drop in mean cosine"
    else:
        measure = "drop in agreement" if first.accuracy is None else "drop in top-1 accuracy"
    limit = f"{100 * max_drop:g}%"
    failures = result.find_models_above(max_drop)
    if not failures:
        return True, f"the {measure} is within {limit} for every model."
    clauses = [f"{model.model} gives NaN or infinite values" for model in failures if model.non_finite_count]
    if names := ", ".join(
        f"{model.model} ({100 * (model.quality_drop or 0):.4g}%)"
        for model in failures
        if not model.non_finite_count
    ):
        clauses.append(f"the {measure} exceeds {limit} for {names}")
    return False, "; ".join(clauses) + "."


def print_evaluation(
    result: Evaluation, class_names: Mapping[int, str], max_drop: float | None, is_task_inferred: bool
) -> None:
    origin = " (inferred)" if is_task_inferred else ""
    print_line("Task: ", (result.task, "bold"), f"{origin}; {format_scope(result)}")
    print_line()
    _print_table(result)
    for model in result.models:
        if findings := format_findings(result, model):
            print_line()
            print_line((model.model, "bold"))
        for sentence in findings:
            print_line("  ", sentence)
        flipped_samples = model.flipped_samples or []
        for sample in flipped_samples[:_MAX_LISTED_SAMPLES]:
            _print_flipped_sample(sample, class_names)
        if len(flipped_samples) > _MAX_LISTED_SAMPLES:
            print_line(
                (f"    and {len(flipped_samples) - _MAX_LISTED_SAMPLES:,} more; --json lists all", "dim")
            )
    if max_drop is not None:
        passed, sentence = format_verdict(result, max_drop)
        print_line()
        print_line(("PASSED: ", "bold green") if passed else ("FAILED: ", "bold red"), sentence)


def _print_table(result: Evaluation) -> None:
    """Print one unwrapped line per model, so that no figure or path is cut in a narrow terminal or a log."""
    from rich.cells import cell_len

    columns = select_columns(result)
    rows = [["Model", *(column.title for column in columns)]]
    for model in list_rows(result):
        name = escape_text(model.model) + " (reference)" * (model is result.reference)
        rows.append([name, *(column.format_cell(model) for column in columns)])
    name_width, *widths = (max(map(cell_len, cells)) for cells in zip(*rows, strict=True))
    for index, (name, *cells) in enumerate(rows):
        figures = "".join(cell.rjust(width + 2) for cell, width in zip(cells, widths, strict=True))
        print_line((name + " " * (name_width - cell_len(name)) + figures, "" if index else "bold"))


def _print_flipped_sample(sample: FlippedSample, class_names: Mapping[int, str]) -> None:
    change = " -> ".join(
        format_class(index, class_names) for index in (sample.reference_prediction, sample.prediction)
    )
    target = "" if sample.target is None else f", target {format_class(sample.target, class_names)}"
    text = sample.text or ""
    excerpt = text if len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 3] + "..."
    print_line(f"    {sample.name}: {change}{target}", (f"  {excerpt}" if excerpt else "", "dim"))


def _format_points(fraction: float) -> str:
    """Return `fraction` in percent with its sign, and with enough digits that only 0 looks like 0."""
    points = 100 * fraction
    if not points or not math.isfinite(points):
        return f"{points:g}"
    return f"{points:+.2f}" if abs(points) >= 0.01 else f"{points:+.1g}"
