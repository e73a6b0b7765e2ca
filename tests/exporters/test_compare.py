"""`compare` on one network as each quantization tool exports it."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import qrun

MODEL_DIRECTORY = Path(__file__).with_name("models")
SAMPLES = [{"x": x} for x in np.load(MODEL_DIRECTORY / "inputs.npy")]
MODEL_NAMES = sorted(path.stem for path in MODEL_DIRECTORY.glob("*.onnx") if path.stem != "float")
QUANTIZER_OP_TYPES = ("QuantizeLinear", "DequantizeLinear", "Quant")


def compare_with_float(model, **options):
    return qrun.compare(MODEL_DIRECTORY / "float.onnx", model, SAMPLES, backend="numpy", **options)


def scale_input_quantizer(model, layer, factor):
    """Multiply the scale of the quantizer before `layer` by `factor`, and return the new scale's name."""
    producers = {name: node for node in model.graph.node for name in node.output}
    node = producers[layer.input[0]]
    quantizer_nodes = []
    while not quantizer_nodes or quantizer_nodes[-1].op_type == "DequantizeLinear":
        quantizer_nodes += [node] * (node.op_type in QUANTIZER_OP_TYPES)
        node = producers.get(node.input[0])
    model.graph.initializer.append(numpy_helper.from_array(np.float32(factor), "factor"))
    multiply = onnx.helper.make_node("Mul", [quantizer_nodes[-1].input[1], "factor"], ["faulty_scale"])
    for node in quantizer_nodes:
        node.input[1] = "faulty_scale"
    model.graph.node.insert(list(model.graph.node).index(quantizer_nodes[-1]), multiply)
    return "faulty_scale"


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_quantizer_is_ranked(name):
    result = compare_with_float(MODEL_DIRECTORY / f"{name}.onnx", keep_float=1000)
    assert (
        result.matching.matched_layers == result.matching.layers == (3 if name == "pytorch_qat_fake" else 4)
    )
    assert not [note for note in result.notes if "not ranked" in note]
    assert not {node.op_type for node in result.repair.model.graph.node}.intersection(QUANTIZER_OP_TYPES)


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.parametrize("layer_index", [1, 2])
@pytest.mark.parametrize(("factor", "cause"), [(1 / 16, "narrow"), (40, "wide")])
def test_a_wrong_activation_scale_ranks_first(name, layer_index, factor, cause):
    model = onnx.load(MODEL_DIRECTORY / f"{name}.onnx")
    layer = [node for node in model.graph.node if node.op_type.startswith("Conv")][layer_index]
    # With 16 bits, a range must be 256 times wider to lose as much.
    scale = scale_input_quantizer(model, layer, factor * (256 if "16bit" in name and factor > 1 else 1))
    first = compare_with_float(model).quantizers[0]
    assert (first.scale_tensor, first.kind, first.cause) == (scale, "activation", cause)
