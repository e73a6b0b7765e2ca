"""The result of a repair. Field names are JSON keys. `sqnr_db` is that of the worst output."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from onnx import ModelProto

from qrun.analysis.repair.edits import Method
from qrun.analysis.repair.model_export import save_model
from qrun.analysis.sensitivity.results import Metric, OutputQuality, QuantizerKind
from qrun.tensor_io.atomic_write import open_atomic_file

DEFAULT_GOAL_DB = 20.0
"""The SQNR of a sound model. For a language model, it stands for a KL divergence of 0.01."""

type Status = Literal["repaired", "sound", "not_improved"]


@dataclass(frozen=True, kw_only=True)
class Change:
    """One application of `method`, in the search step with index `step`.

    `name` is the float model's tensor or, for weights, its layer, as in the ranking of `compare`.
    """

    method: Method
    name: str
    kind: QuantizerKind
    description: str
    step: int


@dataclass(frozen=True, kw_only=True)
class SearchStep:
    """A model on the way from the input to the result. Its quality is that on the reserved samples.

    `integer_layers` counts the layers that multiply integers of at most 8 bits.
    """

    methods: list[Method]
    sqnr_db: float
    kl_divergence: float | None
    size_bytes: int
    integer_layers: int


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
    """A model's quality on the reserved samples, and its cost. `latency_ms` is for one sample."""

    sqnr_db: float
    kl_divergence: float | None
    outputs: list[OutputQuality]
    size_bytes: int
    integer_layers: int
    latency_ms: float


@dataclass(frozen=True, kw_only=True)
class RepairResult:
    """The result of `repair`. Unless `status` is "repaired", `model` is the input model.

    `search_samples` chose the changes, and `reserved_samples` measured `before`, `after` and `steps`. Both
    count `sample_unit`s. `passed` is false if an output misses `target_sqnr_db`.
    """

    status: Status
    passed: bool
    metric: Metric
    target_sqnr_db: float | None
    max_size_bytes: int | None
    sample_unit: Literal["sample", "token"]
    search_samples: int
    reserved_samples: int
    layers: int
    before: ModelSummary
    after: ModelSummary
    changes: list[Change]
    steps: list[SearchStep]
    notes: list[str]
    model: ModelProto = field(repr=False)
    uses_external_data: bool = field(repr=False)
    input_files: tuple[Path, ...] = field(repr=False)
    identical_file: Path | None = field(repr=False)
    """The input file, if it holds all of `model`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `model` to `path`, and any external data to that name plus ".data".

        Raises InputError if that would overwrite a file of either input model.
        """
        if self.identical_file is None:
            save_model(self.model, Path(path), self.uses_external_data, self.input_files)
            return
        with open_atomic_file(Path(path), self.input_files) as file, self.identical_file.open("rb") as source:
            shutil.copyfileobj(source, file)
