"""Read and write ONNX `.pb` files, which hold a tensor, a sequence, a map or an optional."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from qrun.errors import InputError
from qrun.graph.ir import Value
from qrun.tensor_io.tensor_spec import DecodedValue, TensorFileEntry, TensorSpec

type _ValueProto = onnx.TensorProto | onnx.SequenceProto | onnx.OptionalProto | onnx.MapProto

_MESSAGE_TYPES: dict[str, type[_ValueProto]] = {
    "tensor": onnx.TensorProto,
    "sequence": onnx.SequenceProto,
    "optional": onnx.OptionalProto,
    "map": onnx.MapProto,
}


def read_protobuf(path: Path) -> list[list[TensorFileEntry]]:
    # Serialized protobuf does not identify its message type, so `spec.kind` selects it.
    data = path.read_bytes()
    try:
        name = onnx.TensorProto.FromString(data).name
    except DecodeError:
        name = ""

    def decode_entry(spec: TensorSpec) -> DecodedValue:
        try:
            return _decode_message(_MESSAGE_TYPES[spec.kind].FromString(data))
        except (DecodeError, ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"invalid ONNX {spec.kind}: {error}",
                "Write it again with onnx.save_tensor(onnx.numpy_helper.from_array(x), path).",
            ) from None

    return [[TensorFileEntry(path, decode_entry, name or None, is_name_required=False)]]


def _decode_message(proto: _ValueProto) -> DecodedValue:
    if isinstance(proto, onnx.TensorProto):
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its values are external data, in another file.")
        if min(proto.dims, default=0) < 0:
            raise ValueError("it has a negative dimension.")
        return numpy_helper.to_array(proto)
    if isinstance(proto, onnx.MapProto):
        keys: list[int | str] = [*proto.keys] or [key.decode() for key in proto.string_keys]
        return dict(zip(keys, _decode_sequence(proto.values), strict=False))
    if isinstance(proto, onnx.SequenceProto):
        return _decode_sequence(proto)
    present_fields = (
        field for field in ("tensor_value", "sequence_value", "map_value") if proto.HasField(field)
    )
    return next((_decode_message(getattr(proto, field)) for field in present_fields), None)


def _decode_sequence(proto: onnx.SequenceProto) -> list[DecodedValue]:
    items: list[_ValueProto] = [*proto.tensor_values, *proto.sequence_values, *proto.map_values]
    return [_decode_message(item) for item in items]


def serialize_value(value: Value, name: str, kind: str = "tensor") -> bytes:
    """Serialize `value` as a TensorProto, SequenceProto, MapProto or OptionalProto called `name`."""
    if kind == "optional" or value is None:
        return numpy_helper.from_optional(value, name).SerializeToString()
    if isinstance(value, list):
        return numpy_helper.from_list(value, name).SerializeToString()
    if isinstance(value, dict):
        return numpy_helper.from_dict(value, name).SerializeToString()
    return numpy_helper.from_array(value, name).SerializeToString()
