"""Bringing arguments to where a plan expects them, as `in_shardings` or `lower` has said."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from devplace._compat import arrays, traces
from devplace._compat.types import Array
from devplace._core import avals, sites
from devplace._core.errors import error
from devplace._core.program import Program
from devplace._core.sites import HOST, Location, Site
from devplace._run import routes

Arrangement = Callable[[Sequence[Array]], Sequence[Array]]


def is_ref(x: object) -> bool:
    """Whether an argument is a `Ref`, or a `jax.ShapeDtypeStruct` that stands for one."""
    return isinstance(x, jax.Ref) or (isinstance(x, jax.ShapeDtypeStruct) and x.is_ref)


def held(x: Any) -> Array:
    """The array that a `Ref` holds, or its type. Any other argument is returned as it is."""
    if isinstance(x, jax.Ref):
        return arrays.ref_value(x)
    return x.update(is_ref=False) if is_ref(x) else x


def wanted(program: Program) -> dict[int, Sharding]:
    """The `in_shardings` that name devices."""
    types = program.jaxpr.in_avals
    return {
        i: sharding
        for i, sharding in program.boundary.in_shardings
        if sites.of_sharding(sharding) != HOST and avals.is_array(types[i])
    }


def as_sharded(program: Program, args: Sequence[Array]) -> list[Any]:
    """The arguments as a plan sees them: by type alone, if they will be moved or are tracers."""
    shardings, types = wanted(program), program.jaxpr.in_avals
    return [
        avals.typed(aval, shardings.get(i))
        if i in shardings or (isinstance(x, traces.Tracer) and avals.is_array(aval))
        else x
        for i, (x, aval) in enumerate(zip(args, types, strict=True))
    ]


def arrangement(args: Sequence[Array], places: Mapping[int, Sharding | Site]) -> Arrangement:
    """A function that puts arguments like these in their places. As in JAX, committed ones stay."""
    hops = [(i, hop) for i, place in places.items() if (hop := _hop(args[i], place, i))]

    def arrange(args: Sequence[Array]) -> Sequence[Array]:
        args = list(args)
        with arrays.explicit_transfers():
            for i, hop in hops:
                args[i] = hop(args[i])
        return args

    return arrange if hops else lambda args: args


def _hop(x: Array, place: Sharding | Site, position: int) -> routes.Hop | None:
    start, committed = sites.locate(x)
    if isinstance(place, Site):
        is_there, hop = start == place, functools.partial(routes.move, to=Location(place))
    else:
        is_there = start != HOST and x.sharding.is_equivalent_to(place, x.ndim)
        hop = functools.partial(jax.device_put, device=place)
    if committed and not is_there:
        raise error(
            f"array {position} among the arguments is committed to {x.sharding}, but in_shardings"
            f" or lower() asked for {place.name if isinstance(place, Site) else place}. Move it"
            " there first with jax.device_put."
        )
    return None if is_there and (committed or isinstance(place, Site)) else hop
