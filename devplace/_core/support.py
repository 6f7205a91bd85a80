"""Whether a site can run an operation. JAX is asked by trial, so no list is kept here."""

import jax

from devplace._compat import jaxprs, traces
from devplace._compat.types import Eqn
from devplace._core import avals
from devplace._core.cache import Cache
from devplace._core.sites import Site

_verdicts = Cache(4096)


def can_run(eqn: Eqn, site: Site) -> bool:
    """Some lowering rules refuse only some operands, so the trial has the equation's own types."""
    types = tuple(avals.unsharded(v.aval) for v in eqn.invars)

    def attempt() -> bool:
        if eqn.effects:
            return True
        function = jax.jit(lambda *args: jaxprs.apply(eqn.primitive, args, eqn.params))
        try:
            with traces.top_level(), jax.enable_x64(any(map(avals.is_wide, types))):
                function.trace(*types).lower(lowering_platforms=(site.platform,))
        except NotImplementedError:
            return False
        except (TypeError, ValueError):
            pass  # The equation needs its surroundings (a mesh, say); the platform is not at fault.
        return True

    return _verdicts.get((eqn.primitive, types, tuple(eqn.params.items()), site.platform), attempt)
