"""Export one small network with each quantization tool, into the `models` directory next to this file.

    pip install torch brevitas onnx onnxoptimizer onnxruntime onnxscript nncf
    pip uninstall openvino-telemetry
    python tests/exporters/export_models.py [NAME...]

NAME.onnx is the tool's output without debug metadata. Its `doc_string` gives the tool's version. Every tool
starts from the parameters of float.onnx and only calibrates, so that file is the float model of them all.
inputs.npy holds the calibration samples, stacked along a new first axis.
"""

import os

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}

import argparse
import tempfile
from collections import OrderedDict
from functools import partial
from importlib.metadata import version
from pathlib import Path

import brevitas.export
import brevitas.nn
import brevitas.quant
import nncf
import numpy as np
import onnx
import torch
from brevitas.graph.calibrate import calibration_mode
from onnxruntime import quantization
from torch import nn
from torch.ao import quantization as torch_quantization

MODEL_DIRECTORY = Path(__file__).with_name("models")
SAMPLES = np.random.default_rng(0).standard_normal((8, 1, 3, 8, 8), np.float32)
EXAMPLE = torch.from_numpy(SAMPLES[0])
EXPORT_OPTIONS = {"input_names": ["x"], "output_names": ["y"], "dynamo": False}


def create_network(conv=nn.Conv2d, transposed_conv=nn.ConvTranspose2d, linear=nn.Linear):
    return nn.Sequential(
        OrderedDict(
            conv=conv(3, 8, 3, padding=1),
            conv_relu=nn.ReLU(),
            pool=nn.MaxPool2d(2),
            depthwise=conv(8, 8, 3, padding=1, groups=8),
            depthwise_relu=nn.ReLU(),
            transposed=transposed_conv(8, 4, 3),
            transposed_relu=nn.ReLU(),
            flatten=nn.Flatten(),
            linear=linear(144, 5),
        )
    )


def create_float_network():
    """Return the network with seeded parameters that keep the variance of activations near 1."""
    network = create_network()
    rng = np.random.default_rng(1)
    for name, parameter in network.named_parameters():
        deviation = 0.2 if name.endswith("bias") else (2 / parameter[0].numel()) ** 0.5
        parameter.data = torch.from_numpy(rng.normal(0, deviation, parameter.shape).astype(np.float32))
    return network.eval()


def calibrate_network(network):
    with torch.no_grad():
        network(torch.from_numpy(np.concatenate(SAMPLES)))


def export_float(path, opset=17):
    torch.onnx.export(create_float_network(), (EXAMPLE,), path, opset_version=opset, **EXPORT_OPTIONS)


class SampleReader(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": sample} for sample in SAMPLES)

    def get_next(self):
        return next(self.feeds, None)


def export_onnxruntime(path, activation_type):
    float_path = path.with_name("input.onnx")
    export_float(float_path)
    quantization.quantize_static(
        float_path, path, SampleReader(), activation_type=activation_type, per_channel=True
    )


def export_nncf(path):
    export_float(path)
    dataset = nncf.Dataset([{"x": sample} for sample in SAMPLES])
    onnx.save(nncf.quantize(onnx.load(path), dataset, subset_size=len(SAMPLES)), path)


def export_brevitas(path, export):
    """Use 4-bit per-channel weights, 6-bit activations and a float bias."""
    options = {
        "weight_bit_width": 4,
        "weight_scaling_per_output_channel": True,
        "input_quant": brevitas.quant.Int8ActPerTensorFloat,
        "input_bit_width": 6,
    }
    layer_types = brevitas.nn.QuantConv2d, brevitas.nn.QuantConvTranspose2d, brevitas.nn.QuantLinear
    network = create_network(*(partial(layer_type, **options) for layer_type in layer_types))
    for name, parameter in create_float_network().named_parameters():
        network.get_parameter(name).data.copy_(parameter)
    with calibration_mode(network.eval()):
        calibrate_network(network)
    export(network.eval(), args=EXAMPLE, export_path=str(path), opset_version=17, **EXPORT_OPTIONS)


def export_pytorch_qat(path, is_converted):
    """Export eager-mode QAT with its fake quantizers, or after `convert` has made integer modules of them."""
    network = torch_quantization.QuantWrapper(create_float_network()).train()
    # Version 0 has the fake quantizers that the exporter supports. Activations use the range 0 to 127.
    network.qconfig = torch_quantization.get_default_qat_qconfig("x86", version=0)
    # PyTorch has no per-channel weight observer for ConvTranspose2d.
    network.module.transposed.qconfig = network.qconfig._replace(
        weight=torch_quantization.default_weight_fake_quant
    )
    pairs = [["conv", "conv_relu"], ["depthwise", "depthwise_relu"]]
    torch_quantization.fuse_modules_qat(network.module, pairs, inplace=True)
    torch_quantization.prepare_qat(network, inplace=True)
    calibrate_network(network)
    network.eval().apply(torch_quantization.disable_observer)
    if is_converted:
        network = torch_quantization.convert(network)
    torch.onnx.export(network, (EXAMPLE,), path, opset_version=17, **EXPORT_OPTIONS)


# The distribution that writes each file, and the function that calls it.
EXPORTERS = {
    "float": ("torch", export_float),
    "onnxruntime_8bit": (
        "onnxruntime",
        partial(export_onnxruntime, activation_type=quantization.QuantType.QUInt8),
    ),
    "onnxruntime_16bit": (
        "onnxruntime",
        partial(export_onnxruntime, activation_type=quantization.QuantType.QUInt16),
    ),
    "nncf": ("nncf", export_nncf),
    "brevitas_qcdq": ("brevitas", partial(export_brevitas, export=brevitas.export.export_onnx_qcdq)),
    "brevitas_qonnx": ("brevitas", partial(export_brevitas, export=brevitas.export.export_qonnx)),
    "pytorch_qat": ("torch", partial(export_pytorch_qat, is_converted=True)),
    "pytorch_qat_fake": ("torch", partial(export_pytorch_qat, is_converted=False)),
}


def strip_metadata(model):
    """Remove the fields in which exporters record stack traces and file paths."""
    graph = model.graph
    for message in (model, graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
        message.ClearField("doc_string")
        message.ClearField("metadata_props")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", choices=EXPORTERS, metavar="NAME")
    names = parser.parse_args().names or EXPORTERS
    np.save(MODEL_DIRECTORY / "inputs.npy", SAMPLES)
    for name in names:
        distribution, export = EXPORTERS[name]
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "output.onnx")
            export(path)
            model = onnx.load(path)
        strip_metadata(model)
        model.doc_string = f"Exported by {distribution} {version(distribution)}."
        onnx.save(model, MODEL_DIRECTORY / f"{name}.onnx")


if __name__ == "__main__":
    main()
