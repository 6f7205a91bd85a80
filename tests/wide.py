"""Programs whose arguments and results are small, and whose values in between are large.

`drawn(seed)` makes one at random: it widens its input, applies a few `STEPS` to the wide value,
narrows that again, and may be differentiated.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import normal

ROWS, WIDTH = 1009, 96  # No size of tile divides the rows.


def arguments(rows=ROWS):
    weights = normal(4, WIDTH) / 2, normal(WIDTH, WIDTH, seed=1) / 10, normal(WIDTH, 2, seed=2) / 10
    return weights, normal(rows, 4, seed=3)


@jax.custom_vjp
def clipping(h):
    return jnp.sin(h)


clipping.defvjp(lambda h: (jnp.sin(h), h), lambda h, g: (jnp.clip(g * jnp.cos(h), -1e-3, 1e-3),))


def attention(w, h):
    q = h.reshape(len(h), 4, -1)[:, :2, :4]
    scores = jnp.einsum("thd,shd->hts", q, q[:64])
    scores = jnp.where(jnp.tril(jnp.ones(scores.shape[1:], bool)), scores, -jnp.inf)
    return jnp.einsum("hts,sd->td", jax.nn.softmax(scores), w[:64])


def halving(row):
    return lax.while_loop(lambda r: jnp.abs(r).max() > 0.5, lambda r: r / 2, row)


def labels(h):
    return jnp.arange(len(h)) * 7 % WIDTH


def convolution(w, h):
    images = h.reshape(len(h), 4, 6, 4)
    numbers = "NHWC", "HWIO", "NHWC"
    kernel = w[:12, :12].reshape(3, 3, 4, 4)
    images = lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=numbers)
    return lax.reduce_window(images, -jnp.inf, lax.max, (1, 2, 1, 1), (1,) * 4, "SAME").reshape(
        h.shape
    )


def along_the_rows(w, h):
    """One long signal, which is filtered, pooled, halved and doubled again, beside a skip."""
    kernel, numbers = w[:12].reshape(3, 4, WIDTH), ("NHC", "HIO", "NHC")

    def filtered(x, stride, spread, dilation):
        steps = (stride,), [(2, 2)], (spread,), (dilation,)
        return lax.conv_general_dilated(x, kernel, *steps, numbers, WIDTH // 4)

    x = lax.reduce_window(filtered(h[None], 1, 1, 2), 0.0, lax.add, (1, 3, 1), (1, 1, 1), "SAME")
    return h + filtered(filtered(jnp.tanh(x), 2, 1, 1), 1, 2, 1)[0, : len(h)]


def balanced(w, h):
    """Sinkhorn's iteration, in which every trip needs sums over the rows and over the columns."""

    def trip(v, _):
        return -jax.nn.logsumexp(h - jax.nn.logsumexp(h + v, 1)[:, None], 0), None

    return h + lax.scan(trip, w[0], length=3)[0] / 9


def solved(w, h):
    ridge = lambda v: h.T @ (h @ v) / len(h) + 99 * v  # noqa: E731
    return h * 99 * jax.scipy.sparse.linalg.cg(ridge, w[0] + 1, maxiter=9)[0]


def layers(w, h):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, jnp.stack([w, w.T, -w]))[0]


STEPS = {
    "product": lambda w, h: jax.nn.gelu(h @ w),
    "softmax": lambda w, h: 9 * jax.nn.softmax(h),
    "softmax over the rows": lambda w, h: 99 * jax.nn.softmax(h, 0),
    "normalised": lambda w, h: (h - h.mean(0)) / (1 + h.std(0)),
    "gram matrix": lambda w, h: h @ (h.T @ h) / len(h) / 9,
    "transposed": lambda w, h: jnp.tanh(w @ h.T).T,
    "merged rows": lambda w, h: jnp.tanh(h.reshape(-1, 32) @ w[:32, :32]).reshape(h.shape),
    "merged heads": lambda w, h: (
        jax.nn.softmax(h.reshape(-1, 3, 32).swapaxes(0, 1).reshape(-1, 32) @ w[:32, :32])
        .reshape(3, -1, 32)
        .swapaxes(0, 1)
        .reshape(h.shape)
    ),
    "masked": lambda w, h: jnp.where(jnp.arange(len(h))[:, None] % 5 < jnp.arange(WIDTH) % 7, h, 0),
    "triangle": lambda w, h: jnp.tril(h, -9) + jnp.eye(*h.shape),
    "dropout": lambda w, h: h * jax.random.bernoulli(jax.random.key(1), 0.7, h.shape),
    "a key for each row": lambda w, h: (
        h
        + jax.vmap(lambda k: jax.random.normal(k, [WIDTH]))(
            jax.random.split(jax.random.key(2), len(h))
        )
    ),
    "differences": lambda w, h: jnp.pad(h[1:] - h[:-1], [(1, 0), (0, 0)]),
    "rolled": lambda w, h: h + jnp.roll(h, 3, 0)[::-1],
    "halves": lambda w, h: jnp.concatenate(jnp.split(jnp.tanh(h), 2, 1)[::-1], 1),
    "along the axis": lambda w, h: h - jnp.take_along_axis(h, labels(h)[:, None], 1),
    "by row and label": lambda w, h: h - h[jnp.arange(len(h)), labels(h)][:, None],
    "embedded": lambda w, h: h * w[labels(h)],
    "segments": lambda w, h: h + jax.ops.segment_sum(h, labels(h) % 5, 5)[labels(h) % 5] / len(h),
    "cumulative": lambda w, h: jnp.cumsum(h, 1) / 9,
    "largest": lambda w, h: h - lax.top_k(h, 3)[0].mean(1, keepdims=True),
    "attention": attention,
    "convolution": convolution,
    "windows along the rows": along_the_rows,
    "balanced": balanced,
    "solved": solved,
    "checkpoint": jax.checkpoint(lambda w, h: jnp.sin(h @ w)),
    "inner jit": jax.jit(lambda w, h: jax.nn.relu(h @ w)),
    "custom rule": lambda w, h: clipping(h),
    "vmap": jax.vmap(lambda w, row: jnp.tanh(w @ row) * jnp.linalg.norm(row) / 9, (None, 0)),
    "scan": layers,
    "cond": lambda w, h: lax.cond(w[0, 0] > 0, lambda: jnp.tanh(h @ w), lambda: jnp.sin(h)),
    "while under vmap": lambda w, h: h + jax.vmap(halving)(lax.stop_gradient(h)),
}

ENDS = {
    "rows": lambda w, h: h @ w,
    "mean": lambda w, h: (jnp.tanh(h) ** 2).mean(),
    "columns": lambda w, h: jax.nn.logsumexp(h, 0),
    "last row": lambda w, h: h[-1] @ w,
}


def chain(steps, end="rows"):
    def program(ws, x):
        h = jnp.tanh(x @ ws[0])
        for name in steps:
            h = STEPS[name](ws[1], h)
        return ENDS[end](ws[2], h)

    return program


def gradient(f):
    return jax.value_and_grad(lambda ws, x: jnp.sin(f(ws, x)).sum(), (0, 1))


def in_a_loop(f):
    def descend(_, state):
        ws, x = state
        return jax.tree.map(lambda w, g: w - jnp.tanh(g) / 999, ws, gradient(f)(ws, x)[1][0]), x

    return lambda ws, x: lax.fori_loop(0, 2, descend, (ws, x))[0]


AROUND = {
    "plain": lambda f: f,
    "gradient": gradient,
    "in a loop": in_a_loop,
    "vmap": lambda f: lambda ws, x: jax.vmap(f, (None, 0))(ws, jnp.stack([x, -x])),
}


def drawn(seed):
    """A program, and its name."""
    draw = random.Random(seed)
    steps = draw.choices([*STEPS], k=draw.randint(1, 4))
    end, around = draw.choice([*ENDS]), draw.choice([*AROUND, "gradient"])
    return AROUND[around](chain(steps, end)), f"{around}: {', '.join(steps)}; {end}"


def plain_peak(f, *args):
    sizes = jax.jit(f).lower(*args).compile().memory_analysis()
    return np.sum([getattr(sizes, f"{x}_size_in_bytes") for x in ("argument", "output", "temp")])
