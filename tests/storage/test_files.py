"""A rewrite harms no other file, shows its output to no one new, and reads files as people have them."""

import json
import os
import shutil
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import COMMAND, arrays, build, cli, conv_relu, files, noise, save
from onnx import helper, numpy_helper

import onnxinit
from onnxinit import OnnxInitError

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and devices")


def is_trained(path):
    return np.array_equal(arrays(path)["w"], arrays(conv_relu())["w"])


@pytest.mark.parametrize("move", [os.rename, shutil.copy])
@pytest.mark.parametrize("external", [False, True])
def test_another_model_s_data_file_is_neither_replaced_nor_deleted(tmp_path, move, external):
    output = save(conv_relu(), tmp_path / "model.onnx", external=True)
    move(output, tmp_path / "trained.onnx")
    for _ in range(2):
        result = onnxinit.reinit(conv_relu(), output, external_data=external)
        assert result.data_file == (tmp_path / "model.onnx.1.data" if external else None)
    assert is_trained(tmp_path / "trained.onnx") and not is_trained(output)
    assert len(files(tmp_path)) == 3 + external


def test_our_own_model_keeps_its_data_once_renamed_and_the_summary_says_so(tmp_path):
    source = save(conv_relu(), tmp_path / "m.onnx", external=True)
    onnxinit.relu_to_prelu(source, tmp_path / "out.onnx").output.rename(tmp_path / "kept.onnx")
    assert "out.onnx.1.data" in cli("reinit", source, "-o", tmp_path / "out.onnx").stdout
    assert is_trained(tmp_path / "kept.onnx")


@pytest.mark.parametrize("alias", [Path.symlink_to, Path.hardlink_to])
def test_the_source_s_data_is_safe_under_the_output_s_data_name(tmp_path, alias):
    source = save(conv_relu(), tmp_path / "m.onnx", external=True)
    alias(tmp_path / "out.onnx.data", tmp_path / "m.onnx.data")
    before = files(tmp_path)
    onnxinit.reinit(source, tmp_path / "out.onnx")
    assert before.items() <= files(tmp_path).items()


@posix
@pytest.mark.parametrize("private", ["m.onnx", "m.onnx.data", "out.onnx"])
def test_an_output_is_no_more_readable_than_its_source_or_what_it_replaces(tmp_path, private):
    source, output = save(conv_relu(), tmp_path / "m.onnx", external=True), save(conv_relu(), tmp_path / "out.onnx")
    (tmp_path / private).chmod(0o600)
    result = onnxinit.relu_to_prelu(source, output)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (output, result.data_file)] == [0o600, 0o600]


def test_a_given_input_is_refused_as_output(tmp_path):
    np.save(given := tmp_path / "x.npy", noise(1, 16, 8, 10))
    with pytest.raises(OnnxInitError, match="would replace the source or input"):
        onnxinit.reinit(conv_relu(), given, inputs={"x": given})


@posix
def test_a_link_to_standard_output_is_refused(tmp_path):
    source = save(conv_relu(), tmp_path / "m.onnx")
    (tmp_path / "link").symlink_to("/dev/stdout")
    with (tmp_path / "captured").open("w") as stream:
        done = subprocess.run([*COMMAND, "reinit", source, "-o", tmp_path / "link"], stdout=stream, stderr=stream)
    assert done.returncode == 1 and (tmp_path / "link").is_symlink()


def test_no_lock_stays(tmp_path):
    (tmp_path / "temporary").mkdir()
    source = save(conv_relu(), tmp_path / "m.onnx", external=True)
    cli("reinit", source, "--calibrate", env=os.environ | {"TMPDIR": str(tmp_path / "temporary")})
    assert sorted(files(tmp_path)) == ["m.onnx", "m.onnx.data", "m.reinit.onnx", "m.reinit.onnx.data", "temporary"]


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".json", ".textproto", ".onnxtxt"])
def test_text_formats_go_by_extension(tmp_path, suffix):
    onnx.save(conv_relu(), source := tmp_path / f"m{suffix}")
    expected = arrays(onnxinit.reinit(conv_relu()).model)["w"]
    result = onnxinit.reinit(source)
    assert (result.output.name, result.verification.status) == (f"m.reinit{suffix}", "verified")
    np.testing.assert_allclose(arrays(result.output)["w"], expected, rtol=1e-5)
    source.write_text(source.read_text().replace("\n", "\r\n"), encoding="utf-16")
    np.testing.assert_array_equal(arrays(onnxinit.reinit(source, tmp_path / "m.onnx").output)["w"], expected)
    source.write_text("{ broken")
    with pytest.raises(OnnxInitError, match="is not a model in onnx's"):
        onnxinit.reinit(source)


def test_a_data_file_that_is_an_lfs_pointer_is_named(tmp_path):
    source = save(conv_relu(), tmp_path / "m.onnx", external=True)
    (tmp_path / "m.onnx.data").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 18560\n")
    with pytest.raises(OnnxInitError, match=r"'m\.onnx\.data' is a Git LFS pointer"):
        onnxinit.reinit(source)


def test_external_indices_of_a_sparse_tensor_are_copied(tmp_path):
    model, places = build("(float[1,4] x) => (float[1,4] y) { y = MatMul(x, w) }"), np.array([0, 5, 6, 15])
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "places").write_bytes(places.tobytes())
    indices = onnx.TensorProto(name="i", data_type=7, dims=[4], data_location=1)
    indices.external_data.add(key="location", value="places")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(numpy_helper.from_array(noise(4), "w"), indices, [4, 4])
    )
    (tmp_path / "in" / "m.onnx").write_bytes(model.SerializeToString())
    output = onnxinit.reinit(tmp_path / "in" / "m.onnx", tmp_path / "out.onnx").output
    np.testing.assert_array_equal(numpy_helper.to_array(onnx.load(output).graph.sparse_initializer[0].indices), places)


def test_values_that_polygraphy_left_in_float_data_are_replaced():
    model = conv_relu()
    weight, values = model.graph.initializer[0], arrays(model)["w"]
    weight.float_data.extend(values.ravel())
    weight.raw_data, weight.doc_string, model.doc_string = b"", "TRT_WEIGHTLESS/", "TRT_WEIGHTLESS"
    result = onnxinit.reinit(model).model
    np.testing.assert_array_equal(arrays(result)["w"], arrays(onnxinit.reinit(conv_relu()).model)["w"])
    assert b"TRT_WEIGHTLESS" not in result.SerializeToString()


@posix
@pytest.mark.parametrize("redirect", [">&-", "> /dev/full"])
def test_a_standard_output_that_takes_nothing_is_one_line(tmp_path, redirect):
    source = save(conv_relu(), tmp_path / "m.onnx")
    done = subprocess.run(["sh", "-c", f'"$@" {redirect}', "sh", *COMMAND, "reinit", source], capture_output=True)
    assert done.returncode == 1 and done.stderr.count(b"\n") == 1 and b"Cannot print" in done.stderr
    assert onnxinit.verify(tmp_path / "m.reinit.onnx").verification.status == "verified"


@pytest.mark.skipif(sys.platform != "linux", reason="needs any bytes as a name")
def test_a_folder_whose_name_is_not_utf8(tmp_path):
    save(conv_relu(), tmp_path / "plain" / "m.onnx", external=True)
    folder = (tmp_path / "plain").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    assert json.loads(cli("reinit", folder / "m.onnx", "--json").stdout)["verification"]["status"] == "verified"


def test_input_files_that_hold_no_such_array(tmp_path):
    np.savez(tmp_path / "feeds.npz", image=noise(1, 16, 8, 10))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "feeds.npz").read_bytes()[:200])
    with zipfile.ZipFile(tmp_path / "x.pt", "w") as archive:
        archive.writestr("x/data.pkl", b"\x80\x02")
    for name, cause in (("feeds.npz", "holds 'image' but no 'x'"), ("cut.npz", "no plain"), ("x.pt", "no plain")):
        with pytest.raises(OnnxInitError, match=cause):
            onnxinit.verify(conv_relu(), inputs={"x": tmp_path / name})


@pytest.mark.parametrize("names", [("", ""), ("z", "x")])
def test_onnx_s_test_data_goes_by_name_or_else_by_number(tmp_path, names):
    model = build("(float[N] x, float[M] z) => (float[N] y) { y = Identity(x) }")
    for number, name in enumerate(names):
        onnx.save_tensor(numpy_helper.from_array(noise(2 + number), name), tmp_path / f"input_{number}.pb")
    shapes = onnxinit.verify(model, inputs=tmp_path).verification.input_shapes
    assert shapes == ({"x": (3,), "z": (2,)} if names[0] else {"x": (2,), "z": (3,)})


@posix
def test_a_data_file_that_was_made_private_stays_so(tmp_path):
    onnxinit.reinit(conv_relu(), tmp_path / "out.onnx", external_data=True).data_file.chmod(0o600)
    data = onnxinit.reinit(conv_relu(), tmp_path / "out.onnx", external_data=True).data_file
    assert stat.S_IMODE(data.stat().st_mode) == 0o600


def test_a_format_that_needs_values_refuses_a_stripped_model(tmp_path):
    with pytest.raises(OnnxInitError, match="onnxtxt format cannot hold"):
        onnxinit.strip(conv_relu(), tmp_path / "m.onnxtxt")
    assert not files(tmp_path)


def test_a_retrained_output_is_not_replaced(tmp_path):
    source = save(conv_relu(), tmp_path / "m.onnx")
    output = onnxinit.reinit(source).output
    edited = onnx.load(output)
    edited.graph.initializer[0].raw_data = noise(32, 16, 3, 3).tobytes()
    refitted = onnxinit.refit(onnx.load(output), conv_relu()).model
    for model, cause in ((edited, "trained or edited"), (refitted, "`refit` put in"), (conv_relu(), "did not write")):
        onnx.save(model, output)
        with pytest.raises(onnxinit.OnnxInitError, match=cause):
            onnxinit.reinit(source)
        assert onnx.load(output) == model
    assert onnxinit.reinit(source, output).output == output  # The user has named it, and it is no output of ours.


def test_a_refitted_model_s_data_stays_for_its_backup(tmp_path):
    bare, output = onnxinit.strip(conv_relu()).model, tmp_path / "trained.onnx"
    weights = [{"w": noise(32, 16, 3, 3, seed=seed), "b": noise(32)} for seed in (1, 2)]
    onnxinit.refit(bare, weights[0], output, external_data=True)
    (tmp_path / "backup.onnx").write_bytes(output.read_bytes())
    assert onnxinit.refit(bare, weights[1], output, external_data=True).data_file.name == "trained.onnx.1.data"
    np.testing.assert_equal([arrays(tmp_path / "backup.onnx"), arrays(output)], weights)


@pytest.mark.parametrize("suffix", [".json", ".textproto", ".onnxtxt"])
def test_an_output_in_a_text_format_is_replaced_only_while_unchanged(tmp_path, suffix):
    output = tmp_path / f"out{suffix}"
    for seed in (0, 1):
        onnxinit.reinit(conv_relu(), output, seed=seed, verify=False)
    output.write_bytes(output.read_bytes().replace(b"act", b"mine"))
    with pytest.raises(onnxinit.OnnxInitError, match="trained or edited"):
        onnxinit.reinit(conv_relu(), output, verify=False)
