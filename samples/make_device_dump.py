"""Write `cnn_device/`: the tensors that a port of `cnn/model.onnx` with two bugs dumps for `cnn/x.npy`.

Its stem pads with 0 instead of the zero point, and its head uses the first channel's scale for all channels.
Run it from the repository's root: python samples/make_device_dump.py
"""

from pathlib import Path

import numpy as np
import onnx
import oracle
from onnx import helper, numpy_helper

SAMPLES_DIRECTORY = Path(__file__).parent
graph = onnx.load(SAMPLES_DIRECTORY / "cnn/model.onnx").graph
initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def get_quant_params(tensor):
    return initializers[f"{tensor}_scale"], initializers[f"{tensor}_zero_point"]


def run_device_conv(name, quantized, source):
    node = next(node for node in graph.node if node.name == name)
    attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    stride = attributes.get("strides", [1])[0]
    pad = attributes.get("pads", [0])[0]
    scale, zero_point = get_quant_params(source)
    pad_value = 0 if name == "stem" else zero_point
    padded = np.pad(quantized, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=pad_value)
    weights, bias = (initializers[f"{name}_{part}_quantized"] for part in "wb")
    accumulator = oracle.convolve(
        oracle.subtract_zero_point(padded, zero_point), weights, bias, stride, 0, attributes.get("group", 1)
    )
    scales = initializers[f"{name}_w_scale"]
    return oracle.requantize(
        accumulator, scale, scales[0] if name == "head" else scales, *get_quant_params(f"{name}_relu_out")
    )


def main():
    directory = SAMPLES_DIRECTORY / "cnn_device"
    directory.mkdir(exist_ok=True)
    source = "x"
    quantized = oracle.quantize(np.load(SAMPLES_DIRECTORY / "cnn/x.npy"), *get_quant_params("x"))
    for name in ("stem", "depthwise", "pointwise", "pool", "head"):
        if name == "pool":
            batch, channels, height, width = quantized.shape
            source = "pool_out"
            quantized = quantized.reshape(batch, channels, height // 2, 2, width // 2, 2).max((3, 5))
        else:
            quantized = run_device_conv(name, quantized, source)
            source = f"{name}_relu_out"
        np.moveaxis(quantized, 1, -1).tofile(directory / f"{source}_quantized.bin")


if __name__ == "__main__":
    main()
