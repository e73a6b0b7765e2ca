"""Score chunks of samples in this process, in local worker processes or on a Dask cluster.

Each function yields the scores in the order of the samples, and reads only a few chunks ahead.
"""

import collections
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from qrun.analysis.evaluation.scoring import SampleScore, Scorer
from qrun.analysis.inputs.samples import Sample
from qrun.errors import InputError, QrunError

type Chunk = Sequence[tuple[Sample, int | None]]

_CHUNKS_PER_WORKER = 2  # One that runs, and one that is ready.
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 30

_worker_scorer: Scorer  # Set in each local worker process.


def score_serially(scorer: Scorer, chunks: Iterable[Chunk]) -> Generator[SampleScore]:
    for chunk in chunks:
        yield from scorer.score_samples(chunk)


def score_in_processes(scorer: Scorer, chunks: Iterable[Chunk], process_count: int) -> Generator[SampleScore]:
    import multiprocessing
    from concurrent.futures import Future, ProcessPoolExecutor
    from concurrent.futures.process import BrokenProcessPool

    from qrun.analysis.verification.process_pool import block_sigint

    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(process_count, context, _initialize_worker, (scorer,)) as pool:

        def submit_chunk(chunk: Chunk) -> Future[list[SampleScore]]:
            with block_sigint():  # A submission may start a process.
                return pool.submit(_score_in_worker, chunk)

        try:
            yield from _collect_in_order(submit_chunk, chunks, process_count)
        except BrokenProcessPool, BrokenPipeError:
            raise QrunError(
                "a worker process ended abruptly, possibly out of memory.",
                "Pass a smaller --jobs: each process holds every model.",
            ) from None
        except BaseException:  # Leaving the pool would wait for the pending chunks.
            pool.terminate_workers()
            raise


def _initialize_worker(scorer: Scorer) -> None:
    global _worker_scorer
    _worker_scorer = scorer


def _score_in_worker(chunk: Chunk) -> list[SampleScore]:
    return _worker_scorer.score_samples(chunk)


def score_on_cluster(scorer: Scorer, chunks: Iterable[Chunk], address: str) -> Generator[SampleScore]:
    """Send the models and the samples to the workers of the scheduler at `address`, which need no files."""
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask.", "Install it with: pip install 'qrun[cluster]'") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot connect to a Dask scheduler at {address}: {error}",
            "Pass the address that `dask scheduler` prints, such as tcp://HOST:8786.",
        ) from None
    with client:
        _validate_workers(client, address)
        try:
            # In a list, the scorer is one value. Each worker keeps its sessions until the client closes.
            (remote_scorer,) = client.scatter([scorer], broadcast=True, hash=False)
            submit_chunk = functools.partial(client.submit, Scorer.score_samples, remote_scorer, pure=False)
            yield from _collect_in_order(submit_chunk, chunks, sum(client.nthreads().values()))
        except (distributed.KilledWorker, distributed.CancelledError, OSError) as error:
            raise QrunError(f"the cluster at {address} failed: {error}", "Check the workers' logs.") from None


def _validate_workers(client: Any, address: str) -> None:
    """Raise InputError unless the cluster has workers, and all run this version of qrun."""
    try:
        client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise InputError(
            f"the scheduler at {address} has no workers.", f"Start one with `dask worker {address}`."
        ) from None

    def get_version() -> str:  # A local function is pickled by value, so a worker without qrun can call it.
        import importlib.util

        return importlib.import_module("qrun").__version__ if importlib.util.find_spec("qrun") else "missing"

    local_version = get_version()
    for worker, version in client.run(get_version).items():
        if version != local_version:
            raise InputError(
                f"qrun is {version} on the worker {worker}, but {local_version} here.",
                "Install the same version on every worker.",
            )


def _collect_in_order(
    submit_chunk: Callable[[Chunk], Any], chunks: Iterable[Chunk], worker_count: int
) -> Iterator[SampleScore]:
    pending: collections.deque[Any] = collections.deque()
    for chunk in chunks:
        if len(pending) >= _CHUNKS_PER_WORKER * max(1, worker_count):
            yield from pending.popleft().result()
        pending.append(submit_chunk(chunk))
    while pending:
        yield from pending.popleft().result()
