"""`chunked`: a batch function over slices of its batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from devplace._chunks.footprint import gradient_peak
from devplace._chunks.staging import check_count, orchestrated
from devplace._core.errors import error


def chunked(
    fun: Callable[..., Any] | None = None,
    *,
    size: int | None = None,
    max_bytes: int | None = None,
    in_axes: Any = 0,
) -> Any:
    """Run a batch function over slices of its batch, in bounded memory, gradients included.

    ```python
    predict = devplace.chunked(network, size=1000, in_axes=(None, 0))
    jax.grad(lambda w: predict(w, x).sum())(w)
    ```

    `fun` must treat rows independently, and each result must have one axis with an entry per row.
    It is traced, even eagerly. The backward pass computes each chunk's activations again.

    **Arguments:**

    - `size`: the rows in a chunk. It need not divide the batch.
    - `max_bytes`: in place of `size`, a budget for the intermediate values of a chunk's gradient.
    - `in_axes`: the batch axis of each positional argument, as in `jax.vmap`. Those with None, and
        keyword arguments, are passed whole.
    """
    if fun is None:
        return functools.partial(chunked, size=size, max_bytes=max_bytes, in_axes=in_axes)
    if (size is None) == (max_bytes is None):
        raise error("chunked needs exactly one of size= (rows) and max_bytes=.")
    limit = check_count("max_bytes", max_bytes) if size is None else check_count("size", size)

    @orchestrated
    @functools.wraps(fun, updated=())
    def in_chunks(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        axes = _batch_axes(in_axes, args)
        batch = [jnp.moveaxis(leaves[i], axis, 0) for i, axis in axes.items()]

        def on_rows(rows: Sequence[jax.Array]) -> Any:
            given = {
                i: jnp.moveaxis(x, 0, axis) for (i, axis), x in zip(axes.items(), rows, strict=True)
            }
            return fun(*tree.unflatten([given.get(i, x) for i, x in enumerate(leaves)]), **kwargs)

        rows = limit if size is not None else _rows_within(limit, on_rows, batch)
        return fun(*args, **kwargs) if len(batch[0]) <= rows else _map_chunks(on_rows, batch, rows)

    return in_chunks


def _batch_axes(in_axes: Any, args: tuple[Any, ...]) -> dict[int, int]:
    """The batch axis of each leaf that has one, by the leaf's position."""
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    per_leaf: list[Any] = []
    try:
        jax.tree.map(
            lambda axis, part: per_leaf.extend([axis] * len(jax.tree.leaves(part))),
            prefix,
            args,
            is_leaf=lambda x: x is None,
        )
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
        name, shape = f"args{jax.tree_util.keystr(path)}", getattr(x, "shape", ())
        if not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
            raise error(
                f"{name} has shape {shape}, so no axis {axis!r}. To pass it whole, give it None in"
                " in_axes."
            )
        axes[i], sizes[name] = axis, shape[axis]
    if len(set(sizes.values())) != 1:
        found = ", ".join(f"{name} has {n}" for name, n in sizes.items()) or "no argument has one"
        raise error(f"chunked needs one batch size, but {found}. Check in_axes.")
    return axes


def _like_rows(batch: Sequence[jax.Array], rows: int) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype, weak_type=x.weak_type) for x in batch
    ]


def _rows_within(budget: int, on_rows: Callable[..., Any], batch: Sequence[jax.Array]) -> int:
    """Memory grows linearly with the rows, once they outweigh what does not grow."""
    small, large = (
        gradient_peak(jax.make_jaxpr(on_rows)(_like_rows(batch, n))) for n in (2**14, 2**15)
    )
    per_row = max(1, -((small - large) // 2**14))
    if per_row > budget:
        raise error(
            f"max_bytes={budget:,} is too small for even one row, which needs about {per_row:,}"
            " bytes. Raise it, or pass size=1."
        )
    return budget // per_row


def _map_chunks(on_rows: Callable[..., Any], batch: Sequence[jax.Array], rows: int) -> Any:
    count, extra = divmod(len(batch[0]), rows)
    stacks = [x[: count * rows].reshape(count, rows, *x.shape[1:]) for x in batch]
    stacked = lax.map(jax.checkpoint(on_rows, prevent_cse=False), stacks)
    if extra:
        rest = jax.checkpoint(on_rows)([x[count * rows :] for x in batch])
    else:
        rest = jax.eval_shape(on_rows, _like_rows(batch, rows + 1))

    def join(path: Any, chunks: jax.Array, last: Any) -> jax.Array:
        sizes = list(zip(chunks.shape[1:], last.shape, strict=False))
        changing = [axis for axis, (a, b) in enumerate(sizes) if a != b]
        if len(changing) != 1 or sizes[changing[0]] != (rows, extra or rows + 1):
            raise error(
                "chunked needs each result to have one axis with an entry per row, but for"
                f" {rows} rows result{jax.tree_util.keystr(path)} has shape {chunks.shape[1:]}, and"
                f" for {extra or rows + 1} it has {last.shape}. Keep that axis, and reduce over the"
                " batch outside chunked."
            )
        (axis,) = changing
        whole = lax.collapse(jnp.moveaxis(chunks, 0, axis), axis, axis + 2)
        return lax.concatenate([whole, last], axis) if extra else whole

    return jax.tree_util.tree_map_with_path(join, stacked, rest)
