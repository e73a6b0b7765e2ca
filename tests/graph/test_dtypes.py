"""The built-in table of element types agrees with the onnx package."""

import pytest
from onnx import helper

from qrun.graph.dtypes import get_element_type, get_numpy_dtype


@pytest.mark.parametrize("code", helper.get_all_tensor_dtypes())
def test_element_types_convert_in_both_directions(code):
    expected = helper.tensor_dtype_to_np_dtype(code)
    assert get_numpy_dtype(code) == expected
    assert get_element_type(expected) == code
