import json
import os
import pickle
import random

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import MapProto, numpy_helper
from PIL import Image

from qrun.errors import InputError, QrunError
from qrun.tensor_io.atomic_write import open_atomic_directory, open_atomic_file, write_text
from qrun.tensor_io.file_names import FileStemGenerator
from qrun.tensor_io.formats.image import Preprocessing, read_image
from qrun.tensor_io.read import read_tensor
from qrun.tensor_io.tensor_spec import TensorSpec
from qrun.tensor_io.write import open_sample_writer

SUFFIXES = [".npy", ".npz", ".pb", ".safetensors", ".bin", ".json", ".csv", ".tsv", ".txt"]
DTYPES = [
    "float32",
    "float16",
    "float64",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "int4",
    "uint8",
    "int64",
    "bool",
]


def save_tensor(path, values):
    with open_sample_writer(path, ["x"], 1) as add_sample:
        add_sample({"x": values})
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_saved_tensors_read_back_bit_identical(tmp_path, suffix):
    rng = np.random.default_rng(0)
    for name in DTYPES:
        for shape in [(), (3,), (3, 2), (1, 3, 5), (2, 1)]:
            if "float" in name:
                pool = np.array([*rng.normal(size=8), -0.0, np.nan, 1e-6, np.inf if "fn" not in name else 1])
            else:
                pool = np.arange(2) if name == "bool" else np.arange(8) - 4 * name.startswith("int")
            values = np.asarray(rng.choice(pool, shape)).astype(name)
            if (suffix, name) == (".safetensors", "int4"):
                with pytest.raises(InputError, match="cannot hold"):
                    save_tensor(tmp_path / f"x{suffix}", values)
                continue
            actual = read_tensor(save_tensor(tmp_path / f"x{suffix}", values), values.dtype, shape)
            assert (actual.dtype, actual.shape, actual.tobytes()) == (values.dtype, shape, values.tobytes())


def test_raw_bytes_are_little_endian_packed_and_size_checked(tmp_path):
    path = tmp_path / "x.raw"
    path.write_bytes(bytes([0x01, 0x02, 0xF3, 0x04]))
    assert read_tensor(path, np.dtype(np.uint16), ("N", 1)).tolist() == [[0x0201], [0x04F3]]
    assert read_tensor(path, np.dtype(ml_dtypes.int4), (7,)).tolist() == [1, 0, 2, 0, 3, -1, 4]
    with pytest.raises(InputError, match=r"4 bytes, but float32 \[4\] takes 16 bytes.\n.*8-bit values"):
        read_tensor(path, np.dtype(np.float32), (4,))
    with pytest.raises(InputError, match="a multiple of 3 bytes"):
        read_tensor(path, np.dtype(np.uint8), ("N", 3))


class _PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_is_unpickled(tmp_path):
    payload = np.array([_PicklePayload(tmp_path / "unpickled")], object)
    np.save(tmp_path / "a.npy", payload)
    np.savez(tmp_path / "b.npz", x=payload)
    (tmp_path / "c.npy").write_bytes(pickle.dumps(payload))
    for name in ("a.npy", "b.npz", "c.npy"):
        with pytest.raises(InputError, match="never loads pickled"):
            read_tensor(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".png"])
def test_a_corrupt_file_is_read_or_rejected(tmp_path, suffix):
    path = tmp_path / f"x{suffix}"
    rng = random.Random(suffix)
    rejected_count = 0
    if suffix == ".png":
        Image.new("RGB", (4, 2)).save(path)
    else:
        save_tensor(path, np.linspace(-3, 3, 24, dtype=np.float32).reshape(1, 3, 2, 4))
    valid_bytes = path.read_bytes()
    for _ in range(int(os.environ.get("QRUN_FUZZ_ROUNDS", 100))):
        data = bytearray(valid_bytes)
        for _ in range(rng.randint(1, 4)):
            offset = rng.randrange(len(data) + 1)
            insert = rng.choice(
                [rng.randbytes(1), bytes(rng.choices(b'0123456789,.;-e"[]{}\n\t x', k=2)), b""]
            )
            data[offset : offset + rng.choice([0, 1, 1, 8, 999])] = insert
        path.write_bytes(data)
        try:
            shape = rng.choice([None, (1, 3, 2, 4), ("N", 3, 2, 4), ("N",)])
            assert isinstance(read_tensor(path, np.dtype(rng.choice(["float32", "int8"])), shape), np.ndarray)
        except QrunError as error:
            assert str(path) in error.cause and error.remedy
            rejected_count += 1
    assert rejected_count


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([[1, 2], [3]], "differ in length"),
        ([1, None], "null where"),
        ({"x": {"a": 1}}, "other than a tensor"),
    ],
)
def test_json_that_is_not_a_tensor_is_rejected(tmp_path, document, cause):
    (tmp_path / "x.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=cause):
        read_tensor(tmp_path / "x.json")


PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def read_test_image(path, shape, dtype=np.float32, **settings):
    notes = []
    values = read_image(
        path, TensorSpec("x", np.dtype(dtype), shape), Preprocessing(**settings), notes.append
    )
    return values, notes[0]


def test_an_image_takes_the_inputs_layout_and_type(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    values, note = read_test_image(
        path, ("N", 3, 4, 6), mean=(0.1, 0.2, 0.3), std=(0.5,), channel_order="bgr"
    )
    expected = (PIXELS[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(values, expected.transpose(2, 0, 1)[None], atol=1e-6)
    assert "BGR, float32 = (pixel / 255 - mean 0.1,0.2,0.3) / std 0.5, NCHW" in note
    assert_array_equal(read_test_image(path, (1, "H", "W", 3), np.uint8)[0], PIXELS[None], strict=True)
    assert_array_equal(read_test_image(path, (4, 6, 3), np.int8)[0], PIXELS.astype(int) - 128)
    assert_array_equal(read_test_image(path, (4, 6, 3), pixel_range=255)[0], PIXELS)
    assert_array_equal(read_test_image(path, (2, 2, 3), np.uint8, resize=4)[0], PIXELS[1:3, 2:4])
    assert read_test_image(path, (1, 1, "H", "W"), size=(8, 5))[0].shape == (1, 1, 8, 5)
    with pytest.raises(InputError, match="channels"):
        read_test_image(path, ("batch", 784))
    with pytest.raises(InputError, match="give floats"):
        read_test_image(path, (4, 6, 3), np.uint8, mean=(0.5,))


def test_exif_rotation_and_16_bit_pixels(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The Orientation tag: rotate 90 degrees clockwise for display.
    Image.fromarray(PIXELS).save(tmp_path / "a.png", exif=exif)
    assert_array_equal(read_test_image(tmp_path / "a.png", ("H", "W", 3), np.uint8)[0], np.rot90(PIXELS, -1))
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "b.png")
    assert_array_equal(read_test_image(tmp_path / "b.png", (4, 6), np.uint8)[0], PIXELS[..., 0])


def test_names_are_safe_and_distinct():
    names = FileStemGenerator()
    stems = [
        names.make_unique_stem(name)
        for name in ["a/b", "a:b", "A_B", "a_b_2", "..", "", "nul", "é\0", "x" * 999, "x" * 998]
    ]
    assert stems[:7] == ["a_b", "a_b_2", "A_B_3", "a_b_2_2", "__", "_", "nul_"]
    assert len({stem.lower() for stem in stems}) == len(stems)
    assert all(stem.isascii() and f"t{stem}".isidentifier() and len(stem) < 128 for stem in stems)


def test_an_interrupted_write_changes_nothing(tmp_path):
    write_text(tmp_path / "old", "old")
    with pytest.raises(KeyboardInterrupt), open_atomic_file(tmp_path / "old") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt), open_atomic_directory(tmp_path / "new") as directory:
        (directory / "half").touch()
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["old"] and (tmp_path / "old").read_text() == "old"


def test_inputs_and_non_empty_directories_are_never_replaced(tmp_path):
    write_text(tmp_path / "input", "kept")
    (tmp_path / "link").symlink_to("input")
    with pytest.raises(InputError, match="overwrite an input"):
        write_text(tmp_path / "link", "lost", [tmp_path / "input"])
    with pytest.raises(InputError, match="not an empty directory"), open_atomic_directory(tmp_path):
        pass
    assert (tmp_path / "input").read_text() == "kept"
    (tmp_path / "empty").mkdir()
    with open_atomic_directory(tmp_path / "empty") as directory:
        (directory / "file").touch()
    assert os.listdir(tmp_path / "empty") == ["file"]


def test_a_map_is_saved_as_a_map_proto(tmp_path):
    path = save_tensor(tmp_path / "x.pb", {3: np.float32([1.5])})
    proto = MapProto.FromString(path.read_bytes())
    assert list(proto.keys) == [3]
    assert numpy_helper.to_array(proto.values.tensor_values[0]).tolist() == [1.5]
