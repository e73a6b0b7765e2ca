"""Diagnose each mismatched tensor of a dump: the responsible node, the cause, and the size of the error."""

import functools
import math
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from qrun.analysis.divergence.error_map import ErrorMap, build_error_map
from qrun.analysis.divergence.fault_models import FaultModel
from qrun.analysis.divergence.fault_search import FaultMatch, FaultSearch
from qrun.analysis.divergence.replay import Replay, Scope, TensorMismatch
from qrun.analysis.divergence.reproducer import Reproducer, make_reproducer
from qrun.analysis.divergence.tolerance import DumpTolerance
from qrun.graph.dtypes import is_float
from qrun.graph.ir import Node
from qrun.graph.op_traits import EXACT_OPS
from qrun.kernels.quantized.integer_layer import is_convolution
from qrun.numerics.tensor_like import Array
from qrun.passes.qdq_patterns import assign_main_nodes, get_source_node
from qrun.passes.quantizers import get_standard_op_type

_MAX_FAILED_SEARCHES = 4
"""After this many divergences of unknown cause, only a larger error than all of them gets a full search."""
_MAX_NOISE_FRACTION = 0.1
"""Another order of operations flips few values. A wrong rounding mode, such as truncation, flips half."""
_MAX_NOISE_ELEMENTS = 2
"""This many flipped values count as noise even in a small tensor."""


@dataclass(frozen=True)
class Divergence:
    """A dumped tensor that mismatches what the model computes from the device's preceding tensors.

    `span` lists the nodes since the nearest dumped tensors. `node` is the responsible node if `pinned` is
    set, and otherwise the last candidate; it is None for a model input. `cause` is None unless a fault
    model reproduces the tensor. Calling `reproducer` builds a `Reproducer`; it is None for an input or an
    accumulator. `is_noise` is set if few values differ, each by 1 LSB. `near_cause` is a cause that comes
    within 1 LSB of the tolerance, where `cause` is None.
    """

    node: str | None
    op_type: str | None
    cause: str | None
    detail: str
    tensor: str
    file: str
    span: list[str]
    pinned: bool
    errors: ErrorMap
    sqnr_db: float
    is_noise: bool
    near_cause: str | None
    reproducer: Callable[[], Reproducer] | None = field(repr=False)


def diagnose_mismatches(
    replay: Replay,
    values: Scope,
    mismatches: Sequence[TensorMismatch],
    dump_tolerance: DumpTolerance,
    notes: list[str],
) -> Iterator[Divergence]:
    """Yield a diagnosis of each independent mismatch, and append any warnings to `notes`."""
    expected_values: dict[str, Array] = {}  # The expected value of each mismatched tensor.
    reported_nodes: set[Node] = set()
    matched_faults: set[FaultModel] = set()
    # Noise has a separate budget, so that it cannot use up that of the larger errors.
    failed_search_counts: Counter[bool] = Counter()
    lowest_failed_sqnr_db = math.inf
    for mismatch in mismatches:
        tensor = mismatch.dump_tensor.tensor
        tolerance = replay.get_tolerance(tensor, dump_tolerance)
        device = mismatch.device
        expected_values[tensor] = mismatch.expected
        subgraph = replay.find_subgraph(tensor)
        group_operators = assign_main_nodes(subgraph, replay.varying_names)
        main_nodes = set(group_operators.values())
        operators = [node for node in subgraph if node in main_nodes]
        arithmetic_nodes = [
            node for node in operators if get_standard_op_type(node) not in EXACT_OPS
        ] or operators
        scope = ChainMap({tensor: mismatch.expected}, values)
        restored = {
            name: expected_values[name] for node in subgraph for name in node.reads if name in expected_values
        }
        if restored and tolerance.is_match(
            device, replay.rerun_dependents(subgraph, scope, restored)[tensor]
        ):
            notes.append(
                f"{mismatch.dump_tensor.file} matches the expected values of "
                f"{next(iter(restored))!r}, not the dumped ones: that tensor may have been corrupted only "
                "when it was dumped."
            )
            continue
        if not reported_nodes.isdisjoint(map(get_source_node, arithmetic_nodes)):
            # These nodes are already reported through another dumped consumer.
            continue
        channels_first = device.ndim > 3 or any(
            is_convolution(node.op_type) for node in arithmetic_nodes[-1:]
        )
        mismatch_mask = tolerance.compute_mismatch_mask(device, mismatch.expected)
        errors = build_error_map(device, mismatch.expected, mismatch_mask, channels_first)
        sqnr_db = replay.measure_sqnr_db(tensor, device, mismatch.expected)
        is_noise = _is_rounding_noise(errors, replay.get_lsb(tensor))
        search = FaultSearch(replay, subgraph, tensor, device, scope, tolerance)
        matches = search.find_matches(matched_faults) if matched_faults else []
        is_largest = not is_noise and sqnr_db < lowest_failed_sqnr_db
        if not matches and (failed_search_counts[is_noise] < _MAX_FAILED_SEARCHES or is_largest):
            matches = search.find_matches()
        matched_faults.update(match.fault_model for match in matches)
        if not matches:
            failed_search_counts[is_noise] += 1
            lowest_failed_sqnr_db = sqnr_db if is_largest else lowest_failed_sqnr_db
        matched_nodes = list(
            dict.fromkeys(group_operators.get(match.node, match.node) for match in matches if match.node)
        )
        suspects = matched_nodes or arithmetic_nodes[::-1]
        reported_nodes.update(map(get_source_node, suspects))
        reproducer_nodes = subgraph
        if matched_nodes == operators[-1:]:  # The reproducer omits the correct upstream nodes.
            reproducer_nodes = [node for node in subgraph if group_operators.get(node) is operators[-1]]
        reproducer = functools.partial(make_reproducer, replay, reproducer_nodes, tensor, device, scope)
        yield Divergence(
            node=suspects[0].label if suspects else None,
            op_type=get_source_node(suspects[0]).op_type if suspects else None,
            cause=_format_cause(matches),
            detail=_format_detail(matches, matched_nodes, search, arithmetic_nodes, errors),
            tensor=tensor,
            file=mismatch.dump_tensor.file,
            span=list(dict.fromkeys(node.label for node in operators)),
            pinned=len(suspects) == 1,
            errors=errors,
            sqnr_db=sqnr_db,
            is_noise=is_noise,
            near_cause=search.near_match.fault_model.cause if search.near_match and not matches else None,
            reproducer=reproducer if tensor in replay.original_graph.producers else None,
        )


def _is_rounding_noise(errors: ErrorMap, lsb: float | None) -> bool:
    """Return whether `errors` are a few flips of `lsb`, which is None for a tensor that is not quantized."""
    max_count = max(_MAX_NOISE_ELEMENTS, _MAX_NOISE_FRACTION * errors.count)
    return lsb is not None and errors.max_error < 1.5 * lsb and errors.differing <= max_count


def _format_cause(matches: Sequence[FaultMatch]) -> str | None:
    """Join the distinct causes of `matches`, as in "tflite or cmsis-nn rounding"."""
    causes = " or ".join(dict.fromkeys(match.fault_model.cause for match in matches))
    return re.sub(r" rounding(?= or \S+ rounding)", "", causes) or None


def _format_detail(
    matches: Sequence[FaultMatch],
    matched_nodes: Sequence[Node],
    search: FaultSearch,
    arithmetic_nodes: Sequence[Node],
    errors: ErrorMap,
) -> str:
    """Describe the matching fault models or, without any, suggest how to narrow the search."""
    if matches:
        details = "; or ".join(dict.fromkeys(match.fault_model.detail for match in matches))
        if len(matched_nodes) > 1:
            return f"{details}, in any one of {', '.join(repr(node.label) for node in matched_nodes)}"
        return details if matched_nodes else f"{details}, in every node of the subgraph"
    if not arithmetic_nodes:
        return "the device ran on a different input; check its preprocessing"
    text = "no known fault reproduces the dump"
    if len(arithmetic_nodes) > 1:
        middle = get_source_node(arithmetic_nodes[len(arithmetic_nodes) // 2 - 1])
        reason = "the subgraph is too large to try each fault in each node" if search.exceeds_budget else text
        text = f"{reason}; dump the output of {middle.label!r} to bisect the subgraph"
    if search.near_match is not None:
        cause = search.near_match.fault_model.cause
        text += f"; {cause!r} comes within 1 LSB of the tolerance, so try a larger --steps"
    elif errors.max_error == 1 and not is_float(search.device.dtype):
        text += "; every error is 1 LSB, as when floats are summed in another order, which --steps 1 allows"
    return text
