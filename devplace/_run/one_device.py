"""A mesh of one device is that device. A budget plans for the device, so the mesh is taken off.

    shard_map { x -> psum (sin x) }    becomes    sin x

The planner could not look inside the `shard_map`, which is what `pmap` makes. Arguments lose their
mesh on the way in, and results at home get it back, so they are as they would be without a budget.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from devplace._compat import arrays, jaxprs, jits, traces
from devplace._compat.types import Array, Aval, Eqn, Jaxpr, Mesh
from devplace._core import avals, boundary, sites, surgery, survey
from devplace._core.primitives import placed_p, transfer_p
from devplace._core.program import Program
from devplace._core.sites import Location, Site
from devplace._core.survey import Trait
from devplace._core.tags import Tag
from devplace._split.plan import Plan

_ONLY_SHARDING = {"sharding_constraint", "reshard", "mesh_cast", "pvary"}


def is_alone(at: Site) -> bool:
    """Whether a site is a mesh of one device."""
    return at.is_mesh and len(at.devices) == 1


def site(at: Site) -> Site:
    return sites.at(at.devices[0]) if is_alone(at) else at


def location(at: Location) -> Location:
    return Location(site(at.site), at.committed)


def array(x: Any) -> Any:
    """An array without such a mesh. No data moves."""
    is_meshed = isinstance(x, jax.Array) and is_alone(sites.locate(x).site)
    return jax.device_put(x, _sharding(x.sharding)) if is_meshed else x


def program(whole: Program) -> Program:
    """A program without such meshes. Its results go where its `out_shardings` say."""

    def build() -> Program:
        asked = ((i, s) for i, s in whole.boundary.out_shardings if is_alone(sites.of_sharding(s)))
        outputs = {i: functools.partial(jax.device_put, device=_sharding(s)) for i, s in asked}
        with traces.top_level():
            jaxpr = surgery.wrapped(_jaxpr(whole.jaxpr), {}, outputs)
            return whole.changed(jaxpr=jaxpr, tag=_tag(whole.tag))

    contents, has_mesh = survey.survey(whole.jaxpr), any(map(avals.is_meshed, whole.jaxpr.in_avals))
    names_one = any(map(is_alone, contents.targets)) or _tag(whole.tag) != whole.tag
    is_needed = Trait.MESHED in contents.traits or has_mesh or names_one
    return whole.memo("one device", build) if is_needed else whole


def out_shardings(whole: Program, plan: Plan, args: Sequence[Any]) -> boundary.Shardings:
    """The shardings that a call's results must be given."""
    named = [whole.home.site] if whole.home else []
    named += [sites.at(mesh)] if (mesh := traces.current_mesh()) else []
    named += [*(sites.locate(x).site for x in args), *boundary.demanded(whole.jaxpr)]
    home = plan.home.site
    mesh = next((s.mesh for s in named if s.is_mesh and s.devices == home.devices), None)
    if mesh is None or not whole.options.max_bytes:
        return whole.boundary.out_shardings
    found: dict[int, jax.sharding.Sharding] = {
        i: jax.NamedSharding(mesh, aval.sharding.spec)
        for i, aval in enumerate(whole.jaxpr.out_avals)
        if avals.is_array(aval) and plan.destinations[i].site == home
    }
    return tuple((found | dict(whole.boundary.out_shardings)).items())


def _sharding(sharding: Any) -> jax.sharding.Sharding:
    memory = None if sharding.memory_kind == "device" else sharding.memory_kind
    return arrays.sharding_on(sharding.mesh.devices.item(), memory)


def _tag(tag: Tag | None) -> Tag | None:
    return tag and dataclasses.replace(tag, site=site(tag.site))


def _type(aval: Any) -> Aval:
    if jaxprs.is_ref(aval):
        return aval.update(inner_aval=_type(aval.inner_aval))
    return avals.unsharded(aval) if avals.is_meshed(aval) and aval.sharding.mesh.size == 1 else aval


def _jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    closed = jaxprs.close(jaxpr)
    types = [*map(_type, closed.in_avals)]
    new = jaxprs.named_like(jaxprs.trace(functools.partial(_evaluate, closed), types), closed)
    return new if closed is jaxpr else new.jaxpr


def _evaluate(jaxpr: Jaxpr, *args: Array) -> list[Array]:
    values = surgery.Values(jaxpr, args)
    with traces.top_level():
        values.update({v: array(values[v]) for v in jaxpr.constvars})
    for eqn in jaxpr.eqns:
        values.run(eqn, functools.partial(_equation, eqn))
    return values.read(jaxpr.outvars)


def _equation(eqn: Eqn, *args: Array) -> Sequence[Array]:
    name, types = eqn.primitive.name, [v.aval for v in eqn.outvars]
    if any(avals.is_meshed(_type(aval)) for aval in jaxprs.types_in(eqn)):
        return jaxprs.apply(eqn.primitive, args, eqn.params)  # It is on a larger mesh.
    is_alone_here = jax.sharding.get_abstract_mesh().size <= 1
    with traces.ambient_mesh(None) if is_alone_here else contextlib.nullcontext():
        if name in _ONLY_SHARDING:
            return args
        if name == "shard_map":
            return _evaluate(jaxprs.close(eqn.params["jaxpr"]), *args)
        if jaxprs.names_an_axis(eqn) and not survey.bodies(eqn):
            # With one shard, a collective hands on its operand, if that is sent at all.
            if name == "axis_index" or eqn.params.get("perm") == ():
                return [jnp.zeros(aval.shape, aval.dtype) for aval in types]
            return [lax.reshape(x, aval.shape) for x, aval in zip(args, types, strict=True)]
        return jaxprs.apply(eqn.primitive, args, _params(eqn))


def _params(eqn: Eqn) -> dict[str, Any]:
    if eqn.primitive is placed_p:
        inner = eqn.params["program"]
        return inner.changed(jaxpr=_jaxpr(inner.jaxpr), tag=_tag(inner.tag)).params
    if eqn.primitive is transfer_p and (to := eqn.params["to"]) and is_alone(to):
        return eqn.params | {"to": site(to), "spec": None}
    unsaid = jits.UNSPECIFIED if eqn.primitive is jits.jit_p else None

    def plain(param: Any, names_a_place: bool) -> Any:
        if jaxprs.is_jaxpr(param):
            return _jaxpr(param)
        if isinstance(param, tuple):
            return getattr(type(param), "_make", tuple)(plain(p, True) for p in param)
        if isinstance(param, jax.NamedSharding) and param.mesh.size == 1:
            return _sharding(param) if names_a_place and isinstance(param.mesh, Mesh) else unsaid
        return traces.NO_DEVICES if isinstance(param, Mesh) and param.size == 1 else param

    return {name: plain(param, False) for name, param in eqn.params.items()}
