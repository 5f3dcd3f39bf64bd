"""No leak, no other change and the same bytes over random graphs; no traceback on any operator of the standard."""

import random
import warnings

import numpy as np
import onnx
import pytest
from helpers import arrays, build, save
from onnx import helper, numpy_helper
from threadpoolctl import threadpool_limits

import onnxinit
from onnxinit.storage import write

WIDTH = 24
STEPS = [  # {x} and {z} are earlier values, {y} is the new one, and {p} and {q} are learned
    ("{y} = MatMul({x}, {p})", (WIDTH, WIDTH), None),
    ("{y} = Gemm<transB=1>({x}, {p}, {q})", (WIDTH, WIDTH), (WIDTH,)),
    ("{y}t = Transpose({p})  {y} = MatMul({x}, {y}t)", (WIDTH, WIDTH), None),
    ("{y}c = Concat<axis=1>({p}, {q})  {y} = MatMul({x}, {y}c)", (WIDTH, 8), (WIDTH, WIDTH - 8)),
    ("{y} = LayerNormalization({x}, {p}, {q})", (WIDTH,), (WIDTH,)),
    ("{y}m = Mul({p}, {x})  {y} = Sub({y}m, {q})", (WIDTH,), (2, WIDTH)),
    ("{y} = Div({x}, {p})", (), None),
    ("{y} = PRelu({x}, {p})", (WIDTH,), None),
    ("{y} = local.F({x}, {p})", (WIDTH, WIDTH), None),
    ("{y} = If(flag) <then_branch = t () => (float[2,24] {y}a) {{ {y}a = MatMul({x}, {p}) }}, "
     "else_branch = e () => (float[2,24] {y}b) {{ {y}b = Add({x}, {q}) }}>", (WIDTH, WIDTH), (WIDTH,)),
    ("{y} = Mul({x}, half)", None, None),
    ("{y} = Add({x}, {z})", None, None),
    ("{y} = Tanh({x})", (5, 5), None),
]  # fmt: skip


def random_model(structure, training):
    rng, values = random.Random(structure), np.random.default_rng([structure, training])
    nodes, learned = ["h0 = local.F(x, first)"], {"first": (WIDTH, WIDTH)}
    for i in range(1, count := rng.randrange(3, 15)):
        text, *shapes = rng.choice(STEPS)
        nodes.append(text.format(x=f"h{i - 1}", z=f"h{rng.randrange(i)}", y=f"h{i}", p=f"p{i}", q=f"q{i}"))
        learned |= {f"{name}{i}": shape for name, shape in zip("pq", shapes, strict=True) if shape is not None}
    function = '<domain: "local", opset_import: ["": 17]> F (v, k) => (out) { out = MatMul(v, k) }'
    head = f"(float[2,24] x, bool flag) => (float[2,24] h{count - 1})"
    model = build(f"{head} {{ {' '.join(nodes)} }} {function}", half=0.5)
    for name, shape in learned.items():
        tensor = numpy_helper.from_array(np.asarray(values.normal(1, 0.3, shape), np.float32), name)
        if rng.random() < 0.3:
            model.graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
        else:
            model.graph.initializer.append(tensor)
    return model, list(learned)


def skeleton(model, learned):
    for tensor in (*model.graph.initializer, *(entry.t for node in model.graph.node for entry in node.attribute)):
        if tensor.name in learned:
            tensor.ClearField("raw_data")
    model.ClearField("metadata_props")
    return model


@pytest.mark.parametrize("seed", range(60))
def test_twins_agree_and_nothing_else_changes(tmp_path, seed):
    (first, learned), (second, _) = random_model(seed, 0), random_model(seed, 1)
    onnx.checker.check_model(first, full_check=True)
    options = {"kaiming": True, "seed": seed, "calibrate": seed % 3 == 0}
    written = onnxinit.reinit(save(first, tmp_path / "m.onnx"), **options).output.read_bytes()
    assert written == onnxinit.reinit(second, **options).model.SerializeToString()
    refilled = onnxinit.reinit(onnxinit.strip(second, verify=False).model, **options).model
    assert written == refilled.SerializeToString()
    name = random.Random(seed).choice(learned)
    alone, among = (onnxinit.reinit(first, only=only, verify=False).model for only in (name, "*"))
    np.testing.assert_array_equal(arrays(alone)[name], arrays(among)[name])
    assert skeleton(onnx.load_from_string(written), learned) == skeleton(first, learned)


@pytest.mark.parametrize("scheme", ["kaiming", "orthogonal"])
def test_bytes_do_not_depend_on_the_thread_count(tmp_path, monkeypatch, scheme):
    model, outputs = build("(float[1,1500] x) => (float[1,1500] y) { y = MatMul(x, w) }", w=(1500, 1500)), set()
    for threads in (1, 2, 7):
        monkeypatch.setattr(write, "usable_cores", lambda threads=threads: threads)
        with threadpool_limits(min(threads, 2)):
            outputs.add(onnxinit.reinit(model, tmp_path / "m.onnx", scheme=scheme, verify=False).output.read_bytes())
    assert len(outputs) == 1


def passes_checker(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.checker.ValidationError, onnx.shape_inference.InferenceError:
        return False
    return True


def test_every_operator_model_of_the_standard():
    """Each as it is, and again with all its inputs but the first stored, so that there is something to judge."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    rewritten = 0
    for case in cases:
        stored = onnx.ModelProto.FromString(case.model.SerializeToString())
        for info, value in list(zip(stored.graph.input, case.data_sets[0][0], strict=False))[1:]:
            if isinstance(value, np.ndarray | np.generic) and info.type.HasField("tensor_type"):
                stored.graph.initializer.append(numpy_helper.from_array(np.asarray(value), info.name))
        for model in (case.model, stored):
            onnxinit.inspect(model)
            try:
                result = onnxinit.reinit(model, verify=False, prelu=True).model
            except onnxinit.OnnxInitError as error:
                assert str(error).startswith(("Nothing to change", "Cannot replace")), case.name
                continue
            rewritten += 1
            assert passes_checker(result) or not passes_checker(model), case.name
    assert rewritten > 300
