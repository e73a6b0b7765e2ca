"""Compare a model's outputs with expected values."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal

import numpy as np

from qrun.analysis.metrics import Diff
from qrun.analysis.verification.tensor_check import Check, check_tensor
from qrun.analysis.verification.tolerances import CheckTolerance
from qrun.graph.ir import Graph, Value


def check_outputs(
    graph: Graph, outputs: Mapping[str, Value], expected: Mapping[str, Value], tolerance: CheckTolerance
) -> list[Check]:
    """Compare each value of `outputs`, which are tensors of `graph`, that `expected` also has."""
    names = [name for name in outputs if name in expected]
    return [
        check
        for name in names
        for check in _check_value(graph, name, outputs[name], expected[name], tolerance)
    ]


def is_provided_tensor(graph: Graph, name: str) -> bool:
    """Return whether `name` is an input or a constant of `graph`, which no node computes."""
    return name not in graph.producers


def check_computed_tensors(
    graph: Graph,
    output_names: Collection[str],
    actual: Mapping[str, Value],
    expected: Mapping[str, Value],
    tolerance: CheckTolerance,
) -> tuple[list[str], list[Check]]:
    """Return the names of the tensors that count as compared, and the checks to report.

    An input or constant outside `output_names` can fail a sample, but its match is not reported.
    """
    provided = {
        name: value
        for name, value in expected.items()
        if name not in output_names and is_provided_tensor(graph, name)
    }
    computed = {name: value for name, value in expected.items() if name not in provided}
    failures = [check for check in check_outputs(graph, actual, provided, tolerance) if not check.diff.passed]
    return list(computed), [*failures, *check_outputs(graph, actual, computed, tolerance)]


def have_all_passed(checks: Sequence[Check]) -> bool:
    return all(check.diff.passed for check in checks)


def _check_value(
    graph: Graph, name: str, actual: object, expected: object, tolerance: CheckTolerance
) -> Iterator[Check]:
    """Yield one check for a tensor or an empty value, or one for each element of a sequence or map."""
    if isinstance(actual, np.generic):  # The values of a map are scalars.
        actual = np.asarray(actual)
    actual_structure = _describe_structure(actual)
    expected_structure = _describe_structure(expected)
    if actual_structure != expected_structure:
        yield Check(name, Diff(False, f"it is {actual_structure}, but {expected_structure} is expected"))
    elif isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
        yield check_tensor(graph, name, actual, expected, tolerance)
    elif not actual:
        yield Check(name, Diff(True))
    elif isinstance(actual, list | dict) and isinstance(expected, list | dict):
        for key in actual if isinstance(actual, dict) else range(len(actual)):
            yield from _check_value(graph, f"{name}[{key}]", actual[key], expected[key], tolerance)
    else:
        raise TypeError(f"cannot compare {name!r}: {type(actual).__name__} with {type(expected).__name__}")


def _describe_structure(value: object) -> str:
    """Return a phrase for the kind of `value`, with the length of a sequence or the keys of a map."""
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    if isinstance(value, dict):
        return f"a map of {sorted(value)}"
    return "an empty optional" if value is None else "a tensor"


def get_output_kind(graph: Graph, name: str, actual: Value) -> str:
    """Return the kind of the output `name`, which selects the message type of its `.pb` file.

    If the model does not declare the kind, it is inferred from `actual`.
    """
    declared = next((info.kind for info in graph.outputs if info.name == name), "tensor")
    if declared != "tensor" or isinstance(actual, np.ndarray):
        return declared
    return get_container_kind(actual)


def get_container_kind(value: Value) -> Literal["sequence", "optional", "map"]:
    """Return the kind of `value`, which is not a tensor."""
    return "optional" if value is None else "map" if isinstance(value, dict) else "sequence"
