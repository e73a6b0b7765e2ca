"""Read the class names of a classifier from a text or JSON file."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from qrun.errors import InputError
from qrun.tensor_io.formats.json import load_json
from qrun.tensor_io.formats.text_parsing import read_lines
from qrun.tensor_io.read import wrap_read_errors

_INDEX_PATTERN = r"""["'\[]?(?P<index>\d{1,9}(?:\.0+)?|\d(?:\.\d+)?[eE]\+0\d)["'\].)]?"""
# Each pattern matches the first or last integer field of a line. Patterns for delimited fields come first,
# followed by those that also accept spaces as separators.
_INDEXED_LINE_PATTERNS = [
    (
        re.compile(
            rf"(?:(?P<before>.*{lazy}){separator})?{lazy} *{_INDEX_PATTERN} *(?:{separator}(?P<after>.*))?"
        ),
        is_delimited,
    )
    for separator, is_delimited in ((r"[,;:|=\t]", True), (r"[,;:|=\s]", False))
    for lazy in ("?", "")
]
_REMEDY = "Write one name per line in class order, or number every line once from 0, as in `0: tench`."


def read_labels(path: Path) -> dict[int, str]:
    """Return the names by class index. Consecutive indices from 1 are shifted to start at 0."""
    with wrap_read_errors(path):
        labels = _read_json_labels(path) if path.suffix.lower() == ".json" else _read_text_labels(path)
        if not labels or min(labels) < 0:
            raise InputError("it holds a negative index." if labels else "it holds no labels.", _REMEDY)
    is_one_based = min(labels) == 1 and max(labels) == len(labels)
    return {index - is_one_based: name for index, name in labels.items()}


def align_labels(
    labels: Mapping[int, str], class_counts: set[int], warn: Callable[[str], None]
) -> dict[int, Mapping[int, str]]:
    """Return the labels, keyed by the entry of `class_counts` that they fit.

    TensorFlow's ImageNet labels start with a background class, which is dropped if the model lacks it.
    """
    label_count = max(labels) + 1
    if label_count in class_counts:
        return {label_count: labels}
    if label_count - 1 in class_counts and labels.get(0, "").lower().strip("_") in ("background", "dummy"):
        warn(f"skipped the first label, {labels[0]!r}: the model has {label_count - 1:,} classes.")
        return {label_count - 1: {index - 1: label for index, label in labels.items()}}
    class_counts_text = " or ".join(f"{class_count:,}" for class_count in sorted(class_counts)) or "no"
    raise InputError(
        f"there are {label_count:,} labels, but the model has {class_counts_text} classes.",
        "Provide one label for each class, a background class included, and no header.",
    )


def _read_json_labels(path: Path) -> dict[int, str]:
    root = load_json(path)
    try:
        table = dict(enumerate(root)) if isinstance(root, list) else root.get("id2label", root)
        for name in table.values():  # A record may hold a class index, which must not be ignored.
            if isinstance(name, dict | None) or (isinstance(name, list) and not all(map(str.strip, name))):
                raise ValueError
        return {int(key): str(name[-1] if isinstance(name, list) else name) for key, name in table.items()}
    except AttributeError, ValueError, LookupError, TypeError:
        raise InputError("it is not a table of labels.", 'Write ["cat", "dog"] or {"0": "cat"}.') from None


def _read_text_labels(path: Path) -> dict[int, str]:
    """Return the names by the class index on each line, or by line order if the lines have no indices."""
    stripped = enumerate((line.strip(" \t,;{}\xa0\ufeff\x1a") for line in read_lines(path)), 1)
    lines = {line_number: line for line_number, line in stripped if line.strip('",;')}
    error = None
    for pattern, is_delimited in _INDEXED_LINE_PATTERNS:
        matches = {line_number: pattern.fullmatch(line) for line_number, line in lines.items()}
        entries = {
            line_number: (int(float(match["index"])), _unquote_name(name))
            for line_number, match in matches.items()
            if match and (name := match["after"] or match["before"])
        }
        if 2 * len(entries) <= len(lines):
            continue
        labels = dict(entries.values())
        has_valid_range = min(labels) == 0 or (min(labels) == 1 and max(labels) == len(entries))
        if not is_delimited and not has_valid_range:
            continue  # The numbers are part of the names, as in `20 mph`.
        if len(set(labels.values())) == 1 and list(labels) == sorted(labels) and len(entries) == len(lines):
            break  # Names such as `class 0` and `class 1`, in order.
        # Only the first line with each class index is valid.
        line_by_index = {index: line_number for line_number, (index, _) in reversed(entries.items())}
        invalid_lines = lines.keys() - (line_by_index.values() if has_valid_range else ())
        first_entry_line = min(entries)  # Earlier lines are a header.
        line_number = min(
            (line_number for line_number in invalid_lines if line_number >= first_entry_line), default=0
        )
        if not line_number:
            return labels
        cause = "has a repeated or invalid index" if line_number in entries else "has no class index"
        error = error or InputError(f"line {line_number}: {lines[line_number][:40]!r} {cause}.", _REMEDY)
    if error:
        raise error
    return dict(enumerate(map(_unquote_name, lines.values())))


def _unquote_name(name: str) -> str:
    name = " ".join(name.split())
    return name[1:-1].replace('""', '"') if name[:1] + name[-1:] in ('""', "''") else name
