"""The shardings that values would have had without the annotations.

    y = on("cpu")(jnp.sin)(x)    # If `x` is split by rows over a mesh, `y` comes back split so.

XLA's propagation cannot see through a region, so it is run on the program as if there were none.
That program is lowered but never compiled.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from devplace._compat import sharding, traces
from devplace._compat.types import Array, Aval, Mesh
from devplace._core import avals
from devplace._core.codec import codec_for
from devplace._core.sites import HOST, Site
from devplace._run import emit
from devplace._run.stage import Stager
from devplace._split.cut.steps import Call, Move, Run, Segment
from devplace._split.plan import Plan


def _propagate(
    fun: Callable[..., list[Array]], args: Sequence[object], count: int
) -> list[sharding.Spec]:
    if jax.config.jax_use_shardy_partitioner:
        traced = jax.jit(fun).trace(*args)
        # The CPU has every operation, and the default platform every callback.
        for platforms in (("cpu",), None):
            try:
                return sharding.propagated(traced.lower(lowering_platforms=platforms), count)
            except (NotImplementedError, ValueError):
                continue
    return [sharding.Spec()] * count


def plan_specs(plan: Plan, args: Sequence[Array]) -> dict[int, jax.NamedSharding]:
    """For a plan at home on a mesh, how to split its results and what returns from a region."""
    home, mesh = plan.home.site, plan.home.site.mesh
    if mesh is None or mesh.are_all_axes_explicit:
        return {}

    def is_home(site: Site) -> bool:
        """XLA mixes meshes of the same devices in one program, so nothing moves between them."""
        return site.is_mesh and site.devices == home.devices

    if (
        all(is_home(slot.site) or slot.site == HOST for slot in plan.slots)
        and len(plan.segments) == 1
    ):
        return {}
    moves = [step for step in plan.main.steps if isinstance(step, Move)]
    returning = [
        slot
        for move in moves
        for slot, transfer in zip(move.outputs, move.transfers, strict=True)
        if not is_home(transfer.start)
    ]
    slots = [
        s
        for s in (*plan.main.results, *returning)
        if plan.slots[s].site == home and avals.size(plan.slots[s].aval) > 1
    ]

    def zeros(slot: int) -> Array:
        return codec_for(plan.slots[slot].aval).zeros()

    def compute(step: Run | Call, args: Sequence[Array | None]) -> Sequence[Array]:
        if isinstance(step, Call):
            return [zeros(slot) for slot in step.outputs]
        return emit.emit(
            step.segment,
            stager.filled(step, args),
            keep_mesh=step.site == home or not step.site.is_mesh,
        )

    def whole(*args: Array) -> list[Array]:
        return stager.body(plan.main, args, {}, slots)[len(plan.main.results) :]

    stager = Stager(compute, zeros)
    types = [
        x if is_home(plan.slots[slot].site) else avals.unsharded(plan.slots[slot].aval)
        for x, slot in zip(args, plan.main.params, strict=True)
    ]
    with traces.top_level(), traces.ambient_mesh(mesh):
        specs = _propagate(whole, types, len(slots))
    return {
        slot: _named(spec, plan.slots[slot].aval.shape, mesh)
        for slot, spec in zip(slots, specs, strict=True)
    }


def _named(spec: sharding.Spec, shape: tuple[int, ...], home: Mesh) -> jax.NamedSharding:
    """JAX's form of a sharding over home's devices. A dimension that splits unevenly is whole."""
    mesh = home
    if spec.mesh and spec.mesh != tuple((str(name), n) for name, n in home.shape.items()):
        axis_names, sizes = zip(*spec.mesh, strict=True)
        mesh = Mesh(home.devices.reshape(sizes), axis_names)
    names = {str(name): name for name in mesh.axis_names}
    axes = [tuple(names[a] for a in dim) for dim in spec.dimensions]
    even = [
        dim if n % math.prod(mesh.shape[a] for a in dim) == 0 else ()
        for dim, n in zip(axes, shape, strict=False)
    ]
    while even and not even[-1]:
        even.pop()
    return jax.NamedSharding(mesh, jax.P(*(dim or None for dim in even)))


def replicated(x: Array, like: Array | None = None) -> Array:
    """A value whole on each device of its mesh, or of another's, whatever its neighbours are."""
    aval = jax.typeof(x if like is None else like)
    if not avals.is_meshed(aval) or x.dtype == jax.dtypes.float0:
        return x
    return lax.with_sharding_constraint(
        lax.optimization_barrier(x), aval.sharding.update(spec=jax.P())
    )


def tie_shardings(
    segment: Segment, args: Sequence[Array | None], results: Sequence[Array]
) -> list[Array]:
    """In a foreign program, have XLA split a callback's results as it would have the segment's.

    The shardings of the arguments are not known yet. So each result is selected, against itself,
    by a mask that has the dimensions which the segment carries through from an argument. XLA
    propagates through that select, which costs a pass over both arrays and changes no value.
    """
    meshed = next((x for x in args if x is not None and avals.is_meshed(jax.typeof(x))), None)
    results = [replicated(y, meshed) for y in results]
    for i, x in enumerate(args):
        if x is None or not x.ndim or avals.is_key(jax.typeof(x)) or x.dtype == jax.dtypes.float0:
            continue
        for j, carried in enumerate(_carried_dimensions(segment, i)):
            if carried and not avals.is_key(jax.typeof(results[j])):
                kept = sorted(carried)
                seed = jnp.any(x != x, axis=[d for d in range(x.ndim) if d not in carried])
                order = sorted(range(len(kept)), key=lambda k: carried[kept[k]])
                mask = lax.broadcast_in_dim(
                    seed.transpose(order), results[j].shape, sorted(carried.values())
                )
                results[j] = lax.select(mask, results[j], lax.optimization_barrier(results[j]))
    return results


def _carried_dimensions(segment: Segment, which: int) -> list[dict[int, int]]:
    """For each output, the dimensions of one input whose sharding reaches it, and where."""
    shape = segment.inputs[which].aval.shape
    names = tuple(map(str, range(len(shape))))
    mesh = jax.sharding.AbstractMesh(
        (2,) * len(shape), names, axis_types=(jax.sharding.AxisType.Auto,) * len(shape)
    )
    split = jax.NamedSharding(
        mesh, jax.P(*(name if n > 1 else None for name, n in zip(names, shape, strict=True)))
    )

    def probe(*args: Array) -> list[Array]:
        marked = [
            lax.with_sharding_constraint(x, split) if i == which else x for i, x in enumerate(args)
        ]
        return emit.emit(segment, marked, keep_mesh=False)

    types: list[Aval | jax.ShapeDtypeStruct] = [avals.unsharded(v.aval) for v in segment.inputs]
    types[which] = jax.ShapeDtypeStruct(
        shape, types[which].dtype, sharding=split.update(spec=jax.P())
    )
    with traces.top_level():
        specs = _propagate(probe, types, len(segment.outputs))
    return [
        {
            int(axes[0]): d
            for d, (axes, n) in enumerate(zip(spec.dimensions, v.aval.shape, strict=False))
            if axes and shape[int(axes[0])] == n
        }
        for spec, v in zip(specs, segment.outputs, strict=True)
    ]
