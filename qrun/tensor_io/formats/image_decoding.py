"""Decode an image file without silently losing bit depth, transparency or pages."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qrun.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_BITS_PER_SAMPLE, _PHOTOMETRIC_INTERPRETATION, _SAMPLE_FORMAT = 258, 262, 339  # TIFF tags.
_NPY_REMEDY = "Prepare the tensor yourself and save it as .npy."


@dataclass(frozen=True)
class DecodedImage:
    """An image with its EXIF orientation applied.

    `white_level` is the value of a white pixel, or None if the format defines none. `steps` describes the
    conversions that were applied.
    """

    image: Image
    white_level: int | None
    steps: tuple[str, ...] = ()


def decode_image(path: Path, mode: str, background: str | None, reduce_to_8_bits: bool) -> DecodedImage:
    """Return the image in Pillow's `mode`, or in mode I or F if it is gray and deeper than 8 bits.

    With `reduce_to_8_bits`, unsigned samples of up to 16 bits keep their 8 most significant bits.
    """
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=_FORMATS) as file:
            # A camera's MPO file is a JPEG followed by previews or depth maps.
            if file.format != "MPO" and (frame_count := getattr(file, "n_frames", 1)) > 1:
                raise InputError(
                    f"it has {frame_count:,} pages or frames.",
                    "Save each as a separate file, and pass their directory to --inputs.",
                )
            white_level = _get_white_level(file)
            tags = dict(getattr(file, "tag_v2", {}))
            image = ImageOps.exif_transpose(file)
    except InputError:
        raise
    except Exception as error:  # Each Pillow decoder raises different exception types.
        raise InputError(f"invalid image: {error}", "Save it again as PNG or JPEG.") from None
    is_reduced = reduce_to_8_bits and white_level not in (255, None)
    steps: tuple[str, ...] = ("reduced to 8 bits",) if is_reduced else ()
    if white_level is None or image.mode.startswith("I"):
        pixels = np.asarray(image)
        if "transparency" in image.info and (pixels == image.info["transparency"]).any():
            raise InputError("it is a 16-bit image with transparent pixels.", _NPY_REMEDY)
        if image.mode == "L":  # Pillow decodes int8 as uint8, and uint32 as int32.
            pixels = pixels.view(np.int8)
        elif image.mode == "I" and tags.get(_SAMPLE_FORMAT, (1,))[0] == 1 and pixels.min() < 0:
            raise InputError("it has uint32 pixels of 2**31 or more.", _NPY_REMEDY)
        if (
            white_level and tags.get(_PHOTOMETRIC_INTERPRETATION) == 0
        ):  # Pillow inverts only 8-bit WhiteIsZero.
            pixels = white_level - pixels
        if white_level and is_reduced:
            shift = 8 if file.format == "PPM" else white_level.bit_length() - 8
            return DecodedImage(Image.fromarray((pixels >> shift).astype(np.uint8)).convert(mode), 255, steps)
        if white_level and file.format == "PPM":  # Pillow stretches 0..maxval to 0..65535.
            pixels = np.rint(pixels * (white_level / 65535))
        return DecodedImage(Image.fromarray(pixels.astype("f4" if image.mode == "F" else "i4")), white_level)
    if white_level > 255 and not is_reduced:
        raise InputError(
            f"it has several channels of {white_level.bit_length()} bits, "
            "and Pillow decodes only 8 bits of each.",
            "Save it with 8 bits per channel, or prepare the tensor yourself and save it as .npy.",
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if mode != "RGBA" and np.asarray(image.getchannel("A")).min() < 255:
            image = _composite_image(image, background)
            steps += (f"composited on {background}",)
    try:
        return DecodedImage(image.convert(mode), 255, steps)
    except ValueError as error:
        raise InputError(f"its color space is not supported: {error}.", "Save it as RGB.") from None


def _get_white_level(file: ImageFile) -> int | None:
    """Return the stored value of white, which `file.mode` does not imply. Call it before `file.load()`."""
    if file.mode == "F":
        return None
    if tags := getattr(file, "tag_v2", None):
        bit_count = max(8, *tags.get(_BITS_PER_SAMPLE, (1,)))
        return None if bit_count > 16 or tags.get(_SAMPLE_FORMAT, (1,))[0] != 1 else 2**bit_count - 1
    arguments = file.tile[0].args if file.format in ("PNG", "PPM") else ""
    if isinstance(arguments, tuple):  # The raw mode and the maxval of a PPM file.
        return max(255, arguments[-1])
    return 65535 if ";16" in str(arguments) else 255


def _composite_image(image: Image, background: str | None) -> Image:
    from PIL import Image, ImageColor

    remedy = "Give the color under transparent pixels, such as --background white, black or '#808080'."
    if background is None:
        raise InputError("it has transparent pixels, but the input has no alpha channel.", remedy)
    try:
        color = ImageColor.getrgb(background)[:3]
    except ValueError:
        raise InputError(f"--background {background!r} is not a color.", remedy) from None
    return Image.alpha_composite(Image.new("RGBA", image.size, color), image)
