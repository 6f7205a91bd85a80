"""Programs whose intermediate values are too large, on the CPU at a sixteenth of their plain peak.

    python benchmarks/tiles.py [WORD ...]     # Such as `attention`, `500MB` or `first`.

The rows for 5 GB need that much free memory, for the plain `jax.jit`. The peer by hand is a `scan`
over slices, with the quickest of the sizes that divide the rows and keep within the same budget.
"""

import functools
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
from common import Race, case, run
from jax import lax

import devplace
from devplace._report.stopwatch import seconds

SIZES = {"500MB": 1, "5GB": 10}
SHRINK = int(os.environ.get("SHRINK", "1"))
"""Divides all sizes, to check that the benchmark runs."""


def normal(*shape, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jax.device_put(values, jax.devices("cpu")[0])


def in_slices(rows, *arrays):
    return [x.reshape(-1, rows, *x.shape[1:]) for x in arrays]


def summed(f, start, slices):
    """The sum of the first results of `f` over some slices, and its second results joined."""

    def add(total, xs):
        share, rows = f(*xs)
        return jax.tree.map(jnp.add, total, share), rows

    total, rows = lax.scan(add, jax.tree.map(jnp.zeros_like, start), slices)
    return total, jax.tree.map(lambda y: lax.collapse(y, 0, 2), rows)


# Each program gives its plain form, its form by hand for a size of slice, its rows and arguments.


def likelihood(scale):
    def total(ws, x):
        for w in ws[:-1]:
            x = jax.nn.gelu(x @ w)
        return -((x @ ws[-1]) ** 2).sum() / n

    def by_hand(rows, ws, x):
        each = lambda x: (jax.value_and_grad(total)(ws, x), None)  # noqa: E731
        return summed(each, (jnp.zeros(()), ws), in_slices(rows, x))[0]

    n = 2048 * round(40 * scale)
    ws = [normal(4, 256) / 2, normal(256, 256, seed=1) / 16, normal(256, 1, seed=2) / 16]
    return jax.value_and_grad(total), by_hand, n, (ws, normal(n, 4))


def kernel_matrix(scale):
    def rows_of(x, y, v):
        return jnp.exp(-((x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1))) @ v

    def by_hand(rows, x, v):
        return summed(lambda part: (None, rows_of(part, x, v)), None, in_slices(rows, x))[1]

    n = 1024 * round(11 * scale**0.5)
    return lambda x, v: rows_of(x, x, v), by_hand, n, (normal(n, 3), normal(n, 2, seed=1))


def attention(scale):
    def loss(q, k, v, places):
        scores = jnp.einsum("thd,shd->hts", q, k) / 4
        scores = jnp.where(places[:, None] >= jnp.arange(n), scores, -jnp.inf)
        return (jnp.einsum("hts,shd->thd", jax.nn.softmax(scores), v) ** 2).sum()

    def by_hand(rows, q, k, v):
        def each(q, places):
            dq, *others = gradient(q, k, v, places)
            return others, dq

        others, dq = summed(each, [k, v], in_slices(rows, q, jnp.arange(n)))
        return dq, *others

    n, gradient = 512 * round(11 * scale**0.5), jax.grad(loss, (0, 1, 2))
    qkv = [normal(n, 2, 8, seed=i) for i in range(3)]
    return lambda *qkv: gradient(*qkv, jnp.arange(n)), by_hand, n, qkv


def logits(scale):
    def loss(h, table, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(h @ table.T), labels[:, None], 1).sum() / n

    def by_hand(rows, h, table, labels):
        each = lambda h, labels: gradient(h, table, labels)[::-1]  # noqa: E731
        return summed(each, table, in_slices(rows, h, labels))[::-1]

    n, gradient = 128 * max(round(16 * scale), 4), jax.grad(loss, (0, 1))
    labels = jnp.abs(9000 * normal(n, seed=2)).astype(int) % 32_000
    return gradient, by_hand, n, (normal(n, 16), normal(32_000, 16, seed=1), labels)


def peak(compiled):
    sizes = compiled.memory_analysis()
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes


@functools.lru_cache(1)
def prepared(program, scale):
    f, by_hand, length, args = program(scale / SHRINK)
    plain = peak(jax.jit(f).lower(*args).compile())
    ours = devplace.jit(f, device="cpu", max_bytes=plain // 16)
    rows = [tiles["rows"] for tiles in ours.plan(*args).to_dict()["tiles"]]
    print(f"{program.__name__}: jax.jit holds {plain / 1e6:,.0f} MB, and tiles have {rows} rows")
    return f, by_hand, length, args, ours, plain // 16


def against_hand(program, scale):
    _, by_hand, length, args, ours, budget = prepared(program, scale)
    calls, times = {}, {}
    for rows in (2**k for k in range(13, 2, -1) if length % 2**k == 0):
        scan = jax.jit(functools.partial(by_hand, rows)).lower(*args).compile()
        if peak(scan) <= budget:
            calls[rows] = functools.partial(scan, *args)
            times[rows] = min(seconds(calls[rows]) for _ in range(2))
            if times[rows] > 1.5 * min(times.values()):
                break  # Smaller slices are slower still.
    best = min(times, key=times.get)
    print(f"{program.__name__}: by hand, {best} rows at a time are quickest")
    return Race(lambda: ours(*args), calls[best], tolerance=5e-3, rounds=5)


def against_jit(program, scale):
    f, _, _, args, ours, _ = prepared(program, scale)
    return Race(lambda: ours(*args), functools.partial(jax.jit(f), *args), 5e-3, rounds=5)


def first_call(program, scale):
    f, _, _, args, _, budget = prepared(program, scale)

    def cold(jit):
        jax.clear_caches()
        return jit(lambda *args: f(*args))(*args)

    ours = functools.partial(devplace.jit, device="cpu", max_bytes=budget)
    return Race(lambda: cold(ours), lambda: cold(jax.jit), tolerance=5e-3, rounds=3)


RACES = [
    ("", "scan by hand", 1.15, against_hand),
    ("", "jax.jit", 1, against_jit),
    (", first call", "jax.jit", 3, first_call),
]
ROWS = [
    (f"{program.__name__}, {size}{what}", peer, limit, case(race, program, scale))
    for size, scale in SIZES.items()
    for program in (likelihood, kernel_matrix, attention, logits)
    for what, peer, limit, race in RACES
]

if __name__ == "__main__":
    sys.exit(run(ROWS))
