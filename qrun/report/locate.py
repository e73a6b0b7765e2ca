"""Format the result of `qrun locate` for a terminal of 80 columns. Names are never split or truncated."""

import math
import textwrap
from collections.abc import Sequence

from qrun.analysis.divergence.coverage import format_names
from qrun.analysis.divergence.diagnosis import Divergence
from qrun.analysis.divergence.dump_analysis import LocateResult, RuntimeReport
from qrun.analysis.divergence.end_to_end import EndToEndError
from qrun.analysis.divergence.error_map import ErrorMap
from qrun.report.console import escape_text, format_quantity, print_line, print_note
from qrun.report.diff import format_nan_matches, format_value

_LINE_WIDTH = 80
_LABEL_WIDTH = 12
# The characters of the mismatch heat map, from no mismatches to the highest rate.
_SHADES = ".:-+*#"
# These limits keep the report on one screen; --json is complete.
_MAX_RANKED_MISMATCHES = 8
_MAX_OUTPUTS = 3
_MAX_NOTES = 3
_MAX_CHANNELS = 5
_METHOD_DESCRIPTIONS = {
    "exposed": "a run with every tensor exposed",
    "boundaries": "a run that exposes only the tensors between layers, and keeps the outputs",
    "outputs": "the unmodified model's outputs alone",
    "isolated": "running each layer alone, on qrun's values of its inputs",
    "truncated": "runs of the model up to one tensor",
}


def print_location(location: LocateResult) -> None:
    if location.ignored:
        print_note(
            f"ignored {format_quantity(len(location.ignored), 'file')}: {format_names(location.ignored)}. "
            "--map FILE pairs files with tensors."
        )
    if location.runtime:
        _print_wrapped(_describe_method(location.runtime))
    _print_verdict(location)
    _print_end_to_end(location.end_to_end)
    if location.uncompared_outputs and not location.departures:
        _print_wrapped(f"Model outputs not in the dump: {format_names(location.uncompared_outputs)}")
    if location.departures:
        print_line()
        _print_entry("First mismatch:", _format_mismatch_location(location.departures[0]), "bold")
        _print_mismatch(location.departures[0])
        _print_ranking(location.departures)
    if location.error_growth:
        print_line()
        print_line("Where the differences start, and how far they grow:")
        for error in location.error_growth:
            print_line(f"{_format_sqnr(error.sqnr_db):>10}  {error.node}")
    for note in location.notes[:_MAX_NOTES]:
        print_note(note)


def _wrap_text(text: str, width: int) -> list[str]:
    return textwrap.wrap(escape_text(text), width, break_long_words=False, break_on_hyphens=False)


def _print_wrapped(text: str) -> None:
    for line in _wrap_text(text, _LINE_WIDTH):
        print_line(line)


def _print_entry(head: str, tail: str, style: str = "", indent: int = 2) -> None:
    """Print `head` and `tail` on one line if they fit, and otherwise `tail` on a line of its own."""
    if len(head) + 1 + len(tail) <= _LINE_WIDTH:
        print_line(f"{head} ", (tail, style))
    else:
        print_line(head)
        print_line(" " * indent, (tail, style))


def _describe_method(runtime: RuntimeReport) -> str:
    text = f"Ran {runtime.name} {format_quantity(runtime.run_count, 'time')}."
    if runtime.method == "exposed" and not runtime.exposure_changes_outputs:
        return f"{text} Exposing every tensor does not change its outputs."
    if runtime.exposure_changes_outputs:
        text += " Exposing every tensor changes its outputs."
    if runtime.method == "exposed":
        text += " Isolated layers and truncated models show no further mismatch."
    return f"{text} The verdict comes from {_METHOD_DESCRIPTIONS[runtime.method]}."


def _print_verdict(location: LocateResult) -> None:
    dump_properties = ["channels-last"] * location.channels_last
    if location.dequantized and not location.runtime:
        dump_properties.append(f"{location.dequantized:,} dequantized")
    summary = f"Compared {format_quantity(location.compared, 'tensor')}" + (
        f" ({', '.join(dump_properties)}):" if dump_properties else ":"
    )
    count = len(location.departures)
    if location.agrees:
        _print_entry(summary, f"all match{format_nan_matches(location.nan_matches)}.", "bold green")
    elif count:
        inherited = f", and {location.inherited:,} more inherit an error" if location.inherited else ""
        _print_entry(
            summary, f"{count:,} {'mismatches' if count > 1 else 'mismatch'}{inherited}.", "bold red"
        )
    else:
        _print_entry(summary, "no node mismatches, but the outputs differ.", "bold red")


def _print_end_to_end(errors: Sequence[EndToEndError]) -> None:
    """Print the error of the worst outputs."""
    worst_errors = sorted(errors, key=lambda error: (not error.differing, error.sqnr_db))
    for error in worst_errors[:_MAX_OUTPUTS]:
        text = "equal"
        if error.max_error:
            unit = " LSB" * error.is_quantized
            text = f"SQNR {_format_sqnr(error.sqnr_db)}, largest error {error.max_error:.4g}{unit}"
            text += "" if error.differing else " (tolerated)"
        _print_entry(f"End to end, {error.tensor}:", text)
    if len(errors) > _MAX_OUTPUTS:
        print_line(f"  and {format_quantity(len(errors) - _MAX_OUTPUTS, 'output')} with no larger error")


def _format_sqnr(sqnr_db: float) -> str:
    return f"{sqnr_db:.1f} dB"


def _print_ranking(departures: Sequence[Divergence]) -> None:
    """Print the mismatches by size, and 1-LSB noise as one line, if there are several mismatches."""
    if len(departures) == 1:
        return
    print_line()
    ranked = sorted((each for each in departures if not each.is_noise), key=lambda each: each.sqnr_db)
    if len(ranked) > 1:
        print_line("Mismatches by SQNR, each recomputed from its own inputs:")
        for mismatch in ranked[:_MAX_RANKED_MISMATCHES]:
            head = f"{_format_sqnr(mismatch.sqnr_db):>10}  {_format_mismatch_location(mismatch)}:"
            near_cause = f", but close to {mismatch.near_cause}" if mismatch.near_cause else ""
            _print_entry(head, mismatch.cause or f"cause unknown{near_cause}", indent=_LABEL_WIDTH)
        if len(ranked) > _MAX_RANKED_MISMATCHES:
            print_line(f"  and {len(ranked) - _MAX_RANKED_MISMATCHES:,} smaller ones; --json lists them all")
    if noise := [each.errors for each in departures if each.is_noise]:
        value_count = format_quantity(sum(errors.differing for errors in noise), "value")
        print_line(
            f"1-LSB noise: {value_count} in {format_quantity(len(noise), 'tensor')}; --steps 1 allows it."
        )


def _format_mismatch_location(mismatch: Divergence) -> str:
    if mismatch.node is None:
        return f"input {mismatch.tensor}"
    return f"{'' if mismatch.pinned else 'at or before '}{mismatch.node} ({mismatch.op_type})"


def _print_field(label: str, text: str, style: str = "") -> None:
    for index, line in enumerate(_wrap_text(text, _LINE_WIDTH - _LABEL_WIDTH)):
        print_line((f"  {'' if index else label}".ljust(_LABEL_WIDTH), "dim"), (line, style))


def _print_mismatch(mismatch: Divergence) -> None:
    errors = mismatch.errors
    subgraph_nodes = mismatch.span
    _print_field("cause", mismatch.cause or "unknown", "bold")
    for part in mismatch.detail.split("; "):
        _print_field("", part)
    if len(subgraph_nodes) > 1:
        _print_field("subgraph", f"{format_quantity(len(subgraph_nodes), 'node')}, from {subgraph_nodes[0]}")
        _print_field("", f"to {subgraph_nodes[-1]}")
    _print_field("tensor", f"{mismatch.tensor} {list(errors.shape)}")
    if mismatch.file != mismatch.tensor:
        _print_field("file", mismatch.file)
    _print_field(
        "errors",
        f"{errors.differing:,} of {format_quantity(errors.count, 'value')}, by up to {errors.max_error:.4g} "
        f"(mean {errors.mean_error:+.3g})",
    )
    if mismatch.cause is None:
        _print_error_map(errors)


def _print_error_map(errors: ErrorMap) -> None:
    """Print the first mismatching elements, and the distribution of mismatches by channel and position."""
    for index, example in enumerate(errors.examples):
        _print_field(
            "" if index else "first",
            f"{list(example.index)} got {format_value(example.actual)}, "
            f"expected {format_value(example.expected)}",
        )
    if errors.channel_axis is None:
        return
    counts = errors.by_channel
    affected_channels = [channel for channel, count in enumerate(counts) if count]
    worst_channels = sorted(affected_channels, key=lambda channel: -counts[channel])[:_MAX_CHANNELS]
    _print_field(
        "channels",
        f"{len(affected_channels):,} of {len(counts):,} on axis {errors.channel_axis}; "
        "mismatches by channel:",
    )
    _print_field(
        "",
        ", ".join(f"{channel}: {counts[channel]:,}" for channel in worst_channels)
        + ", ..." * (len(affected_channels) > _MAX_CHANNELS),
    )
    _print_field(
        "region",
        f"[{', '.join(str(low) if low == high else f'{low}..{high}' for low, high in errors.region)}]",
    )
    max_rate = max(map(max, errors.by_position))
    if len(errors.by_position) * len(errors.by_position[0]) > 1:
        _print_field("positions", f"mismatch rate: {_SHADES[0]} is 0%, {_SHADES[-1]} is {max_rate:.2%}")
        for row_rates in errors.by_position:
            levels = (math.ceil(rate / max_rate * (len(_SHADES) - 1)) for rate in row_rates)
            _print_field("", "".join(_SHADES[level] for level in levels))
