"""The primitive that brings the results of an eager region home."""

from devplace._compat import jaxprs, traces, transforms
from devplace._compat.types import Array
from devplace._core.sites import Location
from devplace._run import routes

return_p = jaxprs.Primitive("return_home")
"""Brings an eager result of a region home, or with no home lets it mix with any device's arrays.

It never enters a jaxpr: there, the splitter decides where results go.
"""


@return_p.def_impl
def _return(x: Array, *, home: Location | None) -> Array:
    if home is None:
        return routes.commit(x, False)
    return x if x.committed else routes.move(x, home)


return_p.def_abstract_eval(lambda x, *, home: x)
transforms.define_linear(return_p, lambda cotangent, x, *, home: [cotangent])
transforms.batchers[return_p] = lambda axis, xs, dims, **kw: (return_p.bind(*xs, **kw), dims[0])
traces.vanish_on_staging(return_p)
