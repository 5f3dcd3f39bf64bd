"""The variance rule and its named presets."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from onnxinit.errors import OnnxInitError

DEFAULT_SLOPE = 0.25  # He et al. 2015, arXiv 1502.01852
Scheme = Literal["xavier", "xavier-normal", "kaiming", "kaiming-uniform", "msra-prelu", "lecun", "orthogonal"]
RndType = Literal["uniform", "gaussian", "truncated", "orthogonal"]
FactorType = Literal["avg", "in", "out", "max"]
FanRule = Literal["shape", "connectivity"]
RND_TYPES: tuple[RndType, ...] = get_args(RndType)
FACTOR_TYPES: tuple[FactorType, ...] = get_args(FactorType)
FAN_RULES: tuple[FanRule, ...] = get_args(FanRule)
_ALIASES = {
    "normal": "gaussian",
    "truncated-normal": "truncated",
    "fan-in": "in",
    "fan-out": "out",
    "fan-avg": "avg",
    "glorot": "xavier",
    "xavier-uniform": "xavier",
    "he": "kaiming",
    "kaiming-normal": "kaiming",
    "msraprelu": "msra-prelu",
}


class Fans(NamedTuple):
    """MXNet's fans of a weight, and what else its layer says about them."""

    fan_in: int
    fan_out: int
    outputs: int  # with fan_in, the sides of the weight as a matrix
    connected_in: float  # the mean number of inputs that feed one output
    connected_out: float  # the mean number of outputs that one input feeds


@dataclass(frozen=True)
class Rule:
    """MXNet's Xavier: with scale = sqrt(magnitude / factor), draw U(-scale, scale) or values of std `scale`.

    Example: `onnxinit.inspect("model.onnx", kaiming=True).rule.magnitude`
    """

    rnd_type: RndType
    factor_type: FactorType
    magnitude: float
    follows_slope: bool = False  # divide the magnitude by 1 + a^2 ahead of a rectifier of slope a
    fan_rule: FanRule = "shape"
    scheme: Scheme | None = None

    def fans(self, fans: Fans) -> tuple[float, float]:
        if self.fan_rule == "shape":
            return fans.fan_in, fans.fan_out
        return fans.connected_in, fans.connected_out

    def std(self, fans: Fans, slope: float = 0) -> float:
        fan_in, fan_out = self.fans(fans)
        longer_side = max(fans.fan_in, fans.outputs)
        factors = {"in": fan_in, "out": fan_out, "avg": (fan_in + fan_out) / 2, "max": longer_side}
        variance = self.magnitude / factors[self.factor_type] / (1 + slope * slope if self.follows_slope else 1)
        return math.sqrt(variance / 3 if self.rnd_type == "uniform" else variance)


SCHEMES: dict[Scheme, Rule] = {
    "xavier": Rule("uniform", "avg", 3),
    "xavier-normal": Rule("gaussian", "avg", 1),
    "kaiming": Rule("gaussian", "in", 2, follows_slope=True),
    "kaiming-uniform": Rule("uniform", "in", 6, follows_slope=True),
    "msra-prelu": Rule("gaussian", "avg", 2),
    "lecun": Rule("gaussian", "in", 1),
    "orthogonal": Rule("orthogonal", "max", 2),
}


def spelled[Word: str](text: str, choices: tuple[Word, ...]) -> Word:
    """Return the choice that `text` means, in any letter case and by any of its usual names."""
    word = text.strip().lower().replace("_", "-")
    word = _ALIASES.get(word, word)
    if word not in choices:
        raise OnnxInitError(f"{text!r} is not one of {', '.join(choices)}.")
    return choices[choices.index(word)]


def resolve(
    *,
    scheme: str | None = None,
    kaiming: bool = False,
    rnd_type: str | None = None,
    factor_type: str | None = None,
    magnitude: float | None = None,
    fan_rule: str = "shape",
    slope: float = DEFAULT_SLOPE,
) -> Rule:
    """Return the preset, with each explicit option in place of its part."""
    name: Scheme = spelled(scheme, tuple(SCHEMES)) if scheme else "kaiming" if kaiming else "xavier"
    if kaiming and name != "kaiming":
        raise OnnxInitError(f"--kaiming and --scheme {name} name two presets. Pass one of them.")
    rule = replace(SCHEMES[name], scheme=name, fan_rule=spelled(fan_rule, FAN_RULES))
    if name == "msra-prelu":  # MXNet applies the slope to every layer, whatever follows it.
        rule = replace(rule, magnitude=rule.magnitude / (1 + slope * slope))
    if rnd_type is not None:
        rule = replace(rule, rnd_type=spelled(rnd_type, RND_TYPES))
    if factor_type is not None:
        rule = replace(rule, factor_type=spelled(factor_type, FACTOR_TYPES))
    if magnitude is not None:
        if not 0 < magnitude < math.inf:
            raise OnnxInitError(f"The magnitude must be positive and finite, not {magnitude}. MXNet's default is 3.")
        rule = replace(rule, magnitude=magnitude, follows_slope=False)
    return replace(rule, magnitude=float(rule.magnitude))
