"""Whatever goes wrong, the source is intact and the output is whole or absent."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import COMMAND, build, cli, conv_relu, files, save, sparse_file_model

import onnxinit

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")
# Dies, as if killed, at the Nth thing that it does to a file in the folder.
DIE_AT = """import os, sys, onnxinit
folder, left = sys.argv[1], [int(sys.argv[2])]
onnxinit.reinit
def hook(event, arguments):
    if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and folder in str(arguments[0]):
        left[0] -= 1
        if left[0] < 0:
            os._exit(9)
sys.addaudithook(hook)
onnxinit.reinit(folder + "/../m.onnx", folder + "/out.onnx", seed=1, verify=False)"""


def published(folder):
    return {name: data for name, data in files(folder).items() if not name.startswith(".onnxinit-")}


def reference(source, folder, seed):
    folder.mkdir()
    onnxinit.reinit(source, folder / "out.onnx", seed=seed, verify=False)
    return files(folder)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("older", [False, True])
def test_a_kill_at_any_step_leaves_the_old_model_the_new_one_or_none(tmp_path, external, older):
    source = save(conv_relu(), tmp_path / "m.onnx", external)
    intact = files(tmp_path)
    old, new = (reference(source, tmp_path / name, seed) for seed, name in enumerate(("old", "new")))
    for step in range(100):
        folder = tmp_path / f"run{step}"
        shutil.copytree(tmp_path / "old", folder) if older else folder.mkdir()
        status = subprocess.run([sys.executable, "-c", DIE_AT, folder, str(step)]).returncode
        left = published(folder)
        assert left in (old, new) or "out.onnx" not in left
        if status != 9:
            break
    assert status == 0 and step > 5 and left == new
    assert intact.items() <= files(tmp_path).items()


@posix
@pytest.mark.parametrize("number", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_an_interrupt_leaves_no_staged_file(tmp_path, number):
    number = getattr(signal, number)
    source = sparse_file_model(tmp_path / "m.onnx", 64, 4096)
    process = subprocess.Popen([*COMMAND, "reinit", source, "--kaiming"], stderr=subprocess.PIPE, text=True,
                               preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))  # fmt: skip
    while process.poll() is None and not list(tmp_path.glob(".onnxinit-*/*.data")):
        time.sleep(0.005)
    process.send_signal(number)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["big.data", "m.onnx"]


@posix
def test_an_interrupt_ends_a_run_that_never_would(tmp_path):
    text = """(float[1,4] x) => (float[1,4] y) { y = Loop(forever, "", x) <body = b (int64 i, bool c, float[1,4] h)
        => (bool d, float[1,4] g) { d = Identity(c)  g = MatMul(h, w) }> }"""
    source = save(build(text, w=(4, 4), forever=2**62), tmp_path / "m.onnx")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "reinit", source, "--json"], **pipes) as process:
        while not list(tmp_path.glob(".onnxinit-*/*.onnx")):
            time.sleep(0.01)
        time.sleep(1)
        process.terminate()
        try:
            assert [*map(bytes.strip, process.communicate(timeout=60))] == [b'{"error": "Aborted."}', b"Aborted!"]
        finally:
            process.kill()
    assert list(files(tmp_path)) == ["m.onnx"]


def test_a_disk_that_fills_up_midway(tmp_path, monkeypatch):
    source, output = save(conv_relu(), tmp_path / "m.onnx"), save(conv_relu(), tmp_path / "out.onnx", external=True)
    before = files(tmp_path)

    def full(done, total):
        if done:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(onnxinit.OnnxInitError, match=r"out\.onnx.*No space left"):
        onnxinit.reinit(source, output, progress=full)
    assert files(tmp_path) == before


@posix
def test_a_write_that_the_system_refuses(tmp_path):
    import resource

    source = save(conv_relu(), tmp_path / "m.onnx")
    done = cli("reinit", source, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)))
    assert "File too large" in done.stderr
    assert list(files(tmp_path)) == ["m.onnx"]


@posix
def test_a_read_only_folder(tmp_path):
    source = save(conv_relu(), tmp_path / "m.onnx")
    tmp_path.chmod(0o555)
    folder = Path("/sys") if os.geteuid() == 0 else tmp_path  # Root may write anywhere else.
    with pytest.raises(onnxinit.OnnxInitError, match="Cannot write"):
        onnxinit.reinit(source, folder / "out.onnx")
    assert list(files(tmp_path)) == ["m.onnx"]


@pytest.mark.parametrize("target", ["m.onnx", "m.onnx.data"])
@pytest.mark.parametrize("alias", [None, Path.symlink_to, Path.hardlink_to])
def test_the_source_is_refused_as_output_under_any_name(tmp_path, target, alias):
    source = save(conv_relu(), tmp_path / "m.onnx", external=True)
    if alias:
        alias(tmp_path / "out.onnx", tmp_path / target)
    before = files(tmp_path)
    with pytest.raises(onnxinit.OnnxInitError, match="would replace the source"):
        onnxinit.reinit(source, tmp_path / ("out.onnx" if alias else target))
    assert files(tmp_path) == before


def test_a_link_is_replaced_and_not_written_through(tmp_path):
    (tmp_path / "other").write_text("precious")
    for name in ("out.onnx", "out.onnx.data"):
        (tmp_path / name).symlink_to(tmp_path / "other")
    onnxinit.reinit(conv_relu(), tmp_path / "out.onnx", external_data=True)
    assert (tmp_path / "other").read_text() == "precious"
    assert not (tmp_path / "out.onnx").is_symlink()


@pytest.mark.parametrize(
    ("output", "cause"), [(".", "is a folder"), ("no/out.onnx", "does not exist"), ("x" * 300, "too long")]
)
def test_unwritable_output(tmp_path, output, cause):
    with pytest.raises(onnxinit.OnnxInitError, match=cause):
        onnxinit.reinit(conv_relu(), tmp_path / output)


def test_two_runs_on_one_output_never_mix(tmp_path):
    source = save(conv_relu(), tmp_path / "m.onnx", external=True)
    whole = [reference(source, tmp_path / str(seed), seed) for seed in (0, 1)]
    # The first run stalls between its data and its model, for as long as the second would need to pass it.
    script = """import sys, time, pathlib, onnxinit
def hook(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("out.onnx"):
        print(flush=True)
        time.sleep(1)
sys.addaudithook(hook)
onnxinit.reinit(sys.argv[1], sys.argv[2], seed=0, verify=False)"""
    (tmp_path / "both").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", script, source, tmp_path / "both" / "out.onnx"], stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        onnxinit.reinit(source, tmp_path / "both" / "out.onnx", seed=1, verify=False)
    assert first.returncode == 0
    assert files(tmp_path / "both") in whole


def test_a_source_that_shrinks_while_it_is_read(tmp_path):
    source = save(conv_relu(), tmp_path / "m.onnx")
    with pytest.raises(onnxinit.OnnxInitError, match="shrank"):
        onnxinit.relu_to_prelu(source, progress=lambda done, total: os.truncate(source, 100))
    assert list(files(tmp_path)) == ["m.onnx"]


@posix
def test_a_closed_pipe(tmp_path):
    source = save(conv_relu(), tmp_path / "m.onnx")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "reinit", source, "-v"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert not done.stderr
    assert onnxinit.verify(tmp_path / "m.reinit.onnx").verification.status == "verified"
