"""Run independent NumPy computations on several threads. NumPy releases the GIL inside its loops."""

import contextvars
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

from qrun.float_environment import use_default_float_environment

_MAX_THREAD_COUNT = 4
"""More threads contend for the GIL, and each holds temporary arrays."""


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Collection[Item], thread_count: int
) -> list[Result]:
    """Return the result of `function` for each of `items`, in order, with the caller's `np.errstate`."""
    if thread_count < 2 or len(items) < 2:
        return [function(item) for item in items]
    context = contextvars.copy_context()

    @use_default_float_environment
    def call_in_context(item: Item) -> Result:
        return context.copy().run(function, item)

    with ThreadPoolExecutor(min(thread_count, _MAX_THREAD_COUNT)) as executor:
        return list(executor.map(call_in_context, items))
