"""`jacfwd`: a Jacobian, a block of columns at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._chunks.staging import check_count, orchestrated
from devplace._compat import arrays, jaxprs
from devplace._core import avals, survey
from devplace._core.errors import error


def jacfwd(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, *, chunk_size: int
) -> Callable[..., Any]:
    """`jax.jacfwd`, computing `chunk_size` columns at a time straight into the result.

    ```python
    jacobian = devplace.jit(devplace.jacfwd(residual, chunk_size=128), preserve_memory=True)
    ```

    Temporary memory then grows with `chunk_size` instead of with the size of the input. The
    function is traced, so it cannot branch on values in Python.
    """
    columns = check_count("chunk_size", chunk_size)
    chosen = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @orchestrated
    @functools.wraps(fun, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= i < len(args) for i in chosen) or len(
            {i % len(args) for i in chosen}
        ) < len(chosen):
            raise error(
                f"argnums={argnums} must name different ones of the {len(args)} positional"
                " arguments."
            )
        inputs, tree = jax.tree.flatten(
            args[argnums] if isinstance(argnums, int) else tuple(args[i] for i in chosen)
        )
        for x in inputs:
            if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
                raise error(
                    f"jacfwd needs real floating-point inputs, but got {jnp.result_type(x)}."
                    " Convert it, or leave it out of argnums."
                )

        def flat(*leaves: Any) -> Any:
            values = tree.unflatten(leaves)
            given = dict(
                zip(
                    (i % len(args) for i in chosen),
                    [values] if isinstance(argnums, int) else values,
                    strict=True,
                )
            )
            return fun(*(given.get(i, x) for i, x in enumerate(args)), **kwargs)

        push = _derivative(flat, inputs, columns)
        blocks = [_columns_of(i, inputs, push, columns) for i in range(len(inputs))]
        return jax.tree.map(lambda *parts: tree.unflatten(parts), *blocks)

    return jacobian


def _derivative(fun: Callable[..., Any], inputs: Sequence[Any], columns: int) -> Callable[..., Any]:
    """Evaluate the function once, unless its scans would then store more than a block needs."""
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*inputs)

    def traced(*args: Any) -> Any:
        return jax.tree.structure(shapes).unflatten(jaxprs.evaluate(jaxpr, *args))

    if "scan" in survey.survey(jaxpr).primitives:
        stored = jax.make_jaxpr(lambda *args: jax.linearize(traced, *args)[1])(*inputs).out_avals
        column = sum(map(avals.nbytes, [*jaxpr.in_avals, *jaxpr.out_avals]))
        if sum(map(avals.nbytes, stored)) > columns * column:
            return lambda *tangents: jax.jvp(traced, tuple(inputs), tangents)[1]
    return jax.linearize(traced, *inputs)[1]


def _columns_of(which: int, inputs: Sequence[Any], push: Callable[..., Any], columns: int) -> Any:
    """The derivative of each output with respect to one input."""
    x = jnp.asarray(inputs[which])
    columns = min(columns, x.size)

    def column(index: jax.Array) -> Any:
        is_chosen = (jnp.arange(x.size) == index).reshape(x.shape)
        basis = jnp.where(is_chosen, jnp.ones_like(x), jnp.zeros_like(x))  # Of x's weak type.
        return push(*(basis if i == which else jnp.zeros_like(y) for i, y in enumerate(inputs)))

    def block(start: Any) -> Any:
        return jax.vmap(column, out_axes=-1)(start + jnp.arange(columns))

    def fill(step: jax.Array, whole: Any) -> Any:
        # The last block overlaps the one before, so that all have one shape.
        start = jnp.minimum(step * columns, x.size - columns)
        return jax.tree.map(lambda a, b: _update(a, b, start), whole, block(start))

    if columns == x.size:
        whole = block(0)
    else:
        types = jax.eval_shape(block, 0)
        empty = jax.tree.map(lambda y: _widened(y, x.size), types)
        filled = lax.fori_loop(0, -(-x.size // columns), fill, empty)
        # Updating a slice drops a weak type.
        whole = jax.tree.map(
            lambda y, t: arrays.with_type(y, t) if t.weak_type else y, filled, types
        )
    return jax.tree.map(lambda y: y.reshape(y.shape[:-1] + x.shape), whole)


def _widened(block: jax.ShapeDtypeStruct, columns: int) -> Any:
    shape = (*block.shape[:-1], columns)
    return (
        np.zeros(shape, block.dtype)
        if block.dtype == jax.dtypes.float0
        else jnp.zeros(shape, block.dtype)
    )


def _update(whole: Any, block: Any, start: jax.Array) -> Any:
    return (
        whole
        if whole.dtype == jax.dtypes.float0
        else lax.dynamic_update_slice_in_dim(whole, block, start, whole.ndim - 1)
    )
