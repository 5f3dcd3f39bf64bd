"""A tap reports what a plain run computes, in any scope and any precision, and can replace a value."""

import numpy as np
import pytest
from helpers import build, noise

from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import UserInputs
from onnxinit.runtime.probe.graph import Tap
from onnxinit.runtime.probe.observe import observe
from onnxinit.storage.load import load
from onnxinit.structure.context import Context

X = noise(4, 8)


def observed(model, functions, x=X, before=False, **options):
    """Tap the values with these names, and return the observation and the values."""
    context = Context(load(model))
    values = {value.name: value for node in context.graph.nodes for value in node.outputs}
    taps = [Tap(values[name], function, before) for name, function in functions.items()]
    return observe(context, taps, InputMaker(context, UserInputs({"x": x})), **options), values


def peak(point):
    point.report(point.output.abs().max())


@pytest.mark.parametrize("opset", [11, 18])
def test_reports_of_several_sizes_and_types_come_back_apart(opset):
    def several(point):
        point.report(point.output.reduce("ReduceMean", (0,)), "columns", size=8)
        point.report(point.output.size(), "size")
        point.report(point.output.is_below(0).mean(), "negative")

    found, values = observed(build("(float[4,8] x) => (float[4,8] y) { y = Neg(x) }", opset=opset), {"y": several})
    np.testing.assert_allclose(found.array(values["y"], "columns"), -X.mean(0), atol=1e-6)
    assert (found.number(values["y"], "size"), found.number(values["y"], "negative")) == (32, (X > 0).mean())


def test_a_report_of_the_wrong_size_is_a_bug_and_no_wrong_number():
    model = build("(float[4,8] x) => (float[4,8] y) { y = Neg(x) }")
    with pytest.raises(ValueError, match="another size"):
        observed(model, {"y": lambda point: point.report(point.output.flatten())})


def test_a_branch_that_is_not_taken_reports_nothing():
    text = """(float[4,8] x) => (float[4,8] y) { y = If(yes) <then_branch = a () => (float[4,8] p) { p = Neg(x) },
        else_branch = b () => (float[4,8] q) { q = Exp(x) }> }"""
    found, values = observed(build(text, yes=np.True_), {"p": peak, "q": peak})
    assert (found.number(values["p"]), found.number(values["q"])) == (abs(X).max(), None)


def test_a_loop_reports_its_largest_step():
    text = """(float[4,8] x) => (float[4,8] y) { y = Loop(steps, "", x) <body = b (int64 i, bool go, float[4,8] h)
        => (bool on, float[4,8] n) { on = Identity(go)  n = Mul(h, half) }> }"""
    found, values = observed(build(text, steps=np.int64(3), half=0.5), {"n": peak})
    assert found.number(values["n"]) == abs(X).max() / 2


@pytest.mark.parametrize("before", [False, True])
def test_a_replaced_value_reaches_subgraphs_and_outputs(before):
    def triple(point):
        point.report(point.inputs[0].max())
        if before:
            point.inputs[0] = point.inputs[0] * 3
        else:
            point.output = point.output * 3

    text = """(float[4,8] x) => (float[4,8] n, float[4,8] y) { n = Neg(x)
        y = If(yes) <then_branch = a () => (float[4,8] p) { p = Abs(n) },
        else_branch = b () => (float[4,8] q) { q = Exp(n) }> }"""
    found, _ = observed(build(text, yes=np.True_), {"n": triple}, before=before)
    np.testing.assert_allclose([found.outputs["n"], found.outputs["y"]], [-3 * X, 3 * abs(X)])


def test_it_computes_in_float32_unless_it_is_exact():
    model = build("(float16[4,8] x) => (float16[4,8] y) { y = Mul(x, large) }", large=np.float16(6e4))
    fetch = {"y": lambda point: point.fetch(point.output)}
    twos = np.full((4, 8), 2, np.float16)
    wide, values = observed(model, fetch, twos)
    assert (wide.array(values["y"]) == 12e4).all()
    exact, values = observed(model, fetch, twos, exact=True)
    assert np.isinf(exact.array(values["y"])).all()
