"""`qrun repair`: rewrite a quantized model so that it is accurate and still quantized."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qrun.analysis.repair.edits import METHODS
from qrun.analysis.repair.model_export import get_data_path
from qrun.analysis.repair.repair import repair, validate_arguments
from qrun.cli.comparison_inputs import load_comparison_inputs
from qrun.cli.options import EngineOptions, InputOptions, JsonFlag
from qrun.errors import InputError
from qrun.report.console import show_progress
from qrun.report.json import print_json, to_json_object
from qrun.report.repair import print_repair
from qrun.report.repair_html import render_repair_page
from qrun.tensor_io.atomic_write import check_file_target, write_text

EXAMPLES = (
    "qrun repair float.onnx int8.onnx --inputs photos.npy --output fixed.onnx",
    "qrun repair float.onnx int8.onnx -i samples/ -o fixed.onnx --target-sqnr 25",
    "qrun repair float.onnx int8.onnx -i x.npy -o fixed.onnx --methods fold bias",
    "qrun repair fp32.onnx q4.onnx --text-file a.txt -o fixed.onnx --max-size 125",
)


def run_command(
    float_model: Annotated[Path, Argument(metavar="FLOAT", help="The model before quantization.")],
    quantized_model: Annotated[Path, Argument(metavar="QUANTIZED", help="The quantized model.")],
    *,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The model to write.", show_default=False)
    ],
    target_sqnr: Annotated[
        float | None,
        Option(metavar="DB", help="Stop when every output has this SQNR, and exit with 1 if one does not."),
    ] = None,
    max_size: Annotated[
        float | None, Option(metavar="MB", help="The size that the model may grow to, in megabytes.")
    ] = None,
    methods: Annotated[
        list[str] | None, Option(metavar="NAME...", help=f"Use only these of {', '.join(METHODS)}.")
    ] = None,
    outputs: Annotated[
        list[str] | None,
        Option(metavar="NAME...", help="Outputs to measure.  [default: a language model's logits, else all]"),
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report with charts.")] = None,
    as_json: JsonFlag = False,
    inputs: InputOptions,
    engine: EngineOptions,
) -> int:
    """Rewrite a quantized model so that it is accurate and still quantized."""
    method_names = [name.strip() for entry in methods or METHODS for name in entry.split(",")]
    validate_arguments(target_sqnr, max_size, method_names)
    check_file_target(output)
    model_paths = output, get_data_path(output)
    if html and html.resolve() in (path.resolve() for path in model_paths):
        raise InputError(f"--output and --html both write {html}.", "Use a different file for each option.")
    reference, feeds, protected_paths = load_comparison_inputs(float_model, quantized_model, inputs)
    for target in filter(None, (*model_paths, html)):
        check_file_target(target, protected_paths)
    with show_progress("Repairing") as update_progress:
        result = repair(
            reference,
            quantized_model,
            feeds,
            target_sqnr=target_sqnr,
            max_size=max_size,
            methods=method_names,
            outputs=outputs,
            progress=update_progress,
            **engine.get_session_arguments(),
        )
    result.save(output)
    if result.uses_external_data:  # The exact size depends on the name of the data file.
        size = sum(path.stat().st_size for path in model_paths)
        result = replace(result, after=replace(result.after, size_bytes=size))
    if html:
        write_text(html, render_repair_page(result, float_model, quantized_model, output), protected_paths)
    if as_json:
        print_json({**to_json_object(result), "written": output})
    else:
        print_repair(result, output)
    return 0 if result.passed else 1
