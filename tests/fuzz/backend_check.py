"""Check that the native backend matches the NumPy backend bit for bit, and that results own their memory."""

import itertools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

import qrun
from qrun.runtime.native.executor import NativeExecutor
from tests.fuzz.layouts import apply_layout
from tests.fuzz.results import Finding, describe_difference, run_session
from tests.fuzz.tensors import EMPTY_RUN, F32, RUN_COUNT

RUNS_UNTIL_DIRECT_CALL = 3


def alias_feeds(feeds, earlier_outputs):
    """Replace each float32 feed with the first earlier output or feed of the same shape."""
    candidates = [array for array in (*earlier_outputs, *feeds.values()) if array.dtype == F32]
    return {
        name: next(array for array in candidates if array.shape == value.shape)
        if value.dtype == F32
        else value
        for name, value in feeds.items()
    }


def compare_results(case, run_index, actual, expected):
    """Yield a finding for each difference between `actual` and `expected`, results of `run_session`."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        producers = {name: node.op_type for node in case.nodes for name in node.output}
        for name, value in expected.items():
            if message := describe_difference(actual[name], value):
                producer = producers.get(name, "input")
                yield Finding("native differs from numpy", f"run {run_index}: {producer} {name}: {message}")
    elif isinstance(expected, dict):
        yield Finding("rejected by native only", f"run {run_index}: {actual.cause}")
    # In EMPTY_RUN, the native backend may skip an invalid node whose values are unused.
    elif isinstance(actual, dict) and run_index != EMPTY_RUN:
        yield Finding("rejected by numpy only", f"run {run_index}: {expected.cause}")


def check_ownership(run_index, results, feeds):
    for name, value in results.items():
        if not value.flags.writeable:
            yield Finding("read-only output", f"run {run_index}: {name}")
        if any(np.may_share_memory(value, feed) for feed in feeds.values()):
            yield Finding("output overlaps a feed", f"run {run_index}: {name}")
    for first, second in itertools.combinations(results, 2):
        if np.may_share_memory(results[first], results[second]):
            yield Finding("outputs overlap", f"run {run_index}: {first} and {second}")


def check_sequential_runs(case, native, reference, output_names):
    retained = []  # Pairs of an output that stays referenced and a copy of it.
    for run_index, (arrays, layouts) in enumerate(zip(case.feed_sets, case.layouts, strict=True)):
        feeds = {name: apply_layout(value, layouts.get(name, "c")) for name, value in arrays.items()}
        if run_index == RUN_COUNT - 1:
            feeds = alias_feeds(feeds, [output for output, _ in retained])
        originals = {name: value.astype(value.dtype.newbyteorder("="), "C") for name, value in feeds.items()}
        expected = run_session(reference, feeds if run_index % 2 else originals, output_names)
        actual = run_session(native, feeds, output_names)
        yield from compare_results(case, run_index, actual, expected)
        if not (isinstance(actual, dict) and isinstance(expected, dict)):
            continue
        yield "backend_runs"
        yield from check_ownership(run_index, actual, feeds)
        yield from check_ownership(run_index, expected, feeds)
        for value in actual.values():
            if run_index % 2 == 0 and run_index:
                retained.append((value, value.copy()))
            elif value.flags.writeable:
                value[...] = 77  # Changes a later run if the session still refers to this memory.
        if any(describe_difference(feeds[name].astype(x.dtype), x) for name, x in originals.items()):
            yield Finding("feed modified", f"run {run_index}")
        if any(describe_difference(*pair) for pair in retained):
            yield Finding("earlier output modified", f"run {run_index}")


def check_concurrent_runs(case, native, reference, output_names):
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(lambda feeds: run_session(native, feeds, output_names), case.feed_sets))
    for run_index, (feeds, actual) in enumerate(zip(case.feed_sets, results, strict=True)):
        expected = run_session(reference, feeds, output_names)
        for category, message in compare_results(case, run_index, actual, expected):
            yield Finding(f"{category} with concurrent callers", message)
        yield "concurrent_runs"


def check_cached_runs(case, path, reference, output_names):
    """Run a second session of `path`, which loads from the caches, and repeat each run as a direct call."""
    native = qrun.Session(path, outputs=output_names, **case.options)
    trace_region = NativeExecutor._trace_region
    for run_index, feeds in enumerate(case.feed_sets[:EMPTY_RUN]):
        expected = run_session(reference, feeds, output_names)
        with mock.patch.object(
            NativeExecutor, "_trace_region", autospec=True, side_effect=trace_region
        ) as spy:
            results = [run_session(native, feeds, None) for _ in range(RUNS_UNTIL_DIRECT_CALL)]
        for actual in results:
            for category, message in compare_results(case, run_index, actual, expected):
                yield Finding(f"{category} in a second session", message)
        if not spy.called:
            yield "cached_runs"


def check_backends(case):
    """Yield findings and counter names. This changes process-wide state, so it needs `run_isolated`."""
    os.environ["QRUN_ISA"] = case.isa
    if case.force_parallel:
        mock.patch("qrun.jit.thread_pool._MIN_CYCLES_TO_WAKE_WORKERS", 0).start()
    model = case.build_model()
    output_names = case.outputs + case.intermediates
    reference = qrun.Session(model, "numpy", arithmetic=case.options["arithmetic"])
    with tempfile.TemporaryDirectory() as directory:  # Only a model file has entries in the plan cache.
        onnx.save(model, path := Path(directory, "model.onnx"))
        yield from check_sequential_runs(case, qrun.Session(path, **case.options), reference, output_names)
        yield from check_cached_runs(case, path, reference, output_names)
    if case.concurrent_callers:  # A new session, so that the threads also trace at the same time.
        yield from check_concurrent_runs(case, qrun.Session(model, **case.options), reference, output_names)
