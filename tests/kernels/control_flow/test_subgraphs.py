import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal

from qrun import QrunError
from tests.support.model_builder import run_qrun
from tests.support.ort_oracle import run_ort

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def parse_model(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')


def assert_matches_ort(model, feeds, backend):
    for actual, expected in zip(run_qrun(model, feeds, backend), run_ort(model, feeds), strict=True):
        assert_array_equal(actual, expected, strict=True)


def make_doubling_loop(bounds, condition="Less(doubled, top)"):
    return parse_model(f"""
        g (int64 m, bool go, float x, float top) => (float y, float[?] seen) {{
            y, seen = Loop({bounds}, x) <body = b (int64 i, bool c, float v)
                    => (bool more, float doubled, float old) {{
                doubled = Add(v, v)
                old = Identity(v)
                more = {condition}
            }}>
        }}""")


def make_loop_feeds(m=3, go=True, x=1):
    return {
        "m": np.array(m),
        "go": np.array(go),
        "x": np.array(x, np.float32),
        "top": np.array(20, np.float32),
    }


@pytest.mark.parametrize("bounds", ["m, go", '"", go', 'm, ""', '"", ""'])
@pytest.mark.parametrize(("m", "go"), [(3, True), (2**63 - 1, True), (0, True), (3, False)])
def test_loop_ends_by_count_or_condition(bounds, m, go, backend):
    assert_matches_ort(make_doubling_loop(bounds), make_loop_feeds(m, go), backend)


@pytest.mark.parametrize("condition", ["Identity(c)", "Less(x, top)"])
def test_a_condition_that_cannot_change_is_rejected_without_reaching_the_trip_limit(
    condition, backend, monkeypatch
):
    monkeypatch.setenv("QRUN_MAX_LOOP_TRIPS", str(2**60))
    with pytest.raises(QrunError, match="does not end"):
        run_qrun(make_doubling_loop("m, go", condition), make_loop_feeds(2**62), backend)


def test_the_trip_limit_allows_exactly_that_many_iterations(backend, monkeypatch):
    monkeypatch.setenv("QRUN_MAX_LOOP_TRIPS", "5")
    assert run_qrun(make_doubling_loop('"", go'), make_loop_feeds(), backend)[0] == 32
    with pytest.raises(QrunError, match="within 5 trips(?s:.*)QRUN_MAX_LOOP_TRIPS"):
        run_qrun(make_doubling_loop('"", go'), make_loop_feeds(x=0.5), backend)


SUM_BODY = "body = b (float[2] s, float[2] v) => (float[2] t, float[2] u) { t = Add(s, v) u = Mul(t, v) }"


def test_scan_axes_and_directions(backend):
    model = parse_model(f"""g (float[2] start, float[2, 4] x) => (float[2] y, float[2, 4] z) {{
        y, z = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1], {SUM_BODY}> }}""")
    assert_matches_ort(model, {"start": X[0, 0, :2], "x": X[1, :2]}, backend)


def test_scan_of_opset_8_with_lengths(backend):
    text = f"""g (int64[3] n, float[3, 2] start, float[3, 4, 2] x) => (float[3, 2] y, float[3, 4, 2] z) {{
        y, z = Scan(n, start, x) <num_scan_inputs = 1, directions = [1], {SUM_BODY}> }}"""
    feeds = {"n": np.int64([4, 1, 3]), "start": X[0, :, :2], "x": X.reshape(3, 4, 2)}
    assert_matches_ort(parse_model(text, 8), feeds, backend)


SEQUENCE = """g (float[2, 3, 4] x, int64 step, int64 at) => (float[2, 3, ?] y) {
    parts = SplitToSequence<axis = -1>(x, step)
    longer = SequenceInsert(parts, x, at)
    shorter = SequenceErase(longer)
    y = ConcatFromSequence<axis = 2>(shorter) }"""


@pytest.mark.parametrize("at", [-2, -1, 0, 2])
def test_sequence_positions(at, backend):
    assert_matches_ort(parse_model(SEQUENCE), {"x": X, "step": np.array(3), "at": np.array(at)}, backend)


@pytest.mark.parametrize(
    ("step", "at", "message"), [(3, 3, "position 3 is out of range"), (0, 0, "split is 0")]
)
def test_sequence_errors(step, at, message):
    with pytest.raises(QrunError, match=message):
        run_qrun(parse_model(SEQUENCE), {"x": X, "step": np.array(step), "at": np.array(at)})
