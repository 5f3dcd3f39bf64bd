"""Give every stored value of a model its verdict, or one for each group of readers that disagree."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from onnxinit.constants.round_numbers import ALONE, FEW
from onnxinit.graph import walks
from onnxinit.graph.attributes import role_of
from onnxinit.graph.nodes import Holding, Node
from onnxinit.graph.shapes import permutation
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import DRAWN, Kind, Role, Trait
from onnxinit.structure.biases import find_bias
from onnxinit.structure.context import Context
from onnxinit.structure.layouts import Layout, layout
from onnxinit.structure.quantization import Quantized, is_one_sided
from onnxinit.verdicts.policy import Policy, Stated, Verdict
from onnxinit.verdicts.uses import ONES, ZEROS, Use, find_uses

BOUND = 6.0  # as in Relu6. With none, an Exp after it would overflow.
STEP = 1 / 16  # int8 then holds values up to 8, and float8 up to 28
NEUTRAL = dict.fromkeys(ZEROS, 0.0) | dict.fromkeys(ONES, 1.0) | {Role.DECAY: -1.0, Role.INDEX: 0.0}
NEUTRAL |= {Role.FLOOR: -BOUND, Role.CEILING: BOUND, Role.STEP: STEP}
# Of verdicts that share a tensor, the first of these leads.
_RANK = {role: rank for rank, role in enumerate((Role.OPAQUE, Role.WEIGHT, Role.EMBEDDING, Role.VARIANCE))}
Statements = Callable[[Stored, Iterable[Node]], Stated | None]  # for a tensor and its readers


@dataclass(eq=False)
class Finding:
    """A stored value with one verdict, and the uses that it is for. Each becomes one row of a result.

    Most values have one finding. Where readers disagree, as when an exporter merged a zero bias with a fixed vector
    of zeros, each group of them has its own, and all but the first get a copy of the tensor.
    """

    stored: Stored
    verdict: Verdict
    uses: list[Use]
    copy_at: list[list[Use]] = field(default_factory=list)  # if it needs a copy: the paths to the inputs that get it

    @property
    def readers(self) -> list[Node]:
        return list(dict.fromkeys(use.end.node for use in self.uses if use.end.node))

    @property
    def layers(self) -> list[Node]:
        """Its readers, or for a bias that is added apart, the layers that it belongs to."""
        apart = self.verdict.role is Role.BIAS
        return [
            (apart and node.facts.kind is Kind.POINTWISE and walks.layer_before(node)) or node for node in self.readers
        ]

    @property
    def is_statistic(self) -> bool:
        """Whether it is a running mean or variance. A mean has the role of a bias, since both are reset to 0."""
        end = self.uses[0].end
        return end.node is not None and end.slot in end.node.facts.statistics

    @property
    def weight_use(self) -> Use:
        """The use whose layer gives a weight its fans."""
        return next((use for use in self.uses if use.role is self.verdict.role), self.uses[0])


class Analysis:
    """The findings on everything that a model stores, in the file's order."""

    def __init__(self, context: Context, statements: Statements | None = None, biases_apart: bool = False) -> None:
        """With `biases_apart`, a layer's bias gets its own finding where an exporter merged it with other zeros."""
        self.context = context
        self.graph = context.graph
        self.shapes = context.shapes
        self.quantization = context.quantization
        self._layer_by_bias = self._find_biases() if biases_apart else {}
        self.uses = find_uses(self.graph, self.shapes, self.quantization)
        self._policy, self._statements = Policy(self.graph, self.shapes, self.quantization), statements
        self.provenance = self._policy.provenance
        self._found: dict[Stored, list[Finding]] = {}
        self._uses = {holding.stored: self._uses_of(holding) for holding in self.graph.holdings}
        held = self._uses.items()
        # A scale is as learned as the tensor that it scales, so scales come last.
        for stored, uses in sorted(held, key=lambda entry: any(use.role is Role.CODING for use in entry[1])):
            self._found[stored] = self._findings(stored, uses)
        self.findings = [finding for stored, _ in held for finding in self._found[stored]]

    @property
    def learned(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict.learned]

    def finding(self, stored: Stored) -> Finding:
        return self._found[stored][0]

    def layout(self, use: Use) -> Layout | None:
        node = use.end.node
        seen = node.input(use.end.slot) if node and use.end.slot >= 0 else None
        return layout(node, use.end.slot, self.shapes.nominal(seen), self.shapes) if node and seen else None

    def matrix(self, finding: Finding, use: Use) -> tuple[tuple[int, ...], int] | None:
        """The shape of one matrix of a weight as it is stored, and the axis of its outputs, if that can be followed."""
        stored, found = finding.stored, self.layout(use) or finding.verdict.layout
        if not found or not use.end.node:
            return None
        if found.matrix:
            return found.matrix, 0
        path, seen = use.between, use.end.node.input(use.end.slot) if use.end.slot >= 0 else None
        shape = self.shapes.nominal(seen) if seen else (found.outputs, stored.size // found.outputs)
        axes = list(range(len(shape)))  # the stored axis behind each one that the layer sees
        if math.prod(shape) != stored.size or any(node.has(Trait.TRANSPOSES) for node in path):
            shape, axes = stored.shape, list(range(len(stored.shape)))
            if not all(node.has(Trait.KEEPS_SHAPE, Trait.TRANSPOSES) for node in path) or not seen:
                return None
            for node in path:
                axes = [axes[axis] for axis in permutation(node, len(axes))] if node.has(Trait.TRANSPOSES) else axes
        stacked = found.stacked if sorted(axes[: found.stacked]) == list(range(found.stacked)) else 0
        quantized = self.quantization.of_tensor.get(stored)
        row_values = shape[-1] * (quantized.per_value if quantized else 1)
        return (*shape[stacked:-1], row_values), axes[found.out_axis] - stacked

    def quantized_by(self, finding: Finding) -> list[Quantized]:
        """The quantized tensors that a scale or a zero point belongs to."""
        edges = ((use.end.node, use.end.slot) for use in finding.uses if use.end.node)
        return list(dict.fromkeys(quantized for edge in edges for quantized in self.quantization.of_edge.get(edge, ())))

    def _find_biases(self) -> dict[Node | None, Node]:
        """Each layer, by the node that adds its bias."""
        layers = filter(walks.has_weight, self.graph.nodes)
        return {bias.node: layer for layer in layers if (bias := find_bias(layer, self.quantization))}

    def _uses_of(self, holding: Holding) -> list[Use]:
        uses = [use for value in holding.values for use in self.uses[value]]
        for node, name in holding.attribute_of:
            uses.append(Use(role_of(node.facts, name, holding.stored.size, holding.stored.is_float), node, -1))
        return uses or [Use(Role.UNREAD, None, 0)]

    def _findings(self, stored: Stored, uses: list[Use]) -> list[Finding]:
        stated = self._statements and self._statements(stored, (use.end.node for use in uses if use.end.node))
        verdicts = [
            self._coding(stored, use, stated) if use.role is Role.CODING else self._policy.verdict(stored, use, stated)
            for use in uses
        ]
        if len(uses) == 1:
            return [Finding(stored, verdicts[0], uses)]
        groups: dict[object, Finding] = {}
        constant = stored.constant() if any(verdict.learned for verdict in verdicts) else None
        if constant is None and (learned := next((each for each in verdicts if each.learned), None)):
            # Exporters merge only fills by chance, so a reader that finds it round must yield to one that does not.
            doubted = learned._replace(role=Role.DATA, evidence="assumed", layout=None)
            verdicts = [doubted if each.evidence == "values" else each for each in verdicts]
        any_fixed = not all(verdict.learned for verdict in verdicts)
        for verdict, use in sorted(zip(verdicts, uses, strict=True), key=lambda pair: _rank(pair[0])):
            key: object
            layer = self._layer_by_bias.get(use.end.node) if verdict.learned and verdict.role is Role.BIAS else None
            if layer and constant is not None:
                key = (Role.BIAS, layer.op)
            elif any_fixed and constant is not None and self._neutral(stored, verdict, use) == constant:
                key = "fixed"  # Resetting it would change nothing.
            else:
                key = _outcome(verdict, use, constant is not None, groups)
            groups.setdefault(key, Finding(stored, verdict, [])).uses.append(use)
        return separate(list(groups.values()))

    def _owners(self, use: Use) -> list[Quantized]:
        return self.quantization.of_edge.get((use.end.node, use.end.slot), []) if use.end.node else []

    def _neutral(self, stored: Stored, verdict: Verdict, use: Use) -> float | None:
        """What it is reset to, if that is one known number."""
        if verdict.role is Role.CODING:
            return next(
                (quantized.grid.middle for quantized in self._owners(use) if stored in quantized.zero_points), None
            )
        return NEUTRAL.get(verdict.role)

    def _coding(self, stored: Stored, use: Use, stated: Stated | None) -> Verdict:
        """A scale or a zero point is as learned as what it encodes."""
        owners = self._owners(use)
        if not owners:  # Nothing shows what it encodes, so it is a factor like any other.
            return self._policy.verdict(stored, Use(Role.FACTOR, use.node, use.slot), stated)
        what = "zero point" if any(stored in quantized.zero_points for quantized in owners) else "scale"
        if what == "zero point" and all(map(is_one_sided, owners)):
            return Verdict(Role.CODING, False, "place", "the lowest level, which stands for a Relu")
        for quantized in owners:
            if quantized.tensor:
                if not self._is_learned(quantized.tensor):
                    continue
                return Verdict(Role.CODING, True, "place", f"the {what} of {quantized.tensor.name}")
            if not quantized.is_input or not all(self._is_convention(scale, quantized) for scale in quantized.scales):
                return Verdict(Role.CODING, True, "place", f"the {what} of an activation")
        if stored.absent:
            return Verdict(Role.CODING, False, "place", use.where, refusal="it has no values, and is a constant")
        return Verdict(Role.CODING, False, "place", f"the {what} of a fixed tensor or an input")

    def _is_learned(self, tensor: Stored) -> bool:
        """An exporter may have merged a quantized constant with a zero point, whose verdict is still to come."""
        uses = [use for use in self._uses[tensor] if use.role is not Role.CODING]
        if len(uses) == len(self._uses[tensor]):
            return self.finding(tensor).verdict.learned
        return not uses or any(self._policy.verdict(tensor, use, None).learned for use in uses)

    def _is_convention(self, scale: Stored, quantized: Quantized) -> bool:
        """Whether a quantized input's scale is one such as 1/255, rather than a statistic of training data."""
        stated = self._statements and self._statements(scale, ())
        if stated:
            return not stated.learned
        value = scale.constant() if quantized.quantizer else None
        if value and value != 1 and math.frexp(value)[0] == 0.5:  # Some tools round any scale to a power of two.
            return False
        return scale.size <= FEW and self._policy.constancy.is_round(scale, ALONE)


def _rank(verdict: Verdict) -> tuple[bool, int]:
    return verdict.learned, _RANK.get(verdict.role, len(_RANK) + (verdict.role is Role.DATA))


def _outcome(verdict: Verdict, use: Use, constant: bool, groups: dict[object, Finding]) -> object:
    """Readers with one outcome share a tensor."""
    if not verdict.learned:
        return "fixed"
    if verdict.role is Role.DATA:  # It asks for nothing in particular.
        return next((key for key in groups if key != "fixed"), Role.DATA)
    if verdict.role in DRAWN:  # Layers do not share a constant weight by design: an exporter merged theirs.
        return use.end.node if constant else Role.WEIGHT
    return NEUTRAL.get(verdict.role, verdict.role)


def separate(groups: list[Finding]) -> list[Finding]:
    """The first group keeps the tensor. Each other gets a copy, or joins the first if it cannot be given one."""
    if len(groups) == 1:
        return groups
    owners: dict[tuple[int, int], set[Finding]] = {}
    for group in groups:
        for hop in (hop for use in group.uses for hop in use.hops()):
            owners.setdefault(_input_key(hop), set()).add(group)
    first, *others = groups
    apart = [first]
    for group in others:
        paths = [_path_to_own_input(use, owners) for use in group.uses]
        if all(paths):
            group.copy_at = paths
            apart.append(group)
        else:
            first.uses += group.uses
            first.verdict = first.verdict if first.verdict.learned else group.verdict._replace(evidence="assumed")
    return apart


def _input_key(hop: Use) -> tuple[int, int]:
    return id(hop.node), hop.slot


def _path_to_own_input(use: Use, owners: dict[tuple[int, int], set[Finding]]) -> list[Use]:
    """The hops up to the first input that only this group goes through. A function's body is all its callers'."""
    path = []
    for hop in use.hops():
        node = hop.node
        if not node or node.call or hop.slot < 0 or (node.link and node.slot is None):
            break
        path.append(hop)
        if len(owners[_input_key(hop)]) == 1:
            return path
        if node.link:
            break
    return []
