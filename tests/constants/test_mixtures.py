"""A table that is partly a formula and partly learned does not survive, whatever its record says."""

import zlib

import ml_dtypes
import numpy as np
import onnx
import pytest
import tables
from helpers import arrays, build, noise
from onnx import helper, numpy_helper

import onnxinit
from onnxinit.pipeline.verify import audit_of
from onnxinit.storage.load import load
from onnxinit.structure.context import Context

FEW = 8
MAX_VALUES = 1 << 15  # The larger formulas are of the same kinds, and only slower.
FORMULAS = {
    name: np.squeeze(table)
    for name, table in (tables.ANY_PRECISION | tables.SINGLE_PRECISION | tables.INDICES | tables.LEAVE_A_FEW).items()
    if 2 * FEW < table.size <= MAX_VALUES
}
SHARES = (0.1, 0.3, 0.6)
SIGNATURE = """# inputs
p_w: PARAMETER target='w'
b_saved: BUFFER target='saved' persistent=True
b_code: BUFFER target='code' persistent=False
c_cache: CONSTANT_TENSOR target='cache'
c_lifted_tensor_0: CONSTANT_TENSOR target='lifted_tensor_0'"""
RECORDS = ("none", "legacy", "onnxsim", "code", "saved", "cache", "lifted_tensor_0", "rotary")


def recorded(table, record):
    node = "RotaryEmbedding(m, t, t)" if record == "rotary" else "Add(m, t)"
    model = build(f"(float[4,4] x) => (float y) {{ m = MatMul(x, w)  y = {node} }}", opset=23, w=(4, 4), t=table)
    if record in ("legacy", "onnxsim"):
        name = "/net/Constant" if record == "legacy" else "Constant_0"
        model.graph.node.insert(0, helper.make_node("Constant", [], ["t"], name, value=model.graph.initializer.pop()))
        model.producer_name = "pytorch"
    elif record not in ("none", "rotary"):
        helper.set_metadata_props(model.graph, {"pkg.torch.export.ExportedProgram.graph_signature": SIGNATURE})
        info = model.graph.value_info.add(name="t")
        helper.set_metadata_props(info, {"pkg.onnxscript.optimizer.folded_from": repr([record, "val_3"])})
    return model


def mix(formula, how, share, random):
    """Return the mixture, and where it is learned. `share` is of its values, or of their size."""
    is_plain = np.isfinite(formula) & (formula > -50)  # and no mask's fill
    size, axis = abs(formula[is_plain]).max() or 1, random.integers(formula.ndim)
    length, learned = formula.shape[axis], size * random.normal(0, 0.3, formula.shape)
    along = [-1 if each == axis else 1 for each in range(formula.ndim)]
    if how in ("stacked", "interleaved"):
        count = max(round(share * length), -(-(FEW + 2) * length // formula.size))
        start = random.choice([0, length - count, random.integers(length - count + 1)])
        lines = start + np.arange(count) if how == "stacked" else np.arange(count) * (length // count)
        where = np.broadcast_to(np.isin(np.arange(length), lines).reshape(along), formula.shape)
        return np.where(where, learned, formula), where
    if length > 2 * FEW and random.random() < 0.5:  # one number for each row or column
        learned = size * random.normal(0, 0.3, length).reshape(along)
    if how == "added":
        return formula + share * learned, is_plain
    return formula * np.where(is_plain, 1 + share * learned / size, 1), is_plain & (abs(formula) > size / 100)


def survivors(model, source):
    return [each.name for each in audit_of(Context(load(model)), Context(load(source))).survivors]


def with_table(model, table):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    tensor = (
        copy.graph.node[0].attribute[0].t if copy.graph.node[0].op_type == "Constant" else copy.graph.initializer[1]
    )
    tensor.CopyFrom(numpy_helper.from_array(table, "t"))
    return copy


def assert_gone_and_found(table, is_learned, record):
    source = recorded(table, record)
    fresh = onnxinit.reinit(source, verify=False).model
    after = arrays(fresh)["t"]
    assert np.count_nonzero((after == table) & is_learned & (table != 0)) <= FEW, record
    assert not survivors(fresh, source), record
    assert "t" in survivors(with_table(fresh, table), source), record
    assert "t" in survivors(with_table(fresh, np.where(is_learned, table, after)), source), record


def check_mixtures(name, how, seed):
    random = np.random.default_rng([seed, zlib.crc32(f"{name} {how}".encode())])
    for record in RECORDS:
        table, is_learned = mix(FORMULAS[name].astype(float), how, random.choice(SHARES), random)
        if len(np.unique(abs(table[is_learned]))) > FEW + 1:
            assert_gone_and_found(table.astype(np.float32), is_learned, record)


@pytest.mark.parametrize("how", ["stacked", "interleaved", "added", "multiplied"])
@pytest.mark.parametrize("name", FORMULAS)
def test_no_learned_part_survives_and_the_audit_finds_it_put_back(name, how):
    check_mixtures(name, how, seed=0)


@pytest.mark.parametrize("fill", [-100, -1e4, -1e9, np.finfo("f").min, -np.inf])
@pytest.mark.parametrize("side", [4, 8, 16])
def test_a_mask_s_fill_hides_no_learned_bias(fill, side):
    bias = tables.toeplitz(noise(4, 31))[:, :side, :side] / 5
    is_open = np.broadcast_to(tables.distances(side) >= 0, bias.shape)
    for record in RECORDS:
        assert_gone_and_found(np.where(is_open, bias, np.float32(fill)), is_open, record)


@pytest.mark.parametrize("gate", ["signs", "mask"])
@pytest.mark.parametrize("axis", [0, 1])
def test_learned_signs_or_a_learned_mask_on_a_formula_go(gate, axis):
    flags = np.expand_dims(noise(64) > 0, axis)
    table = (tables.sinusoids(64, 64) * np.where(flags, 1, -1 if gate == "signs" else 0)).astype("f")
    for record in RECORDS:
        assert not np.array_equal(arrays(onnxinit.reinit(recorded(table, record), verify=False).model)["t"], table)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["sinusoids_with_padding", "hann", "mel", "alibi_symmetric", "schedule"])
def test_half_precision_hides_no_learned_part(name, dtype):
    random = np.random.default_rng(0)
    for how in ("stacked", "interleaved", "added", "multiplied"):
        table = mix(FORMULAS[name], how, 0.1, random)[0].astype(dtype)
        assert onnxinit.inspect(recorded(table, "code")).tensors[1].action != "kept", how


def test_one_learned_row_late_in_a_long_rotary_cache_is_seen():
    table = np.cos(tables.angles(40_000, 64))
    assert onnxinit.inspect(recorded(table, "rotary")).tensors[1].action == "kept"
    table[39_000] = noise(32) / 3
    assert onnxinit.inspect(recorded(table, "rotary")).tensors[1].action != "kept"


@pytest.mark.parametrize("name", tables.LEAVE_A_FEW)
def test_a_formula_that_leaves_a_few_numbers_stays_on_a_record_and_the_audit_counts_them(name):
    source = recorded(tables.LEAVE_A_FEW[name].astype("f"), "code")
    result = onnxinit.reinit(source, verify=False)
    audit = audit_of(Context(load(result.model)), Context(load(source)))
    assert result.tensors[1].action == "kept" and not audit.survivors
    assert audit.unexplained == result.tensors[1].unproven <= FEW + 1


@pytest.mark.parametrize("kind", ["base", "slope"])
def test_a_formula_of_one_learned_number_is_seldom_kept(kind):
    def table(number):
        if kind == "slope":
            return -abs(tables.DISTANCE) * number / 10
        return np.sin(np.outer(np.arange(64), tables.frequencies(32, 1e4 * number)))

    numbers = np.random.default_rng(0).uniform(0.5, 2, 100)
    rows = [onnxinit.inspect(recorded(table(each).astype("f"), "none")).tensors[1] for each in numbers]
    assert sum(row.action == "kept" for row in rows) <= 3


@pytest.mark.parametrize("kind", ["pruned", "clustered"])
def test_a_small_table_of_few_distinct_values_is_no_formula(kind):
    for seed in range(100):
        values = noise(4, 2, 3, 3, seed=seed)
        table = values * (abs(values) > 1.6) if kind == "pruned" else np.where(values > 0.5, *noise(2, seed=seed))
        if len(np.unique(table)) > 1:
            assert onnxinit.inspect(recorded(table, "code")).tensors[1].action != "kept", seed
