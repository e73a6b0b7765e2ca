"""Linear classifiers with integer-valued weights and samples, whose scores NumPy computes exactly."""

import numpy as np
from onnx import helper

from tests.support.cli_runner import make_value_info, save_model

FEATURE_COUNT = 6
CLASS_COUNT = 8


def save_classifier(path, weights, batch_size="batch", input_name="x"):
    return save_model(
        path,
        [helper.make_node("MatMul", [input_name, "weights"], ["logits"])],
        [make_value_info(input_name, np.float32, [batch_size, weights.shape[0]])],
        [make_value_info("logits", np.float32, [batch_size, weights.shape[1]])],
        {"weights": weights.astype(np.float32)},
    )


def save_classification_case(directory, sample_count=60, batch_size="batch"):
    """Write float.onnx, coarse.onnx, x.npy and y.npy. Return the targets and both models' scores."""
    rng = np.random.default_rng(0)
    weights = rng.integers(-40, 40, (FEATURE_COUNT, CLASS_COUNT))
    coarse_weights = np.round(weights / 32) * 32
    samples = rng.integers(-9, 9, (sample_count, FEATURE_COUNT)).astype(np.float32)
    targets = (samples @ weights + rng.normal(0, 200, (sample_count, CLASS_COUNT))).argmax(axis=1)
    save_classifier(directory / "float.onnx", weights, batch_size)
    save_classifier(directory / "coarse.onnx", coarse_weights, batch_size)
    np.save(directory / "x.npy", samples)
    np.save(directory / "y.npy", targets)
    return targets, samples @ weights, samples @ coarse_weights
