"""Serialises a graph. Protobuf would first copy every array three times."""

import copy
from typing import IO

import numpy
import onnx

MOST_BYTES = 2**31 - 1  # of a protobuf message
INT4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(
            f"the file would take {size:,} bytes, and ONNX's protobuf format holds at most 2 GiB; "
            "shrink the model with cluster_weights, or export it in parts"
        )


def write(skeleton: onnx.ModelProto, arrays: dict[str, numpy.ndarray], file: IO[bytes]) -> None:
    """The arrays go straight to the file, each behind the headers that protobuf would give it."""
    model = copy.deepcopy(skeleton)
    body = model.graph.SerializeToString()
    model.ClearField("graph")
    headers = []
    for name, array in arrays.items():
        tensor = _empty_tensor(name, array).SerializeToString()
        tensor += _field(onnx.TensorProto, "raw_data", stored_bytes(array))
        size = len(tensor) + stored_bytes(array)
        headers.append(_field(onnx.GraphProto, "initializer", size) + tensor)
    size = len(body) + sum(map(len, headers)) + sum(map(stored_bytes, arrays.values()))
    start = model.SerializeToString() + _field(onnx.ModelProto, "graph", size)
    check_size(len(start) + size)
    file.write(start + body)
    for header, array in zip(headers, arrays.values()):
        file.write(header)
        file.write(_raw(array).data)


def as_proto(skeleton: onnx.ModelProto, arrays: dict[str, numpy.ndarray]) -> onnx.ModelProto:
    proto = copy.deepcopy(skeleton)
    tensors = {name: proto.graph.initializer.add() for name in arrays}
    # Each is copied twice on its way in, so the largest go first, while there is room.
    for name, array in sorted(arrays.items(), key=lambda it: -it[1].nbytes):
        tensors[name].CopyFrom(_empty_tensor(name, array))
        tensors[name].raw_data = _raw(array).tobytes()
    return proto


def _empty_tensor(name: str, array: numpy.ndarray) -> onnx.TensorProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.TensorProto(name=name, dims=array.shape, data_type=kind)


def stored_bytes(array: numpy.ndarray) -> int:
    return (array.size + 1) // 2 if array.dtype == INT4 else array.nbytes


def _raw(array: numpy.ndarray) -> numpy.ndarray:
    """Its bytes, little-endian. Two INT4 share one, with the first in the low half."""
    if array.dtype == INT4:
        halves = numpy.pad(array.ravel().view("u1") & 15, (0, array.size % 2))
        return halves[::2] | halves[1::2] << 4
    return array.astype(array.dtype.newbyteorder("<"), "C", copy=False).reshape(-1).view("u1")


def _field(message: type, name: str, size: int) -> bytes:
    """The header of a field of ``size`` bytes: its number and wire type, then that size."""
    number = message.DESCRIPTOR.fields_by_name[name].number  # type: ignore[attr-defined]
    return _varint(number << 3 | 2) + _varint(size)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
