"""Word a failed verification, and say what would mend a signal that goes wrong."""

from contextlib import suppress

from onnx import ModelProto

from onnxinit.errors import OnnxInitError
from onnxinit.storage import recipe


def failure(problem: str, advice: str | None = None) -> OnnxInitError:
    if advice:
        return OnnxInitError(f"Verification failed: {problem}. {advice}.")
    return OnnxInitError(f"Verification failed: {problem}.")


def advice_for(proto: ModelProto) -> str | None:
    """Calibration helps only fresh weights that have not had it. A trained model would lose its training."""
    with suppress(OnnxInitError):  # A recipe that cannot be read only costs the advice.
        if made := recipe.recall(proto, recipe.REINIT):
            if made.get("calibrate") or made.get("like_source"):
                return None
            return "`reinit --calibrate` scales each layer to fit"
        swapped = recipe.recall(proto, recipe.PRELU)
        if swapped and swapped.get("slope"):
            return "`relu-to-prelu --slope 0` keeps a trained model's function"
    return None
