"""The wire scanner agrees with protobuf's parser on valid, truncated and corrupt models."""

import tempfile

import numpy as np
import pytest
from google.protobuf.message import DecodeError, Message
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from qrun.onnx_io.snapshot import FileBytes, read_snapshot
from qrun.onnx_io.wire_format import MODEL_FILE_LOCATION, TruncatedError, WireError, strip_weights

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)

# Field 100, which ONNX does not define, as a varint, a fixed64, a length-delimited value and a fixed32.
UNKNOWN_FIELDS = b"\xa0\x06\xff\x01" + b"\xa1\x06" + bytes(8) + b"\xa2\x06\x03abc" + b"\xa5\x06" + bytes(4)
THRESHOLDS = st.sampled_from([1, 16, 128])


def generate_model(rng):
    """Return a model with tensors in initializers, attributes, subgraphs and functions."""

    def add_unknown_fields(message):
        if rng.random() < 0.3:
            message.MergeFromString(UNKNOWN_FIELDS)
        return message

    def generate_tensor():
        size = rng.choice([0, 1, 4, 31, 32, 40])  # 31 and 32 floats straddle the 1-byte varint limit.
        values = np.arange(size, dtype="<f4") + rng.randrange(1000)
        data = rng.choice(
            [
                {"data_type": TensorProto.FLOAT, "raw_data": values.tobytes()},
                {"data_type": TensorProto.FLOAT, "float_data": values},
                {"data_type": TensorProto.COMPLEX64, "float_data": values},
                {"data_type": TensorProto.INT64, "int64_data": range(-size, 0)},
            ]
        )
        return add_unknown_fields(TensorProto(name="w", dims=[size], doc_string="after the data", **data))

    def generate_node(depth):
        attributes = [AttributeProto(name="value", f=0.5, i=-1, t=generate_tensor())]
        if depth and rng.random() < 0.5:
            attributes.append(AttributeProto(name="body", g=generate_graph(depth - 1)))
        return add_unknown_fields(NodeProto(op_type="Op", attribute=attributes))

    def generate_graph(depth):
        nodes = [generate_node(depth) for _ in range(rng.randrange(3))]
        initializers = [generate_tensor() for _ in range(rng.randrange(3))]
        return add_unknown_fields(GraphProto(name="graph", node=nodes, initializer=initializers))

    function = FunctionProto(name="F", node=[generate_node(1)])
    return add_unknown_fields(ModelProto(ir_version=10, graph=generate_graph(2), functions=[function]))


MODELS = st.randoms(use_true_random=True).map(generate_model)


def walk_tensors(message):
    if isinstance(message, TensorProto):
        yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from walk_tensors(child)


def scan_model(data, min_field_bytes):
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        structure, weight_ranges = strip_weights(FileBytes(file), min_field_bytes)
        return ModelProto.FromString(structure), bytes(read_snapshot(file, weight_ranges))


def normalize_model(model, data):
    """Resolve the references of `model` into `data`, and store all float32 values as raw_data."""
    for tensor in list(walk_tensors(model)):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if entries.get("location") == MODEL_FILE_LOCATION:
            assert tensor.data_location == TensorProto.EXTERNAL
            tensor.raw_data = data[int(entries["offset"]) :][: int(entries["length"])]
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        elif tensor.data_type == TensorProto.FLOAT and tensor.float_data and not tensor.HasField("raw_data"):
            tensor.raw_data = np.array(tensor.float_data, "<f4").tobytes()
            tensor.ClearField("float_data")
    return model


def assert_matches_protobuf(data, min_field_bytes):
    try:
        expected = ModelProto.FromString(data)
    except DecodeError:
        with pytest.raises((WireError, DecodeError)):
            scan_model(data, min_field_bytes)
    else:
        assert normalize_model(*scan_model(data, min_field_bytes)) == normalize_model(expected, data)


@seeded
@given(model=MODELS, min_field_bytes=THRESHOLDS)
def test_exactly_the_large_tensors_become_references_to_their_bytes(model, min_field_bytes):
    data = model.SerializeToString()
    actual, weights = scan_model(data, min_field_bytes)
    expected = normalize_model(ModelProto.FromString(data), data)
    is_reference = [bool(tensor.external_data) for tensor in walk_tensors(actual)]
    assert is_reference == [len(tensor.raw_data) >= min_field_bytes for tensor in walk_tensors(expected)]
    assert normalize_model(actual, weights) == expected


@seeded
@given(model=MODELS, min_field_bytes=THRESHOLDS, rng=st.randoms(use_true_random=True))
def test_truncation_is_reported_whenever_protobuf_rejects_the_prefix(model, min_field_bytes, rng):
    data = model.SerializeToString()
    for size in [*range(6), *rng.sample(range(len(data)), 10), len(data) - 1]:
        try:
            ModelProto.FromString(data[:size])
        except DecodeError:
            with pytest.raises(TruncatedError) as caught:
                scan_model(data[:size], min_field_bytes)
            assert size < caught.value.args[0] <= len(data)
        else:
            assert_matches_protobuf(data[:size], min_field_bytes)


@seeded
@given(model=MODELS, min_field_bytes=THRESHOLDS, rng=st.randoms(use_true_random=True))
def test_corrupt_models_are_parsed_or_rejected_as_by_protobuf(model, min_field_bytes, rng):
    for _ in range(10):
        data = bytearray(model.SerializeToString())
        offset = rng.randrange(len(data))
        removed_count, inserted_count = rng.choice([(1, 1), (1, 1), (2, 2), (1, 0), (0, 1)])
        data[offset : offset + removed_count] = rng.randbytes(inserted_count)
        assert_matches_protobuf(bytes(data), min_field_bytes)
