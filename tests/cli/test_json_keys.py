"""Every command's `--json` document has the key paths that `json_keys.json` records.

After adding a key, run `python -m tests.cli.test_json_keys`. That only adds to the snapshot: released keys
are public interface, so a removed or renamed key keeps failing.
"""

import contextlib
import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.analysis.sensitivity.models import quantize_model
from tests.analysis.sensitivity.test_output_measure import make_text_model, make_text_samples
from tests.decoding.decoder_models import make_decoder
from tests.support.classifiers import save_classification_case
from tests.support.cli_runner import SAMPLES, make_value_info, run_cli, save_case, save_data_set, save_model
from tests.support.device_simulator import build_small_network, run_device
from tests.support.model_builder import make_model
from tests.support.text_models import VOCABULARY, save_lookup_model, save_tokenizer

SNAPSHOT_PATH = Path(__file__).with_name("json_keys.json")
CNN_MODEL = SAMPLES / "cnn" / "model.onnx"
CNN_INPUT = SAMPLES / "cnn" / "x.npy"
DETECTOR_CASE = Path(__file__).parents[1] / "workflows" / "compare_detector_head"
THRESHOLD_OPTIONS = ("--min-sqnr", 20, "--min-cosine", 0.9, "--top-k", 1)
# The keys of these objects come from the model, such as operator types and tensor names.
DATA_KEYED_PATHS = {
    "inspect": {"opsets", "operators", "weight_bytes_by_type"},
    "profile": {"inputs"},
    "compare": {"matching.pairs"},
    "vectors": {"layers[].tensors"},  # `layers[].files` has the same keys, and records them.
}
_COMPARISON_KEYS = (
    "accuracy_difference",
    "accuracy_difference_interval",
    "lost_count",
    "gained_count",
    "top1_agreement",
    "flipped_samples",
    "kl_divergence",
    "mean_cosine",
    "min_cosine",
    "min_cosine_index",
    "neighbor_agreement",
    "quality_drop",
)
_EXPECT_PATHS = {
    "passed",
    "coverage",
    "tolerance",
    "matching_arithmetics",
    "closest_arithmetic",
    "samples[].checks",
}
ALWAYS_EMPTY_PATHS = {
    "run": _EXPECT_PATHS,
    "eval": {f"reference.{key}" for key in _COMPARISON_KEYS},
}


def save_saturating_case(name="saturating", expected=32767):
    """Return a test directory that fails by default. `--arithmetic ort-avx2` computes 32767."""
    node = helper.make_node("MatMulInteger", ["x", "w"], ["y"])
    weights = {"w": np.int8([[127], [127]])}
    save_model(f"{name}/model.onnx", [node], [make_value_info("x", "uint8", [1, 2])], ["y"], weights)
    return save_data_set(Path(name), [np.uint8([[255, 255]])], [np.int32([[expected]])])


def save_perturbed_case():
    """Return a test directory with a dequantized output, whose expected values match no arithmetic."""
    nodes = [helper.make_node("DequantizeLinear", ["x", "scale"], ["y"])]
    constants = {"scale": np.array(0.5, np.float32)}
    save_model("perturbed/model.onnx", nodes, [make_value_info("x", "uint8", [1, 3])], ["y"], constants)
    return save_data_set(Path("perturbed"), [np.uint8([[2, 4, 6]])], [np.float32([[1, 2, 4]])])


def list_run_commands():
    Path("labels.txt").write_text("\n".join("abcdefghij"))
    save_model(
        "dynamic.onnx",
        [helper.make_node("Neg", ["x"], ["y"])],
        [make_value_info("x", "float32", ["n"])],
        ["y"],
    )
    zip_map = helper.make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[3, 5])
    feeds = {"x": np.float32([0, 1])}
    onnx.save(make_model([zip_map], feeds, {}, ["y"], domains=["ai.onnx.ml"]), "maps.onnx")
    np.savez("scores.npz", **feeds)
    save_model(
        "log.onnx",
        [helper.make_node("Log", ["x"], ["y"], "log")],
        [make_value_info("x", "float32", [2])],
        ["y"],
    )
    return [
        [CNN_MODEL, "--inputs", CNN_INPUT, "--labels", "labels.txt", "--timings"],
        ["dynamic.onnx", "--random"],
        ["maps.onnx", "--inputs", "scores.npz"],
        ["log.onnx", "--inputs", "scores.npz"],
    ]


def list_expect_commands():
    case = save_saturating_case()
    perturbed_case = save_perturbed_case()
    perturbed_command = [
        perturbed_case / "model.onnx",
        "--inputs",
        perturbed_case,
        "--expect",
        perturbed_case,
    ]
    cnn_command, dynamic_command, map_command, non_finite_command = list_run_commands()
    np.savez("cnn.npz", x_quantized=np.zeros((1, 3, 32, 32), np.uint8))
    np.save("wrong_shape.npy", np.zeros((2, 2), np.float32))
    run_cli(*map_command, "--save", "maps.pb")
    return [
        [*map_command, "--expect", "maps.pb"],
        [*cnn_command, "--expect", "cnn.npz"],
        [*dynamic_command, "--expect", "wrong_shape.npy"],
        [*non_finite_command, "--expect", "wrong_shape.npy"],
        [case / "model.onnx", "--inputs", case, "--expect", case],
        [*perturbed_command, "--steps", 1],
        [*perturbed_command, *THRESHOLD_OPTIONS],
    ]


def list_verify_commands():
    mismatched_shape = save_case(Path("shape"), np.float32([1]), np.float32([1, 2]))
    perturbed_case = save_perturbed_case()
    return [
        ["verify", save_saturating_case("closest", expected=32766)],
        ["verify", perturbed_case, "--steps", 1],
        ["verify", perturbed_case, *THRESHOLD_OPTIONS],
        ["verify", save_saturating_case(), mismatched_shape, "absent"],
        ["verify", SAMPLES / "convtranspose", SAMPLES / "cnn", "--arithmetic", "tflite"],
    ]


def save_fallback_model(path, *other_nodes):
    """Save a model with a Binarizer, which runs on onnx.reference and so cannot be compiled."""
    nodes = [helper.make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml"), *other_nodes]
    output_names = [node.output[0] for node in nodes]
    domains = [node.domain for node in nodes]
    onnx.save(make_model(nodes, {"x": np.zeros(2, np.float32)}, {}, output_names, domains=domains), path)
    return path


def save_weight_only_model():
    nodes = [
        helper.make_node("DequantizeLinear", ["w", "scale"], ["weights"]),
        helper.make_node("MatMul", ["x", "weights"], ["y"]),
    ]
    constants = {"w": np.ones((2, 2), np.int8), "scale": np.array(0.5, np.float32)}
    save_model("weight_only.onnx", nodes, [make_value_info("x", "float32", [1, 2])], ["y"], constants)
    return "weight_only.onnx"


def list_inspect_commands():
    unsupported_node = helper.make_node("Unknown", ["x"], ["z"], domain="custom")
    paths = [
        CNN_MODEL,
        SAMPLES / "qlinearconv" / "model.onnx",
        save_saturating_case() / "model.onnx",
        save_fallback_model("unsupported.onnx", unsupported_node),
        save_weight_only_model(),
    ]
    return [["inspect", path] for path in paths]


def list_profile_commands():
    np.save("x.npy", np.zeros(2, np.float32))
    options = ["--repeats", 1, "--warmup", 0]
    nodes = [
        helper.make_node("Neg", ["x"], ["h"], "/layers.0/neg"),
        helper.make_node("Neg", ["h"], ["y"], "/layers.1/neg"),
    ]
    save_model("scopes.onnx", nodes, [make_value_info("x", "float32", [2])], ["y"])
    # The duration spans several ticks of the CPU clock, without which `cpu_change_percent` is null.
    scopes_command = ["profile", "scopes.onnx", "--backend", "numpy", "--duration", 0.05]
    Path("baseline.json").write_text(run_cli(*scopes_command, "--arithmetic", "literal", "--json").stdout)
    return [
        [*scopes_command, "--baseline", "baseline.json", "--max-regression", 10_000],
        ["profile", CNN_MODEL, *options],
        ["profile", save_weight_only_model(), *options],
        ["profile", save_fallback_model("fallback.onnx"), "--inputs", "x.npy", *options],
    ]


def list_model_pair_arguments():
    """Cover a language model, which has a KL divergence, and a detector, whose output has parts."""
    model = make_text_model()
    onnx.save(model, "text_float.onnx")
    onnx.save(quantize_model(model, "weight-only", bits=4), "text_int4.onnx")
    np.savez("tokens.npz", **make_text_samples()[1])
    arguments = [
        ["text_float.onnx", "text_int4.onnx", "--inputs", "tokens.npz"],
        [DETECTOR_CASE / "float.onnx", DETECTOR_CASE / "model.onnx", "--inputs", DETECTOR_CASE],
    ]
    return [[*pair, "--backend", "numpy"] for pair in arguments]


def list_compare_commands():
    """Cover a node without a counterpart in each model, and a Relu that a quantizer absorbs."""
    inputs = [make_value_info("x", "float32", [1, 4])]
    outputs = [make_value_info("y", "float32", [1, 4])]
    matmul = helper.make_node("MatMul", ["x", "w"], ["product"], "matmul")
    tanh = helper.make_node("Tanh", ["hidden"], ["bounded"], "tanh")
    weights = {"w": np.arange(16, dtype=np.float32).reshape(4, 4) / 16}
    float_nodes = [
        matmul,
        helper.make_node("Relu", ["product"], ["hidden"], "relu"),
        tanh,
        helper.make_node("Sin", ["bounded"], ["sine"], "sin"),
        helper.make_node("Neg", ["sine"], ["y"], "neg"),
    ]
    quantized_nodes = [
        matmul,
        helper.make_node("QuantizeLinear", ["product", "scale"], ["product_quantized"]),
        helper.make_node("DequantizeLinear", ["product_quantized", "scale"], ["hidden"]),
        tanh,
        helper.make_node("Exp", ["bounded"], ["exponential"], "exp"),
        helper.make_node("QuantizeLinear", ["exponential", "scale"], ["quantized"]),
        helper.make_node("DequantizeLinear", ["quantized", "scale"], ["dequantized"]),
        helper.make_node("Abs", ["dequantized"], ["y"], "abs"),
    ]
    save_model("float.onnx", float_nodes, inputs, outputs, weights)
    save_model(
        "quantized.onnx", quantized_nodes, inputs, outputs, {**weights, "scale": np.array(0.1, np.float32)}
    )
    mixed_precision_options = ["--keep-float", 2, "--write", "repaired.onnx", "--min-sqnr", 20]
    return [
        ["compare", SAMPLES / "cnn_float.onnx", CNN_MODEL, "--inputs", CNN_INPUT, *mixed_precision_options],
        ["compare", "float.onnx", "quantized.onnx", "--random"],
        *(["compare", *pair, "--keep-float", 1] for pair in list_model_pair_arguments()),
    ]


def list_repair_commands():
    cnn_pair = [SAMPLES / "cnn_float.onnx", CNN_MODEL, "--inputs", CNN_INPUT, "--backend", "numpy"]
    pairs = [[*cnn_pair, "--target-sqnr", 38, "--max-size", 1], *list_model_pair_arguments()]
    return [["repair", *pair, "--output", f"repaired_{index}.onnx"] for index, pair in enumerate(pairs)]


def list_locate_commands():
    """Cover the note for a dumped tensor that mismatches although its consumers match.

    Also cover a cause that is 1 LSB from the dump, tolerated errors that grow, and another runtime.
    """
    model, feeds = build_small_network()
    onnx.save(model, "model.onnx")
    np.savez("inputs.npz", **feeds)
    dump = {name: values for name, values in run_device(model, feeds).items() if name.endswith(":q")}
    dump["/net/stem:q"] = run_device(model, feeds, {"/net/stem": "bias"})["/net/stem:q"]
    np.savez("dump.npz", **dump, scratch=np.zeros(1))
    near_values = dump["/net/stem:q"].copy()
    near_values.flat[0] ^= 1
    np.savez("near.npz", **{"/net/stem:q": near_values})
    nodes = [
        helper.make_node("Identity", ["x"], ["h"], "first"),
        helper.make_node("Identity", ["h"], ["y"], "second"),
    ]
    x = np.uint8([1, 2])
    onnx.save(make_model(nodes, {"x": x}, {}, ["y"]), "chain.onnx")
    np.save("x.npy", x)
    np.savez("growing.npz", h=x + 1, y=x + 2)
    return [
        ["locate", "model.onnx", "--inputs", "inputs.npz", "--dump", "dump.npz", "--repro", "reproducer"],
        ["locate", "model.onnx", "--inputs", "inputs.npz", "--dump", "near.npz"],
        ["locate", "chain.onnx", "--inputs", "x.npy", "--dump", "growing.npz", "--steps", 1],
        ["locate", "chain.onnx", "--inputs", "x.npy", "--runtime", "onnxruntime", "--threads", 1],
    ]


def list_vectors_commands():
    """Cover each tensor that a layer can export, and the layers that the layout cmsis-nn omits."""
    parameters = {"scale": np.float32(0.5), "zero_point": np.uint8(9), "w": np.ones((2, 2), np.int8)}
    constants = {**parameters, "b": np.float32([1, 2]), "low": np.float32(-1), "high": np.float32(6)}
    quantization = ["scale", "zero_point"]
    microsoft = {"domain": "com.microsoft"}
    nodes = [
        helper.make_node(
            "DynamicQuantizeMatMul", ["x", "w", "scale", "", "b"], ["h"], "dynamic", **microsoft
        ),
        helper.make_node("QuantizeLinear", ["h", *quantization], ["h_q"]),
        helper.make_node("DequantizeLinear", ["h_q", *quantization], ["h_dq"]),
        helper.make_node("DequantizeLinear", ["w", "scale"], ["w_dq"]),
        helper.make_node("MatMul", ["h_dq", "w_dq"], ["product"], "clipped"),
        helper.make_node("Clip", ["product", "low", "high"], ["c"]),
        helper.make_node("QuantizeLinear", ["c", *quantization], ["c_q"]),
        helper.make_node(
            "QLinearAdd", ["h_q", *quantization, "c_q", *quantization * 2], ["sum"], "add", **microsoft
        ),
        helper.make_node(
            "QLinearWhere",
            ["mask", "sum", *quantization, "c_q", *quantization * 2],
            ["y"],
            "where",
            **microsoft,
        ),
    ]
    feeds = {"x": np.float32([[1, -2]]), "mask": np.bool_([[True, False]])}
    onnx.save(make_model(nodes, feeds, constants, ["y"]), "model.onnx")
    np.savez("inputs.npz", **feeds)
    options = ["--format", "c", "--layout", "nhwc"]
    return [
        ["vectors", CNN_MODEL, "--inputs", CNN_INPUT, "--out", "cnn", *options],
        ["vectors", "model.onnx", "-i", "inputs.npz", "--out", "other", *options, "--nodes", "*"],
        ["vectors", CNN_MODEL, "--inputs", CNN_INPUT, "--out", "cmsis", "--layout", "cmsis-nn"],
        ["vectors", "model.onnx", "-i", "inputs.npz", "--out", "omitting", "--layout", "cmsis-nn"],
    ]


def list_eval_commands():
    """Cover each task, and a flipped sample of text."""
    save_classification_case(Path())
    save_tokenizer(Path(), adds_special_tokens=False)
    for name, width in (("logits", len(VOCABULARY)), ("last_hidden_state", 8)):
        table = np.eye(len(VOCABULARY), width)
        save_lookup_model(f"{name}.onnx", table, name)
        save_lookup_model(f"other_{name}.onnx", np.roll(table, 1, axis=0), name)
    Path("lines.txt").write_text("w1\nw2\nw3\n")
    arguments = [
        ["coarse.onnx", "--reference", "float.onnx", "-i", "x.npy", "--targets", "y.npy", "--max-drop", 0.9],
        ["other_logits.onnx", "--reference", "logits.onnx", "--text-file", "lines.txt"],
        ["other_logits.onnx", "--reference", "logits.onnx", "--text", "w1", "--task", "classification"],
        ["other_last_hidden_state.onnx", "--reference", "last_hidden_state.onnx", "--text-file", "lines.txt"],
    ]
    return [["eval", *command, "--backend", "numpy"] for command in arguments]


def list_generate_commands():
    save_tokenizer(Path())
    onnx.save(make_decoder("optimum"), "model.onnx")
    return [["generate", "model.onnx", "--prompt", "w1", "--max-tokens", 3, "--backend", "numpy"]]


def list_cache_commands():
    return [["cache"]]


def list_error_commands():
    return [["absent.onnx", "--random"]]


COMMAND_BUILDERS = {
    "run": list_run_commands,
    "run --expect": list_expect_commands,
    "verify": list_verify_commands,
    "inspect": list_inspect_commands,
    "profile": list_profile_commands,
    "compare": list_compare_commands,
    "repair": list_repair_commands,
    "locate": list_locate_commands,
    "vectors": list_vectors_commands,
    "eval": list_eval_commands,
    "generate": list_generate_commands,
    "cache": list_cache_commands,
    "error": list_error_commands,
}


def walk_values(value, data_keyed_paths, path=""):
    """Yield (path, value) for each object member in `value`. `[]` in a path stands for any list index."""
    if isinstance(value, list):
        for item in value:
            yield from walk_values(item, data_keyed_paths, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            item_path = f"{path}.{'*' if path in data_keyed_paths else key}".removeprefix(".")
            yield item_path, item
            yield from walk_values(item, data_keyed_paths, item_path)


def collect_key_paths(name):
    """Run the commands for `name`. Return all key paths, and those that are always null or empty."""
    paths = set()
    populated_paths = set()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for command in COMMAND_BUILDERS[name]():
            document = run_cli(*command, "--json").json
            assert ("error" in document) == (name == "error"), document
            for path, value in walk_values(document, DATA_KEYED_PATHS.get(name, ())):
                paths.add(path)
                if value not in (None, [], {}):
                    populated_paths.add(path)
    return paths, paths - populated_paths


def update_snapshot():
    snapshot = json.loads(SNAPSHOT_PATH.read_text()) if SNAPSHOT_PATH.exists() else {}
    for name in COMMAND_BUILDERS:
        paths, _ = collect_key_paths(name)
        snapshot[name] = sorted(paths.union(snapshot.get(name, ())))
    SNAPSHOT_PATH.write_text(json.dumps(snapshot, indent=1) + "\n")


@pytest.mark.parametrize("name", COMMAND_BUILDERS)
def test_json_keys_match_the_snapshot(name):
    expected = set(json.loads(SNAPSHOT_PATH.read_text())[name])
    actual, empty_paths = collect_key_paths(name)
    assert not expected - actual, "keys were removed or renamed"
    assert not actual - expected, "record the new keys: python -m tests.cli.test_json_keys"
    assert empty_paths == ALWAYS_EMPTY_PATHS.get(name, set()), "empty values can hide nested keys"


if __name__ == "__main__":
    update_snapshot()
