"""The notes of a comparison, which qualify its figures."""

from collections.abc import Iterable, Iterator

from qrun.analysis.sensitivity.alignment.model_pair import AlignedModels
from qrun.analysis.sensitivity.evaluator import ModelEvaluator
from qrun.analysis.sensitivity.output_measure import OutputMeasure, OutputNoiseAccumulator
from qrun.analysis.sensitivity.results import OutputQuality
from qrun.analysis.sensitivity.sweep import Sweep

_MIN_DEQUANTIZED_SQNR_DB = 40
"""Below this SQNR, the dequantized model's own error is large enough to distort the ranking."""


def generate_output_notes(outputs: Iterable[OutputQuality]) -> Iterator[str]:
    """Yield a note for each part of an output that is zero in the quantized model only."""
    for output in outputs:
        for part in (part for part in output.parts if part.all_zero):
            last_index = "and above" if part is output.parts[-1] else f"to {part.stop - 1}"
            yield (
                f"In output {output.name!r}, channels {part.start} {last_index} (axis {part.axis}) are all "
                "zero in the quantized model."
            )


def generate_sweep_notes(sweep: Sweep, output_measure: OutputMeasure) -> Iterator[str]:
    if skipped := [quantizer for quantizer in sweep.effects if quantizer not in sweep.executed]:
        yield (
            f"Quantizers that are not ranked, because no sample runs their subgraph: {len(skipped):,}, "
            f"such as that of {skipped[0].source!r}."
        )
    if sweep.measure is not output_measure:
        yield (
            "Any noise can change what NonMaxSuppression or TopK selects, so the effects are measured before "
            f"it, at {', '.join(map(repr, sweep.measure.tensors.values()))}."
        )


def generate_coverage_notes(
    evaluator: ModelEvaluator,
    models: AlignedModels,
    quality: OutputNoiseAccumulator,
    dequantized_sqnr_db: float,
) -> Iterator[str]:
    """Yield a note for each part of the models that the comparison does not cover."""
    if not models.all_quantizers and not models.opaque_nodes:
        yield "The second model has no quantizers."
    if models.opaque_nodes:
        yield (
            "Quantizers that stay enabled and are not ranked, because other operators consume their "
            "quantized values, or they are not a rounding to constant, evenly spaced levels: "
            f"{len(models.opaque_nodes):,}, such as {models.opaque_nodes[0]!r}."
        )
    if models.rescaled:
        yield (
            f"{len(models.rescaled):,} weights were rescaled per channel after the float model was saved, as "
            "by equalization or smoothing. They are compared with float weights that have the same gains."
        )
    if models.altered:
        yield (
            f"{len(models.altered):,} weights and biases were changed or trained after the float model was "
            "saved, so they are not ranked. Compare with the float model that was passed to the "
            "quantization tool."
        )
    if dequantized_sqnr_db < _MIN_DEQUANTIZED_SQNR_DB:
        yield (
            f"Without the ranked quantizers the models still differ, at {dequantized_sqnr_db:.1f} dB. "
            "The ranking cannot explain that part."
        )
    for name, parts in quality.output_noise.items():
        if any(part.has_shape_mismatch for part in parts):
            yield f"Output {name!r} differs in shape for some samples, which count as 0 dB."
    unselected_names = set(evaluator.io_mapping.outputs.values()) - set(quality.measure.tensors.values())
    for info in evaluator.reference.graph.outputs:
        if info.name not in quality.output_noise and info.name not in unselected_names:
            yield f"Output {info.name!r} is not compared: it is not a numeric tensor in both models."
    for name in sorted(evaluator.input_dequantizer.dequantized_names):
        yield (
            f"Input {name!r} holds {evaluator.input_dequantizer.integer_inputs[name].dtype} values for the "
            "second model. They are dequantized for the float model, so their own rounding is not measured."
        )
    if evaluator.quantized.graph is not evaluator.original_graph:
        yield (
            "The second model has quantized inputs or outputs. It is measured with float inputs and "
            "outputs, which its mixed-precision model also has."
        )
