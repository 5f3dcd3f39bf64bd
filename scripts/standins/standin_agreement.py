"""Show how far ResNet-18's and MiniLM's stand-ins agree with their sources, on inputs that they were not measured on.

Usage: python scripts/standins/standin_agreement.py FOLDER

FOLDER is that of scripts/standins/time_standins.py. Needs the `research` extra.
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import transformers
from sklearn.datasets import load_digits, load_sample_images

COUNT = 400


def crops(rng):
    for at in range(COUNT):
        image, (row, column) = load_sample_images().images[at % 2], rng.integers(0, (200, 400))
        crop = np.rot90(image[row : row + 224, column : column + 224], rng.integers(4))[..., rng.permutation(3)]
        yield {"x": ((crop / 255 - 0.45) / 0.225).astype("f").transpose(2, 0, 1)[None].copy()}


def phrases(rng):
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    words = [word for word in load_digits().DESCR.split() if word.isalpha()]
    for _ in range(COUNT):
        yield dict(tokenizer(" ".join(rng.choice(words, 12)), return_tensors="np", return_token_type_ids=True))


def answers(path, inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = (session.run(None, feeds)[0] for feeds in inputs)
    return np.array([each.reshape(-1, each.shape[-1]).mean(axis=0) for each in outputs])


if __name__ == "__main__":
    for name, make in (("resnet18", crops), ("minilm", phrases)):
        inputs = list(make(np.random.default_rng(0)))
        source, stand_in = (answers(Path(sys.argv[1], name + tail), inputs) for tail in (".onnx", ".reinit.onnx"))
        top = np.mean(source.argmax(axis=1) == stand_in.argmax(axis=1))
        source, stand_in = (each - each.mean(axis=0) for each in (source, stand_in))
        found = np.mean(
            (stand_in @ (source / np.linalg.norm(source, axis=1, keepdims=True)).T).argmax(1) == range(COUNT)
        )
        correlation = np.corrcoef(source.ravel(), stand_in.ravel())[0, 1]
        print(f"{name}: same largest output {top:.2%}, correlation about the mean {correlation:.3f}, ", end="")
        print(f"nearest to its own input's answer {found:.2%} (chance {1 / COUNT:.2%})")
