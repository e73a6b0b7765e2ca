import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import parser

import qrun
from qrun.errors import ModelError
from qrun.onnx_io.load import load_graph

X = np.float32([[4, -8]])
TWO_OUTPUTS = "float[1,2] y, float[1,2] z"


def parse_model(body, *functions, outputs="float[1,2] y"):
    """Return a model with `body` and `functions`. A function without a header gets the default one."""
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    definitions = "\n".join(text if text.startswith("<") else f"{header} {text}" for text in functions)
    return parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
        f"main (float[1,2] x) => ({outputs}) {{ {body} }} {definitions}"
    )


def run_model(*parts, **options):
    return list(qrun.Session(parse_model(*parts, **options), backend="numpy").run({"x": X}).values())


def test_attributes_pass_through_nested_calls_and_defaults_apply():
    inner = "Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"
    outer = "Outer <k> (a) => (b) { b = local.Leak <slope: float = @k> (a) }"
    y, z = run_model("y = local.Outer <k = 0.25> (x) z = local.Outer(x)", inner, outer, outputs=TWO_OUTPUTS)
    assert_array_equal(y, [[4, -2]])
    assert_array_equal(z, [[4, -4]])


def test_a_constant_can_come_from_an_attribute():
    scale = "Scale <k> (a) => (b) { c = Constant <value_float: float = @k> () b = Mul(a, c) }"
    assert_array_equal(
        run_model("t = local.Scale <k = 2.0> (x) y = local.Scale <k = 3.0> (t)", scale)[0], 6 * X
    )


def test_overloads_are_distinguished():
    functions = [
        f'<domain: "local", overload: "{op}", opset_import: ["": 21]> F (a) => (b) {{ b = {op}(a) }}'
        for op in ("Neg", "Relu")
    ]
    assert_array_equal(run_model("t = local.F:Neg(x) y = local.F:Relu(t)", *functions)[0], [[0, 8]])


def test_a_function_keeps_its_own_opset():
    old = '<domain: "local", opset_import: ["": 11]> Flat (a) => (b) { b = Squeeze <axes = [0]> (a) }'
    assert_array_equal(run_model("y = local.Flat(x)", old)[0], X[0], strict=True)


def test_omitted_inputs_and_outputs_and_returned_inputs():
    function = "F (a, low) => (clipped, negative, a) { negative = Neg(a) clipped = Clip(negative, low) }"
    y, z = run_model("y, , z = local.F(x)", function, outputs=TWO_OUTPUTS)
    assert_array_equal(y, -X)
    assert_array_equal(z, X)


def test_inlined_names_do_not_collide_with_the_callers_names():
    model = parse_model(
        '[call] t = local.F(x) "call/t" = Abs(x) [call] u = local.F(t) y = Add(u, "call/t")',
        "F (x) => (y) { t = Add(x, x) y = Neg(t) }",
    )
    session = qrun.Session(model, backend="numpy")
    assert_array_equal(session.run({"x": X})["y"], 4 * X + abs(X))
    assert session.graph.nodes[0].name == "call/Add"


def test_a_subgraph_in_a_function_does_not_capture_the_callers_names():
    function = """F (a) => (b) {
        flag = Constant <value = bool {1}> ()
        b = If (flag) <then_branch = g () => (float[1,2] r) { x = Neg(a) r = Mul(x, a) },
                       else_branch = h () => (float[1,2] r) { r = Abs(a) }>
    }"""
    assert_array_equal(run_model("y = local.F(x)", function)[0], -X * X)


EXPONENTIAL_FUNCTIONS = [
    f"F{i} (a) => (b) {{ t = local.F{i + 1}(a) b = local.F{i + 1}(t) }}" for i in range(22)
]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["F0 (a) => (b) { b = local.G(a) }", "G (a) => (b) { b = local.F0(a) }"], "calls itself"),
        (EXPONENTIAL_FUNCTIONS, "more than 1,000,000 nodes"),
        ([f"F{i} (a) => (b) {{ b = local.F{i + 1}(a) }}" for i in range(2000)], "nested more than"),
        (["F0 (a) => (b) { b = Add(a, x) }"], "reads 'x', which nothing produces"),
        (["F0 () => (b) { b = Constant <value_int = 1> () }"], "has 1 inputs"),
        (["F0 (a) => (b) { b = Neg(a) }", "F0 (a) => (b) { b = Abs(a) }"], "twice"),
    ],
)
def test_invalid_functions_are_rejected(functions, message):
    with pytest.raises(ModelError, match=message):
        load_graph(parse_model("y = local.F0(x)", *functions))
