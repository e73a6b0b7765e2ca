"""Run a small model on NumPy, until it has taken as long as starting the native backend would."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qrun.graph.ir import Node
from qrun.session import Session

NUMPY_BUDGET_SECONDS = 0.05
"""About the time to import LLVM and load a cached plan. Compiling takes ten times as long."""
MAX_NUMPY_BYTES = 1 << 20
"""With larger weights or feeds, NumPy rarely finishes within the budget, and one node can far exceed it."""
_NATIVE_VARIABLES = ("QRUN_ISA", "QRUN_DUMP_DIR")


class _BudgetExceededError(Exception):
    """The runs on NumPy have exceeded `NUMPY_BUDGET_SECONDS`."""


class TieredRunner:
    """Runs samples with the same results as `session`, in a process that may end after the first."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._numpy_session = None
        self._remaining_seconds = NUMPY_BUDGET_SECONDS
        is_small = sum(value.nbytes for value in session.graph.constants.values()) <= MAX_NUMPY_BYTES
        # The deadline is checked between the nodes of the main graph, so it cannot interrupt a loop.
        has_subgraphs = any(node.subgraphs for node in session.graph.nodes)
        if is_small and not has_subgraphs and not any(map(os.environ.get, _NATIVE_VARIABLES)):
            output_names = [info.name for info in session.outputs]
            self._numpy_session = Session(session.graph, "numpy", 1, session.arithmetic, outputs=output_names)

    def run(self, feeds: Mapping[str, object], outputs: Sequence[str]) -> dict[str, Any]:
        """Return `session.run(feeds, outputs)`."""
        feed_bytes = sum(value.nbytes for value in feeds.values() if isinstance(value, np.ndarray))
        if self._numpy_session is None or feed_bytes > MAX_NUMPY_BYTES:
            return self._session.run(feeds, outputs)
        deadline = time.monotonic() + self._remaining_seconds

        def check_deadline(node: Node, values: Mapping[str, object]) -> None:
            if time.monotonic() >= deadline:
                raise _BudgetExceededError

        with contextlib.suppress(_BudgetExceededError):
            results = self._numpy_session.run(feeds, outputs, observer=check_deadline)
            self._remaining_seconds = deadline - time.monotonic()
            return results
        self._numpy_session = None
        return self._session.run(feeds, outputs)
