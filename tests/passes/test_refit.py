"""Weights go out by name and come back, and a training loop gets what it needs."""

import json
import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import ROOT, arrays, build, cli, conv_relu, files, noise, save
from init import test_quantized
from ops import test_formats
from safetensors.numpy import load_file, save_file

import onnxinit
from onnxinit import OnnxInitError

ATTRIBUTES = """(float[2,4] x, string[2] t) => (float[2,4] y, int64[2] n) { g = Gemm<alpha=0.7312458>(x, w, b)
    s = ai.onnx.ml.Scaler<offset=[0.123457,1.234571,2.345712,3.457123],
        scale=[1.1234567,2.1234567,0.3123457,0.412345]>(g)
    y = Mul(s, gain)  n = ai.onnx.ml.CategoryMapper<cats_strings=["ant","bee"], cats_int64s=[7,3]>(t) }"""
SOURCES = {
    "digits": lambda _: onnx.load(ROOT / "models" / "digits_cnn.onnx"),
    "attributes_and_words": lambda _: build(ATTRIBUTES, w=(4, 4), b=(4,), gain=()),
    "int4": lambda _: test_quantized.formats(0)["blocked_int4"],
    "float8": lambda _: test_quantized.formats(0)["float8"],
    "g_idx": lambda _: test_formats.make("g_idx"),
    "static": lambda folder: test_quantized.quantized_cnn(folder, test_quantized.FORMS[0][0]),
}


def contents(model):
    model = onnx.load(model)
    values = {name: values.tobytes() for name, values in arrays(model).items()}
    return values | {node.output[0]: list(node.attribute) for node in model.graph.node}


@pytest.mark.parametrize("name", SOURCES)
def test_strip_and_refit_give_back_every_stored_value(tmp_path, name):
    source = save(SOURCES[name](tmp_path), tmp_path / "m.onnx")
    bare = onnxinit.strip(source, weights=tmp_path / "w.safetensors").output
    for shell in (bare, onnxinit.reinit(source, kaiming=True).output):
        for weights in (tmp_path / "w.safetensors", source):
            result = onnxinit.refit(shell, weights)
            assert contents(source).items() <= contents(result.output).items()
            assert not result.not_given and result.verification.status == "verified"
            assert b"onnxinit.reinit" not in result.output.read_bytes()
            assert b"WEIGHTLESS" not in result.output.read_bytes()


def test_the_safetensors_package_reads_ours_and_we_read_its(tmp_path):
    source = save(conv_relu(), tmp_path / "m.onnx")
    cli("strip", source, "--weights", tmp_path / "ours.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "ours.safetensors"), arrays(source))
    save_file({"w": noise(32, 16, 3, 3).astype(np.float16), "b": noise(32).astype(float)}, tmp_path / "its.safetensors")
    printed = cli("refit", tmp_path / "m.stripped.onnx", "--from", tmp_path / "its.safetensors").stdout
    after = arrays(tmp_path / "m.stripped.refit.onnx")
    assert "2 tensors, 2 of them cast" in printed and after["w"].dtype == np.float32
    np.testing.assert_array_equal(after["w"], noise(32, 16, 3, 3).astype(np.float16))


def test_an_anonymous_stand_in_that_a_vendor_edited_takes_the_real_weights(tmp_path):
    model = conv_relu()
    bare = onnxinit.strip(model, anonymize=True, weights=tmp_path / "w.safetensors")
    edited = onnxinit.reinit(bare.model).model
    edited.graph.node[-1].op_type = "Sigmoid"
    after = arrays(onnxinit.refit(edited, tmp_path / "w.safetensors").model)
    np.testing.assert_equal({bare.anonymized.names[name]: values for name, values in after.items()}, arrays(model))


@pytest.mark.parametrize("saver", [np.savez, np.savez_compressed])
def test_npz_in_any_order_of_bytes(tmp_path, saver):
    saver(tmp_path / "w.npz", w=np.asfortranarray(noise(32, 16, 3, 3)), b=noise(32).astype(">f8"))
    after = arrays(onnxinit.refit(conv_relu(), tmp_path / "w.npz").model)
    np.testing.assert_equal(after, {"w": noise(32, 16, 3, 3), "b": noise(32)})


@pytest.mark.parametrize("command", [onnxinit.strip, onnxinit.reinit])
def test_what_is_not_given_is_counted_and_the_model_stays_marked_as_random(command):
    with pytest.raises(OnnxInitError, match=r"'w' would stay random.*partial=True"):
        onnxinit.refit(command(conv_relu()).model, {"b": noise(32)})
    result = onnxinit.refit(command(conv_relu()).model, {"b": noise(32)}, partial=True)
    assert result.not_given == result.random == ("w",) and "onnxinit.reinit" in {
        entry.key for entry in result.model.metadata_props
    }
    assert arrays(result.model)["w"].std() > 0 and np.array_equal(arrays(result.model)["b"], noise(32))


def test_a_model_is_trained_again_once_all_that_was_redrawn_is_given():
    once = onnxinit.reinit(onnx.load(ROOT / "models" / "digits_cnn.onnx"), only="8.*").model
    twice = onnxinit.reinit(once, only="10.*").model
    made = json.loads(twice.metadata_props[-1].value)
    assert (made["earlier"][0]["only"], made["only"]) == (["8.*"], ["10.*"])
    for given, is_random in ((["10.*"], True), (["8.*", "10.*"], False)):
        moved = {name: each.values + 0.01 for name, each in onnxinit.trainable(twice, only=given).items()}
        model = onnxinit.refit(twice, moved, partial=is_random).model
        assert ("onnxinit.reinit" in {entry.key for entry in model.metadata_props}) == is_random


def test_every_misfit_is_listed_and_nothing_is_written(tmp_path):
    source = save(conv_relu(), tmp_path / "m.onnx")
    np.savez(tmp_path / "w.npz", w=noise(32, 16, 3), b=np.ones(32, int), stray=noise(2))
    before, error = files(tmp_path), cli("refit", source, "--from", tmp_path / "w.npz", status=1).stderr
    assert "no 'stray'" in error and "'w' is float32[32, 16, 3] and must be float32[32, 16, 3, 3]" in error
    assert "'b' is int64" in error and files(tmp_path) == before
    with pytest.raises(OnnxInitError, match="too large for float16"):
        half = build("(float16[1,4] x) => (float16[1,4] y) { y = MatMul(x, w) }", w=noise(4, 4).astype(np.float16))
        onnxinit.refit(half, {"w": np.full((4, 4), 1e6)})


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", ["w.npz", "w.pt", "w.safetensors", "w.onnx", "absent.npz"])
def test_nothing_is_unpickled_and_a_bad_file_is_one_line(tmp_path, name):
    source = save(conv_relu(), tmp_path / "m.onnx")
    np.savez(tmp_path / "w.npz", w=np.array([Bomb()]))
    for other in ("w.pt", "w.safetensors", "w.onnx"):
        (tmp_path / other).write_bytes((tmp_path / "w.npz").read_bytes())
    error = cli("refit", source, "--from", name, status=1, cwd=tmp_path).stderr
    assert name in error and error.count("\n") == 1 and not (tmp_path / "unpickled").exists()


def test_no_file_of_weights_is_ever_replaced(tmp_path):
    source, weights = save(conv_relu(), tmp_path / "m.onnx"), tmp_path / "w.safetensors"
    bare = onnxinit.strip(source, weights=weights).output
    before = files(tmp_path)
    with pytest.raises(OnnxInitError, match="exists, and may hold other weights"):
        onnxinit.strip(source, weights=weights)
    for given in (weights, source):
        with pytest.raises(OnnxInitError, match="would replace the source"):
            onnxinit.refit(bare, given, given)
    assert files(tmp_path) == before


def test_trainable_tensors_come_by_name_and_role_and_go_back():
    model = onnxinit.relu_to_prelu(onnx.load(ROOT / "models" / "digits_cnn.onnx")).model
    tensors = onnxinit.trainable(model)
    assert {name for name, each in tensors.items() if each.is_statistic} == {
        name for name in tensors if "running" in name
    }
    assert {each.role for each in tensors.values() if each.decays} == {"weight"}
    assert sum(each.role == "slope" for each in tensors.values()) == 3
    doubled = {name: (2 * each.values).astype(ml_dtypes.bfloat16) for name, each in tensors.items()}
    np.testing.assert_equal(arrays(onnxinit.refit(model, tensors).model), arrays(model))
    np.testing.assert_array_equal(arrays(onnxinit.refit(model, doubled).model)["8.weight"], doubled["8.weight"])


def shards(folder):
    weights = {"w": noise(32, 16, 3, 3), "b": noise(32)}
    for name, values in weights.items():
        save_file({name: values}, folder / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in weights}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8-sig")
    return weights


@pytest.mark.parametrize("given", [["w.safetensors", "b.safetensors"], ["model.safetensors.index.json"]])
def test_shards_are_read_by_name_or_by_their_index(tmp_path, given):
    weights, bare = shards(tmp_path), onnxinit.strip(conv_relu(), tmp_path / "bare.onnx").output
    cli("refit", bare, *(word for name in given for word in ("--from", tmp_path / name)))
    np.testing.assert_equal(arrays(tmp_path / "bare.refit.onnx"), weights)


def test_shards_that_disagree_or_fall_short_are_refused(tmp_path):
    shards(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    with pytest.raises(OnnxInitError, match="'b' is given twice, with different values"):
        onnxinit.refit(conv_relu(), [index, {"b": noise(32, seed=1)}])
    save_file({"other": noise(2)}, tmp_path / "b.safetensors")
    with pytest.raises(OnnxInitError, match="lists 'b', which no shard holds"):
        onnxinit.refit(conv_relu(), index)
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(OnnxInitError, match=r"Cannot read .*b\.safetensors"):
        onnxinit.refit(conv_relu(), index)


@pytest.mark.parametrize("given", ["table", "head"])
@pytest.mark.parametrize("command", [onnxinit.strip, onnxinit.reinit])
def test_a_tied_weight_that_is_given_once_fills_both_copies(command, given):
    text = "(int64[3] i) => (float[3,50] y) { e = Gather(table, i)  y = MatMul(e, head) }"
    shell = command(build(text, table=noise(50, 16), head=noise(50, 16).T.copy())).model
    expected = {"table": noise(50, 16, seed=1), "head": noise(50, 16, seed=1).T}
    result = onnxinit.refit(shell, {given: expected[given]})
    np.testing.assert_equal(arrays(result.model), expected)
    assert len(result.tied) == 1 and not result.not_given


def test_random_values_do_not_pass_for_trained_ones(tmp_path):
    start = onnxinit.reinit(conv_relu()).model
    onnxinit.strip(start, weights=tmp_path / "w.safetensors")
    for shell, weights in ((conv_relu(), start), (conv_relu(), tmp_path / "w.safetensors"), (start, arrays(start))):
        with pytest.raises(OnnxInitError, match=r"given for 'w'.* are random"):
            onnxinit.refit(shell, weights)
        assert b"onnxinit.reinit" in onnxinit.refit(shell, weights, partial=True).model.SerializeToString()


def test_a_fresh_model_that_another_program_has_trained_is_taken_for_trained():
    trained = onnxinit.reinit(conv_relu()).model
    for tensor in trained.graph.initializer:
        tensor.raw_data = noise(*tensor.dims).tobytes()
    assert not onnxinit.refit(onnxinit.strip(conv_relu()).model, trained).random
