"""Export the architectures of transformers, timm and torchvision at tiny sizes, each with two sets of weights.

Usage: python scripts/leaks/zoo_export.py FOLDER [GLOB ...]

scripts/leaks/zoo.py runs this once for each release of PyTorch. It needs torch, torchvision, timm, transformers and
onnxscript, and downloads nothing. It writes FOLDER/RELEASE/ARCHITECTURE/EXPORTER.exported.TWIN.onnx.
"""

import contextlib
import fnmatch
import inspect
import logging
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import timm
import torch
import torchvision
import transformers
from transformers.models.auto import modeling_auto

SECONDS = 150  # for one architecture; slower ones are left out
MAX_PARAMETERS = 32_000_000
TOKENS, VOCABULARY, IMAGE = 16, 128, 64
STATISTICS = ("running_mean", "running_var", "weight", "bias")  # buffers that training sets, as in a frozen BatchNorm
# The configurations' names for each size, and the most that it may be.
SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim embedding_size embedding_dim emb_dim projection_dim d_embed "
    "word_embed_proj_dim pooler_hidden_size output_hidden_size encoder_hidden_size decoder_hidden_size lru_width "
    "moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank hidden_size_per_layer_input",
    64: "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim dff d_inner mlp_dim "
    "ffn_hidden_size intermediate_size_mlp max_position_embeddings n_positions image_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_experts_per_tok top_k n_group topk_group",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads rotary_dim "
    "num_key_value_heads num_local_experts num_experts n_routed_experts",
    8: "head_dim d_kv d_head qk_rope_head_dim qk_nope_head_dim v_head_dim num_queries",
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size "
    "vocab_size_per_layer_input",
}


class Outputs(torch.nn.Module):
    """Call a model with named inputs, and return its first tensor."""

    def __init__(self, model, names):
        super().__init__()
        self.m, self.names = model, names

    def forward(self, *inputs):
        result = self.m(**dict(zip(self.names, inputs, strict=True))) if self.names else self.m(*inputs)
        return next(leaf for leaf in torch.utils._pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor))


def architectures():
    """Return one name for each model type of transformers, and for each source file of timm and torchvision."""
    families = {torchvision.models.get_model_builder(name).__module__ for name in torchvision.models.list_models()}
    return [
        *(f"transformers.{name}" for name in modeling_auto.MODEL_MAPPING_NAMES),
        *(f"timm.{name}" for name in timm.list_modules()),
        *sorted(name.replace(".models", "") for name in families if "quantization" not in name),
    ]


def shrink(config):
    for most, names in SIZES.items():
        for name in names.split():
            with contextlib.suppress(Exception):  # Some are properties that refuse to be read or set.
                if type(getattr(config, name)) is int:
                    setattr(config, name, min(getattr(config, name), most))
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PretrainedConfig):
            shrink(value)
        elif name.endswith(("token_id", "_index")) and type(value) is int and value >= VOCABULARY:
            setattr(config, name, 1)
        elif name.endswith("layer_types") and value:
            setattr(config, name, [value[0], value[-1]])
        elif name in ("depths", "depth") and isinstance(value, list | tuple):
            setattr(config, name, [min(depth, 2) for depth in value])
        elif name in ("hidden_sizes", "conv_dim") and isinstance(value, list | tuple):
            setattr(config, name, [max(size // 4, 8) for size in value])
    config.use_cache = False
    return config


def transformer(kind):
    config = shrink(transformers.AutoConfig.for_model(kind))

    def build():
        plain = {"attn_implementation": "eager"}  # which both exporters take
        if int(transformers.__version__.partition(".")[0]) >= 5:
            plain["experts_implementation"] = "batched_mm"
        return transformers.AutoModel.from_config(config, **plain).float()

    with torch.device("meta"):
        accepted = inspect.signature(build().forward).parameters
    vision = getattr(config, "vision_config", None) or config
    side = vision.image_size if type(getattr(vision, "image_size", None)) is int else IMAGE
    ids = torch.arange(3, 3 + TOKENS)[None]
    offered = {
        "input_ids": ids,
        "decoder_input_ids": ids[:, :8],
        "pixel_values": torch.ones(1, getattr(vision, "num_channels", 3), side, side),
        "input_values": torch.ones(1, 4000),
        "input_features": torch.ones(1, TOKENS, getattr(config, "num_mel_bins", 80)),
    }
    inputs = {name: value for name, value in offered.items() if name in accepted}
    masked = inputs | {"attention_mask": torch.ones_like(ids)}
    return [(build, masked), (build, inputs)] if "input_ids" in inputs else [(build, inputs)]


def size_of(build):
    try:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in build().parameters())
    except Exception:
        return float("inf")


def timm_model(module):
    names = timm.list_models(module=module)[:12]
    name = min(names, key=lambda name: size_of(lambda: timm.create_model(name)))
    default = timm.get_pretrained_cfg(name)
    shapes = [(3, IMAGE, IMAGE), default.input_size if default else (3, 224, 224)]
    return [
        (lambda options=options: timm.create_model(name, num_classes=10, **options), torch.ones(1, *shape))
        for options in ({"depth": 2}, {"depths": (1, 1, 2, 1)}, {})
        for shape in shapes
    ]


def vision_model(module):
    builders = map(torchvision.models.get_model_builder, torchvision.models.list_models())
    builders = [builder for builder in builders if builder.__module__ == f"torchvision.models.{module}"]
    options = {"weights_backbone": None} if module.startswith(("detection", "segmentation")) else {}
    builder = min(builders, key=lambda builder: size_of(lambda: builder(**options)))
    shapes = [(3, IMAGE, IMAGE), (3, 224, 224), (3, 299, 299), (3, 16, 224, 224)]
    return [(lambda: builder(num_classes=10, **options), torch.ones(1, *shape)) for shape in shapes]


def trained(build, seed):
    """Build a model, and move whatever training would move."""
    torch.manual_seed(seed)
    model = build().eval()
    statistics = [buffer for name, buffer in model.named_buffers() if name.rpartition(".")[2] in STATISTICS]
    with torch.no_grad():
        for tensor in [*(each for each in model.parameters() if each.requires_grad), *statistics]:
            if tensor.is_floating_point() and (tensor.requires_grad or tensor.ndim == 1):
                tensor += 0.03 * torch.randn_like(tensor)
    return model


def export(name, folder):
    """Write FOLDER/EXPORTER.FORM.TWIN.onnx, for each exporter that takes the architecture."""
    library, _, kind = name.partition(".")
    attempts = {"transformers": transformer, "timm": timm_model, "torchvision": vision_model}[library](kind)
    for build, inputs in attempts:
        names, tensors = (list(inputs), tuple(inputs.values())) if isinstance(inputs, dict) else (None, (inputs,))
        with contextlib.suppress(Exception):
            if size_of(build) <= MAX_PARAMETERS:
                Outputs(trained(build, 0), names)(*tensors)
                break
    else:
        return
    for exporter in ("legacy", "dynamo"):
        with contextlib.suppress(Exception):
            for twin in (0, 1):
                path, model = folder / f"{exporter}.exported.{twin}.onnx", Outputs(trained(build, twin), names).eval()
                options = {"dynamo": True, "external_data": False} if exporter == "dynamo" else {"dynamo": False}
                torch.onnx.export(model, tensors, path, opset_version=18, **options)


def quietly(export, name, folder):
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    with (folder / "log.txt").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        export(name, folder)


def export_all(names, root, export=export):
    """Each gets a process of its own, since some exhaust the memory or never end. A folder that exists is done."""
    torch.onnx.export(torch.nn.Linear(1, 1).eval(), (torch.ones(1),), dynamo=True, verbose=False)  # imports, once
    for name in names:
        if not (root / name).exists():
            (root / name).mkdir(parents=True)
            process = multiprocessing.get_context("fork").Process(target=quietly, args=(export, name, root / name))
            process.start()
            process.join(SECONDS)
            process.kill()
            print(name, len(list((root / name).glob("*.onnx"))), "files", flush=True)


if __name__ == "__main__":
    globs = sys.argv[2:] or ["*"]
    chosen = [name for name in architectures() if any(fnmatch.fnmatch(name, glob) for glob in globs)]
    export_all(chosen, Path(sys.argv[1], torch.__version__.partition("+")[0]))
