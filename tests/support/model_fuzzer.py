"""Seeded mutations of valid models. To check more seeds than the tests do:

python -m tests.support.model_fuzzer FIRST_SEED COUNT [BACKEND]
"""

import contextlib
import functools
import os
import random
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

import qrun
from qrun.analysis.inspection.inspect import inspect_graph
from qrun.onnx_io.load import load_graph

ROOT = Path(__file__).parents[2]
EDGE_INTEGERS = (-(2**63), -(2**31), -5, -2, -1, 0, 0, 1, 1, 2, 3, 4, 7, 64, 2**31, 2**40, 2**63 - 1)
DTYPES = (np.float32, np.float16, np.float64, np.uint8, np.int8, np.int16, np.int32, np.int64, bool)


@functools.cache
def load_seed_models():
    """Return the valid models to mutate, as pairs of serialized model and feeds."""
    models = []
    for path in sorted([*ROOT.glob("tests/cases/*/model.onnx"), *ROOT.glob("samples/*/model.onnx")]):
        model = onnx.load(path)
        tensors = [onnx.load_tensor(file) for file in sorted(path.parent.glob("test_data_set_0/input_*.pb"))]
        feeds = {
            info.name: numpy_helper.to_array(tensor)
            for info, tensor in zip(model.graph.input, tensors, strict=False)
        }
        # Large models get more weight, because they have more nodes to mutate.
        models += [(path.read_bytes(), feeds)] * (8 if len(model.graph.node) > 20 else 1)
    return models


def mutate_array(rng, array):
    """Return `array` with another dtype, another shape or one changed element."""
    if array.dtype.hasobject:
        return array.reshape(-1)
    with np.errstate(all="ignore"):
        match rng.randrange(4):
            case 0:
                return array.real.astype(np.float64).astype(rng.choice(DTYPES))
            case 1:
                flat = array.flatten()
                value = rng.choice(
                    (*EDGE_INTEGERS, np.nan, np.inf, 1e-45) if array.dtype.kind == "f" else EDGE_INTEGERS
                )
                flat[rng.randrange(flat.size or 1) :][:1] = np.array(value).astype(flat.dtype)
                return flat.reshape(array.shape)
            case 2 if array.ndim:
                shape = list(array.shape)
                axis = rng.randrange(array.ndim)
                shape[axis] = rng.choice((0, 1, shape[axis] + 1, shape[axis] * 2, shape[axis] // 2))
                return np.resize(array, shape)
        return rng.choice((array[None], array[..., None], array.T, array.reshape(-1), np.resize(array, ())))


def mutate_attribute(rng, node):
    with contextlib.suppress(onnx.defs.SchemaError):
        name, entry = rng.choice(
            sorted(onnx.defs.get_schema(node.op_type).attributes.items()) or [("", None)]
        )
        if entry and all(attribute.name != name for attribute in node.attribute):
            node.attribute.add(name=name, type=int(entry.type), ints=[1] * rng.choice((2, 4)))
    if not node.attribute:
        return
    attribute = rng.choice(node.attribute)
    match attribute.type if rng.random() < 0.85 else None:
        case AttributeProto.INT:
            attribute.i = rng.choice(EDGE_INTEGERS)
        case AttributeProto.FLOAT:
            attribute.f = rng.choice((0, -1, 1e38, np.nan, np.inf))
        case AttributeProto.INTS if attribute.ints:
            attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(EDGE_INTEGERS)
        case AttributeProto.STRING:
            attribute.s = rng.choice((b"SAME_UPPER", b"VALID", b"", b"\xff"))
        case _:
            attribute.CopyFrom(
                helper.make_attribute(attribute.name, rng.choice((2, 0.5, "a", [1], [1, 2, 3])))
            )


def mutate_model(rng, model, feeds):
    """Apply one mutation to `model` or `feeds` in place. `model` remains a well-formed protobuf message."""
    graph = model.graph
    node = rng.choice(graph.node)
    match rng.randrange(10):
        case 0 | 1 | 2:
            mutate_attribute(rng, node)
        case 3 | 4 | 5 if graph.initializer:
            tensor = rng.choice(graph.initializer)
            tensor.CopyFrom(
                numpy_helper.from_array(mutate_array(rng, numpy_helper.to_array(tensor)), tensor.name)
            )
        case 6:
            names = [
                "",
                *feeds,
                *(tensor.name for tensor in graph.initializer),
                *rng.choice(graph.node).output,
            ]
            tensor_names = rng.choice((node.input, node.input, node.output))
            index = rng.randrange(len(tensor_names) + 1)
            tensor_names[index : index + 1] = rng.choice(([], [rng.choice(names)]))
        case 7:
            if rng.random() < 0.5:
                node.op_type = rng.choice(
                    onnx.load_from_string(rng.choice(load_seed_models())[0]).graph.node
                ).op_type
            else:
                model.opset_import[0].version = rng.randrange(30)
        case _:
            for info in rng.sample(graph.input[:], len(graph.input))[:1]:
                if isinstance(feeds.get(info.name), np.ndarray):
                    feeds[info.name] = mutate_array(rng, feeds[info.name])
                    element_type = helper.np_dtype_to_tensor_dtype(feeds[info.name].dtype)
                    info.CopyFrom(helper.make_tensor_value_info(info.name, element_type, None))


def corrupt_bytes(rng, data):
    """Return `data` with one byte changed, mostly near the start or the end, which hold no weights."""
    offset = rng.choice(
        (rng.randrange(len(data)), rng.randrange(400) % len(data), -rng.randrange(200) % len(data))
    )
    replacement = rng.choice(
        (rng.randbytes(1), bytes([data[offset] ^ 1 << rng.randrange(8)]), b"\xff", b"\0")
    )
    return (
        data[:offset]
        + rng.choice((replacement, replacement, replacement, replacement, b"", replacement * 2))
        + data[offset + 1 :]
    )


def make_mutant(seed, models):
    """Return a serialized mutation of one of `models`, and its feeds."""
    rng = random.Random(seed)
    data, feeds = rng.choice(models)
    if seed % 3 == 0:
        return corrupt_bytes(rng, data), feeds
    model = onnx.load_from_string(data)
    feeds = dict(feeds)
    for _ in range(rng.choice((1, 1, 2))):
        mutate_model(rng, model, feeds)
    return model.SerializeToString(), feeds


def run_mutant(path, feeds, backend):
    """Return comparison keys of the outputs, or None on a QrunError. Any other exception is a bug."""
    try:
        graph = load_graph(path)
        inspect_graph(graph)
        outputs = qrun.Session(graph, backend=backend, threads=1).run(feeds)
    except qrun.QrunError:
        return None
    return [make_comparison_key(value) for value in outputs.values()]


def make_comparison_key(value):
    """Return a key that is equal for values with equal bits, ignoring NaN payloads."""
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return repr(value)
    return value.dtype, value.shape, np.where(value != value, np.zeros_like(value), value).tobytes()


def check_seeds(seeds, backend, models):
    """Print each seed that raises anything but QrunError, or on which `backend` differs from NumPy."""
    os.environ.setdefault("QRUN_MAX_TENSOR_BYTES", str(1 << 26))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        accepted_count = 0
        for seed in seeds:
            data, feeds = make_mutant(seed, models)
            path.write_bytes(data)
            print(seed, end="\r", file=sys.stderr)  # Identifies the seed of a crash or a hang.
            try:
                expected = run_mutant(path, feeds, "numpy")
                accepted_count += expected is not None
                if backend != "numpy" and run_mutant(path, feeds, backend) != expected:
                    print(seed, "the backends differ")
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                print(seed, f"{frame.filename}:{frame.lineno}", repr(error)[:200])
    print(f"{accepted_count} of {len(seeds)} ran, and the others were rejected")


if __name__ == "__main__":
    first_seed = int(sys.argv[1])
    count = int(sys.argv[2])
    check_seeds(
        range(first_seed, first_seed + count), sys.argv[3] if sys.argv[3:] else "numpy", load_seed_models()
    )
