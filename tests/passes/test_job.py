"""A model is indexed once, and again only after an edit."""

import pytest
from helpers import build

import onnxinit
from onnxinit.graph import index

NET = """(float[2,4,8,8] x) => (float[2,6] y) { c = Conv(x, w, b)  r = Relu(c)  p = GlobalAveragePool(r)
    f = Flatten(p)  y = Gemm<transB=1>(f, head, bias) }"""
EDITS = {"classes": 3, "batchnorm": True, "prelu": True, "anonymize": True}


@pytest.mark.parametrize(("options", "edits"), [({}, 0), ({"like_source": True}, 0), (EDITS | {"calibrate": True}, 4)])
@pytest.mark.parametrize("verify", [False, True])
def test_indexes_of_a_run(monkeypatch, options, edits, verify):
    builders = []
    real = index._Builder
    monkeypatch.setattr(index, "_Builder", lambda *arguments: builders.append(1) or real(*arguments))
    model = build(NET, w=(16, 4, 3, 3), b=(16,), head=(6, 16), bias=(6,))
    result = onnxinit.reinit(model, verify=verify, device="cpu", **options)
    assert (len(result.relus), len(result.batchnorms)) == ((1, 1) if edits else (0, 0))
    assert len(builders) == 1 + edits + verify  # Verification reads the output as its users will.
