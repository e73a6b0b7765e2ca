import resource

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, numpy_helper

from qrun.errors import ModelError
from qrun.onnx_io.load import load_graph, load_proto
from tests.support.model_builder import make_model

WEIGHTS = np.arange(6, dtype=np.float32)
DATA = WEIGHTS.tobytes()


def write_model(path, location, **entries):
    model = make_model([], {}, {}, ["w"])
    for name in "wv":
        tensor = model.graph.initializer.add(
            name=name, data_type=1, dims=[6], data_location=TensorProto.EXTERNAL
        )
        for key, value in {"location": location, **entries}.items():
            tensor.external_data.add(key=key, value=str(value))
    return write_file(path, model.SerializeToString())


def write_file(path, content=DATA):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def create_symlink(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


@pytest.mark.parametrize("location", ["data/w.bin", "./data/w.bin", "data\\w.bin", "other/../data/w.bin"])
def test_a_file_below_the_model_is_read_once(location, tmp_path):
    write_file(tmp_path / "data/w.bin")
    w, v = load_graph(write_model(tmp_path / "m.onnx", location)).constants.values()
    assert_array_equal(w, WEIGHTS, strict=True)
    assert np.shares_memory(w, v)


def test_a_file_for_each_tensor_does_not_exhaust_file_descriptors(tmp_path):
    weights = {f"w{index}": WEIGHTS + index for index in range(300)}
    options = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(make_model([], {}, weights, ["w0"]), tmp_path / "m.onnx", **options)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        constants = load_graph(tmp_path / "m.onnx").constants
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_array_equal(list(constants.values()), list(weights.values()))


def test_data_at_an_odd_offset_is_aligned(tmp_path):
    write_file(tmp_path / "w.bin", b"abc" + DATA + b"more")
    path = write_model(tmp_path / "m.onnx", "w.bin", offset=3)
    w = load_graph(path).constants["w"]
    assert_array_equal(w, WEIGHTS)
    assert w.flags.aligned and not w.flags.writeable
    assert load_proto(path).graph.initializer[0] == numpy_helper.from_array(WEIGHTS, "w")


def test_a_hub_cache_with_a_shared_store_loads(tmp_path):
    repository = tmp_path / "models--a--b"
    create_symlink(repository / "blobs/data", write_file(tmp_path / "blobs/7f/7f01"))
    create_symlink(repository / "blobs/model", write_model(tmp_path / "blobs/2a/2a02", "m.onnx_data"))
    create_symlink(repository / "snapshots/abc/onnx/m.onnx_data", "../../../blobs/data")
    path = create_symlink(repository / "snapshots/abc/onnx/m.onnx", "../../../blobs/model")
    assert_array_equal(load_graph(path).constants["w"], WEIGHTS)


def test_a_link_to_a_model_finds_the_data_beside_the_model(tmp_path):
    write_file(tmp_path / "real/w.bin")
    path = create_symlink(tmp_path / "links/latest.onnx", write_model(tmp_path / "real/m.onnx", "w.bin"))
    assert_array_equal(load_graph(path).constants["w"], WEIGHTS)


@pytest.mark.parametrize(
    "location", ["../private/w.bin", "..\\private\\w.bin", "ABSOLUTE", "file", "directory/w.bin"]
)
@pytest.mark.parametrize("directory", ["model", "repository/snapshots/abc"])
def test_data_outside_the_model_directory_is_rejected(location, directory, tmp_path):
    private = write_file((tmp_path / directory).parent / "private/w.bin")
    create_symlink(tmp_path / directory / "file", private)
    create_symlink(tmp_path / directory / "directory", private.parent)
    create_symlink(tmp_path / "repository/blobs", private.parent)
    with pytest.raises(ModelError, match="outside the model's directory"):
        load_graph(write_model(tmp_path / directory / "m.onnx", location.replace("ABSOLUTE", str(private))))


@pytest.mark.parametrize(
    ("content", "entries", "message"),
    [
        (DATA, {"offset": -4}, "invalid reference"),
        (DATA, {"length": "many"}, "invalid reference"),
        (DATA, {"offset": 2**70}, "too short"),
        (b"", {}, "too short"),
        (DATA, {"length": 20}, "holds 20 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", {}, "Git LFS pointer"),
    ],
)
def test_data_that_does_not_match_is_rejected(content, entries, message, tmp_path):
    write_file(tmp_path / "w.bin", content)
    with pytest.raises(ModelError, match=message):
        load_graph(write_model(tmp_path / "m.onnx", "w.bin", **entries))


def test_a_proto_does_not_read_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_file(tmp_path / "w.bin").parent)
    with pytest.raises(ModelError, match="Pass the model's path"):
        load_graph(onnx.load(write_model(tmp_path / "m.onnx", "w.bin"), load_external_data=False))
