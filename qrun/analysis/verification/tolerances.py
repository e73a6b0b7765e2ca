"""Resolve the tolerance of a check from the user's options and a test directory's files."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from qrun.analysis.metrics import Tolerance
from qrun.errors import InputError
from qrun.tensor_io.read import wrap_read_errors

# The keys of ONNX's data.json, and of the config.txt that ONNX Runtime's test runner reads.
_TOLERANCE_KEYS = {
    "rtol": "rtol",
    "atol": "atol",
    "relative_per_sample_tolerance": "rtol",
    "per_sample_tolerance": "atol",
}


@dataclass(frozen=True)
class CheckTolerance(Tolerance):
    """A `Tolerance` whose elementwise rule is replaced by the thresholds that are not None."""

    min_sqnr_db: float | None = None
    min_cosine: float | None = None
    top_k: int | None = None

    @property
    def has_thresholds(self) -> bool:
        return (self.min_sqnr_db, self.min_cosine, self.top_k) != (None, None, None)


@dataclass(frozen=True)
class ToleranceOverrides:
    """The tolerances that the user specified. None selects the test directory's value or ONNX's default."""

    rtol: float | None = None
    atol: float | None = None
    steps: int = 0
    exact: bool = False
    min_sqnr_db: float | None = None
    min_cosine: float | None = None
    top_k: int | None = None

    def resolve_tolerance(self, directory: Path | None = None) -> CheckTolerance:
        """Return the effective tolerance for the test directory `directory`."""
        if self.exact:
            return CheckTolerance(rtol=0.0, atol=0.0, steps=self.steps, exact=True)
        needs_defaults = self.rtol is None or self.atol is None
        stored = _read_directory_tolerances(directory) if directory and needs_defaults else {}
        return CheckTolerance(
            rtol=stored.get("rtol", Tolerance.rtol) if self.rtol is None else self.rtol,
            atol=stored.get("atol", Tolerance.atol) if self.atol is None else self.atol,
            steps=self.steps,
            min_sqnr_db=self.min_sqnr_db,
            min_cosine=self.min_cosine,
            top_k=self.top_k,
        )


def _read_directory_tolerances(directory: Path) -> dict[str, float]:
    """Return "rtol" and "atol" as far as config.txt or data.json sets them. data.json takes precedence."""
    from qrun.tensor_io.formats.json import load_json
    from qrun.tensor_io.formats.text_parsing import read_lines

    tolerances: dict[str, float] = {}
    for path in (directory / "config.txt", directory / "data.json"):
        if not path.exists():
            continue
        with wrap_read_errors(path):
            if path.suffix == ".json":
                entries = load_json(path)
            else:
                pairs = (
                    re.split("[:=]", line.partition("#")[0], maxsplit=1)
                    for line in read_lines(path, "replace")
                )
                entries = {pair[0].strip().lower(): pair[-1].strip(" \t\"'") for pair in pairs}
            if not isinstance(entries, dict):
                raise InputError(
                    "the top-level value is not a JSON object.", 'Write {"rtol": 0.001, "atol": 1e-7}.'
                )
            tolerances |= {
                name: _parse_tolerance(key, entries[key])
                for key, name in _TOLERANCE_KEYS.items()
                if key in entries
            }
    return tolerances


def _parse_tolerance(key: str, value: object) -> float:
    try:
        if isinstance(value, str | int | float) and 0 <= float(value) < math.inf:
            return float(value)
    except ValueError, OverflowError:
        pass
    raise InputError(
        f"{key} is {value!r}.", "Write a non-negative number with a decimal point, such as 0.001."
    )
