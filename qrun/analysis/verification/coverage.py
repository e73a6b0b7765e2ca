"""Count what a check against expected outputs compared, so that its verdict can state it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from qrun.analysis.verification.tensor_check import Check


@dataclass
class Coverage:
    """Totals over all samples. An output is compared only if every sample has an expected value for it.

    `other_tensors` are the computed tensors that were compared in addition to the `output_count` outputs.
    """

    output_count: int
    compared_outputs: list[str]
    other_tensors: list[str] = field(default_factory=list)
    value_count: int = 0
    nan_matches: int = 0

    def add_sample(
        self, output_names: Collection[str], compared_names: Collection[str], checks: Sequence[Check]
    ) -> None:
        """Record a sample in which comparing the tensors in `compared_names` produced `checks`."""
        self.compared_outputs = [name for name in self.compared_outputs if name in compared_names]
        other_tensors = (name for name in compared_names if name not in output_names)
        self.other_tensors = list(dict.fromkeys((*self.other_tensors, *other_tensors)))
        self.value_count += sum(check.diff.count for check in checks)
        self.nan_matches += sum(check.diff.nan_matches for check in checks)
