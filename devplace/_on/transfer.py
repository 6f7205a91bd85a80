"""`transfer`, and the rules of the two primitives behind it.

y = transfer(x, "gpu")    # One `transfer` equation for each array of the pytree.
jax.grad(...)             # An `anchor` stays beside `x`, and the cotangent is sent back to it.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from devplace._compat import arrays, lowering, transforms
from devplace._compat.types import Array, Axis, LoweringContext
from devplace._core import sites, tables, targets
from devplace._core.errors import error
from devplace._core.primitives import anchor_p, transfer_p
from devplace._core.sites import HOME, HOST, Location, Site
from devplace._core.targets import Target
from devplace._on import nnx_modules
from devplace._on.scope import site_of
from devplace._run import homes
from devplace._run.execute import bridge
from devplace._run.move import routes

Tree = TypeVar("Tree")


def transfer(tree: Tree, target: Target | jax.sharding.Sharding) -> Tree:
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

    The target is any that `on` takes, or a `Sharding`. A plain `jax.jit` cannot move a value off
    its own device, so there this is a `PlacementError`: use `devplace.jit` or `orchestrate`.

    A leaf that is no array, such as a module's activation function, is passed through. So is a
    Python number in a module; one in a tuple, a list or a dictionary becomes an array.
    """
    site, spec = _destination(target)

    def move(path: Any, x: Any) -> Any:
        if not _is_data(path, x):
            return x
        if spec is not None and site.mesh:
            name = f"tree{jax.tree_util.keystr(path)}"
            _check_fit(np.shape(x), jax.NamedSharding(site.mesh, spec), name)
        return transfer_p.bind(x, to=site, spec=spec)

    bridge.refuse_caller(site)
    return nnx_modules.map_arrays(move, tree)


def _is_data(path: jax.tree_util.KeyPath, x: object) -> bool:
    if isinstance(x, jax.Ref | jax.ShapeDtypeStruct):
        raise error(f"transfer cannot move a {type(x).__name__}. Pass it an array.")
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSUMm"
    if isinstance(x, int | float | complex):
        # In a module a number is a setting, such as a dropout rate, on which Python may branch.
        return all(isinstance(k, jax.tree_util.SequenceKey | jax.tree_util.DictKey) for k in path)
    return isinstance(x, jax.Array)


def _destination(target: Target | jax.sharding.Sharding) -> tuple[Site, jax.P | None]:
    """The site, and how to split an array there if it is a mesh."""
    if not isinstance(target, jax.sharding.Sharding):
        targets.check(target)
        return site_of(target), None
    named = sites.of_sharding(target)
    if named.handle is None or (named.is_mesh and not isinstance(target, jax.NamedSharding)):
        raise error(
            f"transfer cannot tell where {target} puts an array. Pass a NamedSharding on a Mesh of"
            " devices, or the sharding of one device."
        )
    if named.is_mesh and target.memory_kind not in (None, "device", named.memory):
        raise error(
            f"transfer cannot put an array in the {target.memory_kind} memory of a mesh. Transfer"
            " it to the mesh, and then change its memory kind with jax.device_put."
        )
    site = site_of(named.handle)
    spec = target.spec if isinstance(target, jax.NamedSharding) and site.is_mesh else None
    return named if site == named.processor else site, spec


def _check_fit(shape: tuple[int, ...], sharding: jax.NamedSharding, name: str) -> None:
    try:
        sharding.check_compatible_aval(shape)
        sharding.shard_shape(shape)
    except ValueError as cause:
        raise error(
            f"{name} has shape {shape}, which {sharding.spec} cannot split evenly over"
            f" {sites.at(sharding.mesh).name}. Transfer it with a spec that fits."
        ) from cause


def _transfer(
    x: Any, *beside: Array, to: Site | None, spec: jax.P | None = None, **_: object
) -> Array:
    to = homes.choose([]).site if to is HOME else to
    if isinstance(x, np.ndarray) and x.flags.writeable and x.nbytes and to and to.is_cpu:
        # A CPU device would use the memory as it is, and a data loader may fill it again.
        x = arrays.constant(tables.copied(x, jax.typeof(x).dtype), jax.typeof(x))
    if to is None and not beside:
        return routes.commit(x, False)  # It stays, and work no longer follows it.
    site, committed = sites.locate(beside[0]) if beside or to is None else (to, True)
    if spec is None or site.mesh is None:
        return routes.move(x, Location(sites.default() if site == HOST else site, committed))
    with arrays.explicit_transfers():
        moved = routes.route(jax.typeof(x), sites.locate(x).site, site, spec=spec)(x)
    return jax.device_put(moved, jax.NamedSharding(site.mesh, spec))


def _transfer_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    (x, *anchor), tangent = primals, tangents[0]
    output = transfer_p.bind(x, *anchor, **params)
    if type(tangent) is transforms.Zero:
        return output, tangent
    # The tangent first joins its primal. The transpose of that move is what takes a cotangent back.
    tangent = transfer_p.bind(tangent, anchor_p.bind(x), to=None)
    return output, transfer_p.bind(tangent, *anchor, **params)


def _transfer_transpose(
    cotangent: Any, x: Any, *anchor: Any, transposed: bool = False, **params: object
) -> list[Any]:
    """A cotangent goes where the tangent went, so a chain of moves is retraced in reverse."""
    if type(cotangent) is not transforms.Zero:
        cotangent = transfer_p.bind(cotangent, *anchor, transposed=not transposed, **params)
    return [cotangent, *[None] * len(anchor)]


def _transfer_batch(
    axis: Axis, args: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[Array, int | None]:
    spec, dim = params.get("spec"), dims[0]
    if spec is not None and dim is not None and dim < len(spec):
        params["spec"] = jax.P(*spec[:dim], None, *spec[dim:])
    return transfer_p.bind(*args, **params), dim


def _lower(ctx: LoweringContext, x: object, *_: object, to: Site | None, **__: object) -> object:
    """In a foreign jit, only a transfer to where the value already is can be honoured."""
    stays = to is None or to is HOME or (to.is_local and to.devices == lowering.devices_of(ctx))
    if not stays or (to and to.memory):
        raise bridge.transfer_error(bridge.remedy(ctx))
    return [x]


transfer_p.def_impl(_transfer)
transforms.jvps[transfer_p] = _transfer_jvp
transforms.simple_transposes[transfer_p] = _transfer_transpose
transforms.batchers[transfer_p] = _transfer_batch
lowering.lower_with_devices(transfer_p, _lower)

anchor_p.def_impl(lambda x: _transfer(np.zeros(0, bool), x, to=None))
_NO_TANGENT = transforms.Zero(jax.core.ShapedArray((0,), jax.dtypes.float0))
transforms.jvps[anchor_p] = lambda primals, _: (anchor_p.bind(*primals), _NO_TANGENT)
transforms.batchers[anchor_p] = lambda axis, args, dims: (anchor_p.bind(*args), None)
lowering.lower_with_devices(
    anchor_p, lambda ctx, x: lowering.lower_as(lambda _: [np.zeros(0, bool)], ctx, [x])
)
