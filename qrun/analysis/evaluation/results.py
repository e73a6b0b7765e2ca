"""The results of `evaluate`. Field names are the JSON keys, and every ratio is a fraction."""

from dataclasses import dataclass

from qrun.analysis.quality.task import TaskName


@dataclass(frozen=True, slots=True)
class FlippedSample:
    """A sample whose top class differs from the reference's. A prediction is None if a score is NaN."""

    index: int
    name: str
    text: str | None
    target: int | None
    reference_prediction: int | None
    prediction: int | None


@dataclass(frozen=True, kw_only=True)
class ModelEvaluation:
    """One model's figures. A field is None if it does not apply to the task, or lacks targets or a reference.

    `latency_ms` is the median time per sample. `lost_count` samples are correct only with the reference, and
    `gained_count` only with this model. `accuracy_difference_interval` is a 95% confidence interval.
    `kl_divergence` is in nats per token. `quality_drop` is the loss against the reference that `--max-drop`
    limits. `non_finite_count` samples had NaN or infinite results.
    """

    model: str
    size_bytes: int
    latency_ms: float
    accuracy: float | None = None
    top5_accuracy: float | None = None
    accuracy_difference: float | None = None
    accuracy_difference_interval: tuple[float, float] | None = None
    lost_count: int | None = None
    gained_count: int | None = None
    top1_agreement: float | None = None
    flipped_samples: list[FlippedSample] | None = None
    perplexity: float | None = None
    kl_divergence: float | None = None
    mean_cosine: float | None = None
    min_cosine: float | None = None
    min_cosine_index: int | None = None
    neighbor_agreement: float | None = None
    quality_drop: float | None = None
    non_finite_count: int = 0


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The figures of `models`, in the order given, measured on the tensor `output`.

    `token_count` is the number of tokens that a language model predicted.
    """

    task: TaskName
    output: str
    sample_count: int
    token_count: int | None
    reference: ModelEvaluation | None
    models: list[ModelEvaluation]

    def find_models_above(self, max_drop: float) -> list[ModelEvaluation]:
        """Return the models with a non-finite result, or a `quality_drop` that is unknown or too large."""
        return [
            model
            for model in self.models
            if model.non_finite_count or model.quality_drop is None or not model.quality_drop <= max_drop
        ]
