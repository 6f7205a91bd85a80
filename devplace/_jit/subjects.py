"""The functions that `profile` and `autoplace` study, whichever jit they have."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from devplace._core.options import JitOptions
from devplace._core.sizes import Budget
from devplace._jit.jit import Jitted, Method, jit_parts
from devplace._jit.orchestrate import Orchestrated
from devplace._jit.tracing import Call

Subject = Jitted[..., Any] | Method | Orchestrated[..., Any]
Function = Callable[..., object]

_TRACEABLE = (
    jax.Array | jax.Ref | jax.ShapeDtypeStruct | np.ndarray | np.generic | int | float | complex
)


def rewrap(
    fun: Function,
    change: Callable[[Function], Function] = lambda f: f,
    arguments: object = (),
    max_bytes: Budget | None = None,
) -> Subject:
    """A changed function with new caches, under `devplace.jit` with the options that it had.

    One that has a library's own jit, or takes `arguments` that no jit takes, is orchestrated.
    A `max_bytes` takes the place of the budget that it had.
    """
    changes: dict[str, Any] = {"max_bytes": max_bytes} if max_bytes else {}
    if isinstance(fun, Method):
        inner, wrap = jit_parts(fun.__func__) or (fun.__func__, _fresh_jit)
        return Method(wrap(change(inner), **changes), fun.__self__)
    if isinstance(fun, Orchestrated):
        return Orchestrated(change(fun.__wrapped__), fun._options.replace(**changes))
    if parts := jit_parts(fun):
        return parts[1](change(parts[0]), **changes)
    has_objects = not all(isinstance(x, _TRACEABLE) for x in jax.tree.leaves(arguments))
    if has_objects or hasattr(fun, "lower"):
        return Orchestrated(change(fun), JitOptions(**changes))
    return _fresh_jit(change(fun), **changes)


def _fresh_jit(fun: Function, **options: Any) -> Jitted[..., Any]:
    """`devplace.jit(fun)` would share the traces of earlier ones, so none could be timed."""
    return Jitted(fun, JitOptions(**options), {})


def trace_as_called(fun: Subject, args: Sequence[object], kwargs: dict[str, Any]) -> Call:
    """The call as the user would make it, with its donation."""
    if isinstance(fun, Method):
        return trace_as_called(fun.__func__, (fun.__self__, *args), kwargs)
    if isinstance(fun, Orchestrated):
        call = fun.as_run(args, kwargs)
        # What the function computes before its jitted call is known there only by its type.
        is_real = not any(isinstance(x, jax.ShapeDtypeStruct) for x in call.args)
        return call if is_real else fun.traced(args, kwargs)
    return fun._tracer.trace(args, kwargs)


def trace(fun: Subject, args: Sequence[object], kwargs: dict[str, Any]) -> Call:
    """A call that can be run many times, since it donates nothing."""
    call = trace_as_called(fun, args, kwargs)
    boundary = dataclasses.replace(call.program.boundary, donated=())
    return call._replace(program=dataclasses.replace(call.program, boundary=boundary))
