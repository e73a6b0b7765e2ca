"""Measure start-up, changing shapes and memory, and compare the NumPy backend with onnx.reference.

python -m benchmarks.costs [start] [tokens] [sentences] [call] [memory] [reference]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import models, runners

ROUND_COUNT = 15
COLD_ROUND_COUNT = 3
PROCESS_WORKLOADS = {"ResNet-50": "resnet50_qop", "MiniLM": "minilm_16", "SmolLM2": "smollm2_prompt"}
ORT_SCRIPT = """
import sys, numpy, onnxruntime
print(onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))[0])
"""
QRUN_TOKENS_SCRIPT = """
import sys, numpy
from qrun.decoding import Decoder
decoder = Decoder(sys.argv[1])
logits = decoder.append_tokens(numpy.load(sys.argv[2])["input_ids"][0].tolist())
for _ in range(99):
    logits = decoder.append_tokens([int(logits.argmax())])
"""
ORT_TOKENS_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
names = [output.name.replace("present", "past_key_values") for output in session.get_outputs()[1:]]
feeds = dict(numpy.load(sys.argv[2]))
for _ in range(100):
    logits, *caches = session.run(None, feeds)
    mask = numpy.ones((1, feeds["attention_mask"].shape[1] + 1), numpy.int64)
    feeds = {"input_ids": logits[:, -1:].argmax(-1), "attention_mask": mask, **dict(zip(names, caches))}
"""
# A child's peak memory starts at that of its parent, so a small process launches each measured one.
LAUNCHER_SCRIPT = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
seconds = time.perf_counter() - start
print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024]))
"""
RUNNER_FACTORIES = {"qrun": runners.create_qrun_runner, "onnxruntime": runners.create_ort_runner}


def time_call(action, *arguments, **options):
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def print_ratio(job, qrun_value, baseline_value, unit, baseline="ONNX Runtime"):
    values = f"qrun {qrun_value:.3g} {unit}, {baseline} {baseline_value:.3g} {unit}"
    print(f"{job}: {values}, ratio {qrun_value / baseline_value:.2f}", flush=True)


def embed_sentences(run, count=300):
    for token_count in np.random.default_rng(0).integers(5, 121, count).tolist():
        run(models.make_sentence_feeds(token_count))


def measure_sentences():
    """Time new sessions from their creation on, so that loading and every new shape are included."""
    path = models.load_minilm_workload(1)[0]

    def run_session(create_runner, threads):
        embed_sentences(create_runner(path, threads))

    for threads in (1, 2):
        rounds = [
            [time_call(run_session, create_runner, threads) for create_runner in RUNNER_FACTORIES.values()]
            for _ in range(3)
        ]
        print_ratio(f"MiniLM, 300 sentences, {threads} thread(s)", *np.min(rounds, axis=0), "s")


def measure_process(arguments, cache_directory):
    """Return the seconds and the peak MiB of a Python process with `arguments`."""
    environment = {**os.environ, "QRUN_CACHE_DIR": str(cache_directory), "ORT_DISABLE_TELEMETRY": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    command = [sys.executable, "-S", "-c", LAUNCHER_SCRIPT, *arguments]
    return json.loads(subprocess.check_output(command, env=environment))


def compare_processes(job, qrun_arguments, ort_arguments, directory):
    """Run the two processes in turns, and print the ratios of their medians. Both use all CPUs."""
    warm_cache = Path(directory, "warm")
    measure_process(qrun_arguments, warm_cache)
    measure_process(ort_arguments, warm_cache)
    warm, baseline, cold = [], [], []
    for index in range(ROUND_COUNT):
        warm.append(measure_process(qrun_arguments, warm_cache))
        baseline.append(measure_process(ort_arguments, warm_cache))
        if index < COLD_ROUND_COUNT:
            cold.append(measure_process(qrun_arguments, Path(directory, f"cold{index}")))
    for state, measurements in (("warm", warm), ("cold", cold)):
        seconds, mebibytes = zip(np.median(measurements, axis=0), np.median(baseline, axis=0), strict=True)
        print_ratio(f"{job}, {state} cache, time", *seconds, "s")
        print_ratio(f"{job}, {state} cache, peak memory", *mebibytes, "MiB")


def measure_startup():
    for job, workload in PROCESS_WORKLOADS.items():
        path, feeds = models.WORKLOADS[workload]()
        with tempfile.TemporaryDirectory() as directory:
            np.savez(inputs := Path(directory, "inputs.npz"), **feeds)
            commands = (["-m", "qrun", path, "--inputs", inputs], ["-c", ORT_SCRIPT, path, inputs])
            compare_processes(f"{job} as a process", *commands, directory)


def measure_tokens():
    path, feeds = models.load_smollm2_workload(16, 0)
    with tempfile.TemporaryDirectory() as directory:
        np.savez(inputs := Path(directory, "inputs.npz"), **feeds)
        commands = (["-c", script, path, inputs] for script in (QRUN_TOKENS_SCRIPT, ORT_TOKENS_SCRIPT))
        compare_processes("SmolLM2, 100 tokens as a process", *commands, directory)


def measure_call_overhead():
    import onnx

    directory = Path(__file__).parent.parent / "samples" / "cnn"
    model = directory / "model.onnx"
    feeds = {onnx.load(model).graph.input[0].name: np.load(directory / "x.npy")}
    runner_by_name = {name: create_runner(model, 1) for name, create_runner in RUNNER_FACTORIES.items()}
    times_ms = runners.time_interleaved(runner_by_name, feeds).values()
    print_ratio("One run of samples/cnn", *(1e3 * time_ms for time_ms in times_ms), "us")


def read_memory_mb(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def print_memory_use(runner, job):
    """Run `job` and print the memory use in MB. Call this in a new process."""
    if job == "resnet50":
        path, feeds = models.load_vision_workload("resnet50_qop/model.onnx", 16)
    else:
        path, feeds = models.load_smollm2_workload(128, 0)
    run = RUNNER_FACTORIES[runner](path, 1)
    rng = np.random.default_rng(0)
    for _ in range(3):
        run(feeds)
    if job != "changing":
        return print(read_memory_mb("VmHWM"))
    for index in range(1, 1001):
        run(models.make_prompt_feeds(int(rng.integers(1, 9)), int(rng.integers(2, 200))))
        if index in (100, 500, 1000):
            print(f"{read_memory_mb('VmRSS'):.0f}")


def measure_memory():
    def run_child(*arguments):
        script = f"from benchmarks.costs import print_memory_use; print_memory_use{arguments}"
        return subprocess.run(
            [sys.executable, "-c", script], check=True, capture_output=True, text=True
        ).stdout.split()

    for job, title in (("smollm2", "SmolLM2, 128-token prompt"), ("resnet50", "ResNet-50, batch 16")):
        run_child("qrun", job)  # Fills the code cache.
        print_ratio(
            f"Peak memory, {title}",
            *(float(run_child(runner, job)[0]) for runner in ("qrun", "onnxruntime")),
            "MB",
        )
    print("SmolLM2 after 100, 500 and 1,000 changing shapes:", ", ".join(run_child("qrun", "changing")), "MB")


def measure_numpy_backend():
    import onnx.reference

    for name in ("resnet18_qdq", "mobilenetv2_qdq", "mobilenetv3_qdq"):
        path, feeds = models.WORKLOADS[name]()
        evaluator = onnx.reference.ReferenceEvaluator(
            onnx.version_converter.convert_version(onnx.load(path), 21)
        )
        runner_by_name = {
            "qrun": runners.create_qrun_runner(path, 1, backend="numpy"),
            "reference": lambda x, e=evaluator: e.run(None, x),
        }
        print_ratio(
            f"NumPy backend, {name}",
            *runners.time_interleaved(runner_by_name, feeds).values(),
            "ms",
            "onnx.reference",
        )


BENCHMARKS = {
    "start": measure_startup,
    "tokens": measure_tokens,
    "sentences": measure_sentences,
    "call": measure_call_overhead,
    "memory": measure_memory,
    "reference": measure_numpy_backend,
}

if __name__ == "__main__":
    for name, run_benchmark in BENCHMARKS.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            run_benchmark()
