"""`qrun profile`: time, MACs and memory per node and per operator."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from qrun.analysis.profiling.baseline import measure_against_baseline, read_baseline
from qrun.analysis.profiling.profile import Profile, profile_session
from qrun.cli.options import EngineOptions, InputOptions, JsonFlag, ModelArgument
from qrun.errors import InputError
from qrun.report.console import print_note, show_progress
from qrun.report.json import print_json, to_json_object
from qrun.report.profile import print_profile, render_chrome_trace, render_profile_page
from qrun.report.profile_baseline import print_comparison
from qrun.tensor_io.atomic_write import check_file_target, write_text

EXAMPLES = (
    "qrun profile model.onnx --threads 1",
    "qrun profile encoder.onnx --dim sequence_length=128 --top 0",
    "qrun profile model.onnx --inputs x.npy --html profile.html --trace trace.json",
    "qrun profile model.onnx --duration 5 --json > baseline.json",
    "qrun profile model.onnx --duration 5 --baseline baseline.json --max-regression 10",
)
_RETRY_SECONDS = 1.0
"""A repeated measurement lasts at least this long by default, to outlast a burst of other work."""


def run_command(
    model: ModelArgument,
    inputs: InputOptions,
    engine: EngineOptions,
    repeats: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Number of timed runs.  [default: 20, down to 3 if they are slow]"),
    ] = None,
    duration: Annotated[
        float | None, Option(metavar="SECONDS", help="Run for this long, instead of --repeats times.")
    ] = None,
    warmup: Annotated[int, Option(min=0, metavar="N", help="Number of untimed warm-up runs.")] = 2,
    top: Annotated[int, Option(min=0, metavar="N", help="Slowest nodes to print; 0 for all.")] = 10,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a Chrome trace, for Perfetto.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the profile as an HTML page.")] = None,
    baseline_path: Annotated[
        Path | None, Option("--baseline", metavar="FILE", help="Compare with an earlier result of --json.")
    ] = None,
    max_regression: Annotated[
        float | None,
        Option(metavar="PERCENT", help="Exit with 1 if the time exceeds the baseline's by more."),
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Show time, MACs and memory per node and per operator. Without --inputs, the inputs are random."""
    if trace and html and trace.resolve() == html.resolve():
        raise InputError("--trace and --html name the same file.", "Use a different file for each option.")
    if max_regression is not None and baseline_path is None:
        raise InputError("--max-regression has nothing to compare with.", "Add --baseline FILE.")
    if max_regression is not None and not 0 <= max_regression < math.inf:
        raise InputError(f"--max-regression is {max_regression}.", "Pass a finite, non-negative number.")
    baseline = read_baseline(baseline_path) if baseline_path else None
    session = engine.create_session(model)
    samples = replace(inputs, random=inputs.random or not inputs.inputs).load_samples(session.graph)
    if len(samples) > 1:
        print_note(f"profiling the first of {len(samples):,} samples.")
    renderers = {
        path: render for path, render in ((trace, render_chrome_trace), (html, render_profile_page)) if path
    }
    protected_paths = [*session.graph.files, *samples.files, *filter(None, [baseline_path])]
    for path in renderers:
        check_file_target(path, protected_paths)
    feeds = samples[0].feeds

    def measure_profile(attempt_index: int) -> Profile:
        seconds = _RETRY_SECONDS if attempt_index and not (repeats or duration) else duration
        with show_progress("Timing") as update_progress:
            return profile_session(session, feeds, repeats, warmup, update_progress, seconds)

    if baseline is None:
        result = measure_profile(0)
        comparison = None
    else:
        result, comparison = measure_against_baseline(measure_profile, baseline, max_regression)
    for path, render in renderers.items():
        write_text(path, render(str(model), result), protected_paths)
    if as_json:
        print_json({"model": model, **to_json_object(result), "baseline": comparison})
    else:
        print_profile(str(model), result, top)
        if comparison is not None:
            print_comparison(comparison, result.time_ms, top)
    return int(comparison is not None and comparison.passed is False)
