"""Minimal reproducers of defects that the fuzzer in tests/fuzz found."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrun
from tests.support.model_builder import make_single_node_model


@pytest.mark.parametrize("input_count", [1, 2, 3])
@pytest.mark.parametrize("axis", [0, 1])
def test_concat_traces_inputs_that_are_all_empty_along_the_axis(axis, input_count):
    inputs = [np.zeros((0, 3) if axis == 0 else (3, 0), np.float32)] * input_count
    model, feeds = make_single_node_model("Concat", inputs, fed_indices=range(input_count), axis=axis)
    assert_array_equal(qrun.Session(model).run(feeds)["y0"], np.concatenate(inputs, axis), strict=True)
