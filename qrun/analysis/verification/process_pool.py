"""Map a function over independent items in worker processes."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool


def map_in_processes[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    process_count: int,
    on_crash: Callable[[Item], Result],
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order.

    If the worker process of an item crashes, for example out of memory, yield `on_crash(item)` instead.
    """
    completed_count = 0
    while completed_count < len(items):
        try:
            for result in _map_in_pool(function, items[completed_count:], process_count):
                yield result
                completed_count += 1
        except BrokenProcessPool:
            # The exception does not identify the item that crashed, so the next item runs in isolation.
            try:
                yield from _map_in_pool(function, [items[completed_count]], 1)
            except BrokenProcessPool:
                yield on_crash(items[completed_count])
            completed_count += 1


def _map_in_pool[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], process_count: int
) -> Iterator[Result]:
    existing_children = set(multiprocessing.active_children())
    with ProcessPoolExecutor(min(process_count, len(items)), multiprocessing.get_context("spawn")) as pool:
        try:
            with block_sigint():
                futures = [pool.submit(function, item) for item in items]
            for future in futures:
                yield future.result()
        except BaseException:  # Exiting the pool would block until all pending items complete.
            for process in set(multiprocessing.active_children()) - existing_children:
                process.terminate()
            raise


@contextlib.contextmanager
def block_sigint() -> Iterator[None]:
    """Block SIGINT in this thread, and so in the processes that it starts within the context.

    Those processes print no traceback on Ctrl-C; the parent terminates them.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
