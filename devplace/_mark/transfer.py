"""`transfer`, and the other primitives that move a value without computing anything."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from devplace._compat import jaxprs, lowering, traces, transforms
from devplace._compat.types import Array
from devplace._core import sites, targets
from devplace._core.errors import error
from devplace._core.primitives import anchor_p, transfer_p
from devplace._core.sites import HOST, Location, Site
from devplace._core.targets import Target
from devplace._run import bridge, routes

Tree = TypeVar("Tree")


def transfer(tree: Tree, target: Target) -> Tree:
    """Move every array in a pytree to a target. The cotangent goes back where the value came from.

    What is computed from a transferred value follows it, until the next transfer or an `on`. A
    value that is transferred and then returned stays on the target, so state can live there:

    ```python
    @devplace.jit
    def step(params, moment):
        grads = jax.grad(loss)(params)
        with devplace.on("cpu"):
            moment = 0.9 * moment + grads
        return params - 0.1 * moment, devplace.transfer(moment, "cpu")
    ```

    A plain `jax.jit` cannot honour this, so there it is a `PlacementError`.
    """
    site = targets.resolve(target)

    def move(path: Any, x: Any) -> Any:
        if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise error(
                f"transfer moves arrays, but tree{jax.tree_util.keystr(path)} is a"
                f" {type(x).__name__}. Pass only the arrays."
            )
        return transfer_p.bind(x, to=site)

    return jax.tree_util.tree_map_with_path(move, tree)


def _transfer(x: Any, *beside: Array, to: Site | None, **_: object) -> Array:
    site, committed = sites.locate(beside[0]) if beside or to is None else (to, True)
    return routes.move(x, Location(sites.default() if site == HOST else site, committed))


def _transfer_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    (x, *anchor), tangent = primals, tangents[0]
    output = transfer_p.bind(x, *anchor, **params)
    if type(tangent) is transforms.Zero:
        return output, tangent
    # The tangent first joins its primal. The transpose of that move is what takes a cotangent back.
    tangent = transfer_p.bind(tangent, anchor_p.bind(x), to=None)
    return output, transfer_p.bind(tangent, *anchor, **params)


def _transfer_transpose(
    cotangent: Any, x: Any, *anchor: Any, to: Site | None, transposed: bool = False
) -> list[Any]:
    """A cotangent goes where the tangent went, so a chain of moves is retraced in reverse."""
    if type(cotangent) is not transforms.Zero:
        cotangent = transfer_p.bind(cotangent, *anchor, to=to, transposed=not transposed)
    return [cotangent, *[None] * len(anchor)]


def _batch_first(primitive: Any) -> Any:
    def rule(axis: Any, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        return primitive.bind(*args, **params), dims[0]

    return rule


def _return(x: Any, *, home: Location | None) -> Any:
    if home is None:
        return routes.commit(x, False)
    return x if x.committed else routes.move(x, home)


def _refuse(ctx: Any, *args: Any, **params: Any) -> Any:
    raise bridge.transfer_error()


transfer_p.def_impl(_transfer)
transforms.jvps[transfer_p] = _transfer_jvp
transforms.simple_transposes[transfer_p] = _transfer_transpose
transforms.batchers[transfer_p] = _batch_first(transfer_p)
lowering.lower_with_devices(transfer_p, _refuse)

anchor_p.def_impl(lambda x: _transfer(np.zeros(0, bool), x, to=None))
transforms.jvps[anchor_p] = lambda primals, _: (
    anchor_p.bind(*primals),
    transforms.Zero(jax.core.ShapedArray((0,), jax.dtypes.float0)),
)
transforms.batchers[anchor_p] = lambda axis, args, dims: (anchor_p.bind(*args), None)
lowering.lower_with_devices(anchor_p, _refuse)

return_p = jaxprs.Primitive("return_home")
"""Brings an eager result of a region home, or with no home lets it mix with any device's arrays.

In a jaxpr, the splitter sees to that.
"""
return_p.def_impl(_return)
return_p.def_abstract_eval(lambda x, *, home: x)
transforms.define_linear(return_p, lambda cotangent, x, *, home: [cotangent])
transforms.batchers[return_p] = _batch_first(return_p)
traces.vanish_on_staging(return_p)
