"""The operator table, checked against the ONNX schemas."""

from onnx import defs

from qrun.graph import op_traits
from qrun.graph.ir import Node


def make_schema_node(op_type):
    """Return a node whose input tensors are named after the schema's formal parameters."""
    return Node("", op_type, tuple(formal.name for formal in defs.get_schema(op_type).inputs), ("y",))


def test_weight_positions_match_the_schemas():
    op_types = [op_type for op_type in op_traits.WEIGHT_POSITIONS if defs.has(op_type)]
    assert len(op_types) >= 12
    for op_type in op_types:
        assert make_schema_node(op_type).inputs[op_traits.WEIGHT_POSITIONS[op_type]].lower() in ("w", "b")


def test_operands_are_found_by_name_and_omitted_ones_are_empty():
    matmul = make_schema_node("QLinearMatMul")
    assert op_traits.get_quantized_operand(matmul, "w") == ("b", "b_scale", "b_zero_point")
    assert op_traits.get_quantized_operand(make_schema_node("MatMulInteger"), "x") == (
        "A",
        "",
        "a_zero_point",
    )
    assert op_traits.get_input_names(make_schema_node("QLinearConv"), "bias", "float_bias") == ("B", "")


def test_concat_operands_follow_the_output_parameters():
    node = Node("", "QLinearConcat", ("ys", "yz", "a", "as", "az", "b", "bs", "bz"), ("y",))
    assert op_traits.get_concat_operands(node) == [("a", "as", "az"), ("b", "bs", "bz")]


def test_indexed_tables_are_found_only_for_index_inputs():
    assert op_traits.find_indexed_tables(make_schema_node("Gather"), "indices") == ["data"]
    assert op_traits.find_indexed_tables(make_schema_node("Gather"), "data") == []


def test_every_operator_with_traits_exists():
    vendor_op_types = {op_type for op_type in op_traits.OP_TRAITS if not defs.has(op_type)}
    assert vendor_op_types == {
        "NhwcMaxPool",
        "ExtendedQuantizeLinear",
        "ExtendedDequantizeLinear",
        "MultiThreshold",
    }


def test_operators_lowered_unchanged_only_select_values():
    lowered = op_traits.find_op_types(op_traits.OpTrait.LOWERS_UNCHANGED)
    assert op_traits.RESHAPE_OPS < lowered <= op_traits.SELECTION_OPS & op_traits.EXACT_OPS
