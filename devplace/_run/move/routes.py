"""The route table: how an array gets from one kind of site to another.

Between two clients, JAX itself goes through a NumPy array. Doing that here skips the Python in
`jax.device_put`, and lets an accelerator's array land in pinned memory, which the CPU reads in
place. Within one client the copy is direct and asynchronous.

    move = route(aval, gpu, cpu)    # Chosen once, when a plan is loaded.
    move(x)                         # For a large array: into pinned memory, and a view of that.
"""

import functools
import threading
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from devplace._compat import arrays
from devplace._compat.types import AnyArray, Array, Aval, Device
from devplace._core import avals, sites
from devplace._core.codec import codec_for
from devplace._core.sites import HOST, Foreign, Host, Local, Location, Remote, Sharded, Site
from devplace._run.move import meshes, pinned, remote
from devplace._split.policy import LARGE_BYTES

Hop = Callable[[Any], Any]


class _Thread(threading.local):
    caller: Site | None = None
    """The home of the program in whose callback this thread is. It must be given no work."""


thread = _Thread()


class Route(NamedTuple):
    """A move in two halves, so that several can be under way before the first is waited for."""

    finish: Hop
    start: Hop | None = None

    def __call__(self, x: AnyArray, /) -> Array:
        return self.finish(self.start(x) if self.start else x)

    def then(self, hop: "Hop | Route") -> "Route":
        finish = self.finish
        return Route(lambda x: hop(finish(x)), self.start)


class Request(NamedTuple):
    aval: Aval
    start: Any
    end: Any
    spec: meshes.Split | None
    """How to split the array, if it ends on a mesh."""


def route(
    aval: Aval, start: Site, end: Site, copy: bool = False, spec: meshes.Split | None = None
) -> Route:
    """The route for arrays of a type. They arrive uncommitted, except on a mesh.

    With `copy` the two sites are the same, and the array gets a new buffer there.
    """
    codec = codec_for(aval)
    if not codec.has_data:
        return Route(unchanged)
    rows = (row for a, b, row in _TABLE if isinstance(start, a) and isinstance(end, b))
    found = (_copy if copy else next(rows))(Request(codec.data_type, start, end, spec))
    if codec.data_type is aval:
        return found
    begin = found.start or unchanged
    return Route(found.finish, lambda x: begin(codec.data(x))).then(codec.from_data)


def into_executable(aval: Aval, start: Site, end: Site) -> Route:
    """The route for an array that one launch reads: only to NumPy, which the launch uploads."""
    crosses = start.is_local and end.is_local and start.devices[0].client != end.devices[0].client
    is_shorter = (crosses or start.makes_views) and end.is_local and not end.memory
    return route(aval, start, HOST if is_shorter and codec_for(aval).is_plain else end)


def unchanged(x: Array) -> Array:
    return x


def _copy(r: Request) -> Route:
    if r.end.is_mesh:
        return Route(lambda x: jax.device_put(x, x.sharding, may_alias=False))
    return Route(arrays.copier(avals.unsharded(r.aval), r.end.device, r.end.memory))


def _as_numpy(r: Request) -> Route:
    return Route(functools.partial(np.asarray, dtype=r.aval.dtype))


def _upload(r: Request) -> Route:
    return _as_numpy(r).then(arrays.putter(avals.unsharded(r.aval), r.end.device, r.end.memory))


def _download(r: Request) -> Route:
    device = r.start.device
    if device.platform == "cpu" or r.start.memory:
        return Route(np.asarray)
    if avals.nbytes(r.aval) >= LARGE_BYTES:
        return _staged(r.aval, device)
    way = _as_any_array if thread.caller else _quickest_way(device)
    return way(r.aval, device)


def _as_any_array(aval: Aval, device: Device) -> Route:
    return Route(np.asarray)


def _directly(aval: Aval, device: Device) -> Route:
    return Route(arrays.read)


def _staged(aval: Aval, device: Device) -> Route:
    """Reading an accelerator's own memory makes two more copies on the host. Pinned memory none."""
    begin, finish = pinned.download(aval, device)

    def start(x: Array) -> Array:
        if type(x) is not arrays.Concrete or arrays.has_host_copy(x) or thread.caller:
            return x
        return begin(x)

    return Route(finish, start)


@functools.cache
def _quickest_way(device: Device) -> Callable[[Aval, Device], Route]:
    """For small arrays only latency counts. That differs by backend, so it is measured, once."""
    aval = jax.core.ShapedArray((8,), np.float32)
    put, ways = arrays.putter(aval, device, None), (_as_any_array, _directly, _staged)

    def seconds(way: Callable[[Aval, Device], Route]) -> float:
        x, read = put(np.zeros(aval.shape, aval.dtype)).block_until_ready(), way(aval, device)
        return timeit.timeit(lambda: read(x), number=1)

    with arrays.explicit_transfers():
        return min(ways * 9, key=seconds)


def _between_devices(r: Request) -> Route:
    plain, device, memory = avals.unsharded(r.aval), r.end.device, r.end.memory
    if r.start.device.client is not device.client:
        return _download(r).then(arrays.putter(plain, device, memory))
    make = arrays.putter if r.start.memory == memory else arrays.copier
    return Route(make(plain, device, memory))


def _onto_mesh(r: Request) -> Route:
    download = functools.partial(route, end=HOST)
    return Route(meshes.onto(r.aval, r.start, r.end, r.spec, download))


def _off_mesh(r: Request) -> Route:
    return Route(meshes.gather).then(route(r.aval, HOST, r.end))


def _between_processes(r: Request) -> Route:
    # JAX hangs when it sends an empty array, so the receiver makes one.
    is_empty = not avals.size(r.aval)
    if is_empty and r.end.is_local:
        return Route(lambda x: np.zeros(r.aval.shape, r.aval.dtype)).then(_upload(r))
    there = r.end.device
    if is_empty or r.start == HOST or r.start.device.process_index == there.process_index:
        return Route(lambda x: remote.handle(r.aval, r.end))
    # JAX sends within a backend, so the array changes backend before it leaves.
    here, send = r.start.device, remote.send(r.end)
    if here.client is there.client:
        return Route(send)
    via = next(d for d in there.client.devices() if d.process_index == here.process_index)
    return route(r.aval, r.start, sites.at(via)).then(send)


_TABLE: list[tuple[type[Site], type[Site], Callable[[Request], Route]]] = [
    (Local, Local, _between_devices),
    (Host, Local, _upload),
    (Local, Host, _download),
    (Site, Sharded, _onto_mesh),
    (Sharded, Site, _off_mesh),
    (Site, Remote, _between_processes),
    (Remote, Local, _between_processes),
    (Host, Host, _as_numpy),
    (Site, Foreign, lambda request: Route(unchanged)),
]
"""The first row whose classes fit the start and the end is taken."""


def bring(x: Any, aval: Aval, site: Site) -> Array:
    """An array at a site, from wherever it turns out to be."""
    start, committed = sites.locate(x)
    if site.is_remote and not committed:
        start = HOST  # The process there has its own copy.
    if start == site and not (site.is_local and jax.typeof(x) != avals.unsharded(aval)):
        return x
    return route(aval, start, site)(x)


def move(x: Array, to: Location) -> Array:
    """What a transfer does eagerly."""
    with arrays.explicit_transfers():
        return commit(bring(x, jax.typeof(x), to.site), to.committed)


def commit(x: Array, committed: bool = True) -> Array:
    """The same buffer, committed to its device or not."""
    if type(x) is arrays.Concrete:
        is_so = x.committed == committed or isinstance(x.sharding, jax.NamedSharding)
        return x if is_so else arrays.alias(x, committed)
    if isinstance(x, jax.Array) and avals.is_key(x.aval):
        return arrays.with_key_data(commit(arrays.key_data(x), committed), x.dtype)
    return x
