"""The models that time_standins.py times. Each function saves one, and returns two real inputs for it."""

import json
import urllib.request

import numpy as np
import onnx
import timm
import torch
import transformers
from onnx import numpy_helper
from onnxruntime import quantization
from sklearn.datasets import load_digits, load_sample_images
from torch import nn

HUB = "https://huggingface.co/{}/resolve/main/{}"
PIPER = HUB.format("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
SENTENCES = (
    "The quick brown fox jumps over the lazy dog, and then it runs back home to sleep.",
    "She sells sea shells by the sea shore, where the waves are cold and very loud.",
)
PHONEMES = (
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ, ænd ðˈɛn ɪt ɹˈʌnz bˈæk hˈoʊm tə slˈiːp.",  # noqa: RUF001
    "ʃiː sˈɛlz sˈiː ʃˈɛlz baɪ ðə sˈiː ʃˈoːɹ, wˌɛɹ ðə wˈeɪvz ɑːɹ kˈoʊld ænd vˈɛɹi lˈaʊd.",  # noqa: RUF001
)
DIGITS = load_digits()


def photos():
    """Sixteen crops of each of scikit-learn's two photographs."""
    for image in load_sample_images().images:
        crops = [image[y : y + 224, x : x + 224] for y in range(0, 200, 50) for x in range(0, 400, 100)]
        yield {"x": ((np.stack(crops) / 255 - 0.45) / 0.225).astype("f").transpose(0, 3, 1, 2).copy()}


def resnet18(path, prune=False):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    for weight in (each.data for each in model.parameters() if prune and each.ndim > 1 and each.shape[1] % 4 == 0):
        groups = weight.view(len(weight), -1, 4, weight[0, 0].numel())
        groups.scatter_(2, groups.abs().argsort(2)[:, :, :2], 0)
    axes = {"x": {0: "batch"}}
    torch.onnx.export(model, torch.ones(1, 3, 224, 224), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    measured, other = photos()
    return measured, {"x": other["x"][:1]}


def resnet18_int8(path):
    measured, other = resnet18(path)

    class Reader(quantization.CalibrationDataReader):
        left = iter([measured])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(path, path, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8)
    return measured, other


def minilm(path):
    urllib.request.urlretrieve(HUB.format("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return [dict(tokenizer(text, return_tensors="np", return_token_type_ids=True)) for text in SENTENCES]


def piper(path):
    urllib.request.urlretrieve(PIPER, path)
    numbers = json.load(urllib.request.urlopen(f"{PIPER}.json"))["phoneme_id_map"]
    sequences = [[1, 0, *(each for sound in text for each in (*numbers[sound], 0)), 2] for text in PHONEMES]
    scales = np.float32([0.667, 1, 0.8])
    return [{"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales} for ids in sequences]


def kokoro(path):
    urllib.request.urlretrieve(HUB.format(KOKORO, "onnx/model.onnx"), path)
    numbers = json.load(urllib.request.urlopen(HUB.format(KOKORO, "tokenizer.json")))["model"]["vocab"]
    voice = {"style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype("f"), "speed": np.ones(1, "f")}
    sequences = [[0, *(numbers[sound] for sound in text if sound in numbers), 0] for text in PHONEMES]
    return [{"input_ids": np.array([ids]), **voice} for ids in sequences]


def scene(rng, side):
    """Digits strewn over a noisy page, and the class at each cell of a grid of stride 4."""
    page, classes = rng.normal(0, 0.1, (1, side, side)).astype("f"), np.zeros((10, side // 4, side // 4), "f")
    for at in rng.integers(len(DIGITS.target), size=side * side // 4096):
        row, column = rng.integers(1, side // 4 - 1, 2)
        page[0, 4 * row - 4 : 4 * row + 4, 4 * column - 4 : 4 * column + 4] += DIGITS.images[at] / 8
        classes[DIGITS.target[at], row, column] = 1
    return page, classes


def train(model, loss_of, steps):
    torch.manual_seed(0)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()
    model.eval()


def detector(path):
    """A dense detector of digits, trained here, with its NonMaxSuppression in the graph."""
    torch.manual_seed(0)
    rng, shapes = np.random.default_rng(0), ((1, 16, 2), (16, 32, 2), (32, 32, 1), (32, 32, 1))
    layers = [(nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b, stride in shapes]
    model = nn.Sequential(*(each for layer in layers for each in layer), nn.Conv2d(32, 10, 1))
    nn.init.constant_(model[-1].bias, -4.6)

    def loss():
        pages, classes = (
            torch.tensor(np.stack(part)) for part in zip(*(scene(rng, 64) for _ in range(32)), strict=True)
        )
        return nn.functional.binary_cross_entropy_with_logits(model(pages), classes)

    train(model, loss, 600)
    torch.onnx.export(model, torch.ones(1, 1, 320, 320), path, dynamo=False, input_names=["x"], output_names=["logits"])
    graph = (found := onnx.load(path)).graph
    tail = onnx.parser.parse_graph("""tail () => (int64[N,3] boxes) { p = Sigmoid(logits)  s = Reshape(p, flat)
        boxes = NonMaxSuppression<center_point_box=1>(grid, s, most, overlap, least) }""")
    grid = np.float32([[[4 * column, 4 * row, 8, 8] for row in range(80) for column in range(80)]])
    constants = {
        "flat": [1, 10, -1],
        "grid": grid,
        "most": [10000],
        "overlap": np.float32([0.5]),
        "least": np.float32([0.25]),
    }
    graph.initializer.extend(numpy_helper.from_array(np.array(value), name) for name, value in constants.items())
    graph.node.extend(tail.node)
    graph.output[0].CopyFrom(tail.output[0])
    onnx.save(found, path)
    return [{"x": scene(rng, 320)[0][None]} for _ in range(2)]


def experts(path):
    """A classifier of digits with 32 experts, trained here with the usual balancing loss."""
    torch.manual_seed(0)
    shapes = {"first": (64, 256), "router": (256, 32), "up": (32, 512, 256), "down": (32, 256, 512), "last": (256, 10)}
    weights = nn.ParameterDict({name: torch.randn(shape) / 16 for name, shape in shapes.items()})
    pixels, labels = torch.tensor(DIGITS.data / 16).float(), torch.tensor(DIGITS.target)

    def loss():
        batch = torch.randint(len(labels), (64,))
        hidden = (pixels[batch] @ weights["first"]).relu()
        shares = (hidden @ weights["router"]).softmax(1)
        chosen = shares >= shares.topk(2).values[:, 1:]
        each = torch.einsum("ebi,ehi->ebh", torch.einsum("bh,eih->ebi", hidden, weights["up"]).relu(), weights["down"])
        logits = (hidden + torch.einsum("be,ebh->bh", shares * chosen, each)) @ weights["last"]
        return nn.functional.cross_entropy(logits, labels[batch]) + 3 * chosen.float().mean(0) @ shares.mean(0)

    train(weights, loss, 200)
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        experts (float[N,64] x) => (float[N,10] y) { a = MatMul(x, first)  h = Relu(a)  r = MatMul(h, router)
        e = com.microsoft.MoE<k=2, activation_type="relu">(h, r, up, "", down)  s = Add(h, e)  y = MatMul(s, last) }""")
    model.graph.initializer.extend(
        numpy_helper.from_array(each.detach().numpy(), name) for name, each in weights.items()
    )
    onnx.save(model, path)
    return {"x": pixels[:256].numpy()}, {"x": pixels[1000:1032].numpy()}


MODELS = {
    "resnet18": resnet18,
    "resnet18_int8": resnet18_int8,
    "resnet18_2of4": lambda path: resnet18(path, prune=True),
    "minilm": minilm,
    "piper": piper,
    "kokoro": kokoro,
    "detector": detector,
    "experts": experts,
}
