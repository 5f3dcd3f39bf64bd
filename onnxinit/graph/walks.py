"""Walk the graph, to find what surrounds a node: the layer before it, or the softmax or the rectifier after it."""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator

from onnxinit.graph.nodes import Node, Value, moved_from, origin, readers
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import DRAWN, Kind, Role, Trait

MAX_STEPS = 8  # how far a neighbour can be
MAX_NEIGHBOURS = 32  # keeps a search short where one value has thousands of readers
MAX_SEARCHED = 1000  # for a search that each layer makes over its whole block, so that the time stays linear


def walk[Item: Hashable](
    first: Iterable[Item],
    step: Callable[[Item], Iterable[Item]],
    max_steps: float = math.inf,
    max_items: float = math.inf,
) -> Iterator[Item]:
    """Yield the first items, then those that `step` leads to from them, and so on: breadth first, and each once.

    Every search of the graph is this walk. The first items count as one step.
    """
    seen: set[Item] = set()
    reached, steps = first, 1
    while True:
        frontier = []
        for item in reached:
            if item not in seen:
                if len(seen) >= max_items:
                    return
                seen.add(item)
                frontier.append(item)
                yield item
        if not frontier or steps >= max_steps:
            return
        reached = [following for item in frontier for following in step(item)]
        steps += 1


def has_weight(node: Node) -> bool:
    """Whether it is a layer with a stored weight, which a product of two activations is not."""
    if node.facts.kind is not Kind.LAYER or (node.output and node.output.static):
        return False
    return any(value and value.bulk and node.facts.role(slot) in DRAWN for slot, value in enumerate(node.inputs))


def activations(node: Node) -> list[Value]:
    return [value for value in node.operands() if not value.static]


def computing(values: Iterable[Value | None]) -> list[Node]:
    """The nodes that compute those of these values that are activations."""
    return [value.producer for value in values if value and value.producer and not value.static]


def maker(value: Value) -> Node | None:
    """Return the node that computed these values, before any rearranging."""
    *_, first = moved_from(value)
    return first.producer


def upstream(node: Node) -> Iterator[Node]:
    """Yield the nodes before this one, for as long as each only scales or shifts one activation."""

    def step(later: Node) -> list[Node]:
        return _only_maker(later) if is_affine(later) else []

    return walk(_only_maker(node), step, MAX_STEPS)


def _only_maker(node: Node) -> list[Node]:
    given = activations(node)
    before = maker(given[0]) if len(given) == 1 else None
    return [before] if before else []


def moves(node: Node) -> bool:
    return node.facts.kind is Kind.MOVE


def is_affine(node: Node) -> bool:
    return Trait.AFFINE in node.facts.traits


def layer_before(node: Node) -> Node | None:
    return next(filter(has_weight, upstream(node)), None)


def follows_layers(node: Node) -> bool:
    """Whether it scales or shifts a layer's output, or a sum of such, as in the gates of a recurrent cell."""
    *_, first = node, *upstream(node)
    terms = [maker(value) for value in activations(first)] if first.has(Trait.ADDS) else []
    is_sum = len(terms) > 1 and all(term and (has_weight(term) or layer_before(term)) for term in terms)
    return is_sum or layer_before(node) is not None


def follows_norm(node: Node) -> bool:
    """Whether it scales or shifts a norm's output, be that one operator or a division by a root."""
    for before in upstream(node):
        made = [maker(value) for value in activations(before)] if is_affine(before) else []
        if _is_inverse_root(before) or before.facts.kind is Kind.NORM or any(root and _is_root(root) for root in made):
            return True
    return False


def _is_root(node: Node) -> bool:
    """Whether it takes a root, or only scales or inverts one."""

    def step(later: Node) -> list[Node]:
        return _only_maker(later) if is_affine(later) or later.facts.power == -1 else []

    return any(each.has(Trait.ROOT) for each in walk([node], step, MAX_STEPS))


def _is_inverse_root(node: Node) -> bool:
    """Keras multiplies a norm's scale with that, and only then with the values."""
    return node.facts.power == -1 and _is_root(node)


def on_input(node: Node) -> bool:
    """Whether it scales or shifts a graph input that nothing else has touched."""
    *_, first = node, *upstream(node)
    given = activations(first)
    return is_affine(first) and len(given) == 1 and maker(given[0]) is None


def normalizes_input(node: Node) -> bool:
    """Whether it scales, shifts or norms a graph input, with at most other scales and shifts before it."""
    if node.facts.kind is not Kind.NORM:
        return on_input(node)
    given = activations(node)
    if len(given) != 1:
        return False
    before = maker(given[0])
    return before is None or on_input(before)


def affine_partner(node: Node) -> Stored | None:
    """Return the stored shift that follows this scale, or the stored scale that comes before this shift."""
    is_scale = node.facts.role(0) is Role.FACTOR
    others = (reader for reader, _ in readers(node.output, 1)) if is_scale else upstream(node)
    other = next(others, None)
    if not is_affine(node) or not other or not is_affine(other) or other.facts.role(0) is node.facts.role(0):
        return None
    return next(filter(None, map(origin, other.operands())), None)


def names_classes(node: Node) -> bool:
    """Whether it turns a predicted class's number into an output of the model, by way of a stored table."""
    numbers = [*moved_from(given)][-1].producer if (given := node.inputs[-1] if node.inputs else None) else None
    if not node.has(Trait.PICKS) or not numbers or not numbers.has(Trait.PREDICTS):
        return False
    return any(each.output and each.output.is_output for each in (node, *filter(moves, downstream(node.output, moves))))


def downstream(value: Value | None, through: Callable[[Node], bool]) -> Iterator[Node]:
    """Yield the nearest readers of a value, nearest first, looking past those that `through` accepts."""

    def step(node: Node) -> list[Node]:
        return _reading_nodes(node.output) if through(node) else []

    return walk(_reading_nodes(value), step, MAX_STEPS, MAX_NEIGHBOURS)


def _reading_nodes(value: Value | None) -> list[Node]:
    return [node for node, _ in readers(value, MAX_NEIGHBOURS)]


def only_readers(value: Value | None) -> Iterator[tuple[Node, int]]:
    """Yield a value's only reader, then the only reader of that one's output, and so on, each with its input."""

    def only_reader(read: Value | None) -> list[tuple[Node, int]]:
        found = readers(read)
        return found if len(found) == 1 else []

    return walk(only_reader(value), lambda edge: only_reader(edge[0].output), MAX_STEPS)


def feeds_softmax(node: Node) -> bool:
    def through(reader: Node) -> bool:
        is_scores = reader.has(Trait.CONTRACTS) and not has_weight(reader)
        return moves(reader) or is_affine(reader) or is_scores

    return any(reader.has(Trait.SOFTMAX) for reader in (node, *downstream(node.output, through)))


def feeds_exponential(value: Value) -> bool:
    after = downstream(value, lambda node: moves(node) or node.has(Trait.ADDS))
    return any(node.has(Trait.EXPONENTIAL) for node in after)


def activation_after(layer: Node) -> Node | None:
    """Return the first rectifier that a layer feeds, past its bias, its norm, pooling and a residual sum."""

    def through(node: Node) -> bool:
        return node.facts.kind in (Kind.MOVE, Kind.NORM, Kind.POOL) or is_affine(node)

    return next((node for node in downstream(layer.output, through) if node.has(Trait.RECTIFIES, Trait.LEAKS)), None)


def convolution_of_product(node: Node) -> Node | None:
    """Return the convolution whose kernel this product becomes, as StyleGAN's is a weight times a style."""
    reached = {node.output}
    for reader in downstream(node.output, lambda reader: moves(reader) or is_affine(reader)):
        if reader.facts.layout == "conv" and reader.input(1) in reached:
            return reader
        reached.add(reader.output)
    return None


def is_decay_rate(node: Node) -> bool:
    """Whether its stored factor is the A of a state space model's exp(A * softplus(dt)), which must be negative."""
    makers = [made for made in map(maker, activations(node)) if made]
    # PyTorch's Softplus is a Where that passes large inputs through.
    makers += [inner for made in makers if made.has(Trait.CHOOSES) for inner in map(maker, activations(made)) if inner]
    if not any(made.has(Trait.SOFTPLUS) for made in makers):
        return False
    after = downstream(node.output, lambda reader: moves(reader) or reader.has(Trait.ACCUMULATES, Trait.SUBTRACTS))
    return any(reader.has(Trait.EXPONENTIAL) for reader in after)


def is_half_of_prelu(relu: Node) -> bool:
    """Whether it is either Relu of `relu(x) + k * relu(-x)`, as Keras spells a PReLU out."""
    given = relu.input(0)
    if given and given.producer and given.producer.has(Trait.NEGATES):
        given = given.producer.input(0)
    after = [node for node, _ in readers(given, MAX_NEIGHBOURS)]
    negated = (node for negation in after if negation.has(Trait.NEGATES) for node, _ in readers(negation.output, 1))
    scaled = (node for half in negated if half.has(Trait.RECTIFIES) for node, _ in readers(half.output, 1))
    is_scaled = any(node.has(Trait.MULTIPLIES) and len(activations(node)) == 1 for node in scaled)
    return is_scaled and any(node.has(Trait.RECTIFIES) for node in after)


def slope_sign(product: Node) -> int | None:
    """If its stored factor is the k of a spelled-out PReLU, return the sign that makes k a slope."""
    relu = next((value.producer for value in activations(product)), None)
    negation = relu.inputs[0].producer if relu and relu.has(Trait.RECTIFIES) and relu.inputs[0] else None
    if not relu or not negation or not negation.has(Trait.NEGATES) or not is_half_of_prelu(relu):
        return None
    return 1 if any(node.has(Trait.SUBTRACTS, Trait.NEGATES) for node, _ in readers(product.output, 1)) else -1


def last_of(nodes: list[Node], layers: Container[Node]) -> list[Node]:
    """The layers whose values reach no other of them."""
    reaching: set[Value | None] = set()
    last = []
    for node in reversed(nodes):
        reaches = not reaching.isdisjoint(filter(None, node.outputs))
        if node in layers and not reaches:
            last.append(node)
        if reaches or node in layers:
            reaching.update(each for slot, each in enumerate(node.inputs) if node.facts.role(slot) is not Role.SHAPE)
    return last[::-1]
