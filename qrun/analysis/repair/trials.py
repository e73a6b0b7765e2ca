"""Build the model for a list of edits, and measure it."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qrun.analysis.non_finite import NonFiniteOrigin, find_non_finite_origin
from qrun.analysis.repair.edits import Edit
from qrun.analysis.repair.model_export import ExportedModel
from qrun.analysis.repair.rewriter import PART_SUFFIX, EditedModel, RewriteContext
from qrun.analysis.repair.sample_split import SampleSplit
from qrun.analysis.sensitivity.alignment.model_pair import AlignedModels
from qrun.analysis.sensitivity.effect_estimation import EstimationPolicy
from qrun.analysis.sensitivity.evaluator import ModelEvaluator
from qrun.analysis.sensitivity.model_io import Batch, IoMapping
from qrun.analysis.sensitivity.output_measure import (
    OutputMeasure,
    OutputNoiseAccumulator,
    OutputQualityAccumulator,
)
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.analysis.sensitivity.sweep import Sweep, create_sweep
from qrun.errors import InputError
from qrun.graph.dtypes import is_float
from qrun.graph.ir import Graph
from qrun.session import Session

_MAX_MEASURED_WEIGHTS = 12


class SampleMeasurer:
    """Measures variants of the quantized model on `samples`. The float model runs once for each batch."""

    def __init__(self, evaluator: ModelEvaluator, measure: OutputMeasure, samples: SampleSplit) -> None:
        self.evaluator = evaluator
        self.measure = measure
        self.samples = samples
        self._expected = {
            id(batch): evaluator.run_reference(batch, measure)
            for batch in (*samples.search, *samples.reserved)
        }

    def get_worst_sqnr_db(self, error: OutputNoiseAccumulator) -> float:
        """Return the lowest SQNR of any output or part of one. Labels count only if no output is float."""
        expected = next(iter(self._expected.values()))
        names = [name for name, x in expected.items() if isinstance(x, np.ndarray) and is_float(x.dtype)]
        return min(part.sqnr_db for name in names or error.output_noise for part in error.output_noise[name])

    def find_non_finite_reference(self) -> NonFiniteOrigin | None:
        """Return the origin of the first NaN or infinity in the float model's outputs, if there is one."""
        origins = (
            find_non_finite_origin(self.evaluator.reference, batch.feeds, self._expected[id(batch)])
            for batch in (*self.samples.search, *self.samples.reserved)
        )
        return next(filter(None, origins), None)

    def measure_search(self, session: Session) -> OutputNoiseAccumulator:
        return self._accumulate_error(session, self.samples.search, self.measure.create_accumulator())

    def measure_reserved(self, session: Session) -> OutputQualityAccumulator:
        """Measure on the reserved samples or, if there are none, on the others."""
        batches = self.samples.reserved or self.samples.search
        return self._accumulate_error(session, batches, OutputQualityAccumulator(self.measure))

    def _accumulate_error[Noise: OutputNoiseAccumulator](
        self, session: Session, batches: Sequence[Batch], noise: Noise
    ) -> Noise:
        for batch in batches:
            actual = self.evaluator.run_candidate(session, batch, self.measure)
            noise.add_batch(actual, self._expected[id(batch)], batch.feeds)
            self.evaluator.advance_progress(1)
        return noise

    def run_sweep(
        self, models: AlignedModels, session: Session, measure: OutputMeasure, has_statistics: bool = True
    ) -> Sweep:
        """Measure each of `models.quantizers` on its own, on the ranking samples."""
        # Estimates suffice to order upgrades, but not to compare a quantizer before and after a rewrite.
        is_weight_only = all(quantizer.kind != "activation" for quantizer in models.all_quantizers)
        policy = EstimationPolicy(0, _MAX_MEASURED_WEIGHTS) if is_weight_only and has_statistics else None
        sweep = create_sweep(models, session, measure, policy, has_statistics)
        for batch in self.samples.ranking:
            feeds = self.evaluator.io_mapping.rename_feeds(batch.feeds)
            sweep.add_batch(feeds, lambda: self.evaluator.advance_progress(1))
        return sweep


@dataclass(eq=False)
class Trial:
    """The model after `edits`. Each property is computed on first use."""

    edits: tuple[Edit, ...]
    graph: Graph
    measurer: SampleMeasurer
    export_graph: Callable[[Graph], ExportedModel]

    @cached_property
    def session(self) -> Session:
        return self.measurer.evaluator.create_session(self.graph)

    @cached_property
    def search_error(self) -> OutputNoiseAccumulator:
        return self.measurer.measure_search(self.session)

    @cached_property
    def reserved_error(self) -> OutputQualityAccumulator:
        return self.measurer.measure_reserved(self.session)

    @cached_property
    def exported(self) -> ExportedModel:
        return self.export_graph(self.graph)

    @property
    def noise(self) -> float:
        return self.search_error.noise_ratio

    def validate_reference(self) -> None:
        """Raise InputError if non-finite outputs of the float model make this trial's error infinite."""
        origin = self.measurer.find_non_finite_reference()
        if origin and not math.isfinite(self.noise + self.reserved_error.noise_ratio):
            raise InputError(
                f"the float model gives no reference to measure against. {origin.describe()}",
                "Remove the samples that cause it, or correct the float model.",
            )

    def release_session(self) -> None:
        """Complete the measurements, and free the packed weights and the arena of the session."""
        _ = self.search_error, self.reserved_error
        self.__dict__.pop("session", None)


def measure_quantizer_noise(
    context: RewriteContext, trial: Trial, quantizers: Collection[Quantizer]
) -> dict[Quantizer, float]:
    """Return the noise that each of `quantizers` causes on its own in the model of `trial`."""
    # The float model with the same folded weights is the trial's model without its quantizers.
    reference = EditedModel(context, trial.edits).build_model_graph(context.structure.models.all_quantizers)
    io_mapping = IoMapping(
        *(
            {info.name: info.name for info in infos}
            for infos in (reference.required_inputs, reference.outputs)
        )
    )
    # These SQNRs make the alignment take every weight as it is, since none was rescaled or trained.
    models = AlignedModels(reference, trial.graph, io_mapping, -math.inf, lambda graph: 0.0)
    by_name = {quantizer.entry_names[0]: quantizer for quantizer in quantizers}
    owners = {
        quantizer: by_name.get(name) or by_name.get(name.rpartition(PART_SUFFIX)[0])
        for quantizer in models.quantizers
        for name in quantizer.entry_names[:1]
    }
    models.quantizers = [quantizer for quantizer, owner in owners.items() if owner]
    noise = dict.fromkeys(quantizers, 0.0)
    if models.quantizers:
        sweep = trial.measurer.run_sweep(models, trial.session, trial.measurer.measure, has_statistics=False)
        for quantizer, owner in owners.items():
            if owner is not None:
                noise[owner] += sweep.effects[quantizer].noise_ratio
    return noise
