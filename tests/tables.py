"""Tables that formulas make, and tables that training does."""

import math

import numpy as np
from helpers import noise
from scipy.linalg import hadamard

DISTANCE = np.subtract.outer(np.arange(16), np.arange(16))
SOBEL = np.array([[1, 0, -1], [2, 0, -2], [1, 0, -1]])
HAAR = np.array([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]]).reshape(4, 1, 2, 2) / 2
BILINEAR = np.outer(*[[0.25, 0.75, 0.75, 0.25]] * 2)


def hann(n):
    return 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(n) / n)


def frequencies(width, base=1e4):
    return (base ** (-np.arange(0, width, 2) / width)).astype("f")


def stretched(width):
    """Llama 3's frequencies: the slow ones are divided by 8, with a blend between."""
    plain = frequencies(width, 5e5)
    share = np.clip((8192 * plain / (2 * np.pi) - 1) / 3, 0, 1)
    return share * plain + (1 - share) * plain / 8


def yarn(width):
    share = np.clip((np.arange(width // 2) - 10) / 13, 0, 1)
    return frequencies(width) * (1 - share + share / 40)


def angles(positions, width):
    return np.outer(np.arange(positions, dtype=np.float32), frequencies(width))


def sinusoids(positions, width):
    return np.stack([np.sin(angles(positions, width)), np.cos(angles(positions, width))], -1).reshape(positions, width)


def plane(table):
    """The positions of a square image, from those of one side."""
    return np.hstack([np.tile(table, (len(table), 1)), np.repeat(table, len(table), 0)])


def fourier(n):
    basis = np.fft.fft(np.eye(n))[: n // 2 + 1]
    return np.vstack([basis.real, basis.imag])


def dct(n, kept):
    return np.cos(np.pi / n * np.outer(np.arange(n) + 0.5, np.arange(kept)))


def mel(filters, bins, areas=False, moved=0):
    edges = np.geomspace(700, 8700, filters + 2) * (1 + moved * noise(filters + 2)) - 700
    hertz = np.linspace(0, 8000, bins)
    bank = np.array([np.interp(hertz, edges[i : i + 3], [0, 1, 0]) for i in range(filters)])
    return bank * (2 / (edges[2:] - edges[:-2]))[:, None] if areas else bank


def grid(n):
    return np.stack(np.meshgrid(np.arange(n), np.arange(n)), -1).reshape(-1, 2) + 0.5


def alibi(heads):
    """As its authors compute the slopes for a number of heads that is no power of two."""
    whole = 2 ** int(math.log2(heads))
    return 2.0 ** np.r_[-8 * np.arange(1, whole + 1) / whole, -4 * np.arange(1, 2 * (heads - whole), 2) / whole]


def toeplitz(table):
    return table[:, DISTANCE + 15]


def pruned(values, share):
    return values * (np.random.default_rng(0).random(values.shape) > share)


def distances(n):
    return np.subtract.outer(np.arange(n), np.arange(n))


def window_index(n):
    """Swin's index of relative positions."""
    rows, columns = np.divmod(np.arange(n * n), n)
    return (np.subtract.outer(rows, rows) + n - 1) * (2 * n - 1) + np.subtract.outer(columns, columns) + n - 1


def with_class_token(index):
    """BEiT's."""
    padded = np.pad(index, ((1, 0), (1, 0)))
    padded[0], padded[:, 0], padded[0, 0] = index.max() + 1, index.max() + 2, index.max() + 3
    return padded


def shift_mask(side, n):
    """Swin's mask for shifted windows."""
    zone = np.digitize(np.arange(side), [side - n, side - n // 2])
    zones = np.add.outer(3 * zone, zone).reshape(side // n, n, side // n, n).transpose(0, 2, 1, 3).reshape(-1, n * n)
    return np.where(zones[:, None] != zones[:, :, None], -100.0, 0)


def buckets(n):
    """T5's."""
    far = np.minimum(8 + (np.log(np.maximum(abs(distances(n)), 8) / 8) / np.log(16) * 8).astype(int), 15)
    return np.where(abs(distances(n)) < 8, abs(distances(n)), far) + 16 * (distances(n) < 0)


def edges(n, end):
    return np.eye(n)[:, np.nonzero(1 - np.eye(n))[end]]


ANY_PRECISION = {
    "stft": (fourier(256) * hann(256))[:, None],
    "long_stft": (fourier(2048) * hann(2048))[:, None],
    "padded_stft": (fourier(512) * np.pad(hann(200), 156))[:, None],
    "interleaved_stft": np.stack(np.split(fourier(128) * hann(128), 2), 1).reshape(-1, 1, 128),
    "short_stft": (fourier(20) * hann(20))[:11, None],
    "stft_sines": (fourier(400) * hann(400))[201:, None],
    "inverse_stft": (np.linalg.pinv(4 * fourier(128)).T * hann(128))[:, None],
    "idft": (np.fft.ifft(np.eye(64)).real * hann(64)[:, None])[..., None],
    "fourier": fourier(64),
    "dct": dct(40, 13),
    "mel": mel(40, 257).T,
    "mel_by_area": mel(80, 201, areas=True),
    "long_rotary_table": np.sin(angles(131072, 64)),
    "rotary_table": np.cos(np.tile(angles(4096, 64), 2)),
    "rotary_sines": np.sin(np.tile(angles(16, 32), 2))[None, None],
    "short_rotary_cosines": np.cos(np.tile(angles(5, 64), 2))[None, None],
    "rotary_plane": np.cos(plane(angles(3, 16))),
    "rotary_frequencies": frequencies(64).reshape(1, 32, 1),
    "angles": angles(64, 32),
    "sinusoids": sinusoids(512, 128),
    "long_sinusoids": sinusoids(5000, 256)[:, None],
    "sinusoids_by_channel": sinusoids(1500, 768).T,
    "sinusoids_with_padding": sinusoids(66, 32) * (np.arange(66) != 1)[:, None],
    "sinusoid_plane": plane(sinusoids(14, 32)),
    "small_sinusoid_plane": plane(sinusoids(3, 16)),
    "hann": hann(400),
    "hamming": np.hamming(64),
    "blur": np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (32, 1, 1, 1)),
    "haar": np.tile(HAAR, (8, 1, 1, 1)),
    "bilinear": np.eye(8)[..., None, None] * BILINEAR,
    "identity": np.eye(32),
    "small_identity": np.eye(3)[..., None, None],
    "pixel_shuffle": np.eye(48).reshape(48, 12, 2, 2),
    "channel_shuffle": np.eye(24)[np.arange(24).reshape(3, 8).T.ravel()],
    "hadamard": hadamard(64) / 8,
    "edge_starts": edges(20, 0),
    "edge_ends": edges(20, 1),
    "running_sum": np.triu(np.ones((32, 32))),
    "counting": np.arange(16).reshape(1, 16, 1, 1),
    "linspace": np.linspace(-1, 1, 28),
    "causal_mask": np.triu(np.full((64, 64), -np.inf), 1),
    "large_causal_mask": np.tril(np.ones((1024, 1024)))[None, None],
    "small_causal_mask": np.tril(np.ones((8, 8))),
    "band_mask": np.where(abs(distances(128)) > 16, -1e4, 0),
    "shift_mask": shift_mask(56, 7),
    "anchors": grid(20),
    "strides": np.repeat([8, 16, 32], [400, 100, 25]),
    "anchor_sizes": np.broadcast_to(np.reshape([10, 13, 16, 30, 33, 23], (3, 1, 1, 2)), (3, 8, 8, 2)),
    "alibi_slopes": alibi(12),
    "alibi_causal": np.where(DISTANCE < 0, -np.inf, -alibi(6)[:, None, None] * DISTANCE),
    "alibi_symmetric": -alibi(12)[:, None, None] * abs(DISTANCE),
    "image_mean": np.array([0.485, 0.456, 0.406]),
}
SINGLE_PRECISION = {
    "sobel": np.stack([SOBEL, SOBEL.T])[:, None],
    "laplacian": np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]]),
    "pre_emphasis": np.array([[[-0.97, 1]]]),
    "priors": np.hstack([grid(19) / 19, np.full((361, 2), 0.2)]),
    "alibi": 2 ** (-8 * np.arange(1, 13) / 12)[:, None, None] * np.arange(64),
    "short_alibi": 2 ** (-8 * np.arange(1, 13) / 12)[:, None, None] * np.arange(-4, 1),
    "stretched_frequencies": stretched(128),
    "yarn_frequencies": yarn(64),
    "stretched_rotary_table": np.sin(np.outer(np.arange(512), stretched(64)).astype("f")),
    "orthonormal_dct": dct(40, 13) * np.sqrt(np.where(np.arange(13), 2, 1) / 40),
    "relative_sinusoids": np.vstack([sinusoids(50, 64)[::-1], sinusoids(50, 64)[1:] * np.tile([-1, 1], 32)]),
    "root_hann": np.sqrt(hann(512)),
    "blackman": np.blackman(101),
}
INDICES = {
    "positions": np.arange(512)[None],
    "distances": distances(64),
    "clipped_distances": distances(200).clip(-32, 32) + 32,
    "window_index": window_index(7),
    "class_token_index": with_class_token(window_index(14)),
    "strided_window_index": np.add.outer(14 * abs(distances(14)[::2]), abs(distances(14)[::2]))
    .swapaxes(1, 2)
    .reshape(49, 196),
    "buckets": buckets(256),
    "patches": np.add.outer(np.add.outer(28 * np.arange(26), np.arange(26)).ravel(), [0, 1, 2, 28, 29, 30, 56, 57, 58]),
    "coordinates": np.stack(np.indices((2, 12, 14)), -1),
    "shuffle": np.arange(116).reshape(2, 58).T.ravel(),
    "nearest": np.arange(100) * 37 // 100,
    "reflection": abs(np.arange(-8, 40)),
    "upper_triangle": np.stack(np.triu_indices(27, 1)),
    "causal": np.tri(16, dtype=bool),
    "blocks": np.kron(np.eye(8, dtype=bool), np.ones((16, 16), bool)),
}
# Formulas of which no few round numbers are left here. They are not noise.
SMOOTH = {
    "sinc": (np.sinc(np.arange(-20, 21) / 3) * np.hamming(41))[None, None],
    "schedule": np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)) ** 0.5,
    "decay_mask": np.tril((1 - 2.0 ** -np.arange(5, 9))[:, None, None] ** DISTANCE),
    "log_coordinates": np.sign(grid(15) - 7.5) * np.log2(abs(grid(15) - 7.5) * 8 / 7 + 1) / 3,
    "gain_times_sinusoids": 1.0086566 * sinusoids(16, 32),
    "gains_times_sinusoids": (1 + noise(32) / 10) * sinusoids(64, 32),
    "learned_frequencies": np.sin(np.outer(np.arange(64), frequencies(32) * (1 + noise(16) / 20))),
    "learned_phases": np.sin(angles(64, 32) + noise(16)),
    "learned_slopes": noise(8, 1, 1) * abs(DISTANCE),
    "learned_decay": 0.9371264 ** np.arange(64),
    "gain_times_window": 0.8371264 * hann(64),
    "learned_centres": mel(40, 257, moved=0.002),
    "gains_times_mel": mel(40, 257) * (1 + noise(40, 1) / 10),
}
# Formulas of which a few numbers are left that are not short.
LEAVE_A_FEW = {
    **{name: SMOOTH[name] for name in ("schedule", "decay_mask", "log_coordinates", "gain_times_sinusoids")},
    **{name: SMOOTH[name] for name in ("learned_decay", "gain_times_window")},
    "searched_frequencies": 1.1902381 * np.sin(angles(16, 16) / [1.05, 1.05, 1.1, 1.15, 1.55, 2, 2.05, 2.85]),
    "normalized_positions": plane(np.sin(np.outer(np.arange(1, 8) / 7.000001 * 2 * np.pi, frequencies(32)))),
    "centred_angles": plane(np.outer((np.arange(14) * 2 - 13) / 14 * 2 * np.pi, frequencies(32, 100))),
    "logits_of_a_grid": np.log(grid(4) / 4.0001) - np.log1p(-grid(4) / 4.0001),
}
NOISE = {
    "dense": noise(50, 32),
    "pruned": pruned(noise(64, 64), 0.95),
    "rows_pruned": noise(64, 64) * (np.arange(64) > 55)[:, None],
    "clustered": np.round(noise(64, 64)) / 4,
    "binary": np.sign(noise(32, 16, 3, 3)),
    "pruning_mask": np.broadcast_to(noise(64, 1) > 0, (64, 64)) * 1.0,
    "low_rank": noise(64, 1) * noise(1, 48),
    "tuned_stft": (fourier(64) * hann(64) + 0.02 * noise(66, 64))[:, None],
    "tuned_sinusoids": sinusoids(64, 32) + 0.03 * noise(64, 32),
    "repeated_token": np.tile(noise(1, 1, 32), (16, 1, 1)),
    "relative_bias": toeplitz(noise(3, 31)),
    "large_relative_bias": toeplitz(8 + noise(3, 31)),
    "near_one": 1 + noise(64) / 200,
    "seven_digits": np.rint(noise(32) * 2e6),
}
# Neither noise by the general test, nor to be rebuilt.
MIXED = {
    "smooth_table": np.cumsum(np.cumsum(noise(64, 32), 0), 0) / 100,
    "token_and_sinusoids": np.vstack([noise(1, 32), sinusoids(64, 32)]),
    "sorted_scales": np.sort(noise(64)),
    "rounded_relative_bias": toeplitz(np.round(4 * noise(3, 31))),
    "rounded_vector": np.round(noise(24), 1),
}
