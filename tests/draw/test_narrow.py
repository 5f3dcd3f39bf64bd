"""Types of 16 bits or fewer: their quantile tables, and their values in `int32_data`."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from draw.test_rules import REFERENCES
from helpers import arrays, build, noise, run, save
from onnx import helper, numpy_helper
from scipy import stats

import onnxinit
from onnxinit.draw.encode import Encoded, Grid
from onnxinit.draw.overlays import Along, ChannelAffine
from onnxinit.draw.quantiles import ROWS, quantiles
from onnxinit.draw.values import Draw
from onnxinit.storage.load import load
from onnxinit.storage.payloads import whole

COUNT = 1 << 20


@pytest.mark.parametrize("name", REFERENCES)
def test_the_quantiles_are_the_distribution_s(name):
    np.testing.assert_allclose(quantiles(name), REFERENCES[name].ppf((np.arange(ROWS) + 0.5) / ROWS), atol=2e-4)


@pytest.mark.parametrize("lanes", [1, 2, 4, 8])
@pytest.mark.parametrize("name", REFERENCES)
def test_each_lane_has_the_distribution_and_none_follows_another(name, lanes):
    columns = Draw(0, 1, name, "ks", lanes=lanes).block(0, COUNT).reshape(-1, 8).T
    assert stats.kstest(columns.ravel(), REFERENCES[name].cdf).pvalue > 1e-3
    assert min(stats.kstest(column, REFERENCES[name].cdf).pvalue for column in columns) > 1e-4
    for moment in (columns, columns**2):
        assert abs(np.corrcoef(moment) - np.eye(8)).max() < 4.5 / math.sqrt(COUNT / 8)


@pytest.mark.parametrize("size", [COUNT + 4096, COUNT + 4097])
@pytest.mark.parametrize(
    ("dtype", "bits", "span"),
    [(np.float16, 16, None), (ml_dtypes.bfloat16, 16, None), (ml_dtypes.float8_e4m3fn, 8, None),
     (np.int8, 8, (-128, 127)), (np.uint8, 4, (0, 15)), (np.uint8, 2, (0, 3)), (ml_dtypes.float4_e2m1fn, 4, None)],
)  # fmt: skip
def test_encoding_ahead_gives_the_bytes_of_encoding_each_value(dtype, bits, span, size):
    draw, grid = Draw(0, 0.3, key="k").narrowed(size, bits), Grid.of(np.dtype(dtype), span) if bits < 16 else None
    slow = Draw(**vars(draw) | {"affines": (ChannelAffine(Along(np.ones(1))),)})
    assert draw.picks_rows and not slow.picks_rows
    fast, each = (whole(Encoded(one, size, np.dtype(dtype), bits, grid, 0.2)) for one in (draw, slow))
    assert fast == each and len(fast) == math.ceil(size * bits / 8)


def test_a_large_half_precision_weight_follows_the_rule():
    text = "(float16[1,1024] x) => (float16[1,512] y) { y = MatMul(x, w) }"
    weight = arrays(onnxinit.reinit(build(text, w=noise(1024, 512).astype("e")), kaiming=True).model)["w"]
    assert stats.kstest(weight.ravel().astype("f") / math.sqrt(2 / 1024), "norm").pvalue > 1e-3
    assert np.linalg.matrix_rank(weight.astype("f")) == 512


def listed(values):
    """A model that holds these in a typed field, as older converters write them."""
    data_type = helper.np_dtype_to_tensor_dtype(values.dtype)
    model = build("(float[1,4] x) => (float[1,4] y) { y = MatMul(x, w) }", w=(4, 4))
    model.graph.initializer.append(helper.make_tensor("t", data_type, values.shape, values))
    assert not model.graph.initializer[1].raw_data
    return model


@pytest.mark.parametrize("size", [200, 1025, 150_001])
@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.int8, np.uint8, np.int32, np.int64, np.uint32, ml_dtypes.int4, bool]
)
def test_listed_values_are_read_in_runs_and_written_back_as_they_were(tmp_path, dtype, size):
    values = (noise(size) * 10.0 ** (np.arange(size) % 10)).astype(np.int64)
    values = noise(size).astype(dtype) if "float" in np.dtype(dtype).name else values.astype(dtype)
    model, expected = listed(values), numpy_helper.from_array(values).raw_data
    loaded = load(path := save(model, tmp_path / "m.onnx"))
    payload = loaded.payload(loaded.proto.graph.initializer[1])
    assert (payload is not None) == (len(expected) >= 1024)
    for start, stop in np.sort(np.random.default_rng(0).integers(0, len(expected) + 1, (20, 2))) if payload else ():
        assert payload.read(int(start), int(stop)) == expected[start:stop]
    assert payload is None or whole(payload) == expected
    for name in ("out.onnx", "out.textproto"):
        output = onnxinit.reinit(path, tmp_path / name, keep="t", verify=False).output
        assert onnx.load(output).graph.initializer[1] == model.graph.initializer[1]
    apart = onnxinit.reinit(path, tmp_path / "apart.onnx", keep="t", external_data=True).output
    assert arrays(apart)["t"].tobytes() == values.tobytes()


def test_a_list_of_the_wrong_length_is_damage(tmp_path):
    model = listed(noise(4000).astype("e"))
    model.graph.initializer[1].int32_data.pop()
    with pytest.raises(onnxinit.OnnxInitError, match="holds 3999 values"):
        onnxinit.reinit(save(model, tmp_path / "m.onnx"))


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_two_precisions_in_one_folder_get_the_same_large_weight(tmp_path, names):
    for name, (kind, dtype) in zip(names, [("float", "f"), ("float16", "e")], strict=True):
        text = f"({kind}[1,1024] x) => ({kind}[1,512] y) {{ y = MatMul(x, w) }}"
        save(build(text, w=noise(1024, 512).astype(dtype)), tmp_path / "in" / f"{name}.onnx")
    one, other = (arrays(each.output)["w"] for each in onnxinit.reinit_all(tmp_path / "in", kaiming=True).models)
    np.testing.assert_array_equal(one.astype("e"), other.astype("e"))


def test_a_stand_in_is_written_with_the_large_weight_that_was_fitted():
    text = "(float16[256,1024] x) => (float16[256,512] y) { m = MatMul(x, w)  y = Add(m, b) }"
    source = build(text, w=(noise(1024, 512) / 32).astype("e"), b=noise(512).astype("e"))
    feeds = {"x": (noise(256, 1024) + 3).astype("e")}
    old, new = (run(each, feeds)[0] for each in (source, onnxinit.reinit(source, like_source=True, inputs=feeds).model))
    np.testing.assert_allclose(new.astype("f").mean(axis=0), old.astype("f").mean(axis=0), atol=0.3)
