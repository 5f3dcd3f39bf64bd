"""Quantizers in the domains of hardware vendors, by domain. ONNX Runtime has no schema for them."""

from onnxinit.ops.rows import row
from onnxinit.ops.standard import MOVE, QUANTIZERS, SAME

ROWS = {
    "trt": QUANTIZERS,  # TensorRT's copies of the standard's, for float8 before opset 19
    "com.amd.quark": row("BFPQuantizeDequantize", MOVE, "x", *SAME),  # It finds its own exponents.
}
