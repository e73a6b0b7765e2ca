"""Derive file names from tensor names, and sort numbered files."""

import re
from collections import Counter
from pathlib import Path

_MAX_STEM_LENGTH = 96  # Leaves space for a prefix and a suffix within the usual file name limit of 255 bytes.
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)


def replace_non_word_characters(name: str) -> str:
    """Return `name` with `_` for each non-word character, as most tools name a tensor's file."""
    return re.sub(r"\W", "_", name)


class FileStemGenerator:
    """Generates file stems of ASCII letters, digits and `_` that are unique on case-insensitive file systems.

    A stem may start with a digit. With a prefix, it is also a valid C identifier.
    """

    def __init__(self) -> None:
        self._used_stems: set[str] = set()
        self._collision_counts: Counter[str] = Counter()

    def make_unique_stem(self, name: str) -> str:
        """Return a stem derived from `name` that no earlier call has returned."""
        stem = (
            replace_non_word_characters(name.encode("ascii", "replace").decode())[-_MAX_STEM_LENGTH:] or "_"
        )
        if _WINDOWS_DEVICE.fullmatch(stem):
            stem += "_"
        unique_stem = stem
        while unique_stem.lower() in self._used_stems:
            self._collision_counts[stem.lower()] += 1
            unique_stem = f"{stem}_{self._collision_counts[stem.lower()] + 1}"
        self._used_stems.add(unique_stem.lower())
        return unique_stem


def get_natural_sort_key(path: Path) -> list[str | int]:
    """Return a sort key that compares digit sequences as numbers: `input_2` sorts before `input_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]
