"""Turning a jaxpr's inputs into constants, and its constants into inputs."""

from collections.abc import Mapping

import jax

from devplace._compat import jaxprs, traces
from devplace._compat.types import Array, Jaxpr


def fix_inputs(jaxpr: Jaxpr, makers: Mapping[int, Jaxpr]) -> Jaxpr:
    """Replace some inputs, by position, with the results of jaxprs that have no inputs."""
    if not makers:
        return jaxpr

    def call(*rest: Array) -> list[Array]:
        free, count = iter(rest), len(jaxpr.in_avals)
        args = [jaxprs.evaluate(makers[i])[0] if i in makers else next(free) for i in range(count)]
        return jaxprs.evaluate(jaxpr, *args)

    return jaxprs.trace(call, [a for i, a in enumerate(jaxpr.in_avals) if i not in makers])


def lift_variables(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Array]]:
    """Turn the closed-over tracers and `Ref`s, which are not constant, into leading inputs."""
    lifted = [isinstance(c, traces.Tracer | jax.Ref) for c in jaxpr.consts]
    if not any(lifted):
        return jaxpr, []
    variables = [c for c, lift in zip(jaxpr.consts, lifted, strict=True) if lift]

    def call(*args: Array) -> list[Array]:
        given = iter(args)
        consts = [next(given) if lift else c for c, lift in zip(jaxpr.consts, lifted, strict=True)]
        return jax.core.eval_jaxpr(jaxpr.jaxpr, consts, *given)

    return jaxprs.trace(call, [*map(jax.typeof, variables), *jaxpr.in_avals]), variables
