"""Small float models that quantize badly, and checks of repaired models with ONNX Runtime."""

import numpy as np
import onnx

from qrun.analysis.repair.repair import repair
from tests.analysis.sensitivity.models import FloatModelBuilder, make_feeds, measure_ort_sqnr

CHANNEL_GAINS = np.float32([50, 1, 1.5, 1, 2, 1, 1, 1.5])


def make_imbalanced_cnn(activation="Relu", opset=17, pool=False):
    """Return a CNN whose first layer has one very large channel, which a depthwise layer scales back."""
    builder = FloatModelBuilder(["n", 3, 8, 8])
    x = builder.add_conv("stem", "x", (3, 8))
    builder.constants["stem_w"] *= CHANNEL_GAINS.reshape(-1, 1, 1, 1)
    if activation == "HardSwish":
        x = builder.add_node("Mul", "swish", x, builder.add_node("HardSigmoid", "gate", x, alpha=1 / 6))
    else:
        x = builder.add_node(activation, "relu", x)
    if pool:
        x = builder.add_node("MaxPool", "pool", x, kernel_shape=[1, 1])
    weights = builder.add_weights("depthwise", (8, 1, 3, 3), 9)
    builder.constants[weights] /= CHANNEL_GAINS.reshape(-1, 1, 1, 1)
    x = builder.add_node("Conv", "depthwise", x, weights, builder.add_bias("depthwise", 8), group=8)
    return builder.build_model(builder.add_conv("head", x, (8, 6), 1), ["n", 6, 6, 6], opset)


def make_imbalanced_mlp():
    """Return an MLP with one hidden unit that is 300 times as large as the others."""
    builder = FloatModelBuilder(["n", 32])
    x = builder.add_node("Relu", "relu", builder.add_dense("hidden", "x", 32, 32))
    y = builder.add_dense("head", x, 32, 16)
    builder.constants["hidden_w"][:, 0] *= 300
    builder.constants["head_w"][0] /= 300
    return builder.build_model(y, ["n", 16])


def run_repair(reference, quantized, **options):
    """Repair on 16 samples, and require a valid model with the interface of `quantized`."""
    result = repair(reference, quantized, make_feeds(reference, 16, seed=2), backend="numpy", **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.model.graph.input == quantized.graph.input
    assert result.model.graph.output == quantized.graph.output
    return result


def measure_unseen_sqnr(reference, model):
    """Return the SQNR that ONNX Runtime gives on samples that neither calibrated nor repaired `model`."""
    return measure_ort_sqnr(reference, model, make_feeds(reference, 16, seed=3))


def count_operators(model, op_type):
    return sum(node.op_type == op_type for node in model.graph.node)


def list_methods(result):
    return {change.method for change in result.changes}
