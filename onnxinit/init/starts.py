"""Where the graph needs another start than the role gives: to stay finite, or to give a value a gradient."""

import math

from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value, origin, scalar
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.verdicts.findings import Analysis, Finding
from onnxinit.verdicts.uses import Use

KINK_MARGIN = 0.1  # far more than one step of training moves a value
_KEEPING_ZERO = (Trait.KEEPS_ZERO, Trait.REDUCES, Trait.MULTIPLIES, Trait.ROOT, Trait.ADDS, Trait.SUBTRACTS)


def must_be_positive(layer: Node) -> bool:
    """Whether a root or a logarithm reads a layer's output, as in divisive normalization or a log-mel filter bank."""

    def passes(node: Node) -> bool:
        return walks.moves(node) or (node.has(Trait.ADDS) and len(walks.activations(node)) == 1)

    if not walks.has_weight(layer) or not layer.facts.linear:
        return False
    return any(node.has(Trait.NEEDS_POSITIVE) for node in walks.downstream(layer.output, passes))


def off_the_kink(analysis: Analysis, finding: Finding, neutral: float) -> float:
    """Return the nearest start at which an Abs, a Relu, a clamp or a power that reads the value passes its gradient."""
    if neutral == 0 and any(map(_is_base_of_power, finding.uses)):  # At zero, its gradient is zero or infinite.
        return KINK_MARGIN
    first = _first_arithmetic(finding.uses[0])
    if not first or not first.node or not first.onward:
        return neutral
    if first.node.has(Trait.ABSOLUTE, Trait.RECTIFIES):
        return neutral if neutral > 0 else KINK_MARGIN
    low, high = _bounds(analysis, first.node, first)
    if low < neutral < high or low >= high:
        return neutral
    margin = min(KINK_MARGIN, (high - low) / 2)
    return low + margin if neutral <= low else high - margin


def _first_arithmetic(use: Use) -> Use | None:
    return next((hop for hop in use.hops() if hop.node and not walks.moves(hop.node)), None)


def _is_base_of_power(use: Use) -> bool:
    first = _first_arithmetic(use)
    return bool(first and first.node and first.node.has(Trait.RAISES) and first.slot == 0)


def _bounds(analysis: Analysis, node: Node, use: Use) -> tuple[float, float]:
    """A bound that is learned is replaced too, so it does not count."""

    def fixed(value: Value | None, otherwise: float) -> float:
        stored = origin(value)
        number = None if not stored or stored.absent or analysis.finding(stored).verdict.learned else scalar(value)
        return otherwise if number is None else number

    if node.has(Trait.CLIPS) and use.slot == 0:
        low = fixed(node.input(1), node.attribute("min", -math.inf))
        return low, fixed(node.input(2), node.attribute("max", math.inf))
    other = node.input(1 - use.slot) if len(node.inputs) == 2 else None
    low = fixed(other, -math.inf) if node.has(Trait.TAKES_LARGER) else -math.inf
    high = fixed(other, math.inf) if node.has(Trait.TAKES_SMALLER) else math.inf
    return low, high


def biases_under_a_division(analysis: Analysis) -> set[Finding]:
    """The last biases before a divisor that has no epsilon, as in x / |x|. At zero, they make a blank input NaN."""
    divisors = [node.input(1) for node in analysis.graph.nodes if node.has(Trait.DIVIDES)]
    divisors += [node.input(0) for node in analysis.graph.nodes if node.has(Trait.LOGARITHM) or node.facts.power == -1]
    biases: dict[Node, Finding] = {}
    for finding in analysis.learned:
        if finding.verdict.role is Role.BIAS and not finding.is_statistic and finding.stored.is_float:
            biases |= dict.fromkeys(finding.readers, finding)

    def step(node: Node) -> list[Node]:
        return [] if node in biases or not _keeps_zero(node) else walks.computing(walks.activations(node))

    return {biases[node] for node in walks.walk(walks.computing(divisors), step) if node in biases}


def _keeps_zero(node: Node) -> bool:
    if node.has(Trait.ADDS, Trait.SUBTRACTS) and any(value.static for value in node.operands()):
        return False  # an epsilon
    return node.facts.kind in (Kind.MOVE, Kind.POOL, Kind.LAYER, Kind.NORM) or node.has(*_KEEPING_ZERO)
