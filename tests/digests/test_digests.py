"""Every operator family returns the bits that digests.json records."""

import numpy as np
import pytest

import qrun
from qrun.kernels.registry import find_kernel, load_all_kernels
from tests.digests.check import compute_digest, find_mismatched_outputs
from tests.digests.families import FAMILIES, build_family


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_have_the_stored_digests(family, backend):
    assert find_mismatched_outputs(family, backend) == []


def test_every_kernel_module_is_covered():
    """Exempt target emulation and the KV cache, which have their own tests, and strings and maps."""
    graphs = [qrun.Session(build_family(family)[0], backend="numpy").prepared for family in FAMILIES]
    covered_modules = {
        find_kernel(node).function.__module__ for graph in graphs for node in graph.walk_nodes()
    }
    deterministic_modules = {
        entry.function.__module__
        for entries in load_all_kernels().values()
        for entry in entries
        if entry.exact
    }
    assert deterministic_modules - covered_modules <= {
        "qrun.kernels.quantized.target_emulation",
        "qrun.kernels.quantized.target_reductions",
        "qrun.kernels.ml.category_mapper",
        "qrun.kernels.ml.maps",
        "qrun.kernels.transformer.kv_cache",
    }


def test_digest_ignores_only_the_nan_payload():
    values = np.float32([[0, 1, np.nan]])
    others = [-values * np.float32([1, -1, 1]), np.nextafter(values, 2), np.nan_to_num(values), values.T]
    assert compute_digest(values) not in map(compute_digest, [*others, values.astype(np.float64)])
    assert compute_digest(values) == compute_digest(np.uint32([[0, 0x3F800000, 0xFFC00123]]).view(np.float32))
