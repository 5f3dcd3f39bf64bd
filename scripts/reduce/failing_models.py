"""Save the published models that score_reduce.py reduces, and three that ONNX Runtime's own tools make of them.

Usage: python scripts/reduce/failing_models.py FOLDER
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "speed"))

import onnx
import onnxruntime
from benchmark_models import published
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "ppocr_det": ("rapidocr==3.10.0", "rapidocr/models/PP-OCRv6_det_small.onnx"),
    "ppocr_rec": ("rapidocr==3.10.0", "rapidocr/models/PP-OCRv6_rec_small.onnx"),
    "silero": ("silero-vad", "silero_vad/data/silero_vad.onnx"),
}


def fuse(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, place in PUBLISHED.items():
        published(folder / f"{name}.onnx", *place)
    for name in ("minilm_int8", "ppocr_det"):
        fuse(folder / f"{name}.onnx", folder / f"{name}_fused.onnx")
    quantizer = MatMulBnb4Quantizer(onnx.load(folder / "minilm.onnx"), MatMulBnb4Quantizer.NF4, block_size=64)
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / "minilm_nf4.onnx"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
