"""The default thread count follows cgroup CPU quotas."""

import os

import numpy as np
import pytest

import qrun
from tests.support.model_builder import make_single_node_model


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/host/path", {"cpu.max": "400000 100000"}, 4),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        (None, {}, 16),
    ],
)
def test_default_thread_count(membership, files, expected, tmp_path, monkeypatch):
    for name, content in {**files, **({"membership": membership} if membership else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr("qrun.cpu_count.CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("qrun.cpu_count.CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    model, _ = make_single_node_model("Neg", [np.float32(0)])
    assert qrun.Session(model).options.threads == expected
    assert qrun.Session(model, threads=8).options.threads == 8
