"""The functions take what users hold, and answer in Python's terms."""

import io
import json
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import arrays, build, cli, conv_relu, noise, save, stack

import onnxinit
from onnxinit import OnnxInitError
from onnxinit.pipeline.public import with_arguments


def test_numpy_s_numbers_and_a_model_s_bytes_give_the_same_file():
    plain = onnxinit.reinit(stack(2), seed=3, classes=5, jitter=0.5, kaiming=True, input_shapes={"h0": (2, 64)})
    held = {"seed": np.uint8(3), "classes": np.int64(5), "jitter": np.float32(0.5), "kaiming": np.True_}
    data = stack(2).SerializeToString()
    assert onnxinit.reinit(data, input_shapes={"h0": np.array([2, 64])}, **held).model == plain.model


def test_no_seed_draws_one_and_reports_it():
    first, second = (onnxinit.reinit(conv_relu(), seed=None, verify=False) for _ in range(2))
    assert first.seed != second.seed
    assert onnxinit.reinit(conv_relu(), seed=first.seed, verify=False).model == first.model


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": io.BytesIO()}, "`model` cannot take this BytesIO. Pass a path, an onnx.ModelProto, its bytes or"),
        ({"model": b"model.onnx"}, "bytes are truncated or not an ONNX model"),
        ({"output": 3}, "`output` cannot take this int"),
        ({"progress": 3}, "`progress` cannot take this int"),
        ({"seed": 1.5}, "`seed` cannot take this float. Pass an integer"),
        ({"classes": "3"}, "`classes` cannot take this str"),
        ({"magnitude": "2"}, "`magnitude` cannot take this str. Pass a number"),
        ({"kaiming": "no"}, "`kaiming` cannot take this str. Pass True or False"),
        ({"keep": [1]}, "`keep` cannot take this list. Pass a string or several"),
        ({"device": 0}, "`device` cannot take this int"),
        ({"scheme": 3}, "`scheme` cannot take this int"),
        ({"inputs": {"x": [[1, 2], [3]]}}, "`inputs` cannot take this list. Pass NumPy arrays"),
        ({"input_shapes": {"x": "1,16"}}, "`input_shapes` cannot take this str"),
    ],
)
def test_another_type_is_an_error_that_names_those_that_work(arguments, message):
    with pytest.raises(OnnxInitError, match=message):
        onnxinit.reinit(**{"model": conv_relu(), **arguments})


def test_so_it_is_for_weights_and_for_folders():
    with pytest.raises(OnnxInitError, match=r"`weights` cannot take this ndarray. Pass a path, a torch.nn.Module"):
        onnxinit.refit(conv_relu(), np.ones(3))
    with pytest.raises(OnnxInitError, match="`models` cannot take this ModelProto"):
        onnxinit.reinit_all(conv_relu())


@pytest.mark.parametrize(
    ("function", "argument"),
    [("strip", "weights"), ("verify", "against"), ("reduce", "output"), ("reinit_all", "output")],
)
def test_a_wrong_type_is_named_by_its_own_argument(function, argument, tmp_path):
    with pytest.raises(OnnxInitError, match=f"`{argument}` cannot take this int"):
        getattr(onnxinit, function)(save(conv_relu(), tmp_path / "m.onnx"), **{argument: 3})


def test_an_error_names_the_argument_and_the_command_line_the_flag(tmp_path):
    with pytest.raises(OnnxInitError, match=r"^`channel_shared=True` is about new slopes. Add `prelu=True`.$"):
        onnxinit.reinit(conv_relu(), channel_shared=True)
    done = cli("reinit", save(conv_relu(), tmp_path / "m.onnx"), "--channel-shared", status=1)
    assert "--channel-shared is about new slopes. Add --prelu." in done.stderr


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Try `reinit --calibrate`, or --jitter 0.01.", "Try `reinit(calibrate=True)`, or `jitter=0.01`."),
        ("The source's '--keep' is odd: --keep '-o'.", "The source's '--keep' is odd: `keep='-o'`."),
        ("Pass --input-shape a:0:1,N, or --input", "Pass `input_shapes={'a:0': [1, N]}`, or `inputs`"),
        ("Pass it to --from or -o, or --device cpu.", "Pass it to `weights` or `output`, or `device='cpu'`."),
        ("It said --unknown-flag, in a x-o.", "It said --unknown-flag, in a x-o."),
    ],
)
def test_flags_become_arguments_and_names_stay(written, read):
    assert with_arguments(written) == read


def test_results_print_in_a_few_lines():
    model = stack(40, 4)
    fresh = onnxinit.reinit(model, calibrate=True, prelu=True, anonymize=True)
    results = [fresh, onnxinit.inspect(model), onnxinit.signal(model), onnxinit.verify(model, model)]
    results += [onnxinit.refit(model, arrays(model)), onnxinit.strip(model), onnxinit.relu_to_prelu(model)]
    assert max(len(repr(each)) for each in results) < 800
    assert "status='verified'" in repr(fresh) and f"tensors=<{len(fresh.tensors)} items>" in repr(fresh)


def test_without_the_train_extra_the_error_names_it(tmp_path):
    program = "import sys, onnxinit.cli.main; sys.modules['onnx2fx'] = None; onnxinit.cli.main.run()"
    arguments = ["signal", save(conv_relu(), tmp_path / "m.onnx"), "--backward"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 1 and "`train` extra" in done.stderr and "Traceback" not in done.stderr


def linear(node="/proj/MatMul", name="onnx::MatMul_7"):
    model = build("(float[1,5,8] x) => (float[1,5,8] y) { y = MatMul(x, w) }", w=(8, 8))
    model.graph.node[0].name = node
    model.graph.node[0].input[1] = model.graph.initializer[0].name = name
    return model


def test_a_square_weight_is_transposed_only_where_the_file_shows_its_module():
    state = {"proj.weight": noise(8, 8), "norm.num_batches_tracked": np.array(3)}
    np.testing.assert_equal(arrays(onnxinit.refit(linear(), state).model)["onnx::MatMul_7"], noise(8, 8).T)
    for model in (linear(node="MatMul_3"), linear(node="/other/MatMul"), linear(name="proj.kernel")):
        with pytest.raises(OnnxInitError, match=r"transposed and renamed 'proj.weight'"):
            onnxinit.refit(model, state)


@pytest.mark.parametrize(
    ("kind", "dtype", "data"),
    [("F8_E8M0", ml_dtypes.float8_e8m0fnu, b"\x7f\x80"), ("F4", ml_dtypes.float4_e2m1fn, b"\x42")],
)
def test_the_newer_types_of_safetensors_are_read(kind, dtype, data, tmp_path):
    model = build("(float[2] x) => (float[2] y) { c = Cast<to=1>(s)  y = Mul(x, c) }", 24, 12, s=np.full(2, 4, dtype))
    header = json.dumps({"s": {"dtype": kind, "shape": [2], "data_offsets": [0, len(data)]}}).encode()
    (tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    result = onnxinit.refit(model, tmp_path / "w.safetensors", verify=False)
    assert arrays(result.model)["s"].astype(float).tolist() == [1, 2]


def test_an_npz_is_opened_once(tmp_path, monkeypatch):
    np.savez(tmp_path / "w.npz", **arrays(stack(20, 4)))
    opened, real = [], zipfile.ZipFile.__init__
    monkeypatch.setattr(zipfile.ZipFile, "__init__", lambda *given, **named: opened.append(real(*given, **named)))
    onnxinit.refit(stack(20, 4), tmp_path / "w.npz", verify=False)
    assert len(opened) == 1


def heads(tail, **more):
    text = f"""(float[N,16] x) => (float[N,10] y) {{ h = MatMul(x, v)
        [one] p = Gemm(h, w, b)  [other] q = Gemm(h, u, a)  {tail} }}"""
    return build(text, **{"v": (16, 16), "w": (16, 10), "b": (10,), "u": (16, 10), "a": (10,), **more})


@pytest.mark.parametrize("more", [{}, {"u": (16, 1), "a": (1,)}])
def test_heads_that_are_summed_are_resized_together_and_one_of_a_single_output_stays(more):
    result = onnxinit.reinit(heads("s = Add(p, q)  y = Mul(s, half)", half=0.5, **more), classes=3)
    assert result.verification.outputs[0].shape == (1, 3)
    assert arrays(result.model)["u"].shape == (16, 1 if more else 3)


@pytest.mark.parametrize(
    ("tail", "only", "message"),
    [
        ("y = Add(p, q)", "one", "'other' is not chosen"),
        ("[join] y = Concat<axis=0>(p, q)", "one", "tied to them: 'join'"),
    ],
)
def test_a_head_that_cannot_change_alone_is_refused_without_a_run(tail, only, message):
    with pytest.raises(OnnxInitError, match=message):
        onnxinit.reinit(heads(tail), classes=3, only=only, verify=False)


NAMES = [f"falcon{number}" for number in range(10)]


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("names", str(dict(enumerate(NAMES)))),
        ("birds", json.dumps(NAMES)),
        ("character", "\n".join(NAMES[1:])),
        ("birds", ",".join(NAMES)),
        ("config", json.dumps({"size": 8, "id2label": dict(enumerate(NAMES))})),
    ],
)
def test_old_class_names_do_not_stay_beside_a_new_count(key, text):
    model = heads("y = Add(p, q)")
    onnx.helper.set_model_props(model, {key: text, "num_classes": "10", "imgsz": "[640, 640]", "stride": "10"})
    result = onnxinit.reinit(model, classes=3)
    left = {entry.key: entry.value for entry in result.model.metadata_props if not entry.key.startswith("onnxinit")}
    assert left == {"num_classes": "3", "imgsz": "[640, 640]", "stride": "10"} and key in result.notes[1]
    assert b"falcon" in onnxinit.reinit(model, classes=10).model.SerializeToString()


def test_nor_in_a_folder_s_configuration(tmp_path):
    save(heads("y = Add(p, q)"), tmp_path / "m" / "model.onnx")
    labels = {
        "id2label": dict(enumerate(NAMES)),
        "label2id": dict(zip(NAMES, range(10), strict=True)),
        "num_labels": 10,
    }
    (tmp_path / "m" / "config.json").write_text(json.dumps(labels | {"hidden_size": 10}))
    for _ in range(2):
        output = onnxinit.reinit_all(tmp_path / "m", classes=2).output
    assert json.loads((output / "config.json").read_text()) == {
        "id2label": {"0": "class0", "1": "class1"},
        "label2id": {"class0": 0, "class1": 1},
        "num_labels": 2,
        "hidden_size": 10,
    }


def test_layers_that_were_merged_before_training_are_named_as_the_cause():
    model = build("(float[1,8] x) => (float[1,8] y) { a = MatMul(x, first)  y = MatMul(a, first) }", first=(8, 8))
    with pytest.raises(OnnxInitError, match=r"no 'second'.*merged layers with equal weights"):
        onnxinit.refit(model, {"first": noise(8, 8), "second": noise(8, 8, seed=1)})
