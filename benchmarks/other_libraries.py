"""NumPy's and PyTorch's times for the batches of `kernels.py`, on the CPU in float32.

It needs neither JAX nor devplace, so run it in an environment of its own that has `torch`.
"""

import statistics
import timeit

import numpy as np
import torch

BATCHES = [
    ("svd", (4096, 7, 64)),
    *((name, (65536, 3, 3)) for name in ("svd", "eigh")),
    *((name, (8192, 8, 8)) for name in ("svd", "eigh")),
    ("inv", (65536, 3, 3)),
    *((name, (16384, 8, 8)) for name in ("solve", "cholesky", "qr")),
]


def milliseconds(library, name, a):
    args = (a, a[..., :1] + 1) if name == "solve" else (a,)
    options = {"full_matrices": False} if name == "svd" else {}
    operation = getattr(library.linalg, name)
    times = timeit.repeat(lambda: operation(*args, **options), number=1, repeat=6)
    return f"{1e3 * statistics.median(times[1:]):8.1f}"


if __name__ == "__main__":
    print(f"Milliseconds with NumPy {np.__version__} and PyTorch {torch.__version__}")
    for name, shape in BATCHES:
        a = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        if name in ("cholesky", "inv", "solve"):
            a = a @ a.mT + np.eye(shape[1], dtype=a.dtype)
        times = milliseconds(np, name, a), milliseconds(torch, name, torch.from_numpy(a))
        print(f"{name:10}{shape!s:16}", *times)
