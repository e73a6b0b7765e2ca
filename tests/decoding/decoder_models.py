"""Tiny random decoders in the forms that onnxruntime-genai and Optimum export."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support.model_builder import ModelBuilder

VOCABULARY_SIZE = 37
HEAD_COUNT = 4
KV_HEAD_COUNT = 2
HEAD_SIZE = 16
WIDTH = HEAD_COUNT * HEAD_SIZE
MAX_LENGTH = 600
CACHE_SUFFIXES = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]


class DecoderBuilder(ModelBuilder):
    """Builds two attention layers between an embedding and a projection. Every instance has equal weights."""

    def __init__(self, quantized=False):
        super().__init__()
        self.rng = np.random.default_rng(0)
        self.quantized = quantized

    def make_weights(self, *shape):
        return (self.rng.normal(size=shape) / np.sqrt(shape[0])).astype(np.float32)

    def project(self, x, column_count):
        return self.add_node("MatMul", x, self.make_weights(WIDTH, column_count))

    def name_output(self, x, name):
        self.nodes.append(helper.make_node("Identity", [x], [name]))

    def add_head(self, x):
        if not self.quantized:
            logits = self.project(x, VOCABULARY_SIZE)
        else:
            q = self.add_node("DynamicQuantizeLinear", x, outputs=3)
            weights = self.rng.integers(-60, 60, (WIDTH, VOCABULARY_SIZE), np.int8)
            product = self.add_node("Cast", self.add_node("MatMulInteger", q, weights, f"{q}.2"), to=1)
            logits = self.add_node("Mul", product, self.add_node("Mul", f"{q}.1", np.float32(0.01)))
        self.name_output(self.add_node("Add", logits, self.make_weights(VOCABULARY_SIZE)), "logits")

    def add_genai_layers(self):
        x = self.add_node("Gather", self.make_weights(VOCABULARY_SIZE, WIDTH) * 6, "input_ids")
        lengths = self.add_node("ReduceSum", "attention_mask", np.array([1]), keepdims=0)
        last_indices = self.add_node("Cast", self.add_node("Sub", lengths, np.array([1])), to=6)
        total = self.add_node("Gather", self.add_node("Shape", "attention_mask"), np.array(1))
        total = self.add_node("Cast", total, to=6)
        angles = np.arange(MAX_LENGTH)[:, None] * 0.5 ** np.arange(HEAD_SIZE // 2)
        for layer in range(2):
            y = self.add_node(
                "GroupQueryAttention",
                self.project(x, WIDTH + 2 * KV_HEAD_COUNT * HEAD_SIZE),
                *("", "", f"past_key_values.{layer}.key", f"past_key_values.{layer}.value"),
                *(last_indices, total, np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)),
                outputs=3,
                domain="com.microsoft",
                num_heads=HEAD_COUNT,
                kv_num_heads=KV_HEAD_COUNT,
                do_rotary=1,
            )
            self.name_output(f"{y}.1", f"present.{layer}.key")
            self.name_output(f"{y}.2", f"present.{layer}.value")
            x = self.add_node("Add", x, self.project(y, WIDTH))
        self.add_head(x)

    def split_heads(self, x, head_count):
        heads = self.project(x, head_count * HEAD_SIZE)
        heads = self.add_node("Reshape", heads, np.array([0, 0, head_count, HEAD_SIZE]))
        return self.add_node("Transpose", heads, perm=[0, 2, 1, 3])

    def repeat_heads(self, x):
        repeats = np.array([1, 1, HEAD_COUNT // KV_HEAD_COUNT, 1, 1])
        expanded = self.add_node("Expand", self.add_node("Unsqueeze", x, np.array([2])), repeats)
        return self.add_node("Reshape", expanded, np.array([0, HEAD_COUNT, -1, HEAD_SIZE]))

    def add_optimum_layers(self, has_past=True, has_causal_mask=True):
        x = self.add_node("Gather", self.make_weights(VOCABULARY_SIZE, WIDTH) * 6, "input_ids")
        positions = self.add_node("Gather", self.make_weights(MAX_LENGTH, WIDTH) * 20, "position_ids")
        x = self.add_node("Add", x, positions)
        key_positions = self.add_node("CumSum", "attention_mask", np.array(1))
        is_visible = self.add_node(
            "LessOrEqual",
            self.add_node("Unsqueeze", self.add_node("Sub", key_positions, np.array(1)), np.array([1, 2])),
            self.add_node("Unsqueeze", "position_ids", np.array([1, 3])),
        )
        mask = self.add_node("Where", is_visible, np.float32(0), np.finfo(np.float32).min)
        for layer in range(2):
            q = self.split_heads(x, HEAD_COUNT)
            caches = []
            for kind in ("key", "value"):
                cache = self.split_heads(x, KV_HEAD_COUNT)
                if has_past:
                    cache = self.add_node("Concat", f"past_key_values.{layer}.{kind}", cache, axis=-2)
                self.name_output(cache, f"present.{layer}.{kind}")
                caches.append(self.repeat_heads(cache))
            scores = self.add_node("MatMul", q, self.add_node("Transpose", caches[0], perm=[0, 1, 3, 2]))
            scores = self.add_node("Div", scores, np.float32(4))
            scores = self.add_node("Add", scores, mask) if has_causal_mask else scores
            y = self.add_node("MatMul", self.add_node("Softmax", scores, axis=-1), caches[1])
            y = self.add_node("Transpose", y, perm=[0, 2, 1, 3])
            y = self.add_node("Reshape", y, np.array([0, 0, WIDTH]))
            x = self.add_node("Add", x, self.project(y, WIDTH))
        self.add_head(x)

    def build_graph(self, inputs):
        names = ["logits", *(f"present.{suffix}" for suffix in CACHE_SUFFIXES)]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        constants = [numpy_helper.from_array(value, name) for name, value in self.constants.items()]
        return helper.make_graph(self.nodes, "decoder", inputs, outputs, constants)


def make_decoder(form, quantized=False):
    """Return a decoder whose `form` is "genai", "optimum", "one_token", "merged" or "no_cache"."""
    token_axis = 1 if form == "one_token" else "tokens"
    shapes = {"input_ids": ["batch", token_axis], "attention_mask": ["batch", "total"]}
    if form != "genai":
        shapes["position_ids"] = ["batch", token_axis]
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, shape) for name, shape in shapes.items()]
    if form != "no_cache":
        shape = ["batch", KV_HEAD_COUNT, "past", "kv_cache_dim" if form == "genai" else HEAD_SIZE]
        inputs += (
            helper.make_tensor_value_info(f"past_key_values.{suffix}", TensorProto.FLOAT, shape)
            for suffix in CACHE_SUFFIXES
        )
    builder = DecoderBuilder(quantized)
    if form == "genai":
        builder.add_genai_layers()
    elif form == "merged":
        branches = {}
        for name, has_past in (("then_branch", True), ("else_branch", False)):
            branch = DecoderBuilder(quantized)
            branch.add_optimum_layers(has_past, has_causal_mask=not has_past)
            branches[name] = branch.build_graph([])
        inputs.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))
        outputs = [info.name for info in branches["then_branch"].output]
        builder.nodes.append(helper.make_node("If", ["use_cache_branch"], outputs, **branches))
    else:
        builder.add_optimum_layers(has_past=form != "no_cache", has_causal_mask=form != "one_token")
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(builder.build_graph(inputs), opset_imports=opsets, ir_version=10)
