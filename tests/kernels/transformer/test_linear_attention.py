"""Chunked LinearAttention against onnx.reference."""

from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator

from tests.support.model_builder import make_single_node_model, run_qrun
from tests.support.ort_oracle import make_array_generators

draw_normal, _ = make_array_generators()


def test_linear_attention_in_chunks_matches_the_reference(backend, monkeypatch):
    inputs = [
        draw_normal(2, 7, 8) / 4,
        draw_normal(2, 7, 4) / 4,
        draw_normal(2, 7, 6),
        None,
        -abs(draw_normal(2, 7, 2)),
        draw_normal(2, 7, 1),
    ]
    model, feeds = make_single_node_model(
        "LinearAttention", inputs, opset=29, outputs=3, q_num_heads=4, kv_num_heads=2
    )
    monkeypatch.setattr("qrun.kernels.transformer.linear_attention._MAX_CHUNK_STATE_ELEMENTS", 3 * 24)
    for actual, expected in zip(
        run_qrun(model, feeds, backend), ReferenceEvaluator(model).run(None, feeds), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
