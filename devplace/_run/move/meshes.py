"""Moving arrays to and from a mesh.

transfer(x, NamedSharding(cpu_mesh, P("rows")))    # `onto` moves each shard of `x` by itself,
on("cpu")(f)(x)                                    # and `gather` joins them for one device.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from devplace._compat import sharding, traces
from devplace._compat.types import Array, Aval, HostArray, Mesh
from devplace._core import avals, sites
from devplace._core.sites import Sharded, Site

Split = jax.P | jax.NamedSharding
"""How to split an array at a site: over its own mesh, or over another of the same devices."""


def named(mesh: Mesh, split: Split) -> jax.NamedSharding:
    return split if isinstance(split, jax.NamedSharding) else jax.NamedSharding(mesh, split)


def gather(x: Array) -> HostArray:
    """The whole of an array, in this process's host memory."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        with traces.ambient_mesh(None):
            x = _replicator(sites.locate(x).site.mesh)(x)
    return np.asarray(x)


@functools.lru_cache(16)
def _replicator(mesh: Mesh) -> Callable[[Array], Array]:
    return jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))


def onto(
    aval: Aval, start: Site, end: Sharded, spec: Split | None, download: Callable[[Aval, Site], Any]
) -> Callable[[Array], Array]:
    """A function that puts an array on a mesh, shard for shard wherever it can.

    It is split by `spec`; or else as it was, if the two meshes have the same shape.
    """
    plain = avals.unsharded(aval)
    is_same = start.devices == end.devices and start.is_mesh

    def move(x: Array) -> Array:
        if is_same:
            return x if spec is None else jax.device_put(x, named(end.mesh, spec))
        target = named(end.mesh, _spec_of(x, aval, end.mesh) if spec is None else spec)
        wanted = [*map(str, target.addressable_devices_indices_map(aval.shape).values())]
        held = {str(s.index): s.data for s in (x.addressable_shards if start.is_mesh else ())}
        if not held.keys() >= set(wanted):
            whole = download(plain, start)(x) if start.is_local else gather(x)
            return sharding.scatter(np.asarray(whole, aval.dtype), plain, target)
        shards = {index: held[index] for index in wanted}
        if start.devices[0].client is not end.devices[0].client:
            routes = {i: download(jax.typeof(x), sites.locate(x).site) for i, x in shards.items()}
            started = {i: r.start(shards[i]) if r.start else shards[i] for i, r in routes.items()}
            shards = {i: routes[i].finish(x) for i, x in started.items()}
        return sharding.assemble([shards[index] for index in wanted], plain, target)

    return move


def with_axes_of(mesh: Mesh, old: Sharding | None) -> Sharding | None:
    """A sharding with the axes Auto or Explicit as in `mesh`, if that is its mesh otherwise."""
    if not isinstance(old, jax.NamedSharding) or old.mesh.axis_names != mesh.axis_names:
        return old
    return old.update(mesh=mesh) if old.mesh.update(axis_types=mesh.axis_types) == mesh else old


def relabelled(x: Array, mesh: Mesh) -> Array:
    """The same for an array. No data moves."""
    old = getattr(x, "sharding", None)
    return x if (new := with_axes_of(mesh, old)) == old else jax.device_put(x, new)


def _spec_of(x: Array, aval: Aval, mesh: Mesh) -> jax.P:
    old = getattr(x, "sharding", None)
    if mesh.are_all_axes_explicit and aval.sharding.mesh == mesh.abstract_mesh:
        return aval.sharding.spec
    if isinstance(old, jax.NamedSharding) and old.mesh.axis_sizes == mesh.axis_sizes:
        names = dict(zip(old.mesh.axis_names, mesh.axis_names, strict=True))
        return jax.P(*jax.tree.map(names.get, [*old.spec]))
    return aval.sharding.spec if aval.sharding.mesh.shape == mesh.shape else jax.P()
