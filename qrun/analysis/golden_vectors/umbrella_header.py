"""Generate `vectors.h`, which includes every tensor's header and, for CMSIS-NN, has a table of the layers."""

import math
from collections.abc import Iterable, Mapping, Sequence

from qrun.analysis.golden_vectors.results import LayerVectors

UMBRELLA_HEADER_NAME = "vectors.h"
_KERNELS = (
    *("convolution", "depthwise_convolution", "fully_connected"),
    *("max_pool", "average_pool", "mean", "add", "mul", "softmax"),
)
_POINTER_TYPES = {
    **dict.fromkeys(("input", "input2", "weights", "output"), "int8_t"),
    **dict.fromkeys(("bias", "accumulator", "multiplier", "shift"), "int32_t"),
}
_SCALAR_KEYS = (
    *("input_offset", "input2_offset", "weight_offset", "output_offset", "output_min", "output_max"),
    *("input_multiplier", "input_shift", "input2_multiplier", "input2_shift", "left_shift", "diff_min"),
)
_WINDOW_DEFAULTS = {"stride": ("strides", 1), "padding": ("pads", 0), "dilation": ("dilations", 1)}
"""For each field, the attribute that holds its height and width, and their default."""
_FIELD_TYPES = {
    "name": "const char *",
    "kernel": "qrun_kernel ",
    **{f"{key}_dims": "qrun_dims " for key in ("input", "filter", "output")},
    **dict.fromkeys(_WINDOW_DEFAULTS, "qrun_size "),
    **{key: f"const {c_type} *" for key, c_type in _POINTER_TYPES.items()},
    **dict.fromkeys(_SCALAR_KEYS, "int32_t "),
}


def format_table_row(layer: LayerVectors, identifiers: Mapping[str, str]) -> str:
    """Return the initializer of the `qrun_layer` for `layer`. `identifiers` has its written arrays by key."""
    fields = {
        "name": _format_string(layer.node),
        "kernel": f"QRUN_{layer.kernel}".upper(),
        **{f"{key}_dims": _format_list(dims) for key, dims in _compute_dims(layer).items()},
        **{key: identifiers.get(key, "NULL") for key in _POINTER_TYPES},
        **{key: str(layer.tensors[key].item()) if key in layer.tensors else "0" for key in _SCALAR_KEYS},
    }
    rank = len(layer.attributes.get("kernel_shape", ()))
    for field, (attribute, default) in _WINDOW_DEFAULTS.items():
        fields[field] = _format_list([default, default, *layer.attributes.get(attribute, ())[:rank]][-2:])
    # Positional initializers are valid in both C99 and C++11.
    return "  {\n" + "".join(f"    /* {key} */ {fields[key]},\n" for key in _FIELD_TYPES) + "  },\n"


def _compute_dims(layer: LayerVectors) -> dict[str, Sequence[int]]:
    """Return the (n, h, w, c) of the input, the filter and the output, as CMSIS-NN's kernels read them."""
    x, y = (layer.tensors[key].shape for key in ("input", "output"))
    if layer.kernel == "fully_connected":
        column_count, k_size = layer.tensors["weights"].shape
        row_count = math.prod(x) // max(k_size, 1)
        return {
            "input": (row_count, 1, 1, k_size),
            "filter": (k_size, 1, 1, column_count),
            "output": (row_count, 1, 1, column_count),
        }
    weights = layer.tensors.get("weights")
    window = (1, *layer.attributes.get("kernel_shape", ()), 1) if weights is None else weights.shape
    return {"input": _expand_to_nhwc(x), "filter": _expand_to_nhwc(window), "output": _expand_to_nhwc(y)}


def _expand_to_nhwc(shape: Sequence[int]) -> tuple[int, ...]:
    """Return `shape` with 4 axes. Axes are added after the first, or merged into it."""
    if len(shape) > 4:
        return math.prod(shape[:-3]), *shape[-3:]
    batch_size, *sizes = (1, 1, *shape)[-max(len(shape), 2) :]
    return batch_size, *[1] * (3 - len(sizes)), *sizes


def _format_list(values: Iterable[int]) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _format_string(text: str) -> str:
    """Return a C string literal. Escapes replace all bytes that could end it, or form a trigraph."""
    characters = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(characters)}"'


def format_umbrella_header(paths: Iterable[str], table_rows: Sequence[str]) -> str:
    """Return the header that includes `paths`, and defines a table if there are `table_rows`."""
    text = "#ifndef QRUN_VECTORS_H\n#define QRUN_VECTORS_H\n#include <stddef.h>\n#include <stdint.h>\n\n"
    text += "".join(f'#include "{path}"\n' for path in paths)
    if table_rows:
        enumerators = ",\n".join(f"  QRUN_{kernel.upper()}" for kernel in _KERNELS)
        members = "".join(f"  {c_type}{key};\n" for key, c_type in _FIELD_TYPES.items())
        text += (
            f"\ntypedef enum {{\n{enumerators}\n}} qrun_kernel;\n\n"
            "typedef struct { int32_t n, h, w, c; } qrun_dims;\n"
            "typedef struct { int32_t h, w; } qrun_size;\n\n"
            "/* A pointer is NULL, and a number is 0, if the kernel has no such argument. */\n"
            f"typedef struct {{\n{members}}} qrun_layer;\n\n"
            f"#define QRUN_LAYER_COUNT ({len(table_rows)})\n"
            f"static const qrun_layer qrun_layers[QRUN_LAYER_COUNT] = {{\n{''.join(table_rows)}}};\n"
        )
    return f"{text}#endif\n"
