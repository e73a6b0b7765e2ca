import itertools
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import qrun
from qrun.analysis.profiling.profile import profile_session
from qrun.cli import main
from qrun.runtime.step import StepTiming
from tests.support.model_builder import make_model

ROOT = Path(__file__).parents[2]
CNN = ROOT / "samples/cnn/model.onnx"
CNN_MACS = {
    "stem": 16 * 16 * 16 * 27,
    "depthwise": 16 * 16 * 16 * 9,
    "pointwise": 32 * 16 * 16 * 16,
    "head": 32 * 4 * 4 * 32 * 9,
    "classifier": 10 * 512,
}
FAST_PROFILE_OPTIONS = ("--repeats", "2", "--warmup", "0")
X = np.float32([1, 2])


@pytest.fixture
def run_text(capsys):
    def run_command(*arguments, status=0):
        assert main([str(word) for word in arguments]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run_command


@pytest.fixture
def run_json(run_text):
    return lambda *arguments: json.loads(run_text(*arguments, "--json"))


@pytest.fixture
def save_graph(tmp_path):
    def save_nodes(*nodes, name="x", constants=None, **options):
        model = make_model(nodes, {name: X}, constants or {}, nodes[-1].output, **options)
        model.graph.input[0].type.tensor_type.shape.dim.add(dim_value=2)
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save_nodes


@pytest.mark.parametrize("arithmetic", ["exact", "literal", "tflite"])
def test_a_profile_lists_every_node_and_its_totals_are_consistent(run_json, backend, arithmetic):
    result = run_json("profile", CNN, "--backend", backend, "--arithmetic", arithmetic, *FAST_PROFILE_OPTIONS)
    nodes = {node["name"]: node for node in result["nodes"]}
    assert list(nodes) == [node.name for node in onnx.load(CNN).graph.node]
    assert {name: node["macs"] for name, node in nodes.items() if node["macs"]} == CNN_MACS
    assert result["macs"] == sum(CNN_MACS.values())
    for rows in (result["nodes"], result["operators"]):
        assert sum(row["share"] for row in rows) == pytest.approx(1)
        assert sum(row["time_ms"] for row in rows) == pytest.approx(result["node_time_ms"])
    assert all(nodes[name]["status"] == "timed" for name in CNN_MACS)
    if arithmetic == "exact":
        assert (nodes["stem"]["runs_as"], nodes["stem"]["backend"]) == ("QLinearConv", backend)
        assert (nodes["stem_relu"]["status"], nodes["stem_relu"]["fused_into"]) == ("fused", "stem")
        assert nodes["stem"]["output_bytes"] == 16 * 16 * 16
        assert result["peak_activation_bytes"] == 3 * 32 * 32 * (4 + 1)


def test_shared_and_split_steps_are_counted_once(save_graph, monkeypatch):
    nodes = [make_node("Neg", [a], [b], b) for a, b in ("xu", "xa", "ab", "bc", "cd")]
    session = qrun.Session(save_graph(*nodes), backend="numpy")
    _, a, b, c, _ = session.prepared.nodes
    real_run = session.run
    scales = iter((1, 100, 2))

    def run_with_fake_timings(feeds, timings=None, observer=None):
        if timings is not None:
            ms = next(scales) * 10**6
            steps = (((a,), "native", 1), ((a, b), "native", 2), ((c, b), "numpy", 1))
            timings += [
                StepTiming(step_nodes, backend, 0, duration * ms) for step_nodes, backend, duration in steps
            ]
        return real_run(feeds, observer=observer)

    monkeypatch.setattr(session, "run", run_with_fake_timings)
    rows = profile_session(session, {"x": X}, repeats=3, warmup=0).nodes
    assert [(row.status, row.time_ms, row.steps, row.fused) for row in rows] == [
        ("unused", 0, 0, []),
        ("timed", 6, 2, ["b"]),
        ("fused", 0, 0, []),
        ("timed", 2, 1, ["b"]),
        ("folded", 0, 0, []),
    ]


def test_an_operator_counts_shared_weights_once(run_json, save_graph):
    path = save_graph(
        make_node("Add", ["x", "w"], ["a"]), make_node("Add", ["a", "w"], ["b"]), constants={"w": X}
    )
    result = run_json("profile", path, *FAST_PROFILE_OPTIONS)
    assert [row["weight_bytes"] for row in result["nodes"] + result["operators"]] == [8, 8, 8]


def test_the_trace_has_the_steps_in_order(run_text, tmp_path, backend):
    run_text("profile", CNN, "--trace", tmp_path / "trace.json", "--backend", backend, *FAST_PROFILE_OPTIONS)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert list(dict.fromkeys(event["name"] for event in events if event["name"] in CNN_MACS)) == list(
        CNN_MACS
    )
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(events))


def test_a_report_never_replaces_the_model(run_text, save_graph):
    path = save_graph(make_node("Neg", ["x"], ["y"]))
    before = path.read_bytes()
    assert "overwrite" in run_text("profile", path, "--html", path, status=2)
    assert path.read_bytes() == before


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_markup_and_control_characters_in_names_are_escaped(run_text, run_json, save_graph, tmp_path):
    name = '=[/red]"><img src=x>{{7*7}}../\x1b[2J\n'
    escaped_name = name.replace("\x1b", "\\x1b").replace("\n", "\\n")
    path = save_graph(make_node("Neg", [name], ["y"], name), name=name)
    for output in (
        run_text("profile", path, "--html", tmp_path / "p.html", *FAST_PROFILE_OPTIONS),
        run_text("inspect", path),
    ):
        assert escaped_name in output and "\x1b" not in output
    page = Page((tmp_path / "p.html").read_text())
    assert escaped_name in page.text and "img" not in page.tags
    assert run_json("profile", path, *FAST_PROFILE_OPTIONS)["nodes"][0]["name"] == name


def test_inspect_describes_a_qdq_model(run_json):
    inspection = run_json("inspect", CNN)
    assert inspection["runnable"] and inspection["opsets"] == {"ai.onnx": 21}
    assert [(info["name"], info["dtype"], info["shape"]) for info in inspection["inputs"]] == [
        ("x", "float32", ["batch", 3, 32, 32])
    ]
    assert (inspection["operators"]["Conv"], inspection["quantization"]["formats"]) == (4, ["QDQ"])
    assert inspection["weight_bytes_by_type"]["int8"] == 432 + 144 + 512 + 9216 + 5120 + 106
    assert {hazard["node"] for hazard in inspection["hazards"]} >= {"stem", "head"}


@pytest.mark.parametrize(
    ("model", "formats", "layer"),
    [
        ("samples/cnn/model.onnx", ["QDQ"], ["Conv", "uint8", "int8", "per channel", "integer", 4]),
        ("samples/cnn_float.onnx", [], ["Conv", "float32", "float32", "", "float", 4]),
        (
            "samples/qlinearmatmul/model.onnx",
            ["QOperator"],
            ["QLinearMatMul", "uint8", "int8", "per tensor", "integer", 1],
        ),
        (
            "tests/cases/dynamic_matmul_u8s8_pair_sum/model.onnx",
            ["dynamic"],
            ["MatMulInteger", "dynamic uint8", "int8"],
        ),
        (
            "tests/cases/matmulnbits_short_block_zero_points/model.onnx",
            ["weight-only"],
            ["MatMulNBits", "float32", "4-bit"],
        ),
    ],
)
def test_inspect_names_the_scheme(run_json, model, formats, layer):
    scheme = run_json("inspect", ROOT / model)["quantization"]
    assert scheme["formats"] == formats
    assert list(scheme["layers"][0].values())[: len(layer)] == layer


def test_inspect_reports_the_parameters_of_quantized_inputs_and_outputs(run_json):
    inspection = run_json("inspect", ROOT / "samples/qlinearconv/model.onnx")
    parameters = [
        (info["scale"], info["zero_point"]) for info in inspection["inputs"] + inspection["outputs"]
    ]
    assert parameters == [(0.02, 121), (0.04, 127)]


def test_inspect_lists_all_unsupported_nodes(run_text, run_json, save_graph):
    path = save_graph(
        make_node("Gate", ["x"], ["a"], domain="com.example"),
        make_node("Gate", ["a"], ["b"], domain="com.example"),
        make_node("Relu", ["b"], ["c"], slope=1),
    )
    inspection = run_json("inspect", path)
    assert not inspection["runnable"]
    assert [(finding["op_type"], finding["nodes"]) for finding in inspection["unsupported"]] == [
        ("Gate", ["a", "b"]),
        ("Relu", ["c"]),
    ]
    assert "slope" in run_text("inspect", path).partition("Cannot run")[2]


def test_nodes_outside_the_determinism_guarantee_are_marked(run_text, run_json, save_graph):
    scaler = make_node("Scaler", ["a"], ["b"], domain="ai.onnx.ml", offset=[1.0], scale=[2.0])
    path = save_graph(make_node("Neg", ["x"], ["a"]), scaler, domains=["ai.onnx.ml"])
    assert [finding["nodes"] for finding in run_json("inspect", path)["outside_promise"]] == [["b"]]
    assert [
        node["outside_promise"] for node in run_json("profile", path, *FAST_PROFILE_OPTIONS)["nodes"]
    ] == [False, True]
    for output in (run_text("inspect", path), run_text("profile", path, *FAST_PROFILE_OPTIONS)):
        assert "Outside the determinism guarantee" in output
