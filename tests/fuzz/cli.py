"""Test qrun on seeded random graphs, each run on a sequence of input shapes.

The native backend must match the NumPy backend bit for bit. Each node must also match unoptimized ONNX
Runtime within a tolerance. A crash and an internal error of the tracer are findings too. Each finding is
printed with its seed and saved, and the first of each category is minimized. The exit status is 1 if there
is a finding.
"""

import argparse
import collections
import importlib
import math
import re
import time
import warnings
from pathlib import Path

from qrun.kernels.registry import load_all_kernels
from tests.fuzz.backend_check import check_backends
from tests.fuzz.case import save_case
from tests.fuzz.generator import PROFILES, generate_case
from tests.fuzz.isolation import run_isolated
from tests.fuzz.minimizer import minimize_case
from tests.fuzz.oracle_check import check_oracle

CHECKS = {"backends": check_backends, "oracle": check_oracle}
PROGRESS_INTERVAL = 50


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed; graph i uses seed + i")
    parser.add_argument("--count", type=int, default=100, help="the number of graphs")
    parser.add_argument(
        "--size-factor", type=int, default=1, help="scales dynamic dimensions and graph length"
    )
    parser.add_argument(
        "--profile",
        choices=PROFILES,
        default="extended",
        help="`extended`, the default, adds region boundaries, aliased outputs, exporters' quantized layers "
        "and more threading to `base`; `layers` generates mostly those layers, and `integer` "
        "mostly wide integer layers on small values",
    )
    parser.add_argument(
        "--timeout", type=float, default=math.inf, help="start no graph after this many seconds"
    )
    parser.add_argument("--minimize-timeout", type=float, default=60, help="seconds for each category")
    parser.add_argument(
        "--only", choices=CHECKS, help="run one check; `oracle` compiles nothing and is faster"
    )
    parser.add_argument(
        "--output-directory", type=Path, default=Path("build", "fuzz"), help="for failing cases"
    )
    return parser.parse_args()


def check_seed(seed, arguments, counters, categories):
    """Print and save the findings of `seed`, and add to the totals in `counters` and `categories`."""
    case = generate_case(seed, arguments.size_factor, arguments.profile)
    has_failed = False
    for check in [CHECKS[arguments.only]] if arguments.only else CHECKS.values():
        messages, check_counters = run_isolated(check, case)
        counters.update(check_counters)
        for category, message in messages.items():
            has_failed = True
            print(f"seed {seed}: {category}: {message.strip().splitlines()[-1][:260]}", flush=True)
            timeout = 0 if categories[category] else arguments.minimize_timeout
            directory = arguments.output_directory / re.sub(r"\W+", "_", f"{seed} {category}")
            save_case(minimize_case(check, case, category, timeout), directory, f"{category}: {message}")
            categories[category] += 1
    counters.update(graphs=1, nodes=len(case.nodes), failed=int(has_failed))


def main():
    arguments = parse_arguments()
    warnings.simplefilter("ignore")
    # Import the compiler and the kernel modules once, instead of in every forked process.
    importlib.import_module("qrun.runtime.native.executor")
    load_all_kernels()
    deadline = time.monotonic() + arguments.timeout
    counters = collections.Counter()
    categories = collections.Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        if time.monotonic() > deadline:
            break
        check_seed(seed, arguments, counters, categories)
        if counters["graphs"] % PROGRESS_INTERVAL == 0:
            print(f"progress: {dict(counters)}", flush=True)
    for category, count in categories.most_common():
        print(f"{count:5} {category}")
    print(
        f"{counters['nodes']} nodes; runs compared: {counters['backend_runs']} between the backends, "
        f"{counters['cached_runs']} from the plan cache, "
        f"{counters['concurrent_runs']} with concurrent callers, {counters['oracle_runs']} with ONNX Runtime"
    )
    print(f"{counters['failed']} of {counters['graphs']} graphs failed")
    return 1 if counters["failed"] else 0
