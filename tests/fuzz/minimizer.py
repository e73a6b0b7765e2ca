"""Reduce a failing case greedily, while a finding of the same category remains."""

import contextlib
import time
from dataclasses import replace

import numpy as np

import qrun
from tests.fuzz.case import prune_case
from tests.fuzz.isolation import run_isolated


class Minimizer:
    """`case` is the smallest case so far in which `check` finds `category`."""

    def __init__(self, check, case, category, timeout):
        self.check = check
        self.case = case
        self.category = category
        self.deadline = time.monotonic() + timeout

    def try_changes(self, **changes):
        """Apply `changes` to the fields of `case` if the finding remains. Return whether it does."""
        candidate = prune_case(replace(self.case, **changes))
        if time.monotonic() >= self.deadline or not candidate.nodes:
            return False
        if is_failing := self.category in run_isolated(self.check, candidate)[0]:
            self.case = candidate
        return is_failing

    def simplify_settings(self):
        self.try_changes(concurrent_callers=False)
        self.try_changes(force_parallel=False, options=self.case.options | {"threads": 1})
        self.try_changes(layouts=[{}] * len(self.case.feed_sets))
        if not self.try_changes(intermediates=[]):
            outputs = list(dict.fromkeys(self.case.outputs + self.case.intermediates))
            self.try_changes(outputs=outputs, intermediates=[])

    def drop_runs(self):
        for run_index in reversed(range(len(self.case.feed_sets))):
            feed_sets = list(self.case.feed_sets)
            layouts = list(self.case.layouts)
            del feed_sets[run_index], layouts[run_index]
            if feed_sets:
                self.try_changes(feed_sets=feed_sets, layouts=layouts)

    def drop_outputs(self):
        for name in self.case.outputs:
            self.try_changes(outputs=[other for other in self.case.outputs if other != name])

    def drop_trailing_nodes(self):
        """Replace an output with an operand of its producer."""
        for node in reversed(self.case.nodes):
            if len(self.case.outputs) == 1 and self.case.outputs[0] in node.output:
                produced = {name for other in self.case.nodes for name in other.output}
                any(self.try_changes(outputs=[name]) for name in node.input if name in produced)

    def drop_leading_nodes(self):
        """Replace a node with feeds that hold its results."""
        for node in reversed(self.case.nodes):
            case = self.case
            if (
                node not in case.nodes
                or set(node.output) & set(case.outputs)
                or time.monotonic() >= self.deadline
            ):
                continue
            with contextlib.suppress(Exception):  # The finding may be an exception of the NumPy backend.
                session = qrun.Session(case.build_model(), "numpy", arithmetic=case.options["arithmetic"])
                feed_sets = [feeds | session.run(feeds, list(node.output)) for feeds in case.feed_sets]
                if all(isinstance(value, np.ndarray) for value in feed_sets[0].values()):
                    self.try_changes(feed_sets=feed_sets)


def minimize_case(check, case, category, timeout):
    """Return a reduced `case`. No attempt starts after `timeout` seconds."""
    minimizer = Minimizer(check, case, category, timeout)
    minimizer.simplify_settings()
    minimizer.drop_runs()
    minimizer.drop_outputs()
    minimizer.drop_trailing_nodes()
    minimizer.drop_leading_nodes()
    return minimizer.case
