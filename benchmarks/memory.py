"""Measure the peak memory of a process that runs a long input once, on qrun and on ONNX Runtime.

python -m benchmarks.memory [--threads N]
"""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

from benchmarks import models, runners

JOBS = {
    "SmolLM2, 2,048-token prompt": (models.load_smollm2_workload, 2048, 0),
    "SmolLM2, 4,096-token prompt": (models.load_smollm2_workload, 4096, 0),
    "SmolLM2, 8,192-token prompt": (models.load_smollm2_workload, 8192, 0),
    "MiniLM, 64 x 512 tokens": (models.load_minilm_workload, 512, 64),
}


def measure_peak_mebibytes(create_runner, threads, load_workload, *sizes):
    path, feeds = load_workload(*sizes)
    create_runner(path, threads)(feeds)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux reports KiB.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    runners.print_header("Workload", "qrun, MiB", "ONNX Runtime, MiB")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, job in JOBS.items():
            peaks = [
                pool.submit(measure_peak_mebibytes, create_runner, threads, *job).result()
                for create_runner in (runners.create_qrun_runner, runners.create_ort_runner)
            ]
            runners.print_row(name, *(f"{peak:.0f}" for peak in peaks))


if __name__ == "__main__":
    main()
