"""Resize, Upsample and the other interpolating operators against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from tests.support.ort_oracle import assert_node_matches_ort, make_array_generators, make_case

normal, integers = make_array_generators()
IMAGE, QUANTIZED_IMAGE = normal(2, 3, 7, 10), integers(2, 3, 7, 10, dtype=np.uint8)
TRANSFORMS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
TARGETS = [
    *([None, np.float32([1, 1, *pair])] for pair in ((2, 2), (3, 8), (1.5, 0.7), (0.5, 1), (0.2, 2.6))),
    *([None, None, np.int64([2, 3, *pair])] for pair in ((14, 30), (1, 4), (9, 13))),
]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nearest_selects_the_same_elements(transform, rounding, backend):
    for target in TARGETS:
        options = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
        assert_node_matches_ort(backend, "Resize", [IMAGE, *target], options)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_linear_and_cubic_match_onnx_runtime(transform, mode, backend):
    for target, antialias in itertools.product(TARGETS, (0, 1)):
        options = {"coordinate_transformation_mode": transform, "mode": mode, "antialias": antialias}
        assert_node_matches_ort(backend, "Resize", [IMAGE, *target], options, 2e-5)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_on_quantized_values_gives_the_same_integers(transform, backend):
    for quantized, target in itertools.product(
        (QUANTIZED_IMAGE, QUANTIZED_IMAGE.view(np.int8), QUANTIZED_IMAGE // 200 * 99), TARGETS
    ):
        assert_node_matches_ort(
            backend,
            "Resize",
            [quantized, *target],
            {"coordinate_transformation_mode": transform, "mode": "linear"},
        )


NONE, ROI = np.float32([]), np.float32([0, 0, -0.2, 0.3, 1, 1, 0.8, 1.4])
BOXES = np.float32([[0, 0, 9, 6], [-3, -2.5, 4.2, 3], [5, 5, 5.2, 5.1], [2, 1, 14, 9], [6, 4, 6, 4]])
CASES = [
    *(
        make_case("Resize", IMAGE, np.float32([1, 1, *pair]), mode=mode, opset=10)
        for mode in ("nearest", "linear")
        for pair in ((2, 3), (1.7, 0.6))
    ),
    *(
        make_case("Upsample", IMAGE, np.float32([1, 1, 2, 2.5]), mode=m, opset=9)
        for m in ("nearest", "linear")
    ),
    make_case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 3.0], opset=7),
    make_case("Resize", IMAGE, NONE, NONE, np.int64([2, 3, 5, 20]), mode="linear", opset=11),
    make_case(
        "Resize",
        IMAGE,
        NONE,
        np.float32([1, 1, 2, 1.5]),
        opset=11,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    ),
    make_case("Resize", IMAGE, None, None, np.int64([2, 3, 14, 20]), fed_indices=(0, 3)),
    make_case("Resize", IMAGE, None, np.float32([1, 1, 2, 4]), fed_indices=(0, 2), mode="linear"),
    make_case("Resize", normal(1, 2, 900), None, np.float32([1, 1, 1 / 300]), mode="linear"),
    make_case("Resize", normal(1, 2, 900, 3), None, None, np.int64([1, 2, 4, 2]), mode="cubic", antialias=1),
    make_case("Resize", normal(1, 2, 5), None, np.float32([1, 1, 300]), mode="linear"),
    make_case("Resize", normal(1, 2, 3, 4, 5), None, np.float32([1, 1, 2, 0.5, 1.4]), mode="linear"),
    make_case("Resize", IMAGE, None, np.float32([1, 1, 1.4, 0.6]), mode="cubic", exclude_outside=1),
    make_case(
        "Resize", IMAGE, None, None, np.int64([5, 5]), axes=[3, 2], keep_aspect_ratio_policy="not_larger"
    ),
    *(
        make_case(
            "Resize",
            IMAGE,
            ROI,
            None,
            np.int64([2, 3, 6, 5]),
            mode=mode,
            extrapolation_value=7.0,
            coordinate_transformation_mode="tf_crop_and_resize",
        )
        for mode in ("nearest", "linear", "cubic")
    ),
    *(
        make_case(
            "GridSample", IMAGE, normal(2, 4, 5, 2), mode=mode, padding_mode=padding, align_corners=corners
        )
        for mode, padding, corners in itertools.product(
            ("nearest", "linear", "cubic"), ("zeros", "border", "reflection"), (0, 1)
        )
    ),
    make_case("GridSample", IMAGE, normal(2, 4, 5, 2), mode="bilinear", opset=16),
    make_case("GridSample", normal(2, 2, 3, 1, 5), normal(2, 2, 3, 2, 3) / 2, padding_mode="reflection"),
    *(
        make_case("AffineGrid", normal(2, 2, 3), np.int64([2, 3, 4, 5]), align_corners=flag)
        for flag in (0, 1)
    ),
    *(
        make_case(
            "RoiAlign",
            IMAGE,
            BOXES,
            np.int64([0, 1, 1, 0, 1]),
            mode=mode,
            opset=opset,
            sampling_ratio=ratio,
            output_height=2,
            output_width=3,
            spatial_scale=0.9,
        )
        for mode, opset, ratio in itertools.product(("avg", "max"), (10, 16), (0, 2))
    ),
    make_case(
        "MaxRoiPool", IMAGE, np.column_stack([np.float32([0, 1, 1, 0, 1]), BOXES]), pooled_shape=[2, 3]
    ),
    make_case(
        "DeformConv",
        normal(2, 4, 6, 7),
        normal(6, 2, 2, 3),
        normal(2, 24, 4, 5),
        normal(6),
        normal(2, 12, 4, 5),
        group=2,
        offset_group=2,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 1, 1, 1],
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES)
def test_agrees_with_onnx_runtime(op_type, inputs, options, backend):
    assert_node_matches_ort(backend, op_type, inputs, options, 2e-5)
