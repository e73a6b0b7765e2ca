"""`qrun verify`: check ONNX test directories."""

import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qrun.analysis.verification.verify import find_cases, verify_cases
from qrun.cli.options import EngineOptions, JsonFlag
from qrun.cli.tolerance_options import ToleranceOptions
from qrun.errors import InputError
from qrun.report import verify as report
from qrun.report.console import format_quantity, show_progress
from qrun.report.json import print_json
from qrun.tensor_io.atomic_write import check_file_target, write_text

EXAMPLES = (
    "qrun verify tests/ --exact",
    "qrun verify tests/conv tests/matmul --steps 1 --rtol 0.01",
    "qrun verify model.onnx data.npz --min-sqnr 30 --top-k 1",
    "qrun verify tests/ --jobs 4 --shard 2/3 --junit report.xml",
)


def run_command(
    directories: Annotated[
        list[str],
        Argument(
            metavar="DIR...",
            help="Test directories, directories to search for them, or a model followed by npz files.",
        ),
    ],
    tolerance_options: ToleranceOptions,
    engine: EngineOptions,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write a JUnit XML report.")] = None,
    jobs: Annotated[int, Option("--jobs", "-j", metavar="N", help="Number of cases to run in parallel.")] = 1,
    shard: Annotated[str, Option(metavar="I/N", help="Run only shard I of N, counted from 1.")] = "1/1",
    as_json: JsonFlag = False,
) -> int:
    """Check ONNX test directories (model.onnx, test_data_set_N/) against their expected outputs.

    Every subdirectory with input or output files is a data set, or else every npz file. Without --rtol and
    --atol, a directory's data.json or config.txt sets them. The exit status is 1 if a case fails, and 2 if a
    case cannot run or there are no cases.
    """
    if jobs < 1:
        raise InputError(f"--jobs is {jobs}.", "Pass a positive integer.")
    if jobs > 1 and engine.threads is None:
        engine = replace(engine, threads=1)
    tolerances = tolerance_options.build_tolerances()
    all_cases, archives_by_case = find_cases(list(map(Path, directories)))
    cases = _select_shard(all_cases, shard)
    if junit:
        case_files = (path for case in cases for path in case.rglob("*") if path.suffix != ".xml")
        check_file_target(junit, itertools.chain(map(Path, directories), case_files))
    results = []
    with show_progress("Verifying", len(cases)) as update_progress:
        for result in verify_cases(
            cases, tolerances, archives_by_case, jobs, **engine.get_session_arguments()
        ):
            results.append(result)
            if not as_json:
                report.print_case(result)
            report.print_case_error(result)
            update_progress(len(results), None)
    if junit:
        write_text(junit, report.render_junit_xml(results))
    status_counts = report.count_statuses(results)
    if as_json:
        print_json({**status_counts, "cases": results})
    else:
        report.print_totals(results)
    return 2 if status_counts["errors"] else 1 if status_counts["failed"] else 0


def _select_shard(cases: list[Path], text: str) -> list[Path]:
    """Return every Nth case, starting with the Ith, where `text` is "I/N"."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard got {text!r}.", "Write I/N with I from 1 to N, such as --shard 1/4.")
    if int(match[1]) > len(cases):
        raise InputError(
            f"shard {text} of {format_quantity(len(cases), 'case')} is empty.", "Use fewer shards."
        )
    return cases[int(match[1]) - 1 :: int(match[2])]
