"""Choose the edits that lower a model's error most for their cost."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from qrun.analysis.repair.bias_correction import propose_bias_corrections
from qrun.analysis.repair.edits import METHODS, Edit, Method, list_removed_quantizers
from qrun.analysis.repair.proposals import Proposer, Upgrade
from qrun.analysis.repair.rewriter import EditedModel, RewriteContext
from qrun.analysis.repair.trials import Trial, measure_quantizer_noise
from qrun.analysis.sensitivity.output_measure import OutputNoiseAccumulator
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.analysis.sensitivity.results import Finding

_MIN_GAIN = 1.02
"""An edit is kept if it divides the noise by this, which is 0.09 dB."""
_NEGLIGIBLE_NOISE = 0.25
"""The quantizers that are left alone cause at most this fraction of the noise that the goal allows."""
_ROUND_NOISE_FRACTION = 0.25
"""A round of upgrades is expected to remove this fraction of the noise, or as much as the goal needs."""
_MIN_GAIN_PER_COST = 0.5
"""Without a target, an upgrade that adds 1% of size or work must remove this many percent of the noise."""
_MAX_COMBINED_ROUNDS = 3
_MAX_REJECTIONS = 3
_REDUCED_RANGE_GROUPS = 16
_MAX_CLIPPED_QUANTIZERS = 4
_CLIPPED_RANGE_FRACTIONS = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32)


@dataclass(frozen=True, kw_only=True)
class Goal:
    """When a search ends. `get_level_db` gives the figure of a measurement that should reach `level_db`."""

    level_db: float
    get_level_db: Callable[[OutputNoiseAccumulator], float]
    is_explicit: bool
    """Whether the user set `level_db`. Otherwise the edits that cost nothing are made beyond it too."""
    max_bytes: float
    max_lost_layers: float
    """Limits the layers that get float or 16-bit operands."""
    max_float_layers: float

    def compute_excess_noise(self, trial: Trial) -> float:
        """Return the factor by which the noise of `trial` exceeds the goal, on the worse set of samples."""
        level_db = min(map(self.get_level_db, (trial.search_error, trial.reserved_error)))
        return 10 ** min(max((self.level_db - level_db) / 10, -100), 100)

    def is_reached(self, trial: Trial) -> bool:
        return self.compute_excess_noise(trial) <= 1


class Search:
    """A greedy search from the trial `original`. `steps` lists the accepted trials in order."""

    def __init__(
        self,
        *,
        context: RewriteContext,
        proposer: Proposer,
        original: Trial,
        findings: Mapping[Quantizer, Finding],
        noise: Mapping[Quantizer, float],
        methods: Collection[Method],
        goal: Goal,
        get_size: Callable[[Trial], int],
    ) -> None:
        self._context = context
        self._proposer = proposer
        self._findings = findings
        self._noise = {quantizer: min(noise[quantizer], 1e200) for quantizer in findings}
        """The noise that each quantizer causes on its own in the last step."""
        self._methods = methods
        self._goal = goal
        self._get_size = get_size
        self._upgrades: list[Upgrade] = []
        self._rejected: set[tuple[Method, Quantizer]] = set()
        self._rejected_count = 0
        self.steps = [original]

    def run(self) -> None:
        """Make the edits that cost nothing, and then buy precision until the goal or a limit is reached."""
        self._apply_rewrites()
        if self.steps[0].measurer.evaluator.quantized.arithmetic == "ort-avx2":
            self._reduce_weight_ranges()
        if not (self._goal.is_explicit and self._goal.is_reached(self.steps[-1])):
            self._clip_outliers()
        while not (self._goal.is_explicit and self._goal.is_reached(self.steps[-1])):
            # A correction compensates the errors of all earlier layers, so any further edit invalidates it.
            current = self.steps[-1]
            corrected = self._correct_biases(current)
            excess_noise = self._goal.compute_excess_noise(corrected or current)
            if excess_noise <= 1 or not self._apply_upgrades(current.noise / excess_noise):
                self._accept_trial(corrected)
                return

    def _build_trial(self, edits: Iterable[Edit]) -> Trial:
        edits = tuple(edits)
        original = self.steps[0]
        if not edits:
            return original
        graph = EditedModel(self._context, edits).build_model_graph()
        return Trial(edits, graph, original.measurer, original.export_graph)

    def _is_improvement(self, trial: Trial, previous: Trial) -> bool:
        return self._fits_size(trial) and trial.noise * _MIN_GAIN < previous.noise

    def _fits_size(self, trial: Trial) -> bool:
        return self._get_size(trial) <= self._goal.max_bytes

    def _accept_trial(self, trial: Trial | None) -> None:
        if trial is not None:
            self.steps[-1].release_session()
            self.steps.append(trial)

    def _list_significant_quantizers(self) -> list[Quantizer]:
        """Return the quantizers in descending order of noise, without those that the goal can tolerate."""
        current = self.steps[-1]
        allowed_noise = 10 ** (-self._goal.level_db / 10)
        if 0 < current.noise < math.inf:
            allowed_noise = min(allowed_noise, current.noise / self._goal.compute_excess_noise(current))
        ranked = sorted(self._noise, key=self._noise.__getitem__, reverse=True)
        remaining = _NEGLIGIBLE_NOISE * allowed_noise
        while ranked and (remaining := remaining - self._noise[ranked[-1]]) >= 0:
            ranked.pop()
        return ranked

    def _apply_rewrites(self) -> None:
        """Apply all proposed rewrites, and then revert those that do not help.

        While other faults destroy the output, a single good edit shows no gain there.
        """
        edits = self._proposer.propose_rewrites(self._list_significant_quantizers())
        if not edits:
            return
        trial = self._build_trial(edits)
        affected = {edit: self._list_affected_quantizers(edit) for edit in edits}
        changed = dict.fromkeys(x for group in affected.values() for x in group if x in self._noise)
        noise = measure_quantizer_noise(self._context, trial, changed)

        def lowers_noise(edit: Edit) -> bool:
            before, after = (math.fsum(x.get(q, 0) for q in affected[edit]) for x in (self._noise, noise))
            return after < before

        folded_weights = {
            x for edit in edits if edit.method == "fold" and lowers_noise(edit) for x in affected[edit]
        }
        kept = [
            edit
            for edit in edits
            if lowers_noise(edit) or (edit.method == "per-channel" and edit.quantizer in folded_weights)
        ]
        if len(kept) < len(edits):
            trial = self._build_trial(kept)
        for method in reversed(METHODS):
            others = [edit for edit in trial.edits if edit.method != method]
            if len(others) < len(trial.edits):
                simpler = self._build_trial(others)
                trial = trial if self._is_improvement(trial, simpler) else simpler
        if self._is_improvement(trial, self.steps[-1]):
            self._noise |= {x: noise[x] for edit in trial.edits for x in affected[edit] if x in noise}
            self._accept_trial(trial)

    def _list_affected_quantizers(self, edit: Edit) -> list[Quantizer]:
        weights = self._context.fold_sites[edit.quantizer].weights if edit.method == "fold" else []
        return [edit.quantizer, *weights]

    def _reduce_weight_ranges(self) -> None:
        """Give 7-bit weights to the groups of layers in which saturation costs more than that bit.

        The ranking runs in float, so it does not show saturation.
        """
        edits = self._proposer.propose_reduced_ranges()
        best = self.steps[-1]
        for group in itertools.batched(edits, len(edits) // _REDUCED_RANGE_GROUPS + 1, strict=False):
            replaced = {(edit.method, edit.quantizer) for edit in group}
            others = (edit for edit in best.edits if (edit.method, edit.quantizer) not in replaced)
            trial = self._build_trial([*others, *group])
            if self._is_improvement(trial, best):
                best = trial
                self._noise |= {x.quantizer: 4 * self._noise.get(x.quantizer, 0) for x in group}
        self._accept_trial(None if best is self.steps[-1] else best)

    def _clip_outliers(self) -> None:
        """Halve the range of the worst quantizers that outliers stretch, for as long as that helps."""
        removed = list_removed_quantizers(self.steps[-1].edits)
        candidates = [
            quantizer
            for quantizer in self._list_significant_quantizers()[:_MAX_CLIPPED_QUANTIZERS]
            if self._proposer.can_recalibrate(quantizer)
            and self._findings[quantizer].cause == "outliers"
            and quantizer not in removed
        ]
        best = self.steps[-1]
        for quantizer in candidates:
            others = [x for x in best.edits if (x.method, x.quantizer) != ("recalibrate", quantizer)]
            for fraction in _CLIPPED_RANGE_FRACTIONS:
                trial = self._build_trial([*others, Edit("recalibrate", quantizer, range_fraction=fraction)])
                if not self._is_improvement(trial, best):
                    break
                self._noise[quantizer] = max(
                    self._noise[quantizer] / 4, self._noise[quantizer] - best.noise + trial.noise
                )
                best = trial
        self._accept_trial(None if best is self.steps[-1] else best)

    def _correct_biases(self, trial: Trial) -> Trial | None:
        """Return `trial` with corrected biases, or None unless that lowers the error."""
        if "bias" not in self._methods:
            return None
        evaluator = trial.measurer.evaluator
        batches = [evaluator.io_mapping.rename_feeds(batch.feeds) for batch in trial.measurer.samples.search]
        corrections = propose_bias_corrections(
            self._context, trial.edits, batches, evaluator.quantized.options
        )
        if not corrections:
            return None
        corrected = self._build_trial([*trial.edits, *corrections])
        return corrected if self._is_improvement(corrected, trial) else None

    def _apply_upgrades(self, goal_noise: float) -> bool:
        """Apply rounds of upgrades until the noise is `goal_noise`, and return whether any was accepted."""
        step_count = len(self.steps)
        while self._rejected_count < _MAX_REJECTIONS and self.steps[-1].noise > goal_noise:
            current = self.steps[-1]
            first_round = self._extend_upgrades(current, [], goal_noise)
            if not first_round:
                break
            upgrades = first_round
            # Errors can cancel, so that a round gains only together with the following ones.
            for _ in range(_MAX_COMBINED_ROUNDS):
                trial = self._build_trial(_add_upgrades(current.edits, upgrades))
                while len(upgrades) > 1 and not self._fits_size(trial):  # Their sizes are estimates.
                    upgrades = upgrades[:-1]
                    trial = self._build_trial(_add_upgrades(current.edits, upgrades))
                if self._is_improvement(trial, current):
                    self._upgrades += upgrades
                    self._noise |= {edit.quantizer: 0.0 for x in upgrades for edit in x.edits}
                    self._accept_trial(trial)
                    break
                if not (next_round := self._extend_upgrades(current, upgrades, goal_noise)):
                    break
                upgrades = [*upgrades, *next_round]
            if self.steps[-1] is current:
                self._rejected.update(upgrade.key for upgrade in first_round)
                self._rejected_count += 1
        return len(self.steps) > step_count

    def _extend_upgrades(self, current: Trial, pending: list[Upgrade], goal_noise: float) -> list[Upgrade]:
        """Return the round that follows `pending`, in descending order of noise reduction per cost."""
        candidates = [
            x for x in self._proposer.list_upgrades(current.edits, self._noise) if x.key not in self._rejected
        ]
        total_noise = math.fsum(self._noise.values())
        needed_fraction = 1 - goal_noise / current.noise if current.noise < math.inf else 1
        min_fraction = 1 - 1 / _MIN_GAIN
        # A round that aims at little more than the minimum gain could miss it by chance.
        round_noise = total_noise * min(max(needed_fraction, 4 * min_fraction), _ROUND_NOISE_FRACTION)
        min_ratio = 0.0 if self._goal.is_explicit else _MIN_GAIN_PER_COST * total_noise
        model_bytes = self._get_size(current)
        selected: list[Upgrade] = []
        removed_noise = 0.0
        while removed_noise < round_noise:
            chosen = (*pending, *selected)
            taken = {edit.quantizer for upgrade in chosen for edit in upgrade.edits}
            size = model_bytes + sum(upgrade.added_bytes for upgrade in chosen)
            lost_layers = {layer for x in (*self._upgrades, *chosen) for layer in x.lost_layers}
            float_layers = {layer for x in (*self._upgrades, *chosen) for layer in x.float_layers}
            ratios = {
                upgrade: upgrade.noise_reduction
                / self._proposer.compute_cost(upgrade, lost_layers, model_bytes)
                for upgrade in candidates
                if size + upgrade.added_bytes <= self._goal.max_bytes
                and len(lost_layers | upgrade.lost_layers) <= self._goal.max_lost_layers
                and len(float_layers | upgrade.float_layers) <= self._goal.max_float_layers
                and upgrade.edits[0].quantizer not in taken
            }
            best = max(ratios, key=ratios.__getitem__, default=None)
            if best is None or ratios[best] < min_ratio:
                break
            selected.append(best)
            removed_noise += best.noise_reduction
        return selected if removed_noise > min_fraction * total_noise else []


def _add_upgrades(edits: Sequence[Edit], upgrades: Sequence[Upgrade]) -> list[Edit]:
    """Return `edits` with those of `upgrades`, and without the edits that these make unnecessary."""
    added = {edit.quantizer: edit for upgrade in upgrades for edit in upgrade.edits}

    def is_needed(edit: Edit) -> bool:
        upgrade = added.get(edit.quantizer)
        return upgrade is None or (upgrade.method == "widen" and edit.method != "fold")

    return [*filter(is_needed, edits), *added.values()]
