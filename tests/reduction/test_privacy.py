"""A report holds no name, path, trained value or real input, and says what it does hold."""

import getpass
import sys
import zipfile

import numpy as np
import onnx
import pytest
from failing import chain, lacks, outputs_of, reduced
from helpers import arrays, build, noise, save, trained

import onnxinit
from onnxinit import OnnxInitError
from onnxinit.reduction import marks
from onnxinit.storage import ledger


def contents(result):
    with zipfile.ZipFile(result.output) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def test_no_name_weight_or_input_is_left(tmp_path):
    source = chain("after = Erf(before)", head="float[falcon_batch,16] x0")
    source.doc_string = source.producer_name = source.graph.name = "falcon"
    x = noise(4, 16)
    result, model, inputs = reduced(source, lacks("MatMul"), tmp_path, inputs={"x0": x})
    written = contents(result)
    assert result.noise == "plain"
    assert not any(word in written for word in (b"falcon", b"onnxinit: ", x.tobytes()[:16]))
    assert not any(weight.tobytes()[:16] in written for weight in arrays(source).values())
    assert [result.names[name] for name in inputs] == ["x0"]
    assert list(ledger.read(model).random) == [model.graph.initializer[0].name]


def test_the_same_report_has_the_same_bytes(tmp_path):
    first, second = (reduced(chain("after = Erf(before)"), lacks("Erf"), tmp_path)[0].output.read_bytes() for _ in "ab")
    assert first == second


def test_a_learned_value_stays_learned_without_its_layer(tmp_path):
    text = "(float[1,16] x) => (float[1,16] y) { s = Abs(b)  y = Gemm(x, w, s) }"
    source = build(text, w=(16, 16), b=np.arange(16.0, dtype="f"))
    assert all(row.learned for row in onnxinit.inspect(source).tensors)
    _, model, _ = reduced(source, lacks("Abs"), tmp_path)
    assert np.ptp(*arrays(model).values()) < 1


def test_what_was_computed_from_a_weight_is_replaced(tmp_path):
    weight = trained(16, 16)
    _, model, _ = reduced(chain("t = Transpose(u)  after = Gemm(before, t)", u=weight), lacks("Gemm"), tmp_path)
    (fresh,) = arrays(model).values()
    assert abs(np.corrcoef(fresh.ravel(), weight.T.ravel())[0, 1]) < 0.3


def test_given_indices_are_replaced_by_valid_ones(tmp_path):
    source = build("(int64[1,12] ids) => (float[1,12,8] y) { e = Gather(table, ids)  y = Erf(e) }", table=(50, 8))
    ids = np.arange(30, 42)[None]
    _, _, inputs = reduced(source, lacks("Gather"), tmp_path, inputs={"ids": ids})
    (fresh,) = inputs.values()
    assert (fresh != ids).mean() > 0.5
    assert 0 <= fresh.min() <= fresh.max() < 50


def test_a_fault_of_large_values_gets_noise_of_that_size(tmp_path):
    def check(model, inputs):
        return lacks("Gemm")(model, inputs) or bool(abs(outputs_of(model, inputs)[0]).max() < 1000)

    source = chain("after = Gemm(before, u)", u=noise(16, 16) * 900)
    source.graph.output.insert(0, onnx.helper.make_tensor_value_info("after", 1, ["N", 16]))
    result, model, _ = reduced(source, check, tmp_path)
    assert result.noise == "sized"
    assert next(iter(arrays(model).values())).std() == pytest.approx(1024, rel=0.2)


def test_a_fault_that_needs_real_values_names_them_and_writes_nothing(tmp_path):
    bias = trained(16)
    source = chain("after = Gemm(before, u, secret)", u=(16, 16), secret=bias)

    def check(model, inputs):
        return bias.tobytes() not in model.read_bytes()

    with pytest.raises(OnnxInitError, match=r"real values of 'secret', so .* add `keep='secret'`$"):
        reduced(source, check, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["falcon.onnx"]
    result, _, _ = reduced(source, check, tmp_path, keep="secret")
    assert result.kept == ("secret",)
    assert arrays(source)["u"].tobytes()[-16:] not in contents(result)
    assert "some real ones" in result.text


def test_a_fault_that_needs_the_real_input_names_it(tmp_path):
    x = noise(2, 16)

    def check(model, inputs):
        return x.tobytes() not in inputs.read_bytes()

    with pytest.raises(OnnxInitError, match=r"`keep='x0'`$"):
        reduced(chain("after = Erf(before)"), check, tmp_path, inputs={"x0": x})


def test_a_fault_that_needs_a_name_is_refused(tmp_path):
    with pytest.raises(OnnxInitError, match="not once their names"):
        reduced(chain("after = Erf(before)"), lambda model, inputs: b"falcon2" not in model.read_bytes(), tmp_path)


def test_the_audit_stops_a_report_with_a_survivor(tmp_path, monkeypatch):
    monkeypatch.setattr(marks, "reached_by_weights", lambda graph: set())
    with pytest.raises(OnnxInitError, match="audit finds 'u'"):
        reduced(chain("t = Transpose(u)  after = Gemm(before, t)", u=(16, 16)), lacks("Gemm"), tmp_path)


def test_the_text_has_the_graph_and_the_output_without_paths(tmp_path):
    folder = tmp_path / "Project Falcon" / "plans"
    folder.mkdir(parents=True)
    script = folder / "falcon_tool.py"
    script.write_text("""import getpass, json, sys
print("by", getpass.getuser(), "from", sys.argv[1], "and /srv/falcon/config.json, C:\\\\Users\\\\falcon\\\\a.txt")
json.loads("x" if b"Erf" in open(sys.argv[1], "rb").read() else "1")""")
    result, _, _ = reduced(chain("after = Erf(before)"), [sys.executable, script, "{model}"], folder)
    assert "falcon" not in result.text.lower()
    assert f" {getpass.getuser()} " not in result.text
    for part in ("from model.onnx and config.json, a.txt", "JSONDecodeError", "= Erf (", f"onnx {onnx.__version__}"):
        assert part in result.text


def test_candidates_lie_in_a_private_folder_that_is_removed(tmp_path):
    folders = {}

    def check(model, inputs):
        folders[model.parent] = model.parent.stat().st_mode & 0o077
        model.with_suffix(".converted").touch()
        return lacks("Erf")(model, inputs)

    onnxinit.reduce(save(chain("after = Erf(before)"), tmp_path / "a.onnx"), check)
    assert set(folders.values()) == {0}
    assert not any(folder.exists() for folder in folders)
