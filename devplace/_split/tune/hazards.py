"""A deadlock in JAX before 0.11.1, which devplace must not lead a program into.

There a batched LAPACK call shares its matrices out to XLA's thread pool and waits for them, often
from a thread of that same pool. If as many such calls wait as the pool has threads, none ends.

    eigh(batch), svd(other)     # Two could wait at once, so the segment runs with no pool.
    svd(eigh(batch)[1])         # One at most, so it only takes turns with other such segments.
"""

import math
from collections.abc import Hashable, Iterable, Sequence

from devplace._compat import jaxprs
from devplace._compat.types import Eqn
from devplace._core import operations, survey
from devplace._kernels import limits
from devplace._split.cut.steps import Segment, may_use_kernels
from devplace._split.graph import Loop, Node, Op

_FEWEST_FLOPS = 2e4
"""JAX leaves a batch on one thread under 2e5 flops, by a count that can be ten times ours."""


def pooled_calls(segment: Segment) -> int:
    """How many such calls a segment may have waiting at once."""
    return _of_nodes(segment.nodes, 1) if segment.primitives & operations.DECOMPOSITIONS else 0


def _of_nodes(nodes: Sequence[Node], trips: int) -> int:
    def count(node: Node) -> int:
        if isinstance(node, Op):
            return _of_eqn(node.eqn, may_use_kernels(node), trips)
        each = limits.trips_for(node.length) if isinstance(node, Loop) else 1
        return max((_of_nodes(body.nodes, trips * each) for body in node.bodies), default=0)

    return _at_once((node.reads, node.outputs, count(node)) for node in nodes)


def _of_eqn(eqn: Eqn, in_region: bool, trips: int) -> int:
    if in_region and limits.is_worth_a_kernel(eqn, trips):
        return 0
    if eqn.primitive.name in operations.DECOMPOSITIONS:
        shape = max((v.aval.shape for v in eqn.invars), key=math.prod)
        return math.prod(shape[:-2]) > 1 and math.prod(shape) * max(shape[-2:]) >= _FEWEST_FLOPS
    counts, trips = [0], trips * limits.trips_of(eqn)
    for body in survey.bodies(eqn):
        if survey.survey(body).primitives & operations.DECOMPOSITIONS:
            steps = (
                (jaxprs.variables(e.invars), e.outvars, _of_eqn(e, in_region, trips))
                for e in body.eqns
            )
            counts.append(_at_once(steps))
    return max(counts)


def _at_once(operations: Iterable[tuple[Iterable[Hashable], Iterable[Hashable], int]]) -> int:
    """Operations take turns if each needs the one before. Otherwise assume that all run at once."""
    after: dict[Hashable, int] = {}
    counts, is_chain = list[int](), True
    for reads, writes, count in operations:
        latest = max((after.get(v, 0) for v in reads), default=0)
        if count:
            is_chain &= latest == len(counts)
            counts.append(count)
        after.update(dict.fromkeys(writes, len(counts) if count else latest))
    return max(counts, default=0) if is_chain else sum(counts)
