"""Serialize results as JSON."""

import dataclasses
import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from qrun.tensor_io.formats.json import to_json_lists

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# A document larger than this is buffered in a temporary file, which bounds memory use.
_MAX_BUFFERED_BYTES = 1 << 23


def to_json_object(record: DataclassInstance) -> dict[str, object]:
    """Return the fields of the dataclass `record` as JSON values, except those with `repr=False`."""
    fields = dataclasses.fields(record)
    return {field.name: to_json_value(getattr(record, field.name)) for field in fields if field.repr}


def to_json_value(value: object) -> object:
    """Convert `value` recursively to types that `json.dumps` accepts.

    JSON has no numbers for NaN and the infinities, so they become "NaN", "Infinity" and "-Infinity".
    """
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return to_json_object(value)
    match value:
        case Mapping():
            return {str(key): to_json_value(item) for key, item in value.items()}
        case list() | tuple():
            return [to_json_value(item) for item in value]
        case float() | np.ndarray() | np.generic():
            return to_json_lists(np.asarray(value))
        case np.dtype() | os.PathLike():
            return str(value)
    return value


def print_json(document: Mapping[str, object]) -> None:
    """Print `document` as JSON. If serialization raises an exception, print nothing.

    A value that is an iterator is streamed as a list. A value that is callable is called after the preceding
    values are written, so it can summarize such a list.
    """
    import tempfile  # A run without --json starts sooner without it.

    with tempfile.SpooledTemporaryFile(_MAX_BUFFERED_BYTES, "w+") as spool:
        spool.write("{")
        for index, (key, value) in enumerate(document.items()):
            spool.write(f"{',' if index else ''}\n  {json.dumps(key)}: ")
            if isinstance(value, Iterator | list | tuple):
                spool.write("[")
                for position, item in enumerate(value):
                    spool.write(f"{',' if position else ''}\n    {json.dumps(to_json_value(item))}")
                spool.write("\n  ]" if value else "]")
            else:
                spool.write(json.dumps(to_json_value(value() if callable(value) else value)))
        spool.write("\n}\n")
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout)
