"""Convert an ONNX ModelProto to a `Graph`, reading its constants and inlining its function calls."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TypeProto,
)

from qrun import limits
from qrun.errors import ModelError
from qrun.graph.dtypes import get_numpy_dtype
from qrun.graph.ir import Graph, Node, ValueInfo
from qrun.graph.topological_sort import sort_nodes
from qrun.numerics.tensor_like import Array
from qrun.onnx_io.external_data import ExternalData
from qrun.onnx_io.initializers import decode_text, get_constant_value, read_sparse_tensor, read_tensor
from qrun.onnx_io.local_functions import FunctionTable, Scope, iterate_defined_names, normalize_domain


def convert_model(model: ModelProto, external_data: ExternalData) -> Graph:
    opsets = _read_opsets(model.opset_import) or ({"": 1} if 0 < model.ir_version < 3 else {})
    return _GraphImporter(model, external_data, dict(opsets)).convert_graph(model.graph, Scope(opsets))


def _read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Return the opset version of each domain. ONNX specifies the highest for a domain imported twice."""
    ascending = sorted(imports, key=lambda entry: entry.version)
    return {normalize_domain(entry.domain): entry.version for entry in ascending}


class _GraphImporter:
    """Converts the graphs of one model. `opsets` gains the domains that only inlined functions import."""

    def __init__(self, model: ModelProto, external_data: ExternalData, opsets: dict[str, int]) -> None:
        self.functions = FunctionTable(model)
        self.external_data = external_data
        self.opsets = opsets
        self.passed_subgraph_node_count = 0

    def convert_graph(self, proto: GraphProto, scope: Scope) -> Graph:
        """Return `proto` as a topologically sorted graph, with its Constant nodes moved to `constants`."""
        limits.check_nesting(scope.depth)
        if scope.prefix:
            local_names = self.functions.make_unique_names(
                scope.prefix, dict.fromkeys(iterate_defined_names(proto))
            )
            scope = replace(scope, names=ChainMap(local_names, scope.names))  # type: ignore[arg-type]
        inputs, outputs = (
            tuple(_convert_value_info(scope.resolve_names([info.name])[0], info.type) for info in infos)
            for infos in (proto.input, proto.output)
        )
        constants = self.read_initializers(proto, scope)
        defined = _collect_input_names(inputs) | constants.keys()
        nodes = []
        for node in self.convert_nodes(proto.node, scope):
            for name in filter(None, node.outputs):
                if name in defined:
                    raise ModelError(
                        f"{node.describe()} writes {name!r}, which is already defined.",
                        "Every tensor must have one producer: rename one of the two.",
                    )
                defined.add(name)
            if node.op_type == "Constant" and not node.domain:
                constants[node.outputs[0]] = _evaluate_constant_node(node)
            else:
                nodes.append(node)
        return Graph(
            nodes=sort_nodes(nodes), inputs=inputs, outputs=outputs, constants=constants, opsets=self.opsets
        )

    def read_initializers(self, proto: GraphProto, scope: Scope) -> dict[str, Array]:
        initializers = [
            (tensor.name, read_tensor(tensor, self.external_data)) for tensor in proto.initializer
        ]
        initializers += [
            (sparse.values.name, read_sparse_tensor(sparse, self.external_data))
            for sparse in proto.sparse_initializer
        ]
        constants: dict[str, Array] = {}
        for name, (_, value) in zip(
            scope.resolve_names([name for name, _ in initializers]), initializers, strict=True
        ):
            first_value = constants.setdefault(name, value)
            if first_value is not value and _make_content_key(first_value) != _make_content_key(value):
                raise ModelError(
                    f"two initializers are both called {name!r}, and they differ.", "Remove or rename one."
                )
        constants.pop("", None)
        return constants

    def convert_nodes(self, protos: Iterable[NodeProto], scope: Scope) -> Iterator[Node]:
        for proto in protos:
            domain = normalize_domain(proto.domain)
            op_type = decode_text(proto.op_type)
            name = decode_text(proto.name)
            node = Node(
                name=scope.prefix + (name or op_type) if scope.prefix else name,
                op_type=op_type,
                inputs=scope.resolve_names(proto.input[:]),
                outputs=scope.resolve_names(proto.output[:]),
                attributes=self.convert_attributes(proto.attribute, scope),
                domain=domain,
                # Some converters omit the import of their custom domain, so it defaults to version 1.
                # Version 0 makes the schema check reject a missing import of the default domain.
                opset=scope.opsets.get(domain, 1 if domain else 0),
            )
            if (function := self.functions.find_callee(proto)) is not None:
                yield from self.inline_call(node, function, scope)
            elif any(node.outputs):  # A node without outputs is dead: no operator has side effects.
                yield node

    def inline_call(self, call: Node, function: FunctionProto, caller_scope: Scope) -> Iterator[Node]:
        """Yield the body of `function`, with the tensors and attributes of `call` substituted."""
        limits.check_nesting(caller_scope.depth + 1)
        if any(call.inputs[len(function.input) :]) or any(call.outputs[len(function.output) :]):
            raise ModelError(
                f"{call.describe()} has {len(call.inputs)} inputs and {len(call.outputs)} outputs, but the "
                f"function that it calls has {len(function.input)} and {len(function.output)}.",
                "Make the call match the function.",
            )
        prefix = f"{call.label}/"
        opsets = {**caller_scope.opsets, **_read_opsets(function.opset_import)}
        for domain, version in opsets.items():
            self.opsets.setdefault(domain, version)
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs, strict=False))
        produced_names = [
            name for node in function.node for name in node.output if name and name not in names
        ]
        output_pairs = [
            (formal, actual) for formal, actual in zip(function.output, call.outputs, strict=False) if actual
        ]
        names |= {formal: actual for formal, actual in output_pairs if formal in produced_names}
        names |= self.functions.make_unique_names(
            prefix, [name for name in produced_names if name not in names]
        )
        scope = Scope(opsets=opsets, depth=caller_scope.depth + 1, prefix=prefix, names=names)
        scope = replace(
            scope, arguments={**self.convert_attributes(function.attribute_proto, scope), **call.attributes}
        )
        yield from self.convert_nodes(function.node, scope)
        for formal, actual in output_pairs:  # The function may return an input, or one tensor twice.
            if (source := scope.resolve_names([formal])) != (actual,):
                yield Node(f"{prefix}Identity", "Identity", source, (actual,), opset=opsets.get("", 1))

    def convert_attributes(self, protos: Iterable[AttributeProto], scope: Scope) -> dict[str, object]:
        """Return the attribute values by name. A reference to an attribute that the call omits is dropped."""
        attributes: dict[str, object] = {}
        for proto in protos:
            if not proto.ref_attr_name:
                attributes[decode_text(proto.name)] = self.convert_attribute(proto, scope)
            elif proto.ref_attr_name in scope.arguments:
                value = attributes[decode_text(proto.name)] = scope.arguments[proto.ref_attr_name]
                # Each reference repeats the subgraph, which the node count of `FunctionTable` omits.
                if isinstance(value, Graph):
                    self.passed_subgraph_node_count += sum(1 for _ in value.walk_nodes())
                    limits.check_node_count(self.passed_subgraph_node_count)
        return attributes

    def convert_attribute(self, proto: AttributeProto, scope: Scope) -> object:
        match proto.type:
            case AttributeProto.INT:
                return proto.i
            case AttributeProto.INTS:
                return tuple(proto.ints)
            case AttributeProto.FLOAT:
                return proto.f
            case AttributeProto.FLOATS:
                return tuple(proto.floats)
            case AttributeProto.STRING:
                return decode_text(proto.s)
            case AttributeProto.STRINGS:
                return tuple(map(decode_text, proto.strings))
            case AttributeProto.TENSOR:
                return read_tensor(proto.t, self.external_data)
            case AttributeProto.TENSORS:
                return tuple(read_tensor(tensor, self.external_data) for tensor in proto.tensors)
            case AttributeProto.SPARSE_TENSOR:
                return read_sparse_tensor(proto.sparse_tensor, self.external_data)
            case AttributeProto.GRAPH:
                return self.convert_graph(proto.g, replace(scope, depth=scope.depth + 1))
            case AttributeProto.TYPE_PROTO:
                return _convert_value_info("", proto.tp)
        raise ModelError(
            f"the attribute {proto.name!r} has the type {AttributeProto.AttributeType.Name(proto.type)}, "
            "which no supported operator takes.",
            "Export the model again.",
        )


def _collect_input_names(inputs: Sequence[ValueInfo]) -> set[str]:
    """Return the names of `inputs`. Raises ModelError for a duplicate."""
    names: set[str] = set()
    for info in inputs:
        if info.name in names:
            raise ModelError(f"the graph lists the input {info.name!r} twice.", "Remove or rename one.")
        names.add(info.name)
    return names


def _make_content_key(array: Array) -> tuple[object, ...]:
    """Return a key that is equal for arrays with the same dtype, shape and bits."""
    return array.dtype, array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()


def _evaluate_constant_node(node: Node) -> Array:
    value = get_constant_value(node.attributes)
    if value is None or len(node.outputs) != 1:
        raise ModelError(
            f"{node.describe()} does not hold one value for one output.",
            "Give it exactly one of the attributes value, sparse_value and value_*.",
        )
    return value


_CONTAINER_KINDS: Mapping[str, Literal["sequence", "optional"]] = {
    "sequence_type": "sequence",
    "optional_type": "optional",
}


def _convert_value_info(name: str, proto: TypeProto) -> ValueInfo:
    type_field = proto.WhichOneof("value")
    if type_field == "map_type":
        return ValueInfo(name, kind="map")
    if type_field in _CONTAINER_KINDS:
        return replace(
            _convert_value_info(name, getattr(proto, type_field).elem_type), kind=_CONTAINER_KINDS[type_field]
        )
    tensor = proto.sparse_tensor_type if type_field == "sparse_tensor_type" else proto.tensor_type
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else decode_text(dim.dim_param) or None
        for dim in tensor.shape.dim
    )
    dtype = get_numpy_dtype(tensor.elem_type) if tensor.elem_type else None
    return ValueInfo(name, dtype, shape if tensor.HasField("shape") else None)
