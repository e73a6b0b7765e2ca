"""Wildcards that reach the command unexpanded, as they do from cmd.exe and PowerShell."""

import os

import numpy as np
import pytest

from tests.support.cli_runner import get_cli_error, make_value_info, run_cli, save_case, save_identity_model


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_identity_model("m.onnx", make_value_info("x", "float32", [1]), outputs=["*.npy"])
    os.mkdir("[set]")
    for name, value in (("c", 3), ("a", 1), ("b", 2)):
        np.save(f"{name}.npy", np.float32([value]))
        np.save(f"[set]/{name}.npy", np.float32([value]))


@pytest.mark.parametrize(
    "arguments", [["-i", "*.npy"], ["--inputs=?.npy"], ["-i", os.path.join("[set]", "*.npy")]]
)
def test_inputs_expand_in_sorted_order(arguments):
    assert run_cli("m.onnx", *arguments, "--save", "out/y.npy").status == 0
    assert np.load("out/y.npy").ravel().tolist() == [1, 2, 3]


def test_expected_outputs_expand():
    arguments = ("m.onnx", "-i", "a.npy", "b.npy", "c.npy", "--expect", "[set]/*.npy")
    assert run_cli(*arguments).status == 0
    np.save("[set]/c.npy", np.float32([4]))
    assert run_cli(*arguments).status == 1


def test_test_directories_expand(tmp_path):
    for name in ("case_a", "case_b", "other"):
        save_case(tmp_path / name, np.float32([1]), np.float32([1]))
    assert run_cli("verify", "case_*", "--json").json["passed"] == 2


def test_a_pattern_without_matches_is_rejected():
    assert "*.npz" in get_cli_error("m.onnx", "-i", "*.npz")


def test_tensor_names_do_not_expand():
    result = run_cli("m.onnx", "-i", "a.npy", "--outputs", "*.npy", "--json")
    assert [output["name"] for output in result.json["samples"][0]["outputs"]] == ["*.npy"]


@pytest.mark.skipif(os.name != "posix", reason="Windows file names cannot contain *")
def test_an_existing_path_does_not_expand():
    np.save("*.npy", np.float32([9]))
    assert run_cli("m.onnx", "-i", "*.npy", "--save", "out/y.npy").status == 0
    assert np.load("out/y.npy").tolist() == [9]
