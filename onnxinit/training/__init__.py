"""Run a model in PyTorch, by way of onnx2fx. This is imported only when it is needed, since PyTorch is an extra."""

from importlib.util import find_spec

from onnxinit.errors import OnnxInitError

if not find_spec("onnx2fx"):
    raise OnnxInitError("Gradients need PyTorch and onnx2fx. Install onnxinit's `train` extra.")
