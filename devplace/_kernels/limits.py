"""Which operations are worth a kernel: heavy batches of small matrices.

    svd f32[4096,7,64]     a kernel
    svd f32[16,7,64]       LAPACK: there is too little work to repay compiling one
    svd f32[4096,200,200]  LAPACK: `decompositions` has the sizes up to which a kernel wins

The answer follows from an equation's types and parameters alone. So a decomposition that is
computed again, as under `jax.checkpoint`, goes the same way and gets the same signs.
`benchmarks/kernels.py limits` measures both ways on either side of each limit.
"""

import math
from collections.abc import Iterator

from devplace._compat import jaxprs
from devplace._compat.types import Eqn, Jaxpr
from devplace._core import cores, operations, survey
from devplace._core.operations import Kind
from devplace._kernels import decompositions, rules

FEWEST_ROWS = 64
"""The smallest batch. It must fill a block, which has up to 16 lanes."""

FEWEST_FLOPS = 1e6
"""By the table of operations' count, which makes it some tenths of a millisecond of LAPACK's."""

MOST_ENTRIES = 4096
"""The most numbers that an array may have for one matrix, so that a block stays in cache."""

_MOST_REUSE = 6
"""A product's multiplications for each number that it reads or writes. XLA is good at more."""

_FLOPS_FOR_A_THREAD = 2e6
"""Waking a thread takes some tens of microseconds, which this much work repays."""

_LINEAR_ALGEBRA = operations.DECOMPOSITIONS | {"dot_general"}


def batch_axes(eqn: Eqn) -> list[int]:
    """The axes of a decomposition's or a product's results along which its matrices lie."""
    shape = eqn.outvars[0].aval.shape
    if eqn.primitive.name == "dot_general":
        count = len(eqn.params["dimension_numbers"][1][0])
    else:
        count = decompositions.batch_rank(eqn)
    return [axis for axis in range(count) if shape[axis] > 1]


def _rows(eqn: Eqn) -> int:
    return math.prod(eqn.outvars[0].aval.shape[axis] for axis in batch_axes(eqn))


def fits_a_kernel(eqn: Eqn) -> bool:
    """Whether an equation is a batch of linear algebra that a kernel could do."""
    if eqn.primitive.name not in _LINEAR_ALGEBRA or not rules.has_rule(eqn):
        return False
    if eqn.primitive.name in decompositions.ALGORITHMS:
        return _rows(eqn) >= FEWEST_ROWS
    largest = max(v.aval.size for v in (*eqn.invars, *eqn.outvars))
    return _rows(eqn) >= FEWEST_ROWS and largest <= _rows(eqn) * MOST_ENTRIES


def is_worth_a_kernel(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    if not fits_a_kernel(eqn) or (flops := operations.of(name).flops(eqn)) < FEWEST_FLOPS:
        return False
    if name == "dot_general":
        return flops / 2 <= _MOST_REUSE * sum(v.aval.size for v in (*eqn.invars, *eqn.outvars))
    return decompositions.is_small(eqn)


def threads_for(flops: float) -> int:
    return min(cores.threads(), max(int(flops / _FLOPS_FOR_A_THREAD), 1))


def linear_algebra_in(eqn: Eqn) -> Iterator[Eqn]:
    """The decompositions and products in an equation, at any depth."""
    if eqn.primitive.name in _LINEAR_ALGEBRA:
        yield eqn
    for body in bodies(eqn):
        if not _LINEAR_ALGEBRA.isdisjoint(survey.survey(body).primitives):
            for inner in body.eqns:
                yield from linear_algebra_in(inner)


def found_in(eqn: Eqn) -> Iterator[Eqn]:
    """Those of them that get a kernel, if the equation is in a region on a CPU."""
    return filter(is_worth_a_kernel, linear_algebra_in(eqn))


def bodies(eqn: Eqn) -> list[Jaxpr]:
    """The programs in an equation that may call a kernel. A reducer's may not, for one."""
    if operations.of(eqn.primitive.name).kind in (Kind.LOOP, Kind.BRANCH):
        return [*jaxprs.in_params(eqn.params)]
    call = jaxprs.call_body(eqn, eqn.invars)
    return [call[0]] if call else []
