"""`locate` reports the node and the cause of faults injected into a simulated device."""

import functools
import json

import numpy as np
import onnx
import pytest
from ml_dtypes import float8_e4m3fn
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

import qrun
from qrun.cli import main
from tests.support.device_simulator import (
    CAUSE_BY_FAULT,
    build_dynamically_quantized_network,
    build_small_network,
    compute_all_tensors,
    run_device,
    write_dump,
)
from tests.support.model_builder import make_model, make_single_node_model
from tests.support.ort_oracle import run_ort

STEM, WIDE, DEPTHWISE = "/net/stem", "/net/wide", "/net/depthwise"
MODEL, FEEDS = build_small_network()
QDQ = build_small_network(qdq=True)[0]
parametrize_model_formats = pytest.mark.parametrize("model", [MODEL, QDQ], ids=["qoperator", "qdq"])


@functools.cache
def simulate_device(fault=None, node=WIDE):
    return run_device(MODEL, FEEDS, {node: fault} if fault else {})


def dequantize_tensors(tensors, suffix):
    """Dequantize `tensors`, and replace the final "q" of each name with `suffix`."""
    initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in MODEL.graph.initializer}
    return {
        name[:-1] + suffix: (quantized - initializers[name[:-1] + "z"].astype(np.float32))
        * initializers[name[:-1] + "s"]
        for name, quantized in tensors.items()
        if name.endswith(":q") and (suffix, name) != ("f", "/net/in:q")
    }


@pytest.fixture
def run_locate(tmp_path, capsys):
    def run_command(model, dump, *options, feeds=FEEDS):
        onnx.save(model, tmp_path / "model.onnx")
        np.savez(tmp_path / "feeds.npz", **feeds)
        args = ["locate", tmp_path / "model.onnx", "--inputs", tmp_path / "feeds.npz", "--dump", dump]
        status = main([*map(str, args), *map(str, options)])
        output = capsys.readouterr()
        return status, json.loads(output.out) if "--json" in options else output.out + output.err

    return run_command


@parametrize_model_formats
@pytest.mark.parametrize("fault", CAUSE_BY_FAULT)
def test_reports_node_and_cause(model, fault):
    result = qrun.locate(model, FEEDS, simulate_device(fault))
    assert result.node == WIDE and CAUSE_BY_FAULT[fault] in result.cause
    assert len(result.departures) == 1 and result.departures[0].span == [WIDE]


@pytest.mark.parametrize("fault", ["bias", "padding", "input zero point", "wrapping", "weights unsigned"])
def test_int8_activations(fault):
    model, feeds = build_small_network(dtype=np.int8)
    result = qrun.locate(model, feeds, run_device(model, feeds, {STEM: fault}))
    assert (result.node, result.cause) == (STEM, CAUSE_BY_FAULT[fault])


@parametrize_model_formats
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("suffix", [".npy", ".bin", ".raw", ".pb"])
@pytest.mark.parametrize("floats", [False, True])
def test_every_dump_format_and_layout(tmp_path, model, suffix, channels_last, floats):
    for fault in (None, "padding", "output channels-last"):
        tensors = dequantize_tensors(simulate_device(fault), "q") if floats else simulate_device(fault)
        result = qrun.locate(model, FEEDS, write_dump(tmp_path / str(fault), tensors, suffix, channels_last))
        assert (result.node, result.cause) == ((WIDE, CAUSE_BY_FAULT[fault]) if fault else (None, None))
        assert (result.compared, result.channels_last) == (len(tensors), channels_last)
        assert len(result.departures) == bool(fault)


@pytest.mark.parametrize("name", ["dq", "f"])
@pytest.mark.parametrize("form", ["float32", "float16", "quantized"])
def test_qdq_dumps_under_the_names_of_floats(tmp_path, name, form):
    for fault in (None, "truncation", "bias"):
        floats = dequantize_tensors(simulate_device(fault), name)
        tensors = {
            key: simulate_device(fault)[key.rpartition(":")[0] + ":q"]
            if form == "quantized"
            else value.astype(form)
            for key, value in floats.items()
        }
        result = qrun.locate(QDQ, FEEDS, write_dump(tmp_path / str(fault), tensors, ".raw"))
        assert [
            (divergence.node, CAUSE_BY_FAULT[fault] in divergence.cause) for divergence in result.departures
        ] == [(WIDE, True)] * bool(fault)


def test_qdq_model_evaluated_in_float_matches_and_its_faults_are_located():
    tensors = compute_all_tensors(QDQ, FEEDS)
    assert qrun.locate(QDQ, FEEDS, tensors).agrees
    unbiased = tensors[f"{WIDE}:f"] - tensors[f"{WIDE}.b:dq"][:, None, None]
    result = qrun.locate(QDQ, FEEDS, compute_all_tensors(QDQ, FEEDS, {f"{WIDE}:f": unbiased}))
    assert [(divergence.node, divergence.cause) for divergence in result.departures] == [
        (WIDE, "bias dropped")
    ]
    reproducer = result.departures[0].reproducer()
    np.testing.assert_allclose(reproducer.expected[f"{WIDE}:f"], tensors[f"{WIDE}:f"], atol=1e-4)


@pytest.mark.parametrize("arithmetic", ["exact", "literal"])
def test_integer_and_float_paths_both_match_when_group_floats_are_dumped(arithmetic):
    model, feeds = make_tied_group()
    tensors = qrun.Session(model, "numpy", arithmetic=arithmetic).run(feeds, ["sum", "y"])
    assert qrun.locate(model, feeds, tensors).agrees
    tensors["y"] = (np.floor(tensors["sum"] / np.float32(0.2)) + 1).astype(np.uint8)
    assert "rounding down" in qrun.locate(model, feeds, tensors).cause


def make_tied_group():
    """Return a QDQ Add whose ties round differently in float and in integer arithmetic, and its feeds."""
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "s"], ["f"]),
        helper.make_node("DequantizeLinear", ["c", "s"], ["g"]),
        helper.make_node("Add", ["f", "g"], ["sum"], "add"),
        helper.make_node("QuantizeLinear", ["sum", "t", "z"], ["y"]),
    ]
    constants = {"s": np.float32(0.1), "t": np.float32(0.2), "z": np.uint8(1), "c": np.uint8([[3], [8]])}
    feeds = {"x": np.arange(256, dtype=np.uint8)}
    return make_model(nodes, feeds, constants, ["y"]), feeds


def test_device_that_evaluates_a_group_in_float():
    model, feeds = make_tied_group()
    result = qrun.locate(model, feeds, {"y": run_ort(model, feeds)[0]})
    assert (result.node, result.cause) == ("add", "rounding in another order")
    model.graph.node[2].CopyFrom(helper.make_node("AveragePool", ["f"], ["sum"], "pool", kernel_shape=[1]))
    feeds = {"x": feeds["x"][None, None]}
    result = qrun.locate(model, feeds, {"y": run_ort(model, feeds)[0]})
    assert (result.node, result.cause) == ("pool", "literal arithmetic (float rounding)")


def test_fault_in_a_group_evaluated_in_float():
    edited = build_small_network(qdq=True)[0]
    scale = next(tensor for tensor in edited.graph.initializer if tensor.name == f"{WIDE}.w:s")
    scale.CopyFrom(numpy_helper.from_array(np.full(8, numpy_helper.to_array(scale).max()), scale.name))
    tensors = compute_all_tensors(edited, FEEDS)
    result = qrun.locate(QDQ, FEEDS, {name: tensors[name] for name in (f"{STEM}:q", f"{WIDE}:q")})
    assert (result.node, result.cause) == (WIDE, "per-tensor scale")
    assert "computed in float" in result.departures[0].detail


def test_literal_arithmetic_finds_faults_in_groups_that_stay_float():
    session = qrun.Session(QDQ, "numpy", arithmetic="literal")
    for fault in ("bias", "first scale", "input zero point", "padding", "wrapping"):
        result = qrun.locate(session, FEEDS, simulate_device(fault), steps=1)
        assert (result.node, result.cause) == (WIDE, CAUSE_BY_FAULT[fault])


@pytest.mark.parametrize("bias", [2**31 - 100, 2**31 - 300_000])
def test_groups_with_bias_near_int32_max(tmp_path, bias):
    qoperator, qdq = (build_small_network(form)[0] for form in (False, True))
    for model in (qoperator, qdq):
        initializers = next(tensor for tensor in model.graph.initializer if tensor.name == f"{WIDE}.b:q")
        initializers.CopyFrom(
            numpy_helper.from_array(
                np.int32([bias, *numpy_helper.to_array(initializers)[1:]]), initializers.name
            )
        )
    result = qrun.locate(qdq, FEEDS, compute_all_tensors(qoperator, FEEDS))
    assert result.cause == ("32-bit accumulator" if bias == 2**31 - 100 else None)
    (divergence,) = qrun.locate(qdq, FEEDS, run_device(qoperator, FEEDS, {WIDE: "padding"})).departures
    assert (divergence.node, divergence.cause) == (WIDE, "padding with 0")
    reproducer = divergence.reproducer()
    assert np.all(reproducer.expected[f"{WIDE}:q"][0, 0] == 255)
    assert (len(reproducer.model.graph.node) == 1) == result.agrees
    reproducer.write(tmp_path)
    assert main(["verify", str(tmp_path), "--exact"]) == 0


def test_quantized_values_stored_in_wider_dtypes(tmp_path):
    for dtype in ("int32", "float32", "int16"):
        tensors = {
            name: value.astype(dtype)
            for name, value in simulate_device("bias").items()
            if name.endswith(":q")
        }
        result = qrun.locate(MODEL, FEEDS, write_dump(tmp_path / dtype, tensors, ".bin"))
        assert [(divergence.node, divergence.cause) for divergence in result.departures] == [
            (WIDE, "bias dropped")
        ]


def test_distinguishes_independent_divergences_from_inherited_errors():
    result = qrun.locate(MODEL, FEEDS, run_device(MODEL, FEEDS, {STEM: "bias", DEPTHWISE: "padding"}))
    causes = [(divergence.node, divergence.cause) for divergence in result.departures]
    assert causes == [(STEM, "bias dropped"), (DEPTHWISE, "padding with 0")]
    assert result.inherited == result.compared - 3


def test_tensor_corrupted_during_dumping_does_not_report_its_consumers():
    result = qrun.locate(
        MODEL, FEEDS, {**simulate_device(), f"{STEM}:q": simulate_device("bias", STEM)[f"{STEM}:q"]}
    )
    assert [divergence.node for divergence in result.departures] == [STEM] and result.notes


@parametrize_model_formats
def test_partial_dump_reports_the_subgraph_and_the_faulty_node(model):
    def make_partial_dump(fault):
        return {name: simulate_device(fault)[name] for name in (f"{STEM}:q", "/net/sum:q", "/net/pool:q")}

    (known,) = qrun.locate(model, FEEDS, make_partial_dump("bias")).departures
    assert (known.node, known.cause, known.pinned) == (WIDE, "bias dropped", True)
    (unknown,) = qrun.locate(model, FEEDS, make_partial_dump("stuck row")).departures
    assert (unknown.cause, unknown.pinned) == (None, False)
    assert known.span == unknown.span == [WIDE, DEPTHWISE, "/net/sum"]
    assert_array_equal(
        known.reproducer().expected["/net/sum:q"], simulate_device()["/net/sum:q"], strict=True
    )


def test_undumped_faulty_node_with_two_consumers_is_one_divergence():
    tensors = {
        name: value for name, value in simulate_device("stuck row", STEM).items() if name != f"{STEM}:q"
    }
    assert len(qrun.locate(MODEL, FEEDS, tensors).departures) == 1


def test_fault_in_every_node_of_an_undumped_subgraph():
    tensors = run_device(MODEL, FEEDS, dict.fromkeys((STEM, WIDE, DEPTHWISE), "padding"))
    assert qrun.locate(MODEL, FEEDS, {"/net/sum:q": tensors["/net/sum:q"]}).cause == "padding with 0"


def test_an_unknown_cause_shows_channel_and_position(run_locate, tmp_path):
    directory = write_dump(tmp_path / "dump", simulate_device("stuck row"))
    status, result = run_locate(MODEL, directory, "--json")
    errors = result["departures"][0]["errors"]
    assert (status, result["node"], result["cause"]) == (1, WIDE, None)
    assert errors["by_channel"] == [0, 0, 0, 20, 0, 0, 0, 0]
    assert errors["region"] == [[0, 0], [3, 3], [2, 2], [0, 19]]
    text = run_locate(MODEL, directory)[1]
    assert "unknown" in text and "1 of 8 on axis 1" in text and "#" * 20 in text


def test_near_match_is_not_reported_as_the_cause():
    quantized = simulate_device("bias")[f"{WIDE}:q"].copy()
    quantized[0, 1, 2, 3] ^= 1
    result = qrun.locate(MODEL, FEEDS, {f"{STEM}:q": simulate_device()[f"{STEM}:q"], f"{WIDE}:q": quantized})
    assert result.cause is None and "'bias dropped' comes within" in result.departures[0].detail


def test_reproducer_omits_correct_upstream_nodes():
    result = qrun.locate(MODEL, FEEDS, {f"{WIDE}:q": simulate_device("bias")[f"{WIDE}:q"]})
    assert [node.name for node in result.departures[0].reproducer().model.graph.node] == [WIDE]


def test_dequantizer_of_a_model_input_is_diagnosed():
    model, feeds = make_single_node_model(
        "DequantizeLinear", [np.uint8([3, 9, 200]), np.float32(0.5), np.uint8(3)]
    )
    assert qrun.locate(model, feeds, {"y0": np.float32([0, 3, 98.5])}).agrees
    result = qrun.locate(model, feeds, {"y0": np.float32([1.5, 4.5, 100])})
    assert (result.node, result.cause) == ("node", "zero point ignored")


def test_float8_values_must_be_equal():
    model, feeds = make_single_node_model(
        "QuantizeLinear", [np.float32([2**-9, 448]), np.float32(1), float8_e4m3fn(0)]
    )
    assert not qrun.locate(model, feeds, {"y0": np.array([2**-8, 448], float8_e4m3fn)}).agrees


def test_one_lsb_tolerance_accepts_rounding_differences():
    result = qrun.locate(MODEL, FEEDS, simulate_device("floor"), steps=1)
    assert not result.departures and result.error_growth[0].node == WIDE
    dump = {name: simulate_device("floor")[name] for name in (f"{STEM}:q", f"{WIDE}:q")}
    assert qrun.locate(MODEL, FEEDS, dump, steps=1).agrees


def test_different_input_is_not_attributed_to_a_node():
    other = {"image": FEEDS["image"][..., ::-1].copy()}
    result = qrun.locate(MODEL, FEEDS, {**run_device(MODEL, other), **other})
    assert [(divergence.node, divergence.tensor) for divergence in result.departures] == [(None, "image")]


def test_dynamic_models():
    model, feeds = build_dynamically_quantized_network()
    clean = compute_all_tensors(model, feeds)
    assert qrun.locate(model, feeds, clean).agrees
    initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    quantized = clean["fc2.quantized"].astype(np.int32)
    w = initializers["fc2.w"].astype(np.int32)
    pairs = (quantized[..., None] * w).reshape(1, 9, 12, 2, 24).sum(3).clip(-32768, 32767)
    saturated = (pairs.sum(2) - int(clean["fc2.zero"]) * w.sum(0)).astype(np.int32)
    floored = (
        (np.floor(clean["fc1.y"] / clean["fc2.scale"]) + clean["fc2.zero"]).clip(0, 255).astype(np.uint8)
    )
    for stage, faulty_value, cause in (
        ("sums", quantized @ w, "zero point ignored"),
        ("sums", clean["fc2.sums"].astype(np.int16).astype(np.int32), "16-bit accumulator"),
        ("sums", saturated, "ort-avx2 pair saturation"),
        ("scales", np.full(24, clean["fc2.scales"][0]), "per-tensor scale"),
        ("y", clean["fc2.scaled"], "bias dropped"),
    ):
        tensors = compute_all_tensors(model, feeds, {f"fc2.{stage}": faulty_value})
        for dump in (tensors, {name: tensors[name] for name in ("fc1.y", "fc2.y")}):
            result = qrun.locate(model, feeds, dump)
            assert [(divergence.node, divergence.cause) for divergence in result.departures] == [
                (f"fc2/{stage}", cause)
            ]
    result = qrun.locate(model, feeds, {"fc1.y": clean["fc1.y"], "fc2.quantized": floored})
    assert result.node == "fc2/quantize" and "rounding down (floor)" in result.cause


@parametrize_model_formats
def test_the_reproducer_is_one_node_that_verifies(run_locate, tmp_path, model):
    directory = tmp_path / "repro"
    assert (
        run_locate(model, write_dump(tmp_path / "dump", simulate_device("bias")), "--repro", directory)[0]
        == 1
    )
    assert [node.name for node in onnx.load(directory / "model.onnx").graph.node] == [WIDE]
    onnx.checker.check_model(directory / "model.onnx")
    for path, values in (
        ("test_data_set_0/input_0.pb", simulate_device()[f"{STEM}:q"]),
        ("test_data_set_0/output_0.pb", simulate_device()[f"{WIDE}:q"]),
        ("device_output_0.pb", simulate_device("bias")[f"{WIDE}:q"]),
    ):
        assert_array_equal(numpy_helper.to_array(onnx.load_tensor(directory / path)), values, strict=True)
    assert main(["verify", str(directory), "--exact"]) == 0


def test_exit_status_and_count(run_locate, tmp_path):
    status, text = run_locate(
        MODEL, write_dump(tmp_path / "clean", simulate_device()), "--repro", tmp_path / "repro"
    )
    assert status == 0 and "Compared 9 tensors" in text and not (tmp_path / "repro").exists()
    for name, tensors in (("empty", {}), ("inputs", FEEDS), ("unrelated", {"other": np.zeros(3)})):
        status, text = run_locate(MODEL, write_dump(tmp_path / name, tensors))
        assert status == 2 and "0 tensors were compared" in text


def test_file_size_mismatch_is_rejected(run_locate, tmp_path):
    directory = write_dump(
        tmp_path / "dump", {f"{STEM}:q": simulate_device()[f"{STEM}:q"].ravel()[1:]}, ".bin"
    )
    status, text = run_locate(MODEL, directory)
    assert status == 2 and "_net_stem_q.bin has 2,559 bytes" in text and "2,560" in text


def test_unescaped_tensor_names(run_locate, tmp_path):
    np.savez(tmp_path / "dump.npz", **simulate_device("bias"))
    (tmp_path / "dump/net").mkdir(parents=True)
    for name, value in simulate_device("bias").items():
        value.tofile(f"{tmp_path}/dump{name}.bin")
    for dump in ("dump.npz", "dump"):
        result = run_locate(MODEL, tmp_path / dump, "--json")[1]
        assert (result["node"], result["compared"]) == (WIDE, 9)


@pytest.mark.parametrize(
    "text",
    [
        '{"a.npy": "/net/stem:q", "b": "/net/wide:q"}',
        '{"/net/stem:q": "a.npy", "/net/wide:q": "b.npy"}',
        '\ufefffile;tensor\r\na.npy;"/net/stem:q"\r\n;\r\nb.npy; /net/wide:q\r\n',
        "# layers\na   /net/stem:q\nb /net/wide:q\nc /net/sum:q\n",
        "a\t/net/stem:q\nb\t/net/wide:q",
    ],
)
def test_name_map_pairs_files_with_tensors(run_locate, tmp_path, text):
    directory = write_dump(
        tmp_path / "dump", {"a": simulate_device()[f"{STEM}:q"], "b": simulate_device("bias")[f"{WIDE}:q"]}
    )
    (tmp_path / "map").write_text(text, "utf-8")
    result = run_locate(MODEL, directory, "--map", tmp_path / "map", "--json")[1]
    assert (result["node"], result["cause"], result["compared"]) == (WIDE, "bias dropped", 2)


def test_an_ambiguous_name_is_an_error():
    model = onnx.ModelProto.FromString(MODEL.SerializeToString().replace(b"/net/wide:q", b"/net.stem:q"))
    dump = {"_net_stem_q": simulate_device()[f"{STEM}:q"]}
    with pytest.raises(qrun.QrunError, match="ambiguous"):
        qrun.locate(model, FEEDS, dump)
    assert qrun.locate(model, FEEDS, dump, names={"_net_stem_q": f"{STEM}:q"}).agrees


def test_control_characters_and_markup_in_names_are_escaped(run_locate, tmp_path):
    prefix = '=[bold]"../\x1b[2J\n'
    model, _ = build_small_network(prefix=prefix)
    directory = write_dump(tmp_path / "dump", run_device(model, FEEDS, {f"{prefix}wide": "bias"}))
    status, text = run_locate(model, directory, "--repro", tmp_path / "repro")
    assert status == 1 and '=[bold]"../\\x1b[2J\\nwide' in text and "\x1b" not in text
    assert run_locate(model, directory, "--json")[1]["node"] == f"{prefix}wide"
    assert main(["verify", str(tmp_path / "repro"), "--exact"]) == 0


@pytest.mark.parametrize("format", ["npy", "bin", "hex", "c"])
def test_dynamic_layer_in_a_vectors_directory_is_a_single_node_subgraph(tmp_path, format):
    model, feeds = build_dynamically_quantized_network()
    layers = qrun.vectors(model, feeds)
    qrun.write_vectors(tmp_path / "clean", layers, format=format)
    assert qrun.locate(model, feeds, tmp_path / "clean").node is None
    layers[1].tensors["output"] = layers[1].tensors["output"] + 1000
    qrun.write_vectors(tmp_path / "faulty", layers, format=format)
    assert qrun.locate(model, feeds, tmp_path / "faulty").departures[0].span == [layers[1].node]


@pytest.mark.parametrize("fault", [None, *list(CAUSE_BY_FAULT)[:3]])
def test_native_backend_gives_the_same_result(monkeypatch, fault):
    monkeypatch.setattr("qrun.analysis.adaptive_runner.NUMPY_TIMEOUT_SECONDS", -1)
    monkeypatch.setattr("qrun.analysis.adaptive_runner.MAX_NUMPY_ELEMENTS", 0)
    result = qrun.locate(MODEL, FEEDS, simulate_device(fault))
    assert result.node == (WIDE if fault else None) and CAUSE_BY_FAULT.get(fault, "") in (result.cause or "")
