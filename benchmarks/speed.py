"""Time complete models on qrun, ONNX Runtime and OpenVINO, in interleaved rounds.

    python -m benchmarks.speed [--threads N] [--batch N] [--zoo] [--long] [WORKLOAD | MODEL.onnx ...]

MODEL.onnx has its feeds in MODEL.npz. qrun's outputs must equal those of its NumPy backend. The speed-up is
over the fastest baseline. "Floor" is the time of the model's multiply-accumulates at one core's measured
integer and float peak throughput, or of one read of its stored weights if that takes longer. Skipped zeros,
Winograd and narrower scales can take a model below it.
"""

import argparse
import ctypes
import statistics
import timeit
from pathlib import Path
from typing import NamedTuple

import numpy as np

import qrun
from benchmarks import models, runners
from qrun.analysis.float_layers import describe_all_layers
from qrun.analysis.profiling.profile import profile_session
from qrun.compiler.codegen.gemm_microkernel import multiply_add
from qrun.compiler.ir.microkernels import get_microkernels
from qrun.compiler.packing.weights import allocate_weights
from qrun.jit import llvm_backend
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.intrinsics import dot_pairs_saturating
from qrun.jit.isa import select_isa
from qrun.passes.quantized_layer import FloatLayer

# Smaller weights are assumed to stay in the CPU caches, so memory bandwidth does not limit their model.
MIN_MEMORY_BOUND_BYTES = 32 << 20
# One core reads faster from several address ranges at once.
READ_STREAM_COUNT = 4


FLOAT_OP_TYPES = ("Attention", "GroupQueryAttention", "MultiHeadAttention", "GRU", "LSTM", "RNN")
BASELINES = {"ort": "ONNX Runtime", "ort_exact": "Its exact mode", "openvino": "OpenVINO"}


class Measurement(NamedTuple):
    """`times` are in ms by runner. `is_integer` means that integer products are most of the model's."""

    times: dict[str, float]
    floor: float
    peak_fraction: float
    is_integer: bool


def compile_runner(builder, memory):
    text = builder.finish_module()
    code = llvm_backend.load_function(builder.isa, text, lambda: text)
    loop = ctypes.CFUNCTYPE(None, ctypes.c_int64)(code.address)
    return lambda feeds=None, keep_alive=code: loop(memory.ctypes.data)


def measure_peak_macs_per_ms(isa, is_integer):
    """Return the throughput of a loop that holds only the fastest multiply instruction of `isa`."""
    table = get_microkernels(isa)
    microkernel = (table.int8 or table.int16) if is_integer else table.float32
    dtype = microkernel.weight_dtype
    accumulator_count = isa.register_count - 4
    element_count = 4 * isa.lanes // dtype.itemsize
    iteration_count = 50_000
    builder = FunctionBuilder(isa, 1, {})
    (memory,) = builder.parameters
    accumulators = [
        builder.make_variable(
            builder.load(memory, np.int32 if is_integer else dtype, isa.lanes, offset=64 * index)
        )
        for index in range(accumulator_count)
    ]
    with builder.for_range(0, iteration_count) as iteration:
        a = builder.load(memory, microkernel.activation_dtype, element_count, offset=(iteration & 1) * 64)
        for accumulator in accumulators:
            b = accumulator.value.view(dtype)
            if microkernel.is_bounded:
                accumulator.value = dot_pairs_saturating(a, b).view(np.int32)
            else:
                accumulator.value = multiply_add(accumulator.value, a, b)
    for index, accumulator in enumerate(accumulators):
        builder.store(memory, accumulator.value, offset=64 * index)
    # Sample for many seconds, because other load can slow a shared machine for long periods.
    best = min(
        timeit.repeat(
            compile_runner(builder, np.zeros(64 * accumulator_count, np.uint8)), number=1, repeat=8_000
        )
    )
    return iteration_count * accumulator_count * element_count / best / 1e3


def create_memory_read_runner(isa, size):
    """Return a runner that loads from each cache line of `size` bytes once, on one core."""
    builder = FunctionBuilder(isa, 1, {})
    (memory,) = builder.parameters
    accumulator = builder.make_variable(0)
    stream_bytes = size // READ_STREAM_COUNT
    with builder.for_range(0, stream_bytes - 64, 64) as offset:
        for stream in range(READ_STREAM_COUNT):
            accumulator.value += builder.load(memory, offset=offset + stream * stream_bytes)
    builder.store(memory, accumulator.value)
    data = allocate_weights((size,), np.uint8)
    data[...] = 1
    return compile_runner(builder, data)


def measure_workload(path, feeds, options, integer_peak, float_peak):
    """Time the model at `path`. The peaks are in multiply-accumulates per ms."""
    session = qrun.Session(path, threads=options.threads)
    if not options.no_check:
        expected_outputs = runners.create_qrun_runner(path, 1, backend="numpy")(feeds)
        for actual, expected in zip(session.run(feeds).values(), expected_outputs, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
    runner_by_name = {"qrun": session.run, **runners.create_baseline_runners(path, options.threads, feeds)}
    model_profile = profile_session(session, feeds, repeats=1, warmup=0)
    float_names = {
        node.label
        for node, layer in describe_all_layers(session.graph).items()
        if isinstance(layer, FloatLayer)
    }
    float_macs = sum(
        node.macs
        for node in model_profile.nodes
        if node.name in float_names or node.op_type in FLOAT_OP_TYPES
    )
    weight_bytes = sum(node.weight_bytes for node in model_profile.nodes if node.macs)
    if weight_bytes > MIN_MEMORY_BOUND_BYTES:
        runner_by_name["memory_read"] = create_memory_read_runner(select_isa(), weight_bytes)
    times = runners.time_interleaved(runner_by_name, feeds, options.rounds, options.seconds)
    peak_time = ((model_profile.macs - float_macs) / integer_peak + float_macs / float_peak) / options.threads
    floor = max(peak_time, times.pop("memory_read", 0) / options.threads)
    return Measurement(times, floor, peak_time / times["qrun"], 2 * float_macs < model_profile.macs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="by default, the ten standard workloads")
    parser.add_argument("--zoo", action="store_true", help="time the models of benchmarks.build_zoo")
    parser.add_argument("--long", action="store_true", help="time the long-context workloads")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch", type=int, help="for MODEL.onnx arguments")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.2, help="per runtime and round")
    parser.add_argument("--no-check", action="store_true", help="skip the slow NumPy backend")
    options = parser.parse_args()
    names = [*options.workloads, *(models.list_zoo() if options.zoo else ())]
    names += models.LONG_WORKLOADS if options.long else ()
    isa = select_isa()
    integer_peak, float_peak = (measure_peak_macs_per_ms(isa, is_integer) for is_integer in (True, False))
    print(
        f"{isa.name}, {options.threads} thread(s), peak per core {integer_peak / 1e6:.0f} GMAC/s in integers "
        f"and {float_peak / 1e6:.0f} in float32; times in ms\n"
    )
    runners.print_header("Workload", "Products", "qrun", *BASELINES.values(), "Speed-up", "Floor", "Of peak")
    speedups = {"integer": [], "float": []}
    for name in names or models.WORKLOADS:
        result = measure_workload(
            *models.load_workload(name, options.batch), options, integer_peak, float_peak
        )
        kind = "integer" if result.is_integer else "float"
        baseline_times = [time for runner, time in result.times.items() if runner in BASELINES]
        if baseline_times:
            speedups[kind].append(min(baseline_times) / result.times["qrun"])
        runners.print_row(
            Path(name).stem,
            kind,
            *(format_time(result.times.get(runner)) for runner in ("qrun", *BASELINES)),
            f"{speedups[kind][-1]:.2f}x" if baseline_times else "-",
            format_time(result.floor),
            f"{result.peak_fraction:.0%}",
        )
    print()
    for kind, values in speedups.items():
        if values:
            print(
                f"{len(values)} {kind} workloads: geometric mean {statistics.geometric_mean(values):.2f}x, "
                f"lowest {min(values):.2f}x"
            )


def format_time(milliseconds):
    if milliseconds is None:
        return "-"
    return f"{milliseconds:.3g}" if milliseconds < 999 else f"{milliseconds:.0f}"


if __name__ == "__main__":
    main()
