"""Format a profile as text, as a Chrome trace and as an HTML page."""

import json
from collections import Counter
from collections.abc import Iterable

from qrun.analysis.profiling.latency import MAX_WAITING_SHARE, Latency
from qrun.analysis.profiling.profile import NodeProfile, OperatorProfile, Profile
from qrun.analysis.profiling.scopes import ScopeProfile
from qrun.report import units
from qrun.report.console import create_table, escape_text, format_quantity, print_line, stdout_console
from qrun.report.float_layers import print_float_layers
from qrun.report.named_rows import print_named_rows
from qrun.report.units import format_bytes, format_count, format_fraction, format_milliseconds, format_rate

_METRIC_HEADERS = (">ms", ">Share", ">MACs", ">GMAC/s", ">Memory")
# profile.html defines this many colors; the other operators are gray.
_MAX_COLORED_OPERATORS = 6
# The header line lists only this many input shapes.
_MAX_INPUT_SHAPES = 3


def print_profile(model: str, profile: Profile, node_limit: int) -> None:
    """Print `profile` with its `node_limit` slowest nodes, or all timed nodes if `node_limit` is 0."""
    print_line((model, "bold"), f": {_format_configuration(profile)}")
    time_range = f"{format_milliseconds(profile.min_ms)} to {format_milliseconds(profile.max_ms)}"
    run_summary = f"{format_quantity(profile.repeats, 'run')} ({time_range})"
    rate = f" at {format_rate(profile.gmacs_per_second)} GMAC/s" if profile.macs else ""
    weights = format_bytes(profile.weight_bytes)
    peak = format_bytes(profile.peak_activation_bytes)
    for label, text in (
        ("CPU", profile.cpu),
        ("Inputs", _format_input_shapes(profile)),
        (
            "Time",
            f"{format_milliseconds(profile.time_ms)} ms, median of {run_summary}; "
            f"nodes {format_milliseconds(profile.node_time_ms)} ms",
        ),
        *_describe_latency(profile.latency),
        ("MACs", f"{profile.macs:,}{rate}"),
        ("Memory", f"weights {weights}; activations peak at {peak} without fusion"),
    ):
        print_line((f"{label:8}", "bold"), text)
    _print_operators(profile.operators)
    _print_scopes(profile.scopes, node_limit)
    _print_nodes(profile.nodes, node_limit)
    _print_fallbacks(profile.nodes)
    print_float_layers(profile.float_layers, not node_limit, "--top 0")


def _print_fallbacks(nodes: list[NodeProfile]) -> None:
    """List the nodes that the native backend ran on NumPy, by operator and reason, slowest first."""
    groups: dict[tuple[str, str], list[NodeProfile]] = {}
    for node in nodes:
        if node.fallback_reason is not None:
            groups.setdefault((node.op_type, node.fallback_reason), []).append(node)
    if not groups:
        return
    times_ms = {key: sum(node.time_ms for node in group) for key, group in groups.items()}
    stdout_console.print()
    print_line(("Fallbacks to NumPy", "bold"))
    for op_type, reason in sorted(groups, key=times_ms.__getitem__, reverse=True):
        group = groups[op_type, reason]
        print_line(
            f"  {len(group):,} {op_type}, {format_milliseconds(times_ms[op_type, reason])} ms: {reason}"
        )


def _print_operators(operators: list[OperatorProfile]) -> None:
    table = create_table("Operator", ">Nodes", *_METRIC_HEADERS)
    for operator in operators:
        if operator.timed_nodes or operator.macs:
            table.add_row(escape_text(operator.op_type), f"{operator.nodes:,}", *_format_metrics(operator))
    stdout_console.print("", table)
    if untimed := [
        f"{operator.nodes:,} {operator.op_type}"
        for operator in operators
        if not (operator.timed_nodes or operator.macs)
    ]:
        stdout_console.print(
            escape_text(f"Fused or folded, so not timed separately: {', '.join(untimed)}."), style="dim"
        )


def _print_nodes(nodes: list[NodeProfile], node_limit: int) -> None:
    timed = sorted((node for node in nodes if node.status == "timed"), key=lambda node: -node.time_ms)
    shown = timed[: node_limit or None]
    rows = [("Node", "Operator", "Backend", *(header[1:] for header in _METRIC_HEADERS))]
    for node in shown:
        markers = (f" +{len(node.fused)}" if node.fused else "") + " *" * node.outside_promise
        rows.append(
            (
                escape_text(node.name),
                escape_text(node.op_type + markers),
                node.backend or "",
                *_format_metrics(node),
            )
        )
    print_named_rows(rows, 2)
    notes = ["Memory is weights plus outputs."]
    if any(node.fused for node in shown):
        notes.append("+N: the time includes N fused nodes.")
    if omitted := timed[len(shown) :]:
        fraction = sum(node.share for node in omitted)
        notes.append(f"--top 0 lists the other {format_quantity(len(omitted), 'node')} ({fraction:.1%}).")
    stdout_console.print(" ".join(notes), style="dim")
    if nondeterministic_counts := Counter(node.op_type for node in nodes if node.outside_promise):
        summary = ", ".join(f"{count:,} {name}" for name, count in nondeterministic_counts.most_common())
        print_line((f"* Outside the determinism guarantee: {summary}.", "yellow"))


def _format_metrics(row: NodeProfile | OperatorProfile) -> tuple[str, ...]:
    memory = format_bytes(row.weight_bytes + row.output_bytes)
    return (
        format_milliseconds(row.time_ms),
        format_fraction(row.share),
        format_count(row.macs),
        format_rate(row.gmacs_per_second),
        memory,
    )


def _print_scopes(scopes: list[ScopeProfile], limit: int) -> None:
    rows = [
        (
            escape_text(scope.scope),
            f"{scope.instances:,}",
            format_milliseconds(scope.time_ms),
            format_fraction(scope.share),
            format_count(scope.macs),
        )
        for scope in scopes[: limit or None]
    ]
    if rows:
        print_named_rows([("Scope", "Repeats", "ms", "Share", "MACs"), *rows], 0)


def _describe_latency(latency: Latency) -> list[tuple[str, str]]:
    """Return the label and text of the header lines for `latency`."""
    percentiles = ", ".join(
        f"{name} {format_milliseconds(value)}" for name, value in latency.percentiles_ms.items()
    )
    cpu_time = f"{format_milliseconds(latency.cpu_ms)} ms of CPU time per run"
    lines = [
        ("Latency", f"{percentiles} ms"),
        ("Rate", f"{format_rate(latency.runs_per_second)} runs/s; {cpu_time}"),
    ]
    if latency.waiting_share > MAX_WAITING_SHARE:
        lines.append(
            ("Noise", f"too noisy to judge: other work had the CPU {latency.waiting_share:.0%} of the time")
        )
    elif latency.is_noisy:
        lines.append(
            (
                "Noise",
                f"too noisy to judge: the median is uncertain by {latency.uncertainty:.0%}; try --duration",
            )
        )
    return lines


def _format_configuration(profile: Profile) -> str:
    return f"{profile.backend}, {format_quantity(profile.threads, 'thread')}, {profile.arithmetic} arithmetic"


def _format_input_shapes(profile: Profile) -> str:
    shapes = [f"{name} {shape}" for name, shape in profile.inputs.items()]
    if len(shapes) > _MAX_INPUT_SHAPES:
        shapes[_MAX_INPUT_SHAPES:] = [f"{len(shapes) - _MAX_INPUT_SHAPES} more"]
    return ", ".join(shapes) or "none"


def render_chrome_trace(model: str, profile: Profile) -> str:
    """Return `profile` in the Chrome Trace Event Format, with times in microseconds."""
    events: Iterable[dict[str, object]] = (
        {
            "name": event.node.name,
            "cat": event.node.op_type,
            "ph": "X",
            "ts": event.start_ns / 1e3,
            "dur": event.elapsed_ns / 1e3,
            "pid": 1,
            "tid": 1,
            "args": {
                "op_type": event.node.op_type,
                "runs_as": event.node.runs_as,
                "backend": event.backend,
                "output": event.node.output,
                "node_macs": event.node.macs,
                "fused": event.node.fused,
            },
        }
        for event in profile.spans
    )
    return json.dumps({"traceEvents": list(events), "displayTimeUnit": "ms", "otherData": {"model": model}})


def render_profile_page(model: str, profile: Profile) -> str:
    from qrun.report.html import render_html

    colors = {
        operator.op_type: index for index, operator in enumerate(profile.operators[:_MAX_COLORED_OPERATORS])
    }
    return render_html(
        "profile.html",
        model=model,
        profile=profile,
        configuration=f"{_format_configuration(profile)}; {_format_input_shapes(profile)}",
        timed_nodes=sorted(
            (node for node in profile.nodes if node.status == "timed"), key=lambda node: -node.time_ms
        ),
        untimed_nodes=[node for node in profile.nodes if node.status != "timed"],
        duration_ns=max((event.start_ns + event.elapsed_ns for event in profile.spans), default=0) or 1,
        colors=colors,
        units=units,
    )
