"""Format the layers that accumulate in float, for `qrun inspect` and `qrun profile`."""

import re
from collections import defaultdict
from collections.abc import Sequence

from qrun.analysis.float_layers import FloatLayerFinding
from qrun.report.console import escape_text, format_quantity, print_line, stdout_console

_MAX_LAYERS_PER_REASON = 3
_QUOTED_NAME = re.compile(r"""'.*'|".*\"""")


def print_float_layers(layers: Sequence[FloatLayerFinding], show_all: bool, show_all_option: str) -> None:
    """Print `layers`, grouped by reason. `show_all_option` is the option that sets `show_all`."""
    groups = defaultdict(list)
    for layer in layers:
        summary = _QUOTED_NAME.sub("a quantizer", layer.reason).partition(": ")[0]
        groups[summary, layer.remedy].append(layer)
    for (summary, remedy), group in groups.items():
        stdout_console.print()
        print_line((f"Not integer: {format_quantity(len(group), 'layer')}, as {summary}", "bold yellow"))
        shown = group if show_all else group[:_MAX_LAYERS_PER_REASON]
        for layer in shown:
            detail = layer.reason.removeprefix(summary).removeprefix(": it comes")
            separator = ": " if detail == layer.reason else "," if detail else ""
            print_line(f"  {layer.node} ({layer.op_type}){separator}{detail}")
        if len(shown) < len(group):
            print_line((f"  and {len(group) - len(shown):,} more, which {show_all_option} lists", "dim"))
        stdout_console.print(escape_text(remedy), markup=False)
