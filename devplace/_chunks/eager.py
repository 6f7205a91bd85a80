"""Eager calls of functions that are built around a loop.

run = orchestrated(lambda x: lax.map(f, x), "f")
run(x)    # Traces, plans and compiles.
run(x)    # Traces and plans again, but finds the executables.
"""

import collections
import numbers
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import numpy as np

from devplace._compat import traces
from devplace._compat.types import Array
from devplace._core.errors import error
from devplace._core.program import Program
from devplace._core.surgery import lift_variables

P = ParamSpec("P")
R = TypeVar("R")


def orchestrated(fun: Callable[P, R], name: str) -> Callable[P, R]:
    """Run a function as `devplace.jit` would, when its arguments are not being staged.

    An eager `lax.scan` of a new closure compiles at every call, uploads all that it scans over,
    and reaches regions by callback. This does none of that. Unlike under a jit, the function's
    Python still runs at each call, so it sees changes to what it closes over.
    """
    # Executables are shared while some program holds them. A call's backward pass is loaded
    # after the call has returned, so the program before it must be held too.
    recent = collections.deque[Program](maxlen=2)

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array | np.ndarray)}
        if jax.config.jax_disable_jit or any(traces.concrete(x) is None for x in arrays.values()):
            return fun(*args, **kwargs)

        def flat(*values: Array) -> R:
            given = dict(zip(arrays, values, strict=True))
            args, kwargs = tree.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
            return fun(*args, **kwargs)

        traced, shapes = jax.make_jaxpr(flat, return_shape=True)(*arrays.values())
        jaxpr, variables = lift_variables(traced)
        program = Program(jaxpr, name)
        results = program(*variables, *arrays.values())  # type: ignore[arg-type]
        recent.append(program)
        return jax.tree.structure(shapes).unflatten(results)

    return call


def check_count(name: str, value: float | None) -> int:
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    if value is None or not whole or value < 1:
        raise error(f"{name} must be a positive whole number, but got {value!r}.")
    return int(value)
