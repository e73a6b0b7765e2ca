"""Split batched inputs into samples along axis 0."""

from collections.abc import Mapping

import numpy as np

from qrun.errors import InputError
from qrun.graph.ir import Value
from qrun.graph.shapes import matches_shape
from qrun.tensor_io.stored_array import StoredArray
from qrun.tensor_io.tensor_spec import TensorSpec

type Batch = Value | StoredArray


def is_oversized_batch(value: Batch, spec: TensorSpec) -> bool:
    """Return whether `value` does not match `spec.shape`, but each entry along its axis 0 does."""
    if not isinstance(value, np.ndarray | StoredArray) or spec.shape is None or not value.ndim:
        return False
    if len(value) < 2 or matches_shape(value.shape, spec.shape):
        return False
    entry_shape = value.shape[1:] if value.ndim > len(spec.shape) else (1, *value.shape[1:])
    return matches_shape(entry_shape, spec.shape)


def count_samples(
    feeds: Mapping[str, Batch], input_specs: Mapping[str, TensorSpec], always: bool, label: str
) -> int | None:
    """Return the number of samples along axis 0 of `feeds`, or None if they are not to be split."""
    if not always and not any(is_oversized_batch(value, input_specs[name]) for name, value in feeds.items()):
        return None
    arrays = (value for value in feeds.values() if isinstance(value, np.ndarray | StoredArray))
    counts = {len(array) for array in arrays if array.ndim} - {1}
    if len(counts) > 1 or 0 in counts:
        raise InputError(
            f"{label}: cannot split inputs whose first axes have the sizes {sorted(counts)}.",
            "Provide one entry per sample in every input, or a single entry to use for all samples.",
        )
    return max(counts, default=None)


def slice_sample(value: Batch, spec: TensorSpec, index: int) -> Value:
    """Return entry `index` along axis 0, without that axis if `value` has a higher rank than `spec`.

    A single entry, a scalar or a value that is not a tensor is shared by all samples.
    """
    if not isinstance(value, np.ndarray | StoredArray) or (isinstance(value, np.ndarray) and not value.ndim):
        return value
    index %= len(value)
    entry = value.read_row(index) if isinstance(value, StoredArray) else value[index : index + 1]
    return entry[0, ...] if spec.shape is not None and value.ndim > len(spec.shape) else entry
