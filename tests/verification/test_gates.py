"""What makes verification fail, what leaves it in doubt, and that no run can hang it or take it down."""

import json
import os
import signal

import ml_dtypes
import numpy as np
import pytest
from helpers import arrays, build, cli, conv_relu, files, noise, save, stack
from onnx import helper, numpy_helper

import onnxinit
from onnxinit import OnnxInitError
from onnxinit.graph.index import index
from onnxinit.pipeline import deliver
from onnxinit.runtime import child, devices, limits, session
from onnxinit.storage.load import load

DECODER = """(float[1,4] x) => (float[1,4] y) { [decode] y = Loop("", go, x) <body = b (int64 i, bool c, float[1,4] h)
    => (bool d, float[1,4] g) { s = Gemm(h, w, b)  g = Tanh(s)  t = Mul(g, zero)  u = Add(t, stop)
    m = ReduceMax<keepdims=0>(u)  d = Less(m, one) }> }"""


def decoder():
    """It stops at once as trained, and never once `stop` is reset."""
    return build(DECODER, w=noise(4, 4) / 9, b=(4,), stop=(4,), go=np.bool_(True), zero=0.0, one=1.0)


def spoil(monkeypatch, change):
    """Have a rewrite go wrong, as a fault of ours would."""
    real = deliver.write

    def write(model, *arguments):
        change(model.proto.graph)
        return real(model, *arguments)

    monkeypatch.setattr(deliver, "write", write)


def unknown_to_the_checker(graph):
    graph.node[-1].op_type = "Nonsense"


def unknown_to_the_runtime(graph):
    graph.node[-1].domain = "acme"


def failing_at_run_time(graph):
    graph.initializer[-1].CopyFrom(numpy_helper.from_array(np.array([7, -1]), "shape"))


def of_another_shape(graph):
    graph.initializer[-1].CopyFrom(numpy_helper.from_array(np.array([2, -1]), "shape"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (unknown_to_the_checker, "checker rejects the model but not its source"),
        (unknown_to_the_runtime, "loads the source but not the model"),
        (failing_at_run_time, "the source runs but the model does not"),
        (of_another_shape, "but is declared as"),
    ],
)
def test_an_output_that_fails_where_its_source_works_is_not_written(tmp_path, monkeypatch, change, cause):
    text = """(float[N,4] x) => (float[?,4] y) { m = MatMul(x, w)  n = Shape(x)  s = Min(shape, cap)  t = Max(s, low)
        z = Sub(n, n)  u = Add(t, z)  r = Reshape(m, u)  y = Relu(r) }"""
    model = build(text, w=(4, 4), cap=[9, 9], low=[-1, -1], shape=[-1, 4])
    model.opset_import.add(domain="acme", version=1)
    source = save(model, tmp_path / "m.onnx")
    assert onnxinit.verify(source).verification.status == "verified"
    spoil(monkeypatch, change)
    with pytest.raises(OnnxInitError, match=cause):
        onnxinit.reinit(source)
    assert list(files(tmp_path)) == ["m.onnx"]


def test_a_loop_that_fresh_weights_never_stop_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LOOP_SECONDS", 0.5)
    with pytest.raises(OnnxInitError, match="source runs but the model does not: its Loop 'decode' does not stop"):
        onnxinit.reinit(decoder(), tmp_path / "m.onnx")
    assert not files(tmp_path)
    endless = onnxinit.reinit(decoder(), verify=False).model
    for found in (onnxinit.verify(endless).verification, onnxinit.reinit(endless).verification):
        assert found.status == "unverified" and "'decode' does not stop" in found.reason
    assert onnxinit.reinit(decoder(), keep="stop").verification.status == "verified"


def test_a_guess_at_the_inputs_may_not_cost_gigabytes(monkeypatch):
    """Its first input is too small for it, and each later one takes the fourth power of its size."""
    text = """(float[N] x) => (float y) { g = Gather(x, far)  n = Shape(x)  s = Concat<axis=0>(n, n, n, n, k)
        e = Expand(g, s)  y = ReduceSum<keepdims=0>(e) }"""
    monkeypatch.setattr(limits, "RETRY_BYTES", 200 << 20)
    monkeypatch.setattr(child, "PATIENT_SECONDS", 0)
    monkeypatch.setattr(child, "POLL_SECONDS", 0.002)
    model = build(text, far=40, k=[16])
    assert onnxinit.verify(model).verification.status == "unverified"
    assert onnxinit.verify(model, input_shapes={"x": (41,)}).verification.status == "verified"


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_a_runtime_that_crashes_is_a_message_and_the_next_call_works(tmp_path, monkeypatch):
    endless = onnxinit.reinit(decoder(), verify=False).model
    with monkeypatch.context() as patch:
        patch.setattr(child.Worker, "_require_memory", lambda self, _: self.process.send_signal(signal.SIGSEGV))
        found = onnxinit.reinit(endless, tmp_path / "m.onnx").verification
    assert found.status == "unverified" and "ONNX Runtime crashed" in found.reason
    assert list(files(tmp_path)) == ["m.onnx"]
    assert onnxinit.verify(conv_relu()).verification.status == "verified"


def test_verify_optimizes_and_a_rewrite_does_not_unless_memory_is_short(monkeypatch):
    lights, real = [], session.Session._open
    monkeypatch.setattr(session.Session, "_open", lambda self: lights.append(self._effort.light) or real(self))

    def used(command):
        lights.clear()
        command(conv_relu())
        return set(lights)

    assert (used(onnxinit.verify), used(onnxinit.reinit)) == ({False}, {True})
    monkeypatch.setattr(limits.Budgets, "fits_twice", False)
    assert used(onnxinit.verify) == {True}


def test_a_source_that_runs_only_once_optimized_is_verified():
    """The CPU has no Identity for 4 bits, and its optimizer removes the node."""
    text = "(float[2,4] x) => (float[2,4] y) { i = Identity(q)  w = DequantizeLinear(i, s)  y = MatMul(x, w) }"
    result = onnxinit.reinit(build(text, opset=21, ir=10, q=(3 * noise(4, 4)).astype(ml_dtypes.int4), s=()))
    assert result.verification.status == "verified"


def half(nodes, **tensors):
    model = build(f"(float16[2,8] x) => (float16[2,8] y) {{ {nodes} }}")
    for name, value in tensors.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value, np.float16), name))
    return model


def test_an_overflow_inside_a_spelled_out_norm_fails():
    nodes = "m = MatMul(x, w)  [square] p = Pow(m, two)  v = ReduceMean<axes=[1]>(p)  r = Sqrt(v)  y = Div(m, r)"
    assert onnxinit.verify(half(nodes, w=noise(8, 8), two=2)).verification.status == "verified"
    with pytest.raises(OnnxInitError, match=r"float16's range at 'square'.*Keep that part of the model in float32"):
        onnxinit.verify(half(nodes, w=300 * noise(8, 8), two=2))


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Add(x, mask)  b = Add(a, mask)  y = Softmax(b)",
        "m = MatMul(x, w)  e = Exp(m)  s = Add(e, one)  y = Div(one, s)",
    ],
)
def test_an_overflow_that_does_no_harm_passes(nodes):
    model = half(nodes, mask=[0] * 4 + [-65504] * 4, w=4 * noise(8, 8), one=1)
    assert onnxinit.verify(model).verification.status == "verified"


def nudged(layer, factor):
    model = stack(3)
    tensor = next(each for each in model.graph.initializer if each.name == layer)
    tensor.CopyFrom(numpy_helper.from_array(arrays(model)[layer] * np.float32(factor), layer))
    return model


def test_the_tolerance_is_held_against_the_reported_change(tmp_path):
    source, copy = save(stack(3), tmp_path / "a.onnx"), save(nudged("b1", 2), tmp_path / "b.onnx")
    np.savez(given := tmp_path / "x.npz", h0=noise(1, 64))  # With made-up inputs, a gate takes the worst of several.
    change = onnxinit.verify(copy, source, inputs=given).verification.outputs[0].change
    assert onnxinit.verify(copy, source, tolerance=1.01 * change, inputs=given).verification.status == "verified"
    assert onnxinit.verify(source, source, tolerance=0).verification.status == "verified"
    done = cli("verify", copy, "--against", source, "--tolerance", 0.99 * change, "--input", given, "--json", status=1)
    assert "'h3'" in done.stderr
    assert json.loads(done.stdout)["verification"]["outputs"][0]["change"] == pytest.approx(change)


def test_a_tolerance_that_cannot_be_checked_does_not_pass():
    other = build("(float[N,64] h0) => (float[N,64] h3) { h3 = acme.Mystery(h0) }")
    assert onnxinit.verify(stack(3), other, tolerance=0.5).verification.status == "unverified"
    renamed = build("(float[N,64] h0) => (float[N,64] out) { out = Relu(h0) }")
    with pytest.raises(OnnxInitError, match=r"'h3'.*lacks an output of that name"):
        onnxinit.verify(renamed, stack(3), tolerance=1e9)
    for options, cause in (({"tolerance": 0.5}, "something to compare"), ({"tolerance": -1}, "not negative")):
        with pytest.raises(OnnxInitError, match=cause):
            onnxinit.verify(stack(1), device="cpu", **options)


def test_nan_is_the_model_s_fault_only_if_made_up_inputs_cannot_be_the_cause():
    text = "(float[2,4] x) => (float[2,4] y) { s = Sub(x, ten)  l = Log(s)  y = MatMul(l, w) }"
    model = build(text, ten=10.0, w=(4, 4))
    assert "made-up inputs" in onnxinit.verify(model).verification.reason
    assert "Neither it nor its source" in onnxinit.reinit(model).verification.reason
    assert onnxinit.verify(model, inputs={"x": 11}).verification.status == "verified"
    with pytest.raises(OnnxInitError, match="not finite") as failure:
        onnxinit.verify(model, inputs={"x": 1})
    assert "reinit" not in str(failure.value)
    with pytest.raises(OnnxInitError, match="'w' holds NaN"):
        onnxinit.verify(build(text, ten=-10.0, w=np.full((4, 4), np.nan, "f")))


@pytest.mark.parametrize("nodes", ["m = MatMul(x, w)  s = Sigmoid(m)  y = Mul(s, size)", "y = Expand(size, shape)"])
def test_pixels_and_constants_have_not_exploded(nodes):
    model = build(f"(float[2,4] x) => (float[2,4] y) {{ {nodes} }}", w=noise(4, 4), size=640.0, shape=[2, 4])
    assert onnxinit.verify(model).verification.warnings == ()


def test_calibration_is_advised_only_for_fresh_weights_that_have_not_had_it():
    trained, fresh = nudged("w2", 1e5), onnxinit.reinit(stack(12), magnitude=50).model
    signal = onnxinit.signal(trained)
    assert signal.explodes_at and not signal.advice and not onnxinit.verify(trained).verification.warnings
    assert "--calibrate" in onnxinit.verify(fresh).verification.warnings[0]
    assert "--calibrate" in onnxinit.signal(fresh).advice
    assert not onnxinit.signal(onnxinit.reinit(fresh, calibrate=True).model).advice


@pytest.mark.parametrize(
    ("arguments", "status"), [(["reinit", "absent.onnx"], 1), (["reinit", "--seed", "x"], 2), (["verify", "docs"], 1)]
)
def test_json_is_one_value_on_failure_too(arguments, status):
    done = cli(*arguments, "--json", status=status)
    assert json.loads(done.stdout)["error"] in done.stderr


def test_one_bad_model_does_not_lose_the_others_results(tmp_path):
    good, bad = save(conv_relu(), tmp_path / "good.onnx"), tmp_path / "bad.onnx"
    bad.write_text("nothing")
    found = json.loads(cli("signal", bad, good, "--json", status=1).stdout)
    assert "bad.onnx" in found["error"] and [each["source"] for each in found["results"]] == [str(good)]
    assert "conv" in cli("signal", bad, good, status=1).stdout


@pytest.mark.parametrize("ending", ["y = Identity(n)", "y = Tanh(n)"])
def test_a_slope_that_wakes_a_dead_channel_into_overflow_fails_with_the_way_out(ending):
    nodes = f"a = Abs(x)  m = MatMul(a, w)  r = Relu(m)  n = MatMul(r, w)  {ending}"
    model = half(nodes, w=-300 * abs(noise(8, 8)))
    with pytest.raises(OnnxInitError, match=r"slope=0\)` keeps"):
        onnxinit.relu_to_prelu(model, slope=0.25)
    assert onnxinit.relu_to_prelu(model).verification.status == "verified"


@pytest.mark.parametrize(
    ("count", "is_retry", "seconds"), [(10, False, 600), (10, True, 10), (2**62, False, 5), (None, False, 5)]
)
def test_the_budgets_are_the_documented_ones(count, is_retry, seconds):
    text = DECODER if count is None else DECODER.replace('Loop(""', "Loop(count")
    model = build(text, w=(1000, 250), b=(4,), stop=(4,), go=np.bool_(True), zero=0.0, one=1.0, count=count or 0)
    graph = index(load(model))
    for device, extra in ((devices.CPU, 0.2), (devices.Device("webgpu"), 120.2)):
        own = limits.Budgets(graph.model, device)
        found = own.running(is_retry, bool(limits.open_loops(graph)))
        assert (own.opening.seconds, found.seconds) == pytest.approx((600 + extra, seconds + extra))
        assert found.memory_bytes == ((768 << 20) + 3e6 if is_retry else np.inf)


@pytest.mark.parametrize(
    ("nodes", "where"),
    [
        ("b = Mul(x, large)  [narrow] c = Cast<to=10>(b)  d = Mul(c, tiny)", "narrow"),
        ("c = Cast<to=10>(x)  a = Abs(c)  [down] n = Mul(a, low)  s = Add(n, low)  d = Mul(s, tiny)", "down"),
    ],
)
def test_an_overflow_is_found_between_float32_ends_and_of_either_sign(nodes, where):
    text = f"(float[4,8] x) => (float[4,8] y) {{ {nodes}  y = Cast<to=1>(d) }}"
    with pytest.raises(OnnxInitError, match=f"float16's range at '{where}'"):
        onnxinit.verify(build(text, large=1e6, tiny=np.float16(1e-4), low=np.float16(-6e4)))


def test_a_float16_copy_is_fed_its_float32_source_s_inputs():
    found = onnxinit.verify(stack(2, kind="float16", dtype=np.float16), stack(2), tolerance=0.01).verification
    assert found.status == "verified" and found.outputs[0].change < 0.01


def test_nan_inside_a_sequence_is_found():
    model = build("(float[2,4] x) => (seq(float[2,4]) y) { l = Log(x)  y = SequenceConstruct(x, l) }")
    (output,) = onnxinit.verify(model, inputs={"x": 2}).verification.outputs
    assert (output.dtype, output.shape, output.peak) == ("sequence", (2,), 2)
    with pytest.raises(OnnxInitError, match="not finite"):
        onnxinit.verify(model, inputs={"x": -1})


def test_an_explosion_is_the_model_s_fault_on_made_up_inputs_too():
    with pytest.raises(OnnxInitError, match=r"not finite.*'fc"):
        onnxinit.verify(onnxinit.reinit(stack(12), magnitude=1e11, verify=False).model)


def test_a_lone_nan_is_a_marker_and_no_broken_weight():
    model = build("(float[2,4] x) => (float[2,4] y) { y = Add(x, marker) }", marker=np.nan)
    assert onnxinit.verify(model).verification.status == "unverified"


def test_what_only_the_full_checker_rejects_is_a_warning():
    model = conv_relu()
    model.graph.value_info.append(helper.make_tensor_value_info("c", 1, [1, 1, 6, 8]))
    assert "checker objects" in onnxinit.verify(model).verification.warnings[0]
    assert not any("checker" in warning for warning in onnxinit.reinit(model).verification.warnings)


def test_a_small_constant_gives_an_exploded_output_no_units():
    text = "(float[2,4] x) => (float[2,4] y) { m = MatMul(x, w)  a = Add(m, x)  y = Mul(a, half) }"
    assert "exploded" in onnxinit.reinit(build(text, w=(4, 4), half=0.5), magnitude=1e8).verification.warnings[0]


def test_a_conversion_that_only_the_checker_minds_is_gated_by_the_tolerance():
    unsorted = stack(2)
    unsorted.graph.node.reverse()
    found = onnxinit.verify(unsorted, stack(2), tolerance=1e-6).verification
    assert found.status == "verified" and "topologically sorted" in found.warnings[0]


def test_an_offset_hides_no_overflow():
    nodes = (
        "m = MatMul(x, w)  p = Pow(m, two)  v = ReduceMean<axes=[1]>(p)  r = Sqrt(v)  d = Div(m, r)  y = Add(d, far)"
    )
    with pytest.raises(OnnxInitError, match="float16's range at 'p'"):
        onnxinit.verify(half(nodes, w=300 * noise(8, 8), two=2, far=200), device="cpu")


def test_any_change_from_an_output_of_zeros_is_past_the_tolerance():
    text = "(float[1,64] x) => (float[1,64] y) { m = Add(x, b)  y = Relu(m) }"
    silent, loud = (build(text, b=np.float32([-99] * 63 + [last])) for last in (-99, 0.01))
    given = {"inputs": {"x": np.zeros((1, 64), "f")}, "tolerance": 0.05}
    assert onnxinit.verify(silent, silent, **given).verification.status == "verified"
    with pytest.raises(OnnxInitError, match="all zero"):
        onnxinit.verify(loud, silent, **given)


def test_a_gate_that_made_up_inputs_cannot_test_says_so():
    text = "(float[1,64] x) => (float[1,2] y) { m = MatMul(x, w)  y = Softmax(m) }"
    source, other = (build(text, w=noise(64, 2, seed=seed) / 2000) for seed in (0, 1))
    near = build(text, w=noise(64, 2) / 2001)
    assert onnxinit.verify(near, source, tolerance=0.05).verification.warnings == ()
    assert "real --input" in onnxinit.verify(other, source, tolerance=0.05).verification.warnings[-1]


def test_the_worst_of_several_made_up_inputs_counts():
    """One of the two agrees with the source on any one number, and neither on both signs."""
    text = "(float[1,2] x) => (float[1] y) {{ s = Gather<axis=1>(x, one)  {} }}"
    source = build(text.format("y = Identity(s)"), one=1)
    for nodes in ("y = Abs(s)", "a = Abs(s)  y = Neg(a)"):
        with pytest.raises(OnnxInitError, match="past the tolerance"):
            onnxinit.verify(build(text.format(nodes), one=1), source, tolerance=0.05)


@pytest.mark.parametrize(("typed", "meant"), [(1, "0.01"), (5, "0.05")])
def test_a_percentage_is_not_taken_for_a_share(typed, meant):
    with pytest.raises(OnnxInitError, match=f"For {typed}%, pass `tolerance={meant}`"):
        onnxinit.verify(stack(2), stack(2), tolerance=typed)
