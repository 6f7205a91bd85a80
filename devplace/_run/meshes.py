"""Moving arrays to and from a mesh."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from devplace._compat import sharding, traces
from devplace._compat.types import Array, Aval, HostArray, Mesh
from devplace._core import avals, sites
from devplace._core.sites import Sharded, Site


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
    aval: Aval, start: Site, end: Sharded, spec: jax.P | None, route: object
) -> Callable[[Array], Array]:
    """A function that puts an array on a mesh, split by `spec` or else as its type says."""
    if start.is_mesh and set(start.devices) == set(end.devices):
        return lambda x: x
    target = jax.NamedSharding(end.mesh, aval.sharding.spec if spec is None else spec)
    plain = avals.unsharded(aval)
    return lambda x: sharding.scatter(np.asarray(gather(x), aval.dtype), plain, target)
