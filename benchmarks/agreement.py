"""Measure the distance between qrun and ONNX Runtime on complete models, and between ONNX Runtime's modes.

    python benchmarks/agreement.py --kokoro FILE --piper FILE --smollm2 FILE MODEL.onnx ...

Each MODEL.onnx has its feeds in MODEL.npz, as export_extra.py writes them. A distance is the L2 norm of the
difference divided by that of the second result. "optimized" is ONNX Runtime's default, and "unoptimized" is
ORT_DISABLE_ALL. Those two often run the same kernels, so "perturbed" shows the effect of rounding alone: it
is "unoptimized" with each float32 weight changed by at most 1 ULP.

The last column runs each node alone in qrun, on the inputs that it had in "unoptimized".
"""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import qrun
from qrun.runtime.plan import Plan

Feeds = dict[str, np.ndarray]
Runner = Callable[[Feeds], Sequence[np.ndarray]]

PAIRS = (
    ("qrun", "optimized"),
    ("qrun", "unoptimized"),
    ("optimized", "unoptimized"),
    ("perturbed", "unoptimized"),
)
SAMPLE_COUNT = 12
# "Why is the sky blue?" in SmolLM2's chat format.
PROMPT = [1, 4093, 198, 4898, 314, 260, 6376, 4461, 47, 2, 198, 1, 520, 9531, 198]
NEW_TOKEN_COUNT = 20
# "Hello world, this is a test." in Kokoro's phonemes.
PHONEMES = [0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 3, 16]
PHONEMES += [81, 102, 61, 16, 102, 68, 16, 70, 16, 62, 156, 86, 61, 62, 4, 0]


def create_ort_runner(model: onnx.ModelProto, optimize: bool = False) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feeds: session.run(None, feeds)


def perturb_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Change the float32 weights of `model` by at most 1 ULP, in place, and return `model`.

    Zeros and tensors of up to 8 elements are unchanged, since they may be exponents, sizes or limits.
    """
    rng = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > 8:
            values = numpy_helper.to_array(tensor)
            perturbed = np.nextafter(values, values * rng.integers(0, 3, values.shape).astype(np.float32))
            tensor.CopyFrom(numpy_helper.from_array(perturbed, tensor.name))
    return model


def create_runners(path: Path) -> dict[str, Runner]:
    session = qrun.Session(path, threads=1)
    model = onnx.load(path)
    return {
        "qrun": lambda feeds: list(session.run(feeds).values()),
        "optimized": create_ort_runner(model, optimize=True),
        "unoptimized": create_ort_runner(model),
        "perturbed": create_ort_runner(perturb_weights(model)),
    }


def describe_worst_node(path: Path, feeds: Feeds) -> str:
    """Return the largest distance that a single node causes, and the operator of that node."""
    session = qrun.Session(path, arithmetic="literal")
    model = onnx.load(path)
    graph = session.graph
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, graph.producers))
    values = {
        **graph.constants,
        **feeds,
        **dict(zip(graph.producers, create_ort_runner(model)(feeds), strict=True)),
    }
    node_distances = [(0.0, "")]
    for node in graph.nodes:
        if not node.op_type.startswith("Random"):
            output_names = list(filter(None, node.outputs))
            node_feeds = {name: values[name] for name in node.reads if name not in graph.constants}
            results = Plan(graph, node_feeds, output_names, session.options).run(node_feeds)
            node_distances += [
                (compute_distance(results[name], values[name]), node.op_type) for name in output_names
            ]
    return "{:.2g} {}".format(*max(node_distances, key=lambda entry: entry[0]))


def compute_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Return `norm(a - b) / norm(b)`, or infinity if the shapes differ."""
    if a.shape != b.shape or np.array_equal(a, b, equal_nan=True):
        return 0.0 if a.shape == b.shape else np.inf
    a, b = (np.where(np.isinf(b) & (a == b), 0, x).astype(np.float64) for x in (a, b))
    return float(np.nan_to_num(np.linalg.norm(a - b) / np.linalg.norm(b), nan=np.inf))


def print_distances(label: str, results: Sequence[dict[str, np.ndarray]], node: str = "") -> None:
    """Print a row with the median distance of each pair, over the `results` in which the shapes are equal."""
    columns = []
    for a, b in PAIRS:
        distances = [
            compute_distance(result[a], result[b]) for result in results if result[a].shape == result[b].shape
        ]
        count = f" ({len(distances)} of {len(results)})" if len(distances) < len(results) else ""
        columns.append(f"{np.median(distances or np.nan):.2g}{count}")
    print(f"| {label} | {' | '.join(columns)} | {node} |", flush=True)


def collect_first_outputs(path: Path, inputs: Sequence[Feeds]) -> list[dict[str, np.ndarray]]:
    runners = create_runners(path)
    return [{name: run(feeds)[0] for name, run in runners.items()} for feeds in inputs]


def compute_mean_spectrum(waveform: np.ndarray) -> np.ndarray:
    """Return the magnitude spectrum of `waveform`, averaged over time.

    It needs no alignment, whereas one phoneme duration that rounds differently shifts all later samples.
    """
    frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), 1024)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(1024))).mean(0)


def compare_speech_model(label: str, path: Path, make_input: Callable[[np.random.Generator], Feeds]) -> None:
    inputs = [make_input(np.random.default_rng(seed)) for seed in range(SAMPLE_COUNT)]
    results = collect_first_outputs(path, inputs)
    print_distances(f"{label}, waveform", results, describe_worst_node(path, inputs[0]))
    for title, measure in (
        ("length", lambda y: np.array([y.size])),
        ("mean spectrum", compute_mean_spectrum),
    ):
        print_distances(
            f"{label}, {title}", [{name: measure(y) for name, y in result.items()} for result in results]
        )


def make_kokoro_feeds(rng: np.random.Generator) -> Feeds:
    """Return feeds with a random voice."""
    style = rng.standard_normal((1, 256), np.float32) / 10
    return {"input_ids": np.array([PHONEMES]), "style": style, "speed": np.float32([1])}


def make_piper_feeds(rng: np.random.Generator) -> Feeds:
    """Return feeds with random phonemes, and both noise scales set to 0."""
    ids = rng.integers(3, 100, (1, 30))
    return {"input": ids, "input_lengths": np.array([30]), "scales": np.float32([0, 1, 0])}


def make_decoder_feeds(tokens: list[int], past: Feeds) -> Feeds:
    cached = next(iter(past.values())).shape[2]
    mask = np.ones((1, len(tokens)), np.int64)
    return {"input_ids": np.array([tokens[cached:]]), "attention_mask": mask, **past}


def generate_tokens(run: Runner, past: Feeds) -> tuple[list[int], np.ndarray]:
    """Return the greedily decoded tokens, and the logits of each decoding step."""
    tokens = []
    scores = []
    for _ in range(NEW_TOKEN_COUNT):
        logits, *present = run(make_decoder_feeds(PROMPT + tokens, past))
        past = dict(zip(past, present, strict=True))
        tokens.append(int(logits[0, -1].argmax()))
        scores.append(logits[0, -1])
    return tokens, np.array(scores)


def compare_language_model(path: Path) -> list[str]:
    """Print the row for the logits up to the first differing token, and return lines that list the tokens."""
    caches = [info.name.replace("present", "past_key_values") for info in qrun.Session(path).outputs[1:]]
    empty_caches = dict.fromkeys(caches, np.zeros((1, 3, 0, 64), np.float32))
    runs = {name: generate_tokens(run, empty_caches) for name, run in create_runners(path).items()}
    tokens_by_position = zip(*(tokens for tokens, _ in runs.values()), strict=True)
    common_length = next(
        (index for index, choices in enumerate(tokens_by_position) if len(set(choices)) > 1), NEW_TOKEN_COUNT
    )
    scores = {name: logits[: common_length + 1] for name, (_, logits) in runs.items()}
    print_distances(
        "SmolLM2, logits", [scores], describe_worst_node(path, make_decoder_feeds(PROMPT, empty_caches))
    )
    lines = [f"SmolLM2: all share the first {common_length} of {NEW_TOKEN_COUNT} greedy tokens."]
    for name, (tokens, logits) in runs.items():
        margin = (
            ""
            if common_length == NEW_TOKEN_COUNT
            else f", then a top-2 logit margin of {np.ptp(np.sort(logits[common_length])[-2:]):.3f}"
        )
        lines.append(f"{name}: {tokens}{margin}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    for name in ("kokoro", "piper", "smollm2"):
        parser.add_argument(f"--{name}", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    print(f"| Model | {' | '.join(f'{a} to {b}' for a, b in PAIRS)} | Worst node |\n{'|---' * 6}|")
    for path in arguments.models:
        feeds = dict(np.load(path.with_suffix(".npz")))
        print_distances(path.stem, collect_first_outputs(path, [feeds]), describe_worst_node(path, feeds))
    if arguments.kokoro:
        compare_speech_model("Kokoro", arguments.kokoro, make_kokoro_feeds)
    if arguments.piper:
        compare_speech_model("Piper", arguments.piper, make_piper_feeds)
    if arguments.smollm2:
        print("", *compare_language_model(arguments.smollm2), sep="\n")


if __name__ == "__main__":
    main()
