"""`chunked`: a batch function, run on a few rows of its batch at a time.

    chunked(f, size=100)(x)    # For 250 rows: a scan over two chunks, and one more call for 50.

Each call of `f` is under a checkpoint, so the backward pass holds one chunk's activations.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, ParamSpec, TypedDict, TypeVar, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import KeyPath, keystr

from devplace._chunks.eager import check_count, orchestrated
from devplace._chunks.footprint import gradient_peak
from devplace._chunks.interaction import refuse_interaction
from devplace._compat import arrays, jaxprs
from devplace._compat.types import AnyArray, Array, Aval, Tree
from devplace._core import avals
from devplace._core.errors import error
from devplace._core.sizes import Size, parse
from devplace._format import words
from devplace._on.on import refuse_lazy

P = ParamSpec("P")
R = TypeVar("R")

Batch = Sequence[Array]
"""The arrays that have a batch axis, each with that axis first."""


class Keywords(TypedDict, total=False):
    """The keywords of `chunked`, for type checkers."""

    size: int | None
    max_bytes: Size | None
    in_axes: object
    reduce: Literal["sum"] | None


@overload
def chunked(fun: Callable[P, R], **keywords: Unpack[Keywords]) -> Callable[P, R]: ...
@overload
def chunked(**keywords: Unpack[Keywords]) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def chunked(
    fun: Callable[P, R] | None = None,
    *,
    size: int | None = None,
    max_bytes: Size | None = None,
    in_axes: object = 0,
    reduce: Literal["sum"] | None = None,
) -> Callable[P, R] | Callable[[Callable[P, R]], Callable[P, R]]:
    """Run a batch function on one chunk of rows at a time, in bounded memory, gradients included.

    ```python
    predict = devplace.chunked(network, size=1000, in_axes=(None, 0))
    jax.grad(lambda w: predict(w, x).sum())(w)

    gram = devplace.chunked(lambda rows: rows.T @ rows, size=1000, reduce="sum")
    ```

    `fun` must treat rows independently, and is refused if they plainly interact. It is traced, even
    eagerly. The backward pass computes each chunk's activations again, so that it holds only one
    chunk's at a time.

    **Arguments:**

    - `size`: the rows in a chunk. It need not divide the batch.
    - `max_bytes`: in place of `size`, a budget for the intermediate values of a chunk's gradient.
    - `in_axes`: the batch axis of each positional argument, as in `jax.vmap`. Those with None, and
        keyword arguments, are passed whole.
    - `reduce`: by default the chunks' results are joined, so each must have one axis with an entry
        per row. With `"sum"` they are added up as they are computed, so none may have such an axis.
    """
    if (size is None) == (max_bytes is None):
        raise error("chunked needs exactly one of size= (rows) and max_bytes=.")
    limit = parse(max_bytes) if size is None else check_count("size", size)
    if not (reduce is None or (isinstance(reduce, str) and reduce == "sum")):
        raise error(
            f'reduce= takes "sum" or None, but got {reduce!r}. For a mean, divide the sum by the'
            " number of rows."
        )

    def decorate(fun: Callable[P, R]) -> Callable[P, R]:
        refuse_lazy(fun, "chunked")

        def run(tree: Tree, axes: Mapping[int, int], leaves: list[Array]) -> R:
            def on_rows(rows: Batch) -> R:
                given = {i: _moved(x, 0, axes[i]) for i, x in zip(axes, rows, strict=True)}
                args, kwargs = tree.unflatten(given.get(i, x) for i, x in enumerate(leaves))
                return fun(*args, **kwargs)

            batch = [leaves[i] for i in axes]
            rows = limit if size is not None else _rows_within(limit, on_rows, batch)
            if len(batch[0]) <= rows:
                return on_rows(batch)
            result = (_added if reduce else _joined)(on_rows, batch, rows)
            probe = jax.make_jaxpr(on_rows)(_like_rows(batch, max(rows, 2)))
            refuse_interaction(probe, words.name_of(fun), is_summed=bool(reduce))
            return result

        run_whole = orchestrated(run, words.name_of(fun))

        @functools.wraps(fun, updated=())
        def in_chunks(*args: P.args, **kwargs: P.kwargs) -> R:
            leaves, tree = jax.tree.flatten((args, kwargs))
            axes = _batch_axes(in_axes, args)
            for i, axis in axes.items():
                leaves[i] = _moved(leaves[i], axis, 0)
            return run_whole(tree, axes, leaves)

        return in_chunks

    return decorate if fun is None else decorate(fun)


def _moved(x: AnyArray, source: int, destination: int) -> AnyArray:
    """`moveaxis`, which leaves a NumPy array on the host, as a view."""
    if source == destination:
        return x
    return (np if isinstance(x, np.ndarray) else jnp).moveaxis(x, source, destination)


def _batch_axes(in_axes: object, args: tuple[object, ...]) -> dict[int, int]:
    """The batch axis of each leaf that has one, by the leaf's position."""
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    per_leaf: list[object] = []

    def spread(axis: object, part: object) -> None:
        per_leaf.extend([axis] * len(jax.tree.leaves(part)))

    try:  # `jax.tree.broadcast` would build the user's own classes around axes.
        jax.tree.map(spread, prefix, args, is_leaf=lambda x: x is None)
    except ValueError as cause:
        raise error(
            f"in_axes={in_axes!r} does not match the {len(args)} positional arguments: {cause}"
        ) from None
    axes, sizes = {}, {}

    for i, ((path, x), axis) in enumerate(
        zip(jax.tree.leaves_with_path(args), per_leaf, strict=True)
    ):
        if axis is None:
            continue
        name, shape = f"args{keystr(path)}", getattr(x, "shape", ())
        if not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
            raise error(
                f"{name} has shape {shape}, so no axis {axis!r}. To pass it whole, give it None in"
                " in_axes."
            )
        axes[i], sizes[name] = axis % len(shape), shape[axis]
    if len(set(sizes.values())) != 1:
        found = ", ".join(f"{name} has {n}" for name, n in sizes.items()) or "no argument has one"
        raise error(f"chunked needs one batch size, but {found}. Check in_axes.")
    return axes


def _like_rows(batch: Batch, rows: int) -> list[jax.ShapeDtypeStruct]:
    return [avals.typed(avals.with_rows(jax.typeof(x), 0, rows), None) for x in batch]


def _rows_within(budget: int, on_rows: Callable[[Batch], R], batch: Batch) -> int:
    """Memory grows linearly with the rows, once they outweigh what does not grow."""
    traced = (jax.make_jaxpr(on_rows)(_like_rows(batch, n)) for n in (2**14, 2**15))
    small, large = map(gradient_peak, traced)
    per_row = max(1, -((small - large) // 2**14))
    if per_row > budget:
        raise error(
            f"max_bytes={budget:,} is too small for even one row, which needs about {per_row:,}"
            " bytes. Raise it, or pass size=1."
        )
    return budget // per_row


def _cut(batch: Batch, rows: int) -> tuple[Batch, Batch]:
    """The whole chunks, stacked, and the rows that are left over."""
    count = len(batch[0]) // rows
    stacks = [x[: count * rows].reshape(count, rows, *x.shape[1:]) for x in batch]
    return stacks, [x[count * rows :] for x in batch]


def _joined(on_rows: Callable[[Batch], R], batch: Batch, rows: int) -> R:
    stacks, left_over = _cut(batch, rows)
    extra = len(left_over[0])
    stacked = lax.map(jax.checkpoint(on_rows, prevent_cse=False), stacks)
    # Results for another number of rows show which of their axes is the batch's.
    if extra:
        rest = jax.checkpoint(on_rows)(left_over)
    else:
        rest = jax.eval_shape(on_rows, _like_rows(batch, rows + 1))

    def join(path: KeyPath, chunks: Array, last: Array) -> Array:
        sizes = list(zip(chunks.shape[1:], last.shape, strict=False))
        changing = [axis for axis, (a, b) in enumerate(sizes) if a != b]
        if len(changing) != 1 or sizes[changing[0]] != (rows, extra or rows + 1):
            raise error(
                "chunked needs each result to have one axis with an entry per row, but for"
                f" {rows} rows result{keystr(path)} has shape {chunks.shape[1:]}, and for"
                f" {extra or rows + 1} it has {last.shape}. Keep that axis, or add the results up"
                ' with reduce="sum".'
            )
        (axis,) = changing
        whole = lax.collapse(jnp.moveaxis(chunks, 0, axis), axis, axis + 2)
        return lax.concatenate([whole, last], axis) if extra else whole

    return jax.tree.map_with_path(join, stacked, rest)


def _added(on_rows: Callable[[Batch], R], batch: Batch, rows: int) -> R:
    stacks, left_over = _cut(batch, rows)
    extra = len(left_over[0])
    one, shapes = jax.make_jaxpr(lambda s: on_rows([x[0] for x in s]), return_shape=True)(stacks)
    other = jax.eval_shape(on_rows, _like_rows(batch, extra or rows + 1))
    for (path, y), z in zip(jax.tree.leaves_with_path(shapes), jax.tree.leaves(other), strict=True):
        if y.shape != z.shape:
            raise error(
                f'reduce="sum" needs results whose shapes do not depend on the rows, but for {rows}'
                f" rows result{keystr(path)} has shape {y.shape}, and for {extra or rows + 1} it"
                f" has {z.shape}. Sum it over its rows inside the function."
            )
        if not jax.dtypes.issubdtype(y.dtype, jnp.number):
            raise error(
                f'reduce="sum" adds numbers, but result{keystr(path)} is {y.dtype}. Convert it, or'
                " leave it out."
            )

    def add(totals: list[Array], chunk: Batch, in_loop: bool = True) -> list[Array]:
        parts = jax.tree.leaves(jax.checkpoint(on_rows, prevent_cse=not in_loop)(chunk))
        return [total + _widened(part) for total, part in zip(totals, parts, strict=True)]

    zeros = [_widened(jaxprs.zeros(aval)) for aval in one.out_avals]
    totals, _ = lax.scan(lambda totals, chunk: (add(totals, chunk), None), zeros, stacks)
    totals = add(totals, left_over, in_loop=False) if extra else totals
    return jax.tree.structure(shapes).unflatten(map(_narrowed, totals, one.out_avals))


def _widened(x: Array) -> Array:
    """Sums are kept in float32 at least: in bfloat16, adding 1 to 256 changes nothing."""
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if is_narrow else x


def _narrowed(total: Array, aval: Aval) -> Array:
    is_same = (total.dtype, total.weak_type) == (aval.dtype, aval.weak_type)
    return total if is_same else arrays.with_type(total, aval)
