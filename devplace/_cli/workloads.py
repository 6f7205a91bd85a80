"""The operations that `devplace bench` times, each in JAX and in NumPy."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

from devplace._cli import by_qr
from devplace._compat.types import AnyArray, Array

Shape = tuple[int, ...]

Operation = Callable[..., object]
"""Takes one array, of JAX or of NumPy, and gives a pytree of them."""


@dataclasses.dataclass(frozen=True)
class Workload:
    in_jax: Operation
    in_numpy: Operation
    operand: str = "square"
    """One of "rectangular", "square", "symmetric" (positive definite too), or "sequence"."""
    unordered: bool = False
    by_qr: Operation | None = None
    """A way round a GPU's slow SVD, for matrices that are not square."""

    def shape_for(self, shape: Shape) -> Shape:
        if self.operand == "sequence":
            return (math.prod(shape),)
        return shape if self.operand == "rectangular" else (*shape[:-2], *(min(shape[-2:]),) * 2)

    def make(self, shape: Shape, dtype: str) -> np.ndarray:
        """An input with well-separated singular values, so that all devices agree on it."""
        rng = np.random.default_rng(0)
        if self.operand == "sequence":
            return rng.normal(size=shape).astype(dtype)
        *batch, rows, columns = shape
        rank = min(rows, columns)
        u, v = (np.linalg.qr(rng.normal(size=(*batch, n, rank)))[0] for n in (rows, columns))
        v = v if self.operand == "rectangular" else u
        return ((u * np.linspace(1, 2, rank)) @ v.swapaxes(-1, -2)).astype(dtype)

    def program(
        self, operation: Operation, xp: ModuleType = jnp
    ) -> Callable[[AnyArray], list[Array]]:
        """The operation between two cheap steps at home. Squares hide a decomposition's signs."""

        def run(x: AnyArray) -> list[Array]:
            x = (x + x.swapaxes(-1, -2)) / 2 if self.operand == "symmetric" else x * 1.0
            squares = [(y * y.conj()).real for y in jax.tree.leaves(operation(x))]
            return [xp.sort(y, axis=-1) for y in squares] if self.unordered else squares

        return run


def loss(outputs: list[Array], xp: ModuleType = jnp) -> float:
    """Uneven weights, since the squares of an orthogonal matrix have a constant sum."""
    return sum(
        (y * (1 + xp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 7)).sum() for y in outputs
    )


def _recurrence(xs: jax.Array) -> jax.Array:
    return lax.scan(lambda c, x: (jnp.sin(0.5 * c + x),) * 2, jnp.zeros((), xs.dtype), xs)[1]


def _recurrence_in_python(xs: np.ndarray) -> np.ndarray:
    steps = itertools.accumulate(xs.tolist(), lambda c, x: math.sin(0.5 * c + x), initial=0.0)
    return np.array(list(steps)[1:], xs.dtype)


def _solve(xp: ModuleType) -> Operation:
    return lambda a: xp.linalg.solve(a, xp.ones((*a.shape[:-1], 1), a.dtype))


def _sqrtm(a: jax.Array) -> jax.Array:
    return jnp.vectorize(jax.scipy.linalg.sqrtm, signature="(n,n)->(n,n)")(a)


WORKLOADS = {
    "svd": Workload(
        lambda a: jnp.linalg.svd(a, full_matrices=False),
        lambda a: np.linalg.svd(a, full_matrices=False),
        "rectangular",
        by_qr=by_qr.svd,
    ),
    "pinv": Workload(jnp.linalg.pinv, np.linalg.pinv, "rectangular", by_qr=by_qr.pinv),
    "eigh": Workload(jnp.linalg.eigh, np.linalg.eigh, "symmetric"),
    "eig": Workload(jnp.linalg.eigvals, np.linalg.eigvals, unordered=True),
    "qr": Workload(jnp.linalg.qr, np.linalg.qr, "rectangular"),
    "cholesky": Workload(jnp.linalg.cholesky, np.linalg.cholesky, "symmetric"),
    "solve": Workload(_solve(jnp), _solve(np)),
    "inv": Workload(jnp.linalg.inv, np.linalg.inv),
    "sqrtm": Workload(_sqrtm, np.vectorize(scipy.linalg.sqrtm, signature="(n,n)->(n,n)")),
    "scan": Workload(_recurrence, _recurrence_in_python, "sequence"),
}
