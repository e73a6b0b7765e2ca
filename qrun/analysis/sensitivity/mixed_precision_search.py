"""Choose the quantizers to leave in float."""

from collections.abc import Callable, Sequence

from qrun.analysis.sensitivity.qdq.quantizers import Quantizer

type MeasureSelections = Callable[[Sequence[list[Quantizer]]], list[float]]
"""Returns the output score in dB for each selection of quantizers to keep in float."""

_MAX_SEARCH_ROUNDS = 3
"""Limits the search time, since a round builds and runs about two models per swap candidate."""
_SWAP_CANDIDATE_COUNT = 6
"""The number of selected quantizers, and of unselected ones, that a round considers for a swap."""
_MIN_SWAP_GAIN_DB = 0.5
"""A smaller gain may be specific to the samples, so it does not override the ranking."""


def count_candidates(keep_float: int) -> int:
    """Return the number of top-ranked quantizers that the search for `keep_float` starts from."""
    return keep_float + _SWAP_CANDIDATE_COUNT if keep_float else 0


def select_float_quantizers(
    ranked: Sequence[Quantizer], keep_float: int, measure: MeasureSelections
) -> list[Quantizer]:
    """Select quantizers from the top of `ranked`, within a budget of `keep_float` QuantizeLinear nodes.

    The first is always selected. Errors can cancel or reinforce each other, which a ranking of single
    quantizers does not show, so a local search then swaps one of the last selected for one of the next in
    rank, if adding that one gains more than `_MIN_SWAP_GAIN_DB` and the swap as a whole raises the SQNR.
    """
    selected = list(ranked[:1])
    budget = max(keep_float, _compute_cost(ranked[:1]))
    for quantizer in ranked[1:]:
        if _compute_cost([*selected, quantizer]) <= budget:
            selected.append(quantizer)
    for _ in range(_MAX_SEARCH_ROUNDS):
        candidates = [quantizer for quantizer in ranked if quantizer not in selected][:_SWAP_CANDIDATE_COUNT]
        if not candidates or len(selected) == 1:
            break
        current_sqnr_db, *scores = measure([selected, *([*selected, quantizer] for quantizer in candidates)])
        if not max(scores) > current_sqnr_db + _MIN_SWAP_GAIN_DB:
            break
        best_candidate = candidates[scores.index(max(scores))]
        swaps = [
            [*(quantizer for quantizer in selected if quantizer is not removed), best_candidate]
            for removed in selected[1:][-_SWAP_CANDIDATE_COUNT:]
        ]
        swaps = [swap for swap in swaps if _compute_cost(swap) <= budget]
        scores = measure(swaps)
        if not swaps or not max(scores) > current_sqnr_db:
            break
        selected = sorted(swaps[scores.index(max(scores))], key=ranked.index)
    return selected


def _compute_cost(quantizers: Sequence[Quantizer]) -> int:
    """Return the number of QuantizeLinear nodes in `quantizers`. A quantizer without any counts as 1."""
    return sum(max(1, len(quantizer.nodes)) for quantizer in quantizers)
