"""Write ONNX test directories that qrun must either reject with a clear error or run correctly.

    python -m tests.support.edge_case_models OUT_DIR [--seed N]

OUT_DIR/index.tsv lists every case under the header `group, case, description, pattern` (tab-separated,
unquoted). The test directory of a row is OUT_DIR/<group>/<case>.

An invalid case cannot run. Its `pattern` is a Python regular expression, flags included, that a helpful
error message matches and the case's relative paths do not. Its output files are placeholders, so that their
absence is never the cause of the error.

A valid case is unusual but runnable. Scales are powers of two and no value is near a rounding tie, so the
expected outputs, computed with NumPy, are exact in float32.

The seed changes shapes, names and values. Only onnx and numpy are needed.
"""

import argparse
import hashlib
import io
import itertools
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)
from onnx.helper import make_node

Array = np.ndarray
Tensors = dict[str, Array]

OPSET = 21
IR_VERSION = 10
DATA_FILE = "model.onnx_data"
DATA_SET = "test_data_set_0"


# Building blocks


class RandomSource:
    """Generates seeded sizes, values and names. `source[role]` is the random tensor name for `role`."""

    def __init__(self, seed: int, case: str) -> None:
        self.rng = np.random.default_rng([seed, zlib.crc32(case.encode())])
        self.names: dict[str, str] = {}

    def __getitem__(self, role: str) -> str:
        # Names are random, so that a message cannot match `Case.pattern` by quoting a tensor name.
        while role not in self.names:
            name = f"{'tuv'[self.draw_int(0, 2)]}{self.draw_int(100_000, 999_999)}"
            if name not in self.names.values():
                self.names[role] = name
        return self.names[role]

    def draw_int(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high, endpoint=True))

    def draw_array(self, low: int, high: int, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
        return np.asarray(self.rng.integers(low, high, tuple(shape), endpoint=True), dtype)

    def draw_scales(self, *shape: int) -> Array:
        return np.asarray(2.0 ** self.draw_array(-6, -3, shape, np.int64), np.float32)


@dataclass
class Sample:
    """A model and one data set, which a case modifies before they are written."""

    model: ModelProto
    inputs: Tensors
    outputs: Tensors
    has_tensor_names: bool = True  # whether the tensors in the .pb files carry their names
    model_file: str = "model.onnx"
    model_bytes: bytes | None = None  # written instead of the model
    files: dict[str, bytes] = field(default_factory=dict)
    blob_directory: str | None = None  # if set, holds the files, which the test directory symlinks to

    @property
    def graph(self) -> GraphProto:
        return self.model.graph

    def find_initializer(self, name: str) -> TensorProto:
        return next(tensor for tensor in self.graph.initializer if tensor.name == name)

    def replace_initializer(self, name: str, value: Array) -> None:
        self.find_initializer(name).CopyFrom(numpy_helper.from_array(value, name))

    def find_node(self, op_type: str) -> NodeProto:
        return next(node for node in self.graph.node if node.op_type == op_type)

    def set_nodes(self, nodes: Sequence[NodeProto]) -> None:
        copies = [NodeProto.FromString(n.SerializeToString()) for n in nodes]
        del self.graph.node[:]
        self.graph.node.extend(copies)

    def move_to_external_data(self, names: Sequence[str], location: str, offset: int = 0) -> None:
        """Move the initializers in `names` to the file `location`, contiguously from byte `offset`."""
        data = bytes(offset)
        for tensor in map(self.find_initializer, names):
            entries = {"location": location, "offset": len(data), "length": len(tensor.raw_data)}
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
            data += tensor.raw_data
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
        self.files[location] = data

    def write(self, directory: Path) -> None:
        (directory / DATA_SET).mkdir(parents=True)
        for prefix, tensors in (("input", self.inputs), ("output", self.outputs)):
            for i, (name, value) in enumerate(tensors.items()):
                tensor = numpy_helper.from_array(value, name if self.has_tensor_names else None)
                (directory / DATA_SET / f"{prefix}_{i}.pb").write_bytes(tensor.SerializeToString())
        model = self.model.SerializeToString() if self.model_bytes is None else self.model_bytes
        for name, data in {self.model_file: model, **self.files}.items():
            if self.blob_directory is None:
                (directory / name).write_bytes(data)
            else:
                blob = Path(self.blob_directory, hashlib.sha256(data).hexdigest())
                (directory / self.blob_directory).mkdir(exist_ok=True)
                (directory / blob).write_bytes(data)
                (directory / name).symlink_to(blob)


def make_value_info(name: str, value: Array) -> ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element_type, value.shape)


def assemble_sample(
    nodes: Sequence[NodeProto], inputs: Tensors, weights: Tensors, outputs: Tensors
) -> Sample:
    graph = helper.make_graph(
        nodes,
        "main",
        [make_value_info(*item) for item in inputs.items()],
        [make_value_info(*item) for item in outputs.items()],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    for i, node in enumerate(graph.node):
        node.name = f"n{i}"
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    return Sample(model, inputs, outputs)


def make_role_node(
    source: RandomSource, op_type: str, inputs: str, output: str, **attributes: Any
) -> NodeProto:
    """Return a node whose `inputs` are space-separated roles; "-" is an omitted optional input."""
    names = ["" if role == "-" else source[role] for role in inputs.split()]
    return make_node(op_type, names, [source[output]], **attributes)


def name_tensors(source: RandomSource, **roles: Array) -> Tensors:
    return {source[role]: value for role, value in roles.items()}


def dequantize(q: Array, scale: Array, zero_point: Array | int = 0) -> Array:
    return np.asarray((q.astype(np.int64) - zero_point) * scale, np.float32)


def encode_wire_field(number: int, payload: bytes) -> bytes:
    """Encode one length-delimited protobuf field."""
    header = bytearray()
    for value in (number << 3 | 2, len(payload)):
        while value > 0x7F:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return bytes(header) + payload


# Valid models, which the cases then modify


def make_dense_sample(source: RandomSource, batch: int | None = None, per_channel: bool = True) -> Sample:
    """Return a fully connected layer in QuantizeLinear/DequantizeLinear form."""
    rows = source.draw_int(2, 5) if batch is None else batch
    input_width = source.draw_int(33, 64)
    output_width = source.draw_int(17, 32)
    xs = source.draw_scales()
    xz = source.draw_array(100, 150, (), np.uint8)
    exact = dequantize(source.draw_array(0, 255, (rows, input_width), np.uint8), xs, xz)
    x = (exact + source.rng.uniform(-0.3, 0.3, exact.shape) * xs).astype(np.float32)
    # 7-bit weights avoid the 16-bit saturation in some x86 kernels.
    w = source.draw_array(-63, 63, (input_width, output_width), np.int8)
    ws = source.draw_scales(output_width) if per_channel else source.draw_scales()
    b = source.draw_array(-64, 64, (output_width,), np.float32) / 8
    nodes = [
        make_role_node(source, "QuantizeLinear", "x xs xz", "xq"),
        make_role_node(source, "DequantizeLinear", "xq xs xz", "xf"),
        make_role_node(source, "DequantizeLinear", "w ws wz", "wf", axis=1),
        make_role_node(source, "MatMul", "xf wf", "product"),
        make_role_node(source, "Add", "product b", "y"),
    ]
    weights = name_tensors(source, xs=xs, xz=xz, w=w, ws=ws, wz=np.zeros(ws.shape, np.int8), b=b)
    return assemble_sample(
        nodes, name_tensors(source, x=x), weights, name_tensors(source, y=exact @ dequantize(w, ws) + b)
    )


def make_conv_sample(source: RandomSource, **attributes: Any) -> Sample:
    """Return a 3x3 convolution of a uint8 image that has an odd number of channels."""
    channels = 2 * source.draw_int(2, 4) + 1
    filters = 2 * source.draw_int(2, 4)
    x = source.draw_array(0, 255, (1, channels, source.draw_int(6, 10), source.draw_int(6, 10)), np.uint8)
    w = source.draw_array(-63, 63, (filters, channels, 3, 3), np.int8)
    xs = source.draw_scales()
    xz = source.draw_array(100, 150, (), np.uint8)
    ws = source.draw_scales()
    windows = np.lib.stride_tricks.sliding_window_view(dequantize(x, xs, xz), (3, 3), (2, 3))
    y = np.einsum("nchwij,mcij->nmhw", windows, dequantize(w, ws))
    nodes = [
        make_role_node(source, "DequantizeLinear", "x xs xz", "xf"),
        make_role_node(source, "DequantizeLinear", "w ws", "wf"),
        make_role_node(source, "Conv", "xf wf", "y", kernel_shape=[3, 3], **attributes),
    ]
    return assemble_sample(
        nodes,
        name_tensors(source, x=x),
        name_tensors(source, xs=xs, xz=xz, w=w, ws=ws),
        name_tensors(source, y=y),
    )


def make_embedding_sample(source: RandomSource) -> Sample:
    """Return a lookup of token IDs in an int8 table."""
    w = source.draw_array(-127, 127, (source.draw_int(20, 50), source.draw_int(4, 8)), np.int8)
    ws = source.draw_scales()
    x = source.draw_array(0, len(w) - 1, (1, source.draw_int(4, 9)), np.int64)
    nodes = [
        make_role_node(source, "Gather", "w x", "rows"),
        make_role_node(source, "DequantizeLinear", "rows ws", "y"),
    ]
    y = dequantize(w[x], ws)
    return assemble_sample(
        nodes, name_tensors(source, x=x), name_tensors(source, w=w, ws=ws), name_tensors(source, y=y)
    )


def make_multi_input_sample(source: RandomSource, count: int) -> Sample:
    """Return `count` dequantizers that differ only in scale, so that swapped inputs cause a mismatch."""
    shape = (source.draw_int(2, 4), source.draw_int(3, 8))
    nodes = []
    inputs = {}
    weights = {}
    outputs = {}
    for i in range(count):
        x = source.draw_array(0, 255, shape, np.uint8)
        scale = np.array(2.0**-i, np.float32)
        nodes.append(make_role_node(source, "DequantizeLinear", f"x{i} s{i}", f"y{i}"))
        inputs[source[f"x{i}"]] = x
        weights[source[f"s{i}"]] = scale
        outputs[source[f"y{i}"]] = dequantize(x, scale)
    return assemble_sample(nodes, inputs, weights, outputs)


def make_non_model_sample(source: RandomSource, content: bytes) -> Sample:
    """Return a valid data set with a model file that holds `content`."""
    sample = make_dense_sample(source)
    sample.model_bytes = content
    return sample


def make_oversized_sample(source: RandomSource, op_type: str, inputs: str) -> Sample:
    """Return a model in which `op_type` produces a float tensor of 4 TiB or more."""
    dims = np.array([source.draw_int(1, 4), 2**20, 2**20], np.int64)
    nodes = [
        make_role_node(source, op_type, inputs, "big"),
        make_role_node(source, "Add", "big x", "total"),
        make_role_node(source, "QuantizeLinear", "total scale", "y"),
    ]
    x = source.draw_array(1, 9, (1,), np.float32)
    y = np.zeros((1, 1, 1), np.uint8)
    weights = name_tensors(source, dims=dims, scale=source.draw_scales())
    sample = assemble_sample(nodes, name_tensors(source, x=x), weights, name_tensors(source, y=y))
    for dim, label in zip(sample.graph.output[0].type.tensor_type.shape.dim, "abc", strict=True):
        dim.dim_param = label
    return sample


# The case registry

SampleBuilder = Callable[[RandomSource], Sample]


@dataclass(frozen=True)
class Case:
    """One test directory. `pattern` must match the error message, and is empty for a valid model."""

    group: str
    name: str
    description: str
    pattern: str
    build: SampleBuilder


CASES: list[Case] = []


def register_case(
    group: str, description: str, pattern: str, subdirectory: str
) -> Callable[[SampleBuilder], SampleBuilder]:
    def append_case(build: SampleBuilder) -> SampleBuilder:
        CASES.append(
            Case(group, build.__name__.removeprefix("build_") + subdirectory, description, pattern, build)
        )
        return build

    return append_case


def register_invalid(description: str, *patterns: str) -> Callable[[SampleBuilder], SampleBuilder]:
    return register_case("invalid", description, "(?is)" + "|".join(patterns), "")


def register_valid(description: str, subdirectory: str = "") -> Callable[[SampleBuilder], SampleBuilder]:
    return register_case("valid", description, "", subdirectory)


def match_all(*patterns: str) -> str:
    """Return a pattern for a message that matches all `patterns`, in any order."""
    return "^" + "".join(f"(?=.*(?:{pattern}))" for pattern in patterns)


MISSING_PATTERN = (
    r"\bmissing\b|not found|no such|not exist|n't exist|\babsent|not a? ?regular file"
    r"|(?:not|n't|unable to|failed to) (?:find|open|be found)"
)
MISMATCH_PATTERN = r"expect|mismatch|(?:not|n't) match|must|should|needs|require|declare|\bbut\b|wrong"
TOO_LARGE_PATTERN = (
    r"\bmemory(?:error)?\b|allocat|bad_alloc|too (?:large|big)|\d ?Ti?B\b|terabyte"
    r"|exceeds.*(?:limit|budget)"
)


# Invalid: the file is not a model


@register_invalid(
    "A model file of zero bytes",
    r"\bempty\b",
    r"\b(?:0|zero)[ -](?:bytes?|length)|size (?:is )?(?:0|zero)\b",
)
def build_empty_file(source: RandomSource) -> Sample:
    return make_non_model_sample(source, b"")


@register_invalid(
    "A download that stopped partway through the weights",
    r"truncat|incomplete|cut (?:off|short)|partial(?:ly)? download|unexpected (?:end|eof)",
    r"ends (?:too )?(?:early|soon|unexpectedly|prematurely|in the middle)|premature end",
)
def build_interrupted_download(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    serialized = sample.model.SerializeToString()
    weights = sample.find_initializer(source["w"]).raw_data
    sample.model_bytes = serialized[: serialized.index(weights) + source.draw_int(100, len(weights) - 100)]
    return sample


@register_invalid("A Git LFS pointer instead of the model", r"\blfs\b", "large file storage")
def build_git_lfs_pointer(source: RandomSource) -> Sample:
    text = (
        "version https://git-lfs.github.com/spec/v1\n"
        f"oid sha256:{source.rng.bytes(32).hex()}\nsize {source.draw_int(10**6, 10**8)}\n"
    )
    return make_non_model_sample(source, text.encode())


@register_invalid("An HTML error page saved as .onnx", r"\bhtml\b", r"\bweb ?page|error page")
def build_html_page(source: RandomSource) -> Sample:
    title = ("403 Forbidden", "404 Not Found", "502 Bad Gateway")[source.draw_int(0, 2)]
    text = (
        f'<!DOCTYPE html>\n<html lang="en">\n<head><title>{title}</title></head>\n'
        f"<body><h1>{title}</h1><p>Request {source.rng.bytes(8).hex()}</p></body>\n</html>\n"
    )
    return make_non_model_sample(source, text.encode())


@register_invalid(
    "A file with the TFLite header, renamed to .onnx",
    r"\btf[ -]?lite\b|tensorflow[ -]lite|litert|flatbuffer",
)
def build_renamed_tflite(source: RandomSource) -> Sample:
    table = bytes.fromhex("140020001c001800140010000c00000008000400")
    return make_non_model_sample(
        source, b"\x1c\0\0\0TFL3" + table + source.rng.bytes(source.draw_int(500, 2000))
    )


@register_invalid("A zip laid out as a PyTorch checkpoint, renamed to .onnx", r"\b(?:py)?torch\b|\bzip\b")
def build_renamed_pytorch(source: RandomSource) -> Sample:
    members = {
        "data.pkl": b"\x80\x02}q\x00.",  # an empty dict
        "byteorder": b"little",
        "data/0": source.rng.bytes(4 * source.draw_int(100, 500)),
        "version": b"3\n",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return make_non_model_sample(source, buffer.getvalue())


# Invalid: external data


@register_invalid(
    "The external data file was not copied", match_all(r"external data|onnx_data", MISSING_PATTERN)
)
def build_sidecar_not_copied(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.move_to_external_data([source["w"]], DATA_FILE)
    sample.files.clear()
    return sample


@register_invalid(
    "The external data file is shorter than the model says",
    match_all(
        r"external|onnx_data",
        r"truncat|incomplete|\bshort|too small|smaller|\bonly\b|out of bounds|exceed"
        r"|(?:past|beyond) the end|ends (?:at|early|before)",
    ),
)
def build_sidecar_shortened(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.move_to_external_data([source["w"]], DATA_FILE)
    sample.files[DATA_FILE] = sample.files[DATA_FILE][: -source.draw_int(50, 400)]
    return sample


@register_invalid(
    "The external data path leaves the model's directory, for a valid weight file in the parent",
    r"\boutside\b|\bescap|travers|\bleaves\b",
    r"(?:not|must (?:be|stay)|should be)(?: a)?(?: file)? (?:inside|within|under)"
    r".*director",
)
def build_sidecar_in_parent(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.move_to_external_data([source["w"]], "../sidecar_in_parent.bin")
    return sample


# Invalid: the graph


@register_invalid(
    "Two nodes that feed each other", r"\bcycl|acyclic|circular|\bloop\b|depends? on (?:it|each)"
)
def build_graph_cycle(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.find_node("MatMul").input[0] = source["y"]
    return sample


@register_invalid(
    "A node input that nothing produces",
    r"(?:nothing|no node|no other node) (?:\w+ ){0,4}(?:produc|provid|defin|comput|writ)",
    r"(?:not|never|n't) (?:\w+ )?(?:produced|defined|computed)|undefined|dangling|no producer",
    r"(?:not|neither) (?:an? |the )?(?:graph input|output of)|unknown (?:tensor|value)",
    r"(?:not|unable to) find (?:input|tensor|value)",
)
def build_unproduced_input(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.find_node("Add").input[1] = source["undefined"]
    return sample


@register_invalid(
    "An operator from a vendor's own domain",
    match_all(
        r"FusedGate|com\.example",
        r"unknown|unsupported|unrecogni|custom|no (?:\w+ )?(?:implementation|kernel|op)"
        r"|(?:not|n't) (?:an? )?(?:support|implement|regist|know)|cannot (?:run|be found)",
    ),
)
def build_vendor_operator(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    node = sample.find_node("Add")
    node.op_type = "FusedGate"
    node.domain = "com.example"
    sample.model.opset_import.append(helper.make_opsetid("com.example", 1))
    return sample


@register_invalid(
    "An opset version that does not exist yet",
    match_all(
        r"\bopsets?\b|operator set",
        r"newer|too (?:new|high)|\bfuture\b|unsupported|not support|up to|\btill\b|at most"
        r"|maximum|highest|latest|newest|supports",
    ),
)
def build_future_opset(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.model.opset_import[0].version = source.draw_int(70, 99)
    return sample


@register_invalid(
    "An initializer with fewer bytes than its dims need",
    match_all(
        r"initiali[sz]er|tensor|weight|raw_data",
        r"\d bytes\b|byte (?:count|length|size)|(?:size|length)\b.{0,40}(?:match|expect|small)"
        r"|too (?:few|short|small)|fewer|(?:has|holds) (?:only )?[\d,]+ (?:values|elements)",
    ),
)
def build_initializer_underfilled(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    tensor = sample.find_initializer(source["w"])
    tensor.raw_data = tensor.raw_data[: -source.draw_int(3, 15)]
    return sample


@register_invalid(
    "A uint8 zero point on int8 weights",
    match_all(r"zero[ _-]?point", r"type|int8"),
    match_all(r"DequantizeLinear", r"\bint8", "uint8"),
)
def build_signedness_conflict(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.replace_initializer(
        source["wz"], np.full(sample.find_initializer(source["wz"]).dims, 128, np.uint8)
    )
    return sample


@register_invalid(
    "A per-channel scale with more entries than the axis has channels",
    match_all(r"scale", r"length|size|shape|elements|entries|values|channel|axis"),
)
def build_per_channel_count(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    count = sample.find_initializer(source["w"]).dims[1] + source.draw_int(1, 3)
    sample.replace_initializer(source["ws"], source.draw_scales(count))
    sample.replace_initializer(source["wz"], np.zeros(count, np.int8))
    return sample


@register_invalid("Conv weights made for another number of input channels", r"\bchannels?\b")
def build_conv_channel_mismatch(source: RandomSource) -> Sample:
    sample = make_conv_sample(source)
    filters, channels = sample.find_initializer(source["w"]).dims[:2]
    sample.replace_initializer(
        source["w"], source.draw_array(-63, 63, (filters, channels + source.draw_int(1, 3), 3, 3), np.int8)
    )
    return sample


@register_invalid(
    "A Conv group that does not divide the input channels",
    match_all(r"\bgroups?\b", r"divi|multiple|\bchannels?\b"),
)
def build_conv_group_uneven(source: RandomSource) -> Sample:
    sample = make_conv_sample(source, group=2)
    filters, channels = sample.find_initializer(source["w"]).dims[:2]
    sample.replace_initializer(
        source["w"], source.draw_array(-63, 63, (filters, channels // 2, 3, 3), np.int8)
    )
    return sample


@register_invalid("A Conv with stride 0", r"\bstrides?\b")
def build_conv_stride_zero(source: RandomSource) -> Sample:
    return make_conv_sample(source, strides=[0, 0])


@register_invalid(
    "A token id past the end of a Gather table",
    match_all(r"\bind(?:ex|ices)\b", r"out[ -]of[ -](?:\w+ )?(?:range|bounds)|outside|exceed|between"),
)
def build_gather_past_end(source: RandomSource) -> Sample:
    sample = make_embedding_sample(source)
    sample.inputs[source["x"]][0, -1] = sample.find_initializer(source["w"]).dims[0] + source.draw_int(0, 9)
    return sample


@register_invalid("ConstantOfShape asks for terabytes", TOO_LARGE_PATTERN)
def build_huge_constant_of_shape(source: RandomSource) -> Sample:
    return make_oversized_sample(source, "ConstantOfShape", "dims")


@register_invalid("Expand asks for terabytes", TOO_LARGE_PATTERN)
def build_huge_expand(source: RandomSource) -> Sample:
    return make_oversized_sample(source, "Expand", "x dims")


@register_invalid(
    "If nodes nested more than a thousand deep",
    r"\bnest(?:ed|ing|s)\b|too deep|\bdeeply\b|depth\b|recursion",
)
def build_if_chain(source: RandomSource) -> Sample:
    # Spliced as bytes, because protobuf libraries cannot copy so deep a message.
    x = source.draw_array(-9, 9, (source.draw_int(2, 6),), np.float32)

    def make_subgraph(name: str, *nodes: NodeProto) -> GraphProto:
        return helper.make_graph(nodes, name, [], [make_value_info(name, x)])

    def make_leaf_graph(name: str) -> GraphProto:
        return make_subgraph(name, make_node("Identity", [source["x"]], [name]))

    def wrap_in_if(graph: GraphProto, then_branch: bytes) -> bytes:
        name = graph.output[0].name
        node = make_node("If", [source["flag"]], [name], else_branch=make_leaf_graph(f"e{name}"))
        branch = AttributeProto(name="then_branch", type=AttributeProto.GRAPH)
        attribute = branch.SerializeToString() + encode_wire_field(6, then_branch)  # .g
        spliced = node.SerializeToString() + encode_wire_field(5, attribute)  # .attribute
        return bytes(graph.SerializeToString() + encode_wire_field(1, spliced))  # .node

    body = make_leaf_graph("core").SerializeToString()
    for level in range(source.draw_int(1200, 1500)):
        body = wrap_in_if(make_subgraph(f"g{level}"), body)
    sample = assemble_sample(
        [], name_tensors(source, flag=np.array(True), x=x), {}, name_tensors(source, y=x)
    )
    body = wrap_in_if(sample.graph, body)
    sample.model.ClearField("graph")
    sample.model_bytes = sample.model.SerializeToString() + encode_wire_field(7, body)  # .graph
    return sample


# Invalid: the inputs


@register_invalid(
    "An input with one axis too many",
    match_all("input", r"\brank\b|\bdimensions\b|\bdims\b|\baxes\b|\bshape\b|\b\d-?D\b", MISMATCH_PATTERN),
)
def build_input_extra_axis(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.inputs[source["x"]] = sample.inputs[source["x"]][None]
    return sample


@register_invalid(
    "An image of another height than the model's fixed one",
    match_all("input", r"\bdim(?:ension)?s?\b|\baxis\b|\bshape\b", MISMATCH_PATTERN),
)
def build_input_other_height(source: RandomSource) -> Sample:
    sample = make_conv_sample(source)
    batch, channels, height, width = sample.inputs[source["x"]].shape
    shape = (batch, channels, height + source.draw_int(1, 4), width)
    sample.inputs[source["x"]] = source.draw_array(0, 255, shape, np.uint8)
    return sample


@register_invalid("Fractional float32 values for a uint8 input", match_all("float", "uint8"))
def build_input_lossy_type(source: RandomSource) -> Sample:
    sample = make_conv_sample(source)
    sample.inputs[source["x"]] = source.rng.normal(size=sample.inputs[source["x"]].shape).astype(np.float32)
    return sample


@register_invalid(
    "The model has two inputs and input_1.pb is not there",
    match_all(
        r"\binputs?\b|input_1", MISSING_PATTERN + r"|not (?:given|provided|supplied)|no (?:value|file)"
    ),
    r"(?:2|two) inputs.*\b(?:1|one)\b",
)
def build_second_file_omitted(source: RandomSource) -> Sample:
    sample = make_multi_input_sample(source, 2)
    del sample.inputs[source["x1"]]
    return sample


# Valid: nodes and names


@register_valid("Nothing unusual: the model that most other cases start from")
def build_baseline(source: RandomSource) -> Sample:
    return make_dense_sample(source)


@register_valid("The baseline at opset 13, as quantization tools commonly write it")
def build_opset_13(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.model.opset_import[0].version = 13
    sample.model.ir_version = 7
    return sample


@register_valid("Nodes not in topological order")
def build_unsorted_nodes(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    *rest, last = sample.graph.node
    sample.set_nodes([last, *(rest[i] for i in source.rng.permutation(len(rest)))])
    return sample


@register_valid("Nodes without names")
def build_unnamed_nodes(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    for node in sample.graph.node:
        node.ClearField("name")
    return sample


@register_valid("Nodes that share one name")
def build_duplicate_node_names(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    for node in sample.graph.node:
        node.name = source["node"]
    return sample


@register_valid("Names with slashes, colons, spaces, non-ASCII, rich markup, HTML and a leading =")
def build_special_character_names(source: RandomSource) -> Sample:
    tag = source.draw_int(1, 99)
    pairs = [
        (f"serving_default/input:{tag}", f"head/out:{tag}"),
        (f"pixel values {tag}", f"head:out/{tag}"),  # equal to the above once sanitized
        (f"entrée_入力_{tag}", f"[bold]logits{tag}[/bold]"),
        (f"[/red]mask{tag}", f'<b>score</b> & "{tag}"'),
        (f"=ids{tag}", f"=SUM(1,{tag})"),
    ]
    for i, (input_name, output_name) in enumerate(pairs):
        source.names.update({f"x{i}": input_name, f"y{i}": output_name})
    sample = make_multi_input_sample(source, len(pairs))
    for node in sample.graph.node:
        node.name = node.output[0]
    return sample


@register_valid('The default domain written as "ai.onnx" in the opset import and the nodes')
def build_domain_ai_onnx(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.model.opset_import[0].domain = "ai.onnx"
    for node in sample.graph.node:
        node.domain = "ai.onnx"
    return sample


@register_valid("Optional inputs omitted with empty names: a zero point, Conv's bias and Clip's min")
def build_empty_optional_inputs(source: RandomSource) -> Sample:
    sample = make_conv_sample(source)
    top = source.draw_array(1, 4, (), np.float32)
    sample.graph.initializer.append(numpy_helper.from_array(top, source["top"]))
    sample.set_nodes(
        [
            make_role_node(source, "DequantizeLinear", "x xs xz", "xf"),
            make_role_node(source, "DequantizeLinear", "w ws -", "wf"),
            make_role_node(source, "Conv", "xf wf -", "sum", kernel_shape=[3, 3]),
            make_role_node(source, "Clip", "sum - top", "y"),
        ]
    )
    sample.outputs[source["y"]] = np.minimum(sample.outputs[source["y"]], top)
    return sample


@register_valid("An output that is also an input")
def build_output_is_input(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.graph.output.append(sample.graph.input[0])
    sample.outputs.update(sample.inputs)
    return sample


@register_valid("An output that is also an initializer")
def build_output_is_initializer(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    scale = numpy_helper.to_array(sample.find_initializer(source["ws"]))
    sample.graph.output.append(make_value_info(source["ws"], scale))
    sample.outputs[source["ws"]] = scale
    return sample


@register_valid("A chain of 20,000 nodes")
def build_long_chain(source: RandomSource) -> Sample:
    length = 20_000
    x = source.draw_array(0, 255, (source.draw_int(2, 8),), np.uint8)
    scale = source.draw_scales()
    increment = source.draw_array(1, 4, x.shape, np.float32)
    links = [*(f"{source['link']}_{i}" for i in range(length - 1)), source["y"]]
    nodes = [make_node("DequantizeLinear", [source["x"], source["scale"]], links[:1])]
    nodes += [make_node("Add", [a, source["step"]], [b]) for a, b in itertools.pairwise(links)]
    y = dequantize(x, scale) + (length - 1) * increment
    return assemble_sample(
        nodes,
        name_tensors(source, x=x),
        name_tensors(source, scale=scale, step=increment),
        name_tensors(source, y=y),
    )


@register_valid("A model-local function")
def build_local_function(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    body = [
        make_node("QuantizeLinear", ["value", "scale", "zero"], ["quantized"]),
        make_node("DequantizeLinear", ["quantized", "scale", "zero"], ["result"]),
    ]
    inputs = ["value", "scale", "zero"]
    opsets = [helper.make_opsetid("", OPSET)]
    function = helper.make_function("local", "FakeQuant", inputs, ["result"], body, opsets)
    sample.model.functions.append(function)
    sample.model.opset_import.append(helper.make_opsetid("local", 1))
    call = make_role_node(source, "FakeQuant", "x xs xz", "xf", domain="local")
    sample.set_nodes([call, *sample.graph.node[2:]])
    return sample


# Valid: weights


@register_valid("IR version 3: initializers are also listed as inputs, ahead of the real one")
def build_initializers_as_inputs(source: RandomSource) -> Sample:
    x = source.draw_array(0, 255, (source.draw_int(2, 5), source.draw_int(8, 16)), np.uint8)
    w = source.draw_array(-63, 63, (x.shape[1], source.draw_int(3, 7)), np.int8)
    scale = source.draw_scales()
    nodes = [
        make_role_node(source, "MatMulInteger", "x w", "product"),
        make_role_node(source, "Cast", "product", "real", to=TensorProto.FLOAT),
        make_role_node(source, "Mul", "real scale", "y"),
    ]
    weights = name_tensors(source, w=w, scale=scale)
    y = dequantize(x.astype(np.int64) @ w, scale)
    sample = assemble_sample(nodes, {**weights, source["x"]: x}, weights, name_tensors(source, y=y))
    sample.model.opset_import[0].version = 10
    sample.model.ir_version = 3
    sample.inputs = name_tensors(source, x=x)
    sample.has_tensor_names = False
    return sample


@register_valid("Weights in int32_data and float_data rather than raw_data")
def build_typed_fields(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    for tensor in sample.graph.initializer:
        value = numpy_helper.to_array(tensor)
        tensor.ClearField("raw_data")
        target = tensor.float_data if value.dtype == np.float32 else tensor.int32_data
        target.extend(value.ravel().tolist())
    return sample


@register_valid("Weights, scales and zero points held in Constant nodes")
def build_constant_nodes(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    constants = [make_node("Constant", [], [t.name], value=t) for t in sample.graph.initializer]
    sample.set_nodes([*constants, *sample.graph.node])
    del sample.graph.initializer[:]
    return sample


@register_valid("Per-tensor scales and zero points of shape [1] rather than scalars")
def build_one_element_scales(source: RandomSource) -> Sample:
    sample = make_dense_sample(source, per_channel=False)
    for role in ("xs", "xz", "ws", "wz"):
        sample.find_initializer(source[role]).dims.append(1)
    return sample


@register_valid("External float32 and int8 data at odd offsets")
def build_unaligned_external_data(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.move_to_external_data(
        [source["b"], source["ws"], source["w"]], DATA_FILE, offset=2 * source.draw_int(0, 30) + 1
    )
    return sample


@register_valid("Hugging Face cache layout: model and data are symlinks into blobs/", "/snapshots/x")
def build_hub_cache(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.move_to_external_data([source["w"]], DATA_FILE)
    sample.blob_directory = "../../blobs"
    return sample


# Valid: shapes


@register_valid("A batch of size zero")
def build_zero_batch(source: RandomSource) -> Sample:
    sample = make_dense_sample(source, batch=0)
    for info in (*sample.graph.input, *sample.graph.output):
        info.type.tensor_type.shape.dim[0].dim_param = "batch"
    return sample


@register_valid("dim_value -1 for a dynamic dimension")
def build_minus_one_dimension(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    for info in (*sample.graph.input, *sample.graph.output):
        info.type.tensor_type.shape.dim[0].dim_value = -1
    return sample


@register_valid("value_info shapes left over from before the model was edited")
def build_stale_value_info(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    for role, current in (("xf", sample.inputs[source["x"]]), ("product", sample.outputs[source["y"]])):
        stale = np.zeros((1, current.shape[1] + source.draw_int(1, 9)), np.float32)
        sample.graph.value_info.append(make_value_info(source[role], stale))
    return sample


# Valid: the test directory


@register_valid("Unnamed tensors in the .pb files, matched by position")
def build_unnamed_tensors(source: RandomSource) -> Sample:
    sample = make_multi_input_sample(source, 3)
    sample.has_tensor_names = False
    return sample


@register_valid("Named .pb files in another order than the graph's inputs and outputs")
def build_reordered_tensors(source: RandomSource) -> Sample:
    sample = make_multi_input_sample(source, 3)
    sample.inputs = {source[role]: sample.inputs[source[role]] for role in ("x2", "x0", "x1")}
    sample.outputs = {source[role]: sample.outputs[source[role]] for role in ("y1", "y2", "y0")}
    return sample


@register_valid("More than ten unnamed inputs and outputs: input_10 sorts before input_2")
def build_many_inputs(source: RandomSource) -> Sample:
    sample = make_multi_input_sample(source, source.draw_int(12, 14))
    sample.has_tensor_names = False
    return sample


@register_valid("The only .onnx file in the directory is not called model.onnx")
def build_other_file_name(source: RandomSource) -> Sample:
    sample = make_dense_sample(source)
    sample.model_file = f"net-v{source.draw_int(1, 99)}.int8.onnx"
    return sample


def write_cases(output_directory: Path, seed: int) -> None:
    """Write every case and the index, replacing the cases of an earlier run."""
    rows = [("group", "case", "description", "pattern")]
    for case in CASES:
        paths = f"{case.group}/{case.name}/model.onnx {DATA_SET}/input_0.pb"
        if case.pattern and re.search(case.pattern, paths):
            raise ValueError(f"the pattern of {case.name} matches its own paths")
        top = output_directory / case.group / Path(case.name).parts[0]
        if top.exists():
            shutil.rmtree(top)
        case.build(RandomSource(seed, case.name)).write(output_directory / case.group / case.name)
        rows.append((case.group, case.name, case.description, case.pattern))
    index = "".join("\t".join(row) + "\n" for row in rows)
    (output_directory / "index.tsv").write_text(index, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description="Write edge-case ONNX test directories.")
    parser.add_argument("output_directory", type=Path, metavar="OUT_DIR")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    args = parser.parse_args()
    if args.seed < 0:
        parser.error("--seed must not be negative")
    write_cases(args.output_directory, args.seed)
    print(f"wrote {len(CASES)} cases")


if __name__ == "__main__":
    main()
