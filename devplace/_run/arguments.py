"""Bringing the arguments of a call to where its plan starts.

    arrange = arrangement(program, plan, expected, args)    # Once, for all arguments like these.
    arrange(args)                                           # At each call.

They may be elsewhere because of `in_shardings`, because the plan was made ahead of time, or because
a budget has chosen the places of those that are donated. Only those are ever deleted.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from devplace._compat import arrays, traces
from devplace._compat.types import Array
from devplace._core import avals, sites
from devplace._core.errors import error
from devplace._core.program import Program
from devplace._core.sites import HOST, Location, Site
from devplace._format.words import short_bytes
from devplace._run import homes, one_device
from devplace._run.move import routes
from devplace._split.plan import Plan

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
    """The `in_shardings` that name devices. But a budget chooses when an array comes home."""
    types, needless = program.jaxpr.in_avals, list[Site]([HOST])
    if program.options.max_bytes and program.boundary.in_shardings:
        needless.append(homes.of_call(program, ()).site)
    return {
        i: sharding
        for i, sharding in program.boundary.in_shardings
        if one_device.site(sites.of_sharding(sharding)) not in needless and avals.is_array(types[i])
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


def places(program: Program, plan: Plan, expected: Sequence[Any]) -> dict[int, Sharding | Site]:
    """Where a plan needs those arguments to be that it knew by their type alone."""
    found: dict[int, Sharding | Site] = {
        i: x.sharding if site.is_mesh else site
        for i, (x, site) in enumerate(zip(expected, plan.starts, strict=True))
        if site != HOST and isinstance(x, jax.ShapeDtypeStruct) and not x.is_ref
    }
    return found if program.options.max_bytes else found | wanted(program)


def arrangement(
    program: Program, plan: Plan, expected: Sequence[Any], args: Sequence[Array]
) -> Arrangement | None:
    """What puts arguments like `args` in their places, for a plan that was made for `expected`."""
    if program.options.max_bytes:
        hops = _within_budget(program, plan, args)
    else:
        found = places(program, plan, expected).items()
        hops = [(i, hop) for i, place in found if (hop := _hop(args[i], place, i))]
    # What a budget sends away from home must be gone before anything else arrives.
    away = (i for i in program.donated if plan.max_bytes and plan.starts[i] != plan.home.site)
    leaving = {i for i in away if sites.locate(args[i]).site.devices != plan.starts[i].devices}

    def arrange(args: Sequence[Array]) -> Sequence[Array]:
        moved = list(args)
        with arrays.explicit_transfers():
            for i, hop in hops:
                x, moved[i] = args[i], hop(args[i])
                if i in leaving and isinstance(x, jax.Array) and sum(y is x for y in args) == 1:
                    x.delete()
        return moved

    return arrange if hops else None


def moves(plan: Plan, args: Sequence[Any]) -> list[tuple[int, Location]]:
    """Where a plan with a budget wants each argument. Those that are not to be at home come first.

    They are committed as the plan's results are, so that those do as the next call's arguments.
    """
    home, starts = plan.home, enumerate(plan.starts)
    found = [(i, site) for i, site in starts if site != HOST and not is_ref(args[i])]
    away = [(i, Location(site, True)) for i, site in found if site != home.site]
    return away + [(i, home) for i, site in found if site == home.site]


def misfit(program: Program, plan: Plan, args: Sequence[Array]) -> str | None:
    """Why a plan cannot keep to its budget with the arguments where they are, if it cannot."""
    home, types, extra = plan.home.site, program.jaxpr.in_avals, 0
    for i, (x, start) in enumerate(zip(args, plan.starts, strict=True)):
        site = one_device.site(sites.locate(x).site)
        if site != start and len(site.devices) > 1:
            return f"array {i} among the arguments of {program.name} is sharded over {site.name}"
        if site == home != start and (start == HOST or i not in program.donated):
            extra += avals.nbytes(types[i])
    if extra and plan.max_bytes and plan.peak_on(home.devices[0]).nbytes + extra > plan.max_bytes:
        return (
            f"the arguments of {program.name} hold {short_bytes(extra)} on {home.name}, for which"
            f" max_bytes={short_bytes(plan.max_bytes)} leaves no room"
        )
    return None


def _within_budget(
    program: Program, plan: Plan, args: Sequence[Array]
) -> list[tuple[int, routes.Hop]]:
    """A budget chooses where results stay, so it takes them back even where they are committed."""
    if problem := misfit(program, plan, args):
        raise error(f"{problem}. Move them first, with `args = f.place(*args)`.")
    copies = copied(program, plan, args)
    return [
        (i, functools.partial(move, to=to))
        for i, to in moves(plan, args)
        if sites.locate(args[i]).site != to.site and i not in copies
    ]


def copied(program: Program, plan: Plan, args: Sequence[Array]) -> set[int]:
    """The arguments that a budget's plan has at home as copies, which `copies.py` supplies."""
    home = plan.home.site
    wanted = (i for i, site in enumerate(plan.starts) if site == home and plan.max_bytes)
    there = {i for i in wanted if sites.locate(args[i]).site.is_cpu and not home.is_cpu}
    return {i for i in there.difference(program.donated) if _has_data(args[i])}


def _has_data(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and not is_ref(x) and avals.is_numpy(jax.typeof(x))


def move(x: Array, to: Location) -> Array:
    return routes.move(one_device.array(x), to)


def _hop(x: Array, place: Sharding | Site, position: int) -> routes.Hop | None:
    """As in JAX, an array that is committed is not moved."""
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
