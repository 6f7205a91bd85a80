"""Time and memory beside plain JAX. Each variant runs in a fresh process, in turns.

`python benchmarks/memory.py [WORD ...]` picks rows, and `--once` runs each once instead of three
times. "peak" is the growth of the host's memory. On a GPU, "GPU peak" is the most that its
allocator held during the process, arguments included. Linux only.
"""

import functools
import json
import os
import pathlib
import resource
import statistics
import subprocess
import sys

import common
import jax
import jax.numpy as jnp
import numpy as np
from common import normal, on_cpu

import devplace
from devplace._format.words import short_bytes
from devplace._report.stopwatch import seconds, short_time


def network(w, x):
    return jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]) @ w[2]


def mlp(variant):
    """The gradient of an MLP over 100,000 rows."""
    w, x = [normal(8, 128) / 3, normal(128, 128) / 11, normal(128, 1)], normal(100_000, 8)
    by_blocks = devplace.chunked(network, size=2000, in_axes=(None, 0))
    forward = {
        "jax.jit": network,
        "chunked(size)": by_blocks,
        "chunked(max_bytes)": devplace.chunked(network, max_bytes=2**23, in_axes=(None, 0)),
    }[variant]
    return jax.jit(jax.grad(lambda w, x: (forward(w, x) ** 2).mean())), (w, x)


def likelihood(variant):
    """A sampler's likelihood that holds 300 layers, which need not be compiled."""
    w = normal(32, 32) / 6

    def deep(x):
        for _ in range(300):
            x = x + 0.01 * jnp.tanh(x @ w)
        return x

    inner = deep if variant == "jax.jit" else devplace.nojit(deep, result=lambda x: x)
    jit = jax.jit if variant == "jax.jit" else devplace.jit
    return jit(jax.grad(lambda x: (inner(x) ** 2).sum())), (normal(32),)


def table(megabytes, variant):
    """One lookup in a closed-over table."""
    data = np.random.default_rng(0).random(
        (201, 30, megabytes * 10**6 // (201 * 30 * 4)), np.float32
    )

    def lookup(i, table=data):
        return jnp.asarray(table)[:, :, i].sum()

    if variant == "as an argument":
        uploaded, jitted = functools.cache(lambda: jnp.asarray(data)), jax.jit(lookup)
        return lambda i: jitted(i, uploaded()), (7,)
    jit = devplace.jit if variant == "devplace.jit" else jax.jit
    return jit(on_cpu(lookup) if variant == "jax.jit of on()" else lookup), (7,)


def jacobian(has_sum, variant):
    """A 6,400 x 6,400 Jacobian, on the CPU. XLA's kernel for the sum allocates for itself."""
    w = devplace.transfer(normal(16, 16), "cpu")

    def f(u):
        return jnp.tanh(u @ w) * u / ((u * u).sum() if has_sum else 1 + u * u)

    jit = (
        functools.partial(devplace.jit, preserve_memory=True) if "preserve" in variant else jax.jit
    )
    derivative = devplace.jacfwd(f, chunk_size=128) if "blocks" in variant else jax.jacfwd(f)
    return jit(derivative), (devplace.transfer(normal(400, 16), "cpu"),)


TABLES = ["jax.jit", "as an argument", "devplace.jit", "jax.jit of on()"]
JACOBIANS = ["jax.jit", "preserve_memory", "blocks", "blocks + preserve"]
CASES = {
    "MLP gradient": (mlp, ["jax.jit", "chunked(size)", "chunked(max_bytes)"]),
    "likelihood": (likelihood, ["jax.jit", "nojit"]),
    "50 MB table": (functools.partial(table, 50), TABLES),
    "500 MB table": (functools.partial(table, 500), TABLES),
    "Jacobian": (functools.partial(jacobian, False), JACOBIANS),
    "with a sum": (functools.partial(jacobian, True), [*JACOBIANS, "preserve, 1 arena"]),
}


def status(field):
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def measure(case, variant):
    common.start()
    jax.jit(lambda x: x + 1)(devplace.transfer(1.0, "cpu"))  # Start the compiler.
    f, args = CASES[case][0](variant)
    call, before = functools.partial(f, *args), status("VmRSS")
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Reset the peak.
    first = seconds(call)
    peak = status("VmHWM") - before
    on_gpu = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", -1)
    seconds(call, 8)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    warm = statistics.median(seconds(call) for _ in range(20))
    faults = (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) / 20
    answer = [float(np.abs(y).sum(dtype=float)) for y in jax.tree.leaves(call())]
    has_temporaries = hasattr(f, "lower") and "table" not in case
    temp = f.lower(*args).compile().memory_analysis().temp_size_in_bytes if has_temporaries else -1
    sizes = dict(peak=peak, on_gpu=on_gpu, temp=temp)
    print(json.dumps(dict(first=first, warm=warm, faults=faults, answer=answer, **sizes)))


def main(arguments):
    # Otherwise this process would take most of a GPU's memory from those that it starts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    common.start()
    has_gpu = "peak_bytes_in_use" in (jax.devices()[0].memory_stats() or {})
    rows, words = [], [word for word in arguments if word != "--once"]
    for case, (_, variants) in CASES.items():
        if words and not any(word in case for word in words):
            continue
        runs = {variant: [] for variant in variants}
        for variant in variants * (1 if "--once" in arguments else 3):
            command = [sys.executable, __file__, "--one", case, variant]
            env = os.environ | ({"MALLOC_ARENA_MAX": "1"} if "1 arena" in variant else {})
            runs[variant].append(json.loads(subprocess.check_output(command, env=env)))
        for variant, found in runs.items():
            common.assert_close(found[0]["answer"], runs["jax.jit"][0]["answer"], 1e-3)
            first, warm, peak, on_gpu, temp, faults = (
                statistics.median(r[k] for r in found)
                for k in ("first", "warm", "peak", "on_gpu", "temp", "faults")
            )
            sizes = [short_bytes(n) if n >= 0 else "" for n in (peak, *[on_gpu] * has_gpu, temp)]
            rows.append(
                [
                    case * (variant == variants[0]),
                    variant,
                    short_time(first),
                    short_time(warm),
                    *sizes,
                    f"{faults:,.0f}",
                ]
            )
    header = ["work", "variant", "first call", "warm", "peak", *["GPU peak"] * has_gpu]
    common.report([*header, "temporary", "faults"], rows, range(2, 7 + has_gpu))


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else main(sys.argv[1:])
