"""Reading and writing row `i` of a stack. The row keeps the stack's first axis, with length 1."""

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def take(stack: Array, i: Array) -> Array:
    sizes = (1, *stack.shape[1:])
    return lax.dynamic_slice(stack, _corner(stack, i), sizes, allow_negative_indices=False)


def put(stack: Array, row: Array, i: Array) -> Array:
    return lax.dynamic_update_slice(stack, row, _corner(stack, i), allow_negative_indices=False)


def _corner(stack: Array, i: Array) -> list[ArrayLike]:
    return [i, *[np.int32(0)] * (stack.ndim - 1)]
