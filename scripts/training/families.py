"""Ten families of models, each small enough to train on a CPU, with a task and a way to export it.

The image tasks use scikit-learn's digits. The language models predict the next byte of Python's own manual.
"""

import functools
import warnings
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import timm
import torch
import torchvision
import transformers
from make_models import digits
from torch import nn
from torch.nn import functional as F

SIDE, TOKENS, BYTES, BATCH = 32, 64, 128, 32
RATE = 2e-3
GRID = 4  # the detector's cells along each side


@functools.cache
def images():
    (x, y), _ = digits()
    return F.interpolate(x, SIDE, mode="bilinear").repeat(1, 3, 1, 1), y


@functools.cache
def text():
    return torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))


def classes(generator):
    x, y = images()
    rows = torch.randint(len(y), (BATCH,), generator=generator)
    return x[rows] + torch.randn(x[rows].shape, generator=generator), y[rows]


def masks(generator):
    """Find the ink under the noise."""
    x, _ = images()
    clean = x[torch.randint(len(x), (BATCH,), generator=generator)]
    return clean + torch.randn(clean.shape, generator=generator), (clean[:, 0] > 0).long()


def cells(generator):
    """One small digit lies somewhere in each image. Every other cell has the class 10."""
    (x, y), _ = digits()
    rows = torch.randint(len(y), (BATCH,), generator=generator)
    canvas = 0.3 * torch.randn(BATCH, 3, SIDE, SIDE, generator=generator)
    labels = torch.full((BATCH, GRID, GRID), 10)
    for sample, (top, left) in enumerate(torch.randint(SIDE - 7, (BATCH, 2), generator=generator).tolist()):
        canvas[sample, :, top : top + 8, left : left + 8] += x[rows[sample]]
        labels[sample, (top + 4) // 8, (left + 4) // 8] = y[rows[sample]]
    return canvas, labels.flatten(1)


def next_bytes(generator):
    starts = torch.randint(len(text()) - TOKENS - 1, (BATCH, 1), generator=generator)
    runs = text()[starts + torch.arange(TOKENS + 1)]
    return runs[:, :-1], runs[:, 1:]


def unit(inputs, outputs, stride=1, activation=nn.ReLU):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), activation())


def cnn():
    layers = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10))


def resnet():
    return timm.create_model("resnet18", num_classes=10, channels=(16, 32, 64, 128))


def mobilenet():
    """With fewer stages than for ImageNet. The whole net leaves one pixel of these images, and stays at chance."""
    stages = [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 3, 2], [6, 64, 2, 1]]  # expansion, channels, blocks and stride
    return torchvision.models.MobileNetV2(10, width_mult=0.5, inverted_residual_setting=stages, dropout=0.0)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([unit(3, 8), unit(8, 16, 2), unit(16, 32, 2)])
        self.up = nn.ModuleList([nn.ConvTranspose2d(32, 16, 2, 2), nn.ConvTranspose2d(16, 8, 2, 2)])
        self.mix = nn.ModuleList([unit(32, 16), unit(16, 8)])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skips = [x := layer(x) for layer in self.down]
        for up, mix, skip in zip(self.up, self.mix, skips[-2::-1], strict=True):
            x = mix(torch.cat([up(x), skip], 1))
        return self.head(x)


class Detector(nn.Module):
    """In YOLO's manner: SiLU, a feature pyramid, and one output with each cell's box and scores."""

    def __init__(self):
        super().__init__()
        step = functools.partial(unit, activation=nn.SiLU)
        self.fine = nn.Sequential(step(3, 16, 2), step(16, 32, 2), step(32, 32), step(32, 64, 2))
        self.coarse = nn.Sequential(step(64, 128, 2), step(128, 64), nn.Upsample(scale_factor=2))
        self.boxes = nn.Sequential(step(128, 32), nn.Conv2d(32, 4, 1))
        self.scores = nn.Sequential(step(128, 64), nn.Conv2d(64, 11, 1))

    def forward(self, x):
        fine = self.fine(x)
        both = torch.cat([fine, self.coarse(fine)], 1)
        return torch.cat([self.boxes(both), self.scores(both)], 1).flatten(2)


def detector_loss(output, labels):
    has_digit = (labels < 10).float()[:, None]
    return F.cross_entropy(output[:, 4:], labels) + (has_digit * (output[:, :4] - 0.5) ** 2).mean()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(BYTES, 64), nn.Linear(128, BYTES)
        self.lstm = nn.LSTM(64, 128, 2, batch_first=True)

    def forward(self, ids):
        return self.head(self.lstm(self.tokens(ids))[0])


class Causal(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, ids):
        return self.model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits


def gpt2():
    sizes = {"vocab_size": BYTES, "n_positions": TOKENS, "n_embd": 64, "n_layer": 4, "n_head": 4}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)  # An export has none.
    return Causal(transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))


def llama():
    sizes = {"vocab_size": BYTES, "hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 4}
    return Causal(transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Family(NamedTuple):
    make: Callable[[], nn.Module]
    batch: Callable = classes
    loss: Callable = F.cross_entropy
    has_batchnorm: bool = False


FAMILIES = {
    "CNN": Family(cnn),
    "ResNet": Family(resnet, has_batchnorm=True),
    "MobileNet": Family(mobilenet, has_batchnorm=True),
    "U-Net": Family(UNet, masks, has_batchnorm=True),
    "ConvNeXt": Family(lambda: timm.models.ConvNeXt(num_classes=10, depths=(2, 2, 2, 2), dims=(24, 48, 64, 96))),
    "ViT": Family(lambda: timm.models.VisionTransformer(SIDE, 4, num_classes=10, embed_dim=64, depth=4, num_heads=4)),
    "LSTM": Family(Recurrent, next_bytes, token_loss),
    "GPT-2": Family(gpt2, next_bytes, token_loss),
    "Llama": Family(llama, next_bytes, token_loss),
    "Detector": Family(Detector, cells, detector_loss, has_batchnorm=True),
}
EXPORTS = ("dynamo", "legacy", "dynamo_any_batch", "legacy_any_batch")  # The first two fix the batch at 1.


def train(family, net, parameters, seed, steps):
    """Return the loss at each step. The rate warms up, and then falls along a cosine."""
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, steps, cycle_momentum=False)
    losses = []
    for _ in range(steps):
        x, y = family.batch(generator)
        optimizer.zero_grad()
        loss = family.loss(net.train()(x), y)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def export(net, example, path, kind):
    is_dynamo = kind.startswith("dynamo")
    options = {}
    if kind.endswith("any_batch"):
        options = {"dynamic_shapes": ({0: "batch"},)} if is_dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    example = example[: 2 if options else 1]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net.eval(), (example,), path, input_names=["x"], dynamo=is_dynamo, verbose=False, **options)
    return path
