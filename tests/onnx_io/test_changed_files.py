"""A write to a model's files never changes the outputs of a session, and never crashes the process."""

import gc
import os
import shutil
import subprocess
import sys
import tempfile
import time

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node

import qrun
from qrun.errors import ModelError
from qrun.onnx_io import external_data
from tests.support.cli_runner import ROOT
from tests.support.model_builder import make_model

REDUCTION_SIZE = 256
SMALL_COLUMN_COUNT = 64
LARGE_COLUMN_COUNT = 1 << 17  # 32 MiB of weights, the smallest snapshot that is memory-mapped.


def save_model(directory, column_count, is_external=True):
    """Return the model's path and weights. MatMulInteger packs them, and Gather reads them in place."""
    weights = np.random.default_rng(0).integers(1, 128, (REDUCTION_SIZE, column_count), np.int8)
    nodes = [make_node("MatMulInteger", ["x", "w"], ["y"]), make_node("Gather", ["w", "index"], ["rows"])]
    model = make_model(nodes, make_feeds(1), {"w": weights}, ["y", "rows"])
    onnx.save(model, directory / "m.onnx", save_as_external_data=is_external, location="w.bin")
    return directory / "m.onnx", weights


def make_feeds(row_count):
    return {"x": np.eye(row_count, REDUCTION_SIZE, dtype=np.uint8), "index": np.arange(row_count)}


def assert_outputs_match(session, weights, row_count, **options):
    for actual in session.run(make_feeds(row_count), **options).values():
        assert_array_equal(actual, weights[:row_count])


def overwrite_file(path):
    """Zero the file in place, and restore its modification time."""
    status = path.stat()
    with path.open("r+b") as file:
        file.write(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("column_count", [SMALL_COLUMN_COUNT, LARGE_COLUMN_COUNT])
@pytest.mark.parametrize("runs_before_write", [0, 1])
def test_an_overwritten_data_file_does_not_change_the_outputs(
    backend, column_count, runs_before_write, tmp_path
):
    path, weights = save_model(tmp_path, column_count)
    session = qrun.Session(path, backend=backend)
    for _ in range(runs_before_write):
        assert_outputs_match(session, weights, 1)
    overwrite_file(tmp_path / "w.bin")
    assert_outputs_match(session, weights, 1)
    assert_outputs_match(session, weights, 7)
    assert_outputs_match(session, weights, 2, outputs=["y"])


def test_an_overwritten_model_file_does_not_change_the_outputs(backend, tmp_path):
    path, weights = save_model(tmp_path, SMALL_COLUMN_COUNT, is_external=False)
    session = qrun.Session(path, backend=backend)
    overwrite_file(path)
    assert_outputs_match(session, weights, REDUCTION_SIZE)


def test_a_write_during_a_run_does_not_change_the_outputs(backend, tmp_path):
    path, weights = save_model(tmp_path, LARGE_COLUMN_COUNT)
    session = qrun.Session(path, backend=backend)
    assert_outputs_match(session, weights, 2, observer=lambda *_: overwrite_file(tmp_path / "w.bin"))
    assert not any((tmp_path / "w.bin").read_bytes())


@pytest.mark.parametrize("column_count", [SMALL_COLUMN_COUNT, LARGE_COLUMN_COUNT])
def test_a_truncated_data_file_does_not_change_the_outputs(backend, column_count, tmp_path):
    path, weights = save_model(tmp_path, column_count)
    script = f"""
import os, numpy as np, qrun
session = qrun.Session("m.onnx", backend={backend!r})
os.truncate("w.bin", 0)
feeds = {{"x": np.eye(2, {REDUCTION_SIZE}, dtype=np.uint8), "index": np.arange(2)}}
np.savez("out.npz", **session.run(feeds))
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment).returncode == 0
    with np.load(tmp_path / "out.npz") as outputs:
        assert_array_equal(outputs["y"], weights[:2])
        assert_array_equal(outputs["rows"], weights[:2])


def test_a_model_file_truncated_while_it_is_parsed_is_rejected(tmp_path):
    save_model(tmp_path, SMALL_COLUMN_COUNT, is_external=False)
    script = """
import os, qrun
from qrun.errors import ModelError
from qrun.onnx_io import model_file
parse = model_file.strip_weights
model_file.strip_weights = lambda *a, **k: (os.truncate("m.onnx", 0), parse(*a, **k))[1]
try:
    qrun.Session("m.onnx")
except ModelError as error:
    print(error)
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True
    )
    assert process.returncode == 0
    assert b"changed while the model was being loaded" in process.stdout


@pytest.mark.skipif(os.name != "posix", reason="st_ctime is the creation time on Windows")
@pytest.mark.parametrize(("name", "is_external"), [("m.onnx", False), ("w.bin", True)])
def test_a_file_overwritten_during_the_load_is_rejected(name, is_external, tmp_path, monkeypatch):
    path, _ = save_model(tmp_path, SMALL_COLUMN_COUNT, is_external)
    read = external_data.ExternalData.read_location

    def read_and_overwrite(*arguments):
        data = read(*arguments)
        time.sleep(0.02)  # File timestamps can have the resolution of a scheduler tick.
        overwrite_file(tmp_path / name)
        return data

    monkeypatch.setattr(external_data.ExternalData, "read_location", read_and_overwrite)
    with pytest.raises(ModelError, match=f"{name}' changed while"):
        qrun.Session(path)


@pytest.mark.parametrize("failure", ["missing", "full"])
def test_weights_load_without_a_usable_temporary_directory(failure, tmp_path, monkeypatch):
    path, weights = save_model(tmp_path, LARGE_COLUMN_COUNT)
    if failure == "missing":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    else:
        usage = shutil.disk_usage(tmp_path)._replace(free=0)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    session = qrun.Session(path)
    overwrite_file(tmp_path / "w.bin")
    assert_outputs_match(session, weights, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_data_file_is_mapped_from_an_anonymous_copy(tmp_path, monkeypatch):
    def count_mappings():
        with open("/proc/self/maps") as file:
            return sum(str(temporary_directory) in line for line in file)

    path, _ = save_model(tmp_path, LARGE_COLUMN_COUNT)
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    session = qrun.Session(path)
    assert count_mappings() == 1
    assert os.listdir(temporary_directory) == []
    del session
    gc.collect()
    assert count_mappings() == 0
