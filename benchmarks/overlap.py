"""Whether copies overlap work on CUDA's own runtime. The times are simulated, not a GPU's.

    . VENV/mockcuda/env.sh; python benchmarks/overlap.py [WORD ...]    # words pick the rows

It runs on the mock driver, whose kernels and copies sleep. So the times show the order that XLA's
streams impose. "work" is the time of the call's kernels, each at its cost under a plain `jax.jit`
that has all arrays on the GPU, and "kernels" is how many there are for each of that peer's. "link"
is the sleep of the copies that the driver counted. A call should take the longer of the two, also
while other processes keep the cores busy. "priced" is `plan.seconds`, given those speeds,
over the time taken.

On the mock two downloads can sleep at once, so a call that they bound can take less than "link".
The exit status is the number of limits that were missed.
"""

import contextlib
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import common
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import devplace
from devplace._report import display
from devplace._report.stopwatch import short_time

try:
    import mockcuda
except ImportError:
    sys.exit("This needs the mock CUDA driver. `make test-mock` builds an environment with it.")

LAYERS, WIDTH, ROUNDS = 16, 256, 2
SHARES = 0.6, 1.6
"""The link's time over the work's. A backward pass has twice the work of its forward pass and as
many bytes, so between these two no order could hide the shorter behind the longer in both."""
MOST_TIME, MOST_MISPRICED = 1.15, 0.3
INSTANT = dict.fromkeys(["link", "home_flops", "home_memory", "cpu_flops", "cpu_memory"], 1e30)


class Workload(NamedTuple):
    ours: Any
    args: tuple[Any, ...]
    plain: Callable[[], Any]
    delay_us: int
    """Of each kernel and copy."""
    both_ways: Callable[[list[int]], int] = max
    """Joins the link's two directions, which can be busy at once unless they take turns."""


def layer(h, w):
    for _ in range(3):
        h = jnp.tanh(h @ w)
    return h


def scanned(ws, h):
    return lax.scan(lambda h, w: (layer(h, to_home(w)), None), h, ws)[0]


def listed(ws, h, fetch=lambda w: w):
    """The peers take this form, since a scan would add kernels that slice and count."""
    return functools.reduce(lambda h, w: layer(h, fetch(w)), ws, h)


def to_home(w):
    return devplace.transfer(w, "home")


def weights(width=WIDTH):
    return np.random.default_rng(0).standard_normal((LAYERS, width, width), "f") / width**0.5


def inference():
    ws, h = weights(), jnp.ones((8, WIDTH))
    ours = devplace.jit(scanned)
    plain = functools.partial(jax.jit(listed), jax.device_put([*ws]), h)
    return Workload(ours, (devplace.transfer(jnp.asarray(ws), "cpu"), h), plain, 8000)


def adam_step():
    def update(w, mean, square, grad):
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        return w - 1e-3 * mean / (jnp.sqrt(square) + 1e-8), mean, square

    def step(ws, means, squares, h):
        grads = jax.grad(lambda ws: listed(ws, h, to_home).sum())(ws)
        with devplace.on("cpu"):
            state = [*map(update, ws, means, squares, grads)]
        return devplace.transfer(state, "cpu")

    ws, h = weights(), jnp.ones((8, WIDTH))
    state = devplace.transfer(([*ws], [*0 * ws], [*0 * ws]), "cpu")
    gradient = jax.jit(jax.grad(lambda ws, h: listed(ws, h).sum()))
    plain = functools.partial(gradient, jax.device_put([*ws]), h)
    return Workload(devplace.jit(step), (*state, h), plain, 3000)


def parked_activations():
    def loss(h, ws, layer):
        return functools.reduce(layer, ws, h).sum()

    parked = devplace.on("home", residuals="cpu")(jax.checkpoint(layer))
    ours = devplace.jit(jax.grad(functools.partial(loss, layer=parked)))
    plain = jax.jit(jax.grad(functools.partial(loss, layer=jax.checkpoint(layer))))
    args = jnp.ones((512, 64)), jax.device_put([*weights(64)])
    return Workload(ours, args, functools.partial(plain, *args), 3000, sum)


def seconds(call, **settings):
    times = []
    with mockcuda.settings(**settings):
        for _ in range(ROUNDS):
            start = time.perf_counter()
            jax.block_until_ready(call())
            times.append(time.perf_counter() - start)
    return statistics.mean(times)


@contextlib.contextmanager
def busy_cores():
    """As under a data loader. The processes end by themselves if this one is killed."""
    code = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    count = 3 * len(os.sched_getaffinity(0))
    spinners = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def priced(job, **figures):
    with devplace.speeds(**INSTANT | {"latency": 0} | figures):
        return job.ours.plan(*job.args).seconds


def counted(call):
    with mockcuda.counting() as seen:
        jax.block_until_ready(call())
    return seen


def kernels(seen):
    return seen["kernels"] + seen["library_calls"] + seen["d2d_calls"]


def rows_of(name, job):
    call, delay = functools.partial(job.ours, *job.args), job.delay_us / 1e6
    jax.block_until_ready((call(), job.plain()))
    seen = counted(call)
    more = kernels(seen) / kernels(counted(job.plain))
    nbytes, copies = (
        job.both_ways(
            [seen[f"{way}_pinned_{n}"] + seen[f"{way}_pageable_{n}"] for way in ("h2d", "d2h")]
        )
        for n in ("bytes", "calls")
    )
    flops = priced(job, home_flops=1)
    for cores, load in (("idle", contextlib.nullcontext), ("busy", busy_cores)):
        with load():
            work = more * seconds(job.plain, delay_us=job.delay_us)
            for share in SHARES:
                exact = nbytes / max(share * work - copies * delay, delay) / 1e6
                rate = max(int(exact) + (share < 1), 1)  # The mock takes whole megabytes a second.
                link = nbytes / rate / 1e6 + copies * delay
                ours = seconds(call, delay_us=job.delay_us, link_mb_per_s=rate)
                price = priced(job, link=rate * 1e6, latency=delay, home_flops=flops / work)
                yield [
                    name,
                    cores,
                    f"{more:.2f}",
                    *map(short_time, (work, link, ours)),
                    judged(ours / max(work, link), 0, MOST_TIME),
                    judged(price / ours, 1 - MOST_MISPRICED, 1 + MOST_MISPRICED),
                ]


def judged(ratio, least, most):
    return f"{ratio:.2f}" + " MISSED" * (not least <= ratio <= most)


def main():
    rows = []
    for build in (inference, adam_step, parked_activations):
        name = build.__name__.replace("_", " ")
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            rows += rows_of(name, build())
    header = ["simulated", "cores", "kernels", "work", "link", "devplace", "/ longer", "priced"]
    common.report(header, rows, range(2, 8))
    limits = f"The limits are {MOST_TIME}, and 1 give or take {MOST_MISPRICED}."
    print("\n" + display.paragraph(f"These are the mock driver's sleeps, and no GPU's. {limits}"))
    return sum("MISSED" in cell for row in rows for cell in row)


if __name__ == "__main__":
    sys.exit(main())
