"""Convert image files to input tensors: resize, normalize, transpose and quantize."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qrun.dtype_limits import get_float_limits
from qrun.errors import InputError
from qrun.graph.shapes import format_shape
from qrun.limits import check_tensor_size
from qrun.numerics.quantization import quantize
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.tensor_spec import TensorSpec, cast_if_representable

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Preprocessing:
    """The options that convert an image to a tensor.

    A float input receives `(pixel / white_level * pixel_range - mean) / std`, and an integer input the pixel
    values. If `pixel_range`, `mean` or `std` is set, a quantized input receives the float values, quantized.
    `mean` and `std` have one value, or one for each channel in the model's order.

    `size` is (height, width), or one number for both. It defaults to the model's size, else the image's.
    With `resize`, the shorter side is scaled to that length and the center is cropped to `size`. Without it,
    the image is stretched to `size`.

    `background` is the color under transparent pixels, for an input without an alpha channel.
    """

    size: tuple[int, ...] = ()
    resize: int | None = None
    pixel_range: float | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    channel_order: str = "rgb"
    background: str | None = None

    @property
    def normalizes(self) -> bool:
        return bool(self.mean or self.std or self.pixel_range)

    def __post_init__(self) -> None:
        if (
            len(self.size) > 2
            or min(self.size, default=1) < 1
            or (self.resize is not None and self.resize < 1)
        ):
            raise InputError("--size and --resize take positive sizes.", "Write --size 224x224 --resize 256.")
        factors = (*self.std, 1 if self.pixel_range is None else self.pixel_range)
        if min(factors) <= 0 or not all(map(math.isfinite, (*factors, *self.mean))):
            raise InputError(
                "--std and --pixel-range must be positive, and --mean finite.",
                "Use the values that the model was trained with.",
            )


def read_image(
    path: Path, spec: TensorSpec, preprocessing: Preprocessing, on_note: Callable[[str], None]
) -> Array:
    """Return the image with the dtype and layout of `spec`, and report the preprocessing to `on_note`."""
    from qrun.tensor_io.formats.image_decoding import decode_image

    layout = _infer_layout(spec)
    static_sizes = {
        axis: size for axis, size in zip(layout, spec.shape or (), strict=False) if isinstance(size, int)
    }
    channels = static_sizes.get("C", 3 if "C" in layout else 1)
    dtype = np.dtype(np.float32) if spec.dtype is None else spec.dtype
    should_normalize = preprocessing.normalizes or "float" in dtype.name
    decoded = decode_image(
        path,
        _MODES_BY_CHANNEL_COUNT[channels],
        preprocessing.background,
        reduce_to_8_bits=dtype.itemsize == 1 and not should_normalize,
    )
    height, width = (preprocessing.size * 2)[:2] or (static_sizes.get("H"), static_sizes.get("W"))
    image, resize_description = _resize_and_crop(decoded.image, height, width, preprocessing.resize)
    pixels = np.asarray(image).reshape(1, image.height, image.width, -1)
    if pixels.shape[-1] < channels:  # Pillow has no color modes of more than 8 bits per channel.
        pixels = pixels.repeat(channels, -1)
        pixels[..., 3:] = decoded.white_level or 1
    channel_order = _MODES_BY_CHANNEL_COUNT[channels] if channels > 1 else "gray"
    if preprocessing.channel_order == "bgr" and channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
        channel_order = channel_order.replace("RGB", "BGR")
    missing_axes = [axis for axis in "NC" if axis not in layout]
    permutation = ["NHWC".index(axis) for axis in (*missing_axes, *layout)]
    if should_normalize:
        pixels, formula = _normalize_pixels(pixels, decoded.white_level, preprocessing)
    elif dtype == np.int8 and decoded.white_level == 255:
        pixels = (pixels ^ 0x80).view(np.int8)
        formula = "pixel - 128"
    else:
        formula = "pixel"
    values = pixels.transpose(permutation)[(0,) * len(missing_axes)]
    if preprocessing.normalizes and (spec.quant_params or "float" not in dtype.name):
        values, formula = _quantize_pixels(values, spec, formula)
    elif (values := cast_if_representable(values, dtype)).dtype != dtype:
        raise InputError(
            f"{spec.name!r} is {dtype}, which cannot hold its values from {values.min()} to {values.max()}.",
            "Scale them with --mean and --std, or prepare the tensor yourself and save it as .npy.",
        )
    steps = [
        "any EXIF rotation applied",
        *decoded.steps,
        resize_description,
        channel_order,
        f"{dtype} = {formula}",
        layout,
    ]
    on_note(f"images for {spec.name!r}: {', '.join(steps)}.")
    return np.ascontiguousarray(values)


def _infer_layout(spec: TensorSpec) -> str:
    """Return the axis letters that `spec.shape` implies, such as "NCHW" or "HWC"."""
    shape = spec.shape
    if shape is None:
        return "NCHW"
    batch = "N" if len(shape) == 4 else ""
    if len(shape) in (3, 4):
        for channels in (3, 1, 4):
            if channels in (shape[-3], shape[-1]):
                return batch + ("CHW" if shape[-3] == channels else "HWC")
        if not isinstance(shape[-3], int):
            return "NCHW" if batch else "NHW"
    if len(shape) == 2 and all(isinstance(size, int) and size > 1 for size in shape):  # Not a batch of rows.
        return "HW"
    raise InputError(
        f"it is an image, but {spec.name!r} has shape {format_shape(shape)}, without 1, 3 or 4 channels.",
        "Prepare the tensor yourself and save it as .npy.",
    )


def _resize_and_crop(
    image: Image, height: int | None, width: int | None, shorter_side: int | None
) -> tuple[Image, str]:
    """Return `image` resized to `height` x `width`, and a description of the operation.

    With `shorter_side`, the image keeps its aspect ratio and is center-cropped. A `height` or `width` of None
    leaves that axis uncropped or unstretched.
    """
    if shorter_side is None:
        if height is None and width is None:
            return image, "not resized"
        height, width = height or image.height, width or image.width
        return _resize_image(image, height, width), f"stretched to {height}x{width} (bilinear)"
    image = _resize_image(
        image, *(side * shorter_side // min(image.size) for side in (image.height, image.width))
    )
    resize_description = f"shorter side scaled to {shorter_side} (bilinear)"
    if height is None and width is None:
        return image, resize_description
    height, width = height or image.height, width or image.width
    if height > image.height or width > image.width:
        raise InputError(
            f"--resize {shorter_side} leaves less than {height}x{width} to crop.", "Increase --resize."
        )
    top, left = round((image.height - height) / 2), round((image.width - width) / 2)
    return image.crop(
        (left, top, left + width, top + height)
    ), f"{resize_description}, center {height}x{width} cropped"


def _resize_image(image: Image, height: int, width: int) -> Image:
    from PIL.Image import Resampling

    check_tensor_size((height, width, len(image.mode)), 4)
    return image.resize((width, height), Resampling.BILINEAR)


def _normalize_pixels(
    pixels: Array, white_level: int | None, preprocessing: Preprocessing
) -> tuple[Array, str]:
    """Return channels-last `pixels` as normalized float32, and the formula."""
    for option, numbers in (("--mean", preprocessing.mean), ("--std", preprocessing.std)):
        if len(numbers) not in (0, 1, pixels.shape[-1]):
            raise InputError(
                f"{option} has {len(numbers)} values for {pixels.shape[-1]} channels.",
                "Give one value, or one for each channel.",
            )
    if white_level is None and preprocessing.pixel_range:
        raise InputError(
            "its float, signed or 32-bit pixels have no white level for --pixel-range to scale.",
            "Drop --pixel-range, and scale the stored values with --mean and --std.",
        )
    divisor = (white_level or 1) / (preprocessing.pixel_range or 1)
    mean = np.array(preprocessing.mean or [0], np.float32)
    std = np.array(preprocessing.std or [1], np.float32)
    values = (pixels.astype(np.float32) / np.float32(divisor) - mean) / std
    return values, f"(pixel / {divisor:g} - mean {_format_numbers(mean)}) / std {_format_numbers(std)}"


def _quantize_pixels(values: Array, spec: TensorSpec, formula: str) -> tuple[Array, str]:
    """Quantize float32 `values`, which have the input's layout, as QuantizeLinear does."""
    if spec.quant_params is None:
        raise InputError(
            f"--mean, --std and --pixel-range give floats, but {spec.name!r} is {spec.dtype}, and the model "
            "has no single constant scale and zero point for it.",
            "Leave them out to feed the pixels, or quantize the tensor yourself and save it as .npy.",
        )
    scale, zero_point = spec.quant_params.scale, spec.quant_params.zero_point
    if any(size not in (1, axis_size) for size, axis_size in zip(scale.shape, values.shape, strict=False)):
        raise InputError(
            f"the scale of {spec.name!r} has {scale.size} elements for the shape {list(values.shape)}.",
            "Set the size with --size, or correct the model.",
        )
    if "float" in zero_point.dtype.name:
        limit = float(get_float_limits(zero_point.dtype).max)
        quantized = (values / scale).clip(-limit, limit).astype(zero_point.dtype)
    else:
        quantized = np.asarray(quantize(values, scale, zero_point))
    parameters = f"scale {_format_numbers(scale)} and zero point {_format_numbers(zero_point)}"
    return quantized, f"{formula}, quantized with {parameters}"


def _format_numbers(numbers: Array) -> str:
    return ",".join(f"{float(number):g}" for number in numbers.flat)
