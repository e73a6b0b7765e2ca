"""Scan a serialized model and remove its large weights before protobuf parses it.

Parsing the entire file would hold every weight three times: as file content, in the message, and as an
array. The scanner replaces each large tensor's data with an external-data reference into one aligned block
of weights, which is read once. It does not need the onnx package, which is slow to import.
"""

from collections.abc import Iterator
from typing import NamedTuple

from qrun import limits
from qrun.errors import ModelError
from qrun.onnx_io.snapshot import FileBytes, FileRange, align_offset

MODEL_FILE_LOCATION = "\0"
"""The external-data location of the weights from the model file itself. No valid path contains NUL."""

_WEIGHT_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
"""For each message type, the fields that can contain weights: number in onnx.proto -> message type."""
_DATA_TYPE, _FLOAT_DATA, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 2, 4, 9, 13, 14  # Fields of TensorProto.
_ENTRY_KEY, _ENTRY_VALUE = 1, 2  # Fields of StringStringEntryProto.
_FLOAT = 1  # In TensorProto.DataType.
_EXTERNAL = 1  # In TensorProto.DataLocation.
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5  # Wire types.
_MAX_VARINT_BITS = 70  # A varint has at most 10 bytes of 7 bits each.
_MAX_HEADER_BYTES = 20  # A tag and a length.
_WINDOW_BYTES = 4096  # The scanner reads this much of the file at a time.
_MIN_FIELD_BYTES = 4096  # Smaller fields save too little memory to justify a scan in Python.
_MAX_GRAPH_DEPTH = 31  # protobuf parses messages 100 deep, and each subgraph takes three.


class WireError(Exception):
    """The bytes are not valid protobuf wire format."""


class TruncatedError(WireError):
    """A field extends past the end of the file. `args[0]` is a lower bound on the complete file's size."""


class StrippedModel(NamedTuple):
    """The serialized model without its large weights, and the ranges of the file that hold those."""

    structure: bytes
    weight_ranges: list[FileRange]


class _Field(NamedTuple):
    """A field, which extends from the file offset `tag_offset` to `payload_end`."""

    number: int
    wire_type: int
    tag_offset: int
    payload_start: int
    payload_end: int


def strip_weights(data: FileBytes, min_field_bytes: int = _MIN_FIELD_BYTES) -> StrippedModel:
    """Return the serialized model in `data`, with large tensors as references to `MODEL_FILE_LOCATION`.

    Fields of fewer than `min_field_bytes` bytes are copied without being scanned.
    """
    stripper = _WeightStripper(data, min_field_bytes)
    return StrippedModel(stripper.strip_message(0, len(data), "model", depth=-1), stripper.weight_ranges)


class _WeightStripper:
    def __init__(self, data: FileBytes, min_field_bytes: int) -> None:
        self.weight_ranges: list[FileRange] = []
        self._data = data
        self._min_field_bytes = min_field_bytes
        self._block_bytes = 0

    def strip_message(self, start: int, end: int, message_type: str, depth: int) -> bytes:
        """Return the message at the file offsets [start, end) without its large weights.

        `depth` is the nesting depth of the enclosing graph: 0 for the main graph, and -1 outside it.
        """
        if message_type == "tensor":
            return self._strip_tensor(start, end)
        depth += message_type == "graph"
        limits.check_nesting(depth)
        if depth > _MAX_GRAPH_DEPTH:
            raise ModelError(
                f"subgraphs are nested more than {_MAX_GRAPH_DEPTH} deep, which protobuf cannot read.",
                "Flatten the model's control flow.",
            )
        pieces = []
        copied_end = start
        for field in _scan_fields(self._data, start, end, self._min_field_bytes):
            child_type = _WEIGHT_FIELDS[message_type].get(field.number)
            if child_type is not None and field.wire_type == _LENGTH_DELIMITED:
                child = self.strip_message(field.payload_start, field.payload_end, child_type, depth)
                pieces += [self._data[copied_end : field.tag_offset], _encode_field(field.number, child)]
                copied_end = field.payload_end
        return b"".join((*pieces, self._data[copied_end:end]))

    def _strip_tensor(self, start: int, end: int) -> bytes:
        """Return the TensorProto at [start, end), with its data replaced by a reference if it is large."""
        data = self._data
        data_type = None
        data_fields = []
        for field in _scan_fields(data, start, end, 0):
            if field.number in (_RAW_DATA, _FLOAT_DATA, _EXTERNAL_DATA):
                data_fields.append(field)
                if len(data_fields) > 1:
                    break
            elif field.number == _DATA_TYPE and field.wire_type == _VARINT:
                data_type = _decode_varint(data[field.payload_start : field.payload_end], 0)[0]
        if len(data_fields) != 1:
            return data[start:end]
        number, wire_type, tag_offset, payload_start, payload_end = data_fields[0]
        length = payload_end - payload_start
        # Packed float_data has the same little-endian bytes as raw_data.
        is_raw = number == _RAW_DATA or (number == _FLOAT_DATA and data_type == _FLOAT and length % 4 == 0)
        if not is_raw or wire_type != _LENGTH_DELIMITED or length < max(self._min_field_bytes, 1):
            return data[start:end]
        offset = align_offset(self._block_bytes)
        self._block_bytes = offset + length
        self.weight_ranges.append(FileRange(payload_start, length, offset))
        pieces = [data[start:tag_offset], data[payload_end:end], bytes((_DATA_LOCATION << 3, _EXTERNAL))]
        for key, value in (("location", MODEL_FILE_LOCATION), ("offset", offset), ("length", length)):
            entry = _encode_field(_ENTRY_KEY, key.encode()) + _encode_field(_ENTRY_VALUE, str(value).encode())
            pieces.append(_encode_field(_EXTERNAL_DATA, entry))
        return b"".join(pieces)


def _scan_fields(data: FileBytes, offset: int, end: int, min_payload_bytes: int) -> Iterator[_Field]:
    """Yield the fields in `data[offset:end]` whose payload has at least `min_payload_bytes` bytes."""
    window = b""
    window_start = offset
    while offset < end:
        if offset + _MAX_HEADER_BYTES > window_start + len(window):
            window_start = offset
            window = data[offset : offset + _WINDOW_BYTES]
        try:
            tag, payload_index = _decode_varint(window, offset - window_start)
            wire_type = tag & 7
            if wire_type == _LENGTH_DELIMITED:
                length, payload_index = _decode_varint(window, payload_index)
            elif wire_type == _VARINT:
                length = _decode_varint(window, payload_index)[1] - payload_index
            elif wire_type in (_FIXED32, _FIXED64):
                length = 4 if wire_type == _FIXED32 else 8
            else:
                raise WireError
        except IndexError:
            raise TruncatedError(window_start + len(window) + 1) from None
        payload_end = window_start + payload_index + length
        if length >= min_payload_bytes and payload_end <= end:
            yield _Field(tag >> 3, wire_type, offset, payload_end - length, payload_end)
        offset = payload_end
    if offset > end:
        raise TruncatedError(offset) if end == len(data) else WireError


def _decode_varint(window: bytes, index: int) -> tuple[int, int]:
    """Return the varint at `index`, and the index of the next byte. Raises IndexError if it is incomplete."""
    value = shift = 0
    while shift < _MAX_VARINT_BITS:
        byte = window[index]
        index += 1
        if byte < 0x80:
            return value | byte << shift, index
        value |= (byte & 0x7F) << shift
        shift += 7
    raise WireError


def _encode_field(number: int, payload: bytes) -> bytes:
    return _encode_varint(number << 3 | _LENGTH_DELIMITED) + _encode_varint(len(payload)) + payload


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
