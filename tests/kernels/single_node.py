"""Runs a model of one node, for the kernel tests."""

from tests.support.model_builder import make_single_node_model, run_qrun


def run_node(backend, op_type, *inputs, **options):
    """Return the first output of the node."""
    return run_qrun(*make_single_node_model(op_type, inputs, **options), backend)[0]
