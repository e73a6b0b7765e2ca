import base64
import codecs
import io
import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper
from PIL import Image

from tests.support.cli_runner import (
    SAMPLES,
    get_cli_error,
    make_value_info,
    run_cli,
    save_identity_model,
    save_model,
)

CNN = SAMPLES / "cnn" / "model.onnx"
A = np.float32([[1, 2, 3]])
B = np.float32([[4, 6, 5]])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_identity_model("one.onnx", make_value_info("x", "float32", [1, 3]))
    save_identity_model(
        "two.onnx",
        make_value_info("in/a:0", "float32", ["N", 3]),
        make_value_info("in/a", "float32", ["N", 3]),
    )
    np.save("a.npy", A)
    np.save("b.npy", B)


def get_output_values(*arguments):
    """Run the command and return the values of each output of each sample."""
    result = run_cli(*arguments, "--json")
    assert result.status == 0, result
    return [[output["values"] for output in sample["outputs"]] for sample in result.json["samples"]]


def encode_polygraphy_array(array):
    np.save(buffer := io.BytesIO(), array)
    return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}


def test_one_photo_in_every_format_gives_the_same_logits():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    x = (pixels.astype(np.float32) / np.float32(255)).transpose(2, 0, 1)[None].copy()
    os.mkdir("in")
    Image.fromarray(pixels).save("in/x.png")
    for name, array in {
        "c": x,
        "f": np.asfortranarray(x),
        "big": x.astype(">f4"),
        "wide": x.astype(float),
    }.items():
        np.save(f"in/{name}.npy", array)
    np.save("in/flat.npy", x.ravel())
    np.savez("in/positional.npz", x)
    np.savez_compressed("in/named.npz", x=x)
    onnx.save_tensor(numpy_helper.from_array(x), "in/x.pb")
    safetensors.numpy.save_file({"x": x}, "in/x.safetensors")
    x.tofile("in/x.bin")
    x.tofile("in/X.RAW")
    Path("in/nested.json").write_bytes(codecs.BOM_UTF8 + json.dumps(x.tolist()).encode())
    Path("in/flat.json").write_text(json.dumps({"x": x.ravel().tolist()}))
    Path("in/polygraphy.json").write_text(json.dumps([{"x": encode_polygraphy_array(x)}]))
    np.savetxt("in/column.txt", x.ravel())
    np.savetxt("in/rows.csv", x.reshape(-1, 32), "%.9g", ";", "\r\n")
    logits = get_output_values(CNN, "--inputs", "in")
    assert len(logits) == len(os.listdir("in")) and len(set(map(str, logits))) == 1
    assert logits[0] != get_output_values(CNN, "--random")[0]


@pytest.mark.parametrize(
    "arguments",
    [
        "--inputs a.npy b.npy",
        "--inputs=a.npy b.npy",
        "-i in/a=b.npy -i in/a:0=a.npy",
        "-i in/a:0:a.npy in/a:b.npy",
        "-i in/a:=b.npy in/a:0:=a.npy",
        "-i b.npy in/a:0=k=v:1.npy",
        "-i named.npz",
        "-i positional.npz",
        "-i sample",
        "-i list.txt",
    ],
)
def test_ways_to_name_inputs(arguments):
    np.save("k=v:1.npy", A)
    np.savez("named.npz", **{"in/a": B, "in/a:0": A, "label": 7})
    np.savez("positional.npz", A, B)
    os.mkdir("sample")
    np.save("sample/in_a_0.npy", A)
    np.save("sample/in_a.npy", B)
    Path("list.txt").write_bytes(b"\xef\xbb\xbf#y0 y1\r\n\r\nin/a:=b.npy in/a:0:=sample\\in_a_0.npy\r\n")
    assert get_output_values("two.onnx", *arguments.split()) == [[A.tolist(), B.tolist()]]


def test_the_model_may_follow_the_inputs():
    assert get_output_values("--inputs", "a.npy", "b.npy", "two.onnx") == [[A.tolist(), B.tolist()]]


def test_directories_lists_and_batches_give_samples_in_order():
    os.mkdir("my set")
    batch = np.concatenate([A * number for number in (1, 2, 10)])
    for row in batch:
        np.save(f"my set/{row[0]:.0f}.npy", row[None])
    Path("my set/README.md").touch()
    Path("my set/list.txt").write_text("1.npy\n2.npy\n10.npy\n")
    Path("outer.txt").write_text('my set/1.npy\n"my set/2.npy"\nx:=my set/10.npy')
    np.save("batch.npy", batch)
    expected = [[row[None].tolist()] for row in batch]
    for arguments in (["my set"], ["my set/list.txt"], ["outer.txt"], ["batch.npy", "--split"]):
        assert get_output_values("one.onnx", "--inputs", *arguments) == expected
    assert get_output_values("two.onnx", "--inputs", "my set", "b.npy") == [
        [*sample, B.tolist()] for sample in expected
    ]
    assert "--split" in get_cli_error("one.onnx", "--inputs", "batch.npy")
    for name in ("all.npy", "all.npz", "all.json", "all.csv", "all.bin", "all/"):
        assert run_cli("one.onnx", "--inputs", "my set", "--save", name).status == 0
        assert run_cli("one.onnx", "--inputs", "my set", "--expect", name, "--exact").status == 0
        assert (
            "2 of 3 samples"
            in run_cli("one.onnx", "--inputs", "a.npy", "b.npy", "a.npy", "--expect", name).stdout
        )
    assert_array_equal(np.load("all.npz")["y0"], batch, strict=True)
    assert run_cli("verify", "all", "--exact").status == 0


def test_polygraphy_iterations():
    Path("in.json").write_text(json.dumps([{"x": encode_polygraphy_array(x)} for x in (A, B)]))
    for second, status in ((B, 0), (A, 1)):
        runs = [{"outputs": {"y0": {"values": encode_polygraphy_array(y)}}} for y in (A, second)]
        Path("out.json").write_text(json.dumps({"lst": [["runner", runs]], "polygraphy_class": "RunResults"}))
        assert run_cli("one.onnx", "--inputs", "in.json", "--expect", "out.json").status == status
    assert "2 samples" in get_cli_error("one.onnx", "--inputs", "a.npy", "--expect", "out.json")


def test_output_shows_name_type_shape_statistics_and_values():
    lines = run_cli("one.onnx", "--inputs", "a.npy").stdout.splitlines()
    assert lines[1:] == [
        "output y0  float32 [1, 3]",
        "  min 1  max 3  mean 2  std 0.816497",
        "  [[1. 2. 3.]]",
    ]


def test_json_is_strict_even_for_nan_and_for_errors():
    np.save("non_finite.npy", np.float32([[np.nan, -np.inf, 1]]))
    result = run_cli("one.onnx", "--inputs", "non_finite.npy", "--expect", "a.npy", "--timings", "--json")
    (output,) = result.json["samples"][0]["outputs"]
    assert (output["values"], output["not_finite"], output["max"]) == ([["NaN", "-Infinity", 1]], 2, 1)
    assert (result.status, result.json["passed"]) == (1, False) and result.json["timings"]["run_ms"] > 0
    Path("bad.npy").write_text("no")
    assert "bad.npy" in run_cli("one.onnx", "--inputs", "a.npy", "bad.npy", "--json").json["error"]


def test_top_classes_and_labels():
    Path("labels.txt").write_text("background\ncat\ndog\nhen\n")
    out = run_cli("one.onnx", "--inputs", "b.npy", "--top", 2, "--labels", "labels.txt").stdout
    assert out.splitlines()[-2:] == ["  1. class 1  6.0  dog", "  2. class 2  5.0  hen"]
    Path("labels.txt").write_text("name\ncat\ndog\nhen\n")
    assert "4 labels, but the model has 3" in get_cli_error(
        "one.onnx", "--inputs", "b.npy", "--labels", "labels.txt"
    )


def test_intermediate_tensors_can_be_shown_and_expected():
    nodes = [helper.make_node("Neg", ["x"], ["file"]), helper.make_node("Abs", ["file"], ["y"])]
    save_model("m.onnx", nodes, [make_value_info("x", "float32", [1, 3])], ["y"])
    assert run_cli("m.onnx", "-i", "a.npy", "--outputs", "file", "y", "--save", "o.npz").status == 0
    assert_array_equal(np.load("o.npz")["file"], -A)
    assert "file: 3 of 3 values differ" in run_cli("m.onnx", "-i", "b.npy", "--expect", "o.npz").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.onnx --random", "absent.onnx"),
        ("verfy .", "qrun verify"),
        ("one.onnx", "missing input: 'x' (float32 [1, 3])"),
        ("one.onnx -i absent.npy", "no file or directory absent.npy"),
        ("one.onnx -i z=a.npy", "no input 'z'"),
        ("one.onnx -i other.npz", "no input 'z'"),
        ("one.onnx -i x=a.npy x=b.npy", "given twice"),
        ("two.onnx -i a.npy a.npy a.npy", "too many"),
        ("one.onnx -i empty", "holds no inputs"),
        ("one.onnx -i broken.list", "broken.list, line 2"),
        ("one.onnx -i x=two.onnx", "not a known tensor format"),
        ("one.onnx -i a.npy --expect other.npz", "no output 'z'"),
        ("one.onnx -i a.npy --expect none.npz", "no expected output"),
        ("one.onnx -i a.npy --exact", "nothing to compare"),
        ("one.onnx -i a.npy --expect a.npy --rtol nan", "--rtol"),
        ("one.onnx -i a.npy --save a.npy", "overwrite an input"),
        ("one.onnx -i a.npy --save out.xlsx", "not a known tensor format"),
        ("two.onnx --random --save out.npy", "holds one tensor"),
        ("two.onnx --random --dim M=2", "--dim takes 'N'"),
        ("two.onnx --random --dim N", "seq=16"),
        ("two.onnx --random --dim N=9999999999999", "too large"),
        ("one.onnx --random --threads 0", "--threads"),
        ("one.onnx --random --seed x", "--seed"),
        ("--random", "MODEL"),
        ("one.onnx a.npy", "after --inputs"),
        ("one.onnx -i a.npy --mean 0.5", "no input is an image"),
        ("verify", "DIR"),
        ("one.onnx --random --top 0", "--top"),
        ("one.onnx --random --arithmetic fast", "tflite"),
        ("one.onnx --random --nonsense", "--nonsense"),
        ("bytes.onnx -i a.npy", "quantized"),
    ],
)
def test_invalid_arguments_are_rejected_without_changing_files(arguments, cause):
    np.savez("other.npz", z=A)
    np.savez("none.npz")
    os.mkdir("empty")
    Path("broken.list").write_text("a.npy\nabsent.npy\n")
    save_identity_model("bytes.onnx", make_value_info("x", "uint8", [1, 3]))
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    assert cause in get_cli_error(*arguments.split())
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_external_weights_are_protected_and_go_into_a_saved_directory():
    node = helper.make_node("Add", ["x", "w"], ["y"])
    save_model("m.onnx", [node], [make_value_info("x", "float32", [1, 3])], ["y"], {"w": B})
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    assert "overwrite an input" in get_cli_error("m.onnx", "-i", "a.npy", "--save", "w.bin")
    assert run_cli("m.onnx", "-i", "a.npy", "--save", "case").status == 0
    os.remove("w.bin")
    assert run_cli("verify", "case", "--exact").status == 0
    assert_array_equal(numpy_helper.to_array(onnx.load_tensor("case/test_data_set_0/output_0.pb")), A + B)


def test_random_inputs_are_valid_and_follow_the_seed():
    nodes = [
        helper.make_node("Cast", ["ids"], ["narrow"], to=onnx.TensorProto.INT32),
        helper.make_node("DequantizeLinear", ["table_quantized", "scale"], ["table"]),
        helper.make_node("Gather", ["table", "narrow"], ["rows"], axis=1),
    ]
    inputs = [
        make_value_info("ids", "int64", ["batch", "sequence"]),
        make_value_info("attention_mask", "int64", ["batch", "sequence"]),
    ]
    constants = {"table_quantized": np.zeros((50, 7), np.int8), "scale": np.array(1, np.float32)}
    save_model("m.onnx", nodes, inputs, ["ids", "attention_mask", "rows"], constants)
    first, again, other = (
        get_output_values("m.onnx", "--random", "--dim", "seq=99", "--seed", seed)[0] for seed in (1, 1, 2)
    )
    assert set(first[0][0]) == set(range(7)) and first[1] == [[1] * 99]
    assert first == again != other
    np.save("ids.npy", [[1, 2, 3], [4, 5, 6]])
    assert get_output_values("m.onnx", "--random", "--inputs", "ids.npy")[0][1] == [[1] * 3] * 2


def test_random_sizes_of_a_language_models_cache_are_consistent():
    sizes = {"ids": "sequence_length", "cache": "past_sequence_length", "mask": "total_sequence_length"}
    save_identity_model(
        "m.onnx", *(make_value_info(name, "int64", [None, size]) for name, size in sizes.items())
    )
    (outputs,) = get_output_values("m.onnx", "--random", "--dim", "seq=2", "past=5")
    assert [np.shape(output) for output in outputs] == [(1, 2), (1, 5), (1, 7)]
