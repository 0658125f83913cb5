"""Runs exported models in onnxruntime."""

import chainer
import pytest

onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15 yet")


def run(model, *inputs):
    session = onnxruntime.InferenceSession(
        model if isinstance(model, str) else model.SerializeToString()
    )
    assert len(session.get_inputs()) == len(inputs)
    return session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs)})[0]


def model_of(forward, **links):
    model = chainer.Chain(**links)
    model.forward = forward
    return model


def input_shapes(proto):
    dims = (value.type.tensor_type.shape.dim for value in proto.graph.input)
    return [tuple(size.dim_param or size.dim_value for size in shape) for shape in dims]


def run_all(proto, **inputs):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return dict(zip((y.name for y in session.get_outputs()), session.run(None, inputs)))
