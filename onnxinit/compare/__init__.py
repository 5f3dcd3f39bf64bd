"""Compare the outputs of two runs, each in its own terms. It works on arrays, and knows nothing of ONNX."""
