"""What each command says about its result."""

from importlib import import_module

from onnxinit.cli.summaries.parts import Blocks

# The module and the function for each type of result. Each is imported when needed, which saves time at every start.
_SUMMARIES = {
    "ReinitResult": ("rewrites", "reinit"),
    "PreluResult": ("rewrites", "prelu"),
    "StripResult": ("rewrites", "strip"),
    "RefitResult": ("rewrites", "refit"),
    "Inspection": ("tensors", "inspection"),
    "VerifyResult": ("runs", "verify"),
    "ReduceResult": ("reports", "reduce"),
    "FolderResult": ("folders", "folder"),
    "list": ("signals", "signals"),
}


def summarize(result: object, verbose: bool) -> Blocks:
    module, function = _SUMMARIES[type(result).__name__]
    yield from getattr(import_module(f"{__name__}.{module}"), function)(result, verbose)
