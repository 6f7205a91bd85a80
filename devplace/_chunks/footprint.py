"""How much memory a jaxpr needs, from its types alone.

jaxpr = jax.make_jaxpr(lambda x: lax.cos(lax.sin(x)))(np.ones(100, "float32"))
peak(jaxpr)    # 800, for the sine and the cosine. The argument does not count.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from devplace._compat import jaxprs
from devplace._compat.jaxprs import variables
from devplace._compat.types import Array, Jaxpr
from devplace._core import avals, liveness, survey


def gradient_peak(jaxpr: Jaxpr) -> int:
    """The peak of a function with its backward pass, or alone if it has none."""
    types = [*(v.aval for v in jaxpr.constvars), *jaxpr.in_avals]

    def with_gradient(*args: Array) -> list[Array]:
        def floats(consts: Sequence[Array], args: Sequence[Array]) -> list[Array]:
            outputs = jax.core.eval_jaxpr(jaxpr.jaxpr, consts, *args)
            return [y for y in outputs if jax.dtypes.issubdtype(y.dtype, jnp.inexact)]

        outputs, pullback = jax.vjp(floats, args[: len(jaxpr.consts)], args[len(jaxpr.consts) :])
        return jax.tree.leaves(pullback(outputs))

    try:
        return max(peak(jaxpr), peak(jaxprs.trace(with_gradient, types)))
    except (ValueError, TypeError, NotImplementedError):
        return peak(jaxpr)


def peak(jaxpr: Jaxpr) -> int:
    """The most bytes alive at once in program order. Fusion usually needs less."""

    uses = [
        liveness.Use(variables(e.invars), e.outvars, max(map(peak, survey.bodies(e)), default=0))
        for e in jaxpr.eqns
    ]
    return max([0, *liveness.held(uses, lambda v: avals.nbytes(v.aval), variables(jaxpr.outvars))])
