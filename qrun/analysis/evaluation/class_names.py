"""Convert the text of a target, a class index or a class name, to a class index."""

import functools
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from qrun.errors import InputError
from qrun.numerics.tensor_like import Array

_NUMBER_PATTERN = re.compile(r"[+-]?\d+(?:[.,]\d*)?(?:[eE][+-]?\d{1,2})?")
_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_BOOLEANS = {"false": 0, "true": 1}


@dataclass
class ClassNames:
    """The classes of a model: `count`, if it is known, and `names` by index, if there are any."""

    count: int | None = None
    names: dict[int, str] = field(default_factory=dict)

    @functools.cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        """Maps each name, and each of its comma-separated synonyms, in normalized form."""
        indices: dict[str, list[int]] = {}
        for index, name in self.names.items():
            for key in {_normalize_name(part) for part in (name, *name.split(","))}:
                indices.setdefault(key, []).append(index)
        return indices

    def has_name(self, text: str) -> bool:
        return _normalize_name(text) in self._indices_by_name

    def is_target(self, text: str) -> bool:
        """Return whether `text` has the form of a target, even if it is out of range."""
        return self.has_name(text) or parse_number(text) is not None

    def find_named_class(self, text: str, location: str) -> int:
        indices = self._indices_by_name[_normalize_name(text)]
        indices = [index for index in indices if self.names[index] == text] or indices
        if len(indices) > 1:
            raise InputError(
                f"{location}: {text!r} names both class {indices[0]} and class {indices[1]}.",
                "Use class indices, or give each class its own name.",
            )
        return indices[0]

    def decode_one_hot(self, values: Array) -> Array | None:
        """Return the class of each row if `values` is a matrix of one-hot rows, else None."""
        if values.ndim != 2 or values.dtype.kind not in "biuf" or values.shape[1] < 2:
            return None
        is_one_hot = ((values == 0) | (values == 1)).all() and (values.sum(axis=1) == 1).all()
        return values.argmax(axis=1) if is_one_hot and self.count in (None, values.shape[1]) else None

    def parse_targets(self, fields: Mapping[str, str]) -> Array:
        """Return the class index of each of `fields`, which are keyed by their location for errors."""
        return np.array([self._parse_target(text, location) for location, text in fields.items()], np.int64)

    def _parse_target(self, text: str, location: str) -> int:
        number = parse_number(text)
        limit = self.count or 1 << 62
        is_index = number is not None and number.is_integer() and 0 <= number < limit
        if self.has_name(text):
            index = self.find_named_class(text, location)
            if is_index and number != index and text.lower() not in _BOOLEANS:
                raise InputError(
                    f"{location}: {text!r} may be a class index, or the name of class {index}.",
                    "Remove --labels to read it as an index, or use names that are not numbers.",
                )
            return index
        if number is None:
            cause = (
                f"{text[:40]!r} is neither a class index nor a known class name" if text else "it is empty"
            )
            remedy = (
                "Write a class index or name there."
                if self.names or not text
                else "Name the classes with --labels FILE."
            )
            raise InputError(f"{location}: {cause}.", remedy)
        if limit > 1000 and _THOUSANDS_PATTERN.fullmatch(text):
            raise InputError(f"{location}: {text!r} is ambiguous.", "Write integers without separators.")
        if not is_index:
            valid_range = f" from 0 to {self.count - 1}" if self.count else ""
            raise InputError(
                f"{location}: {text!r} is not a class index{valid_range}.",
                "The targets seem to count from 1: subtract 1 from each."
                if number == self.count
                else "Correct it, or remove the sample.",
            )
        return int(number)


def parse_number(text: str) -> float | None:
    if text.lower() in _BOOLEANS:
        return float(_BOOLEANS[text.lower()])
    return float(text.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(text) else None


def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())
