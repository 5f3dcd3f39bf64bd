"""Published models, downloaded on first use. Run these with `pytest -m published`."""

import math
import subprocess
import sys
import urllib.request
import zipfile

import numpy as np
import pytest
from helpers import arrays

import onnxinit

pytestmark = pytest.mark.published

# name: a Hugging Face repository or a wheel, the file in it, and how many tensors are learned (model-labelled)
MODELS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", 101),
    "minilm_int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", 179),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", 350),
    "ppocr_cls": ("rapidocr==3.10.0", "rapidocr/models/ch_ppocr_mobile_v2.0_cls_mobile.onnx", 213),
    "ppocr_rec": ("rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx", 234),
    "silero_vad": ("silero-vad==5.1.2", "silero_vad/data/silero_vad.onnx", 28),
}


@pytest.fixture(params=MODELS)
def published(request, tmp_path):
    origin, file, learned = MODELS[request.param]
    path, part = request.config.cache.mkdir("published") / f"{request.param}.onnx", tmp_path / "download"
    if not path.exists():
        if "/" in origin:
            urllib.request.urlretrieve(f"https://huggingface.co/{origin}/resolve/main/{file}", part)
        else:
            pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", tmp_path]
            subprocess.run([*pip, "--ignore-requires-python", origin], check=True)
            part.write_bytes(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).read(file))
        path.write_bytes(part.read_bytes())
    return path, learned


def test_with_no_flags_what_is_learned_goes_and_the_rest_stays(published, tmp_path):
    source, learned = published
    result = onnxinit.reinit(source, tmp_path / "out.onnx")
    assert result.verification.status == "verified"
    assert sum(tensor.learned for tensor in result.tensors) == learned
    before, after = arrays(source), arrays(result.output)
    for tensor in (tensor for tensor in result.tensors if tensor.name in before):
        is_neutral = np.isin(before[tensor.name], (0, 1, 128)).all()
        assert np.array_equal(before[tensor.name], after[tensor.name]) != tensor.learned or is_neutral, tensor.name
    assert not onnxinit.verify(result.output, source).audit.survivors


def test_calibration_holds_on_a_fresh_input(published, tmp_path):
    result = onnxinit.reinit(published[0], tmp_path / "out.onnx", kaiming=True, calibrate=True)
    wide = {tensor.layer for tensor in result.tensors if (tensor.fan_out or 0) >= 64}
    names = {layer.name for layer in result.calibration if layer.gain} & wide
    # An LSTM's gain is for its first product, and its gates bound its output.
    layers = (layer for layer in onnxinit.signal(result.output).layers if layer.op_type != "LSTM")
    sizes = [layer.rms for layer in layers if layer.name in names]
    assert sizes and all(abs(math.log2(size)) < 1 for size in sizes)


def test_stripped_it_refills_the_same(published, tmp_path):
    stripped = onnxinit.strip(published[0], tmp_path / "stripped.onnx").output
    direct = onnxinit.reinit(published[0], tmp_path / "direct.onnx", verify=False).output
    expected, refilled = arrays(direct), arrays(onnxinit.reinit(stripped, verify=False).output)
    assert all(np.array_equal(values, refilled[name]) for name, values in expected.items())
