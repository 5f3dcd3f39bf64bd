"""Save the trained models that score_gate.py converts, each with real samples.

Usage: python scripts/gate/gate_models.py FOLDER [NAME ...]

It writes FOLDER/NAME/model.onnx and FOLDER/NAME/samples/*.npz. It needs the `research` extra.
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in ("speed", "standins"))

import matplotlib.figure
import numpy as np
import onnxruntime
import scipy.signal
import skimage.data
import skimage.transform
import standin_models
import timm
import torch
import torchvision
import transformers
from benchmark_models import published
from matplotlib.backends.backend_agg import FigureCanvasAgg

SENTENCES = (
    "The train to the coast leaves at nine, and it stops only twice on the way.",
    "Add the flour slowly and stir until no lumps remain.",
    "Prices rose for a third month, though wages did not follow.",
    "She opened the window because the room was too warm.",
    "A good map shows the rivers, the roads and the height of the hills.",
    "The team lost the first game but won the next four.",
    "Plants turn light into sugar, and give off oxygen as they do so.",
    "Please send the signed form back before the end of the week.",
)
OPTIONS = {"dynamo": False, "opset_version": 17}


def photos(side):
    """scikit-image's photographs, and their mirror images."""
    for photo in (skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket()):
        scaled = (skimage.transform.resize(photo, (side, side)) - 0.45) / 0.225
        for each in (scaled, scaled[:, ::-1]):
            yield {"x": np.ascontiguousarray(each.transpose(2, 0, 1)[None], np.float32)}


def classifier(path):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    torch.onnx.export(model, torch.ones(1, 3, 224, 224), path, input_names=["x"], **OPTIONS)
    return photos(224)


class Detector(torch.nn.Module):
    """DETR, with boxes in pixels and non-maximum suppression."""

    SIDE = 256

    def __init__(self):
        super().__init__()
        self.model = transformers.DetrForObjectDetection.from_pretrained(
            "facebook/detr-resnet-50", attn_implementation="eager"
        )

    def forward(self, x):
        found = self.model(pixel_values=x)
        scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
        centres, sizes = (found.pred_boxes[0] * self.SIDE).split(2, -1)
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
        likely = scores > 0.1
        boxes, scores, labels = boxes[likely], scores[likely], labels[likely]
        kept = torchvision.ops.nms(boxes, scores, 0.5)
        return boxes[kept], scores[kept], labels[kept]


def detector(path):
    names = ["boxes", "scores", "labels"]
    axes = {name: {0: "found"} for name in names}
    image = torch.tensor(next(photos(Detector.SIDE))["x"])
    torch.onnx.export(
        Detector().eval(), image, path, input_names=["x"], output_names=names, dynamic_axes=axes, **OPTIONS
    )
    return photos(Detector.SIDE)


def segmentation(path):
    """PP-OCRv6 marks the pixels of text. Its predecessor has no sound float16 form, since one variance is 1e8."""
    published(path, "rapidocr==3.10.0", "rapidocr/models/PP-OCRv6_det_small.onnx")
    for number, sentence in enumerate(SENTENCES):
        figure = matplotlib.figure.Figure((3.2, 3.2), dpi=100, facecolor="wheat")
        figure.text(0.1, 0.9, sentence, size=12 + number, wrap=True, va="top", color="navy")
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        pixels = np.asarray(canvas.buffer_rgba())[..., :3] / 127.5 - 1
        yield {"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}


def encoder(path):
    published(path, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for pair in zip(SENTENCES, SENTENCES[1:] + SENTENCES[:1], strict=True):
        yield dict(tokenizer(list(pair), padding=True, return_tensors="np", return_token_type_ids=True))


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            "distilbert/distilgpt2", attn_implementation="eager"
        )

    def forward(self, ids, mask, *past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.model(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def decoder(path):
    """Each sample has four new tokens, and those before them in its cache."""
    model = Decoder().eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    samples = []
    for sentence in SENTENCES:
        ids = tokenizer(sentence, return_tensors="pt").input_ids
        with torch.no_grad():
            layers = model.model(ids[:, :-4], use_cache=True).past_key_values.layers
        past = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        cache = {f"past.{number}": tensor for number, tensor in enumerate(past)}
        samples.append({"input_ids": ids[:, -4:], "attention_mask": torch.ones_like(ids), **cache})
    axes = {"input_ids": {1: "tokens"}, "attention_mask": {1: "total"}} | {name: {2: "past"} for name in cache}
    outputs = ["logits", *(name.replace("past", "present") for name in cache)]
    first = samples[0]
    torch.onnx.export(
        model, tuple(first.values()), path, input_names=list(first), output_names=outputs, dynamic_axes=axes, **OPTIONS
    )
    return [{name: tensor.numpy() for name, tensor in sample.items()} for sample in samples]


class Recognizer(torch.nn.Module):
    """wav2vec2, which scores the letters for each 20 ms."""

    def __init__(self):
        super().__init__()
        self.model = transformers.Wav2Vec2ForCTC.from_pretrained(
            "facebook/wav2vec2-base-960h", attn_implementation="eager"
        )

    def forward(self, x):
        return self.model(x).logits


def speech(path):
    """Piper speaks the samples, which are a second long."""
    for inputs in standin_models.piper(path):
        wave = onnxruntime.InferenceSession(path).run(None, inputs)[0].ravel()
        seconds = scipy.signal.resample_poly(wave, 16000, 22050)[: 4 * 16000].reshape(4, 1, 16000)
        yield from ({"x": ((each - each.mean()) / each.std()).astype(np.float32)} for each in seconds)
    torch.onnx.export(Recognizer().eval(), torch.ones(1, 16000), path, input_names=["x"], **OPTIONS)


MODELS = {make.__name__: make for make in (classifier, detector, segmentation, encoder, decoder, speech)}

if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        folder = Path(sys.argv[1], name)
        (folder / "samples").mkdir(parents=True, exist_ok=True)
        for number, sample in enumerate(MODELS[name](folder / "model.onnx")):
            np.savez(folder / "samples" / f"{number}.npz", **sample)
