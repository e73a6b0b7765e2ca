"""`qrun locate`: find the first mismatch between a device's dump and the model, and its cause."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from qrun.analysis.divergence.dump_files import read_name_map
from qrun.analysis.divergence.locate import DEFAULT_TIMEOUT_SECONDS, locate
from qrun.cli.options import EngineOptions, InputOptions, JsonFlag, ModelArgument
from qrun.report.console import print_line, print_note, show_progress
from qrun.report.json import print_json, to_json_object
from qrun.report.locate import print_location
from qrun.tensor_io.atomic_write import check_directory_target

EXAMPLES = (
    "qrun locate model.onnx --inputs x.npy --runtime onnxruntime",
    "qrun locate model.onnx --random --runtime-command 'python run.py {model} {inputs} {outputs}'",
    "qrun locate model.onnx --inputs x.npy --dump device/",
    "qrun locate model.onnx --inputs x.npy --dump device.npz --repro bug",
    "qrun locate model.onnx --inputs x.npy --dump device/ --map names.csv --arithmetic cmsis-nn",
)


@dataclass(frozen=True)
class SourceOptions:
    """Options that select the tensors to compare with."""

    dump: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="A directory of bin, raw, npy or pb files named after the tensors, or one npz file.",
        ),
    ] = None
    name_map_path: Annotated[
        Path | None, Option("--map", metavar="FILE", help="Pairs of file and tensor names, as JSON or CSV.")
    ] = None
    layout: Annotated[
        Literal["auto", "model", "nhwc"], Option(help="The layout of files whose shape is ambiguous.")
    ] = "auto"
    runtime: Annotated[
        Literal["onnxruntime", "openvino"] | None, Option(help="Take the tensors from this runtime.")
    ] = None
    runtime_command: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            help="Take them from a command that runs {model} on {inputs} and writes {outputs}, both npz "
            "files. It runs without a shell.",
        ),
    ] = None
    timeout: Annotated[float, Option(metavar="SECONDS", help="Time limit of each run of the runtime.")] = (
        DEFAULT_TIMEOUT_SECONDS
    )


def run_command(
    model: ModelArgument,
    source: SourceOptions,
    inputs: InputOptions,
    engine: EngineOptions,
    steps: Annotated[int, Option(metavar="N", help="Tolerance for quantized values, in LSB.")] = 0,
    rtol: Annotated[float, Option(metavar="X", help="Relative tolerance for floats.")] = 1e-3,
    atol: Annotated[
        float | None,
        Option(metavar="X", help="Absolute tolerance for floats.  [default: 1e-5 of the largest value]"),
    ] = None,
    repro: Annotated[
        Path | None, Option(metavar="DIR", help="Write the first mismatching node as an ONNX test directory.")
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Find the first node at which a device's dump or another runtime diverges, and report the cause.

    Exit status: 0 all tensors and the outputs match; 1 mismatch; 2 the runtime failed, nothing could be
    compared, or a model output was not compared and a tensor file matches no tensor.
    """
    if repro is not None:
        check_directory_target(repro)
    session = engine.create_session(model)
    feeds = inputs.load_samples(session.graph).get_single_sample().feeds
    with show_progress("Running the runtime", 1 if source.dump else None) as update_progress:
        location = locate(
            session,
            feeds,
            source.dump,
            runtime=source.runtime,
            runtime_command=source.runtime_command,
            timeout=source.timeout,
            names=read_name_map(source.name_map_path) if source.name_map_path else None,
            layout=source.layout,
            steps=steps,
            rtol=rtol,
            atol=atol,
            on_run=lambda run_count: update_progress(run_count, None),
        )
    build_reproducer = next(
        (mismatch.reproducer for mismatch in location.departures if mismatch.reproducer), None
    )
    if repro is not None and build_reproducer is not None:
        build_reproducer().write(repro)
    elif repro is not None:
        print_note(f"no node's output has a mismatch, so {repro} was not written.")
    reproducer_path = repro if build_reproducer else None
    if as_json:
        print_json({**to_json_object(location), "reproducer": reproducer_path})
    else:
        print_location(location)
        if reproducer_path is not None:
            option = "" if session.arithmetic == "exact" else f" --arithmetic {session.arithmetic}"
            print_line()
            print_line(f"Wrote a reproducer. Check it with: qrun verify {reproducer_path} --exact{option}")
    return 0 if location.agrees else 1
