"""Format the result of `qrun compare` for the terminal. The HTML report shares its text."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from qrun.analysis.repair.results import DEFAULT_GOAL_DB
from qrun.analysis.sensitivity.results import Comparison, Finding, OutputQuality, PartQuality, Repair
from qrun.report.console import create_table, escape_text, format_quantity, print_line, stdout_console

CAUSE_LABELS = {
    "narrow": "range too narrow",
    "wide": "range too wide",
    "outliers": "outliers",
    "channels": "uneven channels",
    "mismatch": "wrong quantized values",
    "rounding": "rounding",
}
# These limits keep the report on one screen; --json is complete.
_MAX_NAMES = 3
_MAX_EXPLANATIONS = 3
_MAX_OUTPUTS = 6
_MIN_NAME_WIDTH = 12
# A gain below 3 dB removes less than half of the noise power.
_SMALL_GAIN_DB = 3


def format_decibels(value: float) -> str:
    return "exact" if value == math.inf else "-" if math.isnan(value) else f"{value:.1f} dB"


def format_divergence(value: float) -> str:
    """Return a KL divergence with three significant digits."""
    return f"{value:#.3g}" if 0.001 <= value < 100 else f"{value:.1e}" if value else "0"


def format_part(part: PartQuality) -> str:
    """Return the NumPy index of `part` in its output, such as "[:, 4:84]"."""
    return f"[{':, ' * part.axis}{part.start}:{part.stop}]"


def format_percentage(fraction: float | None) -> str:
    if fraction is None:
        return "-"
    return "<0.1%" if 0 < fraction < 0.001 else f"{fraction:.1%}" if 0 < fraction < 0.1 else f"{fraction:.0%}"


def _format_file_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.2f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:,.1f} kB"


def format_matching(result: Comparison) -> str:
    matching = result.matching
    return (
        f"Matched {matching.matched_tensors:,} of {format_quantity(matching.tensors, 'tensor')} and "
        f"{matching.matched_layers:,} of {format_quantity(matching.layers, 'quantized layer')}."
    )


def format_mixed_precision(result: Comparison, mixed_precision: Repair) -> str:
    """Return the error and the file size before and after the mixed-precision conversion."""
    error_change = f"{format_decibels(result.sqnr_db)} -> {format_decibels(mixed_precision.sqnr_db)}"
    if result.kl_divergence is not None and mixed_precision.kl_divergence is not None:
        divergences = map(format_divergence, (result.kl_divergence, mixed_precision.kl_divergence))
        error_change = f"KL divergence {' -> '.join(divergences)}"
    size_change = " -> ".join(
        map(_format_file_size, (mixed_precision.bytes_before, mixed_precision.bytes_after))
    )
    growth = mixed_precision.bytes_after / mixed_precision.bytes_before - 1
    text = (
        f"With {_format_ranks(mixed_precision.ranks)} in float: "
        f"{error_change} ({mixed_precision.gain_db:+.1f} dB), {size_change} ({growth:+.1%})."
    )
    return (
        text
        if mixed_precision.gain_db >= _SMALL_GAIN_DB
        else f"{text} Most of the noise comes from other quantizers."
    )


def _format_ranks(ranks: Sequence[int]) -> str:
    """Return `ranks` with consecutive values as ranges, such as "quantizers 1-4, 7"."""
    # The difference between a rank and its index is constant within a range of consecutive ranks.
    groups = itertools.groupby(enumerate(ranks), lambda entry: entry[1] - entry[0])
    runs = ([rank for _, rank in group] for _, group in groups)
    ranges = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"quantizer{'s' * (len(ranks) > 1)} {ranges}"


def format_nodes_to_exclude(mixed_precision: Repair) -> str:
    """Return the keyword argument that keeps the same layers in float in ONNX Runtime's quantizer."""
    return f"nodes_to_exclude={mixed_precision.nodes_to_exclude!r}"


def format_exclusion_remark(mixed_precision: Repair) -> str:
    """Return what `nodes_to_exclude` excludes beyond the selected nodes, or "" if nothing."""
    sentences = ["The empty name excludes every unnamed node."] if mixed_precision.unnamed_nodes else []
    if mixed_precision.extra_layers:
        sentences.append(
            f"The list also keeps {format_quantity(mixed_precision.extra_layers, 'other layer')} of the same "
            "name in float. To avoid that, give each node of the float model its own name."
        )
    return " ".join(sentences)


def format_repair_advice(result: Comparison) -> str:
    """Return the sentence that suggests `qrun repair`, or "" if that would leave the model unchanged."""
    if result.kl_divergence is None:
        is_inaccurate = any(
            -math.inf < sqnr_db < DEFAULT_GOAL_DB
            for output in result.outputs
            for sqnr_db in (output.sqnr_db, *(part.sqnr_db for part in output.parts))
        )
    else:
        is_inaccurate = 10 ** (-DEFAULT_GOAL_DB / 10) < result.kl_divergence < math.inf
    if not (is_inaccurate and result.quantizers):
        return ""
    return "To reduce the error, run qrun repair with these models and inputs."


def print_comparison(
    result: Comparison, row_count: int, saved_path: Path | None, min_sqnr_db: float | None
) -> None:
    """Print the top `row_count` quantizers. `saved_path` is the mixed-precision model's file, if any."""
    _print_paragraph(f"{format_quantity(result.samples, 'sample')}. {format_matching(result)}")
    for title, names in (
        ("Not matched", result.matching.unmatched),
        ("Only in the float model", result.matching.float_only),
    ):
        if names:
            omitted_suffix = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
            _print_paragraph(f"{title}: {', '.join(names[:_MAX_NAMES])}{omitted_suffix}.")
    _print_outputs(result.outputs)
    if result.kl_divergence is not None:
        _print_paragraph(
            f"KL divergence of the logits: {format_divergence(result.kl_divergence)} nats per token."
        )
        stdout_console.print()
    if result.quantizers:
        _print_ranking(result, row_count)
    if advice := format_repair_advice(result):
        _print_paragraph(advice)
    for note in result.notes:
        _print_paragraph(f"Note: {note}", "yellow")
    if mixed_precision := result.repair:
        stdout_console.print()
        _print_paragraph(format_mixed_precision(result, mixed_precision), "bold")
        _print_outputs(mixed_precision.outputs)
        if saved_path:
            print_line(f"Wrote {saved_path}.")
        print_line("To exclude these layers in ONNX Runtime's quantizer, pass:")
        print_line(format_nodes_to_exclude(mixed_precision))
        if remark := format_exclusion_remark(mixed_precision):
            _print_paragraph(remark)
    if min_sqnr_db is not None:
        for output in (failed := result.find_outputs_below(min_sqnr_db)):
            print_line(
                ("FAIL ", "bold red"), f"{output.name}: {output.sqnr_db:.2f} dB is below {min_sqnr_db:g} dB."
            )
        if not failed:
            print_line(("PASS ", "bold green"), f"every output reaches {min_sqnr_db:g} dB.")


def _print_paragraph(text: str, style: str = "", indent: int = 0) -> None:
    for line in Text(escape_text(text), style).wrap(stdout_console, stdout_console.width - indent):
        line.rstrip()
        stdout_console.print(" " * indent, line, sep="")


def _print_outputs(outputs: Sequence[OutputQuality]) -> None:
    is_truncated = len(outputs) > _MAX_OUTPUTS
    table = create_table("Output", ">SQNR", ">Cosine", ">Largest error", ">Top-1 agreement")
    for output in (
        sorted(outputs, key=lambda output: output.sqnr_db)[:_MAX_OUTPUTS] if is_truncated else outputs
    ):
        fields = format_decibels(output.sqnr_db), f"{output.cosine:.4f}", f"{output.max_error:.4g}"
        table.add_row(escape_text(output.name), *fields, format_percentage(output.top1_agreement))
        for part in output.parts:
            table.add_row(escape_text(f"  {format_part(part)}"), format_decibels(part.sqnr_db))
    stdout_console.print()
    stdout_console.print(table)
    if is_truncated:
        print_line(f"These are the worst of {len(outputs):,} outputs; --json has all.")
    stdout_console.print()


def _print_ranking(result: Comparison, row_count: int) -> None:
    shown = result.quantizers[:row_count]
    if shown:
        sample_suffix = (
            f", on {result.swept_samples:,} of the samples" if result.swept_samples < result.samples else ""
        )
        total = format_quantity(len(result.quantizers), "quantizer")
        effect = "output SQNR in dB" if result.kl_divergence is None else "KL divergence in nats"
        _print_paragraph(f"Top {len(shown)} of {total} by effect ({effect} with each alone){sample_suffix}:")
        table = create_table(
            ">#", "Quantizer", "Kind", ">Effect", ">Share", ">Local", ">Clipped", ">Used", "Cause"
        )
        rows = [_format_ranking_fields(finding) for finding in shown]
        headers = [str(column.header) for column in table.columns if column.header != "Quantizer"]
        name_width = stdout_console.width - sum(
            max(map(len, column_fields)) + 2 for column_fields in zip(headers, *rows, strict=True)
        )
        for finding, (rank, *fields) in zip(shown, rows, strict=True):
            table.add_row(
                rank, _truncate_name(escape_text(finding.name), max(name_width, _MIN_NAME_WIDTH)), *fields
            )
        stdout_console.print(table)
        if any(finding.estimated for finding in shown):
            _print_paragraph(f"~ is an estimate. --top {len(result.quantizers)} measures every effect.")
        stdout_console.print()
    for finding in shown[: min(_MAX_EXPLANATIONS, result.culprits or _MAX_EXPLANATIONS)]:
        if finding.cause == "rounding" and finding.rank > 1:
            continue
        tensor_suffix = "" if finding.tensor == finding.name else f" ({finding.tensor})"
        print_line((f"{finding.rank}. {finding.name}", "bold"), tensor_suffix)
        _print_paragraph(finding.explanation, indent=3)
    _print_paragraph(result.verdict, "bold")


def _format_ranking_fields(finding: Finding) -> list[str]:
    """Return the ranking table's fields for `finding`, except its name."""
    divergence = finding.kl_divergence
    effect = format_decibels(finding.effect_db) if divergence is None else format_divergence(divergence)
    return [
        str(finding.rank),
        finding.kind.replace("activation", "act"),
        "~" * finding.estimated + effect.removesuffix(" dB"),
        format_percentage(finding.share),
        format_decibels(finding.own_sqnr_db).removesuffix(" dB"),
        format_percentage(finding.clipped),
        format_percentage(finding.codes_used),
        finding.cause,
    ]


def _truncate_name(name: str, width: int) -> str:
    """Truncate a tensor's `name` to `width` characters, keeping its layer number and its end.

    Those parts distinguish the names that exporters generate. The common suffixes are dropped first.
    """
    if len(name) > width:
        name = name.removesuffix("_output_0").removesuffix("/MatMul")
    if len(name) <= width:
        return name
    tail = name[2 - width :]
    layers = re.findall(r"\w+(?:\.\d+)+", name)
    layer_prefix = layers[-1] if layers and layers[-1] not in tail and len(layers[-1]) <= width // 2 else ""
    return f"{layer_prefix}..{tail[len(layer_prefix) :]}"
