"""`qrun compare` as a user runs it."""

import ast
import json
import tracemalloc

import numpy as np
import onnx
import pytest

import qrun
from qrun.cli import main
from tests.analysis.sensitivity.models import (
    make_cnn,
    make_feeds,
    make_mlp,
    measure_ort_sqnr,
    quantize_model,
    rename_all,
    scale_initializer,
)

MODELS = ["compare", "float.onnx", "int8.onnx", "--backend", "numpy"]
COMMAND = [*MODELS, "--inputs", "x.npy"]


@pytest.fixture(scope="module")
def models():
    return make_cnn(), scale_initializer(quantize_model(make_cnn(), "qdq"), "clip_out_scale", 0.1)


@pytest.fixture(autouse=True)
def saved_files(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(models[0], "float.onnx")
    onnx.save(models[1], "int8.onnx")
    np.save("x.npy", make_feeds(models[0])["x"])


def run_json(capsys, *args):
    assert main([*args, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_dominant_quantizer_is_printed_and_mixed_precision_model_is_written(models, capsys):
    assert main([*COMMAND, "--keep-float", "1", "--write", "fixed.onnx"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert any(line.split()[:3] == ["1", "clip_out", "act"] and "narrow" in line for line in lines)
    assert set(ast.literal_eval(lines[-1].removeprefix("nodes_to_exclude="))) == {"expand", "clip", "inner"}
    assert measure_ort_sqnr(models[0], onnx.load("fixed.onnx"), make_feeds(models[0])) > 25


def test_min_sqnr_threshold_matches_the_measured_sqnr(models):
    measured = measure_ort_sqnr(*models, make_feeds(models[0]))
    assert main([*COMMAND, f"--min-sqnr={measured - 0.2}"]) == 0
    assert main([*COMMAND, f"--min-sqnr={measured + 0.2}"]) == 1


def test_nan_outputs_fail_min_sqnr(models, capsys):
    onnx.save(scale_initializer(models[1], "head_out_scale", np.nan), "int8.onnx")
    assert main([*COMMAND, "--min-sqnr=-100", "--html", "page.html"]) == 1
    assert "1. head_out" in capsys.readouterr().out


def test_sample_directory_gives_the_same_metrics_as_a_batch(tmp_path, capsys):
    (tmp_path / "samples").mkdir()
    for index, x in enumerate(np.load("x.npy")):
        np.save(f"samples/{index}.npy", x[None])
    batch, directory = run_json(capsys, *COMMAND), run_json(capsys, *MODELS, "--inputs", "samples")
    assert batch["samples"] == directory["samples"] == 8
    assert directory["outputs"][0]["sqnr_db"] == pytest.approx(batch["outputs"][0]["sqnr_db"])
    for metric in ("effect_db", "own_sqnr_db", "clipped", "codes_used", "cause"):
        assert [q[metric] for q in directory["quantizers"]] == pytest.approx(
            [q[metric] for q in batch["quantizers"]]
        )
    limited = run_json(capsys, *COMMAND, "--sweep-samples", "3")
    assert (limited["swept_samples"], limited["outputs"]) == (3, batch["outputs"])


@pytest.mark.parametrize("option", ["--write", "--html"])
@pytest.mark.parametrize("target", ["float.onnx", "int8.onnx", "x.npy", "link", "weights.bin"])
def test_no_input_is_overwritten(option, target, tmp_path, capsys):
    onnx.save(make_cnn(), "float.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    (tmp_path / "link").symlink_to("int8.onnx")
    before = (tmp_path / target).read_bytes()
    assert main([*COMMAND, "--keep-float", "1", option, target]) == 2
    assert "overwrite" in capsys.readouterr().err
    assert (tmp_path / target).read_bytes() == before


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["compare", "float.onnx", "other.onnx", "--random"], "unrelated"),
        ([*COMMAND, "--write", "fixed.onnx"], "--keep-float"),
        ([*COMMAND, "--min-sqnr", "nan"], "not a number"),
        (MODELS, "missing input"),
    ],
)
def test_invalid_arguments_are_rejected(args, message, capsys):
    onnx.save(make_mlp(), "other.onnx")
    assert main(args) == 2
    assert message in capsys.readouterr().err


def test_names_are_escaped_in_terminal_and_html(models, tmp_path, capsys):
    pattern = "=[red]</svg><img src=x>'\"/../\x1b[2J\n{}"
    for model, path in zip(models, ("float.onnx", "int8.onnx"), strict=True):
        onnx.save(rename_all(model, pattern)[0], path)
    assert main([*COMMAND, "--keep-float", "1", "--html", "page.html"]) == 0
    stdout = capsys.readouterr().out
    page = (tmp_path / "page.html").read_text()
    assert "1. =[red]</svg>" in stdout
    assert "\x1b" not in stdout + page
    assert "<img" not in page and "&lt;img src=x&gt;" in page
    names = ast.literal_eval(stdout.splitlines()[-1].removeprefix("nodes_to_exclude="))
    assert len(names) == 3 and set(names) <= {node.name for node in onnx.load("float.onnx").graph.node}


def test_model_with_quantized_io_is_measured_with_float_io():
    model = make_cnn()
    feeds = make_feeds(model)
    quantized_model = quantize_model(model, "qoperator")
    expected = measure_ort_sqnr(model, quantized_model, feeds)
    graph = quantized_model.graph
    graph.input[0].name = graph.node.pop(0).output[0]
    graph.output[0].name = graph.node.pop().input[0]
    for info in (graph.input[0], graph.output[0]):
        info.type.tensor_type.elem_type = onnx.TensorProto.UINT8
    result = qrun.compare(model, quantized_model, feeds, backend="numpy")
    assert result.sqnr_db == pytest.approx(expected, abs=0.01)
    assert "float inputs and outputs" in result.notes[0]


def test_memory_does_not_grow_with_the_samples():
    model = make_mlp(layers=1)
    quantized_model = quantize_model(model, "dynamic")

    def measure_peak_memory(count):
        samples = (make_feeds(model, 256, seed) for seed in range(count))
        tracemalloc.start()
        try:
            # With several threads, the peak depends on whether their temporaries happen to overlap.
            assert (
                qrun.compare(
                    model, quantized_model, samples, sweep_samples=10**6, backend="numpy", threads=1
                ).swept_samples
                == 256 * count
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(2) * 1.2 > measure_peak_memory(20)


def test_model_size_includes_external_data(tmp_path, capsys):
    onnx.save(
        onnx.load("int8.onnx"),
        "int8.onnx",
        save_as_external_data=True,
        location="weights.bin",
        size_threshold=256,
    )
    expected = sum((tmp_path / name).stat().st_size for name in ("int8.onnx", "weights.bin"))
    assert run_json(capsys, *COMMAND, "--keep-float", "1")["repair"]["bytes_before"] == expected
