"""Choose the next token from logits, with the same result on every machine."""

import math
import random

import numpy as np

from qrun.analysis.quality.softmax import compute_softmax_terms
from qrun.errors import InputError, ModelError
from qrun.numerics.tensor_like import Array


class Sampler:
    """Greedy unless an argument is set. Sampling defaults to `temperature` 1, `top_p` 1, `seed` 0."""

    def __init__(
        self, temperature: float | None = None, top_p: float | None = None, seed: int | None = None
    ) -> None:
        if temperature is not None and not 0 <= temperature < math.inf:
            raise InputError(f"temperature is {temperature}.", "Pass a positive number, or 0 for greedy.")
        if top_p is not None and not 0 < top_p <= 1:
            raise InputError(f"top_p is {top_p}.", "Pass a number above 0 and at most 1.")
        if seed is not None and seed < 0:
            raise InputError(f"seed is {seed}.", "Pass a non-negative integer.")
        default_temperature = 0.0 if top_p is None and seed is None else 1.0
        self._temperature = default_temperature if temperature is None else temperature
        self._top_p = top_p or 1.0
        # Python guarantees the sequence of `random()` for a seed across versions; NumPy's Generator does not.
        self._generator = random.Random(seed or 0)

    def select_token(self, logits: Array) -> int:
        """Return a token ID for the vector `logits`. Among equal logits, the lower ID ranks first."""
        best_id = int(np.argmax(logits))
        maximum = float(logits[best_id])
        if not math.isfinite(maximum):
            raise ModelError(
                f"the model's logits contain {maximum}.",
                "Find the first node that produces it with `qrun run MODEL --text PROMPT`.",
            )
        if not self._temperature:
            return best_id
        with np.errstate(over="ignore"):
            weights = compute_softmax_terms((logits.astype(np.float64) - maximum) / self._temperature).weights
        if self._top_p < 1:
            weights = _keep_nucleus(weights, self._top_p)
        cumulative = np.cumsum(weights)
        return int(np.searchsorted(cumulative, self._generator.random() * cumulative[-1], side="right"))


def _keep_nucleus(weights: Array, top_p: float) -> Array:
    """Return `weights` with zeros outside the smallest set of top tokens that has `top_p` of their sum."""
    descending = np.sort(weights)[::-1]
    cumulative = np.cumsum(descending)
    kept_count = int(np.searchsorted(cumulative, top_p * cumulative[-1])) + 1
    threshold = descending[kept_count - 1]
    is_kept = weights > threshold
    is_kept[np.flatnonzero(weights == threshold)[: kept_count - np.count_nonzero(is_kept)]] = True
    return np.where(is_kept, weights, 0.0)
