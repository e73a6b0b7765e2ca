"""The operators that qrun delegates to onnx.reference. They are outside the determinism guarantee."""

import functools
from typing import TYPE_CHECKING, cast

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qrun.errors import KernelError
from qrun.graph.ir import Node, Value
from qrun.kernels.registry import kernel

if TYPE_CHECKING:
    from onnx.reference import ReferenceEvaluator

_EVALUATOR_CACHE_SIZE = 64
"""Building an evaluator is slow, and a model has few nodes of these operators."""
_FIRST_OPSETS = {
    "": {
        "ImageDecoder": 20,
        "NegativeLogLikelihoodLoss": 12,
        "RegexFullMatch": 20,
        "SoftmaxCrossEntropyLoss": 12,
        "StringConcat": 20,
        "StringNormalizer": 10,
        "StringSplit": 20,
        "TfIdfVectorizer": 9,
    },
    "ai.onnx.preview.training": {"Adagrad": 1, "Adam": 1, "Momentum": 1},
    "ai.onnx.ml": {
        "ArrayFeatureExtractor": 1,
        "Binarizer": 1,
        "DictVectorizer": 1,
        "FeatureVectorizer": 1,
        "Imputer": 1,
        "LabelEncoder": 2,
        "LinearClassifier": 1,
        "LinearRegressor": 1,
        "Normalizer": 1,
        "OneHotEncoder": 1,
        "SVMClassifier": 1,
        "SVMRegressor": 1,
        "Scaler": 1,
        "TreeEnsemble": 5,
        "TreeEnsembleClassifier": 1,
        "TreeEnsembleRegressor": 1,
    },
}


@functools.lru_cache(_EVALUATOR_CACHE_SIZE)
def _build_evaluator(node: Node) -> ReferenceEvaluator:
    """Return an onnx.reference evaluator for a graph that contains only `node`."""
    from onnx.reference import ReferenceEvaluator

    schema = onnx.defs.get_schema(node.op_type, node.opset, node.domain)
    proto = helper.make_node(node.op_type, node.inputs, node.outputs, domain=node.domain)
    for name, value in node.attributes.items():
        if name not in schema.attributes:
            raise KernelError(f"the operator has no attribute {name!r}.", "Remove it.")
        value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        attribute_type = schema.attributes[name].type.value  # type: ignore[attr-defined]
        proto.attribute.append(helper.make_attribute(name, value, attr_type=attribute_type))
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.inputs, node.outputs)
    )
    graph = helper.make_graph([proto], "node", inputs, outputs)
    return ReferenceEvaluator(graph, opsets={node.domain: node.opset})


def run_reference(*inputs: Value, node: Node, **attributes: object) -> tuple[Value, ...]:
    names = list(filter(None, node.outputs))
    feeds = {name: value for name, value in zip(node.inputs, inputs, strict=False) if name}
    try:
        values = cast(list[Value], _build_evaluator(node).run(names, feeds))
    except KernelError:
        raise
    except Exception as error:  # Neither onnx.reference nor the image codecs document their exceptions.
        raise KernelError(
            f"onnx.reference cannot run it: {error.__cause__ or error}",
            "Check the node's inputs and attributes against the specification.",
        ) from error
    results = dict(zip(names, values, strict=False))
    return tuple(_convert_strings_to_objects(results.get(name)) for name in node.outputs)


def _convert_strings_to_objects(value: Value) -> Value:
    """Convert a NumPy string array to dtype `object`, as qrun stores strings. Other values are unchanged."""
    return value.astype(object) if isinstance(value, np.ndarray) and value.dtype.kind == "U" else value


for _domain, _operators in _FIRST_OPSETS.items():
    for _op_type, _first in _operators.items():
        kernel(_op_type, domain=_domain, opsets=(_first, None), exact=False)(run_reference)
