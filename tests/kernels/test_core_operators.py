"""Elementwise, shape, reduction, normalization and pooling operators against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support.ort_oracle import assert_node_matches_ort, make_array_generators, make_case

normal, integers = make_array_generators()
INT64_MAX = 2**63 - 1
IMAGE, EMPTY = normal(2, 4, 3, 6), normal(2, 0, 3)
CHANNELS = [normal(4), normal(4), normal(4), np.abs(normal(4))]
TEXT = np.array([["a", "bb"], ["", "é"]], object)
SPECIAL = np.float32([0, -0.0, 1.5, -2.5, 1e-5, 1e20, 314.15926, np.inf, -np.inf, np.nan])

EXACT_CASES = [
    *(
        make_case(op, IMAGE, normal(4, 1, 6), opset=7)
        for op in ("Add", "Sub", "Mul", "Div", "Less", "Greater")
    ),
    *(make_case(op, normal(), normal()) for op in ("Add", "Pow", "Max", "Equal")),
    *(
        make_case(op, SPECIAL)
        for op in ("Abs", "Neg", "Floor", "Ceil", "Round", "Relu", "IsNaN", "LeakyRelu")
    ),
    *(
        make_case(op, EMPTY)
        for op in ("Relu", "Erf", "Softmax", "LogSoftmax", "Hardmax", "Transpose", "Size")
    ),
    *(make_case(op, integers(9)) for op in ("Abs", "Neg", "Sign", "Relu")),
    *(make_case(op, IMAGE) for op in ("Sigmoid", "GlobalMaxPool", "ThresholdedRelu")),
    *(
        make_case("Div", integers(90, dtype=t), integers(n, dtype=t) | 1)
        for t in (np.int32, np.int64)
        for n in (1, 90)
    ),
    make_case("Add", EMPTY, normal(3)),
    make_case("Mul", integers(9, dtype=np.uint8), integers(9, dtype=np.uint8)),
    make_case("Max", SPECIAL, SPECIAL[::-1], np.float32(1)),
    make_case("Min", integers(3, 1), integers(4), integers()),
    make_case("Pow", normal(5), np.float32([[2]])),
    make_case("Pow", IMAGE, np.int64(3)),
    make_case("Pow", np.int64([3, -2, 1, -1, -1, 2]), np.int64([20, 5, -3, -3, -2, -1])),
    make_case("Clip", IMAGE, opset=6, min=-1.0),
    make_case("Clip", integers(9, dtype=np.int8), None, np.int8(3)),
    make_case("PRelu", IMAGE, normal(4, 1, 1), opset=7),
    make_case("Where", np.array([True, False]), TEXT, TEXT.T),
    make_case("Hardmax", IMAGE, opset=11),
    make_case("Cast", SPECIAL, to=TensorProto.STRING),
    make_case("Cast", np.int64([-(2**63), 7]), to=TensorProto.STRING),
    make_case("Cast", np.array(["9007199254740993", "-4", "100.5"], object), to=TensorProto.INT64),
    make_case("Cast", np.array(["1E8", "-inf", "NaN", "+INF"], object), to=TensorProto.FLOAT),
    make_case("Cast", SPECIAL, to=TensorProto.BOOL),
    make_case("Cast", IMAGE * 9, to=TensorProto.INT8),
    make_case("Cast", integers(20) * 99, to=TensorProto.UINT8),
    make_case("Cast", integers(20) * 1999, to=TensorProto.FLOAT16),
    make_case("Dropout", IMAGE, opset=7, ratio=0.3),
    make_case("Reshape", EMPTY, [0, 3, 0], allowzero=1),
    make_case("Reshape", EMPTY, [-1, 6]),
    make_case("Reshape", normal(1, 1), np.int64([])),
    make_case("Flatten", IMAGE, axis=4, opset=9),
    make_case("Squeeze", normal(1, 3, 1), opset=11, axes=[-1]),
    make_case("Squeeze", normal(1, 3, 1)),
    make_case("Unsqueeze", normal(3), opset=11, axes=[-1, 0]),
    make_case("Concat", EMPTY, normal(2, 2, 3), axis=-2, fed_indices=(0, 1)),
    make_case("Split", IMAGE, opset=11, axis=-1, split=[1, 0, 5], outputs=3),
    make_case("Split", IMAGE, opset=7, axis=1, outputs=2),
    make_case("Slice", IMAGE, opset=9, starts=[1, -2], ends=[INT64_MAX, -1]),
    make_case("Slice", EMPTY, [-1], [-INT64_MAX], [1], [-1]),
    make_case("Expand", normal(3, 1), [2, 1, 0]),
    make_case("Tile", IMAGE, [1, 2, 0, 3]),
    make_case("Tile", TEXT, [2, 3]),
    make_case("Pad", IMAGE, opset=7, pads=[0, 0, 1, -1, 0, 0, -2, 3], value=1.5),
    make_case("Pad", EMPTY, [0, 1, 0, 0, 1, 0]),
    make_case("Gather", TEXT[0], np.int64(-1)),
    make_case("Gather", IMAGE, np.int32([[-1]]), axis=2, fed_indices=(0, 1)),
    make_case("Gather", IMAGE, np.int64([]), axis=1),
    make_case("ConstantOfShape", np.int64([])),
    make_case("DepthToSpace", IMAGE, opset=7, blocksize=2),
    make_case("ReduceMax", integers(3, 4, dtype=np.int8), [0]),
    make_case("ReduceMean", integers(5, 3), [1]),
    make_case("ReduceProd", integers(5, 3), [1]),
    make_case("ReduceSum", EMPTY, [0]),
    make_case("ArgMin", integers(4, 30) // 20, axis=1, select_last_index=1),
]

REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
APPROXIMATE_CASES = [
    *(make_case(op, IMAGE) for op in ("Exp", "Erf", "Sin", "Cos", "Tanh", "Elu", "Selu", "Celu", "Softsign")),
    *(make_case(op, IMAGE) for op in ("HardSigmoid", "HardSwish", "Gelu", "GlobalAveragePool", "Reciprocal")),
    *(make_case(op, IMAGE, opset=11, axis=axis) for op in ("Softmax", "LogSoftmax") for axis in (1, -2)),
    *(make_case(f"Reduce{op}", np.abs(IMAGE), opset=11, axes=[-1, 0], keepdims=0) for op in REDUCTIONS),
    *(make_case(f"Reduce{op}", np.abs(normal())) for op in REDUCTIONS),
    make_case("Softmax", normal(3, 40, dtype=np.float64)),
    make_case("LogSoftmax", np.float32([[1, 1, 1], [0, 0, -np.inf]])),
    make_case("Pow", np.abs(IMAGE), normal(6)),
    make_case("Mean", IMAGE, normal(6), normal()),
    make_case("LayerNormalization", IMAGE, normal(3, 6), axis=2, outputs=3),
    make_case("InstanceNormalization", IMAGE, *CHANNELS[:2], opset=7),
    make_case("BatchNormalization", IMAGE, *CHANNELS, opset=9),
    make_case("BatchNormalization", IMAGE, *np.abs(normal(4, 4, 3, 6)), opset=7, spatial=0),
    make_case("BatchNormalization", normal(5), *np.abs(normal(4, 1))),
    make_case("GroupNormalization", IMAGE, *CHANNELS[:2], num_groups=2),
    make_case("GlobalLpPool", IMAGE, p=3),
    *(
        make_case(
            op, normal(1, 2, 20, 16), kernel_shape=[9, 11], strides=[2, 3], pads=[4, 0, 1, 5], ceil_mode=1
        )
        for op in ("MaxPool", "AveragePool", "LpPool")
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), EXACT_CASES)
def test_equal_to_onnx_runtime(backend, op_type, inputs, options):
    assert_node_matches_ort(backend, op_type, inputs, options)


@pytest.mark.parametrize(("op_type", "inputs", "options"), APPROXIMATE_CASES)
def test_close_to_onnx_runtime(backend, op_type, inputs, options):
    assert_node_matches_ort(backend, op_type, inputs, options, 3e-6)
