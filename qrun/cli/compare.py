"""`qrun compare`: rank quantizers by output error, and build a mixed-precision model."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qrun.analysis.sensitivity.compare import DEFAULT_SWEEP_SAMPLES, DEFAULT_TOP, compare
from qrun.cli.comparison_inputs import load_comparison_inputs
from qrun.cli.options import EngineOptions, InputOptions, JsonFlag
from qrun.errors import InputError
from qrun.report.compare import print_comparison
from qrun.report.compare_html import render_comparison_page
from qrun.report.console import show_progress
from qrun.report.json import print_json, to_json_object
from qrun.tensor_io.atomic_write import check_file_target, open_atomic_file, write_text

EXAMPLES = (
    "qrun compare float.onnx int8.onnx --inputs photos.npy",
    "qrun compare float.onnx int8.onnx --inputs samples/ --html report.html",
    "qrun compare float/model.onnx int4/model.onnx --text-file book.txt --sweep-samples 1",
    "qrun compare float.onnx int8.onnx -i x.npy --keep-float 8 --write fixed.onnx",
    "qrun compare float.onnx int8.onnx --inputs samples/ --min-sqnr 20",
)


def run_command(
    float_model: Annotated[Path, Argument(metavar="FLOAT", help="The model before quantization.")],
    quantized_model: Annotated[Path, Argument(metavar="QUANTIZED", help="The quantized model.")],
    *,
    outputs: Annotated[
        list[str] | None,
        Option(metavar="NAME...", help="Outputs to measure.  [default: a language model's logits, else all]"),
    ] = None,
    keep_float: Annotated[
        int, Option(metavar="N", min=0, help="Evaluate the model with the N worst quantizers in float.")
    ] = 0,
    write: Annotated[
        Path | None, Option(metavar="FILE", help="Save the model that --keep-float builds.")
    ] = None,
    min_sqnr: Annotated[
        float | None, Option(metavar="DB", help="Exit with 1 if an output's SQNR in QUANTIZED is below DB.")
    ] = None,
    sweep_samples: Annotated[
        int, Option(metavar="N", min=1, help="Rank the quantizers on the first N samples.")
    ] = DEFAULT_SWEEP_SAMPLES,
    top: Annotated[
        int, Option(metavar="K", min=0, help="Effects to measure and show. 0 skips the ranking.")
    ] = DEFAULT_TOP,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report with charts.")] = None,
    as_json: JsonFlag = False,
    inputs: InputOptions,
    engine: EngineOptions,
) -> int:
    """Rank a model's quantizers by their effect on the outputs, and optionally keep the worst in float."""
    if write and not keep_float:
        raise InputError(
            "--write requires --keep-float, which builds the model to save.",
            "Add --keep-float N, with N of 1 or more.",
        )
    if write and html and write.resolve() == html.resolve():
        raise InputError(f"--write and --html both name {write}.", "Use a different file for each option.")
    if min_sqnr is not None and math.isnan(min_sqnr):
        raise InputError("--min-sqnr is not a number.", "Pass a value in decibels, such as --min-sqnr 20.")
    reference, feeds, protected_paths = load_comparison_inputs(float_model, quantized_model, inputs)
    for target in filter(None, (write, html)):
        check_file_target(target, protected_paths)
    with show_progress("Comparing") as update_progress:
        result = compare(
            reference,
            quantized_model,
            feeds,
            outputs=outputs,
            top=top,
            keep_float=keep_float,
            sweep_samples=sweep_samples,
            progress=update_progress,
            **engine.get_session_arguments(),
        )
    if write and result.repair:
        with open_atomic_file(write, protected_paths) as file:
            file.write(result.repair.model.SerializeToString())
    if html:
        write_text(html, render_comparison_page(result, float_model, quantized_model), protected_paths)
    passed = min_sqnr is None or not result.find_outputs_below(min_sqnr)
    if as_json:
        print_json({**to_json_object(result), "min_sqnr_db": min_sqnr, "passed": passed, "written": write})
    else:
        print_comparison(result, row_count=top, saved_path=write, min_sqnr_db=min_sqnr)
    return 0 if passed else 1
