import inspect

import onnx
import pytest

from qrun.graph.ir import Node
from qrun.kernels.registry import find_kernel, load_all_kernels
from scripts.operator_table import PAGE_PATH, render_page

NAMES = sorted({schema.name for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain})


def test_the_operator_table_is_current():
    assert PAGE_PATH.read_text(encoding="utf-8") == render_page(), "Run python -m scripts.operator_table"


@pytest.mark.parametrize("op_type", NAMES)
def test_every_version_since_opset_7_has_a_kernel_that_takes_its_inputs_and_attributes(op_type):
    for opset in range(7, onnx.defs.onnx_opset_version() + 1):
        if onnx.defs.has(op_type, opset) and not (schema := onnx.defs.get_schema(op_type, opset)).deprecated:
            kernel = find_kernel(Node("", op_type, (), (), opset=opset))
            assert kernel, opset
            node = {"node": None} if "node" in kernel.signature.parameters else {}
            required = [name for name, attribute in schema.attributes.items() if attribute.required]
            kernel.signature.bind(*schema.inputs, **dict.fromkeys(schema.attributes), **node)
            kernel.signature.bind(*[None] * schema.min_input, **dict.fromkeys(required), **node)


@pytest.mark.parametrize("op_type", NAMES)
def test_defaults_are_those_of_the_specification(op_type):
    schema = onnx.defs.get_schema(op_type)
    parameters = find_kernel(Node("", op_type, (), (), opset=schema.since_version)).signature.parameters
    for name, attribute in schema.attributes.items():
        actual = parameters[name].default if name in parameters else None
        if attribute.default_value.type and actual not in (None, inspect.Parameter.empty):
            expected = onnx.helper.get_attribute_value(attribute.default_value)
            expected = expected.decode() if isinstance(expected, bytes) else pytest.approx(expected, 1e-7)
            assert actual == expected, name


def test_no_opset_has_two_kernels():
    for key, kernels in load_all_kernels().items():
        opsets = [
            opset for entry in kernels for opset in range(entry.first_opset, (entry.last_opset or 99) + 1)
        ]
        assert len(opsets) == len(set(opsets)), key
