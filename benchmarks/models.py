"""The benchmark models and their feeds. A model missing from QRUN_MODELS is downloaded or built."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

MODEL_DIRECTORY = Path(os.environ.get("QRUN_MODELS", "build/models"))


def _build_if_missing(name, *command):
    if not (MODEL_DIRECTORY / name).exists():
        MODEL_DIRECTORY.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, *map(str, command)], check=True, stdout=sys.stderr)
    return MODEL_DIRECTORY / name


def _download_model(repository):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, "onnx/model_quantized.onnx"))


def load_vision_workload(file, batch=1):
    path = _build_if_missing(file, "-m", "benchmarks.build_vision", MODEL_DIRECTORY, file.split("_")[0])
    return path, {"image": np.resize(np.load(MODEL_DIRECTORY / "photos.npy"), (batch, 3, 224, 224))}


def make_sentence_feeds(token_count, batch=1):
    ids = np.random.default_rng(token_count).integers(1000, 20000, (batch, token_count))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def load_minilm_workload(token_count, batch=1):
    return _download_model("Xenova/all-MiniLM-L6-v2"), make_sentence_feeds(token_count, batch)


def make_prompt_feeds(token_count, past_length):
    rng = np.random.default_rng(0)
    names = (f"past_key_values.{layer}.{kind}" for layer in range(30) for kind in ("key", "value"))
    caches = {name: rng.standard_normal((1, 3, past_length, 64), np.float32) for name in names}
    mask = np.ones((1, past_length + token_count), np.int64)
    return {"input_ids": rng.integers(100, 40000, (1, token_count)), "attention_mask": mask, **caches}


def load_smollm2_workload(token_count, past_length):
    package = importlib.util.find_spec("onnxruntime_genai")
    builder = (
        Path(package.origin).parent / "models/builder.py" if package else "onnxruntime-genai is not installed"
    )
    options = [
        "-m",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "-p",
        "int4",
        "-e",
        "cpu",
        "-c",
        MODEL_DIRECTORY / "cache",
    ]
    path = _build_if_missing(
        "smollm2/model.onnx",
        builder,
        *options,
        "-o",
        MODEL_DIRECTORY / "smollm2",
        "--extra_options",
        "hf_token=false",
    )
    return path, make_prompt_feeds(token_count, past_length)


def load_kokoro_workload(token_count):
    rng = np.random.default_rng(0)
    feeds = {
        "input_ids": rng.integers(1, 150, (1, token_count)),
        "style": rng.standard_normal((1, 256), np.float32) / 10,
    }
    return _download_model("onnx-community/Kokoro-82M-v1.0-ONNX"), {**feeds, "speed": np.ones(1, np.float32)}


def load_custom_workload(path, batch):
    """Return `path` and the feeds from the .npz file with the same stem, resized to any `batch`."""
    sample = np.load(Path(path).with_suffix(".npz"))
    return Path(path), {
        name: np.resize(x, (batch, *x.shape[1:])) if batch else x for name, x in sample.items()
    }


def load_workload(name, batch=None):
    """Return the model path and the feeds of a named workload, or of an ONNX file."""
    loader = (WORKLOADS | LONG_WORKLOADS).get(name)
    return loader() if loader else load_custom_workload(name, batch)


def list_zoo():
    """Return the paths of the zoo's models."""
    directory = _build_if_missing("zoo", "-m", "benchmarks.build_zoo", MODEL_DIRECTORY / "zoo")
    return sorted(map(str, directory.glob("*.onnx")))


WORKLOADS = {
    "resnet50_qop": lambda: load_vision_workload("resnet50_qop/model.onnx"),
    "resnet18_qdq": lambda: load_vision_workload("resnet18_qdq.onnx"),
    "mobilenetv2_qop": lambda: load_vision_workload("mobilenetv2_qop/model.onnx"),
    "mobilenetv2_qdq": lambda: load_vision_workload("mobilenetv2_qdq.onnx"),
    "mobilenetv3_qdq": lambda: load_vision_workload("mobilenetv3_qdq.onnx"),
    "minilm_16": lambda: load_minilm_workload(16),
    "minilm_128": lambda: load_minilm_workload(128),
    "smollm2_prompt": lambda: load_smollm2_workload(128, 0),
    "smollm2_token": lambda: load_smollm2_workload(1, 128),
    "kokoro": lambda: load_kokoro_workload(30),
}
LONG_WORKLOADS = {
    "smollm2_prompt_1024": lambda: load_smollm2_workload(1024, 0),
    "smollm2_token_2048": lambda: load_smollm2_workload(1, 2048),
}
