"""ZipMap and CastMap against ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

from qrun.errors import KernelError
from tests.support.model_builder import make_model, make_single_node_model, run_qrun
from tests.support.ort_oracle import run_ort

ML = "ai.onnx.ml"


def make_cast_map_model(value_type, **attributes):
    node = helper.make_node("CastMap", ["x"], ["y"], domain=ML, **attributes)
    model = make_model([node], {}, {}, ["y"], domains=[ML])
    map_type = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(value_type, []))
    model.graph.input.append(helper.make_value_info("x", map_type))
    return model


@pytest.mark.parametrize("shape", [(3,), (4, 3), (0, 3)])
@pytest.mark.parametrize("labels", [{"classlabels_int64s": [7, -1, 3]}, {"classlabels_strings": list("cba")}])
def test_zip_map_matches_onnx_runtime(backend, shape, labels):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    model, feeds = make_single_node_model("ZipMap", [x], domain=ML, **labels)
    assert run_qrun(model, feeds, backend) == run_ort(model, feeds)


@pytest.mark.parametrize(
    ("labels", "message"), [({}, "neither"), ({"classlabels_int64s": [1, 2]}, "2 class labels")]
)
def test_zip_map_rejects_labels_that_do_not_fit(labels, message):
    with pytest.raises(KernelError, match=message):
        run_qrun(*make_single_node_model("ZipMap", [np.zeros((2, 3), np.float32)], domain=ML, **labels))


@pytest.mark.parametrize("cast_to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("map_form", ["DENSE", "SPARSE"])
def test_cast_map_matches_onnx_runtime(backend, cast_to, map_form):
    model = make_cast_map_model(TensorProto.FLOAT, cast_to=cast_to, map_form=map_form, max_map=5)
    feeds = {"x": {3: -2.75, 0: 0.1, 9: 1e6}}
    assert_array_equal(run_qrun(model, feeds, backend)[0], run_ort(model, feeds)[0], strict=True)


@pytest.mark.parametrize(
    ("cast_to", "expected"),
    [
        ("TO_FLOAT", np.float32([[12, -2.75]])),
        ("TO_INT64", np.int64([[12, -2]])),
        ("TO_STRING", np.array([["12", "-2.75"]], object)),
    ],
)
def test_cast_map_converts_strings(backend, cast_to, expected):
    """ONNX Runtime's Python API accepts no map from integers to strings."""
    model = make_cast_map_model(TensorProto.STRING, cast_to=cast_to)
    assert_array_equal(run_qrun(model, {"x": {3: "-2.75", 0: "12"}}, backend)[0], expected, strict=True)


def test_an_empty_sparse_map_is_all_padding():
    model = make_cast_map_model(TensorProto.FLOAT, map_form="SPARSE", max_map=2)
    assert run_qrun(model, {"x": {}})[0].tolist() == [[0, 0]]


@pytest.mark.parametrize(("x", "message"), [({-1: 1.0}, "key -1"), ({"a": 1.0}, "integer keys")])
def test_cast_map_rejects_invalid_keys(x, message):
    with pytest.raises(KernelError, match=message):
        run_qrun(make_cast_map_model(TensorProto.FLOAT, map_form="SPARSE", max_map=2), {"x": x})
