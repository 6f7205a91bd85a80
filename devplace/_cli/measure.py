"""One row of `devplace bench`: every way to run an operation, checked and then timed."""

import dataclasses
import functools
import re
import textwrap
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import devplace
from devplace._cli.workloads import WORKLOADS, Operation, Shape, Workload, loss
from devplace._compat import lowering
from devplace._compat.types import Array
from devplace._report.stopwatch import FEWEST_TO_COMPARE, Ratio, Timing, interleaved, ratio

VARIANTS = ("accelerator", "cpu", "placed", "pure_callback", "compute_on")
BY_QR = "by_qr"
"""One more variant, for thin SVDs. It runs on the accelerator."""
TOO_NOISY = "too noisy to call"
_TOLERANCE = {"float32": 2e-2, "float64": 1e-5}


@dataclasses.dataclass(frozen=True)
class Case:
    operation: str
    shape: Shape
    dtype: str
    mode: str

    @property
    def variants(self) -> tuple[str, ...]:
        is_thin = WORKLOADS[self.operation].by_qr and self.shape[-2] != self.shape[-1]
        return (*VARIANTS, BY_QR) if is_thin else VARIANTS


class Verdict(NamedTuple):
    """Which way is fastest for a program on the accelerator."""

    kind: str
    """One of "win", "tie", `TOO_NOISY`, or "no rival" if at most one way ran."""
    leaders: list[str]
    lead: Ratio | None = None
    """The next way's time over the fastest's."""


def judge(timings: Mapping[str, Timing]) -> Verdict:
    """All on the CPU is not a rival: it is what placing would cost if transfers were free."""
    rivals = sorted(timings.keys() - {"cpu"}, key=lambda name: (timings[name].median, name))
    if len(rivals) < 2:
        return Verdict("no rival", rivals)
    leads = [ratio(timings[name], timings[rivals[0]]) for name in rivals[1:]]
    closest = Ratio(*map(min, zip(*leads, strict=True)))
    if not all(lead.is_settled for lead in leads):
        return Verdict(TOO_NOISY, [], closest)
    tied = [name for name, lead in zip(rivals[1:], leads, strict=True) if not lead.is_slower]
    return Verdict("tie" if tied else "win", [rivals[0], *tied[:1]], closest)


@dataclasses.dataclass(frozen=True)
class Result:
    case: Case
    timings: dict[str, Timing]
    failures: dict[str, str]

    @property
    def winner(self) -> str | None:
        """The fastest way, "tie: one, other", or None if that cannot be told."""
        kind, leaders, _ = judge(self.timings)
        return f"tie: {', '.join(leaders)}" if kind == "tie" else next(iter(leaders), None)


def gain(timings: Mapping[str, Timing]) -> Ratio | None:
    """The time of the best way on the accelerator alone, over that of placing."""
    alone = [timings[name] for name in ("accelerator", BY_QR) if name in timings]
    if not (alone and "placed" in timings):
        return None
    return ratio(min(alone, key=lambda timing: timing.median), timings["placed"])


def _is_settled(earlier: Mapping[str, Timing], timings: Mapping[str, Timing]) -> bool:
    """Whether the winner is known, and the gain from placing, which the plot shows."""
    known, found = {**earlier, **timings}, gain(timings)
    return judge(known).kind != TOO_NOISY and (found is None or found.is_settled)


def measure(case: Case, budget: float) -> Result:
    """Whatever uses NumPy comes last, since its BLAS threads spin afterwards and slow the rest."""
    workload, failures, results = WORKLOADS[case.operation], {}, {}
    timings: dict[str, Timing] = {}
    with jax.enable_x64(case.dtype == "float64"):
        data = workload.make(case.shape, case.dtype)
        for group in ([v for v in case.variants if v != "pure_callback"], ["pure_callback"]):
            calls, firsts = {}, {}
            for variant in group:
                try:
                    fun = jitted(variant, workload, case.mode)
                    x = jnp.asarray(
                        devplace.transfer(data, "cpu" if variant == "cpu" else "default")
                    )
                    call, start = functools.partial(fun, x), time.perf_counter()
                    if would_abort(variant, fun, x):
                        failures[variant] = "compute_on cannot call LAPACK on CUDA: XLA aborts"
                        continue
                    results[variant] = jax.block_until_ready(call())
                    calls[variant], firsts[variant] = call, time.perf_counter() - start
                except Exception as failure:
                    failures[variant] = reason(failure)
            share = budget * len(group) / len(case.variants)
            is_settled = functools.partial(_is_settled, timings)
            for name, timing in interleaved(calls, share, FEWEST_TO_COMPARE, is_settled).items():
                timings[name] = dataclasses.replace(timing, first=firsts[name])
        is_right = (_value_check if case.mode == "value" else _gradient_check)(workload, data)
        for variant, result in results.items():
            if not is_right(result, _TOLERANCE[case.dtype]):
                failures[variant] = "its result differs from NumPy's"
                del timings[variant]
    return Result(case, timings, failures)


def jitted(variant: str, workload: Workload, mode: str) -> Callable[[Array], object]:
    """The function of one array that is timed for a variant."""
    wrappers: dict[str, Callable[[Operation], Operation]] = {
        "placed": devplace.on("cpu"),
        "pure_callback": functools.partial(_by_callback, workload),
        "compute_on": lowering.compute_on_host,
    }
    operation = workload.by_qr if workload.by_qr and variant == BY_QR else workload.in_jax
    program = workload.program(wrappers.get(variant, lambda f: f)(operation))
    fun = program if mode == "value" else jax.grad(lambda x: loss(program(x)))
    return devplace.jit(fun) if variant == "placed" else jax.jit(fun)


def would_abort(
    variant: str, fun: Callable[[Array], object], x: Array | jax.ShapeDtypeStruct
) -> bool:
    """Whether compiling a variant for the device of `x` would end the process.

    A GPU's plugin compiles the host's part of a `compute_on` program too, but has no LAPACK. It
    fails a C++ check, which Python cannot catch.
    """
    on_gpu = x.sharding is not None and any(d.platform == "gpu" for d in x.sharding.device_set)
    return variant == "compute_on" and on_gpu and "@lapack_" in jax.jit(fun).lower(x).as_text()


def _by_callback(workload: Workload, operation: Operation) -> Operation:
    """NumPy in the callback, since JAX there can deadlock."""

    def call(x: Array) -> object:
        types = jax.tree.leaves(jax.eval_shape(operation, x))

        def on_host(x: jax.Array) -> list[np.ndarray]:
            results = jax.tree.leaves(workload.in_numpy(np.asarray(x)))
            return [np.asarray(y, t.dtype) for y, t in zip(results, types, strict=True)]

        return jax.pure_callback(on_host, types, x)

    return call


def _value_check(workload: Workload, data: np.ndarray) -> Callable[[object, float], bool]:
    want = workload.program(workload.in_numpy, np)(data.astype(np.float64))
    return lambda got, tolerance: all(
        np.linalg.norm((np.asarray(g) - w).ravel()) <= tolerance * np.linalg.norm(w.ravel())
        for g, w in zip(jax.tree.leaves(got), want, strict=True)
    )


def _gradient_check(workload: Workload, data: np.ndarray) -> Callable[[object, float], bool]:
    """Against central differences of NumPy's result, along the gradient plus a random direction."""
    program, x = workload.program(workload.in_numpy, np), data.astype(np.float64)
    noise = np.random.default_rng(1).normal(size=x.shape)

    def check(got: object, tolerance: float) -> bool:
        gradient = np.asarray(got, np.float64)
        size = np.linalg.norm(gradient.ravel())
        step = gradient / (size or 1) + 0.5 * noise / np.linalg.norm(noise.ravel())
        above, below = (loss(program(x + sign * 1e-5 * step), np) for sign in (1, -1))
        rounding = 1e-9 * abs(above)
        return bool(
            abs((above - below) / 2e-5 - (gradient * step).sum()) <= tolerance * size + rounding
        )

    return check


def reason(failure: Exception) -> str:
    """A footnote for a variant that failed."""
    text = str(failure).strip()
    if "callbacks do not support JVP" in text:
        return "pure_callback has no derivative"
    missing = re.search(r"translation rule for primitive '(\w+)' not found", text)
    if missing:
        return f"JAX has no {missing[1]} for this device"
    return textwrap.shorten(f"{type(failure).__name__}: {text.partition(chr(10))[0]}", 150)
