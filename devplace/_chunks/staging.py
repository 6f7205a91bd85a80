"""Eager calls of functions that are built around a loop."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from devplace._compat import traces
from devplace._core.errors import error
from devplace._core.program import Program
from devplace._core.surgery import lift_variables


def orchestrated(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Have the orchestrator run a function when it is called eagerly.

    An eager `lax.scan` of a new closure compiles at every call, and reaches regions by callback.
    Here the Python still runs each time, and the last program keeps the shared executables alive.
    """
    last: list[Program] = []

    @functools.wraps(fun)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not traces.is_eager() or jax.config.jax_disable_jit:
            return fun(*args, **kwargs)
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays: dict[int, Any] = {
            i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)
        }

        def flat(*values: Any) -> Any:
            given = dict(zip(arrays, values, strict=True))
            args, kwargs = tree.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
            return fun(*args, **kwargs)

        traced, shapes = jax.make_jaxpr(flat, return_shape=True)(*arrays.values())
        jaxpr, refs = lift_variables(traced)
        program = Program(jaxpr, call.__name__, (False,) * len(jaxpr.outvars))
        results = program(*refs, *arrays.values())
        last[:] = [program]
        return jax.tree.structure(shapes).unflatten(results)

    return call


def check_count(name: str, value: Any) -> int:
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    if not whole or value < 1:
        raise error(f"{name} must be a positive whole number, but got {value!r}.")
    return int(value)
