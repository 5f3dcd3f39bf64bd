"""The verdict on one use of one stored value. Keeping needs evidence that bounds what the value can reveal.

`Policy._decide` asks, in order: the user, the operator, and then for a few numbers or for a table, whatever can
vouch for them. What nothing vouches for is replaced. docs/replaced.md has the same order as a table.
"""

from collections import Counter
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from onnxinit.constants.curves import MIN_RUN
from onnxinit.constants.round_numbers import ALONE, FEW, LIKELY, SUPPORTED, distinct
from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, origin
from onnxinit.graph.records import Provenance, find_provenance, is_module_state, signature_of
from onnxinit.graph.shapes import Shapes
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import DRAWN, Kind, Role, Trait
from onnxinit.results.rewrites import Evidence
from onnxinit.structure.biases import find_bias
from onnxinit.structure.constancy import LABELS, Constancy, Proof
from onnxinit.structure.layouts import Layout, layout
from onnxinit.structure.quantization import Quantization
from onnxinit.verdicts import fresh
from onnxinit.verdicts.places import (
    Place,
    Slot,
    has_columns_selected,
    may_be_constant,
    place_of,
    usually_holds_a_constant,
)
from onnxinit.verdicts.uses import Use

# Beyond so many, round numbers in these places are a rounded parameter, or ratios of counts. Up to it they are box
# deviations, image statistics or a switch.
MOST_LEVELS = {Slot.WEIGHT: 4, Slot.BESIDE_LAYER: 4, Slot.LOOKED_UP: 2}
MANY_READERS = 4  # of one half-precision number, which trained numbers do not have by chance
# The odds for a recorded parameter. Closed forms pass, since a record also names those that only lent their shape.
FROZEN = 2e-4
MAX_EPSILON = 1e-4
MAX_SUMMED = 1 << 20  # values that are read to see whether they are all the same
_SURE_ROLES = (Role.OPAQUE, Role.VOCABULARY, Role.UNREAD, Role.STEP, Role.GROUPS)
_NO_GRADIENT = (Provenance.CODE, Provenance.UNSAVED, Provenance.BUFFER)
INPUT_STATISTICS = "it normalizes the input, so it most likely came from the training data"
MAX_UNREAD_INTEGER = 64  # A larger lone one may count training steps.


class Verdict(NamedTuple):
    """Whether a value is learned, on what evidence, and what it is to become."""

    role: Role
    learned: bool
    evidence: Evidence
    reason: str
    unproven: int = 0  # numbers that it keeps on the evidence's word alone
    layout: Layout | None = None
    refusal: str | None = None  # why it cannot be given fresh values


class Stated(NamedTuple):
    """What `--learned` or the file's recipe says of a value."""

    learned: bool
    evidence: Evidence | None  # None leaves it to the place and the values to say how sure that is


class Policy:
    def __init__(self, graph: Graph, shapes: Shapes, quantization: Quantization) -> None:
        self.graph, self.shapes, self.quantization = graph, shapes, quantization
        self.constancy = Constancy(graph, quantization)
        self.provenance = find_provenance(graph)
        self._is_selected_from = cache(lambda data: has_columns_selected(data, shapes))
        self._head = cache(lambda stored: stored.read(0, 2))  # A tensor may have thousands of readers.

    def verdict(self, stored: Stored, use: Use, stated: Stated | None) -> Verdict:
        place, quantized = (
            place_of(stored, use, self.shapes, self._is_selected_from),
            self.quantization.of_tensor.get(stored),
        )
        is_real = stored.is_float or quantized is not None
        if stored.absent and not stated and may_be_constant(stored, use, place, is_real):
            doubt = "may be a constant"
            return Verdict(place.role, False, "assumed", doubt, refusal=f"it has no values, and {doubt}")
        if proof := self._decide(stored, use, place, stated):
            role = place.role if is_real or place.role is Role.UNREAD else Role.SETTING
            return Verdict(Role.LABEL if proof is LABELS else role, False, *proof)
        role, refusal = fresh.role_to_fill(stored, use, place.role, quantized)
        if role is Role.INDEX and stored.size > 1 and fresh.indexed_length(use, self.shapes):
            role = Role.ORDER
        evidence = (stated and stated.evidence) or self._against(stored, use, place)
        reason = INPUT_STATISTICS if evidence == "assumed" and _is_input_statistic(stored, use) else use.where
        return Verdict(role, True, evidence, reason, layout=place.layout, refusal=refusal)

    def _decide(self, stored: Stored, use: Use, place: Place, stated: Stated | None) -> Proof | None:
        """Return why the value is kept, or None if it is not."""
        if not stored.size:
            return Proof("place", "empty")
        if stated:
            return None if stated.learned else self._as_before(stored)
        if stored.absent or place.role in (Role.OPAQUE, Role.FEATURES):
            return None
        if stored.is_text or place.role in (Role.VOCABULARY, Role.LABEL):
            return self._words(stored, place)
        if place.slot is Slot.NORM:
            return self._in_a_parameter_s_place(stored, use, place)
        if not stored.is_float and stored not in self.quantization.of_tensor and stored.size <= FEW:
            return self._few_integers(stored, use, place)
        if self._is_untrained(stored, place):
            return self._in_a_parameter_s_place(stored, use, place)
        if stored.size > FEW:
            return self.constancy.proof(stored) or self._formula_on_a_word(stored)
        return self._few_numbers(stored, use, place) or self._numbers_from_code(stored, use, place)

    def _as_before(self, stored: Stored) -> Proof:
        unproven: int | None
        if stored.size <= FEW:
            unproven = self.constancy.count_long_numbers(stored)
        else:
            unproven = 0 if self.constancy.proof(stored) else self.constancy.leftover(stored)
        return Proof("exporter", "kept by an earlier command", stored.size if unproven is None else unproven)

    def _in_a_parameter_s_place(self, stored: Stored, use: Use, place: Place) -> Proof | None:
        """Parameters start as plain values too, so here the values and the exporter must agree."""
        if self.provenance.get(stored) is not Provenance.CODE:
            return None
        if self.constancy.proof(stored):
            return Proof("exporter", "a formula, from the model's code")
        if place.slot is Slot.NORM:
            return None
        return self._numbers_from_code(stored, use, place) if stored.size <= FEW else self._formula_on_a_word(stored)

    def _formula_on_a_word(self, stored: Stored) -> Proof | None:
        """If formulas explain all of a table but a few numbers, the exporter or the schema may vouch for those."""
        provenance = self.provenance.get(stored)
        if provenance in _NO_GRADIENT:
            word = Proof("exporter", "a formula, and no parameter")
        elif provenance is not Provenance.PARAMETER and Role.FORMULA in self.constancy.roles(stored):
            word = Proof("place", "a formula by its operator's schema")
        else:
            return None
        count = self.constancy.leftover(stored)
        if count is None or (provenance is Provenance.BUFFER and self.constancy.is_broadcast_of_few(stored)):
            return None
        return word._replace(unproven=count)

    def _numbers_from_code(self, stored: Stored, use: Use, place: Place) -> Proof | None:
        node = use.end.node
        is_scale = place.role is Role.STEP or (node and not node.facts.known)  # A quantizer writes its scales as code.
        if self.provenance.get(stored) is not Provenance.CODE or is_scale:
            return None
        return Proof("exporter", "written in the model's code", self.constancy.count_long_numbers(stored))

    def _words(self, stored: Stored, place: Place) -> Proof | None:
        """Words and categories come from the training data, unless they name the classes or merely count."""
        if self.constancy.is_labels(stored):
            return LABELS
        values = stored.read()
        if stored.is_text and stored.size == 1 and not values[0].decode(errors="replace")[:1].isalnum():
            return Proof("values", "a marker or a separator")
        if not stored.is_text and len(values) == 1 and (np.isnan(values[0]) or values[0] in (-1, 0, 1)):
            return Proof("values", "a marker")
        if not stored.is_text and len(values) > 1 and (np.isnan(values).all() or (np.diff(values) == 1).all()):
            return Proof("values", "a count")
        return self.constancy.proof(stored) if stored.size > FEW else None

    def _few_integers(self, stored: Stored, use: Use, place: Place) -> Proof | None:
        if place.slot is Slot.BESIDE_LAYER and stored.bits == 32:  # the bias of an integer product
            return None
        if place.role is Role.UNREAD and not stored.shape and MAX_UNREAD_INTEGER < stored.read()[0] < 2**31 - 1:
            return None
        if place.role is Role.DATA and self.constancy.is_labels(stored):
            return LABELS
        if place.role in (Role.INDEX, Role.DATA) and self._may_be_fitted(stored):
            return None
        return Proof("place", f"a few integers: {use.where}")

    def _may_be_fitted(self, stored: Stored) -> bool:
        """A model saves the indices that it has fitted, as a tree does. It also saves positions, in even steps."""
        if not is_module_state(stored, self.provenance.get(stored)):
            return False
        values = stored.read().astype(np.int64)
        steps = np.diff(values)
        if len(values) >= MIN_RUN:
            return bool((steps != steps[0]).any())
        return bool(values[0] or (steps > 1).any())

    def _few_numbers(self, stored: Stored, use: Use, place: Place) -> Proof | None:
        provenance = self.provenance.get(stored)
        if place.slot is Slot.SETTING and provenance is not Provenance.PARAMETER:
            return Proof("place", f"a setting: {use.where}")
        if stored.size == 1 and provenance is not Provenance.PARAMETER and self._is_epsilon(stored, use):
            return Proof("place", "an epsilon")
        if place.slot in MOST_LEVELS and len(distinct(stored.read())) > MOST_LEVELS[place.slot]:
            return Proof("values", "a count") if (np.diff(stored.read()) == 1).all() else None
        is_varied_parameter = provenance is Provenance.PARAMETER and stored.constant() is None
        if not is_varied_parameter and self.constancy.is_round(stored, self._odds(stored, use, provenance)):
            return Proof("values", "a round number" if stored.size == 1 else "a few round numbers")
        return self.constancy.proof(stored) if stored.size > 2 and stored.bits > 16 else None

    def _is_epsilon(self, stored: Stored, use: Use) -> bool:
        """A tiny number that keeps a root or a logarithm off zero is a setting, however it was computed."""
        node, guarded = use.end.node, (Trait.ROOT, Trait.NEEDS_POSITIVE)
        if not node or not stored.is_float or not 0 < stored.read()[0] < MAX_EPSILON:
            return False
        return any(reader.has(*guarded) for reader in walks.downstream(node.output, walks.moves))

    def _odds(self, stored: Stored, use: Use, provenance: Provenance | None) -> float:
        """In half precision a trained number is often round by chance, so its neighbours are asked too."""
        node = use.end.node
        if provenance is Provenance.PARAMETER:
            return 0 if stored.bits == 16 else FROZEN
        if stored.bits != 16 or not node:
            return ALONE
        before = next(walks.upstream(node), None)
        if stored.size > 1 and use.role is Role.ADDEND and before and walks.has_weight(before):  # most likely its bias
            return FROZEN
        partner = walks.affine_partner(node)
        if partner and partner.size == 1 and not self.constancy.is_round(partner, SUPPORTED):
            return 0
        if self._half_readers[stored.read().tobytes()] >= MANY_READERS:
            return LIKELY
        return SUPPORTED if usually_holds_a_constant(node) else ALONE

    @cached_property
    def _half_readers(self) -> Counter[bytes]:
        readers = Counter[bytes]()
        for stored, values, _ in self.graph.holdings:
            if stored.size <= FEW and stored.bits == 16 and not stored.absent:
                readers[stored.read().tobytes()] += sum(len(value.readers) for value in values)
        return readers

    def _is_untrained(self, stored: Stored, place: Place) -> bool:
        """One value throughout a parameter's place is how it started, unless it is a weight that sums or averages."""
        if place.slot not in (Slot.WEIGHT, Slot.BESIDE_LAYER):
            return False
        head = self._head(stored)
        if head[0] == head[-1] and stored.size > MAX_SUMMED:
            return self.constancy.seems_empty(stored)
        if head[0] != head[-1] or (fill := stored.constant()) is None:
            return False
        sums = place.role is Role.WEIGHT and stored.is_float and (stored.is_vector or stored.shape[1] == 1)
        return not (sums and fill)

    def _against(self, stored: Stored, use: Use, place: Place) -> Evidence:
        """Return what speaks for replacing a value that nothing vouches for."""
        provenance = self.provenance.get(stored)
        if place.role is Role.FEATURES and not stored.absent:  # A list of columns that someone typed looks the same.
            return "place" if np.array_equal(stored.read(), np.arange(stored.size)) else "assumed"
        if place.slot is Slot.NORM and self._shifts_a_formula(stored, use):
            return "assumed"
        if place.slot is Slot.NORM or place.role in _SURE_ROLES or stored.absent:
            return "exporter" if provenance is Provenance.PARAMETER else "place"
        if provenance is Provenance.CODE or (provenance in _NO_GRADIENT and place.slot is not Slot.BESIDE_LAYER):
            return "assumed"
        if provenance is Provenance.PARAMETER and stored.size == 1 and self.constancy.is_round(stored, ALONE):
            return "assumed"
        is_neutral = place.slot is Slot.BESIDE_LAYER and stored.constant() in (0, 1)
        if not is_neutral and self.constancy.is_doubtful(stored) and not self._is_attention_bias(stored, use):
            return "assumed"
        if provenance is Provenance.PARAMETER:
            return "exporter"
        if _is_input_statistic(stored, use):  # They came from data, and yet a pipeline may have them as constants.
            return "assumed"
        if provenance is Provenance.STATE and stored.is_float and self._seems_a_parameter(stored, use, place):
            return "exporter"
        if place.slot in (Slot.WEIGHT, Slot.BESIDE_LAYER) or self._is_pair(stored, use) or self._is_lone_bias(use):
            return "place"
        return "place" if self._is_added_noise(stored, use) else "assumed"

    def _seems_a_parameter(self, stored: Stored, use: Use, place: Place) -> bool:
        """For saved state. Nobody keeps a constant as its logarithm, and a lone bound is most often a buffer."""
        if stored.size > FEW or (place.role is Role.STATE and stored.size > 1):
            return True
        bounds = (hop.node.has(Trait.TAKES_LARGER, Trait.TAKES_SMALLER) for hop in use.hops() if hop.node)
        if stored.size == 1 and any(bounds):
            return False
        # The legacy exporter saves it under a module's attribute. Dynamo names what it folds like that too.
        return is_module_state(stored, Provenance.STATE) and not signature_of(self.graph)

    def _shifts_a_formula(self, stored: Stored, use: Use) -> bool:
        """Whether it is the bias of a layer whose weight is kept, as where a convolution subtracts the mean colour."""
        node = use.end.node
        if not node or not walks.has_weight(node) or stored.absent or stored.constant() == 0:
            return False
        weights = [origin(value) for slot, value in enumerate(node.inputs) if node.facts.role(slot) in DRAWN]
        return all(
            each and each.size > FEW and self.constancy.proof(each) and each.constant() is None for each in weights
        )

    def _is_attention_bias(self, stored: Stored, use: Use) -> bool:
        """A learned bias for each distance repeats along the diagonals. So does ALiBi, but that is no noise."""
        node = use.end.node
        return bool(node and self._is_added_noise(stored, use) and walks.feeds_softmax(node))

    def _is_added_noise(self, stored: Stored, use: Use) -> bool:
        """Whether it is a table of noise that is added to a product, as a position table or a bias for each head is."""
        node = use.end.node
        if not node or use.role is not Role.ADDEND:
            return False
        return any(each.facts.kind is Kind.LAYER for each in walks.upstream(node)) and self.constancy.is_noise(stored)

    def _is_lone_bias(self, use: Use) -> bool:
        """Whether it is added to the output of a layer of one unit, which has no bias of its own."""
        node = use.end.node
        layer = walks.layer_before(node) if node and use.role is Role.ADDEND else None
        bias = find_bias(layer, self.quantization) if layer else None
        if not layer or not bias or bias.node is not node:
            return False
        for slot, weight in enumerate(layer.inputs):
            if weight and weight.bulk and layer.facts.role(slot) in DRAWN:
                found = layout(layer, slot, self.shapes.nominal(weight), self.shapes)
                return found is not None and found.outputs == 1
        return False

    def _is_pair(self, stored: Stored, use: Use) -> bool:
        """Whether it is one of a scale and a shift, neither round, somewhere past the input: a norm, folded."""
        node = use.end.node
        partner = walks.affine_partner(node) if node and not walks.on_input(node) else None
        if not partner or partner.shape != stored.shape:
            return False
        return not (self.constancy.proof(partner) if partner.size > FEW else self.constancy.is_round(partner, ALONE))


def _is_input_statistic(stored: Stored, use: Use) -> bool:
    """Whether it has a number for each feature or pixel of an input, to subtract, divide by, or scale and shift."""
    node = use.end.node
    if not node or not stored.is_float or stored.size == 1 or not walks.on_input(node):
        return False
    if any(each.has(Trait.SUBTRACTS, Trait.DIVIDES) for each in (node, *walks.upstream(node))):
        return stored.is_vector or node.has(Trait.SUBTRACTS, Trait.DIVIDES)
    return stored.is_vector and walks.affine_partner(node) is not None
