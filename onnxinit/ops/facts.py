"""The vocabulary in which operators are described: roles of inputs, kinds, and traits."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto
from typing import NamedTuple


class Role(StrEnum):
    """What a stored value is to the node that reads it."""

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
    THRESHOLD = "threshold"  # compared with values, or put in place of some
    FLOOR = "floor"  # a lower bound
    CEILING = "ceiling"
    DATA = "other"
    UNREAD = "unread"
    SETTING = "setting"  # a shape, an axis or a switch: part of the architecture, so no other value is valid
    INDEX = "index"  # picks among other values, by number or as a mask
    ORDER = "order"  # indices along an axis of known length, such as a permutation of the channels
    FORMULA = "formula"  # a table that the schema defines by a formula, such as a rotary cache
    LABEL = "label"  # the names of the classes that the model predicts
    VOCABULARY = "vocabulary"  # words or categories that were found in the training data
    SHAPE = "shape"  # only its shape or type is read
    CODING = "coding"  # a quantization scale or zero point
    STEP = "step"  # the scale of something that an operator quantizes inside itself, such as its cache
    GROUPS = "groups"  # says which scale each input channel of a quantized weight has
    FEATURES = "features"  # the columns that a feature selector has picked
    OPAQUE = "opaque"  # learned, in a form that has no fresh value


DRAWN = {Role.WEIGHT, Role.EMBEDDING}  # by the fan rule
COUNTED = {Role.VOCABULARY, Role.GROUPS, Role.FEATURES}  # Their fresh values count up from 0.
OPERANDS = {Role.DATA, Role.ADDEND, Role.FACTOR, Role.STATE, Role.THRESHOLD, Role.WEIGHT}  # computed with


class InputMeaning(Enum):
    """What an integer input must be for a run on made-up tokens, with nothing before them."""

    TOKENS = auto()  # their number
    LAST = auto()  # the position of the last one
    BEYOND = auto()  # a length past them, to generate up to
    NONE = auto()  # zero
    ONE = auto()
    OFFSETS = auto()  # where each sequence starts among packed tokens, and where the last one ends
    COUNTING = auto()  # 0, 1, 2...


class Kind(Enum):
    """What an operator does as a whole. Each has exactly one kind."""

    MOVE = auto()  # selects or rearranges values without computing new ones
    POINTWISE = auto()
    POOL = auto()  # works on each channel of an NC... tensor
    LAYER = auto()
    NORM = auto()
    GENERATOR = auto()  # makes values out of shapes and settings
    CONTROL = auto()  # its output is never a parameter, whatever its inputs
    OTHER = auto()


class Trait(Enum):
    """What else code may ask of an operator. Each has any number of traits."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and these are looked up for every node.

    # Shapes and axes
    KEEPS_SHAPE = auto()
    KEEPS_AXES = auto()  # each axis means what it did, though its size may change
    KEEPS_CHANNELS = auto()  # and there are as many channels
    TRANSPOSES = auto()
    JOINS = auto()  # its inputs, along an axis
    SPLITS = auto()
    RESAMPLES = auto()
    PICKS = auto()  # parts of its first input, by index
    PICKS_ALONG_AXIS = auto()  # whole slices, so from a stored matrix it is an embedding
    PICKS_FEATURES = auto()  # along the last axis, and a fitted selector may have said which
    UNSTACKS = auto()  # one element of a sequence
    CHOOSES = auto()  # between two inputs, value by value
    REDUCES = auto()
    CHANNELS_FIRST = auto()  # a norm whose channels are on axis 1
    SCALES_CHANNELS = auto()  # and whose scale has one value for each

    # Arithmetic
    COPIES = auto()
    CASTS = auto()
    ADDS = auto()  # its activations, as a residual sum does
    SUBTRACTS = auto()
    NEGATES = auto()
    MULTIPLIES = auto()
    DIVIDES = auto()
    AFFINE = auto()  # one of those four, on two inputs
    CONTRACTS = auto()  # a plain product of matrices
    ACCUMULATES = auto()
    RAISES = auto()  # its first input to the power of its second
    ROOT = auto()  # may make a norm's divisor out of a variance
    NEEDS_POSITIVE = auto()
    LOGARITHM = auto()
    EXPONENTIAL = auto()
    SOFTPLUS = auto()
    SOFTMAX = auto()
    SCORES = auto()  # turns logits into probabilities
    SQUASHES = auto()  # a learned value ahead of it starts at 0, whatever its result is for
    RECTIFIES = auto()  # max(x, 0)
    LEAKS = auto()  # a rectifier with a slope below zero
    DIPS = auto()  # its output has a small negative side, as GELU's does
    KEEPS_ZERO = auto()
    GATES = auto()  # its output says how much of another value passes
    CLIPS = auto()
    ABSOLUTE = auto()
    TAKES_LARGER = auto()  # of its inputs, value by value
    TAKES_SMALLER = auto()
    KEEPS_INDICES = auto()  # an index stays one, perhaps shifted
    MATCHES = auto()  # tests for equality
    PREDICTS = auto()  # its first output is the number or the label of a class

    # Stored values, quantization and control flow
    HOLDS = auto()  # its attribute is its output
    FILLS = auto()  # a shape with one value
    QUANTIZES = auto()
    DEQUANTIZES = auto()
    MEASURES_SCALE = auto()  # quantizes by the range that it finds
    KEEPS_QUANTIZED = auto()  # works on quantized values as they are
    RANKS = auto()  # and keeps the first few
    FORGETS = auto()  # by a gate, whose bias is the third of eight parts
    SELECTS = auto()  # by value, so that the size of its output depends on values
    BRANCHES = auto()
    LOOPS = auto()  # its body also takes a count and a condition
    SCANS = auto()


QuantizationSlots = tuple[int | None, int | None]  # the inputs that are a tensor's scale and its zero point


class Operator(NamedTuple):
    """One row of the table. Inputs go by position here; `rows.row` takes them by the schema's names."""

    domain: str
    name: str
    kind: Kind
    input_names: tuple[str, ...]
    roles: tuple[Role, ...]  # of each input; the last one repeats
    traits: frozenset[Trait] = frozenset()
    layout: str = ""  # the rule in structure/layouts.py that gives its weights' fans
    linear: bool = True  # a layer's output is proportional to its weight
    projects: tuple[int, ...] = ()  # if not, the weights that multiply its first input before anything else happens
    power: float | None = None  # to which it raises its input
    bound: float | None = None  # on the size of its output
    quantized_inputs: Mapping[int, QuantizationSlots] = {}  # by input
    quantized_output: QuantizationSlots | None = None  # of its last output
    outer_scales: Mapping[int, int] = {}  # a scale -> the input that scales it in turn
    packing: str = ""  # the rule in structure/packing.py that says its real type, where the stored one does not
    variant_of: str = ""  # the plain operator that it is a fused or quantized variant of
    as_float: str = ""  # the operator that it is between dequantizing its inputs and quantizing its output
    tables: Mapping[int, int] = {}  # an input of indices -> the table that they index
    past: tuple[int, ...] = ()  # the inputs that are a key-value cache
    statistics: tuple[int, ...] = ()  # the inputs that training averages, and gives no gradient
    paged: bool = False  # whose axes are (blocks, tokens, heads, size), and not (batch, heads, tokens, size)
    meanings: Mapping[int, InputMeaning] = {}  # by input
    attributes: Mapping[str, Role] = {}  # those that may come from training
    known: bool = True

    @property
    def plain_names(self) -> list[str]:
        return [name for name in (self.as_float, self.variant_of) if name]

    def role(self, index: int) -> Role:
        return self.roles[min(index, len(self.roles) - 1)]
