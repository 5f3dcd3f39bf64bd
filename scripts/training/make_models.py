"""Make the small models in models/.

Usage: python scripts/training/make_models.py [FOLDER]

digits_cnn.onnx is trained on scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak, 1998).
The others have PyTorch's default weights. Needs the `research` extra.
"""

import sys
from pathlib import Path

import onnx
import torch
from sklearn.datasets import load_digits
from torch import nn

from onnxinit.passes.scrub import scrub


def digits():
    """Return images and labels: 1,297 to train on, and 500 held out."""
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    x = torch.tensor((x - x.mean()) / x.std(), dtype=torch.float32).reshape(-1, 1, 8, 8)[order]
    y = torch.tensor(y)[order]
    return (x[500:], y[500:]), (x[:500], y[:500])


def trained_cnn():
    net = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10),
    )  # fmt: skip
    (x, y), (test_x, test_y) = digits()
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(600):
        batch = torch.randint(len(y), (64,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
        optimizer.step()
    print(f"digits_cnn: {(net.eval()(test_x).argmax(1) == test_y).float().mean():.1%} of 500 held-out digits")
    return net


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(12, 12, 3, padding=1), nn.Conv2d(12, 12, 3, padding=1)

    def forward(self, x):
        return torch.relu(x + self.second(torch.relu(self.first(x))))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, 32), nn.Parameter(torch.randn(16, 32))
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(16)
        return self.layer(self.tokens(ids) + self.positions, mask) @ self.tokens.weight.T


def export(net, example, path, **options):
    axes = {"input": {0: "batch"}, "output": {0: "batch"}} if example.is_floating_point() else None
    names = {"input_names": ["input"], "output_names": ["output"]}
    torch.onnx.export(net.eval(), (example,), path, dynamo=False, dynamic_axes=axes, **names, **options)
    model = onnx.load(path)
    scrub(model)
    onnx.save(model, path)


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[2] / "models"
    torch.manual_seed(0)
    export(trained_cnn(), torch.zeros(1, 1, 8, 8), folder / "digits_cnn.onnx", do_constant_folding=False)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 10)]
    resnet = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), *(Block() for _ in range(20)), *head)
    export(resnet, torch.zeros(1, 3, 32, 32), folder / "deep_resnet.onnx")
    export(LanguageModel(), torch.zeros(1, 16, dtype=torch.long), folder / "tiny_lm.onnx")
