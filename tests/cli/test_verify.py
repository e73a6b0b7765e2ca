import os
from xml.etree import ElementTree

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from qrun.analysis.verification.process_pool import map_in_processes
from tests.support.cli_runner import (
    ROOT,
    SAMPLES,
    get_cli_error,
    make_value_info,
    run_cli,
    save_case,
    save_data_set,
    save_identity_model,
    save_model,
)

ONE = np.float32([1.0])


@pytest.mark.parametrize("directory", [ROOT / "tests" / "cases", SAMPLES])
def test_every_case_is_exact(directory, backend):
    result = run_cli("verify", directory, "--exact", "--backend", backend)
    assert result.status == 0, result
    assert result.stdout.splitlines()[-1] == f"{len(list(directory.rglob('model.onnx')))} passed"


def test_a_failure_reports_the_count_magnitude_and_indices_of_mismatches(tmp_path):
    actual = np.arange(12, dtype=np.uint8).reshape(3, 4)
    expected = actual.copy()
    expected[1, 2], expected[2, 0] = 9, 7
    result = run_cli("verify", save_case(tmp_path, actual, expected), "--rtol", 10, "--atol", 10)
    assert result.status == 1
    for text in ("2 of 12 values differ", "largest error 3", "at [1, 2]: got 6, expected 9"):
        assert text in result.stdout
    assert [run_cli("verify", tmp_path, "--steps", steps).status for steps in (2, 3)] == [1, 0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.json", '\ufeff{"rtol": 0.02, "atol": 0, "url": ""}'),
        ("config.txt", "relative_per_sample_tolerance : 2e-2\r\n\r\nper_sample_tolerance:0\r\n"),
    ],
)
def test_tolerance_precedence_is_options_then_directory_then_default(tmp_path, name, content):
    case = save_case(tmp_path / "far", ONE * 1.01, ONE)
    assert run_cli("verify", case).status == 1
    (case / name).write_bytes(content.encode())
    statuses = [
        run_cli("verify", case, *flags).status for flags in ([], ["--rtol=0.001"], ["--atol=0"], ["--exact"])
    ]
    assert statuses == [0, 1, 0, 1]
    assert run_cli("verify", save_case(tmp_path / "near", ONE * 1.0005, ONE)).status == 0
    (case / name).write_bytes(content.replace("0.02", '"0,02"').replace("2e-2", "0,02").encode())
    assert "'0,02'" in get_cli_error("verify", case)


def test_comparing_nothing_is_never_a_pass(tmp_path):
    assert "no test directory" in get_cli_error("verify", tmp_path)
    assert "No such file" in get_cli_error("verify", tmp_path / "absent")
    save_identity_model(
        tmp_path / "a" / "model.onnx",
        make_value_info("p", "float32", [1]),
        make_value_info("q", "float32", [1]),
    )
    assert "no data set" in get_cli_error("verify", tmp_path)
    data_set = save_data_set(tmp_path / "a", [ONE, ONE], [ONE, ONE]) / "test_data_set_0"
    assert "is empty" in get_cli_error("verify", tmp_path, "--shard", "2/2")
    for name, cause in [
        ("output_1", "no expected output for 'y1'"),
        ("output_0", "'y0'"),
        ("input_0", "'p' is missing"),
    ]:
        (data_set / f"{name}.pb").unlink()
        assert cause in get_cli_error("verify", tmp_path)
    (tmp_path / "a" / "model.onnx").unlink()
    assert "no model" in get_cli_error("verify", tmp_path)


def test_files_are_matched_by_name_then_by_index(tmp_path):
    values = [np.float32([index]) for index in range(12)]
    save_identity_model(
        tmp_path / "net.int8.onnx", *(make_value_info(f"x{index}", "float32", [1]) for index in range(12))
    )
    named = [numpy_helper.from_array(value, f"y{index}") for index, value in enumerate(values)]
    save_data_set(tmp_path, values, named[::-1])
    save_data_set(tmp_path, [numpy_helper.from_array(value, "stale") for value in values], named, 1)
    (tmp_path / "loop").symlink_to(tmp_path)
    assert run_cli("verify", tmp_path, tmp_path / "net.int8.onnx", "--exact").stdout.endswith(
        "24 values equal\n1 passed\n"
    )


def test_sequences_and_optionals(tmp_path):
    element = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    sequence = helper.make_sequence_type_proto(element)
    types = [sequence, helper.make_optional_type_proto(element), helper.make_optional_type_proto(sequence)]
    nodes = [helper.make_node("Identity", [f"x{index}"], [f"y{index}"]) for index in range(3)]
    value_infos = [
        [helper.make_value_info(f"{prefix}{index}", type_proto) for index, type_proto in enumerate(types)]
        for prefix in "xy"
    ]
    save_model(tmp_path / "a" / "model.onnx", nodes, *value_infos)

    def build_messages(items, optional):
        return [numpy_helper.from_list(items), *map(numpy_helper.from_optional, (optional, [ONE]))]

    save_data_set(tmp_path / "a", build_messages([ONE, ONE + 1], ONE), build_messages([ONE, ONE + 1], ONE))
    save_data_set(tmp_path / "a", build_messages([], None), build_messages([], None), 1)
    assert (
        run_cli(tmp_path / "a" / "model.onnx", "-i", tmp_path / "a", "--save", tmp_path / "copy").status == 0
    )
    assert run_cli("verify", tmp_path, "--exact").stdout.endswith("2 passed\n")
    save_data_set(tmp_path / "a", build_messages([ONE, ONE], None), build_messages([ONE, ONE + 1], ONE), 2)
    save_data_set(tmp_path / "a", build_messages([ONE], None), build_messages([ONE, ONE], None), 3)
    out = run_cli("verify", tmp_path / "a").stdout
    for text in (
        "y0[1]: 1 of 1 value differ",
        "y1: it is an empty optional, but a tensor",
        "a sequence of 1, but",
    ):
        assert text in out


@pytest.mark.parametrize("jobs", [1, 2])
def test_one_invalid_case_does_not_stop_the_others(tmp_path, jobs):
    for name, expected in (("a", ONE), ("b", ONE), ("c/deep", ONE + 1)):
        save_case(tmp_path / name, ONE, expected)
    (tmp_path / "a" / "model.onnx").write_bytes(b"")
    result = run_cli(
        "verify", tmp_path, "--json", "--jobs", jobs, "--junit", tmp_path / "reports" / "junit.xml"
    )
    assert result.status == 2
    assert [case["status"] for case in result.json["cases"]] == ["error", "passed", "failed"]
    suite = ElementTree.parse(tmp_path / "reports" / "junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert [[child.tag for child in case] for case in suite] == [["error"], [], ["failure"]]
    assert "overwrite an input" in get_cli_error("verify", tmp_path, "--junit", tmp_path / "b" / "model.onnx")


def test_a_worker_crash_affects_only_its_current_item():
    results = map_in_processes(eval, ["1", "__import__('os')._exit(9)", "3"], 2, lambda item: "died")
    assert list(results) == [1, "died", 3]


def test_shards_cover_each_case_once(tmp_path):
    for index in range(7):
        save_case(tmp_path / str(index), ONE, ONE)
    shards = [
        run_cli("verify", tmp_path, "--json", "--shard", f"{index}/3").json["cases"] for index in (1, 2, 3)
    ]
    assert sorted(os.path.basename(case["case"]) for shard in shards for case in shard) == list("0123456")
    assert "from 1 to N" in get_cli_error("verify", tmp_path, "--shard", "0/3")


def test_a_failure_names_the_arithmetic_that_matches(tmp_path):
    # Both products are 255 * 127. AVX2 saturates their sum at 32767.
    node = helper.make_node("MatMulInteger", ["x", "w"], ["y"])
    model = save_model(
        tmp_path / "model.onnx",
        [node],
        [make_value_info("x", "uint8", [1, 2])],
        ["y"],
        {"w": np.int8([[127], [127]])},
    )
    save_data_set(tmp_path, [np.uint8([[255, 255]])], [np.int32([[32767]])])
    for command in (["verify", tmp_path], [model, "--inputs", tmp_path, "--expect", tmp_path]):
        result = run_cli(*command)
        assert result.status == 1 and "match --arithmetic ort-avx2." in result.stdout
        assert run_cli(*command, "--arithmetic", "ort-avx2").status == 0


def test_a_failure_distinguishes_the_fixed_point_arithmetics(tmp_path):
    # 5 * 0.25 is 1.25. Rounding twice makes that 2.5, then 3, then 1.5, then 2.
    names = ["x", "one", "zero", "w", "one", "zero", "four", "zero"]
    constants = {
        "w": np.int8([[[[5]]]]),
        "one": np.array(1, "f"),
        "four": np.array(4, "f"),
        "zero": np.array(0, "b"),
    }
    node = helper.make_node("QLinearConv", names, ["y"])
    save_model(
        tmp_path / "model.onnx", [node], [make_value_info("x", "int8", [1, 1, 1, 1])], ["y"], constants
    )
    save_data_set(tmp_path, [np.int8([[[[1]]]])], [np.int8([[[[2]]]])])
    (case,) = run_cli("verify", tmp_path, "--json", "--arithmetic", "cmsis-nn-single").json["cases"]
    assert {"tflite", "cmsis-nn"} <= set(case["matching_arithmetics"]) and "exact" not in case[
        "matching_arithmetics"
    ]
