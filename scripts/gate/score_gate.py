"""Count the gate's mistakes on sound and on faulty conversions, beside Polygraphy's. Prints the table in docs/gate.md.

Usage: python scripts/gate/score_gate.py FOLDER [CONVERSION ...]

FOLDER is from gate_models.py. Each case's result is saved there, so delete its *.json to measure again. Whether a
fault changes a result is judged here, by each model's own task, with no code of onnxinit's.
"""

import bisect
import json
import math
import os
import sys
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from conversions import FAULTS, SOUND
from polygraphy.comparator import CosineSimilarityCompareFunc, IterationResult, SimpleCompareFunc, SnrCompareFunc
from polygraphy.logger import G_LOGGER

import onnxinit

TOLERANCE = 0.05
MIN_COSINE = 0.99
LADDER = (1e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 1, 3)


def cosine(new, old):
    return np.vdot(new, old) / np.linalg.norm(new) / np.linalg.norm(old)


def same_winners(new, old):
    return np.array_equal(new[0].argmax(-1), old[0].argmax(-1))


def same_detections(new, old):
    """Each confident box is in the other list: its label, its score within 0.1, its corners within 4 pixels."""

    def are_found(these, those):
        boxes, scores, labels = those
        return all(
            ((labels == label) & (abs(scores - score) < 0.1) & (abs(boxes - box).max(1) < 4)).any()
            for box, score, label in zip(*these, strict=True)
            if score > 0.5
        )

    return are_found(new, old) and are_found(old, new)


def same_mask(new, old):
    ours, theirs = new[0] > 0.3, old[0] > 0.3
    return (ours & theirs).sum() >= 0.95 * (ours | theirs).sum()


def same_directions(new, old):
    return all(cosine(*pair) >= MIN_COSINE for both in zip(new, old, strict=True) for pair in zip(*both, strict=True))


IS_SAME = {
    "classifier": same_winners,
    "detector": same_detections,
    "segmentation": same_mask,
    "encoder": same_directions,
    "decoder": lambda new, old: same_winners(new, old) and same_directions(new[1:], old[1:]),
    "speech": same_winners,
}


def run(path, samples):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    narrow = [each.name for each in session.get_inputs() if each.type == "tensor(int32)"]
    names = [each.name for each in session.get_outputs()]
    feeds = (sample | {name: sample[name].astype(np.int32) for name in narrow} for sample in samples)
    return [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]


def polygraphy_settings():
    """The comparisons of `polygraphy run`, each as a function of one bound."""

    def simple(stat, absolute, relative, bound):
        return SimpleCompareFunc(atol=absolute * bound, rtol=relative * bound, check_error_stat=stat, fail_fast=True)

    for stat in ("elemwise", "max", "mean", "median", "quantile"):
        for name, shares in {"atol": (1, 0), "rtol": (0, 1), "atol and rtol": (1, 1)}.items():
            yield f"{stat}, {name}", partial(simple, stat, *shares)
    yield "1 - cosine", lambda bound: CosineSimilarityCompareFunc(1 - bound, fail_fast=True)
    yield "SNR, as an amplitude", lambda bound: SnrCompareFunc(-20 * math.log10(bound), fail_fast=True)


def least_bound(setting, news, olds):
    """The first step of the ladder at which Polygraphy passes every sample."""

    def passes(bound):
        compare = setting(bound)
        pairs = zip(map(IterationResult, news), map(IterationResult, olds), strict=True)
        return all(all(compare(new, old).values()) for new, old in pairs)

    return (*LADDER, math.inf)[bisect.bisect(LADDER, False, key=passes)]


def gate_change(path, folder):
    """The least tolerance at which `verify` exits 0."""
    try:
        found = onnxinit.verify(path, folder / "model.onnx", tolerance=1e30, inputs=folder / "samples", device="cpu")
    except onnxinit.OnnxInitError as error:
        print("   ", error, file=sys.stderr)
        return math.inf
    is_verified = found.verification.status == "verified"
    return max(output.change for output in found.verification.outputs) if is_verified else math.inf


def measure(folder, convert, samples, olds):
    model = onnx.load(folder / "model.onnx")
    if convert(model, list(zip(samples, olds, strict=True))) is False:
        return None
    path = folder / "converted.onnx"
    onnx.save(model, path)
    news = run(path, samples)
    pairs = [([new[name] for name in old], list(old.values())) for new, old in zip(news, olds, strict=True)]
    are_finite = all(np.isfinite(each).all() for new in news for each in new.values())
    return {
        "is_sound": convert in SOUND,
        "changes": not (are_finite and all(IS_SAME[folder.name](*pair) for pair in pairs)),
        "onnxinit": gate_change(path, folder),
        "polygraphy": {name: least_bound(setting, news, olds) for name, setting in polygraphy_settings()},
    }


def cases(root, names):
    for folder in (root / name for name in IS_SAME):
        samples = [dict(np.load(path)) for path in sorted((folder / "samples").iterdir())]
        olds = run(folder / "model.onnx", samples)
        for convert in (each for each in (*SOUND, *FAULTS) if not names or each.__name__ in names):
            saved = folder / f"{convert.__name__}.json"
            if not saved.exists():
                saved.write_text(json.dumps(measure(folder, convert, samples, olds)))
            if case := json.loads(saved.read_text()):
                print(folder.name, convert.__name__, case["changes"], f"{case['onnxinit']:.3g}", file=sys.stderr)
                yield case


def main():
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    found = list(cases(Path(sys.argv[1]), sys.argv[2:]))
    sound = [case for case in found if case["is_sound"]]
    faulty = [case for case in found if case["changes"] and not case["is_sound"]]

    def mistakes(passes):
        return sum(not passes(case) for case in sound), sum(map(passes, faulty))

    theirs = {
        f"Polygraphy: {name} of {bound}": mistakes(lambda case, n=name, b=bound: case["polygraphy"][n] <= b)
        for name, _ in polygraphy_settings()
        for bound in LADDER
    }
    best = min(theirs, key=lambda name: sum(theirs[name]))
    print(f"| | Of {len(sound)} sound, stopped | Of {len(faulty)} faulty, passed |\n|---|--:|--:|")
    for tolerance in (0.01, 0.02, TOLERANCE, 0.1):
        stopped, passed = mistakes(lambda case, bound=tolerance: case["onnxinit"] <= bound)
        print(f"| `--tolerance {tolerance}` | {stopped} | {passed} |")
    print(f"| {best} | {theirs[best][0]} | {theirs[best][1]} |")


if __name__ == "__main__":
    main()
