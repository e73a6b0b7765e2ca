"""Format the result of `qrun vectors` for the terminal."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from qrun.analysis.golden_vectors.results import OmittedLayer
from qrun.analysis.golden_vectors.umbrella_header import UMBRELLA_HEADER_NAME
from qrun.report.console import (
    create_table,
    escape_text,
    format_quantity,
    print_line,
    print_note,
    stdout_console,
)

_MAX_NOTE_COUNT = 5
_MAX_NAME_COUNT = 3


def print_omitted_layers(omitted: Sequence[OmittedLayer]) -> None:
    """Print a note for each reason to omit a layer. The manifest has the complete list."""
    names_by_cause: dict[tuple[str, str], list[str]] = {}
    for layer in omitted:
        names_by_cause.setdefault((layer.op_type, layer.reason), []).append(layer.node)
    causes = list(names_by_cause.items())
    for (op_type, reason), names in causes[:_MAX_NOTE_COUNT]:
        listed = ", ".join(map(repr, names[:_MAX_NAME_COUNT])) + (", ..." if names[_MAX_NAME_COUNT:] else "")
        print_note(f"skipped {len(names)} {op_type} ({listed}): {reason}.")
    if other_count := sum(len(names) for _, names in causes[_MAX_NOTE_COUNT:]):
        print_note(f"skipped {format_quantity(other_count, 'other layer')}; manifest.json lists them all.")


def print_vectors(manifest: Mapping[str, Any], output_directory: Path) -> None:
    table = create_table("Layer", ">Output", ">Bits", ">Worst case")
    for layer in manifest["layers"]:
        bit_widths = [layer["accumulator_bits"][key] for key in ("observed", "worst_case")]
        shape = "x".join(map(str, layer["tensors"]["output"]["shape"]))
        max_bits = 64 if layer["tensors"].get("accumulator", {}).get("dtype") == "int64" else 32
        width_fields = [
            Text(str(bits or "-"), "bold red" if (bits or 0) > max_bits else "") for bits in bit_widths
        ]
        table.add_row(escape_text(layer["node"]), shape, *width_fields)
    stdout_console.print(table)
    print_line("Bits is the accumulator width for this input; Worst case is that for any input.")
    if overflow_count := sum(
        (layer["accumulator_bits"]["observed"] or 0) > 32
        and layer["tensors"].get("accumulator", {}).get("dtype") == "int32"
        for layer in manifest["layers"]
    ):
        print_note(
            f"the int32 accumulator wraps on this input in {format_quantity(overflow_count, 'layer')}."
        )
    file_count = sum(len(layer["files"]) for layer in manifest["layers"])
    header = f", {UMBRELLA_HEADER_NAME}" if manifest["format"] == "c" else ""
    print_line(
        f"Wrote {format_quantity(len(manifest['layers']), 'layer')} to {output_directory}: "
        f"{format_quantity(file_count, 'tensor file')}{header} and manifest.json."
    )
