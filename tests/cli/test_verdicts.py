"""`verify`, `--expect` and `locate` never pass without comparing the data that the user provided."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from qrun import QrunError, locate
from tests.support.cli_runner import (
    SAMPLES,
    get_cli_error,
    make_value_info,
    run_cli,
    save_case,
    save_data_set,
    save_model,
)

X = np.float32([1, -2, 3])
WEIGHTS = np.float32([10, 20, 30])
HIDDEN = np.float32([11, 18, 33])
LOGITS = np.float32([-11, -18, -33])
MAGNITUDE = np.float32([1, 2, 3])
RUN = ("model.onnx", "--inputs", "x.npy")
LOCATE = ("locate", *RUN, "--dump", "dump")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Provide `model.onnx`: hidden = x + weights, logits = -hidden and magnitude = abs(x)."""
    monkeypatch.chdir(tmp_path)
    save_two_output_model("model.onnx")
    np.save("x.npy", X)


def save_two_output_model(path, outputs=("logits", "magnitude")):
    nodes = [
        helper.make_node("Add", ["x", "weights"], ["hidden"], "add"),
        helper.make_node("Neg", ["hidden"], ["logits"], "neg"),
        helper.make_node("Abs", ["x"], ["magnitude"], "abs"),
    ]
    save_model(path, nodes, [make_value_info("x", "float32", [3])], list(outputs), {"weights": WEIGHTS})


def save_arrays(directory, **arrays):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, values in arrays.items():
        np.save(Path(directory, name), values)


def save_protobuf(path, values, name=None):
    onnx.save_tensor(numpy_helper.from_array(values, name), path)


def save_case_with_failing_data_set(name):
    case = save_data_set(save_case(Path("suite/case"), X, X), [X], [X + 1], 1)
    (case / "test_data_set_1").rename(case / name)
    return case


@pytest.mark.parametrize("argument", ["suite", "suite/case", "suite/case/set_b", "suite/case/model.onnx"])
def test_verify_runs_data_sets_of_any_name(argument):
    save_case_with_failing_data_set("set_b")
    result = run_cli("verify", argument, "--junit", "report.xml")
    assert result.status == 1 and "set_b, y0: 3 of 3 values differ" in result.stdout
    assert "set_b" in ElementTree.parse("report.xml").find(".//failure").get("message")
    (case,) = run_cli("verify", argument, "--json").json["cases"]
    assert [data_set["name"] for data_set in case["data_sets"]] == ["set_b", "test_data_set_0"]


def test_expect_runs_data_sets_of_any_name():
    case = save_case_with_failing_data_set("set_b")
    result = run_cli(case / "model.onnx", "--inputs", case, "--expect", case)
    assert result.status == 1 and "1 of 2 samples" in result.stdout


def test_verify_accepts_a_case_without_standard_data_set_names_and_skips_other_directories():
    case = save_case(Path("case"), X, X)
    (case / "test_data_set_0").rename(case / "daylight")
    save_arrays(case / "device", input=X, output=X + 1)
    save_case(case / "nested", X, X)
    assert run_cli("verify", case).stdout.endswith("2 passed\n")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("case/set_b/output_0.pb", "set_b: input 'x' is missing"),
        ("case/set_b/input_0.pb", "set_b: there is no expected output"),
        ("case/set_b/output.pb", "output.pb is not named output_N.pb"),
        ("case/test_data_set_0/output_00.pb", "unique number"),
        ("case/test_data_set_0/output_hidden.pb", "output_hidden.pb"),
        ("case/output_0.pb", "outside every data set"),
        ("case/more/set_b/output_0.pb", "no model"),
        ("other/set_b/output_0.pb", "no model"),
    ],
)
def test_verify_rejects_files_that_it_would_not_compare(path, cause):
    save_case(Path("suite/case"), X, X)
    Path("suite", path).parent.mkdir(parents=True, exist_ok=True)
    save_protobuf(Path("suite", path), X + 1)
    assert cause in get_cli_error("verify", "suite")


def test_verify_rejects_a_data_set_in_another_format():
    save_case(Path("case"), X, X)
    save_arrays("case/set_b", input_0=X, output_0=X + 1)
    assert "set_b" in get_cli_error("verify", "case")


@pytest.mark.parametrize("link", ["suite/case/test_data_set_1", "suite/case/set_b", "suite/other"])
def test_verify_reports_dangling_links(link):
    save_case(Path("suite/case"), X, X)
    Path(link).symlink_to("absent")
    assert Path(link).name in get_cli_error("verify", "suite")


def test_verify_rejects_a_data_set_that_does_not_exist():
    save_case(Path("case"), X, X)
    assert "test_data_set_7" in get_cli_error("verify", "case/test_data_set_7")


def test_verify_runs_the_model_file_that_is_named():
    case = save_case(Path("case"), X, X)
    save_model(
        case / "new.onnx",
        [helper.make_node("Neg", ["x"], ["y0"])],
        [make_value_info("x", "float32", [3])],
        ["y0"],
    )
    assert [run_cli("verify", case / name).status for name in ("model.onnx", "new.onnx")] == [0, 1]


def test_verify_rejects_a_model_without_outputs():
    save_two_output_model("case/model.onnx", outputs=())
    save_data_set(Path("case"), [X], [])
    assert "no outputs" in get_cli_error("verify", "case")


def test_verify_does_not_count_inputs():
    save_two_output_model("case/model.onnx")
    save_data_set(Path("case"), [X], [LOGITS, MAGNITUDE, numpy_helper.from_array(X, "x")])
    assert "6 values equal" in run_cli("verify", "case").stdout


def test_verify_states_nan_matches_and_the_tolerance_that_a_case_needs():
    case = save_case(Path("case"), np.float32([np.nan, 1]), np.float32([np.nan, 8]))
    (case / "data.json").write_text('{"atol": 100}')
    assert "largest error 7 (rtol 0.001, atol 100), 1 matched as NaN" in run_cli("verify", case).stdout


@pytest.mark.parametrize("arrays", [{"x": X}, {"weights": WEIGHTS}, {"x": X, "weights": WEIGHTS}])
@pytest.mark.parametrize("options", [[], ["--json"], ["--outputs", "x", "logits"]])
def test_expect_rejects_a_file_of_only_inputs_and_constants(arrays, options):
    np.savez("expected.npz", **arrays)
    assert "only inputs or constants" in get_cli_error(*RUN, "--expect", "expected.npz", *options)


def test_expect_rejects_inputs_in_every_form():
    save_protobuf("input_0.pb", X, "x")
    for arguments in (["input_0.pb"], ["x=x.npy"], ["x.npy", "--outputs", "x"]):
        assert "only inputs" in get_cli_error(*RUN, "--expect", *arguments)
    save_two_output_model("model.onnx", outputs=("x", "logits"))
    assert "only inputs" in get_cli_error(*RUN, "--expect", "input_0.pb")


def test_expect_checks_every_sample_for_outputs():
    Path("expected.json").write_text('[{"logits": [-11, -18, -33]}, {"x": [1, -2, 3]}]')
    assert "expected.json[1] holds only inputs" in get_cli_error(*RUN, "x.npy", "--expect", "expected.json")


def test_expect_does_not_count_a_matching_input_and_reports_a_different_one():
    np.savez("expected.npz", x=X, logits=LOGITS)
    document = run_cli(*RUN, "--expect", "expected.npz", "--json").json
    assert [check["output"] for check in document["samples"][0]["checks"]] == ["logits"]
    assert document["passed"] and document["coverage"]["value_count"] == 3
    np.savez("expected.npz", x=X + 1, logits=LOGITS)
    result = run_cli(*RUN, "--expect", "expected.npz")
    assert result.status == 1 and "FAIL x" in result.stdout


def test_expect_rejects_an_unmatched_entry_while_an_output_has_no_expected_value():
    np.savez("expected.npz", logits=LOGITS, magnitudes=MAGNITUDE + 1)
    assert "'magnitudes'" in get_cli_error(*RUN, "--expect", "expected.npz")
    save_protobuf("renamed.pb", LOGITS, "scores")
    assert "renamed.pb matches no tensor" in get_cli_error(*RUN, "--expect", "renamed.pb")
    assert run_cli(*RUN, "--expect", "logits=renamed.pb").status == 0
    save_arrays("named", logits=LOGITS)
    Path("named/README.md").write_text("Reference values.")
    assert run_cli(*RUN, "--expect", "named").status == 0
    (MAGNITUDE + 1).tofile("named/magnitude.dat")
    assert "magnitude.dat" in get_cli_error(*RUN, "--expect", "named")
    case = save_data_set(Path("case"), [X], [LOGITS])
    assert run_cli(*RUN, "--expect", case).status == 0
    np.save("case/test_data_set_0/output_1.npy", MAGNITUDE + 1)
    assert "output_1.npy" in get_cli_error(*RUN, "--expect", case)


@pytest.mark.parametrize("arguments", [["--expect", ""], ["--expect="]])
def test_expect_rejects_an_empty_argument(arguments):
    assert "--expect" in get_cli_error(*RUN, *arguments)


def test_expect_rejects_zero_samples():
    np.save("empty.npy", np.zeros((0, 3), np.float32))
    assert run_cli("model.onnx", "--inputs", "empty.npy", "--split", "--expect", "empty.npy").status == 2


def test_exact_comparison_distinguishes_signed_zeros_in_imaginary_parts():
    case = save_case(Path("case"), np.complex64([complex(1, 0.0)]), np.complex64([complex(1, -0.0)]))
    assert run_cli("verify", case, "--exact").status == 1


def test_expect_verdict_states_what_was_compared():
    np.save("x.npy", np.float32([np.nan, np.nan, 3]))
    np.savez(
        "expected.npz", logits=np.float32([np.nan, np.nan, -33]), hidden=np.float32([np.nan, np.nan, 33])
    )
    assert run_cli(*RUN, "--expect", "expected.npz", "--atol", 0.5).stdout.splitlines()[-1] == (
        "PASSED (rtol 0.001, atol 0.5). Compared 1 of 2 outputs and 1 other tensor: "
        "6 values, 4 matched as NaN."
    )
    document = run_cli(*RUN, "--expect", "expected.npz", "--atol", 0.5, "--json").json
    assert document["tolerance"]["atol"] == 0.5
    assert document["coverage"] == {
        "output_count": 2,
        "compared_outputs": ["logits"],
        "other_tensors": ["hidden"],
        "value_count": 6,
        "nan_matches": 4,
    }


def test_expect_counts_an_output_only_if_every_sample_has_it():
    Path("expected.json").write_text(
        '[{"logits": [-11, -18, -33], "magnitude": [1, 2, 3]}, {"magnitude": [1, 2, 3]}]'
    )
    assert "Compared 1 of 2 outputs: 9 values" in run_cli(*RUN, "x.npy", "--expect", "expected.json").stdout


@pytest.mark.parametrize("name", ["out0.bin", "sub/logits.raw", "logits.txt", "logits", "result.dat"])
def test_locate_rejects_an_unmatched_file_while_an_output_is_not_compared(name):
    save_arrays("dump", hidden=HIDDEN, magnitude=MAGNITUDE)
    Path("dump/sub").mkdir()
    (LOGITS + 1).tofile(Path("dump", name))
    message = get_cli_error(*LOCATE)
    assert name in message and "'logits'" in message and "--map" in message
    assert "agrees" not in run_cli(*LOCATE, "--json").json
    save_arrays("dump", logits=LOGITS)
    assert run_cli(*LOCATE).status == 0


@pytest.mark.parametrize("content", [b"-10.5 -17\n1e-3\n", b'{"y": [1, 2, 3]}', b"f5\nee\n", b"\0\0\x20\xc1"])
def test_locate_treats_an_unmatched_file_of_numbers_as_a_tensor(content):
    save_arrays("dump", hidden=HIDDEN, magnitude=MAGNITUDE)
    Path("dump/result.txt").write_bytes(content)
    assert "result.txt" in get_cli_error(*LOCATE)


def test_locate_finds_the_mismatch_once_the_file_is_mapped():
    dump = {"hidden": HIDDEN, "out0": LOGITS + 1}
    with pytest.raises(QrunError, match="out0"):
        locate("model.onnx", {"x": X}, dump)
    assert locate("model.onnx", {"x": X}, dump, names={"out0": "logits"}).node == "neg"


def test_locate_reports_a_mismatch_despite_unmatched_files():
    save_arrays("dump", hidden=HIDDEN + 1, out0=LOGITS)
    result = run_cli(*LOCATE)
    assert result.status == 1 and "--map" in result.stderr


def test_locate_names_the_outputs_that_a_partial_dump_lacks():
    save_arrays("dump", hidden=HIDDEN, weights=WEIGHTS, magnitude=MAGNITUDE)
    Path("dump/log.txt").write_text("done")
    result = run_cli(*LOCATE)
    assert result.status == 0 and "Model outputs not in the dump: logits" in result.stdout
    assert run_cli(*LOCATE, "--json").json["uncompared_outputs"] == ["logits"]


def test_locate_follows_links():
    save_arrays("dump", hidden=HIDDEN)
    save_arrays("elsewhere", out0=LOGITS + 1)
    Path("dump/loop").symlink_to(".")
    Path("dump/more").symlink_to("../elsewhere")
    assert "more/out0.npy" in get_cli_error(*LOCATE)
    Path("dump/logits.npy").symlink_to("absent.npy")
    assert "cannot read" in get_cli_error(*LOCATE)


def test_locate_reads_files_that_a_manifest_does_not_list():
    arguments = (SAMPLES / "cnn/model.onnx", "--inputs", SAMPLES / "cnn/x.npy")
    assert run_cli("vectors", *arguments, "--out", "dump").status == 0
    save_arrays("dump", out0=np.zeros((1, 10), np.float32))
    assert "out0.npy" in get_cli_error("locate", *arguments, "--dump", "dump")
    shutil.move("dump/out0.npy", "dump/logits.npy")
    assert run_cli("locate", *arguments, "--dump", "dump").status == 1


def test_locate_compares_tensors_that_depend_only_on_constants():
    nodes = [
        helper.make_node("Neg", ["w"], ["negated"], "neg"),
        helper.make_node("Add", ["x", "negated"], ["y"]),
    ]
    save_model("model.onnx", nodes, [make_value_info("x", "float32", [3])], ["y"], {"w": WEIGHTS})
    assert locate("model.onnx", {"x": X}, {"negated": WEIGHTS}).node == "neg"


def test_locate_does_not_pass_a_sequence_output_that_it_cannot_compare():
    nodes = [helper.make_node("Neg", ["x"], ["hidden"]), helper.make_node("SequenceConstruct", ["x"], ["y"])]
    save_model("model.onnx", nodes, [make_value_info("x", "float32", [3])], ["y"])
    with pytest.raises(QrunError, match="not compared"):
        locate("model.onnx", {"x": X}, {"hidden": -X, "y": X + 1})


@pytest.mark.parametrize("option", ["--rtol", "--atol"])
def test_locate_rejects_an_infinite_tolerance(option):
    save_arrays("dump", logits=LOGITS + 1)
    assert "finite" in get_cli_error(*LOCATE, option, "inf")


@pytest.mark.parametrize(
    ("expected", "actual"),
    [(np.bool_([True]), np.bool_([False])), (np.int64([2**62]), np.int64([2**62 + 100]))],
)
def test_locate_steps_do_not_hide_boolean_or_large_integer_mismatches(expected, actual):
    save_model(
        "model.onnx",
        [helper.make_node("Identity", ["x"], ["y"])],
        [make_value_info("x", expected.dtype, [1])],
        ["y"],
    )
    assert not locate("model.onnx", {"x": expected}, {"y": actual}, steps=1).agrees


@pytest.mark.parametrize("mask", [-1e4, -65504, -1e9])
def test_locate_default_tolerance_excludes_masked_values(mask):
    feeds = {"x": np.float32([-mask, -9, -19])}
    logits = np.float32([mask - 10, -11, -11])
    assert locate("model.onnx", feeds, {"logits": logits}).agrees
    assert not locate("model.onnx", feeds, {"logits": logits + np.float32([0, 0.05, 0])}).agrees


def test_locate_states_nan_matches():
    np.save("x.npy", np.float32([np.nan, np.nan, 3]))
    save_arrays("dump", logits=np.float32([np.nan, np.nan, -33]))
    assert "all match, 2 matched as NaN." in run_cli(*LOCATE).stdout


def test_locate_reports_errors_that_accumulate_beyond_the_tolerance():
    save_arrays("dump", hidden=HIDDEN + 0.75, logits=LOGITS - 1.5)
    result = run_cli(*LOCATE, "--atol", 1)
    assert result.status == 1 and "the outputs differ" in result.stdout and "all match" not in result.stdout
