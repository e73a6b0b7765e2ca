"""Export and quantize three small models, one in each of ONNX Runtime's formats, with a sample input each.

    python benchmarks/export_extra.py DIR

Needs torch, transformers and onnxruntime, and downloads facebook/dinov2-small and google-t5/t5-small (both
Apache-2.0). The U-Net has seeded random weights. Images are smooth noise. The batch dimension is dynamic.
"""

import argparse
import itertools
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
import transformers
from onnxruntime import quantization
from torch import Tensor, nn
from torch.nn import functional

Feeds = dict[str, np.ndarray]


class UNet(nn.Module):
    """Three levels with gated skip connections, and a class distribution for each pixel."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self.make_block, (3, *widths), widths, strict=False))
        self.gates = nn.ModuleList(nn.Conv2d(width, width, 1) for width in widths[-2::-1])
        self.up = nn.ModuleList(self.make_block(a + b, b) for a, b in itertools.pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], 5, 1)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)

    @staticmethod
    def make_block(input_channels: int, output_channels: int) -> nn.Module:
        first = nn.Conv2d(input_channels, output_channels, 3, padding=1)
        second = nn.Conv2d(output_channels, output_channels, 3, padding=1)
        return nn.Sequential(first, nn.LeakyReLU(0.1), second, nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, block in enumerate(self.down):
            x = block(functional.avg_pool2d(x, 2) if level else x)
            skips.append(x)
        for gate, block, skip in zip(self.gates, self.up, skips[-2::-1], strict=True):
            gated = skip * gate(functional.adaptive_avg_pool2d(skip, 1)).sigmoid()
            x = block(torch.cat([functional.interpolate(x, scale_factor=2), gated], 1)) + skip
        return self.head(x).softmax(1)


class FirstOutput(nn.Module):
    """A transformers model with inputs by position and one result."""

    def __init__(self, model: nn.Module, names: Iterable[str], **options: bool) -> None:
        super().__init__()
        self.model = model
        self.names = list(names)
        self.options = options

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, samples: Iterable[Feeds]) -> None:
        self.samples = iter(samples)

    def get_next(self) -> Feeds | None:
        return next(self.samples, None)


def make_image_feeds(size: int) -> Feeds:
    return {"pixel_values": functional.interpolate(torch.randn(1, 3, 9, 9), size, mode="bicubic").numpy()}


def export_model(model: nn.Module, sample: Feeds, path: Path) -> Path:
    """Export `model` to `path` with a dynamic batch dimension, and a dynamic length for token inputs."""
    axes = {name: {0: "batch"} | ({1: f"{name}_length"} if x.ndim == 2 else {}) for name, x in sample.items()}
    arguments = tuple(torch.from_numpy(np.concatenate([x, x])) for x in sample.values())
    names = {"input_names": list(sample), "output_names": ["output"]}
    torch.onnx.export(
        model.eval(), arguments, path, dynamic_axes=axes, opset_version=17, dynamo=False, **names
    )
    return path


def build_unet_qoperator(float_path: Path, target: Path) -> Feeds:
    sample = make_image_feeds(128)
    quantization.quantize_static(
        export_model(UNet(), sample, float_path),
        target,
        CalibrationReader(make_image_feeds(128) for _ in range(8)),
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
    )
    return sample


def build_dinov2_qdq(float_path: Path, target: Path) -> Feeds:
    sample = make_image_feeds(112)
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="eager")
    quantization.quantize_static(
        export_model(FirstOutput(model, sample), sample, float_path),
        target,
        CalibrationReader(make_image_feeds(112) for _ in range(8)),
        op_types_to_quantize=["Conv", "MatMul", "Softmax", "Transpose", "Reshape"],
        per_channel=True,
    )
    return sample


def build_t5_dynamic(float_path: Path, target: Path) -> Feeds:
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    source = "translate English to German: The house by the river is small, but its garden is wonderful."
    sample = {
        "input_ids": np.array([tokenizer.encode(source)]),
        "decoder_input_ids": np.array([[0, *tokenizer.encode("Das Haus am Fluss ist klein, aber")[:-1]]]),
    }
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation="eager")
    quantization.quantize_dynamic(
        export_model(FirstOutput(model, sample, use_cache=False), sample, float_path), target
    )
    return sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    directory.mkdir(parents=True, exist_ok=True)
    for build in (build_unet_qoperator, build_dinov2_qdq, build_t5_dynamic):
        torch.manual_seed(0)
        target = directory / f"{build.__name__.removeprefix('build_')}.onnx"
        with tempfile.TemporaryDirectory() as temporary_directory:
            np.savez(target.with_suffix(".npz"), **build(Path(temporary_directory, "float.onnx"), target))
        print(target)


if __name__ == "__main__":
    main()
