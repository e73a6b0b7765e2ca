"""Each com.microsoft kernel reads every input and attribute of the installed ONNX Runtime's schema.

A kernel that has no use for one must reject it, which also reads it, or be listed in `WITHOUT_EFFECT`.
"""

import ast
import inspect
import re
import textwrap

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from qrun.kernels.registry import load_all_kernels

DOMAIN = "com.microsoft"
# ONNX Runtime registers SimplifiedLayerNormalization in the default domain.
SCHEMAS = {
    schema.name: schema
    for schema in get_all_operator_schema()
    if schema.domain == DOMAIN or schema.name == "SimplifiedLayerNormalization"
}
KERNELS = [
    entry for (domain, _), entries in load_all_kernels().items() if domain == DOMAIN for entry in entries
]
WITHOUT_EFFECT = {
    "Attention": {"rotary_embedding_dim"},  # It applies with do_rotary, which is rejected.
    "EmbedLayerNormalization": {"mask_index_type"},  # It serves shape inference.
    "LinearAttention": {"chunk_size"},  # It is a tuning hint.
    "MatMulBnb4": {"training_mode"},  # It concerns gradients.
    "MRotaryEmbedding": {"is_packed_batching"},  # It relaxes a check of the sequence length.
    "RotaryEmbedding": {"is_packed_batching", "scale"},  # ONNX Runtime does not apply scale here.
}


def parse_function(function):
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def find_read_names(function):
    """Return the variables that a function reads, or the fields that a dataclass's methods read."""
    nodes = ast.walk(parse_function(function))
    if inspect.isclass(function):
        return {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def find_forwarding_calls(function, parameter):
    """Yield each function to which `function` passes `*parameter` or `**parameter`."""
    for call in ast.walk(parse_function(function)):
        if isinstance(call, ast.Call):
            unpacked = [argument.value for argument in call.args if isinstance(argument, ast.Starred)]
            unpacked += [keyword.value for keyword in call.keywords if keyword.arg is None]
            if parameter.name in {
                name for node in unpacked for name in re.findall(r"\w+", ast.unparse(node))
            }:
                yield eval(ast.unparse(call.func), function.__globals__)


def collect_keywords(function):
    """Map each keyword that `function` accepts, also through `**`, to its default and whether it is read."""
    keywords, read_names = {}, find_read_names(function)
    for parameter in reversed(inspect.signature(function).parameters.values()):
        if parameter.kind == parameter.VAR_KEYWORD:
            for callee in find_forwarding_calls(function, parameter):
                keywords |= collect_keywords(callee)
        elif parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            keywords[parameter.name] = (parameter.default, parameter.name in read_names)
    return keywords


def get_schema_default(attribute):
    proto = onnx.AttributeProto.FromString(attribute._default_value)
    value = onnx.helper.get_attribute_value(proto) if proto.type else None
    return value.decode() if isinstance(value, bytes) else value


parametrize_kernels = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.op_type)


@parametrize_kernels
def test_every_input_is_accepted_and_read(kernel):
    function, input_count = kernel.function, len(SCHEMAS[kernel.op_type].inputs)
    while function:
        signature = inspect.signature(function)
        names = signature.bind_partial(*[None] * input_count).arguments
        assert names.keys() <= find_read_names(function)
        first = next(iter(signature.parameters.values()))
        is_forwarded = first.kind == first.VAR_POSITIONAL
        function = next(find_forwarding_calls(function, first)) if is_forwarded else None


@parametrize_kernels
def test_every_attribute_is_accepted_and_read(kernel):
    keywords, attributes = collect_keywords(kernel.function), SCHEMAS[kernel.op_type].attributes
    assert attributes.keys() <= keywords.keys()
    unread = {name for name in attributes if not keywords[name][1]}
    assert unread == WITHOUT_EFFECT.get(kernel.op_type, set())


@parametrize_kernels
def test_attribute_defaults_equal_the_schema(kernel):
    keywords = collect_keywords(kernel.function)
    for name, attribute in SCHEMAS[kernel.op_type].attributes.items():
        expected, actual = get_schema_default(attribute), keywords[name][0]
        if isinstance(expected, float):
            actual = float(np.float32(actual))
        assert expected is None or actual == expected, name
