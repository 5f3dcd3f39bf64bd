"""Look an operator up, and the few rows that stand for nothing in a file."""

from functools import cache

import onnx

from onnxinit.ops import hardware, microsoft, microsoft_attention, microsoft_quantized, ml, standard, vendors
from onnxinit.ops.facts import Kind, Operator, Trait
from onnxinit.ops.rows import row

_DOMAINS = {
    "": standard.ROWS,
    "ai.onnx.ml": ml.ROWS,
    "com.microsoft": [*microsoft.ROWS, *microsoft_attention.ROWS, *microsoft_quantized.ROWS],
    "com.microsoft.nchwc": hardware.NCHWC_ROWS,
    "com.ms.internal.nhwc": hardware.NHWC_ROWS,
}
OPERATORS = {
    (domain, each.name): each._replace(domain=domain)
    for domain, rows in (_DOMAINS | vendors.ROWS).items()
    for each in rows
}
# Floats that any operator may have, and that training never sets.
SETTING_ATTRIBUTES = {"epsilon", "momentum", "seed", "ratio", "scales", "spatial_scale", "mask_filter_value"}

# The links that carry a value across the edge of a function or a subgraph
PASSED = OPERATORS["", "Identity"]
SLICED = OPERATORS["", "SequenceAt"]  # for each step of a Scan
(EITHER,) = row("Either", Kind.MOVE, "branches", *standard.SAME)  # of an If's results
# Nothing is known of what a node that never runs does with its attributes.
(UNREACHED,) = row("?", Kind.CONTROL, "", known=False)
# A Gather of rows from a stored matrix
(LOOKUP,) = row(
    "Gather", Kind.LAYER, "data: embedding, indices: index", Trait.PICKS, Trait.PICKS_ALONG_AXIS, Trait.KEEPS_QUANTIZED,
    layout="table", tables={"indices": "data"},
)  # fmt: skip


@cache
def facts_of(domain: str, name: str, inputs: int = 1) -> Operator:
    """A standard operator with no row only computes with data. Of any other, nothing is known."""
    domain = "" if domain == "ai.onnx" else domain
    if found := OPERATORS.get((domain, name)):
        return microsoft_quantized.with_inputs(found, inputs)
    is_standard = domain in _DOMAINS and onnx.defs.has(name, domain)
    (facts,) = row("?", Kind.OTHER if is_standard else Kind.CONTROL, "", known=is_standard)
    return facts._replace(domain=domain, name=name if domain in _DOMAINS else f"{domain}.{name}")
