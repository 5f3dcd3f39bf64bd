"""What a person sees in a terminal of 80 columns."""

import os
import subprocess
import sys

import numpy as np
import pytest
from click.shell_completion import ShellComplete
from helpers import COMMAND, build, cli, conv_relu, noise, save, stack
from rich.cells import cell_len

import onnxinit
from onnxinit.cli.main import main
from onnxinit.cli.text import shortened

NARROW = os.environ | {"COLUMNS": "80", "PYTHONUTF8": "1"}
posix = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")


def long_names(tmp_path, depth=12):
    model = stack(depth)
    for at, node in enumerate(node for node in model.graph.node if node.op_type == "Gemm"):
        node.name = f"/model/encoder/layers.{at}/注意力/self_attention/output_projection/dense/Gemm"
        model.graph.initializer[2 * at].name = node.input[1] = f"{node.name}/{'very_' * 9}long.weight"
    return save(model, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "words", ["inspect", "inspect -v", "signal", "reinit -v --anonymize", "strip -v", "relu-to-prelu -v", "verify"]
)
def test_no_line_is_wider_than_the_terminal(tmp_path, words):
    long_names(tmp_path)
    assert max(map(cell_len, cli(*words.split(), "m.onnx", cwd=tmp_path, env=NARROW).stdout.splitlines())) <= 80


@pytest.mark.parametrize("command", ["", *main.commands])
def test_help_fits_too(command):
    assert max(map(len, cli(*command.split(), "--help", env=NARROW).stdout.splitlines())) <= 80


def test_help_groups_the_options():
    text = cli("reinit", "--help").stdout
    assert text.index("Rule:") < text.index("  --seed") < text.index("Choice:") < text.index("  --keep")


def test_shortened_names_keep_their_ends_and_their_layer_and_a_pipe_gets_them_whole(tmp_path):
    path = long_names(tmp_path)
    rows = [line.split()[0] for line in cli("signal", path, env=NARROW).stdout.splitlines() if "|" in line]
    assert len(set(rows)) == 12 and all(row.startswith("/mod") and row.endswith("dense/Gemm") for row in rows)
    assert "layers.7/注意力/self_attention/output_projection" in cli("signal", path).stdout
    assert shortened("short", 5) == "short" and cell_len(shortened("层" * 30, 11)) <= 11


@posix
def test_a_real_terminal_s_width_is_used(tmp_path):
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 60))
    subprocess.run([*COMMAND, "signal", long_names(tmp_path, 2)], stdout=theirs, check=True, env=os.environ)
    assert {cell_len(line) <= 60 for line in os.read(ours, 1 << 16).decode().splitlines() if "|" in line} == {True}


def test_inspect_leads_with_doubts_and_sums_up_settings(tmp_path):
    steps = " ".join(f"r{at + 1} = Reshape(r{at}, size{at})" for at in range(50))
    name = "a_" * 40 + "constant"
    text = f"(float[2,4] x) => (float[2,4] y) {{ a = Mul(x, {name})  r0 = MatMul(a, w)  {steps}  y = Relu(r50) }}"
    tensors = {f"size{at}": [2, 4] for at in range(50)} | {name: noise(4), "w": (4, 4)}
    path = save(build(text, **tensors), tmp_path / "m.onnx")
    lines = cli("inspect", path, env=NARROW).stdout.splitlines()
    assert lines[0].startswith("Assumed") and lines[1].split() == ["--keep", name]
    assert len(lines) < 20 and "50 of them are settings" in "".join(lines)
    assert cli("inspect", path, "-v").stdout.count("size") >= 50


def test_inspect_sums_up_many_learned_tensors_by_role(tmp_path):
    lines = cli("inspect", save(stack(30), tmp_path / "m.onnx")).stdout.splitlines()
    assert lines[1].split() == ["weight", "drawn", "30", "122,880", "w0"]


@pytest.mark.parametrize(
    ("words", "typed", "expected"),
    [
        ("reinit --scheme", "kai", ["kaiming", "kaiming-uniform"]),
        ("inspect --factor-type", "", ["avg", "in", "out", "max"]),
        ("verify --device", "c", ["cpu", "cuda"]),
        ("reinit {} --keep", "", ["w", "b", "conv", "act"]),
        ("relu-to-prelu {} --op-type", "", ["Conv"]),
        ("verify {} --input-shape", "", ["x:"]),
        ("reinit absent.onnx --keep", "", []),
    ],
)
def test_completion_offers_an_option_s_values(tmp_path, words, typed, expected):
    path = save(conv_relu(), tmp_path / "m.onnx")
    shell = ShellComplete(main, {}, "onnxinit", "_ONNXINIT_COMPLETE")
    assert [
        each.value for each in shell.get_completions([word.format(path) for word in words.split()], typed)
    ] == expected


def test_the_plot_names_the_layer_where_the_signal_goes_wrong(tmp_path):
    paths = [onnxinit.reinit(stack(9), tmp_path / f"{size}.onnx", magnitude=size).output for size in (600, 0.01)]
    cli("signal", *paths, "--plot", tmp_path / "p.svg")
    up, down = map(onnxinit.signal, paths)
    assert all(
        text in (tmp_path / "p.svg").read_text()
        for text in (f"explodes at {up.explodes_at}", f"vanishes at {down.vanishes_at}")
    )


@posix
def test_long_writing_shows_its_progress():
    script = """import time; from onnxinit.cli.progress import bar
with bar(("Planning", "Writing")) as advance: advance(1, 2); time.sleep(1.5)"""
    ours, theirs = os.openpty()
    subprocess.run([sys.executable, "-c", script], stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 1 << 16)
    assert b"Writing" in shown and b"50%" in shown


@posix
def test_a_long_verification_shows_that_it_is_working(tmp_path):
    text = """(float[1] x) => (float[1] y) { y = Loop("", go, x) <body = g (int64 i, bool c, float[1] h) =>
        (bool d, float[1] o) { d = Identity(c)  o = Identity(h) }> }"""
    ours, theirs = os.openpty()
    words = [*COMMAND, "verify", save(build(text, go=np.bool_(True)), tmp_path / "m.onnx")]
    with subprocess.Popen(words, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        while b"Verifying" not in shown and b"Not verified" not in shown:
            shown += os.read(ours, 1 << 16)
        process.kill()
    assert b"Verifying" in shown
