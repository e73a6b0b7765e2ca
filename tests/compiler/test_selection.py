"""The loop nests of TopK, ScatterND and GridSample, on guarded memory and against independent oracles."""

import numpy as np
import pytest

import qrun
from tests.support.model_builder import make_single_node_model, run_qrun
from tests.support.ort_oracle import run_ort


def rank_element(value):
    return (1, 0) if np.isnan(value) else (0, value)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8])
@pytest.mark.parametrize(("largest", "axis"), [(1, 1), (0, 0)])
def test_top_k_orders_ties_by_index(assert_backends_match, dtype, largest, axis):
    rng = np.random.default_rng(largest)
    if dtype == np.float32:
        special_values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    else:
        special_values = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    values = np.array([*special_values, *range(30)], dtype)
    inputs = [values, np.array([1])]
    model, _ = make_single_node_model(
        "TopK", inputs, fed_indices=(0, 1), outputs=2, largest=largest, axis=axis
    )
    feed_sets = []
    for length, count in [(100, 5), (131, 40), (33, 33), (7, 2), (64, 1)]:
        rows = rng.choice(values, (3, length))
        rows[2] = special_values[not largest]
        feed_sets.append({"x0": rows if axis else rows.T.copy(), "x1": np.array([count])})
    assert_backends_match(model, *feed_sets)
    session = qrun.Session(model)
    for feeds in feed_sets:
        rows, top_values, top_indices = (
            x if axis else x.T for x in (feeds["x0"], *session.run(feeds).values())
        )
        for row, actual_values, actual_indices in zip(rows, top_values, top_indices, strict=True):
            order = sorted(range(len(row)), key=lambda index: rank_element(row[index]), reverse=bool(largest))
            expected = order[: feeds["x1"][0]]
            assert actual_indices.tolist() == expected
            assert actual_values.tobytes() == row[expected].tobytes()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("index_rank", [1, 2, 3])
def test_scatter_applies_duplicates_in_order(assert_backends_match, dtype, index_rank):
    rng = np.random.default_rng(index_rank)
    feed_sets = []
    for shape, count in [((5, 4, 37), 30), ((9, 3, 2), 7), ((40, 30, 50), 200)]:
        indices = np.stack([rng.integers(-size, size, (2, count)) for size in shape[:index_rank]], -1)
        updates = rng.integers(0, 256, (2, count, *shape[index_rank:])).astype(dtype)
        feed_sets.append({"x0": rng.integers(0, 256, shape).astype(dtype), "x1": indices, "x2": updates})
    model, _ = make_single_node_model("ScatterND", list(feed_sets[0].values()), fed_indices=(0, 1, 2))
    assert_backends_match(model, *feed_sets, threads=2)
    data, indices, updates = feed_sets[0].values()
    expected = data.copy()
    for position in np.ndindex(indices.shape[:-1]):
        expected[tuple(indices[position])] = updates[position]
    np.testing.assert_array_equal(run_qrun(model, feed_sets[0])[0], expected, strict=True)


@pytest.mark.parametrize("index", [[0, 4], [-4, 0], [1, -5], [2**62, 0]])
def test_scatter_rejects_an_index_out_of_range(index):
    inputs = [np.zeros((3, 4), np.float32), np.array([[0, 0], index]), np.ones(2, np.float32)]
    model, feeds = make_single_node_model("ScatterND", inputs, fed_indices=(0, 1, 2))
    with pytest.raises(qrun.QrunError, match="is out of range for axis"):
        run_qrun(model, feeds)


@pytest.mark.parametrize(
    ("mode", "padding_mode", "align_corners"),
    [
        ("linear", "zeros", 0),
        ("linear", "reflection", 1),
        ("nearest", "reflection", 0),
        ("cubic", "border", 1),
    ],
)
def test_grid_sample(assert_backends_match, mode, padding_mode, align_corners):
    rng = np.random.default_rng(0)
    feed_sets = [
        {"x0": rng.standard_normal(shape, np.float32), "x1": rng.standard_normal((2, 6, 7, 2), np.float32)}
        for shape in [(2, 35, 5, 9), (2, 3, 8, 4)]
    ]
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    model, feeds = make_single_node_model(
        "GridSample", list(feed_sets[0].values()), fed_indices=(0, 1), **attributes
    )
    feed_sets[1]["x1"][0, 0, :5, 0] = [np.nan, np.inf, -np.inf, 1e30, -1e9]
    assert_backends_match(model, *feed_sets)
    np.testing.assert_allclose(run_qrun(model, feeds)[0], run_ort(model, feeds)[0], atol=1e-5)
