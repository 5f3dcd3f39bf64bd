"""What counts as the fault: with a command, with none, and for bad input."""

import json
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import psutil
import pytest
from failing import chain, lacks, reduced
from helpers import COMMAND, build, cli, noise, save

import onnxinit
from onnxinit import OnnxInitError

TWO = "a = Erf(before)  after = Sin(a)"


def tool(code):
    """`has(name)` says whether the model has that operator."""
    head = "import os, sys, time\nhas = lambda name: name.encode() in open(sys.argv[1], 'rb').read()\n"
    return [sys.executable, "-S", "-c", head + code, "{model}"]


def test_the_search_does_not_drift_to_another_failure(tmp_path):
    code = "sys.exit('no kernel for node n17 at 0x1f' if has('Sin') else 'the graph is too short')"
    result, _, _ = reduced(chain(TWO), tool(code), tmp_path)
    assert (result.operators, result.fault) == (("Sin",), "exit status 1: no kernel for node n17 at 0x1f")


def test_the_search_does_not_drift_to_another_operator(tmp_path):
    code = "sys.exit(next((f'Unsupported: {name}' for name in ('Sin', 'Erf') if has(name)), 0))"
    assert reduced(chain(TWO), tool(code), tmp_path)[0].operators == ("Sin",)


def test_a_stack_trace_behind_the_message_is_passed_over(tmp_path):
    code = "sys.exit(('    Sin is not known' if has('Sin') else 'Other') + '\\nStack backtrace:\\n  0: <unknown>')"
    result, _, _ = reduced(chain(TWO), tool(code), tmp_path)
    assert (result.operators, result.fault) == (("Sin",), "exit status 1: Sin is not known")


def test_one_of_several_listed_operators_is_enough(tmp_path):
    code = "found = ', '.join(filter(has, ('Sin', 'Erf')))\nsys.exit(found and f'Unsupported: {found}' or 0)"
    assert reduced(chain(TWO), tool(code), tmp_path)[0].operators == ("Erf",)


def test_match_picks_the_fault_from_either_stream(tmp_path):
    code = "print('bad Sin' if has('Sin') else 'fine')\nsys.exit('failed')"
    assert reduced(chain(TWO), tool(code), tmp_path, match="^bad S")[0].operators == ("Sin",)
    with pytest.raises(OnnxInitError, match="exit status 1: failed, but `match` does not match"):
        reduced(chain(TWO), tool(code), tmp_path, match="Cos")


def test_a_crash_is_a_fault(tmp_path):
    result, _, _ = reduced(chain(TWO), tool("has('Sin') and os.kill(os.getpid(), 9)\nsys.exit(1)"), tmp_path)
    assert result.operators == ("Sin",)
    assert result.fault.startswith("a crash (Killed")


def test_a_hang_is_a_fault_and_its_children_are_killed(tmp_path):
    pids = tmp_path / "pids"
    code = f"""if has('Sin'):
    os.fork() or open({str(pids)!r}, 'a', 1).write(f'{{os.getpid()}}\\n')
    time.sleep(60)"""
    source = build("(float[2] x) => (float[2] y) { a = Erf(x)  y = Sin(a) }")
    result, _, _ = reduced(source, tool(code), tmp_path, timeout=2)
    assert (result.operators, result.fault) == (("Sin",), "a timeout after 2 s")
    first = int(pids.read_text().split()[0])
    assert not psutil.pid_exists(first) or psutil.Process(first).status() == psutil.STATUS_ZOMBIE


def test_without_a_command_nan_is_traced_to_its_cause(tmp_path):
    result, _, _ = reduced(chain("after = Log(before)"), None, tmp_path, inputs={"x0": noise(2, 16)}, device="cpu")
    assert (result.operators, result.fault.split()[0]) == (("Log",), "NaN")


def test_without_a_command_zeros_are_tried_too(tmp_path):
    result, _, _ = reduced(chain("after = Div(before, before)"), None, tmp_path, device="cpu")
    assert (result.operators, result.noise) == (("Div",), "sized")


def test_without_a_command_an_error_is_the_fault(tmp_path):
    result, _, _ = reduced(chain("after = vendor.Mystery(before)"), None, tmp_path, device="cpu")
    assert result.operators == ("Mystery",)


def test_without_a_command_a_hidden_overflow_is_the_fault(tmp_path):
    text = """(float16[4,64] x) => (float16[4,64] y) { a = MatMul(x, u)  r = Relu(a)  b = MatMul(r, v)
        c = Mul(b, small)  y = Tanh(c) }"""
    u, v = ((noise(64, 64, seed=seed) * 60).astype(np.float16) for seed in (1, 2))
    result, model, inputs = reduced(build(text, u=u, v=v, small=np.float16(0.001)), None, tmp_path, device="cpu")
    assert (result.operators, result.noise) == (("MatMul",), "sized")
    assert "float16 overflow" in result.fault
    assert onnxinit.signal(model, inputs=inputs).overflows_at


def test_an_overflow_from_values_that_are_alike_needs_no_real_ones(tmp_path):
    text = """(float16[4,256] x, float16[256,4] z) => (float16[4,4] y) { s = MatMul(x, z)  y = Softmax(s) }"""
    x = (np.sign(noise(4, 256)) * 32).astype(np.float16)
    result, _, _ = reduced(build(text), None, tmp_path, device="cpu", inputs={"x": x, "z": x.T})
    assert (result.operators, result.noise) == (("MatMul",), "sized")


@pytest.mark.parametrize(
    ("check", "options", "message"),
    [
        (None, {}, "does not fail"),
        ("tool {model}", {}, "no shell"),
        (["tool", "a.onnx"], {}, "never see the model"),
        (["no such tool {model}"], {}, "Cannot run"),
        (lacks("Erf"), {"match": "("}, "no regular expression"),
        (lacks("Erf"), {"timeout": 0}, "timeout must be"),
        (lacks("Erf"), {"keep": "absent"}, "matches nothing"),
        (lacks("Erf"), {"device": "cpu"}, "its own device"),
        (lacks("Erf"), {"output": "report.onnx"}, "End the name with .zip"),
    ],
)
def test_bad_input_writes_nothing(check, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OnnxInitError, match=message):
        reduced(chain(TWO), check, tmp_path, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["falcon.onnx"]


def test_an_edited_report_is_not_replaced(tmp_path):
    output = reduced(chain(TWO), lacks("Erf"), tmp_path)[0].output
    with zipfile.ZipFile(output, "a") as archive:
        archive.writestr("notes.txt", "mine")
    with pytest.raises(OnnxInitError, match="Delete it"):
        reduced(chain(TWO), lacks("Erf"), tmp_path)


def test_the_command_line_passes_the_command_as_given(tmp_path):
    source = save(chain(TWO), tmp_path / "a.onnx")
    command = [*tool("sys.exit(sys.argv[2:] == ['--JSON', '$HOME *'] and has('Sin'))"), "--JSON", "$HOME *"]
    printed = cli("reduce", source, "--", *command).stdout
    assert "15 nodes to 1 in" in printed
    assert str(tmp_path / "a.reduced.zip") in printed
    assert json.loads(cli("reduce", source, "--json", "--", *command).stdout)["operators"] == ["Sin"]


def test_ctrl_c_on_the_command_line_still_writes_a_report(tmp_path):
    source, calls = save(chain(TWO), tmp_path / "a.onnx"), tmp_path / "calls"
    code = f"""open({str(calls)!r}, 'a', 1).write('\\n')
time.sleep({{5: 60, 6: 1}}.get(os.path.getsize({str(calls)!r}), 0))
sys.exit(has('Tanh'))"""
    arguments = [*COMMAND, "reduce", source, "--", *tool(code)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, preexec_fn=_hear_ctrl_c) as process:
        while process.poll() is None and (not calls.exists() or calls.stat().st_size < 5):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        printed = process.communicate()[0]
    assert process.returncode == 0
    assert "15 nodes to 7" in printed
    assert "Stopped" in printed


def _hear_ctrl_c():
    """A job in the background starts with it ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_a_command_with_a_typo_is_no_fault_of_the_model(tmp_path):
    with pytest.raises(OnnxInitError, match=r"the same way with no model.*can't open file"):
        onnxinit.reduce(chain("after = Erf(before)"), [sys.executable, "absent.py", "{model}"], tmp_path / "r.zip")
    assert not list(tmp_path.iterdir())


def test_a_command_that_always_fails_silently_is_no_fault_of_the_model(tmp_path):
    always = [sys.executable, "-c", "import sys; sys.exit(1)", "{model}"]
    with pytest.raises(OnnxInitError, match="the same way with a model of one Identity"):
        onnxinit.reduce(chain("after = Erf(before)"), always, tmp_path / "r.zip")
    on_erf = [sys.executable, "-c", "import sys; sys.exit(b'Erf' in open(sys.argv[1], 'rb').read())", "{model}"]
    assert onnxinit.reduce(chain("after = Erf(before)"), on_erf, tmp_path / "r.zip").operators == ("Erf",)
