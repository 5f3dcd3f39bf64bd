"""The variance rule, its presets and its samplers."""

import math

import numpy as np
import pytest
from helpers import arrays, build, conv_relu, fresh, rms, run, stack
from scipy import stats

import onnxinit
from onnxinit.draw.samplers import SAMPLERS, TRUNCATED_STD, stream
from onnxinit.draw.values import BLOCK_VALUES, Draw

FAN_IN, FAN_OUT, FAN_AVG = 512, 256, 384
REFERENCES = {
    "uniform": stats.uniform(-math.sqrt(3), 2 * math.sqrt(3)),
    "gaussian": stats.norm(),
    "truncated": stats.truncnorm(-2, 2, scale=1 / TRUNCATED_STD),
}


def dense(after="Identity(m)", **tensors):
    text = f"(float[2,512] x) => (float[2,256] y) {{ m = MatMul(x, w)  y = {after} }}"
    return build(text, w=(FAN_IN, FAN_OUT), **tensors)


def weight(model, **options):
    return arrays(onnxinit.reinit(model, verify=False, **options).model)["w"]


@pytest.mark.parametrize(
    ("options", "distribution", "variance"),
    [
        ({}, "uniform", 1 / FAN_AVG),
        ({"rnd_type": "Normal", "factor_type": "FAN_OUT", "magnitude": 2.34}, "gaussian", 2.34 / FAN_OUT),
        ({"kaiming": True}, "gaussian", 2 / FAN_IN),
        ({"kaiming": True, "rnd_type": "uniform"}, "uniform", 2 / 3 / FAN_IN),
        ({"kaiming": True, "rnd_type": "truncated"}, "truncated", 2 / FAN_IN),
        ({"scheme": "xavier-normal"}, "gaussian", 1 / FAN_AVG),
        ({"scheme": "kaiming_uniform"}, "uniform", 2 / FAN_IN),
        ({"scheme": "lecun"}, "gaussian", 1 / FAN_IN),
        ({"scheme": "msra-prelu"}, "gaussian", 0.0699764**2),  # measured with MXNet 1.9.1
        ({"scheme": "msra-prelu", "slope": 0}, "gaussian", 0.07213**2),
    ],
)
def test_scheme_has_its_distribution(options, distribution, variance):
    values = weight(dense(), **options).ravel() / math.sqrt(variance)
    assert rms(values) == pytest.approx(1, abs=0.008)
    assert stats.kstest(values, REFERENCES[distribution].cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("after", "options", "slope"),
    [
        ("LeakyRelu<alpha=0.5>(m)", {}, 0.5),
        ("PRelu(m, a)", {"slope": 0.75}, 0.75),
        ("Relu(m)", {"prelu": True, "slope": 0.5}, 0.5),
        ("LeakyRelu<alpha=0.5>(m)", {"magnitude": 2}, 0),
    ],
)
def test_kaiming_follows_the_slope_unless_the_magnitude_is_given(after, options, slope):
    values = weight(dense(after, a=(256,)), kaiming=True, **options)
    assert rms(values) == pytest.approx(math.sqrt(2 / (1 + slope**2) / FAN_IN), rel=0.008)


@pytest.mark.parametrize("magnitude", [0, -1, math.inf, math.nan])
def test_magnitude_must_be_positive_and_finite(magnitude):
    with pytest.raises(onnxinit.OnnxInitError, match="magnitude must be positive"):
        onnxinit.reinit(dense(), magnitude=magnitude)


@pytest.mark.parametrize("magnitude", [1e300, 1e-300])
def test_magnitude_must_fit_the_type(magnitude):
    with pytest.raises(onnxinit.OnnxInitError, match="cannot hold"):
        onnxinit.reinit(dense(), magnitude=magnitude, verify=False)


@pytest.mark.parametrize(
    ("inputs", "nodes", "shape", "matrices"),
    [
        ("[1,16,8,8]", "y = Conv(x, w)", (32, 16, 3, 3), lambda w: [w.reshape(32, -1)]),
        ("[1,16,8,8]", "y = ConvTranspose(x, w)", (16, 32, 3, 3), lambda w: [w.swapaxes(0, 1).reshape(32, -1)]),
        (
            "[1,16,8,8]",
            "k = Transpose<perm=[3,2,0,1]>(w) y = Conv(x, k)",
            (3, 3, 16, 32),
            lambda w: [w.reshape(-1, 32).T],
        ),
        ("[1,2,8,16]", "y = MatMul(x, w)", (2, 16, 40), list),
    ],
)
def test_orthogonal_rows(inputs, nodes, shape, matrices):
    model = build(f"(float{inputs} x) => (float[?,?,?,?] y) {{ {nodes} }}", w=shape)
    for matrix in matrices(weight(model, scheme="orthogonal")):
        np.testing.assert_allclose(matrix @ matrix.T, 2 * np.eye(len(matrix)), atol=1e-5)


@pytest.mark.parametrize("name", SAMPLERS)
def test_sampler_passes_kolmogorov_smirnov(name):
    assert stats.kstest(SAMPLERS[name](stream("ks"), 1_000_001, 1), REFERENCES[name].cdf).pvalue > 1e-3


def test_gaussian_tails():
    sizes = abs(np.concatenate([Draw(0, 1, key="tails").block(i, BLOCK_VALUES) for i in range(128)]))
    assert np.isfinite(sizes).all()
    for deviations in (2, 3, 4, 4.5):
        expected = 2 * stats.norm.sf(deviations) * sizes.size
        assert abs((sizes > deviations).sum() - expected) < 4 * math.sqrt(expected)


@pytest.mark.parametrize("name", SAMPLERS)
def test_chunks_halves_seeds_and_tensors_are_uncorrelated(name):
    blocks = [Draw(0, 1, name, key).block(i, BLOCK_VALUES) for key in ("0/a", "1/a", "0/b") for i in range(4)]
    halves = np.reshape(blocks, (-1, BLOCK_VALUES // 2))
    for moment in (halves, halves**2):
        correlations = np.corrcoef(moment) - np.eye(len(halves))
        assert abs(correlations).max() < 4.5 / math.sqrt(halves.shape[1])


def test_seed_decides_the_draw():
    assert np.array_equal(weight(dense(), seed=1), weight(dense(), seed=1))
    assert not np.isin(weight(dense(), seed=2)[0], weight(dense(), seed=1)[0]).any()


def test_jitter_spreads_neutral_values_and_keeps_variances_positive():
    text = "(float[1,2048,2,2] x) => (float[1,2048,2,2] y) { y = BatchNormalization(x, g, b, m, v) }"
    after = fresh(build(text, g=(2048,), b=(2048,), m=(2048,), v=(2048,)), jitter=0.6)
    for name, mean in (("g", 1), ("b", 0), ("m", 0)):
        assert (after[name].mean(), after[name].std()) == pytest.approx((mean, 0.6), abs=0.05)
    assert after["v"].min() > 0 and after["v"].std() > 0.3


def test_zero_residual_makes_each_block_the_identity():
    result = onnxinit.reinit(stack(4, residual=True), zero_residual=True).model
    x = abs(np.random.default_rng(0).standard_normal((2, 64), np.float32))
    np.testing.assert_array_equal(run(result, {"h0": x})[0], x)


def test_zero_residual_takes_the_branch_s_last_scale_and_spares_the_projection():
    norm = {f"{part}{i}": (8,) for part in "gbmv" for i in (1, 2)}
    model = build(
        """(float[1,8,6,6] x) => (float[1,8,6,6] y) {
        a = Conv(x, w1)  r = Relu(a)  c = Conv(r, w2)  n = BatchNormalization(c, g1, b1, m1, v1)
        p = Conv(x, w3)  s = BatchNormalization(p, g2, b2, m2, v2)  y = Add(s, n) }""",
        **{f"w{i}": (8, 8, 1, 1) for i in (1, 2, 3)},
        **norm,
    )
    after = fresh(model, zero_residual=True)
    assert [name for name in ("w1", "w2", "w3", "g1", "g2") if not after[name].any()] == ["g1"]


def test_zero_residual_spares_a_plain_net():
    assert fresh(conv_relu(), zero_residual=True)["w"].all()
