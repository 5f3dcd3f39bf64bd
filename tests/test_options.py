"""The option groups, the public signatures and the command line agree."""

import inspect
import json
from dataclasses import fields

import pytest
from helpers import conv_relu, save

import onnxinit
from onnxinit.cli.main import main
from onnxinit.options import DrawOptions, FileOptions, Options, RetrainingOptions, SlopeOptions

DEFAULTS = {each.name: each.default for group in fields(Options) for each in fields(group.type)}
OWN_ARGUMENTS = {"weights", "partial", "backward"}  # of one command, which reads them itself


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}


@pytest.mark.parametrize("name", main.commands)
def test_each_keyword_is_an_option_with_the_same_default_and_has_a_flag(name):
    taken = keywords(getattr(onnxinit, name.replace("-", "_")))
    if name == "relu-to-prelu":
        assert taken.pop("slope") is None  # The model decides.
    options = {key: default for key, default in taken.items() if key not in OWN_ARGUMENTS}
    assert options == {key: DEFAULTS[key] for key in options}
    assert set(taken) - {"progress"} <= {each.name for each in main.commands[name].params}


def test_the_recipe_has_every_option_that_changes_the_values_or_the_graph():
    (entry,) = onnxinit.reinit(conv_relu(), seed=5, verify=False).model.metadata_props
    groups = (DrawOptions, SlopeOptions, FileOptions, RetrainingOptions)
    expected = {each.name: each.default for group in groups for each in fields(group)} | {"seed": 5}
    assert json.loads(entry.value).items() >= expected.items()


def test_a_folder_takes_no_option_that_its_command_lacks(tmp_path):
    save(conv_relu(), tmp_path / "model" / "a.onnx")
    with pytest.raises(TypeError, match="kaiming"):
        onnxinit.strip_all(tmp_path / "model", kaiming=True)
