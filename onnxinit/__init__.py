"""Give an ONNX model fresh weights, and prove that it still runs.

Names are imported when first used, so that the command line's help needs neither onnx nor NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

if TYPE_CHECKING:
    from onnxinit.compare.terms import Task as Task
    from onnxinit.draw.rules import FactorType as FactorType
    from onnxinit.draw.rules import FanRule as FanRule
    from onnxinit.draw.rules import RndType as RndType
    from onnxinit.draw.rules import Rule as Rule
    from onnxinit.draw.rules import Scheme as Scheme
    from onnxinit.errors import CannotRunError as CannotRunError
    from onnxinit.errors import OnnxInitError as OnnxInitError
    from onnxinit.pipeline.folder import inspect_all as inspect_all
    from onnxinit.pipeline.folder import reinit_all as reinit_all
    from onnxinit.pipeline.folder import strip_all as strip_all
    from onnxinit.pipeline.folder import verify_all as verify_all
    from onnxinit.pipeline.inspect import inspect as inspect
    from onnxinit.pipeline.prelu import relu_to_prelu as relu_to_prelu
    from onnxinit.pipeline.reduce import reduce as reduce
    from onnxinit.pipeline.refit import refit as refit
    from onnxinit.pipeline.refit import trainable as trainable
    from onnxinit.pipeline.reinit import reinit as reinit
    from onnxinit.pipeline.signal import signal as signal
    from onnxinit.pipeline.strip import strip as strip
    from onnxinit.pipeline.to_torch import to_torch as to_torch
    from onnxinit.pipeline.verify import verify as verify
    from onnxinit.results.checks import *  # noqa: F403
    from onnxinit.results.reports import *  # noqa: F403
    from onnxinit.results.rewrites import *  # noqa: F403
    from onnxinit.results.runs import *  # noqa: F403
    from onnxinit.results.signals import *  # noqa: F403
    from onnxinit.results.training import *  # noqa: F403
else:
    _NAMES = {
        "compare.terms": "Task",
        "draw.rules": "FactorType FanRule RndType Rule Scheme",
        "errors": "CannotRunError OnnxInitError",
        "pipeline.folder": "inspect_all reinit_all strip_all verify_all",
        "pipeline.inspect": "inspect",
        "pipeline.prelu": "relu_to_prelu",
        "pipeline.reduce": "reduce",
        "pipeline.refit": "refit trainable",
        "pipeline.reinit": "reinit",
        "pipeline.signal": "signal",
        "pipeline.strip": "strip",
        "pipeline.to_torch": "to_torch",
        "pipeline.verify": "verify",
        "results.checks": "Audit FolderResult SampleReport Survivor Timing VerifyResult",
        "results.reports": "Noise ReduceResult",
        "results.rewrites": "Action Anonymized Disclosure Evidence Inspection LayerGain NormReport PreluResult "
        "ReinitResult ReluReport Scrubbed StripResult TensorReport",
        "results.runs": "OutputReport Status Verification",
        "results.signals": "LayerSignal Signal",
        "results.training": "RefitResult Trainable",
    }
    _MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'onnxinit' has no attribute {name!r}")
        return getattr(import_module(f"onnxinit.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
