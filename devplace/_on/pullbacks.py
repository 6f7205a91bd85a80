"""The derivative of work that was done in a block belongs to the block, whenever it is called.

    with on("cpu"):
        y, pullback = jax.vjp(f, x)
    pullback(y)                          # On the CPU too.

JAX records the linear operations on a trace of its own, where the block never sees them. So the
recorded jaxpr is wrapped in one equation, which opens the block again while it is evaluated or
transposed. That equation never enters another jaxpr.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from devplace._compat import jaxprs, transforms
from devplace._compat.types import Array, Jaxpr

Reopen = Callable[[bool], contextlib.AbstractContextManager[object]]
"""Opens the blocks again, given whether that is for a backward pass."""

_reopened_p = jaxprs.Primitive("reopened")
_reopened_p.multiple_results = True


def reopening(linear: Jaxpr, reopen: Reopen) -> Jaxpr:
    """The jaxpr of a derivative, made to run in `reopen(...)`."""
    if not linear.eqns:
        return linear
    return jaxprs.behind_one_equation(linear, _reopened_p, {"linear": linear, "reopen": reopen})


def _evaluate(*args: Array, linear: Jaxpr, reopen: Reopen) -> list[Array]:
    with reopen(False):
        return jaxprs.evaluate_open(linear, args)


def _transpose(cotangents: Sequence[Array], *args: Any, linear: Jaxpr, reopen: Reopen) -> object:
    with reopen(True):
        return transforms.backward_pass(linear, args, cotangents)


_reopened_p.bind = _evaluate
transforms.transposes[_reopened_p] = _transpose
