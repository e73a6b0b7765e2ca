"""A Session can be pickled and sent to another process."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from numpy.testing import assert_array_equal

import qrun

ROOT = Path(__file__).parent.parent
CNN = ROOT / "samples/cnn"


def test_a_pickle_keeps_its_settings_and_needs_no_file(tmp_path, backend):
    onnx.save(onnx.load(CNN / "model.onnx"), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    session = qrun.Session(tmp_path / "m.onnx", backend=backend, arithmetic="literal", fuse=False)
    feeds = {"x": np.load(CNN / "x.npy")}
    expected = session.run(feeds)["logits"]
    data = pickle.dumps(session)
    for path in tmp_path.iterdir():
        path.unlink()
    copy = pickle.loads(data)
    assert (copy.options, copy.arithmetic) == (session.options, "literal")
    assert_array_equal(copy.run(feeds)["logits"], expected, strict=True)


def test_constants_from_unaligned_network_buffers_are_aligned_and_read_only():
    buffers = []
    data = pickle.dumps(qrun.Session(CNN / "model.onnx"), 5, buffer_callback=buffers.append)
    copy = pickle.loads(
        data, buffers=[memoryview(bytearray(b"\0" + bytes(buffer)))[1:] for buffer in buffers]
    )
    assert buffers
    assert all(value.flags.aligned and not value.flags.writeable for value in copy.graph.constants.values())


def test_the_documented_dask_example_gives_the_local_bits(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    script = tmp_path / "example.py"
    results = tmp_path / "results.npz"
    example = next(text for text in examples if "dask" in text)
    script.write_text(f"{example}    np.savez({str(results)!r}, x=images, y=logits)\n")
    subprocess.run(
        [sys.executable, script], cwd=ROOT, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True
    )
    with np.load(results) as remote:
        local = qrun.Session(CNN / "model.onnx", backend="numpy").run({"x": remote["x"]})["logits"]
        assert_array_equal(remote["y"], local, strict=True)
