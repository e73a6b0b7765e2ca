"""Check ONNX test directories against their expected outputs."""

import functools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from qrun.analysis.error_conversion import convert_to_qrun_error
from qrun.analysis.verification.archive_data_sets import (
    DataSet,
    find_archives,
    is_archive,
    read_archive_data_sets,
)
from qrun.analysis.verification.arithmetic_hints import (
    ArithmeticDistance,
    format_coverage_warning,
    rank_arithmetics,
)
from qrun.analysis.verification.checks import (
    check_computed_tensors,
    get_output_kind,
    have_all_passed,
)
from qrun.analysis.verification.tensor_check import Check
from qrun.analysis.verification.tolerances import CheckTolerance, ToleranceOverrides
from qrun.errors import InputError, QrunError
from qrun.session import Session
from qrun.tensor_io.file_names import get_natural_sort_key
from qrun.tensor_io.input_specs import match_entries
from qrun.tensor_io.onnx_test_data import (
    DATA_SET_PREFIX,
    find_data_sets,
    find_model_file,
    is_data_file,
    is_data_set,
    read_data_set,
)
from qrun.tensor_io.read import load_entry
from qrun.tensor_io.tensor_spec import TensorSpec

_LAYOUT_HINT = (
    "A test directory holds model.onnx and test_data_set_0/ with input_0.pb, output_0.pb and so on, "
    "or .npz files with the inputs and outputs by name."
)


@dataclass(frozen=True)
class DataSetResult:
    name: str
    checks: list[Check]


@dataclass(frozen=True)
class CaseResult:
    """The result of one test directory.

    If it cannot be read or run, `status` is "error" and `data_sets` has those that completed before.
    """

    case: Path
    status: Literal["passed", "failed", "error"]
    elapsed_s: float = 0.0
    error: str | None = None
    remedy: str | None = None
    note: str | None = None
    tolerance: CheckTolerance | None = None
    matching_arithmetics: Sequence[str] = ()
    closest_arithmetic: ArithmeticDistance | None = None
    data_sets: Sequence[DataSetResult] = ()


def find_cases(paths: Sequence[Path]) -> tuple[list[Path], dict[Path, list[Path]]]:
    """Return the distinct test directories at or below `paths`, and the `.npz` files that follow a model.

    A path that contains no test directory is returned itself, so that verifying it reports an error.
    """
    archives_by_case: dict[Path, list[Path]] = {}
    other_paths: list[Path] = []
    for path in paths:
        if not is_archive(path) or os.path.isdir(path):
            other_paths.append(path)
        elif other_paths and other_paths[-1].suffix == ".onnx":
            archives_by_case.setdefault(other_paths[-1], []).append(path)
        else:
            raise InputError(f"{path} does not follow a model.", f"Write `qrun verify MODEL.onnx {path}`.")
    cases: dict[object, Path] = {}
    for path in other_paths:
        if path in archives_by_case:
            cases[path] = path
            continue
        path = _resolve_case_path(path)
        for case in _find_cases_recursively(path, frozenset()) or [path]:
            cases.setdefault(os.path.realpath(case), case)
    return list(cases.values()), archives_by_case


def _resolve_case_path(path: Path) -> Path:
    """Return the test directory of a data set or of its default model. Any other `path` stays as it is."""
    parent = path / ".." if path.name in ("", "..") else path.parent
    try:
        default_model = find_model_file(parent)
    except InputError:
        return path
    return parent if path == default_model or is_data_set(path) else path


def _find_cases_recursively(directory: Path, ancestors: frozenset[str]) -> list[Path]:
    """Return the test directories at or below `directory`. `ancestors` holds the real paths above it."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # A symbolic link cycle.
        return []
    try:
        entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
    except OSError:
        return [directory]
    subdirectories = sorted(
        filter(_may_be_directory, (directory / entry.name for entry in entries)), key=get_natural_sort_key
    )
    search_directories = [path for path in subdirectories if not path.name.startswith(DATA_SET_PREFIX)]
    nested_cases = [
        case for path in search_directories for case in _find_cases_recursively(path, ancestors | {real_path})
    ]
    model_names = [entry.name for entry in entries if entry.name.endswith(".onnx")]
    # A model without data sets is an invalid case, unless it has another name than model.onnx and
    # there are cases in subdirectories.
    is_case = (
        any(map(is_data_set, subdirectories))
        or "model.onnx" in model_names
        or (model_names and not nested_cases)
    )
    return [directory, *nested_cases] if is_case else nested_cases


def _may_be_directory(path: Path) -> bool:
    """Return whether `path` is a directory, or a dangling link without an extension.

    Such a link may have pointed to a case or a data set.
    """
    return os.path.isdir(path) or not (path.suffix or os.path.exists(path))


def verify_case(
    case: Path,
    tolerances: ToleranceOverrides,
    archives_by_case: Mapping[Path, Sequence[Path]],
    **session_options: Any,
) -> CaseResult:
    """Verify a test directory, or one model file in it. Errors are returned, not raised.

    If `archives_by_case` has `.npz` files for `case`, they replace the data sets next to the model.
    """
    archives = archives_by_case.get(case, ())
    is_model_file = case.suffix == ".onnx" and (os.path.isfile(case) or bool(archives))
    directory = case.parent if is_model_file else case
    start = time.perf_counter()
    results: list[DataSetResult] = []
    try:
        data_set_paths = [] if archives else _list_data_sets(directory)
        model_path = case if is_model_file else find_model_file(directory)
        if not (data_set_paths or (archives := archives or find_archives(model_path))):
            raise InputError("the model has no data set, so there is nothing to compare.", _LAYOUT_HINT)
        tolerance = tolerances.resolve_tolerance(directory)
        session = Session(model_path, **session_options)
        session.validate_outputs()
        data_sets = data_set_paths or read_archive_data_sets(archives, session.graph)
        for data_set in data_sets:
            results.append(DataSetResult(data_set.name, _check_data_set(session, data_set, tolerance)))
        result = CaseResult(case, "passed", note=format_coverage_warning(session), tolerance=tolerance)
        checks = [check for data_set_result in results for check in data_set_result.checks]
        if not have_all_passed(checks):
            hint = rank_arithmetics(
                session,
                checks,
                lambda candidate: [
                    check
                    for data_set in data_sets
                    for check in _check_data_set(candidate, data_set, tolerance)
                ],
            )
            result = replace(
                result, status="failed", matching_arithmetics=hint.matching, closest_arithmetic=hint.closest
            )
    except Exception as error:
        qrun_error = convert_to_qrun_error(error)
        result = CaseResult(case, "error", error=qrun_error.cause, remedy=qrun_error.remedy)
    return replace(result, data_sets=results, elapsed_s=time.perf_counter() - start)


def _list_data_sets(directory: Path) -> list[Path]:
    """Return the data set directories in `directory`. Raise InputError if it is not a test directory."""
    try:
        names = os.listdir(directory)
    except OSError as error:
        raise InputError(f"{error.strerror}.", f"Check the path. {_LAYOUT_HINT}") from None
    if data_set_paths := find_data_sets(directory):
        output_files = (name for name in names if is_data_file(name) and name.lower().startswith("output"))
        if misplaced_name := min(output_files, default=None):
            raise InputError(
                f"{misplaced_name} is outside every data set, so it would not be compared.",
                "Move it into a data set directory, or remove it.",
            )
        return data_set_paths
    if any(is_data_set(directory / name) for name in names if not name.startswith(".")):
        raise InputError("it holds data sets but no model.", "Add the model as model.onnx.")
    if any(name.endswith(".onnx") for name in names):
        return []
    raise InputError("there is no test directory in it or below it.", _LAYOUT_HINT)


def _check_data_set(session: Session, data_set: Path | DataSet, tolerance: CheckTolerance) -> list[Check]:
    """Run `session` on the inputs in `data_set`, and compare the results with its expected outputs."""
    graph = session.graph
    output_names = [info.name for info in graph.outputs]
    kinds = {info.name: info.kind for info in graph.inputs}
    try:
        is_directory = isinstance(data_set, Path)
        if isinstance(data_set, Path):
            data_set = DataSet(
                data_set.name, read_data_set(data_set, "input"), read_data_set(data_set, "output")
            )
        files = data_set.inputs
        # Older test directories also store the inputs that have a default value.
        inputs = graph.required_inputs if len(files) <= len(graph.required_inputs) else graph.inputs
        input_entries = match_entries(files, "input", [info.name for info in inputs], kinds)
        for index, info in enumerate(inputs):
            if (
                info.name not in input_entries
                and info.name not in graph.constants
                and info.kind != "optional"
            ):
                entry_name = f"input_{index}.pb" if is_directory else repr(info.name)
                raise InputError(f"input {info.name!r} is missing.", f"Add it as {entry_name}.")
        output_entries = match_entries(
            data_set.outputs, "output", list(dict.fromkeys(output_names)), graph.names
        )
        for index, name in enumerate(output_names):
            if name not in output_entries:
                entry_name = f"output_{index}.pb" if is_directory else repr(name)
                raise InputError(f"there is no expected output for {name!r}.", f"Add it as {entry_name}.")
        feeds = {
            name: load_entry(entry, TensorSpec(kind=kinds[name])) for name, entry in input_entries.items()
        }
        actual = session.run(feeds, list(dict.fromkeys((*output_names, *output_entries))))
        expected = {
            name: load_entry(entry, TensorSpec(kind=get_output_kind(graph, name, actual[name])))
            for name, entry in output_entries.items()
        }
    except QrunError as error:
        raise type(error)(f"{data_set.name}: {error.cause}", error.remedy) from None
    _, checks = check_computed_tensors(graph, set(output_names), actual, expected, tolerance)
    return checks


def verify_cases(
    cases: Sequence[Path],
    tolerances: ToleranceOverrides,
    archives_by_case: Mapping[Path, Sequence[Path]],
    jobs: int = 1,
    **session_options: Any,
) -> Iterator[CaseResult]:
    """Verify `cases` in `jobs` processes, and yield the results in order.

    `session_options` are keyword arguments of `Session`.
    """
    verify = functools.partial(
        verify_case, tolerances=tolerances, archives_by_case=archives_by_case, **session_options
    )
    if jobs == 1 or len(cases) == 1:
        return map(verify, cases)
    from qrun.analysis.verification.process_pool import map_in_processes

    def create_crash_result(case: Path) -> CaseResult:
        return CaseResult(
            case,
            "error",
            error="the worker process terminated unexpectedly.",
            remedy="Check that there is enough memory.",
        )

    return map_in_processes(verify, cases, jobs, create_crash_result)
