"""Nodes back to JAX: calling these under a trace rebuilds a segment.

jax.jit(lambda *args: emit(segment, args, keep_mesh=False))    # The segment's executable.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._compat import arrays, jaxprs, standin, traces
from devplace._compat.types import Array, Aval, Mesh
from devplace._core import avals, support
from devplace._core.errors import Source, error
from devplace._core.operations import Kind, named
from devplace._core.sites import Site
from devplace._core.survey import Trait
from devplace._kernels import rewrite, simplify
from devplace._split import rows
from devplace._split.cut.steps import Repeat, Segment, may_use_kernels
from devplace._split.graph import Branch, Graph, Loop, Node, Op, Pack, RowOp, Send, Unpack, Value
from devplace._split.walks import each_node, walk

_State = tuple[Array, list[Array]]
_ONLY_SHARDING = named(Kind.PLACEMENT)


def emit(segment: Segment, args: Sequence[Array], keep_mesh: bool) -> list[Array]:
    """A segment's outputs. Without `keep_mesh`, whatever is about sharding is left out."""
    graph = Graph(params=segment.inputs, nodes=segment.nodes, results=segment.outputs)
    return _graph(graph, args, {}, keep_mesh)


def _graph(
    graph: Graph, args: Sequence[Array], outer: dict[Value, Array], keep_mesh: bool
) -> list[Array]:
    env = {v: outer[v] for v in graph.free if v in outer}
    env.update(zip(graph.params, args, strict=True))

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
        return loop(run(node.body), args, node, node.unroll)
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
        if isinstance(node, RowOp):
            return [rows.SPELLINGS[type(node)](*args)]
        if node.name == "conv_general_dilated" and _is_compiled_for_a_cpu(node.site):
            return [_features_last(*args, **params)]
        return jaxprs.apply(eqn.primitive, args, params)


def _is_compiled_for_a_cpu(site: Site) -> bool:
    return site.is_local and (site.is_cpu or standin.owns(site.devices[0]))


def _features_last(x: Array, w: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    """A convolution with its axes in the one order for which XLA has fast code on a CPU.

    XLA does this itself, but not inside a loop, where another order takes 30 to 100 times as long.
    """
    image, kernel, result = dimension_numbers
    last, spatial = x.ndim - 1, range(x.ndim - 2)
    x = lax.transpose(x, (image[0], *image[2:], image[1]))
    w = lax.transpose(w, (*kernel[2:], kernel[1], kernel[0]))
    plain = 0, last, *(axis + 1 for axis in spatial)
    numbers = lax.ConvDimensionNumbers(plain, (last, last - 1, *spatial), plain)
    y = lax.conv_general_dilated_p.bind(x, w, dimension_numbers=numbers, **params)
    return lax.transpose(y, [plain[result.index(axis)] for axis in range(x.ndim)])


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
    for mesh in meshes:
        if isinstance(mesh, Mesh) and set(mesh.devices.flat) != set(here.devices.flat):
            return True
    kinds = {(m.size, m.abstract_device) for m in meshes if not (isinstance(m, Mesh) or m.empty)}
    return not kinds <= {(here.size, here.abstract_mesh.abstract_device)}


def loop(
    body: Callable[..., list[Array]], init: list[Array], like: Loop | Repeat, unroll: int = 1
) -> list[Array]:
    """A loop of the shape that `graph.Loop` describes, as XLA's."""
    length, reverse = like.length, like.reverse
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


def emit_with_kernels(segment: Segment, args: Sequence[Array]) -> list[Array]:
    """The outputs of a segment that is compiled for one device, with vector kernels on a CPU.

    Only work that an annotation placed gets a kernel. Other work that happens to be on a CPU may
    also run under a plain `jax.jit`, as when a checkpoint repeats it, and must get the same signs.
    """
    if not segment.kernels:
        return emit(segment, args, keep_mesh=False)
    return rewrite.Rewritten(jaxprs.trace(marked(segment), [*map(jax.typeof, args)]))(*args)


def marked(segment: Segment) -> Callable[..., list[Array]]:
    """The segment as a function, in whose jaxpr the operations of regions can be told."""
    nodes = each_node(Graph(nodes=segment.nodes, results=()), _marked).nodes
    return lambda *args: emit(segment.replace(nodes=nodes), args, keep_mesh=False)


def _marked(node: Node) -> Node:
    if isinstance(node, Op) and may_use_kernels(node):
        return node.replace(eqn=simplify.in_a_region(node.eqn))
    return node
