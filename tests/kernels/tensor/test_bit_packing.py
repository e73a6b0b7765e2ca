"""Pack and Unpack against arbitrary-precision integers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto

from tests.kernels.single_node import run_node


@pytest.mark.parametrize(("radix", "group"), [(2, 1), (2, 62), (3, 5), (7, 22), (32, 1), (256, 1), (256, 7)])
@pytest.mark.parametrize(("word", "output_type"), [(8, TensorProto.UINT8), (32, TensorProto.UINT32)])
def test_pack_equals_one_long_integer_and_unpack_inverts_it(radix, group, word, output_type):
    values = np.random.default_rng(0).integers(0, radix, (131, 1), np.uint8)
    width = (radix**group - 1).bit_length()
    number = sum(int(v) * radix ** (i % group) << i // group * width for i, v in enumerate(values[:, 0]))
    options = {"radix": radix, "group_size": group, "axis": 0}
    packed = run_node("numpy", "Pack", values, opset=29, output_type=output_type, **options)
    assert sum(int(value) << word * index for index, value in enumerate(packed[:, 0])) == number
    assert_array_equal(
        run_node("numpy", "Unpack", packed, np.int64(131), opset=29, **options), values, strict=True
    )
