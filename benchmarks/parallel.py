"""Both devices at once. `python benchmarks/parallel.py [WORD ...]` picks rows."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from common import Race, case, normal, on_cpu, run
from jax import lax

import devplace
from devplace._report.stopwatch import interleaved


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


def mesh_pipeline(transform):
    """Two stages on two meshes with no device in common, against the same slices one by one."""
    x, meshes = normal(8, 1), [jax.sharding.Mesh(np.array([d]), "i") for d in jax.devices("cpu")]
    stage = calibrated(chain, x[:1], "cpu", 0.02)
    first, second = (devplace.on(mesh)(stage) for mesh in meshes)
    ours = devplace.jit(transform(devplace.chunked(lambda x: second(first(x)), size=1)))
    one = devplace.jit(transform(jax.checkpoint(lambda x: second(first(x)))))
    rows = [x[i : i + 1] for i in range(8)]
    serial = lambda: jax.tree.map(lambda *ys: np.stack(ys), *(jax.device_get(one(r)) for r in rows))  # noqa: E731
    return Race(lambda: ours(x), serial, differ=True)


def with_gradient(f):
    return jax.value_and_grad(lambda x: f(x).sum())


SERIAL = "in series"
ROWS = [
    ("2 branches", SERIAL, 0.62, case(branches, chain, (1,))),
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
    ("8 chunks, 2 meshes", SERIAL, 0.7, case(mesh_pipeline, lambda f: f)),
    ("8 chunks, 2 meshes, grad", SERIAL, 0.7, case(mesh_pipeline, with_gradient)),
]

if __name__ == "__main__":
    sys.exit(run(ROWS))
