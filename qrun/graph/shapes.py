"""Declared shapes, whose dimensions are static or dynamic."""

from collections.abc import Sequence

type Shape = tuple[int | str | None, ...]
"""Each entry is a static size, the name of a dynamic dimension, or None for an unnamed one."""


def format_shape(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def matches_shape(shape: Sequence[int], declared: Shape) -> bool:
    """Return whether `shape` has the rank and the static sizes of `declared`."""
    return len(shape) == len(declared) and all(
        actual == expected
        for actual, expected in zip(shape, declared, strict=True)
        if isinstance(expected, int)
    )
