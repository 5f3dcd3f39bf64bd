"""Make the module: decide which tensors are parameters and which are buffers, and give each its name."""

from collections.abc import Collection, Container
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from onnxinit.errors import OnnxInitError
from onnxinit.graph import walks
from onnxinit.graph.nodes import Value
from onnxinit.graph.shapes import Shape, shape_of
from onnxinit.graph.stored import Stored
from onnxinit.init.selection import Selection
from onnxinit.init.trainable import find_trainable
from onnxinit.ops.facts import Role
from onnxinit.runtime.inputs.maker import Guess, InputMaker
from onnxinit.runtime.probe.observe import Observation
from onnxinit.training.batches import can_stretch
from onnxinit.training.check import ON_CPU, check_against_runtime
from onnxinit.training.module import OnnxModule, Source, Wiring
from onnxinit.training.program import Converted, as_input, described, tensor_of
from onnxinit.verdicts.uses import ZEROS

CONSTANTS = "constants"  # the module that holds the fixed tensors, which a state dict leaves out


def build_module(selection: Selection, maker: InputMaker) -> OnnxModule:
    analysis = selection.analysis
    _require_not_quantized(selection)
    learned = dict.fromkeys(finding.stored for finding in analysis.learned if not finding.stored.is_text)
    chosen = {finding.stored for finding in selection.chosen}
    trainable = find_trainable(analysis)
    parameters = {stored for stored, training in trainable.items() if not training.is_statistic}
    if parameters.isdisjoint(chosen):
        raise OnnxInitError("Nothing to train: no learned float tensor is chosen. See `onnxinit inspect`.")
    trained_tensors = parameters & chosen
    frozen = {stored for stored, *_ in analysis.graph.holdings if stored not in chosen}
    converted = Converted(analysis.context, learned, frozen)

    # The learned tensors. A tied copy is read from its original.
    module = OnnxModule()
    copies = _tied_copies(selection, learned)
    tables = {selection.identities.of(stored).table: stored for stored in learned if stored not in copies}
    sources = {}
    for stored in tables.values():
        tensor = nn.Parameter(tensor_of(stored), stored in chosen) if stored in parameters else tensor_of(stored)
        sources[stored] = Source(_register(module, stored.key, tensor))
    trained = {stored: module.get_parameter(sources[stored].path) for stored in sources if stored in trained_tensors}
    for stored in copies:
        tie = selection.identities.of(stored)
        sources[stored] = Source(sources[tables[tie.table]].path, stored.shape, tie.transposed)

    # The fixed ones.
    slots: list[Source | Tensor] = []
    for number, (stored, is_setting) in enumerate(converted.graph.slots):
        if is_setting:
            slots.append(tensor_of(stored))
        elif stored in sources:
            slots.append(sources[stored])
        else:
            slots.append(Source(_register(module, f"{CONSTANTS}.{number}", tensor_of(stored), is_saved=False)))

    tensors = module.fetch(slots)
    run = check_against_runtime(converted, tensors, trained, maker)
    input_shapes = {value.name: _input_shape(value, run) for value in analysis.graph.inputs}
    decayed = {sources[stored].path for stored in trained if trainable[stored].decays}
    is_fixed = all(shape and shape[0] for shape in input_shapes.values())
    gains = {stored for stored in parameters if trainable[stored].role not in ZEROS}
    stretches = is_fixed and _can_stretch(converted, tensors, gains, maker, run.guess)
    makers = enumerate(map(walks.maker, analysis.graph.main.outputs))
    recurrent = {position for position, node in makers if node and node.facts.layout == "rows"}
    module.wiring = Wiring(converted.program, input_shapes, slots, decayed, recurrent, stretches)
    return module


def _input_shape(value: Value, run: Observation) -> Shape | None:
    """Tracing can fix a batch of 1 inside a file that calls it dynamic. The run has then fallen back to that."""
    shape = shape_of(value.declared)
    if shape and shape[0] is None and run.guess.batch == 1 and np.shape(run.inputs.get(value.name, 0))[:1] == (1,):
        return (1, *shape[1:])
    return shape


def _can_stretch(
    converted: Converted, tensors: list[Tensor], gains: Container[Stored], maker: InputMaker, guess: Guess
) -> bool:
    """A branch that starts at zero would hide what it does with the batch, so for this test it is switched on."""
    probing = [
        torch.ones_like(tensor) if slot.stored in gains and not tensor.any() else tensor
        for slot, tensor in zip(converted.graph.slots, tensors, strict=True)
    ]
    made = (maker.make(guess._replace(seed=seed)) for seed in range(2))
    first, second = ([as_input(each.get(value.name)) for value in converted.context.graph.inputs] for each in made)
    return can_stretch(partial(converted.program, probing), ON_CPU, first, second)


def _require_not_quantized(selection: Selection) -> None:
    for node in selection.analysis.graph.nodes:
        if Role.CODING in node.facts.roles:
            raise OnnxInitError(f"No gradient passes {described(node)}, which is quantized. Use the float model.")


def _tied_copies(selection: Selection, learned: Collection[Stored]) -> set[Stored]:
    """Of tensors in this file. One from a folder may also be tied to a tensor in another."""
    identities = selection.identities
    originals = {identities.of(stored).table for stored in learned if stored.key not in identities.ties}
    return {stored for stored in learned if stored.key in identities.ties and identities.of(stored).table in originals}


def _register(module: nn.Module, name: str, tensor: Tensor, is_saved: bool = True) -> str:
    """Return its path. A part of the name that is taken, as `training` is in every module, gets an underscore."""
    *owners, last = (part or "_" for part in name.split("."))
    path = []
    for part in owners:
        while hasattr(module, part) and not isinstance(getattr(module, part), nn.Module):
            part += "_"
        if not hasattr(module, part):
            module.add_module(part, nn.Module())
        module = getattr(module, part)
        path.append(part)
    while hasattr(module, last):
        last += "_"
    if isinstance(tensor, nn.Parameter):
        module.register_parameter(last, tensor)
    else:
        module.register_buffer(last, tensor, is_saved)
    return ".".join([*path, last])
