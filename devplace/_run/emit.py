"""Nodes back to JAX: calling these under a trace rebuilds a segment."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._compat import arrays, jaxprs, traces
from devplace._compat.types import Array, Aval, Mesh
from devplace._core import avals, support
from devplace._core.errors import Source, error
from devplace._core.operations import Kind, named
from devplace._core.survey import Trait
from devplace._split.cut.steps import Segment
from devplace._split.graph import Branch, Graph, Loop, Node, Op, Pack, Send, Unpack, Value, walk

_State = tuple[Array, list[Array]]
_ONLY_SHARDING = named(Kind.PLACEMENT)


def emit(segment: Segment, args: Sequence[Array], keep_mesh: bool) -> list[Array]:
    """A segment's outputs. Without `keep_mesh`, whatever is about sharding is left out."""
    graph = Graph(params=segment.inputs, nodes=segment.nodes, results=segment.outputs)
    return _graph(graph, args, {}, keep_mesh)


def _graph(
    graph: Graph, args: Sequence[Array], outer: dict[Value, Array], keep_mesh: bool
) -> list[Array]:
    env = {v: outer[v] for v in graph.free if v in outer} | dict(
        zip(graph.params, args, strict=True)
    )

    def read(values: Sequence[Value]) -> list[Any]:
        return [env[v] if v.literal is None else v.literal for v in values]

    for node in graph.nodes:
        env.update(zip(node.outputs, _node(node, read(node.inputs), env, keep_mesh), strict=True))
    return read(graph.results)


def _node(
    node: Node, args: list[Array], env: dict[Value, Array], keep_mesh: bool
) -> Sequence[Array]:
    def run(graph: Graph) -> Callable[..., list[Array]]:
        return lambda *args: _graph(graph, args, env, keep_mesh)

    if isinstance(node, Loop):
        return loop(run(node.body), args, node.length, node.reverse, node.unroll)
    if isinstance(node, Branch):
        return lax.switch(args[0], [run(arm) for arm in node.bodies])
    # XLA compiles equal kernels once. Fused with their offsets in a bundle, none would be equal.
    if isinstance(node, Pack):
        parts = [_bits_as(x, node.outputs[0].aval) for x in lax.optimization_barrier(args)]
        return [lax.concatenate([lax.reshape(x, (x.size,)) for x in parts], 0)]
    if isinstance(node, Unpack):
        types = [v.aval for v in node.outputs]
        offsets = np.cumsum([0, *(aval.size for aval in types[:-1])], dtype=np.int32)
        pieces = [
            lax.dynamic_slice(args[0], [start], [aval.size], allow_negative_indices=False)
            for start, aval in zip(lax.optimization_barrier([*offsets]), types, strict=True)
        ]
        pairs = zip(pieces, types, strict=True)
        return [arrays.with_type(_bits_as(x.reshape(a.shape), a), a) for x, a in pairs]
    if isinstance(node, Send) and node.spec is not None and keep_mesh:
        # A transfer within a mesh, in XLA's own loop. Over Explicit axes the type has the split.
        mesh = traces.current_mesh() or node.site.mesh
        if mesh is not None and mesh.are_all_axes_auto:
            return [lax.with_sharding_constraint(args[0], jax.NamedSharding(mesh, node.spec))]
    if not isinstance(node, Op):
        return args
    eqn, params = node.eqn, node.eqn.params
    with jaxprs.located_at(eqn), eqn.ctx.manager, contextlib.ExitStack() as stack:
        if not keep_mesh or _is_for_another_mesh(node):
            if eqn.primitive.name in _ONLY_SHARDING and Trait.MESHED in node.contents.traits:
                return args
            mesh = (traces.current_mesh() or node.site.mesh) if keep_mesh else None
            stack.enter_context(traces.ambient_mesh(mesh))
            params = {k: None if isinstance(p, jax.NamedSharding) else p for k, p in params.items()}
        return jaxprs.apply(eqn.primitive, args, params)


def _bits_as(x: Array, aval: Aval) -> Array:
    return x if x.dtype == aval.dtype else lax.bitcast_convert_type(x, aval.dtype)


def mesh_for(segment: Segment, mesh: Mesh) -> Mesh:
    """The segment's `mesh`, but with Auto axes unless the segment was traced for that mesh.

    Explicit axes demand that operands are split alike, which JAX checked only for the traced mesh.
    """
    nodes = [*walk(segment.nodes)]
    types = (v.aval for node in nodes for v in (*node.inputs, *node.outputs))
    is_named = any(avals.is_meshed(a) and a.sharding.mesh == mesh.abstract_mesh for a in types)
    if is_named or any("shard_map" in node.contents.primitives for node in nodes):
        return mesh
    return mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.axis_names))


def _is_for_another_mesh(node: Op) -> bool:
    """Whether an operation on a mesh was traced for a different one. Ask in its own context."""
    here = node.site.mesh
    if here is None or node.name == "shard_map":
        return False
    if traces.current_mesh() not in (None, here):  # See `mesh_for`.
        return True
    types = (v.aval.sharding for v in node.outputs if avals.is_meshed(v.aval))
    params = node.eqn.params.values()
    meshes = {s.mesh for s in (*types, *params) if isinstance(s, jax.NamedSharding)}
    meshes.add(jax.sharding.get_abstract_mesh())
    return any(
        set(mesh.devices.flat) != set(here.devices.flat)
        if isinstance(mesh, Mesh)
        else not mesh.empty
        and (mesh.size, mesh.abstract_device) != (here.size, here.abstract_mesh.abstract_device)
        for mesh in meshes
    )


def loop(
    body: Callable[..., list[Array]],
    init: list[Array],
    length: int | None,
    reverse: bool,
    unroll: int = 1,
) -> list[Array]:
    """A loop of the shape that `graph.Loop` describes, as XLA's."""
    if length is None:
        return lax.while_loop(lambda carry: carry[0], lambda carry: body(*carry), init)

    def step(state: _State, _: None) -> tuple[_State, None]:
        index, carry = state
        return (index + np.int32(-1 if reverse else 1), body(*carry, index)), None

    start = jnp.asarray(length - 1 if reverse else 0, np.int32)
    return lax.scan(step, (start, init), length=length, unroll=unroll)[0][1]


@contextlib.contextmanager
def explaining_failure(segments: Sequence[Segment]) -> Iterator[None]:
    """Turn JAX's complaint about a missing lowering rule into one about the user's line."""
    try:
        yield
    except NotImplementedError as cause:
        for segment in segments:
            for node in walk(segment.nodes):
                for eqn in node.contents.unportable if isinstance(node, Op) else ():
                    if support.unsupported([eqn], segment.site):
                        raise error(
                            f"this line needs the operation {eqn.primitive.name}, which JAX cannot"
                            f" compile for {segment.site.name}. Wrap the code in"
                            ' devplace.on("cpu", only="unsupported") to run such operations on'
                            " the CPU.",
                            Source(eqn.source_info, node.source),
                        ) from cause
        raise
