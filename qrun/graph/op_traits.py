"""What passes and analyses know about each operator: its operand positions and its traits."""

import enum
from collections.abc import Sequence

from qrun.graph.ir import Node

# Operand names, in input order. The scale and zero point of operand `x` are `x_scale` and `x_zero_point`.
_X = ("x", "x_scale", "x_zero_point")
_X2 = ("x2", "x2_scale", "x2_zero_point")
_W = ("w", "w_scale", "w_zero_point")
_Y = ("y_scale", "y_zero_point")

LAYER_OPERAND_NAMES = {
    "QLinearConv": (*_X, *_W, *_Y, "bias", "float_bias"),
    "QLinearConvTranspose": (*_X, *_W, *_Y, "bias", "float_bias"),
    "ConvInteger": ("x", "w", "x_zero_point", "w_zero_point"),
    "QLinearMatMul": (*_X, *_W, *_Y),
    "MatMulInteger": ("x", "w", "x_zero_point", "w_zero_point"),
    "QGemm": (*_X, *_W, "bias", *_Y, "float_bias"),
    "MatMulIntegerToFloat": ("x", "w", "x_scale", "w_scale", "x_zero_point", "w_zero_point", "float_bias"),
    "DynamicQuantizeMatMul": ("float_x", *_W, "float_bias"),
}
"""The operators with one integer accumulator. Only passes create QLinearConvTranspose, and give
QLinearConv and QGemm a `float_bias`.
"""

OPERAND_NAMES = {
    **LAYER_OPERAND_NAMES,
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), (*_X, *_X2, *_Y)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearReduceMean"), (*_X, *_Y)),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), (*_X, *_Y)),
    "QLinearWhere": ("condition", *_X, *_X2, *_Y),
    "QLinearConcat": _Y,  # `get_concat_operands` returns the variadic inputs.
    "QuantizeLinear": ("float_x", *_Y),
    "DequantizeLinear": _X,
}
"""The linearly quantized operators that analyses can replay and export operand by operand."""

EMBEDDING_PARAMETERS = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")
"""The operands that QEmbedLayerNormalization stores quantized."""

_EMBEDDING = ("input_ids", "segment_ids", *EMBEDDING_PARAMETERS, "mask")
_RECURRENT = ("float_x", "w", "r", "float_bias", "sequence_lengths", "initial_h")

_ALL_OPERAND_NAMES = {
    **OPERAND_NAMES,
    "ExtendedQuantizeLinear": OPERAND_NAMES["QuantizeLinear"],
    "ExtendedDequantizeLinear": OPERAND_NAMES["DequantizeLinear"],
    **dict.fromkeys(("Conv", "FusedConv", "ConvTranspose", "DeformConv"), ("float_x", "w")),
    **dict.fromkeys(("MatMul", "FusedMatMul", "TransposeMatMul", "Gemm", "FusedGemm"), ("float_x", "w")),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _RECURRENT),
    "DynamicQuantizeLSTM": (
        *_RECURRENT,
        *("initial_c", "peepholes", "w_scale", "w_zero_point", "r_scale", "r_zero_point"),
    ),
    "MatMulNBits": ("float_x", *_W, "group_index", "float_bias"),
    "MatMulBnb4": ("float_x", "w", "w_scale"),
    "QAttention": (
        *("x", "w", "float_bias", "x_scale", "w_scale"),
        *("mask", "x_zero_point", "w_zero_point", "past_key"),
    ),
    "EmbedLayerNormalization": (*_EMBEDDING, "position_ids"),
    "QEmbedLayerNormalization": (
        *_EMBEDDING,
        *(f"{name}_scale" for name in EMBEDDING_PARAMETERS),
        *(f"{name}_zero_point" for name in EMBEDDING_PARAMETERS),
    ),
    "GatherBlockQuantized": ("table", "indices", "table_scale", "table_zero_point"),
    **dict.fromkeys(
        ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"), ("table", "indices")
    ),
}
"""Every operator with named operands. Trailing operands that no code looks up are omitted."""

WEIGHT_POSITIONS = {
    op_type: names.index("w") for op_type, names in _ALL_OPERAND_NAMES.items() if "w" in names
}
"""The index of the weight input of each operator that multiplies its first input by weights."""

_TABLE_BY_INDEX_OPERAND = {
    "indices": "table",
    "input_ids": "word_embedding",
    "segment_ids": "segment_embedding",
    "position_ids": "position_embedding",
}


def get_operands_by_name[Input](op_type: str, inputs: Sequence[Input | None]) -> dict[str, Input]:
    """Return the provided `inputs` (tensor names or values) of an operator in `OPERAND_NAMES`, by operand."""
    return {
        operand: value
        for operand, value in zip(OPERAND_NAMES.get(op_type, ()), inputs, strict=False)
        if value is not None and not (isinstance(value, str) and not value)
    }


def get_input_names(node: Node, *operands: str) -> tuple[str, ...]:
    """Return the tensor name of each of `operands`, or "" if `node` omits it or has no such operand."""
    tensor_names = dict(zip(_ALL_OPERAND_NAMES.get(node.op_type, ()), node.inputs, strict=False))
    return tuple(tensor_names.get(operand, "") for operand in operands)


def get_quantized_operand(node: Node, operand: str) -> tuple[str, ...]:
    """Return the tensor names of `operand`, its scale and its zero point, with "" for an omitted one."""
    return get_input_names(node, operand, f"{operand}_scale", f"{operand}_zero_point")


def get_concat_operands(node: Node) -> list[tuple[str, ...]]:
    """Return the names of the values, scale and zero point of each tensor that a QLinearConcat joins."""
    return [(*node.inputs[index : index + 3], "", "")[:3] for index in range(len(_Y), len(node.inputs), 3)]


def find_indexed_tables(node: Node, index_name: str) -> list[str]:
    """Return the names of the inputs of `node` that it indexes with the tensor `index_name`."""
    pairs = (get_input_names(node, *operands) for operands in _TABLE_BY_INDEX_OPERAND.items())
    return [table for indices, table in pairs if indices == index_name]


class OpTrait(enum.Flag):
    """A property of an operator. Traits describe its first input unless stated otherwise."""

    RESHAPES = enum.auto()
    """It changes only the shape, and keeps the elements in row-major order."""
    SELECTS = enum.auto()
    """Each output element is an element of the input."""
    FILLS = enum.auto()
    """It selects input elements, and may add padding or interpolated elements."""
    EXACT = enum.auto()
    """Its result is the same under every arithmetic."""
    CONVERTS = enum.auto()
    """It is `EXACT`, but the input's scale and zero point do not describe its output."""
    READS_SHAPE = enum.auto()
    """It reads the input's shape and none of its values."""
    RETURNS_INDICES = enum.auto()
    """It returns positions, which depend only on the order of the input's values."""
    KEEPS_SHAPE = enum.auto()
    """It is elementwise, and exporters insert it between an initializer and its consumer."""

    # Each of the following selects the operators that one pass or analysis looks through. Giving one to
    # another operator changes that result: the output bits, the input quantization or the random inputs.
    LOWERS_UNCHANGED = enum.auto()
    """QDQ lowering applies it to the quantized values if both sides have equal parameters."""
    FORWARDS_INPUT_PARAMS = enum.auto()
    """A graph input takes its scale and zero point from the consumers of this operator's output."""
    FORWARDS_INDICES = enum.auto()
    """A graph input counts as indices if this operator's output is used as indices."""
    FORWARDS_SCHEME = enum.auto()
    """Inspection reports the quantization scheme of the input as that of the output."""
    BUILDS_PARAMS = enum.auto()
    """Exporters such as PyTorch's compute constant scales and zero points with it."""


_T = OpTrait
_EXACT_SELECTION = _T.SELECTS | _T.EXACT
_DATA_MOVEMENT = _EXACT_SELECTION | _T.LOWERS_UNCHANGED | _T.FORWARDS_INPUT_PARAMS | _T.FORWARDS_INDICES

OP_TRAITS: dict[str, OpTrait] = {
    "Identity": _DATA_MOVEMENT | _T.KEEPS_SHAPE | _T.FORWARDS_SCHEME | _T.BUILDS_PARAMS,
    "Reshape": _DATA_MOVEMENT | _T.RESHAPES | _T.FORWARDS_SCHEME | _T.BUILDS_PARAMS,
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _DATA_MOVEMENT | _T.RESHAPES | _T.BUILDS_PARAMS),
    "Flatten": _DATA_MOVEMENT | _T.RESHAPES,
    "Transpose": _DATA_MOVEMENT | _T.FORWARDS_SCHEME,
    **dict.fromkeys(("Expand", "Gather", "Slice", "Tile"), _DATA_MOVEMENT),
    **dict.fromkeys(
        ("DepthToSpace", "MaxPool"), _EXACT_SELECTION | _T.LOWERS_UNCHANGED | _T.FORWARDS_INPUT_PARAMS
    ),
    "Split": _EXACT_SELECTION | _T.FORWARDS_INPUT_PARAMS | _T.FORWARDS_INDICES,
    "SpaceToDepth": _EXACT_SELECTION | _T.FORWARDS_INPUT_PARAMS,
    "GatherElements": _EXACT_SELECTION | _T.FORWARDS_INDICES,
    "GatherND": _EXACT_SELECTION,
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _T.SELECTS),
    "NhwcMaxPool": _T.EXACT | _T.FORWARDS_INPUT_PARAMS,
    "Pad": _T.FILLS | _T.EXACT | _T.FORWARDS_INPUT_PARAMS | _T.FORWARDS_INDICES,
    "Resize": _T.FILLS | _T.FORWARDS_INPUT_PARAMS,
    "Cast": _T.EXACT | _T.CONVERTS | _T.KEEPS_SHAPE | _T.FORWARDS_INDICES | _T.BUILDS_PARAMS,
    "QuantizeLinear": _T.KEEPS_SHAPE,
    **dict.fromkeys(("ExtendedQuantizeLinear", "MultiThreshold"), _T.KEEPS_SHAPE),
    **dict.fromkeys(
        ("DequantizeLinear", "ExtendedDequantizeLinear"), _T.EXACT | _T.CONVERTS | _T.KEEPS_SHAPE
    ),
    **dict.fromkeys(("Equal", "Greater", "Less"), _T.EXACT | _T.CONVERTS),
    **dict.fromkeys(("Shape", "Size"), _T.EXACT | _T.CONVERTS | _T.READS_SHAPE),
    **dict.fromkeys(("ArgMax", "ArgMin"), _T.RETURNS_INDICES),
    "Clip": _T.EXACT | _T.KEEPS_SHAPE,
    "ConstantOfShape": _T.EXACT | _T.BUILDS_PARAMS,
    "Mul": _T.BUILDS_PARAMS,
    **dict.fromkeys(("Concat", "Dropout", "GlobalMaxPool", "Not", "Relu", "Where"), _T.EXACT),
    **dict.fromkeys(("If", "Loop", "Scan"), _T.EXACT),
}


def find_op_types(traits: OpTrait) -> frozenset[str]:
    """Return the operators that have at least one of `traits`."""
    return frozenset(op_type for op_type, op_traits in OP_TRAITS.items() if op_traits & traits)


RESHAPE_OPS = find_op_types(OpTrait.RESHAPES)
SELECTION_OPS = find_op_types(OpTrait.SELECTS)
DATA_MOVEMENT_OPS = find_op_types(OpTrait.SELECTS | OpTrait.FILLS)
EXACT_OPS = find_op_types(OpTrait.EXACT)
SHAPE_QUERY_OPS = find_op_types(OpTrait.READS_SHAPE)
