"""The graph is cut to the fewest nodes that fail, and every candidate is valid."""

import re

import numpy as np
import onnx
import pytest
from failing import all_nodes, chain, lacks, outputs_of, reduced
from helpers import build, noise, run, save

import onnxinit


def test_one_operator_is_found_in_few_checks(tmp_path):
    result, model, inputs = reduced(chain("after = Clip(before, , top)", 64, top=6.0), lacks("Clip"), tmp_path)
    assert (result.source_nodes, result.operators) == (130, ("Clip",))
    assert result.checks <= 12
    assert model.graph.node[0].input[1] == ""
    assert run(model, inputs)[0].max() <= 6


def test_a_cut_edge_has_the_values_that_it_had(tmp_path):
    x = noise(3, 16)
    source = chain("after = Erf(before)")
    expected = run(source, {"x0": x}, "before")[-1]
    seen = []

    def check(model, inputs):
        seen.append(dict(np.load(inputs)).get("before"))
        return lacks("Erf")(model, inputs)

    _, model, _ = reduced(source, check, tmp_path, inputs={"x0": x})
    np.testing.assert_allclose(next(each for each in seen if each is not None), expected, atol=1e-6)
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3


def if_dynamic(check):
    def check_dynamic(model, inputs):
        dims = [dim for info in onnx.load(model).graph.input for dim in info.type.tensor_type.shape.dim]
        return all(dim.HasField("dim_value") for dim in dims) or check(model, inputs)

    return check_dynamic


def test_a_cut_fixes_no_size_of_a_model_that_stays_dynamic(tmp_path):
    source = chain("s = Shape(before)  after = Reshape(before, s)")
    result, model, _ = reduced(source, if_dynamic(lacks("Reshape")), tmp_path)
    assert (result.operators, len(model.graph.initializer)) == (("Reshape",), 0)


def test_a_cut_edge_keeps_the_formula_of_its_size(tmp_path):
    source = chain("after = Erf(before)", head="float[?,16] x0")
    source.graph.value_info.append(onnx.helper.make_tensor_value_info("before", 1, ["floor(falcon/2)", 16]))
    _, model, _ = reduced(source, if_dynamic(lacks("Erf")), tmp_path)
    assert re.fullmatch(r"floor\(d\d/2\)", model.graph.input[0].type.tensor_type.shape.dim[0].dim_param)


def test_two_nodes_far_apart_stay(tmp_path):
    source = chain("a = Erf(before)  b = Relu(a)  c = Neg(b)  d = Abs(c)  after = Sin(d)")
    assert reduced(source, lacks("Erf", "Sin"), tmp_path)[0].operators == ("Erf", "Sin")


def test_nodes_on_the_way_between_two_are_bypassed(tmp_path):
    def check(model, inputs):
        reached = set()
        for node in onnx.load(model).graph.node:
            if node.op_type == "Erf" or reached.intersection(node.input):
                if node.op_type == "Sin":
                    return False
                reached.update(node.output)
        return True

    source = chain("a = Erf(before)  b = Relu(a)  c = Neg(b)  d = Abs(c)  after = Sin(d)")
    assert reduced(source, check, tmp_path)[0].operators == ("Erf", "Sin")


def test_a_computed_shape_becomes_a_constant(tmp_path):
    middle = "s = Shape(before)  t = Concat<axis=0>(one, s)  r = Reshape(before, t)  after = Squeeze(r, zero)"
    result, model, inputs = reduced(chain(middle, one=[1], zero=[0]), lacks("Reshape"), tmp_path)
    assert (result.operators, len(inputs)) == (("Reshape",), 1)
    assert run(model, inputs)[0].shape == (1, 1, 16)


def test_a_sequence_keeps_its_producer(tmp_path):
    source = chain("s = SequenceConstruct(before, before)  after = SequenceAt(s, one)", one=1)
    assert reduced(source, lacks("SequenceAt"), tmp_path)[0].operators == ("SequenceConstruct", "SequenceAt")


def test_a_quantized_layer_gets_fresh_weights(tmp_path):
    weight = np.random.default_rng(0).integers(-127, 127, (16, 16)).astype(np.int8)
    middle = """q, s, z = DynamicQuantizeLinear(before)  i = MatMulInteger(q, w, z)  f = Cast<to=1>(i)
        both = Mul(s, w_scale)  after = Mul(f, both)"""
    result, model, inputs = reduced(chain(middle, w=weight, w_scale=0.00312345), lacks("MatMulInteger"), tmp_path)
    assert result.operators == ("MatMulInteger",)
    assert weight.tobytes()[:16] not in model.SerializeToString()
    assert run(model, inputs)[0].any()


@pytest.mark.parametrize("wanted", ["Mystery", "Erf"])
def test_a_source_that_does_not_run_is_cut_by_its_inferred_shapes(wanted, tmp_path):
    source = chain("u = vendor.Mystery(before)  after = Erf(u)")
    source.graph.value_info.append(onnx.helper.make_tensor_value_info("u", 1, ["N", 16]))
    result, _, inputs = reduced(source, lacks(wanted), tmp_path)
    assert result.operators == (wanted,)
    assert [each.shape for each in inputs.values()] == [(1, 16)]


def test_an_operator_whose_output_has_no_type_is_found(tmp_path):
    assert reduced(chain("after = vendor.Mystery(before)"), lacks("Mystery"), tmp_path)[0].operators == ("Mystery",)


def test_an_unknown_operator_on_a_weight_does_not_stop_the_cuts(tmp_path):
    middle = "e = Erf(before)  q = vendor.Quantize(u)  after = MatMul(e, q)"
    assert reduced(chain(middle, u=(16, 16)), lacks("Quantize"), tmp_path)[0].operators == ("Quantize",)


def test_the_body_of_an_unknown_operator_is_taken_out_or_keeps_its_names(tmp_path):
    middle = "after = vendor.Decode(before) <body = b (float[N,16] x0) => (float[N,16] q) { a = Erf(x0)  q = Neg(a) }>"
    assert reduced(chain(middle), lacks("Erf"), tmp_path)[0].operators == ("Erf",)
    text = f"(float[N,16] x0) => (float[N,16] after) {{ {middle.replace('before', 'x0')} }}"
    assert list(reduced(build(text), lacks("Erf", "Decode"), tmp_path)[2]) == ["x0"]


BODY = "a = MatMul({}, inner)  b = Erf(a)  c = Relu(b)  {} = Neg(c)"
CONTROL = {
    "If": f"""after = If(yes) <then_branch = t () => (float[N,16] p) {{ h = Abs(before)  p = Sin(h) }},
        else_branch = e () => (float[N,16] q) {{ {BODY.format("before", "q")} }}>""",
    "Loop": f"""after = Loop(two, yes, before) <body = l (int64 i, bool go, float[N,16] v) => (bool go, float[N,16] q)
        {{ {BODY.format("v", "q")} }}>""",
    "Scan": f"""after = Scan(before) <num_scan_inputs = 1, body = s (float[16] v) => (float[16] q)
        {{ {BODY.format("v", "q")} }}>""",
}


def with_control(name):
    return chain(CONTROL[name], inner=(16, 16), yes=np.True_, two=2)


@pytest.mark.parametrize("name", CONTROL)
def test_a_node_is_taken_out_of_its_subgraph(name, tmp_path):
    result, model, inputs = reduced(with_control(name), lacks("Erf"), tmp_path)
    assert result.operators == ("Erf",)
    assert np.isfinite(run(model, inputs)[0]).all()


@pytest.mark.parametrize("name", CONTROL)
def test_a_subgraph_that_the_fault_needs_is_cut_inside(name, tmp_path):
    result, model, inputs = reduced(with_control(name), lacks("Erf", name), tmp_path)
    assert sorted(set(result.operators) - {"Identity", "Sin"}) == ["Erf", name]
    assert len(result.operators) <= 3
    assert np.isfinite(run(model, inputs)[0]).all()


def with_function():
    model = chain("after = falcons.Wing(before, inner)", inner=(16, 16))
    text = f'<domain: "falcons", opset_import: ["": 17]> Wing (v, inner) => (q) {{ {BODY.format("v", "q")} }}'
    model.functions.append(onnx.parser.parse_function(text))
    return model


def test_a_function_is_inlined(tmp_path):
    result, model, _ = reduced(with_function(), lacks("Erf"), tmp_path)
    assert (result.operators, len(model.functions)) == (("Erf",), 0)


def test_a_function_that_the_fault_needs_is_cut_inside_and_renamed(tmp_path):
    def check(model, inputs):
        return not any(node.op_type == "Erf" for each in onnx.load(model).functions for node in each.node)

    result, model, inputs = reduced(with_function(), check, tmp_path)
    assert result.operators == ("F1", "Erf")
    assert b"falcon" not in model.SerializeToString()
    assert np.isfinite(run(model, inputs)[0]).all()


def test_a_data_file_goes_unless_the_fault_needs_it(tmp_path):
    source = chain("after = Gemm(before, u)", u=(16, 16))
    assert reduced(source, lacks("Gemm"), tmp_path, external=True)[0].members[:2] == ("model.onnx", "inputs.npz")
    result = onnxinit.reduce(tmp_path / "falcon.onnx", lambda model, inputs: not list(model.parent.glob("*.data")))
    assert "model.onnx.data" in result.members


def test_an_old_model_lists_its_new_tensors_as_inputs(tmp_path):
    text = "(float[1,16] x) => (float[1,16] y) { t = Transpose(w)  m = MatMul(x, t)  y = Tanh(m) }"
    result, model, inputs = reduced(build(text, opset=8, ir=3, w=(16, 16)), lacks("MatMul"), tmp_path)
    assert (result.operators, model.ir_version) == (("MatMul",), 3)
    assert run(model, inputs)[0].shape == (1, 16)


def test_nodes_out_of_order_stay_so(tmp_path):
    source = chain("after = Erf(before)")
    source.graph.node.reverse()

    def check(model, inputs):
        onnx.checker.check_model(model)

    _, model, _ = reduced(source, check, tmp_path, match="topologically")
    assert len(all_nodes(model)) == 2


def test_ctrl_c_finishes_with_the_smallest_so_far(tmp_path):
    calls = []

    def check(model, inputs):
        calls.append(outputs_of(model, inputs))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return lacks("Tanh")(model, inputs)

    result = onnxinit.reduce(save(chain("after = Erf(before)"), tmp_path / "a.onnx"), check)
    assert result.is_interrupted
    assert (result.source_nodes, len(result.operators)) == (14, 7)
