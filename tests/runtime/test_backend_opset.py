"""The opset version that `qrun.backend.run_node` selects."""

import numpy as np
import onnx
import pytest
from onnx import helper

import qrun.backend


@pytest.mark.parametrize("domain", ["", "ai.onnx.ml", "ai.onnx.preview.training", "com.microsoft"])
def test_the_default_opset_covers_every_schema_of_the_domain(domain):
    versions = [schema.since_version for schema in onnx.defs.get_all_schemas() if schema.domain == domain]
    assert qrun.backend._get_latest_opset(domain) == max(versions, default=1)


def test_run_node_defaults_to_the_latest_opset_and_accepts_an_older_one():
    node = helper.make_node("Softmax", ["x"], ["y"])
    x = np.zeros((1, 2, 2), np.float32)
    # Before opset 13, Softmax normalizes over all axes but the first.
    assert qrun.backend.run_node(node, [x])[0].ravel().tolist() == [0.5] * 4
    assert qrun.backend.run_node(node, [x], opset_version=11)[0].ravel().tolist() == [0.25] * 4
