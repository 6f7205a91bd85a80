"""Batches of products of tiny matrices, which a CPU computes faster when they are written out.

XLA calls a matrix kernel once for each product in a batch. If each entry of the result is a sum of
only a few terms, those calls cost more than the arithmetic. As plain multiplications and additions
the whole batch is one vectorized loop.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from devplace._compat import jaxprs, lowering
from devplace._compat.types import Array
from devplace._core import avals, costs
from devplace._split.cut.steps import Segment
from devplace._split.graph import Node, Op

# Where XLA ignores the barrier below, a chain of products with eight terms is slower written out.
_TERMS = range(3, 8 if lowering.FUSES_ACROSS_BARRIERS else 9)
_MOST_ENTRIES = 64 * 64


def tuned(segment: Segment) -> Segment:
    """The segment, with its heavy batches of short products written out if it is for a CPU."""
    if not segment.site.is_cpu:
        return segment
    return dataclasses.replace(segment, nodes=tuple(map(_written_out, segment.nodes)))


def _is_short(node: Op) -> bool:
    (contracted, _), (batch, _) = node.eqn.params["dimension_numbers"]
    left, right, result = (v.aval for v in (*node.inputs, *node.outputs))
    sides = result.shape[len(batch) :]
    return (
        node.contents.cost >= costs.HEAVY
        and left.ndim == right.ndim == result.ndim == len(batch) + 2
        and left.shape[contracted[0]] in _TERMS
        and min(sides) >= _TERMS.start
        and math.prod(sides) <= _MOST_ENTRIES
        and {left.dtype.name, right.dtype.name, result.dtype.name} in ({"float32"}, {"float64"})
        # Any other precision is an algorithm, which says how to round.
        and isinstance(node.eqn.params["precision"], tuple | None)
        and not result.weak_type
    )


def _written_out(node: Node) -> Node:
    if not (isinstance(node, Op) and node.name == "dot_general" and _is_short(node)):
        return node
    contracted, batch = node.eqn.params["dimension_numbers"]

    @jax.jit
    def product(*operands: Array) -> Array:
        # Without the barrier, XLA would compute the operands again for each term that reads them.
        left, right = (
            jnp.moveaxis(x, (*batch[i], *contracted[i]), range(x.ndim - 1))
            for i, x in enumerate(lax.optimization_barrier(operands))
        )
        terms = (left[..., k, :, None] * right[..., k, None, :] for k in range(left.shape[-2]))
        return functools.reduce(lax.add, terms)

    types = [avals.unsharded(v.aval) for v in node.inputs]
    (call,) = jaxprs.trace(lambda *operands: [product(*operands)], types).eqns
    return node.replace(eqn=call.replace(source_info=node.eqn.source_info))
