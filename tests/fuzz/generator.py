"""Generate the test case of a seed, a size factor and a profile."""

import contextlib
import os
from dataclasses import replace

from tests.fuzz.builder import GraphBuilder
from tests.fuzz.case import Case, list_consumed_names, prune_case
from tests.fuzz.layouts import LAYOUTS
from tests.fuzz.patterns import (
    aliasing,
    boundaries,
    control_flow,
    elementwise,
    exported_layers,
    matmul,
    movement,
    reductions,
    sizes,
    windows,
)
from tests.fuzz.tensors import (
    F32,
    I8,
    I32,
    I64,
    RUN_COUNT,
    SUB_BYTE_DTYPES,
    U8,
    U16,
    PreconditionError,
    check_precondition,
    multiply_dims,
)

ARITHMETICS = ["exact"] * 6 + ["literal"] * 3 + ["tflite", "cmsis-nn-single", "ort-avx2"]
MAX_ATTEMPT_COUNT = 200
SMALL_VALUE_RUNS = (1, 4)
SMALL_VALUE_DIVISOR = 16

# The relative frequency of each pattern. Any change, even of the order, changes the graph of every seed,
# so new patterns belong in EXTENDED_PATTERNS.
BASE_PATTERNS = {
    elementwise.add_binary: 3,
    matmul.add_matmul_nbits: 1,
    elementwise.add_cast: 1,
    reductions.add_channel_operator: 1,
    movement.add_concat: 3,
    windows.add_convolution: 3,
    matmul.add_dynamic_quantization: 1,
    movement.add_expand: 1,
    elementwise.add_float_function: 1,
    movement.add_gather: 1,
    control_flow.add_if: 1,
    control_flow.add_loop: 1,
    matmul.add_matmul: 3,
    reductions.add_normalization: 1,
    movement.add_pad: 1,
    windows.add_pool: 1,
    elementwise.add_quantizer: 1,
    reductions.add_reduction: 1,
    movement.add_reshape: 3,
    movement.add_resize: 1,
    matmul.add_recurrence_or_attention: 1,
    sizes.add_size_arithmetic: 1,
    movement.add_slice: 1,
    movement.add_split: 1,
    movement.add_transpose: 1,
    windows.add_transposed_convolution: 1,
    elementwise.add_unary: 1,
    elementwise.add_where: 1,
}
EXTENDED_PATTERNS = BASE_PATTERNS | {
    boundaries.add_region_boundary: 6,
    aliasing.add_embedded_output: 12,
    aliasing.add_aliased_outputs: 4,
    exported_layers.add_exported_layer: 6,
}
LAYER_PATTERNS = BASE_PATTERNS | {exported_layers.add_exported_layer: 150}
INTEGER_PATTERNS = BASE_PATTERNS | {matmul.add_wide_integer_layer: 150}
PROFILES = {
    "base": BASE_PATTERNS,
    "extended": EXTENDED_PATTERNS,
    "layers": LAYER_PATTERNS,
    "integer": INTEGER_PATTERNS,
}


def create_first_input(builder):
    rank = builder.draw_choice(1, 2, 2, 3, 3, 4, 4, 4, 4, 5)
    while True:
        with contextlib.suppress(PreconditionError):
            dims = [builder.draw_dim(0.1 if axis == 1 and rank > 2 else 0.6) for axis in range(rank)]
            check_precondition(multiply_dims(dims) <= builder.max_element_count // 3)
            return builder.create_input(dims, builder.draw_choice(*[F32] * 8, U8, I32, I64))


def generate_graph(builder, patterns):
    """Append random `patterns` to `builder`, and return the names of the graph's outputs."""
    results = [create_first_input(builder)]
    weights = [builder.draw_choice(0.1, 1, 3) * frequency for frequency in patterns.values()]
    pattern_count = builder.random.randint(3, 9 + 3 * builder.size_factor)
    for _ in range(MAX_ATTEMPT_COUNT):
        x = results[-1] if builder.draw_boolean(0.7) else builder.draw_choice(*results)
        x = builder.draw_choice(*builder.tensors) if builder.tensors and builder.draw_boolean(0.1) else x
        checkpoint = [
            (items, len(items)) for items in (builder.nodes, builder.tensors, builder.requested_tensors)
        ]
        try:
            check_precondition(x.dtype not in (U16, *SUB_BYTE_DTYPES))  # Few operators accept these types.
            y = builder.random.choices(list(patterns), weights)[0](builder, x)
            if y.dtype == F32 and not y.quantization and builder.draw_boolean(builder.quantized_ratio):
                y = builder.emit_qdq(y, x.quantization if builder.draw_boolean(0.5) else None)
            results.append(y)
        except PreconditionError:
            for items, length in checkpoint:
                del items[length:]
        if len(results) > pattern_count and builder.tensors:
            break
    consumed = {name for node in builder.nodes for name in list_consumed_names(node)}
    outputs = [tensor for tensor in results[1:] if tensor.name not in consumed or builder.draw_boolean(0.15)]
    outputs += builder.random.sample(builder.tensors, min(len(builder.tensors), builder.draw_choice(0, 1, 2)))
    # A tensor without a consumer must be a graph output, or prune_case would drop it.
    outputs += [t for t in builder.requested_tensors if t.name not in consumed or builder.draw_boolean(0.5)]
    return list(dict.fromkeys(tensor.name for tensor in outputs))


def draw_layouts(builder, is_varied):
    return {name: builder.draw_choice(*LAYOUTS) if is_varied else "c" for name in builder.feeds}


def extend_case(builder, case):
    """Request the tensors that patterns marked, in random order, and use two threads in most cases."""
    intermediates = case.intermediates + [tensor.name for tensor in builder.requested_tensors]
    builder.random.shuffle(intermediates)
    force_parallel = builder.draw_boolean(0.6)
    return replace(
        case,
        outputs=builder.random.sample(case.outputs, len(case.outputs)),
        intermediates=intermediates,
        options=case.options | {"threads": 2} if force_parallel else case.options,
        force_parallel=force_parallel,
        concurrent_callers=builder.draw_boolean(0.25),
    )


def shrink_values(array):
    """Return `array` with small values and one outlier, like real activations, whose sums fit in int16."""
    if array.dtype not in (F32, U8, I8):
        return array
    result = array.copy()
    result.flat[1:] = result.flat[1:] / SMALL_VALUE_DIVISOR
    return result


def generate_case(seed, size_factor, profile):
    builder = GraphBuilder(seed, size_factor)
    outputs = generate_graph(builder, PROFILES[profile])
    layouts = [draw_layouts(builder, run_index > 2 or seed % 5 == 0) for run_index in range(RUN_COUNT)]
    options = {
        "arithmetic": builder.draw_choice(*ARITHMETICS),
        "fuse": builder.draw_boolean(0.85),
        "threads": builder.draw_choice(1, 2),
    }
    intermediates = []
    if builder.draw_boolean(0.2):
        intermediates = [tensor.name for tensor in builder.tensors if builder.draw_boolean(0.2)]
    isa = builder.draw_choice("", "", "", "portable")
    case = Case(
        nodes=builder.nodes,
        initializers=builder.initializers,
        outputs=outputs,
        intermediates=intermediates,
        feed_sets=[
            {
                name: shrink_values(arrays[run_index]) if run_index in SMALL_VALUE_RUNS else arrays[run_index]
                for name, arrays in builder.feeds.items()
            }
            for run_index in range(RUN_COUNT)
        ],
        layouts=layouts,
        options=options,
        isa=os.environ.get("QRUN_ISA") or isa,
    )
    return prune_case(extend_case(builder, case) if profile in ("extended", "integer") else case)
