"""Give every stored value of a model its verdict, or one for each group of readers that disagree."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from onnxinit.analysis import places
from onnxinit.analysis.codes import Codes, Quantization
from onnxinit.analysis.graph import Graph, Holding, Node
from onnxinit.analysis.index import index
from onnxinit.analysis.judge import Judge, Verdict, where
from onnxinit.analysis.operators import DRAWN, Kind, Role
from onnxinit.analysis.scalars import evident
from onnxinit.analysis.shapes import Shapes
from onnxinit.analysis.stored import Stored
from onnxinit.analysis.uses import ONES, ZEROS, Use, find_uses
from onnxinit.storage.model import Model

NEUTRAL = dict.fromkeys(ZEROS, 0.0) | dict.fromkeys(ONES, 1.0) | {Role.DECAY: -1.0}
# Of verdicts that share a tensor, the first of these leads.
_RANK = {role: rank for rank, role in enumerate((Role.OPAQUE, Role.WEIGHT, Role.EMBEDDING, Role.VARIANCE))}
Forced = Callable[[Stored, Iterable[Node]], bool]


@dataclass(eq=False)
class Finding:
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
            (apart and node.facts.kind is Kind.POINTWISE and places.layer_before(node)) or node for node in self.readers
        ]

    @property
    def weight_use(self) -> Use:
        """The use whose layer gives a weight its fans."""
        return next((use for use in self.uses if use.role is self.verdict.role), self.uses[0])


class Analysis:
    def __init__(self, model: Model, forced: Forced | None = None) -> None:
        self.graph: Graph = index(model)
        self.shapes, self.quantization = Shapes(self.graph), Quantization(self.graph)
        self.uses = find_uses(self.graph, self.shapes, self.quantization)
        self._judge, self._forced = Judge(self.graph, self.shapes, self.quantization), forced
        self._found: dict[Stored, list[Finding]] = {}
        held = [(holding.stored, self._uses_of(holding)) for holding in self.graph.holdings]
        # A scale is as learned as the tensor that it scales, so scales come last.
        for stored, uses in sorted(held, key=lambda entry: any(use.role is Role.CODING for use in entry[1])):
            self._found[stored] = self._findings(stored, uses)
        self.findings = [finding for stored, _ in held for finding in self._found[stored]]

    def finding(self, stored: Stored) -> Finding:
        return self._found[stored][0]

    def codes_of(self, finding: Finding) -> list[Codes]:
        """The quantized tensors that a scale or a zero point belongs to."""
        edges = ((use.end.node, use.end.slot) for use in finding.uses if use.end.node)
        return list(dict.fromkeys(codes for edge in edges for codes in self.quantization.of_edge.get(edge, ())))

    def _uses_of(self, holding: Holding) -> list[Use]:
        uses = [use for value in holding.values for use in self.uses[value]]
        for node, name in holding.attribute_of:
            unknown = Role.OPAQUE if holding.stored.dtype.kind == "O" else Role.DATA
            uses.append(Use(node.facts.attributes.get(name, Role.SETTING if node.facts.known else unknown), node, -1))
        return uses or [Use(Role.UNREAD, None, 0)]

    def _findings(self, stored: Stored, uses: list[Use]) -> list[Finding]:
        forced = bool(self._forced and self._forced(stored, (use.end.node for use in uses if use.end.node)))
        verdicts = [
            self._coding(stored, use) if use.role is Role.CODING else self._judge.verdict(stored, use, forced)
            for use in uses
        ]
        if len(uses) == 1:
            return [Finding(stored, verdicts[0], uses)]
        groups: dict[object, Finding] = {}
        constant = stored.constant() if any(verdict.learned for verdict in verdicts) else None
        any_fixed = not all(verdict.learned for verdict in verdicts)
        for verdict, use in sorted(zip(verdicts, uses, strict=True), key=lambda pair: _rank(pair[0])):
            needless = any_fixed and constant is not None and NEUTRAL.get(verdict.role) == constant
            key = "fixed" if needless else _outcome(verdict, use, constant is not None, groups)
            groups.setdefault(key, Finding(stored, verdict, [])).uses.append(use)
        return _separate(list(groups.values()))

    def _coding(self, stored: Stored, use: Use) -> Verdict:
        owners = self.quantization.of_edge.get((use.end.node, use.end.slot), []) if use.end.node else []
        what = "zero point" if any(stored in codes.zero_points for codes in owners) else "scale"
        for codes in owners:
            if codes.tensor:
                if codes.tensor in self._found and not self.finding(codes.tensor).verdict.learned:
                    continue
                return Verdict(Role.CODING, True, f"the {what} of {codes.tensor.name}")
            if codes.quantizer or not all(map(self._is_convention, codes.scales)):
                return Verdict(Role.CODING, True, f"the {what} of an activation")
        if stored.absent:
            return Verdict(Role.CODING, False, where(use), refusal="it has no values, and is a constant")
        return Verdict(Role.CODING, False, f"the {what} of a fixed tensor or an input")

    def _is_convention(self, scale: Stored) -> bool:
        """Whether a quantized input's scale is one such as 1/255, rather than a statistic of training data."""
        forced = self._forced and self._forced(scale, ())
        return not forced and not scale.absent and bool(evident(scale.read()).all())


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


def _separate(groups: list[Finding]) -> list[Finding]:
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
            first.verdict = first.verdict if first.verdict.learned else group.verdict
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
