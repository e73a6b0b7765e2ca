"""Bit depth, transparency, pages and quantized inputs, through the command line."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper
from PIL import Image

from tests.support.cli_runner import get_cli_error, make_value_info, run_cli, save_identity_model, save_model

PIXELS_16_BIT = np.uint16([[0, 100], [255, 4095]])
RGB_PIXELS = np.random.default_rng(0).integers(0, 256, (2, 2, 3), np.uint8)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_model(*arguments):
    result = run_cli("model.onnx", "--inputs", *arguments, "--save", "y.npy")
    assert result.status == 0, result
    return np.load("y.npy")


def read_input(path, dtype, *options, shape=(2, 2)):
    save_identity_model("model.onnx", make_value_info("x", dtype, shape))
    return run_model(path, *options)


def get_error(path, dtype, *options, shape=(2, 2)):
    save_identity_model("model.onnx", make_value_info("x", dtype, shape))
    return " ".join(get_cli_error("model.onnx", "--inputs", path, *options).split())


@pytest.mark.parametrize("path", ["x.png", "x.tif", "x.pgm"])
def test_16_bit_gray_keeps_every_bit(path):
    Image.fromarray(PIXELS_16_BIT).save(path)
    for dtype in ("uint16", "int16", "int32"):
        assert_array_equal(read_input(path, dtype), PIXELS_16_BIT.astype(dtype), strict=True)
    assert_allclose(read_input(path, "float32"), PIXELS_16_BIT / 65535, rtol=1e-7)
    assert_array_equal(read_input(path, "float32", "--pixel-range", 65535), PIXELS_16_BIT)
    assert_array_equal(read_input(path, "uint16", shape=(3, 2, 2)), [PIXELS_16_BIT] * 3)
    assert_array_equal(read_input(path, "uint8"), [[0, 0], [0, 15]])


def test_pgm_maxval_is_white():
    Path("x.pgm").write_bytes(b"P5 2 2 4095\n" + PIXELS_16_BIT.astype(">u2").tobytes())
    assert_array_equal(read_input("x.pgm", "uint16"), PIXELS_16_BIT)
    assert_allclose(read_input("x.pgm", "float32"), PIXELS_16_BIT / 4095, rtol=1e-7)


def test_16_bit_pixels_are_resized_at_full_depth():
    Image.fromarray(np.full((5, 7), 1001, np.uint16)).save("x.png")
    assert_array_equal(read_input("x.png", "uint16"), np.full((2, 2), 1001))


def test_16_bit_color_is_rejected_unless_the_input_has_8_bits():
    def encode_chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    pixels = PIXELS_16_BIT[..., None].repeat(3, -1).astype(">u2")
    header = b"IHDR" + struct.pack(">IIBBBBB", 2, 2, 16, 2, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    Path("x.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, (header, data, b"IEND"))))
    Path("x.ppm").write_bytes(b"P6 2 2 65535\n" + pixels.tobytes())
    for path in ("x.png", "x.ppm"):
        for dtype in ("uint16", "float32"):
            assert "channels of 16 bits" in get_error(path, dtype, shape=(2, 2, 3))
    assert_array_equal(read_input("x.png", "uint8", shape=(2, 2, 3)), pixels >> 8)


@pytest.mark.parametrize(
    "pixels", [np.float32([[0.25, -1.5], [0.75, 300]]), np.int32([[1, -9], [200, 70000]])]
)
def test_float_and_int32_tiff_keep_their_values(pixels):
    Image.fromarray(pixels).save("x.tif")
    assert_array_equal(read_input("x.tif", pixels.dtype), pixels, strict=True)
    assert_array_equal(read_input("x.tif", "float32", "--mean", 1, "--std", 2), (pixels - 1) / 2)
    assert "cannot hold its values" in get_error("x.tif", "uint8")
    assert "no white level" in get_error("x.tif", "float32", "--pixel-range", 255)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_requires_a_background_or_an_alpha_channel(mode):
    alpha = np.uint8([[255, 0], [0, 255]])
    if mode == "P":
        image = Image.frombytes("P", (2, 2), (alpha // 255).tobytes())
        image.putpalette([0] * 6)
        image.save("x.png", transparency=0, bits=8)
    else:
        image = Image.new(mode, (2, 2))
        image.putalpha(Image.fromarray(alpha))
        image.save("x.png")
    assert "--background white" in get_error("x.png", "uint8")
    assert "is not a color" in get_error("x.png", "uint8", "--background", "whit")
    assert_array_equal(read_input("x.png", "uint8", "--background", "white"), 255 - alpha)
    assert_array_equal(read_input("x.png", "uint8", shape=(2, 2, 4))[..., 3], alpha)


def test_an_opaque_alpha_channel_requires_no_background():
    Image.fromarray(RGB_PIXELS).convert("RGBA").save("x.png")
    assert_array_equal(read_input("x.png", "uint8", shape=(2, 2, 3)), RGB_PIXELS)


@pytest.mark.parametrize("path", ["x.tif", "x.gif", "x.png", "x.webp"])
def test_multiple_frames_are_rejected(path):
    first, *others = (Image.new("L", (2, 2), value) for value in (0, 100, 200))
    first.save(path, save_all=True, append_images=others)
    assert "3 pages or frames" in get_error(path, "uint8")


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("zero_point", [np.uint8(121), np.int8(-7), np.uint16(300)])
def test_normalized_pixels_are_quantized_with_the_input_parameters(zero_point, transpose):
    Image.fromarray(RGB_PIXELS).save("x.png")
    nodes = [
        helper.make_node("Transpose", ["x"], ["nchw"], perm=[0, 3, 1, 2] if transpose else [0, 1, 2, 3]),
        helper.make_node("DequantizeLinear", ["nchw", "scale", "zero_point"], ["real"]),
        helper.make_node("Shape", ["x"], ["shape"]),
    ]
    shape = [1, 2, 2, 3] if transpose else [1, 3, 2, 2]
    constants = {"scale": np.array(0.013, np.float32), "zero_point": np.array(zero_point)}
    save_model("model.onnx", nodes, [make_value_info("x", zero_point.dtype, shape)], ["real"], constants)
    normalized = (RGB_PIXELS / 255 * 2 - [0.9, 1, 1.1]) / 0.45
    limits = np.iinfo(zero_point.dtype)
    expected = (np.rint(normalized / 0.013) + zero_point).clip(limits.min, limits.max) - zero_point
    actual = run_model("x.png", "--pixel-range", 2, "--mean", "0.9,1,1.1", "--std", 0.45)
    assert_array_equal(np.rint(actual[0] / 0.013), expected.transpose(2, 0, 1))


def test_per_channel_input_scales():
    Image.fromarray(RGB_PIXELS).save("x.png")
    nodes = [helper.make_node("DequantizeLinear", ["x", "scale"], ["y"], axis=1)]
    scale = np.float32([1, 2, 4])
    save_model("model.onnx", nodes, [make_value_info("x", "uint8", [1, 3, 2, 2])], ["y"], {"scale": scale})
    expected = np.rint(RGB_PIXELS / scale) * scale
    assert_array_equal(run_model("x.png", "--pixel-range", 255)[0], expected.transpose(2, 0, 1))


def test_conflicting_input_scales_are_rejected():
    Image.fromarray(RGB_PIXELS).save("x.png")
    nodes = [helper.make_node("DequantizeLinear", ["x", name], [f"y_{name}"]) for name in "ab"]
    constants = {"a": np.array(1, np.float32), "b": np.array(2, np.float32)}
    save_model("model.onnx", nodes, [make_value_info("x", "uint8", [1, 3, 2, 2])], ["y_a", "y_b"], constants)
    assert "no single constant scale" in get_cli_error("model.onnx", "--inputs", "x.png", "--mean", 0.5)
