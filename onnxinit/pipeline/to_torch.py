"""`to_torch`: a model as a PyTorch module to train."""

from typing import TYPE_CHECKING

from onnxinit.options import Options, Patterns
from onnxinit.passes.order import COMPLETING
from onnxinit.passes.unmerge import unmerge
from onnxinit.pipeline.family import Member
from onnxinit.pipeline.public import public
from onnxinit.runtime.child import worker
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.samples import Inputs
from onnxinit.runtime.inputs.user import InputShapes
from onnxinit.storage.load import ModelLike

if TYPE_CHECKING:
    from onnxinit.training.module import OnnxModule


@public
def to_torch(
    model: ModelLike,
    *,
    only: Patterns | None = None,
    keep: Patterns = (),
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
) -> "OnnxModule":  # noqa: UP037 - `inspect.signature` would evaluate a bare name, which needs PyTorch.
    """Return a `torch.nn.Module` that computes what the model does, and that `refit` takes back after training.

    It is run once beside ONNX Runtime, on made-up or given inputs. It is an error if the two differ, or if no gradient
    reaches a parameter. `only` and `keep` freeze the rest. This needs the `train` extra.

    Example: `onnxinit.refit("model.onnx", onnxinit.to_torch("model.onnx", only="10.*"), "trained.onnx")`
    """
    options = Options.of(locals())
    worker()  # ONNX Runtime starts while PyTorch loads.
    member = Member.alone(model, options)
    job = member.load()
    from onnxinit.training.build import build_module

    job.run([*COMPLETING, unmerge])
    selection = job.selection
    member.require_patterns_used()
    return build_module(selection, InputMaker(job.context, job.user_inputs))
