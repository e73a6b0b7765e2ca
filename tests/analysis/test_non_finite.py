"""The origin of a NaN or an infinity in a model's outputs."""

import numpy as np
from onnx import TensorProto
from onnx.helper import make_node

import qrun
from qrun.analysis.non_finite import find_non_finite_origin
from tests.support.model_builder import make_model


def find_origin(nodes, x, backend="numpy", **constants):
    feeds = {"x": np.float32(x)}
    session = qrun.Session(make_model(nodes, feeds, constants, ["y"]), backend=backend)
    return find_non_finite_origin(session, feeds, session.run(feeds))


def test_finite_outputs_have_no_origin():
    assert find_origin([make_node("Exp", ["x"], ["y"])], [1, 2]) is None


def test_an_overflow_is_traced_through_many_nodes_and_a_later_nan(backend):
    nodes = [
        make_node("Cast", ["x"], ["half"], to=TensorProto.FLOAT16),
        make_node("Add", ["half", "half"], ["t0"], name="residual"),
        *(make_node("Neg", [f"t{index}"], [f"t{index + 1}"]) for index in range(40)),
        make_node("Sub", ["t40", "t0"], ["y"]),
    ]
    origin = find_origin(nodes, [1, 40000], backend)
    assert (origin.node, origin.tensor, origin.kind, origin.dtype) == (
        "residual",
        "t0",
        "infinite",
        "float16",
    )
    assert "'residual' (Add)" in origin.describe()


MASKED_SOFTMAX = [
    make_node("Add", ["x", "mask"], ["scores"]),
    make_node("Softmax", ["scores"], ["weights"], name="softmax"),
]


def test_an_attention_mask_is_not_an_origin():
    nodes = [*MASKED_SOFTMAX, make_node("Log", ["weights"], ["y"], name="log")]
    assert find_origin(nodes, [1, 2], mask=np.float32([0, -np.inf])).node == "log"


def test_a_fully_masked_row_is_attributed_to_softmax():
    nodes = [*MASKED_SOFTMAX, make_node("Neg", ["weights"], ["y"])]
    origin = find_origin(nodes, [1, 2], mask=np.float32([-np.inf, -np.inf]))
    assert (origin.node, origin.kind) == ("softmax", "NaN")


def test_a_non_finite_input_or_constant_is_named():
    nodes = [make_node("Mul", ["x", "w"], ["y"])]
    origins = [find_origin(nodes, [x], w=np.float32([w])) for x, w in ((np.inf, 1), (1, np.nan))]
    assert [(origin.tensor, origin.node) for origin in origins] == [("x", None), ("w", None)]
