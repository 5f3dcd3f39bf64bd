"""Load a model in another tool, run it, and fail if that does.

Usage: python scripts/reduce/run_tool.py {tract,openvino,opencv,mnn,onnxruntime} MODEL [INPUTS.npz]

It needs only NumPy and that tool, so each can have an environment of its own. Without inputs it only loads the model.
"""

import os
import sys
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np


def tract(path, inputs):
    import tract

    tract.onnx().load(path).into_model().into_runnable()


def openvino(path, inputs):
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU")
    if inputs:
        compiled(inputs)


def opencv(path, inputs):
    import cv2

    net = cv2.dnn.readNetFromONNX(path)
    for name, value in inputs.items():
        net.setInput(value, name)
    if inputs:
        net.forward()


def mnn(path, inputs):
    import _tools  # The package's own command also sends usage data.

    with tempfile.TemporaryDirectory() as folder:
        converted = f"{folder}/model.mnn"
        _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", path, "--MNNModel", converted])
        sys.exit(not os.listdir(folder))  # noqa: PTH208


def onnxruntime(path, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    if inputs:
        session.run(None, inputs)


TOOLS = {tool.__name__: tool for tool in (tract, openvino, opencv, mnn, onnxruntime)}

if __name__ == "__main__":
    TOOLS[sys.argv[1]](sys.argv[2], dict(np.load(sys.argv[3])) if sys.argv[3:] else {})
