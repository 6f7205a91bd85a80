"""devplace against the hand-written way. `python benchmarks/speed.py [WORD ...]` picks rows."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from common import Race, run
from jax import lax

import devplace
from devplace._cli import demo
from devplace._core import sites
from devplace._mark.jit import trace
from devplace._report.timing import interleaved
from devplace._run import homes
from devplace._split.policy import Policy
from devplace._split.split import split

on_cpu = devplace.on("cpu")


def normal(*shape):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def tiny_segments(count):
    first, second, third = (
        functools.partial(jax.tree.map, f) for f in (jnp.tanh, jnp.sin, jnp.cos)
    )
    xs, home, cpu = [normal(8) + i for i in range(count)], jax.devices()[0], jax.devices("cpu")[0]
    ours = devplace.jit(lambda xs: third(on_cpu(second)(first(xs))))
    a, b, c = map(jax.jit, (first, second, third))
    return Race(lambda: ours(xs), lambda: c(jax.device_put(b(jax.device_put(a(xs), cpu)), home)))


def unannotated():
    x, ours, peer = normal(8), devplace.jit(lambda x: 2 * x + 1), jax.jit(lambda x: 2 * x + 1)
    return Race(lambda: ours(x), lambda: peer(x))


def pinv_gradient():
    x = normal(*demo.SHAPE)
    ours, peer = (
        devplace.jit(demo.gradient(on_cpu(jnp.linalg.pinv))),
        jax.jit(demo.gradient(jnp.linalg.pinv)),
    )
    x_on_cpu = devplace.transfer(x, "cpu")
    return Race(lambda: ours(x), lambda: peer(x_on_cpu), rounds=31)


def crossing_scan(jit):
    def loop(away):
        return lambda x: lax.scan(lambda c, _: (jnp.tanh(away(c) + 0.5), None), x, length=300)[0]

    x, ours = normal(8), jit(loop(on_cpu(jnp.sin)))
    peer = jax.jit(loop(lambda c: jax.pure_callback(np.sin, c, c)))
    return Race(lambda: ours(x), lambda: peer(x))


def chain(steps, x):
    """Work that can use one thread only."""
    return lax.fori_loop(0, steps, lambda _, c: jnp.sin(c) + 0.5, x)


def lapack(steps, x):
    """LAPACK, which XLA would run on the calling thread. A call is worth about 50 steps."""
    return lax.fori_loop(0, steps // 50, lambda _, c: c + 1e-6 * jnp.linalg.eigvals(c).real, x)


def calibrated(work, x, target, seconds):
    """`work` with as many steps as take this long on a target."""
    probe, there = jax.jit(work), devplace.transfer(x, target)
    times = interleaved({n: functools.partial(probe, n, there) for n in (100, 5100)}, fewest=9)
    short, long = (min(timing.samples) for timing in times.values())
    return functools.partial(work, int(seconds * 5000 / (long - short)))


def branches(work, shape, transform=lambda f: f, targets=("default", "cpu")):
    x = normal(*shape)
    parts = {target: calibrated(work, x, target, 0.08) for target in targets}
    ours = devplace.jit(
        transform(lambda x: sum(devplace.on(t)(f)(jnp.tanh(x)).sum() for t, f in parts.items()))
    )
    alone = [
        (jax.jit(transform(lambda x, f=f: f(jnp.tanh(x)).sum())), devplace.transfer(x, t))
        for t, f in parts.items()
    ]
    return Race(lambda: ours(x), lambda: sum(np.asarray(f(there)) for f, there in alone))


def bare_threads(work, shape):
    """What this machine allows: the same two branches from two Python threads, with no devplace."""
    x, pool = normal(*shape), ThreadPoolExecutor(2)
    f = jax.jit(calibrated(work, x, "cpu", 0.08))
    xs = [devplace.transfer(x, target) for target in ("default", "cpu")]

    def finish(x):
        return np.asarray(f(x))

    return Race(lambda: list(pool.map(finish, xs)), lambda: list(map(finish, xs)))


def pipeline(back_home):
    x = normal(8, 1)
    first, second = (calibrated(chain, x[:1], target, 0.02) for target in ("default", "cpu"))
    last = jnp.tanh if back_home else lambda x: x
    ours = devplace.jit(devplace.chunked(lambda x: last(on_cpu(second)(first(x))), size=1))
    a, b, rows = (
        jax.jit(first),
        jax.jit(lambda x: last(second(x))),
        [x[i : i + 1] for i in range(8)],
    )
    return Race(
        lambda: ours(x),
        lambda: np.concatenate([np.asarray(b(devplace.transfer(a(row), "cpu"))) for row in rows]),
    )


def splitting():
    def splitter(equations):
        def f(x):
            for _ in range(equations // 10):
                for _ in range(5):
                    x = lax.tanh(x)
                with devplace.on("cpu"):
                    for _ in range(5):
                        x = lax.sin(x)
            return x

        program, args, *_ = trace(devplace.jit(f), (normal(8),), {})
        locations = [sites.locate(x) for x in args]
        return lambda: split(program, Policy(homes.of_call(program, locations)), locations)

    return Race(splitter(10_000), splitter(1_000), differ=True)


def case(function, *args, **kwargs):
    return functools.partial(function, *args, **kwargs)


SERIAL = "in series"
ROWS = [
    ("3 tiny segments, 1 array", "jit + device_put", 0.4, case(tiny_segments, 1)),
    ("3 tiny segments, 50 arrays", "jit + device_put", 0.25, case(tiny_segments, 50)),
    ("tiny, no annotation", "jax.jit", 2.0, unannotated),
    ("grad of pinv, 4096x7x64", "all on the CPU", 1.1, pinv_gradient),
    ("scan, devplace.jit", "pure_callback", 0.45, case(crossing_scan, devplace.jit)),
    ("scan, jax.jit", "pure_callback", 0.5, case(crossing_scan, jax.jit)),
    ("2 branches", SERIAL, 0.65, case(branches, chain, (1,))),
    ("2 branches, LAPACK", SERIAL, 0.65, case(branches, lapack, (40, 40))),
    ("2 branches, grad", SERIAL, 0.65, case(branches, chain, (1,), jax.grad)),
    ("2 branches, jacfwd", SERIAL, 0.65, case(branches, chain, (1,), jax.jacfwd)),
    (
        "2 branches, 3 devices",
        SERIAL,
        0.65,
        case(branches, chain, (1,), targets=("cpu:0", "cpu:1")),
    ),
    ("bare threads", SERIAL, None, case(bare_threads, chain, (1,))),
    ("bare threads, LAPACK", SERIAL, None, case(bare_threads, lapack, (40, 40))),
    ("8 chunks, home-away", SERIAL, 0.7, case(pipeline, False)),
    ("8 chunks, home-away-home", SERIAL, 0.7, case(pipeline, True)),
    ("split 10,000 equations", "split 1,000", 13, splitting),
]

if __name__ == "__main__":
    sys.exit(run(ROWS))
