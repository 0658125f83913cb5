"""Serialises a graph. Protobuf would first copy every array three times."""

import copy
from typing import IO

import numpy
import onnx

MOST_BYTES = 2**31 - 1  # of a protobuf message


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
        tensor += _field(onnx.TensorProto, "raw_data", array.nbytes)
        headers.append(_field(onnx.GraphProto, "initializer", len(tensor) + array.nbytes) + tensor)
    size = len(body) + sum(map(len, headers)) + sum(a.nbytes for a in arrays.values())
    start = model.SerializeToString() + _field(onnx.ModelProto, "graph", size)
    check_size(len(start) + size)
    file.write(start + body)
    for header, array in zip(headers, arrays.values()):
        file.write(header)
        file.write(_little_endian(array).reshape(-1).view("u1").data)


def as_proto(skeleton: onnx.ModelProto, arrays: dict[str, numpy.ndarray]) -> onnx.ModelProto:
    proto = copy.deepcopy(skeleton)
    for name, array in arrays.items():
        proto.graph.initializer.append(_empty_tensor(name, array))
        proto.graph.initializer[-1].raw_data = _little_endian(array).tobytes()
    return proto


def _empty_tensor(name: str, array: numpy.ndarray) -> onnx.TensorProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.TensorProto(name=name, dims=array.shape, data_type=kind)


def _little_endian(array: numpy.ndarray) -> numpy.ndarray:
    return array.astype(array.dtype.newbyteorder("<"), "C", copy=False)


def _field(message: type, name: str, size: int) -> bytes:
    """The header of a field of ``size`` bytes: its number and wire type, then that size."""
    number = message.DESCRIPTOR.fields_by_name[name].number  # type: ignore[attr-defined]
    return _varint(number << 3 | 2) + _varint(size)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
