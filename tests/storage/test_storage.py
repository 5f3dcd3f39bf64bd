"""Files as people have them are read, bad ones are named, and the output is stored as the source was."""

import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from helpers import arrays, assert_uniform, build, conv_relu, files, needs_links, noise, run, save, sparse_file_model
from onnx import helper, numpy_helper

import onnxinit
from onnxinit.storage import write

WHOLE = conv_relu().SerializeToString()


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return buffer.getvalue()


def short_tensor(name):
    model = conv_relu()
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.raw_data = tensor.raw_data[:-4]
    return model.SerializeToString()


BAD = {
    "is empty": b"",
    "truncated": WHOLE[:9000],
    "no opset": WHOLE[:-6],
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "PyTorch checkpoint": zipped(),
    "pickle": pickle.dumps({"weight": [1.0]}, protocol=2),
    "web page": b"<!DOCTYPE html><html></html>",
    "'w' holds 18428 bytes": short_tensor("w"),
    "'b' holds 124 bytes": short_tensor("b"),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_file_is_refused_by_its_cause(tmp_path, cause):
    (tmp_path / "m.onnx").write_bytes(BAD[cause])
    with pytest.raises(onnxinit.OnnxInitError, match=cause):
        onnxinit.reinit(tmp_path / "m.onnx")
    assert list(files(tmp_path)) == ["m.onnx"]


@pytest.mark.parametrize(("name", "cause"), [(".", "is a folder"), ("absent.onnx", "No such file")])
def test_what_is_no_file(tmp_path, name, cause):
    with pytest.raises(onnxinit.OnnxInitError, match=cause):
        onnxinit.verify(tmp_path / name)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("location", "gone.data", "'gone.data' is missing"),
        ("location", "../m.onnx.data", "outside"),
        ("location", "/etc/hostname", "outside"),
        pytest.param("location", "link.data", "outside", marks=needs_links),
        ("offset", "999999", "ends before tensor 'w'"),
        ("offset", "-1", "bad offset"),
        ("length", "8", "holds 8 bytes"),
    ],
)
def test_bad_data_file(tmp_path, key, value, cause):
    save(conv_relu(), tmp_path / "m.onnx", external=True)
    path = save(conv_relu(), tmp_path / "in" / "m.onnx", external=True)
    (tmp_path / "in" / "link.data").symlink_to(tmp_path / "m.onnx.data")
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    path.write_bytes(model.SerializeToString())
    with pytest.raises(onnxinit.OnnxInitError, match=cause):
        onnxinit.reinit(path)


@pytest.mark.parametrize("external", [False, True])
def test_output_is_stored_as_the_source_was_and_does_not_grow(tmp_path, external):
    source = save(conv_relu(), tmp_path / "m.onnx", external)
    output = onnxinit.reinit(source, factor_type="in").output
    first = files(tmp_path)
    assert output == tmp_path / "m.reinit.onnx" and ("m.reinit.onnx.data" in first) == external
    assert_uniform(arrays(output)["w"], 144)
    onnxinit.reinit(source, factor_type="in")
    assert files(tmp_path) == first


def test_external_data_on_request_or_when_it_would_not_fit(tmp_path, monkeypatch):
    source = save(conv_relu(), tmp_path / "m.onnx")
    onnxinit.reinit(source, tmp_path / "a.onnx", external_data=True)
    monkeypatch.setattr(write, "MAX_FILE_BYTES", 10_000)
    onnxinit.reinit(source, tmp_path / "b.onnx")
    assert (tmp_path / "a.onnx.data").read_bytes() == (tmp_path / "b.onnx.data").read_bytes()
    np.testing.assert_array_equal(arrays(tmp_path / "a.onnx")["w"], arrays(onnxinit.reinit(conv_relu()).model)["w"])


def test_external_constants_in_branches_and_functions_run(tmp_path):
    model = build("""(bool c, float[2,32] x) => (float[2,32] y) { y = If(c) <
        then_branch = t () => (float[2,32] a) { a = local.F(x) },
        else_branch = e () => (float[2,32] b) { b = local.F(x) }> }
        <domain: "local", opset_import: ["": 17]> F (v) => (out) { out = MatMul(v, k) }""")
    model.functions[0].node.insert(
        0, helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(noise(32, 32)))
    )
    result = onnxinit.reinit(model, tmp_path / "m.onnx", external_data=True, calibrate=True)
    assert result.verification.status == "verified" and (tmp_path / "m.onnx.data").stat().st_size == 4096


def test_a_replaced_output_takes_its_data_file_along(tmp_path):
    output = onnxinit.reinit(conv_relu(), tmp_path / "out.onnx", external_data=True).output
    onnxinit.reinit(conv_relu(), output)
    assert list(files(tmp_path)) == ["out.onnx"]


@needs_links
def test_hugging_face_cache_links_are_read_and_never_written(tmp_path):
    save(conv_relu(), tmp_path / "snapshot" / "模型 1.onnx", external=True)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(sorted((tmp_path / "snapshot").iterdir())):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(number)))
    blobs, source = files(tmp_path / "blobs"), tmp_path / "snapshot" / "模型 1.onnx"
    assert onnxinit.relu_to_prelu(source).verification.status == "verified"
    assert len(onnxinit.signal(source).layers) == 1
    assert files(tmp_path / "blobs") == blobs


def test_nothing_else_changes(tmp_path):
    model = build("(float[2,300] x) => (float[2,300] y) { a = Add(x, b)  y = Mul(a, ramp) }", b=(300,), ir=10)
    model.graph.initializer.append(helper.make_tensor("ramp", 1, [300], np.arange(300.0)))
    for part in (model, model.graph, *model.graph.node, *model.graph.initializer):
        part.doc_string = "documented"
        part.metadata_props.add(key="labels", value="cat,dog")
        part.MergeFromString(b"\xfa\x3e\x03abc")
    model.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT
    before = model.SerializeToString()
    for given in (model, save(model, tmp_path / "m.onnx")):
        result = onnxinit.reinit(given)
        after = result.model or onnx.load(result.output)
        assert after.metadata_props.pop().key == "onnxinit.reinit"
        after.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data
        assert after.SerializeToString() == before == model.SerializeToString()


def test_dry_run_writes_nothing(tmp_path):
    result = onnxinit.reinit(save(conv_relu(), tmp_path / "m.onnx"), dry_run=True)
    assert [tensor.action for tensor in result.tensors] == ["drawn", "reset"]
    assert list(files(tmp_path)) == ["m.onnx"]


def test_a_model_proto_is_returned_runnable():
    assert run(onnxinit.reinit(conv_relu()).model, {"x": noise(1, 16, 8, 10)})[0].any()


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak of resident memory")
def test_memory_does_not_grow_with_the_weights(tmp_path):
    source = sparse_file_model(tmp_path / "m.onnx", 1, 12288)  # one tensor of 600 MB
    script = """import onnxinit, os, sys; os.sched_getaffinity = lambda _: range(64)
onnxinit.reinit(sys.argv[1], kaiming=True, verify=False)
print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"""
    peak_kib = int(subprocess.run([sys.executable, "-c", script, source], capture_output=True, check=True).stdout)
    assert (tmp_path / "m.reinit.onnx.data").stat().st_size == 4 * 12288**2
    (tmp_path / "m.reinit.onnx.data").unlink()
    assert peak_kib < 150_000
