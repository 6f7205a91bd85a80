"""Nodes back to JAX for a CPU: as `emit` gives them, but with vector kernels in its regions.

Only work that an annotation placed gets a kernel. Other work that happens to be on a CPU may also
run under a plain `jax.jit`, as when a checkpoint repeats it, and must get the same signs there.
"""

from collections.abc import Callable, Sequence

import jax

from devplace._compat import jaxprs
from devplace._compat.types import Array
from devplace._kernels import rewrite
from devplace._run.emit import emit
from devplace._split.cut.steps import Segment, may_use_kernels
from devplace._split.graph import Graph, Node, Op, each_node


def emit_with_kernels(segment: Segment, args: Sequence[Array]) -> list[Array]:
    """The outputs of a segment that is compiled for one device."""
    if not segment.kernels:
        return emit(segment, args, keep_mesh=False)
    return rewrite.Rewritten(jaxprs.trace(marked(segment), [*map(jax.typeof, args)]))(*args)


def marked(segment: Segment) -> Callable[..., list[Array]]:
    """The segment as a function, in whose jaxpr the operations of regions can be told."""
    nodes = each_node(Graph(nodes=segment.nodes, results=()), _marked).nodes
    return lambda *args: emit(segment.replace(nodes=nodes), args, keep_mesh=False)


def _marked(node: Node) -> Node:
    if isinstance(node, Op) and may_use_kernels(node):
        return node.replace(eqn=rewrite.in_a_region(node.eqn))
    return node
