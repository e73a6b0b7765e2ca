"""Format the result of `qrun inspect` for the terminal."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

from rich.columns import Columns

from qrun.analysis.inspection.inspect import Inspection, OperatorFinding, TensorInfo
from qrun.analysis.inspection.overflow_hazards import Hazard
from qrun.graph.shapes import format_shape
from qrun.report.console import create_table, escape_text, format_quantity, print_line, stdout_console
from qrun.report.float_layers import print_float_layers
from qrun.report.units import format_bytes

_HAZARD_MESSAGES = {
    "avx2-saturation": (
        "layer",
        "can saturate in ONNX Runtime on AVX2 without VNNI",
        "Quantize with reduce_range to avoid that. --arithmetic ort-avx2 reproduces it.",
    ),
    "int32-overflow": (
        "layer",
        "can overflow the 32-bit accumulator",
        "The usual cause is a near-zero weight scale, which inflates the bias. "
        "`qrun vectors` shows the bit widths that an input reaches.",
    ),
    "degenerate-scale": (
        "node",
        "with a zero or denormal scale",
        "Runtimes differ on these: some divide by zero or flush denormals to zero. "
        "Calibrate again with a minimum range, or remove the all-zero channels.",
    ),
    "bias-scale": (
        "layer",
        "with a bias scale other than x_scale * w_scale",
        "A runtime that adds the int32 bias to the accumulator gives another result. "
        "Quantize the bias again with the scale x_scale * w_scale.",
    ),
    "batch-dependence": (
        "node",
        "can make a result depend on the rest of the batch",
        "Dynamic quantization takes its scale from the whole tensor, including padding. "
        "Run one sample at a time, or quantize statically.",
    ),
}
# Without --all, these limits keep the report short.
_MAX_HAZARDS_PER_KIND = 3
_MAX_UNGROUPED_TENSORS = 8


def print_inspection(model: str, inspection: Inspection, show_all: bool) -> None:
    """Print `inspection`. Long lists are truncated unless `show_all` is set."""
    weight_sizes = ", ".join(
        f"{format_bytes(size)} {name}" for name, size in inspection.weight_bytes_by_type.items()
    )
    print_line((model, "bold"), f": {format_quantity(inspection.node_count, 'node')}")
    for label, text in (
        ("Opsets", ", ".join(f"{domain} {version}" for domain, version in inspection.opsets.items())),
        ("Weights", weight_sizes or "none"),
        ("Quantization", ", ".join(inspection.quantization.formats) or "none"),
    ):
        print_line((f"{label:14}", "bold"), text)
    _print_tensor_table(
        "Input", [tensor for tensor in inspection.inputs if show_all or not tensor.has_default], show_all
    )
    if not show_all and (default_count := sum(tensor.has_default for tensor in inspection.inputs)):
        print_line((f"and {format_quantity(default_count, 'input')} with a default value", "dim"))
    _print_tensor_table("Output", inspection.outputs, show_all)
    if inspection.quantization.layers:
        table = create_table("Layer", ">Nodes", "Activations", "Weights", "Weight scales", "Accumulator")
        for group in inspection.quantization.layers:
            fields = (
                group.op_type,
                group.nodes,
                group.activations,
                group.weights,
                group.granularity,
                group.sums,
            )
            table.add_row(*map(escape_text, fields))
        stdout_console.print("", table)
    stdout_console.print("\nOperators", style="bold")
    count_width = len(f"{max(inspection.operators.values(), default=0):,}")
    counts = [f"{count:{count_width},} {escape_text(name)}" for name, count in inspection.operators.items()]
    stdout_console.print(Columns(counts, padding=(0, 2), column_first=True))
    print_float_layers(inspection.float_layers, show_all, "--all")
    _print_hazards(inspection.hazards, show_all)
    _print_findings("Outside the determinism guarantee", "yellow", inspection.outside_promise)
    _print_findings("Cannot run", "red", inspection.unsupported)
    if not inspection.unsupported:
        stdout_console.print("\nqrun supports every operator of this model.", style="green")
    elif inspection.runnable:
        stdout_console.print("\nNo output needs these nodes, so the model runs.", style="green")
    elif inspection.runnable_outputs:
        names = ", ".join(map(repr, inspection.runnable_outputs))
        print_line()
        print_line(f"These outputs do not need those nodes, and run with --outputs: {names}")


def _print_tensor_table(heading: str, tensors: Sequence[TensorInfo], show_all: bool) -> None:
    """Print a table of model inputs or outputs.

    In a long list, tensors that differ only in a number in their names, such as KV caches, share a row.
    """
    groups: dict[tuple[object, ...], list[TensorInfo]] = defaultdict(list)
    for tensor in tensors:
        pattern = (
            tensor.name
            if show_all or len(tensors) <= _MAX_UNGROUPED_TENSORS
            else re.sub(r"\d+", "*", tensor.name)
        )
        groups[pattern, tensor.kind, tensor.dtype, tensor.shape, tensor.scale, tensor.zero_point].append(
            tensor
        )
    quantized = any(tensor.scale is not None for tensor in tensors)
    table = create_table(heading, "Type", "Shape", *((">Scale", ">Zero point") if quantized else ()))
    for key, (tensor, *others) in groups.items():
        name = f"{key[0]} ({len(others) + 1} times)" if others else tensor.name
        dtype = (
            (tensor.dtype or "?")
            if tensor.kind == "tensor"
            else " of ".join(filter(None, (tensor.kind, tensor.dtype)))
        )
        parameters = () if tensor.scale is None else (tensor.scale, tensor.zero_point)
        table.add_row(
            *map(
                escape_text,
                (name, dtype, "any" if tensor.shape is None else format_shape(tensor.shape), *parameters),
            )
        )
    if tensors:
        stdout_console.print("", table)


def _print_hazards(hazards: Sequence[Hazard], show_all: bool) -> None:
    for kind, entries in itertools.groupby(
        sorted(hazards, key=lambda hazard: hazard.kind), lambda hazard: hazard.kind
    ):
        group = list(entries)
        noun, description, advice = _HAZARD_MESSAGES[kind]
        stdout_console.print(
            f"\nHazard: {format_quantity(len(group), noun)} {description}", style="bold yellow"
        )
        shown = group if show_all else group[:_MAX_HAZARDS_PER_KIND]
        for hazard in shown:
            print_line(f"  {hazard.node}: {hazard.detail}")
        if len(shown) < len(group):
            print_line((f"  and {len(group) - len(shown):,} more, which --all lists", "dim"))
        stdout_console.print(advice)


def _print_findings(heading: str, color: str, findings: Sequence[OperatorFinding]) -> None:
    if findings:
        stdout_console.print(f"\n{heading}", style=f"bold {color}")
    for finding in findings:
        nodes = f"{format_quantity(len(finding.nodes), 'node')}"
        nodes += f"{', first' * (len(finding.nodes) > 1)} {finding.nodes[0]!r}"
        print_line(f"  {finding.op_type} ({finding.domain} {finding.opset}) {finding.reason}: {nodes}")
