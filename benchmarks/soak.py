"""Long runs that must leak nothing, never hang, and never give a wrong answer.

`python benchmarks/soak.py [SECONDS]` runs the threads for that long, by default 300. Linux only.
"""

import faulthandler
import functools
import gc
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import common
import jax
import jax.numpy as jnp
import numpy as np
from common import normal, on_cpu
from jax import lax
from memory import status

import devplace


def growth(step, count):
    """Megabytes gained over `count` steps, after a fifth as many to fill the caches."""

    def resident_after(steps):
        for i in steps:
            step(i)
        gc.collect()
        return status("VmRSS") / 1e6

    before = resident_after(range(count // 5))
    return resident_after(range(count)) - before


def model(place):
    def f(x):
        def step(c, _):
            return jnp.tanh(place(jnp.linalg.pinv)(c + 3 * jnp.eye(6))), c

        return lax.scan(step, x, length=3)[1].sum()

    return jax.value_and_grad(f)


def heavy_model(place, fetch):
    """Streamed weights beside two batches, so that a call uses lanes, LAPACK and kernels."""

    def f(ws, x):
        h = lax.scan(lambda h, w: (jnp.tanh(h @ fetch(w)), None), x, ws)[0]
        batches = jnp.tile(x, 8).reshape(-1, 64, 64), jnp.tile(x, 2).reshape(-1, 4, 4)
        return h.sum() + sum(place(jnp.linalg.svdvals)(a).mean() for a in batches)

    return jax.value_and_grad(f)


def heavy_call():
    """A call of the heavy model, and its answer."""
    ws, x = normal(4, 256, 256) / 16, normal(256, 256)
    f = devplace.jit(heavy_model(on_cpu, lambda w: devplace.transfer(w, "home")))
    want = jax.jit(heavy_model(lambda f: f, lambda w: w))(ws, x)
    ws = devplace.transfer(ws, "cpu")
    return functools.partial(f, ws, x), jax.device_get(want)


def warm_heavy_calls():
    call, _ = heavy_call()
    return growth(lambda _: call(), 2_000)


def warm_calls():
    f, x = devplace.jit(lambda x: jnp.tanh(on_cpu(jnp.sin)(x + 1))), normal(256)
    return growth(lambda _: f(x).block_until_ready(), 100_000)


def dropped_functions():
    def step(i):
        table = np.full(2**18, i, np.float32)
        if devplace.jit(lambda j: on_cpu(lambda: jnp.asarray(table)[j])() + 1)(3) != i + 1:
            raise RuntimeError("wrong answer")

    return growth(step, 1_000)


def threads(seconds):
    x = normal(32, 6, 6) / 4
    want = jax.jit(model(lambda f: f))(x)
    python = devplace.nojit(lambda x: x * 1, result=lambda x: x)
    functions = [
        jit(f)
        for jit in (devplace.jit, jax.jit)
        for f in (model(on_cpu), lambda x: model(on_cpu)(python(x)))
    ]
    heavy, heavy_answer = heavy_call()
    deadline = time.monotonic() + seconds

    def work(thread):
        calls = 0
        while time.monotonic() < deadline:
            for result in [functions[(thread + calls) % 4](x) for _ in range(10)]:
                common.assert_close(result, want, 1e-3)
            common.assert_close(heavy(), heavy_answer, 1e-2)
            calls += 1
        return 11 * calls

    faulthandler.dump_traceback_later(seconds + 120, exit=True)
    with ThreadPoolExecutor(8) as pool:
        calls = sum(pool.map(work, range(8)))
    faulthandler.cancel_dump_traceback_later()
    return calls


def interruptions(count):
    """Ctrl-C at random moments of a plan; the next call must be right."""
    light = functools.partial(devplace.jit(model(on_cpu)), normal(2, 6, 6) / 4)
    calls = [(call, call()) for call in (light, heavy_call()[0])]
    rng, lost = np.random.default_rng(0), 0
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for i in range(count):
        call, want = calls[i % 2]
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 6e-2 if i % 2 else 3e-3))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                call()
            time.sleep(0.01)  # The signal is on its way, unless something has swallowed it.
            lost += 1
        except KeyboardInterrupt:
            common.assert_close(call(), want, 1e-6)
    return f"{count - lost:,} recoveries, {lost} lost"


def main(seconds):
    common.start()
    leaks = {
        "100,000 warm calls": warm_calls(),
        "2,000 calls with lanes, kernels and streaming": warm_heavy_calls(),
        "1,000 dropped functions, 1 MB table each": dropped_functions(),
    }
    rows = [[work, f"{megabytes:+.1f} MB"] for work, megabytes in leaks.items()]
    rows.append([f"8 threads for {seconds:g} s", f"{threads(seconds):,} right answers"])
    rows.append(["interrupted calls", interruptions(1000)])
    common.report(["work", "outcome"], rows, range(1, 2))
    return max(leaks.values()) > 30


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 300))
