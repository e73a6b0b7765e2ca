"""Hints about target arithmetics: uncovered operators, and alternatives that match the expected values."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qrun.analysis.metrics import Diff
from qrun.analysis.verification.checks import have_all_passed
from qrun.analysis.verification.tensor_check import Check
from qrun.errors import QrunError
from qrun.graph.ir import Graph
from qrun.numerics.target_arithmetic import TARGETS
from qrun.passes.pipeline import ARITHMETICS
from qrun.session import Session

_MAX_EXPLANATIONS = 3


@dataclass(frozen=True)
class ArithmeticDistance:
    """Under `arithmetic`, `differing` of `count` values mismatch. `sqnr_db` is that of the worst tensor."""

    arithmetic: str
    count: int
    differing: int
    sqnr_db: float


@dataclass(frozen=True)
class ArithmeticHint:
    """The other arithmetics that pass or, without any, the closest one, which may be the one that failed."""

    matching: Sequence[str] = ()
    closest: ArithmeticDistance | None = None


def format_coverage_warning(session: Session) -> str | None:
    """Return a warning that lists the operators that `session.arithmetic` does not model, or None."""
    if session.arithmetic not in TARGETS:
        return None
    from qrun.passes.target_arithmetic import explain_uncovered_nodes, find_uncovered_nodes

    counts = Counter(node.op_type for node in find_uncovered_nodes(session.prepared, session.arithmetic))
    if not counts:
        return None
    summary = ", ".join(f"{count} {op_type}" for op_type, count in counts.most_common())
    warning = f"{session.arithmetic} does not cover {summary}; the target may round these differently."
    explanations = explain_uncovered_nodes(session.prepared, session.arithmetic)
    return " ".join([warning, *explanations[:_MAX_EXPLANATIONS]])


def rank_arithmetics(
    session: Session, failed_checks: Sequence[Check], run_checks: Callable[[Session], Sequence[Check]]
) -> ArithmeticHint:
    """Call `run_checks` under each other arithmetic, after `session` gave `failed_checks`."""
    failed_nodes = _summarize_nodes(session.prepared)
    options = session.options
    output_names = [info.name for info in session.outputs]
    checks_by_arithmetic = {session.arithmetic: failed_checks}
    for arithmetic in ARITHMETICS:
        if arithmetic == session.arithmetic:
            continue
        # A target that cannot run the model did not produce the expected values.
        with contextlib.suppress(QrunError):
            candidate = Session(
                session.graph, options.backend, options.threads, arithmetic, outputs=output_names
            )
            if _summarize_nodes(candidate.prepared) != failed_nodes:
                checks_by_arithmetic[arithmetic] = run_checks(candidate)
    matches = [name for name, checks in checks_by_arithmetic.items() if have_all_passed(checks)]
    if matches or len(checks_by_arithmetic) == 1 or any(check.diff.problem for check in failed_checks):
        return ArithmeticHint(matches)
    distances = [_measure_distance(name, checks) for name, checks in checks_by_arithmetic.items()]
    return ArithmeticHint([], min(distances, key=lambda each: (-each.sqnr_db, each.differing)))


def _measure_distance(arithmetic: str, checks: Sequence[Check]) -> ArithmeticDistance:
    diffs = [check.diff for check in checks]
    return ArithmeticDistance(
        arithmetic=arithmetic,
        count=sum(diff.count for diff in diffs),
        differing=sum(diff.differing for diff in diffs),
        sqnr_db=min(map(_get_sqnr_db, diffs)),
    )


def _get_sqnr_db(diff: Diff) -> float:
    """Return the SQNR of `diff`, or an infinity where it does not describe the result."""
    if diff.sqnr_db is None or diff.max_error == math.inf:
        return math.inf if diff.passed else -math.inf
    return diff.sqnr_db


def _summarize_nodes(graph: Graph) -> list[tuple[str, str, list[str | int]]]:
    """Return the domain, operator and string or integer attributes of each node.

    Two arithmetics with equal summaries are equivalent for this model, so only one needs to run.
    """
    return [
        (
            node.domain,
            node.op_type,
            [value for value in node.attributes.values() if isinstance(value, str | int)],
        )
        for node in graph.walk_nodes()
    ]
