"""Measure how often a random trained tensor is kept. Prints the table in docs/replaced.md.

Usage: python scripts/leaks/odds.py [COUNT]

For each type and each column, COUNT tensors (10,000) go through `onnxinit.inspect`. Exits 1 if one of more than 8
values is kept. A tensor that ends up with one value throughout is drawn again, since it is a scalar.
"""

import sys

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxinit
from onnxinit.graph.records import SIGNATURE

TYPES = (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16)
TYPES += (np.float16, np.float32, np.float64)
BATCH = 200  # tensors in one model
# {t} is the tensor, m a layer's output, h an activation's, and x and i are inputs.
OPEN = "{y} = Mul(h, {t})"
PLACES = [
    OPEN,
    "{y} = Add(h, {t})",
    "{y} = Add(m, {t})",
    "{y} = Mul(x, {t})",
    "{y} = MatMul(h, {t})",
    "{y} = Conv(h, {t})",
    "{y} = Gather({t}, i)",
    "{y} = LayerNormalization(h, {t})",
    "{y} = Concat<axis=1>({t}, h)",
    "{y}a = Add(h, {t})  {y} = Softmax({y}a)",
    "{y} = Greater(h, {t})",
    "{y} = Clip(h, {t})",
    '{y} = Resize(h, "", {t})',
    "{y}a = Cast<to=7>({t})  {y} = Reshape(h, {y}a)",
    "{y}a = ArgMax({t})  {y} = Gather(h, {y}a)",
    "{y}a = Cast<to=9>({t})  {y} = Where({y}a, h, m)",
    "{y} = RoiAlign(h, {t}, i)",
    "{y} = RotaryEmbedding(h, {t}, {t})",
    "{y} = acme.Mystery(h, {t})",
    "{y} = Identity(h)",
]
RECORDS = ("", "PARAMETER target='{t}'", "BUFFER target='{t}' persistent=True", "BUFFER target='{t}' persistent=False")


def table(rng, dtype):
    """Dense, pruned or clustered, of 9 to 2,000 values, around 0 or around 1."""
    size = int(9 * (2000 / 9) ** rng.random() ** 2)
    rows = int(rng.integers(2, max(int(size**0.5), 2) + 1))
    shape = [(size,), (rows, -(-size // rows)), (rows, -(-size // rows // 9) + 1, 3, 3)][rng.integers(3)]
    values = rng.standard_normal(shape)
    form = rng.integers(3)
    if form == 2:
        centroids = rng.standard_normal(2 ** rng.integers(1, 5))
        values = centroids[abs(values[..., None] - centroids).argmin(-1)]
    if np.dtype(dtype).itemsize == 1:  # Narrow types are scaled to their range.
        values = values / abs(values).max() * float(ml_dtypes.finfo(dtype).max)
    else:
        values = values * 10 ** rng.uniform(-2, 0.5) + (rng.random() < 0.2)
    if form == 1:
        values = values * (rng.random(shape) > rng.uniform(0.5, 0.95))
    values = values.astype(dtype)
    return values if len(np.unique(values.astype(float))) > 1 else table(rng, dtype)


def kept(tensors, places, records):
    """Return those that `inspect` would keep."""
    nodes = " ".join(place.format(t=f"t{at}", y=f"y{at}") for at, place in enumerate(places))
    head = '<ir_version: 11, opset_import: ["": 23, "acme": 1]> g (float[2,8] x, int64[2] i) => (float y0)'
    model = onnx.parser.parse_model(f"{head} {{ m = MatMul(x, w)  h = Tanh(m)  {nodes} }}")
    named = {f"t{at}": values for at, values in enumerate(tensors)}
    weight = np.random.default_rng(0).standard_normal((8, 8), np.float32)
    model.graph.initializer.extend(
        numpy_helper.from_array(values, name) for name, values in {**named, "w": weight}.items()
    )
    lines = [f"b_{name}: {record.format(t=name)}" for name, record in zip(named, records, strict=True) if record]
    helper.set_metadata_props(model.graph, {SIGNATURE: "\n".join(["# inputs", *lines])})
    rows = [row for row in onnxinit.inspect(model).tensors if not row.learned]
    return [(named[row.name], places[int(row.name[1:])], row.reason) for row in rows]


def kept_tables(dtype, count, seed=0):
    rng, found = np.random.default_rng(seed), []
    for _ in range(count // BATCH):
        places, records = rng.choice(PLACES, BATCH), rng.choice(RECORDS, BATCH)
        found += kept([table(rng, dtype) for _ in range(BATCH)], places, records)
    return found


def share_of_few(dtype, size, place, count):
    """Values of either sign, log-uniform from 0.01 to 10, with no record."""
    rng, top, found = np.random.default_rng(size), float(ml_dtypes.finfo(dtype).max), 0
    for _ in range(count // BATCH):
        values = np.minimum(10 ** rng.uniform(-2, 1, (BATCH, size)), top) * rng.choice([-1, 1], (BATCH, size))
        found += len(kept(list(values.astype(dtype)), [place] * BATCH, [""] * BATCH))
    return found / count


def main(count=10_000):
    print("| Type | One value | Ahead of a softmax | 2 values | 4 | 8 | More than 8 |\n|---|--:|--:|--:|--:|--:|--:|")
    failed = False
    for dtype in TYPES:
        columns = [(1, OPEN), (1, "{y}a = Mul(h, {t})  {y} = Softmax({y}a)"), (2, OPEN), (4, OPEN), (8, OPEN)]
        shares = [f"{share_of_few(dtype, size, place, count):.2%}" for size, place in columns]
        tables = kept_tables(dtype, count)
        print(f"| {np.dtype(dtype).name} | {' | '.join(shares)} | {len(tables)} of {count:,} |", flush=True)
        for values, place, reason in tables:
            print(f"kept as {reason} in {place}: {values.tolist()}", file=sys.stderr)
        failed |= bool(tables)
    return failed


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
