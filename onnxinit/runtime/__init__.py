"""Run a model in ONNX Runtime: devices, sessions and their limits, inputs, and probes."""
