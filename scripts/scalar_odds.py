"""Measure how often a random learned scalar is taken for a fixed one. Prints the table in docs/replaced.md."""

import ml_dtypes
import numpy as np

from onnxinit.analysis.scalars import evident

SAMPLES = 2_000_000

if __name__ == "__main__":
    values = 10 ** np.random.default_rng(0).uniform(-2, 1, SAMPLES)  # log-uniform from 0.01 to 10
    print("| Type | Alone | With a witness |\n|---|--:|--:|")
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
        shares = (f"{evident(values.astype(dtype), witnessed).mean():.2%}" for witnessed in (False, True))
        print(f"| {np.dtype(dtype).name} | {' | '.join(shares)} |")
