"""Export published models twice: as trained, and with every learned value perturbed.

Usage: python scripts/leaks/export_twins.py FOLDER [NAME ...]

Writes FOLDER/NAME/{trained,perturbed}/model.onnx for scripts/leaks/twins.py. Needs the `research` extra.
"""

import os
import sys
from itertools import pairwise
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

IMAGE = {"pixel_values": torch.ones(1, 3, 224, 224)}
TOKENS = torch.ones(2, 8, dtype=torch.long)


class Named(torch.nn.Module):
    """Call a model with named inputs and return its first output."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, list(names)

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


class Cached(torch.nn.Module):
    """A decoder whose key-value cache goes in and comes out as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, *past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.model(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def load(kind, name, perturbed):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    torch.manual_seed(0)
    for key, tensor in [*model.named_parameters(), *model.named_buffers()] if perturbed else []:
        frozen_sinusoid = key.endswith("encoder.embed_positions.weight")
        if (isinstance(tensor, torch.nn.Parameter) and not frozen_sinusoid) or "running_" in key:
            tensor.data.mul_(1 + 0.05 * torch.rand_like(tensor))
    return model.eval()


def export(model, inputs, path, **options):
    arguments = tuple(inputs.values())
    torch.onnx.export(model.eval(), arguments, path, input_names=list(inputs), verbose=False, **options)


def resnet(**options):
    def make(path, perturbed):
        model = load("AutoModelForImageClassification", "microsoft/resnet-50", perturbed)
        export(Named(model, IMAGE), IMAGE, path, **options)

    return make


def vit(path, perturbed):
    model = load("AutoModelForImageClassification", "google/vit-base-patch16-224", perturbed)
    export(Named(model, IMAGE), IMAGE, path, dynamo=True)


def distilgpt2(path, perturbed):
    model = load("AutoModelForCausalLM", "distilbert/distilgpt2", perturbed)
    past = {f"past.{i}": torch.zeros(2, 12, 3, 64) for i in range(12)}
    inputs = {"input_ids": TOKENS, "attention_mask": torch.ones(2, 11, dtype=torch.long), **past}
    axes = {"input_ids": {0: "batch", 1: "tokens"}, "attention_mask": {0: "batch", 1: "total"}}
    axes |= {name: {0: "batch", 2: "past"} for name in past}
    export(Cached(model), inputs, path, dynamo=False, dynamic_axes=axes)


def whisper(path, perturbed):
    model = load("WhisperForConditionalGeneration", "openai/whisper-tiny", perturbed)
    model.config.use_cache = False
    inputs = {"input_features": torch.ones(1, 80, 3000), "decoder_input_ids": TOKENS[:1]}
    export(Named(model, inputs), inputs, path, dynamo=True)


def smollm2(path, perturbed):
    model = load("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", perturbed)
    model.config.use_cache = False
    export(Named(model, ["input_ids"]), {"input_ids": TOKENS}, path, dynamo=True)


def untrained(make, half=False):
    """These twins differ by the seed of their default weights."""

    def build(path, perturbed):
        torch.manual_seed(perturbed)
        model, image = make(), IMAGE["pixel_values"]
        for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            torch.nn.init.normal_(norm.bias, std=0.01)  # so that the exporter merges no equal tensors
            torch.nn.init.uniform_(norm.weight, 0.1, 0.2)
        model, image = (model.half(), image.half()) if half else (model, image)
        export(Named(model, IMAGE), {"pixel_values": image}, path, dynamo=False)

    return build


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn, widths = torch.nn, [16, 32, 64, 128]

        def block(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU())

        self.down = nn.ModuleList(block(a, b) for a, b in pairwise([3, *widths]))
        self.up = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in pairwise(widths[::-1]))
        self.join = nn.ModuleList(block(a, b) for a, b in pairwise(widths[::-1]))
        for norm in (module for module in self.modules() if isinstance(module, nn.GroupNorm)):
            for parameter in norm.parameters():
                nn.init.normal_(parameter)

    def forward(self, pixel_values):
        skips = [self.down[0](pixel_values)]
        for block in self.down[1:]:
            skips.append(block(torch.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, join in zip(self.up, self.join, strict=True):
            x = join(torch.cat([up(x), skips.pop()], 1))
        return (x,)


def classifier(name, **config):
    config = getattr(transformers, f"{name}Config")(num_labels=1000, **config)
    return getattr(transformers, f"{name}ForImageClassification")(config)


def minilm(path, perturbed):
    """Perturb the published ONNX file, whose float initializers are exactly its parameters."""
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    model = onnx.version_converter.convert_version(model, 13)
    model.ir_version = 8
    rng = np.random.default_rng(0)
    for tensor in model.graph.initializer if perturbed else []:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            values = onnx.numpy_helper.to_array(tensor)
            tensor.raw_data = (values * (1 + 0.05 * rng.random(values.shape, np.float32))).tobytes()
    onnx.save(model, path)


def scaler_mlp(path, perturbed):
    x, y = load_digits(return_X_y=True)
    x, y = x[900 * perturbed :].astype(np.float32), y[900 * perturbed :]
    model = make_pipeline(StandardScaler(), MLPClassifier(random_state=int(perturbed))).fit(x, y)
    onnx.save(to_onnx(model, x[:1], name="scaler_mlp"), path)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, source):
        rng = np.random.default_rng(0)
        ones = np.ones((1, 32), np.int64)
        text = {"input_ids": rng.integers(999, 9999, (1, 32)), "attention_mask": ones, "token_type_ids": 0 * ones}
        image = {"pixel_values": rng.standard_normal((1, 3, 224, 224), np.float32)}
        self.left = [text if "minilm" in source.parts else image]

    def get_next(self):
        return self.left.pop() if self.left else None


def four_bit(source, path):
    model = onnx.version_converter.convert_version(onnx.load(source), 21)  # The quantizer would only relabel it.
    for node in [node for node in model.graph.node if node.op_type == "Gemm"]:  # The quantizer knows MatMul only.
        weight = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight).T, weight.name))
        model.graph.node.append(onnx.helper.make_node("Add", ["product", node.input[2]], node.output))
        node.CopyFrom(onnx.helper.make_node("MatMul", node.input[:2], ["product"], node.name))
    quantizer = MatMulNBitsQuantizer(model, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def static(form):
    return lambda source, path: quantization.quantize_static(source, path, Samples(source), form, per_channel=True,
        activation_type=quantization.QuantType.QUInt8)  # fmt: skip


def derived(base, convert):
    def make(path, perturbed):
        convert(build(path.parents[2], base, perturbed), path)
        model = onnx.load(path)
        model.graph.initializer.sort(key=lambda tensor: tensor.name)  # The quantizer's order varies from run to run.
        onnx.save(model, path)

    return make


QUANTIZERS = {
    "qdq": static(quantization.QuantFormat.QDQ),
    "qoperator": static(quantization.QuantFormat.QOperator),
    "dynamic": lambda *paths: quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8),
    "4bit": four_bit,
}
MODELS = {
    "resnet50": resnet(dynamo=False),
    "resnet50_unfolded": resnet(dynamo=False, do_constant_folding=False),
    "resnet50_dynamo": resnet(dynamo=True),
    "resnet50_dynamo_unfolded": resnet(dynamo=True, optimize=False),
    "resnet152_float16": untrained(lambda: classifier("ResNet", depths=[3, 8, 36, 3]), half=True),
    "mobilenet_v2": untrained(lambda: classifier("MobileNetV2", tf_padding=False)),
    "unet": untrained(UNet),
    "vit": vit,
    "distilgpt2": distilgpt2,
    "whisper": whisper,
    "smollm2": smollm2,
    "minilm": minilm,
    "minilm_fused": derived("minilm", lambda a, b: optimize_model(str(a), "bert", 12, 384).save_model_to_file(str(b))),
    "scaler_mlp": scaler_mlp,
    **{f"{base}_{form}": derived(base, tool) for base in ("resnet50", "minilm") for form, tool in QUANTIZERS.items()},
}


def build(folder, name, perturbed):
    path = folder / name / ("perturbed" if perturbed else "trained") / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        MODELS[name](path, perturbed)
    return path


if __name__ == "__main__":
    for wanted in sys.argv[2:] or MODELS:
        for twin in (False, True):
            print(build(Path(sys.argv[1]), wanted, twin))
