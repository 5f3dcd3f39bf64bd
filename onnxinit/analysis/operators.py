"""What each operator does with its inputs. Supporting another operator is one row here.

The rows follow the schemas of onnx 1.24 and ONNX Runtime 1.32. Operators of both go by their bare name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

KNOWN_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}


class Role(StrEnum):
    """What a stored value is to the graph."""

    WEIGHT = "weight"
    EMBEDDING = "embedding"
    BIAS = "bias"
    SCALE = "scale"
    VARIANCE = "variance"
    SLOPE = "slope"
    ADDEND = "addend"
    FACTOR = "factor"
    DECAY = "decay"
    STATE = "state"
    DATA = "other"
    UNREAD = "unread"
    SETTING = "setting"
    SHAPE = "shape"  # only its shape or type is read
    CODING = "coding"  # a quantization scale or zero point
    OPAQUE = "opaque"  # learned, in a form that has no fresh value


DRAWN = {Role.WEIGHT, Role.EMBEDDING}  # by the fan rule


class Kind(Enum):
    MOVE = auto()  # selects or rearranges values without computing new ones
    POINTWISE = auto()
    POOL = auto()  # works on each channel of an NC... tensor
    LAYER = auto()
    NORM = auto()
    SOURCE = auto()  # makes values out of shapes and settings
    CONTROL = auto()  # its output is never a parameter, whatever its inputs
    OTHER = auto()


@dataclass(frozen=True)
class Operator:
    kind: Kind
    roles: tuple[Role, ...]  # of each input; the last one repeats
    layout: str = ""  # the rule in layouts.py that gives its weights' fans
    linear: bool = True  # a layer's output is proportional to its weight
    coded: Mapping[int, tuple[int | None, int]] = field(default_factory=dict)  # input -> its scale, its zero point
    codes_output: tuple[int, int] | None = None  # the inputs that are its output's scale and zero point
    as_float: str = ""  # the operator that it is between dequantizing its inputs and quantizing its output
    attributes: Mapping[str, Role] = field(default_factory=dict)  # those that can hold learned values
    known: bool = True

    def role(self, index: int) -> Role:
        return self.roles[min(index, len(self.roles) - 1)]


_LETTERS = {
    "x": Role.DATA, "W": Role.WEIGHT, "E": Role.EMBEDDING, "B": Role.BIAS, "G": Role.SCALE, "V": Role.VARIANCE,
    "A": Role.SLOPE, "+": Role.ADDEND, "*": Role.FACTOR, "h": Role.STATE, ".": Role.SETTING, "_": Role.SHAPE,
    "q": Role.CODING, "!": Role.OPAQUE,
}  # fmt: skip
OPERATORS: dict[str, Operator] = {}


def _rows(names: str, kind: Kind, inputs: str, **facts: object) -> None:
    roles = tuple(_LETTERS[letter] for letter in inputs)
    OPERATORS.update(dict.fromkeys(names.split(), Operator(kind, roles, **facts)))  # type: ignore[arg-type]


_rows("Identity Cast Transpose Reshape Flatten Squeeze Unsqueeze ExpandDims Slice Split Pad", Kind.MOVE, "x.")
_rows("Expand Tile Resize Upsample Dropout Trilu DepthToSpace SpaceToDepth Compress", Kind.MOVE, "x.")
_rows("Gather GatherElements GatherND SplitToSequence SequenceAt ConcatFromSequence", Kind.MOVE, "x.")
_rows("Concat SequenceConstruct Either", Kind.MOVE, "x")  # Either joins the outputs of an If's branches.
_rows("CastLike", Kind.MOVE, "x_")
_rows("Where", Kind.MOVE, ".x")
_rows("QuantizeLinear", Kind.MOVE, "xq", codes_output=(1, 2), as_float="Identity")
_rows("DequantizeLinear", Kind.MOVE, "xq", coded={0: (1, 2)}, as_float="Identity")

_rows("Add Sub Sum Mean", Kind.POINTWISE, "+")
_rows("Mul Div", Kind.POINTWISE, "*")
_rows("Pow", Kind.POINTWISE, "x*")
_rows("Max Min", Kind.POINTWISE, "h")
_rows("Relu LeakyRelu Elu Selu Celu Gelu QuickGelu Sigmoid HardSigmoid HardSwish Swish Mish Tanh", Kind.POINTWISE, "x")
_rows("Softplus Softsign Erf Abs Neg Exp Log Sqrt Reciprocal Sin Cos Sign Round Floor Ceil", Kind.POINTWISE, "x")
_rows("Softmax LogSoftmax DynamicQuantizeLinear", Kind.POINTWISE, "x")
_rows("Clip", Kind.POINTWISE, "x.")
_rows("PRelu", Kind.POINTWISE, "xA")
_rows("BiasGelu FastGelu BiasSplitGelu", Kind.POINTWISE, "xB")
_rows("BiasAdd BiasDropout", Kind.POINTWISE, "xB+.")
_rows("BiasSoftmax", Kind.POINTWISE, "x+")

_rows("MaxPool AveragePool LpPool GlobalMaxPool GlobalAveragePool GlobalLpPool LRN", Kind.POOL, "x")

_rows("Conv", Kind.LAYER, "xWB", layout="conv")
_rows("FusedConv", Kind.LAYER, "xWB+", layout="conv")
_rows("NhwcConv NhwcFusedConv", Kind.LAYER, "xWB+", layout="conv_last")
_rows("CausalConvWithState", Kind.LAYER, "xWBh", layout="conv")
_rows("DeformConv", Kind.LAYER, "xWxB*", layout="conv")
_rows("ConvTranspose", Kind.LAYER, "xWB", layout="deconv")
_rows("ConvTransposeWithDynamicPads", Kind.LAYER, "xW.B", layout="deconv")
_rows("Gemm FusedGemm MatMul FusedMatMul TransposeMatMul", Kind.LAYER, "WWB", layout="matmul")
_rows("GemmFastGelu", Kind.LAYER, "xWB", layout="matmul", linear=False)
_rows("GroupedMatMul", Kind.LAYER, "xW.B", layout="matmul")
_rows("Einsum", Kind.LAYER, "W", layout="einsum")
_rows("RNN GRU LSTM", Kind.LAYER, "xWWB.hhB", layout="rows", linear=False)
_rows("MoE", Kind.LAYER, "xxWBWBWB", layout="rows", linear=False)
_rows("TorchEmbedding", Kind.LAYER, "E.", layout="table")
_rows("RelativePositionBias", Kind.LAYER, "E.", layout="table")
_rows("EmbedLayerNormalization", Kind.LAYER, "..EEEGB.", layout="table", linear=False)
_rows("Attention PackedAttention DecoderMaskedSelfAttention", Kind.LAYER, "xWB.h+.", layout="matmul", linear=False)
_rows("LongformerAttention", Kind.LAYER, "xWB.WB.", layout="matmul", linear=False)
_rows("LinearClassifier LinearRegressor", Kind.LAYER, "x", layout="linear_model", linear=False,
      attributes={"coefficients": Role.WEIGHT, "intercepts": Role.BIAS})  # fmt: skip

_rows("BatchNormalization", Kind.NORM, "xGBBV")
_rows("InstanceNormalization GroupNormalization GroupNorm", Kind.NORM, "xGB")
_rows("LayerNormalization RMSNormalization SimplifiedLayerNormalization", Kind.NORM, "xGB")
_rows("SkipLayerNormalization SkipSimplifiedLayerNormalization", Kind.NORM, "x+GB")
_rows("SkipGroupNorm", Kind.NORM, "xGB+B")
_rows("Scaler", Kind.NORM, "x", attributes={"offset": Role.BIAS, "scale": Role.SCALE})

_rows("QLinearConv", Kind.LAYER, "xqqWqqqqB", layout="conv", as_float="Conv",
      coded={0: (1, 2), 3: (4, 5)}, codes_output=(6, 7))  # fmt: skip
_rows("QLinearMatMul", Kind.LAYER, "WqqWq", layout="matmul", as_float="MatMul",
      coded={0: (1, 2), 3: (4, 5)}, codes_output=(6, 7))  # fmt: skip
_rows("QGemm", Kind.LAYER, "WqqWqqBq", layout="matmul", as_float="Gemm",
      coded={0: (1, 2), 3: (4, 5)}, codes_output=(7, 8))  # fmt: skip
_rows("ConvInteger", Kind.LAYER, "xWq", layout="conv", coded={1: (None, 3)})
_rows("MatMulInteger", Kind.LAYER, "WWq", layout="matmul", coded={0: (None, 2), 1: (None, 3)})
_rows("DynamicQuantizeMatMul", Kind.LAYER, "xWqqB", layout="matmul", coded={1: (2, 3)})
_rows("MatMulIntegerToFloat", Kind.LAYER, "xWqqqqB", layout="matmul", coded={0: (2, 4), 1: (3, 5)})
_rows("MatMulNBits", Kind.LAYER, "xWqq!B", layout="nbits", coded={1: (2, 3)})
_rows("GatherBlockQuantized", Kind.LAYER, "E.q", layout="table", coded={0: (2, 3)})
_rows("QAttention", Kind.LAYER, "xWBqq.qqh", layout="matmul", linear=False, coded={0: (3, 6), 1: (4, 7)})
_rows("DynamicQuantizeLSTM", Kind.LAYER, "xWWB.hhBq", layout="columns", linear=False, coded={1: (8, 9), 2: (10, 11)})
_rows("QEmbedLayerNormalization", Kind.LAYER, "..EEEGB.q", layout="table", linear=False,
      coded={index: (index + 6, index + 11) for index in range(2, 7)})  # fmt: skip
_rows("QLinearAdd", Kind.POINTWISE, "+qq+q", as_float="Add", coded={0: (1, 2), 3: (4, 5)}, codes_output=(6, 7))
_rows("QLinearMul", Kind.POINTWISE, "*qq*q", as_float="Mul", coded={0: (1, 2), 3: (4, 5)}, codes_output=(6, 7))
_rows("QLinearWhere", Kind.OTHER, ".xqqxq", as_float="Where", coded={1: (2, 3), 4: (5, 6)}, codes_output=(7, 8))
for _name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean"):
    _kind = OPERATORS[_name].kind if _name in OPERATORS else Kind.OTHER
    _rows(f"QLinear{_name}", _kind, "xq", as_float=_name, coded={0: (1, 2)}, codes_output=(3, 4))
_rows("MatMulBnb4 MatMulFpQ4 MatMulInteger16 QMoE QOrderedMatMul QOrderedAttention GemmFloat8", Kind.OTHER, "x!")

_rows("Shape Size EyeLike", Kind.SOURCE, "_")
_rows("RandomNormalLike RandomUniformLike", Kind.CONTROL, "_")
_rows("Constant ConstantOfShape Range OneHot MelWeightMatrix HannWindow HammingWindow BlackmanWindow", Kind.SOURCE, ".")
_rows("Loop", Kind.CONTROL, "..h")
_rows("If", Kind.CONTROL, ".")
_rows("Scan SequenceMap", Kind.CONTROL, "h")
_rows("Equal Less LessOrEqual Greater GreaterOrEqual Mod", Kind.CONTROL, "h")
_rows("NonMaxSuppression", Kind.OTHER, "xx.")
_rows("TopK CumSum DFT RoiAlign MaxUnpool ArrayFeatureExtractor", Kind.OTHER, "x.")
_rows("ScatterND ScatterElements Scatter", Kind.OTHER, "x.x")
_rows("STFT", Kind.OTHER, "x.*.")
_rows("RotaryEmbedding", Kind.OTHER, "x.")
_rows("GroupQueryAttention", Kind.OTHER, "xxxhh.....+BxxG")
_rows("MultiHeadAttention", Kind.OTHER, "xxxB.+h")
_rows("DecoderMaskedMultiHeadAttention", Kind.OTHER, "xxx.+hh...B")
_rows("BeamSearch GreedySearch Sampling WhisperBeamSearch", Kind.OTHER, "x.")
_rows("Imputer", Kind.OTHER, "x", attributes={"imputed_value_floats": Role.BIAS})
_rows("TfIdfVectorizer", Kind.OTHER, "x", attributes={"weights": Role.SCALE})
_rows("LabelEncoder", Kind.OTHER, "x", attributes={"values_floats": Role.DATA, "values_tensor": Role.DATA})
_rows("TreeEnsemble", Kind.OTHER, "x", attributes={"leaf_weights": Role.OPAQUE})
_rows("TreeEnsembleClassifier TreeEnsembleRegressor", Kind.OTHER, "x", attributes={"nodes_nodeids": Role.OPAQUE})
_rows("SVMClassifier SVMRegressor", Kind.OTHER, "x", attributes={"coefficients": Role.OPAQUE})
_rows("EPContext", Kind.OTHER, "x", attributes={"ep_cache_context": Role.OPAQUE})

ORDINARY = Operator(Kind.OTHER, (Role.DATA,))  # any other operator of the ONNX standard
UNKNOWN = Operator(Kind.CONTROL, (Role.DATA,), known=False)
LOOKUP = Operator(Kind.LAYER, (Role.EMBEDDING, Role.SETTING), layout="table")  # a Gather of rows from a stored matrix
ATTENTION = Operator(Kind.OTHER, tuple(map(_LETTERS.__getitem__, "xxx+hh.")))  # the standard's, which has no weights


def qlinear_concat(inputs: int) -> Operator:
    """Its inputs are the output's scale and zero point, then three for each tensor."""
    roles = (Role.CODING, Role.CODING, *(Role.DATA, Role.CODING, Role.CODING) * (inputs // 3))
    coded = {index: (index + 1, index + 2) for index in range(2, inputs, 3)}
    return Operator(Kind.OTHER, roles, coded=coded, codes_output=(0, 1), as_float="Concat")
