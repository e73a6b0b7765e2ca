import gzip
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

import qrun
from qrun.errors import ModelError
from qrun.onnx_io.exporter import export_model
from qrun.onnx_io.load import load_graph, load_proto
from tests.support.model_builder import make_model, run_qrun
from tests.support.ort_oracle import run_ort

X = np.float32([1, -2, 3])


def build_model(*nodes, constants=None, outputs=("y",), opset=21):
    return make_model(nodes, {"x": X}, constants or {}, outputs, opset, domains=())


def build_initializer_model(tensor):
    model = build_model(outputs=[tensor.name])
    model.graph.initializer.append(tensor)
    return model


def make_branch(*nodes, output):
    return helper.make_graph(nodes, "branch", [], [helper.make_empty_tensor_value_info(output)])


def save_model(model, directory):
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"


@pytest.mark.parametrize("data_type", sorted(helper.get_all_tensor_dtypes() - {TensorProto.STRING}))
def test_every_type_loads_from_a_file_as_a_read_only_aligned_array(data_type, tmp_path):
    for count in (0, 7, 20_001):
        values = np.random.default_rng(data_type).integers(0, 2, count).astype(np.float32)
        values = (values + (data_type == TensorProto.FLOAT8E8M0)).astype(
            helper.tensor_dtype_to_np_dtype(data_type)
        )
        model = build_initializer_model(numpy_helper.from_array(values, "raw"))
        model.graph.initializer.append(helper.make_tensor("typed", data_type, [count], values))
        for loaded in load_graph(save_model(model, tmp_path)).constants.values():
            assert (loaded.dtype, loaded.shape, loaded.tobytes()) == (
                values.dtype,
                (count,),
                values.tobytes(),
            )
            assert loaded.flags.aligned and not loaded.flags.writeable


def test_weights_are_held_once_while_loading(tmp_path):
    weights = {f"w{index}": np.full(1 << 20, index, np.float32) for index in range(2)}
    path = save_model(build_model(constants=weights, outputs=["w0"]), tmp_path)
    tracemalloc.start()
    load_graph(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 8 << 20 <= peak < 9 << 20


def test_a_session_outlives_changes_to_its_source(tmp_path):
    model = build_model(make_node("Add", ["x", "w"], ["y"]), constants={"w": np.ones((2000, 3), np.float32)})
    sessions = [qrun.Session(model), qrun.Session(save_model(model, tmp_path))]
    model.graph.initializer[0].raw_data = bytes(24_000)
    model.graph.node[0].op_type = "Mul"
    save_model(model, tmp_path)
    for session in sessions:
        assert_array_equal(session.run({"x": X})["y"], np.tile(X + 1, (2000, 1)))


def test_bools_are_zero_or_one_whatever_the_file_holds():
    tensor = TensorProto(name="b", data_type=TensorProto.BOOL, dims=[3], raw_data=b"\0\2\xff")
    assert load_graph(build_initializer_model(tensor)).constants["b"].tobytes() == b"\0\1\1"


def make_sparse_tensor(indices, dims=(2, 3)):
    tensors = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.int64(indices))
    return helper.make_sparse_tensor(*tensors, dims)


def build_sparse_model(tensor):
    model = build_model(make_node("Add", ["x", "w"], ["y"]))
    model.graph.sparse_initializer.append(tensor)
    return model


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_become_dense(indices):
    assert_array_equal(
        run_qrun(build_sparse_model(make_sparse_tensor(indices)), {"x": X})[0], [[1, 3, 3], [1, -2, 10]]
    )


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [
        ({"value_float": 1.5}, np.float32(1.5)),
        ({"value_floats": [1.5, 2.0]}, np.float32([1.5, 2])),
        ({"value_int": 3}, np.int64(3)),
        ({"value_ints": [3, 4]}, np.int64([3, 4])),
        ({"value_string": "é"}, np.array("é", object)),
        ({"value_strings": ["a", "b"]}, np.array(["a", "b"], object)),
        ({"value": helper.make_tensor("", TensorProto.STRING, [1], [b"c"])}, np.array(["c"], object)),
        ({"sparse_value": make_sparse_tensor([0, 2], [3])}, np.float32([5, 0, 7])),
    ],
)
def test_every_form_of_constant_node_becomes_a_constant(attribute, expected):
    graph = load_graph(build_model(make_node("Constant", [], ["y"], **attribute)))
    assert not graph.nodes
    assert_array_equal(graph.constants["y"], expected, strict=True)


def make_if_node(then_branch, else_branch=None, output="y"):
    return make_node(
        "If", ["flag"], [output], then_branch=then_branch, else_branch=else_branch or make_branch(output="x")
    )


FLAG = {"flag": True}


def test_branches_capture_outer_tensors_and_have_separate_scopes():
    branches = [make_branch(make_node(op, ["late", "x"], ["t"]), output="t") for op in ("Add", "Mul")]
    graph = load_graph(
        build_model(make_if_node(*branches), make_node("Abs", ["x"], ["late"]), constants=FLAG)
    )
    assert [node.op_type for node in graph.nodes] == ["Abs", "If"]
    assert set(graph.nodes[1].reads) == {"flag", "late", "x"}


def test_names_that_are_not_utf8_still_connect():
    data = build_model(
        make_node("Neg", ["x"], ["@@"]), make_node("Abs", ["@@"], ["y"], "@@")
    ).SerializeToString()
    model = onnx.load_from_string(data.replace(b"@@", b"\xe9\xff"))
    assert_array_equal(run_qrun(model, {"x": X})[0], abs(X))


def test_an_old_opset_loads_where_its_operators_have_not_changed():
    assert_array_equal(
        run_qrun(build_model(make_node("Relu", ["x"], ["y"]), opset=6), {"x": X})[0], [1, 0, 3]
    )


def mutate_model(model, change):
    change(model)
    return model


def build_nested_model(depth):
    body = make_branch(output="x")
    for level in range(depth):
        node = make_if_node(body, output=f"t{level}")
        body = make_branch(node, output=f"t{level}")
    return build_model(node, constants=FLAG, outputs=node.output)


NEG = make_node("Neg", ["x"], ["y"], "first")
INVALID_MODELS = {
    "'second'.* writes 'y', which is already defined": build_model(
        NEG, make_node("Abs", ["x"], ["y"], "second")
    ),
    "writes 'w', which is already": build_model(
        make_node("Neg", ["x"], ["w"]), constants={"w": X}, outputs=["w"]
    ),
    "writes 'x', which is already": build_model(make_node("Constant", [], ["x"], value_int=1), outputs=["x"]),
    "output 'z', which nothing produces": build_model(NEG, outputs=["y", "z"]),
    "'inner'.* reads 'ghost'": build_model(
        make_if_node(make_branch(make_node("Neg", ["ghost"], ["t"], "inner"), output="t")), constants=FLAG
    ),
    "cycle: node 'looped'": build_model(
        make_node("Neg", ["a"], ["y"]), make_node("Neg", ["a"], ["a"], "looped")
    ),
    "no outputs": build_model(NEG, outputs=[]),
    "input 'x' twice": mutate_model(
        build_model(NEG), lambda model: model.graph.input.append(model.graph.input[0])
    ),
    "both called 'w'": mutate_model(
        build_model(NEG, constants={"w": X}),
        lambda m: m.graph.initializer.append(numpy_helper.from_array(-X, "w")),
    ),
    "imports no opset": mutate_model(build_model(NEG), lambda model: model.ClearField("opset_import")),
    "opset 6 is too old": build_model(make_node("Add", ["x", "x"], ["y"], broadcast=1), opset=6),
    "opset 1000 is unsupported": build_model(NEG, opset=1000),
    "X is float32, but the operator takes bool": build_model(make_node("Not", ["x"], ["y"])),
    "X is int64": build_model(make_node("Shape", ["x"], ["s"]), make_node("Sqrt", ["s"], ["y"])),
    "input B is missing": build_model(make_node("Add", ["x", ""], ["y"])),
    "takes at most 1": build_model(make_node("Neg", ["x", "x"], ["y"])),
    "axis does not have the type INT": build_model(make_node("Softmax", ["x"], ["y"], axis=0.5)),
    "does not hold one value": build_model(make_node("Constant", [], ["y"], value_int=1, value_float=1.0)),
    "invalid shape": build_initializer_model(TensorProto(name="w", data_type=1, dims=[-1, 0], raw_data=b"")),
    "holds 1 values, but float32.2. needs 2": build_initializer_model(
        TensorProto(name="w", data_type=1, dims=[2], float_data=[1])
    ),
    "99 is not an ONNX element type": build_initializer_model(TensorProto(name="w", data_type=99)),
    "index outside": build_sparse_model(make_sparse_tensor([1, 6])),
    "too large": build_sparse_model(make_sparse_tensor([1, 6], [2**20, 2**20])),
    "nested more than 24 deep": build_nested_model(25),
}


@pytest.mark.parametrize("message", INVALID_MODELS)
def test_an_invalid_model_is_rejected_with_cause_and_remedy(message):
    with pytest.raises(ModelError, match=message) as caught:
        load_graph(INVALID_MODELS[message])
    assert caught.value.remedy


def test_the_nesting_limit_is_adjustable(monkeypatch):
    monkeypatch.setenv("QRUN_MAX_NESTING", "25")
    assert sum(1 for _ in load_graph(build_nested_model(25)).walk_nodes()) == 25


OTHER_FILES = {
    "an archive": gzip.compress(build_model(NEG).SerializeToString(), mtime=0),
    "pickle": pickle.dumps({"weights": [1]}),
    "own .ort format": b"\x14\0\0\0ORTM" + bytes(50),
    "text file": b'{"error": "Unauthorized"}\n',
    "holds no graph": numpy_helper.from_array(X).SerializeToString(),
    "corrupt": bytes(5000),
}


@pytest.mark.parametrize("message", OTHER_FILES)
def test_the_error_names_the_format_of_a_non_onnx_file(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(OTHER_FILES[message])
    with pytest.raises(ModelError, match=message):
        load_graph("model.onnx")


def test_a_file_truncated_at_any_offset_is_rejected(tmp_path):
    serialized = build_model(NEG, constants={"w": np.ones(1100, np.float32)}).SerializeToString()
    for length in [*range(1, 80), *range(len(serialized) - 80, len(serialized))]:
        (tmp_path / "model.onnx").write_bytes(serialized[:length])
        with pytest.raises(ModelError, match="truncated|holds no graph"):
            load_graph(tmp_path / "model.onnx")


def test_a_directory_or_a_missing_file_is_rejected(tmp_path):
    save_model(build_model(NEG), tmp_path)
    for path, message in (
        (tmp_path, "(?s)is a directory.*model.onnx"),
        (tmp_path / "no.onnx", "does not exist"),
    ):
        with pytest.raises(ModelError, match=message):
            load_graph(path)


def test_load_proto_returns_the_saved_model(tmp_path):
    big = np.arange(9001).astype(np.int8).astype(ml_dtypes.int4)
    nested = make_branch(make_node("Constant", [], ["t"], value=numpy_helper.from_array(big)), output="t")
    model = build_model(make_if_node(nested), constants={**FLAG, "w": big})
    assert load_proto(save_model(model, tmp_path)) == model
    assert load_proto(model) == model and load_proto(model) is not model


def test_exported_graphs_run_in_onnx_runtime():
    nodes = [make_node("LeakyRelu", ["x"], ["t"], alpha=0.5), make_node("Mul", ["t", "w"], ["y"])]
    graph = load_graph(build_model(*nodes, constants={"w": X}))
    assert_array_equal(run_ort(export_model(graph), {"x": X})[0], [1, 2, 9])
