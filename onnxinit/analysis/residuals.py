"""Find the last scale or weight of each residual branch."""

from onnxinit.analysis import places
from onnxinit.analysis.findings import Analysis, Finding
from onnxinit.analysis.graph import Node, Value
from onnxinit.analysis.operators import Kind, Role

MAX_BRANCH_NODES = 1000  # searched for the place where a branch leaves its shortcut
_CARRIERS = {Role.WEIGHT, Role.SCALE, Role.FACTOR}
_GATES = {"Sigmoid", "HardSigmoid", "Clip"}
_KEEP_ZERO = {"Relu", "LeakyRelu", "PRelu", "Gelu", "Tanh", "HardSwish"}


def branch_ends(analysis: Analysis) -> set[Finding]:
    """A sum is residual if one operand passes through more layers than the other since they parted."""
    carrier: dict[Node, Finding] = {}
    for finding in analysis.findings:
        if finding.verdict.learned and finding.verdict.role in _CARRIERS and len(finding.readers) == 1:
            carrier.setdefault(finding.readers[0], finding)
    depth: dict[Value, int] = {}
    ends = set()
    for node in analysis.graph.nodes:
        given = places.activations(node)
        deepest = max((depth.get(value, 0) for value in given), default=0)
        depth.update((value, deepest + places.has_weight(node)) for value in node.outputs if value)
        if len(given) == 2 and _is_sum(node):
            shortcut, branch = sorted(given, key=lambda value: depth.get(value, 0))
            for skip, deep in ((shortcut, branch), (branch, shortcut)):  # In `x + a(x) + b(x)`, b is no deeper.
                deeper = depth.get(deep, 0) > depth.get(skip, 0) or _is_sum(places.maker(skip))
                if deeper and (end := _last_carrier(deep, carrier)) and _descends(deep, _sources(skip), depth):
                    ends.add(end)
                    break
    return ends


def _is_sum(node: Node | None) -> bool:
    return node is not None and (node.float_op in ("Add", "Sum") or node.op.startswith("Skip"))


def _last_carrier(value: Value, carrier: dict[Node, Finding]) -> Finding | None:
    """Walk back through what keeps a zero zero: biases, rearrangements, rectifiers and gates."""
    for _ in range(2 * places.MAX_STEPS):
        node = value.producer
        if not node or node.op in ("Resize", "Upsample"):  # That is a feature pyramid's sum.
            return None
        if node in carrier:
            return carrier[node]
        given = places.activations(node)
        if node.op == "Mul" and len(given) == 2:
            given = [each for each in given if not (made := places.maker(each)) or made.op not in _GATES][:1]
        if len(given) != 1 or not (node.facts.kind is Kind.MOVE or places.is_affine(node) or node.op in _KEEP_ZERO):
            return None
        value = given[0]
    return None


def _sources(shortcut: Value) -> set[Value]:
    """The shortcut's own values, back through at most one projection."""
    found, pending = {shortcut}, [(shortcut, 0, 0)]
    for value, layers, steps in pending:
        if (node := value.producer) and steps < places.MAX_STEPS and layers + places.has_weight(node) <= 1:
            earlier = places.activations(node)
            pending += [(each, layers + places.has_weight(node), steps + 1) for each in earlier if each not in found]
            found.update(earlier)
    return found


def _descends(branch: Value, sources: set[Value], depth: dict[Value, int]) -> bool:
    floor = min(depth.get(value, 0) for value in sources)
    seen, pending = {branch}, [branch]
    for value in pending:
        if value in sources:
            return value is not branch
        if value.producer and depth.get(value, 0) >= floor and len(pending) < MAX_BRANCH_NODES:
            earlier = [each for each in places.activations(value.producer) if each not in seen]
            seen.update(earlier)
            pending += earlier
    return False
