"""Expected counts are the iteration counts of each operator's naive loop nest."""

import numpy as np
import pytest
from onnx import parser

import qrun
from qrun.analysis.profiling.profile import profile_session
from tests.support.model_builder import make_single_node_model


def make_ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def profile_mac_count(model, feeds):
    sessions = (qrun.Session(model, backend) for backend in ("numpy", "native"))
    (count,) = {profile_session(session, feeds, repeats=1, warmup=0).macs for session in sessions}
    return count


MICROSOFT_DOMAIN = {"domain": "com.microsoft"}
QKV_INPUTS = [make_ones(2, 3, 8), make_ones(2, 5, 8), make_ones(2, 5, 8)]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"),
    [
        (
            "Conv",
            [make_ones(2, 4, 7, 7), make_ones(6, 2, 3, 3)],
            {"group": 2, "strides": [2, 2]},
            2 * 6 * 9 * 2 * 9,
        ),
        ("ConvTranspose", [make_ones(1, 4, 5), make_ones(4, 3, 2)], {"strides": [2]}, 4 * 5 * 3 * 2),
        ("MatMul", [make_ones(2, 1, 3, 4), make_ones(5, 4, 6)], {}, 10 * 3 * 4 * 6),
        ("MatMul", [make_ones(4), make_ones(4)], {}, 4),
        ("Gemm", [make_ones(4, 3), make_ones(5, 4)], {"transA": 1, "transB": 1}, 3 * 4 * 5),
        ("MatMulInteger", [make_ones(3, 4, dtype=np.uint8), make_ones(4, 5, dtype=np.int8)], {}, 3 * 4 * 5),
        (
            "Einsum",
            [make_ones(2, 3, 4), make_ones(2, 4, 5)],
            {"equation": "...ij,...jk->...ik"},
            2 * 3 * 4 * 5,
        ),
        ("Einsum", [make_ones(3, 4), make_ones(4, 5)], {"equation": "ij,jk"}, 3 * 4 * 5),
        ("Einsum", [make_ones(3, 4)], {"equation": "ij->ji"}, 0),
        (
            "GRU",
            [make_ones(7, 2, 3), make_ones(1, 15, 3), make_ones(1, 15, 5)],
            {"hidden_size": 5},
            7 * 2 * 15 * (3 + 5),
        ),
        (
            "Attention",
            [make_ones(2, 4, 3, 8), make_ones(2, 2, 5, 8), make_ones(2, 2, 5, 6)],
            {"opset": 23},
            8 * 15 * (8 + 6),
        ),
        ("MultiHeadAttention", QKV_INPUTS, {**MICROSOFT_DOMAIN, "num_heads": 2}, 2 * 3 * 5 * 8 * 2),
        (
            "Attention",
            [make_ones(2, 3, 5), make_ones(5, 24), make_ones(24)],
            {**MICROSOFT_DOMAIN, "num_heads": 2},
            6 * 5 * 24 + 2 * 9 * 8 * 2,
        ),
        (
            "MatMulNBits",
            [make_ones(3, 32), make_ones(5, 1, 16, dtype=np.uint8), make_ones(5)],
            {**MICROSOFT_DOMAIN, "K": 32, "N": 5, "bits": 4, "block_size": 32},
            3 * 32 * 5,
        ),
        ("QuantizeLinear", [make_ones(9), make_ones()], {}, 0),
    ],
)
def test_macs_of_one_node(op_type, inputs, attributes, expected):
    assert profile_mac_count(*make_single_node_model(op_type, inputs, **attributes)) == expected


def test_a_loop_counts_every_iteration_of_its_body():
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        main (float[3,3] x, int64 trips) => (float[3,3] y) {
            y = Loop (trips, , x) <body = step (int64 i, bool go, float[3,3] a) => (bool on, float[3,3] b) {
                on = Identity(go)
                b = MatMul(a, x)
            }>
        }""")
    assert profile_mac_count(model, {"x": make_ones(3, 3), "trips": np.array(5)}) == 5 * 27
