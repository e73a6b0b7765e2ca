"""Run quantized ONNX models: one exact answer on every machine."""

import importlib
from typing import TYPE_CHECKING, Any

from qrun.errors import QrunError
from qrun.float_environment import use_default_float_environment

if TYPE_CHECKING:
    from qrun.analysis.divergence.locate import locate
    from qrun.analysis.evaluation.evaluate import evaluate
    from qrun.analysis.generation.generate import generate
    from qrun.analysis.golden_vectors.extract import vectors
    from qrun.analysis.golden_vectors.manifest import write_vectors
    from qrun.analysis.repair.repair import repair
    from qrun.analysis.sensitivity.compare import compare
    from qrun.session import Session

__all__ = [
    "QrunError",
    "Session",
    "compare",
    "evaluate",
    "generate",
    "locate",
    "repair",
    "vectors",
    "write_vectors",
]

# setuptools reads this literal for the package metadata, without importing the package.
__version__ = "0.1.0"

# These names are imported on first use, so that `qrun --help` loads neither onnx nor llvmlite.
_MODULE_BY_LAZY_NAME = {
    "Session": "qrun.session",
    "compare": "qrun.analysis.sensitivity.compare",
    "evaluate": "qrun.analysis.evaluation.evaluate",
    "generate": "qrun.analysis.generation.generate",
    "locate": "qrun.analysis.divergence.locate",
    "repair": "qrun.analysis.repair.repair",
    "vectors": "qrun.analysis.golden_vectors.extract",
    "write_vectors": "qrun.analysis.golden_vectors.manifest",
}


@use_default_float_environment  # Modules compute float constants on import.
def __getattr__(name: str) -> Any:
    if name == "backend":
        return importlib.import_module("qrun.backend")
    if name in _MODULE_BY_LAZY_NAME:
        return getattr(importlib.import_module(_MODULE_BY_LAZY_NAME[name]), name)
    raise AttributeError(f"module 'qrun' has no attribute {name!r}")
