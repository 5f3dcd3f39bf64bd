"""The real type of a quantized input, where the type that stores them does not say."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnxinit.graph.nodes import Node, origin, scalar
from onnxinit.ops.facts import Role

# The value of each level, in units of its block's scale, by MatMulBnb4's `quant_type` (QLoRA, arXiv 2305.14314).
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (-1, -0.696193, -0.525073, -0.394917, -0.284441, -0.184773, -0.09105, 0,
        0.07958, 0.16093, 0.246112, 0.337915, 0.44071, 0.562617, 0.722957, 1)  # fmt: skip
_BITSANDBYTES = ((*_FP4, *(-level for level in _FP4)), _NF4)
_BYTE, _WIDE = np.dtype(np.uint8), np.dtype(np.int64)


class Packing(NamedTuple):
    """The real type of one quantized value. Several may share a byte, the first in its lowest bits."""

    dtype: np.dtype[Any]
    bits: int
    span: tuple[int, int] | None = None  # the lowest and the highest level, if the type has more
    levels: tuple[float, ...] = ()  # what each level stands for, if it is a table's index

    @property
    def per_byte(self) -> int:
        return max(8 // self.bits, 1)


FLOAT4 = Packing(np.dtype(ml_dtypes.float4_e2m1fn), 4)
FLOAT8 = Packing(np.dtype(ml_dtypes.float8_e4m3fn), 8)
EXPONENTS = Packing(np.dtype(ml_dtypes.float8_e8m0fnu), 8)


def packing(node: Node, index: int | None) -> Packing | None:
    """That of an input, or with no index that of the output. None means that its type says it all."""
    if not node.facts.packing:
        return None
    stored = origin(node.input(index))
    return None if stored and stored.dtype != _BYTE else _RULES[node.facts.packing](node, index)


def _is_scale(node: Node, index: int | None) -> bool:
    return index is not None and node.facts.role(index) is Role.CODING


def _unsigned(bits: int) -> Packing:
    bits = min(max(bits, 1), 8)
    return Packing(_BYTE, bits, (0, 2**bits - 1))


def _own_width(node: Node, index: int | None, attribute: str) -> int:
    """An attribute such as `lora_bits` overrides `bits` for the inputs whose names start alike."""
    prefix = node.facts.input_names[index or 0].partition("_")[0]
    return int(node.attribute(f"{prefix}_{attribute}") or node.attribute(attribute, 4))


def _integers(node: Node, index: int | None) -> Packing | None:
    return None if _is_scale(node, index) else _unsigned(_own_width(node, index, "bits"))


def _experts(node: Node, index: int | None) -> Packing | None:
    if _is_scale(node, index):
        return None
    if b"fp4" in node.attribute("quant_type", b"int"):
        return FLOAT4
    return _unsigned(_own_width(node, index, "expert_weight_bits"))


def _bit_width(node: Node, index: int | None) -> Packing:
    """QONNX's integers. One signed bit is a sign."""
    bits, narrow = round(scalar(node.input(3)) or 8), node.attribute("narrow", 0)
    if not node.attribute("signed", 1):
        return Packing(_WIDE, 64, (0, 2**bits - 1 - narrow))
    return _signs(node, index) if bits == 1 else Packing(_WIDE, 64, (narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1))


def _signs(node: Node, index: int | None) -> Packing:
    return Packing(_WIDE, 64, levels=(-1, 1))


def _largest_value(node: Node, index: int | None) -> Packing:
    """Floats of any width. Only their range matters for a scale, so they count as fine, even steps."""
    top = scalar(node.input(5)) or 1
    return Packing(_WIDE, 64, levels=tuple(np.linspace(-top, top, 255).tolist()))


_RULES: dict[str, Callable[[Node, int | None], Packing | None]] = {
    "integers": _integers,
    "experts": _experts,
    "bitsandbytes": lambda node, _: Packing(_BYTE, 4, levels=_BITSANDBYTES[bool(node.attribute("quant_type"))]),
    "nvfp4": lambda node, index: FLOAT8 if _is_scale(node, index) else FLOAT4,
    "float8": lambda node, index: None if _is_scale(node, index) else FLOAT8,
    "mxfp8": lambda node, index: EXPONENTS if _is_scale(node, index) else FLOAT8,
    "bit_width": _bit_width,
    "signs": _signs,
    "largest_value": _largest_value,
}
