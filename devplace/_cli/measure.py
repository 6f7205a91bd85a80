"""One row of `devplace bench`: every way to run an operation, checked and then timed."""

import dataclasses
import functools
import re
import textwrap
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import devplace
from devplace._cli.workloads import WORKLOADS, Shape, Workload, loss
from devplace._compat import lowering
from devplace._report.timing import Timing, interleaved

VARIANTS = ("accelerator", "cpu", "placed", "pure_callback", "compute_on")
_TOLERANCE = {"float32": 2e-2, "float64": 1e-5}


@dataclasses.dataclass(frozen=True)
class Case:
    operation: str
    shape: Shape
    dtype: str
    mode: str


@dataclasses.dataclass(frozen=True)
class Result:
    case: Case
    timings: dict[str, Timing]
    failures: dict[str, str]

    @property
    def winner(self) -> str | None:
        """The fastest way for a program on the accelerator; "tie" if within the spread of the next.

        All on the CPU is not a rival: it is what placing would cost if transfers were free.
        """
        rivals = sorted((t.median, name) for name, t in self.timings.items() if name != "cpu")
        if len(rivals) < 2:
            return rivals[0][1] if rivals else None
        (best, name), (second, other) = rivals[:2]
        noise = max(0.05, self.timings[name].spread + self.timings[other].spread)
        return name if second > best * (1 + noise) else f"tie: {name}, {other}"


def measure(case: Case, budget: float) -> Result:
    """Whatever uses NumPy comes last, since its BLAS threads spin afterwards and slow the rest."""
    workload, timings, failures, results = WORKLOADS[case.operation], {}, {}, {}
    with jax.enable_x64(case.dtype == "float64"):
        data = workload.make(case.shape, case.dtype)
        for group in ([v for v in VARIANTS if v != "pure_callback"], ["pure_callback"]):
            calls, firsts = {}, {}
            for variant in group:
                try:
                    fun = jitted(variant, workload, case.mode)
                    x: Any = devplace.transfer(data, "cpu" if variant == "cpu" else "default")
                    call, start = functools.partial(fun, x), time.perf_counter()
                    if would_abort(variant, fun, x):
                        failures[variant] = "compute_on cannot call LAPACK on CUDA: XLA aborts"
                        continue
                    results[variant] = jax.block_until_ready(call())
                    calls[variant], firsts[variant] = call, time.perf_counter() - start
                except Exception as failure:
                    failures[variant] = reason(failure)
            for name, timing in interleaved(calls, budget * len(group) / len(VARIANTS)).items():
                timings[name] = dataclasses.replace(timing, first=firsts[name])
        is_right = (_value_check if case.mode == "value" else _gradient_check)(workload, data)
        for variant, result in results.items():
            if not is_right(result, _TOLERANCE[case.dtype]):
                failures[variant] = "its result differs from NumPy's"
                del timings[variant]
    return Result(case, timings, failures)


def jitted(variant: str, workload: Workload, mode: str) -> Callable[..., Any]:
    """The function of one array that is timed for a variant."""
    wrappers: dict[str, Callable[[Any], Any]] = {
        "placed": devplace.on("cpu"),
        "pure_callback": functools.partial(_by_callback, workload),
        "compute_on": lowering.compute_on_host,
    }
    program = workload.program(wrappers.get(variant, lambda f: f)(workload.in_jax))
    fun = program if mode == "value" else jax.grad(lambda x: loss(program(x)))
    return devplace.jit(fun) if variant == "placed" else jax.jit(fun)


def would_abort(variant: str, fun: Any, x: jax.Array | jax.ShapeDtypeStruct) -> bool:
    """Whether compiling a variant for the device of `x` would end the process.

    A GPU's plugin compiles the host's part of a `compute_on` program too, but has no LAPACK. It
    fails a C++ check, which Python cannot catch.
    """
    on_gpu = x.sharding is not None and any(d.platform == "gpu" for d in x.sharding.device_set)
    return variant == "compute_on" and on_gpu and "@lapack_" in fun.lower(x).as_text()


def _by_callback(workload: Workload, operation: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """NumPy in the callback, since JAX there can deadlock."""

    def call(x: jax.Array) -> Any:
        types = jax.tree.leaves(jax.eval_shape(operation, x))

        def on_host(x: jax.Array) -> list[np.ndarray]:
            results = jax.tree.leaves(workload.in_numpy(np.asarray(x)))
            return [np.asarray(y, t.dtype) for y, t in zip(results, types, strict=True)]

        return jax.pure_callback(on_host, types, x)

    return call


def _value_check(workload: Workload, data: np.ndarray) -> Callable[[Any, float], bool]:
    want = workload.program(workload.in_numpy, np)(data.astype(np.float64))
    return lambda got, tolerance: all(
        np.linalg.norm((np.asarray(g) - w).ravel()) <= tolerance * np.linalg.norm(w.ravel())
        for g, w in zip(got, want, strict=True)
    )


def _gradient_check(workload: Workload, data: np.ndarray) -> Callable[[Any, float], bool]:
    """Against central differences of NumPy's result, along the gradient plus a random direction."""
    program, x = workload.program(workload.in_numpy, np), data.astype(np.float64)
    noise = np.random.default_rng(1).normal(size=x.shape)

    def check(got: Any, tolerance: float) -> bool:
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
