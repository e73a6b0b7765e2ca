"""`qrun vectors`: export each quantized layer's golden vectors."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from qrun.analysis.golden_vectors.extract import get_default_arithmetic, iter_layer_vectors
from qrun.analysis.golden_vectors.manifest import write_vectors
from qrun.analysis.golden_vectors.results import OmittedLayer
from qrun.analysis.golden_vectors.selection import select_tensor_keys
from qrun.cli.options import EngineOptions, InputOptions, JsonFlag, ModelArgument
from qrun.report.console import print_note
from qrun.report.json import print_json
from qrun.report.vectors import print_omitted_layers, print_vectors
from qrun.tensor_io.atomic_write import check_directory_target

EXAMPLES = (
    "qrun vectors model.onnx --inputs x.npy --out golden",
    "qrun vectors model.onnx --random --out bench --format hex --nodes conv1 'block2/*'",
    "qrun vectors model.onnx --inputs x.npy --out include --format c --layout cmsis-nn",
    "qrun vectors model.onnx --inputs x.npy --out activations --tensors input output",
)


def run_command(
    model: ModelArgument,
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="A new or empty directory.", show_default=False)
    ],
    inputs: InputOptions,
    engine: EngineOptions,
    format: Annotated[
        Literal["npy", "bin", "hex", "c"],
        Option(help="NumPy files, raw little-endian bytes, hex words for $readmemh, or C99 headers."),
    ] = "npy",
    nodes: Annotated[
        list[str] | None, Option(metavar="NAME...", help="Export only these nodes. A * matches any text.")
    ] = None,
    tensors: Annotated[
        list[str] | None,
        Option(metavar="NAME...", help="Write only these tensors, such as input, weights or 'output*'."),
    ] = None,
    layout: Annotated[
        Literal["model", "nhwc", "cmsis-nn"],
        Option(
            help="nhwc puts the channels of convolutions last. cmsis-nn gives the arguments of the int8 "
            "kernels of CMSIS-NN and TFLite Micro, and replaces exact arithmetic with cmsis-nn."
        ),
    ] = "model",
    as_json: JsonFlag = False,
) -> None:
    """Export each quantized layer's inputs, weights, accumulators and outputs for a test bench."""
    check_directory_target(output_directory)
    tensor_keys = select_tensor_keys(tensors or ())
    if engine.arithmetic == "exact" != get_default_arithmetic(layout):
        engine = replace(engine, arithmetic=get_default_arithmetic(layout))
        print_note(f"--layout {layout} uses --arithmetic {engine.arithmetic}.")
    session = engine.create_session(model)
    feeds = inputs.load_samples(session.graph).get_single_sample().feeds
    with model.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    omitted: list[OmittedLayer] = []
    layers = iter_layer_vectors(session, feeds, nodes or (), layout, omitted.append, tensor_keys)
    manifest = write_vectors(
        output_directory,
        layers,
        format=format,
        arithmetic=session.arithmetic,
        model_sha256=digest,
        tensors=tensors or (),
        omitted=omitted,
    )
    print_omitted_layers(omitted)
    if as_json:
        print_json(manifest)
    else:
        print_vectors(manifest, output_directory)
