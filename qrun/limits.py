"""Resource limits above which a model is rejected. Each can be set through an environment variable."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from qrun.errors import InputError, KernelError, ModelError


class Limit(NamedTuple):
    """An integer limit, which the environment variable named `variable` overrides."""

    variable: str
    default: int

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable)
        if text is None:
            return self.default
        if not text.isdecimal():
            raise InputError(
                f"{self.variable} is {text!r}.", "Set it to a non-negative integer, or unset it."
            )
        return int(text)

    @property
    def remedy(self) -> str:
        return f"If that is intended, raise {self.variable} (now {self.value:,})."


MAX_TENSOR_BYTES = Limit("QRUN_MAX_TENSOR_BYTES", 32 << 30)
MAX_NESTING = Limit("QRUN_MAX_NESTING", 24)
MAX_NODES = Limit("QRUN_MAX_NODES", 1_000_000)
MAX_LOOP_TRIPS = Limit("QRUN_MAX_LOOP_TRIPS", 1_000_000)


def list_overrides() -> list[tuple[str, str]]:
    """Return the name and value of each limit that the environment sets, for a cache key."""
    return sorted(item for item in os.environ.items() if item[0].startswith("QRUN_MAX_"))


def check_tensor_size(shape: Sequence[int], itemsize: int) -> None:
    """Raise KernelError if a tensor of `shape` exceeds the size limit. Call this before allocating it."""
    byte_count = math.prod(shape) * itemsize
    if byte_count > MAX_TENSOR_BYTES.value:
        raise KernelError(
            f"a tensor of shape {list(shape)} is too large: "
            f"it needs {int(byte_count) / 2**30:,.1f} GiB of memory.",
            f"Check the shapes that the model computes. {MAX_TENSOR_BYTES.remedy}",
        )


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING.value:
        raise ModelError(
            f"subgraphs and function calls are nested more than {MAX_NESTING.value} deep.",
            f"Flatten the model's control flow. {MAX_NESTING.remedy}",
        )


def check_node_count(count: int) -> None:
    if count > MAX_NODES.value:
        raise ModelError(
            f"with its functions expanded, the model has more than {MAX_NODES.value:,} nodes.",
            f"Express repetition with Loop or Scan. {MAX_NODES.remedy}",
        )
