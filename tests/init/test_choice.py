"""--only, --keep, --op-type and --learned."""

import numpy as np
import pytest
from helpers import arrays, build, conv_relu, fresh, noise

import onnxinit

MODEL = build(
    """(float[1,4,1,1] x) => (float[1,3] y) { [stem] c = Conv(x, cw, cb)  n = BatchNormalization(c, g, b, m, v)
    f = Flatten(n)  [head] p = MatMul(f, hw)  a = Add(p, hb)  y = Mul(a, half) }""",
    **dict.fromkeys(("cb", "g", "b", "m", "v"), (8,)),
    cw=(8, 4, 1, 1),
    hw=(8, 3),
    hb=(3,),
    half=0.5,
)
NORM = {"g", "b", "m", "v"}


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"only": "head"}, {"hw", "hb"}),
        ({"only": ["hw"]}, {"hw", "hb"}),
        ({"only": "?b"}, {"cb", "hb"}),
        ({"keep": "st*"}, {"hw", "hb", *NORM}),
        ({"only": "head", "keep": "hb"}, {"hw"}),
        ({"op_types": "conv, MatMul"}, {"cw", "cb", "hw", "hb"}),
        ({"op_types": "Conv,Gemm"}, {"cw", "cb"}),
        ({"op_types": ["BatchNormalization"]}, NORM),
        ({"learned": "half"}, {"cw", "cb", "hw", "hb", "half", *NORM}),
    ],
)
def test_choice(options, changed):
    before, result = arrays(MODEL), onnxinit.reinit(MODEL, **options)
    assert {
        name for name, values in arrays(result.model).items() if not np.array_equal(values, before[name])
    } == changed
    assert result.learned_remaining == sum(before[name].size for name in before.keys() - changed - {"half"})


def test_a_draw_does_not_depend_on_what_else_is_chosen():
    np.testing.assert_array_equal(fresh(MODEL, only="head")["hw"], fresh(MODEL)["hw"])


@pytest.mark.parametrize("option", ["only", "keep", "op_types", "learned"])
def test_a_pattern_that_matches_nothing_is_an_error(option):
    with pytest.raises(onnxinit.OnnxInitError, match="'haed'` matches nothing"):
        onnxinit.reinit(MODEL, **{option: "haed"})


def test_a_name_with_brackets_matches_itself():
    model = build('(float[1,4] x) => (float[1,4] y) { y = MatMul(x, "w[0]") }', **{"w[0]": (4, 4)})
    assert abs(fresh(model, only="w[0]")["w[0]"]).max() < 1


def test_nothing_to_change():
    with pytest.raises(onnxinit.OnnxInitError, match="Nothing to change"):
        onnxinit.reinit(MODEL, keep="*")


@pytest.mark.parametrize("empty", [{"only": []}, {"only": ()}, {"only": iter([])}, {"op_types": []}, {"op_types": ","}])
def test_an_empty_choice_is_not_everything(empty):
    for command in (onnxinit.reinit, onnxinit.strip, onnxinit.relu_to_prelu, onnxinit.inspect, onnxinit.trainable):
        with pytest.raises(onnxinit.OnnxInitError, match="is empty, so nothing is chosen"):
            command(conv_relu(), **empty)


@pytest.mark.parametrize("name", ["table", "head"])
@pytest.mark.parametrize("option", ["keep", "only"])
def test_a_tied_weight_is_chosen_or_kept_as_one(option, name):
    text = "(int64[3] i) => (float[3,50] y) { e = Gather(table, i)  m = MatMul(e, w)  y = MatMul(m, head) }"
    after = fresh(build(text, table=noise(50, 16), w=(16, 16), head=noise(50, 16).T.copy()), **{option: name})
    assert np.array_equal(after["table"].T, after["head"])
    assert np.array_equal(after["table"], noise(50, 16)) == (option == "keep")
