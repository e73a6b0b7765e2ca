"""`qrun inspect`: describe a model without running it."""

from typing import Annotated

from typer import Option

from qrun.analysis.inspection.inspect import inspect_graph
from qrun.cli.options import JsonFlag, ModelArgument
from qrun.onnx_io.load import load_graph
from qrun.report.inspection import print_inspection
from qrun.report.json import print_json, to_json_object

EXAMPLES = ("qrun inspect model.onnx", "qrun inspect model.onnx --json")


def run_command(
    model: ModelArgument,
    show_all: Annotated[bool, Option("--all", help="List every input, output and hazard.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a model's inputs, outputs, operators, quantization scheme, hazards and unsupported nodes."""
    inspection = inspect_graph(load_graph(model))
    if as_json:
        print_json({"model": model, **to_json_object(inspection)})
    else:
        print_inspection(str(model), inspection, show_all)
