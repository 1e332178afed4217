import json
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
import torch


class Exported:
    """An ONNX file as a deployment would use it: by its metadata alone."""

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self.metadata = self.session.get_modelmeta().custom_metadata_map
        self.inputs, self.outputs = (
            {port["name"]: port["shape"] for port in json.loads(self.metadata[side])} for side in ("inputs", "outputs")
        )
        assert list(self.inputs.items()) == [(port.name, port.shape) for port in self.session.get_inputs()]
        assert list(self.outputs) == [port.name for port in self.session.get_outputs()]

    def __call__(self, *tensors):
        feed = {name: tensor.numpy() for name, tensor in zip(self.inputs, tensors, strict=True)}
        return [torch.from_numpy(result) for result in self.session.run(None, feed)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
