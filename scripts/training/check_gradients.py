"""List the learned tensors that get no gradient from fresh values, though they get one from the source's.

Usage: python scripts/training/check_gradients.py [--OPTION...] MODEL...

The options are switches of `reinit`. Each model takes a few steps on made-up inputs, towards random targets. The last
one counts, since each layer that starts at zero holds the gradient back for a step. Needs the `train` extra.
"""

import sys
import tempfile
from pathlib import Path

import torch

import onnxinit
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import UserInputs
from onnxinit.storage.load import load
from onnxinit.structure.context import Context
from onnxinit.training.program import as_input, has_gradient

STEPS = 5


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def idle_parameters(path):
    """Those whose gradient is missing, zero or not finite."""
    net = onnxinit.to_torch(path)
    maker = InputMaker(Context(load(path)), UserInputs())
    for guess in maker.guesses(batch=4):
        inputs = {name: as_input(value) for name, value in maker.make(guess).items()}
        try:
            outputs = as_tuple(net.eval()(**inputs))
        except RuntimeError, IndexError, onnxinit.OnnxInitError:
            continue
        if all(each.isfinite().all() for each in outputs):
            break
    optimizer = torch.optim.Adam(net.parameters(), 1e-4)
    torch.manual_seed(0)
    for _ in range(STEPS):
        optimizer.zero_grad()
        outputs = filter(has_gradient, as_tuple(net.logits(**inputs)))
        sum((each * torch.randn_like(each)).sum() for each in outputs).backward()
        optimizer.step()
    return {
        name for name, each in net.named_parameters() if each.grad is None or not 0 < each.grad.abs().max() < torch.inf
    }


def main(paths, options, scratch):
    converted = 0
    for path in paths:
        try:
            in_source = idle_parameters(path)
            fresh = idle_parameters(onnxinit.reinit(path, scratch / path.name, verify=False, **options).output)
        except onnxinit.OnnxInitError as error:
            print(f"{path.stem}: refused. {error}", flush=True)
            continue
        converted += 1
        if fresh - in_source:
            print(f"{path.stem}: NO GRADIENT once fresh: {sorted(fresh - in_source)}", flush=True)
        if in_source:
            print(f"{path.stem}: none in the source: {sorted(in_source)}", flush=True)
    print(f"{converted} of {len(paths)} convert")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        switches = {word[2:].replace("-", "_"): True for word in sys.argv[1:] if word.startswith("--")}
        main([Path(word) for word in sys.argv[1:] if not word.startswith("--")], switches, Path(temporary))
