"""Measure a device's tensors against a run that ignores the dump, so that errors accumulate."""

import math
from dataclasses import dataclass

import numpy as np

from qrun.analysis.divergence.replay import Replay, Scope
from qrun.analysis.divergence.tolerance import DumpTolerance
from qrun.passes.qdq_patterns import assign_main_nodes

_TENFOLD_DB = 20


@dataclass(frozen=True)
class EndToEndError:
    """`differing` of the `count` elements of `tensor`, which `node` computes, are outside the tolerance.

    `max_error` is in LSB if `is_quantized` is set. `is_output` marks a model output or its quantized form.
    """

    tensor: str
    node: str | None
    is_output: bool
    is_quantized: bool
    count: int
    differing: int
    max_error: float
    sqnr_db: float


def measure_final_errors(replay: Replay, values: Scope, tolerance: DumpTolerance) -> list[EndToEndError]:
    """Return the error of each dumped model output or, without any, of the last dumped tensor."""
    comparable_names = _list_comparable_tensors(replay)
    errors = []
    for output_name in dict.fromkeys(info.name for info in replay.original_graph.outputs):
        candidates = (
            replay.tensor_by_dumped_name.get(output_name, output_name),
            replay.find_dequantized_name(output_name),
        )
        if name := next(filter(comparable_names.__contains__, candidates), None):
            errors.append(_measure_error(replay, name, values, tolerance, output_name))
    return errors or [_measure_error(replay, name, values, tolerance) for name in [*comparable_names][-1:]]


def trace_error_growth(replay: Replay, values: Scope, tolerance: DumpTolerance) -> list[EndToEndError]:
    """Return the first dumped tensor that differs at all, and each later one with ten times the error."""
    errors = []
    threshold_db = math.inf
    for name in _list_comparable_tensors(replay):
        sqnr_db = replay.measure_sqnr_db(name, values[name], replay.golden[name])
        if sqnr_db < threshold_db:
            errors.append(_measure_error(replay, name, values, tolerance))
            threshold_db = sqnr_db - _TENFOLD_DB
    return errors


def _list_comparable_tensors(replay: Replay) -> dict[str, None]:
    """Return the dumped node outputs that have an end-to-end value, as an ordered set."""
    names = (name for node in replay.nodes for name in node.outputs)
    return dict.fromkeys(name for name in names if name in replay.dump_tensors and name in replay.golden)


def _measure_error(
    replay: Replay, name: str, values: Scope, tolerance: DumpTolerance, output_name: str = ""
) -> EndToEndError:
    """Return the error of `name`, which represents the model output `output_name` unless that is empty."""
    device = values[name]
    expected = replay.golden[name]
    tolerance = replay.get_tolerance(name, tolerance)
    # A device that dumps the floats inside QDQ groups may compute the groups in float.
    if output_name and replay.alternative_paths and not tolerance.is_match(device, expected):
        literal = replay.compute_literal_value(name)
        expected = literal if tolerance.is_match(device, literal) else expected
    mismatch_mask = tolerance.compute_mismatch_mask(device, expected)
    magnitudes = np.abs(device.astype(np.float64) - expected.astype(np.float64))
    # A NaN magnitude is either a match of two equal non-finite values, or a mismatch.
    magnitudes = np.where(np.isnan(magnitudes), np.where(mismatch_mask, np.inf, 0), magnitudes)
    lsb = replay.get_lsb(name)
    subgraph = replay.find_subgraph(name)
    return EndToEndError(
        tensor=output_name if output_name in replay.tensor_by_dumped_name else name,
        node=assign_main_nodes(subgraph, replay.varying_names)[subgraph[-1]].label,
        is_output=bool(output_name),
        is_quantized=lsb is not None,
        count=expected.size,
        differing=int(np.count_nonzero(mismatch_mask)),
        max_error=float(magnitudes.max(initial=0)) / (lsb or 1),
        sqnr_db=replay.measure_sqnr_db(name, device, expected),
    )
