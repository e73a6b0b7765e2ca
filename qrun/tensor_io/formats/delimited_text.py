"""Read and write `.txt`, `.csv` and `.tsv` tensors: flat values, or a table whose rows span the last axes."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, takewhile
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from qrun.errors import InputError
from qrun.graph.shapes import format_shape, matches_shape
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.formats import text_parsing
from qrun.tensor_io.formats.json import make_number_array
from qrun.tensor_io.formats.text_parsing import Rows, is_number
from qrun.tensor_io.tensor_spec import TensorSpec, cast_if_representable, get_static_size, reshape_to_spec

# Text that starts with a letter, other than a missing value or a number as in `tensor(1)` and `EUR 1.5`.
_NAME = re.compile(r"(?i)(?!(?:n/?a|null|none|#.*|[\w.]+\(\W*\d.*|\S+ \d+[.,]\d+)$)\W*[^\W\d]")
# A word within running text, or a horizontal rule.
_TITLE = re.compile(r"\s[^\W\d]{4}|[-=*]{3}")
_INDEX_TITLE = re.compile(r"(?i)unnamed: 0|index|idx|id|row")
_INNERMOST_LIST = re.compile(r"(?<!\w)\[[-+.,\s]*\d[-+.,e\s\d]*\]")


class _Interpretation(NamedTuple):
    """One way to separate the data of a table from its header and index."""

    rows: Rows
    skipped: list[str]
    """Descriptions of the rows and columns that are not data."""
    ambiguity: str
    """The error to report if an earlier interpretation also fits. If empty, the earlier one is used."""


def read_text(path: Path, spec: TensorSpec, on_note: Callable[[str], None]) -> Array:
    """Return the only interpretation of the file that fits `spec`, and report skipped parts to `on_note`."""
    if spec.shape and 0 in spec.shape and not path.read_bytes().strip():
        return reshape_to_spec(np.empty(0, spec.dtype), spec)
    if spec.dtype is not None and spec.dtype.kind == "O" and path.stat().st_size:
        return reshape_to_spec(np.array(text_parsing.read_lines(path), object), spec)
    raw_lines = text_parsing.read_lines(path, "replace")  # Numbers are ASCII in any encoding of the header.
    lines = text_parsing.select_content_lines(raw_lines)
    list_count = len(_INNERMOST_LIST.findall("\n".join(raw_lines[line_number - 1] for line_number in lines)))
    selected: _Interpretation | None = None
    tensor = None
    errors = []
    for separator in text_parsing.find_separators(list(lines.values())):
        for candidate in _list_interpretations(text_parsing.split_rows(lines, separator), spec):
            try:
                values = _build_tensor(candidate.rows, spec, list_count)
            except InputError as error:
                errors.append(error)
                continue
            if selected is None:
                selected = candidate
                tensor = values
            elif candidate.ambiguity:
                first_line = min(selected.rows)
                raise InputError(
                    f"line {first_line}: {lines[first_line].strip()[:40]!r} "
                    f"is ambiguous: {candidate.ambiguity}.",
                    "Set the shape with --dim, remove any header and index, or write data as 1.0 or +1.",
                )
    if selected is None or tensor is None:
        raise errors[0]
    if selected.skipped:
        on_note(f"text for {spec.name!r}: skipped {' and '.join(selected.skipped)}.")
    return tensor


def _expects_floats(spec: TensorSpec) -> bool:
    return spec.dtype is None or "float" in spec.dtype.name


def _is_name(field: str) -> bool:
    return not is_number(field) and _NAME.match(field) is not None


def _is_header(row: list[str], last_row: list[str]) -> bool:
    """Return whether `row` is a title or header, not a data row with a typo, sample name or missing value."""
    names = [field for field in row if _is_name(field) or _TITLE.search(field)]
    if 2 * len(names) > sum(map(bool, row)) or not any(map(is_number, row)):
        return bool(names)
    is_title = len(row) != len(last_row) and row[0] in names and not _is_name(last_row[0])
    return is_title and not re.search(r"\d\.\d", " ".join(filter(is_number, row)))


def _is_range(values: Sequence[str], start: int) -> bool:
    """Return whether `values` are the consecutive integers from `start`, in decimal."""
    return bool(values) and all(value == str(index) for index, value in enumerate(values, start))


def _list_interpretations(rows: Rows, spec: TensorSpec) -> Iterator[_Interpretation]:
    """Yield the table with and without a numeric header row and an index column, in order of preference."""
    table = list(rows.values())
    headers = list(takewhile(lambda row: _is_header(row, table[-1]), table))
    skipped = [f"the header {' '.join(row).strip()[:30]!r}" for row in headers[:3]]
    if not (table := table[len(headers) :]):
        raise InputError("it holds no numbers.", "Separate numbers with commas, semicolons, tabs or spaces.")
    if len(table) > 1 and table[1][0] and not table[0][0] and _is_range(table[0][1:], 0):
        headers.append(table.pop(0))
        skipped.append("the row of column numbers")
    header = headers[-1] if headers and len(headers[-1]) == len(table[0]) else ["?"]
    # In a single row, only leading fields can be names: a later non-numeric or empty field is an error.
    candidates = table[0] if len(table) > 1 else takewhile(lambda field: not is_number(field), table[0])
    columns = {i: [row[i] for row in table if i < len(row)] for i, _ in enumerate(candidates)}
    skipped_columns = {i for i, column in columns.items() if not any(column) or all(map(_is_name, column))}
    first_column = next((i for i, field in enumerate(table[0]) if field), 0)
    title = header[first_column] if first_column < len(header) else "?"
    if not title:  # pandas and R write no title above the index.
        skipped_columns.add(first_column)
    skipped += [f"column {i + 1}" for i in sorted(skipped_columns) if table[0][i]]
    table = [[field for i, field in enumerate(row) if i not in skipped_columns] for row in table]
    first_row = table[0] if len(table) > 1 else []
    is_likely_header = _is_range(first_row, 0) or (
        len(first_row) > 1 and all(re.search("[.,]", field) for field in table[1])
    )
    may_be_header = _is_range(first_row, 0) or (
        _is_range(first_row, 1) and (len(first_row) > 2 or is_likely_header)
    )
    for first_data_row in (0, 1) if may_be_header else (0,):
        body = dict(zip(list(rows)[len(headers) + first_data_row :], table[first_data_row:], strict=True))
        notes = [*skipped, "the row of column numbers"] if first_data_row else skipped
        if first_data_row:
            yield _Interpretation(body, notes, "column numbers, or data" if is_likely_header else "")
        else:
            yield _Interpretation(
                body, notes, "two numbers, or one with a decimal comma" if _expects_floats(spec) else ""
            )
        index_column = [row[0] for row in body.values() if len(row) > 1]
        has_index = any(
            _is_range(index_column, base) and (headers or first_data_row or len(index_column) > base + 1)
            for base in (0, 1)
        )
        if len(index_column) == len(body) and (
            has_index or (first_column not in skipped_columns and _INDEX_TITLE.fullmatch(title))
        ):
            body = {line_number: row[1:] for line_number, row in body.items()}
            yield _Interpretation(
                body, [*notes, "the column of row numbers"], "the first column may be an index, or data"
            )


def _build_tensor(rows: Rows, spec: TensorSpec, list_count: int) -> Array:
    """Parse and reshape `rows`. `list_count` is the number of innermost bracketed lists in the text."""
    values = cast_if_representable(
        make_number_array(text_parsing.parse_numbers(rows, not _expects_floats(spec))), spec.dtype
    )
    first_line, column_count = next((line_number, len(row)) for line_number, row in rows.items())
    is_single_sample = spec.shape is not None and values.size == get_static_size(spec.shape)
    row_count = len(rows)
    if list_count > 1 and not is_single_sample and list_count != row_count:
        raise InputError(
            f"line {first_line}: its {list_count:,} bracketed rows are on {row_count:,} lines.",
            "Write one row per line, set the shape with --dim, or save nested lists as .json.",
        )
    if uneven_line := next(
        (line_number for line_number, row in rows.items() if len(row) != column_count), None
    ):
        if is_single_sample:  # Flat values, wrapped into lines.
            return reshape_to_spec(values, spec)
        raise InputError(
            f"line {uneven_line} has {len(rows[uneven_line])} values, "
            f"but line {first_line} has {column_count}.",
            "Give every row the same number of values.",
        )
    if row_count == 1 or column_count == 1:
        return reshape_to_spec(values, spec)
    if spec.shape is None or matches_shape((row_count, column_count), spec.shape):
        return values.reshape(row_count, column_count)
    values = reshape_to_spec(values, spec)
    leading_sizes, trailing_sizes = (
        set(accumulate(shape, operator.mul)) for shape in (values.shape, values.shape[::-1])
    )
    if column_count in trailing_sizes or (is_single_sample and column_count not in leading_sizes):
        return values
    raise InputError(
        f"its {row_count:,} rows of {column_count:,} values do not fit the shape {format_shape(spec.shape)}.",
        "Each row must run along the last axes. Transpose the table, or remove non-data columns.",
    )


def write_text_table(file: IO[bytes], values: Array, separator: str) -> None:
    """Write `values` with the last axis as columns, using the fewest digits that round-trip exactly."""
    if values.dtype.kind in "Oc":
        raise InputError("only real numbers can be saved as a table.", "Save it as .json, .npy or .pb.")
    if values.dtype.kind not in "iu" and values.dtype not in (np.float16, np.float32):
        values = values.astype(np.float64 if "float" in values.dtype.name else np.int64)
    table = values.reshape(math.prod(values.shape[:-1]), *values.shape[-1:] or (1,))
    if len(table) > 1 and table.size:
        first_row, first_column = (list(map(str, part)) for part in (table[0], table[:, 0]))
        if _is_range(first_row, 0) or (
            len(first_row) > 1 and (_is_range(first_column, 0) or _is_range(first_column, 1))
        ):
            file.write(b"+")  # The sign distinguishes data from a header or index that pandas writes.
    for row in table:
        file.write(f"{separator.join(map(str, row))}\n".encode())
