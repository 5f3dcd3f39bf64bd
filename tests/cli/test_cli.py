"""Exit codes, streams, and options as people type them."""

import json
import os
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import COMMAND, build, cli, conv_relu, files, save, stack

from onnxinit.cli.main import main


def invoke(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def on(command, model):
    if command == "refit":
        return [command, model, "--from", model]
    if command == "reduce":  # Python fails on a model.
        return [command, model, sys.executable, "{model}"]
    return [command, model]


@pytest.fixture
def model(tmp_path):
    return save(conv_relu(), tmp_path / "m.onnx")


@pytest.mark.parametrize("command", ["", *main.commands])
def test_help_has_examples_and_imports_nothing_heavy(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *command.split(), "--help"], capture_output=True, text=True
    )
    assert "Examples:" in done.stdout
    assert not {"onnx", "numpy", "rich", "onnxruntime"} & {
        line.split("|")[-1].strip() for line in done.stderr.splitlines()
    }


@pytest.mark.parametrize("command", main.commands)
def test_standard_output_holds_only_the_result(model, command):
    words = on(command, model)
    done = cli(*words, "--json")
    assert json.loads(done.stdout) and not done.stderr
    assert not invoke(*words, "-q").output
    assert len(invoke(*words, "-v").output) >= len(invoke(*words).output) > 0


def test_summary(model):
    lines = invoke("reinit", model, "--kaiming", "--device", "cpu").output.splitlines()
    assert lines[:3] == [
        "Rule       gaussian, fan in, magnitude 2 / (1 + slope^2), seed 0",
        "Redrawn    1 tensor, 4,608 values",
        "Reset      1 tensor, 32 values",
    ]
    assert f"Wrote      {model.with_name('m.reinit.onnx')}" in lines
    assert "Verified   on CPUExecutionProvider, with x:[1,16,8,10]" in lines


def test_exit_codes(model, tmp_path):
    assert len(cli("reinit", tmp_path / "absent.onnx", status=1).stderr.splitlines()) == 1
    assert "positive" in invoke("reinit", model, "--magnitude", "-2", status=1).stderr
    assert "uniform, gaussian" in invoke("reinit", model, "--rnd-type", "poisson", status=2).stderr
    assert "Not fresh" in invoke("verify", model, "--against", model, "--require-fresh", status=1).stderr
    assert "not a file's name" in invoke("reinit", model, "-o", f"{tmp_path}/new/", status=1).stderr
    assert "put -o before it" in invoke("reinit", model, tmp_path / "out.onnx", status=1).stderr
    assert "Repeat --keep" in invoke("reinit", model, "--keep", "w,b", status=1).stderr
    assert "--prelu" in invoke("reinit", model, "--channel-shared", status=1).stderr
    assert "twice" in invoke("reinit", model, "--input", "x=1", "--input", "x=2", status=2).stderr
    assert list(files(tmp_path)) == ["m.onnx"]
    odd = save(
        build("(float[1,4] x) => (float[1,4] y) { m = MatMul(x, w)  y = acme.Op(m) }", w=(4, 4)), tmp_path / "odd.onnx"
    )
    assert "acme" in cli("reinit", odd, status=3).stderr
    assert (tmp_path / "odd.reinit.onnx").exists()
    invoke("reinit", odd, "--no-verify")


def test_mxnet_s_spellings(model):
    result = invoke("reinit", model, "--rnd_type", "Normal", "--FACTOR_TYPE=fan_in", "--magnitude", "2.5", "--json")
    rule = json.loads(result.stdout)["rule"]
    assert (rule["rnd_type"], rule["factor_type"], rule["magnitude"]) == ("gaussian", "in", 2.5)


@pytest.mark.parametrize(
    "option",
    [f"--input-shape={text}" for text in ("in:0:2,3", "in:0:[2,3]", "in:0=2x3", "in:0:(2, 3)", "in:0: 2 X 3", "2,3")]
    + [f"--input={text}" for text in ("in:0={}/x.npy", "{}/x.npy", "{}/all.npz")],
)
def test_spellings_of_inputs(tmp_path, option):
    np.save(tmp_path / "x.npy", np.ones((2, 3)))
    np.savez(tmp_path / "all.npz", **{"in:0": np.ones((2, 3))})
    path = save(build('(float[A,B] "in:0") => (float[A,B] y) { y = Relu("in:0") }'), tmp_path / "m.onnx")
    found = json.loads(invoke("verify", path, option.format(tmp_path), "--json").stdout)
    assert found["verification"]["input_shapes"] == {"in:0": [2, 3]}


def test_literal_inputs(tmp_path):
    text = "(float[3] s, int64 n, bool b) => (float[3] y) { c = Cast<to=1>(n)  m = Mul(s, c)  y = Where(b, m, s) }"
    path = save(build(text), tmp_path / "m.onnx")
    result = invoke("verify", path, "--input", "s=0.667,1,0.8", "--input", "n=16000", "--input", "b=True", "--json")
    assert json.loads(result.stdout)["verification"]["outputs"][0]["peak"] == 16000
    assert "is int64" in invoke("verify", path, "--input", "n=1.5", status=1).stderr


def test_names_stay_text(tmp_path):
    name = "[bold]$x^{$\x1b[31m\n层"
    model = conv_relu()
    model.graph.node[0].name = model.graph.node[0].input[1] = model.graph.initializer[0].name = name
    path = save(model, tmp_path / "_模型 $a^{$ [red].onnx")
    for arguments in (["inspect"], ["reinit", "-v"], ["signal", "--plot", tmp_path / "p.svg"]):
        assert "[bold]$x^{$\\x1b[31m\\n层" in cli(*arguments, path, env=os.environ | {"PYTHONUTF8": "1"}).stdout
    assert json.loads(invoke("inspect", path, "--json").stdout)["tensors"][0]["name"] == name
    assert path.name in "".join(ElementTree.parse(tmp_path / "p.svg").getroot().itertext())
    assert "\\u5c42" in cli("inspect", path, env=os.environ | {"PYTHONIOENCODING": "cp1252"}).stdout


def test_a_name_that_is_not_utf8(tmp_path):
    data = build(
        "(float[1,4] x) => (float[1,4] y) { [NODE] m = MatMul(x, WGHT)  y = Relu(m) }", WGHT=(4, 4)
    ).SerializeToString()
    (tmp_path / "m.onnx").write_bytes(data.replace(b"NODE", b"N\xe9DE").replace(b"WGHT", b"W\xe9HT"))
    for command in main.commands:
        assert json.loads(invoke(*on(command, tmp_path / "m.onnx"), "--json").stdout)


def test_plot_has_a_curve_for_each_model(tmp_path):
    paths = [save(stack(3), tmp_path / name) for name in ("first.onnx", "second.onnx")]
    invoke("signal", *paths, "--plot", tmp_path / "p.PNG")
    assert (tmp_path / "p.PNG").read_bytes().startswith(b"\x89PNG")
    invoke("signal", *paths, "--plot", tmp_path / "p.svg")
    assert all(path.name in (tmp_path / "p.svg").read_text() for path in paths)
    assert ".png or .svg" in invoke("signal", *paths, "--plot", paths[0], status=1).stderr


def test_a_glob_is_matched_against_the_model_and_not_against_files(tmp_path):
    save(conv_relu(), tmp_path / "conv_net.onnx")
    done = cli("reinit", "conv_net.onnx", "--only", "conv*", "--keep", "b*", "--json", cwd=tmp_path)
    assert [each["action"] for each in json.loads(done.stdout)["tensors"]] == ["drawn", "kept"]


@pytest.mark.skipif(os.name != "nt", reason="other systems' shells do this")
def test_windows_still_expands_the_names_of_models(tmp_path):
    for name in ("a.onnx", "b.onnx"):
        save(conv_relu(), tmp_path / name)
    assert len(json.loads(cli("inspect", "*.onnx", "--json", cwd=tmp_path).stdout)["models"]) == 2


def test_a_path_may_start_at_the_home_folder(tmp_path):
    save(conv_relu(), tmp_path / "m.onnx")
    home = os.environ | dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path))
    cli("reinit", "~/m.onnx", "--output=~/out.onnx", "--no-verify", env=home)
    assert (tmp_path / "out.onnx").exists()
