"""Several files are one model: what they share stays shared, and the folder appears whole or not at all."""

import json
import shutil

import numpy as np
import onnx
import pytest
from helpers import arrays, assert_uniform, build, cli, files, needs_links, noise, save

import onnxinit
from onnxinit import OnnxInitError

SHARED, KERNEL, TOKEN = noise(96, 64), noise(8, 8, 3), noise(1, 8, 64)


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "model"
    first = """(int64[1,8] ids) => (float[1,8,62] y) { e = Gather(table, ids)  a = Add(e, pos)  [own] m = MatMul(a, own)
        y = Conv(m, k) }"""
    second = """(float[1,8,64] x) => (float[1,8,94] y) { a = Add(x, p2)  m = MatMul(a, own)  h = MatMul(m, head)
        y = Conv(h, k2) }"""
    save(build(first, table=SHARED, own=noise(64, 64, seed=1), k=KERNEL, pos=TOKEN), root / "a.onnx", external=True)
    save(build(second, head=SHARED.T.copy(), own=noise(64, 64, seed=2), k2=KERNEL, p2=TOKEN), root / "sub" / "b.onnx")
    (root / "config.json").write_text(json.dumps({"_name_or_path": "/home/someone/run7", "hidden": 64}))
    (root / "tokenizer.json").write_text('{"path": "/a/token"}')
    for name in ("model.safetensors", "pytorch_model.bin", "README.md"):
        (root / name).write_bytes(SHARED.tobytes())
    return root


def assert_shared(output):
    a, b = arrays(output / "a.onnx"), arrays(output / "sub" / "b.onnx")
    assert np.array_equal(a["table"], b["head"].T) and np.array_equal(a["k"], b["k2"])
    assert np.array_equal(a["pos"], b["p2"]) and not np.array_equal(a["own"], b["own"])
    assert abs(np.corrcoef(a["table"].ravel(), SHARED.ravel())[0, 1]) < 0.1


@pytest.mark.parametrize("options", [{}, {"calibrate": True, "kaiming": True}, {"scheme": "orthogonal"}])
def test_shared_weights_stay_shared_under_any_name_and_transposed(folder, options):
    result = onnxinit.reinit_all(folder, **options)
    assert result.output == folder.with_name("model.reinit")
    assert [each.verification.status for each in result.models] == ["verified"] * 2
    assert_shared(result.output)


def test_a_stripped_folder_refills_to_the_same_values(folder):
    direct, stripped = onnxinit.reinit_all(folder).output, onnxinit.strip_all(folder).output
    refilled = onnxinit.reinit_all(stripped).output
    for name in ("a.onnx", "sub/b.onnx"):
        np.testing.assert_equal(arrays(refilled / name), arrays(direct / name))
    assert_uniform(arrays(onnxinit.reinit(stripped / "sub" / "b.onnx", factor_type="in").output)["head"], 64)


def test_only_models_their_data_and_what_a_loader_needs_are_written(folder, tmp_path):
    before = files(folder)
    printed = cli("reinit", folder, "-o", tmp_path / "out").stdout
    written = files(tmp_path / "out")
    assert set(written) == {"a.onnx", "a.onnx.data", "sub", "sub/b.onnx", "config.json", "tokenizer.json"}
    assert json.loads(written["config.json"]) == {"_name_or_path": "", "hidden": 64}
    assert written["tokenizer.json"] == before["tokenizer.json"] and files(folder) == before
    copied, left_out = printed.partition("Copied")[2].split("Left out")
    assert copied.split() == ["config.json", "tokenizer.json"] and "model.safetensors" in left_out


def test_listed_files_are_one_model_too(folder, tmp_path):
    done = cli("reinit", folder / "a.onnx", folder / "sub" / "b.onnx", "-o", tmp_path / "out", "--json")
    assert len(json.loads(done.stdout)["models"]) == 2
    assert_shared(tmp_path / "out")


def test_one_bad_file_leaves_the_old_output_and_nothing_else(folder, tmp_path):
    output = onnxinit.reinit_all(folder).output
    save(build("(float[2,4] x) => (float[2,4] y) { y = com.microsoft.MatMulPacked(x, blob) }", blob=(40,)),
         folder / "z.onnx")  # fmt: skip
    before = files(tmp_path)
    with pytest.raises(OnnxInitError, match=r"^z\.onnx: Cannot replace 'blob'"):
        onnxinit.reinit_all(folder, output, seed=1)
    assert files(tmp_path) == before


def test_an_earlier_output_is_replaced_and_nothing_else_is(folder, tmp_path):
    output = onnxinit.reinit_all(folder).output
    old = files(output)
    assert files(onnxinit.reinit_all(folder, seed=1).output) != old
    (output / "notes.txt").write_text("mine")
    trained = shutil.copytree(folder, tmp_path / "trained", ignore=shutil.ignore_patterns("*.bin", "*.md", "*tensors"))
    before = files(tmp_path)
    for target, problem in ((output, "notes.txt"), (trained, "a.onnx"), (folder, "source"), (tmp_path, "source")):
        with pytest.raises(OnnxInitError, match=problem):
            onnxinit.reinit_all(folder, target)
    assert files(tmp_path) == before


def test_a_pattern_or_an_input_need_only_fit_one_file(folder):
    result = onnxinit.reinit_all(folder, only="k2", inputs={"ids": np.ones((1, 8), int)})
    assert np.array_equal(arrays(result.output / "a.onnx")["table"], SHARED)
    shutil.rmtree(result.output)
    for options, problem in (({"only": "absent"}, "matches nothing"), ({"inputs": {"typo": 1}}, "no input 'typo'")):
        with pytest.raises(OnnxInitError, match=problem):
            onnxinit.reinit_all(folder, **options)


def test_verify_and_inspect_take_a_folder_and_find_a_checkpoint_left_in_it(folder):
    output = onnxinit.reinit_all(folder).output
    assert cli("verify", output, "--against", folder, "--require-fresh").stdout.count("Survivors  0 of") == 2
    assert cli("inspect", folder).stdout.count("Model  ") == 2
    shutil.copy(folder / "model.safetensors", output)
    assert "model.safetensors" in cli("verify", output, "--against", folder, "--require-fresh", status=1).stdout


def test_a_dry_run_and_an_empty_folder_write_nothing(folder, tmp_path):
    before = files(tmp_path)
    assert onnxinit.reinit_all(folder, dry_run=True).models[0].output == tmp_path / "model.reinit" / "a.onnx"
    assert files(tmp_path) == before
    (tmp_path / "empty").mkdir()
    assert "holds no .onnx file" in cli("reinit", tmp_path / "empty", status=1).stderr


@pytest.mark.parametrize("name", ["k", "k2"])
@pytest.mark.parametrize("option", ["keep", "only"])
def test_a_choice_that_fits_one_copy_unties_nothing(folder, option, name):
    output = onnxinit.reinit_all(folder, verify=False, **{option: name}).output
    first, second = arrays(output / "a.onnx")["k"], arrays(output / "sub" / "b.onnx")["k2"]
    assert np.array_equal(first, second) and np.array_equal(first, KERNEL) == (option == "keep")


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def refit_in_place(output):
    done = onnxinit.refit(output / "sub/b.onnx", {"own": noise(64, 64)}, output.parent / "done.onnx", partial=True)
    done.output.replace(output / "sub/b.onnx")


def rename_a_node(output):
    model = onnx.load(output / "sub/b.onnx")
    model.graph.node[0].name = "mine"
    onnx.save(model, output / "sub/b.onnx")


EDITS = {
    "refitted": (refit_in_place, "b.onnx"),
    "graph": (rename_a_node, "b.onnx"),
    "one_bit_of_data": (lambda output: flip_last_byte(output / "a.onnx.data"), "a.onnx"),
    "settings": (lambda output: (output / "config.json").write_text('{"hidden": 65}'), "config.json"),
    "vocabulary": (lambda output: flip_last_byte(output / "tokenizer.json"), "tokenizer.json"),
    "another_model": (lambda output: onnxinit.reinit(output / "sub/b.onnx", output / "c.onnx"), "c.onnx"),
    "hidden_file": (lambda output: (output / ".notes").write_text("mine"), ".notes"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_output_that_has_been_trained_or_edited_is_not_replaced(folder, tmp_path, edit):
    change, name = EDITS[edit]
    change(onnxinit.reinit_all(folder, verify=False).output)
    before = files(tmp_path)
    with pytest.raises(OnnxInitError, match=f"{name}.*would be lost"):
        onnxinit.reinit_all(folder, seed=1, verify=False)
    assert files(tmp_path) == before


def test_an_output_that_kept_trained_values_is_not_replaced(folder):
    onnxinit.reinit_all(folder, keep="table", verify=False)
    with pytest.raises(OnnxInitError, match="only an unchanged, random output"):
        onnxinit.reinit_all(folder, verify=False)


def test_an_unchanged_output_is_replaced_under_any_options(folder, tmp_path):
    for command, options in [
        (onnxinit.reinit_all, {"anonymize": True}),
        (onnxinit.strip_all, {}),
        (onnxinit.reinit_all, {"scrub": False, "external_data": True}),
        (onnxinit.reinit_all, {}),
    ]:
        command(folder, tmp_path / "out", verify=False, **options)
    assert_shared(tmp_path / "out")


@needs_links
def test_a_linked_subfolder_is_followed_and_a_loop_is_listed(folder, tmp_path):
    (folder / "sub").rename(tmp_path / "common")
    (folder / "sub").symlink_to(tmp_path / "common")
    (folder / "loop").symlink_to(folder)
    (folder / "broken").symlink_to("nowhere")
    result = onnxinit.reinit_all(folder, verify=False)
    assert_shared(result.output)
    assert not (result.output / "sub").is_symlink() and {"loop", "broken"} <= set(result.left_out)


def test_a_shared_weight_that_strip_kept_is_refilled_as_one(folder):
    assert_shared(onnxinit.reinit_all(onnxinit.strip_all(folder, keep="k").output).output)
