"""Tracing, splitting and compiling. `python benchmarks/first_call.py [WORD ...]` picks rows."""

import sys
import tracemalloc

import jax
import jax.numpy as jnp
from common import Race, case, normal, on_cpu, run
from jax import lax

import devplace
from devplace._core import sites
from devplace._jit.subjects import trace
from devplace._run import homes
from devplace._split.policy import Policy
from devplace._split.split import split


def leaves(place, count):
    def f(xs):
        xs = place(lambda xs: [jnp.sin(x) for x in xs])([jnp.tanh(x) for x in xs])
        return [jnp.cos(x) for x in xs]

    return f, list(normal(count, 8))


def regions(place, count):
    def f(x):
        for i in range(count):
            x = jnp.tanh(place(lambda x, i=i: jnp.sin(x * (1 + i / count)))(x))
        return x

    return f, normal(8)


def cold(jit, place, program, size):
    f, x = program(place, size)

    def call():
        jax.clear_caches()
        return jit(f)(x)

    return call


def against_jit(program, size):
    ours, peer = (
        cold(devplace.jit, on_cpu, program, size),
        cold(jax.jit, lambda f: f, program, size),
    )
    return Race(ours, peer, tolerance=1e-2, rounds=3)


def growth(program, size):
    """Ten times the program against the program. Python's own peak memory is printed too."""
    large, small = (cold(devplace.jit, on_cpu, program, n) for n in (10 * size, size))
    peaks = []
    for call in (small, large):
        tracemalloc.start()
        call()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    print(
        f"{program.__name__}: ten times the size takes {peaks[1] / peaks[0]:.1f} times the memory"
    )
    return Race(large, small, differ=True, rounds=2)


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


ROWS = [
    ("200 leaves there and back", "jax.jit", 4, case(against_jit, leaves, 200)),
    ("200 regions", "jax.jit", 4, case(against_jit, regions, 200)),
    ("10x: 2,000 leaves", "200", 11, case(growth, leaves, 200)),
    ("10x: 2,000 regions", "200", 11, case(growth, regions, 200)),
    ("10x: split 10,000 equations", "1,000", 13, splitting),
]

if __name__ == "__main__":
    sys.exit(run(ROWS))
