"""ConvTranspose with non-finite inputs and weights, against the operator's definition as a scatter."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrun
from tests.support.model_builder import make_single_node_model, run_qrun
from tests.support.ort_oracle import run_ort


def compute_scatter_reference(x, w, bias, strides, dilations, pads, output_padding, group):
    """Add the product of each input element and each tap to the one output element that it reaches."""
    rank, filter_count = x.ndim - 2, w.shape[1]
    sizes = (np.array(x.shape[2:]) - 1) * strides + (np.array(w.shape[2:]) - 1) * dilations + 1
    y = np.zeros((len(x), filter_count * group, *(sizes + output_padding)), np.float32)
    with np.errstate(invalid="ignore"):
        for channel, *position in np.ndindex(*x.shape[1:]):
            first = channel // (x.shape[1] // group) * filter_count
            for tap in np.ndindex(*w.shape[2:]):
                target = np.multiply(position, strides) + np.multiply(tap, dilations)
                product = np.outer(x[:, channel, *position], w[channel, :, *tap])
                y[:, first : first + filter_count, *target] += product
    crop = [slice(pads[axis], y.shape[2 + axis] - pads[rank + axis]) for axis in range(rank)]
    return y[:, :, *crop] + bias.reshape(-1, *[1] * rank)


def generate_case(seed):
    """Return the inputs and attributes. The values are small integers, so every summation order is exact."""
    rng = np.random.default_rng(seed)
    rank, group = int(rng.integers(1, 3)), int(rng.integers(1, 3))
    strides = rng.integers(1, 5, rank)
    attributes = {
        "strides": strides.tolist(),
        "dilations": rng.integers(1, 4, rank).tolist(),
        "pads": rng.integers(0, 2, 2 * rank).tolist(),
        "output_padding": rng.integers(0, strides).tolist(),
        "group": group,
    }
    shapes = [(2, 2 * group, *rng.integers(3, 6, rank)), (2 * group, 3, *rng.integers(1, 6, rank)), 3 * group]
    return [rng.choice(np.float32([-3, -2, -1, 1, 2, 3]), shape) for shape in shapes], attributes


@pytest.mark.parametrize("seed", range(24))
def test_non_finite_values_affect_only_the_outputs_that_they_reach(backend, seed):
    inputs, attributes = generate_case(seed)
    rng = np.random.default_rng(seed)
    operand = inputs[seed % 3 == 2]
    operand.flat[rng.integers(0, operand.size, 2)] = np.inf, rng.choice([-np.inf, np.nan])
    model, feeds = make_single_node_model(
        "ConvTranspose", inputs, fed_indices=(0, 1) if seed % 2 else (0,), **attributes
    )
    (actual,) = run_qrun(model, feeds, backend)
    assert_array_equal(actual, compute_scatter_reference(*inputs, **attributes), strict=True)


def test_an_infinite_input_matches_onnx_runtime(backend):
    x = np.float32([[[1, np.inf, 2, 3]]])
    model, feeds = make_single_node_model("ConvTranspose", [x, np.float32([[[1, 2, 3]]])], strides=[2])
    assert_array_equal(run_qrun(model, feeds, backend)[0], run_ort(model, feeds)[0], strict=True)


@pytest.mark.parametrize("fed_indices", [(0,), (0, 1)])
@pytest.mark.parametrize("seed", range(4))
def test_finite_weights_run_as_compiled_code_at_every_input_size(seed, fed_indices):
    (x, w, bias), attributes = generate_case(seed)
    session = qrun.Session(
        make_single_node_model("ConvTranspose", [x, w, bias], fed_indices=fed_indices, **attributes)[0]
    )
    for repeat_count in (1, 2, 3):
        inputs = [np.repeat(x, repeat_count, -1), w, bias]
        timings = []
        actual = session.run(
            make_single_node_model("ConvTranspose", inputs, fed_indices=fed_indices)[1], timings=timings
        )["y0"]
        assert_array_equal(actual, compute_scatter_reference(*inputs, **attributes), strict=True)
        assert {timing.backend for timing in timings} == {"native"}
