"""The tolerance options of `qrun verify` and `qrun MODEL --expect`."""

import math
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from qrun.analysis.verification.tolerances import ToleranceOverrides
from qrun.errors import InputError


@dataclass(frozen=True)
class ToleranceOptions:
    """Options that bound the difference between actual and expected values."""

    exact: Annotated[bool, Option("--exact", help="Require bit-identical floats.")] = False
    rtol: Annotated[
        float | None, Option(metavar="X", help="Relative tolerance for floats.  [default: 1e-3]")
    ] = None
    atol: Annotated[
        float | None, Option(metavar="X", help="Absolute tolerance for floats.  [default: 1e-7]")
    ] = None
    steps: Annotated[
        int, Option(metavar="N", help="Tolerance for integers and dequantized outputs, in LSB.")
    ] = 0
    min_sqnr: Annotated[
        float | None, Option(metavar="DB", help="Instead, require this SQNR of each output.")
    ] = None
    min_cosine: Annotated[
        float | None, Option(metavar="X", help="Instead, require this cosine similarity of each output.")
    ] = None
    top_k: Annotated[
        int | None,
        Option(metavar="K", min=1, help="Instead, require the same K highest classes in each row."),
    ] = None

    def build_tolerances(self) -> ToleranceOverrides:
        for name, value in (("--rtol", self.rtol), ("--atol", self.atol), ("--steps", self.steps)):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} is {value}.", "Pass a finite, non-negative number.")
        if self.min_sqnr is not None and not math.isfinite(self.min_sqnr):
            raise InputError(f"--min-sqnr is {self.min_sqnr}.", "Pass a finite number of decibels.")
        if self.min_cosine is not None and not -1 < self.min_cosine <= 1:
            raise InputError(f"--min-cosine is {self.min_cosine}.", "Pass a number above -1, up to 1.")
        if self.exact and (self.rtol or self.atol):
            raise InputError("--exact conflicts with --rtol and --atol.", "Remove --exact or the tolerance.")
        has_thresholds = (self.min_sqnr, self.min_cosine, self.top_k) != (None, None, None)
        if has_thresholds and (self.exact or self.steps or (self.rtol, self.atol) != (None, None)):
            raise InputError(
                "--min-sqnr, --min-cosine and --top-k replace --exact, --rtol, --atol and --steps.",
                "Use options of only one of the two kinds.",
            )
        return ToleranceOverrides(
            rtol=self.rtol,
            atol=self.atol,
            steps=self.steps,
            exact=self.exact,
            min_sqnr_db=self.min_sqnr,
            min_cosine=self.min_cosine,
            top_k=self.top_k,
        )
