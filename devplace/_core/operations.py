"""The one table of operations: what devplace knows about each of JAX's primitives.

Passes ask this table and keep no lists of their own, so they all agree on what a view is, or on
what is cheap enough to compute twice.

    of("transpose").kind           # Kind.VIEW
    of("tanh").is_light            # True
    alignments(eqn)                # [(0, 0, 0)] for a batch of products

A primitive without a row is `Kind.OPAQUE`, which is always safe: it is never moved on devplace's
own account, computed again for being cheap, or cut into slices.
"""

import dataclasses
import enum
import math
from collections.abc import Callable

from devplace._compat import jaxprs
from devplace._compat.types import Eqn, Params
from devplace._core import avals, axes
from devplace._core.axes import Alignment


class Kind(enum.Enum):
    VIEW = "picks out or rearranges the elements of its first operand"
    FILL = "makes an array from a scalar, a smaller array or nothing"
    ASSEMBLY = "puts an array together from pieces, as the derivative of a view does"
    ELEMENTWISE = "computes each element from the elements in the same place"
    SWEEP = "reads or writes each element about once, as a sum or a random draw does"
    PRODUCT = "does much work for each element, as a matrix product or a sort does"
    DECOMPOSITION = "is a routine of LAPACK's"
    CALL = "only runs the program that it holds"
    BRANCH = "runs one of the programs that it holds"
    LOOP = "runs the program that it holds many times"
    PLACEMENT = "says where or when a value is, and computes nothing"
    CALLBACK = "runs Python"
    OPAQUE = "does something else, or something unknown"


def _written(eqn: Eqn) -> float:
    return float(sum(avals.size(v.aval) for v in eqn.outvars))


@dataclasses.dataclass(frozen=True)
class Operation:
    """One row of the table."""

    kind: Kind
    aligned: axes.Rule | None = None
    """Gives the axes along which it treats rows independently. Without it there are none."""
    reduces: axes.Rule | None = None
    """Gives the axes along which each slice of its operands adds a share to all of its result."""
    joins: str = "add"
    """The function of `lax` that joins two such shares."""
    flops: Callable[[Eqn], float] = _written
    """Its rough cost. An order of magnitude will do."""
    scratch: int = 0
    """About how many more arrays as large as its result XLA holds while it runs."""
    sizes: str | None = None
    """The parameter that repeats its result's shape, and so must change for a slice of a batch."""
    indexes: bool = False
    """Whether it reads or writes a part of its first operand, and leaves the rest alone."""
    keeps_elements: bool = False
    """Whether its result has its operand's elements, all of them and no others."""
    counts: bool = False
    """Whether it is among the few steps that turn a loop's counter into an index."""
    glue: bool = False
    """Whether JAX's transformations put it between the operations that a user wrote."""
    repeatable: bool = True
    """Whether running it again gives the same result and does nothing else, effects aside."""
    custom_rules: bool = False
    """Whether it carries a user's code for a transformation, which no one sees until that runs."""

    @property
    def is_light(self) -> bool:
        """Whether it takes about as long as reading its operands and writing its results."""
        return self.kind not in _HEAVY_KINDS and self.repeatable


_HEAVY_KINDS = {Kind.PRODUCT, Kind.DECOMPOSITION, Kind.LOOP, Kind.CALLBACK, Kind.OPAQUE}


def _shape(eqn: Eqn) -> list[int]:
    """The first operand's shape, with 1 for a symbolic size."""
    return [n if isinstance(n, int) else 1 for n in eqn.invars[0].aval.shape]


def _read_or_written(eqn: Eqn) -> float:
    return max(map(avals.size, jaxprs.types_in(eqn)))


def _update(eqn: Eqn) -> float:
    """XLA writes it in place."""
    return avals.size(eqn.invars[1].aval)


def _product_flops(eqn: Eqn) -> float:
    (contracted, _), _ = eqn.params["dimension_numbers"]
    return 2 * _written(eqn) * math.prod(_shape(eqn)[d] for d in contracted)


def _convolution_flops(eqn: Eqn) -> float:
    return 2 * _written(eqn) * math.sqrt(avals.size(eqn.invars[1].aval))


def _sorting_flops(eqn: Eqn) -> float:
    return 10 * _written(eqn) * math.log2(_written(eqn) + 2)


def _direct_flops(eqn: Eqn) -> float:
    return _read_or_written(eqn) * (20 + 0.3 * min(_shape(eqn)[-2:]))


def _iterative_flops(eqn: Eqn) -> float:
    return _read_or_written(eqn) * (250 + 7 * min(_shape(eqn)[-2:]))


_TABLE: dict[str, Operation] = {}


def _rows(names: str, kind: Kind, aligned: axes.Rule | None = None, **fields: object) -> None:
    row = Operation(kind, aligned, **fields)  # type: ignore[arg-type]
    _TABLE.update(dict.fromkeys(names.split(), row))


_rows("dynamic_slice", Kind.VIEW, axes.untouched, sizes="slice_sizes", indexes=True)
_rows("take_row", Kind.VIEW, axes.row_taken, indexes=True)
_rows("slice", Kind.VIEW, axes.untouched, sizes="limit_indices", indexes=True)
_rows("gather", Kind.VIEW, axes.gather, sizes="slice_sizes", indexes=True)
_rows("split", Kind.VIEW, axes.all_but("axis"), indexes=True)
_rows("unstack", Kind.VIEW, axes.dropping("axis"), indexes=True)
_rows("rev", Kind.VIEW, axes.all_but("dimensions"))
_rows("reshape", Kind.VIEW, axes.reshape, sizes="new_sizes", keeps_elements=True, glue=True)
_rows("squeeze", Kind.VIEW, axes.dropping("dimensions"), keeps_elements=True, glue=True)
_rows("transpose", Kind.VIEW, axes.transpose, keeps_elements=True, glue=True)

_rows("broadcast_in_dim", Kind.FILL, axes.broadcast, sizes="shape", glue=True)
_rows("iota", Kind.FILL, axes.all_but("dimension"), sizes="shape")
_rows("empty empty2 platform_index", Kind.FILL)

_rows("concatenate", Kind.ASSEMBLY, axes.all_but("dimension"))
_rows("pad", Kind.ASSEMBLY, axes.pad)
_rows("stack", Kind.ASSEMBLY, axes.stack)
_rows("tile", Kind.ASSEMBLY, axes.untouched)
_rows("dynamic_update_slice", Kind.ASSEMBLY, axes.untouched, flops=_update, indexes=True)
_rows("put_row", Kind.ASSEMBLY, axes.row_put, flops=_update, indexes=True)
_rows("scatter", Kind.ASSEMBLY, axes.scatter, indexes=True)
_COMMUTING = "scatter-add scatter-max scatter-min scatter-mul scatter-sub"
_rows(_COMMUTING, Kind.ASSEMBLY, axes.scatter, reduces=axes.scattered, indexes=True)

_rows(
    "abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e"
    " bessel_i1e cbrt ceil clamp clz complex conj copy cos cosh cospi digamma div eq eq_to erf"
    " erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag"
    " integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt_to max min mulhi name"
    " ne neg nextafter not one_minus_square or polygamma polynomial population_count pow real"
    " reduce_precision regularized_incomplete_beta rem round rsqrt shift_left"
    " shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square tan tanh tanpi xor"
    " zeta",
    Kind.ELEMENTWISE,
    axes.elementwise,
)
_rows("add sub mul lt select_n", Kind.ELEMENTWISE, axes.elementwise, counts=True)
_rows("convert_element_type", Kind.ELEMENTWISE, axes.elementwise, counts=True, glue=True)
_rows("add_any", Kind.ELEMENTWISE, axes.elementwise, glue=True)
_rows("stop_gradient", Kind.ELEMENTWISE, axes.elementwise, keeps_elements=True, glue=True)

_rows("argmax argmin", Kind.SWEEP, axes.dropping("axes"), flops=_read_or_written)
_JOINS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
for _name in ("sum", "prod", "max", "min", "and", "or", "xor"):
    _TABLE[f"reduce_{_name}"] = dataclasses.replace(
        _TABLE["argmax"], reduces=axes.reduced, joins=_JOINS.get(_name, f"bitwise_{_name}")
    )
_rows("cumlogsumexp cummax cummin cumprod cumsum", Kind.SWEEP, axes.all_but("axis"))
_rows("lu_pivots_to_permutation", Kind.SWEEP, axes.batch_of(1))
_rows("reduce", Kind.SWEEP, flops=_read_or_written)
_rows(
    "reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add",
    Kind.SWEEP,
    axes.windows,
    flops=_read_or_written,
)
_rows("select_and_scatter select_and_scatter_add", Kind.SWEEP, axes.windows, scratch=10)
_RETYPING = "bitcast_convert_type random_clone random_seed random_unwrap random_wrap"
_rows(_RETYPING, Kind.SWEEP, axes.leading)
# A CPU runs the rounds of a hash as a loop, which carries several words for each element.
_rows("random_bits random_split", Kind.SWEEP, axes.leading, scratch=8)
_rows("random_fold_in threefry2x32", Kind.SWEEP, axes.elementwise, scratch=8)
_rows("iota_2x32_shape optimization_barrier rng_bit_generator stage", Kind.SWEEP)

_rows("dot_general", Kind.PRODUCT, axes.product, reduces=axes.contracted, flops=_product_flops)
_rows(
    "conv_general_dilated",
    Kind.PRODUCT,
    axes.convolution,
    reduces=axes.convolved,
    flops=_convolution_flops,
)
_rows("sort", Kind.PRODUCT, axes.all_but("dimension"), flops=_sorting_flops)
_rows("fft", Kind.PRODUCT, axes.fft, flops=_sorting_flops)
_rows("symmetric_product", Kind.PRODUCT, axes.batch_of(2))
_rows("top_k", Kind.PRODUCT, axes.all_but("axis"))
_rows("random_gamma", Kind.PRODUCT, axes.elementwise)
_rows("approx_top_k cholesky_update ragged_dot_general", Kind.PRODUCT)

_rows(
    "cholesky geqp3 geqrf hessenberg householder_product lu ormqr qr triangular_solve tridiagonal",
    Kind.DECOMPOSITION,
    axes.batch_of(2),
    flops=_direct_flops,
)
_rows("tridiagonal_solve", Kind.DECOMPOSITION, axes.batch_of(1), flops=_direct_flops)
_ITERATIVE = "eig eigh schur svd"
_rows(_ITERATIVE, Kind.DECOMPOSITION, axes.batch_of(2), flops=_iterative_flops)

_rows("call closed_call eval_jaxpr jit placed remat2", Kind.CALL)
_rows("custom_jvp_call custom_vjp_call", Kind.CALL, custom_rules=True)
_rows("cond", Kind.BRANCH)
_rows("scan while", Kind.LOOP)

_rows("after_all anchor create_token device_put reshard sharding_constraint", Kind.PLACEMENT)
_rows("mesh_cast", Kind.PLACEMENT)
_rows("pvary", Kind.PLACEMENT, glue=True)
_rows("transfer", Kind.PLACEMENT, repeatable=False)

_rows("pure_callback", Kind.CALLBACK)
_rows("buffer_callback check debug_callback debug_print io_callback", Kind.CALLBACK)
_rows("nojit rng_uniform", Kind.OPAQUE, repeatable=False)
_rows(
    "all_gather all_to_all axis_index dce_sink ffi_call get pmax pmin ppermute psum psum_invariant"
    " ragged_all_to_all shard_map swap",
    Kind.OPAQUE,
)
_rows("custom_lin custom_linear_solve", Kind.OPAQUE, custom_rules=True)

_UNKNOWN = Operation(Kind.OPAQUE, custom_rules=True)


def of(name: str) -> Operation:
    """The row for the primitive of this name."""
    return _TABLE.get(name, _UNKNOWN)


def named(*kinds: Kind) -> frozenset[str]:
    """The names of all primitives of some kinds, to compare with what a jaxpr holds."""
    return frozenset(name for name, row in _TABLE.items() if row.kind in kinds)


def has_row(name: str) -> bool:
    return name in _TABLE


def may_yield(primitive: str, name: str) -> bool:
    """Whether a derivative or a batched form of a primitive may hold something of another name.

    JAX's own rules never turn light work into products, or products into decompositions. A custom
    rule may hold anything, a named scope too.
    """
    return _weight(of(name)) <= _weight(of(primitive))


def _weight(row: Operation) -> int:
    if row.custom_rules or row.kind in (Kind.DECOMPOSITION, Kind.CALLBACK, Kind.OPAQUE):
        return 2
    return 1 if row.kind is Kind.PRODUCT else 0


DECOMPOSITIONS = named(Kind.DECOMPOSITION)
LOOPS = named(Kind.LOOP)
CALLS = named(Kind.CALL)
LIGHT = frozenset(name for name, row in _TABLE.items() if row.is_light)
UPDATES = frozenset(name for name in named(Kind.ASSEMBLY) if of(name).indexes)
"""The operations that write a part of an array."""
UNREPEATABLE = frozenset(name for name, row in _TABLE.items() if not row.repeatable)


def alignments(eqn: Eqn) -> list[Alignment]:
    """The ways in which an equation can be done in slices. `_core/axes.py` has the notation."""
    return _applied(of(eqn.primitive.name).aligned, eqn)


def reductions(eqn: Eqn) -> list[Alignment]:
    """The ways in which slices of an equation's operands each give a share of its result."""
    return _applied(of(eqn.primitive.name).reduces, eqn)


def _applied(rule: axes.Rule | None, eqn: Eqn) -> list[Alignment]:
    if rule is None:
        return []
    return [*rule(eqn.params, [aval.shape for aval in jaxprs.types_in(eqn)])]


def resized(eqn: Eqn, alignment: Alignment, rows: int) -> Params:
    """An equation's parameters for a slice of so many rows."""
    params, field = dict(eqn.params), of(eqn.primitive.name).sizes
    axis = alignment[-1]
    if field and eqn.primitive.name == "gather":
        # Its sizes are those of a window into the operand, which is 1 along a batch axis.
        axis = alignment[0]
        if axis is not None and params[field][axis] == 1:
            return params
    if field and axis is not None:
        params[field] = (*params[field][:axis], rows, *params[field][axis + 1 :])
    return params
