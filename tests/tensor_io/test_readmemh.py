"""The syntax of Verilog's `$readmemh` files."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from qrun.tensor_io.formats.hex_and_c import parse_hex


@pytest.mark.parametrize(
    "text",
    [
        "@0\n0001 fffe\n@00000002\n00A0\n",
        "@2 00a0 @0 0001 fffe",
        "/* header\n // 1234 */ 0001/* 5 */fffe // /* 6\r\n00a0",
        "00_01 ff_fe 0_0_a_0",
        "1 fffe a0",
        "0000 0000 00a0 @0 0001 fffe",
    ],
)
def test_addresses_comments_and_underscores(text):
    assert_array_equal(parse_hex(text, np.dtype(np.int16)), np.int16([1, -2, 160]), strict=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("/* a\nb */ 01\nxx", "line 3: 'xx' is not a hexadecimal word"),
        ("01\n100", "line 2: '100' is wider than 8 bits"),
        ("01 @ffffffffff 02", "address @1 has no word"),
        ("01 /* 02", r"line 1: '/\*' is not"),
    ],
)
def test_invalid_words_and_gaps_are_rejected(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_hex(text, np.dtype(np.uint8))
