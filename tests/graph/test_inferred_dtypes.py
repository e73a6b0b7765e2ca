"""The dtypes that loading infers and keeps on the graph."""

import pickle

import numpy as np
import onnx.parser

from qrun.analysis.inspection.overflow_hazards import find_hazards
from qrun.onnx_io.load import load_graph

HEADER = '<ir_version: 10, opset_import: ["": 21, "custom": 1]>'
BRANCHING_MODEL = """
main (int8[2] x, bool flag) => (float[2] y) {
    moved = Identity(x)
    opaque = custom.Unknown(x)
    y = If(flag) <
        then_branch = first () => (float[2] a) { negated = Neg(moved) a = Cast<to = 1>(negated) },
        else_branch = second () => (float[2] b) { b = Cast<to = 1>(opaque) }
    >
}"""


def load_text(text):
    return load_graph(onnx.parser.parse_model(HEADER + text))


def test_graph_and_subgraphs_keep_known_dtypes_through_pickling():
    loaded = load_text(BRANCHING_MODEL)
    for graph in (loaded, pickle.loads(pickle.dumps(loaded))):
        branches = graph.producers["y"].subgraphs
        assert graph.dtypes == {"x": np.int8, "flag": np.bool_, "moved": np.int8}
        assert branches["then_branch"].dtypes == {"moved": np.int8, "negated": np.int8, "a": np.float32}
        assert branches["else_branch"].dtypes == {"b": np.float32}


def test_hazards_use_the_dtype_of_an_intermediate_tensor():
    model = """
    main (DTYPE[1, 2] x) => (int32[1, 1] y) <int8[2, 1] w = {127, 127}> {
        moved = Identity(x)
        y = MatMulInteger(moved, w)
    }"""
    # 2 * 255 * 127 exceeds int16, and only uint8 activations use the saturating instruction.
    hazards = find_hazards(load_text(model.replace("DTYPE", "uint8")))
    assert [hazard.kind for hazard in hazards] == ["avx2-saturation"]
    assert find_hazards(load_text(model.replace("DTYPE", "int8"))) == []
