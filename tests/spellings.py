"""One streamed network, in many spellings that all compute the same numbers."""

import functools
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import devplace

DEPTH, WIDTH = 20, 128
LAYER = WIDTH * WIDTH * 4


def same(x):
    return x


INDEXING = {
    "brackets": lambda ws, i: ws[i],
    "take": lambda ws, i: jnp.take(ws, i, axis=0),
    "index_in_dim": lambda ws, i: lax.dynamic_index_in_dim(ws, i, keepdims=False),
    "an array of one": lambda ws, i: ws[jnp.array([i])][0],
    "at": lambda ws, i: ws.at[i].get(mode="fill"),
    "jitted": jax.jit(lambda ws, i: ws[i]),
    "flat": lambda ws, i: ws.reshape(len(ws), -1)[i % len(ws)].reshape(WIDTH, WIDTH),
}
LIGHT = {
    "nothing": same,
    "scale": lambda w: 2 * w * 0.5,
    "cast": lambda w: w.astype(jnp.complex64).real,
    "new axis": lambda w: w[None][0],
    "halves": lambda w: jnp.concatenate(jnp.split(w, 2)),
    "transposes": lambda w: jnp.flip(w.T, 0).T[:, ::-1],
    "where": lambda w: jnp.where(jnp.isfinite(w), w, 0),
    "by column": lambda w: w / jnp.linalg.norm(w, axis=0) * jnp.linalg.norm(w, axis=0),
    "diagonal": lambda w: w.at[jnp.arange(WIDTH), jnp.arange(WIDTH)].add(0),
    "cumsum": lambda w: jnp.diff(jnp.cumsum(w, 0), axis=0, prepend=0),
    "barrier": lax.optimization_barrier,
}
ANY_WORK = LIGHT | {
    "product": lambda w: w @ jnp.eye(WIDTH),
    "sort": lambda w: w + 0 * lax.stop_gradient(jnp.sort(w)),
    "triangles": lambda w: jnp.tril(w) + jnp.triu(w, 1),
}
WRAPPERS = {
    "nothing": same,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "on home": devplace.on("home"),
    "cond": lambda f: lambda h, *rest: lax.cond(h.sum() < 1e9, f, lambda h, *_: -h, h, *rest),
    "by rows": lambda f: lambda h, *rest: lax.map(lambda row: f(row[None], *rest)[0], h),
    "parking": devplace.on("home", residuals="cpu"),
}


def scanned(layer, index, ws, h):
    return lax.scan(lambda h, w: (layer(same, h, w), None), h, ws)[0]


def counted(layer, index, ws, h):
    return lax.fori_loop(0, DEPTH, lambda i, h: layer(index, h, ws, i), h)


def over_indices(layer, index, ws, h):
    return lax.scan(lambda h, i: (layer(index, h, ws, i), None), h, np.arange(DEPTH))[0]


def nested(layer, index, ws, h):
    blocks = ws.reshape(2, -1, WIDTH, WIDTH)
    return lax.scan(lambda h, block: (scanned(layer, index, block, h), None), h, blocks)[0]


def listed(layer, index, ws, h):
    return functools.reduce(functools.partial(layer, same), ws, h)


def listed_by_rows(layer, index, ws, h):
    return lax.map(lambda row: listed(layer, index, ws, row[None])[0], h)


LOOPS = {f.__name__: f for f in (scanned, counted, over_indices, nested, listed, listed_by_rows)}
PENALTIES = {
    "square": lambda w: (w**2).sum(),
    "times itself": lambda w: jnp.sum(w * w),
    "vdot": lambda w: jnp.vdot(w, w),
    "norm": lambda w: jnp.linalg.norm(w.ravel()) ** 2,
    "mean": lambda w: jnp.mean(jnp.square(abs(w))) * w.size,
    "map": lambda w: lax.map(lambda row: (row**2).sum(), w).sum(),
    "loop": lambda w: lax.fori_loop(0, len(w), lambda i, total: total + (w[i] ** 2).sum(), 0.0),
    "by row": lambda w: jnp.exp(jnp.log((w**2).reshape(len(w), -1).sum(1))) @ jnp.ones(len(w)),
}


class Spelling(NamedTuple):
    loop: str
    index: str
    before: str
    after: str
    wrapper: str
    penalty: str
    argnum: int
    """0 to train the weights, 1 to leave them frozen."""
    inner: str = "nothing"
    """A wrapper around the use of a fetched layer, where `wrapper` is around its fetch too."""

    @classmethod
    def drawn(cls, seed):
        choices = LOOPS, INDEXING, LIGHT, ANY_WORK, WRAPPERS, PENALTIES, (0, 1), WRAPPERS
        draw = random.Random(seed)
        return cls(*(draw.choice([*names]) for names in choices))

    def arranged(self, stack):
        return [*stack] if self.loop.startswith("listed") else stack

    def loss(self, ws, x):
        def use(h, w):
            return jnp.tanh(h @ ANY_WORK[self.after](w))

        def layer(index, *args):
            def apply(h, *where):
                w = devplace.transfer(LIGHT[self.before](index(*where)), "home")
                return WRAPPERS[self.inner](use)(h, w)

            return WRAPPERS[self.wrapper](apply)(*args)

        y = LOOPS[self.loop](layer, INDEXING[self.index], ws, x)
        return y.sum() + 1e-3 * sum(map(PENALTIES[self.penalty], jax.tree.leaves(ws)))


def plain_loss(ws, x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, ws)[0].sum() + 1e-3 * (ws**2).sum()
