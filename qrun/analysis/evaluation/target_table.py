"""Read targets from a text file: one per line, or a column of a table."""

import csv
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np

from qrun.analysis.evaluation.class_names import ClassNames, parse_number
from qrun.errors import InputError
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.formats.text_parsing import Rows, read_lines
from qrun.tensor_io.read import READABLE_SUFFIXES

_TARGET_HEADER_PATTERN = re.compile(
    r"(?i)(?:(?:true|gold)[ _]?)?(?:labels?|targets?|class(?:es)?|category|y(?:_true)?|ground[ _]?truth)"
    r"(?:[ _]?(?:id|idx|index|name))?"
)
_INDEX_HEADER_PATTERN = re.compile(r"(?i)id|idx|index|row|Unnamed: 0")
_IGNORED_LINE_PATTERN = re.compile(r"""#(?:\s.*)?|"?sep=."?|[\s,;|\[\]\x1a]*""")
_TO_ASCII = str.maketrans("\u201c\u201d\xa0", '"" ', "\ufeff\u200b")
_COLUMN_REMEDY = "Add a header line in which that column is called `label`."


def read_target_table(
    path: Path,
    sample_count: int,
    source_names: Sequence[str],
    classes: ClassNames,
    warn: Callable[[str], None],
) -> Array:
    """Return the targets in `path`: in the samples' order if a column names their files, else in its own."""
    numbered_lines = enumerate((line.translate(_TO_ASCII) for line in read_lines(path)), 1)
    lines = {
        number: line for number, line in numbered_lines if not _IGNORED_LINE_PATTERN.fullmatch(line.strip())
    }
    if not lines:
        raise InputError("it holds no targets.", "Write one class index per line.")
    joined = " ".join(lines.values()).strip()
    if re.fullmatch(r"\[[^][]*\]?", joined):  # A printed list, whose lines may wrap.
        lines = {min(lines): joined}
    rows = _split_rows(lines, classes)
    header = _remove_header(rows, classes, sample_count)
    if header:
        warn(f"{path}: skipped the header {' '.join(filter(None, header))[:60]!r}.")
    if len(rows) == 1 and sample_count > 1:
        return classes.parse_targets(
            {
                f"line {number}, field {column}": text
                for number, fields in rows.items()
                for column, text in enumerate(fields, 1)
            }
        )
    has_target_title = any(map(_TARGET_HEADER_PATTERN.fullmatch, header))
    width = max(len(header) * has_target_title, *map(len, rows.values()))
    columns = [
        {f"line {number}": fields[index] if index < len(fields) else "" for number, fields in rows.items()}
        for index in range(width)
    ]
    titles = (header + [""] * width)[:width] if len(header) != width - 1 else ["", *header]  # R omits one.
    named_columns = [
        (title, column)
        for title, column in zip(titles, columns, strict=True)
        if title or any(column.values())
    ]
    if (targets := _decode_one_hot([column for _, column in named_columns], classes)) is not None:
        return targets
    target_column = _select_target_column(named_columns, classes)
    targets = classes.parse_targets(target_column)
    other_columns = [column for _, column in named_columns if column is not target_column]
    return _order_by_sample(targets, other_columns, source_names)


def _split_rows(lines: dict[int, str], classes: ClassNames) -> Rows:
    """Split `lines` at the first separator that most of them have. A class name is not split."""
    texts = [line.strip() for line in lines.values() if not classes.has_name(line.strip().strip('"'))]
    separator = next(
        (mark for mark in "\t;|, " if 2 * sum(mark in text for text in texts) > len(lines)), "\t"
    )
    rows = {}
    for number, line in lines.items():
        line = re.sub(r"^\s*\[+|\]+,?\s*$", "", line)
        if classes.has_name(line.strip().strip('"')):
            fields = [line.strip().strip('"')]
        elif separator == " ":
            fields = line.split()
        else:
            # A quotation mark in a TSV file is usually part of a sentence.
            quoting: Literal[0, 3] = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
            try:
                fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True, quoting=quoting))
            except csv.Error as error:
                raise InputError(f"line {number}: {error}.", "Check its quotation marks.") from None
        fields = [field.strip().strip("\"'").strip() for field in fields] or [""]
        while len(fields) > 1 and not fields[-1]:
            fields.pop()
        if any(fields) or line.strip() == '""':  # pandas writes "" for a missing value.
            rows[number] = fields
    return rows


def _remove_header(rows: Rows, classes: ClassNames, sample_count: int) -> list[str]:
    """Remove the leading rows that hold no target, and return the last of them."""
    header: list[str] = []
    for number, fields in list(rows.items())[:-1]:
        has_target_title = any(map(_TARGET_HEADER_PATTERN.fullmatch, fields))
        has_target = any(map(classes.is_target, fields))
        is_pandas_header = fields == ["", "0"] and len(rows) == sample_count + 1
        if has_target and not is_pandas_header:
            return header
        if len(rows) == sample_count and not has_target_title:
            return header  # It must be a sample's row, so parsing it gives the precise error.
        header = rows.pop(number)
    return header


def _decode_one_hot(columns: Sequence[dict[str, str]], classes: ClassNames) -> Array | None:
    if len(columns) != classes.count:
        return None
    values = np.array([[parse_number(text) for text in column.values()] for column in columns], np.float64)
    return classes.decode_one_hot(values.T)


def _select_target_column(
    columns: Sequence[tuple[str, dict[str, str]]], classes: ClassNames
) -> dict[str, str]:
    candidates = [column for title, column in columns if _TARGET_HEADER_PATTERN.fullmatch(title)] or [
        column
        for title, column in columns
        if not _INDEX_HEADER_PATTERN.fullmatch(title)
        and (len(columns) == 1 or _may_hold_targets(column, classes))
    ]
    if len(candidates) > 1:
        candidates = [column for column in candidates if not _is_row_index(column, is_sorted=True)]
    if len(candidates) == 2 and any(all(map(classes.has_name, column.values())) for column in candidates):
        first, second = (classes.parse_targets(column) for column in candidates)
        candidates = candidates[:1] if np.array_equal(first, second) else candidates
    if len(candidates) != 1:
        raise InputError(
            "cannot tell which column holds the targets.",
            _COLUMN_REMEDY if candidates or classes.names else "For class names, add --labels FILE.",
        )
    return candidates[0]


def _may_hold_targets(column: dict[str, str], classes: ClassNames) -> bool:
    """Return whether `column` mostly has targets, or repeated values that could be unknown class names."""
    distinct_count = len(set(column.values()))
    is_categorical = 1 < distinct_count < len(column) and distinct_count <= (classes.count or 0)
    return is_categorical or 2 * sum(map(classes.is_target, column.values())) > len(column)


def _is_row_index(column: dict[str, str], is_sorted: bool) -> bool:
    """Return whether `column` has the integers from 0 or 1 without a gap, in order if `is_sorted`."""
    numbers = [int(text) for text in column.values() if text.isdecimal() and len(text) < 10]
    numbers = numbers if is_sorted else sorted(numbers)
    return any(numbers == list(range(start, start + len(column))) for start in (0, 1))


def _order_by_sample(
    targets: Array, other_columns: Sequence[dict[str, str]], source_names: Sequence[str]
) -> Array:
    """Return `targets` in the order of `source_names`, if one of `other_columns` has file names."""
    paths = [_to_posix_path(name) for name in source_names]
    if len(set(paths)) == len(paths) > 0:
        stems = {path.stem for path in paths}
        for column in other_columns:
            keys = list(column.values())
            has_file_names = all(key.lower().endswith(READABLE_SUFFIXES) for key in keys)
            if has_file_names or stems.issubset(keys):
                return targets[_find_rows(column, paths)]
    for column in other_columns:
        if _is_row_index(column, is_sorted=False) and not _is_row_index(column, is_sorted=True):
            raise InputError(
                "its rows are numbered, but are not in that order.",
                "Put the rows in the order of the samples, and remove the column of numbers.",
            )
    return targets


def _find_rows(column: dict[str, str], paths: Sequence[PurePosixPath]) -> list[int]:
    """Return the row of each of `paths`. A key matches a path if one ends with the other."""
    rows_by_name: dict[str, list[tuple[int, tuple[str, ...]]]] = {}
    for row, key in enumerate(map(_to_posix_path, column.values())):
        rows_by_name.setdefault(key.name, []).append((row, key.parent.parts))
    rows = []
    for path in paths:
        matches = [
            row
            for row, parts in rows_by_name.get(path.name) or rows_by_name.get(path.stem) or ()
            if all(a == b for a, b in zip(reversed(parts), reversed(path.parent.parts), strict=False))
        ]
        if len(matches) != 1:
            raise InputError(
                f"it has {len(matches) or 'no'} rows for the sample {path}.", "List each sample's file once."
            )
        rows += matches
    return rows


def _to_posix_path(text: str) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", text).replace("\\", "/"))
