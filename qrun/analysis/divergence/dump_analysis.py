"""Compare a dump with a model: node by node, and end to end."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrun.analysis.divergence.coverage import (
    count_dump_nan_matches,
    list_uncompared_outputs,
    raise_if_output_is_unmatched,
)
from qrun.analysis.divergence.diagnosis import Divergence, diagnose_mismatches
from qrun.analysis.divergence.dump_files import Dump
from qrun.analysis.divergence.end_to_end import (
    EndToEndError,
    measure_final_errors,
    trace_error_growth,
)
from qrun.analysis.divergence.replay import Replay, Scope, TensorMismatch
from qrun.analysis.divergence.tolerance import DumpTolerance
from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.numerics.tensor_like import Array


@dataclass(frozen=True)
class RuntimeReport:
    """How the tensors of the runtime `name` were obtained, in `run_count` runs.

    `method` gave the verdict; `runtime_comparison` describes each. `exposure_changes_outputs` is set if the
    runtime's outputs change when every tensor is exposed.
    """

    name: str
    method: str
    exposure_changes_outputs: bool
    run_count: int


@dataclass(frozen=True)
class LocateResult:
    """The result of `locate`. `node` and `cause` are those of the first entry of `departures`.

    `departures` is in execution order, except that 1-LSB noise comes last. `agrees` is set if it is empty and
    the model outputs in `end_to_end` are within the tolerance. If only the outputs fail, `error_growth` has
    the first tensor that differs, and those at which the error has grown tenfold.

    `compared` counts the compared tensors, `inherited` those that mismatch only through an upstream
    divergence, and `dequantized` those dumped as dequantized floats. `ignored` lists the files that were
    not compared, and `uncompared_outputs` the model outputs that the dump lacks. `nan_matches` counts the
    elements that are NaN in both the dump and the model's result.
    """

    node: str | None
    cause: str | None
    agrees: bool
    compared: int
    inherited: int
    departures: list[Divergence]
    end_to_end: list[EndToEndError]
    error_growth: list[EndToEndError]
    channels_last: bool
    dequantized: int
    ignored: list[str]
    notes: list[str]
    uncompared_outputs: list[str]
    nan_matches: int
    runtime: RuntimeReport | None = None


def analyze_dump(
    replay: Replay,
    dump: Dump,
    layout: str,
    tolerance: DumpTolerance,
    end_to_end: list[EndToEndError] | None = None,
) -> LocateResult:
    """Return the mismatches of `dump`. `end_to_end` replaces the errors of the dump's own outputs."""
    if all(
        name in replay.inputs or not decoded[0].values.size for name, decoded in replay.dump_tensors.items()
    ):
        raise _make_empty_dump_error(dump, replay.original_graph)
    layouts, values, mismatches = _compare_with_best_layouts(replay, layout, tolerance)
    notes: list[str] = []
    divergences = sorted(
        diagnose_mismatches(replay, values, mismatches, tolerance, notes),
        key=lambda divergence: divergence.is_noise,
    )
    uncompared_outputs = list_uncompared_outputs(replay)
    if not divergences:
        raise_if_output_is_unmatched(dump, uncompared_outputs)
    if end_to_end is None:
        end_to_end = measure_final_errors(replay, values, tolerance)
    outputs_agree = not any(error.is_output and error.differing for error in end_to_end)
    is_rounding_only = not outputs_agree and all(divergence.is_noise for divergence in divergences)
    return LocateResult(
        node=divergences[0].node if divergences else None,
        cause=divergences[0].cause if divergences else None,
        agrees=outputs_agree and not divergences,
        compared=replay.compared_count,
        inherited=_count_inherited_errors(replay, values, divergences, tolerance),
        departures=divergences,
        end_to_end=end_to_end,
        error_growth=trace_error_growth(replay, values, tolerance) if is_rounding_only else [],
        channels_last=any(layouts.values()),
        dequantized=sum(decoded[0].dequantized for decoded in replay.dump_tensors.values()),
        ignored=dump.ignored,
        notes=notes,
        uncompared_outputs=uncompared_outputs,
        nan_matches=count_dump_nan_matches(replay, layouts),
    )


def _count_inherited_errors(
    replay: Replay, values: Scope, divergences: Sequence[Divergence], tolerance: DumpTolerance
) -> int:
    """Return the number of dumped tensors downstream of `divergences` that differ from an end-to-end run."""
    diverged_names = {divergence.tensor for divergence in divergences}
    downstream_names = set(diverged_names)
    for node in replay.nodes:
        if not downstream_names.isdisjoint(node.reads):
            downstream_names.update(node.outputs)
    return sum(
        not replay.get_tolerance(name, tolerance).is_match(values[name], replay.golden[name])
        for name in downstream_names - diverged_names
        if name in replay.dump_tensors and name in replay.golden
    )


def _make_empty_dump_error(dump: Dump, graph: Graph) -> InputError:
    if not dump.ignored:
        problem = "holds only the model's inputs or empty tensors" if dump.tensors else "is empty"
        return InputError(
            f"0 tensors were compared: the dump {problem}.", "Dump at least one node's output into it."
        )
    example = graph.outputs[0].name if graph.outputs else "name"
    return InputError(
        f"0 tensors were compared: nothing in the dump, such as {dump.ignored[0]}, is a node's output.",
        f"Name each .bin, .raw, .npy or .pb file after its tensor, such as {example!r}, or give --map FILE.",
    )


def _compare_with_best_layouts(
    replay: Replay, layout: str, tolerance: DumpTolerance
) -> tuple[dict[int, bool], dict[str, Array], list[TensorMismatch]]:
    """Compare the dump under the layouts that give the fewest mismatches.

    Returns whether the dump is channels-last for each rank, the device's tensors, and the mismatches.
    """
    votes: Counter[int] = Counter()
    ambiguous_ranks = set()
    for dump_tensor in itertools.chain.from_iterable(replay.dump_tensors.values()):
        rank = len(dump_tensor.shape)
        golden = replay.golden.get(dump_tensor.tensor)
        if dump_tensor.channels_last is None:
            ambiguous_ranks.add(rank)
            if golden is not None and layout == "auto":
                nchw_mismatch_count, nhwc_mismatch_count = (
                    np.count_nonzero(dump_tensor.to_model_layout({rank: channels_last}) != golden)
                    for channels_last in (False, True)
                )
                votes[rank] += int(np.sign(nchw_mismatch_count - nhwc_mismatch_count))
        elif dump_tensor.channels_last:
            votes[rank] += 1
    layouts = {rank: vote > 0 for rank, vote in votes.items()}
    if layout != "auto":
        layouts |= dict.fromkeys(ambiguous_ranks, layout == "nhwc")
    values, lazy_mismatches = replay.compare_with_dump(layouts, tolerance)
    mismatches = list(lazy_mismatches)
    for rank in sorted(ambiguous_ranks) if layout == "auto" else ():
        flipped_layouts = {**layouts, rank: not layouts.get(rank)}
        flipped_values, lazy_mismatches = replay.compare_with_dump(flipped_layouts, tolerance)
        # Stop as soon as the flipped layout has as many mismatches as the current one.
        flipped_mismatches = list(itertools.islice(lazy_mismatches, len(mismatches)))
        if len(flipped_mismatches) < len(mismatches):
            layouts = flipped_layouts
            values = flipped_values
            mismatches = flipped_mismatches
    return layouts, values, mismatches
