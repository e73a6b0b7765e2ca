"""A loop with carried state, which the native backend runs without returning to Python."""

from collections.abc import Callable, Sequence

import numpy as np

from qrun.numerics.dispatch import primitive
from qrun.numerics.tensor_like import TensorLike

type ScanBody = Callable[[Sequence[TensorLike], TensorLike], Sequence[TensorLike]]
"""A loop body, which maps the current states and one slice of the scanned tensor to the next states."""


@primitive
def scan(sequence: TensorLike, *states: TensorLike, step: ScanBody) -> list[TensorLike]:
    """Apply `states = step(states, item)` to each `item` along the first axis of `sequence`.

    Return one tensor per state, which stacks its initial value and its value after each iteration.
    """
    states_by_iteration = [tuple(states)]
    for item in np.asarray(sequence):
        states_by_iteration.append(tuple(step(states_by_iteration[-1], item)))
    return [np.stack(values) for values in zip(*states_by_iteration, strict=True)]
