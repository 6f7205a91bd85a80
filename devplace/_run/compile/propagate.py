"""The shardings that values would have had without the annotations.

    y = on("cpu")(jnp.sin)(x)    # If `x` is split by rows over a mesh, `y` comes back split so.

XLA's propagation cannot see through a region, so it is run on the program as if there were none.
That program is lowered but never compiled.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._compat import sharding, traces
from devplace._compat.types import Array, Aval, Mesh
from devplace._core import avals
from devplace._core.codec import codec_for
from devplace._core.sites import HOST, Site
from devplace._run.compile import emit
from devplace._run.execute.stage import Stager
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

    is_one_program = len(plan.segments) == 1
    if is_one_program and all(is_home(slot.site) or slot.site == HOST for slot in plan.slots):
        return {}
    moves = (step for step in plan.main.steps if isinstance(step, Move) and not is_home(step.start))
    slots = [*plan.main.results, *(slot for move in moves for slot in move.outputs)]
    slots = [s for s in slots if plan.slots[s].site == home and avals.size(plan.slots[s].aval) > 1]

    def zeros(slot: int) -> Array:
        return codec_for(plan.slots[slot].aval).zeros()

    def compute(step: Run | Call, args: Sequence[Array | None]) -> Sequence[Array]:
        if isinstance(step, Call):
            return [zeros(slot) for slot in step.outputs]
        keep_mesh = step.site == home or not step.site.is_mesh
        return emit.emit(step.segment, stager.filled(step, args), keep_mesh)

    def whole(*args: Array) -> list[Array]:
        return stager.body(plan.main, args, {}, slots)[len(plan.main.results) :]

    stager = Stager(compute, zeros)
    types = [
        x if is_home(plan.slots[slot].site) else avals.unsharded(plan.slots[slot].aval)
        for x, slot in zip(args, plan.main.params, strict=True)
    ]
    with traces.top_level(), traces.ambient_mesh(mesh):
        specs = zip(slots, _propagate(whole, types, len(slots)), strict=True)
    return {slot: _named(spec, plan.slots[slot].aval.shape, mesh) for slot, spec in specs}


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
    whole = aval.sharding.update(spec=jax.P())
    return lax.with_sharding_constraint(lax.optimization_barrier(x), whole)


def tie_shardings(
    segment: Segment, args: Sequence[Array | None], results: Sequence[Array]
) -> list[Array]:
    """In a foreign program, have XLA split a callback's results as it would have the segment's."""
    meshed = next((x for x in args if x is not None and avals.is_meshed(jax.typeof(x))), None)
    results = [replicated(y, meshed) for y in results]
    for i, x in enumerate(args):
        if x is not None and x.ndim and can_tie(x):
            for j, carried in enumerate(_carried_dimensions(segment, i)):
                results[j] = tied(results[j], x, carried)
    return results


def can_tie(x: Array) -> bool:
    return not (avals.is_key(jax.typeof(x)) or avals.is_float0(jax.typeof(x)))


def tied(y: Array, x: Array, carried: Mapping[int, int]) -> Array:
    """`y`, which XLA will split as it does `x`. `carried` maps dimensions of `x` to those of `y`.

    The sharding of `x` is not known yet. So `y` is selected, against itself, by a mask made from
    `x`. XLA propagates through that, which costs a pass over both arrays and changes no value.
    """
    if not (carried and can_tie(y)):
        return y
    seed = jnp.any(x != x, axis=[d for d in range(x.ndim) if d not in carried])
    order = np.argsort([carried[d] for d in sorted(carried)])
    mask = lax.broadcast_in_dim(seed.transpose(order), y.shape, sorted(carried.values()))
    return lax.select(mask, y, lax.optimization_barrier(y))


def _carried_dimensions(segment: Segment, which: int) -> list[dict[int, int]]:
    """For each output, the dimensions of one input whose sharding reaches it, and where."""
    shape = segment.inputs[which].aval.shape
    names = tuple(map(str, range(len(shape))))
    auto = (jax.sharding.AxisType.Auto,) * len(shape)
    mesh = jax.sharding.AbstractMesh((2,) * len(shape), names, axis_types=auto)
    spec = jax.P(*(name if n > 1 else None for name, n in zip(names, shape, strict=True)))

    def probe(*args: Array) -> list[Array]:
        marked = lax.with_sharding_constraint(args[which], jax.NamedSharding(mesh, spec))
        return emit.emit(segment, [*args[:which], marked, *args[which + 1 :]], keep_mesh=False)

    types: list[Aval | jax.ShapeDtypeStruct] = [avals.unsharded(v.aval) for v in segment.inputs]
    whole = jax.NamedSharding(mesh, jax.P())
    types[which] = jax.ShapeDtypeStruct(shape, types[which].dtype, sharding=whole)
    with traces.top_level():
        specs = _propagate(probe, types, len(segment.outputs))
    found = []
    for output, (dimensions, _) in zip(segment.outputs, specs, strict=True):
        split = ((int(axes[0]), d) for d, axes in enumerate(dimensions) if axes)
        found.append({old: new for old, new in split if shape[old] == output.aval.shape[new]})
    return found
