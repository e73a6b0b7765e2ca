"""8-bit products stay exact where AVX2's int16 sums would wrap or saturate. The oracle is int64 NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import qrun
from tests.support.model_builder import make_single_node_model

LANE_INDICES = [0, 1, 4, 5, 8, 9, 12, 13]
"""The elements of a 16-element chunk of K whose products share one int16 lane."""


@pytest.fixture
def assert_exact_matmul(assert_backends_match):
    def run_and_compare(a, w, a_zero_point=0, w_zero_point=0, **options):
        inputs = [a, w, a.dtype.type(a_zero_point), w.dtype.type(w_zero_point)]
        model, feeds = make_single_node_model("MatMulInteger", inputs)
        expected = (a.astype(np.int64) - a_zero_point) @ (w.astype(np.int64) - w_zero_point)
        (actual,) = qrun.Session(model, **options).run(feeds).values()
        assert_array_equal(actual, expected)
        assert_backends_match(model, feeds, **options)
        return expected

    return run_and_compare


@pytest.mark.parametrize("zero_point", [0, 100])
@pytest.mark.parametrize("chunk_count", [1, 2, 8])
def test_lane_sums_at_the_int16_limits(assert_exact_matmul, zero_point, chunk_count):
    """The operands are almost parallel, so the bound is tight, and each sum has a tile and a panel alone."""
    k_indices = (16 * np.arange(chunk_count)[:, None] + LANE_INDICES).ravel()
    a_value = 64 // min(chunk_count, 4)
    targets = [32_000, 32_767, 32_768, 32_769, -32_767, -32_768, -32_769]
    centered = np.zeros((7, 16 * chunk_count + 16), np.int64)
    centered[:, k_indices] = a_value
    centered[:, k_indices[0]] += 1
    w = np.zeros((16 * chunk_count + 16, len(targets)), np.int64)
    for column, target in enumerate(targets):
        average = round(target / a_value / len(k_indices))
        first = min(range(-127, 128), key=lambda x: ((target - x) % a_value, abs(x - average)))  # noqa: B023
        quotient, remainder = divmod((target - (a_value + 1) * first) // a_value, len(k_indices) - 1)
        w[k_indices, column] = [first, *(quotient + (np.arange(len(k_indices) - 1) < remainder))]
    a = (centered + zero_point).astype(np.uint8)
    expected = assert_exact_matmul(a, w.repeat(16, axis=1).astype(np.int8), zero_point)
    assert expected[0, ::16].tolist() == targets


@pytest.mark.parametrize("zero_point", [0, 1, 127, 128, 129, 255])
def test_extreme_pairs_in_otherwise_small_operands(assert_exact_matmul, zero_point):
    """Only the pair itself can saturate: every norm stays small if the pair's weights are small."""
    differences = [-255, -129, -128, -127, -65, -64, 0, 64, 65, 127, 128, 129, 255]
    pairs = np.stack(np.meshgrid(differences, differences), -1).reshape(-1, 2)
    a = np.full((len(pairs), 6, 48), zero_point)
    a[:, 3, 18:20] += pairs
    weights = [-128, -127, -1, 0, 1, 64, 126, 127]
    w = np.zeros((48, len(weights), 16), np.int8)
    w[18:20, :, 5] = weights
    assert_exact_matmul(a.clip(0, 255).astype(np.uint8).reshape(-1, 48), w.reshape(48, -1), zero_point)


def test_large_centered_pairs_near_saturation(assert_exact_matmul):
    """Equal weights on an equal pair make the bound tight, so each pair meets its limit for some weight."""
    a = np.full((256, 6, 32), 128)
    a[:, 2, 4:6] = np.arange(256)[:, None]
    w = np.zeros((32, 256, 16), np.int8)
    w[4:6, :, 9] = np.arange(-128, 128)
    assert_exact_matmul(a.astype(np.uint8).reshape(-1, 32), w.reshape(32, -1), 128)


@pytest.mark.parametrize("zero_point", [0, 1, 128, 255])
@pytest.mark.parametrize("threads", [1, 2])
def test_single_row_with_each_extreme_pair_in_its_own_chunk(assert_exact_matmul, zero_point, threads):
    differences = [-255, -129, -128, -127, -65, -64, -1, 0, 1, 64, 65, 127, 128, 129, 255]
    pairs = np.stack(np.meshgrid(differences, differences), -1).reshape(-1, 2)
    a = np.full((len(pairs), 16), zero_point)
    a[:, 6:8] += pairs
    a = a.clip(0, 255).astype(np.uint8).reshape(1, -1)[:, :-3]
    w = np.random.default_rng(0).choice(np.int8([-128, -127, 0, 126, 127]), (a.size, 149))
    w[:, :2] = [127, -128]
    assert_exact_matmul(a, w, zero_point, threads=threads)


@pytest.mark.parametrize("zero_point", [0, 128, 255])
@pytest.mark.parametrize("a_value", [0, 255])
def test_constant_extreme_activations(assert_exact_matmul, zero_point, a_value):
    w = np.tile(np.int8([127, -128, 1, 0]).repeat(16), (1000, 1))
    assert_exact_matmul(np.full((8, 1000), a_value, np.uint8), w, zero_point)


def draw_mixed_magnitudes(rng, shape, center, dtype):
    """Return values whose spread changes every few elements, so that int16 and widened chunks alternate."""
    spread = rng.choice([0, 3, 15, 40, 120], -(-np.prod(shape) // 40), p=[0.1, 0.4, 0.3, 0.15, 0.05])
    values = center + rng.standard_normal(shape) * spread.repeat(40)[: np.prod(shape)].reshape(shape)
    return values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def draw_zero_point(rng, dtype, probability_of_default, default):
    limits = np.iinfo(dtype)
    return default if rng.random() < probability_of_default else int(rng.integers(limits.min, limits.max + 1))


@pytest.mark.parametrize("seed", range(6))
def test_random_matmul(assert_exact_matmul, seed):
    rng = np.random.default_rng(seed)
    a_dtype, w_dtype = rng.choice([np.uint8, np.int8], 2)
    a_zero_point = draw_zero_point(rng, a_dtype, 0.4, np.iinfo(a_dtype).min)
    w_zero_point = draw_zero_point(rng, w_dtype, 0.6, np.iinfo(w_dtype).min + 128)
    row_count = rng.choice([1, 4, 9, 53, 1300])
    k = rng.choice([32, 40, 48, 100, 384])
    a = draw_mixed_magnitudes(rng, (row_count, k), a_zero_point, a_dtype)
    w = draw_mixed_magnitudes(rng, (k, rng.choice([48, 56, 131])), w_zero_point, w_dtype)
    assert_exact_matmul(a, w, a_zero_point, w_zero_point, threads=1 + seed % 2)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("group", "channel_count", "filter_count", "dilation"),
    [
        (1, 16, 50, 1),
        (1, 56, 64, 7),
        (3, 20, 32, 2),
        (3, 32, 48, 6),
        (4, 4, 4, 1),
        (6, 1, 2, 2),
        (1, 3, 20, 1),
    ],
)
def test_random_convolution(assert_backends_match, seed, group, channel_count, filter_count, dilation):
    """The cases cover skipped padding, merged groups and interleaved image channels."""
    rng = np.random.default_rng([seed, channel_count])
    stride = int(rng.integers(1, 3))
    x_zero_point = draw_zero_point(rng, np.uint8, 0.5, 0)
    w_zero_point = draw_zero_point(rng, np.int8, 0.6, 0)
    x = draw_mixed_magnitudes(rng, (2, 9, 11, group * channel_count), x_zero_point, np.uint8)
    w = draw_mixed_magnitudes(rng, (group * filter_count, channel_count, 2, 3), w_zero_point, np.int8)
    inputs = [np.moveaxis(x, -1, 1).copy(), w, np.uint8(x_zero_point), np.int8(w_zero_point)]
    attributes = {
        "group": group,
        "strides": [stride] * 2,
        "dilations": [dilation] * 2,
        "pads": [dilation] * 4,
    }
    model, feeds = make_single_node_model("ConvInteger", inputs, **attributes)

    padded = np.pad(x.astype(np.int64) - x_zero_point, ((0, 0), (dilation,) * 2, (dilation,) * 2, (0, 0)))
    windows = sliding_window_view(padded, (dilation + 1, 2 * dilation + 1), (1, 2))
    patches = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    expected = np.einsum(
        "nhwgcij,gfcij->ngfhw",
        patches.reshape(*patches.shape[:3], group, channel_count, 2, 3),
        w.astype(np.int64).reshape(group, filter_count, channel_count, 2, 3) - w_zero_point,
    )
    (actual,) = qrun.Session(model, threads=1 + seed % 2).run(feeds).values()
    assert_array_equal(actual, expected.reshape(actual.shape))
    assert_backends_match(model, feeds, {"x0": feeds["x0"][:1, :, 2:, 1:].copy()}, threads=1 + seed % 2)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_quantized_recurrence(assert_backends_match, batch_size):
    """A single state row takes the matrix-vector loop nest, inside a scan."""
    rng = np.random.default_rng(0)
    w, r = (rng.integers(-128, 128, (1, k, 4 * 40), np.int8) for k in (24, 40))
    parameters = [np.float32([0.01]), np.int8([3])] * 2
    inputs = [rng.standard_normal((5, batch_size, 24), np.float32), w, r, *[None] * 5, *parameters]
    attributes = {"domain": "com.microsoft", "hidden_size": 40}
    assert_backends_match(*make_single_node_model("DynamicQuantizeLSTM", inputs, **attributes))
