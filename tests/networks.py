"""Networks whose 24 layers are fetched from the CPU, written in the many ways that people do."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import devplace

DEPTH, WIDTH = 24, 128
LAYER = WIDTH * WIDTH * 4


def plain(h, w, fetch):
    return jnp.tanh(h @ fetch(w))


def fused(h, w, fetch):
    return jnp.concatenate([jnp.tanh(h @ part) for part in jnp.split(fetch(w), 4, 1)], 1)


def normalized(h, w, fetch):
    w = fetch(w)
    return jnp.tanh(h @ (w / jnp.linalg.norm(w, axis=0)))


def quantized(h, w, fetch):
    return jnp.tanh(h @ (fetch(w).astype(jnp.bfloat16) * (1 + fetch(w[0]))))


def adapted(h, w, fetch):
    low = jnp.linspace(0, 0.1, 2 * WIDTH).reshape(WIDTH, 2)
    return jnp.tanh(h @ (fetch(w) + low @ low.T))


def skipped(h, w, fetch):
    return lax.cond(h.sum() > 0, lambda: plain(h, w, fetch), lambda: -h)


def switched(h, w, fetch):
    arms = [lambda f=f: f(h, w, fetch) for f in (plain, fused, normalized)]
    return lax.switch(h.argmax() % 3, arms)


def reused(h, w, fetch):
    w = fetch(w)
    return lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h @ w), h)


def scan(layer, ws, x, fetch):
    return lax.scan(lambda h, w: (layer(h, w, fetch), None), x, ws)[0]


def indexed(layer, ws, x, fetch):
    return lax.fori_loop(0, len(ws), lambda i, h: layer(h, ws[i], fetch), x)


def unrolled(layer, ws, x, fetch):
    return functools.reduce(lambda h, w: layer(h, w, fetch), list(ws), x)


def nested(layer, ws, x, fetch):
    blocks = ws.reshape(2, -1, *ws.shape[1:])
    return scan(lambda h, block, fetch: scan(layer, block, h, fetch), blocks, x, fetch)


def repeated(layer, ws, x, fetch):
    return lax.fori_loop(0, 3, lambda _, h: scan(layer, ws, h, fetch), x)


def microbatched(layer, ws, x, fetch):
    return lax.map(lambda row: scan(layer, ws, row[None], fetch), x)


def chunked(layer, ws, x, fetch):
    network = lambda ws, x: scan(layer, ws, x, fetch).sum()  # noqa: E731
    return devplace.chunked(network, size=2, in_axes=(None, 0), reduce="sum")(ws, x)


def routed(layer, ws, x, fetch):
    """The activations choose each trip's layer, as in a mixture of experts."""
    return lax.fori_loop(0, len(ws), lambda _, h: layer(h, ws[h.argmax() % len(ws)], fetch), x)


def jitted(layer, ws, x, fetch):
    return jax.jit(lambda ws, x: scan(layer, ws, x, fetch))(ws, x)


def penalized(layer, ws, x, fetch):
    return jax.grad(lambda x: scan(layer, ws, x, fetch).sum())(x) ** 2


LAYERS = plain, fused, normalized, quantized, adapted, skipped, switched, reused
STACKS = scan, indexed, unrolled, nested, repeated, microbatched, chunked, routed, jitted, penalized
