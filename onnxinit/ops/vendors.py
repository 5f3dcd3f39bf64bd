"""Quantizers in the domains of hardware vendors. ONNX Runtime has no schema for them.

The rows follow the packages that write them: nvidia-modelopt 0.49, qonnx 1.0 and amd-quark 0.13.
"""

from onnxinit.ops.facts import Operator
from onnxinit.ops.facts import Trait as T
from onnxinit.ops.rows import row
from onnxinit.ops.standard import LAYER, MOVE, NORM, OTHER, POOL, QUANTIZERS, SAME

_ROUNDS = (*SAME, T.QUANTIZES, T.DEQUANTIZES)  # and returns real values again


def _quantizers(prefix: str, packing: str = "") -> list[Operator]:
    return [each._replace(name=prefix + each.name, packing=packing) for each in QUANTIZERS]


def _quark(prefix: str, block_quantizers: str) -> list[Operator]:
    return [
        *_quantizers(prefix),
        *row(block_quantizers, MOVE, "x", *SAME),  # They find their own exponents.
        *row(f"{prefix}InstanceNormalization", NORM, "input, scale: scale, B: bias", T.CHANNELS_FIRST,
             T.SCALES_CHANNELS, variant_of="InstanceNormalization"),
    ]  # fmt: skip


_TENSORRT = [
    *QUANTIZERS,
    *_quantizers("TRT_INT4"),
    *_quantizers("TRT_FP8", "float8"),
    *row("TRT_FP4QDQ", MOVE, "x", *SAME),
    # These two find a scale for each block, and return the quantized values and those scales.
    *row("TRT_FP4DynamicQuantize", OTHER, "x, scale", quantized_output=("scale", None), packing="float8"),
    *row("TRT_MXFP8DynamicQuantize", OTHER, "x"),
    *row("TRT_MXFP8DequantizeLinear", MOVE, "x, scale", *SAME, T.DEQUANTIZES, quantized={"x": ("scale", None)},
         as_float="Identity", packing="mxfp8"),
]  # fmt: skip

_QONNX = [
    *row("Quant IntQuant", MOVE, "X, scale, zeropt, bitwidth: setting", *_ROUNDS, quantized_output=("scale", "zeropt"),
         as_float="Identity", packing="bit_width"),
    *row("BipolarQuant", MOVE, "X, scale", *_ROUNDS, quantized_output=("scale", None), as_float="Identity",
         packing="signs"),
    *row("FloatQuant", MOVE,
         "X, scale, exponent_bitwidth: setting, mantissa_bitwidth: setting, exponent_bias: setting, max_val: setting",
         *_ROUNDS, quantized_output=("scale", None), as_float="Identity", packing="largest_value"),
    # Its fifth input is a width in version 1 and a scale in version 2. A width is round, and so is kept.
    *row("Trunc", MOVE, "X, scale: step, zeropt: addend, in_bitwidth: setting, out_scale: step, out_bitwidth: setting",
         *SAME),
    *row("MultiThreshold", OTHER, "v, thresholds: opaque"),
]  # fmt: skip

# The weight of this Conv has its channels last too.
_QONNX_CHANNELS_LAST = [
    *row("Conv", LAYER, "X, W: weight, B: bias", layout="conv_all_last"),
    *row("BatchNormalization", NORM, "X, scale: scale, B: bias, input_mean: bias, input_var: variance"),
    *row("MaxPool", POOL, "X", T.KEEPS_QUANTIZED),
]

ROWS = {
    "qonnx.custom_op.channels_last": _QONNX_CHANNELS_LAST,
    "trt": _TENSORRT,
    **dict.fromkeys(("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas"), _QONNX),
    "com.amd.quark": _quark("Extended", "BFPQuantizeDequantize MXQuantizeDequantize"),
    "com.vai.quantize": _quark("Vitis", "BFPFixNeuron MXFixNeuron"),
}
