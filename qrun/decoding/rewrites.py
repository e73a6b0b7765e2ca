"""Derive from a prepared decoder graph the two graphs that run: one for a prompt, and one that extends it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qrun.decoding.signature import ATTENTION_MASK, BRANCH_CONDITION, LOGITS, TOKEN_IDS, DecoderSignature
from qrun.errors import ModelError
from qrun.graph.editor import GraphEditor, rename_tensors
from qrun.graph.ir import MICROSOFT, Graph, Node, ValueInfo
from qrun.graph.shapes import format_shape
from qrun.kernels.transformer.kv_cache import DECODING_DOMAIN
from qrun.passes.constant_folding import find_constant_tensors, fold_parameter

LAST_LOGITS = "qrun.last_logits"
PAST_POSITIONS = "qrun.past_positions"
"""An input with one element per cached token. As a size, that count is symbolic in a trace."""
CACHE_WRITTEN = "qrun.cache_written"
"""An output that depends on every store to the cache."""

_OPERATORS_WITH_OPTIONAL_PAST = ("GroupQueryAttention", "MultiHeadAttention", "Attention", "QAttention")
_ELEMENTWISE_OPERATORS = ("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Tanh")
"""The operators that exporters put after the vocabulary projection: for bias, scaling and soft capping."""
_PROJECTION_OPERATORS = ("MatMul", "MatMulInteger", "MatMulNBits", "MatMulBnb4")
"""The products in which a row of the result depends only on that row of the first input."""
_MAX_HEAD_DEPTH = 12
"""Bounds the search from the logits for the vocabulary projection."""


def get_buffer_name(past_name: str) -> str:
    """Return the input that holds the whole buffer of which `past_name` is the used part."""
    return f"qrun.buffer.{past_name}"


def build_prompt_graph(graph: Graph, signature: DecoderSignature) -> Graph:
    """Return the graph for the first tokens. It omits each past whose empty shape is unknown."""
    graph = _replace_mask_sums(_select_branch(graph, signature, uses_cache=False))
    omitted = {cache.past.name: cache.past for cache in signature.caches if cache.make_empty_past(1) is None}
    for name, info in omitted.items():
        if any(node.op_type not in _OPERATORS_WITH_OPTIONAL_PAST for node in graph.consumers.get(name, ())):
            raise ModelError(
                f"the cache input {name!r} has shape {format_shape(info.shape or ())}.",
                "Export it with a fixed head count and head size.",
            )
    new_names = dict.fromkeys(omitted, "")
    nodes = [
        node if omitted.keys().isdisjoint(node.inputs) else rename_tensors(node, new_names)
        for node in graph.nodes
    ]
    inputs = [info for info in graph.inputs if info.name not in omitted]
    return _add_last_logits(replace(graph, nodes=tuple(nodes), inputs=tuple(inputs)))


def build_extension_graph(graph: Graph, signature: DecoderSignature) -> Graph:
    """Return the graph for later tokens, which reads and writes a buffer in place of each past input."""
    graph = _replace_mask_sums(_select_branch(graph, signature, uses_cache=True))
    editor = GraphEditor(graph)
    unread = {cache.past.name for cache in signature.caches}
    inputs = [info for info in graph.inputs if info.name not in unread]
    inputs.append(ValueInfo(PAST_POSITIONS, np.dtype(np.bool_), ("qrun.past_length",)))
    for cache in signature.caches:
        *leading_sizes, _, feature_count = cache.past.shape or ()
        shape = (*leading_sizes, "qrun.capacity", feature_count)
        inputs.append(ValueInfo(get_buffer_name(cache.past.name), cache.past.dtype, shape))
    buffer_names = {cache.present_name: get_buffer_name(cache.past.name) for cache in signature.caches}
    token = editor.add_constant("qrun.token", np.zeros(1, np.bool_))
    nodes = []
    # The new nodes are adjacent to their consumer or producer, so that they compile into the same region.
    for node in graph.nodes:
        for name in filter(unread.__contains__, node.reads):
            nodes.append(_make_node("ReadCache", (get_buffer_name(name), PAST_POSITIONS), name))
            unread.remove(name)
        nodes.append(node)
        for name in filter(buffer_names.__contains__, node.outputs):
            operands = (buffer_names.pop(name), name, PAST_POSITIONS, TOKEN_IDS, token)
            token = editor.make_unique_name("qrun.token") if buffer_names else CACHE_WRITTEN
            nodes.append(_make_node("WriteCache", operands, token))
    outputs = (ValueInfo(LOGITS), ValueInfo(CACHE_WRITTEN))
    return _add_last_logits(replace(editor.build_graph(nodes), inputs=tuple(inputs), outputs=outputs))


def _make_node(op_type: str, inputs: tuple[str, ...], output: str) -> Node:
    return Node(output, op_type, inputs, (output,), domain=DECODING_DOMAIN)


def _select_branch(graph: Graph, signature: DecoderSignature, *, uses_cache: bool) -> Graph:
    """Return a merged decoder with a constant branch condition, and with that branch in the main graph."""
    if not signature.is_merged:
        return graph
    (condition,) = (info for info in graph.inputs if info.name == BRANCH_CONDITION)
    value = np.full((1,) * len(condition.shape or ()), uses_cache, condition.dtype)
    constants = {**graph.constants, BRANCH_CONDITION: value}
    dtypes = dict(graph.dtypes)
    defined_names = set(graph.names)
    nodes = []
    for node in graph.nodes:
        if (node.op_type, node.domain, node.inputs) != ("If", "", (BRANCH_CONDITION,)):
            nodes.append(node)
            continue
        branch = node.subgraphs["then_branch" if uses_cache else "else_branch"]
        pairs = list(zip((info.name for info in branch.outputs), node.outputs, strict=False))
        local_names = branch.names - {inner for inner, outer in pairs if inner == outer}
        if not local_names.isdisjoint(defined_names):  # Inlining would change what a name refers to.
            nodes.append(node)
            continue
        defined_names |= local_names
        constants |= branch.constants
        dtypes |= branch.dtypes
        nodes += branch.nodes
        nodes += (
            Node(outer, "Identity", (inner,), (outer,), opset=node.opset)
            for inner, outer in pairs
            if outer and inner != outer
        )
    inputs = tuple(info for info in graph.inputs if info is not condition)
    return replace(graph, nodes=tuple(nodes), inputs=inputs, constants=constants, dtypes=dtypes)


def _replace_mask_sums(graph: Graph) -> Graph:
    """Return `graph` with each row sum of the attention mask, which is all ones, taken from its shape.

    The sequence lengths are then known during tracing, so the whole model compiles to one region.
    """

    def replace_node(node: Node) -> Node:
        if (node.op_type, node.domain, node.inputs[:-1]) != ("ReduceSum", "", (ATTENTION_MASK,)):
            return node
        axes = fold_parameter(graph, node.inputs[1])
        if axes is None or axes.tolist() not in ([1], [-1]):
            return node
        attributes = {"keepdims": node.attributes.get("keepdims", 1)}
        return Node(node.name, "CountColumns", (ATTENTION_MASK,), node.outputs, attributes, DECODING_DOMAIN)

    return replace(graph, nodes=tuple(map(replace_node, graph.nodes)))


def _add_last_logits(graph: Graph) -> Graph:
    """Return `graph` with the output `LAST_LOGITS`, which projects only the last position if it can."""
    editor = GraphEditor(graph)
    constant_names = find_constant_tensors(graph)

    def is_row_invariant(name: str) -> bool:
        producer = graph.producers.get(name)
        is_scalar = producer and producer.op_type == "DynamicQuantizeLinear" and name != producer.outputs[0]
        return not name or name in constant_names or bool(is_scalar)

    def slice_tensor(name: str, output: str, remaining_depth: int) -> Iterator[Node]:
        """Yield the nodes that compute the last position of `name` as `output`."""
        node = graph.producers.get(name)
        sliced_names: tuple[str, ...]
        if (
            node is None
            or name in constant_names
            or node.domain not in ("", MICROSOFT)
            or not remaining_depth
        ):
            sliced_names = ()
        elif node.op_type in _ELEMENTWISE_OPERATORS:
            sliced_names = node.inputs
        elif node.op_type in _PROJECTION_OPERATORS and all(map(is_row_invariant, node.inputs[1:])):
            sliced_names = node.inputs[:1]
            remaining_depth = 1
        else:
            sliced_names = ()
        if node is None or not sliced_names:
            yield _make_node("LastPosition", (name,), output)
            return
        new_names = {x: editor.make_unique_name(f"{x}.last") for x in dict.fromkeys(sliced_names)}
        for old_name, new_name in new_names.items():
            yield from slice_tensor(old_name, new_name, remaining_depth - 1)
        yield rename_tensors(node, new_names | {name: output})

    nodes = (*graph.nodes, *slice_tensor(LOGITS, LAST_LOGITS, _MAX_HEAD_DEPTH))
    return replace(graph, nodes=nodes, outputs=(*graph.outputs, ValueInfo(LAST_LOGITS)))
