"""Measure each quantizer by enabling it alone in the dequantized model."""

from qrun.analysis.sensitivity.alignment.model_pair import AlignedModels
from qrun.analysis.sensitivity.effect_estimation import EstimationPolicy
from qrun.analysis.sensitivity.flat_graph import is_flattened
from qrun.analysis.sensitivity.output_measure import OutputMeasure
from qrun.analysis.sensitivity.sweep.base import Sweep
from qrun.analysis.sensitivity.sweep.control_flow import ControlFlowSweep
from qrun.analysis.sensitivity.sweep.incremental import IncrementalSweep
from qrun.session import Session

__all__ = ["Sweep", "create_sweep"]


def create_sweep(
    models: AlignedModels,
    session: Session,
    measure: OutputMeasure,
    policy: EstimationPolicy | None = None,
    has_statistics: bool = True,
) -> Sweep:
    """Return the sweep for `models`. `session` runs the quantized model, and `measure` defines an effect.

    With `policy`, the small effects on an expensive batch are estimated. Without, all are measured.
    Without `has_statistics`, the sweep records only `effects`.
    """
    if is_flattened(models.dequantized_graph):
        return ControlFlowSweep(models, session, measure, has_statistics)
    return IncrementalSweep(models, session, measure, policy, has_statistics)
