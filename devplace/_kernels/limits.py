"""Which operations are worth a kernel: heavy batches of small matrices.

    svd f32[4096,7,64]     a kernel
    svd f32[16,7,64]       LAPACK: there is too little work to repay compiling one
    svd f32[4096,200,200]  LAPACK: `decompositions` has the sizes up to which a kernel wins

Work in a loop counts once for each trip, but not if its result is ambiguous, as the signs of an
SVD are. There the answer follows from the equation's types and parameters alone. So when such a
decomposition is computed again, as under `jax.checkpoint`, it goes the same way and gets the same
signs, whatever loop JAX has put it in or lifted it out of.
`benchmarks/kernels.py limits` measures both ways on either side of each limit.
"""

import math
from collections.abc import Iterable, Iterator

from devplace._compat import jaxprs
from devplace._compat.types import Eqn, Jaxpr
from devplace._core import cores, operations, survey
from devplace._core.operations import Kind
from devplace._kernels import decompositions, linking, rules
from devplace._kernels.dot import tuning as few_rows

FEWEST_ROWS = 64
"""The smallest batch. It must fill a block, which has up to 16 lanes."""

FEWEST_FLOPS = 1e6
"""By the table of operations' count, which makes it some tenths of a millisecond of LAPACK's."""

_AMBIGUOUS = frozenset({"eig", "eigh", "schur", "svd"})
_TRIPS_IF_AMBIGUOUS = 8
"""These always count as if they ran so often, which takes in nearly every batch in a loop."""

_TRIPS_OF_A_WHILE = 16

MOST_CODE, MOST_CODE_IN_A_LOOP = 256, 640
"""By `code_size`. Longer work is cut into several kernels: LLVM's time grows faster than code."""

MOST_ENTRIES = 4096
"""The most numbers that an array may have for one matrix, so that a block stays in cache."""

MOST_IN_A_SHARE = 256
"""The most numbers in a sum over the batch that a loop keeps for each matrix until its end."""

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


def may_follow(eqn: Eqn) -> bool:
    """Whether a decomposition that is not worth a kernel may share that of other work."""
    is_allowed = eqn.primitive.name not in _AMBIGUOUS and rules.has_rule(eqn)
    return is_allowed and decompositions.is_small(eqn)


def reuses_little(product: Eqn) -> bool:
    multiplications = operations.of("dot_general").flops(product) / 2
    return multiplications <= _MOST_REUSE * sum(aval.size for aval in jaxprs.types_in(product))


def is_worth_a_kernel(eqn: Eqn, trips: int = 1) -> bool:
    """`trips` is how often the loops around the equation run it."""
    name = eqn.primitive.name
    trips = _TRIPS_IF_AMBIGUOUS if name in _AMBIGUOUS else trips
    if not fits_a_kernel(eqn) or trips * operations.of(name).flops(eqn) < FEWEST_FLOPS:
        return False
    wins = reuses_little(eqn) if name == "dot_general" else decompositions.is_small(eqn)
    return wins and linking.is_available()


def trips_for(length: object) -> int:
    """How many trips a loop counts for. A `while_loop` has no length."""
    return max(length, 1) if isinstance(length, int) else _TRIPS_OF_A_WHILE


def trips_of(eqn: Eqn) -> int:
    """How often an equation runs the programs that it holds."""
    return trips_for(eqn.params.get("length")) if eqn.primitive.name in operations.LOOPS else 1


def code_size(eqns: Iterable[Eqn]) -> int:
    """Roughly how much code some equations become, in units of one sum of two matrices."""
    sizes = {Kind.VIEW: 0, Kind.FILL: 0, Kind.PRODUCT: 4, Kind.DECOMPOSITION: 12, Kind.LOOP: 16}
    names = (eqn.primitive.name for eqn in eqns)
    return sum(100 if n in _AMBIGUOUS else sizes.get(operations.of(n).kind, 1) for n in names)


def threads_for(flops: float) -> int:
    return min(cores.threads(), max(int(flops / _FLOPS_FOR_A_THREAD), 1))


def found_in(eqn: Eqn, trips: int = 1) -> Iterator[tuple[Eqn, int]]:
    """What gets a kernel, at any depth of an equation in a region on a CPU, each with its trips."""
    if is_worth_a_kernel(eqn, trips) or few_rows.is_worth_a_kernel(eqn):
        yield eqn, trips
    for body in bodies(eqn):
        if survey.survey(body).primitives & (_LINEAR_ALGEBRA | few_rows.PRODUCTS):
            for inner in body.eqns:
                yield from found_in(inner, trips * trips_of(eqn))


def bodies(eqn: Eqn) -> list[Jaxpr]:
    """The programs in an equation that may call a kernel. A reducer's may not, for one."""
    if operations.of(eqn.primitive.name).kind in (Kind.LOOP, Kind.BRANCH):
        return [*jaxprs.in_params(eqn.params)]
    call = jaxprs.call_body(eqn, eqn.invars)
    return [call[0]] if call else []
