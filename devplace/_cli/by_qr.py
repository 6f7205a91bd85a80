"""The best that plain JAX can do on a GPU for thin matrices: a QR, and then a small SVD.

cuSOLVER takes the SVDs of a batch one at a time if a side is over 32, but its QRs all at once. So
this is the rival that placing an SVD on the CPU has to beat.
"""

import functools

import jax
import jax.numpy as jnp

from devplace._compat.types import Array

_times = functools.partial(jnp.matmul, precision="highest")


def svd(a: Array) -> tuple[Array, Array, Array]:
    """The thin SVD of real matrices."""
    if a.shape[-2] < a.shape[-1]:
        u, s, vh = svd(a.mT)
        return vh.mT, s, u.mT
    q, r = jnp.linalg.qr(a)
    u, s, vh = jnp.linalg.svd(r)
    return _times(q, u), s, vh


def pinv(a: Array) -> Array:
    return _tall_pinv(a.mT).mT if a.shape[-2] < a.shape[-1] else _tall_pinv(a)


@jax.custom_jvp
def _tall_pinv(a: Array) -> Array:
    q, r = jnp.linalg.qr(a)
    return _times(jnp.linalg.pinv(r), q.mT)


@_tall_pinv.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Golub and Pereyra's formula, in an order that makes nothing larger than `a`."""
    (a,), (da,) = primals, tangents
    p = _tall_pinv(a)
    pp, change = _times(p, p.mT), _times(p, da)
    outside = _times(pp, da.mT - _times(_times(da.mT, a), p))
    unreached = _times(jnp.eye(a.shape[-1], dtype=a.dtype) - _times(p, a), change.mT)
    return p, outside + _times(unreached - change, p)
