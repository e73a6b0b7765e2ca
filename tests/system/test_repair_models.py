"""`qrun repair` restores real models, as ONNX Runtime measures them on other data.

The language model is read from `QRUN_MODELS`: `smollm2` is the int4 export and `smollm2_fp32` the float one.
"""

import os
import pydoc_data.topics
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support.cli_runner import run_cli
from tests.support.ort_oracle import run_ort
from tests.system.browser import read_title_in_browser

SHARED = Path(os.environ.get("QRUN_SHARED", Path(__file__).parents[3] / "shared"))
LANGUAGE_MODELS = Path(os.environ.get("QRUN_MODELS", "build/models"))


def create_ort_session(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options)


def make_crops(count, seed):
    """Return random crops of the six shared photos, scaled back to their size."""
    photos = np.load(SHARED / "models" / "photos.npy")
    rng = np.random.default_rng(seed)
    crops = []
    for index in range(count):
        side = int(rng.integers(180, 225))
        left, top = rng.integers(0, 225 - side, 2)
        channels = photos[index % len(photos), :, top : top + side, left : left + side]
        crops.append([np.asarray(Image.fromarray(channel).resize((224, 224))) for channel in channels])
    return np.float32(crops)


def compute_sqnr(actual, expected):
    return 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(actual - expected))


def count_8_bit_convolutions(model):
    dtypes = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    byte_tensors = {
        node.output[0]
        for node in model.graph.node
        if node.op_type == "DequantizeLinear"
        and dtypes[node.input[2]] in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    }
    return sum(node.op_type == "Conv" and byte_tensors >= set(node.input[:2]) for node in model.graph.node)


def test_mobilenet_v3_reaches_15_db_with_8_bit_convolutions(tmp_path):
    paths = [SHARED / "models" / f"mobilenetv3_{name}.onnx" for name in ("float", "qdq")]
    output = tmp_path / "fixed.onnx"
    np.save(tmp_path / "crops.npy", make_crops(36, seed=0))
    result = run_cli(
        "repair", *paths, "-i", tmp_path / "crops.npy", "-o", output, "--html", tmp_path / "a.html"
    )
    assert result.status == 0
    assert read_title_in_browser(tmp_path / "a.html") == "Repair of mobilenetv3_qdq.onnx"
    onnx.checker.check_model(output, full_check=True)
    assert count_8_bit_convolutions(onnx.load(output)) >= 0.9 * count_8_bit_convolutions(onnx.load(paths[1]))
    feeds = {"image": make_crops(48, seed=1)}
    expected, before, after = (create_ort_session(path).run(None, feeds)[0] for path in (*paths, output))
    assert compute_sqnr(before, expected) < 3
    assert compute_sqnr(after, expected) >= 15
    assert np.mean(after.argmax(1) == expected.argmax(1)) >= 0.8


def test_detector_gets_its_class_scores_back(tmp_path):
    case = SHARED / "workflows" / "compare_detector_head"
    paths = case / "float.onnx", case / "model.onnx", tmp_path / "fixed.onnx"
    assert run_cli("repair", *paths[:2], "-i", case / "test_data_set_0", "-o", paths[2]).status == 0
    onnx.checker.check_model(paths[2], full_check=True)
    x = onnx.numpy_helper.to_array(onnx.load_tensor(case / "test_data_set_0" / "input_0.pb"))
    feeds = {"x": x[..., ::-1].copy()}
    expected, after = (create_ort_session(path).run(None, feeds)[0][:, 4:] for path in paths[::2])
    assert not run_ort(onnx.load(paths[1]), feeds)[0][:, 4:].any()
    assert compute_sqnr(after, expected) > 25


def compute_perplexity(path, token_ids):
    session = create_ort_session(path)
    feeds = {"input_ids": token_ids[None], "attention_mask": np.ones_like(token_ids)[None]}
    caches = (info.name for info in session.get_inputs() if info.name.startswith("past"))
    (logits,) = session.run(["logits"], feeds | dict.fromkeys(caches, np.zeros((1, 3, 0, 64), np.float32)))
    logits = logits[0, :-1].astype(np.float64)
    log_totals = np.log(np.exp(logits).sum(1))
    return np.exp(np.mean(log_totals - logits[np.arange(len(logits)), token_ids[1:]]))


@pytest.mark.skipif(not (LANGUAGE_MODELS / "smollm2_fp32").exists(), reason="QRUN_MODELS has no SmolLM2")
def test_smollm2_recovers_half_of_its_perplexity_loss_in_125_mb(tmp_path):
    paths = [LANGUAGE_MODELS / name / "model.onnx" for name in ("smollm2_fp32", "smollm2")]
    output = tmp_path / "fixed" / "model.onnx"
    (tmp_path / "text.txt").write_text(pydoc_data.topics.topics["execmodel"], "utf-8")
    result = run_cli("repair", *paths, "--text-file", tmp_path / "text.txt", "--max-size", 125, "-o", output)
    assert result.status == 0
    assert sum(path.stat().st_size for path in output.parent.iterdir()) <= 125e6
    onnx.checker.check_model(output)
    token_ids = encode_text(paths[0].with_name("tokenizer.json"), pydoc_data.topics.topics["customization"])
    expected, before, after = (compute_perplexity(path, token_ids[:768]) for path in (*paths, output))
    assert after - expected <= (before - expected) / 2


def encode_text(tokenizer_path, text):
    from tokenizers import Tokenizer

    return np.int64(Tokenizer.from_file(str(tokenizer_path)).compile().encode(text).ids)
