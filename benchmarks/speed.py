"""Hops, against doing them by hand. `python benchmarks/speed.py [WORD ...]` picks rows."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from common import Race, case, jit_on_cpu, normal, on_cpu, run
from jax import lax

import devplace


def to_numpy(xs):
    for x in xs if len(xs) > 1 else ():
        x.copy_to_host_async()
    return [np.asarray(x) for x in xs]


def tiny_segments(count, through_numpy=True):
    first, second, third = (
        functools.partial(jax.tree.map, f) for f in (jnp.tanh, jnp.sin, jnp.cos)
    )
    xs, home, cpu = [normal(8) + i for i in range(count)], jax.devices()[0], jax.devices("cpu")[0]
    ours = devplace.jit(lambda xs: third(on_cpu(second)(first(xs))))
    a, b, c = jax.jit(first), jit_on_cpu(second), jax.jit(third)
    if through_numpy:
        return Race(lambda: ours(xs), lambda: c(to_numpy(b(to_numpy(a(xs))))))
    return Race(lambda: ours(xs), lambda: c(jax.device_put(b(jax.device_put(a(xs), cpu)), home)))


def unannotated():
    x, ours, peer = normal(8), devplace.jit(lambda x: 2 * x + 1), jax.jit(lambda x: 2 * x + 1)
    return Race(lambda: ours(x), lambda: peer(x))


def crossing_loop(jit, by_callback):
    def loop(away):
        return lambda x: lax.scan(lambda c, _: (jnp.tanh(away(c) + 0.5), None), x, length=300)[0]

    x, ours = normal(8), jit(loop(on_cpu(jnp.sin)))
    callbacks = jax.jit(loop(lambda c: jax.pure_callback(np.sin, c, c)))
    away, home = jit_on_cpu(jnp.sin), jax.jit(lambda c: jnp.tanh(c + 0.5))

    def by_hand(c=x):
        for _ in range(300):
            c = home(np.asarray(away(np.asarray(c))))
        return c

    return Race(lambda: ours(x), (lambda: callbacks(x)) if by_callback else by_hand)


def eager(size):
    def five_operations(x):
        return jnp.tanh(jnp.sin(x @ x) * x + x)

    x, placed = normal(size, size), on_cpu(five_operations)
    return Race(lambda: placed(x), lambda: five_operations(x), tolerance=0.05)


def filling(rows=256):
    def fill(buffer):
        return lax.fori_loop(
            0, rows, lambda i, b: b.at[i].set(on_cpu(jnp.cos)(b[i - 1, 0])), buffer
        )

    buffer = jnp.zeros((rows, 2**14))
    ours, made = devplace.jit(fill), devplace.jit(lambda: fill(jnp.zeros(buffer.shape)))
    return Race(lambda: ours(buffer), made)


NUMPY, PUT = "jits through NumPy", "jit + device_put"
ROWS = [
    ("3 tiny segments, 1 array", NUMPY, 1.15, case(tiny_segments, 1)),
    ("3 tiny segments, 1 array", PUT, 0.4, case(tiny_segments, 1, False)),
    ("3 tiny segments, 50 arrays", NUMPY, 0.85, case(tiny_segments, 50)),
    ("3 tiny segments, 50 arrays", PUT, 0.25, case(tiny_segments, 50, False)),
    ("tiny, no annotation", "jax.jit", 2.0, unannotated),
    ("300 trips, devplace.jit", NUMPY, 1.0, case(crossing_loop, devplace.jit, False)),
    ("300 trips, devplace.jit", "pure_callback", 0.45, case(crossing_loop, devplace.jit, True)),
    ("300 trips, jax.jit", "pure_callback", 0.5, case(crossing_loop, jax.jit, True)),
    ("eager, 5 operations, 8x8", "eager JAX", 12, case(eager, 8)),
    ("filling a 16 MB argument", "made inside", 1.5, filling),
    ("filling a 160 MB argument", "made inside", 1.5, case(filling, 2560)),
]

if __name__ == "__main__":
    sys.exit(run(ROWS))
