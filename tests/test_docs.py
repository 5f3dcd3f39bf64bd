"""The manual's examples run, and it covers every command, option and public name."""

import contextlib
import inspect
import re
import shlex
import shutil
import tomllib
import typing

import pytest
from click.testing import CliRunner
from helpers import ROOT

import onnxinit
from onnxinit.cli.main import main
from onnxinit.draw.rules import SCHEMES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXACT = (
    "Rule",
    "Redrawn",
    "Reset",
    "Kept",
    "Swapped",
    "Slope",
    "Stripped",
    "Calibrated",
    "Survivors",
)  # on any machine


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def marked(case, code):
    return pytest.param(case, marks=[pytest.mark.training] if "to_torch" in code or "--backward" in code else [])


EXAMPLES = {page: "".join(blocks(page, "(?:console|python)")) for page in PAGES}


@pytest.mark.parametrize("page", [marked(*each) for each in EXAMPLES.items() if each[1]], ids=lambda page: page.name)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    for example in "".join(blocks(page, "console")).split("$ onnxinit ")[1:]:
        command, *shown = example.splitlines()
        result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert {line for line in shown if line.startswith(EXACT)} <= set(result.output.splitlines())
    exec("".join(blocks(page, "python")), {})


def test_every_command_and_option_is_documented():
    text = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    for name, command in main.commands.items():
        assert f"onnxinit {name}" in text
        for option in (option for option in command.params if option.opts[0].startswith("-")):
            assert f"`{(option.secondary_opts or option.opts)[0]}" in text


def test_every_public_name_and_argument_is_documented():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in onnxinit.__all__:
        public = getattr(onnxinit, name)
        arguments = inspect.signature(public).parameters if inspect.isfunction(public) else ()
        assert all(f"`{word}" in text for word in (name, *arguments)), name


@pytest.mark.parametrize(
    "name", [marked(name, name) for name in onnxinit.__all__ if not typing.get_origin(getattr(onnxinit, name))]
)
def test_every_public_docstring_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trained").mkdir()
    for path in ("model.onnx", "trained/encoder.onnx", "trained/decoder.onnx"):
        shutil.copy(ROOT / "models" / "digits_cnn.onnx", path)
    onnxinit.reinit("model.onnx", "fresh.onnx", verify=False)
    onnxinit.reinit_all("trained", "fresh", verify=False)
    onnxinit.strip(tmp_path / "model.onnx", weights="weights.safetensors", verify=False)
    (example,) = re.findall("Example: `(.*)`", getattr(onnxinit, name).__doc__)
    exec(example, {"onnxinit": onnxinit, "contextlib": contextlib})


def test_the_type_of_a_scheme_lists_the_presets():
    assert typing.get_args(onnxinit.Scheme) == tuple(SCHEMES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_ci_runs_the_readme_s_test_command():
    command = next(line for block in blocks(PAGES[0], "sh") for line in block.splitlines() if "pytest" in line)
    assert command in (ROOT / ".ci" / "run").read_text()


def test_the_install_beside_another_runtime_names_every_other_dependency():
    command = next(line for block in blocks(PAGES[0], "sh") for line in block.splitlines() if "--no-deps" in line)
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.match(r"[\w-]+", each)[0] for each in listed} - {"onnxruntime", "onnxruntime-gpu"}
    assert names <= set(re.findall(r"\w+", command))
