"""What goes with a folder's models: it leaks nothing, it still loads, and the audit searches all of it."""

import base64
import gzip
import io
import json
import pickle
import zipfile
import zlib

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import arrays, build, cli, conv_relu, files, noise, save
from onnx.external_data_helper import set_external_data

import onnxinit
from onnxinit import OnnxInitError

V, W = noise(64, 48), noise(48, 32)


def two_layers(dtype=np.float32, seed=0):
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    text = f'({kind}[1,64] "/net/in/x") => ({kind}[1,32] y) {{ a = MatMul("/net/in/x", v)  y = MatMul(a, w) }}'
    return build(text, v=V.astype(dtype), w=noise(48, 32, seed=seed).astype(dtype))


def write(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return root


def folder_with(tmp_path, contents, model="model.onnx"):
    save(two_layers(), tmp_path / "in" / model)
    return write(tmp_path / "in", contents)


def save_with_data(model, path, **locations):
    path.parent.mkdir(parents=True, exist_ok=True)
    for tensor in model.graph.initializer:
        set_external_data(tensor, locations[tensor.name])
    onnx.save(model, path)


def everything(folder):
    return b"\n".join(name.encode() + (data or b"") for name, data in files(folder).items())


@pytest.mark.parametrize("name", ["model.onnx.json", "config.json"])
@pytest.mark.parametrize("form", ["json", "protobuf", "lists"])
def test_a_model_under_the_name_of_settings_is_left_out(tmp_path, name, form):
    if form == "lists":
        name, content = "model.onnx.json", {"w": W.tolist()}
    else:
        content = onnx.serialization.registry.get(form).serialize_proto(two_layers())
    result = onnxinit.reinit_all(folder_with(tmp_path, {name: content}), verify=False)
    assert (result.copied, result.left_out) == ((), (name,))


def test_paths_go_from_every_kind_of_settings_and_names_that_look_like_paths_stay(tmp_path):
    private = {
        "dataset": "/srv/falcon/my data/v7",
        "runs": ["C:\\srv\\falcon\\run"],
        "call": "train --in=/srv/falcon/x -v",
    }
    public = {"inputs": {"x": "/net/in/x"}, "chat_template": "a /b/c d", "url": "https://a.org/b/c", "sep": "/"}
    settings = private | public | {"by_file": {"/srv/falcon/a.wav": 1}}
    names = ("model.onnx.json", "model_index.json", "tokenizer_config.json")
    contents = dict.fromkeys(names, json.dumps(settings).encode("utf-16")) | {
        "config.yaml": b"at: /srv/falcon/a\nn: 2\n"
    }
    output = onnxinit.reinit_all(folder_with(tmp_path, contents), verify=False).output
    assert b"falcon" not in everything(output) and (output / "config.yaml").read_bytes() == b"at: \nn: 2\n"
    for name in names:
        assert public.items() <= json.loads((output / name).read_bytes()).items()


def test_settings_that_hold_a_list_of_numbers_are_named(tmp_path):
    settings = {"mean": noise(80).tolist(), "image_std": [0.229, 0.224, 0.225], "suppress": [*range(50)]}
    printed = cli("reinit", folder_with(tmp_path, {"preprocessor_config.json": settings}), "--no-verify").stdout
    assert printed.count("holds a list") == 1 and "mean in preprocessor_config.json holds a list" in printed


@pytest.mark.parametrize("command", [onnxinit.reinit_all, onnxinit.strip_all])
def test_anonymize_leaves_no_label_name_vocabulary_or_subfolder(tmp_path, command):
    settings = {
        "_name_or_path": "secret/v7",
        "architectures": ["SecretNet"],
        "id2label": {"0": "secret", "1": "secret too"},
        "label2id": {"secret": 0, "secret too": 1},
        "speakers": {"secret a": 0, "secret b": 1},
        "class_weights": {"secret": 2.5},
        "model_type": "bert",
        "hidden_size": 64,
        "decoder": {"filename": "secret run/onnx/model.onnx", "inputs": {"ids": "/net/in/x"}},
    }
    contents = {"config.json": settings, "vocab.txt": b"secret", "tokenizer.json": ["secret"], "secret/config.json": {}}
    source = folder_with(tmp_path, contents, "secret run/onnx/model.onnx")
    result = command(source, anonymize=True)
    assert b"secret" not in everything(result.output).lower()
    assert json.loads((result.output / "config.json").read_bytes()) == {
        "id2label": {"0": "class0", "1": "class1"},
        **{key: {"class0": 0, "class1": 1} for key in ("label2id", "speakers")},
        "class_weights": {"class0": 2.5},
        "model_type": "bert",
        "hidden_size": 64,
        "decoder": {"filename": "part1/onnx/model.onnx", "inputs": {"ids": "/net/in/x"}},
    }
    if command is onnxinit.reinit_all:
        assert not onnxinit.verify_all(result.output, source, require_fresh=True).models[0].audit.survivors


def test_what_a_configuration_or_a_speech_loader_needs_is_carried_and_no_learned_file(tmp_path):
    needed = ["tiny-tokens.txt", "lexicon-us-en.txt", "bpe.model", "date.fst", "espeak-ng-data/lang/gmw/en"]
    named = {"vision": {"config_filename": "eyes.json", "adapter_filename": "lora.json"}, "train_file": "data.json"}
    settings = {"genai_config.json": named, "eyes.json": {}, "model.onnx.json": {"audio": {"sample_rate": 22050}}}
    learned = ["voices.bin", "am.mvn", "lora.json", "data.json"]
    result = onnxinit.reinit_all(folder_with(tmp_path, dict.fromkeys(needed + learned, b"{}") | settings), verify=False)
    assert set(result.copied) == {*needed, *settings} and set(result.left_out) == set(learned)


@pytest.mark.parametrize("through_strip", [False, True])
def test_data_files_keep_their_names(tmp_path, through_strip):
    save_with_data(two_layers(), tmp_path / "in/onnx/model.onnx", v="model.onnx_data", w="model.onnx_data_1")
    source = onnxinit.strip_all(tmp_path / "in").output if through_strip else tmp_path / "in"
    result = onnxinit.reinit_all(source)
    assert set(files(result.output / "onnx")) == {"model.onnx", "model.onnx_data", "model.onnx_data_1"}
    assert result.models[0].verification.status == "verified"


@pytest.mark.parametrize("chain", ["reinit", "anonymous", "strip"])
def test_shared_initializers_point_at_their_tensor(tmp_path, chain):
    """The second model reads `v` from the first one's data file, as GenAI's builder arranges."""
    save_with_data(two_layers(), tmp_path / "in/model.onnx", v="model.onnx.data", w="model.onnx.data")
    save_with_data(two_layers(seed=1), tmp_path / "in/a.onnx", v="model.onnx.data", w="a.onnx.data")
    shared = [{"name": name, "data_file": "model.onnx.data", "offset": "7", "length": "7"} for name in "vw"]
    parts = {"decoder": ("model.onnx", shared), "mtp": ("a.onnx", shared[:1])}
    config = {part: {"filename": file, "shared_initializers": listed} for part, (file, listed) in parts.items()}
    source = write(tmp_path / "in", {"genai_config.json": {"model": config}})
    source = onnxinit.strip_all(source).output if chain == "strip" else source
    for _ in range(2):
        output = onnxinit.reinit_all(source, anonymize=chain == "anonymous", verify=False).output
    assert {name for name in files(output) if "data" in name} == {"a.onnx.data", "model.onnx.data"}
    for part, section in json.loads((output / "genai_config.json").read_bytes())["model"].items():
        assert len(section["shared_initializers"]) == len(parts[part][1])
        for entry in section["shared_initializers"]:
            data = (output / entry["data_file"]).read_bytes()[int(entry["offset"]) :][: int(entry["length"])]
            assert data == arrays(output / section["filename"])[entry["name"]].tobytes()


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w", data)
    return buffer.getvalue()


HARMLESS = {"notes.txt": b"x 0.5, 1.25", "._model.onnx": b"\0\5\26\7", "about.json": {"ir_version": 8}}
LEFT_BEHIND = {
    "config.json": json.dumps({"w": W.round(6).tolist()}).encode(),
    "model.onnx.json": onnx.serialization.registry.get("json").serialize_proto(two_layers()),
    ".cache/blob": b"odd" + W.tobytes(),
    ".git/objects/ab/cdef": zlib.compress(b"blob 6144\0" + W.tobytes()),
    "bfloat16.safetensors": W.astype(ml_dtypes.bfloat16).tobytes(),
    "transposed_float16.bin": W.T.astype(np.float16).tobytes(),
    "weights.npz": zipped(W.tobytes()),
    "utf16.json": json.dumps(W.tolist()).encode("utf-16"),
    "weights.gz": gzip.compress(W.tobytes()),
    "base64.json": json.dumps({"w": base64.b64encode(W.tobytes()).decode()}).encode(),
    "wrapped_base64.txt": b"begin\n" + base64.encodebytes(W.tobytes()),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", LEFT_BEHIND)
def test_the_audit_searches_all_that_would_be_handed_over(tmp_path, name, dtype):
    save(two_layers(dtype), tmp_path / "in/model.onnx")
    output = write(onnxinit.reinit_all(tmp_path / "in", verify=False).output, HARMLESS)
    onnxinit.verify_all(output, tmp_path / "in", require_fresh=True)
    with pytest.raises(OnnxInitError, match="Not fresh") as caught:
        onnxinit.verify_all(write(output, {name: LEFT_BEHIND[name]}), tmp_path / "in", require_fresh=True)
    assert f"the file {name}" in [each.found_in for each in caught.value.result.models[0].audit.survivors]


@pytest.mark.parametrize("axes", [(2, 3, 1, 0), (0, 2, 3, 1)], ids=["keras", "tflite"])
def test_the_audit_finds_a_kernel_in_another_framework_s_order(tmp_path, axes):
    source = conv_relu()
    save(source, tmp_path / "in/model.onnx")
    output = onnxinit.reinit_all(tmp_path / "in", verify=False).output
    write(output, {"kernel.bin": arrays(source)["w"].transpose(axes).tobytes()})
    with pytest.raises(OnnxInitError, match="Not fresh"):
        onnxinit.verify_all(output, tmp_path / "in", require_fresh=True)


def test_the_audit_looks_for_the_parts_that_were_not_handed_over_too(tmp_path):
    source = folder_with(tmp_path, {})
    save(two_layers(seed=1), source / "encoder.onnx")
    write(tmp_path / "out", {"encoder.data": noise(48, 32, seed=1).tobytes()})
    onnxinit.reinit(source / "model.onnx", tmp_path / "out/model.onnx")
    done = cli("verify", tmp_path / "out", "--against", source, "--require-fresh", status=1)
    assert "w, in the file encoder.data" in done.stdout


@pytest.mark.parametrize(
    "content",
    [
        b"\x28\xb5\x2f\xfd...",
        zipped(zipped(b"")),
        gzip.compress(bytes(9999))[:20],
        pickle.dumps(W.tolist(), 2),
        LEFT_BEHIND["model.onnx.json"],
    ],
    ids=["zstd", "twice", "cut", "pickle", "misnamed_model"],
)
def test_a_file_that_cannot_be_searched_does_not_pass(tmp_path, content):
    source = folder_with(tmp_path, {})
    output = write(onnxinit.reinit_all(source, verify=False).output, {"backup": content})
    assert onnxinit.verify_all(output, source).unsearched == ("backup",)
    with pytest.raises(OnnxInitError, match="Cannot search 'backup'"):
        onnxinit.verify_all(output, source, require_fresh=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.yaml", rb'out: "C:\\Users\\A falcon\\falcon project\\x"'),
        ("config.yaml", "at: /srv/my files/falcon one/a.csv\r\n".encode("utf-16")),
        ("config.json", {"from": "ckpt:/srv/falcon/a.pt"}),
        ("special_tokens_map.json", {"tokenizer_file": "/srv/falcon/t.json"}),
    ],
)
def test_a_path_goes_however_it_is_spelled(tmp_path, name, content):
    output = onnxinit.reinit_all(folder_with(tmp_path, {name: content}), verify=False).output
    assert b"falcon" not in (output / name).read_bytes().replace(b"\0", b"")


def test_a_list_of_numbers_in_yaml_is_named(tmp_path):
    lines = "".join(f"- {value}\n" for value in 100 * noise(12))
    source = folder_with(tmp_path, {"config.yaml": f"rate: 0.1\nmean:\n{lines}".encode()})
    assert onnxinit.reinit_all(source, verify=False).number_lists == ("a setting in config.yaml",)


def test_an_output_inside_its_source_is_not_taken_for_a_part_of_it(tmp_path):
    source = folder_with(tmp_path, {})
    assert not onnxinit.verify_all(onnxinit.reinit_all(source, source / "out").output, source).survivors
