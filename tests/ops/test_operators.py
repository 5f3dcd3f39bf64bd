"""The operator table agrees with the schemas, and no other code knows an operator's name."""

import ast
import gc

import onnx
import onnxruntime
import pytest
from checks import missing_operators
from helpers import ROOT, build, fresh, stack
from onnxruntime.capi import _pybind_state as runtime

import onnxinit
from onnxinit.ops import vendors
from onnxinit.ops.table import OPERATORS

LATEST = sorted(runtime.get_all_operator_schema(), key=lambda schema: schema.since_version)
SCHEMAS = {(schema.domain, schema.name): schema for schema in (*LATEST, *onnx.defs.get_all_schemas())}
NAMES = {name for _, name in (*SCHEMAS, *OPERATORS)}
# The calls that make a node from an operator's name
MAKERS = {"op", "pointwise", "reduce", "per_channel", "make_node", "_new"}


@pytest.mark.parametrize("key", [key for key in OPERATORS if key[0] not in vendors.ROWS], ids=".".join)
def test_a_row_names_its_inputs_as_the_schema_does(key):
    if key not in SCHEMAS:
        pytest.skip("newer than the installed onnx or ONNX Runtime")
    listed, known = list(filter(None, OPERATORS[key].input_names)), [entry.name for entry in SCHEMAS[key].inputs]
    shared = min(len(listed), len(known))
    assert listed[:shared] == known[:shared]


def test_every_operator_of_the_runtime_that_the_table_follows_has_a_row():
    missing = list(missing_operators.without_a_row())
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) > (1, 32) and missing:
        pytest.skip(f"a newer runtime adds {missing}")
    assert missing == []
    assert list(missing_operators.without_a_row(set(OPERATORS) - {("com.microsoft", "QMoE")})) == ["com.microsoft.QMoE"]


def made_here(tree):
    """The constants that only say which node to make."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            if getattr(node.func, "attr", getattr(node.func, "id", None)) in MAKERS:
                yield from (part for argument in node.args[:2] for part in choices(argument))
            yield from (keyword.value for keyword in node.keywords if keyword.arg == "op_type")
        elif isinstance(node, ast.Assign) and getattr(node.targets[0], "attr", None) == "op_type":
            yield node.value


def choices(expression):
    return [expression.body, expression.orelse] if isinstance(expression, ast.IfExp) else [expression]


def test_operator_names_stand_only_in_the_table_and_where_a_node_is_made():
    found = []
    for path in (ROOT / "onnxinit").rglob("*.py"):
        # The command line's are words for people, such as "Relu". The operators for PyTorch are a table too.
        if path.relative_to(ROOT).parts[1] not in ("ops", "cli") and not path.match("training/operators.py"):
            tree = ast.parse(path.read_text(encoding="utf-8"))
            allowed = set(made_here(tree))
            for node in (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in allowed):
                text = node.value.decode("latin-1") if isinstance(node.value, bytes) else node.value
                if isinstance(text, str) and text.split() and NAMES.issuperset(text.split()):
                    found.append(f"{path.name}:{node.lineno} {text}")
    assert found == []


@pytest.mark.parametrize("activation", ["Gelu", "Mish", "Elu", "Selu", "Softsign", "HardSwish"])
def test_a_residual_branch_may_end_in_any_activation_that_keeps_zero(activation):
    text = f"(float[2,8] x) => (float[2,8] y) {{ m = MatMul(x, w)  a = {activation}(m)  y = Add(x, a) }}"
    assert not fresh(build(text, opset=20, ir=9, w=(8, 8)), zero_residual=True)["w"].any()


def test_an_operator_is_known_by_its_domain_too():
    model = build("(float[2,8] x) => (float[2,8] y) { y = ai.onnx.ml.MatMul(x, w) }", w=(8, 8))
    assert [(row.role, row.evidence) for row in onnxinit.inspect(model).tensors] == [("other", "assumed")]


def test_the_library_leaves_the_cycle_collector_alone():
    seen = set()
    onnxinit.reinit(stack(2), verify=False, only=(name for name in ["*"] if not seen.add(gc.isenabled())))
    assert seen == {True}


def test_random_operators_draw_alike_in_every_run():
    text = "(float[8,64] x) => (float[8,64] y) { n = RandomNormalLike(x)  m = MatMul(n, w)  y = Relu(m) }"
    model = build(text, w=(64, 64))
    assert onnxinit.reinit(model, calibrate=True).model == onnxinit.reinit(model, calibrate=True).model
    assert onnxinit.relu_to_prelu(model).verification.zero_slope_change == 0
