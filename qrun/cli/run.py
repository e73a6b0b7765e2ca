"""`qrun MODEL`: run a model and print its outputs."""

import contextlib
import functools
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from qrun.analysis.verification.output_patterns import expand_output_patterns, has_wildcard
from qrun.analysis.verification.run import (
    SampleResult,
    SampleRunner,
    SaveCallback,
)
from qrun.cli.options import EngineOptions, InputOptions, JsonFlag, ModelArgument
from qrun.cli.tolerance_options import ToleranceOptions
from qrun.errors import InputError
from qrun.report import run as report
from qrun.report.console import print_note, track_progress
from qrun.session import Session

EXAMPLES = (
    "qrun model.onnx --inputs x.npy",
    "qrun model.onnx --random --dim seq=16 --timings",
    "qrun model.onnx --inputs ids=a.npy mask=b.npy --save outputs.npz",
    "qrun model.onnx --inputs x.npy --outputs '*' --save tensors.npz",
    "qrun model.onnx --inputs x.bin --expect device.bin --exact",
    "qrun model.onnx --inputs photos/ --mean 0.5 --std 0.5 --labels classes.txt",
)
# With more samples than this, each is summarized on one line.
_MAX_DETAILED_SAMPLES = 3
_DEFAULT_TOP_K = 5


@dataclass(frozen=True)
class ResultOptions:
    """Options that select, show, save and check the outputs."""

    outputs: Annotated[
        list[str] | None,
        Option(metavar="NAME...", help="Tensors to compute, intermediates included; * and ? are wildcards."),
    ] = None
    top: Annotated[int | None, Option(metavar="K", help="Show the K highest classes.")] = None
    labels: Annotated[Path | None, Option(metavar="FILE", help="Names of the classes, one per line.")] = None
    timings: Annotated[bool, Option("--timings", help="Show the time to load and to run.")] = False
    save: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Save the outputs in the extension's format, or DIR/ as a test directory."
        ),
    ] = None
    expect: Annotated[
        list[str] | None, Option(metavar="SPEC...", help="Expected outputs, in the syntax of --inputs.")
    ] = None


def run_command(
    typer_context: Context,
    model: ModelArgument,
    inputs: InputOptions,
    options: ResultOptions,
    tolerance_options: ToleranceOptions,
    engine: EngineOptions,
    as_json: JsonFlag = False,
) -> int:
    """Run a model and print its outputs. With --expect, the exit status is 1 on a mismatch."""
    if options.top is not None and options.top < 1:
        raise InputError(f"--top is {options.top}.", "Pass a positive integer.")
    if tolerance_options != ToleranceOptions() and not options.expect:
        raise InputError("a tolerance is set, but there is nothing to compare with.", "Add --expect FILE.")
    tolerance = tolerance_options.build_tolerances().resolve_tolerance()
    labels = None
    if options.labels:
        from qrun.tensor_io.labels import read_labels

        labels = read_labels(options.labels)
    start_ns = time.perf_counter_ns()
    session = _create_session(engine, model, options.outputs or None)
    load_ns = time.perf_counter_ns() - start_ns
    samples = inputs.load_samples(session.graph)
    output_names = list(dict.fromkeys(info.name for info in session.outputs))
    warn = functools.cache(print_note)
    expectations = None
    if options.expect:
        from qrun.analysis.verification.expected_outputs import ExpectedOutputs

        expectations = ExpectedOutputs(session.graph, options.expect, output_names, len(samples), warn)
    top_k = options.top or (_DEFAULT_TOP_K if labels else None)
    has_default_backend = getattr(typer_context.get_parameter_source("backend"), "name", "") == "DEFAULT"
    is_tiered = has_default_backend and not (options.timings or engine.no_fuse)
    run = SampleRunner(session, output_names, warn, top_k, labels, expectations, tolerance, is_tiered)
    protected_paths = [
        *session.graph.files,
        *samples.files,
        *(expectations.files if expectations else ()),
        *filter(None, [options.labels]),
    ]

    def generate_results() -> Generator[SampleResult]:
        with _open_output_writer(options, run, len(samples), protected_paths) as save:
            yield from run.run_samples(track_progress(samples, "Running"), save)

    with contextlib.closing(generate_results()) as stream:
        if as_json:
            from qrun.report.json import print_json

            print_json(
                {
                    "model": model,
                    "arithmetic": session.arithmetic,
                    "samples": stream,
                    "passed": lambda: not run.failed if expectations else None,
                    "coverage": run.coverage if expectations else None,
                    "tolerance": tolerance if expectations else None,
                    "matching_arithmetics": lambda: run.arithmetic_hint.matching,
                    "closest_arithmetic": lambda: run.arithmetic_hint.closest,
                    "non_finite_origin": lambda: run.non_finite_origin,
                    "timings": lambda: run.measure_timings(samples[0], load_ns) if options.timings else None,
                    "notes": lambda: samples.notes,
                }
            )
            return int(run.failed > 0)
        if len(samples) <= _MAX_DETAILED_SAMPLES:
            for result in list(stream):  # Finish saving first, in case stdout is closed early.
                report.print_sample(result, show_name=len(samples) > 1)
        for result in stream:
            report.print_sample_summary(result)
    if options.save:
        report.print_saved_path(options.save)
    if expectations:
        report.print_verdict(len(samples), run.failed, run.coverage, tolerance, run.arithmetic_hint)
    if options.timings:
        report.print_timings(run.measure_timings(samples[0], load_ns))
    return int(run.failed > 0)


def _create_session(engine: EngineOptions, model: Path, patterns: list[str] | None) -> Session:
    """Return a session whose outputs are the tensors that match `patterns`, or else the model's."""
    if not (patterns and any(map(has_wildcard, patterns))):
        return engine.create_session(model, patterns)
    from qrun.onnx_io.load import load_graph

    graph = load_graph(model)
    return engine.create_session(graph, expand_output_patterns(graph, patterns))


@contextlib.contextmanager
def _open_output_writer(
    options: ResultOptions, run: SampleRunner, sample_count: int, protected_paths: Iterable[Path]
) -> Iterator[SaveCallback | None]:
    """Yield a callback that saves one sample's results to the target of `--save`, or None without it."""
    if options.save is None:
        yield None
        return
    path = Path(options.save)
    if path.suffix and not options.save.endswith(("/", "\\")):
        from qrun.tensor_io.write import open_sample_writer

        with open_sample_writer(path, run.outputs, sample_count, protected_paths) as append_outputs:
            yield lambda inputs, outputs: append_outputs(outputs)
    elif options.outputs:
        raise InputError(
            "--save with a directory stores only the model's declared outputs.",
            "Remove --outputs, or save as .npz.",
        )
    else:
        from qrun.analysis.verification.case_writer import open_test_directory_writer

        with open_test_directory_writer(path, run.session.graph) as save:
            yield save
