"""Validate standard operators against their ONNX schemas (opset, attributes, inputs), and infer dtypes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto, defs, helper

from qrun.errors import ModelError
from qrun.graph.dtypes import get_numpy_dtype
from qrun.graph.ir import Graph, Node

MIN_OPSET = 7  # The first opset with NumPy-style broadcasting.
_OUTPUT_DTYPES_CACHE_SIZE = 4096  # Far more than the distinct operator signatures of one model.

type InferredDtype = np.dtype | None
"""The dtype of a value, or None if it cannot be inferred or the value is not a tensor."""
type _FormalParameter = defs.OpSchema.FormalParameter

_DTYPES_BY_TYPE_NAME = {
    f"tensor({TensorProto.DataType.Name(code).lower()})": get_numpy_dtype(code)
    for code in helper.get_all_tensor_dtypes()
}
_TYPE_NAMES_BY_DTYPE = {dtype: name for name, dtype in _DTYPES_BY_TYPE_NAME.items()}
_ATTRIBUTE_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "INT": (int,),
    "FLOAT": (float, int),
    "STRING": (str,),
    "TENSOR": (np.ndarray,),
    "GRAPH": (Graph,),
}


def infer_dtypes(graph: Graph, outer_dtypes: Mapping[str, InferredDtype] | None = None) -> Graph:
    """Validate each node against its schema, and return `graph` with `dtypes` set, in its subgraphs too.

    `outer_dtypes` holds the dtypes of the enclosing graphs' tensors.
    """
    dtypes: dict[str, InferredDtype] = {name: value.dtype for name, value in graph.constants.items()}
    for info in graph.inputs:
        dtypes.setdefault(info.name, info.dtype if info.kind == "tensor" else None)
    if outer_dtypes:
        dtypes.update({name: outer_dtypes.get(name) for name in graph.captures})
    nodes = []
    for node in graph.nodes:
        subgraphs = {name: infer_dtypes(body, dtypes) for name, body in node.subgraphs.items()}
        nodes.append(node.replace_subgraphs(subgraphs) if subgraphs else node)
        try:
            dtypes.update(zip(node.outputs, _validate_node(node, dtypes), strict=False))
        except ModelError as error:
            raise ModelError(f"{node.describe()}: {error.cause}", error.remedy) from None
        dtypes.pop("", None)
    known_dtypes = {name: dtype for name, dtype in dtypes.items() if dtype is not None}
    return replace(graph, nodes=tuple(nodes), dtypes=known_dtypes)


def _validate_node(node: Node, dtypes: Mapping[str, InferredDtype]) -> tuple[InferredDtype, ...]:
    """Validate `node` against its schema, and return the dtypes of its outputs."""
    schema = None if node.domain else _find_schema(node.op_type, node.opset)
    if schema is None:
        return (None,) * len(node.outputs)
    if node.attributes:
        attribute_types = get_attribute_types(node.op_type, node.opset)
        for name, value in node.attributes.items():
            if name in attribute_types and not _has_attribute_type(value, attribute_types[name]):
                raise ModelError(
                    f"the attribute {name} does not have the type {attribute_types[name]}.",
                    "Store it with that type.",
                )
    # The cache key holds type names, not dtypes, because `np.dtype("float64") == None` is true.
    input_types = tuple([_get_type_name(dtypes.get(name)) if name else "" for name in node.inputs])
    output_dtypes = _infer_output_dtypes(node.op_type, node.opset, input_types, len(node.outputs))
    return (get_numpy_dtype(node.attributes.get("to", 0)),) if node.op_type == "Cast" else output_dtypes


@functools.cache
def _find_schema(op_type: str, opset: int, domain: str = "") -> defs.OpSchema | None:
    """Return the schema of `op_type`, or None if ONNX does not define the operator at `opset`."""
    newest_opset = defs.onnx_opset_version()
    if opset == 0 and not domain:
        raise ModelError(
            "the model imports no opset for the standard operators.",
            "The file may be truncated: download or export it again.",
        )
    if not 0 < opset <= newest_opset and not domain:
        raise ModelError(
            f"opset {opset} is unsupported: the newest that the installed onnx knows is {newest_opset}.",
            "Upgrade onnx and qrun, or export the model at an older opset.",
        )
    if not (0 < opset < 2**31 and defs.has(op_type, opset, domain)):
        return None
    if opset < MIN_OPSET and not domain and defs.get_schema(op_type, MIN_OPSET).since_version > opset:
        raise ModelError(
            f"opset {opset} is too old: the operator has changed since, and qrun starts at {MIN_OPSET}.",
            "Export the model again, or convert it with onnx.version_converter.convert_version(model, 13).",
        )
    return defs.get_schema(op_type, opset, domain)


@functools.cache
def get_attribute_types(op_type: str, opset: int, domain: str = "") -> dict[str, str]:
    """Return the AttributeProto type name of each attribute of the operator, such as "INTS"."""
    schema = _find_schema(op_type, opset, domain)
    if schema is None:
        return {}
    # The type stubs of onnx omit the enumeration's `name`.
    return {name: entry.type.name for name, entry in schema.attributes.items()}  # type: ignore[attr-defined]


def _has_attribute_type(value: object, type_name: str) -> bool:
    """Return whether `value` has the AttributeProto type `type_name`. List types end in "S"."""
    if isinstance(value, tuple):
        return type_name.endswith("S") and (not value or _has_attribute_type(value[0], type_name[:-1]))
    return not type_name.endswith("S") and isinstance(value, _ATTRIBUTE_PYTHON_TYPES.get(type_name, object))


def _get_type_name(dtype: InferredDtype) -> str:
    return "unknown" if dtype is None else _TYPE_NAMES_BY_DTYPE.get(dtype, "unknown")


@functools.lru_cache(_OUTPUT_DTYPES_CACHE_SIZE)
def _infer_output_dtypes(
    op_type: str, opset: int, input_types: tuple[str, ...], output_count: int
) -> tuple[InferredDtype, ...]:
    """Validate `input_types` against the schema, and return the dtypes of `output_count` outputs.

    `input_types` holds names such as "tensor(float)", and "" for an omitted input. The kernels, not this
    function, check which inputs must have the same dtype.
    """
    schema = defs.get_schema(op_type, opset)
    newest_schema = defs.get_schema(op_type)
    padded_types = input_types + ("",) * (schema.min_input - len(input_types))
    if any(padded_types[schema.max_input :]):
        raise ModelError(
            f"it has {len(input_types)} inputs, but the operator takes at most {schema.max_input}.",
            "Check the node against the operator's specification at this opset.",
        )
    type_bindings: dict[str, str] = {}
    for formal, actual_type in zip(
        _expand_variadic(schema.inputs, len(padded_types)), padded_types, strict=False
    ):
        if not actual_type and formal.option != defs.OpSchema.FormalParameterOption.Optional:
            raise ModelError(f"its input {formal.name} is missing.", "Give it one: it is not optional.")
        if actual_type not in _DTYPES_BY_TYPE_NAME:
            continue
        # Later opsets mostly allow more types, and the kernels accept those at any opset.
        allowed_types = formal.types.union(
            *(
                newest_formal.types
                for newest_formal in newest_schema.inputs
                if newest_formal.name == formal.name
            )
        )
        if actual_type not in allowed_types:
            names = sorted(str(_DTYPES_BY_TYPE_NAME.get(name, name)) for name in formal.types)
            raise ModelError(
                f"its input {formal.name} is {_DTYPES_BY_TYPE_NAME[actual_type]}, "
                f"but the operator takes {', '.join(names)}.",
                "Store it in one of those types, or insert a Cast.",
            )
        if formal.is_homogeneous:
            type_bindings.setdefault(formal.type_str, actual_type)
    output_dtypes = [
        _DTYPES_BY_TYPE_NAME.get(
            next(iter(formal.types)) if len(formal.types) == 1 else type_bindings.get(formal.type_str, "")
        )
        for formal in _expand_variadic(schema.outputs, output_count)
    ]
    return (*output_dtypes, *[None] * (output_count - len(output_dtypes)))


def _expand_variadic(formals: Sequence[_FormalParameter], count: int) -> Sequence[_FormalParameter]:
    """Return the formal parameters for `count` arguments, repeating the last one if it is variadic."""
    if formals and formals[-1].option == defs.OpSchema.FormalParameterOption.Variadic:
        formals = [*formals, *[formals[-1]] * count]
    return formals[:count]
