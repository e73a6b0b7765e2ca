"""Shell behavior: help, special characters in names, pipes, full disks and interruptions."""

import os
import re
import signal
import time
from xml.etree import ElementTree

import numpy as np
import pytest

from qrun.cli import COMMANDS
from tests.support.cli_runner import (
    SAMPLES,
    make_value_info,
    run_cli,
    save_data_set,
    save_identity_model,
    start_cli,
)

CNN = SAMPLES / "cnn" / "model.onnx"
NAMES = ["[bold]a[/red]", "<b>\"b\" & 'c'</b>", "../../up", "=SUM(1,2)", "\x1b[2J\r\n\x07\u202e", ":smile:"]
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


def list_imported_modules(*arguments):
    process = start_cli(*arguments, python=["-X", "importtime"])
    modules = set(re.findall(r"\| +([\w.]+)$", process.communicate()[1], re.MULTILINE))
    assert process.returncode == 0 and "typer" in modules
    return modules


def test_nothing_is_imported_before_it_is_needed():
    assert not list_imported_modules("--help") & {"numpy", "onnx", "llvmlite"}
    assert not list_imported_modules(
        CNN, "--inputs", CNN.parent, "--top", 3, "--threads", 1, "--backend", "native"
    ) & {
        "pydantic",
        "PIL",
        "jinja2",
        "safetensors",
        "rich.progress",
        "multiprocessing",
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_and_fits_80_columns(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = run_cli(command, "--help").stdout
    assert "Examples:\n    qrun " in text and "--json" in text
    assert [line for line in text.partition("Examples:")[0].splitlines() if len(line) > 80] == []


def test_version_and_no_arguments():
    assert run_cli("--version").stdout.startswith("qrun ")
    assert run_cli().status == 2 and "Commands:" in run_cli().stderr


@pytest.mark.parametrize(
    ("line", "expected"), [("qrun ver", "verify"), ("qrun m.onnx --arithmetic li", "literal")]
)
def test_shell_completion(line, expected):
    environment = {"_QRUN_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    assert start_cli(env=environment).communicate()[0].split() == [expected]


def test_special_characters_in_names_are_preserved_or_escaped(tmp_path):
    case = tmp_path / "[red]case<&>"
    inputs = [make_value_info(f"{name}in", "float32", [1]) for name in NAMES]
    model = save_identity_model(case / "model.onnx", *inputs, outputs=NAMES)
    run = run_cli(model, "--random", "--timings", "--save", tmp_path / "out.npz")
    assert list(np.load(tmp_path / "out.npz")) == NAMES
    assert (
        run_cli(model, "--random", "--save", tmp_path / "saved").status
        == run_cli("verify", tmp_path / "saved").status
        == 0
    )
    assert [
        output["name"] for output in run_cli(model, "--random", "--json").json["samples"][0]["outputs"]
    ] == NAMES
    save_data_set(case, [np.float32([1])] * len(NAMES), [np.float32([2])] * len(NAMES))
    verify = run_cli("verify", case, "--junit", tmp_path / "junit.xml")
    failure = ElementTree.parse(tmp_path / "junit.xml").find(".//failure").text
    for text in (run.stdout, verify.stdout, failure):
        assert all(name in text for name in (*NAMES[:4], r"\x1b[2J\r\n\x07\u202e"))
        assert text.replace("\n", "").isprintable()
    assert ":smile:" in run.stdout
    assert sorted(os.listdir(tmp_path)) == sorted([case.name, "junit.xml", "out.npz", "saved"])


@requires_posix
@pytest.mark.parametrize("flags", [[], ["--json"], ["--help"]])
def test_a_closed_pipe_exits_with_141_and_no_message(flags):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = start_cli("verify", SAMPLES / "qlinearconv", *flags, stdout=write_fd)
    os.close(write_fd)
    assert (process.communicate()[1], process.returncode) == ("", 141)


@requires_posix
@pytest.mark.parametrize("target", ["old.npz", "directory/"])
def test_a_full_disk_leaves_no_partial_output(tmp_path, target):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    (tmp_path / "old.npz").write_text("old")
    arguments = (CNN, "--random", "--backend", "numpy", "--save", target)
    process = start_cli(*arguments, python=["-B"], cwd=tmp_path, preexec_fn=limit_file_size)
    message = process.communicate()[1]
    assert process.returncode == 2 and "cannot write" in message and "Traceback" not in message
    assert os.listdir(tmp_path) == ["old.npz"] and (tmp_path / "old.npz").read_text() == "old"


@requires_posix
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("SIGINT", "out.json"),
        ("SIGTERM", "out.json"),
        ("SIGHUP", "out.json"),
        ("SIGHUP", "out/"),
        ("SIGUSR1", "out/"),
        ("SIGXCPU", "out.json"),
    ],
)
def test_an_interruption_leaves_no_partial_output(tmp_path, name, target):
    signal_number = getattr(signal, name)
    save_identity_model(tmp_path / "m.onnx", make_value_info("x", "uint8", [1]))
    np.save(tmp_path / "x.npy", np.zeros(100_000, np.uint8))
    arguments = ("m.onnx", "--inputs", "x.npy", "--split", "--save", target, "--json")
    process = start_cli(
        *arguments, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL)
    )
    while process.poll() is None and not any(path.stat().st_size for path in tmp_path.glob(".qrun-*")):
        time.sleep(0.02)
    process.send_signal(signal_number)
    assert (process.communicate(), process.returncode) == (("", ""), 128 + signal_number)
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "x.npy"]


@requires_posix
def test_sighup_stays_ignored_under_nohup(tmp_path):
    save_identity_model(tmp_path / "m.onnx", make_value_info("x", "uint8", [1]))
    np.save(tmp_path / "x.npy", np.zeros(3000, np.uint8))
    arguments = ("m.onnx", "--inputs", "x.npy", "--split", "--save", "out.json", "--json")
    process = start_cli(
        *arguments, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    )
    while process.poll() is None and not any(
        path.suffix in (".part", ".json") for path in tmp_path.iterdir()
    ):
        time.sleep(0.005)
    process.send_signal(signal.SIGHUP)
    process.communicate()
    assert process.returncode == 0 and (tmp_path / "out.json").exists()
