"""Write docs/operators.md from the kernel registry."""

from pathlib import Path

from qrun.kernels.registry import Kernel, load_all_kernels

PAGE_PATH = Path(__file__).parents[1] / "docs" / "operators.md"

_INTRODUCTION = """\
# Operators

`qrun inspect MODEL` names the operators of a model that are missing here. Functions defined in the model run
through their bodies. This page is generated: `python -m scripts.operator_table`.

| Column | Meaning |
|---|---|
| Opsets | The versions of the operator's domain that qrun accepts. |
| Runs on: native | Its usual forms compile. Other types and modes run on NumPy, with the same bits. |
| Runs on: NumPy | Both backends run qrun's NumPy kernel. Nodes in a subgraph may still compile. |
| Runs on: onnx.reference | ONNX's reference evaluator runs the node. The result may depend on the machine. |

Of ONNX's own operators, only Gradient is missing.
"""


def _format_opsets(kernels: list[Kernel]) -> str:
    ranges: list[tuple[int, int | None]] = []
    for entry in sorted(kernels, key=lambda entry: entry.first_opset):
        first = ranges.pop()[0] if ranges and ranges[-1][1] == entry.first_opset - 1 else entry.first_opset
        ranges.append((first, entry.last_opset))
    return ", ".join(f"{a}+" if b is None else f"{a}" if a == b else f"{a} to {b}" for a, b in ranges)


def _get_backend_label(entry: Kernel) -> str:
    return "onnx.reference" if not entry.exact else "native" if entry.traceable else "NumPy"


def render_page() -> str:
    table = load_all_kernels()
    # The passes write nodes in qrun's own domains, which no model holds.
    domains = sorted({domain for domain, _ in table if domain.split(".")[0] != "qrun"})
    lines = [_INTRODUCTION]
    for domain in domains:
        lines += [f"## {domain or 'ai.onnx'}", "", "| Operator | Opsets | Runs on |", "|---|---|---|"]
        for name in sorted((name for kernel_domain, name in table if kernel_domain == domain), key=str.lower):
            kernels = table[domain, name]
            backends = ", ".join(sorted(set(map(_get_backend_label, kernels))))
            lines.append(f"| {name} | {_format_opsets(kernels)} | {backends} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
