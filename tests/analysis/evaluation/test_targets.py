"""Targets as people save them are read correctly, or rejected with the cause."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from qrun.analysis.evaluation.class_names import ClassNames
from qrun.analysis.evaluation.targets import TargetSource, read_targets
from qrun.errors import InputError
from tests.support.classifiers import save_classifier
from tests.support.cli_runner import get_cli_error, make_value_info, run_cli, save_model

TARGETS = [2, 0, 2, 1]
NAMES = ["cat", "guinea pig", "tench, Tinca tinca"]
SAMPLE_FILES = ["set/a1.png", "set/a2.png", "set/a3.png", "set/a10.png"]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_file(path):
    classes = ClassNames(3, dict(enumerate(NAMES)))
    return read_targets(TargetSource(Path(path)), 4, SAMPLE_FILES, classes, lambda text: None).tolist()


def measure_accuracy(*options):
    """Return the accuracy of a model that predicts the largest of its 3 inputs."""
    model = save_classifier("model.onnx", np.eye(3))
    return run_cli("eval", model, "--backend", "numpy", "--json", *options).json["models"][0]["accuracy"]


@pytest.mark.parametrize(
    "text",
    [
        "2\n0\n2\n1",
        "\ufeff2\r\n0\r\n\r\n2 \r\n1\r\n\r\n",
        "2,0,2,1\n",
        "2 0 2 1",
        "[2, 0,\n 2, 1]",
        "[2 0 2\n 1]",
        "# saved by NumPy\n2.000000000000000000e+00\n0.0e+00\n2.0\n1.",
        'label\n"2"\n"0"\n"2"\n"1"',
        ",0\n0,2\n1,0\n2,2\n3,1",
        '"","x"\n"1",2\n"2",0\n"3",2\n"4",1',
        "id,fold,label\n7,1,2\n9,1,0\n12,0,2\n13,2,1",
        "Test set;\n;\nsep=;\nid;class\n1;2,0\n2;0,0\n3;2,0\n4;1,0",
        'sentence\tlabel\n"fine, he said\t2\nno\t0\nyes; 1\t2\nmaybe\t1',
        "0 0 1\n1 0 0\n0 0 1\n0 1 0",
        "tench, Tinca tinca\nCat\ntench\nguinea pig",
        "a1.png 2\na10.png 1\na2.png 0\na3.png 2\nunused.png 0",
        "file,species\nC:\\data\\set\\a10.png,guinea_pig\na3.png,tench\na2.png,cat\na1.png,tench",
        "image,label\na10,1\na3,2\na2,0\na1,2",
        "label,label_name\n2,tench\n0,cat\n2,tench\n1,guinea pig",
    ],
)
def test_text_file_is_read(text):
    Path("y.txt").write_bytes(text.encode())
    assert read_file("y.txt") == TARGETS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no targets"),
        ("2\n0\n2", "3 targets, but there are 4 samples"),
        ("0\n2\n0\n2\n1", "5 targets"),
        ("3\n1\n3\n2", "count from 1"),
        ("2\n-1\n2\n1", "line 2: '-1' is not a class index"),
        ("2\n0.5\n2\n1", "line 2: '0.5'"),
        ("dog\ncat\ncat\ncat", "line 1: 'dog'"),
        ("2\n#N/A\n2\n1", "line 2: '#N/A'"),
        ("id,label\n0,2\n1,\n2,2\n3,1", "line 3: it is empty"),
        ("2,1\n0,1\n2,0\n1,1", "which column"),
        ("id,label\n0,\n1,\n2,\n0,", "line 2: it is empty"),
        ("id\n0\n1\n2\n0", "which column"),
        ("fold,species\n1,dog\n0,dog\n1,cow\n0,cow", "which column"),
        ("id,label\n1,0\n3,1\n0,2\n2,2", "not in that order"),
        ("a1.png 2\na2.png 0\na3.png 2\na4.png 1", "no rows for the sample set/a10.png"),
    ],
)
def test_invalid_text_file_is_rejected(text, cause):
    Path("y.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_file("y.txt")


@pytest.mark.parametrize(
    "values",
    [np.uint8(TARGETS), np.float32(TARGETS)[:, None], np.eye(3)[TARGETS], np.array(NAMES)[TARGETS]],
    ids=["uint8", "column", "one_hot", "names"],
)
def test_tensor_and_json_files_are_read(values):
    np.save("y.npy", values)
    Path("y.json").write_text(json.dumps(values.tolist()))
    assert read_file("y.npy") == read_file("y.json") == TARGETS


def test_names_match_in_any_unicode_normalization():
    assert ClassNames(2, {0: "tea", 1: "caf\xe9"}).parse_targets({"line 1": "cafe\u0301"}).tolist() == [1]


@pytest.mark.parametrize("dtype", ["u1", "<i4", "<i8"])
def test_raw_file_is_read(dtype):
    np.array(TARGETS, dtype).tofile("y.bin")
    assert read_file("y.bin") == TARGETS


@pytest.mark.parametrize(
    ("key", "spec"), [("labels", None), ("gold", "gold"), ("gold", "set.npz:gold"), ("y", "set.npz")]
)
@pytest.mark.parametrize("input_key", ["x", "images"])
def test_targets_are_a_key_of_the_archive(input_key, key, spec):
    np.savez("set.npz", **{input_key: np.eye(3, dtype=np.float32)[[2, 0, 2, 0]], key: TARGETS})
    assert measure_accuracy("-i", "set.npz", *(("--targets", spec) if spec else ())) == 0.75


@pytest.mark.parametrize(
    ("directories", "options"),
    [
        (["ant", "bee", "cow"], ["-i", "set"]),
        (["0", "1", "2"], ["--targets", "set"]),
        (["cat", "guinea_pig", "Tench"], ["-i", "set", "--labels", "names.txt"]),
    ],
)
def test_directories_are_classes(directories, options):
    Path("names.txt").write_text("\n".join(NAMES))
    for index, (prediction, target) in enumerate(zip([2, 0, 2, 0], TARGETS, strict=True)):
        Path("set", directories[target]).mkdir(parents=True, exist_ok=True)
        np.save(Path("set", directories[target], f"{index}.npy"), np.eye(3, dtype=np.float32)[[prediction]])
    assert measure_accuracy(*options) == 0.75


def test_subset_of_class_directories_needs_labels():
    for name in ("ant", "cow"):
        Path("set", name).mkdir(parents=True)
        np.save(Path("set", name, "0.npy"), np.ones((1, 3), np.float32))
    model = save_classifier("model.onnx", np.eye(3))
    assert "2 class directories, but the model has 3" in get_cli_error("eval", model, "-i", "set")


@pytest.mark.parametrize("name", ["README.txt", "classes.csv", "info.json"])
def test_metadata_beside_image_directories_is_not_a_sample(name):
    for directory, color in (("0", "red"), ("1", "green"), ("2", "red")):
        Path("set", directory).mkdir(parents=True)
        Image.new("RGB", (1, 1), color).save(Path("set", directory, "photo.png"))
    Path("set", name).write_text("three classes")
    inputs = [make_value_info("x", np.float32, [1, 3, 1, 1])]
    outputs = [make_value_info("y", np.float32, [1, 3])]
    save_model("model.onnx", [helper.make_node("Flatten", ["x"], ["y"])], inputs, outputs)
    document = run_cli("eval", "model.onnx", "-i", "set", "--backend", "numpy", "--json").json
    assert (document["sample_count"], document["models"][0]["accuracy"]) == (3, 2 / 3)
