"""What ONNX Runtime's optimizer saves for one kind of hardware, with the channels in another place."""

from onnxinit.ops.facts import Trait as T
from onnxinit.ops.rows import row
from onnxinit.ops.standard import LAYER, MOVE, NORM, OTHER, POOL, QLINEAR_INPUTS, QLINEAR_WEIGHTED, RESIZED

# For x86: the channels lie in blocks, which no shape shows.
NCHWC_ROWS = [
    *row("Conv", LAYER, "X, W: weight, B: bias, Sum: addend", layout="conv", projects="W"),
    *row("MaxPool AveragePool GlobalMaxPool GlobalAveragePool", POOL, "X"),
    *row("ReorderInput ReorderOutput", OTHER, "X"),
    *row("Upsample", OTHER, "X", T.RESAMPLES),
]

# For providers that take channels last. Weights keep the standard's order of axes.
NHWC_ROWS = [
    *row("Conv", LAYER, "X, W: weight, B: bias", layout="conv_last"),
    *row("ConvTranspose", LAYER, "X, W: weight, B: bias", layout="deconv_last"),
    *row("QLinearConv", LAYER, QLINEAR_INPUTS, layout="conv_last", variant_of="Conv", **QLINEAR_WEIGHTED),
    *row("QLinearConvTranspose", LAYER, QLINEAR_INPUTS, layout="deconv_last", variant_of="ConvTranspose",
         **QLINEAR_WEIGHTED),
    *row("BatchNormalization", NORM, "X, scale: scale, B: bias, input_mean: bias, input_var: variance"),
    *row("InstanceNormalization", NORM, "input, scale: scale, B: bias"),
    *row("MaxPool GlobalMaxPool", POOL, "X", T.KEEPS_QUANTIZED),
    *row("AveragePool LpPool GlobalAveragePool GlobalLpPool LRN", POOL, "X"),
    *row("QLinearAveragePool", POOL, "X, x_scale, x_zero_point, y_scale, y_zero_point",
         quantized={"X": ("x_scale", "x_zero_point")}, quantized_output=("y_scale", "y_zero_point")),
    *row("DepthToSpace SpaceToDepth", MOVE, "input", T.KEEPS_AXES),
    *row("Resize", MOVE, "X, roi: setting, scales: setting, sizes: setting", *RESIZED, T.RESAMPLES),
    *row("GridSample", OTHER, "X, grid", *RESIZED),
    *row("MaxUnpool", OTHER, "X, I: index, output_shape: setting", *RESIZED),
]  # fmt: skip
