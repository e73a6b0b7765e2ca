"""Summarize the times of repeated runs, and judge how far the machine's noise blurs them."""

import math
import platform
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_PERCENTILES = (50, 90, 95, 99)
_NORMAL_QUANTILE = 1.96  # A two-sided confidence of 95%.
_MAX_UNCERTAINTY = 0.05
MAX_WAITING_SHARE = 0.1
"""The calling thread computes or spins throughout a run, so it waits only if other work has its CPU."""


@dataclass(frozen=True)
class Latency:
    """Statistics of the uninstrumented runs, whose times are `samples_ms`, in order.

    `cpu_ms` is the mean CPU time of a run, over all threads. The true median lies within `uncertainty`, as a
    fraction of the median, with 95% confidence. `waiting_share` is the fraction of the time in which the
    calling thread had no CPU. `is_noisy` is set if either is too large to rely on the times.
    """

    percentiles_ms: dict[str, float]
    mean_ms: float
    runs_per_second: float
    cpu_ms: float
    uncertainty: float
    waiting_share: float
    is_noisy: bool
    samples_ms: list[float]


def summarize_latency(samples_ms: Sequence[float], cpu_ms: float, waiting_share: float) -> Latency:
    mean_ms = statistics.fmean(samples_ms)
    low, high = estimate_median_interval(samples_ms)
    uncertainty = max(high - 1, 1 - low)
    percentiles_ms = np.percentile(samples_ms, _PERCENTILES).tolist()
    return Latency(
        percentiles_ms={f"p{rank}": value for rank, value in zip(_PERCENTILES, percentiles_ms, strict=True)},
        mean_ms=mean_ms,
        runs_per_second=1000 / mean_ms,
        cpu_ms=cpu_ms,
        uncertainty=uncertainty,
        waiting_share=waiting_share,
        is_noisy=uncertainty > _MAX_UNCERTAINTY or waiting_share > MAX_WAITING_SHARE,
        samples_ms=list(samples_ms),
    )


def estimate_median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Return the 95% confidence interval of the median of positive `samples`, as factors of that median.

    The number of samples below the true median is binomial, whatever their distribution.
    """
    ordered = sorted(samples)
    index = max(0, math.floor((len(ordered) - _NORMAL_QUANTILE * math.sqrt(len(ordered))) / 2))
    median = statistics.median(ordered)
    return ordered[index] / median, ordered[-1 - index] / median


def get_cpu_name() -> str:
    """Return the CPU's model name where the system has one, and otherwise its architecture."""
    path = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)$", path.read_text(), re.MULTILINE) if path.exists() else None
    return match[1].strip() if match else platform.processor() or platform.machine()
