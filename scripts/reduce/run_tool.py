"""Load a model in another tool, and fail if that does.

Usage: python scripts/reduce/run_tool.py {tract,openvino,opencv,mnn,onnxruntime} MODEL

It needs only that tool, so each can have an environment of its own.
"""

import os
import sys
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def tract(path):
    import tract

    tract.onnx().load(path).into_model().into_runnable()


def openvino(path):
    import openvino

    openvino.Core().compile_model(path, "CPU")


def opencv(path):
    import cv2
    import numpy as np

    cv2.dnn.readNetFromONNX(path).setInput(np.zeros(1, np.float32))  # It only warns until it gets an input.


def mnn(path):
    import _tools  # The package's own command also sends usage data.

    with tempfile.TemporaryDirectory() as folder:
        converted = f"{folder}/model.mnn"
        _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", path, "--MNNModel", converted])
        sys.exit(not os.listdir(folder))  # noqa: PTH208


def onnxruntime(path):
    import onnxruntime

    onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


TOOLS = {tool.__name__: tool for tool in (tract, openvino, opencv, mnn, onnxruntime)}

if __name__ == "__main__":
    TOOLS[sys.argv[1]](sys.argv[2])
