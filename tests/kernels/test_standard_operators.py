"""Old opsets, dtypes, attribute combinations and errors that ONNX's node tests omit."""

import numpy as np
import pytest
from onnx import TensorProto

from qrun import QrunError
from tests.support.model_builder import make_single_node_model, run_qrun
from tests.support.ort_oracle import assert_node_matches_ort, make_array_generators, make_case

normal, integers = make_array_generators()
X, EMPTY = normal(3, 4, 5), normal(2, 0, 3)
TEXT = np.array([["b", "a", ""], ["a", "é", "b"]], object)
INDICES = integers(2, 4, 3, dtype=np.int64) % 8 - 4
PAIRS = integers(6, 2, dtype=np.int64) % 6 - 3
BOXES, SCORES = np.abs(normal(2, 60, 4)), np.rint(normal(2, 3, 60))

EXACT_CASES = [
    *(
        make_case("Range", *np.array(v, t), fed_indices=(0, 1, 2))
        for t in (np.int16, np.int32, np.int64, np.float32)
        for v in ((1, 12, 4), (9, -3, -3), (5, 2, 1))
    ),
    *(
        make_case("CumSum", x, np.int32(-2), exclusive=e, reverse=r)
        for x in (X, integers(3, 4), EMPTY)
        for e in (0, 1)
        for r in (0, 1)
    ),
    *(make_case("Trilu", X, np.int64(k), upper=u) for k in (-9, -1, 2, 2**40) for u in (0, 1)),
    make_case("EyeLike", X[0], k=-1, dtype=TensorProto.INT64),
    make_case("OneHot", np.float32([[1.7, -1], [9, -4]]), np.float32([3]), np.float32([2, 5]), axis=1),
    make_case("OneHot", np.int64([0, 2]), np.int64(3), TEXT[0, :2]),
    *(make_case("GatherElements", X, INDICES, axis=axis) for axis in (1, -1)),
    make_case("GatherElements", TEXT, np.int32([[1, -1]]), axis=1),
    make_case("GatherND", X, PAIRS),
    make_case("GatherND", TEXT, np.int64([1, 1])),
    make_case("GatherND", X, PAIRS.reshape(3, 2, 2), batch_dims=1),
    make_case("GatherND", X, PAIRS[:0]),
    *(make_case("ScatterND", X, PAIRS, normal(6, 5), reduction=r) for r in ("add", "mul", "max", "min")),
    *(
        make_case("ScatterElements", X, INDICES, normal(2, 4, 3), axis=2, reduction=r)
        for r in ("none", "add", "mul", "max")
    ),
    make_case("ScatterND", X, PAIRS[:0], normal(0, 5)),
    make_case("ScatterND", TEXT, np.int64([[0, 2]]), TEXT[1, 1:2]),
    make_case("Scatter", X, INDICES, normal(2, 4, 3), axis=1, opset=9),
    make_case("Compress", X, np.array([True, False, True]), axis=-1),
    *(make_case("NonZero", x) for x in (X > 0, np.rint(X), EMPTY)),
    make_case("ReverseSequence", X, np.int64([4, 1, 2]), batch_axis=0, time_axis=1),
    *(
        make_case("TopK", x, np.int64([k]), largest=flag, axis=0, outputs=2)
        for x in (np.rint(normal(90, 3)), integers(90, 3))
        for k in (0, 1, 7, 90)
        for flag in (0, 1)
    ),
    make_case("TopK", X, k=2, opset=9, outputs=2),
    *(make_case("Unique", x, sorted=s, outputs=4) for x in (np.rint(X), TEXT) for s in (0, 1)),
    *(
        make_case("Unique", integers(2, 20, dtype=np.int64) % 3 - 1, axis=-1, sorted=s, outputs=4)
        for s in (0, 1)
    ),
    *(
        make_case("Mod", integers(9, dtype=t), integers(9, dtype=t) | 1, fmod=f)
        for t in (np.int8, np.int64)
        for f in (0, 1)
    ),
    make_case("Mod", X, normal(5), fmod=1),
    *(
        make_case("BitShift", integers(9, dtype=np.uint32), np.arange(0, 27, 3, np.uint32), direction=d)
        for d in ("LEFT", "RIGHT")
    ),
    make_case("Shrink", integers(20), bias=1.5, lambd=10.0),
    make_case("CenterCropPad", X, np.int64([7, 1]), axes=[-2, 2]),
    make_case(
        "Col2Im",
        integers(2, 12, 12, dtype=np.float32),
        np.int64([6, 7]),
        np.int64([2, 3]),
        strides=[2, 2],
        dilations=[1, 2],
        pads=[1, 1, 1, 1],
    ),
    *(
        make_case(
            "NonMaxSuppression",
            BOXES,
            SCORES,
            np.int64([9]),
            np.float32([0.2]),
            threshold,
            center_point_box=c,
        )
        for c in (0, 1)
        for threshold in (None, np.float32([1]))
    ),
    make_case("NonMaxSuppression", BOXES, SCORES),
    *(
        make_case("MelWeightMatrix", *np.int64([bands, length, 16000]), *np.float32([low, 7600]))
        for bands, length, low in ((80, 400, 0), (12, 64, 125))
    ),
]

HEADS = [normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6)]
APPROXIMATE_CASES = [
    *(make_case(op, np.tanh(X)) for op in ("Asin", "Acos", "Atan", "Tan", "Sinh", "Cosh", "Asinh")),
    *(make_case(op, np.float32([-200, -20, -1, 0, 1, 20, 200])) for op in ("Softplus", "Mish")),
    *(make_case("LRN", normal(2, 4, 3, 3), size=size, alpha=0.3) for size in (1, 3, 11)),
    *(make_case("LpNormalization", X * (X[:, :1] > 0), p=p, axis=1) for p in (1, 2)),
    make_case("MeanVarianceNormalization", X, axes=[0, 2], opset=9),
    *(
        make_case("Det", x)
        for x in (normal(3, 4, 4), np.float32([[0, 1], [0, 2]]), np.float32([[0, 1], [1, 0]]))
    ),
    *(
        make_case("Einsum", *(normal(*shape) for shape in shapes), equation=equation)
        for equation, *shapes in (
            ("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
            ("ij,kl,jk->li", (2, 3), (4, 5), (3, 4)),
            ("...ij, ...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
            ("iji->j", (3, 2, 3)),
            ("ba", (2, 3)),
            ("i,j", (2,), (3,)),
            ("ij,ij->", (2, 3), (2, 3)),
            ("ab,cd->c", (2, 3), (4, 5)),
            (",i->i", (), (3,)),
            ("ij,jk", (2, 0), (0, 3)),
        )
    ),
    make_case("Einsum", integers(2, 3), integers(3, 4), equation="ij,jk->ki"),
    make_case("STFT", normal(2, 40), np.int64(5), None, np.int64(16)),
    *(
        make_case(op, np.int64(9), periodic=p)
        for op in ("HannWindow", "HammingWindow", "BlackmanWindow")
        for p in (0, 1)
    ),
    make_case("Attention", *HEADS, normal(3, 5), softcap=2.0, scale=0.3, opset=23),
    make_case(
        "Attention",
        *HEADS,
        normal(2, 1, 3, 7) > -2,
        normal(2, 2, 2, 8),
        normal(2, 2, 2, 6),
        fed_indices=range(6),
        outputs=3,
        opset=23,
    ),
    make_case(
        "RotaryEmbedding",
        HEADS[0],
        normal(9, 2),
        normal(9, 2),
        np.int64([[0, 8, 3], [4, 5, 6]]),
        fed_indices=(0, 3),
        rotary_embedding_dim=4,
        interleaved=1,
        opset=23,
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), EXACT_CASES)
def test_same_bits_as_onnx_runtime(op_type, inputs, options, backend):
    assert_node_matches_ort(backend, op_type, inputs, options)


@pytest.mark.parametrize(("op_type", "inputs", "options"), APPROXIMATE_CASES)
def test_close_to_onnx_runtime(op_type, inputs, options, backend):
    assert_node_matches_ort(backend, op_type, inputs, options, 2e-5)


OVERSIZED_DIMENSION = np.int64(2**40)
ERROR_CASES = [
    ("delta is 0", make_case("Range", *np.int64([0, 5, 0]))),
    ("too large", make_case("Range", np.int64(0), OVERSIZED_DIMENSION, np.int64(1))),
    ("has no end", make_case("Range", *np.float32([0, np.inf, 1]))),
    ("too large", make_case("OneHot", INDICES, OVERSIZED_DIMENSION, np.float32([0, 1]))),
    ("too large", make_case("Resize", X, None, np.float32([1, 1e9, 1e9]))),
    ("too large", make_case("RandomNormal", shape=[2**40])),
    ("too large", make_case("DFT", X[..., :2], OVERSIZED_DIMENSION)),
    ("too large", make_case("HannWindow", OVERSIZED_DIMENSION)),
    ("scale of axis 2 is nan", make_case("Resize", X, None, np.float32([1, 1, np.nan]))),
    ("both scales and sizes, or neither", make_case("Resize", X)),
    ("mode is 'area'", make_case("Resize", X, None, np.float32([1, 1, 2]), mode="area")),
    ("index -4 is out of range for axis 0", make_case("GatherElements", X, INDICES)),
    ("index 4 is out of range for axis 1", make_case("GatherND", X, np.int64([[0, 4]]))),
    (r"give it \[6, 5\]", make_case("ScatterND", X, PAIRS, normal(6, 1))),
    ("K is 6", make_case("TopK", X, np.int64([6]))),
    ("by zero", make_case("Mod", integers(2), np.int32([1, 0]))),
    ("does not fit a tensor of rank 3", make_case("Einsum", X, equation="ij")),
    ("output term", make_case("Einsum", X, equation="ijk->x")),
    ("do not broadcast", make_case("Einsum", X, X, equation="ijk,jik->")),
    ("same width", make_case("BitCast", X, to=TensorProto.INT16, opset=26)),
    ("head count must divide", make_case("Attention", HEADS[0][:, :3], *HEADS[1:], opset=23)),
    (
        "out of range",
        make_case("RotaryEmbedding", HEADS[0], normal(9, 4), normal(9, 4), np.full((2, 3), 9), opset=23),
    ),
    ("values below 8", make_case("Pack", np.uint8([8]), bits=3, opset=29)),
    (
        r"x as uint8\[18\]",
        make_case("DequantizePacked", np.uint8([0]), format="gguf:q4_0", shape=[32], opset=29),
    ),
    ("onnx.reference cannot run it", make_case("RegexFullMatch", TEXT, pattern="(")),
]


@pytest.mark.parametrize(
    ("message", "op_type", "inputs", "options"), [(m, *c.values) for m, c in ERROR_CASES]
)
def test_errors_name_node_and_cause(message, op_type, inputs, options, backend):
    with pytest.raises(QrunError, match=f"node 'node'(?s:.*){message}"):
        run_qrun(*make_single_node_model(op_type, inputs, **options), backend)
