"""Compare a profile with an earlier result of `qrun profile --json`, and decide whether it regressed."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qrun.analysis.profiling.latency import MAX_WAITING_SHARE, estimate_median_interval
from qrun.analysis.profiling.profile import Profile
from qrun.errors import InputError
from qrun.tensor_io.formats.json import load_json
from qrun.tensor_io.read import wrap_read_errors

_SETTING_NAMES = ("cpu", "backend", "threads", "arithmetic")
_MAX_ATTEMPTS = 3
_CERTAIN_SLOWDOWN = 3.0
"""A burst of other work does not explain a time this many times the limit, so it is not measured again."""


@dataclass(frozen=True)
class Baseline:
    """The part of an earlier profile that a comparison needs."""

    time_ms: float
    min_ms: float
    samples_ms: list[float]
    cpu_ms: float | None
    waiting_share: float
    input_shapes: list[list[int]]
    settings: Mapping[str, object]
    node_times_ms: Mapping[tuple[str, str], float]


@dataclass(frozen=True)
class NodeChange:
    """A time is None if that profile has no such node."""

    name: str
    op_type: str
    baseline_ms: float | None
    time_ms: float | None
    change_ms: float


@dataclass(frozen=True)
class BaselineComparison:
    """The change of the median time, in percent, with its 95% confidence interval.

    `passed` is None without `max_regression_percent`. `is_noisy` is set if the interval contains that limit,
    or if other work took the CPU. `differences` names the settings that differ from the baseline's. `nodes`
    has the largest change first.
    """

    baseline_ms: float
    change_percent: float
    interval_percent: tuple[float, float]
    fastest_change_percent: float
    cpu_change_percent: float | None
    max_regression_percent: float | None
    passed: bool | None
    is_noisy: bool
    differences: list[str]
    nodes: list[NodeChange]


def read_baseline(path: Path) -> Baseline:
    """Read the JSON of `qrun profile`. Without raw samples, its fastest and slowest runs stand for them."""
    with wrap_read_errors(path):
        document = load_json(path)
        try:
            return _parse_baseline(document)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"it has no key {error}" if isinstance(error, KeyError) else "a value is invalid"
            raise InputError(
                f"it is not a profile: {problem}.", "Create it with `qrun profile MODEL --json > FILE`."
            ) from None


def _parse_baseline(document: Any) -> Baseline:
    latency = document.get("latency", {})
    time_ms = float(document["time_ms"])
    min_ms = float(document["min_ms"])
    samples_ms = list(map(float, latency.get("samples_ms") or (min_ms, time_ms, document["max_ms"])))
    if not all(0 < value < math.inf for value in (time_ms, min_ms, *samples_ms)):
        raise ValueError
    return Baseline(
        time_ms=time_ms,
        min_ms=min_ms,
        samples_ms=samples_ms,
        cpu_ms=float(latency.get("cpu_ms", 0)) or None,
        waiting_share=float(latency.get("waiting_share", 0)),
        input_shapes=[list(map(int, shape)) for shape in document["inputs"].values()],
        settings={name: document[name] for name in _SETTING_NAMES if name in document},
        node_times_ms=_sum_node_times(
            (str(node["name"]), str(node["op_type"]), float(node["time_ms"])) for node in document["nodes"]
        ),
    )


def _sum_node_times(nodes: Iterable[tuple[str, str, float]]) -> dict[tuple[str, str], float]:
    """Return the time by name and operator. A model may give several nodes one name."""
    times_ms: dict[tuple[str, str], float] = defaultdict(float)
    for name, op_type, time_ms in nodes:
        times_ms[name, op_type] += time_ms
    return dict(times_ms)


def compare_with_baseline(
    profile: Profile, baseline: Baseline, max_regression_percent: float | None
) -> BaselineComparison:
    """Judge the median time.

    Noise only adds time, so a noisy result fails only if the fastest run regresses too. If other work took
    the CPU, no run may have escaped it, so the CPU time must regress as well.
    """
    differences = [
        f"{name} {getattr(profile, name)} (baseline: {value})"
        for name, value in baseline.settings.items()
        if getattr(profile, name) != value
    ]
    shapes = list(profile.inputs.values())
    if sorted(shapes) != sorted(baseline.input_shapes):
        if max_regression_percent is not None:
            raise InputError(
                f"the input shapes are {shapes}, but the baseline's are {baseline.input_shapes}.",
                "Pass the baseline's --inputs or --dim, or record a new baseline.",
            )
        differences.append(f"input shapes {shapes} (baseline: {baseline.input_shapes})")
    ratio = profile.time_ms / baseline.time_ms
    low, high = estimate_median_interval(profile.latency.samples_ms)
    baseline_low, baseline_high = estimate_median_interval(baseline.samples_ms)
    interval = _to_percent(ratio * low / baseline_high), _to_percent(ratio * high / baseline_low)
    fastest_change = _to_percent(profile.min_ms / baseline.min_ms)
    is_noisy = max(profile.latency.waiting_share, baseline.waiting_share) > MAX_WAITING_SHARE
    cpu_change = None
    if baseline.cpu_ms and profile.latency.cpu_ms and profile.threads == baseline.settings.get("threads"):
        cpu_change = _to_percent(profile.latency.cpu_ms / baseline.cpu_ms)
    passed = None
    if (limit := max_regression_percent) is not None:
        is_noisy = is_noisy or interval[0] <= limit < interval[1]
        passed = _to_percent(ratio) <= limit or (is_noisy and fastest_change <= limit)
        if profile.latency.waiting_share > MAX_WAITING_SHARE and cpu_change is not None:
            passed = passed or cpu_change <= limit
    return BaselineComparison(
        baseline_ms=baseline.time_ms,
        change_percent=_to_percent(ratio),
        interval_percent=interval,
        fastest_change_percent=fastest_change,
        cpu_change_percent=cpu_change,
        max_regression_percent=max_regression_percent,
        passed=passed,
        is_noisy=is_noisy,
        differences=differences,
        nodes=_compare_nodes(profile, baseline),
    )


def measure_against_baseline(
    measure: Callable[[int], Profile], baseline: Baseline, max_regression_percent: float | None
) -> tuple[Profile, BaselineComparison]:
    """Call `measure` with the index of the attempt until one passes, and return the fastest attempt."""
    attempts = []
    for index in range(_MAX_ATTEMPTS):
        profile = measure(index)
        comparison = compare_with_baseline(profile, baseline, max_regression_percent)
        attempts.append((profile, comparison))
        limit_ms = baseline.time_ms * (1 + (max_regression_percent or 0) / 100)
        if comparison.passed is not False or profile.min_ms > _CERTAIN_SLOWDOWN * limit_ms:
            break
    return min(attempts, key=lambda attempt: (not attempt[1].passed, attempt[0].time_ms))


def _to_percent(ratio: float) -> float:
    return 100 * (ratio - 1)


def _compare_nodes(profile: Profile, baseline: Baseline) -> list[NodeChange]:
    times_ms = _sum_node_times((node.name, node.op_type, node.time_ms) for node in profile.nodes)
    changes = []
    for key in {**baseline.node_times_ms, **times_ms}:
        baseline_ms = baseline.node_times_ms.get(key)
        time_ms = times_ms.get(key)
        if baseline_ms or time_ms:
            changes.append(NodeChange(*key, baseline_ms, time_ms, (time_ms or 0) - (baseline_ms or 0)))
    return sorted(changes, key=lambda change: -abs(change.change_ms))
