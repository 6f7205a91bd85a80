"""Arrays of an extended dtype that is no PRNG key, such as `primal_tangent_dtype`'s.

JAX cannot return one from an executable, so it could not pass from one segment to the next. The
graph therefore holds its data, and each operation converts on the way in and on the way out.

    b:q8[4] = reshape a:q8[2,2]       becomes
    b:i8[4] = jit(lambda a: data(reshape(as_q8(a)))) a:i8[2,2]
"""

import jax
from jax import lax

from devplace._compat import jaxprs
from devplace._compat.types import Array, Eqn
from devplace._core import avals


def on_data(eqn: Eqn) -> Eqn:
    """An equation that does the same to the data of any such operands and results."""
    if not any(avals.is_custom(v.aval) for v in (*eqn.invars, *eqn.outvars)):
        return eqn

    def as_typed(x: Array, like: jax.core.ShapedArray) -> Array:
        return lax.convert_element_type(x, like.dtype) if avals.is_custom(like) else x

    def as_data(y: Array) -> Array:
        aval = jax.typeof(y)
        return lax.convert_element_type(y, avals.stored(aval).dtype) if avals.is_custom(aval) else y

    @jax.jit
    def converting(*data: Array) -> list[Array]:
        args = [as_typed(x, v.aval) for x, v in zip(data, eqn.invars, strict=True)]
        with jaxprs.located_at(eqn):
            return [*map(as_data, jaxprs.apply(eqn.primitive, args, eqn.params))]

    with eqn.ctx.manager:
        return jaxprs.trace(converting, [avals.stored(v.aval) for v in eqn.invars]).eqns[0]
