"""Einsum, as a sequence of pairwise contractions by matrix multiplication."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.dtype_promotion import widen_narrow_float
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.math.matmul import matmul
from qrun.kernels.registry import kernel
from qrun.numerics.reductions import reduce_sum
from qrun.numerics.shape_ops import broadcast_shapes, broadcast_to, reshape
from qrun.numerics.tensor_like import TensorLike

_TERM_PATTERN = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@dataclass(frozen=True)
class _Factor:
    """A tensor with a label for each axis. Ellipsis axes are labelled "1", "2", ... from the last one."""

    tensor: TensorLike
    labels: Sequence[str]

    def get_sizes(self, labels: Sequence[str]) -> list[int]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def transpose_to(self, labels: Sequence[str]) -> TensorLike:
        return self.tensor.transpose([self.labels.index(label) for label in labels])

    def take_diagonals(self) -> _Factor:
        """Return the factor with each repeated label reduced to one axis, the diagonal of its axes."""
        for second, label in enumerate(self.labels):
            if (first := self.labels.index(label)) != second:
                if self.tensor.shape[first] != self.tensor.shape[second]:
                    raise KernelError(
                        f"the axes labelled {label} differ in a tensor of shape {list(self.tensor.shape)}.",
                        "Give those axes equal sizes.",
                    )
                others = [other for axis, other in enumerate(self.labels) if axis not in (first, second)]
                return _Factor(np.diagonal(self.tensor, 0, first, second), [*others, label]).take_diagonals()
        return self

    def sum_unneeded_axes(self, needed: set[str]) -> _Factor:
        """Return the factor summed over every axis whose label is not in `needed`."""
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        remaining_labels = [label for label in self.labels if label in needed]
        return (
            _Factor(reduce_sum(self.tensor, axes).reshape(self.get_sizes(remaining_labels)), remaining_labels)
            if axes
            else self
        )


def _parse_term(term: str, rank: int | None, ellipsis_rank: int = 0) -> list[str]:
    """Return the axis labels of one term of the equation.

    An ellipsis covers the axes of `rank` that have no letter. For the output term, `rank` is None and an
    ellipsis covers `ellipsis_rank` axes.
    """
    if match := _TERM_PATTERN.fullmatch(term):
        head, ellipsis, tail = match.groups()
        count = 0 if not ellipsis else ellipsis_rank if rank is None else rank - len(head + tail)
        labels = [*head, *map(str, range(count, 0, -1)), *tail]
        if rank in (None, len(labels)):
            return labels
    raise KernelError(
        f"the term {term!r} of the equation does not fit"
        + (f" a tensor of rank {rank}." if rank is not None else "."),
        "Write one letter for each axis, and at most one ellipsis.",
    )


def _parse_equation(equation: str, tensors: Sequence[TensorLike]) -> tuple[list[_Factor], list[str]]:
    """Return `tensors` with the labels that `equation` gives them, and the labels of the output."""
    left, arrow, right = "".join(equation.split()).partition("->")
    if len(terms := left.split(",")) != len(tensors):
        raise KernelError(
            f"the equation {equation!r} has {len(terms)} terms for {len(tensors)} inputs.",
            "Write one term for each input.",
        )
    factors = [
        _Factor(x, _parse_term(term, x.ndim)).take_diagonals() for term, x in zip(terms, tensors, strict=True)
    ]
    input_labels = {label for factor in factors for label in factor.labels}
    if not arrow:
        right = "..." + "".join(
            sorted(label for label in input_labels if label.isalpha() and left.count(label) == 1)
        )
    output = _parse_term(right, None, sum(map(str.isdigit, input_labels)))
    if len(set(output)) < len(output) or not input_labels.issuperset(output):
        raise KernelError(
            f"the output term is {right!r}.", "Use each letter once, and only those of the inputs."
        )
    return factors, output


def _contract_factors(a: _Factor, b: _Factor, needed: set[str]) -> _Factor:
    """Multiply `a` by `b`, and sum over the labels that are not in `needed`.

    Shared labels are summed in row-major order of their axes in `a`.
    """
    a, b = a.sum_unneeded_axes(needed.union(b.labels)), b.sum_unneeded_axes(needed.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    inner_shape = broadcast_shapes(a.get_sizes(inner), b.get_sizes(inner))

    def reshape_to_matrices(factor: _Factor, outer_labels: list[str]) -> TensorLike:
        expanded = broadcast_to(
            factor.transpose_to(batch + outer_labels + inner),
            (*factor.get_sizes(batch + outer_labels), *inner_shape),
        )
        return reshape(
            expanded,
            (*factor.get_sizes(batch), math.prod(factor.get_sizes(outer_labels)), math.prod(inner_shape)),
        )

    left = reshape_to_matrices(a, rows)
    right = reshape_to_matrices(b, columns).swapaxes(-1, -2)
    product = matmul(left, right)
    return _Factor(
        reshape(product, (*product.shape[:-2], *a.get_sizes(rows), *b.get_sizes(columns))),
        batch + rows + columns,
    )


@kernel("Einsum", opsets=(12, None), traceable=True)
def einsum(first: TensorLike, /, *others: TensorLike, equation: str) -> TensorLike:
    tensors = (first, *others)
    require_same_type(**{f"input {index}": x for index, x in enumerate(tensors)})
    (result, *remaining), output = _parse_equation(equation, list(map(widen_narrow_float, tensors)))
    while remaining:
        # Prefer a factor that shares a label: this defers outer products, which can be very large.
        index = next((i for i, factor in enumerate(remaining) if set(factor.labels) & set(result.labels)), 0)
        factor = remaining.pop(index)
        result = _contract_factors(
            result, factor, {*output, *(label for other in remaining for label in other.labels)}
        )
    return result.sum_unneeded_axes(set(output)).transpose_to(output).astype(first.dtype)
