"""Wrap the three runtimes as functions from feeds to a list of outputs, and time them."""

import contextlib
import multiprocessing
import statistics
import time

import numpy as np


def create_qrun_runner(model, threads, **options):
    from qrun import Session

    session = Session(model, threads=threads, **options)
    return lambda feeds: list(session.run(feeds).values())


def create_ort_runner(model, threads, exact=False):
    """Return a runner. `exact` selects the mode that does not saturate on CPUs without VNNI."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    source = model.SerializeToString() if hasattr(model, "graph") else model
    session = onnxruntime.InferenceSession(source, options)
    return lambda feeds: session.run(None, feeds)


def create_openvino_runner(model, threads, feeds):
    """Return a runner, or None if OpenVINO rejects `model`. It uses static shapes, which are fastest."""
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    try:
        network = core.read_model(model)
        network.reshape({name: list(x.shape) for name, x in feeds.items()})
        request = core.compile_model(network, "CPU", settings).create_infer_request()
        request.infer(feeds)
    except RuntimeError:
        return None
    return lambda feeds: list(request.infer(feeds, share_inputs=True).values())


def has_vnni():
    from qrun.jit.isa import get_available_isas

    return get_available_isas()[0].has_int8_dot_product


def create_baseline_runners(path, threads, feeds):
    """Return a runner for each baseline that accepts the model at `path`."""
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail

    runner_by_name = {}
    with contextlib.suppress(Fail):  # ONNX Runtime has no QONNX operators.
        runner_by_name["ort"] = create_ort_runner(path, threads)
        if not has_vnni():
            runner_by_name["ort_exact"] = create_ort_runner(path, threads, exact=True)
    # OpenVINO crashes on some models, so a child process tries it first.
    probe = multiprocessing.get_context("spawn").Process(target=create_openvino_runner, args=(path, 1, feeds))
    probe.start()
    probe.join()
    if probe.exitcode == 0 and (run := create_openvino_runner(path, threads, feeds)):
        runner_by_name["openvino"] = run
    return runner_by_name


def time_interleaved(runners, feeds, rounds=5, seconds=0.2):
    """Return each runner's time in ms: the minimum over `rounds` of the median within a round."""
    best = dict.fromkeys(runners, float("inf"))
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(seconds / 4)  # The previous runner's threads may still be spinning.
            if not 1e3 * seconds < best[name] < np.inf:  # A long run needs no warm-up after the first round.
                run(feeds)
            times = []
            stop = time.perf_counter() + seconds
            while not times or time.perf_counter() < stop:
                start = time.perf_counter()
                run(feeds)
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], 1e3 * statistics.median(times))
    return best


def compute_sqnr_db(actual, expected):
    if actual.shape != expected.shape:
        return -np.inf
    noise = np.sum(np.square(actual.astype(np.float64) - expected))
    return 10 * np.log10(np.sum(np.square(expected.astype(np.float64))) / noise) if noise else np.inf


def print_row(*columns):
    print("| " + " | ".join(map(str, columns)) + " |", flush=True)


def print_header(*columns):
    print_row(*columns)
    print("|" + "---|" * len(columns))
