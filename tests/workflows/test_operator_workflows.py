"""Commands on models with vendor quantizers, map outputs and unsupported operators."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import qrun
import qrun.backend
from qrun.errors import InputError, ModelError
from tests.support.cli_runner import get_cli_error, make_value_info, run_cli
from tests.support.model_builder import make_model
from tests.support.ort_oracle import run_ort

WORKFLOWS = Path(__file__).parent
ZIP_MAP_MODEL = WORKFLOWS / "run_zip_map" / "model.onnx"
ZIP_MAP_DATA = WORKFLOWS / "run_zip_map" / "test_data_set_0"
RUN_ZIP_MAP = (ZIP_MAP_MODEL, "--inputs", ZIP_MAP_DATA / "input_0.pb")
FEEDS = {"x": np.float32([-1, 2])}


@pytest.mark.parametrize("case", ["run_fake_quantize", "run_multi_threshold", "run_extended_quantizers"])
def test_vendor_quantizer_cases_pass(case, backend):
    assert run_cli("verify", WORKFLOWS / case, "--backend", backend).status == 0


def test_the_label_of_a_zip_map_model_matches(backend):
    expectation = f"label={ZIP_MAP_DATA / 'output_0.pb'}"
    assert (
        run_cli(*RUN_ZIP_MAP, "--outputs", "label", "--expect", expectation, "--backend", backend).status == 0
    )


def test_maps_are_written_as_json(tmp_path):
    feeds = {"x": numpy_helper.to_array(onnx.load_tensor(ZIP_MAP_DATA / "input_0.pb"))}
    expected_maps = run_ort(onnx.load(ZIP_MAP_MODEL), feeds)[1]
    result = run_cli(*RUN_ZIP_MAP, "--json", "--save", tmp_path / "y.json")
    summaries = result.json["samples"][0]["outputs"][1:]
    assert [dict(zip(each["keys"], each["values"], strict=True)) for each in summaries] == expected_maps
    assert json.loads((tmp_path / "y.json").read_text())["maps"] == json.loads(json.dumps(expected_maps))


def test_saved_maps_verify_and_a_changed_score_fails(tmp_path):
    assert run_cli(*RUN_ZIP_MAP, "--save", f"{tmp_path}/case/").status == 0
    assert run_cli("verify", tmp_path / "case").status == 0
    path = tmp_path / "maps.pb"
    assert run_cli(*RUN_ZIP_MAP, "--outputs", "maps", "--save", path).status == 0
    assert run_cli(*RUN_ZIP_MAP, "--outputs", "maps", "--expect", path).status == 0
    maps = onnx.SequenceProto.FromString(path.read_bytes())
    maps.map_values[2].values.tensor_values[5].CopyFrom(numpy_helper.from_array(np.array(99, np.float32)))
    path.write_bytes(maps.SerializeToString())
    result = run_cli(*RUN_ZIP_MAP, "--outputs", "maps", "--expect", path)
    assert result.status == 1
    assert "FAIL maps[2][5]" in result.stdout


def test_a_tensor_format_rejects_maps(tmp_path):
    assert "Save as .json" in get_cli_error(*RUN_ZIP_MAP, "--save", tmp_path / "y.npz")
    assert not list(tmp_path.iterdir())


def test_string_keys_and_non_finite_scores_are_printed_and_saved(tmp_path):
    node = helper.make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_strings=["[b]a", "dog"])
    onnx.save(make_model([node], FEEDS, {}, ["y"], domains=["ai.onnx.ml"]), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.float32([np.nan, 0.5]))
    command = (tmp_path / "m.onnx", "--inputs", tmp_path / "x.npy")
    stdout = run_cli(*command, "--save", tmp_path / "y.json").stdout
    assert "'[b]a': nan" in stdout
    assert "'dog': 0.5" in stdout
    assert json.loads((tmp_path / "y.json").read_text()) == {"y": [{"[b]a": "NaN", "dog": 0.5}]}
    assert "0.5  dog" in run_cli(*command, "--top", 1).stdout


def test_cast_map_reads_a_map_from_a_file(tmp_path):
    model = make_model(
        [helper.make_node("CastMap", ["x"], ["y"], domain="ai.onnx.ml")],
        {},
        {},
        ["y"],
        domains=["ai.onnx.ml"],
    )
    map_type = helper.make_map_type_proto(
        TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    model.graph.input.append(helper.make_value_info("x", map_type))
    onnx.save(model, tmp_path / "m.onnx")
    map_proto = numpy_helper.from_dict({7: np.float32(1.5), 2: np.float32(-3)})
    (tmp_path / "x.pb").write_bytes(map_proto.SerializeToString())
    sample = run_cli(tmp_path / "m.onnx", "--inputs", tmp_path / "x.pb", "--json").json["samples"][0]
    assert sample["inputs"][0]["kind"] == "map"
    assert sample["outputs"][0]["values"] == [[-3, 1.5]]
    assert "'x'" in get_cli_error(tmp_path / "m.onnx", "--random")


def make_partly_supported_model(*output_names):
    nodes = [
        helper.make_node("Relu", ["x"], ["features"]),
        helper.make_node("Gate", ["features"], ["gated"], domain="com.example"),
        helper.make_node("Decode", ["gated"], ["decoded"], domain="com.example"),
        helper.make_node("Neg", ["decoded"], ["text"]),
    ]
    return make_model(nodes, FEEDS, {}, output_names, domains=["com.example"])


def test_an_unsupported_operator_fails_only_the_outputs_that_need_it(backend):
    model = make_partly_supported_model("features", "text")
    session = qrun.Session(model, backend=backend)
    assert session.run(FEEDS, ["features"])["features"].tolist() == [0, 2]
    timings = []
    with pytest.raises(ModelError, match="Gate.*Decode") as caught:
        session.run(FEEDS, timings=timings)
    assert not timings
    assert "'features'" in caught.value.remedy
    assert not qrun.backend.is_compatible(model)
    assert qrun.backend.is_compatible(make_partly_supported_model("features"))


def test_a_session_without_a_computable_output_needs_the_outputs_argument():
    model = make_partly_supported_model("text")
    for outputs in (None, ["features", "decoded"]):
        with pytest.raises(ModelError, match="Gate.*Decode"):
            qrun.Session(model, outputs=outputs)
    with pytest.raises(InputError, match="no tensor 'missing'"):
        qrun.Session(model, outputs=["missing"])
    session = pickle.loads(pickle.dumps(qrun.Session(model, outputs=["features"])))
    assert {name: value.tolist() for name, value in session.run(FEEDS).items()} == {"features": [0, 2]}


@pytest.mark.parametrize(("body_output", "expected"), [("negated", True), ("gated", False)])
def test_an_unsupported_operator_in_a_subgraph_matters_if_its_outputs_need_it(body_output, expected):
    nodes = [
        helper.make_node("Neg", ["x"], ["negated"]),
        helper.make_node("Gate", ["x"], ["gated"], domain="com.example"),
    ]
    body = helper.make_graph(nodes, "body", [], [helper.make_empty_tensor_value_info(body_output)])
    node = helper.make_node("If", ["condition"], ["y"], then_branch=body, else_branch=body)
    model = make_model([node], FEEDS, {"condition": True}, ["y"], domains=["com.example"])
    assert qrun.backend.is_compatible(model) is expected
    if expected:
        assert qrun.Session(model).run(FEEDS)["y"].tolist() == [1, -2]


@pytest.mark.parametrize(
    ("output_names", "runnable_outputs", "verdict"),
    [
        (["features"], ["features"], "the model runs"),
        (["features", "text"], ["features"], "--outputs: 'features'"),
        (["text"], [], "Cannot run"),
    ],
)
def test_commands_run_the_outputs_that_need_no_unsupported_operator(
    tmp_path, output_names, runnable_outputs, verdict
):
    model = make_partly_supported_model(*output_names)
    model.graph.input[0].CopyFrom(make_value_info("x", np.float32, [2]))
    path = tmp_path / "model.onnx"
    onnx.save(model, path)
    inspection = run_cli("inspect", path, "--json").json
    assert inspection["runnable_outputs"] == runnable_outputs
    assert inspection["runnable"] is (runnable_outputs == output_names)
    assert verdict in run_cli("inspect", path).stdout
    assert run_cli(path, "--random", "--outputs", "features").status == 0
    if inspection["runnable"]:
        assert run_cli(path, "--random").status == 0
        assert run_cli("profile", path, "--repeats", 1).status == 0
    else:  # The error comes before the inputs are read.
        assert "Decode" in get_cli_error(path, "--inputs", tmp_path / "absent.npy")


def test_inspect_reports_extended_quantizers_as_qdq(tmp_path):
    node = helper.make_node("ExtendedDequantizeLinear", ["x", "scale"], ["y"], domain="com.amd.quark")
    model = make_model([node], {"x": np.int16([1])}, {"scale": np.float32(2)}, ["y"], domains=[node.domain])
    onnx.save(model, tmp_path / "model.onnx")
    assert run_cli("inspect", tmp_path / "model.onnx", "--json").json["quantization"]["formats"] == ["QDQ"]
