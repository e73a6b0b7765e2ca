"""Read and write tensors for hardware test benches: Verilog `$readmemh` files and C99 headers."""

import re
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np

from qrun.errors import InputError
from qrun.numerics.tensor_like import Array

_VALUES_PER_LINE = 16  # Keeps a line of 8-bit values within 100 columns.
_VALUES_PER_BLOCK = (
    _VALUES_PER_LINE << 12
)  # Bounds the memory for formatted text, and ends each block at a line end.
_VERILOG_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_HEX_TOKEN = re.compile(r"@?[0-9a-fA-F][0-9a-fA-F_]*")
_NON_FINITE_MACROS = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}


def write_hex(file: IO[bytes], values: Array) -> None:
    """Write one hexadecimal word per line: two's complement for integers, the bit pattern for floats."""
    if values.size:
        big_endian_bytes = values.astype(values.dtype.newbyteorder(">")).tobytes()
        file.write(f"{big_endian_bytes.hex(chr(10), values.itemsize)}\n".encode())


def parse_hex(text: str, dtype: np.dtype) -> Array:
    """Parse `$readmemh` text: hexadecimal words, `@address`, underscores and both comment styles.

    A word may omit leading zeros, and a later word replaces an earlier one at the same address. Raises
    ValueError for `x` and `z` digits, a word wider than `dtype`, and an address that has no word.
    """
    text = _VERILOG_COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)
    memory: dict[int, int] = {}
    address = 0
    bit_count = 8 * dtype.itemsize
    for line_number, line in enumerate(text.split("\n"), 1):
        for token in line.split():
            if not _HEX_TOKEN.fullmatch(token):
                raise ValueError(f"line {line_number}: {token[:40]!r} is not a hexadecimal word or @address")
            value = int(token.lstrip("@").replace("_", ""), 16)
            if token.startswith("@"):
                address = value
            elif value >> bit_count:
                raise ValueError(f"line {line_number}: {token[:40]!r} is wider than {bit_count} bits")
            else:
                memory[address] = value
                address += 1
    try:
        return np.array([memory[index] for index in range(len(memory))], f"u{dtype.itemsize}").view(dtype)
    except KeyError as error:
        raise ValueError(f"address @{error.args[0]:x} has no word") from None


def _format_header_start(identifier: str, includes: Sequence[str]) -> str:
    """Return the opening of an include guard for `identifier`, followed by the `#include` lines."""
    guard = f"{identifier.upper()}_H"
    return f"#ifndef {guard}\n#define {guard}\n" + "".join(f"#include <{name}>\n" for name in includes)


def _format_macros(identifier: str, numbers: Mapping[str, int | float]) -> str:
    return "".join(f"#define {f'{identifier}_{key}'.upper()} ({value})\n" for key, value in numbers.items())


def write_c_macros(file: IO[bytes], identifier: str, numbers: Mapping[str, int | float]) -> None:
    """Write a header that defines a macro for each key of `numbers`, prefixed with `identifier`."""
    header_start = _format_header_start(identifier, ["stdint.h"])
    file.write(f"{header_start}{_format_macros(identifier, numbers)}#endif\n".encode())


def write_c_array(file: IO[bytes], identifier: str, values: Array) -> None:
    """Write a header with `values` as the flat array `identifier`, and macros for its size and shape."""
    is_float = values.dtype.kind not in "iub"
    if values.dtype.kind == "O":
        raise InputError("text cannot be written as a C array.", "Leave this node out.")
    c_type = "float" if is_float else f"{'uint8' if values.dtype.kind == 'b' else values.dtype.name}_t"
    storage_dtype: np.dtype = np.dtype(np.float32 if is_float else np.int64)
    suffix = "f" if is_float else ""
    if values.dtype == np.float64:
        c_type = "double"
        storage_dtype = values.dtype
        suffix = ""
    elif values.dtype == np.uint64:
        storage_dtype = values.dtype
        suffix = "u"
    flat: Array = values.ravel().astype(storage_dtype)
    sizes = {"size": flat.size} | {f"dim{axis}": size for axis, size in enumerate(values.shape)}
    includes = ["stdint.h"] if np.isfinite(flat).all() else ["math.h", "stdint.h"]
    file.write(f"{_format_header_start(identifier, includes)}{_format_macros(identifier, sizes)}".encode())
    # C has no empty arrays.
    file.write(f"static const {c_type} {identifier}[{flat.size or 1}] = {{\n".encode())
    for start in range(0, flat.size or 1, _VALUES_PER_BLOCK):
        block = flat[start : start + _VALUES_PER_BLOCK] if flat.size else np.zeros(1, flat.dtype)
        items = block.tolist()
        if is_float:
            items = [_NON_FINITE_MACROS.get(text) or text + suffix for text in map(str, block)]
        # One format operation for the block is several times as fast as one for each value.
        field = " %s," if is_float else f" %d{suffix},"
        line_count, remainder = divmod(len(items), _VALUES_PER_LINE)
        template = f" {field * _VALUES_PER_LINE}\n" * line_count + f" {field * remainder}\n" * bool(remainder)
        file.write((template % tuple(items)).encode())
    file.write(b"};\n#endif\n")


def parse_c_array(text: str, dtype: np.dtype) -> Array:
    """Return the flat array in a header that `write_c_array` wrote."""
    literals = re.sub("[fu]?,", " ", text.partition("{")[2].partition("}")[0]).split()
    return np.array(list(map(int if dtype.kind in "iub" else float, literals)), dtype)
