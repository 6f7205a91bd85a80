"""`jacfwd`: a Jacobian, a chunk of columns at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._chunks.eager import check_count, orchestrated
from devplace._compat import arrays, jaxprs
from devplace._compat.types import AnyArray, Array, Jaxpr
from devplace._core import avals, survey
from devplace._core.errors import error
from devplace._format import words
from devplace._on.on import refuse_lazy

P = ParamSpec("P")

Push = Callable[..., list[Array]]
"""A function's derivative at one point: from the tangents of its inputs to those of its outputs."""


def jacfwd(
    fun: Callable[P, object],
    argnums: int | Sequence[int] = 0,
    *,
    chunk_size: int,
    has_aux: bool = False,
) -> Callable[P, Any]:
    """`jax.jacfwd`, computing `chunk_size` columns at a time straight into the result.

    ```python
    jacobian = devplace.jit(devplace.jacfwd(residual, chunk_size=128), preserve_memory=True)
    ```

    Temporary memory then grows with `chunk_size` instead of with the size of the input. The
    function is traced, so it cannot branch on values in Python. With `has_aux`, it returns a pair
    of its output and other arrays, and the result is a pair of the Jacobian and those arrays.
    """
    refuse_lazy(fun, "jacfwd")
    columns = check_count("chunk_size", chunk_size)
    numbers = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    def jacobian(*args: P.args, **kwargs: P.kwargs) -> object:
        chosen = [i % len(args) for i in numbers if -len(args) <= i < len(args)]
        if len(set(chosen)) < len(numbers):
            raise error(
                f"argnums={argnums} must name different ones of the {len(args)} positional"
                " arguments."
            )
        inputs, tree = jax.tree.flatten(tuple(args[i] for i in chosen))
        for dtype in map(jnp.result_type, inputs):
            if not jnp.issubdtype(dtype, jnp.floating):
                raise error(
                    f"jacfwd needs real floating-point inputs, but got {dtype}. Convert it, or"
                    " leave it out of argnums."
                )

        def with_aux(*leaves: Array) -> tuple[object, ...]:
            given = dict(zip(chosen, tree.unflatten(leaves), strict=True))
            out = fun(*(given.get(i, x) for i, x in enumerate(args)), **kwargs)
            if not has_aux:
                return out, None
            if not (isinstance(out, tuple | list) and len(out) == 2):
                raise error(
                    f"with has_aux=True, {words.name_of(fun)} must return a pair (output, aux), but"
                    f" it returned {jax.tree.structure(out)}."
                )
            return tuple(out)

        jaxpr, shapes = jax.make_jaxpr(with_aux, return_shape=True)(*inputs)
        out_tree, aux_tree = map(jax.tree.structure, shapes)
        push, aux = _derivative(jaxpr, out_tree.num_leaves, inputs, columns)
        by_input = [_columns_of(i, inputs, push, columns) for i in range(len(inputs))]
        rows = [tree.unflatten(d[k] for d in by_input) for k in range(out_tree.num_leaves)]
        whole = out_tree.unflatten(row[0] if isinstance(argnums, int) else row for row in rows)
        return (whole, aux_tree.unflatten(aux)) if has_aux else whole

    return functools.update_wrapper(orchestrated(jacobian, words.name_of(fun)), fun, updated=())


def _derivative(
    jaxpr: Jaxpr, count: int, inputs: Sequence[Array], columns: int
) -> tuple[Push, list[Array]]:
    """The derivative of a jaxpr's first `count` outputs, and the values of its other outputs.

    The jaxpr is evaluated once, unless its scans would then store more than a chunk needs.
    """

    def evaluate(*args: Array) -> tuple[list[Array], list[Array]]:
        outputs = jaxprs.evaluate(jaxpr, *args)
        return outputs[:count], outputs[count:]

    def linearized(*args: Array) -> tuple[Push, list[Array]]:
        return jax.linearize(evaluate, *args, has_aux=True)[1:]

    def push_anew(*tangents: Array) -> list[Array]:
        return jax.jvp(evaluate, tuple(inputs), tangents, has_aux=True)[1]

    if "scan" in survey.survey(jaxpr).primitives:
        stored = jax.make_jaxpr(lambda *args: linearized(*args)[0])(*inputs).out_avals
        column = sum(map(avals.nbytes, [*jaxpr.in_avals, *jaxpr.out_avals[:count]]))
        if sum(map(avals.nbytes, stored)) > columns * column:
            return push_anew, evaluate(*inputs)[1] if len(jaxpr.outvars) > count else []
    return linearized(*inputs)


def _columns_of(which: int, inputs: Sequence[Array], push: Push, columns: int) -> list[Array]:
    """The derivative of each output with respect to one input."""
    x = jnp.asarray(inputs[which])
    columns = min(columns, x.size)

    def column(index: Array) -> list[Array]:
        is_chosen = (jnp.arange(x.size) == index).reshape(x.shape)
        basis = jnp.where(is_chosen, jnp.ones_like(x), jnp.zeros_like(x))  # Of x's weak type.
        return push(*(basis if i == which else jnp.zeros_like(y) for i, y in enumerate(inputs)))

    def chunk(start: Array | int) -> list[Array]:
        return jax.vmap(column, out_axes=-1)(start + jnp.arange(columns))

    def fill(step: Array, whole: list[Array]) -> list[Array]:
        # The last chunk overlaps the one before, so that all have one shape.
        start = jnp.minimum(step * columns, x.size - columns)
        return [_update(*pair, start) for pair in zip(whole, chunk(start), strict=True)]

    if columns == x.size:
        whole = chunk(0)
    else:
        types = jax.eval_shape(chunk, 0)
        filled = lax.fori_loop(0, -(-x.size // columns), fill, [_empty(t, x.size) for t in types])
        # Updating a slice drops a weak type.
        pairs = zip(filled, types, strict=True)
        whole = [arrays.with_type(y, t) if t.weak_type else y for y, t in pairs]
    return [y.reshape(y.shape[:-1] + x.shape) for y in whole]


def _empty(chunk: jax.ShapeDtypeStruct, columns: int) -> AnyArray:
    zeros = np.zeros if chunk.dtype == jax.dtypes.float0 else jnp.zeros
    return zeros((*chunk.shape[:-1], columns), chunk.dtype)


def _update(whole: Array, chunk: Array, start: Array) -> Array:
    if whole.dtype == jax.dtypes.float0:
        return whole
    return lax.dynamic_update_slice_in_dim(whole, chunk, start, whole.ndim - 1)
