"""Loop and Scan with a known trip count as one `scan`, which the native backend runs without Python."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.iteration import run_iteration
from qrun.limits import check_tensor_size
from qrun.numerics.scan import scan
from qrun.numerics.shape_ops import broadcast_to, defer_constant, make_index_range
from qrun.numerics.tensor_like import TensorLike

_MAX_STATE_HISTORY_BYTES = 1 << 26
"""`scan` keeps the states of every iteration. Larger states make the overhead of a Python loop negligible."""

type LoopBody = Callable[[TensorLike, Sequence[TensorLike]], Sequence[TensorLike]]
"""Maps the int64 iteration index and the states to the next states, followed by the scan outputs."""


def require_traceable(condition: object, reason: str) -> None:
    """End the trace of the current node unless `condition` is true. It then runs on NumPy, for `reason`."""
    if not condition:
        raise KernelError(reason, "")


def trace_loop(
    body: LoopBody, trip_count: int, states: Sequence[TensorLike]
) -> tuple[list[TensorLike], list[TensorLike]]:
    """Return the final `states` after `trip_count` iterations of `body`, and its stacked scan outputs."""
    require_traceable(trip_count > 0, "it has no iteration")
    indices = make_index_range(trip_count).astype(np.int64)
    # This call only determines the shapes of the scan outputs. Nothing uses its operations.
    results = run_iteration(0, body, indices[0, ...], states)
    require_traceable(
        all(hasattr(x, "dtype") for x in (*states, *results)), "it has a value that is not a tensor"
    )
    require_traceable(
        trip_count * sum(x.size * x.itemsize for x in states) <= _MAX_STATE_HISTORY_BYTES,
        f"its states take more than {_MAX_STATE_HISTORY_BYTES} bytes over all iterations",
    )
    state_count = len(states)
    for x in results[state_count:]:
        check_tensor_size((trip_count, *x.shape), x.itemsize)
    placeholders = [broadcast_to(np.zeros((), x.dtype), x.shape) for x in results[state_count:]]
    # If the body only captures traced tensors, `scan` would otherwise unroll every iteration.
    indices = functools.reduce(defer_constant, results, indices)
    histories = scan(
        indices,
        *states,
        *placeholders,
        step=lambda values, index: run_iteration(0, body, index, values[:state_count]),
    )
    return [x[-1, ...] for x in histories[:state_count]], [x[1:] for x in histories[state_count:]]
