"""`vectors` and `locate` on one network as each quantization tool exports it."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import qrun
from tests.support.ort_oracle import run_ort

MODEL_DIRECTORY = Path(__file__).with_name("models")
FEEDS = {"x": np.load(MODEL_DIRECTORY / "inputs.npy")[0]}
MODEL_NAMES = sorted(path.stem for path in MODEL_DIRECTORY.glob("*.onnx") if path.stem != "float")
# Eager-mode QAT leaves the weights of a ConvTranspose in float until the model is converted.
FLOAT_LAYERS = {"pytorch_qat_fake": ["/module/transposed/ConvTranspose"]}


def load_model(name):
    """Return the model and its four layers."""
    model = onnx.load(MODEL_DIRECTORY / f"{name}.onnx")
    return model, [node for node in model.graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm")]


def dump_activations(model):
    """Return every tensor that depends on the input, computed in float."""
    names = ["x"]
    for node in model.graph.node:
        names += node.output if set(node.input) & set(names) else []
    if any("qonnx" in node.domain for node in model.graph.node):  # ONNX Runtime lacks these operators.
        return qrun.Session(model, "numpy", arithmetic="literal").run(FEEDS, names[1:])
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[1:])
    return dict(zip(names[1:], run_ort(model, FEEDS), strict=True))


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.parametrize("arithmetic", ["exact", "literal", "tflite", "ort-avx2"])
def test_every_integer_layer_is_exported(name, arithmetic, tmp_path):
    model, nodes = load_model(name)
    session = qrun.Session(model, "numpy", arithmetic=arithmetic)
    layers = qrun.vectors(session, FEEDS)
    assert [layer.node for layer in layers] == [
        node.name for node in nodes if node.name not in FLOAT_LAYERS.get(name, ())
    ]
    assert all(layer.tensors["accumulator"].any() for layer in layers)
    qrun.write_vectors(tmp_path, layers, format="hex")
    result = qrun.locate(session, FEEDS, tmp_path)
    assert result.agrees and not result.ignored


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.parametrize("layer_index", range(4))
@pytest.mark.parametrize("arithmetic", ["exact", "literal"])
def test_a_dropped_bias_is_located(name, layer_index, arithmetic):
    faulty_model, nodes = load_model(name)
    faulty_node = nodes[layer_index]
    del faulty_node.input[2]
    session = qrun.Session(load_model(name)[0], "numpy", arithmetic=arithmetic)
    dump = dump_activations(faulty_model)
    (divergence,) = qrun.locate(session, FEEDS, dump, steps=1).departures
    assert (divergence.node, divergence.cause) == (faulty_node.name, "bias dropped")
    reproducer = divergence.reproducer()
    onnx.checker.check_model(reproducer.model)
    assert not np.array_equal(reproducer.expected[divergence.tensor], reproducer.device[divergence.tensor])
