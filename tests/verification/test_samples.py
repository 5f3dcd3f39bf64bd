"""The gate on sets of samples, and on made-up inputs that reach what a plain one does not."""

import gc
import json
import tracemalloc
import weakref

import numpy as np
import onnx
import pytest
from helpers import build, cli, noise, save, stack

import onnxinit
from onnxinit import OnnxInitError

HEAD = "(float[1,16] x) => (float[1,10] y) {{ {}  y = MatMul(h, w) }}"
SAMPLES = [noise(1, 16, seed=seed).clip(-3, 3) for seed in range(12)]
SAMPLES[10] *= 9


def classifier(nodes="h = Identity(x)"):
    return build(HEAD.format(nodes), w=noise(16, 10), low=-4.0, high=4.0)


def clipping():
    """It is wrong on sample 10 alone."""
    return classifier("h = Clip(x, low, high)")


def as_npz(folder):
    for number, sample in enumerate(SAMPLES):
        np.savez(folder / f"{number}.npz", x=sample)
    (folder / "._3.npz").write_bytes(b"what macOS adds")
    return folder, "10.npz"


def as_npy(folder):
    for number, sample in enumerate(SAMPLES):
        np.save(folder / f"{number}.npy", sample)
    return {"x": folder}, "10.npy"


def as_test_data_sets(folder):
    for number, sample in enumerate(SAMPLES):
        (inner := folder / f"test_data_set_{number}").mkdir()
        onnx.save_tensor(onnx.numpy_helper.from_array(sample), inner / "input_0.pb")
    return folder, "test_data_set_10"


def as_stack(folder):
    np.save(folder / "all.npy", np.concatenate(SAMPLES))
    return {"x": folder / "all.npy"}, "sample 10"


def as_generator(folder):
    return ({"x": sample} for sample in SAMPLES), "sample 10"


@pytest.mark.parametrize("form", [as_npz, as_npy, as_test_data_sets, as_stack, as_generator])
def test_the_one_bad_sample_is_named(tmp_path, form):
    inputs, name = form(tmp_path)
    with pytest.raises(OnnxInitError, match=f"on {name}, past the tolerance") as failure:
        onnxinit.verify(clipping(), classifier(), tolerance=0.05, inputs=inputs)
    samples = failure.value.result.samples
    assert (samples.count, samples.worst, samples.median_change) == (12, name, 0)


def test_an_empty_set_and_a_damaged_sample_are_errors(tmp_path):
    for empty in (tmp_path, [], {"x": np.zeros((0, 16), "f")}):
        with pytest.raises(OnnxInitError, match=r"empty|holds no"):
            onnxinit.verify(classifier(), classifier(), tolerance=0.5, inputs=empty)
    as_npz(tmp_path)
    (tmp_path / "7.npz").write_bytes(b"PK")
    with pytest.raises(OnnxInitError, match=r"7\.npz"):
        onnxinit.verify(classifier(), classifier(), tolerance=0.5, inputs=tmp_path)


def test_nan_on_a_later_sample_fails_and_the_source_s_own_leaves_it_unverified():
    rooted = classifier("s = Add(x, high)  r = Sqrt(s)  h = Max(r, r)")
    inputs = [{"x": sample} for sample in SAMPLES]
    with pytest.raises(OnnxInitError, match=r"on sample 10, .* not finite"):
        onnxinit.verify(rooted, classifier(), tolerance=1e9, inputs=inputs)
    found = onnxinit.verify(rooted, rooted, tolerance=0, inputs=inputs).verification
    assert found.status == "unverified" and "1 of 12 samples were not checked" in found.reason


def test_the_agreement_is_reported_unasked_and_gates(tmp_path):
    source = save(classifier(), tmp_path / "a.onnx")
    copy = save(classifier("h = Relu(x)"), tmp_path / "b.onnx")
    stack = np.concatenate(SAMPLES)
    np.save(tmp_path / "x.npy", stack)
    share = np.mean((stack @ noise(16, 10)).argmax(1) == (stack.clip(0) @ noise(16, 10)).argmax(1))
    command = ("verify", copy, "--against", source, "--input", tmp_path / "x.npy")
    assert json.loads(cli(*command, "--json").stdout)["verification"]["outputs"][0]["agreement"] == share < 1
    assert "top-1 agreement" in cli(*command, "--agreement", share).stdout
    assert "under the agreement" in cli(*command, "--agreement", share + 0.01, status=1).stderr


def test_an_agreement_on_nothing_is_no_pass():
    model = build("(float[1,8] x) => (float[1,8] y) { y = Tanh(x) }")
    assert onnxinit.verify(model, model, agreement=0.9).verification.status == "unverified"


def test_both_models_draw_the_same_random_values():
    text = "(float[1,8] x) => (float[1,8] y) {{ {} r = RandomNormalLike(x)  y = Add(x, r) }}"
    shifted = build(text.format("unused = Relu(x)"))
    assert onnxinit.verify(shifted, build(text.format("")), tolerance=0).verification.status == "verified"


def test_ids_are_narrowed_for_a_copy_that_takes_int32():
    wide, narrow = (
        build(f"({kind}[1,5] x) => (float[1,5,8] y) {{ y = Gather(w, x) }}", w=(9, 8)) for kind in ("int64", "int32")
    )
    assert onnxinit.verify(narrow, wide, tolerance=0).verification.status == "verified"


@pytest.mark.parametrize(
    ("inputs", "sound", "faulty", "where"),
    [
        ("float[N,8] x", "y = Identity(x)", "m = ReduceMean<axes=[0]>(x)  s = Shape(x)  y = Expand(m, s)", "a batch"),
        (
            "float[1,8] x, int64[1,8] attention_mask",
            "m = Cast<to=1>(attention_mask)  y = Mul(x, m)",
            "y = Identity(x)",
            "padding",
        ),
        ("float[1,8] x, bool flip", "n = Neg(x)  y = Where(flip, n, x)", "y = Identity(x)", "made-up|flip"),
        ("float[1,8] x, bool flip", "n = Neg(x)  y = Where(flip, n, x)", "y = Neg(x)", "made-up|flip"),
    ],
)
def test_made_up_inputs_reach_the_fault(inputs, sound, faulty, where):
    source, copy = (build(f"({inputs}) => (float[?,8] y) {{ {nodes} }}") for nodes in (sound, faulty))
    with pytest.raises(OnnxInitError, match=where):
        onnxinit.verify(copy, source, tolerance=0.05)


def test_a_branch_that_no_input_took_is_named():
    text = """(float[1,8] x) => (float[1,8] y) { m = ReduceMax<keepdims=0>(x)  c = Greater(m, far)  [loud] y = If(c)
        <then_branch = a () => (float[1,8] t) { t = Neg(x) }, else_branch = b () => (float[1,8] e) { e = Abs(x) }> }"""
    model = build(text, far=99.0)
    assert onnxinit.verify(model, model, tolerance=0).samples.untried == ("the then branch of 'loud'",)


def test_samples_are_streamed():
    model = build("(float[1,65536] x) => (float[1,65536] y) { y = Tanh(x) }")

    def peak(count):
        tracemalloc.start()
        onnxinit.verify(model, model, tolerance=0, inputs=({"x": noise(1, 65536, seed=n)} for n in range(count)))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(200) < 1.5 * peak(20)


def test_samples_are_freed_without_the_garbage_collector():
    seen = []

    def samples():
        for seed in range(100):
            x = noise(1, 64, seed=seed)
            seen.append(weakref.ref(x))
            yield {"h0": x}

    gc.disable()  # as on the command line
    try:
        onnxinit.verify(stack(1), stack(1), tolerance=0.01, inputs=samples())
        assert len(seen) == 100
        assert sum(each() is not None for each in seen) < 20
    finally:
        gc.enable()


def test_agreeing_with_a_source_that_has_one_answer_is_no_pass():
    text = "(float[1,16] x) => (float[1,10] y) { a = Gemm(x, w, b)  y = Softmax(a) }"
    first = np.eye(10, dtype=np.float32)[0]
    source = build(text, w=0.1 * noise(16, 10), b=9 * first)
    constant = build(text, w=np.zeros((16, 10), np.float32), b=0.01 * first)
    found = onnxinit.verify(constant, source, agreement=0.99).verification
    assert found.status == "unverified" and "the same answer to every made-up input" in found.reason
    assert onnxinit.verify(source, source, agreement=0.99).verification.status == "verified"


def test_limits_may_be_typed_as_percentages(tmp_path):
    model = save(classifier(), tmp_path / "a.onnx")
    done = cli("verify", model, "--against", model, "--tolerance", "5%", "--agreement", "99 %", "--json")
    assert [json.loads(done.stdout)[name] for name in ("tolerance", "agreement")] == [0.05, 0.99]


def test_samples_that_the_shell_has_listed_are_not_taken_for_models(tmp_path):
    model = save(classifier(), tmp_path / "a.onnx")
    for name in ("0.npy", "1.npy"):
        np.save(tmp_path / name, SAMPLES[0])
    done = cli("verify", model, "--input", tmp_path / "0.npy", tmp_path / "1.npy", status=1)
    assert "give --input their folder" in done.stderr
