"""Shared by the benchmarks: the machine, and rows of a ratio to a peer."""

import dataclasses
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import devplace
from devplace._cli import machine
from devplace._cli.accelerator import NoAccelerator, ensure_accelerator
from devplace._compat import arrays
from devplace._report import display
from devplace._report.stopwatch import interleaved, short_time


def start() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    try:
        ensure_accelerator()
    except NoAccelerator as failure:
        sys.exit(display.paragraph(str(failure)))


on_cpu = devplace.on("cpu")
case = functools.partial


def normal(*shape):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def jit_on_cpu(fun):
    """A jit that takes NumPy arrays straight onto the CPU, which is the fastest hop by hand."""
    return jax.jit(fun, out_shardings=arrays.sharding_on(jax.devices("cpu")[0]))


@dataclasses.dataclass
class Race:
    """devplace and a peer, which must give the same answer unless `differ`."""

    ours: Callable[[], Any]
    peer: Callable[[], Any]
    tolerance: float = 1e-3
    differ: bool = False
    rounds: int = 9
    rest: float = 0.0
    seconds: float = 2.0


def assert_close(got: Any, want: Any, tolerance: float) -> None:
    for g, w in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(g, w, rtol=tolerance, atol=tolerance * np.abs(w).max())


def run(rows: list[tuple[str, str, float | None, Callable[[], Race]]]) -> int:
    """Print each row's ratio: the median over rounds of ours to the peer's in the same round."""
    start()
    table, missed = [], 0
    for work, peer, limit, build in rows:
        if sys.argv[1:] and not any(word in work for word in sys.argv[1:]):
            continue
        race = build()
        if not race.differ:
            assert_close(race.ours(), race.peer(), race.tolerance)
        times = interleaved(
            {"ours": race.ours, "peer": race.peer}, race.seconds, race.rounds, rest=race.rest
        )
        pairs = zip(times["ours"].samples, times["peer"].samples, strict=True)
        ratio = statistics.median(ours / theirs for ours, theirs in pairs)
        late = limit is not None and ratio > limit
        missed += late
        verdict = "" if limit is None else f"{limit:g}" + " MISSED" * late
        table.append(
            [work, peer, *(short_time(t.median) for t in times.values()), f"{ratio:.2f}", verdict]
        )
    report(["work", "peer", "devplace", "peer", "ratio", "at most"], table, range(2, 6))
    return missed


def report(header: list[str], rows: list[list[str]], numeric: range) -> None:
    print(f"{machine.summary()}\n\n{display.table(header, rows, numeric)}")
    if display.is_stand_in():
        print(f"\n{display.paragraph(display.STAND_IN)}")
