"""Obtain and compare the results of runs."""

from typing import NamedTuple

import numpy as np

import qrun


class Finding(NamedTuple):
    """A failure of a check. Findings with the same `category` probably have the same cause."""

    category: str
    message: str


def run_session(session, feeds, outputs=None):
    """Return the results by name, or the QrunError with which `session` rejects `feeds`."""
    try:
        return session.run(feeds, outputs)
    except qrun.QrunError as error:
        return error


def describe_difference(actual, expected, tolerance=None):
    """Return None if the arrays are equal: within the absolute `tolerance`, or else bit for bit.

    All NaNs are equal.
    """
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"got {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
    equal = actual == expected
    if tolerance is not None:
        equal |= np.abs(actual.astype(np.float64) - expected.astype(np.float64)) <= tolerance
    elif actual.dtype.kind == "f":
        equal &= np.signbit(actual) == np.signbit(expected)
    equal |= (actual != actual) & (expected != expected)
    if equal.all():
        return None
    index = tuple(np.argwhere(~equal)[0].tolist())
    return (
        f"{(~equal).sum()} of {list(actual.shape)} differ, "
        f"at {index} got {actual[index]!r}, expected {expected[index]!r}"
    )
