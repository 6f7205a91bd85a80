"""Batches that mix easy and hard matrices, and the errors of their decompositions."""

import numpy as np


def gaussian(rng, dtype, *shape):
    x = rng.normal(size=shape)
    return x + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else x


def mixed(rng, count, m, n, dtype, hermitian=False):
    """Each matrix has a spectrum, a pattern of zeros and a scale that are drawn on their own."""
    info, k = np.finfo(dtype), min(m, n)
    spectra = [
        lambda: rng.normal(size=k),
        lambda: np.zeros(k),
        lambda: rng.normal(size=k) * (rng.random(k) < 0.4),
        lambda: rng.choice([-1.0, 1.0, 2.0], k),
        lambda: 1 + info.eps * rng.integers(0, 9, k),
        lambda: float(info.eps) ** (2 * rng.random(k)),
    ]
    left = np.linalg.qr(gaussian(rng, dtype, count, m, k))[0]
    right = left if hermitian else np.linalg.qr(gaussian(rng, dtype, count, n, k))[0]
    values = np.stack([spectra[i]() for i in rng.integers(len(spectra), size=count)])
    a = left * values[:, None] @ adjoint(right)

    pattern = rng.integers(8, size=(count, 1, 1))
    rows = float(info.eps) ** rng.integers(0, 3, (count, m, 1))
    a = np.where(pattern == 0, np.round(2 * a), a)
    a = np.where(pattern == 1, a * np.eye(m, n), a)
    a = np.where(pattern == 2, a * (rng.random((count, m, n)) < 0.3), a)
    a = np.where(pattern == 3, a * rows * (adjoint(rows) if hermitian else 1), a)
    if hermitian:
        a = (a + adjoint(a)) / 2
    a /= np.where(size(a) > 0, size(a), 1)[:, None, None]
    scales = [1.0, 1.0, float(info.max) / (64 * m * n), float(info.tiny) / float(info.eps) ** 2]
    return (a * rng.choice(scales, (count, 1, 1))).astype(dtype)


def awkward(rng, count, m, n, dtype, hermitian=False):
    """So many each of the kinds of matrix that stall or mislead a plain QR iteration, by name."""
    k, eps = max(m, n), float(np.finfo(dtype).eps)
    plain, eye = gaussian(rng, dtype, count, k, k), np.zeros((count, 1, 1)) + np.eye(k)
    unitary = np.linalg.qr(plain)[0]
    signs = rng.integers(-1, 2, plain.shape)
    sparse = rng.random(plain.shape) < rng.choice([1, 2, 3], (count, 1, 1)) / k
    jordan = eye * rng.integers(2, size=(count, 1, 1)) + np.eye(k, k=1)
    grades, rows = np.geomspace(1, eps**1.5, k), 4.0 ** rng.integers(-4, 5, (count, k, 1))
    kinds = {
        "plain": plain,
        "sparse": plain * sparse,
        "signs": signs,
        "sparse signs": signs * sparse,
        "lower": np.tril(plain),
        "skew": plain - adjoint(plain),
        "unitary": unitary,
        "permutation": np.eye(k)[np.argsort(rng.random((count, k)))] * np.sign(plain.real),
        "jordan": jordan,
        "defective": unitary @ jordan @ adjoint(unitary),
        "ones": 0 * eye + plain[:, :1, :1],
        "falling": plain * grades * grades[:, None],
        "rising": plain * grades[::-1] * grades[::-1, None],
        "unbalanced": plain * rows / adjoint(rows),
        "wild band": np.triu(np.tril(plain * eps ** (2 * rng.random(plain.shape)), 1)),
    }
    kinds = {name: a[:, :m, :n] for name, a in kinds.items()}
    kinds = {name: (a + adjoint(a)) / 2 if hermitian else a for name, a in kinds.items()}
    kinds["mixed"] = mixed(rng, count, m, n, dtype, hermitian)
    return {name: a.astype(dtype) for name, a in kinds.items()}


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def size(a):
    return np.abs(a).max((-1, -2))


def distance(a, b):
    """For each matrix, the largest difference over the largest entry of `b`."""
    return size(a - b) / np.where(size(b) > 0, size(b), 1)


def unorthogonality(q):
    return size(adjoint(q) @ q - np.eye(q.shape[-1]))


def wide(arrays):
    return [np.asarray(x).astype(np.clongdouble) for x in arrays]
